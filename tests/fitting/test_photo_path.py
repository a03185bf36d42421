"""Wear, known rejects, rare classes and several backbones, on a tiny frozen transformer."""

import json

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import chequered, scores_of, tinted
from torch.nn.functional import normalize

import demur
from demur import DemurError, Outputs, TestViews
from demur.base.errors import UnavailableError
from demur.base.options import TrainOptions
from demur.calibration.class_offsets import fit_allowance
from demur.fitting import backbones
from demur.fitting.cross_fit import CrossFit, fit_heads
from demur.fitting.detectors import makers_of
from demur.images.corruptions import worn
from demur.networks.backbones import pretrained
from demur.scores.corrections import CORRUPTION, OUTLIERS

DATA, NEW = tinted(80), tinted(80, seed=3)


def alarms(model, images):
    return np.mean([row.unknown for row in model.predict(images)])


def features(count, seed, shift=0.0, along=0):
    """Three classes in 40 dimensions, perhaps moved along one of the last."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    points = torch.randn(count, 40, generator=generator) + 8 * torch.eye(40)[labels] + 3
    points[:, -1 - along] += shift
    return Outputs.of(torch.zeros(count, 3), normalize(points)), labels


def alarm_rates(adjustments, tested, outlier_shift=4, name=backbones.WIDE_SCORE):
    known, labels = features(300, 0)
    makers = makers_of([name], TestViews.of((32, 32)), 1, adjustments)
    outliers = features(20, 1, outlier_shift)[0] if OUTLIERS in adjustments else None
    heads = fit_heads(known, labels, 3)
    cross_fit = CrossFit(known, labels, np.arange(300) % 5, makers, heads, outliers)
    if CORRUPTION in adjustments:
        cross_fit.learn_wear(name, features(300, 0, shift=4)[0], np.arange(300))
    threshold, detector = (
        cross_fit.tune(name).scores.quantile(0.95),
        cross_fit.final.detectors[name],
    )
    scores = (detector.score(outputs.with_head(*heads)) for outputs, _ in tested)
    return [float((one > threshold).float().mean()) for one in scores]


CLEAN, MOVED, OTHER = features(900, 2), features(900, 3, shift=4), features(900, 4, 6, along=1)


def test_the_change_that_wear_makes_is_forgiven_and_no_other():
    before, after = (alarm_rates(one, [CLEAN, MOVED, OTHER]) for one in ([], [CORRUPTION]))
    assert before[1] > 0.15 and after[1] < 0.08
    assert after[0] == pytest.approx(0.05, abs=0.03) and after[2] > before[2] - 0.05


def test_examples_get_their_kind_refused_and_cost_other_unknowns_little():
    before, after = (alarm_rates(one, [CLEAN, MOVED, OTHER]) for one in ([], [OUTLIERS]))
    assert before[1] < 0.5 and after[1] > before[1] + 0.4
    assert after[0] == pytest.approx(0.05, abs=0.03) and after[2] > before[2] - 0.1


def test_examples_unlike_every_known_image_take_no_false_alarms_from_other_unknowns():
    """With a score whose axes they do not move, so that only their likeness acts."""
    tested = [CLEAN, features(900, 5, shift=40), OTHER]
    before, after = (alarm_rates(one, tested, 40, "axis-distance") for one in ([], [OUTLIERS]))
    assert after[1] == 1 and after == pytest.approx(before, abs=0.01)


def test_wear_lowers_the_scores_of_worn_images_unless_it_is_the_defect(weights):
    tired = np.stack([worn(image) for image in NEW[0]])
    usual, strict = (demur.train(DATA, backbone=weights, wear=w, quiet=True) for w in (True, False))
    assert (usual.info()["adjustments"], strict.info()["adjustments"]) == (["wear"], [])
    forgiven = [
        scores_of(strict.predict(one)) - scores_of(usual.predict(one)) for one in (NEW[0], tired)
    ]
    assert forgiven[1].mean() > 1.5 * forgiven[0].mean() > 0


def test_a_named_score_that_is_not_ranked_keeps_its_definition(weights):
    model = demur.train(DATA, backbone=weights, score="max-logit", quiet=True)
    logits = model.parts.networks[0].head(torch.from_numpy(model.embed(NEW[0])))
    assert scores_of(model.predict(NEW[0])) == pytest.approx(-logits.amax(1).numpy(), abs=1e-4)


def test_outliers_are_stored_with_the_model_and_raise_their_kinds_scores(weights, tmp_path):
    options, (images, labels) = {"backbone": weights, "quiet": True}, tinted(20, 4, seed=5)
    usual, yellow = demur.train(DATA, **options), images[labels == 3]
    demur.train(DATA, tmp_path / "m.demur", outliers=yellow[:10], **options)
    taught = demur.load(tmp_path / "m.demur")
    assert taught.info()["adjustments"] == ["wear", "rejects"] and taught.classes == usual.classes
    assert (
        scores_of(taught.predict(yellow[10:])) > scores_of(usual.predict(yellow[10:])) + 1
    ).all()
    assert alarms(taught, NEW[0]) < 0.12
    assert taught.export(tmp_path / "m.onnx")["ties_that_differ"] == 0
    with pytest.raises(DemurError, match="last features"):
        demur.train(DATA, outliers=yellow, score="odin", **options)


def evidence(counts, shifts, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    scores = torch.randn(len(labels), generator=generator) + torch.tensor(shifts)[labels]
    noise = torch.randn(len(labels), len(counts), generator=generator)
    return scores, 8 * torch.eye(len(counts))[labels] + noise, labels


def test_a_rare_class_keeps_the_rate_on_average():
    before, after = [], []
    for seed in range(30):
        scores, logits, labels = evidence([380, 20], [0.0, 1.7], seed)
        allowance = fit_allowance(scores, logits, labels, 1.0, 0.05)
        fresh, fresh_logits, _ = evidence([500, 500], [0.0, 1.7], 100 + seed)
        before.append((fresh > scores.quantile(0.95))[500:].float().mean())
        threshold = (scores - allowance(logits)).quantile(0.95)
        after.append((fresh - allowance(fresh_logits) > threshold).view(2, 500).float().mean(1))
    assert np.mean(before) > 0.35
    assert np.mean(after, axis=0) == pytest.approx([0.05, 0.05], abs=0.02)


def test_like_classes_share_one_threshold():
    assert all(
        fit_allowance(*evidence([90] * 6, [0.0] * 6, k), 1.0, 0.05) is None for k in range(20)
    )


def test_a_rare_classs_threshold_is_saved_exported_and_kept_by_calibrate(weights, tmp_path):
    def lopsided(common, rare, seed):
        images, labels = tinted(common, 2, seed=seed)
        noise = np.random.default_rng(seed).normal(0, 25, images[:common].shape)
        images[common:] = (images[common:] + noise).clip(0, 255)
        return images[: common + rare], labels[: common + rare]

    demur.train(
        lopsided(380, 20, 0), tmp_path / "m.demur", backbone=weights, wear=False, quiet=True
    )
    model, (fresh, labels) = demur.load(tmp_path / "m.demur"), lopsided(150, 150, 1)
    assert list(model.info()["allowances"]) == ["1"]
    assert (
        alarms(model, fresh[labels == 1]) < 0.2 and 0.01 < alarms(model, fresh[labels == 0]) < 0.12
    )
    assert all(row.unknown == (row.score > model.threshold) for row in model.predict(fresh))
    assert model.export(tmp_path / "m.onnx", fresh[::10])["ties_that_differ"] == 0
    assert alarms(demur.calibrate(model, lopsided(150, 150, 2)), fresh) < 0.12


def test_a_rare_class_with_too_few_images_is_named(weights, capsys):
    model = demur.train((DATA[0][:170], DATA[1][:170]), backbone=weights, quiet=True)
    assert model.info()["too_few"] == ["2"]
    assert "Too few images of '2'" in capsys.readouterr().err


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    """Another backbone, with its own size and normalisation."""
    folder = tmp_path_factory.mktemp("larger")
    arguments = {"img_size": 48, "patch_size": 16, "embed_dim": 32, "depth": 5, "num_heads": 2}
    torch.manual_seed(1)
    save_file(
        timm.create_model("vit_tiny_patch16_224", **arguments).state_dict(),
        folder / "model.safetensors",
    )
    published = {"input_size": [3, 48, 48], "mean": [0.3] * 3, "std": [0.5] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": {**arguments, "in_chans": 3}}
    (folder / "config.json").write_text(json.dumps({**config, "pretrained_cfg": published}))
    return folder


def test_several_backbones_make_one_model(weights, larger, tmp_path):
    trained = demur.train(DATA, tmp_path / "m.demur", backbone=f"{weights},{larger}", quiet=True)
    model = demur.load(tmp_path / "m.demur")
    specs = [network.spec for network in model.parts.networks]
    assert [(spec.size, spec.std[0]) for spec in specs] == [((32, 32), 0.25), ((48, 48), 0.5)]
    rows = model.predict(NEW[0])
    assert scores_of(rows) == pytest.approx(scores_of(trained.predict(NEW[0])), abs=1e-3)
    figures = demur.evaluate(model, NEW, {"c": chequered(20)}, score="knn", fit=DATA)
    assert figures["accuracy"] == 1 and figures["scores"]["knn"]["c"]["auroc"] > 0.95
    assert figures["false_alarm_rate"] == pytest.approx(
        np.mean([row.unknown for row in rows]), abs=0.01
    )
    assert model.embed(NEW[0][:2]).shape == (2, 4 * 24 + 4 * 32)
    assert model.export(tmp_path / "m.onnx")["largest_score_difference"] < 0.01
    with pytest.raises(DemurError, match="only one backbone"):
        demur.evaluate(model, NEW, score="odin")


def test_outliers_move_the_axes_on_every_backbone(weights, larger):
    options = {"backbone": f"{weights},{larger}", "score": backbones.WIDE_SCORE, "quiet": True}
    usual, taught = (
        demur.train(DATA, outliers=one, **options).parts.detector.terms
        for one in (None, chequered(10))
    )
    for axis, distance in ((0, 1), (2, 3)):
        assert (usual[axis].centre - taught[axis].centre).norm() > 0.01
        assert torch.allclose(usual[distance].centre, taught[distance].centre)


def test_best_tries_each_backbone_and_their_sum(weights, larger):
    data = tinted(20, 4)
    info = demur.train(data, recipe="best", backbone=f"{weights},{larger}", quiet=True).info()
    tried = {tuple(one["readouts"]) for one in info["candidates"]}
    assert tried == {(str(weights),), (str(larger),), (str(weights), str(larger))}


@pytest.mark.parametrize(
    ("options", "count", "present", "expected"),
    [
        ({}, 600, None, [backbones.STRONGEST]),
        ({}, 50_000, None, ["dinov2-small"]),
        ({"recipe": "fast"}, 600, None, ["dinov2-small"]),
        ({"recipe": "best"}, 600, None, [backbones.STRONGEST, "siglip-base"]),
        ({}, 600, ["dinov2-small", "dinov2-base"], ["dinov2-base"]),
        ({"recipe": "best"}, 600, ["dinov2-small"], ["dinov2-small"]),
    ],
)
def test_the_backbone_suits_the_data_and_what_is_at_hand(
    monkeypatch, capsys, options, count, present, expected
):
    def find(name, *_):
        if present is not None and name not in present:
            raise UnavailableError(name)

    monkeypatch.setattr(pretrained, "find", find)
    found = backbones.find_backbones(TrainOptions(**options), count, torch.device("cpu"))
    assert [one.name for one in found] == expected
    assert (f"{expected[0]} is used instead" in capsys.readouterr().err) == (present is not None)
