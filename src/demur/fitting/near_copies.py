"""Keeping near copies on one side of every split, and counting them once."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from demur.base.concat import joined
from demur.base.errors import DemurError
from demur.base.messages import say, warn
from demur.base.text import listing
from demur.calibration import splits
from demur.datasets.store import DecodedImages
from demur.features.near_duplicates import (
    Found,
    Pairs,
    connected,
    merged,
    search,
    thumbnails,
    without_chains,
)
from demur.fitting.inputs import TrainingInputs
from demur.fitting.scenes import scenes_in
from demur.model.seen import Traces

# A few wrong labels are noise that a model rides out. More are a folder that was copied.
_MOST_CONFLICTS, _MOST_CONFLICTING_SHARE = 2, 0.1

Describe = Callable[[DecodedImages], list[Tensor]]  # as `Extractor.looks`


def with_near_copies_grouped(
    inputs: TrainingInputs,
    describe: Describe | None,
    counts_once: bool = True,
    only_sure: bool = False,
) -> TrainingInputs:
    """Near copies share a group, and so stay on one side of every split. Without a pretrained
    backbone to `describe` the images, their thumbnails do.

    A checkpoint may ask for the split without `counts_once`. There each copy counts, chains of
    close pairs stand for scenes, neither copies in different classes nor other shots of a scene in
    val/ are tied, and groups are held out whole however little of a class that leaves.
    """
    if not counts_once:
        inputs = replace(inputs, most_held_of_class=1)
    if not inputs.options.near_copies:
        if not counts_once:
            return inputs
        validation = inputs.validation and _with_exact_copies(inputs.validation)
        images, parted = splits.with_few_groups_parted(inputs.images, inputs.images.keys)
        _warn_of_few_groups(parted, inputs)
        images = _with_exact_copies(images)
        return replace(inputs, images=images, validation=validation)
    sets = [images for images in (inputs.images, inputs.validation) if images]
    labels, count = np.concatenate([images.labels for images in sets]), len(inputs.images)
    each = (describe(images) if describe else [_thumbnails(images)] for images in sets)
    looks = [torch.cat(parts).to(inputs.device) for parts in zip(*each, strict=True)]
    group, sure, copies = near = search(looks[0], labels)
    if describe and counts_once:
        group = _with_scenes(near, looks, labels)
    elif only_sure:
        group = sure

    is_tied = labels[copies.first] == labels[copies.second]
    if counts_once and not is_tied.all():
        is_conflict = _are_one_picture(sets, copies, ~is_tied)
        conflicts = copies.where(is_conflict)
        _check_conflicts(inputs.images, conflicts.where(conflicts.second < count))
        group = merged(group, connected(conflicts.first, conflicts.second, len(labels)))
        is_tied |= is_conflict
    leaked = copies.where(is_tied & (copies.first < count) & (copies.second >= count)).first
    is_leaked = np.isin(np.arange(count), leaked)
    if counts_once:
        is_leaked |= np.isin(sure[:count], sure[count:])
    if counts_once:
        images, parted = _grouped_to_split(inputs.images, group[:count], sure[:count])
        _warn_of_few_groups(parted, inputs)
    else:
        images = grouped(inputs.images, group[:count], None)
    images = splits.without_leaks(images, is_leaked, "a near copy")
    validation = inputs.validation and grouped(
        inputs.validation, group[count:], sure[count:] if counts_once else None
    )

    sizes = np.bincount(group[:count])
    found = int(sizes[sizes > 1].sum())
    if found:
        say(
            f"{found:,} images are near copies or shots of one scene, in {(sizes > 1).sum():,} "
            "groups. Each group stays on one side of every split."
        )
    return replace(inputs, images=images, validation=validation, near_copies=found)


def grouped_by_looks(images: DecodedImages, looks: list[Tensor]) -> DecodedImages:
    near = search(looks[0], images.labels)
    return _grouped_to_split(images, _with_scenes(near, looks, images.labels), near.sure_group)[0]


def _with_scenes(near: Found, looks: list[Tensor], labels: np.ndarray) -> np.ndarray:
    tight = without_chains(looks[0], labels, near.group)
    return merged(near.sure_group, tight, scenes_in(looks, labels, near.sure_group))


def groups_in(
    images: DecodedImages, labels: np.ndarray, features: Tensor | None = None
) -> np.ndarray:
    """The sure ones of one set: by a pretrained backbone's features, or else by thumbnails."""
    return search(_thumbnails(images) if features is None else features, labels).sure_group


