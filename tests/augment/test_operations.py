import math

import numpy as np
import pytest
import torch
from support import photo
from torch.nn.functional import pad
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as reference

from demur.augment import crop_flip, operations
from demur.augment.batching import one_of, to_float
from demur.augment.fixed_views import View, shifted_views
from demur.augment.randaugment import RANDAUGMENT, augmix, colour_jitter, randaugment

BYTES = (torch.tensor(np.asarray(photo(48, 32))).permute(2, 0, 1)[None] * 0.8 + 20).byte()
IMAGE = BYTES / 255


def affine(angle=0.0, translate=(0, 0), shear=(0.0, 0.0)):
    moved = reference.affine(
        IMAGE - 0.5, angle, list(translate), 1, list(shear), InterpolationMode.BILINEAR
    )
    return moved + 0.5


@pytest.mark.parametrize("strength", [-0.7, 0.5])
def test_every_operation_against_torchvision(strength):
    factor, slant = 1 + 0.9 * strength, math.degrees(math.atan(0.3 * strength))
    expected = {
        "identity": IMAGE,
        "brightness": reference.adjust_brightness(IMAGE, factor),
        "colour": reference.adjust_saturation(IMAGE, factor),
        "contrast": reference.adjust_contrast(IMAGE, factor),
        "sharpness": reference.adjust_sharpness(IMAGE, factor),
        "posterize": reference.posterize(BYTES, 8 - round(4 * abs(strength))) / 255,
        "solarize": reference.solarize(IMAGE, 1 - abs(strength)),
        "autocontrast": reference.autocontrast(IMAGE),
        "equalize": reference.equalize(BYTES) / 255,
        "rotate": affine(angle=-30 * strength),
        "shear_x": affine(shear=(slant, 0)),
        "shear_y": affine(shear=(0, slant)),
        "translate_x": affine(translate=(int(150 / 331 * 48 * strength), 0)),
        "translate_y": affine(translate=(0, int(150 / 331 * 32 * strength))),
    }
    assert [operation.__name__ for operation in RANDAUGMENT] == list(expected)
    for name, image in expected.items():
        ours = getattr(operations, name)(IMAGE.clone(), torch.full((1, 1, 1, 1), strength))
        assert torch.allclose(ours, image, atol=1e-4), name


@pytest.mark.parametrize("policy", [randaugment, augmix, colour_jitter])
def test_policies_vary_by_image_stay_in_range_and_spare_their_input(policy):
    images = IMAGE.repeat(64, 1, 1, 1)
    changed = policy(images)
    assert len(changed.flatten(1).unique(dim=0)) > 45
    assert changed.min() > -1e-5 and changed.max() < 1 + 1e-5
    assert torch.equal(images, IMAGE.expand_as(images))
    assert policy(torch.zeros(20, 3, 8, 8)).isfinite().all()


def test_each_image_gets_its_own_result_and_each_operation_is_equally_likely():
    images, counts = torch.arange(3.0).view(3, 1, 1, 1), torch.zeros(3, 5)
    for _ in range(600):
        results, which = one_of(images, [lambda x, k=k: x + 10 * k for k in range(5)])
        assert torch.equal(results.flatten(), images.flatten() + 10 * which)
        counts[torch.arange(3), which] += 1
    assert (counts / 600 - 0.2).abs().max() < 0.06


@pytest.mark.parametrize("mode", ["reflect", "constant"])
def test_padded_crops_are_exactly_the_windows_of_the_padded_image(mode):
    image = to_float(torch.randint(1, 255, (1, 8, 11, 3), dtype=torch.uint8))
    padded = pad(image, (1, 1, 1, 1), mode)
    windows = torch.cat([padded[..., y : y + 8, x : x + 11] for y in range(3) for x in range(3)])
    crops = crop_flip.padded_crop(image.repeat(400, 1, 1, 1), mode == "reflect", flips=True)
    assert torch.equal(crops.unique(dim=0), torch.cat([windows, windows.flip(3)]).unique(dim=0))


def test_cutout_blanks_at_most_half_the_side_squared():
    blanked = (crop_flip.cutout(torch.zeros(300, 1, 32, 32)) == 0.5).sum(dim=(1, 2, 3))
    assert (blanked.min() >= 64, blanked.max()) == (True, 256)


def test_fixed_views():
    image = torch.arange(9.0).view(1, 1, 3, 3)
    assert View(down=1, reflect=False)(image)[0, 0].tolist() == [[0, 0, 0], [0, 1, 2], [3, 4, 5]]
    for turns in (1, 2, 3):
        turned = View(mirror=True, transform=f"rot{90 * turns}")(image)
        assert torch.equal(turned, image.flip(3).rot90(turns, (2, 3)))
    assert View(transform="rot90")(IMAGE).shape == IMAGE.shape
    assert len(set(shifted_views(32, 32, flips=True))) == 8
    assert not any(view.mirror for view in shifted_views(32, 32, flips=False))
