import json
import re

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from support import encoded, scores_of, tiles, tinted, write_images

import demur
from demur import DemurError
from demur.fitting import patch_bank
from demur.formats import onnx_int8


@pytest.fixture
def one_class(one_class_file):
    return demur.load(one_class_file)


def test_one_class_is_refused_without_the_flag_and_several_with_it(parts, photos, weights):
    for data in (parts, parts / "train", parts / "train/good"):
        with pytest.raises(DemurError, match="one_class=True"):
            demur.train(data, backbone=weights)
    with pytest.raises(DemurError, match="good images alone"):
        demur.train(photos, backbone=weights, one_class=True)


def test_every_layout_gives_the_same_model(one_class, parts, weights):
    expected = scores_of(one_class.predict(parts / "test"))
    for data in (parts / "train", parts / "train/good", tiles(40)):
        model = demur.train(data, backbone=weights, one_class=True)
        assert model.classes == ["good"]
        assert scores_of(model.predict(parts / "test")) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("recipe", ["auto", "best"])
def test_it_takes_one_small_backbone(hub, recipe):
    model = demur.train(tiles(20), one_class=True, recipe=recipe)
    assert model.info()["backbones"] == ["dinov2-with-registers-small"]


def test_few_good_images_do_not_flatter_their_own_threshold(weights):
    options, new = {"backbone": weights, "one_class": True, "cache": False}, tiles(100, seed=99)
    models = (demur.train(tiles(20, seed), **options) for seed in range(12))
    assert np.mean([row.unknown for model in models for row in model.predict(new)]) < 0.08


def test_evaluate_finds_the_faults_and_their_pixels(
    run, one_class, one_class_file, parts, tmp_path
):
    outputs = "--json", tmp_path / "e.json", "--report", tmp_path / "r.html"
    code, out, _ = run("evaluate", one_class_file, "--known", parts, *outputs)
    figures = json.loads((tmp_path / "e.json").read_text())
    assert code == 0 and "Pixel AUROC" in out and "accuracy" not in out
    assert list(figures["unknown"]) == ["crack", "dent"] and figures["auroc"] == 1
    assert "Where it is unusual" in (tmp_path / "r.html").read_text()

    maps = np.array(one_class.heat_maps([parts / "test/crack", parts / "test/good"]))
    truth = np.zeros(maps.shape, bool)
    truth[:5, 8:16, 16:24] = True
    expected = roc_auc_score(truth.ravel(), maps.ravel())
    assert figures["unknown"]["crack"]["pixel_auroc"] == pytest.approx(expected, abs=1e-3)
    apart = demur.evaluate(one_class, parts / "test/good", parts / "test/crack")
    assert apart.pixel_auroc == pytest.approx(expected, abs=1e-3) and expected > 0.9


def test_a_heat_map_is_upright_and_calm_on_a_good_part(one_class):
    turned = Image.Exif()
    turned[0x0112] = 6
    upright = Image.fromarray(tiles(1, 5, (8, 24))[0]).resize((96, 64), Image.Resampling.NEAREST)
    stored = encoded(upright.rotate(90, expand=True), exif=turned)
    (found,) = one_class.heat_maps(stored)
    row, column = np.unravel_index(found.argmax(), found.shape)
    assert found.shape == (64, 96) and found.max() > 1 and 16 <= row < 32 and column >= 72
    assert np.mean([one.max() > 1 for one in one_class.heat_maps(tiles(60, seed=6))]) < 0.15


def test_heat_maps_are_written_without_replacing_a_file(
    run, one_class_file, model_file, parts, tmp_path
):
    (tmp_path / "0.png").write_text("mine")
    assert run("predict", one_class_file, parts / "test", "--heat-maps", tmp_path)[0] == 0
    assert len(list(tmp_path.iterdir())) == 31 and (tmp_path / "0.png").read_text() == "mine"
    code, _, err = run("predict", model_file, parts / "test", "--heat-maps", tmp_path)
    assert code == 2 and "Train with --heat-maps" in err


@pytest.mark.parametrize("near_copies", [True, False])
def test_near_copies_vouch_for_each_other_only_if_their_search_is_off(weights, near_copies):
    shots = tiles(30).repeat(3, 0) + np.random.default_rng(0).integers(
        0, 3, (90, 32, 32, 3), np.uint8
    )
    model = demur.train(shots, backbone=weights, one_class=True, near_copies=near_copies)
    rows = model.predict(tiles(100, seed=7))
    usual = np.median([row.p_value for row in rows])
    assert usual > 0.35 if near_copies else usual < 0.2
    assert not near_copies or np.mean([row.unknown for row in rows]) <= 0.15


