"""Learning a score from the user's classes: each plays the unknown in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demur.base.progress import progress
from demur.calibration.splits import spread_sample
from demur.features.outputs import Outputs
from demur.metrics.detection import auroc
from demur.runtime.verdicts import Verdicts
from demur.scores.discriminant import MEASURES, Discriminant
from demur.scores.readouts import MEASURE, Readouts, spans_of, voted
from demur.scores.scales import NormalRank
from demur.scores.spec import LEARNT, ReadoutSpec, ScoreSpec, ScoreTerm

# Tuned, by leaving classes out of the training parts of the six sets in docs/results.md.
_USUAL_WEIGHTS = {  # in all, over the readouts
    "axis": 0.4,
    "distance": 1.2,
    "span": 0.2,
    "axis-bearing": 0.4,
    "distance-bearing": 0.1,
    "span-bearing": 1.6,
}
_RIDGE_FOR_CLASSES, _VOTE_RIDGE = 0.04, 0.01
_USUAL_SHARE = 0.4  # of the weight, for kinds that differ in a way that no two classes do
_RANKS = (-3, 4)  # so that a few wild images do not set the weights
LEAST_GAIN = 0.003  # of AUROC or accuracy, for which more work on each image is worth it

# These bound the time.
_MOST_CLASSES, _MOST_IMAGES, _MOST_TRIALS = 100, 1500, 12
_LEAST_VOTE = 1e-3

Sides = tuple[np.ndarray, np.ndarray]  # a trial's known images x terms, and its new ones


class Trial(NamedTuple):
    """Images that a set of readouts was fitted without: a fold of the known classes, and all of
    those that were left out."""

    discriminants: list[Discriminant]
    vectors: list[Tensor]
    labels: Tensor
    is_known: Tensor

    def of_readouts(self, kept: list[int]) -> "Trial":
        discriminants, vectors = ([each[index] for index in kept] for each in self[:2])
        return self._replace(discriminants=discriminants, vectors=vectors)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class LearntScore:
    spec: ScoreSpec
    accuracy: float
    auroc: float | None = None  # None where no class could be left out
    # For each trial's new images, the share of known ones that score at least as high.
    known_above: Sequence[np.ndarray] = ()

    def caught(self, refused: float) -> float | None:
        """Of a new kind, by a threshold that refuses this share of the known images."""
        shares = [np.mean(above <= refused) for above in self.known_above]
        return float(np.mean(shares)) if shares else None

    def forecast(self, out_of_fold: Verdicts[np.ndarray]) -> dict[str, float | None]:
        """For the record of the model that judges its training images so. With few groups, its
        threshold refuses fewer of them than the false-alarm rate."""
        caught = self.caught(float(out_of_fold.unknown.mean()))
        return {"expected_caught": caught, "expected_auroc": self.auroc}


def learn_score(
    outputs: Outputs,
    labels: Tensor,
    folds: np.ndarray,
    readouts: Sequence[ReadoutSpec],
    may_drop_backbones: bool,
) -> LearntScore:
    """No image is used up: the few weights that this learns are all that it keeps."""
    rows = torch.from_numpy(_sample(labels.cpu().numpy())).to(labels.device)
    sample = outputs if len(rows) == len(labels) else outputs.rows(rows)
    trials = _trials(sample, labels[rows], torch.from_numpy(folds).to(rows.device)[rows], readouts)

    def using(kept: list[int]) -> LearntScore:
        own = [trial.of_readouts(kept) for trial in trials]
        return _learnt(own, [readouts[index] for index in kept], len(rows))

    together = using(list(range(len(readouts))))
    networks = sorted({readout.network for readout in readouts})
    if not may_drop_backbones or len(networks) < 2 or together.auroc is None:
        return together
    alone = (using(_readouts_on(network, readouts)) for network in reversed(networks))
    enough = (
        one
        for one in alone
        if max(together.auroc - (one.auroc or 0), together.accuracy - one.accuracy) < LEAST_GAIN
    )
    # Between two that are enough, the figures differ by chance, and the later backbone is quicker.
    return next(enough, together)


def _readouts_on(network: int, readouts: Sequence[ReadoutSpec]) -> list[int]:
    return [k for k, one in enumerate(readouts) if one.network == network or one.needs_no_backbone]


def _sample(labels: np.ndarray) -> np.ndarray:
    classes = np.unique(labels)
    rows = np.flatnonzero(np.isin(labels, classes[spread_sample(classes * 0, _MOST_CLASSES)]))
    return rows[spread_sample(labels[rows], _MOST_IMAGES)]


def _trials(
    outputs: Outputs, labels: Tensor, folds: Tensor, specs: Sequence[ReadoutSpec]
) -> list[Trial]:
    """Many classes are left out several at a time. Of two, none can be."""
    classes, labels = labels.unique(return_inverse=True)
    outputs = outputs.with_classes(len(classes))
    turns, fold_count = min(len(classes), _MOST_TRIALS), int(folds.max()) + 1
    trials, count = [], max(turns, fold_count)
    with progress("Learning the score", count) as advance:
        for number in range(count):
            is_known = (labels % turns != number % turns) | (len(classes) < 3)
            is_fitted = is_known & (folds != number % fold_count)
            # A known image whose class this trial has not seen is neither one thing nor the other.
            is_tested = ~is_fitted & (torch.isin(labels, labels[is_fitted]) | ~is_known)
            if (is_tested & is_known).any():
                readouts = Readouts(specs)
                readouts.fit(outputs.rows(is_fitted), labels[is_fitted])
                vectors = [one.cpu() for one in readouts.vectors(outputs.rows(is_tested))]
                fitted = [readout.discriminant.cpu() for readout in readouts.each]
                trials.append(
                    Trial(fitted, vectors, labels[is_tested].cpu(), is_known[is_tested].cpu())
                )
            advance(1)
    return trials


def _learnt(trials: list[Trial], readouts: list[ReadoutSpec], images: int) -> LearntScore:
    votes = _votes(trials, len(readouts))
    right, measured = [], []
    for discriminants, vectors, labels, is_known in trials:
        logits, chosen = voted(discriminants, vectors, votes)
        right += (logits.argmax(dim=1) == labels)[is_known].tolist()
        if not is_known.all() and is_known.sum() > 1:
            measured.append((chosen[is_known].flatten(1), chosen[~is_known].flatten(1)))
    usual = np.tile([_USUAL_WEIGHTS[name] for name in MEASURES], len(readouts)) / len(readouts)
    weights, found_auroc, known_above = usual, None, list[np.ndarray]()
    if measured:
        # Each class is one example of an unknown kind, and a trial needs two others.
        classes = len(trials[0].discriminants[0].means)
        ridge = _RIDGE_FOR_CLASSES / (classes - 2) + 1 / images
        sides = [_ranked([one])[0] for one in measured]
        weights = _hedged_weights(sides, usual, ridge)
        found_auroc, known_above = _cross_validated(sides, _ranked(measured), usual, ridge)
        del known_above[classes:]  # with fewer classes than folds, some are left out twice
    terms = [
        ScoreTerm(MEASURE, float(weight), "rank", parameters={"readout": index, "measure": name})
        for index, own in enumerate(weights.reshape(len(readouts), -1))
        for name, weight in zip(MEASURES, own, strict=True)
    ]
    voting = [replace(one, vote=vote) for one, vote in zip(readouts, votes.tolist(), strict=True)]
    spec = ScoreSpec(LEARNT, tuple(terms), readouts=tuple(voting))
    return LearntScore(spec, float(np.mean(right or [0])), found_auroc, known_above)


def _cross_validated(
    sides: list[Sides], pooled: list[Sides], usual: np.ndarray, ridge: float
) -> tuple[float, list[np.ndarray]]:
    """Each trial by the weights that the others set. The tail is taken from ranks `pooled` over
    the trials, as the model's are: a trial's own few known images cannot rank high among
    themselves, so too many new ones would stand above them."""
    areas, known_scores, new_scores = [], [], []
    for number, (known, new) in enumerate(sides):
        others = sides[:number] + sides[number + 1 :]
        weights = _hedged_weights(others, usual, ridge) if others else usual
        areas.append(auroc(known @ weights, new @ weights))
        known_scores.append(pooled[number][0] @ weights)
        new_scores.append(pooled[number][1] @ weights)
    all_known = np.concatenate(known_scores)
    return float(np.mean(areas)), [(all_known >= new[:, None]).mean(axis=1) for new in new_scores]


def _ranked(measured: Sequence[tuple[Tensor, Tensor]]) -> list[Sides]:
    """Trials' known and new measures, as ranks among all of these known ones."""
    sides, scale, columns = [side for pair in measured for side in pair], NormalRank(), []
    for known, every in zip(torch.cat(sides[::2]).T, torch.cat(sides).T, strict=True):
        scale.fit(known)
        columns.append(scale(every))
    ranks = torch.stack(columns, dim=1).nan_to_num().clamp(*_RANKS).split(list(map(len, sides)))
    return [(ranks[at].numpy(), ranks[at + 1].numpy()) for at in range(0, len(ranks), 2)]


