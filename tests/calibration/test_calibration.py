import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from demur import DemurError
from demur.calibration.conformal import Calibration, finite, images_needed
from demur.calibration.temperature import fit_temperature


def calibration(scores, guesses=None, **options):
    scores = torch.as_tensor(scores).float()
    return Calibration(
        scores, torch.zeros(len(scores)).long() if guesses is None else guesses, 2, **options
    )


def test_p_values_by_hand():
    p = calibration([1, 2, 2, 3])(torch.tensor([0, 2, 2.5, 9]), torch.zeros(4).long())
    assert p.tolist() == [1, 0.8, 0.4, 0.2]


@given(
    st.lists(st.integers(0, 30), min_size=60, max_size=90),
    st.floats(0.05, 0.9),
    st.sampled_from([None, 0.9]),
)
def test_the_threshold_gives_the_same_verdicts_as_the_p_value(scores, rate, confidence):
    fitted, new = calibration(scores, confidence=confidence), torch.arange(-1, 32, 0.5)
    assert torch.equal(
        fitted(new, torch.zeros(len(new)).long()) <= rate, new > fitted.thresholds(rate)[0]
    )


@pytest.mark.parametrize(
    ("rate", "confidence", "needed"),
    [(0.05, None, 19), (0.01, None, 99), (0.03, None, 33), (0.05, 0.95, 59)],
)
def test_images_needed_are_just_enough(rate, confidence, needed):
    assert images_needed(rate, confidence) == needed
    assert calibration(torch.rand(needed), confidence=confidence).table[0] <= rate
    with pytest.raises(DemurError, match=f"at least {needed} calibration images"):
        calibration(torch.rand(needed - 1), confidence=confidence).check(rate, ["a", "b"])


def true_rates(**options):
    """Scores are uniform, so a threshold's true false-alarm rate is 1 less it."""
    return np.array(
        [1 - calibration(torch.rand(199), **options).thresholds(0.05)[0] for _ in range(1000)]
    )


def test_the_rate_holds_on_average():
    rates = true_rates()
    assert rates.mean() == pytest.approx(0.05, abs=0.002)
    assert (rates > 0.05).mean() > 0.35


def test_with_confidence_the_rate_holds_for_nearly_every_calibration_set():
    rates = true_rates(confidence=0.95)
    assert 0.01 < (rates > 0.05).mean() <= 0.05


def test_per_class_thresholds_make_the_rate_hold_in_each_class():
    def draw():
        guesses = (torch.rand(6000) < 0.2).long()
        return torch.randn(6000) + 2 * guesses, guesses

    held, (scores, guesses) = draw(), draw()

    def rates(per_class):
        unknown = calibration(*held, per_class=per_class).p_values(scores, guesses) <= 0.05
        return [float(unknown[guesses == guess].float().mean()) for guess in (0, 1)]

    assert rates(per_class=False)[1] > 0.18
    assert rates(per_class=True) == pytest.approx([0.05, 0.05], abs=0.02)


def test_a_score_that_is_not_finite_never_passes():
    scores = torch.tensor([math.nan, math.inf, -math.inf, 0, 0])
    logits = torch.tensor([[0, 0], [0, 0], [0, 0], [math.nan, 0], [0, 0]])
    p = calibration([1, 2, 3])(finite(scores, logits), torch.zeros(5).long())
    assert p.tolist() == [0, 0, 0, 0, 1]


def test_the_temperature_that_made_the_labels_is_found():
    logits = torch.randn(20_000, 5) * 4
    labels = torch.multinomial((logits / 2.5).softmax(1), 1)[:, 0]
    assert fit_temperature(logits, labels) == pytest.approx(2.5, rel=0.04)


def test_no_mistakes_do_not_mean_certainty():
    logits = torch.tensor([[3.0, 0]]).repeat(18, 1)
    temperature = fit_temperature(logits, torch.zeros(18).long())
    assert (logits / temperature).softmax(1)[0, 0] == pytest.approx(19 / 20, abs=1e-3)
