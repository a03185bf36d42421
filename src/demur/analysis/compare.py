"""Two models' answers on the same images: numbers in, numbers out."""

from typing import Any, NamedTuple

import numpy as np

from demur.metrics import detection

Measure = dict[str, Any]
_DECIDING = {
    "named_rightly": "naming known images",
    "named_wrongly": "avoiding wrong names",
    "shared_named_rightly": "naming the classes that both know",
    "caught": "catching unknown images",
}
_WRONG_VERDICTS = 0.05  # how often equal models may be called different


class Answers(NamedTuple):
    """One model's, a row for each image. Classes are numbered alike for both models."""

    guess: np.ndarray
    answered: np.ndarray
    unknown: np.ndarray
    score: np.ndarray

    def names(self, truth: np.ndarray) -> np.ndarray:
        return self.answered & (self.guess == truth)

    def misnames(self, truth: np.ndarray) -> np.ndarray:
        return self.answered & (self.guess != truth)


class Cases(NamedTuple):
    """What is true of each image."""

    truth: np.ndarray  # -1 for an image that neither model should name
    is_shared: np.ndarray  # both models know its class
    is_fresh: np.ndarray  # it set neither model's threshold
    group: np.ndarray  # shared by near copies, and by rows of one group

    @property
    def level(self) -> float:
        """Of each interval. Any of several can decide, so they share the risk (Bonferroni)."""
        has_shared = self.is_shared.any() and ((self.truth >= 0) != self.is_shared).any()
        return 1 - _WRONG_VERDICTS / (2 + int(has_shared) + int((self.truth < 0).any()))

    def worth(self, among: np.ndarray) -> float:
        """In independent images."""
        return detection.effective_count(self.group[among])


def measures(old: Answers, new: Answers, cases: Cases) -> dict[str, Measure]:
    truth, is_shared = cases.truth, cases.is_shared
    is_known, is_new, both = truth >= 0, truth < 0, (old, new)

    def share(
        title: str, outcomes: list[np.ndarray], among: np.ndarray, more_is_better: bool = True
    ) -> Measure:
        before, after = (outcome[among] for outcome in outcomes)
        interval = detection.share_difference_interval(
            before, after, cases.worth(among), cases.level
        )
        return _measure(title, len(before), before.mean(), after.mean(), interval, more_is_better)

    right, wrong = [one.names(truth) for one in both], [one.misnames(truth) for one in both]
    unknown = [one.unknown for one in both]
    found = {"named_rightly": share("Named rightly", right, is_known)}
    if (is_tested := is_known & cases.is_fresh).any():
        found["named_wrongly"] = share("Named wrongly", wrong, is_tested, more_is_better=False)
    if is_shared.any():
        if (is_known != is_shared).any():
            found["shared_named_rightly"] = share("Shared classes named rightly", right, is_shared)
        found["accuracy"] = share(
            "Best guess right", [one.guess == truth for one in both], is_shared
        )
    if (is_tested := is_shared & cases.is_fresh).any():
        found["false_alarms"] = share("False alarms", unknown, is_tested, more_is_better=False)
    if is_new.any():
        found["caught"] = share("Unknown images caught", unknown, is_new)
    if is_new.any() and is_shared.any():
        scores = [(one.score[is_shared], one.score[is_new]) for one in both]
        before, after = (detection.auroc(*pair) for pair in scores)
        counts = cases.worth(is_shared), cases.worth(is_new)
        interval = detection.auroc_difference_interval(scores[0], scores[1], counts, cases.level)
        found["auroc"] = _measure("AUROC", (is_shared | is_new).sum(), before, after, interval)
    return found


def _measure(
    title: str,
    images: int,
    old: float,
    new: float,
    interval: tuple[float, float],
    more_is_better: bool = True,
) -> Measure:
    outcome = "same"
    if interval[0] > 0 or interval[1] < 0:
        outcome = "better" if (interval[0] > 0) == more_is_better else "worse"
    return {
        "title": title,
        "images": int(images),
        "old": float(old),
        "new": float(new),
        "difference": float(new - old),
        "interval": list(interval),
        "outcome": outcome,
    }


def conclusion(found: dict[str, Measure]) -> tuple[str, str]:
    """A word and a sentence, from the answers that a user gets. More figures would only give
    chance more ways to decide."""
    better, worse = (
        " and at ".join(
            words for key, words in _DECIDING.items() if found.get(key, {}).get("outcome") == way
        )
        for way in ("better", "worse")
    )
    if better and worse:
        return "mixed", f"The new model is better at {better}, but worse at {worse}."
    if better or worse:
        way = "better" if better else "worse"
        return way, f"The new model is {way} at {better or worse}."
    return "same", "These images show no clear difference between the two models."
