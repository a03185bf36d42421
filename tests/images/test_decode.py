import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps
from support import encoded, photo

from demur.base.errors import ImageTooLargeError, UnreadableImageError
from demur.datasets.dataset import Dataset
from demur.datasets.survey import survey
from demur.images.decode import AS_BENCHMARKS, Preprocess, decode
from demur.images.depth import Levels

pillow_heif.register_heif_opener()


def read(source, levels=None):
    return np.asarray(decode(source, levels or Levels())).astype(int)


def png(width, height, depth, colour_type, rows=b"", extra=()):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [(b"IHDR", header), *extra, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks
    )


@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        ("PNG", {}, 0),
        ("BMP", {}, 0),
        ("TIFF", {"compression": "tiff_lzw"}, 0),
        ("WEBP", {"lossless": True}, 0),
        ("JPEG", {"quality": 95, "progressive": True}, 4),
        ("GIF", {}, 6),
        ("AVIF", {"quality": 95}, 4),
        ("HEIF", {"quality": 95, "chroma": 444}, 4),
    ],
)
def test_formats(kind, options, tolerance):
    assert np.abs(read(encoded(photo(), kind, **options)) - photo()).mean() <= tolerance


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_agrees_with_pillow(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    photo().save(path := tmp_path / "image", kind, exif=exif)
    with path.open("rb") as file, Image.open(file) as image:
        upright = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    assert upright.shape == ((48, 32, 3) if orientation > 4 else (32, 48, 3))
    assert np.array_equal(read(path), upright)
    with Image.open(path) as image:
        assert np.array_equal(read(image), upright)


@pytest.mark.parametrize("kind", ["GIF", "TIFF", "WEBP", "PNG", "AVIF", "HEIF"])
def test_many_frames_are_refused_but_by_a_model_that_learned_from_the_first(kind):
    pillow_heif.register_heif_opener()
    more = [ImageOps.invert(photo()), ImageOps.mirror(photo())]
    frames = encoded(photo(), kind, save_all=True, append_images=more)
    with pytest.raises(UnreadableImageError, match=r"3 (pages or )?frames"):
        read(frames)
    first = Preprocess(32, 48, version=2)(frames)
    assert np.abs(first.astype(int) - photo()).mean() < 12


@pytest.mark.parametrize("kind", ["MPO", "TIFF"])
def test_a_preview_is_not_a_frame(kind):
    preview = ImageOps.invert(photo()).resize((16, 16))
    content = encoded(photo(), kind, save_all=True, append_images=[preview])
    assert np.abs(read(content) - photo()).mean() < 8


def test_transparency_lies_over_white():
    half_red = Image.new("RGBA", (2, 2), (255, 0, 0, 128))
    assert read(encoded(half_red))[0, 0].tolist() == [255, 127, 127]
    assert (read(encoded(Image.new("LA", (2, 2), (0, 0)))) == 255).all()
    assert (read(encoded(Image.new("P", (2, 2)), transparency=0)) == 255).all()
    four_bit = png(2, 1, 4, 0, b"\x00\x31", [(b"tRNS", b"\x00\x03")])
    assert read(four_bit)[0, :, 0].tolist() == [255, 17]
    deep = png(2, 1, 16, 0, b"\x00\x80\x80\x40\x40", [(b"tRNS", b"\x80\x80")])
    assert read(deep)[0, :, 0].tolist() == [255, 64]


def test_cmyk():
    assert np.abs(read(encoded(photo().convert("CMYK"), "JPEG", quality=95)) - photo()).mean() < 4


def test_a_colour_profile_is_applied_and_a_damaged_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    red = Image.new("RGB", (2, 2), (255, 0, 0))
    assert np.abs(read(encoded(red, icc_profile=swapped))[0, 0] - [0, 0, 255]).max() <= 2
    assert read(encoded(red, icc_profile=b"nonsense"))[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("scale", "dtype", "kind"),
    [(257, np.uint16, "PNG"), (4095 / 255, np.uint16, "TIFF"), (1 / 255, np.float32, "TIFF")],
)
def test_deep_grey(scale, dtype, kind):
    grey = np.asarray(photo().convert("L"))
    assert np.array_equal(read(encoded((grey * float(scale)).astype(dtype), kind))[..., 1], grey)


def test_twelve_bits_in_sixteen_bit_colour():
    rows = b"\x00" + np.array([4095, 2048, 16], ">u2").tobytes()
    assert read(png(1, 1, 16, 2, rows))[0, 0].tolist() == [255, 128, 1]


def test_training_images_fix_one_scale_for_later_ones():
    bright, dark = (encoded(np.full((4, 4), value, np.uint16)) for value in (60_000, 2570))
    levels = survey(Dataset.of("scans", [bright, dark])).levels
    assert levels.integer == (0, 65535)
    assert read(dark, levels).max() == 10
    assert survey(Dataset.of("scans", [dark])).levels.integer == (0, 4095)
    floats = [encoded(np.array([[-50, 150]], np.float32), "TIFF")]
    assert survey(Dataset.of("scans", floats)).levels.floating == (-50, 150)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (encoded(photo(200, 200), "JPEG")[:1500], "cut off"),
        (b"<!DOCTYPE html><html>404</html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (encoded(np.array([[np.nan, 1]], np.float32), "TIFF"), "NaN"),
    ],
    ids=["empty", "half", "html", "lfs", "nan"],
)
def test_broken_files_name_their_cause(content, cause):
    with pytest.raises(UnreadableImageError, match=cause):
        Preprocess(8, 8)(content)


@pytest.mark.parametrize("side", [18_000, 100_000])
def test_a_huge_header_is_refused(side):
    with pytest.raises(ImageTooLargeError, match="300 megapixels"):
        Preprocess(8, 8)(png(side, side, 8, 2))


def test_a_200_megapixel_photo_passes():
    assert (Preprocess(8, 8)(encoded(Image.new("L", (16_320, 12_240), 90), "JPEG")) == 90).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("limit", [100, 1000])  # Pillow refuses; it warns
@pytest.mark.parametrize("form", ["JPEG", "WEBP", "PNG"])
def test_the_hosts_pixel_limit_refuses_no_file_and_stays(form, limit, monkeypatch):
    content = encoded(Image.new("L", (40, 40), 90), form)
    expected = Preprocess(8, 8)(content)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    assert np.array_equal(Preprocess(8, 8)(content), expected)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_crop_keeps_the_centre_and_squash_the_whole():
    stripes = np.repeat(np.array([0, 200, 0], np.uint8), 30)[None].repeat(30, 0)
    assert Preprocess(10, 10, "crop")(stripes)[:, 2:8].min() == 200
    assert Preprocess(10, 30, "squash")(stripes)[0, [0, 15, 29], 0].tolist() == [0, 200, 0]


def test_the_benchmarks_resize_is_torchvisions():
    from torchvision import transforms

    content = encoded(photo(640, 320), "JPEG")
    usual = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32)])
    expected = np.asarray(usual(Image.open(io.BytesIO(content))))
    assert np.abs(Preprocess(32, 32, AS_BENCHMARKS)(content).astype(int) - expected).max() <= 1
