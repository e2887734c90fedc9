"""Writes Arrow tables to a blob."""

from typing import Any

import pyarrow as pa

from hitmill.store.blobs import BlobWriter, Bytes
from hitmill.store.records import Blob

ARROW_BUFFER_BYTES = 64 * 1024
"""A smaller table is serialized with a copy, which takes a quarter of the time of opening a stream writer."""
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class TableBlobWriter:
    """Writes tables to a blob as one Arrow IPC stream, or as a segment of one.

    Args:
        writer: The blob.
        schema: The tables' schema, which has no dictionary type.
        is_first: Whether the blob starts the stream, and so holds the schema.
        is_last: Whether the blob holds the end-of-stream marker.
    """

    def __init__(
        self, writer: BlobWriter, schema: pa.Schema, is_first: bool = True, is_last: bool = True
    ) -> None:
        self._writer, self._schema, self._is_last = writer, schema, is_last
        self._stream: Any = None
        self._sink: Any = None
        if is_first:
            writer.write(schema.serialize())

    def write(self, table: pa.Table) -> None:
        """Append ``table``, which has the stream's schema."""
        if (
            self._stream is None
            and table.get_total_buffer_size() <= ARROW_BUFFER_BYTES
            and table.schema.equals(self._schema)
        ):
            for batch in table.to_batches():
                self._writer.write(batch.serialize())
            return
        if self._stream is None:
            file = pa.PythonFile(_PrefixSkipper(self._writer, self._schema.serialize().size), "w")
            # Arrow writes each buffer and each padding separately, and each write to `file` is a Python call.
            self._sink = pa.BufferedOutputStream(file, ARROW_BUFFER_BYTES)
            self._stream = pa.ipc.new_stream(self._sink, self._schema)
        self._stream.write_table(table)

    def close(self) -> None:
        """End the stream or the segment."""
        if self._sink is not None:
            self._sink.detach()
        if self._is_last:
            self._writer.write(END_OF_STREAM)

    def finish(self) -> Blob:
        """End the stream or the segment, and return its blob."""
        self.close()
        return self._writer.finish()


class _PrefixSkipper:
    """A file that passes all but the first ``skipped_bytes`` to ``writer``."""

    closed = False

    def __init__(self, writer: BlobWriter, skipped_bytes: int) -> None:
        self._writer, self._skipped_bytes = writer, skipped_bytes
        self.close = writer.close

    def write(self, data: Bytes) -> None:
        self._writer.write(memoryview(data)[self._skipped_bytes :])
        self._skipped_bytes = max(self._skipped_bytes - len(data), 0)
