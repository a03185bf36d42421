import numpy as np
import pytest

from demur.analysis.audit.flaws import Flaw


@pytest.mark.parametrize("grey", [60, 200])
@pytest.mark.parametrize(
    ("is_scratch", "area"), [(False, np.pi * 16**2), (True, 28 * 4 + np.pi * 4)]
)
def test_a_flaw_has_its_size_and_contrast(grey, is_scratch, area):
    image = np.full((128, 160, 3), grey, np.uint8)
    change = Flaw(0.2, is_scratch).planted(image, 32, np.random.default_rng(0)) - image.astype(int)
    step = 51 if grey < 128 else -51
    assert change[..., 0].sum() / step == pytest.approx(area, rel=0.03)
    assert np.abs(change).max() == 51 and (image == grey).all()
