import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from demur import NetworkOutput, Outputs, TestViews
from demur.augment.fixed_views import PLAIN
from demur.fitting.cross_fit import CrossFit
from demur.fitting.score_learning import (
    _USUAL_WEIGHTS,
    _cross_validated,
    _hedged_weights,
    learn_score,
    term_weights,
)
from demur.scores.readouts import CorruptedViews, Readouts
from demur.scores.spec import ReadoutSpec

READOUTS = [ReadoutSpec(source, k) for k in (0, 1) for source in ("features", "cells")]


def images(count, classes, seed, informative=(1,)):
    """The classes differ in one cell alone, and only for the `informative` networks."""
    labels, passes = torch.arange(count) % classes, {}
    looks = torch.randn(2, 200, 16, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    for network in (0, 1):
        cells = torch.randn(count, 3, 3, 16, generator=generator) + 3
        cells[:, 1, 2] += 1.2 * looks[network, labels] * (network in informative)
        features = torch.randn(count, 16, generator=generator) + 3
        passes[network, PLAIN] = NetworkOutput(
            torch.zeros(count, classes), features, {"cells": cells}
        )
    return Outputs(passes, (None, None)), labels


def learnt(outputs, labels, may_drop=True):
    folds = np.arange(len(labels)) // (int(labels.max()) + 1) % 5
    return learn_score(outputs, labels, folds, READOUTS, may_drop), folds


def test_it_finds_the_readout_that_matters_keeps_the_rate_and_knows_what_it_will_catch():
    outputs, labels = images(960, 24, seed=0)
    found, folds = learnt(outputs, labels, may_drop=False)
    weights = np.zeros(4)
    for term in found.spec.terms:
        weights[term.parameters["readout"]] += term.weight
    assert weights[3] > 0.6 * weights.sum()  # of the 0.7 that the hedge allows
    heads = [torch.nn.Linear(16, 24)] * 2
    cross_fit = CrossFit(outputs, labels, folds, [found.spec], TestViews.of((32, 32)), heads)
    threshold = cross_fit.tune("learnt").scores.quantile(0.95)
    fresh, kinds = images(4800, 48, seed=1)
    detector, fresh = cross_fit.final.detectors["learnt"], fresh.with_head(*heads)
    is_unknown, is_known = (detector(fresh) > threshold).float(), kinds < 24
    assert 0.025 < is_unknown[is_known].mean() < 0.075
    assert is_unknown[~is_known].mean() == pytest.approx(found.caught(0.05), abs=0.1)
    is_right = (detector.raw_and_logits(fresh)[1].argmax(1) == kinds).float()
    assert 0.9 < is_right[is_known].mean() == pytest.approx(found.accuracy, abs=0.04)


def test_a_readout_that_has_seen_corrupted_views_takes_such_images_for_known():
    def moved(outputs, seed):
        ways = torch.randn(2, 16, generator=torch.Generator().manual_seed(7))
        steps = torch.randn(300, 2, generator=torch.Generator().manual_seed(seed)) @ ways
        return Outputs.of(outputs.logits, outputs.features + 2 * steps)

    (known, labels), fresh = images(300, 3, seed=0), images(300, 3, seed=1)[0]
    rows = torch.arange(0, 300, 2)
    rises = []
    for views in (None, CorruptedViews.of(moved(known, 2).rows(rows), rows, 300)):
        readouts = Readouts([ReadoutSpec("features")])
        readouts.fit(known, labels, views)
        clean, shifted = (
            readouts(one).at(PLAIN).extra["readout"][:, 0, 1] for one in (fresh, moved(fresh, 3))
        )
        rises.append(shifted.median() / clean.median())
    assert rises[0] > 2 and rises[1] < 1.3


def test_the_forecast_does_not_count_a_kind_that_only_its_own_weights_would_catch():
    random = np.random.default_rng(0)
    sides = [
        (random.normal(size=(200, 4)), random.normal(size=(200, 4)) + 4 * one) for one in np.eye(4)
    ]
    weights = term_weights(sides, np.zeros(4), 1e-3)
    threshold = np.quantile(sides[0][0] @ weights, 0.95)
    assert np.mean(sides[0][1] @ weights > threshold) > 0.5
    area, known_above = _cross_validated(sides, sides, np.full(4, 1e-3), 1e-3)
    assert area < 0.8 and np.mean(np.array(known_above) <= 0.05) < 0.3


def test_classes_that_are_all_alike_are_forecast_to_be_caught_at_the_false_alarm_rate():
    found = [learnt(*images(90, 6, seed, informative=()), may_drop=False)[0] for seed in range(16)]
    assert np.mean([one.caught(0.05) for one in found]) == pytest.approx(0.05, abs=0.025)


def test_a_term_that_told_no_class_from_another_keeps_two_fifths_of_its_usual_share():
    known = np.random.default_rng(0).normal(size=(300, 2))
    weights = _hedged_weights([(known, known + np.array([2, -1]))], np.array([0.1, 0.4]), 1e-3)
    assert weights / weights.sum() == pytest.approx([0.68, 0.32])


@pytest.mark.parametrize("informative", [(0,), (1,), (0, 1)])
def test_a_backbone_is_kept_only_where_it_pays(informative):
    kept, spec = learnt(*images(400, 8, 0, informative))[0].spec.on_its_own_networks()
    assert kept == list(informative)
    assert {readout.network for readout in spec.readouts} == set(range(len(kept)))


def test_two_classes_get_the_usual_weights_and_no_forecast():
    found = learnt(*images(100, 2, seed=0))[0]
    assert found.caught(0.05) is None
    weights = [term.weight for term in found.spec.terms]
    assert weights == pytest.approx([weight / 4 for weight in _USUAL_WEIGHTS.values()] * 4)
    assert np.argmax([readout.vote for readout in found.spec.readouts]) == 3


def test_many_classes_of_few_images_are_sampled():
    found = learnt(*images(1000, 200, seed=0, informative=(0, 1)))[0]
    assert found.accuracy > 0.8 and found.auroc > 0.7


def test_the_weights_are_scikit_learns_logistic_regression():
    random = np.random.default_rng(0)
    known, new = random.normal(0, 1, (300, 3)), random.normal((1, 2, -1), 1, (60, 3))
    weights = term_weights([(known, new)], np.zeros(3), ridge=0.01)
    theirs = LogisticRegression(C=1 / (0.02 * 360), class_weight="balanced", tol=1e-8)
    theirs.fit(np.r_[known, new][:, :2], np.arange(360) >= 300)
    assert weights == pytest.approx([*theirs.coef_[0], 0], abs=1e-3)
