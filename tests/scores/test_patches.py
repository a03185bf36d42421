import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import hmean, pmean
from support import in_process
from torch.nn.functional import normalize

from demur.scores import detector
from demur.scores.patch_search import ROWS_AT_ONCE
from demur.scores.patches import PatchDistance, whitened

VIEWS, EVEN = detector.TestViews.of((32, 32)), torch.ones(())


def detector_of(plain, metric, spacing, votes=(1, 4, 4, 8, 1, 1, 4, 4, 1, 4)):
    patches = PatchDistance(
        VIEWS, neighbours=6, void=2, least=0, contrast_power=0.25, block_power=2
    )
    bank = whitened(plain, metric)
    patches.restore(
        {"metric": metric, "bank": bank, "spacing": spacing, "votes": torch.tensor(votes)}
    )
    return patches


@given(st.integers(0, 1000))
def test_each_block_finds_its_own_nearest_images_and_counts_by_its_own_scale(seed):
    random = np.random.default_rng(seed)
    bank, patches, metric = (random.normal(size=one) for one in ((60, 16), (6, 16), (2, 8, 8)))
    spacing, votes = random.random((2, 60)) * [[0.3], [0.8]], random.choice([1, 4, 8], 10)
    by_block = np.zeros((2, 6))
    for block, columns in enumerate((slice(8), slice(8, 16))):
        apart = cdist(*(one[:, columns] @ metric[block].T for one in (patches, bank)), "cosine")
        for patch, own in enumerate(apart):
            rows = sorted(own.reshape(10, 6).argmin(axis=1) + range(0, 60, 6), key=own.item)
            ballots = [row for row in rows for _ in range(votes[row // 6])]
            by_block[block, patch] = (own - spacing[block]).clip(0)[ballots[2:8]].mean()
    scale = spacing.std(axis=1)
    expected = pmean(by_block / scale[:, None], 2) * hmean(scale)

    bank, metric, spacing, patches = (
        torch.tensor(one).float() for one in (bank, metric, spacing, patches)
    )
    found = detector_of(bank, metric, spacing, votes).distances_of(patches.view(1, 2, 3, 16), EVEN)
    assert found.flatten().numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("votes", "distance"), [([1], 1), ([1, 1], 1), ([1] * 5, 1 / 2), ([4], 2 / 3), ([8], 0)]
)
def test_a_look_is_excused_as_far_as_the_images_that_have_it_have_votes(votes, distance):
    usual, rare = torch.eye(2)
    bank = torch.stack([*[usual] * 2 * 3, *[rare] * 3 * len(votes)])
    patches = detector_of(bank, None, torch.zeros(1, len(bank)), [4, 4, *votes])
    assert patches.distances_of(rare.view(1, 1, 1, 2), EVEN).item() == pytest.approx(distance)


@pytest.mark.parametrize(("images", "distance"), [(4, 1), (6, 5 / 6), (7, 3 / 4), (8, 0)])
def test_the_eighth_nearest_image_casts_the_votes_that_are_missing(images, distance):
    usual, rare = torch.eye(2)
    bank = torch.stack([usual, usual, *[rare] * images])
    patches = detector_of(bank, None, torch.zeros(1, len(bank)), [4, 4, *[0.5] * images])
    assert patches.distances_of(rare.view(1, 1, 1, 2), EVEN).item() == pytest.approx(distance)


def test_a_lonely_match_cannot_outweigh_the_other_votes_by_its_wide_spacing():
    usual, rare = torch.eye(2)
    spacing = torch.tensor([[0.0, 0, 1]])
    patches = detector_of(torch.stack([usual, usual, rare]), None, spacing, [4, 4, 4])
    assert patches.distances_of(rare.view(1, 1, 1, 2), EVEN).item() == pytest.approx(2 / 3)


def test_a_distance_grows_with_the_patchs_contrast_and_a_blank_keeps_most_of_it():
    usual, rare = torch.eye(2)
    patches = detector_of(usual.repeat(2, 1), None, torch.zeros(1, 2), [4, 4])
    found = patches.distances_of(rare.expand(1, 1, 3, 2), torch.tensor([[[0.0, 1, 31]]]))
    assert found.flatten().tolist() == pytest.approx([0.8409, 1, 2], abs=1e-4)


def test_a_large_batch_is_searched_in_bounded_pieces_and_scores_as_its_images_do_alone():
    random = torch.manual_seed(0)
    bank, images = (torch.randn(one, generator=random) for one in ((60, 16), (128, 5, 5, 16)))
    patches = detector_of(bank, torch.eye(8).repeat(2, 1, 1), torch.rand(2, 60, generator=random))
    alone = torch.cat([patches.distances_of(one, EVEN) for one in images.split(1)])
    assert patches.distances_of(images, EVEN).numpy() == pytest.approx(alone.numpy(), abs=1e-5)
    pieces = patches.nearest(images.flatten(1, 2))
    assert max(one.cosines.shape[1:3].numel() for one in pieces) <= ROWS_AT_ONCE


def test_blocks_whose_patches_all_lie_equally_close_count_alike():
    patches = detector_of(torch.eye(4), torch.eye(2).repeat(2, 1, 1), torch.zeros(2, 4))
    assert patches.over_blocks(torch.tensor([[0.2], [0.4]])).item() == pytest.approx(0.3)


def test_a_detector_keeps_its_searches_until_it_gets_another_bank():
    first, other = normalize(torch.randn(2, 1, 50, 64, generator=torch.manual_seed(0)), dim=3)
    patches = PatchDistance(VIEWS, neighbours=1)
    patches.restore({"bank": first, "votes": torch.ones(50)})
    assert patches.searches() is patches.searches()
    patches.restore({"bank": other})
    assert next(patches.nearest(other)).images.flatten().tolist() == list(range(50))


def test_the_plain_bank_comes_back_in_a_program_that_sets_its_threads():
    # In a process of its own, since the setting cannot be undone.
    program = """
import torch
from demur.scores.detector import TestViews
from demur.scores.patches import PatchDistance, whitened

torch.set_num_threads(2)
torch.manual_seed(0)
metric = torch.eye(384) + 0.01 * torch.randn(2, 384, 384).tril()
plain = torch.nn.functional.normalize(torch.randn(50, 2, 384), dim=2).flatten(1) / 2**0.5
patches = PatchDistance(TestViews.of((8, 8)))
patches.restore({"metric": metric, "bank": whitened(plain, metric)})
torch.testing.assert_close(patches.plain_bank(), plain)
"""
    finished = in_process("-c", program)
    assert finished.returncode == 0, finished.stderr
