"""The Model: prediction, its file, its export."""
