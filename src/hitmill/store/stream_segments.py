"""The stored form of an open stream's rows: an Arrow stream with each integer column in its narrowest type.

That makes a Timepix3 cluster 37 bytes instead of 56, and a fast stream is limited by the disk.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from hitmill.arrays import ARROW_TYPES, Array, ColumnLocation, to_array, to_arrow

SCHEMA_KEY = b"hitmill.schema"
_DTYPES = {arrow_type: dtype for dtype, arrow_type in ARROW_TYPES.items()}


def encode_segment(rows: pa.Table) -> pa.Table:
    """Return the table to store for ``rows``. Its metadata holds their schema."""
    columns = [
        _narrow_column(column) if pa.types.is_integer(column.type) else column for column in rows.columns
    ]
    metadata = {SCHEMA_KEY: rows.schema.serialize().to_pybytes()}
    return pa.Table.from_arrays(columns, rows.column_names, metadata=metadata)


def decode_segment(data: pa.Buffer) -> pa.Table:
    """Return the argument of ``encode_segment``, from the Arrow stream of its result."""
    table = pa.ipc.open_stream(data).read_all()
    schema = pa.ipc.read_schema(pa.py_buffer(table.schema.metadata[SCHEMA_KEY]))
    # `Table.cast` would load Arrow's compute functions, which delays the API's first page.
    columns = [
        column
        if column.type == field.type
        else _concatenate_chunks(_list_chunks(column), _DTYPES[field.type])
        for column, field in zip(table.columns, schema, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _narrow_column(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    chunks = _list_chunks(column)
    # As an unsigned integer, a negative value does not fit a narrower type.
    maximum = max((int(chunk.view(f"u{chunk.itemsize}").max()) for chunk in chunks), default=0)
    if (dtype := np.min_scalar_type(maximum)).itemsize >= column.type.byte_width:
        return column
    return _concatenate_chunks(chunks, dtype)


def _list_chunks(column: pa.ChunkedArray) -> list[Array]:
    return [to_array(chunk, "integer", ColumnLocation("")) for chunk in column.chunks if len(chunk)]


def _concatenate_chunks(chunks: list[Array], dtype: np.dtype[Any]) -> pa.Array:
    return to_arrow(np.concatenate([np.empty(0, dtype), *chunks], dtype=dtype, casting="unsafe"))
