"""Tables, data and plugins as a researcher brings them."""

import shutil
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from support import chequered, tinted, write_classes, write_images

import demur
from demur.augment.puzzle_shuffle import PuzzleShuffle
from demur.datasets.dataset import Dataset
from demur.datasets.options import DEFAULTS
from demur.research import runs
from demur.research.code_key import code_key
from demur.research.roles import Roles

BASE = 'known = "cifar10", unknown = "svhn", recipe = "scratch", width = 0.05, batch_size = 32'
BOUND = {"cifar10:train": tinted(60), "cifar10:test": tinted(40, seed=1), "svhn": chequered(20)}
CLAIM = 'claims = [{ text = "", ahead = { score = "energy" }, behind = { score = "msp" } }]\n'
SCORES = 'rows = [{ score = "energy" }, { score = "msp" }]\n'


@pytest.fixture(scope="module")
def reproduce(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")

    def run(text, data=BOUND, **options):
        (folder / "t.toml").write_text(text)
        return demur.reproduce(folder / "t.toml", folder, data=data, seeds=1, **options)

    return run


def means(result):
    return [cell["mean"] for row in result["tables"][0]["rows"] for cell in row["cells"]]


def test_a_substitutes_groups_stay_on_one_side():
    images, labels = tinted(40)
    grouped = Dataset.of("parts", images, labels, groups=[f"{row // 4}" for row in range(120)])
    roles = Roles({"cifar10": grouped}, DEFAULTS, None)
    train, test = (roles.open("cifar10", split, True) for split in ("train", "test"))
    assert (len(train), len(test)) == (84, 36) and set(train.groups).isdisjoint(test.groups)


def test_known_images_give_the_same_figures_as_files_and_as_arrays(tmp_path):
    (table := tmp_path / "t.toml").write_text(f'notes = ["n"]\nbase = {{ {BASE}, epochs = 1 }}')
    other = {"svhn": np.random.default_rng(0).integers(0, 256, (20, 40, 40, 3), np.uint8)}
    images, labels = BOUND["cifar10:train"]
    paths = write_images(tmp_path / "known", images)
    scores = []
    for name, known in (("a", images), ("b", [paths / f"{row}.png" for row in range(len(images))])):
        data = BOUND | other | {"cifar10:train": (known, labels)}
        result = demur.reproduce(table, tmp_path / name, data=data, seeds=1)
        scores.append(
            sorted(np.load(one)["score"].sum() for one in tmp_path.glob(f"{name}/**/*.npz"))
        )
        assert result["notes"][0] == "n"
    assert len(scores[0]) == 2 and scores[0] == pytest.approx(scores[1], rel=1e-5)


def test_folders_called_test_are_told_apart(tmp_path):
    bound = {"svhn": tmp_path / "hands/test", "isun": tmp_path / "aerial/test"}
    assert list(map(Roles(bound, DEFAULTS, None).name, bound)) == ["hands/test", "aerial/test"]


@pytest.mark.parametrize(("recipe", "mirrors"), [("plain", True), ("scratch", False)])
def test_the_papers_tiles_are_mirrored_even_where_images_are_not(monkeypatch, recipe, mirrors):
    seen, shuffle = set(), PuzzleShuffle._turn_and_flip
    monkeypatch.setattr(
        PuzzleShuffle,
        "_turn_and_flip",
        lambda own, tiles: seen.add(own.flips) or shuffle(own, tiles),
    )
    options = {"backbone": "shallow", "width": 0.05, "epochs": 1, "puzzle": 1, "flips": False}
    demur.train(tinted(60), recipe=recipe, **options)
    assert seen == {mirrors}


def test_test_images_that_are_trained_on_are_counted_or_empty_the_cell(reproduce):
    result = reproduce(f'base = {{ {BASE}, epochs = 1, outliers = "svhn" }}')
    assert means(result) == [None] and "20 of 20 test images" in result["missing"][0]
    seen = np.concatenate([BOUND["svhn"], BOUND["cifar10:train"][0][:3]])
    result = reproduce(f"base = {{ {BASE}, epochs = 4 }}", BOUND | {"svhn": seen})
    assert None not in means(result) and "3 of 23 test images" in result["notes"][0]


def test_the_commands_data_options_reach_the_substitutes(tmp_path):
    files = sorted(write_classes(tmp_path / "photos", 30, list("abcd")).glob("*/*"))
    rows = [f"{file},{file.parent.name},{file.parent.name < 'c'}" for file in files]
    (tmp_path / "all.csv").write_text("\n".join(["path,label,coarse", *rows]))
    (tmp_path / "t.toml").write_text(f'base = {{ {BASE}, epochs = 1, metric = "accuracy" }}')
    options = {"data": {"cifar10": tmp_path / "all.csv"}, "label_column": "coarse"}
    demur.reproduce(tmp_path / "t.toml", tmp_path, seeds=1, **options)
    assert demur.load(next(tmp_path.glob("runs/*/model.demur"))).classes == ["False", "True"]


@pytest.mark.usefixtures("own_registries")
def test_a_score_that_is_no_number_gets_no_figure(reproduce):
    class Broken(demur.Detector):
        def forward(self, outputs):
            return (outputs.logits[:, 0] - outputs.logits[:, 1]).sqrt()

    demur.register_score("broken", Broken)
    result = reproduce(
        f"base = {{ {BASE}, epochs = 4 }}\n{SCORES}{CLAIM}".replace("energy", "broken")
    )
    assert [one is None for one in means(result)] == [True, False]
    assert result["claims"][0]["verdict"] == "not checked" and "'broken'" in result["missing"][0]


def test_each_panel_has_its_own_schedule_and_a_recipe_its_usual_one(reproduce):
    panels = '[[panel]]\nbase = { epochs = 4, metric = "ece" }\n[[panel]]\nbase = { epochs = 50 }'
    for more, declared in ((panels, 50), ("", 100)):
        result = reproduce(f"base = {{ {BASE} }}\n{SCORES}{CLAIM}{more}", epochs=4)
        assert result["claims"][0]["reason"] == f"scratch ran 4 of its {declared} epochs"


def test_csi_is_held_to_the_epochs_that_its_table_gives_it(reproduce):
    base = BASE.replace("scratch", "csi")
    result = reproduce(f'base = {{ {base}, backbone = "shallow", epochs = 1, metric = "ece" }}')
    (network,) = result["tables"][0]["rows"][0]["cells"][0]["networks"]
    assert network["epochs"] == network["declared_epochs"] == 1


def test_cost_is_relative_to_a_run_without_the_rows_method(reproduce, monkeypatch):
    monkeypatch.setattr(
        "demur.research.measuring._seconds", lambda run: 1 + 2 * ("augment" in run.options)
    )
    base = f'{BASE.replace("scratch", "plain")}, backbone = "shallow", epochs = 1, metric = "cost"'
    assert means(reproduce(f'base = {{ {base} }}\nrows = [{{}}, {{ augment = "augmix" }}]')) == [
        1,
        3,
    ]


def test_a_mean_leaves_out_earlier_means(reproduce):
    columns = '[{ metric = "accuracy" }, { mean = true }, { metric = "ece" }, { mean = true }]'
    result = reproduce(
        f"base = {{ {BASE}, epochs = 4 }}\ncolumns = {columns}\nrows = [{{ label = 1 }}]"
    )
    accuracy, first, ece, second = means(result)
    assert (first, second) == pytest.approx((accuracy, (accuracy + ece) / 2))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("row = [{}]", "rows"),
        ("[[panel]]\nepochs = 2", "epochs"),
        ("rows = [{ seed = 2 }]", "cannot set seed"),
        ('rows = [{ label_column = "coarse" }]', "cannot set label_column"),
        ('rows = [{ unknown = "cifar10/only:apple" }]', "names no set"),
        ('rows = [{ unknown = "domainnet/cartoon:a" }]', "names no set"),
        ('rows = [{ unknown = "domainnet" }]', "Name a domain"),
        ('rows = [{ score = "probe", metric = "oscr" }]', "no OSCR"),
        ('claims = [{ text = "", ahead = "energy", behind = {} }]', "tables of settings"),
        ("columns = [{}, {}]\nrows = [{ paper = 86.7 }]", "one figure for each cell"),
    ],
)
def test_a_slip_in_a_table_is_named(reproduce, text, cause):
    with pytest.raises(demur.DemurError, match=cause):
        reproduce(f"base = {{ {BASE} }}\n{text}")


