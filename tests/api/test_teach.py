import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import chequered, encoded, overlapping, scores_of, tiles, tinted, write_images

import demur
from demur.fitting import kept_features
from demur.model.seen import OUTLIER

NAMES = np.array(["blue", "green", "red", "yellow", "violet"])
STORED = Path(__file__).parents[1] / "model" / "stored"


def named(per_class, *classes, seed):
    images, labels = tinted(per_class, 5, seed=seed)
    rows = np.isin(NAMES[labels], classes)
    return images[rows], NAMES[labels[rows]].tolist()


def guesses(model, images):
    return np.array([one.best_guess for one in model.predict(images)])


def refused(model, images):
    return np.mean([one.unknown for one in model.predict(images)])


def reloaded(model, folder):
    model.save(folder / "again.demur")
    return demur.load(folder / "again.demur")


@pytest.fixture
def frozen(frozen_file):
    return demur.load(frozen_file)


def test_a_class_is_added_from_the_file_alone(frozen, tmp_path, monkeypatch, extracted):
    monkeypatch.setenv("DEMUR_CACHE", str(tmp_path / "empty"))
    fresh, truth = named(60, *NAMES[:4], seed=21)
    before = scores_of(frozen.predict(fresh))
    taught = reloaded(demur.teach(frozen, named(12, "yellow", seed=20)), tmp_path)
    assert sum(extracted) == 12
    assert taught.classes == ["blue", "green", "red", "yellow"]
    assert np.mean(guesses(taught, fresh) == truth) > 0.97
    assert refused(taught, fresh) < 0.12 and refused(taught, chequered(20)) == 1
    assert frozen.classes == ["blue", "green", "red"]
    assert np.array_equal(scores_of(frozen.predict(fresh)), before)
    info = taught.info()
    assert info["adjustments"] == ["wear"] and info["taught"]["added"] == ["yellow"]
    assert info["taught"]["classes"]["red"]["accuracy_before"] == 1
    assert info["taught"]["classes"]["yellow"]["accuracy_before"] is None


@pytest.mark.parametrize("score", ["learnt", "axis-distance", "energy-knn"])
def test_the_kept_features_fit_the_same_score_as_the_images(score, hub):
    """Adding a class and forgetting it leaves the same images in the same folds."""
    data, fresh = named(30, *NAMES[:3], seed=1), tinted(10, 5, seed=2)[0]
    backbone = ",".join(map(str, dict.fromkeys(hub.values())))
    model = demur.train(data, backbone=backbone, score=score, near_copies=False, quiet=True)
    again = demur.teach(demur.teach(model, named(8, "yellow", seed=3)), forget="yellow")
    assert again.classes == model.classes and again.info()["score"] == score
    old, new = (scores_of(one.predict(fresh)) for one in (model, again))
    assert np.corrcoef(old, new)[0, 1] > 0.995
    assert again.threshold == pytest.approx(model.threshold, rel=0.15, abs=0.1)


def test_the_correction_for_corrupted_images_is_learnt_again(weights):
    options = {"backbone": weights, "score": "axis-distance", "near_copies": False, "quiet": True}
    old, new = named(30, *NAMES[:3], seed=1), named(30, "yellow", seed=3)
    whole = demur.train((np.concatenate([old[0], new[0]]), old[1] + new[1]), **options)
    taught = demur.teach(demur.train(old, **options), new)
    one, other = (model.state.detector.terms[-1].weight.cpu() for model in (whole, taught))
    assert np.corrcoef(one, other)[0, 1] > 0.9


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_held_image_takes_its_new_label(saved_again, weights):
    random = np.random.default_rng(0)
    coarse = (
        random.integers(0, 120, (60, 4, 4, 3))
        + 130 * np.eye(3, dtype=int).repeat(20, 0)[:, None, None]
    )
    images = [Image.fromarray(one.astype(np.uint8)).resize((64, 64)) for one in coarse]
    labels = ["green"] * 3 + ["red"] * 17 + ["green"] * 20 + ["blue"] * 20
    model = demur.train((images, labels), backbone=weights, quiet=True)
    wrong = [
        Image.open(io.BytesIO(encoded(one, "JPEG"))) if saved_again else one for one in images[:4]
    ]
    taught = demur.teach(model, (wrong[:3], ["red"] * 3), outliers=wrong[3:])
    info = taught.info()["taught"]
    assert info["relabelled"] == 4 and len(taught.state.fitted_on.keys) == 60
    assert {k: v["images"] for k, v in info["classes"].items()} == {
        "blue": 20,
        "green": 20,
        "red": 19,
    }


