"""Video files, decoded by PyAV."""

import bisect
import io
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from demur.base.errors import DemurError, UnreadableImageError, install_hint, require
from demur.images.image_files import MAX_PIXELS, File

# A frame's number, and what makes its pixels or else why it has none.
Entry = tuple[int, Callable[[], Any] | str]
# Containers only. FFmpeg also reads playlists, which name other files and addresses.
_FORMATS = "mov,matroska,avi,asf,flv,mpeg,mpegts,mpegvideo,ogg,mxf,h264,hevc,mjpeg,yuv4mpegpipe"
_DAMAGED = "this frame is cut off or damaged"
_MOST_HEADER_BYTES = 256  # between two packets
_SLACK_FRAMES = 2  # by which a header's duration may differ from the last frame's end


class DeepPixels(np.ndarray):
    """With the highest value that their file can hold."""

    white: int | None = None


class Keyframes:
    """Those that a reading has passed, so that the next can start near the frame that it wants."""

    def __init__(self) -> None:
        self.known: list[tuple[int, int]] = []  # number and time stamp, both rising
        self.can_seek = True

    def note(self, number: int, time: int) -> None:
        is_later = not self.known or (number > self.known[-1][0] and time > self.known[-1][1])
        if self.can_seek and is_later:
            self.known.append((number, time))

    def distrust(self) -> None:
        """Such a file is read from its start."""
        self.known, self.can_seek = [], False

    def before(self, number: int) -> tuple[int, int]:
        place = bisect.bisect_right(self.known, number, key=lambda one: one[0])
        return self.known[place - 1] if place else (0, 0)


def stated_length(file: File) -> int:
    """The count of frames by the header, which may be wrong."""
    try:
        with _opened(file) as (container, stream):
            return stream.frames or round((container.duration or 0) / 1e6 * _rate(stream)) or 1
    except UnreadableImageError:
        return 1


def entries(file: File, keyframes: Keyframes, start: int) -> Iterator[Entry]:
    """Every frame in the order of display, from `start` or earlier."""
    first, time = keyframes.before(start)
    if first:
        with _opened(file) as (container, stream):
            if (frames := _from_keyframe(container, stream, time)) is not None:
                yield from _numbered(frames, first, keyframes)
                return
        keyframes.distrust()
    with _opened(file) as (container, stream):
        yield from _numbered(_frames(container, stream), 0, keyframes)


