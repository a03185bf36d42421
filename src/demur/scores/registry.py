"""Every score, by name. Model files hold these names, so a name's meaning never changes."""

from collections.abc import Callable, Sequence
from functools import partial

from demur.base.errors import DemurError, look_up
from demur.features.outputs import Needs
from demur.networks.network import Classifier
from demur.scores.adjusted import Adjusted
from demur.scores.augment_entropy import AugmentEntropy, Final, Rotation
from demur.scores.class_axes import ClassAxis, ClassDistance, ShiftedAxis
from demur.scores.cosine import MaxCosine
from demur.scores.detector import Detector, TestViews
from demur.scores.fused import Fused, NormalRank, Standardised
from demur.scores.gram import Gram
from demur.scores.joint import CsiEnsemble, JointMaxLogit
from demur.scores.knn import CentredNeighbour, NearestNeighbours
from demur.scores.logits import Energy, GeneralisedEntropy, MaxLogit, MaxSoftmax
from demur.scores.mahalanobis import LayerMahalanobis, Mahalanobis, RelativeMahalanobis
from demur.scores.odin import GeneralisedOdin, Odin, SearchedOdin
from demur.scores.patches import PatchDistance
from demur.scores.react import React
from demur.scores.summed import Summed
from demur.scores.vim import VirtualLogit

Maker = Callable[[TestViews], Detector]


def _over_shifted_views(*parts: tuple[Maker, float]) -> Maker:
    return lambda setup: Fused(
        setup, [(make(setup), weight) for make, weight in parts], Standardised, setup.shifted
    )


def _by_rank(*parts: tuple[Maker, float]) -> Maker:
    return lambda setup: Fused(setup, [(make(setup), weight) for make, weight in parts], NormalRank)


SCORES: dict[str, Maker] = {
    "msp": MaxSoftmax,
    "energy": Energy,
    "max-logit": MaxLogit,
    "gen": GeneralisedEntropy,
    "augment-entropy": AugmentEntropy,
    "final": Final,
    "rotation": Rotation,
    "knn": NearestNeighbours,
    "centred-knn": CentredNeighbour,
    "mahalanobis": Mahalanobis,
    "mahalanobis-layers": LayerMahalanobis,
    "relative-mahalanobis": RelativeMahalanobis,
    "vim": VirtualLogit,
    "react": React,
    "gram": Gram,
    "odin": Odin,
    "odin-search": SearchedOdin,
    "g-odin": GeneralisedOdin,
    "cosine": MaxCosine,
    "csi-ens": CsiEnsemble,
    "energy-knn": _over_shifted_views((Energy, 1), (NearestNeighbours, 1)),
    "energy-knn-joint": _over_shifted_views(
        (Energy, 1), (NearestNeighbours, 1), (JointMaxLogit, 2)
    ),
    "msp-mahalanobis": _by_rank((MaxSoftmax, 1), (Mahalanobis, 1)),
    "logit-knn": _by_rank((MaxLogit, 1), (CentredNeighbour, 1)),
    "logit-knn-mahalanobis": _by_rank((MaxLogit, 1), (CentredNeighbour, 1), (Mahalanobis, 1)),
    "logit2-knn-mahalanobis": _by_rank((MaxLogit, 2), (CentredNeighbour, 1), (Mahalanobis, 1)),
    "patch-distance": PatchDistance,
    "class-axis": ClassAxis,
    "class-distance": ClassDistance,
    "axis-distance": _by_rank((ClassAxis, 1), (ClassDistance, 1)),
    "shifted-axis": ShiftedAxis,
    "shifted-axis-distance": _by_rank((ShiftedAxis, 1.5), (ClassDistance, 1)),
    "axis-distance-logit-knn": _by_rank(
        (ClassAxis, 1), (ClassDistance, 1), (MaxLogit, 1), (CentredNeighbour, 1)
    ),
}
_GRAM_UP_TO = {f"gram-{orders}": partial(Gram, orders=orders) for orders in range(1, 11)}


def register_score(name: str, make: Maker) -> None:
    """Add a detector of your own. Register it again before loading a model that uses it."""
    if name in SCORES:
        raise DemurError(f"There is already a score called '{name}'.")
    SCORES[name] = make


def make_detector(name: str, setup: TestViews, networks: Sequence[Classifier] = ()) -> Detector:
    """With `networks`, also check that they can give this score."""
    detector = compose(name, setup, frozen_count(networks))
    if networks and (obstacle := detector.obstacle(networks)):
        raise DemurError(f"The score '{name}' {obstacle}.")
    return detector


def compose(
    name: str, setup: TestViews, backbones: int = 1, adjustments: Sequence[str] = ()
) -> Detector:
    """The score on each of several frozen backbones, added up and then adjusted."""
    make = _GRAM_UP_TO.get(name) or look_up("score", name, SCORES)
    detector = (
        Summed(setup, [make(setup) for _ in range(backbones)]) if backbones > 1 else make(setup)
    )
    return Adjusted(setup, detector, adjustments) if adjustments else detector


def frozen_count(networks: Sequence[Classifier]) -> int:
    return sum(network.spec.frozen for network in networks)


def plain_needs(networks: Sequence[Classifier]) -> Needs:
    """The features that a model's class heads read."""
    return Needs.union([Needs(network=index) for index in range(frozen_count(networks) or 1)])


def is_ranked(name: str, setup: TestViews) -> bool:
    """Whether it is a sum of normal ranks, the one scale on which a linear correction is fair."""
    detector = compose(name, setup)
    return isinstance(detector, Fused) and isinstance(detector.scales[0], NormalRank)


def usable_scores(setup: TestViews, networks: Sequence[Classifier]) -> list[str]:
    backbones = frozen_count(networks)
    return [name for name in SCORES if compose(name, setup, backbones).obstacle(networks) is None]
