"""The CPU's neighbour index for the time series of one sensor. It links hits in input order, with no sort.

Times are rounded to 32-bit *keys*. A grid holds, for each pixel, its last row and its *expiry*: the highest
key that one of its hits could link to. Each row keeps the cell that it replaced, so the hits of a pixel form
a linked list. One vector comparison divides the eight cells around a hit into three kinds:

- Expired: no hit of that pixel links to it.
- *Near*: the last hit is within about half a window. Adjacent near hits are linked to each other already, so
  one link to each connected component of them is enough.
- Otherwise, the pixel's list is searched with the exact times.

A hit is *crowded* unless it is over 1.5 windows later than all earlier rows on its pixel. Such a cell is
never near, because a neighbour could link to one of those rows and not to the last.
"""

from functools import lru_cache
from itertools import accumulate, pairwise
from math import ceil, floor, isfinite
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from hitmill.kernels.language import Array, Number, cpu_kernel, device_function
from hitmill.kernels.pixel.adjacency import (
    Neighbourhood,
    PixelHits,
    Ranges,
    Reach,
    Window,
    is_within_window,
    subtract_times,
)
from hitmill.kernels.pixel.grid_vectors import find_lane_components
from hitmill.kernels.primitives.flag_compaction import SPARE_ELEMENTS, compact_flags
from hitmill.kernels.primitives.inlining import prevent_inlining
from hitmill.kernels.primitives.prefetch import prefetch
from hitmill.kernels.primitives.sort import is_shuffled
from hitmill.kernels.primitives.union_find import find_root, label_components
from hitmill.kernels.targets.base import INDEX, Target

LANE_X, LANE_Y = np.array([[-1, -1, -1, 0, 0, 1, 1, 1, 0], [-1, 0, 1, -1, 1, -1, 0, 1, 0]])
"""The offset of each vector lane from the hit, and last that of the hit's own pixel."""
CENTRE = 8
BLOCK_ROWS = 512
MAX_KEY = 2**28
KEY_ERROR = 1e-3
"""Exceeds the floating-point error of a key before it is rounded down."""
MIN_KEYS_PER_WINDOW = 16
"""A series is divided to get this resolution. With coarser keys, more links need a search."""
ROW_MASK = 2**32 - 1
CROWDED_FLAG = 2**62
EMPTY_CELL = -(2**62)
MIN_CELL_LIMIT, CELLS_PER_HIT, MAX_CELL_COUNT = 2**17, 32, 2**22
"""Each call clears its grid, so few hits may use only a small one."""
SEARCH_STEPS_PER_HIT, SPARE_SEARCH_STEPS = 3, 2**14
"""Beyond this many steps through the lists, sorting the hits is cheaper."""
MIN_SAMPLED_ROWS = 2**15
MAX_OCCUPANCY = 1 / 32
"""With more hits in a window for each pixel, so many cells are crowded that a sort is cheaper."""
ORDER_SAMPLE_ROWS = 16
"""If so many evenly spaced times ascend, the costlier test ``is_shuffled`` is skipped."""
PAUSE_PROBE_ROWS = 2**11


class _Series(NamedTuple):
    x: Array
    y: Array
    time: Array
    window: Window
    min_time: Number
    keys_per_time_unit: float
    near_keys: int
    """Hits whose keys differ by less from that of one hit are certainly within the window of each other."""
    far_keys: int
    """Two keys that differ by more are certainly not within the window."""


class _Grid(NamedTuple):
    cells: Array
    """From bit 32, a pixel's expiry; below, its last row."""
    replaced_cells: Array
    """For each row, the content of its cell before it."""
    pitch: int
    origin: np.uint32
    lane_offsets: Array
    links: Array
    """Per set of near lanes: from bit 32, the offset of the parent's cell; below, the lanes to search."""


class _Block(NamedTuple):
    """Scratch arrays for ``BLOCK_ROWS`` hits."""

    positions: Array
    keys: Array
    near_lanes: Array
    """They include ``CENTRE`` if the hit is crowded."""
    expired_lanes: Array
    new_cells: Array
    searches: Array
    """From bit 32, the next row of a list; below, the index in the block of the hit that searches it."""
    matches: Array


