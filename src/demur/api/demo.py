"""The whole job on scikit-learn's digits: 0 to 6 are known, and 7, 8 and 9 are not."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from demur.api.evaluate import evaluate
from demur.api.train import train
from demur.base.keywords import TrainKwargs
from demur.base.messages import say
from demur.base.outputs import check_outputs
from demur.metrics.records import Figures
from demur.model.model import Model

KNOWN_DIGITS = 7


def demo(folder: Path) -> tuple[Model, Figures]:
    digits = dict(_digits(folder))
    missing = [path for path, image in digits.items() if not _holds(path, image)]
    check_outputs(model=folder / "model.demur", report=folder / "report.html")
    for path in missing:
        check_outputs(new=[path])
    say(f"Writing digits to {folder}; 7, 8 and 9 are held back as unknown.")
    for path in missing:
        digits[path].save(path)
    # A mirrored or rotated digit is another thing, so both are off.
    options = TrainKwargs(recipe="scratch", epochs=12, width=0.25, flips=False, turns=False)
    model = train(folder / "known", folder / "model.demur", **options)
    unknown = {"7, 8 and 9": folder / "unknown"}
    return model, evaluate(model, folder / "known", unknown, report=folder / "report.html")


def _holds(path: Path, image: Image.Image) -> bool:
    """As it does after an earlier demo."""
    try:
        with Image.open(path) as found:
            return np.array_equal(np.asarray(found), np.asarray(image))
    except OSError:
        return False


def _digits(folder: Path) -> Iterator[tuple[Path, Image.Image]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    is_test = np.random.default_rng(0).random(len(digits.target)) < 0.25
    for index, (values, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        if digit < KNOWN_DIGITS:
            place = folder / "known" / ("test" if is_test[index] else "train") / str(digit)
        elif is_test[index]:
            place = folder / "unknown"
        else:
            continue
        yield place / f"{digit}-{index}.png", Image.fromarray((values * 255 / 16).astype(np.uint8))
