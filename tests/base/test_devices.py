import pytest
import torch

from demur import DemurError
from demur.base import devices


@pytest.fixture
def gpu(monkeypatch):
    def pretend(capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")

    return pretend


def test_a_gpu_older_than_pytorchs_kernels_is_not_taken(gpu, capsys):
    gpu((7, 0))
    assert devices.choose_device().type == "cpu"
    assert "no kernels for the V100" in capsys.readouterr().err
    with pytest.raises(DemurError, match="no kernels for the V100"):
        devices.choose_device("cuda")
    gpu((8, 6))
    assert devices.choose_device().type == "cuda"


@pytest.mark.parametrize(("built_for", "cause"), [(None, "without CUDA"), ("13.0", "too old")])
def test_a_gpu_that_pytorch_cannot_see_is_explained(monkeypatch, capsys, built_for, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices.shutil, "which", lambda program: program)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert devices.choose_device().type == "cpu"
    assert cause in capsys.readouterr().err
