"""The cache of decoded images never changes a result, and never stops a run."""

import shutil

import numpy as np
import pytest
from support import tinted, write_classes

from demur.datasets import store
from demur.datasets.resolve import resolve
from demur.images import image_files
from demur.images.decode import Preprocess


@pytest.fixture
def decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setenv("DEMUR_CACHE", str(tmp_path / "cache"))
    write_classes(tmp_path / "data", 2)
    return lambda: store.decode_all(
        resolve(tmp_path / "data").labelled("train"), Preprocess(16, 16)
    )


def is_whole(images):
    return np.array_equal(images.take(slice(None)), tinted(2)[0])


def test_batches_of_large_images_hold_fewer_of_them(decoded, monkeypatch):
    images = decoded()
    assert list(map(len, images.batches())) == [6]
    monkeypatch.setattr(store, "_GATHER_BYTES", 4 * 16 * 16 * 3)
    assert list(map(len, images.batches())) == [4, 2]
    assert np.array_equal(np.concatenate(list(images.batches())), tinted(2)[0])


def test_a_missing_reader_is_not_remembered(decoded, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(image_files, "_readers", dict)
        with pytest.raises(ValueError, match="None of the 6 images"):
            decoded()
    assert is_whole(decoded())


def test_a_shortened_file_is_rebuilt(decoded, tmp_path):
    decoded()
    (path,) = tmp_path.glob("cache/pixels/*/*.u8")
    path.write_bytes(path.read_bytes()[:-1000])
    assert is_whole(decoded())


def test_a_cache_that_cannot_be_written(decoded, tmp_path, capsys):
    (tmp_path / "cache").touch()
    assert is_whole(decoded())
    assert "Going on without the cache" in capsys.readouterr().err


def test_a_cache_that_is_deleted_while_it_is_written(decoded, tmp_path, monkeypatch):
    keys = store.pixel_keys

    def deleting(pixels):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        return keys(pixels)

    monkeypatch.setattr(store, "pixel_keys", deleting)
    assert is_whole(decoded())
