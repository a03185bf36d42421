"""The data sets of an experiment: the paper's own, or whatever the user binds to their roles.

A selector is a role, perhaps narrowed: `cifar10`, `cifar10/without:3`, `cifar10/only:3`,
`cifar100/splits:1-2`, or `domainnet/sketch:A` (a domain, and a half of its classes).
"""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from demur.base.errors import DemurError, UnavailableError, look_up
from demur.calibration.splits import sample_of, spread_sample
from demur.datasets import names
from demur.datasets.dataset import Dataset
from demur.datasets.readers import benchmarks, folders
from demur.datasets.readers.benchmarks import BENCHMARKS
from demur.datasets.resolve import Data, DataOptions, SplitName, resolve
from demur.datasets.unlabelled import every_image
from demur.research.class_splits import five_splits

DOMAINS = "domainnet"
_PHOTO_DOMAINS = ("real", "photo")
_DRAWN_DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "sketch")
_OF_DOMAIN = re.compile(r".+:[AB]")
_OF_CLASSES = re.compile(r"(only|without):[0-9]+|splits:[1-5](-[1-5])?")
_TEST_SHARE = 0.3


class Roles:
    def __init__(self, bound: Mapping[str, Data], options: DataOptions, limit: int | None) -> None:
        for key in bound:
            role, _, split = key.partition(":")
            look_up("role", role, BENCHMARKS)
            if split not in ("", "train", "test"):
                raise DemurError(f"Bind {role}, {role}:train or {role}:test, not '{key}'.")
        self.bound, self.options, self.limit = dict(bound), options, limit
        self.notes: dict[str, None] = {}
        self._read_domain = cache(_classes_in)
        self._opened: dict[tuple[str, SplitName, bool], Dataset | UnavailableError] = {}

    def is_bound(self, role: str) -> bool:
        return any(key.partition(":")[0] == role for key in self.bound)

    def open(self, selector: str, split: SplitName, labelled: bool = False) -> Dataset:
        key = selector, split, labelled
        if key not in self._opened:
            try:
                self._opened[key] = self._limited(self._select(selector, split, labelled), selector)
            except UnavailableError as error:
                self._opened[key] = error
        if isinstance(found := self._opened[key], UnavailableError):
            raise found
        return found

    def fill(self, template: str) -> str:
        """Put each `{selector}`'s name into a label."""
        return re.sub(r"\{([^}]+)\}", lambda match: self.name(match[1]), template)

    def name(self, selector: str) -> str:
        role, kind, value = _parsed(selector)
        name = BENCHMARKS[role].title
        if self.is_bound(role):
            bound = [
                self.bound[k] for k in (role, f"{role}:train", f"{role}:test") if k in self.bound
            ]
            name = " / ".join(_stem(data) for data in bound)
        try:
            if role == DOMAINS and kind:
                return f"{self._domain(kind).name}-{value}"
            if kind == "only":
                return self.open(selector, "test").classes[0]
        except UnavailableError:
            pass
        return name if not kind else f"{name} {kind} {value}"

    def domains(self) -> list[Path]:
        """The domain of photos first."""
        if DOMAINS in self.bound:
            root = Path(self.bound[DOMAINS])
        else:
            root = benchmarks.locate(DOMAINS, "train", self.options.data_root)
        found = [path for path in folders.subfolders(root) if folders.subfolders(path)]
        if not found:
            raise DemurError(f"{root} must hold a folder for each domain, each with class folders.")
        return sorted(found, key=lambda path: path.name not in _PHOTO_DOMAINS)

    def _domain(self, name: str) -> Path:
        found = self.domains()
        if name == "real":
            return found[0]
        by_name = {path.name: path for path in found}
        if name in by_name or name not in _DRAWN_DOMAINS:
            return look_up("domain", name, by_name)
        if not self.is_bound(DOMAINS):
            raise UnavailableError(f"DomainNet's domain is missing: {found[0].with_name(name)}")
        return found[-1]  # the substitute's stands in, under its own name

    def _select(self, selector: str, split: SplitName, labelled: bool) -> Dataset:
        role, kind, value = _parsed(selector)
        if role == DOMAINS:
            if not kind:
                raise DemurError(f"Name a domain and a half of its classes, as {role}/sketch:A.")
            return self._half_of_domain(kind, value, split)
        dataset = self._whole(role, split, labelled or bool(kind))
        if not kind:
            return dataset
        classes = self._whole(role, "train", True).classes if kind != "splits" else dataset.classes
        if kind == "splits":
            first, _, last = value.partition("-")
            chosen = five_splits(classes)[int(first) - 1 : int(last or first)]
            return dataset.only_classes(name for names in chosen for name in names)
        if int(value) >= len(classes):
            raise UnavailableError(f"{self.name(role)} has only {len(classes)} classes.")
        keep = (name for name in classes if (name == classes[int(value)]) == (kind == "only"))
        return dataset.only_classes(keep)

    def _whole(self, role: str, split: SplitName, labelled: bool) -> Dataset:
        is_bound_apart = f"{role}:{split}" in self.bound
        if not is_bound_apart and role not in self.bound:
            return benchmarks.open_benchmark(role, split, self.options.data_root)
        data = self.bound[f"{role}:{split}" if is_bound_apart else role]
        splits = resolve(data, self.options)
        if "test" in splits or (labelled and is_bound_apart):
            return splits.labelled(split) if labelled else splits.read(split)
        if labelled:
            return self._split_of(splits.labelled("train"), split, role)
        return every_image(data, self.options, split)

    def _half_of_domain(self, domain: str, half: str, split: SplitName) -> Dataset:
        folder, known = self._domain(domain), self._domain("real")
        classes = sorted(self._read_domain(known).classes, key=str.casefold)
        middle = (len(classes) + 1) // 2
        dataset = self._read_domain(folder)
        dataset = dataset.only_classes(classes[:middle] if half == "A" else classes[middle:])
        published = folder.with_name(f"{folder.name}_{split}.txt")
        if published.is_file():
            listed = {line.rpartition(" ")[0] for line in published.read_text().splitlines()}
            paths = (Path(dataset.path(i)).relative_to(folder.parent) for i in range(len(dataset)))
            return dataset.subset(np.flatnonzero([path.as_posix() in listed for path in paths]))
        return (
            self._split_of(dataset, split, DOMAINS) if folder == known and half == "A" else dataset
        )

    def _split_of(self, dataset: Dataset, split: SplitName, role: str) -> Dataset:
        self.notes[f"{self.name(role)} has no test split, so {_TEST_SHARE:.0%} of it is one."] = (
            None
        )
        _, first, group = np.unique(dataset.group_numbers(), return_index=True, return_inverse=True)
        labels, count = dataset.required_labels()[first], round(_TEST_SHARE * len(first))
        is_test = np.isin(group, spread_sample(labels, count, seed=1))
        return dataset.subset(np.flatnonzero(is_test == (split == "test")))

    def _limited(self, dataset: Dataset, selector: str) -> Dataset:
        if not len(dataset):
            raise UnavailableError(
                f"{dataset.name} has no images for {selector.partition('/')[2]}."
            )
        return replace(sample_of(dataset, self.limit or len(dataset)), origin=None)


def _parsed(selector: str) -> tuple[str, str, str]:
    """The role, and the kind and the value of any narrowing."""
    role, _, narrowing = str(selector).partition("/")
    look_up("role", role, BENCHMARKS)
    if narrowing and not (_OF_DOMAIN if role == DOMAINS else _OF_CLASSES).fullmatch(narrowing):
        raise DemurError(
            f"'{selector}' names no set. Narrow a role by its classes' numbers, as in "
            f"cifar10/without:3, cifar10/only:3 or cifar100/splits:1-2; or as {DOMAINS}/sketch:A."
        )
    kind, _, value = narrowing.rpartition(":")
    return role, kind, value


def _classes_in(folder: Path) -> Dataset:
    return resolve(folder, DataOptions(layout="classes")).labelled("train")


def _stem(data: Data) -> str:
    if isinstance(data, Dataset):
        return data.name
    if not isinstance(data, str | os.PathLike):
        return "images"
    word = names.split_word((path := Path(data).absolute()).stem)
    return f"{path.parent.name}/{path.stem}" if word and word.is_plain else path.stem
