"""Upgrading what earlier releases stored, once, so that the readers know one version alone."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demur.images import versions
from demur.model.seen import SeenImages
from demur.model.sources import weights_licence
from demur.scores.corrections import CORRUPTION, OUTLIERS
from demur.scores.registry import preset
from demur.scores.spec import ScoreTerm

Header = dict[str, Any]
Tensors = dict[str, Tensor]
_ADDED_IN_VERSION_2: Header = {
    **dict.fromkeys(("error_bound", "label_sets", "heat", "example_paths")),
    "adjustments": [],
}
_RENAMED_IN_VERSION_3 = {"allowance": "class_offsets", "heat": "patch_banks.0"}


def upgraded_model(tensors: Tensors, header: Header) -> tuple[Tensors, Header]:
    """`format_version` stays that of the file."""
    if header["format_version"] < 3:
        tensors, header = _with_score_spec(tensors, {**_ADDED_IN_VERSION_2, **header})
        tensors, header = _laid_out_as_version_3(tensors, header)
    return _with_whole_banks(tensors, header), header


def _with_whole_banks(tensors: Tensors, header: Header) -> Tensors:
    """A patch bank without an axis of blocks is one block. Without votes, each patch has one.
    Without their contrast, the patches that it keeps have their image's mean."""
    if (worst := tensors.get("training_patches.vectors.worst")) is not None:
        tensors = {"training_patches.vectors.contrast": torch.ones(worst.shape[:2])} | tensors
    detectors = enumerate(term["detector"] for term in header["score"]["terms"])
    terms = [f"detector.terms.{index}" for index, name in detectors if name == "patch-distance"]
    for owner in ("patch_banks.0", *terms):
        if (bank := tensors.get(f"{owner}.bank")) is None:
            continue
        if bank.ndim == 2:
            names = (name for name in tensors if name.startswith(f"{owner}."))
            tensors = tensors | {name: tensors[name][None] for name in names}
        tensors = {f"{owner}.votes": torch.ones(bank.shape[-2])} | tensors
    return tensors


def _laid_out_as_version_3(tensors: Tensors, header: Header) -> tuple[Tensors, Header]:
    """Earlier files showed their paths, and knew their training images by hash alone."""
    moved, keys = {}, tensors["fitted_on"]
    for name in tensors.keys() - {"fitted_on"}:
        group, _, rest = name.partition(".")
        moved[f"{_RENAMED_IN_VERSION_3.get(group, group)}.{rest}"] = tensors[name]
    for group, known in (("fitted_on", keys), ("calibrated_on", keys[:0])):
        for name, array in SeenImages.by_keys(known.numpy()).as_arrays().items():
            moved[f"{group}.{name}"] = torch.from_numpy(array)
    if "examples.labels" in moved:  # a sample's rows are not known, but the whole set's are
        moved["examples.keys"] = keys if len(moved["examples.labels"]) == len(keys) else keys[:0]
    banks = []
    if heat := header["heat"]:
        term = None if any(name.startswith("heat.") for name in tensors) else 0
        banks.append({"term": term, "usual": heat["calm"], "high": heat["hot"], "parameters": {}})
    record = {"options": {}, "weights_licence": None, **header["record"]}
    with suppress(ImportError, KeyError):
        record["weights_licence"] = weights_licence(record)
    return moved, {
        **header,
        "patch_banks": banks,
        "private": False,
        "example_paths": header["example_paths"] or [],
        "record": record,
    }


def _with_score_spec(tensors: Tensors, header: Header) -> tuple[Tensors, Header]:
    """Version 2 named a score. Each frozen backbone had a copy of it, standardised, and the
    corrections came on top. All of that is one weighted sum."""
    spec, adjustments = preset(header["score"]), header["adjustments"]
    backbones = max(1, sum(network["frozen"] for network in header["networks"]))
    inner = "detector.inner." if adjustments else "detector."
    terms: list[ScoreTerm] = []
    moved, offset = {k: v for k, v in tensors.items() if not k.startswith("detector.")}, 0.0

    def add(term: ScoreTerm, state: str, scale: str | None = None) -> None:
        for new, old in (("terms", state), ("scales", scale)):
            for name in (name for name in tensors if old and name.startswith(old)):
                moved[f"detector.{new}.{len(terms)}.{name.removeprefix(old or '')}"] = tensors[name]
        terms.append(term)

    for network in range(backbones):
        member, own = inner, spec.terms
        if backbones > 1:
            member = f"{inner}members.{network}."
            deviation = float(tensors[f"{inner}scales.{network}.deviation"])
            offset -= float(tensors[f"{inner}scales.{network}.mean"]) / deviation
            own = tuple(replace(one, weight=one.weight / deviation, network=network) for one in own)
        for index, term in enumerate(own):
            if len(own) == 1:
                add(term, member)
            else:
                add(term, f"{member}parts.{index}.", f"{member}scales.{index}.")
    if "wear" in adjustments:
        add(ScoreTerm(CORRUPTION, -1), "detector.wear.")
    if "rejects" in adjustments:
        moved[f"detector.scales.{len(terms)}.level"] = tensors["detector.usual_likeness"]
        add(
            ScoreTerm(OUTLIERS, 15 * float(tensors["detector.spread"]), "excess"),
            "detector.likeness.",
        )
    if "outliers" in adjustments:
        moved |= _rank_above(1.5, tensors, f"detector.scales.{len(terms)}.")
        add(
            ScoreTerm(OUTLIERS, 2 * float(tensors["detector.spread"]), "rank"), "detector.likeness."
        )
    return moved, {**header, "score": replace(spec, terms=tuple(terms), offset=offset).as_dict()}


def _rank_above(level: float, tensors: Tensors, prefix: str) -> Tensors:
    """A normal rank's excess over a level is a normal rank with other knots."""
    knots, levels = tensors["detector.rank.knots"], tensors["detector.rank.levels"]
    start, is_above = float(np.interp(level, levels, knots)), levels > level
    return {
        f"{prefix}mean": tensors["detector.rank.mean"],
        f"{prefix}deviation": tensors["detector.rank.deviation"],
        f"{prefix}knots": torch.cat([knots.new_tensor([start]), knots[is_above]]),
        f"{prefix}levels": torch.cat([levels.new_zeros(1), levels[is_above] - level]),
    }


def upgraded_checkpoint(header: Header) -> Header:
    """Version 1 left much to the release that wrote it. Version 2 states all that as settings."""
    from demur.calibration.splits import SEED_OFFSET  # with SciPy, which prediction does without

    if header["format_version"] > 1:
        return header
    run, plan = header["run"], header["plan"]
    is_first_release = "near_copies" not in run
    losses = run["losses"]
    if is_first_release and run["recipe"] in ("auto", "best", "scratch", "scratch-pair"):
        losses = losses or ["cross-entropy", "consistency"]
    geometry = {"flips": run["flips"], "turns": run["turns"]}
    defaults = {name: None for name, was_on in geometry.items() if was_on}
    return {
        **header,
        "run": {"near_copies": True, "similarity_size": None, **run, **defaults},
        "selection": {
            "image_version": versions.FIRST if is_first_release else versions.WHOLE_TIFFS,
            "near_copies": run.get("near_copies", False),
            "copies_count_once": False,
            "split_seed": (run["seed"] - SEED_OFFSET) % 2**32,
        },
        "plan": {**plan, **geometry, "warps": True, "losses": losses},
    }
