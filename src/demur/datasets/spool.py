"""A list of images that keeps encoded bytes on disk."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from demur.base.errors import DemurError
from demur.images.sources import Source

_BYTES_IN_MEMORY = 64 * 1024**2


class Spool(Sequence[Source]):
    def __init__(self, sources: Iterable[Source]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._reading = threading.Lock()
        self._items = [self._stored(source) for source in sources]

    def _stored(self, source: Source) -> Source | range:
        if not isinstance(source, bytes):
            return source
        start = self._file.tell()
        try:
            self._file.write(source)
        except OSError as error:
            raise DemurError(
                f"Cannot unpack the images into {tempfile.gettempdir()}: {error.strerror}."
            ) from error
        return range(start, start + len(source))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        item = self._items[index]
        if not isinstance(item, range):
            return item
        with self._reading:
            self._file.seek(item.start)
            return self._file.read(len(item))
