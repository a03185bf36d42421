import json
import runpy
import statistics
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import accuracy_score, roc_auc_score
from support import chequered, scores_of, tinted, write_classes

import demur
from demur.datasets.dataset import Dataset
from demur.datasets.options import DEFAULTS
from demur.datasets.readers.benchmarks import BENCHMARKS
from demur.fitting.planning import budget
from demur.metrics import detection
from demur.research import catalogue, code_key, measuring, runs, tables
from demur.research.claims import GROUPS
from demur.research.class_splits import five_splits
from demur.research.roles import Roles
from demur.research.scales import options_at, seconds_to_train

SHRUNK = {"backbone": "resnet18-cifar", "width": 0.02, "size": 16, "epochs": 1, "batch_size": 8}
SHRUNK |= {"seeds": 1, "quiet": True}
EXPERIMENTS = {experiment.name: experiment for experiment in catalogue.shipped()}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("domains")
    for seed, domain in enumerate(("cartoon", "photo", "sketch")):
        write_classes(root / domain, 14, list("abcd"), seed=seed)
    bound = dict.fromkeys(BENCHMARKS, Dataset.of("squares", chequered(12)))
    for seed, role in enumerate(("cifar10", "cifar100")):
        bound[role] = bound[f"openood-{role}"] = Dataset.of(
            f"tints{seed}", *tinted(6, 10, seed=seed)
        )
    return {**bound, "cub200": bound["cifar10"], "domainnet": root}


@pytest.fixture(scope="module")
def shared_runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


def cells(result):
    return [cell for table in result["tables"] for row in table["rows"] for cell in row["cells"]]


def test_every_table_and_figure_is_declared_with_the_papers_figures():
    for paper, figures in (("puzzle", 5), ("consistency", 3)):
        assert {f"{paper}-figure{number + 1}" for number in range(figures)} <= EXPERIMENTS.keys()
        for number in range(1, 10):
            for panel in EXPERIMENTS[f"{paper}-table{number}"].panels:
                last = len(panel.columns) - 1, len(panel.measures) - 1
                assert all(panel.paper(row, *last) is not None for row in panel.rows)
    table4 = EXPERIMENTS["puzzle-table4"].panels[0]
    assert [table4.paper(table4.rows[0], 3, measure) for measure in range(4)] == [
        85.7,
        38.6,
        88.8,
        46.4,
    ]


def check_against_kept_scores(result, data, folder, options):
    """Each accuracy and AUROC stands in its own cell, and is scikit-learn's."""
    roles, options = Roles(data, DEFAULTS, None), {k: v for k, v in options.items() if k != "seeds"}
    bench = measuring.Bench(roles, runs.Runs(folder / "runs"), options)
    declared = tables.settings_of(EXPERIMENTS[result["experiment"]].panels, roles)
    measured = [cell for cell in cells(result) if cell["networks"]]
    for settings, cell in zip(declared, measured, strict=True):
        metric, score = settings.get("metric", "auroc"), settings.get("score", "msp")
        if metric not in ("accuracy", "auroc") or score == "probe":
            continue
        sets, score = bench.sets_for(settings), score if metric == "auroc" else "msp"
        kept = bench.run_for(settings, 0).scores(
            {one: {score} for one in sets}, settings.get("views")
        )
        known, *others = (kept[one, score] for one in sets)
        shares = [
            roc_auc_score(
                np.repeat([0, 1], [len(known["score"]), len(other["score"])]),
                np.concatenate([known["score"], other["score"]]),
            )
            for other in others
        ] or [accuracy_score(known["labels"], known["logits"].argmax(axis=1))]
        assert cell["mean"] == pytest.approx(100 * np.mean(shares)), settings


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_runs(name, data, shared_runs, weights):
    options = {**SHRUNK, "similarity_backbone": str(weights)}
    result = demur.reproduce(name, shared_runs, data=data, **options)
    assert result["missing"] == []
    assert result["tables"] or result["figure"]
    assert all(claim["gap"] is not None for claim in result["claims"])
    assert {claim["verdict"] for claim in result["claims"]} <= {"not checked"}  # after one epoch
    if result["tables"]:
        check_against_kept_scores(result, data, shared_runs, options)
    if EXPERIMENTS[name].figure:
        assert np.asarray(Image.open(result["figure"]).convert("L")).std() > 5
    assert "not the paper's protocol" in result["markdown"]
    assert not any(
        title in result["markdown"] for title in ("CIFAR", "CUB", "DomainNet", "SVHN", "LSUN")
    )
    assert json.loads((shared_runs / f"{name}.json").read_text())["tables"] == result["tables"]


