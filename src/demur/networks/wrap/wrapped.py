"""A classifier trained elsewhere, seen as one of ours."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from demur.base.errors import DemurError, unknown_name
from demur.networks.backbones import timm_backbone
from demur.networks.network import Classifier, NetworkOutput, NetworkSpec
from demur.networks.wrap.copying import unwrapped
from demur.networks.wrap.readings import Reading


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
            features = pooled(inputs[0] if isinstance(module, nn.Linear) else output)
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

    def stages(self) -> list[nn.Module]:
        return timm_backbone.stages_of(self.network) or [
            child
            for child in self.network.children()
            if any(isinstance(module, nn.Conv2d) for module in child.modules())
        ]

    def linear_head(self) -> nn.Linear | None:
        is_head = isinstance(self.layer, nn.Linear) and self.layer.out_features == self.spec.classes
        return self.layer if is_head else None  # type: ignore[return-value]


def rgb_to_grayscale(images: Tensor) -> Tensor:
    """With the weights of Pillow, OpenCV and torchvision."""
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def last_linear_layer(network: nn.Module, example: Tensor) -> str:
    """The last to run, which need not be the last one declared."""
    names = {module: name for name, module in network.named_modules()}
    ran: list[nn.Module] = []
    linear = [module for module in names if isinstance(module, nn.Linear)]
    with watching(linear, lambda module, *_: ran.append(module)), torch.no_grad():
        network(example)
    if not ran:
        raise DemurError("The network has no linear layer. Name its features with layer='...'.")
    return names[ran[-1]]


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
