"""Results on stdout, as plain text: names are never read as markup."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from demur.base.text import duration, listing, printable

_DETECTION = {
    "auroc": "AUROC",
    "caught": "Caught",
    "aupr": "AUPR",
    "tnr_at_tpr95": "TNR@TPR95",
    "fpr_at_95": "FPR@95",
}
_MOST_LISTED = 5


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


def model_summary(info: dict[str, Any]) -> None:
    size, images, threshold = info["preprocess"], info["images"], info["threshold"]
    names = " and ".join(info.get("backbones", [info["backbone"]]))
    network = f"{names} at {size['width']} x {size['height']} pixels"
    if "epochs" in info:
        network += f", width {info['width']:g}, {info['epochs']} epochs"
    if isinstance(threshold, dict):
        threshold = ", ".join(f"{name} {value:.4g}" for name, value in threshold.items())
    else:
        threshold = f"{threshold:.4g}"
    promise = "approximately" if info["approximate"] else "on average"
    if info["confidence"] is not None:
        promise = f"with {info['confidence']:.0%} confidence"
    held = f"{images['held_out']:,} ({images['tune']:,} tune, {images['calibrate']:,} calibrate)"
    if info["approximate"] and not images["held_out"] and info["recipe"] != "wrapped":
        held = f"none; all {images['calibrate']:,} calibrate, by cross-fitting"
    rows = [
        ["Classes", f"{len(info['classes'])}: {listing(info['classes'], 12)}"],
        ["Recipe", f"{info['recipe']}. {info['why']}".strip(". ")],
        ["Network", network],
        ["Score", f"{info['score']}, {info['views']} view{'s' * (info['views'] > 1)}"],
        ["Fitted on", f"{images['fit']:,} images, in {duration(info['seconds'])}"],
        ["Held out", held],
        ["Accuracy", f"{info['accuracy']:.1%} on images that it had not seen"],
        ["ECE", f"{info['ece']:.1%} at temperature {info['temperature']:.3g}"],
        ["Threshold", f"{threshold}, for {info['false_alarm'] * 100:g}% false alarms {promise}"],
    ]
    if info["adjustments"]:
        rows.append(["Adjusted for", " and ".join(info["adjustments"])])
    if info["allowances"]:
        rows.append(["Own threshold", f"for {listing(list(info['allowances']))}"])
    if info.get("too_few"):
        rows.append(["Too few", f"images of {listing(info['too_few'])} for a rate of their own"])
    if info.get("near_copies"):
        rows.append(
            ["Near copies", f"{info['near_copies']:,} images, kept on one side of each split"]
        )
    if images["skipped"]:
        rows.append(["Skipped", f"{images['skipped']} unreadable files"])
    if again := info.get("calibrated_on"):
        rows.append(["Recalibrated", f"on {again['images']:,} images of {again['data']}"])
    table([], rows)


def evaluation(figures: dict[str, Any]) -> None:
    line()
    line(
        f"On {figures['known_images']:,} known images: accuracy {figures['accuracy']:.1%}, "
        f"ECE {figures['ece']:.1%}, false alarms {figures['false_alarm_rate']:.1%} "
        f"(asked for {figures['false_alarm'] * 100:g}%)."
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


def audit(figures: dict[str, Any]) -> None:
    line(figures["verdict"])
    line()
    table(
        ["Left out", "AUROC", "Caught", "Mistaken for"],
        [
            [name, f"{found['auroc']:.1%}", f"{found['caught']:.0%}", found["mistaken_for"] or "-"]
            for name, found in figures["classes"].items()
        ],
    )
    line()
    rates = ", ".join(f"{name} {rate:.0%}" for name, rate in figures["corruptions"].items())
    line(f"False alarms on {figures['corruption_images']} images: {rates}.")
    for warning in figures["warnings"]:
        line(warning)
    _files(
        "Copies with conflicting labels",
        [
            " = ".join(f"{copy['path']} ({copy['label']})" for copy in copies)
            for copies in figures["conflicts"]
        ],
    )
    _files(
        "Most likely mislabelled",
        [
            f"{row['path']}: '{row['label']}', but looks like '{row['looks_like']}'"
            for row in figures["mislabelled"]
        ],
    )
    _files("Most out of place", [row["path"] for row in figures["out_of_place"]])
    if figures["advice"]:
        lines("\nWhat to do:")
        for advice in figures["advice"]:
            line(f"  {advice}")


def _files(title: str, entries: list[str]) -> None:
    if entries:
        line(f"{title}:")
        for entry in entries[:_MOST_LISTED]:
            line(f"  {entry}")
        if len(entries) > _MOST_LISTED:
            line(f"  and {len(entries) - _MOST_LISTED} more in --json")


def export_check(path: Path, found: dict[str, Any]) -> None:
    line(
        f"Saved {path}. On {found['images']:,} images its scores are within "
        f"{found['largest_score_difference']:.1e} of PyTorch's, and {found['ties_that_differ']} "
        "verdicts differ at the threshold."
    )


def demo_next_steps(folder: Path) -> None:
    model, unknown = (shlex.quote(str(folder / name)) for name in ("model.demur", "unknown"))
    line()
    line(f"Open {folder / 'report.html'}, or try: demur predict {model} {unknown}")
