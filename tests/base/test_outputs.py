"""No output replaces an input, another output, or a file of another kind."""

import os
import shutil
import stat
from pathlib import Path

import pytest
from support import write_classes

import demur
from demur import DemurError
from demur.base.file_kinds import Kind, kind_of
from demur.base.outputs import check_outputs

STORED = Path(__file__).parents[1] / "model/stored"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def desk(tmp_path, monkeypatch, model_file):
    monkeypatch.chdir(tmp_path)
    images = sorted(write_classes(Path("data"), 20, seed=9).glob("*/*"))
    Path("labels.csv").write_text(
        "path,label\n" + "".join(f"{p},{p.parent.name}\n" for p in images)
    )
    shutil.make_archive("data", "zip", "data")
    shutil.copy(model_file, "m.demur")
    Path("link.demur").symlink_to("m.demur")
    os.link("m.demur", "twin.demur")
    Path("empty.toml").touch()
    Path("config.json").write_text('{"architecture": "resnet18"}')
    Path("rows.jsonl").write_text('{"file_name": "a.png"}\n{"file_name": "b.png"}\n')
    Path("home.html").write_text("<!DOCTYPE html><title>Mine</title>")
    Path("known/train/0").mkdir(parents=True)
    shutil.copy("data/red/0.png", "known/train/0/0-0.png")


@pytest.mark.usefixtures("desk")
@pytest.mark.parametrize(
    "line",
    [
        "train labels.csv -o labels.csv",
        "train data.zip -o data/../data.zip",
        "train labels.csv -o data/red/0.png",
        "train data -o empty.toml --config empty.toml",
        "train data -o n.demur --log rows.jsonl",
        "train data -o n.demur --checkpoint m.demur",
        "train data -o n.demur --log n.demur.checkpoint",
        "train data -o both --report ./both",
        "train data -o both --tensorboard both/board",
        "audit data --json same --report same",
        "info m.demur --json link.demur",
        "evaluate m.demur --known data --json config.json",
        "evaluate m.demur --known data --report home.html",
        "compare m.demur m.demur --known data --json m.demur",
        "predict m.demur data/red/1.png --report data/red/0.png",
        "review m.demur data --sort out --json out",
        "calibrate m.demur data -o m.demur",
        "calibrate m.demur data -o link.demur",
        "calibrate m.demur data -o twin.demur",
        "share m.demur -o link.demur",
        "export m.demur -o link.demur",
        "reproduce headline --json config.json",
        "demo -o .",
    ],
)
def test_the_command_is_refused_and_every_file_stays(run, line):
    before = contents()
    code, _, err = run(*line.split())
    assert code == 2 and "Cannot write" in err
    assert contents() == before


@pytest.mark.usefixtures("desk")
def test_python_is_guarded_too(model):
    before = contents()
    with pytest.raises(DemurError, match="is not a demur model"):
        model.save("labels.csv")
    with pytest.raises(DemurError, match="is a demur model"):
        demur.evaluate(model, "data", report="m.demur")
    assert contents() == before


@pytest.mark.usefixtures("desk")
def test_an_earlier_output_is_replaced_and_keeps_its_mode(run, model):
    for line in (
        "info m.demur --json out.json",
        "evaluate m.demur --known data --json out.json --report out.html",
        "review m.demur data --json out.json --report out.html",
        "compare m.demur m.demur --known data --json out.json",
        "info m.demur --json out.json",
    ):
        assert run(*line.split())[0] == 0
    Path("cut.demur").write_bytes(Path("m.demur").read_bytes()[:500])
    for name in ("cut.demur", "empty.toml"):
        Path(name).chmod(0o640)
        model.save(name)
        assert stat.S_IMODE(Path(name).stat().st_mode) == 0o640
        assert demur.load(name).classes == model.classes


def test_the_files_of_every_release_are_known():
    for path in (*STORED.glob("*.demur"), *STORED.glob("*.onnx")):
        kind = Kind.CHECKPOINT if "checkpoint" in path.name else Kind.MODEL
        assert kind_of(path) == (Kind.EXPORT if path.suffix == ".onnx" else kind), path


def test_a_log_replaces_a_log(tmp_path):
    (log := tmp_path / "log").write_text('{"stage": 1, "epoch": 1}\n{"stage": 1, "epoch": 2}\n')
    check_outputs(log=log)
    with pytest.raises(DemurError, match="is a demur training log"):
        check_outputs(figures=log)
