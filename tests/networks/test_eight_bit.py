import json
import pickle
import threading

import numpy as np
import onnx
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import chequered, in_process, scores_of, tinted
from torch import nn
from torch.nn.functional import normalize

import demur
from demur.networks.backbones import stored_vit
from demur.networks.backbones.timm_backbone import TimmBackbone
from demur.networks.quantization import block_graph, eight_bit, packing
from demur.networks.quantization.nodes import Nodes
from demur.networks.quantization.wire_format import serialised

SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 5, "num_heads": 2}
SIZES = "small", "base", "large"
IMAGES = np.concatenate([tinted(40, seed=4)[0], chequered(20)])


@pytest.mark.parametrize(
    ("architecture", "arguments", "readout"),
    [
        ("vit_small_patch14_dinov2", {}, ("class:-2", "class:-1")),
        ("vit_small_patch14_reg4_dinov2", {}, ("class:-1", "patches:-1")),
        ("vit_base_patch16_siglip_256", {"act_layer": "gelu_tanh"}, ("pooled:-1", "patches:-3")),
    ],
)
@pytest.mark.parametrize("most", [0, 16], ids=["in pieces", "in one"])
@torch.no_grad()
def test_the_engine_computes_what_torch_does(architecture, arguments, readout, most, monkeypatch):
    monkeypatch.setattr(block_graph, "_MOST_IN_ONE_PIECE", most)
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


@torch.no_grad()
def test_the_first_blocks_patches_hold_the_later_attention_in_torch_and_in_the_engine():
    model = timm.create_model("vit_small_patch14_reg4_dinov2", num_classes=0, **SMALL).eval()
    for name, parameter in model.blocks.named_parameters():
        parameter.normal_(0.7 * ("gamma" in name or "norm" in name), 0.15)
    images, added = torch.randn(6, 3, 32, 32), []
    hooks = [
        one.ls1.register_forward_hook(lambda *seen: added.append(seen[2])) for one in model.blocks
    ]
    blocks = model.get_intermediate_layers(images, [1, 4], norm=True)
    for hook in hooks:
        hook.remove()
    early, late, attention = (normalize(one, dim=2) for one in (*blocks, sum(added[2:])[:, 5:]))
    expected = torch.cat([normalize(early + 0.7 * attention, dim=2), late], dim=2) / 2**0.5

    backbone = TimmBackbone(model, ("patches:-1",), (1, 4), patch_attention=0.7)
    exact = backbone.read(images, patches=True)[1]["patches"]
    assert torch.allclose(exact.flatten(1, 2), expected, atol=1e-5)
    backbone.use_eight_bits(True)
    rounded = backbone.read(images, patches=True)[1]["patches"]
    assert 0 < (rounded - exact).norm() < 0.15 * (exact - exact.mean(0)).norm()


def test_a_block_that_the_engine_does_not_compute_is_refused():
    for change in ({"qk_norm": True}, {"act_layer": "relu"}, {"qkv_bias": False}):
        assert not eight_bit.can_run(timm.create_model("vit_tiny_patch16_224", **SMALL, **change))


def test_packed_weights_are_close_and_packing_again_changes_nothing():
    weight = torch.randn(50, 64) * torch.logspace(-6, 2, 50)[:, None]
    weight[0] = 0
    network = nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(64, 50))})
    network.blocks[0].weight.data = weight.clone()
    packing.round_weights(network)
    once = network.blocks[0].weight.clone()
    assert 0 < ((once - weight).abs() / weight.abs().amax(1, True))[1:].max() <= 1 / 250
    packing.round_weights(network)
    assert torch.equal(network.blocks[0].weight, once) and not once[0].any()


def test_a_layer_that_stays_packed_computes_and_saves_as_the_plain_one():
    plain, lazy = (nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(64, 8))}) for _ in range(2))
    packing.round_weights(plain)
    stored, inputs = packing.packed(plain.state_dict()), torch.randn(3, 64)
    packing.load(lazy, stored)
    assert isinstance(lazy.blocks[0], packing.PackedLinear)
    assert torch.equal(lazy.blocks(inputs), plain.blocks(inputs))
    torch.testing.assert_close(lazy.state_dict(), plain.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="size mismatch"):
        packing.load(nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(32, 8))}), stored)


def test_our_bytes_are_the_graph_that_onnx_makes():
    graph = Nodes()
    scaled = graph.node("Mul", "tokens", torch.randn(300), epsilon=0.5, axis=-1, form="tanh")
    rounded = graph.node_of_several("Split", scaled, [-1, 2**40], results=2)
    last = graph.node("Product", *rounded, torch.ones(2, 3, dtype=torch.int8), domain="other")
    content, matrices = serialised(graph, "tokens", [last], {"": 20, "other": 1})
    model = onnx.load_from_string(content)
    for ours, theirs in zip(model.graph.node, graph.protos(), strict=True):
        ours.attribute.sort(key=lambda one: one.name)
        theirs.domain = theirs.domain
        assert ours == theirs
    *inside, outside = model.graph.initializer
    assert inside == graph.initializers()[:-1]
    assert (outside.name, outside.dims, outside.data_type) == (*matrices, [2, 3], outside.INT8)
    assert [(one.domain, one.version) for one in model.opset_import] == [("", 20), ("other", 1)]
    described = onnx.helper.make_tensor_value_info(last, onnx.TensorProto.FLOAT, [1, None, None])
    assert model.graph.output[0] == described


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


def test_a_lone_image_passes_two_backbones_at_once_and_scores_as_in_a_batch(
    weights, other_weights, monkeypatch
):
    options = {"backbone": f"{weights},{other_weights}", "precision": "int8", "quiet": True}
    model = demur.train(tinted(60), **options)
    in_a_batch = scores_of(model.predict(IMAGES[::20]))
    both_have_begun, run = threading.Barrier(2, timeout=60), eight_bit.EightBitBlocks.run

    def run_once_both_have_begun(engine, tokens):
        both_have_begun.wait()
        return run(engine, tokens)

    monkeypatch.setattr(eight_bit.EightBitBlocks, "run", run_once_both_have_begun)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    alone = [model.predict(image)[0] for image in IMAGES[::20]]
    assert scores_of(alone) == pytest.approx(in_a_batch, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    "architecture",
    [f"vit_{size}_patch14{kind}_dinov2" for size in SIZES for kind in ("", "_reg4")]
    + [f"vit_{size}_patch16_siglip_256" for size in SIZES[1:]],
)
@torch.no_grad()
def test_our_transformers_are_timms(architecture):
    is_siglip = "siglip" in architecture
    size = [32, 48] if is_siglip else [28, 42]
    arguments = {"img_size": size} | ({"act_layer": "gelu_tanh"} if is_siglip else {})
    with torch.device("meta"):
        whole = timm.create_model(architecture, num_classes=0, **arguments)
        assert len(stored_vit.create(architecture, arguments).blocks) == len(whole.blocks)
    theirs = timm.create_model(architecture, num_classes=0, depth=2, **arguments).eval()
    for name, parameter in theirs.named_parameters():
        parameter.normal_(0.7 * ("gamma" in name or "norm" in name), 0.05)
    ours = stored_vit.create(architecture, {**arguments, "depth": 2})
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, *size)
    readout = "pooled:-1" if is_siglip else "class:-2", "patches:-1"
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
    assert set(imported) & {"torch", "timm", "sympy", "onnx", "scipy"} == {"torch"}
