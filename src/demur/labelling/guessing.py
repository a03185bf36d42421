"""What the labels so far say of every image."""

import numpy as np

from demur.labelling.labels import Labels
from demur.labelling.pool import Pool
from demur.labelling.quick_model import Examples, QuickModel
from demur.labelling.views import Guesses


class Guesser:
    """It fits again only when the labels have changed, or labelled images have been read."""

    def __init__(self, pool: Pool, labels: Labels, known: Examples | None = None) -> None:
        self._pool, self._labels, self._known = pool, labels, known
        self._fitted_on: dict[int, str] = {}
        self._classes: list[str] = []
        self._guesses: tuple[int, Guesses] | None = None  # and how many images were done
        self.model: QuickModel | None = None

    def guesses(self) -> Guesses:
        named = {n: name for n, name in self._labels.named.items() if self._pool.is_read[n]}
        if named != self._fitted_on or self._labels.classes != self._classes:
            self._fit(named)
        if self._guesses is None or self._guesses[0] != self._pool.done:
            self._guesses = self._pool.done, self._guess()
        return self._guesses[1]

    def _fit(self, named: dict[int, str]) -> None:
        classes, self.model, self._guesses = self._labels.classes, None, None
        if named and len(classes if self._known is not None else set(named.values())) > 1:
            place = {name: index for index, name in enumerate(classes)}
            given = self._pool.vectors[list(named)], np.array([place[n] for n in named.values()])
            self.model = QuickModel.fit(given, len(classes), self._known)
        self._fitted_on, self._classes = named, classes

    def _guess(self) -> Guesses:
        pool, model, suspects = self._pool, self.model, []
        if model is not None:
            probabilities, named = model.probabilities(pool.vectors), np.array([*self._fitted_on])
            probabilities[named[model.is_tested]] = model.held_out[model.is_tested]
            suspects = named[model.suspects].tolist()
        elif pool.probabilities is not None:
            probabilities = pool.probabilities
        else:
            return Guesses({}, {})
        numbers = np.flatnonzero(pool.is_read).tolist()
        names = [self._classes[label] for label in probabilities[numbers].argmax(axis=1)]
        confidence = dict(zip(numbers, probabilities[numbers].max(axis=1).tolist(), strict=True))
        return Guesses(dict(zip(numbers, names, strict=True)), confidence, suspects)
