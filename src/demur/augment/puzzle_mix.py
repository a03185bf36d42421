"""Puzzle Mix (Kim et al. 2020): mix two images so that the salient parts of both survive.

The mask is solved exactly by a minimum cut and the transport by the Hungarian method, both with
SciPy on the host.
"""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csgraph, csr_array
from torch import Tensor
from torch.nn import functional

from demur.augment.mixing import mix_labels

SMOOTHNESS, SEAM, PRIOR, TRANSPORT = 1.2, 0.5, 0.2, 0.8  # the paper's beta, gamma, eta and xi
SHARES = np.array([0, 0.5, 1])
_GRIDS = (2, 4, 8, 16)
_LARGEST_CAPACITY = 2**24


def puzzle_mix(images: Tensor, labels: Tensor, saliency: Tensor) -> tuple[Tensor, Tensor]:
    """`saliency` is N x 1 x H x W: the norm of the loss's gradient at each pixel."""
    size = tuple(images.shape[2:])
    grids = [grid for grid in _GRIDS if grid <= min(size)]
    grid = grids[int(torch.randint(len(grids), ()))]
    images = _resized(images, tuple(-(-side // grid) * grid for side in size))
    worth = functional.adaptive_avg_pool2d(saliency.float(), grid).flatten(1) + 1e-12
    own = (worth / worth.sum(dim=1, keepdim=True)).cpu().numpy()
    partners, theirs = images.roll(1, dims=0), np.roll(own, 1, axis=0)
    wanted = torch.rand(len(images)).clamp(0.01, 0.99).numpy()

    unary, edges, coupling = mask_energy(images, partners, own, theirs, wanted, grid)
    share = solve_mask(unary, edges, coupling)
    first = _rearranged(images, transport(own, 1 - share, grid), grid)
    second = _rearranged(partners, transport(theirs, share, grid), grid)
    mask = torch.from_numpy(share).to(images).view(-1, 1, grid, grid)
    mixed = torch.lerp(first, second, functional.interpolate(mask, images.shape[2:]))
    return _resized(mixed, size), mix_labels(labels, mask)


def mask_energy(
    first: Tensor,
    second: Tensor,
    own: np.ndarray,
    theirs: np.ndarray,
    wanted: np.ndarray,
    grid: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The energy of the second image's shares z, as sum U_i(z_i) - sum w_ij z_i z_j."""
    lost = own[..., None] * SHARES + theirs[..., None] * (1 - SHARES)
    binomial = np.stack([(1 - wanted) ** 2, 2 * wanted * (1 - wanted), wanted**2], axis=1)
    prior = -np.log(binomial)[:, None] * PRIOR / grid**2
    unary = lost + prior
    cells = np.arange(grid * grid).reshape(grid, grid)
    starts = np.concatenate([cells[:-1].ravel(), cells[:, :-1].ravel()])
    ends = np.concatenate([cells[1:].ravel(), cells[:, 1:].ravel()])
    smoothness = SMOOTHNESS / grid / 16  # the authors' scaling
    (s11, s12), (s21, s22) = (
        [smoothness * SEAM * _seams(a, b, grid) for b in (first, second)] for a in (first, second)
    )
    for cell, slope in ((starts, s21 - s11), (ends, s12 - s11)):
        _add_to_cells(unary, cell, slope[..., None] * SHARES + smoothness * SHARES**2)
    coupling = np.maximum(2 * smoothness + s12 + s21 - s11 - s22, 0)
    return unary, np.stack([starts, ends]), coupling


def solve_mask(unary: np.ndarray, edges: np.ndarray, coupling: np.ndarray) -> np.ndarray:
    """Minimise sum U_i(z_i) - sum w_ij z_i z_j over z in {0, 1/2, 1}, for each image.

    With z = (a + b)/2 for bits a >= b, and -xy = ([x != y] - x - y)/2, this is a minimum cut.
    """
    count, cells, _ = unary.shape
    nodes = np.arange(count * cells * 2).reshape(count, cells, 2)
    source, sink = nodes.size, nodes.size + 1
    cost = np.diff(unary, axis=2)
    arcs = []
    for ends in (edges, edges[::-1]):
        _add_to_cells(cost, ends[0], -coupling[..., None] / 4)
        for a, b in np.ndindex(2, 2):
            arcs.append((nodes[:, ends[0], a], nodes[:, ends[1], b], coupling / 8))
    arcs.append((np.full_like(nodes, source), nodes, np.maximum(-cost, 0)))
    arcs.append((nodes, np.full_like(nodes, sink), np.maximum(cost, 0)))
    largest = max(weights.max() for _, _, weights in arcs) + 1e-12
    arcs.append((nodes[..., 1], nodes[..., 0], np.full((count, cells), 32 * largest)))
    tails, heads, weights = (np.concatenate([arc[i].ravel() for arc in arcs]) for i in range(3))
    capacity = (weights / largest * _LARGEST_CAPACITY).round().astype(np.int32)
    where = tails.astype(np.int32), heads.astype(np.int32)
    graph = csr_array((capacity, where), shape=(sink + 1, sink + 1))
    residual = graph - csgraph.maximum_flow(graph, source, sink).flow
    bits = np.zeros(sink + 1)
    bits[csgraph.breadth_first_order(residual > 0, source, return_predecessors=False)] = 1
    return bits[nodes].mean(axis=2)


def transport(saliency: np.ndarray, visible: np.ndarray, grid: int) -> np.ndarray:
    """For each cell, the tile to put there: salient ones go where they show, if not too far."""
    row, column = np.divmod(np.arange(grid * grid), grid)
    distance = ((row[:, None] - row) ** 2 + (column[:, None] - column) ** 2) / (grid - 1) ** 2
    costs = (TRANSPORT * distance - np.outer(v, s) for s, v in zip(saliency, visible, strict=True))
    return np.stack([linear_sum_assignment(cost)[1] for cost in costs])


def _add_to_cells(costs: np.ndarray, cells: np.ndarray, amounts: np.ndarray) -> None:
    np.add.at(costs.swapaxes(0, 1), cells, amounts.swapaxes(0, 1))


def _seams(first: Tensor, second: Tensor, grid: int) -> np.ndarray:
    """The jump in colour from a tile of `first` to the next tile of `second`: down, then right."""
    jumps = []
    for a, b, across in ((first, second, False), (first.mT, second.mT, True)):
        tile = a.shape[2] // grid
        jump = (a[:, :, tile - 1 : -1 : tile] - b[:, :, tile::tile]).abs().mean(dim=1)
        jump = jump.unflatten(2, (grid, -1)).mean(dim=3)
        jumps.append((jump.mT if across else jump).flatten(1))
    return torch.cat(jumps, dim=1).cpu().numpy()


def _rearranged(images: Tensor, tiles_by_cell: np.ndarray, grid: int) -> Tensor:
    tile = images.shape[2] // grid, images.shape[3] // grid
    tiles = functional.unfold(images, tile, stride=tile)
    index = torch.from_numpy(tiles_by_cell).to(images.device)[:, None].expand_as(tiles)
    return functional.fold(tiles.gather(2, index), images.shape[2:], tile, stride=tile)


def _resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    same = tuple(images.shape[2:]) == size
    return images if same else functional.interpolate(images, size, mode="bilinear")
