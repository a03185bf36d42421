import numpy as np

from demur.model.training_features import TrainingFeatures, spread_rows


def sample(kinds, most, rounds=None, groups=None):
    rows = np.arange(len(kinds))
    rounds, groups = 0 * rows if rounds is None else rounds, rows if groups is None else groups
    return spread_rows(np.random.default_rng(0).permutation(rows), kinds, rounds, groups, most)


def test_a_rare_class_is_kept_whole_and_the_others_keep_their_proportions():
    kinds = np.repeat([0, 1, 2], [600, 300, 10])
    assert np.bincount(kinds[sample(kinds, 100)]).tolist() == [60, 30, 10]


def test_a_huge_class_leaves_the_others_their_share():
    kinds = np.repeat([0, 1], [10_000, 100])
    assert np.bincount(kinds[sample(kinds, 100)]).tolist() == [75, 25]


def test_near_copies_go_before_distinct_images_and_large_rounds_before_small_ones():
    one_kind, is_few = np.zeros(200, int), np.arange(200) >= 195
    assert is_few[sample(one_kind, 10, groups=np.arange(200) * is_few)].sum() == 5
    assert is_few[sample(one_kind, 10, rounds=is_few * 1)].sum() == 5


def test_only_the_corrupted_views_that_differ_are_stored():
    plain = np.arange(8, dtype=np.float16).reshape(4, 2)
    corrupted = plain + np.float16([[0], [1], [0], [0]])
    vectors = {"0.features": plain, "corrupted.0.features": corrupted}
    packed = TrainingFeatures(*[np.arange(4)] * 8, vectors).packed()
    assert packed["vectors.corrupted.0.features"].tolist() == [[3, 4]]
    again = TrainingFeatures.unpacked(packed).vectors
    assert all(np.array_equal(again[name], vectors[name]) for name in vectors)
