"""How far a model of this data can be trusted, from known images alone."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Unpack

import numpy as np

from demur.analysis.audit import flaws, robustness
from demur.analysis.audit.advice import advise, advise_on_flaws
from demur.analysis.audit.left_out import Round, leave_out, with_room_in_val
from demur.analysis.audit.refolding import Refolder
from demur.analysis.audit.suspects import find_suspects
from demur.base.errors import DemurError, NoLabelsError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import TrainKwargs, listing_options
from demur.base.messages import say, warn
from demur.base.outputs import check_outputs
from demur.datasets.resolve import Data
from demur.fitting.inputs import TooFewClassesError, TrainingInputs
from demur.fitting.planning.plan import stronger_option
from demur.fitting.run import OnOneClass, gather_options, prepared
from demur.fitting.strategy import Strategy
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
    """Leave each class out in turn, and measure how much of it is caught. Of good images alone,
    plant flaws in some, and measure the smallest that is found.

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
    # These change no figure of an audit.
    settings = replace(settings, max_error=None, coverage=None, pictures=False)
    with ExitStack() as stack:
        try:
            # With `--one-class --folds group`, subfolders are no classes.
            as_good = settings.one_class and settings.folds == "group"
            run = stack.enter_context(
                prepared(data, replace(settings, one_class=as_good), outliers)
            )
        except (TooFewClassesError, NoLabelsError):
            as_good = True
            run = stack.enter_context(prepared(data, replace(settings, one_class=True), outliers))
        if settings.one_class and not as_good:
            warn("The data has several classes, so --one-class will have no effect.")
        return _audit_good_images(*run, report) if as_good else _audit(*run, most_classes, report)


def _audit_good_images(
    strategy: Strategy, inputs: TrainingInputs, report: PathLike | None
) -> Figures:
    say("There are no classes to leave out, so all the images are taken as good ones.")
    whole = strategy.fit(inputs)
    searches = flaws.smallest_found(whole)
    corrupted = robustness.false_alarms_when_corrupted(whole)
    figures = Figures(
        verdict=flaws.verdict(searches, inputs.options.false_alarm),
        flaws={name: one.figures() for name, one in searches.items()},
        false_alarm=inputs.options.false_alarm,
        recipe=whole.description["recipe"],
        score=whole.fitted.score,
        corruptions=corrupted.by_corruption,
        corruption_images=corrupted.images,
        warnings=[],
        near_copies=whole.inputs.near_copies,
        strays=[{"path": one.dataset.path(0)} for one in whole.strays],
        skipped=skipped_files(inputs.skipped),
    )
    figures["advice"] = advise_on_flaws(figures)
    if report is not None:
        from demur.report.gathering import report_flaws

        report_flaws(report, whole, figures, searches)
    return figures


def _audit(
    strategy: Strategy, inputs: TrainingInputs, most_classes: int | None, report: PathLike | None
) -> Figures:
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
    stronger = stronger_option(figures["recipe"], inputs.options, len(inputs.images), inputs.device)
    figures["advice"] = advise(figures, stronger)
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
    if len(inputs.classes) == 2:
        verdict += (
            " With two classes, a one-class model of the other stands in for yours, so this is "
            "only a guide to it."
        )
    return Figures(
        verdict=verdict,
        auroc=auroc,
        caught=caught,
        classes=by_class,
        sampled=sampled,
        false_alarm=rate,
    )
