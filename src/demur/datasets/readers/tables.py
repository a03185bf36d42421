"""Tables, from text, spreadsheets, parquet or memory, before their columns have a meaning."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from demur.base.errors import DemurError, first_line, require
from demur.base.text import text_of
from demur.datasets import columns
from demur.images.image_files import SUFFIXES as IMAGE_SUFFIXES

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 30
_LAST_LINE = "\x1e(end)"  # swallowed by a quote that is never closed
Row = tuple[int, list[Any]]


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    header: list[str]
    cells: Sequence[Iterable[Any]]  # for each column
    numbers: Sequence[int]  # each row's number, as the user would look for it
    path: Path | None = None
    unit: str = "row"
    class_names: Mapping[str, list[str]] = field(default_factory=dict)  # of numbered columns
    doubt: str | None = None  # about the encoding

    def place(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"


@dataclass(frozen=True)
class _Lazy:
    """A column that may hold gigabytes of images."""

    read: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.read()


def read_table(path: Path) -> Table:
    return _READERS.get(path.suffix.lower(), _delimited)(path)


def is_table(data: Any) -> bool:
    """A DataFrame, a Hugging Face data set, an Arrow table or a dict of columns."""
    if isinstance(data, Mapping):
        return columns.header_rank(list(map(str, data))) is not None
    return hasattr(data, "columns") or hasattr(data, "column_names")


def table_of(data: Any) -> Table:
    if hasattr(data, "features") and hasattr(data, "cast_column"):
        return _hugging_face(data)
    data = data.to_pydict() if hasattr(data, "to_pydict") else data
    names = list(data if isinstance(data, Mapping) else data.columns)
    if len(set(names)) < len(names):
        raise DemurError("The table has two columns of one name.")
    cells = [list(data[name]) for name in names]
    if len(lengths := set(map(len, cells))) != 1:
        raise DemurError("The table needs columns of one length.")
    return Table("The table", list(map(str, names)), cells, range(lengths.pop()))


def _hugging_face(data: Any) -> Table:
    data, features = data.with_format(None), data.features
    for name, feature in features.items():
        if type(feature).__name__ == "Image":  # demur's own decoding, as for any file
            data = data.cast_column(name, replace(feature, decode=False))

    def values(name: str) -> Iterator[Any]:
        return (row[name] for row in data.select_columns([name]))

    names = {name: one.names for name, one in features.items() if hasattr(one, "names")}
    count = len(data) if hasattr(data, "__len__") else sum(1 for _ in data)
    cells = [_Lazy(partial(values, name)) for name in features]
    return Table("The data set", list(features), cells, range(count), class_names=names)


def _delimited(path: Path) -> Table:
    """The header is the row, under any separator, that names the most columns."""
    text, doubt = text_of(path)
    found = {}
    for delimiter in _DELIMITERS:
        # Line by line, so that a quote in a title or under another separator hides no header.
        lines = enumerate(text[:65536].split("\n"), 1)
        rows = ((n, _cells(line, delimiter)) for n, line in lines)
        if header := _best_header(row for row in rows if any(row[1])):
            found[delimiter] = header
    if not found:
        raise _no_header(path)
    delimiter = max(found, key=lambda one: found[one][0])
    table = _from_rows(path, _rows(path, text, delimiter, found[delimiter][1]))
    return replace(table, unit="line", doubt=doubt)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True))
    return [_stripped(cell) for cell in cells]


def _stripped(cell: str) -> str:
    return cell.strip().strip("\ufeff\u200b")


def _rows(path: Path, text: str, delimiter: str, first: int) -> Iterator[Row]:
    lines = [*io.StringIO(text).readlines()[first - 1 :], _LAST_LINE]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start, width = 0, 0
    try:
        for cells in reader:
            spanned = lines[start : reader.line_num]
            if spanned == [_LAST_LINE]:
                return
            if len(spanned) > 1 and _are_rows(spanned, delimiter, width):
                raise csv.Error("a cell runs on over the rows below it")
            if any(stripped := [_stripped(cell) for cell in cells]):
                yield first + start, stripped
            start, width = reader.line_num, width or len(cells)
    except csv.Error as error:
        raise DemurError(f"{path}, line {first + start}: {error}. Is a quote open?") from error


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether the lines of one record are several rows between stray quotes, and not a note."""
    split = [[cell.strip('" \n') for cell in line.split(delimiter)] for line in lines]
    with_files = sum(
        any(cell.lower().endswith(tuple(IMAGE_SUFFIXES)) for cell in cells) for cells in split
    )
    count = with_files or sum(len(cells) >= width for cells in split)
    return count > 1 or lines[-1] == _LAST_LINE


