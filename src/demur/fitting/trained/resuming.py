"""Going on from a checkpoint, with the images and the choices that its run began with."""

import itertools
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.options import TrainOptions
from demur.formats import checkpoint
from demur.formats.checkpoint import Checkpoint
from demur.training import distributed


def checkpoint_to_resume(options: TrainOptions) -> Checkpoint | None:
    if not (options.resume and options.checkpoint):
        return None
    path = Path(options.checkpoint)
    return distributed.from_first(lambda: checkpoint.read(path) if path.exists() else None)


def spare_earlier_checkpoint(options: TrainOptions) -> None:
    """It may hold hours of work, and --resume is easily forgotten."""
    path = Path(options.checkpoint or "")
    if not options.resume and distributed.rank() == 0 and path.is_file() and path.stat().st_size:
        spare = (f"{path}.earlier{number or ''}" for number in itertools.count())
        kept = path.replace(next(itertools.filterfalse(os.path.lexists, spare)))
        warn(
            f"This run starts afresh, so an interrupted run's checkpoint is now {kept}. To go on "
            "with that run, give --resume, and that file as --checkpoint."
        )


def check_same_run(resumed: Checkpoint, run: dict[str, Any], path: str | None) -> None:
    """An option may also name what the run had chosen itself. Only what the checkpoint knows of
    is compared, so that later releases may add options."""
    chosen = {**asdict(resumed.selection), **asdict(resumed.plan)}
    changed = [
        name
        for name, asked in resumed.run.items()
        if run.get(name) not in (asked, chosen.get(name, asked))
    ]
    if changed:
        raise DemurError(
            f"{path} is from a run with different {', '.join(changed)}. "
            "Repeat that run's command, or leave out --resume to start again."
        )
