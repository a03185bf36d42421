"""Whether the false-alarm rate survives other folds and a worse camera."""

import math
from typing import NamedTuple

from demur.analysis.audit.refolding import Refolder
from demur.base.messages import quiet, say
from demur.calibration import splits
from demur.datasets.dataset import Dataset
from demur.datasets.store import decode_all
from demur.fitting.strategy import FitResult
from demur.images.corruptions import CORRUPTIONS, corrupt

_MOST_CORRUPTED = 500
_SHARE_CORRUPTED = 0.08  # three more passes over this share keep the audit near one training


class CorruptedRates(NamedTuple):
    by_corruption: dict[str, float]
    images: int


def false_alarms_by_order(refolder: Refolder) -> dict[str, float]:
    """Against a threshold from random folds. Folds in file order keep neighbouring files, which
    are often near copies, from vouching for each other."""
    shuffled, ordered = (
        refolder.cross_fit(in_file_order=False),
        refolder.cross_fit(in_file_order=True),
    )
    (name,) = shuffled.final.detectors
    usual = shuffled.tune(name)._replace(scores=shuffled.on_scale_of(shuffled, name))
    in_order = ordered.on_scale_of(shuffled, name)
    (threshold,) = usual.calibration().thresholds(refolder.whole.inputs.options.false_alarm)
    return {
        "random": float((usual.scores > threshold).double().mean()),
        "ordered": float((in_order > threshold).double().mean()),
    }


def order_warnings(by_order: dict[str, float], count: int) -> list[str]:
    usual, ordered = by_order["random"], by_order["ordered"]
    noise = math.sqrt(max(usual, 1 / count) * (1 - usual) / count)
    if ordered < max(1.75 * usual, usual + 3 * noise):
        return []
    return [
        f"Folds in file order give {ordered:.0%} false alarms against {usual:.0%} for random "
        "folds. Neighbouring files are near copies, or the images drift, so new images will "
        "raise more alarms than asked. Give related images a group and train with --folds "
        "group, or use --folds ordered."
    ]


def false_alarms_when_corrupted(whole: FitResult) -> CorruptedRates:
    held, inputs = whole.split.calibrate, whole.inputs
    most = min(_MOST_CORRUPTED, max(20, round(_SHARE_CORRUPTED * len(inputs.images))))
    rows = splits.spread_sample(held.labels, most, inputs.options.seed)
    rates = {"unchanged": float(whole.held_out.unknown[rows].mean())}
    say(f"Trying {len(rows)} images under {', '.join(CORRUPTIONS)}.")
    for name in CORRUPTIONS:
        with quiet():
            corrupted = Dataset.of(name, corrupt(held.take(rows), name))
            images = decode_all(corrupted, inputs.preprocess.without_region)
            rates[name] = float(whole.judge_like_held_out(images, rows).unknown.mean())
    return CorruptedRates(rates, len(rows))
