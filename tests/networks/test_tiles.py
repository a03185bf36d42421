import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from demur.networks.tiles import Tiles, in_context


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(4, 32))
def test_the_tiles_patches_join_into_those_of_the_whole(rows, columns, most):
    images = torch.rand(2, 3, rows * 4, columns * 4)
    tiles = Tiles.covering(images.shape[2:], most * 4, 4)

    def patches(pixels):
        return torch.nn.functional.max_pool2d(pixels, 4).permute(0, 2, 3, 1)

    assert max(tiles.size) <= most * 4 and tiles.lie_in(images.shape[2:])
    assert torch.equal(tiles.joined(patches(tiles.cut(images))), patches(images))


def test_a_patch_is_joined_by_the_one_at_its_place_in_the_whole():
    of_whole = torch.eye(3)[:2].view(1, 1, 2, 3)
    found = in_context(torch.eye(3)[2].expand(1, 1, 4, 3), of_whole)
    expected = torch.tensor([[1, 0, 1], [1, 0, 1], [0, 1, 1], [0, 1, 1]]) / 2**0.5
    assert torch.allclose(found[0, 0], expected)
