"""demur as a guest in another program."""

import logging
import sys

from support import in_process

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
