"""Rates and sizes often come out of NumPy. They give what Python's own numbers give."""

import json

import numpy as np
import pytest

import demur
from demur.base.options import TrainOptions

QUARTER = np.float32(0.25)


def test_options():
    given = TrainOptions(flips=np.False_, epochs=np.int64(3), false_alarm=QUARTER)
    plain = TrainOptions(flips=False, epochs=3, false_alarm=0.25)
    assert json.dumps(given.as_dict()) == json.dumps(plain.as_dict())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("false_alarm", QUARTER),
        ("confidence", QUARTER),
        ("max_error", QUARTER),
        ("coverage", 3 * QUARTER),
        ("per_class", np.True_),
    ],
)
def test_calibrate(model, photos, tmp_path, name, value):
    def stored(one):
        demur.calibrate(model, photos / "test", **{"false_alarm": 0.2, name: one}).save(path)
        return demur.load(path).info()

    path = tmp_path / "calibrated.demur"
    assert stored(value) == stored(value.item())


@pytest.mark.parametrize("verb", [demur.evaluate, demur.review])
def test_figures_stay_fit_for_json(model, photos, verb):
    figures = verb(model, photos / "test", false_alarm=QUARTER)
    assert json.loads(json.dumps(figures))["false_alarm"] == 0.25
