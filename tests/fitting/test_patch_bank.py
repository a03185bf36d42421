import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from torch.nn.functional import normalize

from demur import TestViews
from demur.fitting.patch_bank import _RIDGE, damping_of, spread_patches
from demur.scores.patches import PatchDistance


def surface(seed):
    """Even, but for three different specks."""
    random = torch.Generator().manual_seed(seed)
    patches = torch.eye(32)[0] + 0.02 * torch.randn(200, 32, generator=random)
    patches[[7, 80, 150]] = torch.eye(32)[1:4]
    return normalize(patches)


@given(st.integers(0, 1000))
def test_a_small_share_of_the_patches_holds_every_speck(seed):
    assert {7, 80, 150} <= set(spread_patches(surface(seed), 8, seed))


@given(st.integers(0, 1000), st.integers(1, 200))
def test_a_smaller_share_starts_a_larger_one_and_no_patch_comes_twice(seed, count):
    patches = surface(seed)[torch.arange(200) // 2]
    whole = spread_patches(patches, 200, seed)
    assert sorted(whole) == list(range(200))
    assert spread_patches(patches, count, seed) == whole[:count]


def test_the_damped_distance_is_the_ridged_mahalanobis_distance_of_the_steps():
    steps = torch.randn(500, 12) @ torch.randn(12, 12)
    detector = PatchDistance(TestViews.of((32, 32)), damped=12)
    bank, patches = normalize(torch.randn(9, 12)), normalize(torch.randn(5, 12))
    detector.restore({"bank": bank, "damping": damping_of(steps, 12)})
    found = detector.apart(patches, patches @ bank.T, torch.arange(9).expand(5, 9))
    covariance = (steps.T @ steps / 500).double().numpy()
    ridged = covariance + _RIDGE * covariance.trace() / 12 * np.eye(12)
    metric = np.linalg.inv(ridged) * np.linalg.eigvalsh(ridged)[0]
    expected = cdist(patches, bank, "mahalanobis", VI=metric) ** 2 / 2
    assert found.numpy() == pytest.approx(expected, abs=1e-4)
