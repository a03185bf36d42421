"""What a fitted model says about its own data."""
