"""Where a model's images came from: kept out of its file, and noted in its owner's cache.

Any text in a model's record may name a file, a folder or a column. So text is private unless it is
known to be demur's own, and a new field or option cannot leak by being forgotten.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demur.base.errors import DemurError, UnreadableImageError
from demur.base.file_cache import cache_folder
from demur.base.messages import quiet, warn
from demur.base.options import TrainOptions
from demur.base.scratch import scratch_in
from demur.datasets.dataset import Dataset
from demur.datasets.labels import meaning
from demur.datasets.resolve import DataOptions, resolve
from demur.datasets.store import pixel_keys
from demur.images.sources import Source, path_of
from demur.model.seen import short_keys
from demur.networks.backbones.pretrained import is_published, licence_of

if TYPE_CHECKING:
    from demur.model.state import ModelState

WITHHELD = "(private)"
_OWN_WORDS_UNDER = {
    *("recipe", "why", "score", "weights_licence", "taught"),
    *("losses", "transforms", "device", "encoding", "layout"),
    *(option.name for option in fields(TrainOptions) if option.metadata["among"]),
}
_LEVELS_OF_FIELDS = 2  # the keys of deeper mappings are data
_NOTES_KEPT = 1000  # each is some 100 kB


def public_record(state: "ModelState") -> dict[str, Any]:
    architectures = {network.spec.backbone for network in state.networks}
    words = {"", *state.classes, *(option.default for option in fields(TrainOptions))}

    def shown(text: str) -> str:
        is_timm_name = text.partition(".")[0] in architectures and Path(text).name == text
        return text if text in words or is_timm_name or is_published(text) else WITHHELD

    def public(value: Any, level: int, is_own: bool) -> Any:
        if isinstance(value, dict):
            return {
                key if is_own or level < _LEVELS_OF_FIELDS else shown(key): public(
                    one, level + 1, is_own or key in _OWN_WORDS_UNDER
                )
                for key, one in value.items()
            }
        if isinstance(value, list | tuple):
            return [public(one, level, is_own) for one in value]
        return shown(value) if isinstance(value, str) and not is_own else value

    return public(state.record, 0, False)


def weights_licence(record: dict[str, Any]) -> str | None:
    """Of the pretrained backbones that a record names, as far as it is known."""
    names = (record.get("backbones") or [record["backbone"]]) if record["pretrained"] else []
    return ", ".join(dict.fromkeys(filter(None, map(licence_of, names)))) or None


def remember(state: "ModelState") -> None:
    """Note what a private model's file leaves out, if this process knows it."""
    paths = [] if state.examples is None else list(state.examples.paths)
    if not state.is_private or not (paths or state.record != public_record(state)):
        return
    note = _note_of(state)
    scratch = scratch_in(note.parent)
    try:
        scratch.write_text(json.dumps({"record": state.record, "paths": paths}), encoding="ascii")
        scratch.replace(note)
    except OSError as error:
        warn(f"Cannot note where the training images are, so reports will not show them: {error}")
    with suppress(OSError):
        scratch.unlink(missing_ok=True)
        for old in sorted(note.parent.glob("*.json"), key=os.path.getmtime)[:-_NOTES_KEPT]:
            old.unlink()


def recalled(state: "ModelState") -> "ModelState":
    """With its record and paths whole again, on the machine that saved it."""
    if state.is_private and state.record == public_record(state):
        with suppress(OSError, ValueError, KeyError, TypeError):
            noted = json.loads(_note_of(state).read_text(encoding="ascii"))
            examples = state.examples and replace(state.examples, paths=noted["paths"])
            return replace(state, record=dict(noted["record"]), examples=examples)
    return state


def _note_of(state: "ModelState") -> Path:
    """Named by what the file holds, so that a copied or renamed file finds it too."""
    key = hashlib.sha256(json.dumps(public_record(state), sort_keys=True).encode())
    key.update(state.fitted_on.keys.tobytes() + state.calibrated_on.keys.tobytes())
    return cache_folder("models") / f"{key.hexdigest()[:32]}.json"


def reading_for(
    record: Mapping[str, Any], classes: Sequence[str], given: Mapping[str, Any]
) -> DataOptions:
    """Further data is read as the training data was, as far as a `recalled` record knows."""
    trained = {name: one for name, one in record.get("options", {}).items() if one != WITHHELD}
    kept: dict[str, Any] = {"box_format": "none"} if trained.get("box_format") == "none" else {}
    marks = (trained.get("unlabelled") or "").split(",")
    named = {role: trained.get(f"{role}_column") for role in ("path", "label", "group")}
    return DataOptions(
        **kept | {name: one for name, one in given.items() if one is not None},
        group_by_folder=trained.get("folds") == "group",
        usual_columns={role: name for role, name in named.items() if name},
        is_class={meaning(one): one in classes for one in [*marks, *classes]},
    )


def training_data(state: "ModelState") -> str:
    """The DATA that a `recalled` model was trained on."""
    data = state.record.get("data")
    if "taught" in state.record:
        raise DemurError("The model has been taught, so no one DATA holds its images.")
    if data is None:
        raise DemurError("The model was trained on images in memory.")
    if data == WITHHELD:
        raise DemurError("The model does not name its training data, and was not saved here.")
    return data


def training_set(state: "ModelState") -> Dataset:
    state = recalled(state)
    data, options = training_data(state), DataOptions.of(state.options)
    with quiet(warnings_too=True):
        if state.is_one_class:  # whose folders, if any, training took for days
            return resolve(data, options).read("train").as_one_class(state.classes[0])
        return resolve(data, options, state.classes).labelled("train")


class ExampleFiles:
    """Finds a model's example images where they were when it was trained."""

    def __init__(self, state: "ModelState") -> None:
        self.state = recalled(state)

    def source(self, row: int) -> Source | None:
        """None if it has gone, or if another image has taken its place."""
        examples = self.state.examples
        if examples is None or not examples.paths:
            return None
        path = examples.paths[row]
        source: Source = Path(path)
        if not Path(path).is_file():
            if path not in self._places:
                return None
            dataset, index = self._places[path]
            source = dataset.source(index)
        try:
            (key,) = short_keys(pixel_keys(self.state.preprocess(source)[None]))
        except UnreadableImageError:
            return None
        is_same = (
            key == examples.keys[row] if len(examples.keys) else key in self.state.fitted_on.keys
        )
        return source if is_same else None

    @cached_property
    def _places(self) -> dict[str, tuple[Dataset, int]]:
        """For frames and boxes, and images inside an archive, a table or an array file."""
        try:
            dataset = training_set(self.state)
        except DemurError:
            return {}
        return {place_of(dataset, index): (dataset, index) for index in range(len(dataset))}


def place_of(dataset: Dataset, index: int) -> str:
    """An image's path, whatever the working directory is later."""
    row = dataset.rows[index]
    is_file = path_of(dataset.items[row]) is not None
    return str(Path(dataset.path(index)).absolute()) if is_file else f"{dataset.name}[{row}]"
