import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import TINY, tinted

import demur
from demur.datasets.dataset import Dataset
from demur.datasets.store import decode_all
from demur.fitting.near_copies import grouped
from demur.fitting.symmetry import find_asymmetries
from demur.images.decode import Preprocess
from demur.training.step import Step

# Strokes through points between -1 and 1, with y downwards.
B = [(-0.5, -1), (-0.5, 1), (0.5, 1), (0.5, 0), (-0.5, 0)]
D = [(-x, y) for x, y in B]
Q = [(-x, -y) for x, y in B]
WEDGE_UP = [(-0.8, 0.8), (0, -0.8), (0.8, 0.8)]
WEDGE_DOWN = [(x, -y) for x, y in WEDGE_UP]
BOX = [(-0.7, -0.7), (0.7, -0.7), (0.7, 0.7), (-0.7, 0.7), (-0.7, -0.7)]


def drawn(*shapes, each=30, seed=0):
    """Each shape at any place and size, dark on light or light on dark."""
    random, images = np.random.default_rng(seed), []
    for shape in np.repeat(np.arange(len(shapes)), each):
        image = Image.new("RGB", (64, 64), tuple(random.integers(160, 256, 3).tolist()))
        points = np.array(shapes[shape]) * random.uniform(14, 20) + random.uniform(24, 40, 2)
        ink = tuple(random.integers(0, 80, 3).tolist())
        ImageDraw.Draw(image).line(points.ravel().tolist(), ink, width=5)
        pixels = np.asarray(image.reduce(2))
        images.append(pixels if random.random() < 0.7 else 255 - pixels)
    return np.stack(images), np.repeat(np.arange(len(shapes)), each)


def decoded(images, labels):
    return decode_all(Dataset.of("drawn", images, labels), Preprocess(*images.shape[1:3]))


@pytest.mark.parametrize(
    ("shapes", "mirror_twins", "rotation_twins", "one_sided"),
    [
        ((B, D), "01", "", "01"),
        ((B, Q), "", "01", "01"),
        ((WEDGE_UP, WEDGE_DOWN), "", "01", ""),
        ((WEDGE_UP, BOX), "", "", ""),
        ((B, BOX), "", "", "0"),
        ((B,), "", "", "0"),
        ((WEDGE_UP,), "", "", ""),
    ],
)
def test_what_each_pose_does_to_drawn_shapes(shapes, mirror_twins, rotation_twins, one_sided):
    found = find_asymmetries(decoded(*drawn(*shapes)))
    assert found == (list(mirror_twins), list(rotation_twins), list(one_sided))


def test_one_mirrored_pair_is_found_among_many_classes():
    (pair, sides), (others, labels) = drawn(B, D), tinted(30, 6, side=32)
    both = np.concatenate([pair, others]), np.concatenate([sides, labels + 2])
    assert find_asymmetries(decoded(*both)).flips == ["0", "1"]


@pytest.mark.parametrize("seed", range(5))
def test_classes_that_face_either_way_keep_their_flips(seed):
    images, labels = drawn(B, D, WEDGE_UP, BOX, seed=seed)
    assert find_asymmetries(decoded(images, (labels - 1).clip(min=0))).flips == []


def scenes(seed):
    cells = np.random.default_rng(seed).integers(0, 250, (24, 4, 4, 3), np.uint8)
    return cells.repeat(8, 1).repeat(8, 2), np.arange(24) // 12


@pytest.mark.parametrize("seed", range(5))
def test_copies_change_no_finding(seed):
    images, labels = scenes(seed)
    copied = decoded(images.repeat(5, 0), labels.repeat(5))
    assert find_asymmetries(copied) == find_asymmetries(decoded(images, labels))


def test_shots_of_a_scene_do_not_vouch_for_its_side():
    images, labels = (one.repeat(5, 0) for one in scenes(0))
    shots = decoded(images + (np.arange(120, dtype=np.uint8) % 5).reshape(-1, 1, 1, 1), labels)
    assert find_asymmetries(shots).one_sided == ["0", "1"]
    assert find_asymmetries(grouped(shots, np.arange(120) // 5, None)).one_sided == []


@pytest.fixture
def used(monkeypatch):
    """The flips, turns and warps of each stage that trains."""
    seen, start = [], Step.__init__

    def recording(self, network, stage, *more, **named):
        seen.append((stage.augmentation.flips, stage.augmentation.turns, stage.augmentation.warps))
        start(self, network, stage, *more, **named)

    monkeypatch.setattr(Step, "__init__", recording)
    return seen


def test_mirrored_classes_are_learnt_and_the_run_says_why(capsys):
    model = demur.train(drawn(B, D, each=40), **{**TINY, "epochs": 20, "quiet": False})
    assert "Orientation matters for '0', '1', so training uses no mirror" in capsys.readouterr().err
    assert demur.evaluate(model, drawn(B, D, seed=1))["accuracy"] > 0.9
    assert model.info()["flips"] is False


@pytest.mark.parametrize(
    ("shapes", "options", "stages"),
    [
        ((WEDGE_UP, BOX), {"recipe": "best"}, [(True, True, True)] * 2),
        ((WEDGE_UP, WEDGE_DOWN), {"recipe": "best"}, [(True, False, False)]),
        ((WEDGE_UP, WEDGE_DOWN), {"recipe": "scratch-pair"}, [(True, True, False)] * 2),
        ((WEDGE_UP, BOX), {"flips": False}, [(False, True, True)]),
        ((B, D), {"flips": True}, [(True, True, False)]),
        ((B, Q), {"recipe": "plain"}, [(True, True, True)]),
        ((B, D), {"recipe": "plain", "flips": True}, [(True, True, True)]),
        ((B,), {"one_class": True}, [(False, True, True)]),
    ],
)
def test_options_then_recipes_then_the_data_decide(shapes, options, stages, used):
    options = {**TINY, "backbone": "shallow", "epochs": 1, "false_alarm": 0.2, **options}
    demur.train(drawn(*shapes, each=40), **options)
    assert used == stages


def test_a_papers_recipe_does_not_mirror_twins_unasked():
    with pytest.raises(demur.DemurError, match=r"confuses '0', '1'.*flips=False"):
        demur.train(drawn(B, D), **{**TINY, "recipe": "plain", "backbone": "shallow"})


@pytest.mark.parametrize("seed", range(3))
def test_images_of_one_colour_each_show_no_asymmetry(seed):
    colours = np.random.default_rng(seed).integers(0, 256, (120, 1, 1, 3), np.uint8)
    images = decoded(np.tile(colours, (1, 112, 112, 1)), np.arange(120) % 4)
    assert not any(find_asymmetries(images))
