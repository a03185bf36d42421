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
    rendering.write(
        path,
        "report.html",
        (picture for gallery in findings.galleries for case in gallery.cases for picture in case),
        title=findings.title,
        findings=findings,
        model=findings.model,
        known={
            **known_figures(known, findings.known.labels),
            **promise_figures(known, findings.known.labels),
            "images": len(correct),
            "accuracy_interval": detection.share_interval(correct.sum(), len(correct)),
            "alarm_interval": detection.share_interval(known.unknown.sum(), len(correct)),
        },
        sets=(sets := [_set_figures(findings, group) for group in findings.unknown]),
        overall=_overall(sets, findings.left_out) if sets else None,
        slider=slider(findings),
        charts=_charts(findings),
        classes=_class_rows(findings),
    )


def _set_figures(findings: Findings, group: Group) -> dict[str, Any]:
    verdicts, scores = group.verdicts, findings.scores(group)
    return {
        "name": group.name,
        "images": len(verdicts.score),
        "caught": float(verdicts.unknown.mean()),
        "caught_interval": detection.share_interval(verdicts.unknown.sum(), len(verdicts.score)),
        "auroc": detection.auroc(*scores),
        "auroc_interval": detection.auroc_interval(*scores),
        "mistaken_for": mistaken_for(verdicts, findings.model["classes"]) or "",
    }


def _overall(sets: list[dict[str, Any]], left_out: bool) -> dict[str, Any]:
    """Classes left out count equally, as the next new kind could resemble any; sets, by size."""
    caught, counts = (np.array([one[key] for one in sets]) for key in ("caught", "images"))
    share = float(caught.mean() if left_out else np.average(caught, weights=counts))
    total = round(len(sets) ** 2 / (1 / counts).sum()) if left_out else int(counts.sum())
    interval = detection.share_interval(share * total, total)
    return {"caught": share, "interval": interval, "least": caught.min(), "most": caught.max()}


def _charts(findings: Findings) -> dict[str, charts.Chart]:
    known, classes, found = findings.known, findings.model["classes"], {}
    if findings.unknown:
        curves = {one.name: detection.roc_curve(*findings.scores(one)) for one in findings.unknown}
        found["roc"] = charts.curves_chart(curves, "False alarms", "Caught", findings.false_alarm)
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


def _class_rows(findings: Findings) -> list[dict[str, Any]]:
    """With many classes, those with the most mistakes and false alarms."""
    known, names = findings.known, findings.model["classes"]
    trouble = np.bincount(known.labels, ~known.correct | known.verdicts.unknown, len(names))
    shown = np.sort(np.argsort(-trouble, kind="stable")[:MOST_CLASSES_SHOWN])
    rows = []
    for label in shown:
        own = known.verdicts.rows(np.flatnonzero(known.labels == label))
        rows.append(
            {
                "name": names[label],
                "images": len(own.score),
                "guesses": np.bincount(own.guess, minlength=len(names))[shown].tolist(),
                "alarms": int(own.unknown.sum()),
                "interval": detection.share_interval(own.unknown.sum(), max(1, len(own.score))),
            }
        )
    return rows
