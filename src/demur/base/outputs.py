"""The check that no output replaces an input, another output, or a file of another kind."""

import os
from collections.abc import Iterable
from pathlib import Path

from demur.base.errors import DemurError
from demur.base.file_kinds import Kind, check_replaceable
from demur.base.files import PathLike, check_writable


def check_outputs(
    *,
    inputs: Iterable[object] = (),
    model: PathLike | None = None,
    checkpoint: PathLike | None = None,
    export: PathLike | None = None,
    checks: PathLike | None = None,
    report: PathLike | None = None,
    figures: PathLike | None = None,
    log: PathLike | None = None,
    folder: PathLike | None = None,
    new: Iterable[PathLike] = (),
) -> None:
    """Call this with all of a run's outputs, before the work that would fill them.

    An output may replace only what demur wrote earlier as the same kind. That alone protects every
    image, table, config and weights file, however the run comes to read it.

    Args:
        inputs: those that may be of an output's kind, such as a model. Whatever is not a path is
            ignored.
        checks: the file beside an export.
        figures: the file of `--json`.
        folder: gets new files, and replaces none.
        new: files that may replace nothing.
    """
    by_kind = {
        Kind.MODEL: model,
        Kind.CHECKPOINT: checkpoint,
        Kind.EXPORT: export,
        Kind.CHECKS: checks,
        Kind.REPORT: report,
        Kind.FIGURES: figures,
        Kind.LOG: log,
    }
    kinds = [(Path(path), kind) for kind, path in by_kind.items() if path is not None]
    new_files = [Path(path) for path in new]
    files = [path for path, _ in kinds] + new_files
    folders = [] if folder is None else [Path(folder)]
    read = [Path(one) for one in inputs if isinstance(one, str | os.PathLike)]
    for place, path in enumerate(files):
        if any(_is_same(path, one) for one in read):
            raise DemurError(f"Cannot write {path}: it is an input of this run. Give another name.")
        for other in files[:place] + files[place + 1 :] + folders:
            if any(_is_same(path, one) for one in (other, *_real(other).parents)):
                raise DemurError(
                    f"Cannot write both {path} and {other}. Give each output a name of its own."
                )
    for path, kind in kinds:
        check_replaceable(path, kind)
    for path in filter(os.path.lexists, new_files):
        raise DemurError(f"Cannot write {path}: it exists. Delete it, or write elsewhere.")
    check_writable(*files, *(path / ".demur" for path in folders))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_same(first: Path, second: Path) -> bool:
    try:
        return _real(first) == _real(second) or first.samefile(second)
    except (OSError, ValueError):
        return False