def test_a_cell_is_the_metric_of_its_models_predictions(tmp_path):
    (tmp_path / "t.toml").write_text(
        'base = { known = "cifar10", unknown = "svhn", recipe = "scratch" }\n'
        'columns = [{ metric = "auroc" }, { metric = "accuracy" }]'
    )
    known, unknown = tinted(20, seed=1), tinted(10, 6, seed=2)[0]
    bound = {"cifar10:train": tinted(30), "cifar10:test": known, "svhn": unknown}
    options = {"width": 0.05, "epochs": 3, "seeds": 1, "quiet": True}
    auroc, accuracy = cells(demur.reproduce(tmp_path / "t.toml", tmp_path, data=bound, **options))
    model = demur.load(next(tmp_path.glob("runs/*/model.demur")))
    scores = scores_of(model.predict(known[0]) + model.predict(unknown))
    assert auroc["mean"] == pytest.approx(100 * roc_auc_score([0] * 60 + [1] * 60, scores), abs=0.1)
    assert abs(auroc["mean"] - 50) > 1  # or a score of the wrong sign would pass
    assert accuracy["mean"] == pytest.approx(100 * demur.evaluate(model, known)["accuracy"])


SCORES_BESIDE = """
base = { known = "cifar10", unknown = "svhn", recipe = "scratch", width = 0.05, epochs = 4 }
rows = [{ score = "knn" }, { score = "msp" }]
claims = [{ text = "Neighbours win", ahead = { score = "knn" }, behind = { score = "msp" } }]
"""


def test_a_claim_is_judged_only_on_networks_that_learnt_for_their_whole_schedule(tmp_path):
    (table := tmp_path / "t.toml").write_text(SCORES_BESIDE)

    def claim(train, test, **options):
        bound = {"cifar10:train": train, "cifar10:test": test, "svhn": tinted(20, 6, seed=2)[0]}
        return demur.reproduce(table, tmp_path, data=bound, seeds=1, **options)["claims"][0]

    train, test = tinted(60), tinted(40, seed=1)
    judged = claim(train, test)
    assert judged["verdict"] != "not checked" and judged["reason"] is None and judged["error"] > 0
    assert claim(train, test, epochs=3)["reason"] == "scratch ran 3 of its 4 epochs"
    guessed = claim(*((images, np.arange(len(images)) % 3) for images, _ in (train, test)))
    assert guessed["verdict"] == "not checked" and "chance is 33%" in guessed["reason"]


def test_the_jackknife_finds_delongs_error_of_an_auroc():
    random, ratios = np.random.default_rng(0), []
    for _ in range(20):
        sets = [{"score": random.normal(mean, 1, count)} for mean, count in ((0, 300), (1, 120))]
        low, high = detection.auroc_interval(*(one["score"] for one in sets))
        without = [
            detection.auroc(*(measuring._without(one, group)["score"] for one in sets))
            for group in range(GROUPS)
        ]
        ratios.append(np.sqrt((GROUPS - 1) * np.var(without)) / ((high - low) / 2 / 1.96))
    assert np.mean(ratios) == pytest.approx(1, abs=0.1)


