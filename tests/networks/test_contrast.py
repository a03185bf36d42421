import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import zoom

from demur.networks.contrast import patch_contrast


@given(st.integers(0, 1000), st.integers(1, 5), st.integers(1, 5))
def test_contrast_is_the_mean_square_beyond_the_shading(seed, rows, columns):
    image = np.random.default_rng(seed).random((3, rows * 4, columns * 4)) ** 3

    def by_patch(values):
        return values.reshape(3, rows, 4, columns, 4).mean(axis=(2, 4))

    shading = zoom(by_patch(image), (1, 4, 4), order=1, mode="nearest", grid_mode=True)
    expected = by_patch((image - shading) ** 2).mean(axis=0) + 255.0**-2
    found = patch_contrast(torch.tensor(image[None]).float(), (rows, columns))[0]
    assert found.numpy() == pytest.approx(expected / expected.mean(), rel=1e-3)


def test_neither_exposure_nor_the_rest_of_the_batch_counts():
    images = torch.rand(2, 3, 30, 45, generator=torch.manual_seed(0)) * torch.linspace(0.3, 1, 45)
    darker = patch_contrast(images * torch.tensor([0.5, 1]).view(2, 1, 1, 1), (4, 7))
    assert darker[0].numpy() == pytest.approx(patch_contrast(images[:1], (4, 7))[0], rel=0.01)


@pytest.mark.parametrize("level", [0, 0.3, 1])
def test_a_blank_image_has_even_contrast(level):
    found = patch_contrast(torch.full((1, 3, 28, 42), float(level)), (2, 3))
    assert found.numpy() == pytest.approx(1, abs=1e-3)
