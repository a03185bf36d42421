"""Results on stdout, as plain text: names are never read as markup."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from demur.base.text import counted, printable

_DETECTION = {
    "auroc": "AUROC",
    "caught": "Caught",
    "aupr": "AUPR",
    "tnr_at_tpr95": "TNR@TPR95",
    "fpr_at_95": "FPR@95",
}
_MOST_LISTED, _MOST_ROWS = 5, 15


def line(text: str = "") -> None:
    print(printable(text))


def lines(text: str) -> None:
    for part in text.split("\n"):
        line(part)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def evaluation(figures: dict[str, Any]) -> None:
    line()
    accuracy = f"accuracy {figures['accuracy']:.1%}, ECE {figures['ece']:.1%}, "
    alarms = "not measured, since these images set the threshold"
    if figures["false_alarm_rate"] is not None:
        alarms = f"{figures['false_alarm_rate']:.1%} (asked for {figures['false_alarm'] * 100:g}%)"
    line(
        f"On {figures['known_images']:,} known images: {'' if figures['one_class'] else accuracy}"
        f"false alarms {alarms}."
    )
    _seen(figures)
    if figures.get("error_rate") is not None:
        line(
            f"It answers {figures['answered']:.1%} and is unsure of {figures['unsure']:.1%}; "
            f"{figures['error_rate']:.1%} of its answers are wrong."
        )
    if figures.get("coverage") is not None:
        line(
            f"{figures['coverage']:.1%} of the label sets hold the true class; their mean size "
            f"is {figures['label_set_size']:.2f}."
        )
    for name, found in figures["classes_not_in_model"].items():
        line(f"The model lacks the class '{name}'; it calls {found['caught']:.0%} of it unknown.")
    by_score = {figures["score"]: figures["unknown"], **figures["scores"]}
    rows = [
        [score, name, *(f"{found[key]:.1%}" for key in _DETECTION)]
        for score, sets in by_score.items()
        for name, found in sets.items()
    ]
    if rows:
        table(["Score", "Unknown set", *_DETECTION.values()], rows)
    if figures["one_class"] and len(figures["unknown"]) > 1:
        line(f"All faulty images: AUROC {figures['auroc']:.1%}, caught {figures['caught']:.1%}.")
    if figures.get("pixel_auroc") is not None:
        line(f"Pixel AUROC of the heat maps against the masks: {figures['pixel_auroc']:.1%}.")


def _seen(figures: dict[str, Any]) -> None:
    seen = figures.get("seen", {})
    if count := seen.get("trained_on"):
        line(f"Left out, as training images or copies of them: {counted(count, 'image')}.")
    if count := seen.get("set_threshold"):
        line(f"Not counted in false alarms, as they set the threshold: {counted(count, 'image')}.")


def review(figures: dict[str, Any], sorted_into: Path | None) -> None:
    line(figures["verdict"])
    for advice in figures["advice"]:
        line(advice)
    if groups := figures["groups"]:
        line()
        table(
            ["Group", "Images", "Distinct", "Nearest class", "Most typical"],
            [
                [
                    *(group["name"], str(len(group["paths"])), str(group["distinct"])),
                    *(group["nearest_class"], group["paths"][0]),
                ]
                for group in groups[:_MOST_ROWS]
            ],
        )
        if len(groups) > _MOST_ROWS:
            line(f"and {len(groups) - _MOST_ROWS} more groups in --json")
    _files("Unknown, and in no group", figures["lone"])
    if sorted_into is not None:
        line()
        line(
            f"Copied the images into {sorted_into}. Check each folder, and rename or delete those "
            "that are not named for a class, before you teach it or train on it."
        )
    if groups:
        line()
        line("To name a group and teach it: demur label FOLDER --model MODEL -o NEW")


def comparison(figures: dict[str, Any]) -> None:
    line(figures["verdict"])
    _seen(figures)
    level = figures.get("level", 0.95)
    line()
    table(
        ["", "Images", "Old", "New", f"Difference ({level * 100:.4g}% interval)", ""],
        [
            [
                *(one["title"], f"{one['images']:,}", f"{one['old']:.1%}", f"{one['new']:.1%}"),
                "{:+.1%} ({:+.1%} to {:+.1%})".format(one["difference"], *one["interval"]),
                "" if one["outcome"] == "same" else one["outcome"],
            ]
            for one in figures["figures"].values()
        ],
    )
    line()
    _files(
        f"{len(figures['changed']):,} answers changed, those for the worse first",
        [
            f"{one['path']} ({one['truth'] or 'unknown'}): {one['old']} -> {one['new']}"
            for one in figures["changed"]
        ],
        _MOST_ROWS,
    )


def audit(figures: dict[str, Any]) -> None:
    line(figures["verdict"])
    line()
    (_flaws if "flaws" in figures else _left_out)(figures)
    line()
    rates = ", ".join(f"{name} {rate:.0%}" for name, rate in figures["corruptions"].items())
    line(f"False alarms on {figures['corruption_images']} images: {rates}.")
    for warning in figures["warnings"]:
        line(warning)
    _files(
        "Copies with conflicting labels",
        [
            " = ".join(f"{copy['path']} ({copy['label']})" for copy in copies)
            for copies in figures.get("conflicts", ())
        ],
    )
    _files(
        "Most likely mislabelled",
        [
            f"{row['path']}: '{row['label']}', but looks like '{row['looks_like']}' "
            f"({row['confidence']:.0%})"
            for row in figures.get("mislabelled", ())
        ],
    )
    _files("Most out of place", [row["path"] for row in figures.get("out_of_place", ())])
    _files("Left out as not good", [row["path"] for row in figures.get("strays", ())])
    if figures["advice"]:
        lines("\nWhat to do:")
        for advice in figures["advice"]:
            line(f"  {advice}")


def _left_out(figures: dict[str, Any]) -> None:
    table(
        ["Left out", "AUROC", "Caught", "Mistaken for"],
        [
            [name, f"{found['auroc']:.1%}", f"{found['caught']:.0%}", found["mistaken_for"] or "-"]
            for name, found in figures["classes"].items()
        ],
    )


def _flaws(figures: dict[str, Any]) -> None:
    table(
        ["Planted", "Size in pixels: share caught"],
        [
            [name, ", ".join(f"{one['size']}: {one['caught']:.0%}" for one in found["tried"])]
            for name, found in figures["flaws"].items()
        ],
    )


def _files(title: str, entries: list[str], most: int = _MOST_LISTED) -> None:
    if entries:
        line(f"{title}:")
        for entry in entries[:most]:
            line(f"  {entry}")
        if len(entries) > most:
            line(f"  and {len(entries) - most} more in --json")


def export_check(path: Path, found: dict[str, Any]) -> None:
    start = f"Saved {path} ({path.stat().st_size / 1e6:.1f} MB). On {found['images']:,} images"
    if "verdicts_changed" in found:
        line(
            f"{start} 8 bits change {found['verdicts_changed']} verdicts: "
            f"{found['unknown_after']} are unknown, where {found['unknown_before']} were. "
            f"Another runtime should score within {found['score_tolerance']:.2g} of this file."
        )
    else:
        line(
            f"{start} its scores are within {found['largest_score_difference']:.1e} of the "
            f"model's in float32, and {found['ties_that_differ']} verdicts differ at the threshold."
        )


def demo_next_steps(folder: Path) -> None:
    model, unknown = (shlex.quote(str(folder / name)) for name in ("model.demur", "unknown"))
    line()
    line(f"Open {folder / 'report.html'}, or try: demur predict {model} {unknown}")
