"""What is new among unlabelled images."""
