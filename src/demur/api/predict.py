"""The `predict` command's work beside its rows: a count, heat maps and a report."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from demur.base.files import PathLike
from demur.base.messages import say
from demur.datasets.sources import Data
from demur.report.copies import write_heat_map
from demur.report.predictions import PredictionReport
from demur.runtime.predictor import Predictor
from demur.runtime.verdicts import Prediction


class Predicting:
    def __init__(
        self,
        model: Predictor,
        false_alarm: float | None,
        cache: bool,
        heat_maps: Path | None,
        report: PathLike | None,
    ) -> None:
        wants_heat = heat_maps is not None or (report is not None and "heat_map" in model.gives)
        decider = model.decider if report is None else model.explainer
        self.decide = decider(false_alarm, cache, wants_heat)
        self.model, self.heat_maps, self.rate = model, heat_maps, false_alarm or model.false_alarm
        self.report = None if report is None else PredictionReport(report, model, self.rate)
        self.counts: Counter[str] = Counter()
        self.pending: Iterator[Prediction] = iter(())

    def rows(
        self, inputs: Data, top: int | None, data_root: str | None, show_progress: bool
    ) -> Iterator[Prediction]:
        self.pending = self._rows(inputs, top, data_root, show_progress)
        return self.pending

    def _rows(
        self, inputs: Data, top: int | None, data_root: str | None, show_progress: bool
    ) -> Iterator[Prediction]:
        for answer in self.model.answers(inputs, self.decide, top, data_root, show_progress):
            row = answer.row
            if row.error is None:
                self.counts.update(images=1, unknown=bool(row.unknown), unsure=bool(row.unsure))
                if self.heat_maps is not None:
                    write_heat_map(answer, self.model.preprocess, self.heat_maps)
            if self.report is not None:
                self.report.add(answer)
            yield row

    def finish(self) -> None:
        if self.report is not None or self.heat_maps is not None:
            for _ in self.pending:  # whoever read the rows has left; the files are still wanted
                pass
        if self.counts["images"]:
            say(self.count)
        if self.report is not None:
            self.report.write(self.count)

    @property
    def count(self) -> str:
        images, unknown, unsure = (self.counts[key] for key in ("images", "unknown", "unsure"))
        expected = self.rate * images
        figure = f"{expected:,.0f}" if expected >= 10 else f"{expected:.2g}"
        text = f"{unknown:,} of {images:,} images are unknown; {figure} are expected by chance."
        return f"{text} {unsure:,} more are unsure." if unsure else text
