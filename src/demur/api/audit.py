"""How far a model of this data can be trusted, from known images alone."""

from dataclasses import replace
from typing import Unpack

import numpy as np

from demur.analysis.audit import robustness
from demur.analysis.audit.advice import advise
from demur.analysis.audit.left_out import Round, leave_out, with_room_in_val
from demur.analysis.audit.refolding import Refolder
from demur.analysis.audit.suspects import find_suspects
from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import TrainKwargs, listing_options
from demur.base.options import TrainOptions
from demur.base.outputs import check_outputs
from demur.datasets.resolve import Data
from demur.fitting.inputs import TooFewClassesError, TrainingInputs
from demur.fitting.run import OnOneClass, gather_options, prepared
from demur.metrics.records import Figures, known_figures, skipped_files


@listing_options
@sparing_the_host()
def audit(
    data: Data,
    *,
    most_classes: int | None = None,
    report: PathLike | None = None,
    config: PathLike | None = None,
    **options: Unpack[TrainKwargs],
) -> Figures:
    """Leave each class out in turn, and measure how much of it is caught.

    Args:
        data, config, report: as for `train`.
        most_classes: how many to leave out; by default 20 with a frozen backbone, else 3.

    Returns:
        The figures of `demur audit --json`.
    """
    settings, outliers = gather_options(options, config)
    if most_classes is not None and most_classes < 1:
        raise DemurError("--most-classes must be at least 1.")
    check_outputs(report=report, inputs=[data, config, outliers])
    settings = replace(settings, checkpoint=None, resume=False, log=None, tensorboard=None)
    # These change no figure of an audit. Of two classes, the one that is left is one-class anyway.
    settings = replace(settings, max_error=None, coverage=None, pictures=False, one_class=False)
    try:
        return _audit(data, settings, outliers, most_classes, report)
    except TooFewClassesError as error:
        raise DemurError(
            "An audit leaves a class out, so it needs two classes. To measure a one-class model, "
            "run `demur evaluate` with some faulty images."
        ) from error


def _audit(
    data: Data,
    settings: TrainOptions,
    outliers: Data,
    most_classes: int | None,
    report: PathLike | None,
) -> Figures:
    with prepared(data, settings, outliers) as (strategy, inputs):
        inputs = with_room_in_val(inputs)
        whole = strategy.fit(inputs)
        whole.warn_of_rare_classes()
        on_the_rest = OnOneClass() if len(inputs.classes) == 2 else strategy
        rounds = leave_out(on_the_rest, inputs, most_classes)
        refolder = Refolder(whole)
        suspects = find_suspects(whole.inputs.images, refolder.cross_fit(in_file_order=False))
        by_order = robustness.false_alarms_by_order(refolder)
        corrupted = robustness.false_alarms_when_corrupted(whole)
        figures = Figures(
            **_detection_figures(rounds, inputs),
            **known_figures(whole.held_out, whole.split.calibrate.labels),
            recipe=whole.description["recipe"],
            score=whole.fitted.score,
            folds=by_order,
            corruptions=corrupted.by_corruption,
            corruption_images=corrupted.images,
            warnings=robustness.order_warnings(by_order, len(inputs.images)),
            near_copies=whole.inputs.near_copies,
            **suspects.figures(),
            skipped=skipped_files(inputs.skipped),
        )
        figures["advice"] = advise(figures, settings)
        if report is not None:
            from demur.report.gathering import report_audit

            report_audit(report, whole, rounds, figures, suspects)
    return figures


def _detection_figures(rounds: list[Round], inputs: TrainingInputs) -> Figures:
    by_class = {one.name: one.figures(inputs.classes) for one in rounds}
    auroc = float(np.mean([figures["auroc"] for figures in by_class.values()]))
    caught = float(np.mean([figures["caught"] for figures in by_class.values()]))
    rate, sampled = inputs.options.false_alarm, len(rounds) < len(inputs.classes)
    sample = f", a sample of the {len(inputs.classes)}" if sampled else ""
    verdict = (
        f"At {rate * 100:g}% false alarms it catches {caught:.0%} of a class that it has never "
        f"seen (AUROC {auroc:.1%}; the mean of {len(rounds)} classes{sample})."
    )
    return Figures(
        verdict=verdict,
        auroc=auroc,
        caught=caught,
        classes=by_class,
        sampled=sampled,
        false_alarm=rate,
    )
