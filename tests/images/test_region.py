import numpy as np
import pytest
from PIL import Image
from support import encoded, photo

from demur.base.errors import UnreadableImageError
from demur.images.boxes import Box
from demur.images.decode import Preprocess

REGION = Box(300, 100, 200, 120)
PLAIN, CUTTING = Preprocess(16, 16), Preprocess(16, 16, region=REGION)


def test_a_region_is_cut_before_the_resize():
    whole = photo(640, 480)
    for source in (whole, np.asarray(whole), encoded(whole)):
        assert np.array_equal(CUTTING(source), PLAIN(whole.crop((300, 100, 500, 220))))


def test_a_region_lies_in_the_upright_image_of_a_jpeg_that_is_decoded_small():
    whole, exif = photo(640, 480), Image.Exif()
    exif[0x0112] = 6
    stored = encoded(whole.rotate(90, expand=True), "JPEG", exif=exif, quality=95)
    assert np.abs(CUTTING(stored).astype(int) - CUTTING(whole)).mean() < 2
    shown = CUTTING.whole(stored, 160)
    assert (shown.image.size, shown.seen) == ((160, 120), (75, 25, 50, 30))


def test_an_image_without_the_region_is_refused_even_at_the_input_size():
    with pytest.raises(UnreadableImageError, match=r"16 x 16 pixels.*300,100,200,120"):
        CUTTING(np.zeros((16, 16, 3), np.uint8))


def test_a_region_is_stored():
    for preprocess in (PLAIN, CUTTING):
        assert Preprocess.from_dict(preprocess.as_dict()) == preprocess
