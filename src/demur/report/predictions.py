"""The page of `predict --report`: why each image got its answer."""

import heapq
from dataclasses import dataclass, replace

import numpy as np

from demur.base.files import PathLike
from demur.report import rendering
from demur.report.cards import NearestExamples, Picture
from demur.runtime.predictor import PredictedImage, Predictor
from demur.runtime.verdicts import Prediction, full_path

MOST_SHOWN = 200
_NEIGHBOURS = _TOP = 3


@dataclass(frozen=True)
class _Case:
    row: Prediction
    pictures: list[Picture]
    top: list[tuple[str, float]]
    reason: str | None


class PredictionReport:
    """Keeps only the images that it will show: unknown ones first, then unsure ones."""

    def __init__(self, path: PathLike, model: Predictor, false_alarm: float) -> None:
        self.path, self.model, self.false_alarm = path, model, false_alarm
        self.kept: list[tuple[tuple[float, ...], PredictedImage]] = []
        self.unreadable: list[Prediction] = []
        self.total = self.total_unreadable = 0
        state = getattr(model, "state", None)  # an export has no examples
        self.examples = None if state is None else NearestExamples(state)

    def add(self, answer: PredictedImage) -> None:
        row = answer.row
        if row.score is None:
            self.total_unreadable += 1
            self.unreadable += [replace(row, path=full_path(row))] * (
                len(self.unreadable) < MOST_SHOWN
            )
            return
        self.total += 1
        rank = bool(row.unknown), bool(row.unsure), row.score, -self.total
        keep = heapq.heappush if len(self.kept) < MOST_SHOWN else heapq.heappushpop
        keep(self.kept, (rank, answer))

    def write(self, headline: str) -> None:
        cases = [self._case(answer) for _, answer in sorted(self.kept, reverse=True)]
        rendering.write(
            self.path,
            "predictions.html",
            (picture for case in cases for picture in case.pictures),
            title="Predictions",
            headline=headline,
            report=self,
            cases=cases,
            has_examples=self.examples is not None and any(self.examples.found.values()),
            has_heat="heat_map" in self.model._gives,
        )

    def _case(self, answer: PredictedImage) -> _Case:
        (row, source, columns), model = answer, self.model
        assert source is not None
        path = full_path(row)
        row = replace(row, path=path)
        pictures = [Picture.of(source, model.preprocess, "This image", path)]
        if answer.heat_map is not None:
            pictures.append(Picture.of_heat(source, model.preprocess, path, answer.heat_map))
        if self.examples is not None:
            pictures += self.examples.beside(columns["features"], _NEIGHBOURS)
        chances = np.nan_to_num(columns["probabilities"])
        top = [(model.classes[k], chances[k]) for k in np.argsort(-chances, kind="stable")[:_TOP]]
        return _Case(row, pictures, top if len(top) > 1 else [], columns.get("reason"))
