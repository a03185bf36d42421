"""What a detector asks of the networks, and what it gets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from demur.augment.fixed_views import PLAIN, View
from demur.networks.network import NetworkOutput


@dataclass(frozen=True)
class Nudge:
    """The image after one signed-gradient step that makes the network surer of its answer."""

    step: float
    temperature: float | None  # None: raise the largest cosine instead of the largest softmax


@dataclass(frozen=True)
class Needs:
    """What a detector asks for. The runner computes each thing once for all detectors."""

    views: tuple[View, ...] = (PLAIN,)  # logits and features are means over these
    also: tuple[View | Nudge, ...] = ()  # further passes, read with `Outputs.at`
    layers: bool = False  # each stage's output
    gram_orders: int = 0
    network: int = 0  # which of the model's networks
    parts: tuple["Needs", ...] = ()  # the needs of the detectors that this one is made of
    patches: bool = False  # the features of each place in the plain view
    cells: bool = False  # a frozen network's cells and colours, which are large to keep

    def flat(self) -> Iterator["Needs"]:
        yield self
        for part in self.parts:
            yield from part.flat()

    @property
    def gradients(self) -> bool:
        return any(isinstance(item, Nudge) for needs in self.flat() for item in needs.also)

    @property
    def looks_inside(self) -> bool:
        return self.gradients or any(needs.layers or needs.gram_orders for needs in self.flat())

    @property
    def features_suffice(self) -> bool:
        """Whether the last features of each view are enough, with a linear head on them."""
        return not (self.looks_inside or any(needs.patches for needs in self.flat()))

    @classmethod
    def union(cls, several: Sequence["Needs"]) -> "Needs":
        return cls(views=(), parts=tuple(several))


Pass = tuple[int, View | Nudge]  # which network, on which version of the image


@dataclass(frozen=True)
class Outputs:
    """Every pass that was run on some images, seen through one detector's needs."""

    passes: dict[Pass, NetworkOutput]
    linear_heads: Sequence[nn.Linear | None] = (None,)
    needs: Needs = Needs()

    @classmethod
    def of(cls, logits: Tensor, features: Tensor, head: nn.Linear | None = None) -> "Outputs":
        """From logits and features that you already have."""
        return cls({(0, PLAIN): NetworkOutput(logits, features, {})}, (head,))

    def select(self, needs: Needs) -> "Outputs":
        return replace(self, needs=needs)

    def at(self, version: View | Nudge) -> NetworkOutput:
        return self.passes[self.needs.network, version]

    @property
    def device(self) -> torch.device:
        return next(iter(self.passes.values())).logits.device

    @property
    def view_logits(self) -> Tensor:
        """Views x images x classes."""
        return torch.stack([self.at(view).logits for view in self.needs.views])

    @property
    def logits(self) -> Tensor:
        """Images x classes, averaged over the views."""
        return self.view_logits.mean(dim=0)

    @property
    def features(self) -> Tensor:
        """Images x features, averaged over the views."""
        return torch.stack([self.at(view).features for view in self.needs.views]).mean(dim=0)

    @property
    def unit_features(self) -> Tensor:
        """Images x features, each of length 1."""
        units = [nn.functional.normalize(self.at(view).features) for view in self.needs.views]
        return nn.functional.normalize(torch.stack(units).mean(dim=0))

    @property
    def joined_features(self) -> Tensor:
        """Images x features: those of every network that ran, side by side, in the plain view."""
        networks = sorted({index for index, _ in self.passes})
        return torch.cat([self.passes[index, PLAIN].features for index in networks], dim=1)

    @property
    def layers(self) -> list[Tensor]:
        """Each stage's output, averaged over positions."""
        return self._numbered("layer")

    @property
    def patches(self) -> Tensor:
        """Images x rows x columns x features, each of length 1."""
        return self.at(PLAIN).extra["patches"]

    @property
    def contrast(self) -> Tensor:
        """Images x rows x columns: each patch's, over the mean of its image."""
        return self.at(PLAIN).extra["contrast"]

    @property
    def grams(self) -> list[Tensor]:
        """Images x orders x channels, for each convolution and activation."""
        return [rows[:, : self.needs.gram_orders] for rows in self._numbered("gram")]

    @property
    def head(self) -> nn.Linear:
        head = self.linear_heads[self.needs.network]
        assert head is not None, "checked by Detector.obstacle"
        return head

    def _numbered(self, kind: str) -> list[Tensor]:
        return [value for name, value in self.at(PLAIN).extra.items() if name.startswith(kind)]

    def pruned(self) -> "Outputs":
        """Without the Gram rows, which are large, unless these needs include them."""
        if any(needs.gram_orders for needs in self.needs.flat()):
            return self
        passes = {
            key: old._replace(extra={k: v for k, v in old.extra.items() if "gram" not in k})
            for key, old in self.passes.items()
        }
        return replace(self, passes=passes)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Outputs":
        return replace(self, passes={key: heads.map(change) for key, heads in self.passes.items()})

    def rows(self, indices: Tensor | slice) -> "Outputs":
        return self.map(lambda values: values[indices])

    def with_head(self, head: nn.Linear, *others: nn.Linear) -> "Outputs":
        """The same frozen features under other heads, one for each network."""
        heads = head, *others
        passes = {
            (index, version): old._replace(logits=heads[index](old.features))
            for (index, version), old in self.passes.items()
        }
        return replace(self, passes=passes, linear_heads=heads)

    def with_classes(self, count: int) -> "Outputs":
        """For readouts, which take from the logits only how many classes there are."""
        passes = {
            key: old._replace(logits=old.logits[:, :count]) for key, old in self.passes.items()
        }
        return replace(self, passes=passes)

    def of_network(self, index: int) -> "Outputs":
        """As if that network were the only one."""
        passes = {(0, version): one for (k, version), one in self.passes.items() if k == index}
        return Outputs(passes, (self.linear_heads[index],))

    @classmethod
    def cat(cls, batches: Sequence["Outputs"]) -> "Outputs":
        passes = {}
        for key, first in batches[0].passes.items():
            parts = [batch.passes[key] for batch in batches]
            passes[key] = NetworkOutput(
                torch.cat([part.logits for part in parts]),
                torch.cat([part.features for part in parts]),
                {name: torch.cat([part.extra[name] for part in parts]) for name in first.extra},
            )
        return replace(batches[0], passes=passes)
