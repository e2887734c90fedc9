"""Finds the row of a segment by its id. Ids are compared modulo 2**64, which suits every integer type."""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Number, cpu_kernel, device_function, dispatch, kernel
from hitmill.kernels.primitives.hash_table import (
    NONE,
    HashTable,
    Keys,
    build_hash_table,
    create_hash_table,
    find_repeated_key,
    find_row,
    hash_key,
    insert_row,
)
from hitmill.kernels.primitives.prefetch import prefetch
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.tracks.slices import CHECK_BLOCK_ROWS, PREFETCH_DISTANCE, launch_slices

MIN_CPU_SLOTS_PER_ID = 3
"""A CPU mispredicts each probe after the first, so its table is twice as sparse as the default."""


class ConsecutiveIds(NamedTuple):
    """Ids that ascend in steps of 1, so that a row is an id minus the first id."""

    ids: Array
    row_count: np.uint64


IdIndex = ConsecutiveIds | HashTable


@device_function
def _find_consecutive_row(index: ConsecutiveIds, keys: Keys, i: int) -> Number:
    row = np.uint64(keys.a[i]) - np.uint64(index.ids[0])
    return np.int64(row) if row < index.row_count else np.int64(NONE)


_find_id_row = dispatch({ConsecutiveIds: _find_consecutive_row, HashTable: find_row})


@cpu_kernel
def detect_id_gap(_: int, count: int, ids: Array, has_gap: Array) -> None:
    """Set ``has_gap[0]`` unless each ``ids[i]`` is ``ids[0] + i``."""
    for start in range(0, count, CHECK_BLOCK_ROWS):
        gap_count = 0
        for i in range(start, min(start + CHECK_BLOCK_ROWS, count)):
            gap_count += (ids[i] < ids[0]) | (np.uint64(ids[i]) - np.uint64(ids[0]) != np.uint64(i))
        if gap_count:
            has_gap[0] = True
            return


@device_function
def _get_first_slot(table: HashTable, keys: Keys, i: int) -> Number:
    return hash_key(keys, i, table.multiplier) & table.last_slot


@device_function
def _prefetch_probe(table: HashTable, keys: Keys, i: int, last: int) -> None:
    """Prefetch the slot of a later key, and the ids in the first two slots of a nearer one."""
    prefetch(table.slots, _get_first_slot(table, keys, min(i + 2 * PREFETCH_DISTANCE, last)))
    slot = _get_first_slot(table, keys, min(i + PREFETCH_DISTANCE, last))
    prefetch(table.keys.a, table.slots[slot])
    prefetch(table.keys.a, table.slots[(slot + 1) & table.last_slot])


@device_function
def _skip_prefetch(index: ConsecutiveIds, keys: Keys, i: int, last: int) -> None:
    pass


_prefetch_id = dispatch({ConsecutiveIds: _skip_prefetch, HashTable: _prefetch_probe})


@cpu_kernel
def insert_id_ahead(i: int, last: int, table: HashTable, invalid: Array) -> None:
    """Insert id ``i`` by linear probing, with prefetches. A repeated id sets ``invalid[0]``."""
    _prefetch_probe(table, table.keys, i, last)
    if insert_row(table, i) != i:
        invalid[0] = True


def build_id_index(target: Target, ids: Array, invalid: Array) -> IdIndex:
    """Index at least one id, and set ``invalid[0]`` if an id is repeated.

    A GPU always builds the hash table, because a test for consecutive ids would synchronise it.
    """
    if not target.on_gpu:
        has_gap = target.zeros(1, np.bool_)
        target.launch(detect_id_gap, 1, len(ids), ids, has_gap)
        if not has_gap[0]:
            return ConsecutiveIds(ids, np.uint64(len(ids)))
        table = create_hash_table(target, Keys(ids), len(ids), MIN_CPU_SLOTS_PER_ID * len(ids))
        target.launch(insert_id_ahead, len(ids), len(ids) - 1, table, invalid)
        return table
    table, representatives = build_hash_table(target, Keys(ids), len(ids))
    target.launch(find_repeated_key, len(ids), representatives, invalid)
    return table


@kernel
def find_segment(i: int, index: IdIndex, keys: Keys, rows: Array, invalid: Array) -> None:
    """Look up id ``i`` of ``keys``. An unknown id sets ``invalid[0]`` and gets row 0."""
    row = _find_id_row(index, keys, i)
    if row == NONE:
        invalid[0] = True
    rows[i] = max(row, np.int64(0))


_find_segment = find_segment.body


@cpu_kernel
def find_segment_ahead(
    k: int, first: int, last: int, index: IdIndex, keys: Keys, rows: Array, invalid: Array
) -> None:
    """``find_segment`` with prefetches, for ``launch_slices``."""
    _prefetch_id(index, keys, first + k, last)
    _find_segment(first + k, index, keys, rows, invalid)


@kernel
def detect_sign_mismatch(i: int, ids: Array, rows: Array, link_ids: Array, invalid: Array) -> None:
    """Set ``invalid[0]`` if a negative id has matched the unsigned id with the same bits."""
    if (ids[rows[i]] < 0) != (link_ids[i] < 0):
        invalid[0] = True


def find_segment_rows(target: Target, index: IdIndex, ids: Array, link_ids: Array, invalid: Array) -> Array:
    """Return the row in ``ids`` of each of ``link_ids``, and set ``invalid[0]`` if one is unknown."""
    rows = target.empty(len(link_ids), INDEX)
    launch_slices(target, find_segment, find_segment_ahead, len(rows), index, Keys(link_ids), rows, invalid)
    if np.result_type(ids.dtype, link_ids.dtype).kind == "f":  # One is uint64 and the other is signed.
        target.launch(detect_sign_mismatch, len(rows), ids, rows, link_ids, invalid)
    return rows
