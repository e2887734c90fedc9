"""CSV, JSON and JSON Lines. A float is written with the shortest digits that read back to the same value."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hitmill.writers.base import Header
from hitmill.writers.columns import is_text

JSON_BATCH_ROWS = 2**16
MAX_HEADER_BYTES = 2**16
FORMULA_PATTERN = r"^([=+\-@\t\r])"
"""A spreadsheet evaluates a cell that starts with one of these characters."""


class CsvWriter:
    """Separates values with tabs for the extension ``tsv``, and otherwise with commas."""

    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, extension: str) -> None:
        delimiter = "\t" if extension == "tsv" else ","
        self._sink = sink
        self._options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter, batch_size=8192)
        sink.write((delimiter.join(map(_quote_column_name, schema.names)) + "\n").encode())

    @staticmethod
    def read_header(path: Path) -> Header:
        text = _read_text_prefix(path)
        return Header(tuple(re.split("[,\t]", text.partition("\n")[0])) if text else ())

    def write(self, table: pa.Table) -> None:
        columns = [_escape_formulas(column) for column in table.columns]
        pyarrow.csv.write_csv(pa.Table.from_arrays(columns, table.column_names), self._sink, self._options)

    def close(self) -> None:
        pass


class JsonLinesWriter:
    """Writes one object for each row, on its own line."""

    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, extension: str) -> None:
        self._sink = sink

    @staticmethod
    def read_header(path: Path) -> Header:
        text = _read_text_prefix(path)
        if text in ("", "[]\n"):
            return Header(())
        first_row, _ = json.JSONDecoder().raw_decode(text.removeprefix("[\n"))
        return Header(tuple(first_row.keys()) or ("",))

    def write(self, table: pa.Table) -> None:
        for batch in filter(len, table.to_batches(JSON_BATCH_ROWS)):
            self._write_rows(batch)

    def close(self) -> None:
        pass

    def _write_rows(self, batch: pa.RecordBatch) -> None:
        self._sink.write(_encode_rows(batch, "{", "}\n"))


class JsonWriter(JsonLinesWriter):
    """Writes an array with one object for each row."""

    _is_empty = True

    def close(self) -> None:
        self._sink.write(b"[]\n" if self._is_empty else b"\n]\n")

    def _write_rows(self, batch: pa.RecordBatch) -> None:
        text = _encode_rows(batch, ",\n{", "}")
        if self._is_empty:
            self._sink.write(b"[")
            text, self._is_empty = text[1:], False
        self._sink.write(text)


def _read_text_prefix(path: Path) -> str:
    with pa.input_stream(str(path), "gzip" if path.suffix.lower() == ".gz" else None) as stream:
        return str(stream.read(MAX_HEADER_BYTES), "utf-8", "replace")


def _quote_column_name(name: str) -> str:
    if name.isidentifier():
        return name
    return '"' + re.sub(FORMULA_PATTERN, r"'\1", name).replace('"', '""') + '"'


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if is_text(column.type) or column.type in (pa.binary(), pa.large_binary()):
        return pc.replace_substring_regex(column.cast(pa.large_string()), FORMULA_PATTERN, r"'\1")
    return column


def _encode_rows(batch: pa.RecordBatch, row_prefix: str, row_suffix: str) -> pa.Buffer:
    fragments: list[pa.Scalar | pa.Array] = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        separator = "," if fragments else row_prefix
        fragments += [_create_scalar(f"{separator}{json.dumps(name)}:"), _encode_values(column)]
    rows = pc.binary_join_element_wise(
        *fragments,
        _create_scalar(row_suffix),
        _create_scalar(""),
        null_handling="replace",
        null_replacement="null",
    )
    _, offsets, text = rows.buffers()
    return text[: np.frombuffer(offsets, np.int32)[len(rows)]]


def _create_scalar(text: str) -> pa.Scalar:
    """Create a string scalar. ``pa.scalar`` imports pandas, which takes 0.3 s."""
    buffers = pa.py_buffer(np.array([0, len(text)], np.int32)), pa.py_buffer(text.encode("ascii"))
    return pa.StringArray.from_buffers(1, *buffers)[0]


def _encode_values(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        is_finite = pc.is_finite(column)
        if is_finite.false_count:  # JSON has no NaN.
            column = pc.if_else(is_finite, column, pa.nulls(len(column), column.type))
    elif is_text(column.type):  # Ids repeat, so each distinct value is encoded once.
        codes = column.cast(pa.large_string()).dictionary_encode()
        return pa.array(map(json.dumps, codes.dictionary.to_pylist()), pa.string()).take(codes.indices)
    elif not pa.types.is_integer(column.type) and not pa.types.is_boolean(column.type):
        return pa.array([json.dumps(value, default=str) for value in column.to_pylist()])
    return column.cast(pa.string())
