"""`--minutes`, on a clock that only training steps move."""

import json
import time
from types import SimpleNamespace

import pytest
from support import TINY, tinted

import demur
from demur.fitting.planning import budget
from demur.training import checkpoints, loop
from demur.training.step import Step

DATA, BATCH = tinted(40), 16
OPTIONS = {**TINY, "epochs": None, "minutes": 1, "batch_size": BATCH}


@pytest.fixture
def clock(monkeypatch):
    """A step is timed at a second, and then takes `seconds_at(now)`."""
    clock, step = SimpleNamespace(now=0, seconds_at=lambda now: 1), Step.__call__

    def timed(self, batch):
        clock.now += clock.seconds_at(clock.now)
        return step(self, batch)

    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(budget, "step_seconds_per_image", lambda step, images: 1 / BATCH)
    monkeypatch.setattr(Step, "__call__", timed)
    monkeypatch.setattr(loop, "_STEPS_BETWEEN_CHECKS", 2)  # these runs have few steps
    return clock


def logged(tmp_path, **options):
    model = demur.train(DATA, log=tmp_path / "log", **OPTIONS | options)
    return model, [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]


@pytest.mark.parametrize("recipe", ["scratch", "scratch-pair"])
@pytest.mark.parametrize("slower_from", [0, 20])
def test_a_machine_that_slows_down_still_ends_its_schedule_on_time(
    clock, tmp_path, recipe, slower_from
):
    clock.seconds_at = lambda now: 1 + (now >= slower_from)
    model, epochs = logged(tmp_path, recipe=recipe, turns=True)
    assert 45 < clock.now <= 60
    for stage in range(1, 2 + (recipe == "scratch-pair")):
        rates = [epoch["learning_rate"] for epoch in epochs if epoch["stage"] == stage]
        assert rates[-1] < 0.3 * max(rates)
    assert model.info()["epochs"] == sum(epoch["stage"] == 1 for epoch in epochs)


def test_a_machine_that_keeps_its_pace_trains_as_with_that_many_epochs(clock, tmp_path):
    model, epochs = logged(tmp_path)
    fixed, _ = logged(tmp_path, minutes=None, epochs=len(epochs))
    assert len(epochs) == 8
    assert model.predict(DATA[0]) == fixed.predict(DATA[0])


def test_a_slow_start_is_not_taken_for_the_pace(clock, tmp_path):
    clock.seconds_at = lambda now: 1 if now else 20
    logged(tmp_path)
    assert 50 < clock.now <= 60


def test_a_shortened_run_that_stops_while_scoring_resumes_without_training(
    clock, tmp_path, monkeypatch
):
    def stop(self):
        run(self)
        raise KeyboardInterrupt

    run, clock.seconds_at = loop.Loop.run, lambda now: 2
    monkeypatch.setattr(checkpoints, "_MOST_TIME_SAVING", float("inf"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "run", stop)
        demur.train(DATA, tmp_path / "m.demur", **OPTIONS)
    stopped = clock.now
    demur.train(DATA, tmp_path / "m.demur", resume=True, **OPTIONS)
    assert clock.now == stopped


def test_each_class_that_audit_leaves_out_gets_the_minutes_anew(clock):
    demur.audit(tinted(40), most_classes=2, **OPTIONS)
    assert 3 * 45 < clock.now <= 3 * 60
