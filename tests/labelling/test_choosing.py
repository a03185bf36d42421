import numpy as np
import pytest
from support import tinted, write_images

import demur
from demur.labelling.choosing import greedy_cover, groups_to_label, rows_to_label
from demur.labelling.quick_model import QuickModel


def blobs(sizes, noise=0.05):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    points = np.eye(16)[labels] + np.random.default_rng(0).normal(0, noise, (len(labels), 16))
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32), labels


def test_each_step_adds_the_most_cover():
    random = np.random.default_rng(0)
    points, weights, cover = random.normal(size=(30, 2)), random.random(30), random.random(30) / 2
    similarity, wanted = np.exp(-np.linalg.norm(points[:, None] - points, axis=2)), []
    for _ in range(8):
        totals = [weights @ np.max([cover, *similarity[[*wanted, i]]], axis=0) for i in range(30)]
        wanted.append(int(np.argmax(totals)))
    assert greedy_cover(similarity, weights, cover, 8) == wanted


def test_rare_kinds_are_found_and_labelled_ones_left():
    vectors, labels = blobs([60, 30, 6, 5])
    assert set(labels[rows_to_label(vectors, [None] * 101, 4)]) == {0, 1, 2, 3}
    names = ["a"] * 3 + [None] * 57 + ["b"] * 3 + [None] * 38
    assert set(labels[rows_to_label(vectors, names, 2)]) == {2, 3}
    assert all(len(set(labels[group])) == 1 for group in groups_to_label(vectors, names))


@pytest.mark.parametrize("count", [1, 7, 2100])
def test_equal_images_are_each_chosen_once(count):
    rows = rows_to_label(np.ones((count, 4), np.float32), [None] * count, count + 1)
    assert sorted(rows) == list(range(count))


def test_the_quick_model_finds_the_wrong_label():
    vectors, labels = blobs([30, 30, 30])
    labels[4] = 2
    model = QuickModel.fit((vectors, labels), 3)
    assert model.suspects.tolist() == [4] and model.accuracy == pytest.approx(89 / 90)


def test_copies_do_not_vouch_for_random_labels():
    random = np.random.default_rng(0)
    vectors = np.linalg.qr(random.normal(size=(200, 80)))[0].T.astype(np.float32).repeat(2, 0)
    assert QuickModel.fit((vectors, random.integers(0, 2, 80).repeat(2)), 2).accuracy < 0.7


@pytest.mark.usefixtures("hub")
def test_next_to_label_gives_positions_and_train_finds_the_features(tmp_path, extracted):
    images, labels = tinted(10, seed=41)
    paths = sorted(write_images(tmp_path, images).iterdir(), key=lambda path: int(path.stem))
    (broken := tmp_path / "broken.png").write_bytes(b"")
    given = [0, float("nan"), *[None] * 29]
    rows = demur.next_to_label([*paths, broken], given, 40)
    assert sorted(rows) == list(range(1, 30)) and set(labels[rows[:2]]) == {1, 2}
    extracted.clear()
    demur.train((paths, labels), quiet=True)
    assert not extracted
    with pytest.raises(demur.DemurError, match="30 images but 31 labels"):
        demur.next_to_label(images, given, 1)
