"""Running one experiment, and writing its Markdown, JSON and figure."""

from collections.abc import Mapping, Sequence
from operator import index
from pathlib import Path
from typing import Any, Unpack

import torch

from demur.base.errors import DemurError, UnavailableError, look_up
from demur.base.files import PathLike, replacing, write_json, write_text
from demur.base.host import sparing_the_host
from demur.base.keywords import RunKwargs, listing_options
from demur.base.messages import quiet, say
from demur.base.options import TrainOptions
from demur.base.outputs import check_outputs
from demur.base.text import counted, duration
from demur.datasets.resolve import Data, DataOptions
from demur.metrics.records import Figures
from demur.report.charts import to_png
from demur.research import catalogue, figures, tables
from demur.research.code_key import package_key
from demur.research.measuring import Bench
from demur.research.roles import Roles
from demur.research.runs import Runs
from demur.research.scales import options_at, seconds_to_train
from demur.training.recipes import RECIPES

USUAL_SEEDS = 3
_CHANGE_NOTHING = ("device", "quiet", "cache", "compile", "capture")


@listing_options
@sparing_the_host()
def reproduce(
    experiment: PathLike,
    output: PathLike = "demur-runs",
    *,
    data: Mapping[str, Data] | None = None,
    data_root: str | None = None,
    seeds: int = USUAL_SEEDS,
    limit: int | None = None,
    scale: str = "paper",
    first_seed: int = 0,
    without: Sequence[str] = (),
    **options: Unpack[RunKwargs],
) -> Figures:
    """Run a table or figure of either paper. Any option replaces the paper's in every run.

    Args:
        experiment: a shipped experiment's name, or a TOML file of your own.
        output: the folder in which runs and results are kept.
        data: DATA for the experiment's roles, in place of the paper's sets.
        data_root: where benchmark sets lie.
        seeds: runs of each cell.
        limit: images of each set at most.
        scale: `paper`, or `small`: a narrow network and a short schedule, for a laptop.
        first_seed: the seed of each cell's first run.
        without: recipes that are not trained, such as the slow `csi`. Their cells stay empty.

    Returns:
        The figures of `demur reproduce --json`.
    """
    declared = catalogue.find(str(experiment))
    overrides = options_at(scale, declared)
    epochs = overrides.get("epochs")
    if options.get("minutes") is not None:
        overrides.pop("epochs", None)
    overrides |= (given := {name: value for name, value in options.items() if value is not None})
    if seeds < 1 or (limit is not None and limit < 1):
        raise DemurError("seeds and limit must be at least 1.")
    seeds, first_seed, limit = index(seeds), index(first_seed), limit and index(limit)
    if fixed := overrides.keys() & {"seed", "score", "outliers", "checkpoint", "resume"}:
        raise DemurError(f"An experiment sets {fixed.pop()} itself; write your own TOML file.")
    for recipe in without:
        look_up("recipe", recipe, RECIPES)
    stem = Path(output) / declared.name
    markdown, figure = Path(f"{stem}.md"), Path(f"{stem}.png")
    is_repeat = Path(f"{stem}.json").exists()  # then the other two are an earlier run's
    new = [] if is_repeat else [markdown, figure] if declared.figure else [markdown]
    check_outputs(figures=f"{stem}.json", new=new)
    gathered = TrainOptions.gather({"data_root": data_root, **overrides})
    roles = Roles(data or {}, DataOptions.of(gathered), limit)
    only_known = declared.small_known if scale == "small" else []
    bench = Bench(
        roles, Runs(Path(output) / "runs"), overrides, first_seed, without, only_known, epochs
    )
    picture, has_tables = None, declared.figure in figures.WITH_TABLES
    checked = gathered.as_dict()  # paths and NumPy's numbers as JSON has them
    with quiet(checked["quiet"]):
        panels = declared.panels if has_tables else []
        if scale == "small" and panels:
            _say_how_long(panels, bench, seeds)
        results, cells = tables.run_tables(panels, bench, seeds)
        if declared.figure is not None:
            picture = _draw(declared, bench, results, figure)
        changes = {k: checked.get(k, v) for k, v in overrides.items() if k not in _CHANGE_NOTHING}
        changes |= {"seeds": seeds} if has_tables and seeds < USUAL_SEEDS else {}
        asked = {"limit": limit, "first_seed": first_seed, "without": " ".join(without)}
        changes |= {name: value for name, value in asked.items() if value}
        bound = dict.fromkeys(key.partition(":")[0] for key in bench.roles.bound)
        result = Figures(
            experiment=declared.name,
            title=declared.title,
            scale=scale,
            code=package_key(),
            seeds=seeds,
            changes=changes,
            substitutes=[bench.roles.name(role) for role in bound],
            notes=[*declared.notes, *bench.roles.notes],
            missing=list(bench.missing),
            claims=[claim.check(cells, roles.name, given) for claim in declared.claims],
            tables=results,
            figure=picture,
        )
        result["markdown"] = _markdown(result)
        write_json(f"{stem}.json", result)
        write_text(markdown, result["markdown"])
        say(f"Wrote {markdown} and {stem}.json.")
    return result


def _say_how_long(panels: list[catalogue.Panel], bench: Bench, seeds: int) -> None:
    cells = tables.settings_of(panels, bench.roles)
    timed: dict[int, float] = {}  # by the run's place, which is the same for every seed
    left = []
    for seed in range(seeds):
        for place, run in enumerate(bench.runs_for(cells, seed)):
            if not run.is_trained:
                timed[place] = timed.get(place) or seconds_to_train(run)
                left.append(timed[place])
    if left:
        networks = counted(len(left), "network")
        say(f"{networks} to train: about {duration(sum(left))} here, and then scoring.")


def _draw(declared: catalogue.Experiment, bench: Bench, results: Any, path: Path) -> str | None:
    draw = look_up("figure", str(declared.figure), figures.FIGURES)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            figure = draw(declared.panels[0], bench, results)
    except UnavailableError as error:
        bench.note_missing(error)
        return None
    with replacing(path) as scratch:
        scratch.write_bytes(to_png(figure))
    return str(path)


def _markdown(result: Figures) -> str:
    remarks = []
    if result["tables"]:
        seeds = counted(result["seeds"], "seed")
        remarks.append(
            f"Ours is the mean ± standard deviation of {seeds}; the paper's is in brackets."
        )
    if result["changes"]:
        listed = ", ".join(f"{name} {value}" for name, value in result["changes"].items())
        remarks.append(f"Shrunk or changed, so not the paper's protocol: {listed}.")
    if result["substitutes"]:
        remarks.append(
            f"Run on substitutes: {'; '.join(result['substitutes'])}. Any figure in brackets was "
            "measured on the paper's own data."
        )
    lines = [f"# {tables.escaped(result['experiment'])}: {tables.escaped(result['title'])}", ""]
    for remark in (*remarks, *result["notes"]):
        lines += [tables.escaped(remark), ""]
    if result["claims"]:
        lines += tables.claims_to_markdown(result["claims"])
    for table in result["tables"]:
        lines += tables.to_markdown(table)
    if result["figure"]:
        lines += [f"![The figure]({Path(result['figure']).name})", ""]
    if result["missing"]:
        lines += ["Left empty:", "", *(f"- {tables.escaped(why)}" for why in result["missing"]), ""]
    return "\n".join(lines)
