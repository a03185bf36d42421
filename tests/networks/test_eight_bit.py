import json
import pickle

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import chequered, in_process, scores_of, tinted

import demur
from demur.networks.backbones import stored_vit
from demur.networks.backbones.timm_backbone import TimmBackbone
from demur.networks.quantization import eight_bit, packing

SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 5, "num_heads": 2}
IMAGES = np.concatenate([tinted(40, seed=4)[0], chequered(20)])


@pytest.mark.parametrize(
    ("architecture", "arguments", "readout"),
    [
        ("vit_small_patch14_dinov2", {}, ("class:-2", "class:-1")),
        ("vit_small_patch14_reg4_dinov2", {}, ("class:-1", "patches:-1")),
        ("vit_base_patch16_siglip_256", {"act_layer": "gelu_tanh"}, ("pooled:-1", "patches:-3")),
    ],
)
@torch.no_grad()
def test_the_engine_computes_what_torch_does(architecture, arguments, readout):
    model = timm.create_model(architecture, num_classes=0, **SMALL, **arguments).eval()
    for name, parameter in model.blocks.named_parameters():  # so that no block is nearly nothing
        parameter.normal_(0.7 * ("gamma" in name or "norm" in name), 0.15)
    backbone, images = TimmBackbone(model, readout), torch.randn(6, 3, 32, 32)
    exact = backbone(images)
    backbone.use_eight_bits(True)
    rounded = backbone(images)
    assert eight_bit.can_run(model)
    assert 0 < (rounded - exact).norm() < 0.15 * (exact - exact.mean(0)).norm()
    assert torch.allclose(backbone(images[3:4]), rounded[3], atol=1e-5)


def test_a_block_that_the_engine_does_not_compute_is_refused():
    for change in ({"qk_norm": True}, {"act_layer": "relu"}, {"qkv_bias": False}):
        assert not eight_bit.can_run(timm.create_model("vit_tiny_patch16_224", **SMALL, **change))


def test_packed_weights_are_close_and_packing_again_changes_nothing():
    weight = torch.randn(50, 64) * torch.logspace(-6, 2, 50)[:, None]
    weight[0] = 0
    once = packing.unpacked(packing.packed({"blocks.0.w": weight}))
    assert ((once["blocks.0.w"] - weight).abs() <= weight.abs().amax(1, True) / 250).all()
    assert torch.equal(packing.unpacked(packing.packed(once))["blocks.0.w"], once["blocks.0.w"])


def test_a_model_in_eight_bits_gives_one_answer_and_moves_to_float32(weights, tmp_path):
    path = tmp_path / "m.demur"
    trained = demur.train(tinted(60), path, backbone=weights, precision="int8", quiet=True)
    model = demur.load(path, precision="int8")
    rows = model.predict(IMAGES)
    assert model.state.networks[0].runs_in_eight_bits
    for other in (trained, pickle.loads(pickle.dumps(model))):
        assert scores_of(other.predict(IMAGES)) == pytest.approx(scores_of(rows), abs=1e-3)
    alone = [model.predict(image)[0] for image in IMAGES[::20]]
    assert scores_of(alone) == pytest.approx(scores_of(rows[::20]), rel=1e-3, abs=1e-3)
    exact = demur.load(path, precision="float32").predict(IMAGES)
    assert not np.array_equal(scores_of(exact), scores_of(rows))
    assert np.mean([a.label != b.label for a, b in zip(exact, rows, strict=True)]) < 0.03
    assert model.export(tmp_path / "m.onnx")["ties_that_differ"] == 0
    assert model.state.networks[0].runs_in_eight_bits
    scores = demur.evaluate(
        model,
        tinted(9, seed=1),
        {"c": chequered(9)},
        score="odin,mahalanobis-layers",
        fit=tinted(60),
    )["scores"]
    assert scores["mahalanobis-layers"]["c"]["auroc"] > 0.9


@pytest.mark.parametrize("size", ["small", "base", "large"])
@pytest.mark.parametrize("registers", ["", "_reg4"])
@torch.no_grad()
def test_our_dinov2_is_timms(size, registers):
    architecture, arguments = f"vit_{size}_patch14{registers}_dinov2", {"img_size": [28, 42]}
    with torch.device("meta"):
        whole = timm.create_model(architecture, num_classes=0, **arguments)
        assert len(stored_vit.create(architecture, arguments).blocks) == len(whole.blocks)
    theirs = timm.create_model(architecture, num_classes=0, depth=2, **arguments).eval()
    for name, parameter in theirs.named_parameters():
        parameter.normal_(0.7 * ("gamma" in name or "norm" in name), 0.05)
    ours = stored_vit.create(architecture, {**arguments, "depth": 2})
    ours.load_state_dict(theirs.state_dict())
    images, readout = torch.randn(2, 3, 28, 42), ("class:-2", "patches:-1")
    found, expected = (
        TimmBackbone(one, readout, [1], {"cells": -1}, 2).read(images, patches=True)
        for one in (ours, theirs)
    )
    torch.testing.assert_close(found, expected)
    assert eight_bit.can_run(ours)


def test_a_stored_dinov2_predicts_and_exports_without_timm(tmp_path):
    arguments = {"img_size": 28, "embed_dim": 32, "depth": 5, "num_heads": 2}
    config = {"architecture": "vit_small_patch14_reg4_dinov2", "model_args": arguments}
    network = timm.create_model(config["architecture"], **arguments)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    published = {"input_size": [3, 28, 28], "mean": [0.5] * 3, "std": [0.25] * 3}
    (tmp_path / "config.json").write_text(json.dumps({**config, "pretrained_cfg": published}))
    trained = demur.train(tinted(20), tmp_path / "m", backbone=tmp_path, precision="int8")
    loaded = demur.load(tmp_path / "m", precision="int8")
    assert scores_of(loaded.predict(IMAGES)) == pytest.approx(scores_of(trained.predict(IMAGES)))
    assert loaded.export(tmp_path / "m.onnx")["ties_that_differ"] == 0
    np.save(tmp_path / "images.npy", IMAGES)
    script = (
        "import sys, numpy, demur; model = demur.load('m', precision='int8');"
        "print(model.predict(numpy.load('images.npy'))[0].score, *sys.modules)"
    )
    score, *imported = in_process("-c", script, cwd=tmp_path).stdout.split()
    assert float(score) == pytest.approx(loaded.predict(IMAGES)[0].score, rel=1e-3, abs=1e-3)
    assert set(imported) & {"torch", "timm", "sympy"} == {"torch"}
