"""Counts and sums by key, in key order. Arrow's ``group_by`` and sort take 10 times as long for pixels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from hitmill.arrays import Array, ColumnLocation, encode_distinct, is_text, to_array, to_arrow

MAX_CELLS_PER_ROW = 4
"""Keys that span at most this many values for each row are counted in an array, without a sort."""


def sum_by_key(keys: pa.Table, values: Mapping[str, Array | None]) -> pa.Table:
    """Return the distinct rows of ``keys`` in ascending order, and the sums of ``values`` for each.

    Args:
        keys: Integer or text columns without nulls.
        values: For each new column, one integer for each row of ``keys``, or None to count the rows. A sum
            must be below 2^53.
    """
    row_count = len(keys)
    columns = [_convert_to_ranks(column) for column in keys.columns]
    starts = [column.min() if row_count else 0 for column in columns]
    widths = [
        (int(c.max(initial=start)) - int(start)).bit_length()
        for c, start in zip(columns, starts, strict=True)
    ]
    index_width = row_count.bit_length()
    packed: Any = np.zeros(row_count, np.uint32 if sum(widths) < 32 else np.uint64)
    for column, start, width in zip(columns, starts, widths, strict=True):
        if width:  # The difference is exact modulo the width of ``packed``.
            packed <<= width
            packed += (column - start).view(f"u{column.itemsize}").astype(packed.dtype, copy=False)
    if 1 << sum(widths) <= MAX_CELLS_PER_ROW * row_count:
        cells, rows = packed.astype(np.intp), np.full(1 << sum(widths), -1)
        rows[cells] = np.arange(row_count)
        rows = rows[used_cells := np.flatnonzero(rows >= 0)]
        sums = [np.bincount(cells, weights)[used_cells] for weights in values.values()]
    else:
        if sum(widths) + index_width <= 64:  # Sorting values is several times faster than ``argsort``.
            entries = np.sort(packed.astype(np.uint64) << index_width | np.arange(row_count, dtype=np.uint64))
            order, sorted_keys = (entries & (1 << index_width) - 1).view(np.int64), [entries >> index_width]
        else:
            order = np.lexsort(columns[::-1])
            sorted_keys = [column[order] for column in columns]
        is_first = np.ones(row_count, np.bool_)
        is_first[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in sorted_keys])
        rows = order[firsts := np.flatnonzero(is_first)]
        sums = [
            np.diff(firsts, append=row_count) if weights is None else np.add.reduceat(weights[order], firsts)
            for weights in values.values()
        ]
    arrays = keys.take(to_arrow(rows)).columns + [
        to_arrow(each.astype(np.int64, copy=False)) for each in sums
    ]
    return pa.Table.from_arrays(arrays, [*keys.column_names, *values])


def _convert_to_ranks(column: Any) -> Array:
    """Return integers that sort as ``column`` does."""
    if not is_text(column.type):
        return to_array(column, "integer", ColumnLocation(""))
    import pyarrow.compute as pc

    indices, distinct = encode_distinct(column)
    return to_array(pc.rank(distinct), "integer", ColumnLocation(""))[indices]
