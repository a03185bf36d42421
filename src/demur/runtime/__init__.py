"""What a prediction is, in any engine. Nothing here imports torch."""
