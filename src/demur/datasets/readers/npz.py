"""`.npz` files, mapped rather than loaded, and checked before any allocation."""

import math
import shutil
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from demur.base.errors import DemurError
from demur.datasets.dataset import Dataset
from demur.images.arrays import as_batch
from demur.images.image_files import MAX_PIXELS

MAX_ARRAY_BYTES = 1024**4
MAX_LABEL_BYTES = 2 * 1024**3
_MAX_DEFLATE_RATIO = 1040


def read_npz(path: Path, labelled: bool) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            if "images" not in names:
                raise DemurError(f"{path} has no `images` array; it holds: {', '.join(names)}.")
            images = _mapped_images(path, archive)
            labels, classes, groups = (
                _small_array(path, archive, name) if labelled and name in names else None
                for name in ("labels", "classes", "groups")
            )
    except DemurError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, OSError) as error:
        raise DemurError(f"{path} is cut off, damaged or not an .npz file ({error}).") from error
    return Dataset.of(
        path.stem,
        as_batch(images, f"`images` in {path}"),
        labels,
        None if classes is None else classes.tolist(),
        None if groups is None else [str(group) for group in groups.tolist()],
        origin=str(path.absolute()),
    )


def _header(
    path: Path, member: zipfile.ZipInfo, stream: IO[bytes], limit: int
) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    name = f"`{member.filename.removesuffix('.npy')}` in {path}"
    if dtype.hasobject:
        raise DemurError(
            f"{name} holds pickled objects, which demur never loads. Save plain arrays."
        )
    claimed = math.prod(shape) * dtype.itemsize
    possible = min(member.file_size, path.stat().st_size * _MAX_DEFLATE_RATIO)
    if claimed > possible:
        raise DemurError(f"{name} claims {claimed:,} bytes, more than the file holds.")
    if claimed > limit:
        raise DemurError(f"{name} has {claimed:,} bytes, above the limit of {limit:,}.")
    return shape, fortran, dtype


def _small_array(path: Path, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    member = archive.getinfo(f"{name}.npy")
    with archive.open(member) as stream:
        _header(path, member, stream, MAX_LABEL_BYTES)
        stream.seek(0)
        return np.atleast_1d(np.lib.format.read_array(stream, allow_pickle=False))


def _mapped_images(path: Path, archive: zipfile.ZipFile) -> np.ndarray:
    member = archive.getinfo("images.npy")
    with archive.open(member) as stream:
        shape, fortran, dtype = _header(path, member, stream, MAX_ARRAY_BYTES)
        if 0 in shape or not shape:
            raise DemurError(f"There are no images in {path}.")
        if math.prod(sorted(shape[1:])[-2:]) > MAX_PIXELS:
            raise DemurError(f"The images in {path} are above {MAX_PIXELS / 1e6:g} megapixels.")
        if member.compress_type == zipfile.ZIP_STORED:
            offset = _data_offset(path, member) + stream.tell()
            return np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")
        if member.file_size > shutil.disk_usage(tempfile.gettempdir()).free:
            raise DemurError(f"{path} unpacks to more than the temporary folder has room for.")
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(stream, unpacked)
            unpacked.flush()
            return np.memmap(unpacked, dtype, "r", 0, shape, "F" if fortran else "C")


def _data_offset(path: Path, member: zipfile.ZipInfo) -> int:
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)
        name_length, extra_length = struct.unpack("<HH", file.read(4))
    return member.header_offset + 30 + name_length + extra_length
