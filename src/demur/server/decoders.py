"""Decoding uploads on threads, with a bound on the pixels in memory at once."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from fastapi import HTTPException, UploadFile
from PIL import Image

from demur.base.errors import ImageTooLargeError, UnreadableImageError
from demur.data.decode import Preprocess
from demur.data.image_files import MAX_PIXELS, Opened, using
from demur.data.streaming import THREADS

# Larger images take turns on one thread, so a small one never waits behind them.
MOST_PIXELS_SIDE_BY_SIDE = 8_000_000


class Decoders:
    def __init__(self, preprocess: Preprocess, max_pixels: int) -> None:
        self.preprocess, self.max_pixels = preprocess, min(max_pixels, MAX_PIXELS)
        self.small, self.large = ThreadPoolExecutor(THREADS), ThreadPoolExecutor(1)

    async def measure(self, uploads: list[UploadFile]) -> list[int]:
        """The pixels that each will take, from its header. One above the limit gives 413."""
        return await asyncio.get_running_loop().run_in_executor(
            self.small, lambda: list(map(self._pixels, uploads))
        )

    async def decode(self, upload: UploadFile, pixels: int) -> np.ndarray:
        pool = self.small if pixels <= MOST_PIXELS_SIDE_BY_SIDE else self.large
        return await asyncio.get_running_loop().run_in_executor(
            pool, lambda: self.preprocess(_content(upload))
        )

    def close(self) -> None:
        for pool in (self.small, self.large):
            pool.shutdown(cancel_futures=True)

    def _pixels(self, upload: UploadFile) -> int:
        def count(image: Opened) -> int:
            # A progressive JPEG is held at full size, however small it is decoded.
            if isinstance(image, Image.Image) and not image.info.get("progressive"):
                image.draft(None, (self.preprocess.least_side,) * 2)
            return image.width * image.height

        try:
            return using(_content(upload), count, self.preprocess.whole_tiffs, self.max_pixels)
        except ImageTooLargeError as error:
            raise HTTPException(413, f"{upload.filename}: {error}.") from error
        except UnreadableImageError:
            return 0  # reported in that image's own row


def _content(upload: UploadFile) -> bytes:
    upload.file.seek(0)
    return upload.file.read()
