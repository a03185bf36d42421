"""Without a GPU, Triton's interpreter runs the kernels."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import gelu, max_pool2d

from demur.networks.backbones import shallow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FUSED = "demur.networks.backbones.fused"


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("pools", [False, True])
@pytest.mark.parametrize("shape", [(3, 8, 6, 10), (2, 200, 7, 5), (40, 32, 4, 4), (2, 24, 2, 3)])
@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
def test_the_kernels_match_pytorch_in_float64(shape, pools, dtype, allowed, monkeypatch):
    fused = pytest.importorskip(FUSED)
    monkeypatch.setattr(fused, "_PARTIAL_SUMS", 3)  # so that a program sums several tiles
    norm = nn.BatchNorm2d(shape[1], eps=0.1).to(DEVICE)
    for values in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(values)
    reference = copy.deepcopy(norm).double()
    maps = (4 * torch.randn(shape, device=DEVICE) + 1).round().to(dtype)  # with ties for the pool
    maps, wide = maps.requires_grad_(), maps.detach().double().requires_grad_()

    found = fused.pool_norm_gelu(maps, norm, pools)
    expected = gelu(reference(max_pool2d(wide, 2) if pools else wide))
    gradient = torch.randn(expected.shape, device=DEVICE).to(dtype)
    found.backward(gradient)
    expected.backward(gradient.double())

    assert found.dtype == dtype and error(found, expected) < allowed
    assert error(maps.grad, wide.grad) < allowed
    for ours, theirs in zip(norm.parameters(), reference.parameters(), strict=True):
        assert error(ours.grad, theirs.grad) < 1e-4
    for ours, theirs in zip(norm.buffers(), reference.buffers(), strict=True):
        assert error(ours, theirs.double()) < 1e-4


def test_the_kernels_are_used_where_they_run_and_passed_over_where_not(monkeypatch, caplog):
    probe, device = shallow._fused_on.__wrapped__, torch.device(DEVICE)
    assert probe(device) is pytest.importorskip(FUSED).pool_norm_gelu
    monkeypatch.setitem(sys.modules, FUSED, None)
    with caplog.at_level("INFO", "demur"):
        assert probe(device) is None
    assert "without Triton" in caplog.text


def test_triton_builds_them_for_a_gpu(tmp_path):
    pytest.importorskip(FUSED)
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("build_kernels.py")
    subprocess.run([sys.executable, script], env=environment, check=True)
    assert len(list(tmp_path.rglob("*.cubin"))) == 4
