"""Time and peak memory of `train` and `predict` on N and on ten times N image files."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from common import describe_machine, print_table, run_demur
from PIL import Image


def write_images(folder, count):
    random = np.random.default_rng(0)
    for index in range(count):
        (folder / str(index % 4)).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        coarse.resize((96, 96)).save(folder / str(index % 4) / f"{index}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    arguments = parser.parse_args()
    describe_machine()
    # A tiny network, so that the data path is what is measured.
    options = "--recipe plain --backbone resnet18-cifar --width 0.03 --size 96 --epochs 1".split()  # noqa: SIM905
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in (arguments.images, 10 * arguments.images):
            folder, model = Path(scratch) / str(count), Path(scratch) / "model.demur"
            write_images(folder, count)
            runs = (
                run_demur("train", folder, "-o", model, "--quiet", *options, cache=scratch),
                run_demur("predict", model, folder, "--format", "jsonl"),
            )
            cells = [cell for s, gb in runs for cell in (f"{s:.0f}", f"{gb:.2f}")]
            rows.append([f"{count:,}", f"{count * 96 * 96 * 3 / 1e9:.2f}", *cells])
    print_table(["Images", "Decoded, GB", "`train`, s", "GB", "`predict`, s", "GB"], rows)


if __name__ == "__main__":
    main()
