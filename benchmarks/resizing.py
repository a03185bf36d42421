"""How many of an export's verdicts change when its graph resizes the photos, and not demur.

Each photo is taken as it is, and as a camera's 640 x 480 JPEG file, which demur may decode at half
size. Give photos that the model has not seen, among them some of a kind that it lacks.
"""

import argparse
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import demur
from demur.runtime.verdicts import Verdicts


def from_camera(path):
    with Image.open(path) as photo:
        frame = ImageOps.fit(photo.convert("RGB"), (640, 480), Image.Resampling.LANCZOS)
    frame.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def photos_in(folder, most):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return paths[:: -(-len(paths) // most)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("folder")
    parser.add_argument("--images", type=int, default=1000)
    arguments = parser.parse_args()
    model, paths = demur.load(arguments.export), photos_in(arguments.folder, arguments.images)
    for name, files in (("As they are", paths), ("640 x 480", list(map(from_camera, paths)))):
        outside = model._decider()(np.stack(list(map(model.preprocess, files))))
        whole = (np.asarray(model.preprocess.whole(file).image) for file in files)
        inside = Verdicts.joined(list(map(model._as_any_runtime, whole)))
        labels = (np.where(one.answered, one.guess, -1 - one.unknown) for one in (outside, inside))
        print(
            f"{name}: {np.not_equal(*labels).sum()} of {len(files)} verdicts change; "
            f"{outside.unknown.sum()} were unknown and {inside.unknown.sum()} are; scores move by "
            f"{np.abs(outside.score - inside.score).mean():.2g} on average."
        )


if __name__ == "__main__":
    main()
