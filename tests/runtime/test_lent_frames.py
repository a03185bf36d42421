"""Sources that reuse or close what they yield."""

import time

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import encoded, scores_of, tinted

import demur
from demur.datasets.unlabelled import every_image

FRAMES = tinted(2, seed=3)[0]


def refilled_array():
    frame = FRAMES[0].copy()
    for pixels in FRAMES:
        frame[:] = pixels
        yield frame


def refilled_image():
    frame = Image.fromarray(FRAMES[0]).copy()
    for pixels in FRAMES:
        frame.paste(Image.fromarray(pixels))
        yield frame


class Camera(torch.utils.data.IterableDataset):
    def __iter__(self):
        return refilled_array()


@pytest.mark.parametrize(
    "source",
    [
        refilled_image,
        lambda: (pd.DataFrame({"image": [frame]}) for frame in refilled_array()),
        lambda: torch.utils.data.DataLoader(Camera(), batch_size=None),
        lambda: (demur.crops(frame, [[0, 0, 16, 16]], "xyxy") for frame in refilled_image()),
    ],
)
def test_each_frame_gets_its_own_answer(model, source):
    expected = scores_of(model.predict(FRAMES))
    for verb in (model.predict, model.stream):
        assert scores_of(list(verb(source()))) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("source", [refilled_array, refilled_image])
def test_other_verbs_copy_such_frames_too(source):
    assert np.array_equal(list(map(np.asarray, every_image(source()).items)), FRAMES)


@pytest.mark.parametrize("verb", ["predict", "stream"])
@pytest.mark.parametrize("boxed", [False, True])
def test_a_camera_may_write_each_frame_to_one_file(model, tmp_path, verb, boxed):
    def camera():
        for pixels in FRAMES:
            (tmp_path / "latest.png").write_bytes(encoded(pixels))
            whole = [(0, 0, *np.shape(pixels)[1::-1])]
            yield (
                demur.crops(tmp_path / "latest.png", whole, "xywh")
                if boxed
                else tmp_path / "latest.png"
            )

    rows = list(getattr(model, verb)(camera()))
    assert {row.path for row in rows} == {str(tmp_path / "latest.png")}
    assert scores_of(rows) == pytest.approx(scores_of(model.predict(FRAMES)), abs=1e-4)


def test_an_image_may_be_closed_once_it_was_yielded(model, tmp_path):
    def opened():
        for _ in range(2):
            with Image.open(path) as image:
                yield image

    exif = Image.Exif()
    exif[0x0112] = 6
    (path := tmp_path / "a.png").write_bytes(encoded(FRAMES[0], exif=exif))
    assert [row.path for row in model.stream(opened())] == [str(path)] * 2
    assert scores_of(model.predict(opened())) == pytest.approx(scores_of(model.predict([path] * 2)))


def test_a_loader_without_a_length_is_answered_before_it_ends(model):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            for _ in range(10 * model._batch_size):
                taken.append(None)
                time.sleep(0.05)
                yield np.array(FRAMES[0])

    taken = []
    next(model.stream(torch.utils.data.DataLoader(Endless(), batch_size=None)))
    assert len(taken) < model._batch_size
