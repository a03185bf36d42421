"""Write the findings in docs/papers.md, and docs/papers/README.md, from the results there."""

import json
import re
from pathlib import Path

from demur.base.text import counted
from demur.research import tables
from demur.research.catalogue import shipped
from demur.research.claims import NOT_CHECKED

DOCS = Path(__file__).parents[1] / "docs"
START, END = "<!-- benchmarks/papers_page.py writes from here -->", "<!-- to here -->"
SET_NAMES = {
    "cifar10-train / cifar10-test": "CIFAR-10",
    "cifar100-train / cifar100-test": "CIFAR-100",
    "cifar10-test": "CIFAR-10",
    "tinyimagenet": "TinyImageNet",
    "dtd": "DTD",
    "flowers102": "102 flowers",
    "photo-A": "PACS photo-A",
    "cifar100-test splits 5": "a fifth of CIFAR-100's classes",
    "cifar100-test": "CIFAR-100",
    "grocery": "groceries",
    "trashnet": "waste",
    "aerial": "aerial scenes",
    "tomato": "tomato leaves",
    "Uniform": "uniform noise",
    "Gaussian": "Gaussian noise",
}


def named(text):
    """With each set's usual name in place of its file's."""
    return re.sub("|".join(map(re.escape, SET_NAMES)), lambda found: SET_NAMES[found[0]], text)


def signed(points):
    return "" if points is None else f"{round(points, 1) + 0.0:+.1f}"


def setting(result, claim):
    """What was measured, on what, and for how long."""
    if claim["gap"] is None:
        return ""
    known, changes = claim["known"][0], result["changes"]
    if len(claim["known"]) > 1:
        known = f"{known.partition(' without')[0]} less one class"
    sets = " against ".join(filter(None, (known, ", ".join(claim["unknown"]))))
    if claim["metric"] in ("accuracy", "ece"):
        sets = known
    seeds = counted(result["seeds"], "seed")
    if result["scale"] == "paper":
        schedule = ["the paper's network and schedule", seeds]
    else:
        schedule = [counted(changes["epochs"], "epoch"), seeds]
        schedule += [f"{changes['limit']:,} images"] if "limit" in changes else []
        schedule += [] if "width" in changes else ["a wider network"]
    return f"{tables.METRIC_TITLES[claim['metric']]} on {named(sets)}; {', '.join(schedule)}"


def rows(results):
    """Each claim of each result, and once each claim that no result has figures for."""
    measured = {c["text"] for r in results.values() for c in r["claims"] if c["gap"] is not None}
    for name, result in results.items():
        for claim in result["claims"]:
            if claim["gap"] is None and claim["text"] in measured:
                continue
            ours = claim["reach"] and f"{signed(claim['gap'])} ± {claim['reach']:.1f}"
            text = f"[{claim['text']}](papers/README.md#{name})"
            found = tables.verdict_text(claim)
            yield name, [text, setting(result, claim), signed(claim["paper"]), ours or "", found]
    for experiment in shipped():
        for claim in experiment.claims:
            if experiment.name not in results and claim.text not in measured:
                text = f"{claim.text} (`{experiment.name}`)"
                yield experiment.name, [text, "", "", "", f"{NOT_CHECKED}: not run"]


def findings(results):
    by_paper = {"PuzzleShuffle": [], "Consistency": []}
    for name, cells in rows(results):
        is_puzzle = name.startswith("puzzle") or "PuzzleShuffle" in cells[0]
        by_paper["PuzzleShuffle" if is_puzzle else "Consistency"].append(f"| {' | '.join(cells)} |")
    header = "| Claim | Measured here | The paper's lead | Ours | Verdict |", "| --- " * 5 + "|"
    return "\n\n".join(
        "\n".join([f"### {paper}", "", *header, *lines]) for paper, lines in by_paper.items()
    )


def details(results):
    declared = {experiment.name: experiment.notes for experiment in shipped()}
    lines = ["# Results at the small scale", ""]
    lines += [
        "[The papers](../papers.md) gives the method. A paper's own figure is in brackets.",
        "",
    ]
    for name, result in results.items():
        changes = ", ".join(f"{key} {value}" for key, value in result["changes"].items())
        notes = dict.fromkeys([*declared.get(result["experiment"], ()), *result["notes"]])
        about = " ".join([f"{result['title']}. Run with {changes}.", *notes])
        lines += [f"## {name}", "", about, ""]
        for table in result["tables"]:
            lines += [f"### {tables.escaped(table['title'])}", ""] if table["title"] else []
            lines += tables.to_markdown({**table, "title": ""})
        if result["figure"]:
            lines += [f"![{result['title']}]({result['figure']})", ""]
    return "\n".join(lines)


def pages():
    """Each file's text as the results give it."""
    files = sorted(
        (DOCS / "papers").glob("*.json"),
        key=lambda file: (not file.stem.startswith("headline"), file.stem),
    )
    results = {file.stem: json.loads(file.read_text()) for file in files}
    before, rest = (DOCS / "papers.md").read_text().split(START)
    page = f"{before}{START}\n\n{findings(results)}\n\n{END}{rest.split(END)[1]}"
    return {DOCS / "papers.md": page, DOCS / "papers/README.md": details(results)}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
