"""Deep images, TIFFs in every layout, and sound files that Pillow refuses."""

import io
import json

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageFile, PngImagePlugin
from support import encoded, photo

from demur.base.errors import OutOfMemoryError, UnreadableImageError
from demur.datasets.dataset import Dataset
from demur.datasets.store import decode_all
from demur.datasets.survey import survey
from demur.images.decode import Preprocess, decode
from demur.images.depth import Levels

COLOUR = np.asarray(photo())
GREY = COLOUR[..., 0]
DEEP = COLOUR.astype(np.uint16) * 257
PLANES = DEEP.transpose(2, 0, 1)
OPAQUE = np.full_like(DEEP[..., 0], 65535)


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def read(source, levels=None):
    return np.asarray(decode(source, levels or Levels())).astype(int)


def levels_of(images):
    return survey(Dataset.of("set", list(images))).levels


def frames(low, span, dtype, count=20):
    noise = np.random.default_rng(0).normal(0, 2, (count, *GREY.shape))
    return (low + (GREY + noise).clip(0, 255) / 255 * span).astype(dtype)


@pytest.mark.parametrize(
    ("low", "span", "dtype"),
    [
        (51_200, 900, np.uint16),
        (3000, 60, np.uint16),
        (-300, 500, np.int16),
        (20, 5, np.float32),
        (0.4, 0.01, np.float32),
        (1e9, 1, np.float64),
        (4e9, 900, np.uint32),
    ],
)
def test_a_narrow_range_keeps_its_contrast(low, span, dtype):
    files = [tiff(frame) for frame in frames(low, span, dtype)]
    seen = read(files[0], levels_of(files))[..., 0]
    assert np.ptp(seen) > 220 and np.corrcoef(seen.ravel(), GREY.ravel())[0, 1] > 0.99


@pytest.mark.parametrize(
    ("where", "value"),
    [
        (np.s_[3, 4, 5], 65535),
        (np.s_[:, 4, 5], 0),
        (np.s_[:, :10], -9999),
        (np.s_[:, :10], np.finfo(np.float32).min),
        (np.s_[7], 0),
        (np.s_[:, 4, 5:12:2], [30_000, 40_000, 50_000, 60_000]),
    ],
    ids=["a hot pixel", "a dead pixel", "no data", "lowest float", "a blank frame", "hot pixels"],
)
def test_stray_values_do_not_set_the_scale(capsys, where, value):
    images = frames(8000, 900, np.float32)
    images[where] = value
    black, white = (levels := levels_of(map(tiff, images))).floating
    assert 7850 < black < 8150 and 8750 < white < 9050
    assert np.median([np.ptp(read(tiff(image), levels)) for image in images]) > 200
    assert "stray values" in capsys.readouterr().err


def test_small_bright_spots_are_not_strays():
    images = np.random.default_rng(0).integers(100, 120, (20, 64, 64)).astype(np.uint16)
    images[:10, 5:8, 5:8] += np.arange(3000, 3009, dtype=np.uint16).reshape(3, 3)
    assert levels_of(images).integer == (0, 4095)


@pytest.mark.parametrize(
    ("dtype", "far"), [(np.uint16, 65535), (np.uint16, 11_000), (np.int16, -40), (np.float32, 1e6)]
)
def test_an_area_far_outside_the_training_range_is_refused(dtype, far):
    images = frames(8000, 900, dtype)
    trained = Preprocess(
        32, 48, levels=levels_of(images if dtype == np.uint16 else map(tiff, images))
    )
    stored = Preprocess.from_dict(json.loads(json.dumps(trained.as_dict())))
    assert stored == trained
    faulty, warm, burning = images[:3]
    faulty[4, 5], warm[4:7, 5:8], burning[4:7, 5:8] = far, 9100, far
    assert stored(tiff(faulty)).std() > 30 and (stored(tiff(warm))[5, 6] == 255).all()
    with pytest.raises(UnreadableImageError, match="far outside the range of the training images"):
        stored(tiff(burning))


