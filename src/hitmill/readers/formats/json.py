"""JSON (columns, or a list of rows) and JSON Lines."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.json
from pydantic_core import from_json

from hitmill.readers.files import File, ReadRequest, read_each_file
from hitmill.readers.formats.text_stream import TextStream
from hitmill.readers.memory import convert_rows, make_row_fields, open_memory
from hitmill.readers.source import Block, Fields, Source
from hitmill.schemas.errors import InputError

HEAD_BYTES = 2**16
LIST_CHUNK_BYTES = 2**18
"""Arrow parses a document of at most 1 MiB."""
LINES_CHUNK_BYTES = 2**23
"""Enough for Arrow to parse on several threads."""
MAX_NESTING = 200
"""The limit of pydantic's parser."""
MEMORY_PER_BYTE = 20
"""The memory that one byte of JSON can take as Python objects."""

type Rows = list[Any] | pa.Table

_NULL_ROW = re.compile(rb"^\s*null|[\r\n][ \t]*null")
_ARROW_TYPES = {"integer": pa.int64(), "float": pa.float64(), "text": pa.string()}


def _read_file(file: File, request: ReadRequest, is_lines: bool) -> Iterator[Source]:
    def read_blocks(names: Sequence[str], batch_rows: int | None) -> Iterator[Block]:
        for rows in chain([first_rows], chunks):
            columns = convert_rows(rows, names) if isinstance(rows, list) else {n: rows[n] for n in names}
            yield Block(columns, stream.progress)

    with TextStream(file) as stream:
        parser = _RowParser(file)
        head = stream.read(HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
        if b"\n" not in head and not head.startswith(b"["):
            head += stream.read(64 * LIST_CHUNK_BYTES)  # One line may hold a whole event.
        chunks: Iterator[Rows]
        if head.startswith(b"["):
            chunks = _parse_list_chunks(parser, stream, head)
        elif is_lines or _starts_with_row_line(head):
            end = head.rfind(b"\n") + 1
            texts = chain([head[:end]], stream.read_line_chunks(head[end:], LINES_CHUNK_BYTES))
            chunks = map(parser.parse_lines, filter(None, texts))
        else:
            yield open_memory(_extract_table(_parse_document(file, head + stream.read())))
            return
        first_rows: Rows = next(filter(len, chunks), [])
        yield Source(parser.fields, read_blocks)


read_json = read_each_file(partial(_read_file, is_lines=False))
read_json_lines = read_each_file(partial(_read_file, is_lines=True))


class _RowParser:
    """Parses chunks of rows. The first chunk gives the schema, with which Arrow parses the others."""

    def __init__(self, file: File) -> None:
        self._file, self._row_count = file, 0
        self._schema: pa.Schema | None = None
        self.fields: Fields = ()

    def parse_list(self, text: bytes) -> Rows:
        if self._schema and len(text) < 4 * LIST_CHUNK_BYTES:
            schema = pa.schema([("rows", pa.list_(pa.struct(self._schema)))])
            table = _parse_with_arrow(b'{"rows":%b}' % text, schema, is_one_document=True)
            if table and len(table) == 1 and not (rows := table["rows"][0].values).null_count:
                self._row_count += len(rows)
                return pa.Table.from_struct_array(rows)
        return self._parse_objects(text)

    def parse_lines(self, text: bytes) -> Rows:
        # Arrow's releases differ in how they read a row that is null.
        has_null_row = b"null" in text and _NULL_ROW.search(text)
        if self._schema and not has_null_row and (table := _parse_with_arrow(text, self._schema, False)):
            self._row_count += len(table)
            return table
        lines = list(filter(bytes.strip, text.splitlines()))
        try:
            return self._parse_objects(b"[%b]" % b",".join(lines))
        except InputError:
            raise
        except ValueError:
            for index, line in enumerate(lines, self._row_count):
                try:
                    from_json(line)
                except ValueError as error:
                    raise InputError(f"row {index} is not JSON ({error}); it may be truncated") from None
            raise

    def _parse_objects(self, text: bytes) -> list[Any]:
        rows: list[Any] = _parse_document(self._file, text)
        if set(map(type, rows)) - {dict}:
            index = next(
                index for index, row in enumerate(rows, self._row_count) if not isinstance(row, dict)
            )
            raise InputError(f'row {index} is not an object; write each row as in {{"x": 1, "y": 2}}')
        if not self._row_count:
            self.fields = make_row_fields(rows)
            if self.fields and all(
                field.kind in _ARROW_TYPES and not field.is_jagged for field in self.fields
            ):
                self._schema = pa.schema([(field.name, _ARROW_TYPES[field.kind]) for field in self.fields])
        elif new_keys := set().union(*rows) - {field.name for field in self.fields}:
            key = min(new_keys)
            index = next(index for index, row in enumerate(rows, self._row_count) if key in row)
            raise InputError(f"{key!r:.60} first appears in row {index}; give all rows the same keys")
        self._row_count += len(rows)
        return rows


def _parse_with_arrow(text: bytes, schema: pa.Schema, is_one_document: bool) -> pa.Table | None:
    """Return the rows of ``text``, or None unless they have exactly the columns and types of ``schema``."""
    strict = pyarrow.json.ParseOptions(
        schema, newlines_in_values=is_one_document, unexpected_field_behavior="error"
    )
    options = pyarrow.json.ReadOptions(False, len(text) + 100) if is_one_document else None
    with suppress(pa.ArrowInvalid):
        return pyarrow.json.read_json(pa.BufferReader(text), options, strict)
    return None


def _parse_document(file: File, text: bytes) -> Any:
    file.check_unpacked_size(MEMORY_PER_BYTE * len(text))
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InputError(
                f"the JSON is nested more than {MAX_NESTING} deep; send columns or rows"
            ) from None
        raise


def _starts_with_row_line(head: bytes) -> bool:
    line, _, rest = head.partition(b"\n")
    try:
        return bool(rest.strip()) and isinstance(from_json(line), dict)
    except ValueError:
        return False


def _parse_list_chunks(parser: _RowParser, stream: TextStream, text: bytes) -> Iterator[Rows]:
    """Parse a list of rows in chunks that end at ``},``, because as objects it takes ten times its size.

    A chunk that ends inside a row or a string does not parse, and the rest is then parsed at once. Arrow
    cannot split a list itself, and ijson takes 3.3 times as long (1.49 s against 0.45 s for 500,000 rows).
    """
    while (data := stream.read(LIST_CHUNK_BYTES)) and (end := text.rfind(b"},") + 1):
        try:
            rows = parser.parse_list(text[:end] + b"]")
        except InputError:
            raise
        except ValueError:
            break
        yield rows
        text = b"[" + text[end + 1 :] + data
    yield parser.parse_list(text + data + stream.read())


def _extract_table(document: Any) -> Any:
    """Return the columns or rows of a JSON object, which may have one of the forms that pandas writes."""
    if not isinstance(document, dict):
        raise InputError('the JSON is neither columns, as in {"x": [1], "y": [2]}, nor a list of rows')
    values = list(document.values())
    if {"columns", "data"} <= document.keys():
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    if {"schema", "data"} <= document.keys():
        return document["data"]
    if len(values) == 1 and isinstance(values[0], list) and all(isinstance(row, dict) for row in values[0]):
        return values[0]
    if values and all(isinstance(column, dict) for column in values):
        if any(column.keys() != values[0].keys() for column in values):
            raise InputError("the columns are objects with different keys; give each a value for every row")
        return {name: [column[key] for key in values[0]] for name, column in document.items()}
    if values and not any(isinstance(value, list) for value in values):
        return [document]
    return document
