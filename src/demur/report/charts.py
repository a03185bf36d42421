"""Charts, as matplotlib figures that touch no global state."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from demur.base.text import printable
from demur.metrics.reliability import reliability

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c6d31")
_MARKS = {"-": "━━", "--": "╍╍", ":": "┉┉"}
Curve = tuple[np.ndarray, np.ndarray]


class Chart(NamedTuple):
    """For a page, which sets the legend as text: there a name of any length and script fits."""

    png: bytes
    legend: list[tuple[str, str, str]]  # a name, its colour and its mark

    @classmethod
    def of(cls, figure: Figure, names: Sequence[str] = (), crossed: Sequence[str] = ()) -> "Chart":
        panel, legend = figure.axes[0], []
        artist: Any
        for name, artist in zip(names, panel.get_legend_handles_labels()[0], strict=False):
            if isinstance(artist, Line2D):
                colour, mark = to_hex(artist.get_color()), _MARKS[str(artist.get_linestyle())]
            else:
                colour, mark = to_hex(artist.get_facecolor()[0]), "✕" if name in crossed else "●"
            legend.append((name, colour, mark))
        if drawn := panel.get_legend():
            drawn.remove()
        return cls(to_png(figure), legend)


def label(text: str, most: int = 24) -> str:
    """matplotlib reads $...$ as mathematics, and hides a legend entry that starts with _."""
    text = printable(text)
    text = text if len(text) <= most else text[: most - 1] + "…"
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def grid(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.6, 4)
) -> tuple[Figure, Any]:
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_prop_cycle(color=COLOURS)
    return figure, axes


def to_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return buffer.getvalue()


def draw_curves(panel: Any, curves: Mapping[str, Curve], x: str, y: str) -> None:
    for index, (name, (across, up)) in enumerate(curves.items()):
        style = ("-", "--", ":")[index // len(COLOURS) % 3]
        panel.plot(100 * across, 100 * up, style, label=label(name, 32))
    panel.set(xlabel=f"{x}, %", ylabel=f"{y}, %")
    if 0 < len(curves) <= 16:
        panel.legend(frameon=False, fontsize=8)


def curves_chart(
    curves: Mapping[str, Curve], x: str, y: str, mark: float | None = None, skipped_colours: int = 0
) -> Chart:
    figure, axes = grid()
    axes[0, 0].set_prop_cycle(color=COLOURS[skipped_colours:] + COLOURS[:skipped_colours])
    draw_curves(axes[0, 0], curves, x, y)
    if mark is not None:
        axes[0, 0].axvline(100 * mark, color="#888", linewidth=1, linestyle=":")
    return Chart.of(figure, list(curves))


def reliability_chart(confidence: np.ndarray, correct: np.ndarray) -> Chart:
    counts, sure, right = reliability(confidence, correct)
    figure, axes = grid()
    axes[0, 0].plot([0, 100], [0, 100], color="#888", linewidth=1, linestyle=":")
    axes[0, 0].scatter(100 * sure, 100 * right, s=12 + 260 * counts / counts.max(), alpha=0.75)
    axes[0, 0].set(xlabel="Confidence, %", ylabel="Accuracy, %")
    return Chart.of(figure)


def embedded(features: np.ndarray) -> np.ndarray:
    """Two dimensions by t-SNE. Callers pass a bounded sample."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    points = np.nan_to_num(features.astype(np.float64), posinf=0, neginf=0)
    if len(points) < 5 or points.shape[1] < 2 or np.ptp(points, axis=0).max() < 1e-9:
        return np.zeros((len(points), 2))
    points = PCA(min(50, *points.shape), random_state=0).fit_transform(points)
    perplexity = min(30, (len(points) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=400, random_state=0).fit_transform(points)


def draw_map(panel: Any, groups: Mapping[str, np.ndarray], crossed: Sequence[str] = ()) -> None:
    """Groups named in `crossed` are drawn as dark crosses."""
    points = embedded(np.concatenate(list(groups.values())))
    ends = np.cumsum([len(features) for features in groups.values()])
    greys = iter(np.resize(["#111", "#777", "#600", "#046"], len(groups)))
    for name, part in zip(groups, np.split(points, ends[:-1]), strict=True):
        style = {"marker": "x", "color": next(greys), "linewidths": 0.7} if name in crossed else {}
        panel.scatter(*part.T, s=10, alpha=0.7, label=label(name), **{"linewidths": 0, **style})
    panel.set_axis_off()
    if len(groups) <= 16:
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": 2}
        panel.legend(frameon=False, fontsize=8, markerscale=1.6, **place)


def map_chart(groups: Mapping[str, np.ndarray], crossed: Sequence[str]) -> Chart:
    figure, axes = grid()
    draw_map(axes[0, 0], groups, crossed)
    return Chart.of(figure, list(groups), crossed)