def test_one_image_under_two_labels_is_refused(frozen):
    image = tinted(1, seed=9)[0][:1]
    with pytest.raises(demur.DemurError, match=r"as 'red' .* and as an outlier"):
        demur.teach(frozen, (image, ["red"]), outliers=image)


def test_outliers_are_refused_and_stay_so_after_more_teaching(frozen):
    taught = demur.teach(frozen, outliers=named(20, "violet", seed=30)[0])
    later = demur.teach(taught, named(12, "yellow", seed=31))
    assert later.info()["adjustments"] == ["wear", "rejects"]
    assert (later.state.training_features.labels == OUTLIER).sum() == 20
    assert refused(later, named(20, "violet", seed=32)[0]) == 1


def test_a_forgotten_class_becomes_unknown_and_leaves_nothing(frozen):
    taught = demur.teach(frozen, forget=["blue"])
    assert taught.classes == ["green", "red"]
    fresh, truth = named(20, "green", "red", seed=40)
    assert (guesses(taught, fresh) == truth).all()
    assert refused(taught, named(20, "blue", seed=40)[0]) == 1
    state = taught.state
    assert len(state.fitted_on.keys) == len(state.examples.keys) == 120
    with pytest.raises(demur.DemurError, match="only 'red', and this model needs two"):
        demur.teach(taught, forget="green")
    with pytest.raises(demur.DemurError, match="green"):
        demur.teach(taught, forget="gren")


def test_a_class_whose_images_all_take_another_name_is_gone(frozen, photos):
    paths = sorted((photos / "train/blue").iterdir())
    assert demur.teach(frozen, (paths, ["navy"] * 60)).classes == ["green", "red", "navy"]


def test_many_rounds_keep_the_file_bounded_and_the_old_classes(frozen, monkeypatch):
    monkeypatch.setattr(kept_features, "_MOST_IMAGES", 120)
    model = demur.teach(frozen, named(3, "red", seed=50))
    corrections = set(model.state.training_features.keys) - set(frozen.state.fitted_on.keys)
    for seed in range(51, 56):
        model = demur.teach(model, named(100, "red", seed=seed))
    kept = model.state.training_features
    assert len(kept) == 120 and np.bincount(kept.labels).min() >= 15
    assert len(corrections) == 3 and corrections <= set(kept.keys)
    fresh, truth = named(30, *NAMES[:3], seed=60)
    assert (guesses(model, fresh) == truth).all()


def test_bounds_and_heat_maps_are_set_again(careful_file, tmp_path):
    model, yellow = demur.load(careful_file), named(30, "yellow", seed=70)
    taught = reloaded(demur.teach(model, yellow), tmp_path)
    old, new = model.info(), taught.info()
    assert new["error_bound"]["max_error"] == 0.05 and new["error_bound"] != old["error_bound"]
    images, labels = overlapping(60, seed=71)
    rows = taught.predict(images)
    assert np.mean([str(k) in row.label_set for k, row in zip(labels, rows, strict=True)]) > 0.88

    def hot(one):
        return np.mean([heat.max() > 1 for heat in one.heat_maps(named(20, "yellow", seed=72)[0])])

    assert hot(model) == 1 and hot(taught) < 0.4


