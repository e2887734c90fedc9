"""The CPU's neighbour index: a grid of the sensor that holds the latest hit on each pixel.

Each thread keeps one grid and never clears it between groups or calls. A cell holds a stamp, which is a row
plus a base that grows with each call. A stamp from before the hit's group or time window counts as empty.
"""

import threading
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from hitmill.kernels.language import (
    ZEROS,
    Array,
    Column,
    Number,
    Zeros,
    at,
    cpu_kernel,
    device_function,
    dispatch,
)
from hitmill.kernels.pixel.adjacency import GroupedHits, Ranges, Reach, Window, is_within_window
from hitmill.kernels.pixel.grid_vectors import (
    CHUNK_ROWS,
    CORNERS,
    LAST_PARENTS,
    MASKS,
    OLDEST,
    PENDING,
    SCRATCH_SIZE,
    VECTOR_ROWS,
    build_lane_table,
    find_group_starts,
    find_parents,
)
from hitmill.kernels.primitives.prefetch import prefetch
from hitmill.kernels.primitives.union_find import union_sets
from hitmill.kernels.targets.cpu import HUGE_PAGE_BYTES, CpuTarget

MAX_CACHED_CELLS = 2052 * 2080  # A thread keeps a plane of up to this size: 17 MB.
CELLS_PER_HIT, MAX_CELLS = 4, 2**30 - 1  # A larger plane is made only for a tile that fills it well.
MAX_STAMP = 2**31 - 1

_thread_state = threading.local()


class Grid(NamedTuple):
    cells: Array
    pitch: int
    origin: int
    """``x * pitch + y`` of the first pixel, modulo 2**32."""
    base: int
    """The stamp of row 0."""
    lane_table: Array
    scratch: Array


@device_function
def _get_corner(i: int, hits: GroupedHits, grid: Grid) -> Number:
    """Return the cell at ``x - 1, y - 1``, in 32 bits that may wrap, since the result fits."""
    cell = np.uint32(hits.x[i]) * np.uint32(grid.pitch) + np.uint32(hits.y[i])
    return np.uint32(cell - np.uint32(grid.origin))


@device_function
def _limit_to_window(time: Array, start: int, length: int, window: Window, scratch: Array) -> None:
    oldest = np.int64(scratch[OLDEST - 1])
    for k in range(length):
        oldest = max(oldest, scratch[OLDEST + k])
        while not is_within_window(window, time[start + k], time[oldest]):
            oldest += 1
        scratch[OLDEST + k] = oldest


@device_function
def _ignore_window(time: Number, start: int, length: int, window: Window, scratch: Array) -> None:
    pass


_apply_window = dispatch({np.ndarray: _limit_to_window, np.generic: _ignore_window})


@device_function
def _prepare_chunk(start: int, length: int, hits: GroupedHits, window: Window, grid: Grid) -> None:
    """Fill ``CORNERS`` and ``OLDEST``. The entry before ``OLDEST`` must be that of the previous row."""
    scratch, oldest = grid.scratch, np.int64(grid.scratch[OLDEST - 1])
    for k in range(length):
        scratch[CORNERS + k] = _get_corner(start + k, hits, grid)
    for k in range(VECTOR_ROWS):
        scratch[CORNERS + length + k] = 0
    for k in range(0, length - VECTOR_ROWS + 1, VECTOR_ROWS):
        oldest = find_group_starts(hits.segment_flags, start + k, scratch, k, oldest)
    for k in range(length & -VECTOR_ROWS, length):
        scratch[OLDEST + k] = start + k if hits.segment_flags[start + k] else scratch[OLDEST + k - 1]
    _apply_window(hits.time, start, length, window, scratch)


@device_function
def _stamp_cell(start: int, k: int, oldest_stamp: Number, grid: Grid) -> bool:
    cell = grid.scratch[CORNERS + k] + grid.pitch + 1
    if grid.cells[cell] >= oldest_stamp:
        return False
    grid.cells[cell] = grid.base + start + k
    return True


