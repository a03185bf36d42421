"""A model as an ONNX graph, with the metadata that `runtime.exported` reads."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from demur.base.errors import DemurError, first_line
from demur.formats.onnx_preparation import take_any_size
from demur.formats.onnx_subgraphs import make_heat_map_optional, make_loops
from demur.images.decode import DRAFT_MARGIN
from demur.model.rule import Judge
from demur.model.state import ModelState
from demur.networks.quantization.nodes import STAND_INS
from demur.runtime.export_header import FORMAT_VERSION
from demur.runtime.verdicts import COLUMNS

OPSET = 20
# They describe what an export leaves out.
_NOT_EXPORTED = ("data", "options", "calibrated_on", "pictures", "private")


class _Graph(nn.Module):
    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self.judge = judge

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.judge(images).columns().values())


def judge_in_float32(state: ModelState) -> Judge:
    """A copy on the CPU. Its p-values are float32 too, since TensorRT has nothing wider."""
    judge = copy.deepcopy(Judge(state.networks, state.rule, heat=state.heat)).cpu().eval()
    for network in judge.networks:
        network.set_precision("float32")
    judge.rule.calibration.float()
    judge.rule.rate = judge.rule.rate.float()
    return judge


def convert(judge: Judge, state: ModelState) -> Any:
    try:
        with hushed(), torch.no_grad():
            program = torch.onnx.export(
                _Graph(judge).eval(),
                (torch.zeros(2, *state.preprocess.shape, dtype=torch.uint8),),
                input_names=["images"],
                output_names=[*COLUMNS, *state.gives],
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
    if proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value:
        raise DemurError(
            "PyTorch can convert this network only for one size of batch. In its forward, write "
            "x.shape[0] in place of len(x), and do not loop over the batch."
        )
    return proto


def save(
    proto: Any, state: ModelState, path: Path, precision: str, tolerance: float | None = None
) -> None:
    import onnx

    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    proto = copy.deepcopy(proto)
    make_loops(proto.graph)
    take_any_size(proto.graph, state.preprocess)
    if state.heat is not None:
        make_heat_map_optional(proto.graph)
    standard = [one for one in proto.opset_import if one.domain != STAND_INS]
    del proto.opset_import[:]
    proto.opset_import.extend(standard)
    onnx.helper.set_model_props(proto, _metadata(state, precision, tolerance))
    onnx.save_model(proto, str(path), format="protobuf")


@contextmanager
def hushed() -> Iterator[None]:
    """The exporter warns about its own internals; the comparison is what counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # The quantiser calls `logging.warning`, which gives a root logger without a handler its own.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.root.removeHandler(placeholder)
        logging.disable(before)


def _metadata(state: ModelState, precision: str, tolerance: float | None) -> dict[str, str]:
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
    if preprocess.region is not None:  # the graph must find it, so the image keeps its size
        steps = steps[1:-1]
    recipe = {**preprocess.as_dict(), "interpolation": "bicubic", "pillow_steps": steps}
    described = replace(
        state, is_private=True, training_features=None, training_patches=None
    ).info()
    info = {name: value for name, value in described.items() if name not in _NOT_EXPORTED}
    most = state.calibration.most_false_alarms(state.false_alarm)
    info["export"] = {
        "precision": precision,
        "most_false_alarms": most,
        "score_tolerance": tolerance,
    }
    return {
        "format_version": str(FORMAT_VERSION),
        "info": json.dumps(info),
        "classes": json.dumps(state.classes),
        "preprocess": json.dumps(recipe),
        "score": state.score,
        "false_alarm": repr(state.false_alarm),
    }
