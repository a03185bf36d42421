import base64
import io
import json
import logging
import pickle
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from serving import post, serving
from support import chequered, encoded, in_process, overlapping, scores_of, tiles, tinted

import demur
from demur import DemurError
from demur.base.outputs import check_outputs
from demur.formats import onnx_export, onnx_int8
from demur.runtime import cores
from demur.runtime.onnx_runtime import import_onnxruntime

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/model/stored"
IMAGES = np.concatenate([overlapping(10, seed=7)[0], chequered(5)])
# Some of the operators that onnx-tensorrt's documents list for TensorRT 10.
IN_TENSORRT = """
Abs Add And ArgMax AveragePool BatchNormalization Cast Ceil Clip Concat Conv DequantizeLinear
Div Equal Erf Exp Expand Floor Gather GatherElements GatherND Gelu Gemm Greater GreaterOrEqual
Identity If Constant LayerNormalization Less LessOrEqual Log MatMul
Max MaxPool Min Mul Neg Not Or Pad Pow QuantizeLinear Range Reciprocal
ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Scan
Shape Slice Softmax Split Sqrt Squeeze Sub TopK Transpose Unsqueeze Where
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


def assert_runs_elsewhere(path, pixels, tolerance, share=1):
    """In OpenVINO, and with none but TensorRT's operators."""
    # Without this package, OpenVINO has nothing to report its use with.
    sys.modules["openvino_telemetry"] = None
    import openvino

    nodes = list(onnx.load(path).graph.node)
    nodes += [inner for node in nodes for one in node.attribute for inner in one.g.node]
    assert {node.op_type for node in nodes} <= set(IN_TENSORRT.split())
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    expected = demur.load(path)._decider()(pixels)
    for count in (1, 2, 5, len(pixels)):  # each call needs more memory than the one before
        first, found = compiled(pixels[:count]), compiled(pixels[:count])
        assert np.array_equal(first["score"], found["score"])
    assert np.mean(np.abs(found["score"] - expected.score) <= tolerance) >= share
    assert np.mean(found["unknown"] == expected.unknown) > 0.9
    assert passes_its_checks(path, compiled)
    assert not passes_its_checks(path, lambda images: compiled(images[..., ::-1].copy()))


def passes_its_checks(path, port):
    beside = json.loads(Path(f"{path}.json").read_text())
    assert beside["classes"] == demur.load(path).classes
    check_outputs(checks=f"{path}.json")
    for check in beside["checks"]:
        found = port(np.array(Image.open(io.BytesIO(base64.b64decode(check["png"]))))[None])
        for name, tolerance in beside["tolerance"].items():
            if not np.allclose(found[name][0], check[name], rtol=0, atol=tolerance):
                return False
    return True


def test_the_graph_runs_in_openvino(exported):
    pixels = np.stack(list(map(demur.load(exported).preprocess, IMAGES)))
    assert_runs_elsewhere(exported, pixels, 5e-3)


@pytest.mark.parametrize("int8", [False, True])
def test_a_wide_transformer_runs_in_openvino(photos, wide_weights, int8, tmp_path):
    model, path = demur.train(photos, backbone=wide_weights), tmp_path / "m.onnx"
    tolerance = model.export(path, int8=int8).get("score_tolerance", 5e-3)
    pixels = np.stack(list(map(model.preprocess, tinted(20, seed=9)[0])))
    assert_runs_elsewhere(path, pixels, tolerance, share=0.95)


@pytest.mark.parametrize("int8", [False, True])
def test_tiles_pass_through_the_backbone_one_by_one(weights, int8, tmp_path):
    def parts(count, seed):
        return tiles(count, seed, None, (96, 128)).repeat(2, 1).repeat(2, 2)

    model, path = demur.train(parts(20, 0), backbone=weights, one_class=True), tmp_path / "m.onnx"
    tolerance = model.export(path, parts(16, 1), int8).get("score_tolerance", 5e-3)
    graph = onnx.load(path).graph
    (loop,) = [node for node in graph.node if node.op_type == "Scan"]
    inner = [node.op_type for one in loop.attribute for node in one.g.node]
    assert inner.count("Softmax") == len(model.state.networks[0].backbone.model.blocks)
    onnx.checker.check_model(path)
    assert_runs_elsewhere(path, np.stack(list(map(model.preprocess, parts(20, 2)))), tolerance, 0.9)


@pytest.mark.parametrize("kind", ["model_file", "frozen_file", "one_class_file"])
def test_eight_bits_keep_the_rate_and_one_answer_for_one_image(kind, request, run, tmp_path):
    file, path = request.getfixturevalue(kind), tmp_path / "m.onnx"
    code, out, err = run("export", file, "-o", path, "--int8")
    assert code == 0 and "8 bits change" in out, err
    model, light = demur.load(file), demur.load(path)
    known = tiles(150, seed=9) if kind == "one_class_file" else tinted(50, seed=9)[0]
    pixels = np.stack(list(map(light.preprocess, [*known, *chequered(10)])))
    before, after = model._decider()(pixels), light._decider()(pixels)
    assert np.mean(before.unknown != after.unknown) < 0.06 and after.unknown[-10:].all()
    alone = [light._decider()(pixels[row : row + 1]).score[0] for row in (0, 70, 155)]
    assert alone == pytest.approx(after.score[[0, 70, 155]], abs=1e-3, rel=1e-4)
    assert any(one.data_type == onnx.TensorProto.INT8 for one in onnx.load(path).graph.initializer)
    tolerance = light.info()["export"]["score_tolerance"]
    assert_runs_elsewhere(path, pixels[:-10], tolerance, share=0.95)
    wrong_port = light._decider()(255 - pixels).score
    assert np.mean(np.abs(wrong_port - after.score) <= tolerance) < 0.8


