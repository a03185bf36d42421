"""`review`'s statistics, on features whose truth is known."""

import numpy as np
import pytest

from demur.analysis.review import drift
from demur.analysis.review.pool import Images
from demur.analysis.review.shift import separation_kept
from demur.analysis.review.unlabelled import review_unlabelled
from demur.features.neighbours import nearest
from demur.model.reference import HeldOut

CENTRES = np.random.default_rng(0).normal(size=(6, 48))
KNOWN = 4


def draw(random, counts, shift=0.0):
    """So many of each kind; the kinds after the first four are new, and score a little higher."""
    kinds = np.repeat(np.arange(len(counts)), counts)
    points = CENTRES[kinds] + 0.8 * random.normal(size=(len(kinds), 48)) + shift * CENTRES[5]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    scores = random.normal(size=len(kinds)) + 1.5 * (kinds >= KNOWN) + 8 * shift
    return Images(points.astype(np.float16), scores, kinds % KNOWN), kinds


def review(random, unlabelled, known=50):
    held = HeldOut(*draw(random, [known] * KNOWN)[0], np.arange(known * KNOWN))
    return review_unlabelled(
        unlabelled, unlabelled.scores > np.quantile(held.scores, 0.95), held, 0.05
    )


@pytest.mark.parametrize("counts", [[15] * 4, [45, 10, 5, 0]], ids=["same mix", "another mix"])
def test_an_unchanged_set_is_called_changed_at_the_stated_rate(counts):
    random = np.random.default_rng(1)
    p_values = np.array([review(random, draw(random, counts)[0], 25).p_value for _ in range(200)])
    assert (p_values <= drift.LEVEL).mean() <= 0.08  # two standard errors above 5%
    assert 0.4 < p_values.mean() < 0.6


def test_two_new_kinds_vouch_for_themselves_and_are_told_apart():
    random = np.random.default_rng(2)
    unlabelled, kinds = draw(random, [50] * 4 + [25, 12])
    found, is_new = review(random, unlabelled), kinds >= KNOWN
    assert found.changed and not found.shifted
    assert found.is_flagged[is_new].mean() > 0.9 > 0.6 > (unlabelled.scores[is_new] > 1.645).mean()
    assert found.is_flagged[~is_new].mean() < 0.12
    for kind, rows in zip((4, 5), found.groups[:2], strict=True):
        assert (kinds[rows] == kind).mean() > 0.8


def test_a_scattered_new_kind_is_found_where_it_is_taken_for_one_class():
    def p_value(seed, guesses):
        random = np.random.default_rng(seed)
        features, scores, _ = draw(random, [60] * 4)[0]
        scores[::20] = random.normal(2.2, 0.3, 12)
        own = np.arange(240) // 60
        own[::20] = guesses
        return review(random, Images(features, scores, own)).p_value

    in_one, in_all = (
        [p_value(seed, guesses) for seed in range(30)] for guesses in (0, [*range(4)] * 3)
    )
    assert np.median(in_one) < drift.LEVEL < np.median(in_all)


def test_a_near_duplicates_one_object_is_one_piece_of_evidence():
    def with_shots(count):
        random = np.random.default_rng(3)
        unlabelled, _ = draw(random, [30] * 4 + [1])
        rows = np.append(np.arange(120), [120] * count)
        shaken = unlabelled.features[rows] + np.random.default_rng(0).normal(
            0, 0.01, (len(rows), 48)
        )
        shaken /= np.linalg.norm(shaken, axis=1, keepdims=True)
        scores = np.where(rows == 120, 6, unlabelled.scores[rows])
        return review(random, Images(shaken.astype(np.float16), scores, unlabelled.guesses[rows]))

    alone, burst = with_shots(1), with_shots(30)
    assert burst.p_value == alone.p_value and len(burst.groups) == len(alone.groups)
    assert len(set(burst.near_duplicates[120:])) == 1 and burst.is_flagged[120:].all()


