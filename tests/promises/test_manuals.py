"""What the manual of a release showed keeps working."""

import shutil
from pathlib import Path

import pytest
from manual import blocks, enter_small_world, follow

import demur
from demur.scores.registry import DETECTORS, SCORES

NEWEST_FIRST = [Path(__file__).parent / f"manuals/{name}.txt" for name in ("7daa854", "0152947")]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_examples_of_every_release(run, weights, tmp_path, monkeypatch, request):
    enter_small_world(tmp_path, monkeypatch, weights)
    added = (
        (SCORES, "nearest-mean"),
        (DETECTORS, "nearest-mean"),
        (demur.TERMS, "smoothed"),
        (demur.RECIPES, "smoothed"),
    )
    request.addfinalizer(lambda: [registry.pop(name, None) for registry, name in added])
    done = []  # an example that two releases share runs once
    for release in NEWEST_FIRST:
        for page in release.read_text().split("\n## "):
            shutil.rmtree("sorted", ignore_errors=True)  # two pages sort into that folder
            examples = [example for example in blocks(page) if example not in done]
            replies = follow(examples, run)
            assert all(reply["predictions"][0]["error"] is None for reply in replies)
            done += examples
    assert "batteries" in demur.load("taught.demur").classes

    for _, text in {one for release in NEWEST_FIRST for one in blocks(release.read_text(), "toml")}:
        Path("mine.toml").write_text(text)
        sets = {"cifar10": "trashnet", "cifar100": "flowers", "svhn": "good"}
        result = demur.reproduce("mine.toml", "runs", data=sets, seeds=1, epochs=1, width=0.02)
        assert "nearest-mean" in result["markdown"] and not result["missing"]
