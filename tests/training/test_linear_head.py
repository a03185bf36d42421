import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from demur.training.linear_head import fit_head


@pytest.mark.parametrize(
    ("images", "width", "classes"), [(80, 6, 2), (80, 6, 4), (5, 300, 3), (600, 300, 12)]
)
@pytest.mark.parametrize("separation", [0, 1, 20])
def test_the_folded_head_is_the_logistic_regression(images, width, classes, separation):
    labels = torch.arange(images) % classes
    noise = torch.randn(images, width) / torch.arange(1, width + 1) ** 0.5
    features = noise + separation * torch.eye(width)[labels] + 3
    centred = (features - features.mean(0)).double()
    scaled = (centred / centred.square().sum(1).mean().sqrt()).numpy()
    # For two classes scikit-learn fits one vector, which halves the penalty's effect.
    reference = LogisticRegression(C=20 if classes == 2 else 10, tol=1e-9, max_iter=1000)
    expected = reference.fit(scaled, labels).predict_proba(scaled)
    found = fit_head(features, labels, classes)(features).softmax(1)
    assert np.allclose(found, expected, atol=1e-3)


def test_a_fold_is_regularised_as_the_head_that_it_stands_for():
    features, labels = torch.randn(40, 8), torch.arange(40) % 3
    whole = fit_head(features.repeat(3, 1), labels.repeat(3), 3)
    fold = fit_head(features, labels, 3, stands_for=120)
    assert np.allclose(fold(features), whole(features), atol=0.01)


@pytest.mark.parametrize("features", [torch.ones(6, 4), torch.eye(6)], ids=["alike", "distinct"])
@pytest.mark.parametrize("present", [[1], [0, 2]])
def test_a_class_without_images_is_never_predicted(features, present):
    labels = torch.tensor(present).repeat(6 // len(present))
    probabilities = fit_head(features, labels, 3)(features).softmax(1)
    assert np.allclose(probabilities[:, present].sum(1), 1)
