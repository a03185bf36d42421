"""Which pretrained backbones the frozen path takes, and how it reads each."""

from typing import NamedTuple, cast

import torch

from demur.base.errors import UnavailableError
from demur.base.messages import warn
from demur.base.options import TrainOptions
from demur.fitting import budget
from demur.networks.backbones import pretrained
from demur.networks.backbones.pretrained import TimmSource
from demur.networks.backbones.timm_backbone import Readout, TimmBackbone
from demur.networks.network import BACKBONES, Network

STRONGEST = "dinov2-with-registers-base"
SECOND_OPINION = "siglip-base"
MOST_FOR_STRONGEST = 5000  # images, on a CPU
_STAND_INS = ("dinov2-base", SECOND_OPINION, "dinov2-with-registers-small")

WIDE_SCORE, NARROW_SCORE = "shifted-axis-distance", "logit2-knn-mahalanobis"
_LEAST_WIDE = 768
_LAST_FOUR = ("class:-4", "class:-3", "class:-2", "class:-1")


class Found(NamedTuple):
    name: str
    source: TimmSource


def find_backbones(options: TrainOptions, count: int, device: torch.device) -> list[Found]:
    if options.backbone is not None:
        return [_find(name) for name in pretrained.names_in(options.backbone)]
    if options.recipe == "fast" or (
        options.recipe != "best" and _is_too_much(options, count, device)
    ):
        return [_first_available(pretrained.DEFAULT, *reversed(_STAND_INS), STRONGEST)]
    found = [_first_available(STRONGEST, *_STAND_INS, pretrained.DEFAULT)]
    if options.recipe == "best" and found[0].name != SECOND_OPINION and options.minutes is None:
        try:
            found.append(_find(SECOND_OPINION))
        except UnavailableError:
            warn(f"The weights of {SECOND_OPINION} cannot be had, so `best` goes without them.")
    return found


def readouts(network: Network) -> list[Readout]:
    """The first holds all the others."""
    if network.pooling == "token":
        return [(*_LAST_FOUR, "patches:-1"), _LAST_FOUR, ("class:-3", "class:-1", "patches:-1")]
    if network.pooling == "map":
        return [("pooled:-1", "patches:-5", "patches:-1"), ("pooled:-1",)]
    return [()]


def usual_readout(network: Network) -> Readout:
    is_narrow = network.pooling == "token" and not _is_wide(network)
    return _LAST_FOUR if is_narrow else readouts(network)[0]


def usual_score(network: Network) -> str:
    return WIDE_SCORE if network.pooling and _is_wide(network) else NARROW_SCORE


def _is_wide(network: Network) -> bool:
    return cast(TimmBackbone, network.backbone).model.num_features >= _LEAST_WIDE


def _is_too_much(options: TrainOptions, count: int, device: torch.device) -> bool:
    if options.minutes is None:
        return device.type == "cpu" and count > MOST_FOR_STRONGEST
    like_it = TimmSource("vit_base_patch14_reg4_dinov2")
    each = budget.seconds_per_image(like_it, options.size or like_it.side, device)
    return each * budget.frozen_passes(count, options) > options.minutes * 60


def _find(name: str, download: bool = True) -> Found:
    return Found(name, pretrained.find(name, True, tuple(BACKBONES), download))


def _first_available(wanted: str, *others: str) -> Found:
    try:
        return _find(wanted)
    except UnavailableError as error:
        for name in others:
            try:
                found = _find(name, download=isinstance(error, pretrained.RefusedError))
            except UnavailableError:
                continue
            warn(f"The weights of {wanted} cannot be downloaded, so {name} is used instead.")
            return found
        raise
