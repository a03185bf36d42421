"""Finding out, by trying it, what a foreign network takes and returns."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from demur.base.errors import DemurError, first_line
from demur.base.messages import say
from demur.networks.wrap.readings import Reading, are_alike, entries_of, rows_of
from demur.networks.wrap.wrapped import watching

_IMAGES = 5  # unlike any number of channels, so that a reshape cannot pass by chance
_MISFITS = (RuntimeError, AssertionError, ValueError, IndexError)


@torch.no_grad()
def example_for(network: nn.Module, size: tuple[int, int]) -> Tensor:
    """Random images with as many channels as the network takes."""
    generator, errors = torch.Generator().manual_seed(0), []
    first = next((one for one in network.modules() if isinstance(one, nn.Conv2d)), None)
    for channels in (1, 3) if first is not None and first.in_channels == 1 else (3, 1):
        example = torch.rand(_IMAGES, channels, *size, generator=generator)
        try:
            output = network(example)
        except TypeError as error:
            raise DemurError(
                f"The network must take one batch of images and nothing else ({first_line(error)})."
            ) from error
        except _MISFITS as error:
            errors.append(first_line(error))
            continue
        if not isinstance(output, Tensor) or output.shape[:1] == (_IMAGES,):
            return example
        errors.append(f"{_IMAGES} images gave the shape {tuple(output.shape)}")
    if first is not None and first.in_channels not in (1, 3) and "channels" in errors[0]:
        raise DemurError(
            f"The network takes {first.in_channels} channels, but demur gives it RGB or grey."
        )
    raise DemurError(
        f"The network cannot take images of {size[1]} x {size[0]} pixels ({errors[0]}). "
        "Give its size=."
    )


@torch.no_grad()
def reading_for(network: nn.Module, example: Tensor, classes: int) -> Reading:
    names = {module: name for name, module in network.named_modules()}
    layers: dict[str, Tensor] = {}  # each layer's last output, in the order of running
    linear_inputs: list[Tensor] = []

    def keep(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        layers.pop(names[module], None)
        if (rows := rows_of(output, len(example))) is not None:
            layers[names[module]] = rows.clone()
        if isinstance(module, nn.Linear):
            linear_inputs[:] = inputs[:1]

    with watching(names, keep):
        output = network(example)
    reading = Reading(_place_of_logits(output, len(example), classes, linear_inputs))
    values = rows_of(reading.pick(output), len(example))
    assert values is not None
    reading = _before_activation(reading, values, layers)
    twice = reading.pick(network(example[:1].expand(2, -1, -1, -1).contiguous()))
    if values.isfinite().all() and not are_alike(values[0], twice[0].flatten()):
        raise DemurError(
            "The network's answer for an image depends on chance, or on the others in its batch, "
            "so no threshold would hold. Look for dropout without training=self.training, or "
            "batch norm without running statistics."
        )
    takes_one = _takes_one_image(network, example, reading, values[0])
    return replace(reading, needs_two_images=not takes_one)


def _place_of_logits(
    output: Any, images: int, classes: int, features: list[Tensor]
) -> int | str | None:
    def fits(value: Any) -> bool:
        rows = rows_of(value, images)
        is_features = any(value is one for one in features)
        return rows is not None and max(2, rows.shape[1]) == classes and not is_features

    entries = {} if isinstance(output, Tensor) else entries_of(output)
    usual = Reading().pick(output) if entries or isinstance(output, Tensor) else None
    if fits(usual):
        return None
    places = [place for place, value in entries.items() if fits(value)]
    named = [place for place in places if str(place).casefold() in ("logits", "logit", "out")]
    if len(named or places) == 1:
        return (named or places)[0]
    kind = type(output).__name__
    if places:
        raise DemurError(
            f"The network returns a {kind} in which {places} could each be the logits. Return "
            "them first in a tuple, or under 'logits' in a dict."
        )
    if (rows := rows_of(entries.get("logits", usual), images)) is not None:
        where = "" if usual is output else f" (in the {kind} that it returns)"
        raise DemurError(
            f"The network has {rows.shape[1]} outputs{where} but there are {classes} classes. "
            "Give classes=[...], a name for each output in order."
        )
    found = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {kind}"
    raise DemurError(f"The network must return logits of shape (images, classes), not {found}.")


def _before_activation(reading: Reading, values: Tensor, layers: dict[str, Tensor]) -> Reading:
    """Scores such as the energy need the logits, which a softmax cannot give back."""

    def is_close(one: Tensor, other: Tensor) -> bool:
        return torch.allclose(one, other, rtol=1e-4, atol=1e-6)

    is_binary = values.shape[1] == 1
    activations: dict[str, Callable[[Tensor], Tensor]] = {"sigmoid": torch.sigmoid}
    if not is_binary:
        activations |= {
            "softmax": lambda z: z.softmax(1),
            "log-softmax": lambda z: z.log_softmax(1),
        }
    for name, logits in reversed(layers.items()):
        if logits.shape == values.shape and not is_close(logits, values):
            for kind, activation in activations.items():
                if is_close(activation(logits), values):
                    say(f"The network ends in a {kind}, so its logits are taken from '{name}'.")
                    return replace(reading, logits_layer=name)
    if not is_binary and (values >= 0).all() and is_close(values.sum(1), torch.ones(len(values))):
        say("The network returns probabilities, so their logarithms stand in for its logits.")
        return replace(reading, probabilities=True)
    return reading


def _takes_one_image(
    network: nn.Module, example: Tensor, reading: Reading, in_batch: Tensor
) -> bool:
    try:
        alone = reading.pick(network(example[:1]))
        return torch.allclose(alone.flatten(), in_batch, rtol=1e-2, atol=1e-3)
    except _MISFITS:
        return False
