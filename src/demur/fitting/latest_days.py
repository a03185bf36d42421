"""How a model ages: fitted on the earlier days alone, and tried on the latest."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from demur.base.errors import DemurError
from demur.base.messages import quiet, say
from demur.base.text import counted
from demur.datasets.dates import UNDATED, days_of
from demur.datasets.store import DecodedImages
from demur.fitting.inputs import TrainingInputs
from demur.fitting.strategy import FitResult, Strategy

_LATEST_SHARE = 0.2
_LEAST_TRIED, _LEAST_EARLIER_OF_CLASS = 10, 5


def with_latest_days(result: FitResult, strategy: Strategy, inputs: TrainingInputs) -> FitResult:
    """The same model, whose record has the figures if the images' dates allow. It holds counts
    and shares, never a date. `inputs` are those that `result` was fitted on."""
    if not strategy.refits_quickly or len(inputs.classes) < 2:
        return result
    grouped = result.inputs.images
    images = inputs.images.subset(np.flatnonzero(np.isin(inputs.images.rows, grouped.rows)))
    days = days_of(images.dataset)
    earlier, latest = split_by_day(grouped, days)
    if len(latest) < _LEAST_TRIED:
        return result
    classes = [inputs.classes[label] for label in np.unique(images.labels[earlier])]
    if len(classes) < 2:
        return result
    count, tried = len(np.unique(days[latest])), images.subset(latest).among(classes)
    say(f"Fitting once more without the latest {counted(count, 'day')}, to see how it ages.")
    options = replace(inputs.options, max_error=None, coverage=None)
    before = replace(
        inputs, options=options, images=images.subset(earlier).among(classes), validation=None
    )
    with quiet(warnings_too=True), suppress(DemurError):  # the earlier images may be too few
        verdicts = strategy.fit(before).judge(tried)
        figures = {
            "days": count,
            "images": len(tried),
            "accuracy": float(np.mean(verdicts.guess == tried.labels)),
            "false_alarm_rate": float(verdicts.unknown.mean()),
        }
        return replace(result, description={**result.description, "latest_days": figures})
    return result


def split_by_day(images: DecodedImages, days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The earlier rows, and those of the fewest latest days that hold a fifth of the dated images.
    Of these, copies of earlier images and classes that were hardly seen earlier are left out."""
    is_dated, labels = days != UNDATED, images.labels
    if len(distinct := np.unique(days[is_dated])) < 2:
        return np.zeros(0, int), np.zeros(0, int)
    first = max(np.quantile(days[is_dated], 1 - _LATEST_SHARE, method="higher"), distinct[1])
    is_earlier = is_dated & (days < first)
    counts = np.bincount(labels[is_earlier], minlength=labels.max() + 1)
    is_learnt = counts[labels] >= _LEAST_EARLIER_OF_CLASS
    copies = images.keys if images.near_duplicates is None else images.near_duplicates
    is_latest = (days >= first) & ~np.isin(copies, copies[is_earlier])
    return np.flatnonzero(is_earlier & is_learnt), np.flatnonzero(is_latest & is_learnt)
