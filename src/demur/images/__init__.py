"""One image, from a file or an array to uint8 pixels. Nothing here imports torch."""
