"""Loss terms. Each names the views it reads and the heads it trains."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from demur.networks.network import NetworkOutput
from demur.training.views import Key, Targets

LOGIT_NORM_TEMPERATURE = 0.04
CONTRASTIVE_TEMPERATURE = 0.07
AUGMIX_WEIGHT = 12.0


@dataclass(frozen=True)
class Term:
    """A loss term: add one to TERMS, and name it in a Stage or in `losses=`."""

    views: Callable[[int], list[Key]]  # of the number of transforms, the identity among them
    compute: Callable[[list[NetworkOutput], Targets], Tensor]  # gets those views' outputs, in order
    head: str = "class"


def stop_gradient_kl(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(sg[p_teacher] || p_student) from logits, averaged over the batch."""
    target = teacher.detach().log_softmax(dim=1)
    return (target.exp() * (target - student.log_softmax(dim=1))).sum(dim=1).mean()


def _cross_entropy(views: list[NetworkOutput], targets: Targets) -> Tensor:
    return cross_entropy(views[0].logits, targets.soft)


def _shuffled(views: list[NetworkOutput], targets: Targets) -> Tensor:
    assert targets.shuffled is not None
    return cross_entropy(views[0].logits, targets.shuffled)


def _logit_norm(views: list[NetworkOutput], targets: Targets) -> Tensor:
    return cross_entropy(
        normalize(views[0].logits, eps=1e-7) / LOGIT_NORM_TEMPERATURE, targets.soft
    )


def _consistency(views: list[NetworkOutput], targets: Targets) -> Tensor:
    pairs = zip(views[::2], views[1::2], strict=True)
    return torch.stack(
        [stop_gradient_kl(weak.logits, strong.logits) for weak, strong in pairs]
    ).mean()


def _rotation(views: list[NetworkOutput], targets: Targets) -> Tensor:
    right = [view.extra["rotation"].log_softmax(dim=1)[:, k] for k, view in enumerate(views)]
    return -torch.stack(right).mean()


def _uniform(views: list[NetworkOutput], targets: Targets) -> Tensor:
    return -views[0].logits.log_softmax(dim=1).mean()


def _jensen_shannon(views: list[NetworkOutput], targets: Targets) -> Tensor:
    log_p = torch.stack([view.logits for view in views]).log_softmax(dim=2)
    log_mean = log_p.exp().mean(dim=0).clamp(min=1e-7).log()
    return (log_p.exp() * (log_p - log_mean)).sum(dim=2).mean()


def _joint(views: list[NetworkOutput], targets: Targets) -> Tensor:
    classes = targets.soft.shape[1]
    labels = torch.cat([targets.labels + k * classes for k in range(len(views))])
    return cross_entropy(torch.cat([view.extra["joint"] for view in views]), labels)


def _joint_strong(views: list[NetworkOutput], targets: Targets) -> Tensor:
    labels = targets.labels + targets.transform * targets.soft.shape[1]
    return cross_entropy(views[0].extra["joint"], labels)


def _contrastive(views: list[NetworkOutput], targets: Targets) -> Tensor:
    """Supervised contrastive loss (Khosla et al. 2020) on (class, transform) labels."""
    classes = targets.soft.shape[1]
    labels = torch.cat([targets.labels + k // 2 * classes for k in range(len(views))])
    points = normalize(torch.cat([view.extra["projection"] for view in views]))
    itself = torch.eye(len(points), dtype=torch.bool, device=points.device)
    similarity = (points @ points.T / CONTRASTIVE_TEMPERATURE).masked_fill(itself, -1e4)
    positive = (labels[:, None] == labels) & ~itself
    return -((similarity.log_softmax(dim=1) * positive).sum(dim=1) / positive.sum(dim=1)).mean()


def _weak(count: int) -> list[Key]:
    return [Key("weak", transform=k) for k in range(count)]


def _pairs(transforms: range) -> list[Key]:
    return [Key(kind, transform=k) for k in transforms for kind in ("weak", "strong")]


TERMS: dict[str, Term] = {
    "cross-entropy": Term(lambda count: [Key("labelled")], _cross_entropy),
    "shuffled": Term(lambda count: [Key("shuffled")], _shuffled),
    "logit-norm": Term(lambda count: [Key("labelled")], _logit_norm),
    "consistency": Term(lambda count: _pairs(range(1)), _consistency),
    "rotation": Term(_weak, _rotation, head="rotation"),
    "rotated-consistency": Term(lambda count: _pairs(range(1, count)), _consistency),
    "outliers": Term(lambda count: [Key("outlier")], _uniform),
    "jensen-shannon": Term(
        lambda count: [Key("weak"), Key("augmix", 0), Key("augmix", 1)], _jensen_shannon
    ),
    "joint": Term(_weak, _joint, head="joint"),
    "joint-strong": Term(lambda count: [Key("turned")], _joint_strong, head="joint"),
    "contrastive": Term(
        lambda count: [Key("contrast", draw, k) for k in range(count) for draw in (0, 1)],
        _contrastive,
        head="projection",
    ),
}
BUILT_IN_TERMS = tuple(TERMS)
TRANSFORM_TERMS = frozenset(
    {"rotation", "rotated-consistency", "joint", "joint-strong", "contrastive"}
)