def _hedged_weights(sides: Sequence[Sides], usual: np.ndarray, ridge: float) -> np.ndarray:
    found = term_weights(sides, usual, ridge)
    return (1 - _USUAL_SHARE) * found + _USUAL_SHARE * usual * found.sum() / usual.sum()


def term_weights(sides: Sequence[Sides], usual: np.ndarray, ridge: float) -> np.ndarray:
    """A logistic regression that tells each trial's new images from its known ones. Every side
    of every trial counts alike, and the weights are at least 0 and drawn towards `usual`."""
    from scipy.special import expit

    rows = np.concatenate([side for pair in sides for side in pair]).astype(np.float64)
    rows = np.column_stack([rows, np.ones(len(rows))])
    sizes = np.array([len(side) for pair in sides for side in pair])
    is_new, shares = np.repeat([0, 1] * len(sides), sizes), np.repeat(1 / sizes / len(sizes), sizes)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, apart = rows @ weights, np.append(weights[:-1] - usual, 0)
        value = shares @ (np.logaddexp(0, logits) - is_new * logits) + ridge * apart @ apart
        return value, rows.T @ (shares * (expit(logits) - is_new)) + 2 * ridge * apart

    found = _least(loss, np.append(usual, 0), [0] * len(usual) + [None])[:-1]
    return found if found.any() else usual


