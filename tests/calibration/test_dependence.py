import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import f_oneway

from demur.calibration.dependence import (
    effective_counts,
    intraclass_correlation,
    rows_for_a_new_group,
)


def rows_of(scores, group):
    return rows_for_a_new_group(scores, effective_counts(scores, group), 0.05)


def threshold(scores, rate=0.05):
    return np.sort(scores)[-int(rate * (len(scores) + 1))]


def test_the_correlation_follows_from_scipys_analysis_of_variance():
    random = np.random.default_rng(0)
    values = random.normal(size=(30, 1)) + random.normal(size=(30, 4))
    f = f_oneway(*values).statistic
    found = intraclass_correlation(values.ravel(), np.arange(120) // 4)
    assert found == pytest.approx((f - 1) / (f + 3))


@given(st.integers(0, 1000), st.integers(1, 300))
def test_without_groups_every_row_stands_once(seed, count):
    scores = np.random.default_rng(seed).normal(size=count).round(1)
    for group in (np.arange(count), np.zeros(count, int)):
        assert rows_of(scores, group).tolist() == list(range(count))


def test_groups_of_equal_scores_set_the_threshold_that_one_of_each_would():
    sizes = np.random.default_rng(0).integers(2, 12, 109)
    group = np.repeat(np.arange(109), sizes)
    rows = rows_of(group.astype(float), group)
    assert threshold(group[rows]) == threshold(np.arange(109)) == 104


def test_the_rate_holds_for_new_groups_where_counting_every_image_overspends():
    from scipy.stats import norm

    random, group, rates = np.random.default_rng(0), np.arange(400) // 10, []
    for _ in range(400):
        scores = 0.95 * random.normal(size=40)[group] + 0.312 * random.normal(size=400)
        rows = rows_of(scores, group)
        rates.append(norm.sf([threshold(scores), threshold(scores[rows])]))
    plain, corrected = np.mean(rates, axis=0)
    assert plain > 0.055 and 0.03 < corrected < 0.05


def test_a_few_groups_still_leave_three_quarters_of_the_rate():
    group = np.arange(600) // 200
    scores = group + np.random.default_rng(0).random(600) / 10
    rows = rows_of(scores, group)
    assert np.mean(scores > threshold(scores[rows])) == pytest.approx(0.0375, abs=0.003)