def test_only_domainnets_own_domains_get_a_stand_in(tmp_path):
    for domain in ("photo", "sketch"):
        write_classes(tmp_path / domain, 2, list("ab"))
    roles = Roles({"domainnet": tmp_path}, DEFAULTS, None)
    assert roles.name("domainnet/quickdraw:A") == "sketch-A"
    with pytest.raises(demur.DemurError, match="skech"):
        roles.open("domainnet/skech:A", "test")


@pytest.mark.usefixtures("own_registries")
def test_a_run_is_keyed_by_added_terms_weights_and_groups(tmp_path, weights, other_weights):
    known, backbone = Dataset.of("tints", *tinted(4)), shutil.copytree(weights, tmp_path / "w")

    def folder(data=known):
        return (
            runs.Runs(tmp_path).run(data, known, {"recipe": "plain", "backbone": backbone}).folder
        )

    found = [folder(), folder(replace(known, groups=np.array(list("aabbccddeeff"), object)))]
    assert folder() == found[0]
    demur.TERMS["outliers"] = replace(demur.TERMS["outliers"], compute=lambda views, targets: 0)
    found.append(folder())
    shutil.copy(other_weights / "model.safetensors", backbone)
    assert len({*found, folder()}) == 4


@dataclass(slots=True)
class Settings:
    strength: float


@pytest.mark.parametrize(
    "make", [Settings, slice, range, lambda one: (torch.float16, torch.float32)[one]]
)
def test_any_kind_of_constant_is_part_of_a_plugins_key(make):
    assert code_key(make(0)) == code_key(make(0)) != code_key(make(1))


@pytest.mark.usefixtures("own_registries")
def test_an_unknown_view_is_refused():
    demur.TERMS["mine"] = replace(demur.TERMS["outliers"], views=lambda _: [demur.Key("Strong")])
    with pytest.raises(demur.DemurError, match="strong"):
        demur.train(tinted(20), recipe="scratch", losses=["mine"], width=0.05, epochs=1)


def test_a_plugin_imports_the_modules_beside_it(run, model_file, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside_a_plugin.py").write_text("print('imported')")
    (tmp_path / "mine.py").write_text("import beside_a_plugin")
    code, out, _ = run("--plugin", tmp_path / "mine.py", "info", model_file)
    assert code == 0 and out.startswith("imported")
