"""A frozen transformer cut in two, so that its last blocks can learn while the rest runs once."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from demur.networks.timm_backbone import TimmBackbone


class LastBlocks(nn.Module):
    """Its parameters are copies of the last `count` blocks'. `backbone` has them in their place,
    and shares every other block with the original."""

    def __init__(self, original: TimmBackbone, count: int) -> None:
        super().__init__()
        fixed = original.model.blocks[:-count]
        model = copy.deepcopy(original.model, memo={id(block): block for block in fixed})
        self.backbone = TimmBackbone(model, original.readout, original.patch_blocks)
        self.blocks, self.cut = model.blocks[-count:].requires_grad_(True), len(fixed) - 1
        read_early = [block for _, block in self.backbone.wanted if block < self.cut]
        self.trunk = TimmBackbone(model, [f"patches:{block}" for block in (*read_early, self.cut)])
        self.trunk.use_eight_bits(original.engine is not None)

    @torch.no_grad()
    def start(self, images: Tensor) -> list[Tensor]:
        """All that `forward` needs of these normalised images: the tokens at the cut, in half the
        memory, and the parts of the readout that lie before it."""
        tokens, backbone = self.trunk.tokens(images), self.backbone
        early = [backbone.read(kind, tokens[k]) for kind, k in backbone.wanted if k <= self.cut]
        return [tokens[self.cut].bfloat16(), *early]

    def forward(self, at_cut: Tensor, *early: Tensor) -> Tensor:
        """The frozen network's features, of length 1."""
        tokens, known = {self.cut: at_cut.float()}, iter(early)
        for index, block in enumerate(self.blocks, self.cut + 1):
            tokens[index] = block(tokens[index - 1])
        parts = [
            next(known) if block <= self.cut else self.backbone.read(kind, tokens[block])
            for kind, block in self.backbone.wanted
        ]
        return normalize(torch.cat([normalize(part.float()) for part in parts], dim=1))
