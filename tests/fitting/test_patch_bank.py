import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from demur.fitting.patch_bank import spread_patches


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


def test_among_many_patches_every_second_one_is_the_least_like_those_before_it():
    patches = normalize(torch.randn(3000, 8, generator=torch.manual_seed(0), dtype=torch.float64))
    taken = spread_patches(patches, 300, seed=0)
    likeness = (patches @ patches[taken].T).cummax(dim=1).values
    assert taken[1::2] == likeness[:, ::2].argmin(dim=0).tolist()
