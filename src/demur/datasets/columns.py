"""What a table's columns mean, by the names that people and labelling tools give them."""

from typing import Any

from demur.base.errors import DemurError
from demur.datasets import part_names

# For each role, spellings from the surest down. Two columns of one rank are ambiguous.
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
        "class classname category",
        "labels labelname classlabel finelabel choice",
        "target classid labelid categoryid",
        "species breed diagnosis dx",
    ),
    "group": ("group", "groupid"),
    "split": ("split", "subset partition set dataset usage splits phase"),
}
_RANKS = {
    role: {key: rank for rank, keys in enumerate(ranks) for key in keys.split()}
    for role, ranks in _SPELLINGS.items()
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


def key_of(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def may_flag_a_split(name: str) -> bool:
    """Like fastai's `is_valid`, which elsewhere means a row that passed a check."""
    key = key_of(name)
    return key.startswith("is") and part_names.part_of(key.removeprefix("is")) is not None


def header_rank(cells: list[str]) -> tuple[int, int] | None:
    """How much a row looks like a header; None without a column of images."""
    keys = set(map(key_of, cells))
    roles = [role for role, ranks in _RANKS.items() if keys & ranks.keys()]
    if "path" not in roles:
        return None
    # Splits and groups are not counted: a row of data may well hold the word "set" or "group".
    return 1 + ("label" in roles), min(2, sum(map(bool, cells)))


def find(table: str, header: list[str], role: str) -> int | None:
    ranks = {index: _RANKS[role].get(key_of(name)) for index, name in enumerate(header)}
    best = min((rank for rank in ranks.values() if rank is not None), default=None)
    found = [index for index, rank in ranks.items() if rank == best and rank is not None]
    if len(found) > 1 and not (role == "split" and best):
        raise DemurError(
            f"{table}: both '{header[found[0]]}' and '{header[found[1]]}' could be the {role} "
            f"column. Call exactly one '{role}'."
        )
    return found[0] if found else None
