"""The data sets of an experiment: the paper's own, or whatever the user binds to their roles.

A selector is a role, perhaps narrowed: `cifar10`, `cifar10/without:3`, `cifar10/only:3`,
`cifar100/splits:1-2`, or `domainnet/sketch:A` (a domain, and a half of its classes).
"""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.base.errors import DemurError, UnavailableError, look_up
from demur.calibration.splits import sample_of, spread_sample
from demur.datasets.dataset import Dataset
from demur.datasets.readers import benchmarks, folders
from demur.datasets.readers.benchmarks import BENCHMARKS
from demur.datasets.sources import Data, Part, open_labelled, open_unlabelled
from demur.research.class_splits import five_splits

DOMAINS = "domainnet"
_PHOTO_DOMAINS = ("real", "photo")
_TEST_SHARE = 0.3


class Roles:
    def __init__(self, bound: Mapping[str, Data], data_root: str | None, limit: int | None) -> None:
        for key in bound:
            role, _, part = key.partition(":")
            look_up("role", role, BENCHMARKS)
            if part not in ("", "train", "test"):
                raise DemurError(f"Bind {role}, {role}:train or {role}:test, not '{key}'.")
        self.bound, self.data_root, self.limit = dict(bound), data_root, limit
        self.notes: dict[str, None] = {}
        self._opened: dict[tuple[str, Part, bool], Dataset | UnavailableError] = {}

    def is_bound(self, role: str) -> bool:
        return any(key.partition(":")[0] == role for key in self.bound)

    def open(self, selector: str, part: Part, labelled: bool = False) -> Dataset:
        key = selector, part, labelled
        if key not in self._opened:
            try:
                self._opened[key] = self._limited(self._select(selector, part, labelled), selector)
            except UnavailableError as error:
                self._opened[key] = error
        if isinstance(found := self._opened[key], UnavailableError):
            raise found
        return found

    def fill(self, template: str) -> str:
        """Put each `{selector}`'s name into a label."""
        return re.sub(r"\{([^}]+)\}", lambda match: self.name(match[1]), template)

    def name(self, selector: str) -> str:
        role, _, narrowing = selector.partition("/")
        kind, _, value = narrowing.rpartition(":")
        name = look_up("role", role, BENCHMARKS).title
        if self.is_bound(role):
            parts = [
                self.bound[k] for k in (role, f"{role}:train", f"{role}:test") if k in self.bound
            ]
            name = " / ".join(_stem(data) for data in parts)
        try:
            if role == DOMAINS and narrowing:
                return f"{self._domain(kind).name}-{value}"
            if kind == "only":
                return self.open(selector, "test").classes[0]
        except UnavailableError:
            pass
        return name if not narrowing else f"{name} {kind} {value}"

    def domains(self) -> list[Path]:
        """The domain of photos first."""
        if DOMAINS in self.bound:
            root = Path(self.bound[DOMAINS])
        else:
            root = benchmarks.locate(DOMAINS, "train", self.data_root)
        found = [path for path in folders.subfolders(root) if folders.subfolders(path)]
        if not found:
            raise DemurError(f"{root} must hold a folder for each domain, each with class folders.")
        return sorted(found, key=lambda path: path.name not in _PHOTO_DOMAINS)

    def _domain(self, name: str) -> Path:
        found = self.domains()
        if name == "real":
            return found[0]
        matches = [path for path in found if path.name == name]
        if not matches and not self.is_bound(DOMAINS):
            raise UnavailableError(f"DomainNet's domain is missing: {found[0].with_name(name)}")
        return matches[0] if matches else found[-1]

    def _select(self, selector: str, part: Part, labelled: bool) -> Dataset:
        role, _, narrowing = selector.partition("/")
        kind, _, value = narrowing.rpartition(":")
        if role == DOMAINS:
            return self._half_of_domain(kind, value, part)
        dataset = self._whole(role, part, labelled or bool(narrowing))
        if not narrowing:
            return dataset
        classes = self._whole(role, "train", True).classes if kind != "splits" else dataset.classes
        if kind == "splits":
            first, _, last = value.partition("-")
            splits = five_splits(classes)[int(first) - 1 : int(last or first)]
            return dataset.only_classes(name for split in splits for name in split)
        look_up("narrowing", kind, dict.fromkeys(("only", "without", "splits")))
        if int(value) >= len(classes):
            raise UnavailableError(f"{self.name(role)} has only {len(classes)} classes.")
        keep = (name for name in classes if (name == classes[int(value)]) == (kind == "only"))
        return dataset.only_classes(keep)

    def _whole(self, role: str, part: Part, labelled: bool) -> Dataset:
        look_up("role", role, BENCHMARKS)
        data = self.bound.get(f"{role}:{part}", self.bound.get(role, role))
        is_path = isinstance(data, str | os.PathLike)
        has_test_folder = is_path and Path(data).is_dir() and "test" in folders.parts_of(Path(data))
        has_parts = (
            f"{role}:{part}" in self.bound
            or (isinstance(data, str) and data in BENCHMARKS and not Path(data).exists())
            or has_test_folder
        )
        if role not in self.bound and f"{role}:{part}" not in self.bound:
            return benchmarks.open_benchmark(role, part, self.data_root)
        if labelled and not has_parts:
            return self._part_of(open_labelled(data, "train", self.data_root), part, role)
        if labelled or has_test_folder:
            return open_labelled(data, part, self.data_root)
        return open_unlabelled(data, self.data_root, part)

    def _half_of_domain(self, domain: str, half: str, part: Part) -> Dataset:
        folder, known = self._domain(domain), self._domain("real")
        classes = sorted(folders.read_classes(known, "").classes, key=str.casefold)
        middle = (len(classes) + 1) // 2
        dataset = folders.read_classes(folder, folder.name)
        dataset = dataset.only_classes(classes[:middle] if half == "A" else classes[middle:])
        published = folder.with_name(f"{folder.name}_{part}.txt")
        if published.is_file():
            listed = {line.rpartition(" ")[0] for line in published.read_text().splitlines()}
            paths = (Path(dataset.path(i)).relative_to(folder.parent) for i in range(len(dataset)))
            return dataset.subset(np.flatnonzero([path.as_posix() in listed for path in paths]))
        return self._part_of(dataset, part, DOMAINS) if folder == known and half == "A" else dataset

    def _part_of(self, dataset: Dataset, part: Part, role: str) -> Dataset:
        self.notes[f"{self.name(role)} has no test part, so {_TEST_SHARE:.0%} of it is one."] = None
        test = spread_sample(dataset.required_labels(), round(_TEST_SHARE * len(dataset)), seed=1)
        return dataset.subset(
            test if part == "test" else np.setdiff1d(np.arange(len(dataset)), test)
        )

    def _limited(self, dataset: Dataset, selector: str) -> Dataset:
        if not len(dataset):
            raise UnavailableError(
                f"{dataset.name} has no images for {selector.partition('/')[2]}."
            )
        return replace(sample_of(dataset, self.limit or len(dataset)), origin=None)


def _stem(data: Data) -> str:
    if isinstance(data, Dataset):
        return data.name
    return Path(data).absolute().stem if isinstance(data, str | os.PathLike) else "images"
