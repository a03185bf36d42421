"""The layouts in which files beside the photos hold boxes: COCO, Pascal VOC and YOLO."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath

from demur.base.errors import DemurError
from demur.base.text import listing, read_text
from demur.datasets import names
from demur.datasets.dataset import WHOLE, Dataset
from demur.datasets.layouts.place import Place, Readers
from demur.datasets.readers import annotations, folders
from demur.datasets.readers.annotations import Annotation, Reader
from demur.datasets.readers.boxes import read_boxes, read_labelled_boxes
from demur.images.image_files import SUFFIXES

KINDS = {"coco": "COCO", "voc": "Pascal VOC", "yolo": "YOLO"}
_DEEPEST = 4
_TOOLS_OWN = re.compile(r"obj|obj_.*_data|default|ImageSets|Main|Segmentation\w*")
Listed = dict[Path | str, set[str]]  # the splits of a photo, of a folder, or of a stem


@dataclass(frozen=True)
class Boxes:
    data: Path
    place: Place
    kind: str
    reader: Reader
    found: list[Annotation]

    def every_one(self) -> Dataset:
        return read_boxes(self.data, self.found, f"{KINDS[self.kind]} files")

    def readers(self) -> Readers:
        listed, by_split = self._listed(), defaultdict(list)
        split_of: dict[tuple[Path, Path], str] = {}
        for one in self.found:
            if (key := (one.file, one.photo)) not in split_of:
                split_of[key] = self._split_of(one, listed)
            by_split[split_of[key]].append(one)
        if "train" in by_split and any("train" in one for one in listed.values()):
            rest = {one.photo for one in by_split[WHOLE] if not _lists_of(one.photo, listed)}
            folders.report_left_out(sorted(rest), "that no split lists (add them to train's)")
            by_split["train"] += [one for one in by_split.pop(WHOLE) if one.photo not in rest]
        if len(by_split) == 1:
            by_split = defaultdict(list, {WHOLE: by_split.popitem()[1]})
        elif WHOLE in by_split:
            by_split["train"] += by_split.pop(WHOLE)
        return {split: partial(self._labelled, own, split) for split, own in by_split.items()}

    def _labelled(self, found: list[Annotation], split: str) -> Dataset:
        what = f"{KINDS[self.kind]} files" + f" for {split}" * bool(split)
        return read_labelled_boxes(self.data, found, what, self.place.options)

    def _split_of(self, one: Annotation, listed: Listed) -> str:
        """By a list that names the photo, or else by the innermost name that is a split's."""
        root = self.place.folder
        if len(in_lists := _lists_of(one.photo, listed) - {WHOLE}) == 1:
            return min(in_lists)
        paths = [one.photo.parent, one.file.parent]
        paths += [one.file.with_suffix("")] * (self.kind == "coco")
        way = [
            part
            for path in paths
            if path.is_relative_to(root)
            for part in path.relative_to(root).parts
        ]
        return next(filter(None, map(names.split_of, reversed(way))), WHOLE)

    def _listed(self) -> Listed:
        """By VOC's ImageSets, YOLO's train.txt or data.yaml."""
        lists = [
            (WHOLE if file.stem == "trainval" else word.split, file)
            for file in files_near(self.place, (".txt",))
            if (word := names.split_word(file.stem)) and word.is_plain
        ]
        described = self.reader.described(self.found[0].file.parent) if self.kind == "yolo" else {}
        for split in described.keys() & {"train", "val", "test"}:
            entries = described[split] if isinstance(described[split], list) else [described[split]]
            written = (
                f"{described.get('path', '')}/{e}" for e in entries if e and isinstance(e, str)
            )
            found = (_moved_to(described["file"].parent, one) for one in written)
            lists += [(split, path) for path in found if path]
        listed: Listed = defaultdict(set)
        for split, path in lists:
            for photo in self._photos_in(path):
                listed[photo].add(split)
        return dict(listed)

    @cached_property
    def _photos(self) -> set[Path]:
        return {one.photo.absolute() for one in self.found}

    def _photos_in(self, file: Path) -> Iterator[Path | str]:
        if file.is_dir():
            yield file.absolute()
            return
        for line in read_text(file, self.place.options.encoding).split("\n"):
            if (named := PureWindowsPath(line.strip())).suffix.lower() not in SUFFIXES:
                yield named.name
                continue
            found = _moved_to(file.parent, str(named)) or _moved_to(self.place.folder, str(named))
            yield found.absolute() if found and found.absolute() in self._photos else named.stem


