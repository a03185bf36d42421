"""Whether confidence matches accuracy."""

import numpy as np

BINS = 20


def reliability(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, ...]:
    """The count, mean confidence and accuracy of each filled bin; bins are closed on the right."""
    index = np.searchsorted(np.arange(1, BINS) / BINS, confidence, "left")
    counts, sure, right = (np.bincount(index, w, BINS) for w in (None, confidence, correct))
    filled = counts > 0
    return counts[filled], sure[filled] / counts[filled], right[filled] / counts[filled]


def ece(confidence: np.ndarray, correct: np.ndarray) -> float:
    counts, sure, right = reliability(confidence, correct)
    return float((counts * np.abs(right - sure)).sum() / counts.sum())
