import json
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from serving import post, serving
from support import chequered, encoded, in_process, overlapping, scores_of, tiles, tinted

import demur
from demur import DemurError
from demur.formats import onnx_int8

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/model/stored"
IMAGES = np.concatenate([overlapping(10, seed=7)[0], chequered(5)])
# Some of the operators that onnx-tensorrt's documents list for TensorRT 10.
IN_TENSORRT = """
Abs Add And ArgMax BatchNormalization Cast Clip Concat Conv DequantizeLinear Div Equal Erf Exp
Expand Gather GatherElements GatherND Gelu Gemm Greater GreaterOrEqual Identity LayerNormalization
Less LessOrEqual Log MatMul Max MaxPool Min Mul Neg Not Or Pad Pow QuantizeLinear Range Reciprocal
ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Shape Slice
Softmax Split Sqrt Squeeze Sub TopK Transpose Unsqueeze Where
"""


@pytest.fixture(scope="module")
def exported(careful_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("exports") / "careful.onnx"
    demur.load(careful_file).export(path)
    return path


def assert_same_rows(found, expected):
    for row, other in zip(found, expected, strict=True):
        ours, theirs = row.as_dict(), other.as_dict()
        assert ours.pop("label_set") == theirs.pop("label_set")
        assert ours == pytest.approx(theirs, abs=5e-3)


def test_an_export_gives_the_models_rows_and_heat_maps(exported, careful_file):
    light, model = demur.load(exported), demur.load(careful_file)
    deep = encoded(IMAGES[0, :, :, 0].astype(np.uint16) * 16)
    inputs = [*IMAGES, deep, b"broken"]
    for rate in (None, 0.3):
        assert_same_rows(light.predict(inputs, rate), model.predict(inputs, rate))
    assert any(row.unsure for row in light.predict(inputs))
    assert np.allclose(light.heat_maps(IMAGES), model.heat_maps(IMAGES), atol=1e-2)
    assert light.threshold == model.threshold
    with pytest.raises(DemurError, match="too few calibration images"):
        light.predict(IMAGES, 1e-4)
    with pytest.raises(DemurError, match="only predicts"):
        demur.evaluate(light, overlapping(2))
    with serving(light) as client:
        (row,) = post(client, encoded(IMAGES[0])).json()["predictions"]
    assert row["label_set"] == model.predict(IMAGES[0])[0].label_set


def test_it_predicts_reports_and_can_serve_without_torch(exported, tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(IMAGES[0]))
    script = """
import sys
import demur.server.metrics, demur.server.run
from demur.cli.main import app

options = ["--report", "r.html", "--heat-maps", "maps"]
for command in (["info", sys.argv[1]], ["predict", sys.argv[1], "a.png", *options]):
    app(command, standalone_mode=False)
print(sorted({"torch", "timm", "sklearn", "scipy", "matplotlib"} & set(sys.modules)))
"""
    done = in_process("-c", script, exported, cwd=tmp_path)
    assert done.stdout.endswith("a.png  [0]\n[]\n"), done.stderr
    assert (tmp_path / "maps/a.png").exists()


def test_the_light_install_asks_for_the_same_versions():
    full, light = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "light")
    )
    extras = full["optional-dependencies"]
    assert (
        set(extras["serve"])
        < set(light["dependencies"])
        < {*full["dependencies"], *extras["serve"]}
    )
    assert light["optional-dependencies"].items() <= extras.items()


def test_an_export_of_version_1_gives_its_models_answers(run):
    old, expected = STORED / "v1-scratch.onnx", json.loads((STORED / "v1.json").read_text())
    rows = demur.load(old).predict(STORED / "images.npz")
    assert [row.label for row in rows] == expected["scratch"]["labels"]
    assert scores_of(rows) == pytest.approx(expected["scratch"]["scores"], rel=1e-3, abs=5e-3)
    assert run("info", old)[0] == 0


def test_a_newer_cut_off_or_foreign_file_is_refused(exported, tmp_path):
    graph, path = onnx.load(exported), tmp_path / "m.onnx"
    metadata = {one.key: one.value for one in graph.metadata_props}
    cases = {
        "newer than this demur": {**metadata, "format_version": "99"},
        "not one that `demur export` wrote": {},
        "metadata is not valid": {**metadata, "classes": "["},
    }
    for cause, changed in cases.items():
        onnx.helper.set_model_props(graph, changed)
        onnx.save(graph, path)
        with pytest.raises(DemurError, match=cause):
            demur.load(path)
    path.write_bytes(exported.read_bytes()[:5000])
    with pytest.raises(DemurError, match="cut off"):
        demur.load(path)


def assert_runs_elsewhere(path, pixels, tolerance):
    """In OpenVINO, and with none but TensorRT's operators."""
    # Without this package, OpenVINO has nothing to report its use with.
    sys.modules["openvino_telemetry"] = None
    import openvino

    assert {node.op_type for node in onnx.load(path).graph.node} <= set(IN_TENSORRT.split())
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    expected = demur.load(path).decider()(pixels)
    found = compiled(pixels)
    assert found["score"] == pytest.approx(expected.score, abs=tolerance, rel=tolerance)
    assert np.mean(found["unknown"] == expected.unknown) > 0.9


def test_the_graph_runs_in_openvino(exported):
    pixels = np.stack(list(map(demur.load(exported).preprocess, IMAGES)))
    assert_runs_elsewhere(exported, pixels, 2e-3)


@pytest.mark.parametrize("kind", ["model_file", "frozen_file", "one_class_file"])
def test_eight_bits_keep_the_rate_and_one_answer_for_one_image(kind, request, run, tmp_path):
    file, path = request.getfixturevalue(kind), tmp_path / "m.onnx"
    code, out, err = run("export", file, "-o", path, "--int8")
    assert code == 0 and "8 bits change" in out, err
    model, light = demur.load(file), demur.load(path)
    known = tiles(150, seed=9) if kind == "one_class_file" else tinted(50, seed=9)[0]
    pixels = np.stack(list(map(light.preprocess, [*known, *chequered(10)])))
    before, after = model.decider()(pixels), light.decider()(pixels)
    assert np.mean(before.unknown != after.unknown) < 0.06 and after.unknown[-10:].all()
    alone = [light.decider()(pixels[row : row + 1]).score[0] for row in (0, 70, 155)]
    assert alone == pytest.approx(after.score[[0, 70, 155]], abs=1e-3, rel=1e-4)
    assert any(one.data_type == onnx.TensorProto.INT8 for one in onnx.load(path).graph.initializer)
    assert_runs_elsewhere(path, pixels, 0.5)


def test_the_threshold_follows_only_a_shift_that_is_seen_near_it(frozen_file, capsys):
    state = demur.load(frozen_file).parts
    scores = np.sort(state.calibration.scores.numpy())
    assert onnx_int8.recalibrated(state, scores, scores + 1e-4) is None
    moved = onnx_int8.recalibrated(state, scores, scores + 2)
    assert moved.threshold == pytest.approx(state.threshold + 2, abs=0.3)
    assert onnx_int8.recalibrated(state, scores[:60], scores[:60] + 0.5) is None
    assert "Too few of these images come near" in capsys.readouterr().err
