"""How far each part of an image is from every part of known images (as in AnomalyDINO, Damm et
al. 2025, and PatchCore, Roth et al. 2022)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.augment.fixed_views import PLAIN
from demur.base.products import dot_products
from demur.features.outputs import Needs, Outputs
from demur.networks.network import Classifier
from demur.scores.detector import Detector, TestViews
from demur.scores.patch_search import ROWS_AT_ONCE, Nearest, PatchSearch, quickest_search

WORST_SHARE = 0.01
_LEAST_PIECE, _MOST_PIECES = 128, 32  # in an export: patches of each image; a few nodes each


def whitened(patches: Tensor, metric: Tensor | None) -> Tensor:
    """Unit vectors of (blocks, ..., features), from patches whose blocks stand side by side."""
    if metric is None:
        return patches[None]
    blocks = zip(patches.chunk(len(metric), dim=-1), metric.float(), strict=True)
    return normalize(torch.stack([dot_products(*one) for one in blocks]), dim=-1)


class PatchDistance(Detector):
    """The mean distance of an image's strangest patches. `fitting.patch_bank` makes its bank.

    Each block of the backbone is searched alone. In one search of them all, the block whose
    patches differ most would choose the neighbours, and the others would hardly count.
    """

    reason = "a part of it is unlike any part of a good image"
    needs = Needs(patches=True)
    # These three have the blocks as their first axis.
    metric: Tensor | None  # lower triangular; shrinks how good patches vary. Older files lack it.
    bank: Tensor  # whitened by it; both are in half precision
    spacing: Tensor  # how far each one's own neighbours are
    votes: Tensor  # of each image, for all blocks. The images have equal shares of the bank.

    def __init__(
        self,
        views: TestViews,
        neighbours: int = 8,
        worst: int | None = None,
        void: int = 0,
        least: float = -2,
        contrast_power: float = 0,
        block_power: float = 1,
    ) -> None:
        """Of the nearest images' votes, the first `void` do not count, and the next `neighbours`
        do. `worst` patches make the score; without it, a share of them all. The defaults are what
        a file that lacks a setting means."""
        super().__init__(views)
        self.neighbours, self.worst, self.void = neighbours, worst, void
        self.least, self.contrast_power, self.block_power = least, contrast_power, block_power
        self.register_buffer("metric", None)
        self._searched: tuple[Tensor, list[PatchSearch]] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        names = "neighbours", "worst", "void", "least", "contrast_power", "block_power"
        return {name: getattr(self, name) for name in names}

    def plain_bank(self) -> Tensor:
        """As the backbone gave it, with the blocks side by side."""
        if self.metric is None:
            return self.bank[0]
        # A general solver fails in MKL on a batch, once a program has set torch's threads.
        metric, bank = self.metric.float(), self.bank.float()
        blocks = torch.linalg.solve_triangular(metric, bank.mT, upper=False).mT
        return normalize(normalize(blocks, dim=2).transpose(0, 1).flatten(1))

    def searches(self) -> list[PatchSearch]:
        """Kept until the bank is replaced or moved: they take longer to make than to use."""
        blocks = self.by_image(self.bank)
        if torch.compiler.is_exporting():
            return [PatchSearch(block) for block in blocks]
        if self._searched is None or self._searched[0] is not self.bank:
            self._searched = self.bank, [quickest_search(block) for block in blocks]
        return self._searched[1]

    def by_image(self, rows: Tensor) -> Tensor:
        """(blocks, images, patches, ...), from a value for each of the bank's patches."""
        return rows.unflatten(1, (len(self.votes), -1))

    def nearest(self, patches: Tensor, barred: Tensor | None = None) -> Iterator[Nearest]:
        """For (N, patches, features) in each block, a piece of every image at a time."""
        if torch.compiler.is_exporting():  # the batch may have any size
            step = max(_LEAST_PIECE, math.ceil(patches.shape[1] / _MOST_PIECES))
        else:
            step = math.ceil(ROWS_AT_ONCE / len(patches))
        for piece in whitened(patches, self.metric).split(step, dim=2):
            blocks = zip(self.searches(), piece, strict=True)
            count = self.void + self.neighbours
            yield Nearest.stacked([search.nearest(own, count, barred) for search, own in blocks])

    def distances_to(
        self, nearest: Nearest, votes: Tensor, spacing: Tensor | None = None
    ) -> Tensor:
        """In each block, how far a patch is from its nearest, less their spacing, by their votes.

        Good patches lie thinly where a part varies much, as at its edges. Plain distances would
        rank those above a faint crack in an even surface. As the first votes are void, and none
        is below `least`, a faulty part among the good ones cannot excuse its like alone.
        """
        spacing = nearest.pick(self.by_image(self.spacing)) if spacing is None else spacing
        excess = (1 - nearest.cosines - spacing).clamp(min=self.least)
        ranks = torch.arange(excess.shape[-1], device=excess.device)
        # The last image that the search lists casts whatever votes are missing.
        missing = (self.void + self.neighbours) * (ranks == ranks[-1])
        votes = votes[nearest.images].float() + missing
        # A running sum, by the operators that exports keep to.
        cast = (votes[..., None] * (ranks[:, None] <= ranks)).sum(dim=-2) - self.void
        counted = cast.clamp(0, self.neighbours) - (cast - votes).clamp(0, self.neighbours)
        return (excess * counted).sum(dim=-1) / self.neighbours

    def combined(self, distances: Tensor, contrast: Tensor) -> Tensor:
        """Each patch's distance, from those in each block. A power above 1 favours a fault that
        one block sees alone. The factor for contrast has a floor, since a fault may be a blank."""
        emphasis = ((1 + contrast) / 2) ** self.contrast_power
        return emphasis * self.over_blocks(distances, self.block_power)

    def over_blocks(self, distances: Tensor, power: float = 1) -> Tensor:
        """Their power mean over the first axis, in which each block counts by its own scale."""
        weights = 1 / self.spacing.std(dim=1, correction=0).clamp(min=1e-6)
        scaled = distances.movedim(0, -1) * (weights / weights.mean())
        return (scaled**power).mean(dim=-1) ** (1 / power)

    def worst_count(self, patches: int) -> int:
        return self.worst or max(1, round(WORST_SHARE * patches))

    def worst_mean(self, distances: Tensor) -> Tensor:
        """(N,), from (N, rows, columns)."""
        return self._worst(distances).values.mean(dim=1)

    def described(self, patches: Tensor, distances: Tensor) -> Tensor:
        """How an image looks as a whole, beside how its strangest places look."""
        flat = patches.flatten(1, 2)
        strangest = flat.take_along_dim(self._worst(distances).indices[:, :, None], dim=1)
        return torch.cat([normalize(part.mean(dim=1)) for part in (flat, strangest)], dim=1)

    def _worst(self, distances: Tensor) -> torch.return_types.topk:
        flat = distances.flatten(1)
        return flat.topk(self.worst_count(flat.shape[1]), dim=1)

    def obstacle(self, networks: Sequence[Classifier]) -> str | None:
        return None if hasattr(self, "bank") else "is that of --one-class alone"

    def distances_of(self, patches: Tensor, contrast: Tensor) -> Tensor:
        """(N, rows, columns)."""
        found = [self.distances_to(one, self.votes) for one in self.nearest(patches.flatten(1, 2))]
        return self.combined(torch.cat(found, dim=2).unflatten(2, patches.shape[1:3]), contrast)

    def distances(self, outputs: Outputs) -> Tensor:
        """Kept with the outputs, since score and heat map both read them."""
        own = outputs.select(self.needs)
        extra = own.at(PLAIN).extra
        if "distances" not in extra:
            extra["distances"] = self.distances_of(own.patches, own.contrast)
        return extra["distances"]

    def forward(self, outputs: Outputs) -> Tensor:
        return self.worst_mean(self.distances(outputs))

    def description(self, outputs: Outputs) -> Tensor:
        return self.described(outputs.select(self.needs).patches, self.distances(outputs))
