"""Every detector and every preset score, by name. A name's meaning never changes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from demur.base.errors import DemurError, look_up
from demur.features.outputs import Needs
from demur.networks.network import Classifier
from demur.scores.augment_entropy import AugmentEntropy, Final, Rotation
from demur.scores.class_axes import ClassAxis, ClassDistance, ShiftedAxis
from demur.scores.corrections import CORRUPTION, OUTLIERS, CorruptionEstimate, OutlierLikeness
from demur.scores.cosine import MaxCosine
from demur.scores.detector import Detector, TestViews
from demur.scores.ensemble import Ensemble
from demur.scores.gram import Gram
from demur.scores.joint import CsiEnsemble, JointMaxLogit
from demur.scores.knn import CentredNeighbour, NearestNeighbours
from demur.scores.logits import Energy, GeneralisedEntropy, MaxLogit, MaxSoftmax
from demur.scores.mahalanobis import LayerMahalanobis, Mahalanobis, RelativeMahalanobis
from demur.scores.odin import GeneralisedOdin, Odin, SearchedOdin
from demur.scores.patches import PatchDistance
from demur.scores.react import React
from demur.scores.readouts import MEASURE, ReadoutMeasure
from demur.scores.spec import ScoreSpec, ScoreTerm
from demur.scores.vim import VirtualLogit

_SCORES_BY_THEMSELVES: dict[str, Callable[..., Detector]] = {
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
    "patch-distance": PatchDistance,
    "class-axis": ClassAxis,
    "class-distance": ClassDistance,
    "shifted-axis": ShiftedAxis,
}
DETECTORS: dict[str, Callable[..., Detector]] = {
    **_SCORES_BY_THEMSELVES,
    "joint-max-logit": JointMaxLogit,
    MEASURE: ReadoutMeasure,
    CORRUPTION: CorruptionEstimate,
    OUTLIERS: OutlierLikeness,
}


def _sum(name: str, scale: str, weights: dict[str, float]) -> ScoreSpec:
    return ScoreSpec(name, tuple(ScoreTerm(one, weight, scale) for one, weight in weights.items()))


_ENERGY_KNN = replace(_sum("energy-knn", "standard", {"energy": 1, "knn": 1}), averages_views=True)
_JOINT = ScoreTerm("joint-max-logit", 2, "standard", network=1)
_SUMS_OF_RANKS: dict[str, dict[str, float]] = {
    "msp-mahalanobis": {"msp": 1, "mahalanobis": 1},
    "logit-knn": {"max-logit": 1, "centred-knn": 1},
    "logit-knn-mahalanobis": {"max-logit": 1, "centred-knn": 1, "mahalanobis": 1},
    "logit2-knn-mahalanobis": {"max-logit": 2, "centred-knn": 1, "mahalanobis": 1},
    "axis-distance": {"class-axis": 1, "class-distance": 1},
    "shifted-axis-distance": {"shifted-axis": 1.5, "class-distance": 1},
    "axis-distance-logit-knn": {
        "class-axis": 1,
        "class-distance": 1,
        "max-logit": 1,
        "centred-knn": 1,
    },
}
SCORES: dict[str, ScoreSpec] = {
    **{name: _sum(name, "raw", {name: 1}) for name in _SCORES_BY_THEMSELVES},
    **{name: _sum(name, "rank", weights) for name, weights in _SUMS_OF_RANKS.items()},
    "energy-knn": _ENERGY_KNN,
    "energy-knn-joint": replace(_ENERGY_KNN.plus(_JOINT), name="energy-knn-joint"),
}
_GRAM_UP_TO = {
    f"gram-{orders}": ScoreSpec(
        f"gram-{orders}", (ScoreTerm("gram", parameters={"orders": orders}),)
    )
    for orders in range(1, 11)
}


def register_score(name: str, make: Callable[[TestViews], Detector]) -> None:
    """Add a detector of your own. Register it again before loading a model that uses it."""
    if name in SCORES or name in DETECTORS:
        raise DemurError(f"There is already a score called '{name}'.")
    DETECTORS[name], SCORES[name] = make, _sum(name, "raw", {name: 1})


def preset(name: str, backbones: int = 1) -> ScoreSpec:
    """Several frozen backbones each get all of its terms, on a common scale."""
    spec = _GRAM_UP_TO.get(name) or look_up("score", name, SCORES)
    if backbones < 2:
        return spec
    scaled = [replace(one, scale="standard") if one.scale == "raw" else one for one in spec.terms]
    terms = (replace(term, network=index) for index in range(backbones) for term in scaled)
    return replace(spec, terms=tuple(terms))


def build(spec: ScoreSpec, views: TestViews) -> Ensemble:
    makers = (look_up("score", term.detector, DETECTORS) for term in spec.terms)
    detectors = [
        make(views, **term.parameters) for make, term in zip(makers, spec.terms, strict=True)
    ]
    return Ensemble(spec, detectors, views)


def make_detector(name: str, views: TestViews, networks: Sequence[Classifier] = ()) -> Ensemble:
    """With `networks`, also check that they can give this score."""
    detector = build(preset(name, frozen_count(networks)), views)
    if networks and (obstacle := detector.obstacle(networks)):
        raise DemurError(f"The score '{name}' {obstacle}.")
    return detector


def frozen_count(networks: Sequence[Classifier]) -> int:
    return sum(network.spec.frozen for network in networks)


def plain_needs(networks: Sequence[Classifier]) -> Needs:
    """The features that a model's class heads read."""
    return Needs.union([Needs(network=index) for index in range(frozen_count(networks) or 1)])


def usable_scores(views: TestViews, networks: Sequence[Classifier]) -> list[str]:
    detectors = {name: build(preset(name, frozen_count(networks)), views) for name in SCORES}
    return [name for name, detector in detectors.items() if detector.obstacle(networks) is None]
