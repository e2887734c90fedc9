"""Finds the groups of hits that can be linked, and sorts the rows only if a group is not contiguous."""

from math import isqrt
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Column, Number, at, cpu_kernel, device_function, kernel
from hitmill.kernels.pixel.adjacency import PixelHits, Window, is_within_window
from hitmill.kernels.pixel.time_order import sort_by_time
from hitmill.kernels.primitives.counting_sort import get_permutation, group_items
from hitmill.kernels.primitives.hash_table import Keys, build_hash_table, find_repeated_key
from hitmill.kernels.primitives.sort import gather, sort_indices
from hitmill.kernels.primitives.union_find import label_components
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.targets.cpu import CpuTarget

# How a hit follows the one before it. Anything but the first starts a group.
FOLLOWS, AFTER_PAUSE, HIGHER_ID, LOWER_ID, EARLIER_TIME = np.arange(5, dtype=np.uint8)
ASCENDING_FLAGS = range(LOWER_ID)
MIN_PROBED_ROWS = 1 << 16
LOOKAHEAD_ROWS = 1 << 12
NO_ID = np.int32(0)


class SortedGroups(NamedTuple):
    permutation: Array
    """The rows in linking order."""
    time: Column
    """In that order."""
    segment_flags: Array


@device_function
def _compare_next_row(i: int, event: Column, module: Column, time: Column, window: Window) -> Number:
    """Return how row ``i + 1`` follows row ``i``. Free of branches, so that a CPU does many rows at once."""
    same_event = at(event, i + 1) == at(event, i)
    same = same_event & (at(module, i + 1) == at(module, i))
    lower = (at(event, i + 1) < at(event, i)) | (same_event & (at(module, i + 1) < at(module, i)))
    by_time = FOLLOWS if is_within_window(window, at(time, i + 1), at(time, i)) else AFTER_PAUSE
    by_time = EARLIER_TIME if at(time, i + 1) < at(time, i) else by_time
    by_id = LOWER_ID if lower else HIGHER_ID
    return by_time if same else by_id


@kernel
def flag_segment(i: int, event: Column, module: Column, time: Column, window: Window, flags: Array) -> None:
    flags[i + 1] = _compare_next_row(i, event, module, time, window)


@cpu_kernel
def flag_segments_in_order(
    _: int, start: int, stop: int, event: Column, module: Column, time: Column, window: Window, flags: Array
) -> Number:
    """Flag the rows from ``start`` to ``stop``, and return their highest flag."""
    flags[0], max_flag = HIGHER_ID, FOLLOWS
    for i in range(max(start - 1, 0), stop - 1):
        flags[i + 1] = flag = _compare_next_row(i, event, module, time, window)
        max_flag = max(max_flag, flag)
    return max_flag


@kernel
def is_id_change(i: int, segment_flags: Array) -> bool:
    return bool(segment_flags[i] >= HIGHER_ID)


def _flag_rows(
    target: Target, row_count: int, columns: tuple[Column, ...], window: Window
) -> tuple[Array, int | None]:
    """Return ``compute_segment_flags`` and, where that costs no synchronisation, the highest flag."""
    flags = target.empty(row_count, np.uint8)
    if not row_count:
        return flags, 0
    if not isinstance(target, CpuTarget):
        flags[:1].fill(HIGHER_ID)
        target.launch(flag_segment, row_count - 1, *columns, window, flags)
        return flags, None
    if row_count <= target.tile_rows // 4:  # This is one sweep, and most calls are small.
        return flags, target.call(flag_segments_in_order, 0, row_count, *columns, window, flags)
    max_flags = target.map(
        lambda rows: target.call(flag_segments_in_order, rows.start, rows.stop, *columns, window, flags),
        target.split_into_sweeps(row_count),
    )
    return flags, max(max_flags)


def compute_segment_flags(
    target: Target, row_count: int, columns: tuple[Column, ...], window: Window
) -> Array:
    """Return how each row follows the one before it, by the ``columns`` event, module and time."""
    return _flag_rows(target, row_count, columns, window)[0]


def find_groups(target: Target, hits: PixelHits, window: Window) -> Array | None:
    """Return ``GroupedHits.segment_flags``, or None if the rows are not in an order that linking can use."""
    row_count, columns = len(hits.x), (hits.event, hits.module, hits.time)
    # Among so many shuffled rows, two of one group are all but certain.
    is_probed = row_count >= MIN_PROBED_ROWS and not target.on_gpu
    for length in (min(8 * isqrt(row_count), row_count), row_count) if is_probed else (row_count,):
        segment_flags, max_flag = _flag_rows(target, length, columns, window)
        max_flag = int(segment_flags.max()) if max_flag is None else max_flag
        if max_flag not in ASCENDING_FLAGS and (
            max_flag == EARLIER_TIME or _has_repeated_ids(target, hits, segment_flags)
        ):
            return None
    return segment_flags