@intrinsic  # type: ignore[untyped-decorator]
def _compare_expiries(
    typing_context: Any, cells: Any, position: Any, pitch: Any, key: Any, near_start: Any, near_count: Any
) -> Any:
    """Return the lanes where ``expiry - key`` is one of ``near_count`` values, and those where it is below 0.

    Each lane is loaded by itself, because a wide load stalls on a cell that a recent hit has stored.
    """
    result = types.UniTuple(types.int64, 2)

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        cells, position, pitch, key, near_start, near_count = arguments
        i32, i64 = ir.IntType(32), ir.IntType(64)
        zeros = expiries = ir.VectorType(i32, CENTRE)(None)

        def broadcast(value: Any) -> Any:
            first_lane = builder.insert_element(zeros, builder.trunc(value, i32), i32(0))
            return builder.shuffle_vector(first_lane, zeros, zeros)

        for lane in range(CENTRE):
            line = builder.gep(builder.gep(cells, [builder.mul(pitch, i64(int(LANE_X[lane])))]), [position])
            halves = builder.bitcast(line, i32.as_pointer())
            upper_half = builder.gep(halves, [i64(2 * int(LANE_Y[lane]) + 1)])
            expiries = builder.insert_element(expiries, builder.load(upper_half), i32(lane))
        remaining = builder.sub(expiries, broadcast(key))
        # With 2**31 added to both sides, a signed comparison is the unsigned one that AVX2 lacks.
        offset = builder.sub(remaining, broadcast(builder.add(near_start, i64(2**31))))
        is_near = builder.icmp_signed("<", offset, broadcast(builder.add(near_count, i64(2**31))))
        masks = is_near, builder.icmp_signed("<", remaining, zeros)
        bits = [builder.zext(builder.bitcast(mask, ir.IntType(CENTRE)), i64) for mask in masks]
        return context.make_tuple(builder, result, bits)

    return result(cells, *[types.int64] * 5), generate_code


@device_function
def _encode_block(start: int, length: int, series: _Series, grid: _Grid, block: _Block) -> None:
    """Compute positions in 32 bits that may wrap, since the result fits. Each loop vectorises."""
    for k in range(length):
        x, y = np.uint32(series.x[start + k]), np.uint32(series.y[start + k])
        block.positions[k] = x * np.uint32(grid.pitch) + y - grid.origin
    for k in range(length):
        elapsed = subtract_times(series.window, series.time[start + k], series.min_time)
        block.keys[k] = np.int32(elapsed * series.keys_per_time_unit)
    first_cell = (series.far_keys << 32) + start
    for k in range(length):
        block.new_cells[k] = (np.int64(block.keys[k]) << 32) + first_cell + np.uint32(k)


@device_function
def _classify_lanes(start: int, length: int, series: _Series, grid: _Grid, block: _Block) -> None:
    """Compare each hit with the cells around it, and then replace its own cell."""
    prevent_inlining()
    near_start, near_count = series.far_keys - series.near_keys + 1, max(2 * series.near_keys - 1, 0)
    crowded_distance = (series.far_keys + series.near_keys + 1) << 32
    for k in range(length):
        prefetch(series.time, start + BLOCK_ROWS + k)
        ahead = np.int64(block.positions[k + SPARE_ELEMENTS])
        prefetch(grid.cells, ahead - grid.pitch)
        prefetch(grid.cells, ahead + grid.pitch)
        position = np.int64(block.positions[k])
        block.near_lanes[k], block.expired_lanes[k] = _compare_expiries(
            grid.cells, position, grid.pitch, block.keys[k], near_start, near_count
        )
        previous, cell = grid.cells[position], block.new_cells[k]
        grid.replaced_cells[start + k], grid.cells[position] = previous, cell
        if previous + crowded_distance > cell:
            grid.replaced_cells[start + k] = previous = previous & ~CROWDED_FLAG
            if previous + crowded_distance > cell:
                grid.cells[position] = max(previous, cell) & ~ROW_MASK | CROWDED_FLAG | (start + k)
                block.near_lanes[k] |= 1 << CENTRE


@device_function
def _link_near_lanes(start: int, length: int, grid: _Grid, block: _Block, parent: Array) -> int:
    """Set each hit's parent, and replace its ``expired_lanes`` with the lanes that it must search.

    Returns:
        The number of further steps through the lists.
    """
    prevent_inlining()
    step_count = 0
    for k in range(length):
        link = grid.links[block.near_lanes[k]]
        row = grid.cells[block.positions[k] + (link >> 32)] & ROW_MASK
        # A later hit of the block has often replaced the cell, so the first step back takes no branch.
        previous_row = grid.replaced_cells[row] & ROW_MASK
        row = previous_row if row > start + k else row
        while row > start + k:
            row = grid.replaced_cells[row] & ROW_MASK if link >> 32 else start + k
            step_count += 1
        parent[start + k], block.expired_lanes[k] = row, link & ~block.expired_lanes[k]
    return step_count


