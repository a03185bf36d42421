"""Labelled images in, a Model out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from demur.base.devices import choose_device, explaining_out_of_memory
from demur.base.errors import DemurError
from demur.base.files import PathLike, check_writable
from demur.base.options import TrainOptions
from demur.base.progress import quiet
from demur.data.sources import Data
from demur.model.model import Model
from demur.training import distributed
from demur.workflows.choosing import FROZEN
from demur.workflows.frozen_path import FrozenPath
from demur.workflows.job import Job, prepare
from demur.workflows.network_path import NetworkPath

OUT_OF_MEMORY = "Lower --batch-size; if that is not enough, --size or --width."


def train(
    data: Data,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    report: PathLike | None = None,
    **options: Any,
) -> Model:
    """Train on labelled images. The options are the command's, with underscores.

    With `output` the model is saved there, and a checkpoint is kept beside it until then.
    """
    settings, outliers = gather_options(options, config)
    if output is not None and settings.checkpoint is None:
        settings = replace(settings, checkpoint=f"{os.fspath(output)}.checkpoint")
    if settings.resume and settings.checkpoint is None:
        raise DemurError("resume needs the run's output= or checkpoint=, to find its checkpoint.")
    check_writable(output, report, settings.checkpoint, settings.log)
    if settings.tensorboard is not None:
        check_writable(Path(settings.tensorboard) / "events")
    with running(data, settings, outliers) as job:
        path = path_for(job)
        trained = path.fit()
        if distributed.rank() == 0 and output is not None:
            trained.model.save(output)
            Path(str(settings.checkpoint)).unlink(missing_ok=True)
        if report is not None:
            from demur.workflows.reporting import report_training

            report_training(report, path, trained)
    return trained.model


def gather_options(given: dict[str, Any], config: PathLike | None) -> tuple[TrainOptions, Data]:
    """The options, and apart from them any outliers that are images in memory."""
    outliers = given.get("outliers")
    if outliers is None or isinstance(outliers, str | os.PathLike):
        return TrainOptions.gather(given, config), None
    return TrainOptions.gather({**given, "outliers": "(in memory)"}, config), outliers


@contextmanager
def running(data: Data, options: TrainOptions, outliers: Data = None) -> Iterator[Job]:
    """A prepared job. The caller's random state and cuDNN setting are left as they were."""
    benchmark = torch.backends.cudnn.benchmark
    with (
        quiet(options.quiet),
        distributed.joined(choose_device(options.device)) as device,
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.enable_grad(),
        explaining_out_of_memory(OUT_OF_MEMORY),
    ):
        torch.backends.cudnn.benchmark = True
        try:
            yield prepare(data, options, device, outliers)
        finally:
            torch.backends.cudnn.benchmark = benchmark


def path_for(job: Job) -> FrozenPath | NetworkPath:
    return FrozenPath(job) if job.choice.recipe == FROZEN else NetworkPath(job)
