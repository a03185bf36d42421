"""Max-pool, batch norm and GELU in training, as two Triton kernels forward and two backward.

Apart, these pass over a GPU's memory so often that they take as long as the convolutions.
`torch.compile` fuses them too, but takes a good part of a short run to do it.

Maps are channels-last, so a kernel sees a matrix with a row for each position, and works on tiles.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from triton.language import constexpr, tensor

_TILE, _WIDEST_TILE = 2048, 128  # values; channels
_PARTIAL_SUMS = 1024  # programs that share a sum: a few for each multiprocessor
_CHANNELS_LAST = torch.channels_last
# Triton would otherwise build a kernel anew for sizes that are 1 or divide by 16.
_kernel = triton.jit(do_not_specialize=["count", "width"])


def pool_norm_gelu(maps: Tensor, norm: nn.BatchNorm2d, pools: bool) -> Tensor:
    """`gelu(norm(max_pool2d(maps, 2)))`, or the same without the pool. `norm` is in training."""
    if pools and (maps.shape[2] % 2 or maps.shape[3] % 2):
        maps = maps[:, :, : maps.shape[2] // 2 * 2, : maps.shape[3] // 2 * 2]
    maps = maps.contiguous(memory_format=_CHANNELS_LAST)
    with torch.cuda.device_of(maps):
        return _Fused.apply(maps, norm.weight, norm.bias, norm, pools)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, gain: Tensor, bias: Tensor, norm: Any, pools: bool) -> Any:
        pooled = winners = maps
        if pools:
            pooled = torch.empty_like(maps[:, :, ::2, ::2], memory_format=_CHANNELS_LAST)
            winners = torch.empty_like(pooled, dtype=torch.int8)
        tiles = _Tiles(pooled)
        mean, square = tiles.summed(_pool_and_sum, maps, pooled, winners, pools) / tiles.count
        variance = square.addcmul(mean, mean, value=-1).clamp_(min=0)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (tiles.count / (tiles.count - 1)), norm.momentum)
        norm.num_batches_tracked.add_(1)
        affine = torch.stack([mean, (variance + norm.eps).rsqrt(), gain, bias])
        result = torch.empty_like(pooled)
        tiles.each(_activate, pooled, affine, result)
        ctx.save_for_backward(pooled, winners, affine)
        ctx.pools, ctx.shape = pools, maps.shape
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        pooled, winners, affine = ctx.saved_tensors
        tiles, gradient = _Tiles(pooled), gradient.contiguous(memory_format=_CHANNELS_LAST)
        sums = tiles.summed(_sum_gradients, pooled, affine, gradient)
        result = torch.empty(
            ctx.shape, dtype=pooled.dtype, device=pooled.device, memory_format=_CHANNELS_LAST
        )
        tiles.each(_pass_back, pooled, affine, gradient, sums, winners, result, ctx.pools)
        return result, sums[1], sums[0], None, None


class _Tiles:
    """Launches a kernel over all tiles of some maps."""

    def __init__(self, maps: Tensor) -> None:
        self.maps, self.channels = maps, maps.shape[1]
        self.count = maps.numel() // self.channels
        wide = min(_WIDEST_TILE, triton.next_power_of_2(self.channels))
        self.sizes = self.count, self.channels, maps.shape[3], _TILE // wide, wide
        self.grid = triton.cdiv(self.count, _TILE // wide), triton.cdiv(self.channels, wide)

    def each(self, kernel: Any, *arguments: object) -> None:
        kernel[self.grid](*arguments, *self.sizes)

    def summed(self, kernel: Any, *arguments: object) -> Tensor:
        """Two sums for each channel. Adding the programs' parts here keeps their order fixed."""
        programs = min(self.grid[0], triton.cdiv(_PARTIAL_SUMS, self.grid[1]))
        parts = self.maps.new_empty(programs, 2, self.channels, dtype=torch.float32)
        kernel[programs, self.grid[1]](*arguments, parts, *self.sizes)
        return parts.sum(dim=0)


@_kernel
def _pool_and_sum(
    maps: tensor, pooled: tensor, winners: tensor, pools: constexpr, parts: tensor,
    count: tensor, channels: tensor, width: tensor, tall: constexpr, wide: constexpr,
) -> None:  # fmt: skip
    total, squares = tl.zeros((tall, wide), tl.float32), tl.zeros((tall, wide), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, tall), tl.num_programs(0)):
        rows, columns, at, inside = _place(tile, count, channels, tall, wide)
        if pools:
            values = _load(maps + _corner(rows, columns, channels, width, 0), inside)
            winner = tl.zeros((tall, wide), tl.int32)
            for corner in tl.static_range(1, 4):
                other = _load(maps + _corner(rows, columns, channels, width, corner), inside)
                winner = tl.where(other > values, corner, winner)
                values = tl.maximum(values, other)
            tl.store(pooled + at, values, inside)
            tl.store(winners + at, winner.to(tl.int8), inside)
        else:
            values = _load(maps + at, inside)
        total += values
        squares += values * values
    _store_sums(parts, total, squares, channels, wide)


