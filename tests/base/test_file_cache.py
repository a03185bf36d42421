import errno
import os
import stat

import pytest

from demur import DemurError
from demur.base.file_cache import ENTRIES_KEPT, cache_folder, cached_folder


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMUR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(key, fill=lambda folder: (folder / "file").touch()):
    return cached_folder("pixels", key, fill, lambda folder: (folder / "file").exists())


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("beside", "roots_mode"), [("data", 0o700), ("theirs", 0o755)])
def test_an_open_cache_is_closed_but_not_a_folder_that_holds_more(root, beside, roots_mode):
    for folder in (root, root / "archives", root / beside):
        folder.mkdir()
        folder.chmod(0o755)
    assert mode(cache_folder("pixels")) == mode(root / "archives") == 0o700
    assert (mode(root), mode(root / beside)) == (roots_mode, 0o755)


def test_the_entry_that_was_unused_for_longest_goes(root):
    for age in range(ENTRIES_KEPT):
        os.utime(entry(str(age)), (age, age))
    entry("0", lambda _: pytest.fail("filled again"))
    entry("new")
    assert {path.name for path in (root / "pixels").iterdir()} == {"0", "2", "3", "new"}


def test_a_damaged_entry_is_filled_again(root):
    (entry("a") / "file").unlink()
    assert (entry("a") / "file").exists()


def test_without_a_cache_the_entry_lies_in_a_private_folder(root):
    root.touch()
    assert mode(entry("a").parent) == 0o700


def test_a_full_disk_leaves_no_entry(root):
    def fill(folder):
        (folder / "file").touch()
        raise OSError(errno.ENOSPC, "No space left")

    with pytest.raises(DemurError, match=r"No space left.*DEMUR_CACHE"):
        entry("full", fill)
    assert list((root / "pixels").iterdir()) == []
