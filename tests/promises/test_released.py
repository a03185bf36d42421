"""Programs written against a release keep working. Each JSON file here is one release's surface."""

import json
from pathlib import Path

import numpy as np
import pytest
import surface
import torch
from support import TINY_FLAGS, tinted

import demur
from demur.datasets.streaming import Batch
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


def test_judge_and_answer_give_what_predict_does(model):
    pixels = tinted(2)[0]
    rows = model.predict(pixels)
    probabilities, score, p_value, unknown = model.judge()(torch.from_numpy(pixels))
    assert score.tolist() == [row.score for row in rows]
    assert (p_value.tolist(), unknown.shape) == ([row.p_value for row in rows], (6,))
    assert probabilities.shape == (6, 3)
    batch = Batch([row.path for row in rows], [None] * 6, pixels)
    assert model.answer(batch, model.judge()) == rows


PLUGIN = """
from torch.nn.functional import cross_entropy

from demur.networks.network import Heads
from demur.scores.detector import Setup
from demur.training.losses import TERMS, Term
from demur.training.recipes import MUON, RECIPES
from demur.training.stage import Recipe, Stage
from demur.training.views import Key


def next_class(views: list[Heads], targets):
    return cross_entropy(views[0].logits, (targets.labels + 1) % 3)


TERMS["next-class"] = Term(lambda count: [Key("weak")], next_class)
RECIPES["contrary"] = Recipe((Stage({"next-class": 1.0}, MUON, 5, 16),), "shallow", "msp")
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
