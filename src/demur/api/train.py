"""Labelled images in, a Model out."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import TrainKwargs, listing_options
from demur.base.outputs import check_outputs
from demur.datasets.resolve import Data
from demur.fitting.latest_days import with_latest_days
from demur.fitting.one_class import with_heat_maps
from demur.fitting.run import gather_options, prepared
from demur.model.model import Model
from demur.training import distributed


@listing_options
@sparing_the_host()
def train(
    data: Data,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    report: PathLike | None = None,
    **options: Unpack[TrainKwargs],
) -> Model:
    """Train a model on labelled images.

    Args:
        data: a folder of class folders, a CSV, an .npz, a benchmark's name, or one tuple
            `(images, labels)` of N paths, PIL images or arrays, and N names or numbers.
        output: where to save the model. A checkpoint is kept beside it until then.
        config: a TOML file of options; those given here win.
        report: where to write an HTML report.
    """
    if not isinstance(output, str | os.PathLike | None):
        raise DemurError(
            "The second argument is the model's path. Give images and labels as one tuple, "
            "demur.train((X, y)), or use demur.DemurClassifier().fit(X, y)."
        )
    settings, outliers = gather_options(options, config)
    if output is not None and settings.checkpoint is None:
        settings = replace(settings, checkpoint=f"{os.fspath(output)}.checkpoint")
    if settings.resume and settings.checkpoint is None:
        raise DemurError("--resume needs the run's --output or --checkpoint, to go on from.")
    check_outputs(
        model=output,
        checkpoint=settings.checkpoint,
        report=report,
        log=settings.log,
        folder=settings.tensorboard,
        inputs=[data, config, outliers],
    )
    with prepared(data, settings, outliers) as (strategy, inputs):
        result = with_latest_days(strategy.fit(inputs), strategy, inputs)
        if settings.heat_maps and result.heat is None:
            result = with_heat_maps(result)
        result.warn_of_rare_classes()
        model = result.model
        if report is None:  # their features take as much memory as writing the file does
            for memory in result.extractor.memories:
                memory.forget()
            del result
        if distributed.rank() == 0 and output is not None:
            model.save(output)
            if not model.state.networks[0].spec.frozen:  # or else it is another run's
                Path(str(settings.checkpoint)).unlink(missing_ok=True)
        if report is not None:
            from demur.report.gathering import report_training

            report_training(report, strategy, inputs, result)
    return model