def test_images_of_val_stay_out_of_the_fit_and_go_on_setting_the_threshold(weights):
    data = {"train": named(30, *NAMES[:3], seed=1), "val": named(15, *NAMES[:3], seed=2)}
    model = demur.train(data, backbone=weights, near_copies=False, quiet=True)
    info = demur.teach(model, named(10, "yellow", seed=3)).info()
    assert (info["images"]["fit"], info["calibration_images"]) == (100, 55) and info["approximate"]
    info = demur.teach(model, forget="red").info()
    assert info["calibration_images"] == 30 and not info["approximate"]


@pytest.mark.parametrize("is_labelled", [True, False])
def test_teaching_does_not_undo_a_calibration(frozen, is_labelled, tmp_path):
    def dimmed(per_class, seed):
        images, labels = named(per_class, *NAMES[:3], seed=seed)
        return (images * 0.9).astype(np.uint8), labels

    data = dimmed(30, 1) if is_labelled else dimmed(30, 1)[0]
    model = reloaded(demur.calibrate(frozen, data, false_alarm=0.1, confidence=0.9), tmp_path)
    taught = demur.teach(model, named(10, "yellow", seed=2))
    info = taught.info()
    assert (info["false_alarm"], info["confidence"], info["images"]["fit"]) == (0.1, 0.9, 190)
    assert info["images"]["calibrate"] == 100
    assert refused(taught, dimmed(40, 3)[0]) < 0.15


def test_a_calibrated_one_class_model_keeps_its_calibration_images(one_class_file):
    model = demur.calibrate(one_class_file, tiles(30, seed=11))
    taught = demur.teach(model, tiles(5, seed=12))
    assert taught.info()["calibration_images"] == 35
    assert taught.threshold == pytest.approx(model.threshold, rel=0.3)


def test_a_class_from_one_group_is_learnt(frozen, tmp_path):
    images, labels = named(12, "yellow", seed=20)
    np.savez(tmp_path / "day.npz", images=images, labels=labels, groups=["monday"] * 12)
    taught = demur.teach(frozen, tmp_path / "day.npz")
    assert taught.info()["taught"]["classes"]["yellow"]["accuracy"] == 1
    assert refused(taught, named(20, "violet", seed=21)[0]) > 0.9


def test_the_command_says_what_changed_and_spares_its_input(run, frozen_file, tmp_path):
    write_images(tmp_path / "new/yellow", named(12, "yellow", seed=20)[0])
    arguments = "teach", frozen_file, tmp_path / "new", "--forget", "blue", "-o"
    code, _, error = run(*arguments, frozen_file)
    assert code == 2 and "is an input" in error
    code, out, _ = run(*arguments, tmp_path / "new.demur")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}
    assert code == 0 and rows["Forgotten"] == ["'blue'"] and rows["yellow"][:2] == ["12", "100%"]
    assert rows["red"][:4] == ["60", "100%", "->", "100%"]
    assert demur.load(tmp_path / "new.demur").classes == ["green", "red", "yellow"]


def test_taught_images_are_recognised_and_review_goes_on(frozen):
    yellow = named(30, "yellow", seed=80)
    taught = demur.teach(frozen, yellow)
    with pytest.raises(demur.DemurError, match="30 more are training images"):
        demur.calibrate(taught, yellow)
    found = demur.review(taught, named(12, "yellow", "violet", seed=81)[0])
    assert 12 <= len(found["flagged"]) <= 15


def test_the_file_shows_no_path_and_a_shared_copy_can_be_taught(photos, weights, tmp_path):
    folder = write_images(tmp_path / "secret" / "yellow", named(12, "yellow", seed=90)[0]).parent
    model = demur.train(photos, backbone=weights, pictures=True, quiet=True)
    examples = demur.teach(model, folder).state.examples
    assert len(examples.pictures) == len(examples.paths) == 192 and "secret" in examples.paths[-1]
    demur.teach(reloaded(demur.share(model), tmp_path), folder).save(tmp_path / "new.demur")
    content = (tmp_path / "new.demur").read_bytes()
    assert b"secret" not in content and b".png" not in content and b"JFIF" not in content