def starts_ascending(target: CpuTarget, hits: PixelHits, window: Window) -> bool:
    """Whether ``hits`` are many, and a sample at their start is in order of event, module and time."""
    row_count, columns = len(hits.x), (hits.event, hits.module, hits.time)
    if row_count < MIN_PROBED_ROWS:
        return False
    return _flag_rows(target, min(8 * isqrt(row_count), row_count), columns, window)[1] in ASCENDING_FLAGS


def find_ascending_groups(
    target: CpuTarget, hits: PixelHits, window: Window, rows: slice, segment_flags: Array
) -> slice | None:
    """Flag the groups that start within ``rows``. Concurrent calls for other rows store the same flags.

    Returns:
        The rows of these groups, or None if ``rows`` are not in order of event, module and time.
    """
    arguments = hits.event, hits.module, hits.time, window, segment_flags
    row_count, length = len(segment_flags), LOOKAHEAD_ROWS
    flagged_stop = min(rows.stop + length, row_count)
    if target.call(flag_segments_in_order, rows.start, flagged_stop, *arguments) not in ASCENDING_FLAGS:
        return None
    start = _find_next_group(segment_flags[: rows.stop], rows.start)
    if start == rows.stop:
        return slice(start, start)
    while (stop := _find_next_group(segment_flags[:flagged_stop], rows.stop)) == flagged_stop < row_count:
        length *= 2
        checked_stop, flagged_stop = flagged_stop, min(flagged_stop + length, row_count)
        target.call(flag_segments_in_order, checked_stop, flagged_stop, *arguments)
    return slice(start, stop)


def _has_repeated_ids(target: Target, hits: PixelHits, segment_flags: Array) -> bool:
    starts, has_repeat = (
        target.select(is_id_change, len(segment_flags), segment_flags),
        target.zeros(1, np.bool_),
    )
    ids = Keys(gather(target, hits.event, starts), gather(target, hits.module, starts))
    target.launch(find_repeated_key, len(starts), build_hash_table(target, ids, len(starts))[1], has_repeat)
    return bool(has_repeat[0])


def sort_groups(target: Target, hits: PixelHits, window: Window) -> SortedGroups:
    """Bring each group's rows together, in order of time. The groups come in no particular order."""
    row_count, (id_numbers, id_count) = len(hits.x), _number_ids(target, hits)
    if isinstance(hits.time, np.generic):
        permutation, time = (
            get_permutation(target, group_items(target, id_numbers, id_count, stable=False)),
            hits.time,
        )
    elif id_count == 1 and not target.on_gpu and (sorted_times := sort_by_time(target, hits.time)):
        permutation, time = sorted_times
    else:
        permutation = sort_indices(target, row_count, [id_numbers, hits.time])
        time = gather(target, hits.time, permutation)
    ids = NO_ID if id_count == 1 else gather(target, id_numbers, permutation)
    return SortedGroups(
        permutation, time, compute_segment_flags(target, row_count, (ids, NO_ID, time), window)
    )


def _number_ids(target: Target, hits: PixelHits) -> tuple[Column, int]:
    """Return a dense number for each hit's event and module, and the count of distinct numbers."""
    if isinstance(hits.event, np.generic) and isinstance(hits.module, np.generic):
        return NO_ID, 1
    id_numbers = target.empty(len(hits.x), INDEX)
    _, representatives = build_hash_table(target, Keys(hits.event, hits.module), len(id_numbers))
    return id_numbers, label_components(target, representatives, id_numbers)


def split_into_tiles(target: Target, segment_flags: Array, max_rows: int) -> list[slice]:
    """Return slices of whole groups. Each ends at the first group start after about ``max_rows`` rows."""
    tiles, start, row_count = [], 0, len(segment_flags)
    length = target.get_tile_length(row_count, max_rows)
    while start < row_count:
        stop = _find_next_group(segment_flags, start + length)
        tiles.append(slice(start, stop))
        start = stop
    return tiles


def _find_next_group(segment_flags: Array, row: int) -> int:
    """Return the first row from ``row`` on that starts a group, or the number of rows."""
    if row >= len(segment_flags):
        return len(segment_flags)
    row += int(segment_flags[row:].view(np.bool_).argmax())  # On flags, argmax stops at the first one.
    return row if segment_flags[row] else len(segment_flags)
