"""One person's labelling of one folder. Its methods may be called from any thread."""

import contextvars
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from demur.base.errors import DemurError, first_line, look_up
from demur.base.messages import logger, say, warn
from demur.base.text import duration, printable
from demur.datasets.dataset import Dataset
from demur.images.pictures import data_uri, encoded
from demur.labelling import views
from demur.labelling.choosing import groups_to_label
from demur.labelling.describing import Described, Describer
from demur.labelling.guessing import Guesser
from demur.labelling.labels import Labels
from demur.labelling.pool import Pool
from demur.labelling.quick_model import Examples
from demur.labelling.table import REFUSED
from demur.labelling.views import Group, Guesses


@dataclass(frozen=True)
class Goal:
    """The model that the labels are for."""

    output: Path
    save: Callable[[dict[Path, str], list[Path]], str]  # named and refused images; says how it went
    review: Callable[[list[Path]], dict[str, Any]] | None = None  # of a model to teach
    known: Examples | None = None  # what that model keeps of its classes


class Session:
    """Whatever runs a network does so on one thread, a batch or a save at a time."""

    def __init__(
        self, folder: Path, images: list[Path], labels: Labels, describer: Describer, goal: Goal
    ) -> None:
        self.folder, self.images, self.labels, self.goal = folder, images, labels, goal
        # A page from an earlier run may show other images under these numbers, and these names.
        self.listing = secrets.token_hex(8)
        self._describer, self._pool = describer, Pool(len(images))
        self._guesser = Guesser(self._pool, labels, goal.known)
        self._lock, self._worker, self._is_closed = threading.RLock(), ThreadPoolExecutor(1), False
        self._round: list[Group] = []
        self._read_at_round, self._passed = 0, set[int]()
        self._confirmed: dict[int, str] = {}  # labels that were given twice
        self._review: dict[str, Any] | None = None
        self._review_groups: list[Group] = []
        self._saved: tuple[dict[int, str], str] | None = None  # the labels, and what was said
        self._jobs, self._is_saving, self._error = 0, False, ""

    def start(self) -> None:
        """Labelled images are read first, and then the others in random order, so that the first
        groups already stand for the whole folder."""
        order = np.random.default_rng(0).permutation(len(self.images))
        order = order[np.argsort(~np.isin(order, list(self.labels.of)), kind="stable")]
        batches = self._describer.batches(Dataset.of(self.folder.name, self.images), order)
        self._later(lambda: self._read_on(batches))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._is_saving:
            say("Finishing the model first.")
        self._worker.shutdown()

    def give(self, numbers: Sequence[int], name: str | None, refuse: bool = False) -> str | None:
        """Without a name, their labels are taken away. Returns the label."""
        with self._lock:
            label = REFUSED if refuse else None if name is None else self.labels.class_called(name)
            again = [n for n in self._checked(numbers) if self.labels.of.get(n) == label]
            self._confirmed |= dict.fromkeys(again, label) if label else {}
            self.labels.give(numbers, label)
            return label

    def rename(self, old: str, new: str) -> str:
        with self._lock:
            return self.labels.rename(old, new)

    def undo(self) -> list[int]:
        with self._lock:
            return self.labels.undo()

    def redo(self) -> list[int]:
        with self._lock:
            return self.labels.redo()

    def pass_round(self) -> None:
        """Offer other groups than those that are left."""
        with self._lock:
            self._passed |= {number for group in self._round for number in group.numbers}
            self._round = []

    def save(self) -> None:
        with self._lock:
            if not self._is_saving:
                labels, self._is_saving, self._error = dict(self.labels.of), True, ""
                self._later(lambda: self._save(labels))

    def picture(self, number: int, side: int) -> str:
        image = self.images[self._checked([number])[0]]
        return data_uri(encoded(self._describer.preprocess.upright(image, side)))

    def state(
        self, view: str | None = None, at: int = 0, numbers: Sequence[int] = ()
    ) -> dict[str, Any]:
        """All that the page shows: one group of a view, or else the images of `numbers`."""
        with self._lock:
            self.labels.refresh()
            guesses = self._guesser.guesses()
            offered = self._views(guesses)
            groups = look_up("view", view := view or next(iter(offered)), offered)
            at = max(0, min(at, len(groups) - 1))
            group = Group("", "", self._checked(numbers)) if numbers else [*groups, None][at]
            return {
                **self._progress(),
                **self._figures(),
                "views": {name: sum(len(g.numbers) for g in own) for name, own in offered.items()},
                "view": view,
                "at": at,
                "groups": len(groups),
                "group": group and self._shown(group, guesses),
            }

    def _views(self, guesses: Guesses) -> dict[str, list[Group]]:
        labels = self.labels.of
        unlabelled = [n for n in np.flatnonzero(self._pool.is_read).tolist() if n not in labels]
        review = views.untouched(self._review_groups, labels)
        in_review = {number for group in review for number in group.numbers}
        others = [number for number in unlabelled if number not in in_review]
        return ({"review": review} if self.goal.review else {}) | {
            "next": self._next(unlabelled),
            "unsure": views.unsure(guesses, others),
            "guesses": views.by_guess(guesses, others),
            "mislabelled": views.mislabelled(guesses, labels, self._confirmed),
            "labelled": views.by_label(labels, self.labels.classes),
        }

    def _next(self, unlabelled: list[int]) -> list[Group]:
        """A round of groups stays as it is, until it is done or far more images are read."""
        read = np.flatnonzero(self._pool.is_read)
        left = views.untouched(self._round, self.labels.of)
        if (left and len(read) < 2 * self._read_at_round) or not unlabelled:
            return left
        if self._passed.issuperset(unlabelled):
            self._passed.clear()
        names = [
            self.labels.of.get(n, REFUSED if n in self._passed else None) for n in read.tolist()
        ]
        groups = groups_to_label(self._pool.vectors[read], names)
        self._round = views.similar(read[rows].tolist() for rows in groups)
        self._read_at_round = len(read)
        return self._round

    def _shown(self, group: Group, guesses: Guesses) -> dict[str, Any]:
        images = [
            {
                "number": number,
                "name": printable(self.images[number].relative_to(self.folder).as_posix()),
                "label": self.labels.of.get(number),
                "guess": guesses.names.get(number),
                "confidence": guesses.confidence.get(number),
            }
            for number in group.numbers
        ]
        is_open = group not in self._review_groups and images[0]["label"] is None
        suggestion = group.suggestion or (guesses.commonest(group.numbers) if is_open else None)
        about = {"title": group.title, "note": group.note, "label": group.label}
        return about | {"suggestion": suggestion, "images": images}

    def _progress(self) -> dict[str, Any]:
        seconds = self._pool.seconds_left
        is_saved = self._saved is not None and self._saved[0] == self.labels.of
        return {
            "listing": self.listing,
            "folder": printable(str(self.folder)),
            "table": printable(str(self.labels.path)),
            "output": printable(str(self.goal.output)),
            "images": len(self.images),
            "done": self._pool.done,
            "unreadable": len(self._pool.errors),
            "time_left": None if seconds is None else duration(seconds),
            "busy": self._jobs > 0,
            "saving": self._is_saving,
            "saved": printable(self._saved[1]) if self._saved and is_saved else None,
            "error": self._error,
            "review": self._review and [self._review["verdict"], *self._review["advice"]],
        }

    def _figures(self) -> dict[str, Any]:
        labels, model = self.labels, self._guesser.model
        return {
            "classes": [{"name": one, "count": len(labels.having(one))} for one in labels.classes],
            "labelled": len(labels.named),
            "refused": len(labels.having(REFUSED)),
            "accuracy": model and model.accuracy,
            "tested": int(model.is_tested.sum()) if model else 0,
            "can_undo": labels.can_undo,
            "can_redo": labels.can_redo,
        }

    def _checked(self, numbers: Sequence[int]) -> Sequence[int]:
        if outside := [number for number in numbers if not 0 <= number < len(self.images)]:
            raise DemurError(f"There is no image {outside[0]}.")
        return numbers

    def _read_on(self, batches: Iterator[Described]) -> None:
        if (batch := next(batches, None)) is not None:
            for number, why in batch.errors.items():
                warn(f"Skipped {self.images[number]}: {why}.")
            with self._lock:
                self._pool.add(batch)
            self._later(lambda: self._read_on(batches))
        elif not self._pool.is_read.any():
            raise DemurError(f"None of the images of {self.folder} can be read.")
        elif self.goal.review:
            read = np.flatnonzero(self._pool.is_read).tolist()
            figures = self.goal.review([self.images[number] for number in read])
            groups = views.of_review(figures, {str(self.images[n]): n for n in read})
            with self._lock:
                self._review, self._review_groups = figures, groups

    def _save(self, labels: dict[int, str]) -> None:
        try:
            given = {self.images[number]: labels[number] for number in sorted(labels)}
            named = {image: name for image, name in given.items() if name != REFUSED}
            said = self.goal.save(named, [image for image in given if image not in named])
            said = f"{said} {self.labels.about_absent}".strip()
            say(said)
            self._saved = labels, said
        finally:
            self._is_saving = False

    def _later(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except Exception as error:  # the page must hear of it, and the labels go on
                self._error = printable(first_line(error) or repr(error))
                logger.error("Error: %s", self._error, exc_info=not isinstance(error, DemurError))
            finally:
                with self._lock:
                    self._jobs -= 1

        with self._lock:
            if not self._is_closed:
                self._jobs += 1
                self._worker.submit(contextvars.copy_context().run, run)
