import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import TINY, chequered, photo, scores_of, tinted

import demur
from demur import DemurError
from demur.formats import onnx_export, onnx_graph
from demur.images.boxes import Box
from demur.runtime.onnx_runtime import import_onnxruntime

IMAGES = np.concatenate([tinted(12, seed=7)[0], chequered(7)])


def assert_same_in_onnxruntime(model, path):
    model.export(path)
    session = import_onnxruntime().InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    classes, recipe = json.loads(metadata["classes"]), json.loads(metadata["preprocess"])
    pictures = [*map(Image.fromarray, IMAGES), photo()]
    size = recipe["width"], recipe["height"]
    if recipe["resize"] == "crop":
        pictures.pop()
    pixels = np.stack([picture.resize(size, Image.Resampling.BICUBIC) for picture in pictures])
    names = ["probabilities", "score", "p_value", "unknown"]
    probabilities, score, p_value, unknown = session.run(names, {"images": pixels})
    rows = model.predict(pictures)
    assert score == pytest.approx(scores_of(rows), abs=1e-3, rel=1e-4)
    assert p_value == pytest.approx([row.p_value for row in rows], abs=1e-6)
    assert unknown.tolist() == [row.unknown for row in rows]
    assert [classes[index] for index in probabilities.argmax(1)] == [row.best_guess for row in rows]
    assert probabilities.max(1) == pytest.approx([row.confidence for row in rows], abs=1e-3)
    (unprepared,) = session.run(["score"], {"images": np.array(photo())[None]})
    assert unprepared == pytest.approx(scores_of(model.predict(photo())), abs=0.02, rel=1e-3)
    assert sorted(file.name for file in path.parent.iterdir()) == [path.name, f"{path.name}.json"]
    assert b"site-packages" not in path.read_bytes()


def test_the_scratch_path_with_thresholds_per_class(model, tmp_path):
    images, labels = tinted(25, seed=3)
    calibrated = demur.calibrate(model, (images, labels, model.classes), per_class=True)
    assert_same_in_onnxruntime(calibrated, tmp_path / "m.onnx")


def test_the_frozen_path(frozen_file, tmp_path):
    assert_same_in_onnxruntime(demur.load(frozen_file), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "puzzle-shuffle"},
        {"recipe": "consistency-rotation"},
        {"recipe": "scratch-pair"},
        {"recipe": "plain", "score": "mahalanobis-layers"},
        {"recipe": "plain", "score": "gram-2"},
    ],
    ids=lambda options: options.get("score", options["recipe"]),
)
def test_other_recipes_and_scores(options, tmp_path):
    settings = {**TINY, "backbone": "shallow", "batch_size": 16, "epochs": 2, **options}
    assert_same_in_onnxruntime(demur.train(tinted(40), **settings), tmp_path / "m.onnx")


def test_a_region_is_cut_in_the_graph_and_once_by_demur(tmp_path):
    images, labels = tinted(20, side=40)
    state = demur.train((images[:, 4:20, 20:36], labels), **TINY).state
    cut = replace(state.preprocess, region=Box(20, 4, 16, 16))
    model = demur.Model(replace(state, preprocess=cut))
    model.export(path := tmp_path / "m.onnx")
    frames = np.concatenate([images[::20], chequered(2, side=40)])
    expected = pytest.approx(scores_of(model.predict(frames)), abs=1e-3, rel=1e-4)
    session = import_onnxruntime().InferenceSession(path)
    assert session.run(["score"], {"images": frames})[0] == expected
    assert scores_of(demur.load(path).predict(frames)) == expected
    check = json.loads((tmp_path / "m.onnx.json").read_text())["checks"][1]
    (row,) = model.predict(Image.open(io.BytesIO(base64.b64decode(check["png"]))))
    assert row.score == pytest.approx(check["score"], abs=1e-3, rel=1e-4)


def test_the_file_beside_an_export_replaces_only_its_own_kind(model, tmp_path):
    (beside := tmp_path / "m.onnx.json").write_text('{"classes": ["mine"]}')
    with pytest.raises(DemurError, match="is not the JSON file of a demur export"):
        model.export(tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == [beside] and "mine" in beside.read_text()


def test_a_score_that_needs_gradients_is_refused_by_name(tmp_path):
    with pytest.raises(DemurError, match="'odin' needs gradients"):
        demur.train(tinted(20), score="odin", **{**TINY, "epochs": 1}).export(tmp_path / "m.onnx")


def test_a_graph_that_disagrees_is_not_written(tmp_path, monkeypatch):
    model = demur.train(tinted(20), score="msp", **{**TINY, "epochs": 1})
    right = onnx_graph._Graph.forward
    monkeypatch.setattr(
        onnx_graph._Graph, "forward", lambda self, images: right(self, 255 - images.float())
    )
    with pytest.raises(DemurError, match="disagrees with PyTorch"):
        model.export(tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == []


def test_the_graph_casts_its_pixels_first_and_one_too_large_is_refused(
    model, tmp_path, monkeypatch
):
    import onnx

    model.export(tmp_path / "m.onnx")
    nodes = onnx.load(tmp_path / "m.onnx").graph.node
    assert {node.op_type for node in nodes if "images" in node.input} <= {"Cast", "Shape"}
    monkeypatch.setattr(onnx_export, "MOST_BYTES", 100)
    with pytest.raises(DemurError, match="above 2 GB"):
        model.export(tmp_path / "large.onnx")