def test_a_foreign_kind_that_is_tighter_than_any_class_is_no_near_duplicate_group():
    random = np.random.default_rng(7)
    known, _ = draw(random, [30] * 4)
    tight = CENTRES[4] + 0.35 * random.normal(size=(12, 48))
    tight /= np.linalg.norm(tight, axis=1, keepdims=True)
    unlabelled = Images(*map(np.concatenate, zip(known, (tight, [9] * 12, [0] * 12), strict=True)))
    found = review(random, unlabelled)
    assert found.changed and set(found.groups[0]) == set(range(120, 132))


def test_foreign_kinds_that_resemble_each_other_are_told_apart():
    random = np.random.default_rng(8)
    kinds = CENTRES[4] + 0.6 * random.normal(size=(2, 48))
    tight = kinds.repeat(12, axis=0) + 0.45 * random.normal(size=(24, 48))
    tight /= np.linalg.norm(tight, axis=1, keepdims=True)
    columns = zip(draw(random, [30] * 4)[0], (tight, [9] * 24, [0] * 24), strict=True)
    found = review(random, Images(*map(np.concatenate, columns)))
    new = sorted(sorted(rows[rows >= 120]) for rows in found.groups[:2])
    assert new == [[*range(120, 132)], [*range(132, 144)]]


def test_known_classes_that_all_moved_are_named():
    random = np.random.default_rng(4)
    found = review(random, draw(random, [50] * 4, shift=0.4)[0])
    assert found.changed and found.shifted == [0, 1, 2, 3]
    assert found.is_flagged.mean() > 0.8 and not found.groups and not len(found.lone)


def test_a_difference_that_is_real_but_small_is_no_change():
    random = np.random.default_rng(9)
    unlabelled = draw(random, [150] * 4)[0]
    unlabelled = unlabelled._replace(scores=np.minimum(unlabelled.scores + 0.8, 1.1))
    found = review(random, unlabelled, known=150)
    assert found.p_value <= drift.LEVEL and not (found.changed or found.groups or found.shifted)


def test_a_few_of_every_class_in_another_light_are_no_new_kind():
    random = np.random.default_rng(3)
    usual, lit = draw(random, [70] * 4)[0], draw(random, [6] * 4, shift=1)[0]
    lit = lit._replace(scores=random.normal(2, 0.3, 24))
    found = review(random, Images(*map(np.concatenate, zip(usual, lit, strict=True))), known=100)
    assert found.p_value <= drift.LEVEL and not (found.changed or found.groups)


@pytest.mark.parametrize("ordinary", [0, 8], ids=["alone", "most of the set"])
def test_a_new_kind_that_gets_every_guess_is_no_shift(ordinary):
    random = np.random.default_rng(10)
    unlabelled, kinds = draw(random, [ordinary] * 4 + [60])
    is_new = kinds == KNOWN
    guesses = np.where(is_new, np.arange(len(kinds)) % KNOWN, kinds)
    found = review(random, Images(unlabelled.features, unlabelled.scores + 2 * is_new, guesses))
    assert not found.shifted and is_new[found.groups[0]].sum() > 30


def test_separation_by_hand():
    guesses, nothing = np.array([0, 1]), np.zeros(2)
    known = HeldOut(np.array([[1.0, 0], [-1, 0]]), nothing, guesses, guesses)
    half_as_far_apart = Images(np.array([[3.5, 7], [2.5, 7]]), nothing, guesses)
    assert separation_kept(half_as_far_apart, known) == pytest.approx(0.5)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_tiny_set_can_be_reviewed(count):
    random = np.random.default_rng(5)
    assert len(review(random, draw(random, [count])[0]).is_flagged) == count


def test_neighbours_agree_with_scikit_learn():
    from sklearn.neighbors import NearestNeighbors

    points = draw(np.random.default_rng(6), [40] * 4)[0].features.astype(np.float32)
    expected = NearestNeighbors(metric="cosine").fit(points).kneighbors(n_neighbors=5)[0]
    found = nearest(points, points, 5, are_same=True).distances
    assert np.sort(found, axis=1) == pytest.approx(expected, abs=2e-3)
