import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from demur import NetworkOutput, Outputs, TestViews
from demur.augment.fixed_views import PLAIN
from demur.fitting.cross_fit import CrossFit
from demur.fitting.score_learning import learn_score, term_weights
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
    return learn_score(outputs, labels, folds, READOUTS, 0.05, may_drop), folds


def test_it_finds_the_readout_that_matters_keeps_the_rate_and_knows_what_it_will_catch():
    outputs, labels = images(960, 24, seed=0)
    found, folds = learnt(outputs, labels, may_drop=False)
    weights = np.zeros(4)
    for term in found.spec.terms:
        weights[term.parameters["readout"]] += term.weight
    assert weights[3] > 0.75 * weights.sum()
    heads = [torch.nn.Linear(16, 24)] * 2
    cross_fit = CrossFit(outputs, labels, folds, [found.spec], TestViews.of((32, 32)), heads)
    threshold = cross_fit.tune("learnt").scores.quantile(0.95)
    fresh, kinds = images(4800, 48, seed=1)
    detector, fresh = cross_fit.final.detectors["learnt"], fresh.with_head(*heads)
    is_unknown, is_known = (detector(fresh) > threshold).float(), kinds < 24
    assert 0.025 < is_unknown[is_known].mean() < 0.075
    assert is_unknown[~is_known].mean() == pytest.approx(found.caught, abs=0.1)
    is_right = (detector.logits(fresh).argmax(1) == kinds).float()
    assert 0.9 < is_right[is_known].mean() == pytest.approx(found.accuracy, abs=0.04)


@pytest.mark.parametrize("informative", [(0,), (1,), (0, 1)])
def test_a_backbone_is_kept_only_where_it_pays(informative):
    kept, spec = learnt(*images(400, 8, 0, informative))[0].spec.on_its_own_networks()
    assert kept == list(informative)
    assert {readout.network for readout in spec.readouts} == set(range(len(kept)))


def test_two_classes_get_the_usual_weights_and_no_forecast():
    found = learnt(*images(100, 2, seed=0))[0]
    assert found.caught is None and len(found.spec.terms) == 12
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
