"""The manual's commands and code, run as they are printed, on small data."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import chequered, photo, tinted, write_classes, write_images, write_parts

import demur
from demur.networks.backbones import pretrained
from demur.scores.registry import SCORES
from demur.training.recipes import RECIPES

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.fixture
def small_trashnet(tmp_path, monkeypatch, weights):
    classes = ("cardboard", "glass", "metal", "paper", "plastic", "trash")
    write_classes(tmp_path / "trashnet/train", 15, classes, side=40)
    write_classes(tmp_path / "trashnet/test", 10, classes, side=40, seed=1)
    write_images(tmp_path / "flowers/daisy", chequered(10))
    write_classes(tmp_path / "month", 5, classes, side=40, seed=2)
    write_images(tmp_path / "month/batteries", chequered(25, seed=2))
    write_parts(tmp_path / "parts")
    photo().save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pretrained, "DEFAULT", str(weights))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.usefixtures("small_trashnet")
def test_the_walk(run, request):
    for language, text in blocks("guide.md") + blocks("deployment.md"):
        if language == "python":
            exec(text, {})
            continue
        for line in text.splitlines():
            program, *arguments = shlex.split(line)
            if arguments[0] == "serve":
                command = [sys.executable, "-m", "demur", *arguments, "--port", "0"]
                server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
                request.addfinalizer(server.kill)
                address = next(
                    m[0] for row in server.stderr if (m := re.search(r"127[.\d]+:\d+", row))
                )
            elif program in ("cp", "mv"):
                subprocess.run([program, *arguments], check=True)
            elif program == "curl":
                command = shlex.split(line.replace("127.0.0.1:8000", address))
                reply = subprocess.check_output([*command, "--noproxy", "*"], timeout=60)
            else:
                code, _, err = run(*arguments)
                assert code == 0, f"{line}\n{err}"
    (served,) = json.loads(reply)["predictions"]
    assert served == pytest.approx(
        demur.load("trash.demur").predict("photo.jpg")[0].as_dict(), abs=0.01
    )
    made = {"audit.html", "report.html", "site.demur", "trash.onnx", "wrapped.demur"}
    assert "batteries" in demur.load("taught.demur").classes and any(Path("maps").iterdir())
    assert made <= {path.name for path in Path().iterdir()}


@pytest.mark.usefixtures("small_trashnet")
def test_the_scikit_learn_example():
    names = {}
    exec(blocks("python.md")[0][1], names)
    assert demur.load("trash.demur").classes == sorted(set(names["labels"]))


def test_the_example_of_a_training_method(request):
    request.addfinalizer(lambda: (demur.TERMS.pop("smoothed"), RECIPES.pop("smoothed")))
    exec(blocks("papers.md")[-1][1], {})
    model = demur.train(tinted(20), recipe="smoothed", width=0.02, epochs=1, quiet=True)
    assert model.info()["recipe"] == "smoothed"


def test_the_puzzle_shuffle_example():
    names = {}
    exec(next(text for language, text in blocks("training.md") if language == "python"), names)
    assert names["soft_labels"].shape == (8, 10)


def test_the_manual_lists_every_score_recipe_and_experiment():
    from demur.research.catalogue import shipped

    experiments = [experiment.name for experiment in shipped()]
    for page, names in (
        ("scores.md", SCORES),
        ("training.md", RECIPES),
        ("papers.md", experiments),
    ):
        assert [name for name in names if f"`{name}`" not in (DOCS / page).read_text()] == []


def test_the_demo(run, tmp_path):
    code, out, _ = run("demo", "-o", tmp_path)
    assert code == 0 and "7, 8 and 9" in out
    figures = demur.evaluate(tmp_path / "model.demur", tmp_path / "known", tmp_path / "unknown")
    assert figures["accuracy"] > 0.95 and figures["unknown"]["unknown"]["auroc"] > 0.9
    assert demur.load(tmp_path / "model.demur").info()["options"]["flips"] is False


def test_the_papers_findings_are_those_of_the_committed_results():
    script = runpy.run_path(str(DOCS.parent / "benchmarks/papers_page.py"))
    for path, text in script["pages"]().items():
        assert path.read_text() == text