def _votes(trials: list[Trial], readouts: int) -> Tensor:
    """The mix of the readouts' distances under which the known images' labels are likeliest."""
    from scipy.special import log_softmax

    if not trials:
        return torch.ones(readouts)
    spans = torch.cat([spans_of(one.discriminants, one.vectors)[one.is_known] for one in trials])
    labels = torch.cat([one.labels[one.is_known] for one in trials]).numpy()
    unit = spans.amin(dim=1).mean(dim=0).clamp(min=1e-6)
    closeness, rows = -(spans / unit).double().numpy(), np.arange(len(labels))

    def loss(votes: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(closeness @ votes, axis=1)
        slopes = np.einsum("nc,ncr->nr", np.exp(logs), closeness) - closeness[rows, labels]
        value = _VOTE_RIDGE * votes @ votes - logs[rows, labels].mean()
        return value, slopes.mean(axis=0) + 2 * _VOTE_RIDGE * votes

    votes = _least(loss, np.full(readouts, 1 / readouts), [_LEAST_VOTE] * readouts)
    return torch.from_numpy(votes).float() / unit


def _least(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    lowest: Sequence[float | None],
) -> np.ndarray:
    from scipy.optimize import minimize
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # they would spin on the cores of torch's threads
        bounds = [(one, None) for one in lowest]
        return minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