def _lists_of(photo: Path, listed: Listed) -> set[str]:
    """Of the entry that names it most exactly. One for images/ does not speak for images/test/."""
    if found := listed.get(photo.absolute()) or listed.get(photo.stem):
        return found
    for folder in photo.absolute().parents:
        if folder in listed or names.split_of(folder.name):
            return listed.get(folder, set())
    return set()


def _moved_to(folder: Path, written: str) -> Path | None:
    """The longest ending of a path that exists in the folder, as it may be another machine's."""
    path = PureWindowsPath(written.lstrip("/"))
    parts = [part for part in path.parts if part not in (path.anchor, "..")]
    endings = (folder.joinpath(*parts[start:]) for start in range(len(parts)))
    return next(filter(os.path.exists, endings), None)


def readers(place: Place) -> Readers | None:
    return found.readers() if (found := in_folder(place)) else None


def in_folder(place: Place, given: Path | None = None) -> Boxes | None:
    """`given` is the .yaml file that the user named."""
    if place.options.box_format == "none" or place.chosen not in (None, *KINDS):
        return None
    by_kind = defaultdict(list)
    for file in files_near(place, (".json", ".xml", ".txt")):
        if (kind := annotations.kind_of(file)) and ("yolo" if given else place.chosen) in (
            None,
            kind,
        ):
            by_kind[kind].append(file)
    if not by_kind:
        return None
    if len(by_kind) > 1:
        raise DemurError(
            f"{place.folder} has boxes of several kinds, such as "
            f"{listing([str(files[0]) for files in by_kind.values()])}. Give "
            f"{' or '.join(f'--layout {kind}' for kind in by_kind)}."
        )
    kind, files = by_kind.popitem()
    # COCO itself has the same boxes again in person_keypoints_*.json.
    instances = [file for file in files if kind == "coco" and file.name.startswith("instances")]
    found = _read(given or place.folder, place, kind, instances or files, given)
    if not (place.chosen or given):
        _refuse_class_folders(found)
    return found


def in_file(file: Path, place: Place) -> Boxes:
    """`place` is the folder that it lies in."""
    if file.suffix.lower() in annotations.YAML_SUFFIXES:
        if found := in_folder(place, file):
            return found
        raise DemurError(f"There are no YOLO labels beside {file}. Put it into the set's folder.")
    if (kind := annotations.kind_of(file)) is None:
        raise DemurError(f"{file} holds no boxes as COCO or Pascal VOC keeps them.")
    is_apart = names.holds_masks(place.folder.name)
    return _read(file, place.at(place.folder.parent) if is_apart else place, kind, [file])


def _read(
    data: Path, place: Place, kind: str, files: list[Path], given: Path | None = None
) -> Boxes:
    reader = Reader(place.folder, place.options.encoding, given)
    found = [one for file in files for one in getattr(reader, kind)(file)]
    if not found:
        raise DemurError(f"{files[0]} holds no boxes. For whole images, give --box-format none.")
    if not any(one.photo.exists() for one in found):
        raise DemurError(
            f"The photos of the boxes in {files[0]} are missing, such as {found[0].photo.name}. "
            "Put them into images/, beside that file or beside its folder."
        )
    return Boxes(data, place, kind, reader, found)


def files_near(place: Place, suffixes: tuple[str, ...], depth: int = 0) -> Iterator[Path]:
    """In the folders where tools put them. A class folder is not searched."""
    entries = folders.listed(place.folder)
    if any(entry.name.lower().endswith(suffixes) for entry in entries):
        yield from (one for one in folders.files_in(place.folder) if one.suffix.lower() in suffixes)
    inside = [path for path in place.subfolders if not place.is_class(path)]
    splits = {name for tied in names.splits_among(p.name for p in inside).values() for name in tied}
    for path in inside:
        if names.holds_masks(path.name):
            yield from (one for one in folders.files_below(path) if one.suffix.lower() in suffixes)
        elif depth < _DEEPEST and (
            len(place.subfolders) == 1 or path.name in splits or _is_a_tools(path.name)
        ):
            yield from files_near(place.at(path), suffixes, depth + 1)


def _is_a_tools(name: str) -> bool:
    return names.holds_images(name) or names.holds_masks(name) or bool(_TOOLS_OWN.fullmatch(name))


def _refuse_class_folders(boxes: Boxes) -> None:
    place = boxes.place
    homes = {one.photo.parent for one in boxes.found} - {place.folder}
    others = {path.name for path in (*place.inner, *homes)}
    others = {name for name in others if not (_is_a_tools(name) or names.split_of(name))}
    if len(others) > 1:
        raise DemurError(
            f"{place.folder} has boxes, in {boxes.found[0].file}, and folders that could be "
            f"classes, {listing(sorted(others), 4)}. Give --layout {boxes.kind} for the boxes, or "
            "--box-format none for whole images."
        )
