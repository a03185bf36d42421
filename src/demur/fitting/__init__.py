"""From training data and options to a model: one Strategy for each way."""
