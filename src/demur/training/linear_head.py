"""Fitting a linear head on frozen features."""

import warnings

import numpy as np
import torch
from torch import Tensor, nn

INVERSE_REGULARISATION = 10.0
_TOLERANCE = 3e-5  # the default, 1e-4, leaves the logits of 5,000 images up to 0.6 off


def fit_head(
    features: Tensor, labels: Tensor, classes: int, stands_for: int | None = None
) -> nn.Linear:
    """Logistic regression on centred features of RMS norm 1, folded into one linear layer.

    A class with no image here, as in a fold that holds out its only one, is never predicted.
    A fold's head `stands_for` one fitted on more images. It is regularised as that one will be,
    or its logits would be smaller and the threshold too high.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    points, targets = features.double().cpu().numpy(), labels.cpu().numpy()
    centre, present = points.mean(axis=0), np.unique(targets)
    scale = max(float(np.sqrt(np.square(points - centre).sum(axis=1).mean())), 1e-6)
    weight, bias = np.zeros((classes, points.shape[1])), np.full(classes, -30.0)
    bias[present] = 0
    if len(present) > 1:
        # Two classes get one weight vector; doubling C makes it the softmax model's penalty.
        strength = INVERSE_REGULARISATION * (2 if len(present) == 2 else 1)
        strength *= (stands_for or len(points)) / len(points)
        # NumPy's threads do the work, and a second pool spinning on the same cores slows them
        # severalfold. Hence one OpenMP thread, and not L-BFGS, which wakes SciPy's pool.
        with warnings.catch_warnings(), threadpool_limits(1, "openmp"):
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            fitted = LogisticRegression(C=strength, solver="newton-cg", tol=_TOLERANCE)
            fitted.fit((points - centre) / scale, targets)
        halves = np.array([[-0.5], [0.5]]) if len(present) == 2 else np.ones((1, 1))
        weight[present] = halves * fitted.coef_ / scale
        bias[present] = halves[:, 0] * fitted.intercept_ - weight[present] @ centre
    head = nn.Linear(points.shape[1], classes, device="meta")
    head.weight = nn.Parameter(torch.from_numpy(weight).float(), requires_grad=False)
    head.bias = nn.Parameter(torch.from_numpy(bias).float(), requires_grad=False)
    return head.to(features.device)