@device_function
def _stamp_block(start: int, first: int, stop: int, grid: Grid) -> int:
    """Stamp a chunk's hits from index ``first``, up to ``stop`` or one whose cell is still needed."""
    oldest_stamp, k = np.int32(grid.base + grid.scratch[OLDEST + first]), first
    while k + 4 <= stop:  # LLVM does not unroll a loop with two exits by itself.
        for offset in range(4):
            if not _stamp_cell(start, k + offset, oldest_stamp, grid):
                return k + offset
        k += 4
    while k < stop and _stamp_cell(start, k, oldest_stamp, grid):
        k += 1
    return k


@device_function
def _get_lowest_lane_row(k: int, lanes: Number, grid: Grid) -> Number:
    lane = trailing_zeros(lanes)
    return grid.cells[grid.scratch[CORNERS + k] + (lane >> 2) * grid.pitch + (lane & 3)] - grid.base


@device_function
def _link_block(
    start: int, first: int, stop: int, count: int, hits: GroupedHits, grid: Grid, parent: Array
) -> None:
    """Link a chunk's stamped hits from index ``first`` to ``stop``. Some later parents are overwritten."""
    scratch, step_count = grid.scratch, (stop - first + VECTOR_ROWS - 1) >> 3
    for step in range(step_count):
        k = first + VECTOR_ROWS * step
        row = start + k
        if row + VECTOR_ROWS <= count:
            out, offset = parent, row
        else:
            out, offset = scratch, LAST_PARENTS
        find_parents(grid, k, row, step, out, offset)
        prefetch(hits.x, row + CHUNK_ROWS)
        prefetch(hits.y, row + CHUNK_ROWS)
        prefetch(hits.segment_flags, row + CHUNK_ROWS)
    row = start + first + VECTOR_ROWS * (step_count - 1)
    for k in range(count - row if row + VECTOR_ROWS > count else 0):
        parent[row + k] = scratch[LAST_PARENTS + k]
    for word_index in range((step_count + 3) >> 2):
        word = np.int64(scratch[PENDING + word_index]) & 0xFFFFFFFF
        while word:
            k, word = first + 32 * word_index + trailing_zeros(word), word & (word - 1)
            if k >= stop:
                break
            lanes = np.int64(grid.lane_table[scratch[MASKS + k]])
            parent[start + k] = _get_lowest_lane_row(k, lanes, grid)
            while lanes := lanes & (lanes - 1):
                union_sets(parent, start + k, _get_lowest_lane_row(k, lanes, grid))


@device_function
def _flag_duplicates(
    dropped: Array, start: int, stop: int, count: int, hits: GroupedHits, grid: Grid
) -> tuple[int, int]:
    """Flag the duplicates in the groups of the rows from ``start`` to ``stop``, and clear their stamps.

    Returns:
        The bounds of the rows of these groups, which must be linked again.
    """
    while not hits.segment_flags[start]:
        start -= 1
    while stop < count and not hits.segment_flags[stop]:
        stop += 1
    group_start = start
    for i in range(start, stop):
        group_start = i if hits.segment_flags[i] else group_start
        cell = _get_corner(i, hits, grid) + grid.pitch + 1
        earlier, grid.cells[cell] = grid.cells[cell] - grid.base, grid.base + i
        if (earlier >= group_start) & (earlier < i) and at(hits.time, earlier) == at(hits.time, i):
            dropped[earlier] = dropped[i] = True
    for i in range(start, stop):
        grid.cells[_get_corner(i, hits, grid) + grid.pitch + 1] = 0
    return start, stop


@device_function
def _keep_duplicates(
    dropped: Zeros, start: int, stop: int, count: int, hits: GroupedHits, grid: Grid
) -> tuple[int, int]:
    return 0, 0


_handle_duplicate = dispatch({np.ndarray: _flag_duplicates, Zeros: _keep_duplicates})