PLUGIN = """
import demur
from torch.nn.functional import cross_entropy

def signed(values):
    return {sign} * values

class Mine(demur.Detector):
    def forward(self, outputs):
        return signed(outputs.features.norm(dim=1))

def loss(views, targets):
    return cross_entropy(views[0].logits, targets.soft, label_smoothing={smoothing})

demur.register_score("mine", Mine)
demur.TERMS["mine"] = demur.Term(lambda transforms: [demur.Key("labelled")], loss)
"""


def test_an_edited_plugin_reruns_what_it_changed_and_no_more(data, tmp_path, own_registries):
    (tmp_path / "t.toml").write_text(
        'base = { known = "cifar10", unknown = "cifar100", score = "mine", losses = ["mine"] }'
    )

    def auroc_and_runs(sign, smoothing):
        own_registries()
        (tmp_path / "mine.py").write_text(PLUGIN.format(sign=sign, smoothing=smoothing))
        runpy.run_path(str(tmp_path / "mine.py"))
        result = demur.reproduce(tmp_path / "t.toml", tmp_path, data=data, **SHRUNK)
        return cells(result)[0]["mean"], len(list(tmp_path.glob("runs/*")))

    first, _ = auroc_and_runs(1, 0.1)
    assert first != 50
    assert auroc_and_runs(-1, 0.1) == (pytest.approx(100 - first), 1)
    assert auroc_and_runs(-1, 0.2)[1] == 2


def test_a_run_is_not_reused_by_other_source(data, tmp_path, monkeypatch):
    def folder():
        return runs.Runs(tmp_path).run(data["cifar10"], None, {"recipe": "plain"}).folder

    before = folder()
    assert folder() == before
    monkeypatch.setattr(code_key, "package_key", lambda: "edited")
    assert folder() != before


def test_tables_share_runs_and_report_the_spread(data, tmp_path, monkeypatch):
    options = {**SHRUNK, "seeds": 2, "limit": 30}
    first = demur.reproduce("consistency-table8", tmp_path, data=data, **options)
    cell = cells(first)[2]
    assert cell["spread"] == pytest.approx(statistics.stdev(cell["values"]))
    assert f"{cell['mean']:.1f} ± {cell['spread']:.1f} (80.2)" in first["markdown"]
    trained, train = [], runs.train
    monkeypatch.setattr(
        runs, "train", lambda *a, **k: trained.append(k["recipe"]) or train(*a, **k)
    )
    assert demur.reproduce("consistency-table8", tmp_path, data=data, **options) == first
    demur.reproduce("consistency-table7", tmp_path, data=data, **{**options, "seeds": 1})
    assert trained == ["plain", "consistency", "self-supervised", "consistency"]


def test_a_later_first_seed_gives_that_seeds_runs(data, shared_runs):
    options = {**SHRUNK, "data": data, "limit": 30}
    both = demur.reproduce("consistency-table8", shared_runs, **{**options, "seeds": 2})
    second = demur.reproduce("consistency-table8", shared_runs, first_seed=1, **options)
    first_values, second_values = zip(*(cell["values"] for cell in cells(both)), strict=True)
    assert tuple(cell["mean"] for cell in cells(second)) == second_values != first_values
    assert "first\\_seed 1" in second["markdown"]


def test_a_recipe_that_is_left_out_is_not_trained(data, tmp_path):
    options = {**SHRUNK, "data": data, "without": ["consistency", "consistency-rotation"]}
    result = demur.reproduce("headline", tmp_path, **options)
    filled = [row["cells"][0]["mean"] is not None for row in result["tables"][0]["rows"]]
    assert filled == [True, True, False, False]
    assert len(list(tmp_path.glob("runs/*"))) == 2
    assert [claim["verdict"] for claim in result["claims"][2:]] == ["not checked"] * 2
    with pytest.raises(demur.DemurError, match="csi"):
        demur.reproduce("headline", tmp_path, without=["cis"])


