"""Operations on tables that are held as a dictionary of arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.targets.cpu import CpuTarget

Columns = dict[str, NDArray[Any]]
Indices = NDArray[np.integer[Any]]

HOST = CpuTarget(threads=1)
"""Runs the small kernels of a merge. ``HOST.upload`` copies an array from a GPU to the host."""


def take_rows(columns: Columns, rows: Any) -> Columns:
    """Return the rows that a slice, a mask or an index array selects."""
    return {name: column[rows] for name, column in columns.items()}


def create_empty_table(columns: Columns) -> Columns:
    """Return a host table with no rows, and with the names and types of ``columns``."""
    return {name: np.empty(0, column.dtype) for name, column in columns.items()}


def concatenate_rows(tables: Sequence[Columns]) -> Columns:
    """Concatenate tables of equal columns. Tables without columns are skipped; a single one is not copied."""
    tables = [table for table in tables if table]
    if len(tables) < 2:
        return tables[0] if tables else {}
    return {name: _concatenate([table[name] for table in tables]) for name in tables[0]}


def _concatenate(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    if not isinstance(arrays[0], np.ndarray):
        return np.concatenate(arrays)
    # The page faults of new memory would cost more than the copy, so the result comes from the pool.
    return np.concatenate(
        arrays, out=HOST.empty(sum(map(len, arrays)), np.result_type(*{a.dtype for a in arrays}))
    )


def get_row_count(columns: Columns) -> int:
    """Return the number of rows, which is 0 for a table without columns."""
    return len(next(iter(columns.values()), ()))


def find_longest_gap(indices: Indices, start: int, stop: int) -> range:
    """Return the longest part of ``range(start, stop)`` that contains none of the ascending ``indices``."""
    bounds = np.concatenate([[start - 1], indices[(indices >= start) & (indices < stop)], [stop]])
    widest = np.diff(bounds).argmax()
    return range(bounds[widest] + 1, bounds[widest + 1])


def find_first_occurrences(labels: Indices) -> Indices:
    """Return the index at which each label first occurs. Labels must first occur in ascending order."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(labels), prepend=-1))
