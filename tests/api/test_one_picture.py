"""One picture gets one answer, however it arrives."""

import io
import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import scores_of, tiles, tinted, write_images

import demur

IMAGES, LABELS = tinted(15)


def trained_on_tiffs(images, folder, weights):
    paths = [folder / f"{row}.tif" for row in range(len(images))]
    for path, pixels in zip(paths, images, strict=True):
        tifffile.imwrite(path, pixels, photometric="rgb")
    model = demur.train((paths, LABELS), backbone=weights)
    return model, paths, pytest.approx(scores_of(model.predict(paths)), abs=1e-4)


def test_float_arrays_take_the_scale_of_the_float_files(weights, tmp_path):
    dim = (IMAGES / 255 * 0.3).astype(np.float32)
    model, _, expected = trained_on_tiffs(dim, tmp_path, weights)
    for given in (dim, list(dim), torch.from_numpy(dim).permute(0, 3, 1, 2)):
        assert scores_of(model.predict(given)) == expected


def test_floats_from_0_to_1_stay_so_for_a_model_of_floats_up_to_255(weights, tmp_path):
    model, _, expected = trained_on_tiffs(IMAGES.astype(np.float32), tmp_path, weights)
    assert scores_of(model.predict(IMAGES / 255)) == expected


def test_opened_images_of_deep_colour_keep_all_their_bits(weights, tmp_path):
    model, paths, expected = trained_on_tiffs(IMAGES.astype(np.uint16) * 16, tmp_path, weights)
    opened = list(map(Image.open, paths))
    for given in (opened, opened, iter(opened)):
        assert scores_of(model.predict(given)) == expected
    assert [row.path for row in model.predict(iter(opened))] == list(map(str, paths))
    for image in opened:
        image.close()

    def camera():
        for path in paths:
            with Image.open(shutil.copy(path, tmp_path / "latest.tif")) as image:
                yield image

    in_memory = (Image.open(io.BytesIO(path.read_bytes())) for path in paths)
    for given in (camera(), in_memory):
        assert scores_of(model.predict(given)) == expected


def test_more_zips_than_the_cache_keeps(model, tmp_path):
    zips = [
        shutil.make_archive(tmp_path / f"day{day}", "zip", write_images(tmp_path / f"{day}", own))
        for day, own in enumerate(np.split(IMAGES, 9))
    ]
    expected = scores_of(model.predict(IMAGES))
    assert scores_of(model.predict(zips)) == pytest.approx(expected, abs=1e-4)


def test_a_zipped_folder_does_not_name_the_good_class(weights, tmp_path):
    write_images(tmp_path / "secret", tiles(25))
    zipped = shutil.make_archive(tmp_path / "parts", "zip", tmp_path, "secret")
    assert demur.train(zipped, backbone=weights, one_class=True).classes == ["good"]
