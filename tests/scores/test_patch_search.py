import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from torch.nn.functional import normalize

from demur.scores.patch_search import EightBitSearch, PatchSearch

both_searches = pytest.mark.parametrize("search", [PatchSearch, EightBitSearch])


def alike_patches(count, seed):
    """So alike that 8 bits alone would rank them wrongly."""
    noise = torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))
    return normalize(torch.linspace(-1, 1, 64) + 0.1 * noise)


@both_searches
@given(
    seed=st.integers(0, 1000),
    shape=st.tuples(st.integers(1, 40), st.integers(1, 12)),
    barred=st.integers(0, 40),
)
def test_a_search_finds_the_nearest_images_that_are_not_barred(search, seed, shape, barred):
    bank, patches = alike_patches(np.prod(shape), seed), alike_patches(20, seed + 1)
    expected = 1 - cdist(patches, bank, "cosine").reshape(20, *shape)
    expected[:, :barred] = -1
    found = search(bank.view(*shape, -1)).nearest(patches, 5, torch.arange(min(shape[0], barred)))
    highest = -np.sort(-expected.max(axis=2))[:, :5]
    assert found.cosines.numpy() == pytest.approx(highest, abs=1e-6)
    at_places = expected[np.arange(20)[:, None], found.images.numpy(), found.places.numpy()]
    assert found.cosines.numpy() == pytest.approx(at_places, abs=1e-6)
    assert np.diff(np.sort(found.images)).all()
    assert found.matches().numpy() == pytest.approx(expected.max(axis=0), abs=0.001)


def test_eight_bits_find_the_nearest_in_a_bank_of_dense_clusters():
    random = torch.Generator().manual_seed(0)
    centres = torch.randn(4, 24, generator=random)
    patches = normalize(centres.repeat(1000, 1) + 0.1 * torch.randn(4000, 24, generator=random))
    apart = cdist(patches[:200], patches[200:], "cosine").reshape(200, 38, 100).min(axis=2)
    found = EightBitSearch(patches[200:].view(38, 100, 24)).nearest(patches[:200], 8).cosines
    error = abs(1 - found.numpy() - np.sort(apart)[:, :8])
    assert error[:, :3].max() < 1e-6
    assert error.max() < 2e-4  # a further rank may go to an image that is all but as near


@both_searches
def test_a_broken_patch_has_no_cosine_and_leaves_the_rest_of_its_batch_alone(search):
    bank = search(alike_patches(100, 0).half().view(20, 5, 64))
    patches = alike_patches(6, 1).view(2, 3, 64)
    alone = bank.nearest(patches[1], 5).cosines
    patches[0, 0] = torch.nan
    found = bank.nearest(patches, 5).cosines
    assert found[0, 0].isnan().all() and torch.allclose(found[1], alone)