def test_a_fill_value_or_a_hot_pixel_in_training_lets_no_other_value_through():
    images = frames(8000, 900, np.float32)
    images[:, :4], images[3, 9, 9] = -9999, 65535
    levels = levels_of(map(tiff, images))
    assert (read(tiff(images[0]), levels)[:4] == 0).all()
    for far in (100, 30_000):
        images[0, 20:24, 20:24] = far
        with pytest.raises(UnreadableImageError, match="far outside"):
            read(tiff(images[0]), levels)


IN_COLOUR = {
    "planes": tiff(PLANES, photometric="rgb", planarconfig="separate"),
    "packed planes": tiff(PLANES, photometric="rgb", planarconfig="separate", compression="zlib"),
    "bands tagged grey": tiff(DEEP, photometric="minisblack", planarconfig="contig"),
    "8-bit planes tagged grey": tiff(
        COLOUR.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"
    ),
    "ImageJ channels": tiff(PLANES, imagej=True, metadata={"axes": "CYX"}),
    "OME channels": tiff(PLANES, ome=True, photometric="minisblack", metadata={"axes": "CYX"}),
    "float": tiff(COLOUR.astype(np.float32) / 255, photometric="rgb"),
    "half float in tiles": tiff(COLOUR.astype(np.float16), photometric="rgb", tile=(16, 16)),
    "big-endian BigTIFF": tiff(DEEP, photometric="rgb", bigtiff=True, byteorder=">"),
    "alpha": tiff(np.dstack([DEEP, OPAQUE]), photometric="rgb"),
    "turned": tiff(np.rot90(COLOUR / 255), photometric="rgb", extratags=[(274, "H", 1, 6)]),
}
IN_GREY = {
    "float64": tiff(GREY / 255),
    "min is white": tiff(65535 - DEEP[..., 0], photometric="miniswhite"),
    "float, min is white": tiff(1 - GREY.astype(np.float32) / 255, photometric="miniswhite"),
    "packed big-endian float": tiff(GREY.astype(np.float32), byteorder=">", compression="zlib"),
    "packed big-endian int": tiff(GREY.astype(np.int16), byteorder=">", compression="zlib"),
    "alpha": tiff(np.dstack([DEEP[..., 0], OPAQUE]), extrasamples=["unassalpha"]),
}


@pytest.mark.parametrize("name", IN_COLOUR)
def test_colour_tiffs(name):
    assert np.array_equal(read(IN_COLOUR[name]), COLOUR)


@pytest.mark.parametrize("name", IN_GREY)
def test_grey_tiffs(name):
    assert np.array_equal(read(IN_GREY[name]), np.dstack([GREY] * 3))


def test_two_channels_are_red_and_green():
    seen = read(tiff(PLANES[:2], imagej=True, metadata={"axes": "CYX"}))
    assert np.array_equal(seen[..., :2], COLOUR[..., :2]) and np.ptp(seen[..., 2]) == 0


