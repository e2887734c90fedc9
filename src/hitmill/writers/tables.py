"""Writes tables with the writers of the format registry."""

import gzip
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pyarrow as pa

from hitmill.schemas.errors import InputError
from hitmill.schemas.formats import FORMATS, Format, get_format, get_format_by_path
from hitmill.writers.atomic_file import FilePath, atomic_write
from hitmill.writers.base import TableWriter

ROWS_PER_CHUNK = 2**18
STREAM_EXTENSION = "arrows"
"""Selects the variant of a format that needs no footer, where there is one."""

load_writer_class = cache(resolve_name)


def write_table(table: pa.Table, path: FilePath) -> None:
    """Write ``table`` to ``path``, as ``write_tables`` does."""
    write_tables({Path(path): table})


def write_tables(tables: Mapping[Path, pa.Table]) -> None:
    """Write each table to its path, as ``open_table_writers`` does."""
    with open_table_writers({path: table.schema for path, table in tables.items()}) as writers:
        for path, table in tables.items():
            writers[path].write(table)


@contextmanager
def open_table_writers(schemas: Mapping[Path, pa.Schema]) -> Iterator[dict[Path, TableWriter]]:
    """Open a writer for each path, in the format of its extension.

    The files appear, and replace any existing ones, only after every writer has closed without an error.

    Args:
        schemas: The schema of the table at each path.

    Raises:
        InputError: A path has no writable format or no directory, or the format cannot hold a column.
        HitmillError: Writing failed, as on a full disk.
    """
    with ExitStack() as stack:
        temporary_paths = {path: stack.enter_context(atomic_write(path)) for path in schemas}
        yield {path: _open_writer(stack, path, temporary_paths[path], schemas[path]) for path in schemas}


def encode_table(table: pa.Table, format: str) -> Iterator[bytes]:
    """Encode ``table`` lazily, one chunk of bytes for every ``ROWS_PER_CHUNK`` rows.

    Args:
        table: The rows to encode.
        format: The name of a streamable format. Arrow is encoded as an IPC stream.

    Raises:
        InputError: The format is unknown or not streamable.
    """
    file_format = get_format(format)
    if not file_format.is_streamable:
        names = ", ".join(name for name, entry in FORMATS.items() if entry.is_streamable)
        raise InputError(f"A table cannot be sent as {file_format.name}. Choose from {names}.")
    return _encode_chunks(table, file_format)


def get_output_format(path: FilePath) -> Format:
    """Return the format that the extension of ``path`` selects.

    Raises:
        InputError: No writable format has this extension.
    """
    file_format = get_format_by_path(os.fspath(path))
    is_gzipped = os.fspath(path).lower().endswith(".gz")
    if file_format is None or file_format.writer is None or (is_gzipped and not file_format.is_text):
        extensions = ", ".join(entry.extensions[0] for entry in FORMATS.values() if entry.writer)
        raise InputError(
            f"{path}: the extension selects the output format. Use one of {extensions}; "
            "a text format may be followed by .gz."
        )
    return file_format


class _ChunkSink(io.RawIOBase):
    """A file that buffers what is written until ``drain`` is called."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))  # Arrow reuses its buffer.
        return len(data)

    def drain(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def _encode_chunks(table: pa.Table, file_format: Format) -> Iterator[bytes]:
    sink = _ChunkSink()
    writer = _create_writer(file_format, pa.PythonFile(sink, "w"), table.schema, STREAM_EXTENSION)
    with closing(writer):
        for start in range(0, len(table), ROWS_PER_CHUNK):
            writer.write(table.slice(start, ROWS_PER_CHUNK))
            if start + ROWS_PER_CHUNK < len(table):
                yield sink.drain()
    yield sink.drain()


def _open_writer(stack: ExitStack, path: Path, temporary_path: Path, schema: pa.Schema) -> TableWriter:
    """Open a writer to ``temporary_path`` in the format of ``path``. ``stack`` closes it."""
    file_format, name = get_output_format(path), path.name.lower()
    destination: pa.NativeFile | Path = temporary_path
    if file_format.is_streamable:
        destination = stack.enter_context(pa.BufferedOutputStream(pa.OSFile(str(temporary_path), "w"), 2**16))
        if name.endswith(".gz"):  # Arrow's gzip stream is fixed at the slowest level.
            compressor = stack.enter_context(gzip.GzipFile("", "wb", 2, destination, mtime=0))
            destination = pa.PythonFile(compressor, "w")
    writer = _create_writer(file_format, destination, schema, name.removesuffix(".gz").rpartition(".")[2])
    stack.callback(writer.close)
    return writer


def _create_writer(
    file_format: Format, destination: pa.NativeFile | Path, schema: pa.Schema, extension: str
) -> TableWriter:
    writer: TableWriter = load_writer_class(file_format.writer)(destination, schema, extension)
    return writer