def test_a_missing_set_leaves_its_cells_empty_and_says_where_to_get_it(data, tmp_path):
    bound = {"cifar10": data["cifar10"], "svhn": data["svhn"]}
    result = demur.reproduce(
        "consistency-table9", tmp_path, data=bound, data_root=str(tmp_path), **SHRUNK
    )
    assert [cell["mean"] is not None for cell in cells(result)] == [True] + [False] * 5
    assert f"facebookresearch/odin), and put it at {tmp_path}/LSUN_resize" in " ".join(
        result["missing"]
    )


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_without_any_data_nothing_is_made_up(name, tmp_path):
    result = demur.reproduce(name, tmp_path, data_root=str(tmp_path), quiet=True)
    assert result["missing"] and result["figure"] is None
    assert all(cell["mean"] is None for cell in cells(result))


def test_the_small_scale_says_how_long_and_yields_to_options(data, tmp_path, capsys):
    options = {"data": data, "scale": "small", "seeds": 2, "width": 0.02, "epochs": 1}
    result = demur.reproduce("consistency-table8", tmp_path, **options)
    assert "2 networks to train: about" in capsys.readouterr().err.split("Training on")[0]
    info = demur.load(next(tmp_path.glob("runs/*/model.demur"))).info()
    assert (info["backbone"], info["options"]["optimiser"], info["epochs"]) == (
        "shallow",
        "muon",
        1,
    )
    assert "four views beats one view |" in result["markdown"]
    demur.reproduce("consistency-table8", tmp_path, **options)
    assert "to train" not in capsys.readouterr().err
    assert "backbone" not in demur.reproduce("puzzle-table7", tmp_path, scale="small")["changes"]


def test_the_small_scale_removes_three_classes_and_gives_no_mean_of_ten(data, tmp_path, capsys):
    options = {"data": data, "scale": "small", "seeds": 1, "width": 0.02, "epochs": 1}
    result = demur.reproduce("consistency-table1", tmp_path, **options)
    said = capsys.readouterr().err
    assert "6 networks to train" in said and "for 1 epoch at" in said
    for row in result["tables"][0]["rows"]:
        assert [cell["mean"] is not None for cell in row["cells"]] == [True] * 3 + [False] * 8
    lead = (91.57 + 75.10 + 94.09 - 86.53 - 74.67 - 87.70) / 3
    assert result["claims"][0]["paper"] == pytest.approx(lead)


@pytest.mark.parametrize("listed", ['"cifar10"', '["cifar01"]', "3"])
def test_small_known_must_name_sets_of_the_table(listed, tmp_path):
    (tmp_path / "t.toml").write_text(f'base = {{ known = "cifar10" }}\nsmall_known = {listed}')
    with pytest.raises(demur.DemurError, match="small_known"):
        demur.reproduce(tmp_path / "t.toml", tmp_path)


def test_paths_and_numpys_numbers_are_recorded_as_plain_values(data, tmp_path, weights):
    (tmp_path / "t.toml").write_text('base = { known = "cifar10", metric = "accuracy" }')
    options = {**SHRUNK, "similarity_backbone": weights, "epochs": np.int64(1)}
    options |= {"seeds": np.int64(1), "first_seed": np.int64(2), "limit": np.int64(30)}
    demur.reproduce(tmp_path / "t.toml", tmp_path, data=data, **options)
    changes = json.loads((tmp_path / "t.json").read_text())["changes"]
    assert (changes["similarity_backbone"], changes["epochs"]) == (str(weights), 1)
    assert (changes["seeds"], changes["first_seed"], changes["limit"]) == (1, 2, 30)


