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
    votes = patch_votes.of_images(ever_less_lonely(images), np.zeros(images, bool))
    assert votes.tolist() == [1] * suspects + [4] * (images - suspects)


@pytest.mark.parametrize("images", [20, 100])
def test_a_taught_image_vouches_alone_if_it_is_among_the_loneliest(images):
    is_taught = np.isin(np.arange(images), [2, images // 2])
    assert patch_votes.of_images(ever_less_lonely(images), is_taught)[is_taught].tolist() == [8, 4]
