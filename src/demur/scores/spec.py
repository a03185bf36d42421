"""What a score is made of. A model file stores this, and not only a name."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from demur.networks.network import COLOURS

LEARNT = "learnt"


@dataclass(frozen=True)
class ReadoutSpec:
    source: str  # a network's features, its colours, or the cells of one of its blocks
    network: int = 0
    vote: float = 1.0  # its weight in naming the class

    @property
    def needs_no_backbone(self) -> bool:
        return self.source == COLOURS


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
    readouts: tuple[ReadoutSpec, ...] = ()  # if any, the terms see these in place of the networks

    def on_its_own_networks(self) -> tuple[list[int], "ScoreSpec"]:
        """The networks that its readouts need, and itself for a model of those alone."""
        kept = sorted({one.network for one in self.readouts if not one.needs_no_backbone})
        readouts = (
            replace(one, network=0 if one.needs_no_backbone else kept.index(one.network))
            for one in self.readouts
        )
        return kept, replace(self, readouts=tuple(readouts))

    def plus(self, *terms: ScoreTerm) -> "ScoreSpec":
        return replace(self, terms=(*self.terms, *terms))

    def has(self, detector: str) -> bool:
        return any(term.detector == detector for term in self.terms)

    def as_dict(self) -> dict[str, Any]:
        return {name: list(v) if type(v) is tuple else v for name, v in asdict(self).items()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ScoreSpec":
        terms = tuple(ScoreTerm(**term) for term in stored["terms"])
        readouts = tuple(ReadoutSpec(**readout) for readout in stored["readouts"])
        return cls(**{**stored, "terms": terms, "readouts": readouts})
