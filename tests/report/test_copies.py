import errno
import shutil
import signal
import stat
from pathlib import Path

import pytest
from support import in_process, photo

import demur
from demur import DemurError
from demur.report import copies

KILLED = """
import os, pathlib, shutil, signal
from demur.report import copies

def half(original, copy):
    copy.write(original.read(50)), copy.flush()
    os.kill(os.getpid(), signal.SIGKILL)

shutil.copyfileobj = half
with copies.filling(pathlib.Path("sorted")) as folder:
    copies.copy_image(pathlib.Path("a.png"), "a.png", None, folder / "red")
"""


def test_a_killed_sort_leaves_no_image_and_can_be_run_again(tmp_path):
    photo().save(tmp_path / "a.png")
    assert in_process("-c", KILLED, cwd=tmp_path).returncode == -signal.SIGKILL
    assert list((tmp_path / "sorted").rglob("*.png")) == []
    copies.check_unused(tmp_path / "sorted")


def test_a_disk_that_fills_is_named_and_leaves_nothing(model, others, tmp_path, monkeypatch):
    room = [shutil.copyfileobj] * 3

    def copy(*files):
        if not room:
            raise OSError(errno.ENOSPC, "No space left")
        room.pop()(*files)

    monkeypatch.setattr(shutil, "copyfileobj", copy)
    with pytest.raises(DemurError, match=r"Cannot sort into .*No space left"):
        demur.review(model, others, sort=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_the_copy_of_a_private_image_is_private(tmp_path):
    photo().save(path := tmp_path / "a.png")
    path.chmod(0o600)
    copies.copy_image(path, str(path), None, tmp_path / "out")
    assert stat.S_IMODE(Path(tmp_path / "out/a.png").stat().st_mode) == 0o600
