import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from demur.fitting.strays import are_strays


def test_of_the_last_images_those_far_out_are_strays_unless_all_score_high():
    # The median is about 1.5 and the 85th percentile 1.9, so the fence lies near 3.
    scores, looks = np.append(np.linspace(1, 2, 47), [9, 1.5, 9]), np.eye(50)
    assert are_strays(scores, np.ones(50), looks).nonzero()[0].tolist() == [47, 49]
    assert are_strays(scores, np.ones(50), looks[-2:]).tolist() == [False, True]
    assert are_strays(scores, np.ones(50), looks[-1:]).tolist() == [False]


@given(st.integers(0, 1000), st.integers(10, 200))
def test_with_equal_weights_the_fence_stands_on_numpys_quantiles(seed, count):
    scores = np.random.default_rng(seed).lognormal(0, 2, count)
    middle, high = np.quantile(scores, [0.5, 0.85])
    is_highest = scores >= np.sort(scores)[-(count // 10)]
    expected = is_highest & (scores > high + 3 * (high - middle))
    assert np.array_equal(are_strays(scores, np.ones(count), np.eye(count)), expected)


def test_shots_of_an_odd_part_hide_no_stray_and_are_none_if_they_count_as_one():
    scores, looks = np.concatenate([np.linspace(1, 2, 40), np.full(10, 6), [5]]), np.eye(51)
    assert not are_strays(scores, np.ones(51), looks).any()
    assert are_strays(scores, np.where(scores == 6, 0.1, 1), looks).nonzero()[0].tolist() == [50]
