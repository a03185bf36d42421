import dataclasses
import io
import pickle
import threading

import numpy as np
import pytest
from PIL import Image, ImageSequence
from support import chequered, encoded, scores_of, tinted

from demur.runtime import arrivals

FRAMES = np.concatenate([tinted(2, seed=4)[0], chequered(3)])
FIELDS = ["path", "label", "best_guess", "confidence", "score", "p_value", "unknown", "error"]


@pytest.mark.parametrize("form", [np.asarray, encoded, Image.fromarray])
def test_a_camera_gets_each_answer_without_giving_another_frame(model, form):
    rows, answered = [], threading.Semaphore(0)

    def camera():
        for frame in FRAMES:
            yield form(frame)
            assert answered.acquire(timeout=60)

    for row in model.stream(camera()):
        rows.append(row)
        answered.release()
    assert scores_of(rows) == pytest.approx(scores_of(model.predict(FRAMES)), abs=0.01)
    assert [row.path for row in rows] == [f"input {n}" for n in range(len(FRAMES))]


def test_a_fast_source_is_batched_and_its_error_follows_its_rows(monkeypatch):
    monkeypatch.setattr(arrivals, "PATIENCE", 600)

    def failing():
        yield from range(7)
        raise OSError("unplugged")

    runs = arrivals.as_they_arrive(failing(), 3)
    assert [next(runs) for _ in range(3)] == [[0, 1, 2], [3, 4, 5], [6]]
    with pytest.raises(OSError, match="unplugged"):
        next(runs)


def test_a_slow_source_is_not_read_ahead(monkeypatch):
    monkeypatch.setattr(arrivals, "PATIENCE", 0)
    source = iter(range(9))
    runs = arrivals.as_they_arrive(source, 3)
    assert (next(runs), next(runs)) == ([0], [1])
    runs.close()
    assert next(source) == 2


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
            assert list(dataclasses.asdict(row)) == [
                *FIELDS,
                "unsure",
                "label_set",
                "top",
                "frame",
                "box",
            ]