@cpu_kernel
def link_on_grid(_: int, count: int, hits: GroupedHits, window: Window, grid: Grid, parent: Array) -> bool:
    """Union-find over a grid. A block is stamped before it is linked: a vector load stalls on a recent store.

    If ``hits.dropped`` is an array, duplicates are flagged in it. They are rare, so their search starts only
    when a hit meets its copy. Returns whether there are any.
    """
    scratch, start, flagged_stop = grid.scratch, 0, 0
    scratch[OLDEST - 1] = 0
    while start < count:
        length, first, next_dropped = min(CHUNK_ROWS, count - start), 0, 0
        _prepare_chunk(start, length, hits, window, grid)
        next_start, scratch[OLDEST - 1] = start + length, scratch[OLDEST + length - 1]
        while first < length:
            row, cell = start + first, scratch[CORNERS + first] + grid.pitch + 1
            earlier, stop = grid.cells[cell] - grid.base, first + 1
            if at(hits.dropped, row):
                parent[row] = row
            elif earlier >= scratch[OLDEST + first]:  # A hit on the same pixel, with all the same neighbours.
                if at(hits.time, earlier) == at(hits.time, row):
                    restart, restart_stop = _handle_duplicate(
                        hits.dropped, row, next_start, count, hits, grid
                    )
                    if restart_stop:
                        next_start, flagged_stop, scratch[OLDEST - 1] = restart, restart_stop, 0
                        break
                parent[row], grid.cells[cell] = earlier, grid.base + row
            else:
                next_dropped = max(next_dropped, first) if start < flagged_stop else length
                while next_dropped < length and not at(hits.dropped, start + next_dropped):
                    next_dropped += 1
                stop = _stamp_block(start, first, next_dropped, grid)
                if stop == first + 1 and scratch[OLDEST + first] == row:  # A lone hit, as from a noisy pixel.
                    parent[row] = row
                else:
                    _link_block(start, first, stop, count, hits, grid, parent)
            first = stop
        start = next_start
    return flagged_stop > 0


def _get_plane_size(ranges: Ranges) -> tuple[int, int]:
    """Return the pitch in cells, which is odd so that lines fall into different cache sets, and the size."""
    (x_min, x_max), (y_min, y_max) = ranges["x"], ranges["y"]
    pitch = (y_max - y_min + 4) | 31
    return pitch, (x_max - x_min + 3) * pitch


def can_use_grid(count: int, reach: Reach, ranges: Ranges) -> bool:
    """Whether the grid supports ``reach``, and the sensor is small enough for ``count`` hits."""
    max_cells = max(MAX_CACHED_CELLS, min(CELLS_PER_HIT * count, MAX_CELLS))
    return bool(reach.x <= 1 and reach.y <= 1 and _get_plane_size(ranges)[1] <= max_cells)


def link_by_grid(
    target: CpuTarget, hits: GroupedHits, reach: Reach, window: Window, ranges: Ranges, parent: Array
) -> Column:
    """Write the union-find forest of ``hits`` to ``parent``. Requires ``can_use_grid``.

    Returns:
        ``hits.dropped``, or ``ZEROS`` if it flags no hit. If it is an array, which must be zeroed, all
        duplicates are flagged in it and linked to nothing.
    """
    count, (pitch, plane) = len(parent), _get_plane_size(ranges)
    cells, base = getattr(_thread_state, "grid", ((), 0))
    if len(cells) < plane or base + count > MAX_STAMP:
        cells, base = target.zeros(max(plane, HUGE_PAGE_BYTES // 4), np.int32), 1  # One TLB entry covers it.
    _thread_state.grid = (cells, base + count) if plane <= MAX_CACHED_CELLS else ((), 0)
    origin = (ranges["x"][0] * pitch + ranges["y"][0]) % 2**32
    grid = Grid(cells, pitch, origin, base, build_lane_table(reach), np.empty(SCRATCH_SIZE, np.int32))
    return hits.dropped if target.call(link_on_grid, count, hits, window, grid, parent) else ZEROS
