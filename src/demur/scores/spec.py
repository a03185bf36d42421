"""What a score is made of. A model file stores this, and not only a name."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class ScoreTerm:
    """weight x scale(detector(outputs))."""

    detector: str  # a name in `registry.DETECTORS`
    weight: float = 1.0
    scale: str = "raw"  # a name in `scales.SCALES`
    network: int | None = None  # the one network that it sees; None for all of them
    parameters: dict[str, Any] = field(default_factory=dict)  # for the detector's constructor


@dataclass(frozen=True)
class ScoreSpec:
    """offset + the sum of the terms."""

    name: str
    terms: tuple[ScoreTerm, ...]
    offset: float = 0.0
    averages_views: bool = False  # over mirrors and small shifts of the image

    def plus(self, *terms: ScoreTerm) -> "ScoreSpec":
        return replace(self, terms=(*self.terms, *terms))

    def has(self, detector: str) -> bool:
        return any(term.detector == detector for term in self.terms)

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "terms": [asdict(term) for term in self.terms]}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ScoreSpec":
        return cls(**{**stored, "terms": tuple(ScoreTerm(**term) for term in stored["terms"])})
