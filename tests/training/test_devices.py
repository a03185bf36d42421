"""What can be checked of the GPU path without one."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from support import tinted

import demur
from demur.base.devices import exact_float32
from demur.features import runner
from demur.features.outputs import Needs
from demur.networks.network import Network, NetworkSpec
from demur.training.stage import Augmentation
from demur.training.views import Key, TrainingBatch, ViewMaker

PIXELS, LABELS = map(torch.from_numpy, tinted(4))


def network():
    return Network(NetworkSpec("shallow", 3, (16, 16), width=0.05)).eval()


class OneDevice(torch.overrides.TorchFunctionMode):
    """The meta device stands in for a GPU. It lets some mixed calls pass; this does not."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        leaves = torch.utils._pytree.tree_leaves((arguments, keywords))
        devices = {one.device.type for one in leaves if torch.is_tensor(one) and one.ndim}
        assert len(devices) < 2 or function.__name__ == "__getitem__", function
        return function(*arguments, **(keywords or {}))


def test_a_verdict_is_reached_on_the_models_device_without_asking_it_anything(
    model, photos, weights, monkeypatch, careful_file, one_class_file
):
    adjusted = demur.train(photos, backbone=weights, outliers=tinted(5, 4)[0][15:], quiet=True)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    for one in (model, adjusted, demur.load(careful_file), demur.load(one_class_file)):
        judge = one.judge(heat_maps="heat_map" in one._gives).to("meta")
        pixels = torch.zeros(2, *one.state.preprocess.shape, dtype=torch.uint8, device="meta")
        with OneDevice():
            assert {column.device.type for column in judge(pixels).columns().values()} == {"meta"}


def test_the_stand_in_device_catches_a_tensor_left_on_the_host():
    with pytest.raises(AssertionError), OneDevice():
        torch.zeros(2, 2, device="meta") @ torch.zeros(2, 2)


def test_a_batch_that_does_not_fit_is_halved_until_it_does():
    small = network()
    expected = runner.run([small], PIXELS, Needs()).logits

    def limit(module, inputs):
        if len(inputs[0]) > most:
            raise torch.OutOfMemoryError

    small.register_forward_pre_hook(limit)
    most = 4
    assert torch.allclose(runner.run([small], PIXELS, Needs()).logits, expected, atol=1e-5)
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        runner.run([small], PIXELS, Needs())


def test_tf32_is_off_for_scores_whichever_way_the_host_turned_it_on():
    switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [one.fp32_precision for one in switches]
    try:
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        with exact_float32(torch.device("cuda")):
            assert [one.fp32_precision for one in switches] == ["ieee", "ieee"]
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
        for one, value in zip(switches, before, strict=True):
            one.fp32_precision = value


def test_a_steps_views_are_freed_without_the_garbage_collector():
    maker, made = ViewMaker(Augmentation(), network()), []
    maker.strengthen = lambda images: made.append(weakref.ref(images)) or images
    gc.disable()
    try:
        maker(TrainingBatch(PIXELS, LABELS, PIXELS), [Key("weak"), Key("strong")])
        assert [one() for one in made] == [None]
    finally:
        gc.enable()
