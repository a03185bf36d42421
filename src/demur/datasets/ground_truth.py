"""The masks that mark where an image is faulty, as in MVTec's `ground_truth/`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from demur.base.errors import DemurError
from demur.datasets.dataset import Dataset
from demur.datasets.masks import without_mask_ending
from demur.datasets.names import key_of
from demur.datasets.readers import folders
from demur.images.image_files import looks_like_image

_FOLDER_NAMES = ("groundtruth", "gt", "masks")
_LEVELS_SEARCHED = 4  # above an image's folder
_MASKS_SAMPLED = 16  # for the colour of their background
_MOST_FLAT_COLOURS = 8  # more are a soft brush, or compression


@dataclass(frozen=True)
class Mask:
    files: tuple[Path, ...]  # one for each fault, or one for all
    background: tuple[float, ...] | None  # None where every mask is of one colour

    def marked(self, size: tuple[int, int]) -> np.ndarray:
        """Whether each pixel differs from the background, at that width and height."""
        return np.logical_or.reduce([self._marked(file, size) for file in self.files])

    def _marked(self, file: Path, size: tuple[int, int]) -> np.ndarray:
        colours = _colours(file, size)
        if self.background is None:
            return colours[..., :3].max(axis=2) > 0
        if colours.shape[2] != len(self.background):
            raise DemurError(f"The mask {file} has another bit depth than those beside it.")
        distance = np.abs(colours - self.background).max(axis=2)
        is_flat = len(np.unique(distance)) <= _MOST_FLAT_COLOURS  # such as 0, 1, 2 for kinds
        return distance > (0 if is_flat else distance.max() / 2)


def masks_of(dataset: Dataset) -> list[Mask | None]:
    """For ROOT/test/KIND/NAME.jpg, ROOT/ground_truth/KIND/ holds NAME, NAME_mask or NAME/."""
    sources = [dataset.source(row) for row in range(len(dataset))]
    places = {source.parent for source in sources if isinstance(source, Path)}
    masks = {image: mask for place in places for image, mask in _masks_for(place).items()}
    return [masks.get(source) if isinstance(source, Path) else None for source in sources]


def _masks_for(folder: Path) -> dict[Path, Mask]:
    if (place := _mask_folder(folder.absolute())) is None:
        return {}
    images = list(filter(looks_like_image, folders.files_in(folder)))
    found: dict[str, list[Path]] = {image.stem: [] for image in images}
    spare = []
    for file in folders.image_files(place):
        first = file.relative_to(place).parts[0]
        name = file.stem if file.parent == place else first
        # NAME.jpg.png is how some tools save them.
        stems = (name, without_mask_ending(name), Path(without_mask_ending(name)).stem)
        if stem := next((one for one in stems if one in found), None):
            found[stem].append(file)
        elif not (folder / first).is_dir():
            spare.append(file)
    if spare and (bare := [image for image in images if not found[image.stem]]):
        raise DemurError(
            f"The mask {spare[0]} belongs to no image, and {bare[0]} has no mask. Give a mask its "
            "image's name, with or without `_mask`."
        )
    if not (files := [file for some in found.values() for file in some]):
        return {}
    drawn = (one for one in map(_colours, files[:_MASKS_SAMPLED]) if (one != one[0, 0]).any())
    corners = Counter(tuple(one[y, x]) for one in drawn for y in (0, -1) for x in (0, -1))
    background = max(sorted(corners), key=corners.__getitem__, default=None)  # the darker of a tie
    return {one: Mask(tuple(found[one.stem]), background) for one in images if found[one.stem]}


def _mask_folder(folder: Path) -> Path | None:
    """The same place below `ground_truth/` as the folder has below the split beside that."""
    for split in [folder, *folder.parents][:_LEVELS_SEARCHED]:
        try:
            beside = folders.subfolders(split.parent)
        except DemurError:  # above the data, a folder may be closed to this user
            return None
        for one in beside:
            place = one / folder.relative_to(split)
            if one != split and key_of(one.name) in _FOLDER_NAMES and place.is_dir():
                return place
    return None


def _is_turned(mask: tuple[int, int], photo: tuple[int, int]) -> bool:
    return (mask[0] - mask[1]) * (photo[0] - photo[1]) < 0


def _colours(file: Path, size: tuple[int, int] | None = None) -> np.ndarray:
    """Upright. What is transparent has one colour, whichever the file keeps beneath it."""
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            is_deep = image.mode.startswith(("I", "F"))
            image = image.convert("F") if is_deep else image.convert("RGBA").convert("RGBa")
            if size and _is_turned(image.size, size):
                raise ValueError("it lies on its side; draw it on the photo as a viewer shows that")
            image = image.resize(size or image.size, Image.Resampling.NEAREST)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DemurError(f"Cannot read the mask {file}: {error}.") from error
    return np.atleast_3d(np.asarray(image, np.float32))