@_kernel
def _activate(
    pooled: tensor, affine: tensor, result: tensor,
    count: tensor, channels: tensor, width: tensor, tall: constexpr, wide: constexpr,
) -> None:  # fmt: skip
    _rows, columns, at, inside = _place(tl.program_id(0), count, channels, tall, wide)
    _standard, normed, _scale = _normed(_load(pooled + at, inside), affine, columns, channels)
    tl.store(result + at, normed * _normal_cdf(normed), inside)


@_kernel
def _sum_gradients(
    pooled: tensor, affine: tensor, gradient: tensor, parts: tensor,
    count: tensor, channels: tensor, width: tensor, tall: constexpr, wide: constexpr,
) -> None:  # fmt: skip
    of_bias, of_gain = tl.zeros((tall, wide), tl.float32), tl.zeros((tall, wide), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, tall), tl.num_programs(0)):
        _rows, columns, at, inside = _place(tile, count, channels, tall, wide)
        standard, normed, _scale = _normed(_load(pooled + at, inside), affine, columns, channels)
        of_normed = _load(gradient + at, inside) * _gelu_slope(normed)
        of_bias += of_normed
        of_gain += of_normed * standard
    _store_sums(parts, of_bias, of_gain, channels, wide)


@_kernel
def _pass_back(
    pooled: tensor, affine: tensor, gradient: tensor, sums: tensor, winners: tensor, result: tensor,
    pools: constexpr,
    count: tensor, channels: tensor, width: tensor, tall: constexpr, wide: constexpr,
) -> None:  # fmt: skip
    rows, columns, at, inside = _place(tl.program_id(0), count, channels, tall, wide)
    standard, normed, scale = _normed(_load(pooled + at, inside), affine, columns, channels)
    of_normed = _load(gradient + at, inside) * _gelu_slope(normed)
    of_bias, of_gain = _row(sums, 0, columns, channels), _row(sums, 1, columns, channels)
    of_pooled = scale * (of_normed - of_bias / count - standard * (of_gain / count))
    if pools:
        winner = tl.load(winners + at, inside)
        for corner in tl.static_range(4):
            there = result + _corner(rows, columns, channels, width, corner)
            tl.store(there, tl.where(winner == corner, of_pooled, 0.0), inside)
    else:
        tl.store(result + at, of_pooled, inside)


@triton.jit
def _place(
    tile: tensor, count: tensor, channels: tensor, tall: constexpr, wide: constexpr
) -> tuple:
    """A tile's rows, columns and offsets, and which of them lie inside the maps."""
    rows = tile * tall + tl.arange(0, tall)[:, None]
    columns = tl.program_id(1) * wide + tl.arange(0, wide)[None, :]
    inside = (rows < count) & (columns < channels)
    return rows, columns, rows.to(tl.int64) * channels + columns, inside


@triton.jit
def _corner(
    rows: tensor, columns: tensor, channels: tensor, width: tensor, corner: constexpr
) -> tensor:
    """The offsets, before the pool, of one of the four corners of these pooled positions."""
    y, x = rows // width * 2 + corner // 2, rows % width * 2 + corner % 2
    return (y.to(tl.int64) * (2 * width) + x) * channels + columns


@triton.jit
def _load(pointers: tensor, inside: tensor) -> tensor:
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _row(table: tensor, row: constexpr, columns: tensor, channels: tensor) -> tensor:
    return _load(table + row * channels + columns, columns < channels)


@triton.jit
def _store_sums(
    parts: tensor, first: tensor, second: tensor, channels: tensor, wide: constexpr
) -> None:
    columns = tl.program_id(1) * wide + tl.arange(0, wide)
    own = parts + tl.program_id(0) * 2 * channels + columns
    tl.store(own, tl.sum(first, 0), columns < channels)
    tl.store(own + channels, tl.sum(second, 0), columns < channels)


@triton.jit
def _normed(values: tensor, affine: tensor, columns: tensor, channels: tensor) -> tuple:
    """The values standardised, then with gain and bias, and the factor that this comes to."""
    mean, inverse_spread = _row(affine, 0, columns, channels), _row(affine, 1, columns, channels)
    gain, bias = _row(affine, 2, columns, channels), _row(affine, 3, columns, channels)
    standard = (values - mean) * inverse_spread
    return standard, standard * gain + bias, gain * inverse_spread


@triton.jit
def _normal_cdf(x: tensor) -> tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # 1 / sqrt(2)


@triton.jit
def _gelu_slope(x: tensor) -> tensor:
    return _normal_cdf(x) + x * tl.exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2 pi)
