"""Every score, by name. Model files hold these names, so a name's meaning never changes."""

from collections.abc import Callable, Sequence
from functools import partial

from demur.base.errors import DemurError, look_up
from demur.networks.network import Classifier
from demur.scores.augment_entropy import AugmentEntropy, Final
from demur.scores.cosine import MaxCosine
from demur.scores.detector import Detector, TestViews
from demur.scores.fused import Fused, NormalRank, Standardised
from demur.scores.gram import Gram
from demur.scores.joint import CsiEnsemble, JointMaxLogit
from demur.scores.knn import CentredNeighbour, NearestNeighbours
from demur.scores.logits import Energy, GeneralisedEntropy, MaxLogit, MaxSoftmax
from demur.scores.mahalanobis import LayerMahalanobis, Mahalanobis, RelativeMahalanobis
from demur.scores.odin import GeneralisedOdin, Odin, SearchedOdin
from demur.scores.react import React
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
}
_GRAM_UP_TO = {f"gram-{orders}": partial(Gram, orders=orders) for orders in range(1, 11)}


def register_score(name: str, make: Maker) -> None:
    """Add a detector of your own. Register it again before loading a model that uses it."""
    if name in SCORES:
        raise DemurError(f"There is already a score called '{name}'.")
    SCORES[name] = make


def make_detector(name: str, setup: TestViews, networks: Sequence[Classifier] = ()) -> Detector:
    """With `networks`, also check that they can give this score."""
    detector = (_GRAM_UP_TO.get(name) or look_up("score", name, SCORES))(setup)
    if networks and (obstacle := detector.obstacle(networks)):
        raise DemurError(f"The score '{name}' {obstacle}.")
    return detector


def usable_scores(setup: TestViews, networks: Sequence[Classifier]) -> list[str]:
    return [name for name, make in SCORES.items() if make(setup).obstacle(networks) is None]