def grouped(images: DecodedImages, group: np.ndarray, sure: np.ndarray | None) -> DecodedImages:
    """A `group` stays on one side of every split, which costs little if it is a chance one. Only
    those that are `sure` count as one image."""
    names = splits.units(images, group).astype(str).astype(object)
    return replace(
        images,
        dataset=replace(images.dataset, groups=names),
        near_duplicates=None if sure is None else merged(images.keys, sure),
    )


def _grouped_to_split(
    images: DecodedImages, group: np.ndarray, sure: np.ndarray
) -> tuple[DecodedImages, list[str]]:
    """And the classes with too few groups. Chance likenesses can chain all the user's groups into
    one; then only the sure ones tie."""
    choices = [(*splits.with_few_groups_parted(images, ties), ties) for ties in (group, sure)]
    images, parted, ties = min(choices, key=lambda choice: len(choice[1]))
    return grouped(images, ties, sure), parted


def _warn_of_few_groups(parted: list[str], inputs: TrainingInputs) -> None:
    if not parted or inputs.validation is not None:
        return
    if inputs.images.dataset.only_classes(parted).are_frames().any():
        warn(
            f"Too few videos of {listing(parted)} to hold one out, so each stretch of time is "
            "checked by the others. The figures and the false-alarm rate then hold for these "
            "recordings alone: expect more false alarms on another day. Record three videos of "
            "like length for each class, or run `demur calibrate` on a later one."
        )
    else:
        warn(
            f"Too few groups of {listing(parted)} to hold one out: one has half of the class's "
            "images or more. Such a class is checked on other images of the same groups, so "
            "expect more mistakes and false alarms on a new group. Three of like size are enough."
        )


def _with_exact_copies(images: DecodedImages) -> DecodedImages:
    return replace(images, near_duplicates=merged(images.keys))


def _thumbnails(images: DecodedImages) -> Tensor:
    return joined(([thumbnails(pixels)] for pixels in images.batches()), len(images))[0]


def _are_one_picture(sets: list[DecodedImages], pairs: Pairs, asked: np.ndarray) -> np.ndarray:
    """A mirrored or tinted version may well be of another class. The same picture is not."""
    traces = Traces.joined([Traces.of(images) for images in sets])
    return asked & traces.are_one_picture(pairs.first, pairs.second)


def _check_conflicts(images: DecodedImages, pairs: Pairs) -> None:
    if not len(pairs.first):
        return
    path, sizes = images.dataset.path, np.bincount(images.labels)
    counts = np.bincount(images.labels[np.union1d(pairs.first, pairs.second)], minlength=len(sizes))
    is_spoilt = counts > np.maximum(_MOST_CONFLICTS, _MOST_CONFLICTING_SHARE * sizes)
    if is_spoilt.any():
        label = int(np.argmax(is_spoilt * counts / sizes.clip(min=1)))
        pair = np.argmax((images.labels[[pairs.first, pairs.second]] == label).any(axis=0))
        raise DemurError(
            f"{counts[label]:,} of the {sizes[label]:,} images of "
            f"'{images.dataset.classes[label]}' have a copy in another class, such as "
            f"{path(pairs.first[pair])} and {path(pairs.second[pair])}. Keep each image in one "
            "class; or, if the labels are right, add --no-near-copies."
        )
    closest = pairs.share.argmin()
    warn(
        f"{len(pairs.first):,} pairs of near copies are in different classes, such as "
        f"{path(pairs.first[closest])} and {path(pairs.second[closest])}. Check their labels."
    )
