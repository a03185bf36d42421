import errno
import itertools
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from support import in_process

import demur
from demur import DemurError
from demur.base import messages, progress
from demur.base.devices import explaining_out_of_memory
from demur.base.errors import require
from demur.base.files import check_writable, replacing, write_text
from demur.base.text import printable, spreadsheet_safe


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left"), DemurError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_fault_while_writing_leaves_the_earlier_file_and_no_litter(tmp_path, fault, raised):
    (path := tmp_path / "m").write_text("earlier")
    with pytest.raises(raised), replacing(path) as scratch:
        scratch.write_text("half")
        raise fault
    assert path.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_unwritable_outputs_are_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DemurError, match="it is a folder"):
        check_writable(tmp_path)
    with pytest.raises(DemurError, match="is a file, not a folder"):
        check_writable(tmp_path / "file" / "m")


def test_text_stays_text():
    assert printable("a\x1b[31m\nb\udcff 写真") == "a\\x1b[31m\\nb\\udcff 写真"
    assert [spreadsheet_safe(t) for t in ("=1+1", " @x", "-2", "a=b")] == [
        "'=1+1",
        "' @x",
        "'-2",
        "a=b",
    ]


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(DemurError, match=r"pip install '\.\[export\]'"):
        require("onnx", "export")


def test_hours_of_work_are_announced_at_once_even_when_quiet(monkeypatch, capsys):
    clock = itertools.count(step=10)
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    with messages.quiet(), progress.progress("Training", 1082, if_long="Use --minutes.") as advance:
        for _ in range(5):
            advance(1)
    message = "Warning: Training will take about 3.0 hours on this machine. Use minutes=.\n"
    assert capsys.readouterr().err == message


def test_a_log_gets_the_time_left(monkeypatch, capsys):
    clock = itertools.count(step=10)
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    with progress.progress("Reading", 6) as advance:
        advance(1)
        advance(1)
    assert capsys.readouterr().err == "Reading: 2/6, about 40 s left\n"


STOPPED = """
import os, sys
from demur.base.files import replacing
from demur.base.scratch import unwinding_on_sigterm

with unwinding_on_sigterm(), replacing("m") as scratch:
    scratch.write_text("half")
    os.kill(os.getpid(), int(sys.argv[1]))
"""


@pytest.mark.parametrize(("number", "left"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_a_stopped_run_leaves_no_litter_past_the_next_write(tmp_path, number, left):
    source = {"PYTHONPATH": str(Path(demur.__file__).parents[1])}
    result = in_process("-c", STOPPED, int(number), cwd=tmp_path, env=source)
    assert result.returncode in (128 + number, -number), result.stderr
    assert len(list(tmp_path.iterdir())) == left
    write_text(tmp_path / "m", "whole")
    assert list(tmp_path.iterdir()) == [tmp_path / "m"]


def test_only_abandoned_scratch_files_are_cleared(tmp_path):
    fresh, old = (tmp_path / f".demur-00000000-1-{digit * 12}.part" for digit in "01")
    fresh.touch()
    old.touch()
    os.utime(old, (0, 0))
    with replacing(tmp_path / "a") as running:
        running.write_text("a")
        write_text(tmp_path / "b", "b")
    assert {path.name for path in tmp_path.iterdir()} == {fresh.name, "a", "b"}


def test_running_out_of_main_memory_gives_advice():
    with (
        pytest.raises(DemurError, match=r"machine ran out.*Less"),
        explaining_out_of_memory("Less"),
    ):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="size"), explaining_out_of_memory("Less"):
        torch.ones(2) @ torch.ones(3)
