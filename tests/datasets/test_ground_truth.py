"""Masks of faults, as people draw and save them."""

import numpy as np
import pytest
from PIL import Image

from demur import DemurError
from demur.datasets.ground_truth import masks_of
from demur.datasets.unlabelled import every_image

LEFT, RIGHT = np.zeros((2, 32, 32), bool)
LEFT[8:16, 0:8] = RIGHT[16:24, 16:24] = True
FAULTS = LEFT | RIGHT


def drawn(fault, ground, second=None):
    pixels = np.full((32, 32, len(ground)), ground, np.uint8)
    pixels[LEFT], pixels[RIGHT] = fault, second or fault
    return Image.fromarray(pixels.squeeze())


def masks_for(root, files):
    blank = Image.new("L", (32, 32))
    files = {f"ground_truth/dent/{name}": image for name, image in files.items()}
    for name, image in (files | {"test/dent/0.png": blank, "test/dent/1.png": blank}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)
    return masks_of(every_image(root / "test"))


WHITE = drawn([255], [0])
SAVED_AS = {
    "white on black": {"0_mask.png": WHITE},
    "black on white": {"0.bmp": drawn([0], [255])},
    "a number for each kind": {"0.png": drawn([1], [0], [7])},
    "colours": {"0_GT.png": drawn([250, 230, 30], [70, 0, 80], [30, 140, 140])},
    "red on a layer": {"0.png": drawn([255, 0, 0, 255], [0, 0, 0, 0])},
    "white on a layer": {"0.png": drawn([255, 255, 255, 90], [255, 255, 255, 0])},
    "black on a layer": {"0.png": drawn([0, 0, 0, 255], [0, 0, 0, 0])},
    "16 bits": {"0.tif": Image.fromarray(FAULTS.astype(np.uint16))},
    "JPEG": {"0_mask.JPG": WHITE},
    "twice the size": {"0.png.png": WHITE.resize((64, 64), Image.Resampling.NEAREST)},
    "a file for each fault": {"0/a.png": Image.fromarray(LEFT), "0/b.png": Image.fromarray(RIGHT)},
}


@pytest.mark.parametrize("files", SAVED_AS.values(), ids=SAVED_AS)
def test_a_mask_marks_the_same_pixels_however_it_was_saved(tmp_path, files):
    first, second = masks_for(tmp_path, files)
    assert np.array_equal(first.marked((32, 32)), FAULTS)
    assert second is None


@pytest.mark.parametrize(("other", "count"), [(WHITE, 128), (Image.new("L", (32, 32)), 0)])
def test_a_fault_may_fill_the_whole_image(tmp_path, other, count):
    masks = masks_for(tmp_path, {"0.png": Image.new("L", (32, 32), 255), "1.png": other})
    assert [mask.marked((32, 32)).sum() for mask in masks] == [32 * 32, count]


def test_a_mask_that_fits_no_image_is_not_passed_over(tmp_path):
    with pytest.raises(DemurError, match=r"first\.png belongs to no image"):
        masks_for(tmp_path, {"first.png": WHITE})


def test_a_mask_on_its_side_is_not_stretched(tmp_path):
    mask, _ = masks_for(tmp_path, {"0.png": Image.new("L", (20, 32), 255)})
    assert mask.marked((10, 16)).all()
    with pytest.raises(DemurError, match="lies on its side"):
        mask.marked((32, 20))
