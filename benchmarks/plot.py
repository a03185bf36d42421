"""Draws docs/auroc-time.png from docs/auroc-time.csv."""

import csv
from pathlib import Path

from demur.report import charts

DOCS = Path(__file__).parents[1] / "docs"


def main():
    with (DOCS / "auroc-time.csv").open() as file:
        points = [(r["series"], r["name"], r["minutes"], r["auroc"]) for r in csv.DictReader(file)]
    figure, axes = charts.grid(size=(7, 4.2))
    panel = axes[0, 0]
    for series in dict.fromkeys(point[0] for point in points):
        own = [(name, float(x), float(y)) for kind, name, x, y in points if kind == series]
        marker = "o" if series.startswith("demur") else "s"
        panel.plot([x for _, x, _ in own], [y for _, _, y in own], marker, label=series)
        for name, x, y in own:
            place = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
            panel.annotate(name, (x, y), fontsize=8, **place)
    panel.set(xscale="log", xlabel="Training time, minutes", ylabel="AUROC, %")
    panel.set_title("CIFAR-10 against CIFAR-100", fontsize=11)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.margins(0.1)
    panel.legend(frameon=False, fontsize=8, loc="lower right")
    (DOCS / "auroc-time.png").write_bytes(charts.to_png(figure))


if __name__ == "__main__":
    main()
