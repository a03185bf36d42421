import json
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import TINY, in_process, scores_of, tinted

import demur
from demur import DemurError
from demur.datasets import store
from demur.training import batches, checkpoints, loop
from demur.training.step import Step

DATA = tinted(40)


def interrupt_at(patch, step, fault=KeyboardInterrupt):
    original, calls = Step.__call__, iter(range(10**6))

    def interrupted(self, batch):
        if next(calls) == step:
            raise fault
        return original(self, batch)

    patch.setattr(Step, "__call__", interrupted)


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoints, "_MOST_TIME_SAVING", float("inf"))
    monkeypatch.setattr(checkpoints, "SECONDS_WITHIN_EPOCH", 0)
    monkeypatch.setattr(loop, "_STEPS_BETWEEN_CHECKS", 2)


@pytest.mark.usefixtures("frequent_checkpoints")
@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({}, 5),
        ({"optimiser": "adamw"}, 7),
        ({"recipe": "puzzle-shuffle", "backbone": "shallow", "batch_size": 32}, 5),
        ({"recipe": "scratch-pair", "epochs": 2}, 9),
    ],
)
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(
    tmp_path, monkeypatch, capsys, options, step
):
    options = {**TINY, "epochs": 3, "log": tmp_path / "log.jsonl", **options}

    def losses():
        return [json.loads(line)["loss"] for line in options["log"].read_text().splitlines()]

    earlier = demur.train(DATA, **options)
    expected, expected_losses = earlier.predict(DATA[0]), losses()
    earlier.save(path := tmp_path / "m.demur")
    before = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, step)
        demur.train(DATA, path, **options)
    assert path.read_bytes() == before
    with pytest.raises(DemurError, match="different learning_rate"):
        demur.train(DATA, path, resume=True, learning_rate=0.011, **options)
    resumed = demur.train(DATA, path, resume=True, **{**options, "quiet": False})
    assert f"Resuming stage {1 + (step == 9)}" in capsys.readouterr().err
    assert resumed.predict(DATA[0]) == expected
    assert losses() == expected_losses
    assert sorted(file.name for file in tmp_path.iterdir()) == ["log.jsonl", "m.demur"]


@pytest.mark.usefixtures("frequent_checkpoints", "own_registries")
def test_other_outliers_or_an_edited_recipe_do_not_resume(tmp_path, monkeypatch):
    (stage,) = (recipe := demur.RECIPES["scratch"]).stages
    options = {**TINY, "recipe": "scratch", "outliers": tmp_path / "outliers.npz"}
    np.savez(options["outliers"], images=DATA[0][:9] // 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 2)
        demur.train(DATA, tmp_path / "m.demur", **options)
    np.savez(options["outliers"], images=DATA[0][:9] // 3)
    demur.RECIPES["scratch"] = replace(recipe, stages=(replace(stage, losses={"logit-norm": 1}),))
    with pytest.raises(DemurError, match="different outlier images, stages of its recipe"):
        demur.train(DATA, tmp_path / "m.demur", resume=True, **options)


@pytest.mark.usefixtures("frequent_checkpoints")
def test_forgetting_resume_loses_no_checkpoint(weights, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 2)
        demur.train(DATA, path := tmp_path / "m.demur", **TINY)
    before = (tmp_path / "m.demur.checkpoint").read_bytes()
    demur.train(DATA, path, backbone=weights)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 2)
        demur.train(DATA, path, **TINY | {"seed": 7})
    expected = demur.train(DATA, path, **TINY).predict(DATA[0])
    kept = tmp_path / "m.demur.checkpoint.earlier"
    assert kept.read_bytes() == before != (tmp_path / f"{kept.name}1").read_bytes()
    assert demur.train(DATA, resume=True, checkpoint=kept, **TINY).predict(DATA[0]) == expected


def test_streamed_batches_train_the_same_model_as_resident_ones(monkeypatch):
    options = {**TINY, "epochs": 1, "size": 20, "outliers": DATA[0][::-3] // 2}
    expected = demur.train(DATA, **options).predict(DATA[0])
    for module in (store, batches):
        monkeypatch.setattr(module, "MAX_BYTES_IN_MEMORY", 0)
    assert demur.train(DATA, **options).predict(DATA[0]) == expected


def test_a_diverged_run_gives_advice_and_no_model(tmp_path):
    with pytest.raises(DemurError, match=r"diverged.*learning_rate="):
        demur.train(DATA, tmp_path / "m.demur", learning_rate=1e9, optimiser="sgd", **TINY)
    assert not (tmp_path / "m.demur").exists()


def test_running_out_of_gpu_memory_names_the_option(monkeypatch):
    interrupt_at(monkeypatch, 0, torch.OutOfMemoryError)
    with pytest.raises(DemurError, match="Lower batch_size="):
        demur.train(DATA, **TINY)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"output": "file/m.demur"}, "Cannot write"),
        ({"report": "file/r.html"}, "Cannot write"),
        ({"false_alarm": 0.001}, r"at least 1010 are needed, of which 999"),
        ({"score": "final"}, "needs the rotation head"),
    ],
)
def test_what_would_fail_later_is_refused_before_training(tmp_path, monkeypatch, wrong, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    interrupt_at(monkeypatch, 0, AssertionError("training began"))
    with pytest.raises(DemurError, match=cause):
        demur.train(DATA, **TINY, **wrong)


def torchrun(*arguments):
    loopback = ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    return in_process(*launch, *loopback, *arguments, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_two_processes(tmp_path, weights):
    """Each launch costs seconds, so `two_processes.py` does several checks in one."""
    script = __file__.replace("test_faults", "two_processes")
    frozen = demur.train(DATA, tmp_path / "before.demur", backbone=weights, cache=False)
    killed = torchrun(script, tmp_path, weights)
    assert f"-{signal.SIGKILL:d}" in killed.stderr, killed.stderr
    assert not (tmp_path / "resumed.demur").exists()

    together, alone = (np.load(tmp_path / f"{name}.npy") for name in ("together", "alone"))
    assert np.abs(alone).max() > 0.01
    assert np.allclose(together, alone, atol=1e-6)

    shared = demur.load(tmp_path / "frozen.demur").predict(DATA[0])
    assert scores_of(shared) == pytest.approx(scores_of(frozen.predict(DATA[0])), abs=0.02)

    flags = ["--recipe", "scratch", "--width", "0.05", "--epochs", "4", "--resume"]
    resumed = torchrun(
        "-m", "demur", "train", tmp_path / "d.npz", "-o", tmp_path / "resumed.demur", *flags
    )
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stderr.count("Resuming stage 1") == resumed.stdout.count("Saved") == 1
    models = (demur.load(tmp_path / f"{name}.demur") for name in ("resumed", "unbroken"))
    assert next(models).predict(DATA[0]) == next(models).predict(DATA[0])
