import numpy as np
import torch

from demur.fitting import patch_votes


def test_the_loneliest_fifth_have_one_vote_unless_they_were_taught():
    apart = torch.full((10, 6, 5), 0.1)  # images, patches, nearest other images
    apart[1, 3], apart[4, 0], apart[8] = 0.9, 0.8, 0.5
    apart[6, 2, 3:] = 2  # a rare look, which three others share
    votes = patch_votes.of_images(apart.flatten(0, 1), np.isin(np.arange(10), [4, 8]))
    assert votes.tolist() == [4, 1, 4, 4, 8, 4, 4, 4, 4, 4]
