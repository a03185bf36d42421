"""Write the findings in docs/papers.md, and docs/papers/README.md, from the results there."""

import json
from pathlib import Path

from demur.research import tables
from demur.research.catalogue import shipped

DOCS = Path(__file__).parents[1] / "docs"
START, END = "<!-- benchmarks/papers_page.py writes from here -->", "<!-- to here -->"


def signed(points):
    return "" if points is None else f"{points:+.1f}"


def findings(results):
    lines = ["| Experiment | The paper's claim | Its lead | Ours | Seeds | Found |"]
    lines.append("| --- " * 6 + "|")
    for name, result in results.items():
        for claim in (one for one in result["claims"] if one["gap"] is not None):
            ours = signed(claim["gap"]) + (f" ± {claim['spread']:.1f}" if claim["spread"] else "")
            cells = [f"[{name}](papers/README.md#{name})", claim["text"], signed(claim["paper"])]
            cells += [ours, str(result["seeds"]), claim["verdict"]]
            lines.append(f"| {' | '.join(cells)} |")
    left = [f"`{one.name}`" for one in shipped() if one.claims and one.name not in results]
    return "\n".join(
        [*lines, "", *([f"Claims not checked: those of {', '.join(left)}."] * bool(left))]
    )


def details(results):
    lines = ["# Results at the small scale", ""]
    lines += [
        "[The papers](../papers.md) gives the method. A paper's own figure is in brackets.",
        "",
    ]
    for name, result in results.items():
        changes = ", ".join(f"{key} {value}" for key, value in result["changes"].items())
        lines += [f"## {name}", "", f"{result['title']}. Run with {changes}.", ""]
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
