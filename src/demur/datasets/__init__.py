"""DATA to sets of images and their labels. Nothing here imports torch."""
