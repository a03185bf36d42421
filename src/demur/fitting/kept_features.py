"""Between images and the rows of `TrainingFeatures`, in both directions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from demur.augment.fixed_views import PLAIN, View
from demur.calibration.conformal import images_needed
from demur.calibration.splits import units
from demur.datasets.dataset import Dataset
from demur.datasets.store import DecodedImages
from demur.features import runner
from demur.features.outputs import Pass
from demur.fitting.cross_fit import needs_of
from demur.fitting.features import Extractor, FeatureMemory
from demur.model.seen import short_keys
from demur.model.state import ModelState
from demur.model.training_features import CORRUPTED, FITTED, TrainingFeatures, spread_rows
from demur.networks.network import FEATURES, Classifier
from demur.runtime.verdicts import Verdicts
from demur.scores.corrections import CORRUPTION

# These bound the file, and the time that teaching takes.
_MOST_IMAGES, _MOST_BYTES = 5000, 40e6  # corrupted views add up to half as much again
_IMAGES_AT_ONCE = 256


def table_of(
    images: DecodedImages,
    labels: np.ndarray,
    vectors: Mapping[str, np.ndarray],
    role: int = FITTED,
    number: int = 0,
) -> TrainingFeatures:
    """`number` is that of the round."""
    labels, same = labels.astype(np.int64), np.ones(len(images), np.int64)
    keys, copies = short_keys(images.keys), images.near_duplicates
    groups = _least_keys(keys, units(images)), keys if copies is None else _least_keys(keys, copies)
    columns = keys, labels, role * same, *groups, number * same, labels, same == 0
    return TrainingFeatures(*columns, vectors)


def _least_keys(keys: np.ndarray, groups: np.ndarray) -> np.ndarray:
    least = np.full(groups.max() + 1, keys.max())
    np.minimum.at(least, groups, keys)
    return least[groups]


def judged(
    table: TrainingFeatures, rows: np.ndarray, verdicts: Verdicts[np.ndarray]
) -> TrainingFeatures:
    guesses, unknown = table.guesses.copy(), table.unknown.copy()
    guesses[rows], unknown[rows] = verdicts.guess, verdicts.unknown
    return replace(table, guesses=guesses, unknown=unknown)


def sample_rows(images: DecodedImages, labels: np.ndarray, most: int) -> np.ndarray:
    return spread_rows(short_keys(images.keys), labels, 0 * labels, units(images), most)


def without_pixels(table: TrainingFeatures, classes: Sequence[str]) -> DecodedImages:
    """For the code that splits and fits, which asks an `Extractor` for all that it sees."""
    pixels, rows = np.empty((len(table), 0, 0, 3), np.uint8), np.arange(len(table))
    groups = table.groups.astype(str).astype(object)
    dataset = Dataset("the kept images", pixels, rows, table.labels, tuple(classes), groups)
    keys = np.array([b"%015x" % key for key in table.keys])
    return DecodedImages(dataset, pixels, rows, keys, near_duplicates=table.duplicates)


class Vectors:
    """What one model's score reads of an image, in half precision. A vector's name is the number
    of its pass and its source; a grid of cells is averaged at the model's places."""

    def __init__(self, state: ModelState) -> None:
        self.state, self.needs = state, needs_of([state.detector.spec], state.views)
        self.passes: list[Pass] = list(runner.passes_for(self.needs))
        self.has_corrupted = state.detector.spec.has(CORRUPTION)

    def room(self, extractor: Extractor, images: DecodedImages) -> int:
        """For how many images the file has room."""
        one = self.of(extractor, images.subset(np.arange(1)), np.zeros(1, bool))
        return self.room_for(one)

    def room_for(self, vectors: Mapping[str, np.ndarray]) -> int:
        each = sum(one.itemsize * one.shape[1] for k, one in vectors.items() if CORRUPTED not in k)
        most = min(_MOST_IMAGES, int(_MOST_BYTES / each))
        return max(most, 2 * images_needed(self.state.false_alarm), 4 * len(self.state.classes))

    def of(
        self, extractor: Extractor, images: DecodedImages, is_corrupted: np.ndarray
    ) -> dict[str, np.ndarray]:
        """An image without a corrupted view stands in for it, as one that corruption left alone."""
        plain = self._read(extractor, images, False)
        if not self.has_corrupted:
            return plain
        corrupted = {name: one.copy() for name, one in plain.items()}
        if len(rows := np.flatnonzero(is_corrupted)):
            for name, one in self._read(extractor, images.subset(rows), True).items():
                corrupted[name][rows] = one
        return plain | {CORRUPTED + name: one for name, one in corrupted.items()}

    def extractor(self, table: TrainingFeatures, networks: Sequence[Classifier]) -> Extractor:
        """It answers for the images of `without_pixels(table)`."""
        memories = [_KeptMemory(table, self.passes, index) for index in range(len(networks))]
        return Extractor(networks, memories)

    @torch.no_grad()
    def _read(
        self, extractor: Extractor, images: DecodedImages, is_corrupted: bool
    ) -> dict[str, np.ndarray]:
        for index, view in self.passes:  # all at once, under one progress bar
            assert isinstance(view, View)
            extractor.memories[index].records(images, view, is_corrupted)
        readouts, pieces = self.state.detector.readouts, []
        for rows in np.array_split(np.arange(len(images)), -(-len(images) // _IMAGES_AT_ONCE)):
            outputs = extractor.remembered(images.subset(rows), self.needs, is_corrupted)
            found = {
                f"{number}.{FEATURES}": outputs.passes[one].features
                for number, one in enumerate(self.passes)
            }
            for readout in () if readouts is None else readouts.each:
                number = self.passes.index((readout.spec.network, PLAIN))
                found[f"{number}.{readout.spec.source}"] = readout.vectors(outputs)
            pieces.append({name: one.half().cpu().numpy() for name, one in found.items()})
        return {name: np.concatenate([one[name] for one in pieces]) for name in pieces[0]}


class _KeptMemory(FeatureMemory):
    def __init__(self, table: TrainingFeatures, passes: list[Pass], network: int) -> None:
        self.table, self.passes, self.network = table, passes, network

    def records(
        self, images: DecodedImages, view: View = PLAIN, is_corrupted: bool = False
    ) -> list[np.ndarray]:
        prefix = f"{CORRUPTED * is_corrupted}{self.passes.index((self.network, view))}."
        vectors = self.table.vectors
        own = {k.removeprefix(prefix): v for k, v in vectors.items() if k.startswith(prefix)}
        records = np.empty((len(images), 1), [(k, np.float32, v.shape[1:]) for k, v in own.items()])
        for name, column in own.items():
            records[name][:, 0] = column[images.rows]
        return list(records)


def kept_features(
    state: ModelState,
    extractor: Extractor,
    images: DecodedImages,
    labels: np.ndarray,
    role: int = FITTED,
    verdicts: Verdicts[np.ndarray] | None = None,
) -> TrainingFeatures:
    """A sample of images that `extractor` has seen, for which no network runs again."""
    vectors = Vectors(state)
    rows = sample_rows(images, labels, vectors.room(extractor, images))
    sample, seen = images.subset(rows), extractor.memories[0].memory.get((PLAIN, True), {})
    is_corrupted = np.array([key in seen for key in sample.keys])
    table = table_of(sample, labels[rows], vectors.of(extractor, sample, is_corrupted), role)
    if sample.whole_units is not None:  # teaching parts them again, if they are still too few
        table = replace(table, groups=_least_keys(table.keys, sample.whole_units))
    if verdicts is None:
        return table
    return replace(table, guesses=verdicts.guess[rows], unknown=verdicts.unknown[rows])


def bounded(state: ModelState, *tables: TrainingFeatures) -> TrainingFeatures:
    table = TrainingFeatures.joined(tables)
    return table.bounded(Vectors(state).room_for(table.vectors))
