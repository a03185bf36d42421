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
from demur.base.text import MAX_TEXT_BYTES, read_text
from demur.datasets import columns
from demur.datasets.options import DataOptions
from demur.images.image_files import SUFFIXES as IMAGE_SUFFIXES

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 30
_LAST_LINE = "\x1e(end)"  # swallowed by a quote that is never closed
Row = tuple[int, list[str]]


class NoImageColumnError(DemurError):
    """The table is about something else, or names its images in an unusual column."""

    def __init__(self, table: object, options: DataOptions) -> None:
        super().__init__(
            f"{table} has no header row with a '{options.path_column or 'path'}' column. Start it "
            "with `path,label`, or name the column of images with --path-column."
        )


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    header: list[str]
    cells: Sequence[Iterable[Any]]  # for each column
    numbers: Sequence[int]  # each row's number, as the user would look for it
    path: Path | None = None
    unit: str = "row"
    class_names: Mapping[str, list[str]] = field(default_factory=dict)  # of numbered columns

    def place(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def texts(self, column: int | None) -> list[str]:
        """Empty for a column that it lacks."""
        if column is None:
            return [""] * len(self.numbers)
        return [columns.text(cell).strip() for cell in self.cells[column]]


@dataclass(frozen=True)
class _Lazy:
    """A column that may hold gigabytes of images."""

    read: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.read()


def read_table(path: Path, options: DataOptions) -> Table:
    return _READERS.get(path.suffix.lower(), _delimited)(path, options)


def is_table(data: Any, options: DataOptions) -> bool:
    """A DataFrame, a Hugging Face data set, an Arrow table or a dict of columns."""
    if isinstance(data, Mapping):
        return bool(columns.matching(list(map(str, data)), "path", options))
    return hasattr(data, "columns") or hasattr(data, "column_names")


def table_of(data: Any) -> Table:
    if hasattr(data, "features") and hasattr(data, "cast_column"):
        return _hugging_face(data.with_format(None))
    data = data.to_pydict() if hasattr(data, "to_pydict") else data
    names = list(data if isinstance(data, Mapping) else data.columns)
    if len(set(names)) < len(names):
        raise DemurError("The table has two columns of one name.")
    cells = [list(data[name]) for name in names]
    if len(lengths := set(map(len, cells))) != 1:
        raise DemurError("The table needs columns of one length.")
    return Table("The table", list(map(str, names)), cells, range(lengths.pop()))


def _hugging_face(data: Any) -> Table:
    if (features := data.features) is None:  # a stream after `.map()` knows them no more
        return _from_records("The data set", dict(enumerate(data)))
    for name, feature in features.items():
        if type(feature).__name__ == "Image":  # demur's own decoding, as for any file
            data = data.cast_column(name, replace(feature, decode=False))

    def values(name: str) -> Iterator[Any]:
        return (row[name] for row in data.select_columns([name]))

    names = {name: one.names for name, one in features.items() if hasattr(one, "names")}
    count = len(data) if hasattr(data, "__len__") else sum(1 for _ in data)
    cells = [_Lazy(partial(values, name)) for name in features]
    return Table("The data set", list(features), cells, range(count), class_names=names)


def _delimited(path: Path, options: DataOptions) -> Table:
    """The header is the row, under any separator, that names the most columns."""
    text, found = read_text(path, options.encoding), {}
    for delimiter in _DELIMITERS:
        # Line by line, so that a quote in a title or under another separator hides no header.
        lines = enumerate(text[:65536].split("\n"), 1)
        rows = ((number, _cells(line, delimiter)) for number, line in lines)
        if header := _best_header((row for row in rows if any(row[1])), options):
            found[delimiter] = header
    if not found:
        raise NoImageColumnError(path, options)
    delimiter = max(found, key=lambda one: found[one][0])
    hosts_limit = csv.field_size_limit(MAX_TEXT_BYTES - 1)
    try:
        return _from_rows(path, _rows(path, text, delimiter, found[delimiter][1]), "line")
    finally:
        csv.field_size_limit(hosts_limit)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True))
    return [_stripped(cell) for cell in cells]


