import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tinted, write_classes

from demur.calibration import splits
from demur.datasets import store, streaming
from demur.datasets.dataset import Dataset
from demur.datasets.resolve import resolve
from demur.datasets.store import decode_all
from demur.fitting.near_copies import grouped
from demur.images.decode import Preprocess


def stored(images, labels, groups=None):
    return decode_all(Dataset.of("set", images, labels, groups=groups), Preprocess(16, 16))


@given(st.integers(0, 1000), st.sampled_from(["random", "ordered"]))
def test_copies_and_groups_stay_on_one_side(seed, order):
    random = np.random.default_rng(seed)
    images, labels = tinted(60)
    images[random.integers(180, size=20)] = images[random.integers(180, size=20)]
    groups = np.where(random.random(180) < 0.4, random.integers(40, size=180).astype(str), "")
    everything = stored(images, labels, groups.tolist())
    split, fold = (
        splits.hold_out(everything, 19, order, seed),
        splits.folds(everything, order, seed),
    )
    assert len(split.calibrate) >= 19
    assert set(split.fit.labels) == {0, 1, 2}
    by_fold = [everything.subset(np.flatnonzero(fold == f)) for f in range(5)]
    for sides in ((split.fit, split.tune, split.calibrate), by_fold):
        assert sorted(np.concatenate([side.rows for side in sides])) == list(range(180))
        for column in (lambda s: s.keys, lambda s: s.dataset.groups):
            sets = [set(column(side)) - {""} for side in sides]
            assert sum(map(len, sets)) == len(set.union(*sets))


def test_a_set_of_cifar_size_holds_out_two_thousand():
    images = np.random.default_rng(0).integers(0, 256, (50_000, 2, 2, 3), dtype=np.uint8)
    everything = decode_all(Dataset.of("set", images, np.arange(50_000) % 10), Preprocess(2, 2))
    split = splits.hold_out(everything, 19, "random", 0)
    assert (len(split.fit), len(split.tune), len(split.calibrate)) == (48_000, 500, 1500)
    assert np.bincount(split.calibrate.labels).tolist() == [150] * 10


def test_ordered_folds_are_runs_within_each_class():
    assert (
        splits.folds(stored(*tinted(10)), "ordered", 0).tolist()
        == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4] * 3
    )


def test_a_sample_keeps_every_class():
    labels = np.array([0] * 1000 + [1] * 100 + [2])
    assert np.bincount(labels[splits.spread_sample(labels, 23)]).tolist() == [20, 2, 1]


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_a_sample_does_not_undo_the_users_shuffle(seed):
    earlier_place = np.random.default_rng(seed).permutation(2000)
    sampled = earlier_place[splits.spread_sample(earlier_place // 1000, 200)]
    assert 400 < np.mean(sampled % 1000) < 600  # the first hundred of each class would give 50


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_a_split_does_not_undo_a_shuffle_with_the_same_seed(seed):
    images, labels = tinted(200)
    order = np.random.default_rng(seed).permutation(600)
    everything = stored(images[order], labels[order])
    held = splits.hold_out(everything, 19, "random", seed).calibrate.rows
    last_fold = np.flatnonzero(splits.folds(everything, "random", seed) == 4)
    for rows in (held, last_fold):
        assert 70 < np.mean(order[rows] % 200) < 130  # the last fifth of each class gives 180


def test_a_large_set_is_decoded_once_into_a_mapped_file(tmp_path, monkeypatch):
    dataset, preprocess = resolve(write_classes(tmp_path, 5)).labelled("train"), Preprocess(12, 12)
    (tmp_path / "red/2.png").write_bytes(b"")
    expected = decode_all(dataset, preprocess)
    monkeypatch.setattr(store, "MAX_BYTES_IN_MEMORY", 0)
    decode_all(dataset, preprocess)
    with monkeypatch.context() as patch:
        patch.setattr(store, "_decode_into", lambda *_: pytest.fail("decoded again"))
        again = decode_all(dataset, preprocess)
    assert isinstance(again.pixels, np.memmap)
    assert np.array_equal(again.take(slice(None)), expected.pixels)
    assert (
        again.skipped == expected.skipped == ((str(tmp_path / "red/2.png"), "the file is empty"),)
    )
    (tmp_path / "red/2.png").write_bytes((tmp_path / "red/1.png").read_bytes())
    assert len(decode_all(dataset, preprocess)) == 15


def test_decoding_runs_only_a_little_ahead():
    taken = []
    results = streaming.ahead(
        lambda n: n * n, (taken.append(n) or n for n in range(1000)), threads=2
    )
    assert [next(results) for _ in range(4)] == [0, 1, 4, 9]
    assert len(taken) <= 7


@pytest.mark.parametrize("groups", [3, 8])
def test_a_few_large_groups_still_split_three_ways(groups):
    images, labels = tinted(40)
    everything = stored(images, labels, [f"day {row % groups}" for row in range(120)])
    split = splits.hold_out(everything, 19, "group", 0)
    assert len(split.fit) >= 40 and len(split.tune) >= 5 and len(split.calibrate) >= 19


def by_day(days_of_classes, per_class=60):
    """Each class's images are dealt evenly over its days."""
    groups = [
        f"day {days[row % len(days)]}" for days in days_of_classes for row in range(per_class)
    ]
    return stored(*tinted(per_class), groups)


@given(st.integers(0, 1000), st.lists(st.integers(0, 7), min_size=1, max_size=8))
def test_no_split_takes_most_of_a_class_however_few_its_groups(seed, days):
    everything = by_day([range(8), range(8), days])
    images, parted = splits.with_few_groups_parted(everything, everything.keys)
    in_largest = np.unique(everything.dataset.groups[120:], return_counts=True)[1].max()
    assert parted == ["2"] * int(in_largest >= 30)
    fold, split = splits.folds(images, "random", seed), splits.hold_out(images, 19, "random", seed)
    for rows in (split.fit.rows, *(np.flatnonzero(fold != one) for one in set(fold))):
        assert np.bincount(images.labels[rows]).min() >= 30
    whole = slice(120 if parted else 180)
    assert len(set(zip(everything.dataset.groups[whole], fold[whole], strict=True))) == 8
    assert len(splits.independent_rows(images)) == 8


def test_copies_stay_together_in_a_class_that_loses_its_groups():
    everything, pairs = by_day([[0], [1], [2]]), np.arange(180) // 2
    images, parted = splits.with_few_groups_parted(everything, pairs)
    fold = splits.folds(grouped(images, pairs, pairs), "random", 0)
    assert len(parted) == 3 and len(set(fold)) == 5 and (fold[::2] == fold[1::2]).all()


@pytest.mark.parametrize("seed", range(5))
def test_large_groups_are_held_out_where_the_small_ones_are_too_few(seed):
    images, labels = tinted(12)
    groups = np.array([f"{label}.{k}" for label in range(3) for k in [0] * 9 + [1, 1, 2]], object)
    split = splits.hold_out(stored(images, labels, groups), 19, "random", seed)
    assert len(split.calibrate) >= 19 and set(split.fit.labels) == {0, 1, 2}
    assert not set(split.fit.dataset.groups) & set(split.calibrate.dataset.groups)
