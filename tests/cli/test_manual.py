"""The manual's commands and code, run as they are printed, on small data."""

import runpy
import shutil
import time
from pathlib import Path

import manual
import pytest
from support import tinted

import demur
from demur.base import environment
from demur.scores.registry import SCORES
from demur.server import labelling
from demur.training.recipes import RECIPES

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    return manual.blocks((DOCS / page).read_text())


@pytest.fixture
def small_trashnet(tmp_path, monkeypatch, weights):
    manual.enter_small_world(tmp_path, monkeypatch, weights)


def label_by_folder(session, *_):
    """In place of the page, which tests/server/test_labelling.py walks through."""
    for number, image in enumerate(session.images):
        session.give([number], image.parent.name)
    session.save()
    while session.state()["busy"]:
        time.sleep(0.05)
    session.close()
    assert set(demur.load(session.goal.output).classes) == set(session.labels.classes)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.usefixtures("small_trashnet")
def test_the_walk(run, monkeypatch):
    shutil.copytree("trashnet/train", "unsorted")
    monkeypatch.setattr(labelling, "run", label_by_folder)
    pages = "guide.md", "one-class.md", "deployment.md"
    *_, reply = manual.follow([one for page in pages for one in blocks(page)], run)
    (served,) = reply["predictions"]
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


@pytest.mark.usefixtures("small_trashnet")
def test_the_example_of_labelling_in_rounds():
    shutil.copytree("trashnet/train", "unsorted")
    names = {"ask": lambda path: path.parent.name}
    exec(next(text for language, text in blocks("labelling.md") if language == "python"), names)
    assert len(names["known"]) == 40 and len(names["model"].classes) == 6


def test_the_example_of_a_training_method(request):
    request.addfinalizer(lambda: (demur.TERMS.pop("smoothed"), RECIPES.pop("smoothed")))
    exec(blocks("extending.md")[-1][1], {})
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


def test_the_manual_lists_every_environment_variable():
    page = (DOCS / "python.md").read_text()
    assert [name for name in environment.VARIABLES if f"`{name}`" not in page] == []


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