def test_the_command_gives_no_accuracy_for_one_class(run, one_class_file, tmp_path):
    good = write_images(tmp_path / "good", tiles(5, seed=12))
    code, out, _ = run("teach", one_class_file, good, "-o", tmp_path / "new.demur")
    assert code == 0 and "Called unknown" in out and "Named rightly" not in out


def test_taught_good_images_set_the_threshold_as_training_does(weights, monkeypatch):
    monkeypatch.setattr("demur.fitting.strays._FENCE", np.inf)  # so that both hold the same images
    upright = tiles(60, seed=7).transpose(0, 2, 1, 3)[:30]
    options = {"backbone": weights, "one_class": True, "quiet": True}
    whole = demur.train(np.concatenate([tiles(40), upright]), **options)
    taught = demur.teach(demur.train(tiles(40), **options), upright)
    assert taught.threshold == pytest.approx(whole.threshold, rel=0.05)


def test_taught_good_images_keep_the_false_alarm_rate(weights):
    options, new = {"backbone": weights, "one_class": True, "cache": False}, tiles(100, seed=99)
    models = (demur.train(tiles(20, seed), **options) for seed in range(8))
    taught = (demur.teach(model, tiles(20, 50 + seed)) for seed, model in enumerate(models))
    assert np.mean([refused(model, new) for model in taught]) < 0.08


def test_a_one_class_model_learns_more_good_images(one_class_file, parts, tmp_path):
    model, upright = demur.load(one_class_file), tiles(60, seed=7).transpose(0, 2, 1, 3)
    assert refused(model, upright[30:]) == 1
    taught = reloaded(demur.teach(model, upright[:30]), tmp_path)
    assert refused(taught, upright[30:]) < 0.25 and refused(taught, tiles(10, 8, (8, 16))) == 1
    assert taught.info()["calibration_images"] == 70 - taught.info()["strays"]
    with pytest.raises(demur.DemurError, match="good images alone, not from"):
        demur.teach(model, parts / "test")
    with pytest.raises(demur.DemurError, match="held none of these"):
        demur.teach(model, outliers=parts / "test/crack")


def test_a_one_class_model_drops_faults_that_it_held_as_good(weights):
    cracked, options = tiles(8, 3, (8, 16)), {"backbone": weights, "one_class": True, "quiet": True}
    model = demur.train(np.concatenate([tiles(40), cracked]), near_copies=False, **options)
    taught = demur.teach(model, outliers=cracked)
    assert model.info()["images"]["fit"] - taught.info()["images"]["fit"] == len(cracked)
    assert refused(taught, tiles(10, 4, (8, 16))) == 1


def test_what_cannot_be_taught_says_what_to_do(model, frozen, photos, weights):
    data = named(5, "yellow", seed=1)
    with pytest.raises(demur.DemurError, match=r"network was trained.*frozen"):
        demur.teach(model, data)
    layers = demur.train(photos, backbone=weights, score="mahalanobis-layers", quiet=True)
    with pytest.raises(demur.DemurError, match="needs the training images themselves"):
        demur.teach(layers, data)
    with pytest.raises(demur.DemurError, match=r"earlier demur.*train"):
        demur.teach(STORED / "v2-frozen.demur", data)
    with pytest.raises(demur.DemurError, match=r"an export.*Give the model file"):
        demur.teach(STORED / "v2-careful.onnx", data)
    with pytest.raises(demur.DemurError, match="nothing to teach"):
        demur.teach(frozen)


def test_stored_files_of_version_3_can_be_taught():
    taught = demur.teach(STORED / "v3-learnt.demur", named(10, "yellow", seed=1))
    assert taught.classes == ["0", "1", "2", "yellow"]
    assert taught.info()["adjustments"] == ["wear", "rejects"]
    assert np.mean(guesses(taught, named(10, "yellow", seed=2)[0]) == "yellow") > 0.8
    good = demur.teach(STORED / "v3-one-class.demur", tinted(6, 1, seed=3)[0])
    assert good.info()["calibration_images"] == 30