@device_function
def _start_searches(length: int, grid: _Grid, block: _Block) -> int:
    """Start a search at the last row of each lane that needs one, and return their number."""
    lanes, pending = block.expired_lanes, block.near_lanes
    pending_count, search_count = compact_flags(lanes, length, pending), 0
    while pending_count:
        remaining_count = 0
        for index in range(pending_count):
            k = np.int64(pending[index])
            mask = np.int64(lanes[k])
            cell = grid.cells[block.positions[k] + grid.lane_offsets[trailing_zeros(mask)]]
            block.searches[search_count + index] = cell << 32 | k
            lanes[k], pending[remaining_count] = mask & (mask - 1), k  # Cheaper than a branch.
            remaining_count += mask & (mask - 1) != 0
        search_count, pending_count = search_count + pending_count, remaining_count
    return search_count


@device_function
def _advance_searches(
    start: int, search_count: int, series: _Series, grid: _Grid, block: _Block, parent: Array
) -> int:
    """Take one step in each list, with no branch on the times. Returns the number of unfinished searches."""
    prevent_inlining()
    remaining_count = match_count = 0
    for index in range(search_count):
        block.matches[match_count] = search = block.searches[index]
        k, row = search & ROW_MASK, search >> 32
        time, other_time = series.time[start + k], series.time[row]
        match_count += is_within_window(series.window, max(time, other_time), min(time, other_time))
        next_cell = grid.replaced_cells[row]
        block.searches[remaining_count] = next_cell << 32 | k
        remaining_count += next_cell >> 32 >= block.keys[k]
    for index in range(match_count):
        match = block.matches[index]
        root = find_root(parent, start + (match & ROW_MASK))
        other_root = find_root(parent, match >> 32)
        parent[max(root, other_root)] = min(root, other_root)
    return remaining_count


@cpu_kernel
def link_time_series(
    _: int, count: int, series: _Series, grid: _Grid, block: _Block, parent: Array, budget: Array
) -> None:
    """Union-find over a grid of linked lists. It stops once ``budget[0]``, in search steps, is below 0."""
    for start in range(0, count, BLOCK_ROWS):
        length = min(BLOCK_ROWS, count - start)
        _encode_block(start, length, series, grid, block)
        _classify_lanes(start, length, series, grid, block)
        budget[0] += SEARCH_STEPS_PER_HIT * length - _link_near_lanes(start, length, grid, block, parent)
        search_count = _start_searches(length, grid, block)
        while search_count and budget[0] >= 0:
            budget[0] -= search_count
            search_count = _advance_searches(start, search_count, series, grid, block, parent)
        if budget[0] < 0:
            return


@lru_cache(256)
def _build_lane_tables(reach: Reach, pitch: int) -> tuple[Array, Array]:
    """Return ``_Grid.lane_offsets`` and ``_Grid.links``. A hit with no near lane is its own parent."""
    offsets, near_lanes = LANE_X * pitch + LANE_Y, np.arange(2**CENTRE)
    # ``find_lane_components`` numbers the lanes in three rows of four.
    grid_bits, lane_bits = (1 << 4 * (LANE_X + 1) + LANE_Y + 1)[:CENTRE], 1 << np.arange(CENTRE)
    grid_components = find_lane_components(reach)[(near_lanes[:, None] & lane_bits != 0) @ grid_bits]
    components = (grid_components[:, None] & grid_bits != 0) @ lane_bits
    parent_lane = np.where(components, np.bitwise_count((components & -components) - 1), CENTRE)
    other_lanes = np.bitwise_or.reduce(components) & ~near_lanes
    links = offsets[parent_lane] << 32 | components & (components - 1) | other_lanes
    return offsets, np.concatenate([links, links | 1 << CENTRE])


def _get_grid_size(ranges: Ranges) -> tuple[int, int]:
    """Return the pitch in cells, rounded up so that calls share their tables, and the cell count."""
    (x_min, x_max), (y_min, y_max) = ranges["x"], ranges["y"]
    pitch = (y_max - y_min + 3) | 7
    return pitch, (x_max - x_min + 3) * pitch


