"""Arrow IPC and Parquet."""

from pathlib import Path

import pyarrow as pa

from hitmill.writers.base import Header

_IPC_OPTIONS = pa.ipc.IpcWriteOptions()
MAX_SCHEMA_BYTES = 2**16
"""Far more than the columns and settings of any output take."""


class ArrowWriter:
    """Writes the IPC stream format for the extension ``arrows``, and otherwise the IPC file format."""

    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, extension: str) -> None:
        create_writer = pa.ipc.new_stream if extension == "arrows" else pa.ipc.new_file
        writer = create_writer(sink, schema, options=_IPC_OPTIONS)
        self.write, self.close = writer.write, writer.close

    @staticmethod
    def read_header(path: Path) -> Header:
        with path.open("rb", buffering=0) as file:
            # The file format is the stream format after an 8-byte magic number.
            file.seek(8 if file.read(6) == b"ARROW1" else 0)
            return _get_header(pa.ipc.read_schema(pa.py_buffer(file.read(MAX_SCHEMA_BYTES))))


class ParquetWriter:
    """Writes one row group for each table."""

    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, extension: str) -> None:
        import pyarrow.parquet as pq

        # Dictionary encoding doubles the time, and rarely saves space on positions and charges.
        writer = pq.ParquetWriter(sink, schema, use_dictionary=["event", "module", "size"])
        self.write, self.close = writer.write, writer.close

    @staticmethod
    def read_header(path: Path) -> Header:
        import pyarrow.parquet as pq

        with pa.OSFile(str(path)) as file:
            return _get_header(pq.ParquetFile(file).schema_arrow)


def _get_header(schema: pa.Schema) -> Header:
    return Header(tuple(schema.names), schema.metadata or {})
