"""Decoding uploads on threads, with a bound on the pixels in memory at once."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from PIL import Image
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from demur.base.errors import ImageTooLargeError, UnreadableImageError
from demur.datasets.streaming import THREADS
from demur.images import pictures
from demur.images.decode import Preprocess, draft
from demur.images.image_files import MAX_PIXELS, Opened, using
from demur.runtime import heat

T = TypeVar("T")

# Larger images share one thread, so a small one never waits behind them.
MOST_PIXELS_SIDE_BY_SIDE = 8_000_000


class Decoders:
    def __init__(self, preprocess: Preprocess, max_pixels: int) -> None:
        self.preprocess, self.max_pixels = preprocess, min(max_pixels, MAX_PIXELS)
        self.small, self.large = ThreadPoolExecutor(THREADS), ThreadPoolExecutor(1)

    async def measure(self, uploads: list[UploadFile], for_pictures: bool) -> list[int]:
        """The pixels that each will take, from its header. One above the limit gives 413."""
        side = max(self.preprocess.least_side, pictures.PAGE_SIDE * for_pictures)
        return await asyncio.get_running_loop().run_in_executor(
            self.small, lambda: [self._pixels(upload, side) for upload in uploads]
        )

    async def decode(self, upload: UploadFile, pixels: int) -> np.ndarray:
        return await self._in_turn(pixels, lambda: self.preprocess(_content(upload)))

    async def pictures(
        self, upload: UploadFile, pixels: int, heat_map: np.ndarray | None
    ) -> dict[str, str]:
        """Upright, in a format that any browser shows, under its heat map if it has one."""

        def draw() -> dict[str, str]:
            shown = self.preprocess.whole(_content(upload), pictures.PAGE_SIDE)
            drawn = {"picture": shown.image}
            if heat_map is not None:
                drawn = {"picture": heat.laid_over(heat_map, shown), "plain_picture": shown.image}
            return {name: pictures.data_uri(pictures.encoded(one)) for name, one in drawn.items()}

        return await self._in_turn(pixels, draw)

    async def _in_turn(self, pixels: int, work: Callable[[], T]) -> T:
        pool = self.small if pixels <= MOST_PIXELS_SIDE_BY_SIDE else self.large
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    def close(self) -> None:
        for pool in (self.small, self.large):
            pool.shutdown(cancel_futures=True)

    def _pixels(self, upload: UploadFile, least_side: int) -> int:
        def count(image: Opened) -> int:
            # A progressive JPEG is held at full size, however small it is decoded.
            if isinstance(image, Image.Image) and not image.info.get("progressive"):
                draft(image, least_side, self.preprocess.region)
            return image.width * image.height

        try:
            return using(_content(upload), count, self.preprocess.version, self.max_pixels)
        except ImageTooLargeError as error:
            raise HTTPException(413, f"{upload.filename}: {error}.") from error
        except UnreadableImageError:
            return 0  # reported in that image's own row


def _content(upload: UploadFile) -> bytes:
    upload.file.seek(0)
    return upload.file.read()
