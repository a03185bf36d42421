import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from demur import DemurError, PuzzleShuffle
from demur.augment.puzzle_shuffle import grids_for
from demur.augment.similarity import ssim


def numbered(count, height, width):
    return torch.arange(height * width).view(1, 1, height, width).repeat(count, 3, 1, 1)


@pytest.mark.parametrize(
    ("grid", "kept"), [(1, 1), (2, 0.971), (4, 0.913), (8, 0.797), (16, 0.565), (32, 0.1)]
)
def test_adaptive_labels_match_the_papers_table(grid, kept):
    _, soft = PuzzleShuffle(10, 1, [grid])(torch.rand(2, 3, 32, 32), torch.tensor([3, 3]))
    assert soft[0, 3] == pytest.approx(kept, abs=5e-4)
    assert soft[0, 0] == pytest.approx((1 - kept) / 9, abs=1e-4)


@given(st.integers(2, 40), st.integers(2, 40), st.integers(1, 9))
def test_any_size_keeps_every_pixel(height, width, count):
    images = numbered(count, height, width)
    shuffled, soft = PuzzleShuffle(4, 1)(images, torch.zeros(count, dtype=torch.long))
    assert torch.equal(shuffled.flatten(2).sort().values, images.flatten(2))
    assert torch.equal(shuffled[:, 0], shuffled[:, 2])
    assert torch.allclose(soft.sum(1), torch.ones(count))


def test_grids():
    assert grids_for(32) == [1, 2, 4, 8, 16, 32]
    assert grids_for(31) == [1, 2, 4, 10, 31]


@pytest.mark.parametrize(
    ("turns", "flips", "symmetries"),
    [(True, True, 8), (True, False, 4), (False, True, 2), (False, False, 1)],
)
def test_tiles_stay_whole_and_take_the_allowed_symmetries(turns, flips, symmetries):
    shuffle = PuzzleShuffle(2, 1, [2], turns=turns, flips=flips)
    corners = shuffle(numbered(2000, 4, 4), torch.zeros(2000).long())[0][:, 0, :2, :2].flatten(1)
    assert {tuple(sorted(tile)) for tile in corners.tolist()} == {
        (0, 1, 4, 5), (2, 3, 6, 7), (8, 9, 12, 13), (10, 11, 14, 15)
    }  # fmt: skip
    assert len(corners.unique(dim=0)) == 4 * symmetries


def test_grids_are_drawn_for_each_image_and_p_holds():
    images = numbered(3000, 8, 8)
    shuffled, soft = PuzzleShuffle(2, 0.4)(images, torch.zeros(3000).long())
    _, counts = soft[:, 0].unique(return_counts=True)
    assert (counts / 3000).tolist() == pytest.approx([0.1, 0.1, 0.1, 0.7], abs=0.025)
    assert torch.equal(shuffled[soft[:, 0] == 1], images[soft[:, 0] == 1])


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("one-hot", [0.5, 0.5, 0]),
        ("uniform", [1 / 3] * 3),
        (lambda a, b: torch.tensor([0.8]), [0.45, 0.45, 0.1]),
        (lambda a, b: torch.tensor([-1.0]), [1 / 3] * 3),
    ],
)
def test_kinds_of_label_on_a_soft_label(label, expected):
    soft = PuzzleShuffle(3, 1, [4], label)(torch.rand(1, 3, 8, 8), torch.tensor([[0.5, 0.5, 0]]))[1]
    assert soft[0].tolist() == pytest.approx(expected)


def test_ssim_against_scipy():
    a = torch.rand(24, 24, dtype=torch.float64)
    b = (a + 0.3 * torch.rand_like(a)) / 1.3

    def blur(x):
        return gaussian_filter(x.numpy(), 1.5, radius=5)[5:-5, 5:-5]

    ma, mb = blur(a), blur(b)
    va, vb, cov = blur(a * a) - ma**2, blur(b * b) - mb**2, blur(a * b) - ma * mb
    expected = (2 * ma * mb + 1e-4) * (2 * cov + 9e-4) / (ma**2 + mb**2 + 1e-4) / (va + vb + 9e-4)
    assert ssim(a.float()[None, None], b.float()[None, None]) == pytest.approx(
        expected.mean(), abs=1e-4
    )


def test_wrong_input_is_named():
    with pytest.raises(DemurError, match="NCHW"):
        PuzzleShuffle(3)(torch.rand(3, 8, 8), torch.zeros(3).long())
    with pytest.raises(DemurError, match="between 0 and 2"):
        PuzzleShuffle(3)(torch.rand(1, 3, 8, 8), torch.tensor([3]))