def test_an_experiments_own_small_options_reach_the_runs_that_read_them(data, tmp_path, weights):
    table = 'base = { known = "cifar10", metric = "accuracy", puzzle = 0.5 }\n'
    (tmp_path / "usual.toml").write_text(table)
    (tmp_path / "labels.toml").write_text(
        f'{table}small = {{ similarity_size = 40 }}\nrows = [{{}}, {{ puzzle_label = "cosine" }}]'
    )
    options = {"data": data, "seeds": 1, "width": 0.02, "epochs": 1, "similarity_backbone": weights}
    for name in ("usual.toml", "labels.toml"):
        demur.reproduce(tmp_path / name, tmp_path, scale="small", **options)
    trained = [demur.load(path).info()["options"] for path in tmp_path.glob("runs/*/model.demur")]
    found = sorted((one["puzzle_label"], one.get("similarity_size")) for one in trained)
    assert found == [("adaptive", None), ("cosine", 40)]
    assert options_at("paper", catalogue.read(tmp_path / "labels.toml")) == {}


def test_the_timed_steps_include_the_cosine_labels_network(data, tmp_path, weights, monkeypatch):
    labels = []
    monkeypatch.setattr(
        budget, "step_seconds_per_image", lambda step, _: labels.append(step.make_views.puzzle) or 1
    )
    options = {"recipe": "plain", "backbone": "shallow", "width": 0.02, "puzzle_label": "cosine"}
    kept = runs.Runs(tmp_path)
    for backbone, is_there in ((str(weights), True), ("resnet34", False)):
        run = kept.run(data["cifar10"], None, {**options, "similarity_backbone": backbone})
        assert (seconds_to_train(run) > 0) == is_there
    assert [callable(one.label) for one in labels] == [True]


def test_a_block_that_the_small_network_lacks_empties_only_its_own_cells(data, tmp_path):
    options = {"scale": "small", "width": 0.02, "epochs": 1, "seeds": 1}
    result = demur.reproduce("consistency-figure2", tmp_path, data=data, **options)
    cells = result["tables"][0]["rows"][0]["cells"]
    assert [cell["mean"] is None for cell in cells] == [False, False, False, True]
    assert result["figure"]


def test_selectors_keep_known_and_unknown_apart(data):
    roles = Roles(data, DEFAULTS, None)
    train, test = (roles.open("domainnet/real:A", split, True) for split in ("train", "test"))
    assert not set(train.rows) & set(test.rows)
    assert (train.classes, roles.open("domainnet/sketch:B", "test").classes) == (
        ("a", "b"),
        ("c", "d"),
    )
    assert roles.name("domainnet/real:B") == "photo-B"
    assert "3" not in roles.open("cifar10/without:3", "train").classes
    assert roles.open("cifar10/only:3", "test").classes == ("3",)
    assert roles.open("cifar100/splits:2-3", "train").classes == ("2", "3", "4", "5")
    assert [len(set(split)) for split in five_splits(("apple",))] == [20] * 5


@pytest.mark.usefixtures("own_registries")
def test_a_method_of_ones_own(run, tmp_path, monkeypatch):
    """The plugin and the experiment are the ones printed in the manual."""
    manual = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    for language, name in (("python", "mine.py"), ("toml", "mine.toml")):
        (tmp_path / name).write_text(manual.split(f"```{language}\n")[1].split("```")[0])
    images, labels = tinted(20)
    np.savez(tmp_path / "tints.npz", images=images, labels=labels)
    np.savez(tmp_path / "squares.npz", images=chequered(20))
    monkeypatch.chdir(tmp_path)
    bound = [
        "--data",
        "cifar10=tints.npz",
        "--data",
        "cifar100=squares.npz",
        "--data",
        "svhn=squares.npz",
    ]
    small = [
        "--backbone",
        "shallow",
        "--set",
        "width=0.05",
        "--set",
        "batch_size=8",
        "--epochs",
        "3",
    ]
    code, out, _ = run(
        "--plugin", "mine.py", "reproduce", "mine.toml", *bound, *small, "--json", "r.json"
    )
    assert code == 0 and "| nearest-mean |" in out
    assert cells(json.loads(Path("r.json").read_text()))[-1]["mean"] > 80
