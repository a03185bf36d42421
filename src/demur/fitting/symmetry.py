"""Which geometric augmentations keep the class, found from the training images.

Classes are compared by their means in fixed edge and colour features, so no network is needed.
docs/training.md gives the two tests.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, normalize, pad

from demur.augment.batching import to_float
from demur.augment.transforms import TRANSFORMS
from demur.calibration.splits import one_of_each, units
from demur.datasets.store import DecodedImages

# Chosen on drawn arrows and letters, which must be found, and on photos, which must not.
_SIDE, _CELLS, _REACH = 32, 8, 2  # pixels a side; cells a side; cells between two features
_COMPONENTS, _RIDGE = 64, 0.1
_ONE_SIDED = 0.9  # of a class's images; photos without a left and right gave up to 0.82

_TWIN = 0.5  # of the squared distance between two classes: halfway from unchanged to none
_LEVEL = 0.05  # the chance that noise alone finds any class
_ROUNDING = 1e-5

# Limits on time and memory.
_MOST_CLASSES_AT_ONCE = 1000
_IMAGES, _IMAGES_PER_CLASS = 3000, (16, 100)  # in all; the least and most taken of one class


class Asymmetries(NamedTuple):
    """Lists of classes. `flips`, `turns` and `warps` are those that speak against each."""

    mirror_twins: list[str]  # a mirror turns them into one another
    rotation_twins: list[str]
    one_sided: list[str]  # their mirror images are unlike them

    @property
    def flips(self) -> list[str]:
        """A mirror image is trained on as one of its class, so it must pass for one."""
        return list(dict.fromkeys(self.mirror_twins + self.one_sided))

    @property
    def turns(self) -> list[str]:
        """A rotated image gets a label of its own, so it need only differ from other classes."""
        return self.rotation_twins

    @property
    def warps(self) -> list[str]:
        """Where pose alone tells classes apart, a tilt or a long shift may change the class too."""
        return list(dict.fromkeys(self.mirror_twins + self.rotation_twins))


def find_asymmetries(images: DecodedImages) -> Asymmetries:
    # A copy is no further evidence, but would narrow the tests' errors.
    images = images.subset(one_of_each(images, images.keys))
    present, unit = np.unique(images.labels), units(images)
    found = Asymmetries([], [], [])
    for block in np.array_split(present, math.ceil(len(present) / _MOST_CLASSES_AT_ONCE)):
        rows = _sample(images.labels, block)
        small = torch.cat([_shrunk(pixels) for pixels in images.subset(rows).batches()])
        classes = _Classes(small, np.searchsorted(block, images.labels[rows]), unit[rows])
        # Three quarters of a turn would find the same pairs as one quarter, the other way round.
        rotated = [classes.posed("rot90"), classes.posed("rot180")]
        twins = classes.have_twins([classes.mirrored]), classes.have_twins(rotated)
        for names, is_found in zip(found, (*twins, classes.are_one_sided()), strict=True):
            names += [images.dataset.classes[label] for label in block[is_found]]
    return found


class _Classes:
    def __init__(self, images: Tensor, labels: np.ndarray, unit: np.ndarray) -> None:
        rows = np.arange(len(labels))
        self.images, self.labels, self.sizes = images, labels, np.bincount(labels)
        self.own = rows, labels
        self.members = csr_array((np.ones(len(rows)), (labels, rows)))
        pairs, group = np.unique([labels, unit], axis=1, return_inverse=True)
        # A class that is all one group has only that group to be compared with.
        is_whole = np.bincount(pairs[0])[labels] == 1
        self.group = np.where(is_whole, len(rows) + rows, group.ravel())
        self.in_group = csr_array((np.ones(len(rows)), (self.group, rows)))
        both = torch.cat([_features(images), _features(images.flip(3))])  # to favour neither
        self.mean = both.mean(dim=0)
        variances, axes = torch.linalg.eigh((both - self.mean).T @ (both - self.mean))
        variances, axes = variances[-_COMPONENTS:].clamp(min=0), axes[:, -_COMPONENTS:]
        self.whiten = axes / (variances + _RIDGE * variances.mean()).sqrt().clamp(min=_ROUNDING)
        self.upright, self.mirrored = np.split(self._points(both), 2)

    def posed(self, transform: str) -> np.ndarray:
        return self._points(_features(TRANSFORMS[transform](self.images)))

    def are_one_sided(self) -> np.ndarray:
        """For each class, whether nearly all its images are told from their mirror images."""
        lead = self._leads(self.upright, self.mirrored)[self.own]
        told = self.members @ (lead > _ROUNDING)
        chance = stats.binom.sf(told - 1, self.sizes, 0.5) * len(told)
        return (told >= _ONE_SIDED * self.sizes) & (chance < _LEVEL)

    def have_twins(self, poses: list[np.ndarray]) -> np.ndarray:
        """For each class, whether one of these poses brings it close to another (Student's t)."""
        count = len(self.sizes)
        allowed = _TWIN * self._leads(self.upright, self.upright)
        freedom = max(1, 2 * np.median(self.sizes) - 2)
        needed = stats.t.isf(_LEVEL / max(1, len(poses) * count * (count - 1)), freedom)
        is_twin = np.zeros((count, count), bool)
        for posed in poses:
            mean, variance = self._by_class(allowed - self._leads(self.upright, posed))
            mean_back, variance_back = self._by_class(allowed - self._leads(posed, self.upright))
            error = np.sqrt(variance + variance_back.T).clip(min=_ROUNDING)
            is_twin |= mean + mean_back.T > needed * error
        np.fill_diagonal(is_twin, False)
        return np.any(is_twin | is_twin.T, axis=0)

    def _leads(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Images x classes: how much more a point is like its own class than like that class
        among the others. Two classes' mean leads add up to the squared distance between them."""
        return self._likeness(points, points)[self.own][:, None] - self._likeness(points, others)

    def _likeness(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Images x classes: the mean cosine, without the image's own group."""
        sums = self.members @ others
        rest = sums[self.labels] - (self.in_group @ others)[self.group]
        count = self.sizes[self.labels] - np.bincount(self.group)[self.group]
        likeness = points @ (sums / self.sizes[:, None]).T
        likeness[self.own] = (points * rest).sum(axis=1) / count.clip(min=1)
        return likeness

    def _by_class(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each class's mean of each column, and the variance of that mean."""
        sizes = self.sizes[:, None]
        means = self.members @ values / sizes
        squares = self.members @ (values - means[self.labels]) ** 2
        return means, np.where(sizes > 2, squares / (sizes * (sizes - 1)).clip(min=1), np.inf)

    def _points(self, features: Tensor) -> np.ndarray:
        return normalize((features - self.mean) @ self.whiten).numpy()


def _sample(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    each = int(np.clip(_IMAGES // len(classes), *_IMAGES_PER_CLASS))
    members = [np.flatnonzero(labels == label) for label in classes]
    return np.unique([rows[np.linspace(0, len(rows) - 1, each).astype(int)] for rows in members])


def _shrunk(pixels: np.ndarray) -> Tensor:
    return adaptive_avg_pool2d(to_float(torch.from_numpy(pixels)), _SIDE).contiguous()


def _features(images: Tensor) -> Tensor:
    return torch.cat([_features_of_batch(batch) for batch in images.split(128)])


def _features_of_batch(images: Tensor) -> Tensor:
    """Maps of edges in four directions and of colour. Coarse copies say where things lie; their
    products at small offsets say what shape they have, wherever they lie."""
    across, down = torch.gradient(images, dim=(3, 2))
    slopes = across, down, (across + down) / 2**0.5, (across - down) / 2**0.5
    edges = torch.stack([slope.square().mean(dim=1) for slope in slopes], dim=1)
    edges = (edges - edges.mean(dim=1, keepdim=True)).clamp(min=0).sqrt()
    colours = images - images.mean(dim=(2, 3), keepdim=True)
    # Of an image of one colour only rounding is left, which must not be scaled up to a pattern.
    maps = (avg_pool2d(one, _SIDE // _CELLS).hardshrink(_ROUNDING) for one in (edges, colours))
    cells = torch.cat([normalize(one.flatten(1)).view(one.shape) for one in maps], dim=1)
    padded = pad(cells, (_REACH,) * 4)
    pairs = [
        cells.flatten(2) @ padded[:, :, y : y + _CELLS, x : x + _CELLS].flatten(2).mT
        for y, x in product(range(2 * _REACH + 1), repeat=2)
        if (y, x) <= (_REACH, _REACH)  # the other offsets give the same products
    ]
    parts = avg_pool2d(cells, 2), torch.stack(pairs, dim=1)
    return torch.cat([normalize(part.flatten(1)) for part in parts], dim=1)
