import numpy as np
import pytest

from demur.analysis.compare import Answers, Cases, conclusion, measures


@pytest.mark.parametrize("copies", [1, 4])
def test_equal_models_are_seldom_called_different(copies):
    random, truth = np.random.default_rng(0), np.repeat([0, 1, 2, -1], 100)

    def answers():
        guess = np.where(random.random(400) < 0.8, truth.clip(min=0), 3)
        unknown = random.random(400) < np.where(truth < 0, 0.7, 0.2)
        return Answers(*(one.repeat(copies) for one in (guess, ~unknown, unknown, unknown * 1.0)))

    columns = truth, truth >= 1, np.ones(400, bool), np.arange(400)
    cases = Cases(*(one.repeat(copies) for one in columns))
    outcomes = [conclusion(measures(answers(), answers(), cases))[0] for _ in range(600)]
    assert 0.01 < np.mean(np.array(outcomes) != "same") < 0.06
