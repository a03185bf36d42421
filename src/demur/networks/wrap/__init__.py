"""A classifier that was trained elsewhere, seen as one of ours."""
