import dataclasses
import io
import pickle

import numpy as np
import pytest
from PIL import Image, ImageSequence
from support import chequered, encoded, scores_of, tinted

FRAMES = np.concatenate([tinted(2, seed=4)[0], chequered(3)])
FIELDS = ["path", "label", "best_guess", "confidence", "score", "p_value", "unknown", "error"]


@pytest.mark.parametrize("form", [np.asarray, encoded, Image.fromarray])
def test_a_camera_gets_each_answer_before_it_is_asked_for_a_frame(model, form):
    rows = []

    def camera():
        for count, frame in enumerate(FRAMES):
            assert len(rows) == count
            yield form(frame)

    for row in model.stream(camera()):
        rows.append(row)
    assert scores_of(rows) == pytest.approx(scores_of(model.predict(FRAMES)), abs=0.01)
    assert [row.path for row in rows] == [f"input {n}" for n in range(len(FRAMES))]


def test_a_source_may_refill_one_array_or_move_one_image(model):
    def refilling():
        buffer = np.empty_like(FRAMES[0])
        for frame in FRAMES:
            buffer[:] = frame
            yield buffer

    first, *rest = map(Image.fromarray, FRAMES)
    pages = Image.open(io.BytesIO(encoded(first, "TIFF", save_all=True, append_images=rest)))
    expected = pytest.approx(scores_of(model.predict(FRAMES)), abs=0.01)
    assert scores_of(model.predict(refilling())) == expected
    assert scores_of(model.predict(ImageSequence.Iterator(pages))) == expected


def test_rows_have_the_columns_that_were_asked_for_whether_or_not_they_were_read(model):
    for top, columns in ((None, FIELDS), (2, [*FIELDS, "top"])):
        for row in model.predict([FRAMES[0], b"broken"], top=top):
            for one in (row, pickle.loads(pickle.dumps(row)), dataclasses.replace(row, path="a")):
                assert list(one.as_dict()) == columns
            assert list(dataclasses.asdict(row)) == [*FIELDS, "unsure", "label_set", "top"]
