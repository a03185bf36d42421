"""The learnt score's readouts: several vectors for each image from one pass, and their vote."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from demur.augment.fixed_views import PLAIN
from demur.features.outputs import Needs, Outputs
from demur.networks.network import COLOURS, FEATURES, NetworkOutput
from demur.scores.detector import Detector, TestViews
from demur.scores.discriminant import MEASURES, Discriminant
from demur.scores.spec import ReadoutSpec

MEASURE = "readout"
_SHARPNESS = 4  # tuned as the constants of `discriminant` were
_CHANNELS_SAMPLED = 192  # a share of variance is a mean over channels, so some show it
_IMAGES_AT_ONCE = 16  # widened from half precision within the processor's cache
_REASONS = {FEATURES: "as a whole it fits no class", COLOURS: "its colours fit no class"}
_ROWS, _COLUMNS = ("top", "", "bottom"), ("left", "", "right")
_NAMED_SHARE = 0.3  # of the weight, in one ninth of the image


def place_weights(cells: Tensor, labels: Tensor) -> Tensor:
    """Where the classes differ: (rows, columns), from cells of (N, rows, columns, channels).

    A cell's weight is (b / the largest b)^4, where b is the share of its variance that lies
    between classes, less the (classes - 1) / N that chance gives.
    """
    values = cells[..., :_CHANNELS_SAMPLED].float()
    values = values - values.mean(dim=0)
    members = (labels.unique()[:, None] == labels).float()
    sums = (members / members.sum(dim=1, keepdim=True).sqrt()) @ values.flatten(1)
    between = sums.square().sum(dim=0).view(values.shape[1:]).sum(dim=2)
    total = values.square_().sum(dim=(0, 3)).clamp(min=1e-12)
    share = (between / total - (len(members) - 1) / len(labels)).clamp(min=1e-6)
    return (share / share.max()) ** _SHARPNESS


class CorruptedViews(NamedTuple):
    """Of some of a set's images."""

    outputs: Outputs
    of_image: Tensor  # each image's row in `outputs`, or -1

    @classmethod
    def of(cls, outputs: Outputs, rows: Tensor, images: int) -> "CorruptedViews":
        """`rows` rise, and name the images of which `outputs` are the views."""
        places = torch.arange(len(rows), device=rows.device)
        return cls(outputs, rows.new_full((images,), -1).index_copy(0, rows, places))

    def among(self, images: Tensor) -> "CorruptedViews":
        return self._replace(of_image=self.of_image[images])


class Readout(nn.Module):
    """One unit vector for each image. A grid of cells is averaged where the classes differ."""

    places: Tensor

    def __init__(self, spec: ReadoutSpec) -> None:
        super().__init__()
        self.spec, self.discriminant = spec, Discriminant()

    def fit(self, outputs: Outputs, labels: Tensor, corrupted: CorruptedViews | None) -> Tensor:
        """Returns the images' vectors. Corrupted views count as further images of their class, so
        that the directions in which they differ are damped."""
        if (source := self._source(outputs)).ndim == 4:
            self.register_buffer("places", place_weights(source, labels))
        points = vectors = self.vectors(outputs)
        if corrupted is not None:
            has_view = corrupted.of_image >= 0
            views = self.vectors(corrupted.outputs)[corrupted.of_image[has_view]]
            points, labels = torch.cat([vectors, views]), torch.cat([labels, labels[has_view]])
        self.discriminant.fit(points, labels, outputs.passes[0, PLAIN].logits.shape[1])
        return vectors

    def vectors(self, outputs: Outputs) -> Tensor:
        if (source := self._source(outputs)).ndim == 2:
            return normalize(source)
        cells = source.flatten(1, 2)
        pieces = cells.split(_IMAGES_AT_ONCE) if cells.dtype == torch.half else [cells]
        return normalize(torch.cat([self.places.flatten() @ one.float() for one in pieces]))

    @property
    def reason(self) -> str:
        if self.spec.source in _REASONS:
            return _REASONS[self.spec.source]
        places = self.places.cpu().repeat_interleave(3, 0).repeat_interleave(3, 1)
        ninths = places.unflatten(0, (3, -1)).unflatten(2, (3, -1)).sum(dim=(1, 3))
        if ninths.max() < _NAMED_SHARE * ninths.sum():
            return "its details, across the image, fit no class"
        row, column = divmod(int(ninths.argmax()), 3)
        place = f"{_ROWS[row]} {_COLUMNS[column]}".strip() or "centre"
        return f"its details at the {place}, where the classes differ, fit no class"

    def _source(self, outputs: Outputs) -> Tensor:
        found = outputs.passes[self.spec.network, PLAIN]
        return found.features if self.spec.source == FEATURES else found.extra[self.spec.source]


class Readouts(nn.Module):
    """To an ensemble's terms these stand in for the networks. They vote on the class, and each is
    then measured against that one class, so that readouts that disagree raise the score."""

    def __init__(self, specs: Sequence[ReadoutSpec]) -> None:
        super().__init__()
        self.each = cast(Sequence[Readout], nn.ModuleList(map(Readout, specs)))
        networks = sorted({spec.network for spec in specs})
        self.needs = Needs(parts=tuple(Needs(network=index, cells=True) for index in networks))

    def fit(
        self, outputs: Outputs, labels: Tensor, corrupted: CorruptedViews | None = None
    ) -> Outputs:
        """Returns the images' vectors side by side, as features."""
        vectors = torch.cat([one.fit(outputs, labels, corrupted) for one in self.each], dim=1)
        return Outputs.of(outputs.passes[0, PLAIN].logits, vectors)

    def fit_outliers(self, outputs: Outputs) -> None:
        for readout in self.each:
            readout.discriminant.fit_outliers(readout.vectors(outputs))

    def vectors(self, outputs: Outputs) -> list[Tensor]:
        return [readout.vectors(outputs) for readout in self.each]

    def forward(self, outputs: Outputs) -> Outputs:
        vectors = self.vectors(outputs)
        votes = vectors[0].new_tensor([readout.spec.vote for readout in self.each])
        logits, measures = voted([one.discriminant for one in self.each], vectors, votes)
        read = NetworkOutput(logits, torch.cat(vectors, dim=1), {MEASURE: measures})
        return Outputs({(0, PLAIN): read})


def spans_of(discriminants: Sequence[Discriminant], vectors: Sequence[Tensor]) -> Tensor:
    """(N, classes, readouts)."""
    return torch.stack([one.spans(own) for one, own in zip(discriminants, vectors, strict=True)], 2)


def voted(
    discriminants: Sequence[Discriminant], vectors: Sequence[Tensor], votes: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits, and the likeliest class's (N, readouts, measures)."""
    logits = -(spans_of(discriminants, vectors) * votes).sum(dim=2)
    guesses = logits.argmax(dim=1)
    measures = [one(own, guesses) for one, own in zip(discriminants, vectors, strict=True)]
    return logits, torch.stack(measures, dim=1)


class ReadoutMeasure(Detector):
    """One measure of one readout."""

    def __init__(self, views: TestViews, readout: int, measure: str) -> None:
        super().__init__(views)
        self.readout, self.measure = readout, MEASURES.index(measure)

    def forward(self, outputs: Outputs) -> Tensor:
        return outputs.at(PLAIN).extra[MEASURE][:, self.readout, self.measure]
