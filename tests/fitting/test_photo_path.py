"""Corruptions, known rejects, rare classes and several backbones, on a tiny frozen transformer."""

import numpy as np
import pytest
import torch
from support import chequered, overlapping, scores_of, tinted, write_images
from torch.nn.functional import normalize

import demur
from demur import DemurError, Outputs, TestViews
from demur.base.errors import UnavailableError
from demur.base.options import TrainOptions
from demur.calibration.class_offsets import fit_class_offsets
from demur.calibration.dependence import effective_counts, rows_for_a_new_group
from demur.datasets.dataset import Dataset
from demur.datasets.store import decode_all
from demur.fitting.cross_fit import CrossFit, fit_heads
from demur.fitting.detectors import corrected
from demur.fitting.planning import backbones
from demur.fitting.run import prepared
from demur.images.corruptions import corrupted
from demur.scores.corrections import CORRUPTION, OUTLIERS
from demur.scores.readouts import CorruptedViews
from demur.scores.registry import preset

AXES = "shifted-axis-distance"
DATA, NEW = tinted(80), tinted(80, seed=3)


def alarms(model, images):
    return np.mean([row.unknown for row in model.predict(images)])


def features(count, seed, shift=0.0, along=0):
    """Three classes in 40 dimensions, perhaps moved along one of the last."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    points = torch.randn(count, 40, generator=generator) + 8 * torch.eye(40)[labels] + 3
    points[:, -1 - along] += shift
    return Outputs.of(torch.zeros(count, 3), normalize(points)), labels


def alarm_rates(adjustments, tested, outlier_shift=4, name=AXES):
    known, labels = features(300, 0)
    spec = corrected(
        preset(name), TrainOptions(wear=CORRUPTION in adjustments), OUTLIERS in adjustments
    )
    outliers = features(20, 1, outlier_shift)[0] if OUTLIERS in adjustments else None
    heads = fit_heads(known, labels, 3)
    corrupted = CorruptedViews(features(300, 0, shift=4)[0], torch.arange(300))
    folds, views = np.arange(300) % 5, TestViews.of((32, 32))
    cross_fit = CrossFit(known, labels, folds, [spec], views, heads, outliers, corrupted)
    threshold, detector = (
        cross_fit.tune(name).scores.quantile(0.95),
        cross_fit.final.detectors[name],
    )
    scores = (detector.score(outputs.with_head(*heads)) for outputs, _ in tested)
    return [float((one > threshold).float().mean()) for one in scores]


CLEAN, MOVED, OTHER = features(900, 2), features(900, 3, shift=4), features(900, 4, 6, along=1)


def test_the_change_that_a_corruption_makes_is_forgiven_and_no_other():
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


def test_corrupted_images_are_forgiven_unless_that_is_the_defect(weights):
    tired = np.stack([corrupted(image) for image in NEW[0]])
    usual, strict = (demur.train(DATA, backbone=weights, wear=w, quiet=True) for w in (True, False))
    assert (usual.info()["adjustments"], strict.info()["adjustments"]) == (["wear"], [])
    forgiven = [
        scores_of(strict.predict(one)) - scores_of(usual.predict(one)) for one in (NEW[0], tired)
    ]
    assert forgiven[1].mean() > 1.5 * forgiven[0].mean() > 0


def test_a_named_score_that_is_not_ranked_keeps_its_definition(weights):
    model = demur.train(DATA, backbone=weights, score="max-logit", quiet=True)
    logits = model.state.networks[0].head(torch.from_numpy(model.embed(NEW[0])))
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
    return scores, 8 * torch.eye(len(counts))[labels] + noise, labels, np.arange(len(labels))


def test_a_rare_class_keeps_the_rate_on_average():
    before, after = [], []
    for seed in range(30):
        scores, logits, labels, groups = evidence([380, 20], [0.0, 1.7], seed)
        class_offsets = fit_class_offsets(scores, logits, labels, groups, 1.0, 0.05)
        fresh, fresh_logits, *_ = evidence([500, 500], [0.0, 1.7], 100 + seed)
        before.append((fresh > scores.quantile(0.95))[500:].float().mean())
        threshold = (scores - class_offsets(logits)).quantile(0.95)
        after.append((fresh - class_offsets(fresh_logits) > threshold).view(2, 500).float().mean(1))
    assert np.mean(before) > 0.35
    assert np.mean(after, axis=0) == pytest.approx([0.05, 0.05], abs=0.02)


def test_a_rare_class_keeps_the_rate_beside_a_large_group_that_scores_high():
    rates = []
    for seed in range(30):
        scores, logits, labels, groups = evidence([380, 20], [0.0, 1.7], seed)
        scores[:120], groups[:120] = 2.5 + 0.3 * scores[:120], 0
        class_offsets = fit_class_offsets(scores, logits, labels, groups, 1.0, 0.05)
        adjusted = scores - class_offsets(logits)
        weights = effective_counts(adjusted.numpy(), groups)
        counted = adjusted[rows_for_a_new_group(adjusted.numpy(), weights, 0.05)]
        fresh, fresh_logits, *_ = evidence([0, 500], [0.0, 1.7], 100 + seed)
        rates.append((fresh - class_offsets(fresh_logits) > counted.quantile(0.95)).float().mean())
    assert np.mean(rates) == pytest.approx(0.05, abs=0.02)


def test_like_classes_share_one_threshold():
    assert all(
        fit_class_offsets(*evidence([90] * 6, [0.0] * 6, k), 1.0, 0.05) is None for k in range(20)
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
    model, (fresh, labels) = demur.load(tmp_path / "m.demur"), lopsided(600, 600, 1)
    assert list(model.info()["allowances"]) == ["1"]
    assert (
        alarms(model, fresh[labels == 1]) < 0.2 and 0.01 < alarms(model, fresh[labels == 0]) < 0.12
    )
    assert all(row.unknown == (row.score > model.threshold) for row in model.predict(fresh))
    assert model.export(tmp_path / "m.onnx", fresh[::40])["ties_that_differ"] == 0
    assert alarms(demur.calibrate(model, lopsided(150, 150, 2)), fresh) < 0.12


def test_a_rare_class_with_too_few_images_is_named(weights, capsys):
    model = demur.train((DATA[0][:170], DATA[1][:170]), backbone=weights, quiet=True)
    assert model.info()["too_few"] == ["2"]
    assert "Too few images of '2'" in capsys.readouterr().err


def test_several_backbones_make_one_model(weights, other_weights, tmp_path):
    trained = demur.train(
        DATA, tmp_path / "m.demur", backbone=f"{weights},{other_weights}", quiet=True
    )
    model = demur.load(tmp_path / "m.demur")
    specs = [network.spec for network in model.state.networks]
    assert [(spec.size, spec.std[0]) for spec in specs] == [((32, 32), 0.25), ((48, 48), 0.5)]
    rows = model.predict(NEW[0])
    assert scores_of(rows) == pytest.approx(scores_of(trained.predict(NEW[0])), abs=1e-3)
    figures = demur.evaluate(model, NEW, {"c": chequered(20)}, score="knn", fit=DATA)
    assert figures["accuracy"] == 1 and figures["scores"]["knn"]["c"]["auroc"] > 0.95
    assert figures["false_alarm_rate"] == pytest.approx(
        np.mean([row.unknown for row in rows]), abs=0.01
    )
    assert model.embed(NEW[0][:2]).shape == (2, 5 * 24 + 3 * 32)
    assert model.export(tmp_path / "m.onnx")["largest_score_difference"] < 0.01
    with pytest.raises(DemurError, match="only one backbone"):
        demur.evaluate(model, NEW, score="odin")


def test_outliers_move_the_axes_on_every_backbone(weights, other_weights):
    options = {"backbone": f"{weights},{other_weights}", "score": AXES, "quiet": True}
    usual, taught = (
        demur.train(DATA, outliers=one, **options).state.detector.terms
        for one in (None, chequered(10))
    )
    for axis, distance in ((0, 1), (2, 3)):
        assert (usual[axis].centre - taught[axis].centre).norm() > 0.01
        assert torch.allclose(usual[distance].centre, taught[distance].centre)


BOTH = [backbones.STRONGEST, backbones.SECOND]


@pytest.mark.parametrize(
    ("options", "count", "expected"),
    [
        ({}, 600, BOTH),
        ({}, 4000, [backbones.STRONGEST]),
        ({}, 50_000, ["dinov2-small"]),
        ({"score": "knn"}, 600, [backbones.STRONGEST]),
        ({"recipe": "fast"}, 600, ["dinov2-small"]),
        ({"recipe": "best"}, 50_000, BOTH),
    ],
)
def test_the_backbones_suit_the_number_of_images(hub, options, count, expected):
    found = backbones.find_backbones(TrainOptions(**options), count, torch.device("cpu"))
    assert list(found) == expected


def test_missing_weights_never_lead_to_another_backbone_or_recipe(hub, tmp_path):
    del hub[backbones.SECOND]
    assert demur.train(DATA, quiet=True).info()["backbones"] == [backbones.STRONGEST]
    del hub[backbones.STRONGEST]
    with pytest.raises(UnavailableError, match=backbones.STRONGEST):
        demur.train(DATA, tmp_path / "m.demur", quiet=True)
    assert not (tmp_path / "m.demur").exists()


def test_the_default_predicts_as_it_was_calibrated_after_saving_and_exporting(hub, tmp_path):
    with prepared(tinted(20, 4), TrainOptions(quiet=True)) as (strategy, inputs):
        result = strategy.fit(inputs)
    result.model.save(tmp_path / "m.demur")
    model, fresh = demur.load(tmp_path / "m.demur"), tinted(10, 6, seed=2)[0]
    expected = result.judge(decode_all(Dataset.of("fresh", fresh), inputs.preprocess)).score
    assert model.info()["score"] == "learnt" and model.info()["expected_caught"] > 0.9
    assert scores_of(model.predict(fresh)) == pytest.approx(expected, rel=0.01, abs=0.05)
    assert alarms(model, fresh[40:]) == 1
    assert model.export(tmp_path / "m.onnx", fresh)["ties_that_differ"] == 0


def test_the_forecast_is_for_the_models_own_threshold_also_after_teaching(hub, tmp_path):
    """Two of the four classes are the same, so they are caught only as often as known images."""
    images, labels = overlapping(40)
    for label in range(4):
        write_images(tmp_path / "train" / str(label), images[labels == label])
        write_images(tmp_path / "val" / str(label), chequered(15, seed=label))
    usual = demur.train(tmp_path / "train", false_alarm=0.4, quiet=True)
    lenient = demur.train(tmp_path, false_alarm=0.4, quiet=True)
    taught = demur.teach(lenient, overlapping(4, seed=5))
    assert usual.info()["expected_caught"] == pytest.approx((1 + 0.4) / 2, abs=0.08)
    for model in (lenient, taught):
        assert alarms(model, overlapping(40, seed=1)[0]) < 0.05
        assert model.info()["expected_caught"] == pytest.approx(1 / 2, abs=0.08)


def test_a_left_out_class_takes_no_part_in_what_is_learnt(hub):
    images, labels = tinted(20, 4)

    def learnt(last_class):
        data = np.concatenate([images[:60], last_class]), labels
        with prepared(data, TrainOptions(quiet=True)) as (strategy, inputs):
            return strategy.fit(inputs.without("3")).model.info()["score_spec"]

    assert learnt(images[60:]) == learnt(chequered(20))


def test_other_scores_get_a_head_and_leave_the_model_as_it_was(frozen_file, photos, others):
    model = demur.load(frozen_file)
    figures = demur.evaluate(model, photos, others, score="max-logit", fit=photos)
    assert figures["scores"]["max-logit"]["others"]["auroc"] > 0.8
    assert not model.state.networks[0].head.weight.any()
