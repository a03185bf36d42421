"""Recipes, the one training loop, and the head for frozen features."""
