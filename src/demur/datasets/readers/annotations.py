"""The files in which labelling tools and detectors keep boxes: COCO, Pascal VOC and YOLO."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

from demur.base.errors import DemurError, first_line
from demur.base.messages import warn
from demur.base.text import canonical, counted, listing, read_text
from demur.datasets import names
from demur.datasets.coordinates import FORMATS, Numbers, box_around, numbers_of
from demur.datasets.locating import locate
from demur.datasets.readers import folders
from demur.images.boxes import Size
from demur.images.image_files import SUFFIXES as IMAGE_SUFFIXES

YAML_SUFFIXES = (".yaml", ".yml")
SUFFIXES = (".json", ".xml", ".txt", ".names", ".labels", *YAML_SUFFIXES)
_CVAT_SHAPES = ("box", "polygon")
_YOLO_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+-?[\d.]+(e-?\d+)?){4}")


class Annotation(NamedTuple):
    file: Path  # that holds it
    photo: Path
    edges: Numbers
    label: str
    photo_size: Size | None = None
    is_relative: bool = False


class Reader:
    """Of the files below `root`. `given` is the one that the user named, if any."""

    def __init__(self, root: Path, encoding: str | None, given: Path | None = None) -> None:
        self.root, self.encoding, self.given = root, encoding, given
        self.images_in = cache(_images_by_stem)
        self._photo_folders = cache(self._find_photo_folders)
        self.described = cache(self._describe)

    def coco(self, file: Path) -> Iterator[Annotation]:
        """A set, or a detector's results: a list whose `image_id` is the file's name or number."""
        with _naming(file, "COCO"):
            content = json.loads(read_text(file, self.encoding))
            if isinstance(content, list):
                named = {one["image_id"]: one.get("file_name", one["image_id"]) for one in content}
                listed = [{"id": key, "file_name": name} for key, name in named.items()]
                content = {"annotations": content, "images": listed}
            images = content["images"]
            paths = self._located(file, [str(one["file_name"]) for one in images])
            photos = {
                one["id"]: (path, _size(one)) for one, path in zip(images, paths, strict=True)
            }
            classes = {one["id"]: one["name"] for one in content.get("categories", ())}
            if crowds := sum(bool(one.get("iscrowd")) for one in content["annotations"]):
                warn(f"Left out {counted(crowds, 'annotation')} of {file} with `iscrowd` set.")
            for one in content["annotations"]:
                if one.get("bbox") and not one.get("iscrowd"):  # a crowd is no one thing
                    photo, size = photos[one["image_id"]]
                    edges = FORMATS["xywh"](*numbers_of(one["bbox"], str(file)))
                    label = classes[one["category_id"]] if classes else one.get("category_id", "")
                    yield Annotation(file, photo, edges, str(label), size)

    def voc(self, file: Path) -> Iterator[Annotation]:
        """A file for each photo; or CVAT's own, which holds them all."""
        with _naming(file, "Pascal VOC"):
            content = ElementTree.fromstring(read_text(file, self.encoding).lstrip())
            images = content.findall("image")
            paths = self._located(file, [one.attrib["name"] for one in images]) if images else []
            for image, photo in zip(images, paths, strict=True):
                for shape in (one for one in image if one.tag in _CVAT_SHAPES):
                    edges, label = _cvat_edges(shape, str(file)), shape.get("label", "")
                    yield Annotation(file, photo, edges, label, _size(image.attrib))
            kinds = [one.tag for image in images for one in image]
            if others := [kind for kind in kinds if kind not in (*_CVAT_SHAPES, "tag")]:
                named = listing(sorted(set(others)))
                warn(f"Left out {counted(len(others), 'shape')} of {file}, of the kinds {named}.")
            # A tool leaves the old name in a file that was renamed along with its photo.
            stated = PureWindowsPath(content.findtext("filename") or f"{file.stem}.jpg")
            photo = self._photo_of(file, file.stem, stated.stem) or file.with_name(stated.name)
            size = _size({side: content.findtext(f"size/{side}") for side in ("width", "height")})
            for one in content.iterfind("object[bndbox]"):
                written = [one.findtext(f"bndbox/{e}") for e in ("xmin", "ymin", "xmax", "ymax")]
                edges = numbers_of(written, str(file))
                yield Annotation(file, photo, edges, one.findtext("name") or "", size)

    def yolo(self, file: Path) -> Iterator[Annotation]:
        """After a box may come key points, a confidence and a track. An outline gives its box."""
        photo = self._photo_of(file, file.stem) or file.with_suffix(".jpg")
        described = self.described(file.parent)
        classes = described.get("names")
        for number, line in enumerate(read_text(file, self.encoding).split("\n"), 1):
            if not line.strip():
                continue
            place = f"{file}, line {number}"
            with _naming(place, "YOLO"):
                index, *values = map(float, line.split())
                has_track = len(values) == 6 and values[5].is_integer()  # or else three corners
                if len(values) < 6 or has_track or "kpt_shape" in described:
                    edges = FORMATS["cxcywh"](*numbers_of(values[:4], place))
                else:
                    edges = box_around(values[:-1:2], values[1::2], place)
                if max(values[:4]) >= 2:
                    raise ValueError(
                        "its numbers are not shares of the image's sides. For whole images, give "
                        "--box-format none"
                    )
                if classes is not None and int(index) not in classes:
                    raise ValueError(f"class {index:g} has no name in {described['file']}")
                label = int(index) if classes is None else classes[int(index)]
            yield Annotation(file, photo, edges, str(label), is_relative=True)

    def _describe(self, folder: Path) -> dict[str, Any]:
        """What the nearest of YOLO's files of class names says. It may lie above a split."""
        top = self.root.absolute().parent
        for place in (
            one for one in folder.absolute().joinpath("_").parents if one.is_relative_to(top)
        ):
            files = [self.given] if self.given else list(folders.files_in(place))
            found = list(filter(None, map(self._class_file, files)))
            if any(one["names"] != found[0]["names"] for one in found):
                raise DemurError(
                    f"{listing([str(one['file']) for one in found])} name different classes. "
                    "Keep one of them, or give the .yaml file as the data."
                )
            if found:
                return max(found, key=len)
        warn(f"No data.yaml or classes.txt names the classes of {folder}, so they are numbers.")
        return {}

    def _class_file(self, file: Path) -> dict[str, Any] | None:
        if file.name == "classes.txt" or file.suffix in (".names", ".labels"):
            lines = read_text(file, self.encoding).strip().split("\n")
            return {"file": file, "names": dict(enumerate(map(str.strip, lines)))}
        if file.suffix not in YAML_SUFFIXES or not re.search(rb"\bnames\s*:", _start(file, None)):
            return None
        import yaml

        with _naming(file, "YAML", yaml.YAMLError):
            # As text, since a class may be called `no` or `007`.
            content = yaml.load(read_text(file, self.encoding), yaml.BaseLoader)
            if not isinstance(listed := content.get("names"), list | dict):
                return None
            pairs = listed.items() if isinstance(listed, dict) else enumerate(listed)
            named = {int(index): name for index, name in pairs}
            if not all(isinstance(name, str) for name in named.values()):
                raise ValueError("a class's name is not text")
            return content | {"file": file, "names": named}

    def _located(self, file: Path, written: Sequence[str]) -> list[Path]:
        folder = file.parent.parent if names.holds_masks(file.parent.name) else file.parent
        split = names.split_of(file.stem) or ""
        found = locate(str(file), folder, written, split)
        if any(map(os.path.lexists, found)):
            return found
        # Label Studio writes the paths of its own upload folder.
        return locate(str(file), folder, [PureWindowsPath(one).name for one in written], split)

    def _photo_of(self, file: Path, *stems: str) -> Path | None:
        for stem in map(canonical, stems):
            for folder in self._photo_folders(file.parent):
                if len(found := self.images_in(folder).get(stem, [])) > 1:
                    raise DemurError(f"{file} could belong to {found[0]} or {found[1]}. Keep one.")
                if found:
                    return found[0]
        return None

    def _find_photo_folders(self, folder: Path) -> list[Path]:
        """Itself; and for labels/train, images/train. Not the folder around labels/, where a
        detector saves photos with the boxes drawn in."""
        holder = next(
            (one for one in (folder, *folder.parents) if names.holds_masks(one.name)), None
        )
        if holder is None or not holder.is_relative_to(self.root):
            return [folder]
        beside = [one for one in folders.subfolders(holder.parent) if names.holds_images(one.name)]
        # As in annotations/xmls; but names start again in each split.
        is_flat = not any(map(names.split_of, (inner := folder.relative_to(holder)).parts))
        mirrored = [one / inner for one in beside if (one / inner).is_dir()]
        return [folder, *(mirrored or beside * is_flat)]


