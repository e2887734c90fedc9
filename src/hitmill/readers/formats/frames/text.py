"""Frames as text: dense matrices, or sparse ``x y value`` lines with a ``#`` line after each frame."""

import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hitmill.readers.files import File, ReadRequest
from hitmill.readers.formats.csv_dialect import COMMENT
from hitmill.readers.formats.frames.images import FRAME_FIELDS, FrameCounter, make_frame_block
from hitmill.readers.formats.frames.tokens import NumberParser, Tokens, match_strings, read_text_chunks
from hitmill.readers.source import Block, Field, Fields, Kind, Source
from hitmill.schemas.errors import InputError

SPARSE_WIDTH = 3
MAX_PREAMBLE_LINES = 500
SPREADSHEET_ERROR = r"^#(N/A|[A-Z/0]+[!?])"
"""A cell such as ``#DIV/0!`` is a damaged value, not the end of a frame."""
_NUMBER = re.compile(r"[+-]?(?:[\d.,]+(?:e[+-]?\d+)?|nan|inf)", re.IGNORECASE)


class _Layout(NamedTuple):
    """What the first lines of a file show."""

    delimiter: str = " "
    width: int = SPARSE_WIDTH
    header: Fields = ()
    """The names of a sparse table's columns, if it has a header."""
    header_line: int = -1
    """This line and all before it are skipped."""


def create_text_frames_source(file: File, request: ReadRequest, counter: FrameCounter) -> Source:
    """Return the hits of the frames in the text ``file``.

    Raises:
        InputError: The lines differ in length, a value is not a number, or a dense frame is incomplete.
    """
    layout = _detect_layout(file, request)
    parser = NumberParser(layout.delimiter, request.settings.decimal)
    chunks = _read_rows(file, layout)
    if layout.header or layout.width == SPARSE_WIDTH:
        fields = layout.header or FRAME_FIELDS[1:]
        return Source(
            (FRAME_FIELDS[0], *fields), lambda names, _: _read_sparse(chunks, fields, names, parser, counter)
        )
    if layout.width < SPARSE_WIDTH:
        raise InputError(
            f"a line has {layout.width} values; expected x, y and value, or one row of a dense frame. "
            "A sparse frame with pixel indices does not state the sensor's width: save it with x and y."
        )
    return Source(FRAME_FIELDS, lambda names, _: _read_dense(chunks, layout.width, parser, counter))


def _split_line(line: str) -> tuple[str, list[str]]:
    """Return the delimiter of ``line`` and its cells. A comma between spaced values is a decimal mark."""
    is_spaced = re.search(r"[^\s,]\s+[^\s,\[(]", line)
    delimiter = ";" if ";" in line else "\t" if "\t" in line else " " if is_spaced else ","
    if delimiter == " " or (
        delimiter == "\t" and re.search(r"\d +\d", line)
    ):  # Tabs and spaces can be mixed.
        cells = re.findall(r"\S+(?: [\[(][^\s\])]*[\])])?", line)
    else:
        cells = line.rstrip(delimiter).split(delimiter)
    return delimiter, [cell.strip(' "') for cell in cells]


def _iterate_lines(file: File) -> Generator[str]:
    with closing(read_text_chunks(file)) as chunks:
        for text, _ in chunks:
            yield from (
                match[0].decode(errors="replace").strip() for match in re.finditer(rb"[^\n]*\n", text)
            )


def _detect_layout(file: File, request: ReadRequest) -> _Layout:
    """Find the first row of numbers, and a header among the title lines and comments above it."""
    preamble: deque[tuple[int, str]] = deque(maxlen=MAX_PREAMBLE_LINES)
    with closing(_iterate_lines(file)) as lines:
        for index, line in enumerate(lines):
            delimiter, cells = _split_line(line)
            is_number = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
            if not re.match(COMMENT, line) and 2 * sum(is_number) >= max(sum(map(bool, cells)), 1):
                break
            if line.strip('#,;" \t'):
                preamble.append((index, line))
            if len(preamble) == MAX_PREAMBLE_LINES and not line.startswith("#"):
                raise InputError(f"expected frames, but the first {index + 1} lines have no row of numbers")
        else:
            return _detect_empty_layout(preamble, request)
    titles = [index for index, line in preamble if not line.startswith("#")]
    # NumPy saves a header as a comment. A row of units can follow a header.
    headers = [(index, _split_line(line.lstrip("# "))[1]) for index, line in reversed(preamble)]
    kinds: list[Kind] = ["integer" if flag else "text" for flag in is_number]
    candidates = [
        (index, tuple(map(Field, names, kinds))) for index, names in headers if len(names) == len(cells)
    ]
    matches = [candidate for candidate in candidates if request.has_required_columns(candidate[1])]
    for index, fields in matches or [candidate for candidate in candidates if candidate[0] in titles]:
        if len({"event", *(field.name for field in fields)}) <= len(fields):
            raise InputError(
                f"the header in line {index + 1} repeats a name, or has 'event', which is the frame"
            )
        return _Layout(delimiter, len(cells), fields, max([index, *titles]))
    return _Layout(delimiter, len(cells), header_line=max(titles, default=-1))


