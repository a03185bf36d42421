"""One reader for each kind of DATA."""