def kind_of(file: Path) -> str | None:
    """The layout that a file of boxes belongs to."""
    suffix = file.suffix.lower()
    if suffix == ".txt":
        return "yolo" if _YOLO_LINE.match(_start(file, 256)) else None
    content = _start(file, None) if suffix in (".json", ".xml") else b""
    if suffix == ".json":
        return "coco" if b'"bbox"' in content and b'"image_id"' in content else None
    has_shapes = any(f"<{shape} ".encode() in content for shape in _CVAT_SHAPES)
    has_boxes = b"<bndbox" in content or (has_shapes and b"<image " in content)
    return "voc" if has_boxes else None


def _cvat_edges(shape: ElementTree.Element, place: str) -> Numbers:
    """Of the upright box around it."""
    if shape.tag == "polygon":
        values = list(map(float, re.split("[,;]", shape.attrib["points"])))
        return box_around(values[::2], values[1::2], place)
    left, top, right, bottom = numbers_of(list(map(shape.get, ("xtl", "ytl", "xbr", "ybr"))), place)
    if not (angle := math.radians(float(shape.get("rotation", 0)))):
        return left, top, right, bottom
    cos, sin, width, height = abs(math.cos(angle)), abs(math.sin(angle)), right - left, bottom - top
    size = width * cos + height * sin, width * sin + height * cos
    return FORMATS["cxcywh"]((left + right) / 2, (top + bottom) / 2, *size)


def _start(file: Path, count: int | None) -> bytes:
    """Without zeros, so that a word in UTF-16 is found too."""
    if not (file.is_file() and os.access(file, os.R_OK)):
        return b""
    with file.open("rb") as stream:
        return stream.read(count).replace(b"\0", b"").lstrip(b"\xff\xfe")


def _images_by_stem(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for file in folders.files_in(folder) if folder.is_dir() else ():
        if file.suffix.lower() in IMAGE_SUFFIXES:
            found.setdefault(canonical(file.stem), []).append(file)
    return found


def _size(stated: Any) -> Size | None:
    """Some tools write zeros."""
    width, height = (round(float(stated.get(side) or 0)) for side in ("width", "height"))
    return (width, height) if width and height else None


@contextmanager
def _naming(place: object, kind: str, *others: type[Exception]) -> Iterator[None]:
    faults: tuple[type[Exception], ...] = (ValueError, TypeError, AttributeError, ArithmeticError)
    faults += (SyntaxError, RecursionError, *others)
    try:
        yield
    except DemurError:
        raise
    except LookupError as error:
        raise DemurError(f"{place} is not valid {kind}: {error} is missing.") from error
    except faults as error:
        raise DemurError(f"{place} is not valid {kind}: {first_line(error)}.") from error