def _best_header(rows: Iterable[Row]) -> tuple[tuple[int, int], int] | None:
    """The rank and number of the likeliest header among the first rows."""
    ranked = [
        (rank, number)
        for number, cells in itertools.islice(rows, _HEADER_SEARCH_ROWS)
        if (rank := columns.header_rank(list(map(columns.text, cells))))
    ]
    return max(ranked, key=lambda one: one[0], default=None)


def _no_header(path: Path) -> DemurError:
    return DemurError(f"{path} has no header row with a 'path' column. Start it with: path,label")


def _from_rows(path: Path, rows: Iterator[Row]) -> Table:
    first = next(rows)[1]
    width, numbers, kept = len(first), [], []
    for number, cells in rows:
        if cells == first:
            continue  # repeated where files were joined
        if any(cells[width:]):
            raise DemurError(
                f"{path}, line {number}: more cells than the header has columns. Put quotes "
                "around a name that holds the separator."
            )
        numbers.append(number)
        kept.append(cells + [""] * (width - len(cells)))
    by_column = [[cells[index] for cells in kept] for index in range(width)]
    return Table(str(path), list(map(columns.text, first)), by_column, numbers, path)


def _json_lines(path: Path) -> Table:
    (text, doubt), records = text_of(path), {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records[number] = {**json.loads(line)}
        except (ValueError, TypeError) as error:
            raise DemurError(f"{path}, line {number} is not a JSON object ({error}).") from error
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    cells = [[record.get(key) for record in records.values()] for key in header]
    return Table(str(path), header, cells, list(records), path, "line", doubt=doubt)


def _workbook(path: Path) -> Table:
    openpyxl, tables = require("openpyxl", "tables"), {}
    with _naming(path), closing(openpyxl.load_workbook(path, True, data_only=True)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs write them wrongly, which would drop rows
            rows = [
                (number, [_stripped(columns.text(cell)) for cell in cells])
                for number, cells in enumerate(sheet.iter_rows(values_only=True), 1)
            ]
            width = max((len(cells) for _, cells in rows), default=0)
            rows = [(n, cells + [""] * (width - len(cells))) for n, cells in rows if any(cells)]
            if (header := _best_header(rows)) and sheet.sheet_state == "visible":
                below = (row for row in rows if row[0] >= header[1])
                tables[sheet.title] = header[0][0], _from_rows(path, below)
    if not tables:
        raise _no_header(path)
    most = max(named for named, _ in tables.values())
    best = [title for title, (named, _) in tables.items() if named == most]
    if len(best) > 1:
        raise DemurError(
            f"{path}: the sheets '{best[0]}' and '{best[1]}' both list images. Keep one sheet, "
            "with a 'split' column if they are parts of one set."
        )
    return tables[best[0]][1]


def _parquet(path: Path) -> Table:
    parquet = require("pyarrow.parquet", "tables")

    def values(name: str) -> Iterator[Any]:
        with _naming(path), parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(256, columns=[name], use_threads=False):
                yield from batch.column(0).to_pylist()

    with _naming(path), parquet.ParquetFile(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    names = {name: one["names"] for name, one in features.items() if "names" in one}
    cells = [_Lazy(partial(values, name)) for name in schema.names]
    return Table(str(path), schema.names, cells, range(count), path, class_names=names)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (DemurError, MemoryError):
        raise
    except Exception as error:  # these readers raise nearly every type on damaged input
        raise DemurError(f"Cannot read {path} as {path.suffix}: {first_line(error)}") from error


_READERS = {".jsonl": _json_lines, ".ndjson": _json_lines, ".xlsx": _workbook, ".parquet": _parquet}
SUFFIXES = (".csv", ".tsv", *_READERS)
