"""Reads table columns in chunks, so that a memory-mapped table of any size needs little memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hitmill.arrays import Array, ColumnLocation, to_array

CHUNK_ROWS = 2**16
"""The temporary arrays of one chunk fit in the CPU cache."""
SAMPLE_ROWS = 50_000
MAX_FLOAT = 1e300
"""Values are clipped to this, so that axis arithmetic cannot overflow."""

Columns = dict[str, Array]


class ColumnRange(NamedTuple):
    """The range of a column's values, ignoring NaN."""

    minimum: Any
    maximum: Any
    tail_start: float
    """1.25 times the 99.5th percentile, and at most ``maximum``."""
    is_integer: bool


def to_numpy(values: pa.Array | pa.ChunkedArray) -> Array:
    """Return a numeric Arrow column as a NumPy array, without a copy where possible."""
    return to_array(values, "number", ColumnLocation(""))


def count_rows(columns: Columns) -> int:
    """Return the length of the arrays in ``columns``, or 0 if there are none."""
    return len(next(iter(columns.values()), ()))


def iterate_chunks(table: pa.Table, *names: str) -> Iterator[Columns]:
    """Yield the columns ``names`` of ``table`` in non-empty chunks of at most ``CHUNK_ROWS`` rows."""
    for batch in table.select(names).to_batches(CHUNK_ROWS):
        if len(batch):
            yield {name: to_numpy(batch[name]) for name in names}


def compute_range(table: pa.Table, name: str) -> ColumnRange | None:
    """Return the range of the column ``name``, or None if ``table`` lacks it or it has no value but NaN."""
    if name not in table.column_names:
        return None
    stride, row = len(table) // SAMPLE_ROWS + 1, 0
    bounds, samples = [], []
    for chunk in iterate_chunks(table, name):
        values = chunk[name]
        bounds += [np.fmin.reduce(values).item(), np.fmax.reduce(values).item()]
        samples.append(values[-row % stride :: stride].astype(np.float64))
        row += len(values)
    if not (bounds := [bound for bound in bounds if not np.isnan(float(bound))]):
        return None
    sample = np.concatenate([*samples, [float(min(bounds))]]).clip(-MAX_FLOAT, MAX_FLOAT)
    tail_start = min(1.25 * float(np.nanquantile(sample, 0.995, method="higher")), max(bounds))
    return ColumnRange(min(bounds), max(bounds), tail_start, pa.types.is_integer(table[name].type))


def take_rows(column: pa.ChunkedArray, rows: Array) -> Array:
    """Return the values of ``column`` at the indices ``rows``.

    Arrow's ``take`` would first concatenate all chunks, which copies the whole column.
    """
    values = np.empty(len(rows), to_numpy(column[:1]).dtype)
    first, last = (rows.min(), rows.max()) if len(rows) else (0, -1)
    start = 0
    for chunk in column.chunks:
        stop = start + len(chunk)
        if start <= first <= last < stop:
            return to_numpy(chunk).take(rows - start)
        if start <= last and first < stop:
            in_chunk = (rows >= start) & (rows < stop)
            values[in_chunk] = to_numpy(chunk).take(rows[in_chunk] - start)
        start = stop
    return values


def subtract_origin(values: Array, origin: Any) -> Array:
    """Return ``values - origin`` as float64. Requires ``values >= origin``.

    Integers are subtracted before the conversion, so 64-bit times keep their resolution.
    """
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.minimum(np.subtract(values, origin, dtype=np.float64), MAX_FLOAT)  # type: ignore[no-any-return]
    if isinstance(origin, int):
        origin = np.array(origin % 2**64, np.uint64)
    return (values.astype(np.uint64) - origin.astype(np.uint64)).astype(np.float64)  # type: ignore[no-any-return]


def round_to_pixels(positions: Array) -> Array:
    """Return the index of the pixel that contains each of ``positions``, which may be floats."""
    if positions.dtype.kind != "f":
        return positions
    return np.floor(np.nan_to_num(positions) + 0.5).clip(-(2.0**62), 2.0**62).astype(np.int64)
