"""One ONNX file that gives the model's verdicts with onnxruntime alone."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from demur.base.errors import DemurError, require
from demur.base.files import PathLike, replacing, write_json
from demur.base.messages import say
from demur.base.outputs import check_outputs
from demur.base.progress import progress
from demur.calibration.splits import sample_of
from demur.datasets.dataset import Dataset
from demur.datasets.options import DEFAULTS, DataOptions
from demur.datasets.resolve import Data
from demur.datasets.store import DecodedImages, decode_all
from demur.datasets.unlabelled import every_image
from demur.features import runner
from demur.formats import onnx_checks, onnx_graph, onnx_int8
from demur.formats.onnx_checks import TOLERANCE
from demur.model.rule import Judge
from demur.model.state import ModelState
from demur.runtime.exported import ExportedModel
from demur.runtime.onnx_runtime import import_onnxruntime
from demur.runtime.verdicts import Verdicts

MOST_CHECKED, _MOST_PIXELS_CHECKED = 1000, 250_000_000
MOST_BYTES = 2_100_000_000  # protobuf's limit, less room for the graph
# Rounding changes about 2% of the verdicts on photos. Five times that is a network that 8 bits
# do not suit, unless so few images were checked that chance can do it.
_MOST_CHANGED, _CHANGED_BY_CHANCE = 0.1, 10
_CHECKED_IN_FLOAT32 = 64


def export(
    state: ModelState,
    path: PathLike,
    check_on: Data = None,
    int8: bool = False,
    options: DataOptions = DEFAULTS,
) -> dict[str, Any]:
    _check_that_it_can(state, int8)
    import_onnxruntime()  # before the exporter or the quantiser does
    require("onnxscript", "export")
    checks = onnx_checks.path_beside(path)
    check_outputs(export=path, checks=checks)
    check_images = onnx_checks.check_images(state.preprocess)
    height, width, _ = state.preprocess.shape
    most = min(MOST_CHECKED, _MOST_PIXELS_CHECKED // (height * width))
    if check_on is not None:
        images = decode_all(sample_of(every_image(check_on, options), most), state.preprocess)
    elif int8:
        images = onnx_int8.known_images(state, most)
    else:
        images = decode_all(Dataset.of("synthetic", check_images), state.preprocess)
    say("Converting to ONNX.")
    with replacing(path) as scratch:
        found = (_in_eight_bits if int8 else _in_float32)(state, scratch, images)
        write_json(checks, onnx_checks.described(ExportedModel(scratch, "cpu"), check_images))
    return found | {"checks": str(checks)}


def _check_that_it_can(state: ModelState, int8: bool) -> None:
    if state.detector.needs.gradients:
        raise DemurError(
            f"The score '{state.score}' needs gradients, which ONNX cannot compute. "
            "Train with another --score."
        )
    are_transformers = all(network.is_plain_transformer for network in state.networks)
    if int8 and are_transformers and state.detector.needs.looks_inside:
        raise DemurError(
            f"The score '{state.score}' reads the transformer's layers in float32. Export without "
            "--int8, or train with another --score."
        )
    if any(needs.gram_orders for needs in state.detector.needs.flat()):
        say(f"The score '{state.score}' computes in float64, which TensorRT and OpenVINO lack.")
    size = sum(tensor.nbytes for tensor in state.rule.state_dict().values())
    for network in state.networks:
        shrinks = 4 if int8 and network.is_plain_transformer else 1
        size += sum(tensor.nbytes for tensor in network.state_dict().values()) // shrinks
    if size > MOST_BYTES:
        raise DemurError(
            f"The model takes {size / 1e9:.1f} GB. One ONNX file cannot hold a model above 2 GB; "
            "try --int8, or a smaller backbone."
        )


def _in_float32(state: ModelState, file: Path, images: DecodedImages) -> dict[str, Any]:
    judge = onnx_graph.judge_in_float32(state)
    onnx_graph.save(onnx_graph.convert(judge, state), state, file, "float32")
    ours, theirs = _judged(judge, state, images), _verdicts_of(file, images)
    gap, differs = np.abs(ours.score - theirs.score), ours.unknown != theirs.unknown
    allowed = onnx_checks.tolerance_for(ours.score)
    tied = np.abs(ours.score[:, None] - state.rule.thresholds).min(axis=1) <= allowed
    close = np.allclose(ours.probabilities, theirs.probabilities, atol=TOLERANCE)
    if not (close and (gap <= allowed).all()) or (differs & ~tied).any():
        raise DemurError(
            f"The ONNX graph disagrees with PyTorch (scores differ by {gap.max():.2g}), "
            "so no file was written."
        )
    return {
        "images": len(images),
        "largest_score_difference": float(gap.max()),
        "ties_that_differ": int(differs.sum()),
    }


def _in_eight_bits(state: ModelState, file: Path, images: DecodedImages) -> dict[str, Any]:
    onnx_graph.save(proto := onnx_int8.convert(state, images), state, file, "int8")
    judge = Judge(state.networks, state.rule)
    ours, theirs = _judged(judge, state, images), _verdicts_of(file, images)
    # Rounding moves a training image away from itself, which no new image would show.
    is_new = ~state.was_fitted_on(images.keys)
    shown = is_new if is_new.any() else ~is_new
    moved = onnx_int8.recalibrated(state, ours.score[shown], theirs.score[shown])
    if moved is not None:
        say("8 bits move the scores, so the threshold is moved with them.")
        proto = onnx_int8.convert(moved, images)
    tolerance = _score_tolerance(state, images, theirs.score)
    onnx_graph.save(proto, moved or state, file, "int8", tolerance)
    if moved is not None:
        theirs = _verdicts_of(file, images)
    labels = (np.where(one.answered, one.guess, -1 - one.unknown) for one in (ours, theirs))
    changed = int(np.not_equal(*labels).sum())
    if changed > max(_MOST_CHANGED * len(images), _CHANGED_BY_CHANCE):
        raise DemurError(
            f"8 bits change {changed} of {len(images):,} verdicts, so no file was written. "
            "Export without --int8."
        )
    return {
        "images": len(images),
        "largest_score_difference": float(np.abs(ours.score - theirs.score).max()),
        "score_tolerance": tolerance,
        "verdicts_changed": changed,
        "unknown_before": int(ours.unknown.sum()),
        "unknown_after": int(theirs.unknown.sum()),
        "recalibrated": moved is not None,
    }


def _score_tolerance(state: ModelState, images: DecodedImages, scores: np.ndarray) -> float:
    """Runtimes round 8 bits differently. One that is as near to float32 as this one can be twice
    that far from it. Each passes the largest of 64 differences on about 2% of images, so this
    holds for 95% of them."""
    rows = np.arange(0, len(images), -(-len(images) // _CHECKED_IN_FLOAT32))
    exact = _judged(onnx_graph.judge_in_float32(state), state, images.subset(rows))
    return 2 * float(np.abs(exact.score - scores[rows]).max())


@torch.no_grad()
def _judged(judge: Judge, state: ModelState, images: DecodedImages) -> Verdicts[np.ndarray]:
    size = runner.batch_size_for(state.networks, state.detector.needs)
    batches = _shown("Checking in PyTorch", images, size)
    return Verdicts.joined([judge(torch.from_numpy(pixels)).numpy() for pixels in batches])


def _verdicts_of(file: Path, images: DecodedImages) -> Verdicts[np.ndarray]:
    exported = ExportedModel(file, "cpu")
    batches = _shown("Checking the file", images, exported._batch_size)
    return Verdicts.joined(list(map(exported._decider(), batches)))


def _shown(title: str, images: DecodedImages, size: int) -> Iterable[np.ndarray]:
    with progress(title, len(images)) as advance:
        for pixels in images.batches(size):
            yield pixels
            advance(len(pixels))
