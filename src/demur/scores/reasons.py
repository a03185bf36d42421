"""What each part of a score adds to it, under words that a user can read."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from demur.features.outputs import Outputs
from demur.scores.adjusted import Adjusted
from demur.scores.detector import Detector
from demur.scores.fused import Fused
from demur.scores.summed import Summed

_MEANINGS = {
    "it is far from every training image": ("NearestNeighbours", "CentredNeighbour"),
    "it is far from the typical image of every class": (
        *("ClassDistance", "Mahalanobis", "RelativeMahalanobis", "VirtualLogit"),
    ),
    "it shows little of what marks out any class": (
        *("ClassAxis", "MaxLogit", "Energy", "React", "MaxCosine", "GeneralisedOdin"),
    ),
    "the model is torn between classes": (
        *("MaxSoftmax", "GeneralisedEntropy", "AugmentEntropy", "Odin", "SearchedOdin"),
    ),
    "its textures and colours are unlike the training images'": ("Gram", "LayerMahalanobis"),
    "the model cannot tell what it is or which way up": (
        "Final",
        "Rotation",
        "CsiEnsemble",
        "JointMaxLogit",
    ),
    "a part of it is unlike any part of a good image": ("PatchDistance",),
}
_WORDS = {kind: words for words, kinds in _MEANINGS.items() for kind in kinds}


def main_reasons(detector: Detector, outputs: Outputs) -> np.ndarray:
    """For each image, in words, the part that adds most to its score."""
    parts = reasons(detector, outputs)
    largest = torch.stack(list(parts.values())).argmax(dim=0)
    return np.array(list(parts), dtype=object)[largest.cpu().numpy()]


def reasons(detector: Detector, outputs: Outputs) -> dict[str, Tensor]:
    """For each reason, (N,): its part of the score."""
    parts: list[tuple[str, Tensor]] = []
    if isinstance(detector, Adjusted):
        parts += reasons(detector.inner, outputs).items()
        parts += [
            ("it resembles the examples to refuse", detector.rejection(detector.raw(outputs)))
        ]
    elif isinstance(detector, Summed):
        for index, (member, scale) in enumerate(
            zip(detector.members, detector.scales, strict=True)
        ):
            own = reasons(member, outputs.of_network(index))
            parts += [(words, values / scale.deviation) for words, values in own.items()]
    elif isinstance(detector, Fused):
        for part, weight, scale in zip(
            detector.parts, detector.weights, detector.scales, strict=True
        ):
            parts.append((_words(part), weight * scale(part.score(outputs))))
    else:
        parts.append((_words(detector), detector.score(outputs)))
    by_words = defaultdict(list)
    for words, values in parts:
        by_words[words].append(values)
    return {words: sum(others, first) for words, (first, *others) in by_words.items()}


def _words(detector: Detector) -> str:
    name = type(detector).__name__
    return _WORDS.get(name, f"its {name} score is high")
