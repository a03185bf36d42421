"""A classifier trained elsewhere, seen as one of ours."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from demur.base.errors import DemurError, unknown_name
from demur.networks import timm_backbone
from demur.networks.network import Classifier, NetworkOutput, NetworkSpec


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
    """The features are what enters the layer if it is linear, and else what leaves it."""

    def __init__(self, spec: NetworkSpec, network: nn.Module) -> None:
        super().__init__(spec)
        self.network = network
        names = [name for name, _ in network.named_modules()]
        if spec.layer not in names:
            raise unknown_name("layer", str(spec.layer), names)

    @property
    def layer(self) -> nn.Module:
        return self.network.get_submodule(self.spec.layer or "")

    def forward(self, images: Tensor) -> NetworkOutput:
        seen: list[Tensor] = []

        def keep(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            seen.append(pooled(inputs[0] if isinstance(module, nn.Linear) else output))

        with watching([self.layer], keep):
            logits = logits_of(self.network(self.normalised(images).contiguous()))
        if not seen:
            raise DemurError(f"The layer '{self.spec.layer}' does not run in the forward pass.")
        return NetworkOutput(logits.float(), seen[-1], {})

    def stages(self) -> list[nn.Module]:
        return timm_backbone.stages_of(self.network) or [
            child
            for child in self.network.children()
            if any(isinstance(module, nn.Conv2d) for module in child.modules())
        ]

    def linear_head(self) -> nn.Linear | None:
        is_head = isinstance(self.layer, nn.Linear) and self.layer.out_features == self.spec.classes
        return self.layer if is_head else None  # type: ignore[return-value]


def logits_of(output: Any) -> Tensor:
    logits = getattr(output, "logits", output[0] if isinstance(output, tuple | list) else output)
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise DemurError("The network must return logits of shape (images, classes).")
    return logits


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
                logits = logits_of(network(example))
                twin = timm_backbone.create(architecture, arguments, logits.shape[1]).eval()
                twin.load_state_dict(network.state_dict())
                if torch.allclose(twin.to(example.device)(example), logits, atol=1e-5):
                    return architecture, arguments
        except (TypeError, RuntimeError, AssertionError, DemurError):
            continue
    return "", {}
