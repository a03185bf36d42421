import io
import sys

import av
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import encoded, photo, write_video

from demur.base.errors import UnreadableImageError
from demur.images.decode import decode
from demur.images.depth import Levels
from demur.images.frames import Frame, clip_of

NOISE = np.random.default_rng(0).integers(0, 12, (30, 32, 48, 3))
# A frame's brightness says which it is.
FRAMES = (8 * np.arange(30)[:, None, None, None] + NOISE).astype(np.uint8)
CODECS = {
    "a.mp4": {},
    "a.mkv": {},
    "a.ts": {},
    "a.h264": {},
    "a.avi": {"codec": "mpeg4", "options": {"qmax": "2", "bf": "2"}},
    "a.webm": {"codec": "libvpx-vp9"},
    "a.mov": {"codec": "mjpeg", "form": "yuvj420p", "options": {"qmax": "2"}},
}


def read(frame):
    return np.asarray(decode(frame, Levels((0, 65535)))).astype(int)


def shown(frame):
    """The number that its brightness stands for, or why it has none."""
    try:
        return round((read(frame).mean() - NOISE.mean()) / 8 + 0.1)
    except UnreadableImageError as error:
        return str(error)


def stack(array, **options):
    tifffile.imwrite(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("name", CODECS)
def test_a_video_gives_each_frame_in_any_order(tmp_path, name):
    clip = clip_of(write_video(tmp_path / name, FRAMES, **CODECS[name]))
    assert [shown(frame) for frame in clip.frames()] == list(range(30))
    order = np.random.default_rng(0).permutation(30).tolist()
    assert [shown(Frame(clip, number)) for number in order] == order
    assert [(one.number, shown(one)) for one in clip.frames(12)] == [(0, 0), (12, 12), (24, 24)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.webm", "a.mov"])
def test_a_cut_off_video_keeps_what_decodes_and_ends_with_the_reason(tmp_path, name):
    path = write_video(tmp_path / name, FRAMES, **CODECS[name], movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with av.open(path) as container:
        whole = sum(bool(one.size) and not one.is_corrupt for one in container.demux())
    found = [shown(frame) for frame in clip_of(path).frames()]
    assert 5 < whole < 30 and sum(isinstance(one, int) for one in found) == whole
    assert found[: whole - 3] == list(range(whole - 3))
    assert any("cut off" in str(one) for one in found[-3:])
    assert "cut off" in shown(list(clip_of(path).frames(100))[-1])


def zeroed_in_the_middle(path, count):
    """Across the start of a frame."""
    with av.open(path) as container:
        start = [one.pos for one in container.demux()][12] - 20
    content = path.read_bytes()
    return content[:start] + bytes(count) + content[start + count :]


@pytest.mark.parametrize("codec", ["a.mkv", "a.webm", "a.mov"])
def test_frames_that_matroska_passes_over_keep_their_numbers(tmp_path, codec):
    path = write_video(tmp_path / "a.mkv", FRAMES, **CODECS[codec], cluster_time_limit="200")
    found = list(map(shown, clip_of(zeroed_in_the_middle(path, 1000)).frames()))
    assert len(found) == 30 and found[:6] + found[-3:] == [*range(6), 27, 28, 29]
    assert any("damaged" in str(one) for one in found)


@pytest.mark.parametrize(("codec", "form"), [("ffv1", "bgr0"), ("libvpx-vp9", "yuva420p")])
def test_a_pause_in_a_recording_is_no_damage(tmp_path, codec, form):
    alpha = np.random.default_rng(0).integers(0, 256, (30, 32, 48, 1), np.uint8)
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream(codec, 25, width=48, height=32, pix_fmt=form)
        for number, pixels in enumerate(FRAMES):
            frame = av.VideoFrame.from_ndarray(np.dstack([pixels, alpha[number]]), "rgba")
            frame.pts = number + 50 * (number > 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert list(map(shown, clip_of(tmp_path / "a.mkv").frames())) == list(range(30))


def test_a_frame_after_damage_is_the_same_when_read_again(tmp_path):
    path = write_video(tmp_path / "a.avi", FRAMES, **CODECS["a.mov"])
    clip = clip_of(zeroed_in_the_middle(path, 3000))
    found = {frame.number: shown(frame) for frame in clip.frames()}
    assert {number: shown(Frame(clip, number)) for number in reversed(found)} == found


def test_a_damaged_frame_keeps_its_number(tmp_path):
    path = write_video(tmp_path / "a.mov", FRAMES, **CODECS["a.mov"])
    with av.open(path) as container:
        start, size = [(one.pos, one.size) for one in container.demux()][10]
    content = path.read_bytes()
    found = list(
        map(shown, clip_of(content[:start] + bytes(size) + content[start + size :]).frames())
    )
    assert "damaged" in found.pop(10) and found == [*range(10), *range(11, 30)]


def test_a_video_that_cannot_be_opened_is_one_error(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", FRAMES)
    (unfinished := tmp_path / "b.mp4").write_bytes(path.read_bytes()[:2000])
    (playlist := tmp_path / "c.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    for broken in (unfinished, playlist):
        (reason,) = map(shown, clip_of(broken).frames())
        assert "cannot be opened as a video" in reason
    monkeypatch.setitem(sys.modules, "av", None)
    assert ["'video' extra" in shown(one) for one in clip_of(path).frames()] == [True]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_as_a_player_shows_it(tmp_path, turns, mirrored):
    def turn(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    stored = np.asarray(photo())
    clip = clip_of(write_video(tmp_path / "a.mp4", [stored] * 2, form="yuv444p", prepare=turn))
    expected = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]
    assert np.abs(read(Frame(clip, 1)) - expected).mean() < 3


def test_the_colours_of_hd_video_and_the_bits_of_deep_grey_are_kept(tmp_path):
    with av.open(tmp_path / "hd.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=16, height=16, pix_fmt="yuv444p")
        stream.codec_context.colorspace = 1
        red = np.broadcast_to(np.uint8([63, 102, 240])[:, None, None], (3, 16, 16))  # by BT.709
        container.mux(stream.encode(av.VideoFrame.from_ndarray(red.copy(), "yuv444p")))
    assert np.abs(read(Frame(clip_of(tmp_path / "hd.mkv"), 0)) - (255, 0, 0)).max() <= 2
    warm = [(8000 + frame[..., 0]).astype(np.uint16) for frame in FRAMES[:2].astype(int)]
    clip = clip_of(write_video(tmp_path / "heat.mkv", warm, "ffv1", "gray16le"))
    assert np.array_equal(Frame(clip, 1).picture(), warm[1])


@pytest.mark.parametrize("form", ["gray10le", "gray12le", "gbrp12le", "gbrp16le"])
def test_a_deep_video_keeps_the_values_that_its_stills_have(tmp_path, form):
    shape = (32, 48) if form.startswith("gray") else (32, 48, 3)
    pixels = np.random.default_rng(0).integers(0, 2 ** int(form[4:6]), shape, np.uint16)
    with av.open(tmp_path / "deep.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=48, height=32, pix_fmt=form)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, form)) + stream.encode())
    frame = Frame(clip_of(tmp_path / "deep.mkv"), 0)
    assert np.array_equal(frame.picture(), pixels)
    shown = np.asarray(decode(frame, Levels()))  # by a model that saw no deep image
    assert np.abs(shown - np.atleast_3d(pixels) / (2 ** int(form[4:6]) - 1) * 255).max() < 0.51


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_each_frame(kind):
    first, *rest = map(Image.fromarray, FRAMES[:12])
    content = encoded(first, kind, save_all=True, append_images=rest, lossless=True)
    clip = clip_of(content)
    assert [shown(frame) for frame in clip.frames()] == list(range(12))
    assert [shown(Frame(clip, number)) for number in (7, 2, 11)] == [7, 2, 11]
    if kind != "WEBP":  # whose decoder takes only whole files
        *whole, last = map(shown, clip_of(content[: len(content) * 5 // 8 + 200]).frames(1))
        assert whole[:6] == list(range(6)) and "cut off" in last


def test_the_channels_of_a_stack_are_one_frame():
    colour = FRAMES[:6].astype(np.uint16) * 257
    planes = colour.transpose(0, 3, 1, 2)
    for content in (
        stack(colour),
        stack(planes, photometric="rgb", planarconfig="separate"),
        stack(planes.reshape(2, 3, 3, 32, 48), imagej=True, metadata={"axes": "TZCYX"}),
        stack(planes, imagej=True, truncate=True, metadata={"axes": "TCYX"}),
        stack(planes.swapaxes(0, 1), ome=True, photometric="minisblack", metadata={"axes": "CZYX"}),
    ):
        assert np.array_equal(list(map(read, clip_of(content).frames())), FRAMES[:6])


def test_a_preview_or_a_channel_is_not_a_frame():
    for kind in ("MPO", "TIFF"):
        content = encoded(photo(), kind, save_all=True, append_images=[photo(12, 8)])
        assert clip_of(content) is None
    assert clip_of(stack(FRAMES[0].transpose(2, 0, 1), imagej=True)) is None
    assert clip_of(encoded(photo(), "GIF")) is clip_of(b"broken") is None


def test_a_title_in_a_cameras_own_encoding_does_not_matter(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES)
    content = path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler")
    assert b"\xe9oHandler" in content
    assert [shown(frame) for frame in clip_of(content).frames()] == list(range(30))
