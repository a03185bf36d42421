"""Architectures, and finding their pretrained weights."""
