"""Adding images, corrections and classes to a model, from its file alone."""