def test_eight_bits_serve_a_graph_that_passes_the_blocks_twice(photos, weights, tmp_path):
    model = demur.train(photos, backbone=weights, score="augment-entropy", heat_maps=True)
    model.export(tmp_path / "m.onnx", int8=True)
    found = demur.load(tmp_path / "m.onnx").predict(IMAGES)
    assert scores_of(found) == pytest.approx(scores_of(model.predict(IMAGES)), abs=0.05)


def test_a_score_of_a_transformers_layers_is_refused_in_eight_bits(photos, weights, tmp_path):
    model = demur.train(photos, backbone=weights, score="mahalanobis-layers")
    with pytest.raises(DemurError, match="reads the transformer's layers in float32"):
        model.export(tmp_path / "m.onnx", int8=True)


@pytest.mark.parametrize(("images_at_once", "calls", "threads"), [(0, 1, 8), (3, 3, 2), (9, 8, 1)])
def test_large_images_share_the_cores_in_fewer_calls(
    exported, images_at_once, calls, threads, monkeypatch
):
    usual = demur.load(exported)
    pixels = images_at_once * usual.preprocess.height * usual.preprocess.width
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.setattr("demur.runtime.exported._PIXELS_AT_ONCE", pixels)
    light = demur.load(exported, device="cpu")
    options = light._session.get_session_options()
    assert (light._calls, options.intra_op_num_threads) == (calls, threads)
    assert_same_rows(light.predict(IMAGES), usual.predict(IMAGES))


def test_the_threshold_follows_the_scores_but_falls_only_on_evidence_near_it(frozen_file):
    state = demur.load(frozen_file).state
    scores = np.sort(state.calibration.scores.numpy()).repeat(15)
    far_below = scores[: len(scores) // 3]
    assert onnx_int8.recalibrated(state, scores, scores + 1e-4) is None
    for seen, shift in ((scores, 2), (scores, -2), (far_below, 2)):
        moved = onnx_int8.recalibrated(state, seen, seen + shift)
        assert moved.threshold == pytest.approx(state.threshold + shift, abs=0.3)
    assert onnx_int8.recalibrated(state, far_below, far_below - 2) is None


def test_eight_bits_that_change_many_verdicts_write_nothing(model, tmp_path, monkeypatch):
    right = onnx_export._verdicts_of

    def shuffled(*arguments):
        found = right(*arguments)
        return found.changed(probabilities=np.roll(found.probabilities, 1, axis=1))

    monkeypatch.setattr(onnx_export, "_verdicts_of", shuffled)
    monkeypatch.setattr(logging.root, "handlers", [])
    with pytest.raises(DemurError, match="no file was written"):
        model.export(tmp_path / "m.onnx", tinted(20, seed=9)[0], int8=True)
    assert list(tmp_path.iterdir()) == [] and logging.root.handlers == []


def test_an_export_names_no_file_or_folder(photos, weights, tmp_path):
    demur.train(photos, backbone=weights, pictures=True, quiet=True).export(tmp_path / "m.onnx")
    content = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    for private in (photos.parent.name, weights.name, str(ROOT), "site-packages", ".png", "JFIF"):
        assert private.encode() not in content


def test_a_pickled_export_needs_no_file(exported, tmp_path):
    light = demur.load(path := shutil.copy(exported, tmp_path))
    pickled = pickle.dumps(light)
    Path(path).unlink()
    again = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert again.predict(IMAGES) == light.predict(IMAGES)
    with pytest.raises(DemurError, match="changed or gone"):
        pickle.dumps(light)


def test_heat_maps_are_computed_only_on_request(exported):
    runtime = import_onnxruntime()
    session, light = runtime.InferenceSession(exported), demur.load(exported)
    pixels = np.stack(list(map(light.preprocess, IMAGES[:2])))
    assert [one.name for one in session.get_inputs()] == ["images"]
    assert session.run(["heat_map"], {"images": pixels})[0].shape == (2, 4, 4)
    computed = []

    class Watched:
        def run(self, names, inputs):
            computed.append(session.run(["heat_map"], inputs)[0].any())
            return session.run(names, inputs)

    light._session = Watched()
    light.predict(pixels)
    light.heat_maps(pixels)
    assert computed == [False, True]


def test_cuda_never_falls_to_the_cpu(exported, monkeypatch):
    runtime, on_cpu = import_onnxruntime(), demur.load(exported)._session
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(runtime, "InferenceSession", lambda *arguments, **keywords: on_cpu)
    with pytest.raises(DemurError, match="cannot use cuda"):
        demur.load(exported, device="cuda")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_threads_keep_to_a_containers_limit(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda process: range(16), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert cores.usable_cores() == expected


def test_telemetry_is_off_before_the_runtime_is_imported(exported):
    script = """
import os, sys

def watch(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

os.environ.pop("ORT_DISABLE_TELEMETRY", None)
sys.addaudithook(watch)
import demur
demur.load(sys.argv[1])
"""
    assert in_process("-c", script, exported).stdout == "1\n"
