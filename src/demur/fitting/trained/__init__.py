"""The way to a model that trains a network."""
