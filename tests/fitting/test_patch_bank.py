import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from demur.fitting.patch_bank import spread_patches, without_loneliest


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


def test_the_loneliest_patches_give_way_to_their_own_images_most_usual_one():
    spacing = torch.linspace(0.1, 0.2, 400).view(4, 100)
    spacing[1, 30], spacing[3, 5], spacing[3, 60] = 0.9, 0.8, 0.01
    expected = torch.arange(400)
    expected[130], expected[305] = 100, 360
    assert without_loneliest(spacing).tolist() == expected.tolist()


def test_patches_that_lie_equally_close_all_stay():
    assert without_loneliest(torch.zeros(4, 100)).tolist() == list(range(400))
