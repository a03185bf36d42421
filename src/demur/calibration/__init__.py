"""Splits, temperature scaling and conformal p-values."""
