"""What the API and the commands call."""
