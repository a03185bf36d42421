"""The report of `train`, `evaluate` and `audit`."""

from typing import Any

import numpy as np

from demur.base.files import PathLike
from demur.metrics import detection
from demur.metrics.records import known_figures, mistaken_for, promise_figures
from demur.report import charts, rendering
from demur.report.findings import Findings, Group
from demur.report.slider import slider

MOST_CLASSES_SHOWN = 20


def write_page(path: PathLike, findings: Findings) -> None:
    known, correct = findings.known.verdicts, findings.known.correct
    is_fresh = np.ones(len(correct), bool) if findings.is_fresh is None else findings.is_fresh
    rendering.write(
        path,
        "report.html",
        (picture for gallery in findings.galleries for case in gallery.cases for picture in case),
        title=findings.title,
        findings=findings,
        model=findings.model,
        known={
            **known_figures(known, findings.known.labels),
            **promise_figures(known, findings.known.labels, is_fresh),
            "images": len(correct),
            "accuracy_interval": findings.known.interval(correct),
            "alarm_interval": findings.known.interval(known.unknown, is_fresh),
            "set_threshold": int((~is_fresh).sum()),
        },
        sets=(sets := [_set_figures(findings, group) for group in findings.unknown]),
        overall=_overall(sets, findings.left_out) if sets else None,
        slider=slider(findings),
        charts=_charts(findings),
        classes=_class_rows(findings, is_fresh),
        confused=_confused(findings),
    )


def _set_figures(findings: Findings, group: Group) -> dict[str, Any]:
    verdicts, scores = group.verdicts, findings.scores(group)
    known_count = findings.known.count * len(scores[0]) / len(findings.known.labels)
    return {
        "name": group.name,
        "images": len(verdicts.score),
        "caught": float(verdicts.unknown.mean()),
        "caught_interval": group.interval(verdicts.unknown),
        "distinct": group.count,
        "auroc": detection.auroc(*scores),
        "auroc_interval": detection.auroc_interval(*scores, (known_count, group.count)),
        "mistaken_for": mistaken_for(verdicts, findings.model["classes"]) or "",
    }


def _overall(sets: list[dict[str, Any]], left_out: bool) -> dict[str, Any]:
    """Classes left out count equally, as the next new kind could resemble any; sets, by size."""
    caught, counts, distinct = (
        np.array([one[key] for one in sets]) for key in ("caught", "images", "distinct")
    )
    weights = np.ones(len(sets)) / len(sets) if left_out else counts / counts.sum()
    share, total = float(weights @ caught), float(1 / (np.square(weights) / distinct).sum())
    interval = detection.share_interval(share * total, total)
    return {"caught": share, "interval": interval, "least": caught.min(), "most": caught.max()}


def _charts(findings: Findings) -> dict[str, charts.Chart]:
    known, classes, found = findings.known, findings.model["classes"], {}
    if findings.unknown:
        curves = {one.name: detection.roc_curve(*findings.scores(one)) for one in findings.unknown}
        # The histogram gives its first colour to the known images.
        found["roc"] = charts.curves_chart(
            curves, "False alarms", "Caught", findings.false_alarm, skipped_colours=1
        )
    if findings.is_one_class:
        return found
    found["reliability"] = charts.reliability_chart(known.verdicts.confidence, known.correct)
    present = np.unique(known.feature_labels)
    groups = {classes[label]: known.features[known.feature_labels == label] for label in present}
    if len(groups) > len(charts.COLOURS):
        groups = {"known": known.features}
    others = {f"{one.name} (unknown)": one.features for one in findings.unknown}
    others = {} if findings.left_out else others
    found["map"] = charts.map_chart({**groups, **others}, list(others))
    return found


def _confused(findings: Findings) -> dict[tuple[str, str], list[str]]:
    """The paths behind each cell of the confusion table."""
    paths: dict[tuple[str, str], list[str]] = {}
    for one in findings.mistakes:
        paths.setdefault((one["truth"], one["guess"]), []).append(one["path"])
    return paths


def _class_rows(findings: Findings, is_fresh: np.ndarray) -> list[dict[str, Any]]:
    """With many classes, those with the most mistakes and false alarms."""
    known, names = findings.known, findings.model["classes"]
    trouble = np.bincount(known.labels, ~known.correct | known.verdicts.unknown, len(names))
    shown = np.sort(np.argsort(-trouble, kind="stable")[:MOST_CLASSES_SHOWN])
    rows = []
    for label in shown:
        own = known.verdicts.rows(np.flatnonzero(known.labels == label))
        is_tested = is_fresh & (known.labels == label)
        rows.append(
            {
                "name": names[label],
                "images": len(own.score),
                "guesses": np.bincount(own.guess, minlength=len(names))[shown].tolist(),
                "tested": int(is_tested.sum()),
                "alarms": int(known.verdicts.unknown[is_tested].sum()),
                "interval": known.interval(known.verdicts.unknown, is_tested),
            }
        )
    return rows
