"""The report: one HTML file that needs nothing else."""

import base64
import io
from pathlib import PurePath
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from demur.base.files import PathLike, write_text
from demur.metrics import detection
from demur.metrics.records import known_figures, mistaken_for
from demur.report import charts
from demur.report.findings import Findings, Group

MOST_CLASSES_SHOWN = 20
_THUMBNAIL = 128
_BINS = 48
_STOPS = 400  # of the slider


def write_page(path: PathLike, findings: Findings) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("demur.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=lambda share, digits=0: f"{share:.{digits}%}",
        span=lambda ends: f"{100 * ends[0]:.0f} to {ends[1]:.0%}",
        thumbnail=_thumbnail,
        file_name=lambda text: PurePath(text).name,
    )
    known, correct = findings.known.verdicts, findings.known.correct
    page = environment.get_template("report.html").render(
        findings=findings,
        model=findings.model,
        known={
            **known_figures(known, findings.known.labels),
            "images": len(correct),
            "accuracy_interval": detection.share_interval(correct.sum(), len(correct)),
            "alarm_interval": detection.share_interval(known.unknown.sum(), len(correct)),
        },
        sets=(sets := [_set_figures(findings, group) for group in findings.unknown]),
        overall=_overall(sets, findings.left_out) if sets else None,
        slider=_slider(findings),
        charts=_charts(findings),
        classes=_class_rows(findings),
    )
    write_text(path, page)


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


def _slider(findings: Findings) -> dict[str, Any]:
    """Counts above each stop, not the scores themselves, so the page stays small."""

    def margins(group: Group) -> np.ndarray:
        scores = group.verdicts.score.astype(np.float64)
        per_class = len(findings.thresholds) > 1
        return scores - np.array(findings.thresholds)[group.verdicts.guess] if per_class else scores

    start = findings.thresholds[0] if len(findings.thresholds) == 1 else 0.0
    series = [(findings.known.name, margins(findings.known))]
    series += [(group.name, margins(group)) for group in findings.unknown]
    if findings.left_out and findings.unknown:
        series[1:] = [("left-out classes", np.concatenate([scores for _, scores in series[1:]]))]
    low, high = np.quantile(np.concatenate([scores for _, scores in series]), [0.002, 0.99])
    low, high = min(low, start), max(high, start, np.quantile(series[0][1], 0.99))
    step = max(high - low, 1e-9) / _STOPS
    first = int(np.ceil((start - low) / step))
    stops = start + step * (np.arange(_STOPS + 2) - first)
    edges = np.linspace(stops[0], stops[-1], _BINS + 1)
    return {
        "stops": stops.tolist(),
        "start": first,
        "series": [
            {
                "name": name,
                "colour": charts.COLOURS[index % len(charts.COLOURS)],
                "total": len(scores),
                "above": (len(scores) - np.searchsorted(np.sort(scores), stops, "right")).tolist(),
                "bins": np.histogram(scores.clip(edges[0], edges[-1]), edges)[0].tolist(),
            }
            for index, (name, scores) in enumerate(series)
        ],
    }


def _charts(findings: Findings) -> dict[str, str]:
    known, classes = findings.known, findings.model["classes"]
    figures = {"reliability": charts.reliability_chart(known.verdicts.confidence, known.correct)}
    if findings.unknown:
        curves = {one.name: detection.roc_curve(*findings.scores(one)) for one in findings.unknown}
        figures["roc"] = charts.curves_chart(curves, "False alarms", "Caught", findings.false_alarm)
    present = np.unique(known.feature_labels)
    groups = {classes[label]: known.features[known.feature_labels == label] for label in present}
    if len(groups) > len(charts.COLOURS) * 2:
        groups = {"known": known.features}
    others = (
        {} if findings.left_out else {f"? {one.name}": one.features for one in findings.unknown}
    )
    figures["map"] = charts.map_chart({**groups, **others}, list(others))
    return {name: _data_uri("png", charts.to_png(figure)) for name, figure in figures.items()}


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


def _thumbnail(pixels: np.ndarray) -> str:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    kind = "png" if max(image.size) <= 64 else "jpeg"
    image.save(buffer, kind)
    return _data_uri(kind, buffer.getvalue())


def _data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
