"""One pass for all detectors: compute what they need, each thing once."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from operator import itemgetter

import torch
from torch import Tensor, nn

from demur.augment.batching import to_float
from demur.augment.fixed_views import PLAIN, View
from demur.base.devices import exact_float32
from demur.features.outputs import Needs, Nudge, Outputs, Pass
from demur.networks.network import Classifier, NetworkOutput
from demur.networks.quantization import eight_bit
from demur.networks.wrap.wrapped import pooled, watching

# Pixels in one forward pass: about what keeps a CPU in its cache, and a GPU busy.
_PIXELS_PER_PASS = {"cpu": 16 * 224 * 224, "cuda": 64 * 224 * 224}
_MOST_PER_PASS = {"cpu": 128, "cuda": 2048}
_GRAM_LAYERS = (nn.Conv2d, nn.ReLU, nn.GELU)


def passes_for(needs: Needs) -> list[Pass]:
    wanted = []
    for part in needs.flat():
        inner = (PLAIN,) if part.layers or part.gram_orders else ()
        wanted += [(part.network, version) for version in (*part.views, *part.also, *inner)]
    return list(dict.fromkeys(wanted))


def batch_size_for(networks: Sequence[Classifier], needs: Needs) -> int:
    (height, width), kind = networks[0].spec.size, networks[0].mean.device.type
    per_pass = min(_MOST_PER_PASS[kind], _PIXELS_PER_PASS[kind] // (height * width))
    return max(1, per_pass * len(networks) // max(1, len(passes_for(needs))))


def run(
    networks: Sequence[Classifier], pixels: Tensor, needs: Needs, bf16: bool = False
) -> Outputs:
    """`pixels` are uint8 NHWC. Everything that comes back is float32. A batch that the GPU has no
    room for, as with gradients or Gram matrices, is run in halves."""
    try:
        return _run(networks, pixels, needs, bf16)
    except torch.OutOfMemoryError:
        if len(pixels) < 2:
            raise
    # Outside the handler, whose traceback still holds the failed pass's tensors.
    return Outputs.cat([run(networks, half, needs, bf16) for half in pixels.chunk(2)])


def _run(networks: Sequence[Classifier], pixels: Tensor, needs: Needs, bf16: bool) -> Outputs:
    images = to_float(pixels.to(networks[0].mean.device))
    wanted = passes_for(needs)

    def passes_of(index: int) -> dict[Pass, NetworkOutput]:
        network = networks[index]
        own = [part for part in needs.flat() if part.network == index]
        versions = [version for owner, version in wanted if owner == index]
        layers, patches = any(part.layers for part in own), any(part.patches for part in own)
        orders = max((part.gram_orders for part in own), default=0)
        nudges = [version for version in versions if isinstance(version, Nudge)]
        views = [version for version in versions if isinstance(version, View)]
        results: dict[View | Nudge, NetworkOutput] = {}
        with _precision(images.device, bf16), eight_bit.suspended(needs.looks_inside):
            if layers or orders or patches:
                results[PLAIN] = _looking_inside(network, images, layers, orders, patches)
                views.remove(PLAIN)
            inputs = [view(images) for view in views] + _nudged(network, images, nudges)
            if inputs:
                found = _together(network, inputs)
                results.update(zip([*views, *nudges], found, strict=True))
        return {(index, version): heads for version, heads in results.items()}

    if _leaves_cores_idle(networks, images, needs):
        # The precision is the whole process's, so no thread may be the one to set it back.
        with exact_float32(images.device), ThreadPoolExecutor(len(networks)) as pool:
            by_network = list(pool.map(passes_of, range(len(networks))))
    else:
        by_network = list(map(passes_of, range(len(networks))))
    passes = {key: heads for own in by_network for key, heads in own.items()}
    return Outputs(passes, [network.linear_head() for network in networks], needs)


def _leaves_cores_idle(networks: Sequence[Classifier], images: Tensor, needs: Needs) -> bool:
    """Whether to run the networks side by side. In 8 bits, an image takes one thread in each."""
    if torch.compiler.is_exporting() or needs.looks_inside or eight_bit.is_suspended():
        return False
    in_eight_bits = sum(network.runs_in_eight_bits for network in networks)
    return in_eight_bits > 1 and len(images) < torch.get_num_threads()


@contextmanager
def _precision(device: torch.device, bf16: bool) -> Iterator[None]:
    if bf16:
        with torch.autocast(device.type, torch.bfloat16):
            yield
    else:
        with exact_float32(device):
            yield


@torch.no_grad()
def _together(network: Classifier, inputs: list[Tensor]) -> list[NetworkOutput]:
    if len(inputs) == 1:
        return [network(inputs[0])]
    joined = torch.cat([images.permute(0, 2, 3, 1) for images in inputs]).permute(0, 3, 1, 2)
    stacked = network(joined).map(lambda values: values.unflatten(0, (len(inputs), -1)))
    return [stacked.map(itemgetter(index)) for index in range(len(inputs))]


@torch.no_grad()
def _looking_inside(
    network: Classifier, images: Tensor, layers: bool, orders: int, patches: bool
) -> NetworkOutput:
    found: dict[str, Tensor] = {}

    def keep_mean(module: nn.Module, inputs: object, output: Tensor) -> None:
        channels_last = output.ndim == 4 and "Swin" in type(module).__name__
        found[f"layer{len(found)}"] = pooled(output, channels_last)

    def keep_gram(module: nn.Module, inputs: object, output: Tensor) -> None:
        if output.ndim == 4:
            found[f"gram{len(found)}"] = gram_row_sums(output, orders)

    gram_layers = [module for module in network.modules() if isinstance(module, _GRAM_LAYERS)]
    with (
        watching(network.stages() if layers else [], keep_mean),
        watching(gram_layers if orders else [], keep_gram),
    ):
        heads = network(images, patches=True) if patches else network(images)
    return heads._replace(extra={**heads.extra, **found})


def gram_row_sums(maps: Tensor, orders: int) -> Tensor:
    """The p-th root of each row sum of F^p (F^p)', for p = 1 to `orders`.

    A row sum is F_c^p . (sum over channels of F^p), so the matrix is never formed. The maps are
    scaled to at most 1 and widened first: their 20th powers do not fit in float32.
    """
    flat = maps.flatten(2).double()
    scale = flat.abs().amax(dim=(1, 2), keepdim=True).clamp(min=1e-30)
    base = flat / scale
    power, roots = base, []
    for order in range(1, orders + 1):
        power = power * base if order > 1 else base
        sums = (power @ power.sum(dim=1).unsqueeze(2)).squeeze(2)
        roots.append(sums.sign() * sums.abs() ** (1 / order))
    return (torch.stack(roots, dim=1) * scale**2).float()


def _nudged(network: Classifier, images: Tensor, nudges: list[Nudge]) -> list[Tensor]:
    directions = {}
    for temperature in {nudge.temperature for nudge in nudges}:
        with torch.inference_mode(False), torch.enable_grad():
            start = images.clone().requires_grad_()
            heads = network(start)
            if temperature is None:
                sureness = heads.extra["cosine"]
            else:
                sureness = (heads.logits / temperature).log_softmax(dim=1)
            (gradient,) = torch.autograd.grad(sureness.max(dim=1).values.sum(), start)
        directions[temperature] = gradient.sign()
    return [images + nudge.step * directions[nudge.temperature] for nudge in nudges]
