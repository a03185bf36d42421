"""Small data and small settings for the tests."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("blue", "green", "red")
TINY = {"recipe": "scratch", "width": 0.05, "epochs": 4, "quiet": True}
TINY_FLAGS = ["--recipe", "scratch", "--width", "0.05", "--epochs", "2"]
_TINTS = [
    (40, 60, 200),
    (50, 190, 60),
    (200, 50, 40),
    (190, 190, 40),
    (160, 50, 170),
    (40, 180, 180),
]


def tinted(per_class, classes=3, side=16, seed=0):
    """Noisy images whose class is their colour, brighter at the top so that turns show."""
    random, labels = np.random.default_rng(seed), np.repeat(np.arange(classes), per_class)
    tints = np.array(_TINTS)[labels % len(_TINTS)] + random.normal(0, 12, (len(labels), 3))
    slope = np.linspace(30, -30, side)[:, None, None]
    pixels = tints[:, None, None] + slope + random.normal(0, 15, (len(labels), side, side, 3))
    return pixels.clip(0, 255).astype(np.uint8), labels


def overlapping(per_class, seed=0):
    """As `tinted`, with a fourth class that looks exactly like the third."""
    images, labels = tinted(per_class, seed=seed)
    return images, np.where((labels == 2) & (np.arange(len(labels)) % 2 == 0), 3, labels)


def chequered(count, side=16, seed=1):
    """Black and white squares: like none of the tinted classes."""
    squares = np.random.default_rng(seed).integers(0, 2, (count, side // 2, side // 2, 1))
    return (squares.repeat(2, 1).repeat(2, 2).repeat(3, 3) * 255).astype(np.uint8)


def tiles(count, seed=0, crack_at=None, shape=(32, 32)):
    """Ribbed parts with some grain; a faulty one has a red spot of 8 pixels at (row, column)."""
    images = np.random.default_rng(seed).normal(128, 6, (count, *shape, 3))
    images += 50 * np.sin(np.arange(shape[1]) * np.pi / 4)[:, None]
    if crack_at is not None:
        images[:, crack_at[0] : crack_at[0] + 8, crack_at[1] : crack_at[1] + 8] += (110, -90, -90)
    return images.clip(0, 255).astype(np.uint8)


def write_parts(folder, good=40):
    """The MVTec layout."""
    write_images(folder / "train/good", tiles(good))
    write_images(folder / "test/good", tiles(20, seed=1))
    for seed, (kind, (row, column)) in enumerate({"crack": (8, 16), "dent": (24, 0)}.items(), 2):
        write_images(folder / "test" / kind, tiles(5, seed, (row, column)))
        mask = np.zeros((32, 32), np.uint8)
        mask[row : row + 8, column : column + 8] = 255
        (folder / "ground_truth" / kind).mkdir(parents=True)
        for index in range(5):
            Image.fromarray(mask).save(folder / "ground_truth" / kind / f"{index}_mask.png")
    return folder


def write_images(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder


def write_classes(folder, per_class, classes=CLASSES, side=16, seed=0):
    images, labels = tinted(per_class, len(classes), side, seed)
    for label, name in enumerate(classes):
        write_images(folder / name, images[labels == label])
    return folder


def photo(width=48, height=32):
    """Smooth and without symmetry."""
    coarse = np.random.default_rng(3).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        buffer, kind, **options
    )
    return buffer.getvalue()


def scores_of(predictions):
    return np.array([prediction.score for prediction in predictions])


def in_process(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parent), **options.pop("env", {})},
        timeout=300,
        **options,
    )


def write_video(
    path, frames, codec="libx264", form="yuv420p", options=None, prepare=None, **muxing
):
    """At 25 frames a second. `prepare` may change the stream before it is written."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=muxing) as container:
        stream = container.add_stream(codec, 25, options or {"crf": "10", "g": "8"})
        coder = stream.codec_context
        (coder.height, coder.width), coder.pix_fmt = frames[0].shape[:2], form
        if prepare:
            prepare(stream)
        for pixels in frames:
            given = "rgb24" if pixels.ndim == 3 else "gray16le"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, given)))
        container.mux(stream.encode())
    return path
