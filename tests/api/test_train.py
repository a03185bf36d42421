import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import TINY, chequered, scores_of, tinted, write_classes

import demur
from demur import DemurError
from demur.base.options import TrainOptions
from demur.datasets.survey import ImageStats
from demur.fitting.planning import budget, plan
from demur.fitting.trained import stages
from demur.images.depth import Levels
from demur.networks.backbones import pretrained
from demur.training.recipes import RECIPES

DATA, NEW = tinted(40), tinted(20, seed=3)


def accuracy(model, data=NEW):
    return np.mean([row.best_guess for row in model.predict(data[0])] == data[1].astype(str))


@pytest.mark.parametrize(
    "options",
    [
        *({"recipe": name} for name in RECIPES if name not in ("fine-tune", "scratch-rotation")),
        *({"augment": name} for name in ("cutout", "mixup", "cutmix", "resizemix", "augmix")),
        {"augment": "puzzle-mix", "puzzle": 0.3},
        {"recipe": "consistency-rotation", "turns": False, "transforms": ["upside-down"]},
    ],
    ids=str,
)
def test_every_recipe_and_augmentation_learns(options):
    small = {"backbone": "shallow", "batch_size": 16, "epochs": 7, "learning_rate": 0.03}
    if options.get("recipe") == "csi":  # after 7 epochs, some seeds still miss a class
        small["epochs"] = 12
    assert accuracy(demur.train(DATA, **{**TINY, **small, **options})) >= 0.9


def test_oblong_images_of_prime_sides_keep_their_size():
    images = np.pad(DATA[0], ((0, 0), (0, 1), (0, 7), (0, 0)), "edge")
    settings = {**TINY, "recipe": "consistency-rotation", "backbone": "shallow", "epochs": 1}
    assert demur.train((images, DATA[1]), puzzle=0.5, **settings).state.preprocess.shape == (
        17,
        23,
        3,
    )


def test_outliers_are_taught_a_uniform_label():
    def confidence(**options):
        model = demur.train(
            DATA, score="msp", **{**TINY, "epochs": 10, "batch_size": 16}, **options
        )
        return 1 - scores_of(model.predict(chequered(20, seed=5))).mean()

    assert confidence(outliers=chequered(100)) - 1 / 3 < (confidence() - 1 / 3) / 2


def test_a_seed_fixes_the_model_and_spares_the_callers_random_state():
    before = torch.get_rng_state()
    first, again, other = (
        scores_of(demur.train(DATA, seed=seed, **{**TINY, "epochs": 1}).predict(NEW[0]))
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again) and not np.allclose(first, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("side", "count", "options", "recipe"),
    [
        (32, 50_000, {}, "scratch"),
        (32, 50_000, {"recipe": "best"}, "scratch-pair"),
        (32, 600, {}, "frozen"),
        (32, 600, {"epochs": 3}, "scratch"),
        (32, 600, {"outliers": "junk"}, "frozen"),
        (500, 50_000, {}, "frozen"),
        (500, 600, {"backbone": "resnet18-cifar"}, "scratch"),
    ],
)
def test_auto_chooses_and_says_when_the_other_path_is_better(
    monkeypatch, weights, side, count, options, recipe
):
    source = pretrained.find(str(weights), True)
    monkeypatch.setattr(pretrained, "find", lambda *_: source)
    choice = plan.choose(TrainOptions(**options), ImageStats(side, side, Levels()), count)
    assert choice.recipe == recipe
    assert "detect" in choice.why


def test_a_run_with_a_checkpoint_goes_on_training():
    few = TrainOptions(outliers="junk"), ImageStats(32, 32, Levels()), 600
    assert plan.choose(*few, is_resumed=True).recipe == "scratch"


def test_the_learnt_score_is_not_swapped_for_another():
    with pytest.raises(DemurError, match="'learnt' is for several classes on a frozen"):
        demur.train(tinted(20), recipe="best", score="learnt", epochs=1)


@pytest.mark.parametrize("side", [32, 500])
def test_without_weights_it_stops_and_says_what_to_do(side):
    with pytest.raises(DemurError, match=r'backbone=FOLDER.*recipe="scratch"'):
        plan.choose(TrainOptions(), ImageStats(side, side, Levels()), 600)


@pytest.mark.parametrize(("device", "expected"), [("cpu", (0.25, 4, 128)), ("cuda", (1, 100, 512))])
def test_the_defaults_for_cifar(device, expected):
    options, device = TrainOptions(), torch.device(device)
    choice = plan.choose(options, ImageStats(32, 32, Levels()), 50_000)
    (stage,) = stages.plan_stages(choice, options, (32, 32), 48_000, device)
    assert (
        stages.plan_width(choice, options, device),
        stage.epochs,
        stage.batch_size,
    ) == expected


def test_minutes_buy_a_wider_network_and_more_epochs(monkeypatch):
    def seconds(step, images):
        return 0.05 * step.forward.spec.width**2

    def untrained(loop):
        planned.append(loop.stages[0].epochs)
        loop.networks[0].eval()

    planned = []
    monkeypatch.setattr(budget, "step_seconds_per_image", seconds)
    monkeypatch.setattr("demur.training.loop.Loop.run", untrained)
    for minutes, width in ((0.5, 0.5), (3, 1.0)):
        info = demur.train(DATA, recipe="scratch", minutes=minutes, quiet=True).info()
        assert info["width"] == width
        assert 0.3 < planned[-1] * 96 * 0.05 * width**2 / 60 / minutes < 1


def test_minutes_lower_a_frozen_backbones_resolution(monkeypatch, weights):
    monkeypatch.setattr(budget, "seconds_per_image", lambda choice, side, device: side**2 / 1500)
    assert (
        demur.train(DATA, backbone=weights, minutes=1.5, quiet=True).state.preprocess.height == 24
    )


