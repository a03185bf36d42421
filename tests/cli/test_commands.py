import csv
import inspect
import io
import json
import re
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import TINY_FLAGS, chequered, in_process, write_classes

import demur

FIELDS = ["path", "label", "best_guess", "confidence", "score", "p_value", "unknown", "error"]


def test_help_imports_nothing_heavy():
    result = in_process("-X", "importtime", "-m", "demur", "train", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--false-alarm" in result.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "PIL", "sklearn", "fastapi"}


@pytest.mark.skipif(sys.platform != "linux", reason="torch has another OpenMP elsewhere")
@pytest.mark.parametrize(
    ("asked", "spins"),
    [({}, 1000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_idle_threads_soon_sleep_unless_the_user_has_chosen(asked, spins, monkeypatch, tmp_path):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "plugin.py").write_text("import torch")
    command = "-m", "demur", "--plugin", tmp_path / "plugin.py", "reproduce"
    result = in_process(*command, env={"OMP_DISPLAY_ENV": "verbose", **asked})
    assert f"GOMP_SPINCOUNT = '{spins}'" in result.stderr


def test_train_names_what_it_skipped_chose_and_got(run, tmp_path):
    (write_classes(tmp_path / "d", 20) / "red/bad.jpg").write_text("<html>")
    (tmp_path / "c.toml").write_text("false-alarm = 0.1\nepochs = 50\n")
    model = tmp_path / "new/m.demur"
    code, out, err = run(
        "train", tmp_path / "d", "-o", model, "--config", tmp_path / "c.toml", *TINY_FLAGS
    )
    assert code == 1
    assert "bad.jpg: it is a web page" in err and "Skipped 1 unreadable of the 61" in err
    assert all(
        part in out for part in ("2 epochs", "Accuracy", "ECE", "10% of known images", "Checked on")
    )
    assert run("info", model, "--json", tmp_path / "i.json")[0] == 0
    assert json.loads((tmp_path / "i.json").read_text())["images"]["skipped"] == 1


def test_names_stay_text_in_every_format(run, tmp_path, monkeypatch):
    names = ("=1+1", "[bold]x", "\x1b[31mred")
    monkeypatch.chdir(write_classes(tmp_path, 20, names))
    printed = run("train", ".", "-o", "m.demur", *TINY_FLAGS, "--epochs", "30", "--score", "energy")
    inputs = [f"{name}/0.png" for name in names] + ["gone.png"]
    (code, table, _), (_, text, _), (_, lines, _) = (
        run("predict", "m.demur", *inputs, "--format", form) for form in ("table", "csv", "jsonl")
    )
    assert code == 1
    assert "\x1b" not in table + text + printed[1] + printed[2]
    assert "[bold]x/0.png" in table and "[bold]x" in printed[1]
    rows = list(csv.DictReader(io.StringIO(text)))
    assert (list(rows[0]), rows[0]["path"], rows[0]["best_guess"]) == (
        FIELDS,
        "'=1+1/0.png",
        "'=1+1",
    )
    assert all(float(row["score"]) < 0 for row in rows[:3]), "negative numbers stay numbers"
    exact = [json.loads(line) for line in lines.splitlines()]
    assert [row["path"] for row in exact] == inputs and list(exact[0]) == FIELDS


def test_top_classes_come_last_and_only_when_asked_for(run, model_file, photos):
    inputs = [photos / "test/red/0.png", "gone.png", "--top", "2", "--format"]
    table, text, lines = (
        run("predict", model_file, *inputs, f)[1] for f in ("table", "csv", "jsonl")
    )
    first, gone = map(json.loads, lines.splitlines())
    assert list(first) == list(gone) == [*FIELDS, "top"] and gone["top"] is None
    assert next(iter(first["top"].items())) == ("red", first["confidence"])
    assert json.loads(next(csv.DictReader(io.StringIO(text)))["top"]) == first["top"]
    assert len(first["top"]) == 2 and "(red " in table


def test_evaluate_writes_the_documented_json(run, model_file, photos, others, tmp_path):
    shutil.copytree(others, tmp_path / "more")
    sets = ["--unknown", others, "--unknown", tmp_path / "more"]
    code, out, _ = run(
        "evaluate",
        model_file,
        "--known",
        photos,
        *sets,
        "--score",
        "msp",
        "--json",
        tmp_path / "e.json",
    )
    figures = json.loads((tmp_path / "e.json").read_text())
    assert code == 0 and f"accuracy {figures['accuracy']:.1%}" in out
    assert list(figures["unknown"]) == list(figures["scores"]["msp"]) == ["others", "more"]
    assert {"auroc", "aupr", "tnr_at_tpr95", "fpr_at_95", "caught"} <= figures["unknown"][
        "more"
    ].keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "nowhere", "-o", "m"], "no file or folder 'nowhere'"),
        (["train", "x", "-o", "m", "--epocs", "1"], "--epochs"),
        (["predict", "nowhere.demur", "a.png"], "Cannot read the model"),
        (["predict", "MODEL", "a.png", "--format", "json"], "Did you mean 'jsonl'"),
        (["predict", "MODEL", "a.png", "--false-alarm", "5"], "between 0 and 1"),
        (["export", "MODEL", "-o", "MODEL"], "Cannot write"),
        (["reproduce", "puzzle-tabel3"], "Did you mean 'puzzle-table3'"),
        (["reproduce", "headline", "--data", "cifar=x"], "Did you mean 'cifar10'"),
    ],
)
def test_a_wrong_call_exits_2_with_a_message(
    run, model_file, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    code, out, err = run(*(model_file if part == "MODEL" else part for part in arguments))
    assert (code, out) == (2, "")
    assert message in err


def test_a_reader_that_stops_early_is_no_error(model_file, tmp_path):
    np.savez(tmp_path / "many.npz", images=chequered(3000))
    command = [sys.executable, "-m", "demur", "predict", model_file, tmp_path / "many.npz"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as predict:
        assert predict.stdout.readline().startswith(b"label")
        predict.stdout.close()
        assert b"Error" not in predict.stderr.read()
        assert predict.wait(120) == 0


def test_the_encoding_reaches_every_command(run, tmp_path):
    folder, model = write_classes(tmp_path / "d", 20, ("ключ", "болт")), tmp_path / "m.demur"
    write_classes(tmp_path / "e", 20, ("ключ", "болт"), seed=1)
    for name in "de":
        rows = [f"{path},{path.parent.name}" for path in (tmp_path / name).glob("*/*")]
        (tmp_path / f"{name}.csv").write_bytes("\n".join(["path,label", *rows]).encode("koi8-r"))
    fresh, encoding = tmp_path / "e.csv", ("--encoding", "koi8-r")
    assert run("train", folder.with_suffix(".csv"), "-o", model, *TINY_FLAGS, *encoding)[0] == 0
    assert demur.load(model).classes == ["болт", "ключ"]
    assert run("predict", model, fresh, *encoding)[0] == 0
    assert run("evaluate", model, "--known", fresh, "--score", "knn", *encoding)[0] == 0
    assert run("calibrate", model, fresh, "-o", tmp_path / "n.demur", *encoding)[0] == 0


def test_a_port_in_use_is_named(run, model_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = run("serve", model_file, "--port", taken.getsockname()[1])
    assert code == 2 and "Cannot listen" in err


def test_help_has_the_everyday_options_first_and_each_option_once(run):
    out = run("train", "--help")[1]
    everyday = out.partition("How to read DATA")[0]
    assert "--false-alarm" in everyday and "--puzzle" not in everyday
    assert len(re.findall(r"^  -", everyday, re.MULTILINE)) <= 16
    for option in demur.TrainKwargs.__annotations__:
        assert out.count(f"\n  --{option.replace('_', '-')} ") == 1, option


@pytest.mark.parametrize("verb", ["train", "audit", "evaluate", "calibrate", "compare", "review"])
def test_a_verb_that_takes_data_takes_every_data_option(run, verb):
    out, arguments = run(verb, "--help")[1], inspect.signature(getattr(demur, verb)).parameters
    for option in demur.DataKwargs.__annotations__:
        assert f"--{option.replace('_', '-')}" in out and option in arguments


def test_a_large_phone_photo_is_not_called_an_attack(model_file, tmp_path):
    Image.new("L", (12_000, 9_000), 90).save(tmp_path / "large.jpg")
    result = in_process("-m", "demur", "predict", model_file, tmp_path / "large.jpg")
    assert result.returncode == 0 and "large.jpg" in result.stdout
    assert "Warning" not in result.stderr


def test_redirected_output_is_utf8_whatever_the_code_page():
    result = in_process("-m", "demur", "info", "猫", env={"PYTHONIOENCODING": "cp1252"})
    assert "猫" in result.stderr
