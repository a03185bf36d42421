"""Files and arrays in, uint8 batches out; splits; benchmark sets."""
