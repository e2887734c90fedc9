"""Encodes nested data with arrays as one Arrow table, to be stored or sent without a copy or a pickle."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from hitmill.detectors.base import BatchResult
from hitmill.detectors.columns import HOST
from hitmill.result import wrap_column
from hitmill.schemas.counters import Counters
from hitmill.schemas.errors import HitmillError

FORMAT_VERSION = 2
METADATA_KEY = b"hitmill.packed"


def encode_data(data: Any) -> pa.Table:
    """Encode JSON data that may contain arrays and ranges. Each array becomes a column of one row."""
    columns: list[pa.Array] = []

    def encode_value(value: Any) -> dict[str, Any]:
        if isinstance(value, range):
            return {"$range": [value.start, value.stop]}
        array = np.ascontiguousarray(HOST.upload(value))
        offsets = wrap_column(np.array([0, array.nbytes], np.int64))
        columns.append(pa.LargeListArray.from_arrays(offsets, wrap_column(array.reshape(-1).view(np.uint8))))
        return {"$array": len(columns) - 1, "dtype": array.dtype.str, "shape": array.shape}

    header = json.dumps({"version": FORMAT_VERSION, "data": data}, default=encode_value)
    return pa.Table.from_arrays(columns, list(map(str, range(len(columns)))), metadata={METADATA_KEY: header})


def decode_data(table: pa.Table) -> Any:
    """Return the argument of ``encode_data``. Its arrays are views of ``table``.

    Raises:
        HitmillError: The table has another format version.
    """

    def decode_value(fields: dict[str, Any]) -> Any:
        if "$range" in fields:
            return range(*fields["$range"])
        if "$array" not in fields:
            return fields
        values = table.column(fields["$array"]).chunk(0).values
        array = np.ndarray(fields["shape"], fields["dtype"], values.buffers()[1] or b"", values.offset)
        return np.require(array, requirements="A")

    header = json.loads(table.schema.metadata[METADATA_KEY], object_hook=decode_value)
    if header["version"] != FORMAT_VERSION:
        raise HitmillError("Another release of hitmill created a part of this job. Submit the job again.")
    return header["data"]


def encode_results(results: list[BatchResult], context: Any = None) -> pa.Table:
    """Encode ``results`` together with ``context``, which is anything that ``encode_data`` takes."""
    fields = [[r.counters.model_dump(), r.tables, r.labels, r.merge_state] for r in results]
    return encode_data([fields, context])


def decode_results(table: pa.Table) -> tuple[list[BatchResult], Any]:
    """Return the arguments of ``encode_results``, with all arrays on the host."""
    fields, context = decode_data(table)
    return [BatchResult(Counters(**counters), *others) for counters, *others in fields], context