def test_it_works_from_20_images_and_extracts_only_those_that_are_added(weights, extracted):
    images = tiles(30, seed=8)
    assert (
        demur.train(images[:20], backbone=weights, one_class=True)
        .predict(tiles(1, 9, (0, 0)))[0]
        .unknown
    )
    demur.train(images, backbone=weights, one_class=True)
    assert sum(extracted) == 30


def test_a_strip_keeps_its_proportions_and_the_bank_is_bounded(weights, monkeypatch, tmp_path):
    monkeypatch.setattr(patch_bank, "_MOST_PATCHES", 200)
    model = demur.train(
        tiles(25, shape=(16, 128)), tmp_path / "m", backbone=weights, one_class=True
    )
    assert model.preprocess.shape == (16, 128, 3)
    assert model.state.detector.terms[0].bank.shape[:2] == (2, 200)
    assert demur.load(tmp_path / "m").predict(tiles(1, 3, (8, 96), (16, 128)))[0].unknown


def test_defects_among_the_calibration_images_are_named_and_set_no_threshold(
    one_class, tmp_path, caplog
):
    good, faulty = tiles(40, seed=10), tiles(3, seed=11, crack_at=(8, 16))
    site = write_images(tmp_path / "site", np.concatenate([good, faulty]))
    clean, calibrated = demur.calibrate(one_class, good), demur.calibrate(one_class, site)
    assert re.findall(r"(\d+)\.png", caplog.text) == ["40", "41", "42"]
    assert calibrated.threshold == pytest.approx(clean.threshold, rel=1e-4)
    assert calibrated.info()["calibration_images"] == 40
    assert all(row.unknown for row in calibrated.predict(tiles(5, 12, (8, 16))))
    strict = demur.calibrate(one_class, site, confidence=0.8)
    assert strict.threshold == pytest.approx(max(scores_of(one_class.predict(faulty))), rel=0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 3])
def test_too_few_calibration_images_for_a_fence_all_stay(one_class, count):
    calibrated = demur.calibrate(one_class, tiles(count, seed=10), false_alarm=0.5)
    assert calibrated.info()["calibration_images"] == count


def test_calibrate_review_and_compare_take_such_a_model(one_class, parts, tmp_path):
    calibrated = demur.calibrate(one_class, write_images(tmp_path / "site", tiles(50, seed=10)))
    assert calibrated.info()["calibration_images"] == 50
    pile = np.concatenate([tiles(40, 11), tiles(6, 12, (8, 8)), tiles(6, 13, (16, 24))])
    found = demur.review(calibrated, pile, report=tmp_path / "r.html")
    assert {f"input 0[{row}]" for row in range(40, 52)} <= set(found.flagged)
    assert demur.compare(one_class, calibrated, parts).figures.caught.new == 1


def test_a_model_of_several_classes_can_have_heat_maps(careful_file):
    image = tinted(1, seed=3)[0][0]
    image[:4, 12:] = 255
    (found,) = demur.load(careful_file).heat_maps(image)
    row, column = np.unravel_index(found.argmax(), found.shape)
    assert row < 4 and column >= 12


def test_an_audit_can_leave_one_of_two_classes_out(weights, tmp_path):
    figures = demur.audit(tinted(30, 2), backbone=weights, report=tmp_path / "r.html")
    assert len(figures["classes"]) == 2 and figures.auroc > 0.9


def test_from_scratch_it_learns_which_way_is_up(tmp_path):
    good = tinted(200, 1)[0]
    options = {"recipe": "scratch", "width": 0.05, "epochs": 8, "report": tmp_path / "r.html"}
    model = demur.train(good, one_class=True, **options)
    assert model.info()["score"] == "rotation"
    new = tinted(30, 1, seed=1)[0]
    assert demur.evaluate(model, new, new[:, ::-1].copy()).auroc > 0.95


@pytest.mark.parametrize("split", ["train", "val"])
def test_defects_among_the_good_images_are_left_out_and_named(weights, tmp_path, caplog, split):
    write_images(tmp_path / "train/good", tiles(40))
    good = write_images(tmp_path / split / "good", tiles(20, seed=1))
    for number, image in enumerate(tiles(3, 2, (8, 16))):
        Image.fromarray(image).save(good / f"cracked{number}.png")
    model = demur.train(tmp_path, tmp_path / "m.demur", backbone=weights, one_class=True)
    assert model.info()["strays"] <= 5 and caplog.text.count("cracked") == 3
    assert all(row.unknown for row in model.predict(tiles(5, 3, (8, 16))))
    assert b"cracked" not in (tmp_path / "m.demur").read_bytes()


def left_out(caplog):
    return {int(row) for row in re.findall(r"\[(\d+)\]", caplog.text)}


