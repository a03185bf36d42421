"""The commands that act on a review, ready to paste into a shell."""

import itertools
import os
import shlex
from pathlib import Path
from typing import NamedTuple

from demur.base.files import PathLike
from demur.base.text import printable
from demur.model.state import ModelState


class Step(NamedTuple):
    purpose: str
    command: str


def next_steps(
    state: ModelState, model: object, inputs: object, sorted_into: PathLike | None, shifted: bool
) -> list[Step]:
    """`model` and `inputs` are as the user gave them. What has no path gets a placeholder."""
    if not state.is_teachable:
        purpose = "This model cannot be taught. Add labelled images to its data, and train again:"
        return [Step(purpose, "demur train DATA -o NEW")]
    if isinstance(inputs, list | tuple) and len(inputs) == 1:
        inputs = inputs[0]
    folder, file = _path(inputs), _path(model)
    start, new = _word(file, "MODEL"), _word(file and _unused_beside(file), "NEW")
    images = _word(folder if folder and folder.is_dir() else None, "FOLDER")
    what = "label some images of each class" if shifted else "name new kinds, correct answers"
    label = Step(
        f"To {what} and save the taught model, in the browser:",
        f"demur label {images} --model {start} -o {new}",
    )
    how = "Or put labelled images in a folder for each class, and teach those:"
    if sorted_into is not None:
        how = (
            "Or check the sorted copies, rename or delete each folder that is not named for a "
            "class, and teach them:"
        )
    return [label, Step(how, f"demur teach {start} {_word(_path(sorted_into), 'DATA')} -o {new}")]


def _path(given: object) -> Path | None:
    """Absolute, so that it works from any folder and never reads as an option."""
    return Path(given).absolute() if isinstance(given, str | os.PathLike) else None


def _unused_beside(file: Path) -> Path:
    names = (file.with_stem(f"{file.stem}-{number}") for number in itertools.count(2))
    return next(name for name in names if not os.path.lexists(name))


def _word(path: Path | None, placeholder: str) -> str:
    """A name with control characters would not survive a page and a clipboard."""
    if path is None or printable(text := str(path)) != text:
        return placeholder
    if os.name == "nt":  # both of its shells expand these even inside double quotes
        return placeholder if set(text) & set("%!$`") else f'"{text}"'
    return shlex.quote(text)
