"""Batch in, batch out, on any device. Images are NCHW floats from 0 to 1.

Shapes never depend on a random draw and nothing is read back to the host, so a step that uses
these can be captured in a CUDA graph. Puzzle Mix is the one exception.
"""

from demur.augment.puzzle_shuffle import PuzzleShuffle

__all__ = ["PuzzleShuffle"]
