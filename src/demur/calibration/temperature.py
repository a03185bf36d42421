"""Temperature scaling (Guo et al. 2017)."""

import math

from torch import Tensor
from torch.nn.functional import cross_entropy

_BOUNDS = math.log(0.02), math.log(100)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature of the highest likelihood.

    With no mistake among n images, that would be 0 and claim certainty. The mean confidence is
    then set to (n + 1)/(n + 2), Laplace's estimate of the accuracy.
    """
    from scipy.optimize import minimize_scalar

    logits, labels = logits.double().cpu(), labels.cpu()
    flawless = bool((logits.argmax(dim=1) == labels).all())

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        if not flawless:
            return float(cross_entropy(scaled, labels))
        doubt = 1 - float(scaled.softmax(dim=1).amax(dim=1).mean())
        return abs(math.log(max(doubt, 1e-300) * (len(labels) + 2))) - 1e-9 * log_temperature

    return math.exp(minimize_scalar(loss, bounds=_BOUNDS, method="bounded").x)
