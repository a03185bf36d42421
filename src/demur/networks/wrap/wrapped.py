"""A classifier trained elsewhere, seen as one of ours."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from demur.base.devices import exact_float32
from demur.base.errors import DemurError, unknown_name
from demur.networks.backbones import timm_backbone
from demur.networks.network import Classifier, NetworkOutput, NetworkSpec
from demur.networks.wrap.copying import unwrapped
from demur.networks.wrap.readings import Reading, are_alike

_PROBED = 8  # outputs


@contextmanager
def watching(modules: Iterable[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook(module, inputs, output)` whenever one of the modules runs."""
    handles = [module.register_forward_hook(hook) for module in modules]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def pooled(maps: Tensor, channels_last: bool = False) -> Tensor:
    """The mean over positions, of feature maps or of tokens."""
    if maps.ndim == 4:
        return maps.float().mean(dim=(1, 2) if channels_last else (2, 3))
    return maps.float().mean(dim=1) if maps.ndim == 3 else maps.float()


class Wrapped(Classifier):
    """The features are what enters the layer if it is linear, and else what leaves it.

    A spec with one `mean` is that of a network for grey images.
    """

    def __init__(self, spec: NetworkSpec, network: nn.Module) -> None:
        super().__init__(spec)
        # Models from 0.1 name their layers and weights with the wrapper's prefix.
        has_layer = spec.layer in dict(network.named_modules())
        self.network = network if has_layer else unwrapped(network)
        self.reading = Reading.of(spec.arguments)
        names = [name for name, _ in self.network.named_modules()]
        for name in (spec.layer, self.reading.logits_layer or spec.layer):
            if name not in names:
                raise unknown_name("layer", str(name), names)

    @property
    def layer(self) -> nn.Module:
        return self.network.get_submodule(self.spec.layer or "")

    def forward(self, images: Tensor) -> NetworkOutput:
        count = images.shape[0]
        if self.reading.needs_two_images and count == 1:
            return self(images.expand(2, -1, -1, -1)).map(lambda values: values[:1])
        if len(self.spec.mean) == 1:
            images = rgb_to_grayscale(images)
        seen: list[Tensor] = []
        before_activation: list[Tensor] = []

        def keep(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            features = pooled(_maps_of(module, inputs, output), self.spec.channels_last)
            seen.append(features.reshape(count, -1))

        name = self.reading.logits_layer
        last = [] if name is None else [self.network.get_submodule(name)]
        with (
            watching([self.layer], keep),
            watching(last, lambda _, __, output: before_activation.append(output.clone())),
        ):
            output = self.network(self.normalised(images).contiguous())
        if not seen:
            raise DemurError(f"The layer '{self.spec.layer}' does not run in the forward pass.")
        values = before_activation[-1] if last else self.reading.pick(output)
        return NetworkOutput(self.reading.logits(values.reshape(count, -1)), seen[-1], {})

    @torch.no_grad()
    def probe(self) -> tuple[float, ...]:
        """What tells this network from one with the same weights and other code."""
        shape = 2, len(self.spec.mean), *self.spec.size
        images = (
            torch.arange(math.prod(shape), device=self.mean.device).view(shape) * 37 % 101 / 100
        )
        with exact_float32(images.device):
            outputs = self.reading.pick(self.network(self.normalised(images)))
        return tuple(outputs.flatten()[:_PROBED].nan_to_num().tolist())

    def check_probe(self) -> None:
        if not self.spec.probe:
            return
        stored, found = self.spec.probe, self.probe()
        if len(found) != len(stored) or not are_alike(torch.tensor(stored), torch.tensor(found)):
            raise DemurError(
                "With the stored weights, this network gives other outputs than the one that was "
                "wrapped. Build it with the same code and arguments."
            )

    def stages(self) -> list[nn.Module]:
        return timm_backbone.stages_of(self.network) or [
            child
            for child in self.network.children()
            if any(isinstance(module, nn.Conv2d) for module in child.modules())
        ]

    def linear_head(self) -> nn.Linear | None:
        is_head = isinstance(self.layer, nn.Linear) and self.layer.out_features == self.spec.classes
        return self.layer if is_head else None  # type: ignore[return-value]


def _maps_of(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return inputs[0] if isinstance(layer, nn.Linear) else output


@torch.no_grad()
def has_channels_last(network: nn.Module, layer: nn.Module, example: Tensor) -> bool:
    """Whether the layer's maps have the image's proportions in their middle two axes."""
    shapes: list[torch.Size] = []
    with watching([layer], lambda *call: shapes.append(_maps_of(*call).shape)):
        network(example)
    if not shapes or len(shapes[-1]) != 4:
        return False
    _, first, second, third = shapes[-1]
    height, width = example.shape[2:]

    def is_like_the_image(rows: int, columns: int) -> bool:  # but for rounding in each stride
        return abs(rows * width - columns * height) < max(height, width)

    return third > 1 and is_like_the_image(first, second) and not is_like_the_image(second, third)


def rgb_to_grayscale(images: Tensor) -> Tensor:
    """With the weights of Pillow, OpenCV and torchvision."""
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def last_linear_layer(network: nn.Module, example: Tensor, reading: Reading) -> str:
    """The one that gives the logits; or else the last to run, whichever was declared last."""
    names = {module: name for name, module in network.named_modules()}
    ran: list[tuple[str, Tensor]] = []
    linear = [module for module in names if isinstance(module, nn.Linear)]
    with (
        watching(linear, lambda layer, _, output: ran.append((names[layer], output))),
        torch.no_grad(),
    ):
        logits = reading.pick(network(example)).flatten()
    if not ran:
        raise DemurError("The network has no linear layer. Name its features with layer='...'.")
    heads = [one for one in ran if one[0] == reading.logits_layer or one[1].flatten().equal(logits)]
    return (heads or ran)[-1][0]


def timm_description(network: nn.Module, example: Tensor) -> tuple[str, dict[str, Any]]:
    """The architecture and arguments from which timm builds this very network, or ("", {})."""
    architecture = getattr(network, "pretrained_cfg", {}).get("architecture", "")
    attempts: list[dict[str, Any]] = [{}, {"img_size": list(example.shape[2:])}]
    for arguments in attempts if architecture else []:
        try:
            with torch.no_grad():
                logits = Reading().pick(network(example))
                twin = timm_backbone.create(architecture, arguments, logits.shape[1]).eval()
                twin.load_state_dict(network.state_dict())
                if logits.shape[1] > 1 and torch.allclose(
                    twin.to(example.device)(example), logits, atol=1e-5
                ):
                    return architecture, arguments
        except (TypeError, RuntimeError, AssertionError, IndexError, DemurError):
            continue
    return "", {}
