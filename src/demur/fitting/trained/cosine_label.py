"""PuzzleShuffle's `cosine` label: how alike a pretrained network finds an image and its puzzle."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate

from demur.augment.puzzle_shuffle import Similarity
from demur.base.options import TrainOptions
from demur.networks.backbones import pretrained
from demur.networks.network import Network, NetworkSpec


def feature_similarity(options: TrainOptions, device: torch.device) -> Similarity | None:
    if options.puzzle_label != "cosine":
        return None
    source = pretrained.find(options.similarity_backbone, pretrained=True)
    side = options.similarity_size or source.side
    network = Network.from_timm(source, NetworkSpec("", 2, (side, side))).to(device).eval()

    def of_all(original: Tensor, shuffled: Tensor) -> Tensor:
        both = interpolate(torch.cat([original, shuffled]), (side, side), mode="bilinear")
        return cosine_similarity(*network(both).features.chunk(2))

    def of_those_changed(original: Tensor, shuffled: Tensor) -> Tensor:
        changed = (original != shuffled).flatten(1).any(dim=1)
        similarity = torch.ones(len(original))
        if changed.any():
            similarity[changed] = of_all(original[changed], shuffled[changed]).float()
        return similarity

    # A captured step needs batches of one size.
    return of_those_changed if device.type == "cpu" else of_all
