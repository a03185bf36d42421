import numpy as np
import pytest
import torch

from demur.fitting import patch_votes


def ever_less_lonely(images):
    apart = torch.full((images, 6, 8), 0.1)  # images, patches, nearest other images
    apart[:, 3] = torch.linspace(0.9, 0.2, images)[:, None]
    apart[-1, 2, 6:] = 2  # a rare look, which six others share
    return apart.flatten(0, 1)


@pytest.mark.parametrize(
    ("images", "suspects", "each"),
    [(20, 0, 1), (50, 0, 1), (55, 5, 1), (100, 25, 1), (200, 50, 1 / 2), (800, 200, 1 / 8)],
)
def test_the_loneliest_quarter_share_25_votes_if_fifty_images_are_left(images, suspects, each):
    votes = patch_votes.of_images(ever_less_lonely(images), 1, np.zeros(images, int))
    assert votes.tolist() == [each] * suspects + [4] * (images - suspects)


@pytest.mark.parametrize(("worst", "suspect"), [(1, 0), (2, 1), (9, 1)])
def test_an_image_is_as_lonely_as_its_worst_patches_together(worst, suspect):
    apart = torch.full((51, 4, 6), 0.1)
    apart[0, 0], apart[1, :2] = 0.8, 0.6
    votes = patch_votes.of_images(apart.flatten(0, 1), worst, np.zeros(51, int))
    assert votes.argmin() == suspect


@pytest.mark.parametrize("images", [20, 100])
def test_the_lonely_images_of_a_round_vouch_alone_if_they_are_most_of_it(images):
    rounds = np.isin(np.arange(images), [1, 2, images // 2]).astype(int)
    votes = patch_votes.of_images(ever_less_lonely(images), 1, rounds)
    assert votes[rounds > 0].tolist() == [8, 8, 4]


def test_a_round_of_mostly_usual_images_votes_as_in_training_whatever_other_rounds_hold():
    apart, rounds = ever_less_lonely(100), np.arange(100) % 2
    trained = patch_votes.of_images(apart, 1, 0 * rounds)
    rounds[0] = 2
    assert patch_votes.of_images(apart, 1, rounds).tolist() == [8, *trained[1:].tolist()]
