"""The model file. docs/formats.md describes it."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from demur.base import tensor_file
from demur.base.errors import DemurError, first_line
from demur.base.files import PathLike
from demur.base.version import VERSION
from demur.calibration.abstention import ErrorBound, LabelSets
from demur.calibration.class_offsets import ClassOffsets
from demur.calibration.conformal import Calibration
from demur.formats.migrations import upgraded_model
from demur.images.decode import Preprocess
from demur.model import sources
from demur.model.heat import HeatMaps
from demur.model.reference import Examples, HeldOut
from demur.model.rule import DecisionRule
from demur.model.seen import FINGERPRINT_SIZE, OUTLIER, SeenImages
from demur.model.state import FORMAT_VERSION, ModelState
from demur.model.training_features import TrainingFeatures
from demur.networks import tiles
from demur.networks.backbones import timm_backbone
from demur.networks.network import Classifier, Network, NetworkSpec
from demur.networks.quantization import packing
from demur.networks.wrap.copying import own_copy
from demur.networks.wrap.wrapped import Wrapped
from demur.scores.detector import TestViews
from demur.scores.ensemble import Ensemble
from demur.scores.patches import PatchDistance
from demur.scores.registry import build
from demur.scores.spec import ScoreSpec

MAX_SIDE, MAX_VIEWS, MAX_NETWORKS, MAX_DEPTH = 2048, 64, 8, 256


_FOR_TEACHING = ("training_features", "training_patches")


def write(state: ModelState, path: PathLike) -> None:
    examples = state.examples
    if examples is not None and state.is_private:
        examples = replace(examples, paths=(), pictures=())
    heat = [] if state.heat is None else [state.heat]
    terms = list(state.detector.terms)
    header = {
        "demur_version": VERSION,
        "classes": state.classes,
        "networks": [network.spec.as_dict() for network in state.networks],
        "preprocess": state.preprocess.as_dict(),
        "views": state.views.as_dict(),
        "score": state.detector.spec.as_dict(),
        "temperature": state.temperature,
        "false_alarm": state.false_alarm,
        "approximate": state.approximate,
        "per_class": state.calibration.per_class,
        "confidence": state.calibration.confidence,
        "error_bound": state.rule.error_bound and asdict(state.rule.error_bound),
        "label_sets": state.rule.label_sets and asdict(state.rule.label_sets),
        "patch_banks": [
            {
                "term": terms.index(one.patches) if one.patches in terms else None,
                "usual": one.usual,
                "high": one.high,
                "parameters": one.patches.settings,
            }
            for one in heat
        ],
        "private": state.is_private,
        "example_paths": [] if examples is None else list(examples.paths),
        "record": state.shown_record,
    }
    tensors = state.detector.state_dict(prefix="detector.")
    tensors |= state.calibration.state_dict(prefix="calibration.")
    if state.rule.class_offsets is not None:
        tensors |= state.rule.class_offsets.state_dict(prefix="class_offsets.")
    for index, one in enumerate(heat):
        if one.patches not in terms:
            tensors |= one.patches.state_dict(prefix=f"patch_banks.{index}.")
    for prefix, arrays in (
        ("fitted_on", state.fitted_on.as_arrays()),
        ("calibrated_on", state.calibrated_on.as_arrays()),
        ("held_out", state.held_out.as_arrays() if state.held_out else {}),
        ("examples", examples.as_arrays() if examples else {}),
        *((name, kept.packed()) for name in _FOR_TEACHING if (kept := getattr(state, name))),
    ):
        for name, array in arrays.items():  # NumPy gives an empty array strides that torch refuses
            stored = torch.from_numpy(array).clone(memory_format=torch.contiguous_format)
            tensors[f"{prefix}.{name}"] = stored
    for index, network in enumerate(state.networks):
        weights = network.state_dict(prefix=f"networks.{index}.")
        tensors |= packing.packed(weights) if network.spec.eight_bit else weights
    tensor_file.write(path, "model", FORMAT_VERSION, tensors, header)
    sources.remember(state)


def read(
    path: PathLike, network: nn.Module | None = None, needs_weights: bool = True
) -> ModelState:
    """Without `needs_weights`, a network that only its owner can build is left as a stand-in."""
    tensors, header = tensor_file.read(path, "model", FORMAT_VERSION)
    try:
        return _state(*upgraded_model(tensors, header), network, needs_weights)
    except DemurError as error:
        raise DemurError(f"{path}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise DemurError(f"{path} is damaged: its description is not valid ({cause}).") from error


def _state(
    tensors: dict[str, Tensor], header: dict[str, Any], given: nn.Module | None, needs_weights: bool
) -> ModelState:
    def under(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    def arrays_under(prefix: str) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in under(prefix).items()}

    if len(header["patch_banks"]) > 1:
        raise DemurError("It was made by a newer demur, with parts that this one lacks. Upgrade.")
    preprocess, views = (
        Preprocess.from_dict(header["preprocess"]),
        TestViews.from_dict(header["views"]),
    )
    specs = [NetworkSpec.from_dict(stored) for stored in header["networks"]]
    classes = tuple(map(str, header["classes"]))
    _check_claims(preprocess, views, specs, classes)
    if given is not None and not specs[0].wrapped:
        raise DemurError("network= is only for a model made by demur.wrap.")
    networks = [
        _network(spec, under(f"networks.{index}."), given, needs_weights)
        for index, spec in enumerate(specs)
    ]
    detector = build(ScoreSpec.from_dict(header["score"]), views)
    detector.restore(under("detector."))
    scores, guesses = tensors["calibration.scores"], tensors["calibration.guesses"]
    if scores.shape != guesses.shape or int(guesses.max()) >= len(classes):
        raise ValueError("the calibration does not match the classes")
    calibration = Calibration(
        scores, guesses, len(classes), header["per_class"], header["confidence"]
    )
    temperature, rate = float(header["temperature"]), float(header["false_alarm"])
    class_offsets = ClassOffsets(**stored) if (stored := under("class_offsets.")) else None
    bound = ErrorBound(**header["error_bound"]) if header["error_bound"] else None
    sets = LabelSets(**header["label_sets"]) if header["label_sets"] else None
    held_out, examples = arrays_under("held_out."), arrays_under("examples.")
    return ModelState(
        networks,
        classes,
        preprocess,
        views,
        DecisionRule(detector, temperature, calibration, rate, class_offsets, bound, sets),
        bool(header["approximate"]),
        _seen(arrays_under("fitted_on.")),
        _seen(arrays_under("calibrated_on.")),
        dict(header["record"]),
        bool(header["private"]),
        header["format_version"],
        HeldOut(**held_out) if held_out else None,
        Examples.from_arrays(examples, header["example_paths"]) if examples else None,
        _heat(header["patch_banks"], under("patch_banks.0."), detector, views),
        *(_kept(arrays_under(f"{name}."), len(classes)) for name in _FOR_TEACHING),
    )


def _kept(arrays: dict[str, np.ndarray], classes: int) -> TrainingFeatures | None:
    kept = TrainingFeatures.unpacked(arrays) if arrays else None
    if kept is not None and not OUTLIER <= kept.labels.min() <= kept.labels.max() < classes:
        raise ValueError("the training features do not match the classes")
    return kept


def _seen(arrays: dict[str, np.ndarray]) -> SeenImages:
    seen = SeenImages(**arrays)
    if seen.fingerprints.shape != (len(seen.labels), FINGERPRINT_SIZE):
        raise ValueError("the fingerprints do not match their labels")
    return seen


def _heat(
    banks: list[dict[str, Any]], tensors: dict[str, Tensor], detector: Ensemble, views: TestViews
) -> HeatMaps | None:
    if not banks:
        return None
    (bank,) = banks
    own = PatchDistance(views, **bank["parameters"])
    patches = own if bank["term"] is None else detector.terms[bank["term"]]
    if not isinstance(patches, PatchDistance):
        raise ValueError("the heat maps' term has no patch bank")
    if bank["term"] is None:
        patches.restore(tensors)
    return HeatMaps(patches, bank["usual"], bank["high"])


def _check_claims(
    preprocess: Preprocess, views: TestViews, specs: list[NetworkSpec], classes: tuple[str, ...]
) -> None:
    size, every_view = (preprocess.height, preprocess.width), views.shifted + views.random
    within_limits = (
        1 <= min(size) <= max(size) <= tiles.MOST_SIDE
        and math.prod(size) <= 2 * tiles.MOST_PIXELS
        and all(max(spec.backbone_size) <= MAX_SIDE for spec in specs)
        and all(spec.tiles.lie_in(spec.size) for spec in specs if spec.tiles)
        and 1 <= len(specs) <= MAX_NETWORKS
        and max(len(views.shifted), len(views.random), len(views.transforms)) <= MAX_VIEWS
        and all(max(abs(view.down), abs(view.right)) < min(size) for view in every_view)
        and all(spec.arguments.get("depth", 0) <= MAX_DEPTH for spec in specs)
    )
    if not within_limits:
        raise DemurError("Its header claims more than demur's limits allow.")
    sizes_fit = (
        spec.size == size or (spec.frozen and max(spec.size) <= max(size)) for spec in specs
    )
    if not all(sizes_fit) or any(spec.classes != len(classes) for spec in specs):
        raise ValueError("the networks do not match the classes or the image size")


class _WithoutInitialisers(TorchFunctionMode):
    """On tensors without memory they do nothing, but import sympy, which takes half a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == nn.init.__name__:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _network(
    spec: NetworkSpec, weights: dict[str, Tensor], given: nn.Module | None, needs_weights: bool
) -> Classifier:
    network: Classifier
    if given is not None:
        network = Wrapped(spec, own_copy(given))
    elif spec.eight_bit:
        with torch.device("meta"), _WithoutInitialisers():  # all of it is in the file
            network = Network(spec)
    elif not spec.wrapped:
        network = _built(lambda: Network(spec), weights)
    elif spec.backbone:
        arguments = spec.backbone, spec.arguments, spec.classes
        network = _built(lambda: Wrapped(spec, timm_backbone.create(*arguments)), weights)
    elif needs_weights:
        raise DemurError(
            "It wraps a network that demur cannot build, and a model file holds no code. "
            "Load it in Python with demur.load(path, network=your_network)."
        )
    else:
        return Classifier(spec)
    try:
        (packing.load if spec.eight_bit else nn.Module.load_state_dict)(network, weights)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:300]
        raise DemurError(f"The stored weights do not fit the network: {detail}") from error
    network.eval().requires_grad_(False)
    if isinstance(network, Wrapped) and given is not None:
        network.check_probe()
    return network if spec.wrapped else network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _built(make: Callable[[], Classifier], weights: dict[str, Tensor]) -> Classifier:
    """Sized first without memory, so that a header cannot ask for more than the file holds."""
    with suppress(NotImplementedError), torch.device("meta"):  # a few timm models need real values
        claimed = sum(parameter.numel() for parameter in make().parameters())
        if claimed > sum(tensor.numel() for tensor in weights.values()):
            raise DemurError("Its header claims a larger network than the file holds.")
    with torch.random.fork_rng(devices=[]):
        return make()
