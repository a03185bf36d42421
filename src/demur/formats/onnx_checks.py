"""The JSON file beside an export: its classes, and check images with their outputs.

The images are PNG files, so that a port's own decoding is checked with the rest.
"""

import base64
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from demur.base.files import PathLike
from demur.base.messages import say
from demur.images.decode import Preprocess
from demur.runtime.export_header import FORMAT_VERSION
from demur.runtime.exported import ExportedModel
from demur.runtime.verdicts import Verdicts

TOLERANCE = 1e-3
_CELLS = (4, 8, 2, 16, 3, 5, 6, 12)  # along a side, for each image
_FEWEST, _MOST_PIXELS = 3, 4_000_000  # a large image takes seconds
_SCALES = ((1, 1), (1.25, 1.75), (0.9, 0.6), (1.5, 1.1))  # of the model's height and width
_ROUNDED_OTHERWISE, _TRIES = 0.01, 4  # of each image, since one may be far touchier than the rest
_MARGIN = 3  # times the largest move in so few tries
_MISTAKES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "red and blue swapped": lambda image: image[:, :, ::-1],
    "upside down": lambda image: image[::-1],
    "channels first": lambda image: image.transpose(2, 0, 1).reshape(image.shape),
}


def path_beside(export: PathLike) -> Path:
    return Path(f"{os.fspath(export)}.json")


def tolerance_for(scores: np.ndarray) -> np.ndarray:
    """In float32. Distances run into the thousands, where it is coarser than TOLERANCE."""
    return TOLERANCE * np.maximum(1, np.abs(scores) / 10)


def check_images(preprocess: Preprocess) -> list[np.ndarray]:
    """Rectangles of random colours, which take a few kilobytes at any size."""
    random, images = np.random.default_rng(0), []
    count = max(_FEWEST, _MOST_PIXELS // (preprocess.height * preprocess.width))
    for index, cells in enumerate(_CELLS[:count]):
        if preprocess.region is None:
            down, across = _SCALES[index % len(_SCALES)]
            height, width = np.ceil([down * preprocess.height, across * preprocess.width])
            cell = height / cells, width / cells
        else:
            x, y, across, down = preprocess.region
            height, width, cell = y + down + index, x + across, (down / cells, across / cells)
        rows = (np.arange(height) / cell[0]).astype(int) % cells
        columns = (np.arange(width) / cell[1]).astype(int) % cells
        images.append(random.integers(0, 256, (cells, cells, 3), np.uint8)[rows][:, columns])
    return images


def described(exported: ExportedModel, images: Sequence[np.ndarray]) -> dict[str, Any]:
    """The file's content."""
    answers = list(map(exported._as_any_runtime, images))
    tolerance = _tolerance(exported, images, Verdicts.joined(answers))

    def is_caught(mistake: Callable[[np.ndarray], np.ndarray]) -> bool:
        wrong = (exported._as_any_runtime(mistake(image)) for image in images)
        return any(
            np.abs(getattr(one, name) - getattr(right, name)).max() > allowed
            for one, right in zip(wrong, answers, strict=True)
            for name, allowed in tolerance.items()
        )

    caught = [name for name, mistake in _MISTAKES.items() if is_caught(mistake)]
    if missed := [name for name in _MISTAKES if name not in caught]:
        say(f"The check images cannot show this mistake of a port: {'; '.join(missed)}.")
    return {
        "kind": "demur export checks",
        "format_version": FORMAT_VERSION,
        "classes": exported.classes,
        "tolerance": tolerance,
        "catches": caught,
        "checks": [
            {**{name: getattr(one, name)[0].tolist() for name in tolerance}, "png": _png(image)}
            for image, one in zip(images, answers, strict=True)
        ],
    }


def _tolerance(
    exported: ExportedModel, images: Sequence[np.ndarray], answers: Verdicts[np.ndarray]
) -> dict[str, float]:
    """From how far the outputs move when a few pixels are rounded the other way. That also sets off
    the changes in a network's 8-bit rounding by which runtimes differ."""
    rows = np.arange(len(images)).repeat(_TRIES)
    pixels = np.stack([exported.preprocess(image) for image in images])[rows]
    pixels ^= np.random.default_rng(0).random(pixels.shape, np.float32) < _ROUNDED_OTHERWISE
    found, exact = exported._decider()(pixels), answers.rows(rows)
    score = max(np.abs(found.score - exact.score).max(), tolerance_for(exact.score).max())
    # A probability near 0 or 1 hides how far its logit moved. At worst, at 0.5, it moves by this.
    tiny = np.finfo(np.float32).tiny
    moves = np.log(found.probabilities + tiny) - np.log(exact.probabilities + tiny)
    likeliest = np.argsort(exact.probabilities, axis=1)[:, -2:]
    margin = np.ptp(np.take_along_axis(moves, likeliest, axis=1), axis=1).max()
    probability = max(np.tanh(_MARGIN * margin / 4), _MARGIN * TOLERANCE)
    return {"score": float(f"{_MARGIN * score:.2g}"), "probabilities": float(f"{probability:.2g}")}


def _png(image: np.ndarray) -> str:
    Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
