"""Text tables, as people, spreadsheets, pandas and NumPy save them."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv

from hitmill.arrays import Array, ArrowColumn, ColumnLocation, has_words, parse_numbers, to_array, to_arrow
from hitmill.readers.files import File, ReadRequest, read_each_file
from hitmill.readers.formats.csv_dialect import COMMENT, SPACES, Dialect, detect_dialect
from hitmill.readers.formats.text_stream import TextStream
from hitmill.readers.source import Block, Source
from hitmill.schemas.errors import InputError

HEAD_BYTES = 2**18
CHUNK_BYTES = 2**25
BYTES_PER_ROW = 16
ARROW_BLOCK_BYTES = 2**20
"""The size of one thread's work in Arrow's parser."""

_NO_DATA_LINE = re.compile(rf'^(?:[ \t]*{COMMENT}.*|[ \t,;|"\x1a]*)(?:\n|\Z)'.encode(), re.MULTILINE)
_COMMENT_LINE = re.compile(rf"(?<![^\r\n])[ \t]*{COMMENT}[^\r\n]*".encode())
_DATA_BYTE = re.compile(rb'[^\s,;|"\x1a]')


@read_each_file
def read_csv(file: File, request: ReadRequest) -> Iterator[Source]:
    """Yield the table in a delimited text file."""
    with TextStream(file) as stream:
        head = stream.read(HEAD_BYTES)
        if b"\0" in head[:4096]:
            raise InputError("the file is neither text nor of a format with a known signature")
        dialect = detect_dialect(head, request.has_required_columns)
        yield create_text_source(stream, head, dialect, request.settings.decimal)


def create_text_source(stream: TextStream, head: bytes, dialect: Dialect, decimal: str | None) -> Source:
    """Create the source of the rows in ``head`` and the rest of ``stream``, with the mark ``decimal``."""

    def read_blocks(names: Sequence[str], batch_rows: int | None) -> Iterator[Block]:
        parser = _ChunkParser(dialect, names, decimal)
        chunk_bytes = min(batch_rows * BYTES_PER_ROW, CHUNK_BYTES) if batch_rows else CHUNK_BYTES
        for text in stream.read_line_chunks(head[dialect.start :], chunk_bytes, _has_open_quote):
            yield Block(parser.parse_chunk(text), stream.progress, False, parser.has_comment_between_rows)

    return Source(dialect.fields, read_blocks, is_text=True)


def _has_open_quote(text: bytes) -> bool:
    return b'"' in text and (_strip_comments(text) if b"#" in text else text).count(b'"') % 2 == 1


class _ChunkParser:
    """Parses the chunks of one file. Clean text takes one pass of Arrow's parser, and other text more."""

    def __init__(self, dialect: Dialect, names: Sequence[str], decimal: str | None) -> None:
        self._delimiter, self._decimal, self._row_count = dialect.delimiter, decimal, 0
        all_names = [field.name for field in dialect.fields]
        self._width, self._kinds = len(all_names), {field.name: field.kind for field in dialect.fields}
        self._positions = {name: str(all_names.index(name)) for name in names}
        self._text_names: set[str] = set()
        """Columns with a cell that is not a number. They stay text, so that the id "01" never becomes 1."""
        self._has_comment_after_row = self.has_comment_between_rows = False

    def parse_chunk(self, text: bytes) -> dict[str, ArrowColumn]:
        if not self.has_comment_between_rows and (b"#" in text or self._has_comment_after_row):
            self._find_comment_between_rows(text)
        if b"#" in text:
            text = _strip_comments(text)
        if _has_open_quote(text):
            raise InputError(
                f'a quotation mark (") after row {self._row_count} is never closed; remove or close it'
            )
        delimiter = self._delimiter
        if delimiter == SPACES and b" " not in text:
            delimiter = "\t"
        elif delimiter == SPACES:
            text = _collapse_spaces(text)
        try:
            table = self._read_table(text, delimiter)
            columns = {name: self._accept_inferred(name, table[key]) for name, key in self._positions.items()}
        except pa.ArrowInvalid:
            columns = dict.fromkeys(self._positions)
        if any(values is None for values in columns.values()):
            text = _strip_comments(text)
            table = self._read_strings(_collapse_spaces(text) if self._delimiter == SPACES else text)
            columns = self._parse_strings({name: table[key] for name, key in self._positions.items()})
        self._row_count += len(table)
        return columns

    def _find_comment_between_rows(self, text: bytes) -> None:
        position, has_row = 0, self._row_count > 0
        if not self._has_comment_after_row:
            for comment in _COMMENT_LINE.finditer(text):
                has_row = has_row or bool(_DATA_BYTE.search(text, position, comment.start()))
                position = comment.end()
                if has_row:
                    self._has_comment_after_row = True
                    break
        if self._has_comment_after_row:
            self.has_comment_between_rows = bool(_DATA_BYTE.search(_strip_comments(text[position:])))

    def _read_table(self, text: bytes, delimiter: str, on_invalid_row: object = None) -> pa.Table:
        """Parse the requested columns into inferred types, or with ``on_invalid_row`` into strings."""
        string_names = self._positions if on_invalid_row else self._text_names
        use_threads = not on_invalid_row and len(text) > ARROW_BLOCK_BYTES
        return pyarrow.csv.read_csv(
            pa.BufferReader(text or b"\n"),
            pyarrow.csv.ReadOptions(column_names=list(map(str, range(self._width))), use_threads=use_threads),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=b'"' in text, invalid_row_handler=on_invalid_row
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=list(self._positions.values()),
                column_types={self._positions[name]: pa.string() for name in string_names} or None,
                decimal_point=self._decimal or ".",
            ),
        )

    def _accept_inferred(self, name: str, values: pa.ChunkedArray) -> ArrowColumn | None:
        """Return ``values`` if Arrow's reading of them is unambiguous, else None."""
        if not len(values):
            return pa.nulls(0, pa.int64())
        if name in self._text_names or (values.type == pa.int64() and not values.null_count):
            return values
        if values.null_count or values.type != pa.float64() or (self._delimiter == ";" and not self._decimal):
            return None
        floats = to_array(values, "number", ColumnLocation(name))
        return None if np.abs(floats).max() >= 2**53 else _narrow_to_integers(floats)

    def _read_strings(self, text: bytes) -> pa.Table:
        invalid_rows = []

        def on_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            invalid_rows.append(row)
            return "error"

        try:
            return self._read_table(text.decode(errors="replace").encode(), self._delimiter, on_invalid_row)
        except pa.ArrowInvalid:
            if not invalid_rows:
                raise
        row = invalid_rows[0]
        hint = " (a decimal comma needs another delimiter)" if self._delimiter == "," else ""
        remedy = f"remove the extra ones{hint}" if row.actual_columns > self._width else "it may be truncated"
        raise InputError(
            f"row {self._row_count + row.number - 1} ({row.text!r:.80}) has {row.actual_columns} cells, "
            f"but the header has {self._width}; {remedy}"
        )

    def _parse_strings(self, columns: dict[str, ArrowColumn]) -> dict[str, ArrowColumn]:
        """Parse numbers. Other columns stay text, which is refused where a number is required."""
        from hitmill.readers.formats.csv_numbers import detect_decimal_mark, normalize_decimals

        numeric = {name: text for name, text in columns.items() if name not in self._text_names}
        self._decimal = self._decimal or detect_decimal_mark(numeric, self._delimiter, self._row_count)
        for name, text in numeric.items():
            location = ColumnLocation(name)
            columns[name] = normalized = normalize_decimals(text, self._decimal or ".")
            try:
                columns[name] = _narrow_to_integers(
                    to_array(parse_numbers(normalized, location), "number", location)
                )
            except InputError:
                if has_words(normalized):
                    self._text_names.add(name)
                    columns[name] = text if self._kinds[name] == "text" else normalized
        return columns


def _narrow_to_integers(values: Array) -> pa.Array:
    """Text states no types, so ``3.0`` is 3."""
    if values.dtype.kind == "f":
        for sample in (values[:100], values):
            if not ((np.rint(sample) == sample) & (np.abs(sample) < 2**53)).all():
                return to_arrow(values)
        values = values.astype(np.int64)
    return to_arrow(values)


def _strip_comments(text: bytes) -> bytes:
    """Remove comment lines, and rows in which every cell is empty."""
    return _NO_DATA_LINE.sub(b"", text.replace(b"\r", b"\n"))


def _collapse_spaces(text: bytes) -> bytes:
    """Leave one space between cells, and none at either end of a line."""
    characters = np.frombuffer(b"\n%b\n" % text.replace(b"\t", b" "), np.uint8)
    for current, neighbour in ((slice(1, None), slice(None, -1)), (slice(None, -1), slice(1, None))):
        is_redundant = (characters[current] == ord(" ")) & (characters[neighbour] <= ord(" "))
        characters = characters[current][~is_redundant] if is_redundant.any() else characters[current]
    return characters.tobytes()
