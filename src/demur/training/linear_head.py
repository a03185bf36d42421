"""Fitting a linear head on frozen features."""

import numpy as np
import torch
from torch import Tensor, nn

from demur.base.directions import main_directions

INVERSE_REGULARISATION = 10.0
_NEVER = -30.0  # the logit of a class without images
_EVENED_DIRECTIONS = 64
_SOLVER = {"ftol": 1e-8, "gtol": 0, "maxcor": 5}  # leaves the logits about 0.01 off


@torch.no_grad()
def fit_head(
    features: Tensor, labels: Tensor, classes: int, stands_for: int | None = None
) -> nn.Linear:
    """Logistic regression on centred features of RMS norm 1, folded into one linear layer.

    A class with no image here, as in a fold that holds out its only one, is never predicted.
    A fold's head `stands_for` one fitted on more images. It is regularised as that one will be,
    or its logits would be smaller and the threshold too high.
    """
    present, targets = labels.cpu().unique(return_inverse=True)
    centre = features.mean(dim=0).cpu()
    points = features.cpu() - centre
    scale = (points.norm(dim=1).square().mean() ** 0.5).clamp(min=1e-6)
    penalty = 1 / (INVERSE_REGULARISATION * (stands_for or len(points)))
    slopes, offsets = _regression(points.div_(scale), targets, penalty)

    weight, bias = torch.zeros(classes, len(centre)), torch.full((classes,), _NEVER)
    weight[present] = slopes / scale
    bias[present] = offsets - weight[present] @ centre
    head = nn.Linear(len(centre), classes, device="meta")
    head.weight = nn.Parameter(weight, requires_grad=False)
    head.bias = nn.Parameter(bias, requires_grad=False)
    return head.to(features.device)


def _regression(points: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The slopes and offsets that minimise the mean cross-entropy + penalty |slopes|^2 / 2.

    The search sees the points' main directions shrunk to the variance of the next. It then takes
    a third of the time of scikit-learn's, and hardly more steps for more images.
    """
    from scipy.optimize import minimize
    from threadpoolctl import threadpool_limits

    variances, directions = main_directions(points, _EVENED_DIRECTIONS)
    curvatures = variances + 20 * penalty  # a fitted head's loss bends by about a twentieth of them
    shrinking, offset_scale = (curvatures[0] / curvatures).sqrt(), curvatures[0].sqrt()
    truth = nn.functional.one_hot(targets).T.bool()  # (classes, points), as the logits below

    def evened(slopes: Tensor) -> Tensor:
        return slopes - (slopes @ directions * (1 - shrinking)) @ directions.T

    def head_at(place: np.ndarray) -> tuple[Tensor, Tensor]:
        values = torch.from_numpy(place).float().view(len(truth), -1)
        return evened(values[:, :-1]), values[:, -1] * offset_scale

    def loss_and_gradient(place: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, offsets = head_at(place)
        logs = (slopes @ points.T + offsets[:, None]).double().log_softmax(dim=0)
        loss = penalty / 2 * slopes.double().square().sum() - logs[truth].mean()
        errors = (logs.exp().float() - truth.float()) / len(points)
        by_slope, by_offset = errors @ points + penalty * slopes, errors.sum(dim=1, keepdim=True)
        gradient = torch.cat([evened(by_slope), by_offset * offset_scale], dim=1)
        return loss.item(), gradient.double().flatten().numpy()

    start = np.zeros(len(truth) * (points.shape[1] + 1))
    # torch's threads do the work, and SciPy's, spinning on the same cores, would slow them.
    with threadpool_limits(1, "blas"):
        found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=_SOLVER)
    return head_at(found.x)