def test_cross_fitting_uses_every_image_and_keeps_the_rate(weights):
    model = demur.train(tinted(100), backbone=weights, false_alarm=0.1, quiet=True)
    info, fresh = model.info(), tinted(300, seed=2)
    assert (info["images"]["fit"], info["calibration_images"], info["approximate"]) == (
        300,
        300,
        True,
    )
    assert 0.04 < np.mean([row.unknown for row in model.predict(fresh[0])]) < 0.15
    assert accuracy(model) == 1
    assert all(row.unknown for row in model.predict(chequered(20)))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_val_is_what_is_held_out_and_test_is_never_read(tmp_path, weights, is_frozen, capsys):
    write_classes(tmp_path / "train", 20), write_classes(tmp_path / "val", 10, seed=1)
    shutil.copy(tmp_path / "val/red/0.png", tmp_path / "train/red/copy.png")
    (write_classes(tmp_path / "test", 1) / "red/broken.png").touch()
    info = demur.train(tmp_path, **({"backbone": weights} if is_frozen else TINY)).info()
    assert (info["images"]["fit"], info["images"]["held_out"], info["approximate"]) == (
        60,
        30,
        False,
    )
    assert "broken" not in capsys.readouterr().err


def test_a_new_class_sends_only_its_own_images_through_the_backbone(tmp_path, weights, extracted):
    write_classes(tmp_path, 15, seed=77)
    demur.train(tmp_path, backbone=weights, quiet=True)
    write_classes(tmp_path, 7, ["new"], seed=78)
    cached = demur.train(tmp_path, backbone=weights, quiet=True)
    assert extracted == [45, 7]
    uncached = demur.train(tmp_path, backbone=weights, cache=False, quiet=True)
    assert scores_of(cached.predict(NEW[0])) == pytest.approx(
        scores_of(uncached.predict(NEW[0])), abs=0.02
    )


def test_an_unusable_cache_costs_only_a_warning(tmp_path, weights, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DEMUR_CACHE", str(tmp_path / "file"))
    assert accuracy(demur.train(DATA, backbone=weights, quiet=True)) == 1
    assert "without the cache" in capsys.readouterr().err


@pytest.mark.parametrize("score", ["odin", "mahalanobis-layers", "augment-entropy"])
def test_any_score_works_on_a_frozen_backbone(weights, score):
    model = demur.train(DATA, backbone=weights, score=score, quiet=True)
    assert model.info()["approximate"] == (score == "augment-entropy")
    assert accuracy(model) == 1


def test_any_recipe_fine_tunes_a_pretrained_backbone(weights, tmp_path):
    demur.train(
        DATA, tmp_path / "m.demur", recipe="consistency", backbone=weights, epochs=2, quiet=True
    )
    tuned = load_file(tmp_path / "m.demur")["networks.0.backbone.model.blocks.0.attn.qkv.weight"]
    moved = (
        (tuned - load_file(weights / "model.safetensors")["blocks.0.attn.qkv.weight"]).abs().max()
    )
    assert 0 < moved < 1e-3
    assert demur.load(tmp_path / "m.demur").state.networks[0].spec.std == (0.25,) * 3


def test_a_timm_model_trains_from_scratch_and_loads_again(tmp_path):
    options = {
        "backbone": "test_resnet",
        "pretrained": False,
        "size": 32,
        "epochs": 2,
        "quiet": True,
    }
    model = demur.train(DATA, tmp_path / "m.demur", **options)
    assert demur.load(tmp_path / "m.demur").predict(NEW[0]) == model.predict(NEW[0])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_class_of_one_image_and_heavy_imbalance_are_named_and_survived(
    weights, capsys, is_frozen
):
    rows = np.r_[0:80, 80]
    model = demur.train(
        (DATA[0][rows], DATA[1][rows]), **({"backbone": weights} if is_frozen else TINY)
    )
    warnings = capsys.readouterr().err
    assert "Fewer than 5 images in '2'" in warnings and "heavily imbalanced" in warnings
    assert model.classes == ["0", "1", "2"]
    assert accuracy(model, (NEW[0][:40], NEW[1][:40])) >= 0.9


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (tinted(40, 1), TINY, "only one class"),
        (tinted(5), TINY, "at least 30 are needed"),
        (DATA, {**TINY, "folds": "group"}, "needs groups"),
        (DATA, {"recipe": "consistancy"}, "Did you mean 'consistency'"),
        (DATA, {**TINY, "score": "enrgy"}, "Did you mean 'energy'"),
        (DATA, {"recipe": "consistency-rotation", "turns": False}, "turns=False"),
        (DATA, {"recipe": "frozen", "puzzle": 0.5}, "does not train"),
        (DATA, {**TINY, "device": "cuda:99"}, "no device"),
        (DATA, {**TINY, "resume": True}, "checkpoint"),
    ],
)
def test_unusable_input_names_the_cause(data, options, cause):
    with pytest.raises(DemurError, match=cause):
        demur.train(data, **options)


def test_metrics_go_to_jsonl_and_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    demur.train(DATA, log=tmp_path / "log.jsonl", tensorboard=tmp_path / "board", **TINY)
    epochs = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [epoch["epoch"] for epoch in epochs] == [1, 2, 3, 4]
    assert epochs[-1]["cross-entropy"] < epochs[0]["cross-entropy"]
    events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("stage1/loss")
    assert [event.value for event in events] == pytest.approx([epoch["loss"] for epoch in epochs])


def test_a_size_that_the_backbone_cannot_take_is_named():
    with pytest.raises(DemurError, match="cannot take images of 16 x 16"):
        demur.train(DATA, backbone="inception_v3", pretrained=False)
