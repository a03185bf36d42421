"""demur as a guest in another program."""

import logging
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from support import TINY, chequered, in_process, scores_of, tiles, tinted

import demur
from demur.base.messages import logger, say, warn

HOST = """
import io, logging, random, sys, warnings
from PIL import Image

def settings():
    Image.init()
    root = logging.root.level, list(logging.root.handlers), logging.root.manager.disable
    return dict(pixels=Image.MAX_IMAGE_PIXELS, formats=set(Image.OPEN), logging=root,
                filters=list(warnings.filters), random=random.getstate())

import support
Image.MAX_IMAGE_PIXELS = 1000
before = settings()
import demur

model = demur.train(support.tinted(20, side=32), backbone=sys.argv[1], report="r.html", quiet=True)
assert model.predict(support.encoded(support.photo(400, 300)))[0].error is None
demur.evaluate(model, support.tinted(5), support.chequered(5))
model.export("m.onnx")
demur.train(support.tinted(20), **{**support.TINY, "epochs": 1})
print([name for name, value in settings().items() if value != before[name]])
"""


def test_the_hosts_settings_stay_as_they_were(weights, tmp_path):
    result = in_process("-c", HOST, weights, cwd=tmp_path)
    assert result.stdout == "[]\n", result.stderr


@contextmanager
def matmul_in_bf16():
    before = [
        one.fp32_precision for one in (torch.backends.mkldnn.matmul, torch.backends.cuda.matmul)
    ]
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision = (
            before
        )


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("kind", ["one class", "frozen", "scratch"])
def test_the_hosts_torch_modes_change_no_result(weights, kind, tmp_path):
    frozen = {"backbone": weights, "cache": False, "device": "cpu"}
    draw, options = {
        "one class": (tiles, {**frozen, "one_class": True}),
        "frozen": (tinted, frozen),
        "scratch": (tinted, {**TINY, "epochs": 1, "device": "cpu"}),
    }[kind]

    def results():
        demur.train(draw(30), **options).save(tmp_path / "model.demur")
        model, new = demur.load(tmp_path / "model.demur", device="cpu"), chequered(3)
        model = model if kind == "scratch" else demur.teach(model, draw(5, 1))
        maps = model.heat_maps(new) if kind == "one class" else model.embed(new)
        figures = (
            demur.evaluate(model, draw(5, 2), new).false_alarm_rate,
            demur.calibrate(model, draw(20, 3)).threshold,
        )
        demur.review(model, new)
        return [model.threshold, *figures, *scores_of(model.predict(new)), *np.ravel(maps)]

    expected = results()
    for mode in (partial(torch.autocast, "cpu"), torch.inference_mode, torch.no_grad, in_float64):
        with mode():
            assert results() == expected, mode


def test_the_hosts_matmul_precision_changes_no_score(weights):
    def scores():
        model = demur.train(tiles(30), backbone=weights, one_class=True, cache=False, device="cpu")
        return [model.threshold, *scores_of(model.predict(tiles(5, 1)))]

    expected = scores()
    with matmul_in_bf16():
        assert scores() == expected


def test_training_from_scratch_needs_no_package_for_anything_else(tmp_path):
    absent = ["platformdirs", "onnx", "onnxruntime", "fastapi", "pillow_heif"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import demur, support, pathlib;"
        "demur.train(support.write_classes(pathlib.Path('d'), 20), **support.TINY)"
    )
    result = in_process("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_messages_are_records_that_a_caller_can_filter(caplog, capsys):
    say("a note")
    with caplog.at_level(logging.WARNING, logger="demur"):
        say("hidden")
        warn("100% a warning")
    assert caplog.record_tuples == [
        ("demur", logging.INFO, "a note"),
        ("demur", logging.WARNING, "100% a warning"),
    ]
    assert capsys.readouterr().err == "a note\nWarning: 100% a warning\n"


def test_a_host_that_logs_to_the_console_gets_each_message_once(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    logger.warning("once")
    assert capsys.readouterr().err == "once\n"