def _detect_empty_layout(lines: Iterable[tuple[int, str]], request: ReadRequest) -> _Layout:
    """Return the layout of a file without numbers. It may have only comments and a header."""
    header_line = -1
    for index, line in lines:
        if not re.match(COMMENT, line):
            if not request.has_required_columns(
                tuple(Field(name, "integer") for name in _split_line(line)[1])
            ):
                raise InputError(
                    f"expected frames, but found no row of numbers; line {index + 1} is {line[:60]!r}"
                )
            header_line = index
    return _Layout(header_line=header_line)


class _Rows(NamedTuple):
    """The lines of one chunk."""

    tokens: Tokens
    is_row: NDArray[np.bool_]
    is_frame_end: NDArray[np.bool_]
    progress: float


def _read_rows(file: File, layout: _Layout) -> Iterator[_Rows]:
    first_line = 0
    for text, progress in read_text_chunks(file):
        tokens = Tokens(text, f'"{layout.delimiter}'.strip().encode(), first_line)
        lengths, is_frame_end = tokens.line_lengths, tokens.mark_lines("#")
        first_tokens = tokens.get_strings(tokens.line_offsets[:-1][is_frame_end])
        is_frame_end[is_frame_end] = ~match_strings(first_tokens, SPREADSHEET_ERROR)
        is_row = (lengths > 0) & ~is_frame_end
        preamble = slice(max(layout.header_line + 1 - first_line, 0))
        is_row[preamble] = is_frame_end[preamble] = False
        if len(invalid := np.flatnonzero(is_row & (lengths != layout.width))):
            tokens.raise_error(invalid[0], f"expected {layout.width} values, found {lengths[invalid[0]]}")
        yield _Rows(tokens, is_row, is_frame_end, progress)
        first_line += len(lengths)


def _read_sparse(
    chunks: Iterator[_Rows], fields: Fields, names: Sequence[str], parser: NumberParser, counter: FrameCounter
) -> Iterator[Block]:
    last_event = -1
    for tokens, is_row, is_frame_end, progress in chunks:
        events = counter.count + np.cumsum(is_frame_end)[is_row]
        offsets = tokens.line_offsets[:-1][is_row]
        columns = {
            field.name: tokens.get_strings(offsets + index).cast(pa.large_string())
            if field.kind == "text"
            else parser.parse_tokens(tokens, offsets + index, field.name)
            for index, field in enumerate(fields)
            if field.name in names
        }
        yield Block({"event": events, **columns}, progress)
        counter.count += int(np.count_nonzero(is_frame_end))
        last_event = int(events.max(initial=last_event))
    counter.count = max(counter.count, last_event + 1)


def _read_dense(
    chunks: Iterator[_Rows], width: int, parser: NumberParser, counter: FrameCounter
) -> Iterator[Block]:
    row_count = 0
    for tokens, is_row, is_frame_end, progress in chunks:
        # For each line, the number of rows up to and including it.
        row_totals = row_count + np.cumsum(is_row)
        if len(invalid := np.flatnonzero(is_frame_end & (row_totals % width != 0))):
            tokens.raise_error(invalid[0], _describe_partial_frame(row_totals[invalid[0]], width))
        # Most values are the single character 0, and need no parsing.
        indices = np.flatnonzero(
            (tokens.stops - tokens.starts > 1) | (tokens.characters[tokens.starts] != ord("0"))
        )
        lines = np.searchsorted(tokens.line_offsets, indices, "right") - 1
        indices, lines = indices[is_row[lines]], lines[is_row[lines]]
        values = parser.parse_tokens(tokens, indices, "value")
        pixels = (row_totals[lines] - 1) * width + indices - tokens.line_offsets[lines]
        is_hit = values > 0
        yield make_frame_block(pixels[is_hit], values[is_hit], (width, width), counter.count, progress)
        row_count = int(row_totals[-1])
    if row_count % width:
        raise InputError(_describe_partial_frame(row_count, width))
    counter.count += row_count // width


def _describe_partial_frame(row_count: int, width: int) -> str:
    return (
        f"a frame of {width} columns ends after {row_count % width} rows. The file is truncated, or its "
        "frames are not square; save such frames as .npy or TIFF."
    )
