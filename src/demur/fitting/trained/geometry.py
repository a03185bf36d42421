"""Whether a run trains on mirrored, rotated and warped images."""

from itertools import chain
from typing import NamedTuple

from demur.base.errors import DemurError
from demur.base.messages import say
from demur.base.options import TrainOptions
from demur.base.text import listing
from demur.datasets.store import DecodedImages
from demur.fitting.symmetry import find_asymmetries
from demur.training import distributed
from demur.training.recipes import RECIPES

_WORDS = {"flips": "mirror images", "turns": "rotations", "warps": "tilts or long shifts"}


class Geometry(NamedTuple):
    """As in `Augmentation`."""

    flips: bool = True
    turns: bool = True
    warps: bool = True


def choose_geometry(
    images: DecodedImages, recipe: str, options: TrainOptions, needs_rotations: bool
) -> Geometry:
    """An option decides first, then a recipe that cannot do otherwise, and then the data."""
    given = {"flips": options.flips, "turns": needs_rotations or options.turns}
    fixed = {name: value for name, value in given.items() if value is not None}
    if RECIPES[recipe].published and "flips" in fixed:
        return Geometry(**fixed)
    found = distributed.from_first(lambda: find_asymmetries(images))
    if RECIPES[recipe].published:
        if found.mirror_twins:
            raise DemurError(
                f"The recipe '{recipe}' mirrors images, as its paper does, but that confuses "
                f"{listing(found.mirror_twins)}. Give --no-flips, or --flips to keep to the paper."
            )
        return Geometry(**fixed)
    against = {name: classes for name in _WORDS if (classes := getattr(found, name))}
    against = {name: classes for name, classes in against.items() if name not in fixed}
    if against:
        classes = listing(list(dict.fromkeys(chain(*against.values()))))
        unused = " and no ".join(_WORDS[name] for name in against)
        say(f"Orientation matters for {classes}, so training uses no {unused}.")
    elif "flips" not in fixed:
        say("Mirror images keep the classes, so training uses them.")
    return Geometry(**fixed, **dict.fromkeys(against, False))
