"""What a table's columns mean, by the names that people and labelling tools give them."""

from collections.abc import Sequence
from typing import Any

from demur.base.errors import DemurError
from demur.base.text import listing
from demur.datasets.names import key_of
from demur.datasets.options import DataOptions

LABELLING = ["path", "label", "refuse"]  # the header that `demur label` writes
# For each role, spellings from the surest down.
_SPELLINGS = {
    "path": (
        "path",
        "filepath imagepath filename file image",
        "img imgpath imagefile imagefilename imagefilepath filepaths filenames paths images fname",
        "imagename imgname imageid imgid fileid imagebytes idcode photo picture",
        "id",
        "name",
    ),
    "label": (
        "label",
        "class classname category labels labelname classlabel finelabel choice target classid "
        "labelid categoryid species breed diagnosis dx",
    ),
    "group": ("group", "groupid"),
    "split": ("split", "subset partition set dataset usage splits phase"),
}


def text(cell: Any) -> str:
    """A cell as a spreadsheet would show it; an absent value is empty."""
    if isinstance(cell, str):
        return cell
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if cell is None or type(cell).__name__ in ("NAType", "NaTType") or cell != cell:
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def matching(header: Sequence[str], role: str, options: DataOptions) -> list[int]:
    """The column that the user named for this role, or else those with its surest spelling."""
    chosen, keys = options.column(role), list(map(key_of, header))
    if chosen is not None and chosen in header:
        return [header.index(chosen)] if chosen else []
    usual = [key_of(options.usual_columns.get(role, "")), *_SPELLINGS[role]]
    for spellings in usual if chosen is None else [key_of(chosen)]:
        if found := [index for index, key in enumerate(keys) if key in spellings.split()]:
            return found
    return []


def path_columns(header: Sequence[str]) -> list[int]:
    """All that could name the images, however unsure their spelling."""
    spellings = " ".join(_SPELLINGS["path"]).split()
    return [index for index, name in enumerate(header) if key_of(name) in spellings]


def one_of(
    found: Sequence[int], table: str, header: Sequence[str], role: str, options: DataOptions
) -> int | None:
    if len(found) > 1:
        raise DemurError(
            f"{table}: each of {listing([header[index] for index in found])} could be the {role} "
            f"column. Choose with --{role}-column."
        )
    if not found and (chosen := options.column(role)):
        raise DemurError(
            f"{table} has no column '{chosen}' (--{role}-column); it has {listing(header, 20)}."
        )
    return found[0] if found else None


def header_rank(cells: Sequence[str], options: DataOptions) -> tuple[int, int] | None:
    """How much a row looks like a header; None without a column of images."""
    if not matching(cells, "path", options):
        return None
    # Splits and groups are not counted: a row of data may well hold the word "set" or "group".
    return 1 + bool(matching(cells, "label", options)), min(2, sum(map(bool, cells)))
