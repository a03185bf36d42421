"""One ONNX file that gives the model's verdicts with onnxruntime alone."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from demur.base.errors import DemurError, first_line, require
from demur.base.files import PathLike, check_writable, replacing
from demur.base.messages import say
from demur.base.progress import progress
from demur.data.decode import DRAFT_MARGIN
from demur.data.sources import Data, open_unlabelled
from demur.data.splits import spread_sample
from demur.data.store import decode_all
from demur.model.rule import Judge
from demur.model.state import ModelState
from demur.runtime.verdicts import Verdicts
from demur.scores import runner

OPSET = 20
TOLERANCE = 1e-3
MOST_CHECKED = 1000
MOST_BYTES = 2_100_000_000  # protobuf's limit, less room for the graph


class _Graph(nn.Module):
    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self.judge = judge

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        probabilities, score, p_value, unknown = self.judge(images)
        return probabilities, score, p_value.float(), unknown


def export(state: ModelState, path: PathLike, check_on: Data = None) -> dict[str, Any]:
    if state.detector.needs.gradients:
        raise DemurError(
            f"The score '{state.score}' needs gradients, which ONNX cannot compute. "
            "Train with another --score."
        )
    onnx, _, _ = (require(name, "export") for name in ("onnx", "onnxscript", "onnxruntime"))
    check_writable(path)
    batches = _check_images(state, check_on)
    judge = copy.deepcopy(Judge(state.networks, state.rule)).cpu().eval()
    for network in judge.networks:
        network.set_precision("float32")
    say("Converting to ONNX.")
    proto = _convert(judge, state.preprocess.shape)
    for key, value in _metadata(state).items():
        proto.metadata_props.add(key=key, value=value)
    if sum(len(tensor.raw_data) for tensor in proto.graph.initializer) > MOST_BYTES:
        raise DemurError("The model is above 2 GB, the most that one ONNX file can hold.")
    with replacing(path) as scratch:
        onnx.save_model(proto, str(scratch), format="protobuf")
        return _compare(scratch, judge, state, batches)


def _convert(judge: Judge, shape: tuple[int, int, int]) -> Any:
    try:
        with _hushed(), torch.no_grad():
            program = torch.onnx.export(
                _Graph(judge).eval(),
                (torch.zeros(3, *shape, dtype=torch.uint8),),
                input_names=["images"],
                output_names=list(Verdicts._fields),
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise DemurError(f"PyTorch cannot convert this network to ONNX: {cause}") from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return proto


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporter warns about its own internals; the comparison is what counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _metadata(state: ModelState) -> dict[str, str]:
    preprocess = state.preprocess
    size, least = (preprocess.width, preprocess.height), DRAFT_MARGIN * max(preprocess.shape[:2])
    resize = f"image.resize({size}, Image.BICUBIC)"
    if preprocess.resize == "crop":
        resize = f"ImageOps.fit(image, {size}, Image.BICUBIC)"
    steps = [
        f"JPEG only: image.draft(None, ({least}, {least}))",
        "scale 16-bit or float pixels from `levels` to 0-255",
        "convert to sRGB, and lay anything transparent over white",
        "ImageOps.exif_transpose(image)",
        resize,
    ]
    recipe = {**preprocess.as_dict(), "interpolation": "bicubic", "pillow_steps": steps}
    return {
        "classes": json.dumps(state.classes),
        "preprocess": json.dumps(recipe),
        "score": state.score,
        "false_alarm": repr(state.false_alarm),
    }


def _check_images(state: ModelState, data: Data) -> tuple[int, Iterator[np.ndarray]]:
    if data is not None:
        dataset = open_unlabelled(data)
        sample = dataset.subset(spread_sample(np.zeros(len(dataset), int), MOST_CHECKED))
        store = decode_all(sample, state.preprocess)
        return len(store), store.batches(
            runner.batch_size_for(state.networks, state.detector.needs)
        )
    coarse = torch.rand(8, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    smooth = nn.functional.interpolate(coarse, state.preprocess.shape[:2], mode="bilinear")
    pixels = (smooth * 255).byte().permute(0, 2, 3, 1).contiguous().numpy()
    return len(pixels), iter([pixels[:1], pixels[1:]])


def _compare(
    path: Path, judge: Judge, state: ModelState, batches: tuple[int, Iterator[np.ndarray]]
) -> dict[str, Any]:
    runtime = require("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs in turn
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    thresholds = np.array(state.rule.thresholds)
    largest, ties = 0.0, 0
    with progress("Checking against PyTorch", batches[0]) as advance:
        for pixels in batches[1]:
            with torch.no_grad():
                ours = judge(torch.from_numpy(pixels)).numpy()
            theirs = Verdicts(*session.run(None, {"images": pixels}))
            gap = np.abs(ours.score - theirs.score)
            # Distances run into the thousands, where float32 itself is coarser than the tolerance.
            allowed = TOLERANCE * np.maximum(1, np.abs(ours.score) / 10)
            tied = np.abs(np.asarray(ours.score)[:, None] - thresholds).min(axis=1) <= allowed
            differs = ours.unknown != theirs.unknown
            close = np.allclose(ours.probabilities, theirs.probabilities, atol=TOLERANCE)
            if not (close and (gap <= allowed).all()) or (differs & ~tied).any():
                raise DemurError(
                    f"The ONNX graph disagrees with PyTorch (scores differ by {gap.max():.2g}), "
                    "so no file was written."
                )
            largest, ties = max(largest, float(gap.max())), ties + int(differs.sum())
            advance(len(pixels))
    return {"images": batches[0], "largest_score_difference": largest, "ties_that_differ": ties}
