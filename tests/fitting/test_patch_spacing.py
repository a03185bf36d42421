import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from torch.nn.functional import normalize

from demur.fitting.patch_spacing import Spacing
from demur.scores.patch_search import Nearest, PatchSearch

EACH = 6


def bank_of(images, seed=0):
    random = torch.Generator().manual_seed(seed)
    return normalize(torch.randn(2, images, EACH, 8, generator=random), dim=-1)


def nearest_to_first(bank, is_barred):
    barred = is_barred.nonzero()[:, 0]
    return Nearest.stacked([PatchSearch(block).nearest(block[0], 4, barred) for block in bank])


@pytest.mark.parametrize(("images", "count"), [(4, 3), (15, 10)])
def test_spacing_is_to_the_best_match_in_each_of_the_ten_nearest_other_images(images, count):
    bank, owners = bank_of(images), np.arange(images * EACH) // EACH
    for block, found in zip(bank.flatten(1, 2), Spacing.of(bank).whole(), strict=True):
        apart = np.where(owners[:, None] == owners, np.inf, cdist(block, block, "cosine"))
        expected = np.sort(apart.reshape(-1, images, EACH).min(axis=2))[:, :count].mean(axis=1)
        assert found.numpy() == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 1000), st.integers(0, 13))
def test_an_image_and_its_copies_meet_the_spacing_of_a_bank_that_never_held_them(seed, count):
    bank, is_barred = bank_of(30, seed), torch.arange(30) < count
    nearest = nearest_to_first(bank, is_barred)
    smaller = Spacing.of(bank[:, count:]).whole().view(2, -1, EACH)
    expected = nearest._replace(images=nearest.images - count).pick(smaller)
    assert Spacing.of(bank).without(is_barred, nearest) == pytest.approx(expected, abs=1e-6)


def test_a_group_longer_than_the_list_never_widens_the_spacing_too_far():
    bank, is_barred = bank_of(60), torch.arange(60) < 45
    nearest, spacing = nearest_to_first(bank, is_barred), Spacing.of(bank)
    smaller = Spacing.of(bank[:, 45:]).whole().view(2, -1, EACH)
    found = spacing.without(is_barred, nearest)
    assert (found > nearest.pick(spacing.whole().view(2, -1, EACH))).all()
    assert (found <= nearest._replace(images=nearest.images - 45).pick(smaller) + 1e-6).all()
