import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from torch.nn.functional import normalize

from demur.fitting.patch_variation import Variation
from demur.scores import detector
from demur.scores.patches import PatchDistance, whitened

EACH = 12


def good_patches(count, seed):
    """Light moves them far along a few directions, and grain a little along all."""
    random = torch.Generator().manual_seed(seed)
    spread = torch.tensor([0, 0.3, 0.3, 0.3, 0.3, *[0.01] * 27])
    return normalize(torch.eye(32)[0] + spread * torch.randn(count, 32, generator=random))


def variation_of(bank, near_copies=True):
    return Variation(bank, np.arange(len(bank) // EACH), near_copies)


def apart_from_other_images(bank):
    apart, owners = cdist(bank, bank, "cosine"), np.arange(len(bank)) // EACH
    return np.where(owners[:, None] == owners, np.inf, apart)


@given(st.integers(0, 1000))
def test_the_metric_is_that_of_mahalanobis_for_the_differences_between_matches(seed):
    bank = good_patches(4 * EACH, seed).double()  # among so few, none counts as a copy
    differences = (bank - bank[apart_from_other_images(bank).argmin(axis=1)]).numpy()
    scatter = differences.T @ differences
    ridge = np.trace(scatter) / 32
    metric = variation_of(bank).metric().numpy()
    expected = ridge * np.linalg.inv(scatter + ridge * np.eye(32))
    assert metric.T @ metric == pytest.approx(expected, abs=1e-6)


def test_near_copies_leave_the_metric_as_it_is():
    bank = good_patches(8 * EACH, 0)
    again = normalize(bank + 0.02 * torch.eye(32)[20])
    alone, with_copies = (variation_of(one).metric() for one in (bank, torch.cat([bank, again])))
    assert with_copies.numpy() == pytest.approx(alone.numpy(), abs=0.1)
    as_other_parts = variation_of(torch.cat([bank, again]), near_copies=False).metric()
    assert as_other_parts[20, 20] < 0.3 and alone[20, 20] > 0.9


def test_a_faint_fault_stands_out_from_strong_but_usual_variation():
    bank, good = good_patches(8 * EACH, 0), good_patches(200, 1)
    faulty = normalize(good + 0.15 * torch.eye(32)[20])

    def caught(metric):
        usual, found = (
            cdist(whitened(one, metric)[0], whitened(bank, metric)[0], "cosine").min(axis=1)
            for one in (good, faulty)
        )
        return np.mean(found > np.quantile(usual, 0.95))

    assert caught(None) < 0.2 and caught(variation_of(bank).metric()[None]) > 0.7


def test_an_images_own_specks_are_not_excused_by_the_metric_without_its_fold():
    bank, speck = good_patches(10 * EACH, 0), torch.eye(32)[20]
    bank[3 * EACH] = normalize(bank[3 * EACH] + speck, dim=0)
    variation = variation_of(bank)
    own = variation.fold_of_image[3]
    weights = [float((variation.metric(fold) @ speck).norm()) for fold in (own, own + 2, -1)]
    assert weights[0] > 0.9 and max(weights[1:]) < 0.6


def test_the_specks_of_an_images_group_are_not_excused_either():
    bank, speck = good_patches(10 * EACH, 0), torch.eye(32)[20]
    bank[8 * EACH] = normalize(bank[8 * EACH] + speck, dim=0)
    variation = Variation(bank, np.array([7, 1, 2, 3, 4, 5, 6, 0, 7, 8]), near_copies=True)
    assert variation.fold_of_image.tolist() == [0, 1, 1, 2, 2, 3, 3, 4, 0, 4]
    assert (variation.metric(without_fold=0) @ speck).norm() > 0.9


@pytest.mark.parametrize("images", [1, 2, 6])
def test_images_that_do_not_differ_give_a_metric_that_changes_nothing(images):
    variation = variation_of(good_patches(EACH, 0).repeat(images, 1))
    assert torch.equal(variation.metric(without_fold=0), torch.eye(32))


def test_the_plain_bank_comes_back_from_half_precision():
    blocks = [good_patches(8 * EACH, seed) for seed in (0, 1)]
    bank, patches = (
        normalize(torch.cat(blocks, dim=1)),
        PatchDistance(detector.TestViews.of((8, 8))),
    )
    metric = torch.stack([variation_of(one).metric() for one in blocks]).half()
    patches.restore({"metric": metric, "bank": whitened(bank, metric).half()})
    assert patches.plain_bank().numpy() == pytest.approx(bank.numpy(), abs=0.002)
