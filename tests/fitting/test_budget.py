from types import SimpleNamespace

import pytest
import torch

from demur.fitting.planning import budget


@pytest.mark.parametrize("slow", [1, 2, 3])
def test_neither_the_warm_up_nor_one_slow_call_moves_a_timing(monkeypatch, slow):
    took, done = [9.0, 0.5, 0.5, 0.5], []
    took[slow] = 4.0
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: sum(done)))
    assert budget.seconds_per_call(lambda: done.append(took.pop(0)), torch.device("cpu")) == 0.5
