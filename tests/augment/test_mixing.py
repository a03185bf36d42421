import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from demur.augment import mixing
from demur.augment import puzzle_mix as pm


def puzzle_mix(images, labels):
    return pm.puzzle_mix(images, labels, torch.rand_like(images[:, :1]))


@pytest.mark.parametrize("mix", [mixing.mixup, mixing.cutmix, mixing.resizemix, puzzle_mix])
def test_labels_mix_by_the_share_of_pixels(mix):
    classes = torch.arange(40) % 2
    images, labels = mix(
        0.01 * classes.view(-1, 1, 1, 1).repeat(1, 3, 16, 32), torch.eye(2)[classes]
    )
    assert torch.allclose(100 * images.mean(dim=(1, 2, 3)), labels[:, 1], atol=1e-5)
    assert ((labels[:, 1] > 0.02) & (labels[:, 1] < 0.98)).sum() > 10


def test_resizemix_pastes_the_whole_partner():
    images = torch.zeros(2, 1, 64, 64)
    images[1, :, :, :32], images[1, :, :, 32:] = 1, 2
    pasted = mixing.resizemix(images, torch.eye(2))[0][0]
    assert pasted[pasted > 0].mean() == pytest.approx(1.5, abs=1e-4)


@given(st.integers(0, 10_000))
def test_the_mask_is_the_exact_minimum(seed):
    random = np.random.default_rng(seed)
    edges = np.array([[0, 1, 2, 0, 1, 3, 4], [3, 4, 5, 1, 2, 4, 5]])
    unary, coupling = random.normal(size=(3, 6, 3)), random.random((3, 7))
    levels = np.array(list(itertools.product(range(3), repeat=6)))
    pairs = levels[:, edges[0]] * levels[:, edges[1]] / 4
    energy = unary[:, np.arange(6), levels].sum(axis=2) - coupling @ pairs.T
    assert np.array_equal(pm.solve_mask(unary, edges, coupling), levels[energy.argmin(axis=1)] / 2)


def test_each_image_keeps_its_salient_half():
    flat, left = torch.zeros(1, 3, 4, 4), np.array([[0.5, 0, 0.5, 0]])
    energy = pm.mask_energy(flat, flat, left, 0.5 - left, np.array([0.5]), 2)
    assert pm.solve_mask(*energy).tolist() == [[0, 1, 0, 1]]


def test_transport_moves_a_salient_tile_into_view_if_that_is_near():
    saliency, visible = np.zeros((2, 16)), np.zeros((2, 16))
    saliency[:, 0], visible[0, 1], visible[1, 15] = 0.9, 1, 1
    near, far = pm.transport(saliency, visible, 4)
    assert near.tolist() == [1, 0, *range(2, 16)]
    assert far.tolist() == list(range(16))


def test_puzzle_mix_takes_a_prime_size():
    images, labels = puzzle_mix(torch.rand(4, 3, 13, 17), torch.eye(4))
    assert images.shape == (4, 3, 13, 17)
    assert torch.allclose(labels.sum(1), torch.ones(4))