def test_rare_looks_of_good_images_do_not_hide_a_defect(weights, caplog):
    looks = [tiles(8, 1) // 2, tiles(8, 2) // 2 + 120]
    demur.train(
        np.concatenate([tiles(60, 20), *looks, tiles(2, 9, (8, 16))]),
        backbone=weights,
        one_class=True,
    )
    assert left_out(caplog) == {76, 77}


def test_strays_that_are_good_can_be_taught(weights, caplog):
    spotted = tiles(4, 2, (8, 16))
    model = demur.train(np.concatenate([tiles(90), spotted]), backbone=weights, one_class=True)
    assert left_out(caplog) >= {90, 91, 92, 93} and model.info()["strays"] <= 6
    new = tiles(10, 3, (8, 16))
    assert sum(row.unknown for row in demur.teach(model, spotted).predict(new)) <= 3


def test_a_defect_among_good_images_vouches_only_if_it_is_taught_by_itself(weights, monkeypatch):
    monkeypatch.setattr("demur.fitting.strays._FENCE", np.inf)
    good, spotted = tiles(60), tiles(1, 2, (8, 16))
    options = {"backbone": weights, "one_class": True}
    assert demur.train(np.concatenate([good, spotted]), **options).predict(spotted)[0].unknown
    model = demur.train(good, **options)
    in_bulk = demur.teach(model, np.concatenate([tiles(20, 4), spotted]))
    assert in_bulk.predict(spotted)[0].unknown
    for before in (model, in_bulk):
        assert not demur.teach(before, spotted).predict(spotted)[0].unknown


def test_defects_in_a_taught_bulk_are_left_out_and_named(weights, caplog):
    model, good = demur.train(tiles(50), backbone=weights, one_class=True), tiles(30, 4)
    clean = demur.teach(model, good)
    caplog.clear()
    mixed = demur.teach(model, np.concatenate([good, tiles(5, 2, (8, 16))]))
    assert left_out(caplog) == set(range(30, 35))
    assert mixed.threshold == pytest.approx(clean.threshold)
    assert mixed.info()["taught"]["images"] == 30
    assert np.array_equal(mixed.state.fitted_on.keys, clean.state.fitted_on.keys)


def test_a_fault_that_a_larger_set_repeats_is_still_outvoted(weights, monkeypatch):
    monkeypatch.setattr("demur.fitting.strays._FENCE", np.inf)
    mixed, new = np.concatenate([tiles(300), tiles(6, 2, (8, 16))]), tiles(10, 3, (8, 16))
    rows = demur.train(mixed, backbone=weights, one_class=True).predict(new)
    assert all(row.unknown for row in rows)
    # With a whole vote each, the six would cast four of the six that count.
    monkeypatch.setattr("demur.fitting.patch_votes._MOST_OF_SUSPECTS", np.inf)
    excused = demur.train(mixed, backbone=weights, one_class=True).predict(new)
    assert np.mean(scores_of(excused)) == pytest.approx(np.mean(scores_of(rows)) / 3, rel=0.2)


def test_outvoting_more_images_does_not_lift_the_fence(weights, monkeypatch):
    scores = []

    def none_is_a_stray(found, weights, looks):
        scores.append(found)
        return np.zeros(len(found), bool)

    monkeypatch.setattr("demur.fitting.strays.are_strays", none_is_a_stray)

    def scores_at(share):
        monkeypatch.setattr("demur.fitting.patch_votes._LONELIEST_SHARE", share)
        demur.train(tiles(90), backbone=weights, one_class=True)
        return scores[-1]

    before, after = (np.quantile(scores_at(share), [0.5, 0.85]) for share in (0, 0.4))
    assert after == pytest.approx(before, rel=0.01)
    monkeypatch.setattr(patch_bank, "_LEAST_KEPT", 10**6)  # or the votes choose the kept patches
    assert scores_at(0.4) == pytest.approx(scores_at(0), rel=1e-4)


def test_a_rare_variant_is_no_defect(weights, caplog):
    def darker(count, seed):
        return tiles(count, seed) // 2

    model = demur.train(np.concatenate([tiles(90), darker(6, 1)]), backbone=weights, one_class=True)
    assert left_out(caplog).isdisjoint(range(90, 96))
    assert np.mean([row.unknown for row in model.predict(darker(50, 2))]) <= 0.1


@pytest.mark.parametrize("is_taught", [False, True])
def test_a_rare_variant_does_not_set_the_threshold(weights, is_taught):
    usual, darker = tiles(90), tiles(8, 1) // 2
    options = {"backbone": weights, "one_class": True}
    if is_taught:
        model = demur.teach(demur.train(usual, **options), darker)
    else:
        model = demur.train(np.concatenate([usual, darker]), **options)
    spotted = tiles(5, 3, (8, 16))
    assert all(row.unknown for row in model.predict(spotted))
    assert all(heat.max() > 1 for heat in model.heat_maps(spotted))
    assert np.mean([row.unknown for row in model.predict(tiles(100, 4))]) <= 0.1


def test_images_that_pass_for_shots_of_a_few_parts_are_reported(weights, caplog):
    def variants(count, seed, crack_at=None):
        return np.concatenate([tiles(count, seed + n, crack_at) // 2 + 20 * n for n in range(6)])

    options = {"backbone": weights, "one_class": True}
    demur.train(variants(8, 0), **options)
    assert "48 images look like shots of only" in caplog.text
    caplog.clear()
    model = demur.train(variants(8, 0), near_copies=False, **options)
    assert "shots of only" not in caplog.text
    assert all(row.unknown for row in model.predict(variants(2, 10, (8, 16))))


def test_a_look_that_many_good_images_have_is_no_defect(weights, caplog):
    both = np.concatenate([tiles(40), tiles(14, 2, (8, 16))])
    model = demur.train(both, backbone=weights, one_class=True)
    assert len(left_out(caplog)) <= 1  # the fence takes one in a hundred for its grain alone
    assert np.mean([row.unknown for row in model.predict(tiles(100, 3, (8, 16)))]) <= 0.1


def test_a_large_image_is_judged_in_tiles_also_by_its_export(weights, tmp_path, caplog):
    def parts(count, seed, crack_at=None):
        return tiles(count, seed, crack_at, (96, 128)).repeat(2, 1).repeat(2, 2)

    demur.train(parts(20, 0), tmp_path / "m.demur", backbone=weights, one_class=True)
    model, new = demur.load(tmp_path / "m.demur"), [*parts(1, 1), *parts(1, 2, (56, 88))]
    assert model.preprocess.shape == (96, 128, 3) and " tiles. That takes about" in caplog.text
    rows, heat = model.predict(new), model.heat_maps(new)[1]
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    assert rows[1].unknown and 112 <= row < 128 and 176 <= column < 192
    model.export(tmp_path / "m.onnx")
    exported = demur.load(tmp_path / "m.onnx").predict(new)
    assert scores_of(exported) == pytest.approx(scores_of(rows), abs=0.005)
    model.export(tmp_path / "8.onnx", int8=True, check_on=parts(4, 4))
    rounded = demur.load(tmp_path / "8.onnx").predict(new)
    assert scores_of(rounded) == pytest.approx(scores_of(rows), rel=0.2) and rounded[1].unknown
    assert demur.teach(model, parts(2, 3)).predict(new)[1].unknown


def test_an_audit_of_good_images_plants_flaws(run, weights, tmp_path):
    good = write_images(tmp_path / "good", tiles(30).repeat(2, 1).repeat(2, 2))
    Image.fromarray(tiles(1, 1, (8, 8))[0].repeat(2, 0).repeat(2, 1)).save(good / "cracked.png")
    outputs = "--json", tmp_path / "a.json", "--report", tmp_path / "a.html"
    code, out, _ = run("audit", good, "--backbone", weights, *outputs)
    figures = json.loads((tmp_path / "a.json").read_text())
    assert (
        code == 0 and "clear spot" in out and "Planted flaws" in (tmp_path / "a.html").read_text()
    )
    assert {"path": str(good / "cracked.png")} in figures["strays"]
    for found in figures["flaws"].values():
        assert all(
            (one["caught"] >= 0.8) == (one["size"] >= (found["smallest"] or np.inf))
            for one in found["tried"]
        )
    clear, faint = (figures["flaws"][f"{kind} spot"]["smallest"] for kind in ("clear", "faint"))
    assert clear <= (faint or np.inf)


def test_defects_that_vouch_for_each_other_are_all_left_out(weights, caplog):
    alike = tiles(1, 2, (8, 16)).repeat(3, axis=0)
    alike[:, 20:] = tiles(3, 3)[:, 20:]
    options = {"backbone": weights, "one_class": True, "near_copies": False}
    demur.train(np.concatenate([tiles(40), alike]), **options)
    assert left_out(caplog) >= {40, 41, 42}


def test_8_bits_are_checked_on_images_that_score_like_new_ones_under_a_lamp(weights, tmp_path):
    lamp = np.linspace(-60, 60, 32)[:, None] * (1, 0, -1)
    lit = (tiles(40) + lamp).clip(0, 255).astype(np.uint8)
    model = demur.train(write_images(tmp_path / "good", lit), backbone=weights, one_class=True)
    assert all(row.unknown for row in model.predict(lit[:, :, ::-1]))
    checked = onnx_int8.known_images(model.state, 40).take(slice(None))
    assert 0.15 < np.mean([row.p_value for row in model.predict(checked)]) < 0.85