def split_time_series(
    target: Target, hits: PixelHits, reach: Neighbourhood, window: Window, ranges: Ranges
) -> list[slice]:
    """Divide the rows of a time series at pauses: for the threads, and to bound each slice's time span.

    Returns:
        Slices that share no cluster. The list is empty unless the hits are one time series on a CPU, roughly
        in time order and sparse, with a reach of at most one pixel on a sensor that is small enough.
    """
    count, time = len(hits.x), hits.time
    is_one_group = isinstance(hits.event, np.generic) and isinstance(hits.module, np.generic)
    if target.on_gpu or not (count and is_one_group and isinstance(time, np.ndarray)):
        return []
    if not isinstance(reach, Reach) or max(reach.x, reach.y) > 1:
        return []
    if (cell_count := _get_grid_size(ranges)[1]) > min(
        MIN_CELL_LIMIT + CELLS_PER_HIT * count, MAX_CELL_COUNT
    ):
        return []
    sample = time[:: count // ORDER_SAMPLE_ROWS + 1].tolist()
    if count > MIN_SAMPLED_ROWS:
        # This also holds if the times descend.
        is_dense = count * float(window.width) > MAX_OCCUPANCY * cell_count * (sample[-1] - sample[0])
        if is_dense or (sample != sorted(sample) and is_shuffled(time)):
            return []
    max_slice_count = min(4 * count // target.tile_rows, count)
    round_count = ceil(min(_count_key_ranges((min(sample), max(sample)), window), count) / target.threads)
    if (slice_count := min(max(round_count, 1) * target.threads, max_slice_count)) < 2:
        return [slice(0, count)]
    candidates = [_find_pause(time, window, index * count // slice_count) for index in range(1, slice_count)]
    starts = sorted({0, *candidates})
    return [slice(*bounds) for bounds in pairwise([0, *_confirm_pauses(target, time, window, starts), count])]


def _count_key_ranges(time_range: tuple[Any, Any], window: Window) -> float:
    """Return how many times ``MAX_KEY`` fits in ``time_range``, at ``MIN_KEYS_PER_WINDOW``."""
    width = float(window.width)
    return float(time_range[1] - time_range[0]) / width * MIN_KEYS_PER_WINDOW / MAX_KEY if width else 1


def _is_pause(window: Window, latest_before: Any, earliest_after: Any) -> bool:
    """The times are Python numbers, whose difference cannot wrap."""
    return bool(earliest_after - latest_before > window.width.item())


def _find_pause(time: Array, window: Window, row: int) -> int:
    """Return the row after the longest pause among the ``PAUSE_PROBE_ROWS`` rows around ``row``, or 0."""
    start = max(row - PAUSE_PROBE_ROWS // 2, 0)
    probe = time[start : start + PAUSE_PROBE_ROWS]
    latest, earliest = np.maximum.accumulate(probe)[:-1], np.minimum.accumulate(probe[::-1])[-2::-1]
    index = int((earliest / 2 - latest / 2).argmax())  # Halves, so that no difference overflows.
    return start + index + 1 if _is_pause(window, latest[index].item(), earliest[index].item()) else 0


def _confirm_pauses(target: Target, time: Array, window: Window, starts: list[int]) -> list[int]:
    """Return those of ``starts[1:]`` from which on all times are over a window after all earlier ones."""
    if len(starts) == 1:
        return []
    parts = [time[start:stop] for start, stop in pairwise([*starts, len(time)])]
    minima, maxima = zip(*target.map(lambda part: target.compute_min_max([part])[0], parts), strict=True)
    latest, earliest = accumulate(maxima[:-1], max), [*accumulate(minima[:0:-1], min)][::-1]
    return [
        row for row, *times in zip(starts[1:], latest, earliest, strict=True) if _is_pause(window, *times)
    ]


def label_time_series(
    target: Target, hits: PixelHits, reach: Neighbourhood, window: Window, ranges: Ranges, labels: Array
) -> int | None:
    """Label the clusters of ``hits``, a slice from ``split_time_series``, in order of their first rows.

    Args:
        ranges: Bounds on ``x`` and ``y``. Narrow bounds on ``time`` spare a pass.
        labels: Output. The cluster of each hit.

    Returns:
        The cluster count, or None if sorting the hits is cheaper or their time span overflows.
    """
    count, time, (pitch, cell_count) = len(labels), hits.time, _get_grid_size(ranges)
    time_range = ranges.get("time")
    if time_range is None or _count_key_ranges(time_range, window) > 1:
        time_range = target.compute_min_max([time])[0]
    min_time, max_time = time_range
    if not isfinite(time_span := max(max_time - min_time, float(window.width), 1e-290)):
        return None
    scale = MAX_KEY / time_span
    window_keys = float(window.width) * scale
    near_keys, far_keys = floor((window_keys + 1) / 2 - KEY_ERROR), ceil(window_keys + KEY_ERROR)
    series = _Series(hits.x, hits.y, time, window, time.dtype.type(min_time), scale, near_keys, far_keys)
    grid = _Grid(
        target.full(cell_count, EMPTY_CELL, np.int64),
        target.empty(count, np.int64),
        pitch,
        np.uint32(((ranges["x"][0] - 1) * pitch + ranges["y"][0] - 1) % 2**32),
        *_build_lane_tables(reach, pitch),
    )
    block = _Block(
        *np.empty((4, BLOCK_ROWS + SPARE_ELEMENTS), np.int32),
        *np.empty((3, len(LANE_X) * BLOCK_ROWS), np.int64),
    )
    parent, budget = target.empty(count, INDEX), np.array([SPARE_SEARCH_STEPS])
    target.launch(link_time_series, 1, count, series, grid, block, parent, budget)
    return label_components(target, parent, labels) if budget[0] >= 0 else None
