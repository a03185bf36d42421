"""Programs written against a release keep working. Each JSON file here is one release's surface."""

import json
from pathlib import Path

import numpy as np
import pytest
import surface
from support import TINY_FLAGS, tinted

import demur
from demur.training import losses, recipes

HERE = Path(__file__).parent
RELEASES = {path.stem: json.loads(path.read_text()) for path in HERE.glob("*.json")}


@pytest.mark.parametrize("release", RELEASES)
def test_every_name_command_flag_and_route_remains(release):
    now = surface.names(demur.load(HERE.parent / "model/stored/v1-scratch.demur"))
    for kind, listed in RELEASES[release]["names"].items():
        assert set(listed.split()) - set(now[kind].split()) == set(), kind


@pytest.mark.parametrize("release", RELEASES)
def test_every_call_still_binds(release):
    now = surface.signatures()
    for name, before in RELEASES[release]["signatures"].items():
        by_position = before.partition("*")[0].replace("!", "").split()
        assert now[name].replace("!", "").split()[: len(by_position)] == by_position, name
        assert set(before.replace("!", "").split()) <= set(now[name].replace("!", "").split()), name
        assert {one for one in now[name].split() if "!" in one} <= set(before.split()), name


PLUGIN = """
from torch.nn.functional import cross_entropy

from demur import RECIPES, TERMS, Key, Recipe, Stage, Term


def next_class(views, targets):
    return cross_entropy(views[0].logits, (targets.labels + 1) % 3)


TERMS["next-class"] = Term(lambda count: [Key("weak")], next_class)
stage = Stage({"next-class": 1.0}, RECIPES["scratch"].stages[0].optimiser, 5, 16)
RECIPES["contrary"] = Recipe((stage,), "shallow", "msp")
"""


def test_a_plugin_adds_a_loss_term_and_a_recipe(run, tmp_path, request):
    request.addfinalizer(lambda: (losses.TERMS.pop("next-class"), recipes.RECIPES.pop("contrary")))
    images, labels = tinted(40)
    data, plugin, path = tmp_path / "d.npz", tmp_path / "mine.py", tmp_path / "m.demur"
    np.savez(data, images=images, labels=labels)
    plugin.write_text(PLUGIN)
    flags = [*TINY_FLAGS, "--recipe", "contrary", "--epochs", "6"]
    assert run("--plugin", plugin, "train", data, "-o", path, *flags)[0] == 0
    assert np.mean(demur.load(path).predict_proba(images).argmax(1) == (labels + 1) % 3) > 0.9
