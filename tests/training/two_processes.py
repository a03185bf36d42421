"""Run under torchrun by test_faults.py. It ends by killing itself in the middle of training."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from support import TINY, tinted

import demur
from demur.networks.network import Network, NetworkSpec
from demur.training import checkpoints, distributed
from demur.training.recipes import RECIPES
from demur.training.stage import Augmentation
from demur.training.step import Step
from demur.training.views import TrainingBatch

folder, weights = Path(sys.argv[1]), sys.argv[2]
images, labels = tinted(40)


def gradients(rows):
    torch.manual_seed(0)
    network = Network(NetworkSpec("shallow", 3, (16, 16), width=0.05))
    stage = replace(RECIPES["plain"].stages[0], augmentation=Augmentation(None, flips=False))
    step = Step(network, stage)
    network.eval()  # batch norm's statistics are the one thing that each process keeps apart
    pixels = torch.from_numpy(images[rows])
    step.backward(TrainingBatch(pixels, torch.from_numpy(labels[rows]), pixels))
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()]).numpy()


alone = gradients(slice(0, 64))
torch.distributed.init_process_group("gloo")  # as the user's own job would
if torch.distributed.get_rank() == 0:  # the other does not make these calls
    model = demur.load(folder / "before.demur")
    assert demur.evaluate(model, tinted(20, seed=3))["accuracy"] > 0.9
    demur.calibrate(model, tinted(20, seed=4))
with distributed.joined(torch.device("cpu")):
    rank = distributed.rank()
    together = gradients(slice(32 * rank, 32 * rank + 32))
    if rank == 0:
        np.save(folder / "alone.npy", alone)
        np.save(folder / "together.npy", together)
        np.savez(folder / "d.npz", images=images, labels=labels)
    torch.distributed.barrier()
    try:  # only the first process finds the weights
        demur.train(folder / "d.npz", backbone=weights if rank == 0 else "dinov2-small")
    except demur.DemurError as error:
        assert "not on this machine" in str(error)
    else:
        raise AssertionError("a process went on alone")
    demur.train(folder / "d.npz", folder / "frozen.demur", backbone=weights, cache=False)
    demur.train(folder / "d.npz", folder / "unbroken.demur", **TINY)

    checkpoints._MOST_TIME_SAVING = float("inf")
    original, calls = Step.__call__, iter(range(100))
    Step.__call__ = lambda self, batch: (
        os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 7 else original(self, batch)
    )
    demur.train(folder / "d.npz", folder / "resumed.demur", **TINY)
