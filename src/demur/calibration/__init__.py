"""Temperature scaling and conformal p-values."""
