"""A function on a few items at a time, which bounds its memory, also in an export."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from demur.networks.quantization.nodes import STAND_INS

# torch cannot export a loop whose length depends on the batch. So it exports one turn between two
# nodes of these names, from which `formats.onnx_subgraphs` makes the loop.
FIRST, LAST = "StartOfTurn", "EndOfTurn"


def in_turn(
    function: Callable[[Tensor], Sequence[Tensor]], items: Tensor, at_once: int
) -> Sequence[Tensor]:
    """What `function` gives for all `items`. An export takes them one by one."""
    if not torch.compiler.is_exporting():
        return list(map(torch.cat, zip(*map(function, items.split(at_once)), strict=True)))
    one = torch.onnx.ops.symbolic(
        f"{STAND_INS}::{FIRST}", [items], dtype=items.dtype, shape=items.shape[1:], version=1
    )
    results = [result[0] for result in function(one[None])]
    return torch.onnx.ops.symbolic_multi_out(
        f"{STAND_INS}::{LAST}",
        results,
        dtypes=[result.dtype for result in results],
        shapes=[(items.shape[0], *result.shape) for result in results],
        version=1,
    )
