"""Detects the header, the delimiter and the column types of a text table from its first lines."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, zip_longest
from typing import NamedTuple

from hitmill.readers.source import MAX_COLUMNS, Field, Fields, Kind, make_default_names
from hitmill.readers.time_units import TIME_UNIT
from hitmill.schemas.errors import InputError

SPACES = " "
"""As a delimiter, any sequence of spaces and tabs."""
DELIMITERS = ("\t", ";", ",", "|", SPACES)
MAX_LINES_ABOVE_HEADER = 500
SAMPLE_ROWS = 100
COMMENT = r"#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])"
"""A spreadsheet's error values, such as #REF! and ####, do not start a comment."""

_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_NUMBER = re.compile(r"[+-]?(?:(?:\d[\d.,\u00a0\u202f]*|[.,]\d+)(?:e[+-]?\d+)?|nan|inf)", re.IGNORECASE)
_SPACED_CELL = re.compile(r'"([^"]*)"|([^ \t]+(?: [\[(][^\s\])]*[\])])?)')  # "time [ns]" is one cell.
_NO_DATA_LINE = re.compile(rf'\s*{COMMENT}|[\s,;|"]*$')
_UNIT = re.compile(
    rf"\[.*\]|\(.*\)|[-#]?|px|pix(els?)?|adcs?|adu|tot|counts?|k?e-?|[km]?ev|[nuµm]?m|{TIME_UNIT}|ticks?|a\.u\."
    r"|id|units?",
    re.IGNORECASE,
)
_TYPE_NAMES = {"integer": "int64", "float": "float64", "fraction": "float64", "text": "string"}


@dataclass(frozen=True)
class Dialect:
    """How to read a text table."""

    fields: Fields
    delimiter: str
    start: int
    """The byte offset of the first row."""


class _HeaderRank(NamedTuple):
    """How well a line serves as the header. The earlier members decide."""

    has_columns_and_width: bool = False
    has_columns: bool = False
    """It has the required columns."""
    is_above_numbers: bool = False
    """The next row has as many cells, and some are numbers."""
    number_count: int = -1


def detect_dialect(head: bytes, has_required_columns: Callable[[Fields], bool]) -> Dialect:
    """Detect the dialect of a file that starts with ``head``. Title lines can resemble a header.

    A file that has only numbers gets the default column names.

    Raises:
        InputError: No line is a header or a row of numbers.
    """
    raw_lines = [line[0] for line in islice(_LINE.finditer(head), MAX_LINES_ABOVE_HEADER + SAMPLE_ROWS)]
    lines = [line.decode(errors="replace").rstrip("\r\n").removeprefix("\ufeff") for line in raw_lines]
    data_indices = [index for index, line in enumerate(lines) if not _NO_DATA_LINE.match(line)]
    best, header = _HeaderRank(), None
    for index, line in enumerate(lines[:MAX_LINES_ABOVE_HEADER]):
        next_row = next((lines[later] for later in data_indices if later > index), None)
        for names, delimiter, has_width, number_count in _list_header_readings(line, next_row):
            has_columns = has_required_columns(tuple(Field(name, "integer") for name in names))
            rank = _HeaderRank(
                has_columns and has_width, has_columns, has_width and number_count > 0, number_count
            )
            if rank > best:
                best, header = rank, (index, names, delimiter)
            if has_columns and has_width and number_count == len(names) > 1:
                break
        if best.has_columns and best.is_above_numbers:
            break
    # Under a title, a row such as 0,0,1 can pass for one number.
    is_header_plausible = best.is_above_numbers and header is not None and len(header[1]) > 1
    if not best.has_columns and not is_header_plausible and data_indices:
        first_row = lines[data_indices[0]]
        if numeric_delimiter := _find_numeric_delimiter(first_row):
            names = make_default_names(len(_split_cells(first_row, numeric_delimiter)))
            header = data_indices[0] - 1, names, numeric_delimiter
    if header is None:
        raise InputError("no line names the columns; start the file with a header such as x,y,charge")
    index, names, delimiter = header
    row_indices = [later for later in data_indices if later > index]
    units: list[str] = []
    if row_indices and all(map(_UNIT.fullmatch, cells := _split_cells(lines[row_indices[0]], delimiter))):
        index, units = row_indices.pop(0), [cell.strip("[]()-# ") for cell in cells]
    rows = [_split_cells(lines[later], delimiter) for later in row_indices[:SAMPLE_ROWS]]
    kinds = map(_detect_kind, map(set, zip_longest([""] * len(names), *rows, fillvalue="")))
    fields = tuple(
        Field(name, kind, _TYPE_NAMES[kind], unit=unit)
        for name, kind, unit in zip(names, kinds, units + [""] * len(names), strict=False)
    )
    return Dialect(fields, delimiter, sum(map(len, raw_lines[: index + 1])))


