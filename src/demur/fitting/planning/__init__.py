"""Choosing the recipe, the backbones and the image size, before anything is fitted."""
