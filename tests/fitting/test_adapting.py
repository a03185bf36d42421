"""`--adapt`, on tiny transformers."""

import numpy as np
import pytest
import timm
import torch
from support import scores_of, tinted
from torch.nn.functional import normalize

import demur
from demur import DemurError
from demur.base.options import TrainOptions
from demur.data.corruptions import worn
from demur.fitting.run import prepared
from demur.networks import packing
from demur.networks.last_blocks import LastBlocks
from demur.networks.timm_backbone import TimmBackbone
from demur.training.losses import stop_gradient_kl

DATA, NEW = tinted(40), tinted(10, seed=3)
TINY = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 6, "num_heads": 2}


def weights_of(model):
    return model.parts.networks[0].backbone.model.state_dict()


@pytest.mark.parametrize(
    ("pooling", "readout"),
    [
        ("token", ("class:-4", "class:-3", "class:-2", "class:-1", "patches:-1")),
        ("token", ("class:-1",)),
        ("map", ("pooled:-1", "patches:-5", "patches:-1")),
    ],
)
def test_the_two_halves_give_the_features_of_the_whole(pooling, readout):
    model = timm.create_model("vit_tiny_patch16_224", global_pool=pooling, **TINY).eval()
    whole, images = TimmBackbone(model.requires_grad_(False), readout), torch.randn(3, 3, 32, 32)
    last = LastBlocks(whole, 2)
    assert torch.allclose(last(*last.start(images)), normalize(whole(images)), atol=5e-3)
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_a_change_below_the_step_of_8_bits_survives_on_average():
    torch.manual_seed(0)
    network = torch.nn.ModuleDict({"blocks": torch.nn.Linear(256, 256).requires_grad_(False)})
    packing.round_weights(network)
    weight = network["blocks"].weight
    before, change = weight.clone(), weight.abs().max() / 127 / 5
    weight += change * (weight.abs() < weight.abs().max() / 2)
    wanted = float((weight - before).mean())
    packing.dither(network)
    packing.round_weights(network)
    assert float((weight - before).mean()) == pytest.approx(wanted, rel=0.1)


def test_only_the_last_blocks_learn_and_worn_images_then_get_the_clean_ones_answers(weights):
    options = {"backbone": weights, "quiet": True}
    frozen, own = demur.train(DATA, **options), demur.train(DATA, adapt=True, **options)
    before, after = weights_of(frozen), weights_of(own)
    changed = {name[:8] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"blocks.3", "blocks.4"}

    def inconsistency(model):
        head, tired = frozen.parts.networks[0].head, np.stack([worn(one) for one in DATA[0]])
        return stop_gradient_kl(*(head(torch.from_numpy(model.embed(x))) for x in (DATA[0], tired)))

    assert inconsistency(own) < inconsistency(frozen)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_the_file_holds_the_adapted_blocks(weights, tmp_path, precision):
    options = {"backbone": weights, "adapt": True, "precision": precision, "quiet": True}
    model = demur.train(DATA, tmp_path / "m.demur", heat_maps=True, **options)
    loaded = demur.load(tmp_path / "m.demur", precision=precision)
    assert scores_of(loaded.predict(NEW[0])) == pytest.approx(scores_of(model.predict(NEW[0])))
    assert loaded.export(tmp_path / "m.onnx")["ties_that_differ"] == 0


def test_an_earlier_fit_leaves_no_trace_in_one_with_a_class_left_out(weights):
    def scores(is_fitted_before):
        options = TrainOptions(backbone=weights, adapt=True, quiet=True)
        with prepared(DATA, options) as (strategy, inputs):
            if is_fitted_before:
                strategy.fit(inputs)
            return strategy.fit(inputs.without(inputs.classes[0])).held_out.score

    assert np.array_equal(scores(True), scores(False))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"wear": False}, "--no-wear"),
        ({"minutes": 1}, "--minutes"),
        ({"one_class": True}, "several classes"),
        ({"recipe": "scratch"}, "frozen backbone"),
    ],
)
def test_what_cannot_adapt_is_refused(options, cause):
    with pytest.raises(DemurError, match=cause):
        demur.train(DATA, adapt=True, quiet=True, **options)