def _list_header_readings(line: str, next_row: str | None) -> Iterator[tuple[list[str], str, bool, int]]:
    """Yield each way to read ``line`` as the header. NumPy may delimit a header unlike its rows.

    Yields:
        The names, the rows' delimiter, whether ``next_row`` has as many cells, and how many are numbers.
    """
    for header_delimiter in () if _find_numeric_delimiter(line) else DELIMITERS:
        names = _split_cells(
            line.lstrip("#% ") if line.lstrip().startswith(("#", "%")) else line, header_delimiter
        )
        if not any(names) or len(names) > MAX_COLUMNS or 2 * _count_numbers(names) >= sum(map(bool, names)):
            continue
        yield names, header_delimiter, next_row is None, len(names) if next_row is None else 0
        if next_row is None:
            continue
        for delimiter in dict.fromkeys((header_delimiter, *DELIMITERS)):
            cells, number_count = _split_row(next_row, delimiter)
            if len(cells) == len(names) + 1 and not cells[-1]:
                yield [*names, ""], delimiter, True, number_count
            elif len(cells) == len(names) + 1 and next_row.startswith('"1"'):  # R's row names
                yield ["", *names], delimiter, True, number_count
            elif len(cells) <= len(names) and not any(names[len(cells) :]):
                yield names[: len(cells)], delimiter, True, number_count


@lru_cache(len(DELIMITERS))  # Every comment above a row is tried against that row.
def _split_row(line: str, delimiter: str) -> tuple[list[str], int]:
    cells = _split_cells(line, delimiter)
    return cells, _count_numbers(cells)


def _find_numeric_delimiter(line: str) -> str | None:
    """Return the delimiter that splits ``line`` into several numbers and nothing else, or None."""
    for delimiter in DELIMITERS:
        cells = _split_cells(line, delimiter)
        if len(cells) > 1 and all(map(_NUMBER.fullmatch, cells)):
            return delimiter
    return None


def _split_cells(line: str, delimiter: str) -> list[str]:
    line = line[: 2**16]
    if delimiter == SPACES:
        return [quoted or bare for quoted, bare in _SPACED_CELL.findall(line)]
    if '"' in line:
        return list(map(str.strip, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))
    return list(map(str.strip, line.split(delimiter)))


def _count_numbers(cells: list[str]) -> int:
    return sum(1 for cell in cells if _NUMBER.fullmatch(cell))


def _detect_kind(cells: set[str]) -> Kind:
    """A column that mixes numbers with other text is a ``float`` column, which could fill any role."""
    cells -= {"", "NA", "nan", "NaN", "null"}
    if "".join(cells).isdecimal():
        return "integer"
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return "float" if any(map(_NUMBER.fullmatch, cells)) else "text"
    if all(map(float.is_integer, numbers)):
        return "integer" if numbers else "float"
    # A mark before three digits may be a thousands separator.
    is_certain = any(
        cell[-4:-3] not in ",." or cell.lstrip("+-")[0] == "0" for cell in cells if _is_fraction(cell)
    )
    return "fraction" if is_certain else "float"


def _is_fraction(cell: str) -> bool:
    return 0 < float(cell.replace(",", ".")) % 1 < 1