def _stripped(cell: str) -> str:
    return cell.strip().strip("\ufeff\u200b")


def _rows(path: Path, text: str, delimiter: str, first: int) -> Iterator[Row]:
    lines = [*io.StringIO(text).readlines()[first - 1 :], _LAST_LINE]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start, width = 0, 0
    for cells in reader:
        spanned, place = lines[start : reader.line_num], f"{path}, line {first + start}"
        if spanned == [_LAST_LINE]:
            return
        if len(spanned) > 1 and _are_rows(spanned, delimiter, width):
            raise DemurError(f"{place}: a cell runs on over the rows below it. Is a quote open?")
        stripped, width = [_stripped(cell) for cell in cells], width or len(cells)
        if any(stripped[width:]):
            raise DemurError(
                f"{place}: more cells than the header has columns. Put quotes around a name that "
                "holds the separator."
            )
        if any(stripped):
            yield first + start, stripped
        start = reader.line_num


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether the lines of one record are several rows between stray quotes, and not a note."""
    split = [[cell.strip('" \n') for cell in line.split(delimiter)] for line in lines]
    with_files = sum(
        any(cell.lower().endswith(tuple(IMAGE_SUFFIXES)) for cell in cells) for cells in split
    )
    count = with_files or sum(len(cells) >= width for cells in split)
    return count > 1 or lines[-1] == _LAST_LINE


def _best_header(rows: Iterable[Row], options: DataOptions) -> tuple[tuple[int, int], int] | None:
    """The rank and number of the likeliest header among the first rows."""
    ranked = [
        (rank, number)
        for number, cells in itertools.islice(rows, _HEADER_SEARCH_ROWS)
        if (rank := columns.header_rank(cells, options))
    ]
    return max(ranked, key=lambda one: one[0], default=None)


def _from_rows(path: Path, rows: Iterator[Row], unit: str) -> Table:
    """The first row is the header. Only the columns that it names are kept."""
    named = {index: name for index, name in enumerate(next(rows)[1]) if name}
    header, kept = list(named.values()), {}
    for number, cells in rows:
        row = [cells[index] if index < len(cells) else "" for index in named]
        if any(row) and row != header:  # it is repeated where files were joined
            kept[number] = row
    by_column = [[row[index] for row in kept.values()] for index in range(len(header))]
    return Table(str(path), header, by_column, list(kept), path, unit)


def _from_records(name: str, records: Mapping[int, Mapping[str, Any]]) -> Table:
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    cells = [[record.get(key) for record in records.values()] for key in header]
    return Table(name, header, cells, list(records))


def _json_lines(path: Path, options: DataOptions) -> Table:
    records = {}
    for number, line in enumerate(read_text(path, options.encoding).split("\n"), 1):
        try:
            if line.strip():
                records[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise DemurError(f"{path}, line {number} is not a JSON object ({error}).") from error
    return replace(_from_records(str(path), records), path=path, unit="line")


def _workbook(path: Path, options: DataOptions) -> Table:
    openpyxl, tables = require("openpyxl", "tables"), {}
    with _naming(path), closing(openpyxl.load_workbook(path, True, data_only=True)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs write them wrongly, which would drop rows
            header = _best_header(_sheet_rows(sheet, 1), options)
            if header and sheet.sheet_state == "visible":
                table = _from_rows(path, _sheet_rows(sheet, header[1]), "row")
                tables[sheet.title] = header[0][0], table
    if not tables:
        raise NoImageColumnError(path, options)
    most = max(named for named, _ in tables.values())
    best = [title for title, (named, _) in tables.items() if named == most]
    if len(best) > 1:
        raise DemurError(
            f"{path}: the sheets '{best[0]}' and '{best[1]}' both list images. Keep one sheet, "
            "with a 'split' column if they are the splits of one set."
        )
    return tables[best[0]][1]


def _sheet_rows(sheet: Any, first: int) -> Iterator[Row]:
    for number, values in enumerate(sheet.iter_rows(first, values_only=True), first):
        if any(cells := ["" if one is None else _stripped(columns.text(one)) for one in values]):
            yield number, cells


def _parquet(path: Path, options: DataOptions) -> Table:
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
