"""An export's backbones in 8 bits, and a threshold that follows the scores."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from demur.base.errors import DemurError
from demur.calibration.conformal import Calibration
from demur.calibration.splits import sample_of
from demur.datasets.dataset import Dataset
from demur.datasets.store import DecodedImages, decode_all
from demur.formats import onnx_graph
from demur.model.rule import Judge
from demur.model.sources import training_set
from demur.model.state import ModelState
from demur.networks.backbones.timm_backbone import TimmBackbone
from demur.networks.quantization.eight_bit import ExportedBlocks

_MOST_FOR_RANGES = 128
_SIMILAR_SCORES = 15
_PROBED = 48
# The least share of each side that a zoom keeps, and whether to mirror.
_CHANGES = ((1, True), (0.9, False), (0.7, False), (0.35, True))
_MOST_DRIFT = 0.15  # of the rate


def convert(state: ModelState, images: DecodedImages) -> Any:
    judge = onnx_graph.judge_in_float32(state)
    if not all(network.is_plain_transformer for network in judge.networks):
        return _with_fixed_ranges(onnx_graph.convert(judge, state), images)
    stand_ins = {}
    for index, network in enumerate(judge.networks):
        backbone, name = cast(TimmBackbone, network.backbone), f"Blocks{index}"
        backbone.use_eight_bits(True)
        assert backbone.engine is not None
        backbone.engine = stand_ins[name] = ExportedBlocks(backbone.engine, name)
    proto, nodes = onnx_graph.convert(judge, state), []
    for node in proto.graph.node:
        if node.op_type not in stand_ins:
            nodes.append(node)
            continue
        blocks = stand_ins[node.op_type].nodes_for(node.input[0], node.output)
        nodes += blocks.protos()
        proto.graph.initializer.extend(blocks.initializers())
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    return proto


def _with_fixed_ranges(proto: Any, images: DecodedImages) -> Any:
    """Any other network: its convolutions, each on a range that these images set."""
    import onnx
    from onnxruntime import quantization

    rows = np.linspace(0, len(images) - 1, min(len(images), _MOST_FOR_RANGES)).astype(int)
    batches = ({"images": pixels} for pixels in images.subset(rows).batches(4))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(batches, None)

    # The first convolution has little to compute, and much to lose.
    convolutions = [node.name for node in proto.graph.node if node.op_type == "Conv"][1:]
    if not convolutions:
        raise DemurError("--int8 takes a convolutional network, or a frozen plain transformer.")
    with tempfile.TemporaryDirectory() as folder, onnx_graph.hushed():
        before, after = Path(folder) / "before.onnx", Path(folder) / "after.onnx"
        onnx.save_model(proto, before)
        quantization.quantize_static(
            before,
            after,
            Reader(),
            op_types_to_quantize=["Conv"],
            nodes_to_quantize=convolutions,
            per_channel=True,
            reduce_range=True,  # without VNNI, wider weights overflow
            extra_options={"ActivationSymmetric": True, "QuantizeBias": False},
        )
        return onnx.load(after)


def known_images(state: ModelState, most: int) -> DecodedImages:
    """The training data. What the model was fitted on is too familiar to come near the threshold,
    and too strong a change puts it all far beyond: a mirror does under a fixed lamp."""
    try:
        images = decode_all(sample_of(training_set(state), most), state.preprocess)
    except DemurError as error:
        raise DemurError(f"--int8 needs real images; give --check-on DATA. {error}") from error
    pixels, was_fitted = images.take(slice(None)), state.was_fitted_on(images.keys)
    probed, judge = slice(None, None, -(-len(pixels) // _PROBED)), Judge(state.networks, state.rule)
    may_mirror = any(view.mirror for view in state.views.shifted)
    least_kept, mirror = min(
        [(least_kept, mirror and may_mirror) for least_kept, mirror in _CHANGES],
        key=lambda one: _unlike_new(_changed(pixels[probed], was_fitted[probed], *one), judge),
    )
    dataset = Dataset.of(images.dataset.name, _changed(pixels, was_fitted, least_kept, mirror))
    return decode_all(dataset, state.preprocess.without_region)


@torch.no_grad()
def _unlike_new(pixels: np.ndarray, judge: Judge) -> float:
    """New known images have a mean p-value of a half."""
    p_values = torch.cat([judge(some).p_value for some in torch.tensor(pixels).split(4)])
    return abs(float(p_values.mean()) - 0.5)


def _changed(pixels: np.ndarray, which: np.ndarray, least_kept: float, mirror: bool) -> np.ndarray:
    changed, random = pixels.copy(), np.random.default_rng(0)
    for row in np.flatnonzero(which):
        image = Image.fromarray(pixels[row, :, ::-1] if mirror else pixels[row])
        kept = random.uniform(least_kept, 1) * np.array(image.size)
        corner = random.uniform(0, image.size - kept)
        changed[row] = image.resize(image.size, Image.Resampling.BICUBIC, (*corner, *corner + kept))
    return changed


def recalibrated(state: ModelState, before: np.ndarray, after: np.ndarray) -> ModelState | None:
    """None if the rate holds as it is. The calibration images are gone, so each of their scores
    moves as those of the images that scored most like it. Where few of those come near the
    threshold, that is a guess, and it may only raise the threshold."""
    old, rate = state.calibration, state.false_alarm
    scores, guesses = old.scores.cpu(), old.guesses.cpu()
    near_threshold = np.quantile(scores.numpy(), 1 - min(1, 4 * rate))
    is_seen = np.sum(np.maximum(before, after) > near_threshold) >= _SIMILAR_SCORES
    gaps = np.abs(scores.numpy()[:, None] - before)
    moves = (after - before)[np.argsort(gaps, axis=1)[:, :_SIMILAR_SCORES]]
    possible = scores.numpy()[:, None] + moves
    thresholds = np.array(old.thresholds(rate))[old.pools.cpu().numpy()]
    was, would_be = np.mean(scores.numpy() > thresholds), np.mean(possible > thresholds[:, None])
    drift = abs(would_be - was) if is_seen else would_be - was
    if drift <= _MOST_DRIFT * rate + 1 / len(scores):
        return None
    moved = np.empty(len(scores), np.float32)
    for pool in old.pools.unique().tolist():
        rows = np.flatnonzero(old.pools.cpu().numpy() == pool)
        levels = (np.arange(len(rows)) + 0.5) / len(rows)
        moved[rows[np.argsort(scores.numpy()[rows])]] = np.quantile(possible[rows], levels)
    new = Calibration(
        torch.from_numpy(moved), guesses, len(state.classes), old.per_class, old.confidence
    )
    return replace(state, rule=state.rule.changed(calibration=new.to(old.scores.device)))