REFUSED = {
    "6 bands": tiff(np.dstack([DEEP, DEEP]), photometric="minisblack", planarconfig="contig"),
    "stack of 3 pages": tiff(PLANES, imagej=True, metadata={"axes": "ZYX"}),
    "stack of 2 pages": tiff(PLANES[:2], photometric="minisblack", metadata=None),
    "complex64": tiff(GREY.astype(np.complex64)),
    "nowhere opaque": tiff(np.dstack([DEEP, DEEP[..., 0] >> 4]), photometric="rgb"),
    "cut off": tiff(GREY / 255)[:2000],
    "JPEG 2000": b"\0\0\0\x0cjP  \r\n\x87\n",
    "DICOM": bytes(128) + b"DICM",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_is_refused_by_name(cause):
    with pytest.raises(UnreadableImageError, match=cause) as refusal:
        read(REFUSED[cause])
    assert ("damaged" in str(refusal.value)) == (cause == "cut off")


@pytest.mark.parametrize("extra", ["unspecified", "unassalpha"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("colour", [COLOUR, DEEP], ids=["8 bits", "16 bits"])
def test_a_fourth_band_is_refused_unless_it_holds_nothing(colour, planar, extra):
    def with_band(band):
        bands = np.dstack([colour, band])
        layout = {"planarconfig": "separate"} if planar else {}
        bands = bands.transpose(2, 0, 1) if planar else bands
        return tiff(bands, photometric="rgb", extrasamples=[extra], **layout)

    with pytest.raises(UnreadableImageError, match="band"):
        read(with_band(colour[..., 0] // 2))
    assert np.array_equal(read(with_band(colour[..., 0] * 0 + np.iinfo(colour.dtype).max)), COLOUR)


def pages(*parts):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for pixels, options in parts:
            writer.write(pixels, photometric="rgb", metadata=None, **options)
    return file.getvalue()


@pytest.mark.parametrize("full", [COLOUR, DEEP], ids=["8 bits", "16 bits"])
def test_thumbnails_and_pyramids_are_one_picture_and_pages_of_two_sizes_are_not(full):
    half, reduced = full[::2, ::2], {"subfiletype": 1}
    for content in (
        pages((full, {}), (half, {}), (half[::2, ::2], {})),
        pages((full, {"subifds": 1}), (half, reduced)),
        pages((full, {}), (full[2:, 2:], reduced)),
        pages((half, reduced), (full, {})),
    ):
        assert np.array_equal(read(content), COLOUR)
    with pytest.raises(UnreadableImageError, match="2 pages"):
        read(pages((full, {}), (full[2:, 2:], {})))


def test_a_model_of_the_second_release_keeps_dropping_and_clipping():
    stored = {"height": 32, "width": 48, "resize": "squash", "levels": {"integer": [0, 255]}}
    old = Preprocess.from_dict({**stored, "whole_tiffs": True})
    infrared = tiff(np.dstack([COLOUR, GREY]), photometric="rgb", extrasamples=["unspecified"])
    assert np.array_equal(old(infrared), COLOUR) and (old(OPAQUE) == 255).all()


def test_a_model_from_before_keeps_its_scale_and_its_first_page():
    stored = {"height": 32, "width": 48, "resize": "squash", "levels": {"integer": [0, 65535]}}
    old = Preprocess.from_dict(stored)
    assert np.array_equal(old(IN_COLOUR["ImageJ channels"])[..., 1], GREY)
    assert np.array_equal(old(IN_GREY["min is white"])[..., 1], 255 - GREY)
    assert np.array_equal(old(IN_COLOUR["planes"]), COLOUR)
    assert Preprocess.from_dict(Preprocess(8, 8).as_dict()) == Preprocess(8, 8)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 4}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options):
    whole = encoded(photo(128, 96), "JPEG", quality=95, **options)
    assert np.array_equal(read(whole[:-2]), read(whole))
    for missing in (40, 333, len(whole) // 2):
        with pytest.raises(UnreadableImageError, match="cut off"):
            read(whole[:-missing])


def test_a_png_may_hold_megabytes_of_profile_and_text():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    notes = PngImagePlugin.PngInfo()
    notes.add_text("XML", "a" * 2_000_000, zip=True)
    red = Image.new("RGB", (2, 2), (255, 0, 0))
    content = encoded(red, icc_profile=swapped + bytes(2_000_000), pnginfo=notes)
    assert np.abs(read(content)[0, 0] - [0, 0, 255]).max() <= 2


def test_running_out_of_memory_stops_the_run_and_blames_no_image(monkeypatch):
    def exhausted(image):
        raise MemoryError

    dataset = Dataset.of("set", [encoded(photo())])
    monkeypatch.setattr(ImageFile.ImageFile, "load", exhausted)
    with pytest.raises(OutOfMemoryError, match="out of memory while decoding"):
        decode_all(dataset, Preprocess(8, 8))
