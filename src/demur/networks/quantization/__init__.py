"""A frozen transformer's weights and arithmetic in 8 bits."""