@contextmanager
def _opened(file: File) -> Iterator[tuple[Any, Any]]:
    try:
        av = require("av", "video")
    except DemurError as error:
        hint = install_hint("video")
        raise UnreadableImageError(f"a video needs the 'video' extra; {hint}") from error
    with ExitStack() as stack:
        try:
            content = io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")
            container = av.open(
                stack.enter_context(content),
                container_options={"format_whitelist": _FORMATS},
                # PyAV 18, the last for Python 3.11, otherwise stops at a title that is no UTF-8.
                **({"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}),
            )
        except (av.FFmpegError, OSError) as error:
            raise UnreadableImageError(
                f"it cannot be opened as a video ({error.strerror}); a recording that was not "
                "finished may lack its index"
            ) from error
        stream = stack.enter_context(container).streams.best("video")
        if stream is None or stream.codec_context is None:
            raise UnreadableImageError("it holds no video that can be decoded")
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        yield container, stream


def _from_keyframe(container: Any, stream: Any, time: int) -> Iterator[Any] | None:
    """None unless seeking leads to that very frame."""
    import av

    def following(first: Any, rest: Iterator[Any]) -> Iterator[Any]:
        yield first
        yield from rest

    try:
        container.seek(time, stream=stream)
    except av.FFmpegError:
        return None
    frames = _frames(container, stream)
    for frame in frames:
        if not isinstance(frame, str) and (frame.pts is None or frame.pts >= time):
            return following(frame, frames) if frame.pts == time else None
    return None


def _numbered(frames: Iterator[Any], first: int, keyframes: Keyframes) -> Iterator[Entry]:
    from av.video.reformatter import VideoReformatter

    to_pixels = None
    for number, frame in enumerate(frames, first):
        if isinstance(frame, str):
            keyframes.distrust()  # by its index, a damaged file may have other frames
            yield number, frame
            continue
        if frame.key_frame and frame.pts is not None:
            keyframes.note(number, frame.pts)
        to_pixels = to_pixels or partial(_pixels, VideoReformatter(), _display_matrix(frame))
        yield number, partial(to_pixels, frame)


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """A frame that is lost keeps its place, as the reason in words."""
    import av

    lost: list[int] = []  # time stamps; frames come out later than their packets go in
    reached, count, has_begun = 0.0, 0, False
    skips = _Skips(container, stream)
    for packet in _packets(container):
        skips.note(packet)
        if packet is not None and packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet is not None and packet.stream_index != stream.index:
            continue
        try:
            frames, is_sound = stream.decode(packet), packet is None or not packet.is_corrupt
        except av.FFmpegError:
            frames, is_sound = [], False
        # A recording of a live stream starts anywhere, with packets that nothing can decode.
        has_begun = has_begun or (packet is not None and packet.is_keyframe)
        if has_begun and not is_sound and packet is not None:
            bisect.insort(lost, packet.pts or 0)
        for frame in frames:
            is_damaged, before = frame.is_corrupt, 0
            while lost and lost[0] <= (frame.pts or 0):
                if lost.pop(0) == frame.pts:
                    is_damaged = True
                else:
                    before += 1
            yield from [_DAMAGED] * max(before, skips.frames_before(frame))
            count += 1
            yield _DAMAGED if is_damaged else frame
    stated = (container.duration or 0) / 1e6
    if 0 < reached < stated - _SLACK_FRAMES / _rate(stream):
        yield f"the video is cut off here, after {reached:.1f} of its {stated:.1f} seconds"
    elif not count:
        yield "none of its frames can be decoded"
    else:
        yield from [_DAMAGED] * len(lost)


class _Skips:
    """Matroska's reader passes over damage without a word. That leaves a gap in both bytes and
    time; one in time alone may be a recording's own pause."""

    def __init__(self, container: Any, stream: Any) -> None:
        self.applies, self.stream = "matroska" in container.format.name, stream
        self.end: int | None = None  # of the last packet, in bytes
        self.shown: float | None = None  # the last frame's time
        self.until = -math.inf  # frames up to this time may follow a skip

    def note(self, packet: Any) -> None:
        if self.applies and packet is not None and packet.pos is not None:
            if self.end is not None and packet.pos - self.end > _MOST_HEADER_BYTES:
                self.until = math.inf
            if (
                self.until == math.inf
                and packet.stream_index == self.stream.index
                and packet.is_keyframe
            ):
                self.until = float((packet.pts or 0) * packet.time_base)
            # Laced packets share one position, and an alpha plane travels beside its packet.
            size = packet.size + sum(one.data_size for one in packet.iter_sidedata())
            self.end = max(self.end or 0, packet.pos) + size

    def frames_before(self, frame: Any) -> int:
        # In PyAV 18, a frame that a decoder held back to the end has no time base of its own.
        time = None if frame.pts is None else float(frame.pts * self.stream.time_base)
        last, self.shown = self.shown, time
        if last is None or time is None or last >= self.until:
            return 0
        return max(0, round((time - last) * _rate(self.stream)) - 1)


def _packets(container: Any) -> Iterator[Any]:
    """Of all streams, as far as they can be read. The None at the end empties a decoder."""
    import av

    with suppress(av.FFmpegError):
        yield from (packet for packet in container.demux() if packet.size)
    yield None


def _rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


def _display_matrix(frame: Any) -> tuple[int, ...]:
    """A player shows the stored (x, y) at (a x + c y, b x + d y)."""
    if (stored := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    a, b, _, c, d = struct.unpack_from("=5i", bytes(stored))
    return a, b, c, d


def _pixels(reformatter: Any, matrix: tuple[int, ...], frame: Any) -> np.ndarray:
    """Upright. Deep grey and RGB keep their values, as a still from that camera does. Deep YUV is
    made for a screen, and read in 8 bits."""
    form, bits = frame.format, max(one.bits for one in frame.format.components)
    if 8 < bits <= 16 and (form.is_rgb or form.name.startswith("gray")):
        deep = reformatter.reformat(frame, format="rgb48le" if form.is_rgb else "gray16le")
        pixels = (deep.to_ndarray() >> (16 - bits)).view(DeepPixels)
    else:
        pixels = reformatter.reformat(frame, format="rgb24").to_ndarray()
    a, b, c, d = matrix
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    if isinstance(pixels, DeepPixels):
        pixels.white = 2**bits - 1
    return pixels
