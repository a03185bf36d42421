import numpy as np
import pytest
import torch

from demur.fitting import patch_votes


def ever_less_lonely(images):
    apart = torch.full((images, 6, 5), 0.1)  # images, patches, nearest other images
    apart[:, 3] = torch.linspace(0.9, 0.2, images)[:, None]
    apart[-1, 2, 3:] = 2  # a rare look, which three others share
    return apart.flatten(0, 1)


@pytest.mark.parametrize(("images", "suspects"), [(20, 0), (50, 0), (55, 5), (100, 20)])
def test_the_loneliest_fifth_have_one_vote_if_fifty_images_are_left(images, suspects):
    votes = patch_votes.of_images(ever_less_lonely(images), np.zeros(images, int))
    assert votes.tolist() == [1] * suspects + [4] * (images - suspects)


@pytest.mark.parametrize("images", [20, 100])
def test_the_lonely_images_of_a_round_vouch_alone_if_they_are_most_of_it(images):
    rounds = np.isin(np.arange(images), [1, 2, images // 2]).astype(int)
    assert patch_votes.of_images(ever_less_lonely(images), rounds)[rounds > 0].tolist() == [8, 8, 4]


def test_a_round_of_mostly_usual_images_votes_as_in_training_whatever_other_rounds_hold():
    apart, rounds = ever_less_lonely(100), np.arange(100) % 2
    trained = patch_votes.of_images(apart, 0 * rounds)
    rounds[0] = 2
    assert patch_votes.of_images(apart, rounds).tolist() == [8, *trained[1:].tolist()]
