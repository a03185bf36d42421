"""One ONNX file that gives the model's verdicts with onnxruntime alone."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from demur.base.errors import DemurError, require
from demur.base.files import PathLike, check_writable, replacing
from demur.base.messages import say, warn
from demur.base.progress import progress
from demur.calibration.splits import sample_of
from demur.datasets.dataset import Dataset
from demur.datasets.sources import Data, open_unlabelled
from demur.datasets.store import DecodedImages, decode_all
from demur.features import runner
from demur.formats import onnx_graph, onnx_int8
from demur.model.rule import Judge
from demur.model.state import ModelState
from demur.runtime.exported import ExportedModel
from demur.runtime.verdicts import Verdicts

TOLERANCE = 1e-3
MOST_CHECKED = 1000
MOST_BYTES = 2_100_000_000  # protobuf's limit, less room for the graph
_MOST_CHANGED = 0.02


def export(
    state: ModelState, path: PathLike, check_on: Data = None, int8: bool = False
) -> dict[str, Any]:
    _check_that_it_can(state, int8)
    require("onnxscript", "export")
    check_writable(path)
    if check_on is not None:
        images = decode_all(sample_of(open_unlabelled(check_on), MOST_CHECKED), state.preprocess)
    else:
        images = onnx_int8.known_images(state, MOST_CHECKED) if int8 else _synthetic(state)
    say("Converting to ONNX.")
    return (_in_eight_bits if int8 else _in_float32)(state, path, images)


def _check_that_it_can(state: ModelState, int8: bool) -> None:
    if state.detector.needs.gradients:
        raise DemurError(
            f"The score '{state.score}' needs gradients, which ONNX cannot compute. "
            "Train with another --score."
        )
    if any(needs.gram_orders for needs in state.detector.needs.flat()):
        warn(f"The score '{state.score}' computes in float64, which TensorRT and OpenVINO lack.")
    size = sum(tensor.nbytes for tensor in state.rule.state_dict().values())
    for network in state.networks:
        shrinks = 4 if int8 and onnx_int8.is_plain_transformer(network) else 1
        size += sum(tensor.nbytes for tensor in network.state_dict().values()) // shrinks
    if size > MOST_BYTES:
        raise DemurError(
            f"The model takes {size / 1e9:.1f} GB. One ONNX file cannot hold a model above 2 GB; "
            "try --int8, or a smaller backbone."
        )


def _in_float32(state: ModelState, path: PathLike, images: DecodedImages) -> dict[str, Any]:
    judge = onnx_graph.judge_in_float32(state)
    with replacing(path) as scratch:
        onnx_graph.save(onnx_graph.convert(judge, state), state, "float32", scratch)
        ours, theirs = _both(judge, ExportedModel(scratch, "cpu"), state, images)
        gap, differs = np.abs(ours.score - theirs.score), ours.unknown != theirs.unknown
        # Distances run into the thousands, where float32 itself is coarser than the tolerance.
        allowed = TOLERANCE * np.maximum(1, np.abs(ours.score) / 10)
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


def _in_eight_bits(state: ModelState, path: PathLike, images: DecodedImages) -> dict[str, Any]:
    with replacing(path) as scratch:
        onnx_graph.save(onnx_int8.convert(state, images), state, "int8", scratch)
        judge = Judge(state.networks, state.rule)
        ours, theirs = _both(judge, ExportedModel(scratch, "cpu"), state, images)
        # Rounding moves a training image away from itself, which no new image would show.
        is_new = ~state.was_fitted_on(images.keys)
        moved = onnx_int8.recalibrated(state, ours.score[is_new], theirs.score[is_new])
        if moved is not None:
            say("8 bits move the scores, so the threshold is moved with them.")
            onnx_graph.save(onnx_int8.convert(moved, images), moved, "int8", scratch)
            theirs = _verdicts_of(ExportedModel(scratch, "cpu"), images)
    labels = (np.where(one.answered, one.guess, -1 - one.unknown) for one in (ours, theirs))
    changed = int(np.not_equal(*labels).sum())
    if changed > _MOST_CHANGED * len(images):
        warn(
            f"8 bits change {changed / len(images):.1%} of these verdicts. Where that is too "
            "many, export without --int8."
        )
    return {
        "images": len(images),
        "largest_score_difference": float(np.abs(ours.score - theirs.score).max()),
        "verdicts_changed": changed,
        "unknown_before": int(ours.unknown.sum()),
        "unknown_after": int(theirs.unknown.sum()),
        "recalibrated": moved is not None,
    }


def _synthetic(state: ModelState) -> DecodedImages:
    coarse = torch.rand(8, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    smooth = nn.functional.interpolate(coarse, state.preprocess.shape[:2], mode="bilinear")
    pixels = (smooth * 255).byte().permute(0, 2, 3, 1).contiguous().numpy()
    return decode_all(Dataset.of("synthetic", pixels), state.preprocess)


@torch.no_grad()
def _both(
    judge: Judge, exported: ExportedModel, state: ModelState, images: DecodedImages
) -> tuple[Verdicts[np.ndarray], Verdicts[np.ndarray]]:
    size = runner.batch_size_for(state.networks, state.detector.needs)
    batches = _shown("Checking in PyTorch", images, size)
    ours = Verdicts.joined([judge(torch.from_numpy(pixels)).numpy() for pixels in batches])
    return ours, _verdicts_of(exported, images)


def _verdicts_of(exported: ExportedModel, images: DecodedImages) -> Verdicts[np.ndarray]:
    batches = _shown("Checking the file", images, exported.batch_size)
    return Verdicts.joined(list(map(exported.decider(), batches)))


def _shown(title: str, images: DecodedImages, size: int) -> Iterable[np.ndarray]:
    with progress(title, len(images)) as advance:
        for pixels in images.batches(size):
            yield pixels
            advance(len(pixels))
