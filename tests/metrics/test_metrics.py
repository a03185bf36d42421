import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score, roc_curve

from demur.metrics import detection
from demur.metrics.reliability import ece

tied_scores = st.lists(st.integers(0, 12), min_size=1, max_size=60).map(np.array)


@given(tied_scores, tied_scores)
def test_against_scikit_learn(known, unknown):
    truth, scores = np.r_[np.zeros(len(known)), np.ones(len(unknown))], np.r_[known, unknown]
    assert detection.auroc(known, unknown) == pytest.approx(roc_auc_score(truth, scores))
    fpr, tpr, _ = roc_curve(truth, scores, drop_intermediate=False)
    assert detection.fpr_at_95(known, unknown) == pytest.approx(fpr[tpr >= 0.95][0])
    fpr, tpr, _ = roc_curve(1 - truth, -scores, drop_intermediate=False)
    assert detection.tnr_at_tpr95(known, unknown) == pytest.approx(1 - fpr[tpr >= 0.95][0])


def test_aupr_takes_unknown_as_positive():
    assert detection.aupr(np.array([1, 3, 0]), np.array([2, 4])) == pytest.approx((1 + 2 / 3) / 2)


def test_ece_by_hand_with_bins_closed_on_the_right():
    confidence, correct = np.array([0.5, 0.52, 0.54, 1.0]), np.array([True, False, True, True])
    assert ece(confidence, correct) == pytest.approx((0.5 + 2 * 0.03 + 0) / 4)


def test_oscr_and_risk_coverage_by_hand():
    known, correct = np.array([1.0, 2, 4]), np.array([True, False, True])
    assert detection.oscr(known, correct, np.array([3.0, 5])) == pytest.approx((1 / 3 + 2 / 3) / 2)
    assert detection.aurc(known, correct) == pytest.approx((0 + 1 / 2 + 1 / 3) / 3)


def test_intervals():
    wilson = binomtest(7, 40).proportion_ci(method="wilson")
    assert detection.share_interval(7, 40) == pytest.approx(tuple(wilson), abs=1e-4)
    random, truth = np.random.default_rng(0), 0.76025  # P(N(1, 1) > N(0, 1))
    spans = [
        detection.auroc_interval(random.normal(0, 1, 150), random.normal(1, 1, 80))
        for _ in range(400)
    ]
    assert 0.92 < np.mean([low <= truth <= high for low, high in spans]) < 0.98


def test_the_intervals_of_paired_differences():
    # 10 gained and 2 lost of 98: (11 - 3)/100 +- 1.96 sqrt((0.14 - 0.0064)/100).
    old, new = np.zeros((2, 98), bool)
    new[:10], old[10:12], old[20:60], new[20:60] = True, True, True, True
    assert detection.share_difference_interval(old, new) == pytest.approx(
        (0.00836, 0.15164), abs=1e-4
    )

    random = np.random.default_rng(0)

    def draw():
        known, unknown = random.normal(size=150), random.normal(1, size=100)
        return (known, unknown), tuple(x + random.normal(0, 0.5, len(x)) for x in (known, unknown))

    pairs = [draw() for _ in range(400)]
    spread = np.std([detection.auroc(*new) - detection.auroc(*old) for old, new in pairs])
    widths = [np.ptp(detection.auroc_difference_interval(*pair)) for pair in pairs]
    assert np.mean(widths) == pytest.approx(2 * 1.96 * spread, rel=0.1)


def test_sets_that_do_not_overlap_leave_some_doubt():
    low, high = detection.auroc_interval(np.arange(20.0), np.arange(20.0) + 100)
    assert 0.85 < low < 0.95 and high == 1


def test_copies_do_not_narrow_an_interval():
    random = np.random.default_rng(0)
    known, unknown = random.normal(size=30), random.normal(1, size=20)
    counts = tuple(detection.effective_count(np.arange(count).repeat(5)) for count in (30, 20))
    assert counts == (30, 20)
    assert detection.auroc_interval(known.repeat(5), unknown.repeat(5), counts) == pytest.approx(
        detection.auroc_interval(known, unknown)
    )
