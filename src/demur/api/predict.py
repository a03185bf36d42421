"""The `predict` command's work beside its rows: a count, heat maps and a report."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from demur.base.files import PathLike
from demur.base.keywords import DataKwargs, data_keywords
from demur.base.messages import say
from demur.base.scratch import sweep
from demur.base.text import counted
from demur.datasets.clips import expected_images, frame_by_frame, parts_in
from demur.datasets.dataset import Dataset
from demur.datasets.options import DataOptions
from demur.datasets.resolve import Data
from demur.datasets.unlabelled import prediction_inputs
from demur.images.decode import Cutter
from demur.report.copies import write_heat_map
from demur.report.predictions import PredictionReport
from demur.runtime.predictor import Predictor, predicted_images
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
        wants_heat = heat_maps is not None or (report is not None and "heat_map" in model._gives)
        decider = model._decider if report is None else model._explainer
        self.decide = decider(false_alarm, cache, wants_heat)
        self.model, self.heat_maps, self.rate = model, heat_maps, false_alarm or model.false_alarm
        self.report = None if report is None else PredictionReport(report, model, self.rate)
        if heat_maps is not None:
            sweep(heat_maps)
        self.counts: Counter[str] = Counter()
        self.pending: Iterator[Prediction] = iter(())
        self.parts: list[str] = []  # which of `frame` and `box` some of the rows have

    def rows(
        self, inputs: Data, top: int | None, options: DataKwargs, show_progress: bool
    ) -> Iterator[Prediction]:
        reading = DataOptions(**data_keywords(options))
        datasets = list(prediction_inputs(inputs, reading, self.model.preprocess.version))
        self.parts = parts_in(datasets)
        expected = expected_images(datasets, reading.every) if show_progress else None
        self.pending = self._rows(frame_by_frame(datasets, reading.every), top, expected)
        return self.pending

    def _rows(
        self, datasets: Iterator[Dataset], top: int | None, expected: int | None
    ) -> Iterator[Prediction]:
        cut = Cutter(self.model.preprocess)
        for answer in predicted_images(self.model, datasets, self.decide, top, expected):
            row = answer.row
            if row.error is None:
                self.counts.update(images=1, unknown=bool(row.unknown), unsure=bool(row.unsure))
                if self.heat_maps is not None:
                    write_heat_map(answer, cut, self.heat_maps)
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
        verb = _verb(1 if images == 1 else unknown)
        text = (
            f"{unknown:,} of {counted(images, 'image')} {verb} unknown; "
            f"{figure} {_verb(figure)} expected by chance."
        )
        return f"{text} {unsure:,} more {_verb(unsure)} unsure." if unsure else text


def _verb(count: int | str) -> str:
    return "is" if str(count) == "1" else "are"
