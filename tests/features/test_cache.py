import shutil

import numpy as np
import pytest
from support import scores_of, tinted

import demur

DATA = tinted(30, seed=11)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMUR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/features/vectors.sqlite"


def trained(weights):
    return scores_of(demur.train(DATA, backbone=weights, quiet=True).predict(DATA[0][:9]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:-1000],
        lambda whole: whole[: len(whole) // 2],
        lambda whole: b"not a database" * 99,
        lambda whole: whole[:-900] + bytes(800) + whole[-100:],
    ],
    ids=["cut", "halved", "foreign", "zeroed"],
)
def test_a_damaged_cache_gives_the_same_model_and_is_mended(weights, cache, extracted, damage):
    expected = trained(weights)
    cache.write_bytes(damage(cache.read_bytes()))
    assert trained(weights) == pytest.approx(expected, abs=0.01)
    trained(weights)
    extracted.clear()
    trained(weights)
    assert extracted == []


def test_predict_reuses_features_only_when_asked_and_survives_their_deletion(
    frozen_file, cache, extracted
):
    model = demur.load(frozen_file)
    plain = scores_of(model.predict(DATA[0]))
    assert not cache.exists()
    model.predict(DATA[0][:40], cache=True)
    assert scores_of(model.predict(DATA[0], cache=True)) == pytest.approx(plain, abs=0.01)
    assert extracted == [40, 50]
    rows = model.stream(np.tile(DATA[0], (3, 1, 1, 1)), cache=True)
    next(rows)
    shutil.rmtree(cache.parents[1])
    assert scores_of(rows)[-90:] == pytest.approx(plain, abs=0.01)


def test_the_cache_keeps_the_latest_features_within_its_cap(
    frozen_file, cache, extracted, monkeypatch
):
    monkeypatch.setenv("DEMUR_CACHE_GB", "0.001")
    model, images = demur.load(frozen_file), tinted(400, seed=12)[0]
    model.predict(images, cache=True)
    assert 500_000 < cache.stat().st_size <= 1_000_000
    extracted.clear()
    model.predict(images[-50:], cache=True)
    model.predict(images[:50], cache=True)
    assert extracted == [50]
