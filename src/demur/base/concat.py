"""Joining the results of batches as they come.

A small tensor that outlives its batch lies among the batch's large ones, and keeps the allocator
from using their room again: a list of such results can cost gigabytes.
"""

from collections.abc import Iterable, Sequence

from torch import Tensor


def joined(batches: Iterable[Sequence[Tensor]], rows: int) -> list[Tensor]:
    """As `torch.cat` of each column, for batches that have this many rows in all."""
    columns: list[Tensor] = []
    filled = 0
    for batch in batches:
        columns = columns or [part.new_empty(rows, *part.shape[1:]) for part in batch]
        for column, part in zip(columns, batch, strict=True):
            column[filled : filled + len(part)] = part
        filled += len(batch[0])
    if filled != rows:
        raise ValueError(f"{filled} rows came, not {rows}")
    return columns
