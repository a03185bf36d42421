import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import chequered, encoded, scores_of, tinted

import demur
from demur import DemurError


def test_every_kind_of_input_gets_the_same_answer(model, photos):
    path = photos / "test/red/0.png"
    pixels = np.asarray(Image.open(path))
    tensor = torch.tensor(pixels).permute(2, 0, 1) / 255
    rows = model.predict(
        [path, str(path), Image.open(path), pixels, tensor, encoded(pixels), tensor[None]]
    )
    assert [row.label for row in rows] == ["red"] * 7
    assert scores_of(rows) == pytest.approx([rows[0].score] * 7, abs=1e-4)
    assert model.predict(Image.open(path).resize((333, 77)))[0].best_guess == "red"
    assert model.predict([]) == []


def test_rows_keep_their_order_around_unreadable_files(model, photos, tmp_path):
    (tmp_path / "empty.jpg").touch()
    inputs = [
        tmp_path / "gone.png",
        photos / "test/blue/1.png",
        tmp_path / "empty.jpg",
        photos / "test/red",
    ]
    rows = model.predict(inputs)
    assert [row.path for row in rows[:4]] == [*map(str, inputs[:3]), str(inputs[3] / "0.png")]
    assert [row.error for row in rows[:3]] == [
        "No such file or directory",
        None,
        "the file is empty",
    ]
    assert [row.best_guess for row in rows] == [None, "blue", None] + ["red"] * 20


def test_unknown_means_the_p_value_is_at_most_the_rate(model):
    images = np.concatenate([tinted(30, seed=8)[0], chequered(10)])
    for rate in (0.05, 0.5):
        rows = model.predict(images, false_alarm=rate)
        assert all(row.unknown == (row.p_value <= rate) == (row.label is None) for row in rows)
        assert all(row.unknown for row in rows[90:])
    assert all(row.unknown == (row.score > model.threshold) for row in model.predict(images))
    with pytest.raises(DemurError, match="at least 999"):
        model.predict(images, false_alarm=0.001)


def test_the_false_alarm_rate_holds_on_new_images(model):
    """Calibration and test each have 1,500 images, so the rate errs by 0.8 points."""
    calibrated = demur.calibrate(model, tinted(500, seed=20)[0])
    rows = calibrated.predict(tinted(500, seed=21)[0])
    assert np.mean([row.unknown for row in rows]) == pytest.approx(0.05, abs=0.02)


def test_probabilities_features_and_top_classes_agree_with_predict(frozen_file, photos):
    model, folder = demur.load(frozen_file), photos / "test/red"
    rows, chances, features = (
        model.predict(folder, top=9),
        model.predict_proba(folder),
        model.embed(folder),
    )
    assert chances.shape == (20, 3) and chances.sum(axis=1) == pytest.approx(1)
    assert [model.classes[k] for k in chances.argmax(1)] == [row.best_guess for row in rows]
    assert list(rows[0].top.values()) == sorted(chances[0], reverse=True)
    with torch.no_grad():
        outputs = model.judge().outputs(torch.tensor(model.preprocess(Path(rows[0].path)))[None])
    assert features[0] == pytest.approx(outputs.joined_features[0].numpy(), abs=1e-4)
    assert model.embed([]).shape == (0, features.shape[1])
    with pytest.raises(DemurError, match=r"Cannot read gone\.png"):
        model.embed([folder, "gone.png"])
    with pytest.raises(DemurError, match="at least 1"):
        model.predict(folder, top=0)


def test_a_broken_network_answers_unknown_in_valid_json(model):
    model.state.networks[0].head.bias[0] = torch.nan
    (row,) = model.predict(tinted(1)[0][0])
    assert json.loads(json.dumps(row.as_dict(), allow_nan=False))["unknown"] is True


def test_an_endless_input_streams(model):
    rows = model.stream(iter(lambda: encoded(chequered(1)[0]), None))
    assert next(rows).unknown


def test_bf16_changes_at_most_half_a_percent_of_verdicts(model):
    images = np.concatenate([tinted(100, seed=8)[0], chequered(100)])
    exact = model.predict(images)
    model.bf16 = True
    rounded = model.predict(images)
    assert not np.array_equal(scores_of(exact), scores_of(rounded))
    assert np.mean([a.label != b.label for a, b in zip(exact, rounded, strict=True)]) <= 0.005


def rewritten(source, target, change):
    with safe_open(source, "pt") as file:
        header = json.loads(file.metadata()["demur"])
    change(header)
    save_file(load_file(source), target, {"demur": json.dumps(header)})
    return target


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda header: header.update(format_version=99), "newer than this demur"),
        (lambda header: header.update(kind="checkpoint"), "checkpoint, not a model"),
        (lambda header: header.pop("classes"), "damaged"),
        (lambda header: header.pop("patch_banks"), "damaged"),
        (lambda header: header.update(patch_banks=[{}, {}]), "newer demur"),
        (
            lambda header: header["score"]["terms"][0].update(detector="mine"),
            "Unknown score 'mine'",
        ),
        (lambda header: header["preprocess"].update(height=10**6), "claims more"),
        (lambda header: header["networks"][0].update(width=500), "larger network"),
        (lambda header: header["networks"][0].update(backbone="hf-hub:a/b"), "has no"),
        (
            lambda header: header["networks"][0].update(
                backbone="resnet18", arguments={"checkpoint_path": "x.pth"}
            ),
            "checkpoint_path",
        ),
    ],
)
def test_a_wrong_header_is_refused(model_file, tmp_path, change, cause):
    with pytest.raises(DemurError, match=cause):
        demur.load(rewritten(model_file, tmp_path / "m.demur", change))


def test_cut_off_damaged_and_foreign_files_are_refused(model_file, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    whole, path = model_file.read_bytes(), tmp_path / "m.demur"
    save_file({"weight": torch.zeros(1)}, path)
    cases = [
        (path.read_bytes(), "not a demur model"),
        (pickle.dumps(MakesAFile()), "not a demur model"),
        (b"", "not a demur model"),
        (whole[:100], "cut off"),
        (whole[:-1], "cut off"),
        (b"\xff" * 7 + whole[7:], "header claims"),
        (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], "checksum"),
    ]
    for content, cause in cases:
        path.write_bytes(content)
        with pytest.raises(DemurError, match=cause):
            demur.load(path)
    assert not (tmp_path / "ran").exists()
