"""The GPU's linking for the common cases, on rows in any order and with no read between its launches.

Hits without a time are found through a hash table of pixels. Hits with a time are sorted by a quantised time,
and each scans the earlier hits of its window. Neither cost grows with the number of hits in a module.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import (
    ZEROS,
    Array,
    Column,
    Number,
    at,
    atomic_add,
    atomic_cas,
    device_function,
    dispatch,
    kernel,
    probe_index,
)
from hitmill.kernels.pixel.adjacency import (
    FloatWindow,
    Neighbourhood,
    PixelHits,
    Ranges,
    Reach,
    Window,
    create_radius,
    create_window,
    is_adjacent,
    is_neighbour,
    is_within_window,
    subtract_times,
)
from hitmill.kernels.pixel.column_ranges import compute_ranges
from hitmill.kernels.primitives.hash_table import (
    MULTIPLIER,
    NONE,
    HashTable,
    Keys,
    create_hash_table,
    has_equal_keys,
    hash_key,
    insert_row,
)
from hitmill.kernels.primitives.union_find import union_sets
from hitmill.kernels.targets.base import INDEX, Target

# The entries of ``Forest.status``.
DUPLICATE_COUNT, SCAN_BUDGET, IDS_DESCEND, IS_UNGROUPED, STATUS_SIZE = range(5)
SLOTS_PER_HIT = 3
"""At this load, a linear probe for an absent pixel reads 1.6 slots on average."""
MAX_HASHED_ROWS = 2**30
PROBES_PER_CHARGE = 64
"""A window scan spends one unit of the budget, which is the hit count, for this many probes."""
MAX_TIME_BITS = 50
"""A float64 offset is then exact to a fraction of a quantum."""


class Forest(NamedTuple):
    """The union-find forest of the hits. It is incomplete if ``status[SCAN_BUDGET]`` is negative."""

    parent: Array
    dropped: Column
    status: Array


class Duplicates(NamedTuple):
    flags: Array


@device_function
def _union_pair(forest: Forest, a: Number, b: Number) -> None:
    union_sets(forest.parent, a, b)


@device_function
def _flag_pair(duplicates: Duplicates, a: Number, b: Number) -> None:
    duplicates.flags[a] = True
    duplicates.flags[b] = True


record_pair = dispatch({Forest: _union_pair, Duplicates: _flag_pair})
"""``record_pair(output, a, b)``: link two hits in a ``Forest``, or flag both as ``Duplicates``."""


@device_function
def _skip_dropped(forest: Forest, row: Number) -> Number:
    """Whether the hit was dropped as a duplicate, in which case it is counted."""
    is_dropped = at(forest.dropped, row) != 0
    if is_dropped:
        atomic_add(forest.status, DUPLICATE_COUNT, 1)
    return is_dropped


class PixelIndex(NamedTuple):
    """An open-addressing hash table of pixels.

    Where each event and module is contiguous, it owns the slots beside its own rows, so that its probes stay
    in the cache. Otherwise all hits share all slots, and the ids are part of the key.
    """

    codes: Array
    """Each hit's pixel as one 32-bit number."""
    ids: Keys
    group_offsets: Array
    """For row ``i``, entry ``i + 1`` is the number of its group, from 1."""
    group_starts: Array
    slots: Array
    hit_count: int
    multiplier: np.uint64


@kernel
def encode_pixel(
    i: int, x: Array, y: Array, ids: Keys, pitch: np.uint32, origin: np.uint32, codes: Array, forest: Forest
) -> Number:
    """Initialise hit ``i``, and return whether it starts a group."""
    codes[i] = np.uint32(x[i]) * pitch + np.uint32(y[i]) - origin
    forest.parent[i] = i
    j = max(i - 1, 0)
    if at(ids.a, i) < at(ids.a, j) or (at(ids.a, i) == at(ids.a, j) and at(ids.b, i) < at(ids.b, j)):
        forest.status[IDS_DESCEND] = 1
    return i == 0 or not has_equal_keys(ids, i, ids, j)


@kernel
def store_group_start(i: int, index: PixelIndex, id_table: HashTable, status: Array) -> None:
    """Also detect an event and module that starts twice, which ascending ids rule out."""
    if index.group_offsets[i + 1] != index.group_offsets[i]:
        index.group_starts[index.group_offsets[i]] = i
        if status[IDS_DESCEND] != 0 and status[IS_UNGROUPED] == 0 and insert_row(id_table, i) != i:
            status[IS_UNGROUPED] = 1
    if i + 1 == index.hit_count:
        index.group_starts[index.group_offsets[i + 1]] = i + 1


@device_function
def _get_slot_range(index: PixelIndex, status: Array, i: int) -> tuple[Number, Number, Number]:
    """Return the first slot and the slot count of hit ``i``, and a salt that is 0 unless ids are hashed."""
    start = np.int64(0)
    stop = np.int64(index.hit_count)
    salt = np.uint32(0)
    if status[IS_UNGROUPED] != 0:
        salt = np.uint32(hash_key(index.ids, i, index.multiplier) | 1)
    else:
        start = np.int64(index.group_starts[index.group_offsets[i + 1] - 1])
        stop = np.int64(index.group_starts[index.group_offsets[i + 1]])
    return SLOTS_PER_HIT * start, np.uint32(SLOTS_PER_HIT * (stop - start)), salt


@device_function
def _hash_pixel(index: PixelIndex, code: Number, salt: Number, slot_count: Number) -> Number:
    mixed = (code + np.uint32(index.multiplier)) * np.uint32(0x61C88647) + salt
    mixed = (mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x2C1B3C6D)
    return np.uint32((np.uint64(mixed) * np.uint64(slot_count)) >> np.uint64(32))


@device_function
def _is_other_pixel(index: PixelIndex, row: Number, i: int, code: Number, salt: Number) -> Number:
    """Whether a slot that holds ``row`` is taken by another pixel than ``code`` of the group of hit ``i``."""
    return row >= 0 and (
        index.codes[row] != code or (salt != 0 and not has_equal_keys(index.ids, row, index.ids, i))
    )


@device_function
def _get_next_slot(slot: Number, slot_count: Number) -> Number:
    return slot + np.uint32(1) if slot + np.uint32(1) < slot_count else np.uint32(0)


@kernel
def insert_pixel(i: int, index: PixelIndex, status: Array, output: Forest | Duplicates) -> None:
    """The first hit to reach a pixel's slot represents it, and any other is recorded as a pair with it."""
    first_slot, slot_count, salt = _get_slot_range(index, status, i)
    code = index.codes[i]
    slot = _hash_pixel(index, code, salt, slot_count)
    row = atomic_cas(index.slots, first_slot + slot, NONE, i)
    while _is_other_pixel(index, row, i, code, salt):
        slot = _get_next_slot(slot, slot_count)
        row = atomic_cas(index.slots, first_slot + slot, NONE, i)
    if row >= 0:
        record_pair(output, i, row)


@device_function
def _find_pixel(
    index: PixelIndex,
    forest: Forest,
    i: int,
    code: Number,
    first_slot: Number,
    slot_count: Number,
    salt: Number,
) -> Number:
    """Return a hit on the pixel ``code`` in the group of hit ``i``, or ``NONE``."""
    slot = _hash_pixel(index, code, salt, slot_count)
    row = probe_index(index.slots, first_slot + slot)
    while _is_other_pixel(index, row, i, code, salt):
        slot = _get_next_slot(slot, slot_count)
        row = probe_index(index.slots, first_slot + slot)
    return row if row >= 0 and at(forest.dropped, row) == 0 else np.int32(NONE)


@kernel
def link_hashed(i: int, index: PixelIndex, pitch: np.uint32, reach: Reach, forest: Forest) -> None:
    """Wu's decision tree over the four preceding neighbours: at most four lookups and two unions."""
    if _skip_dropped(forest, i):
        return
    first_slot, slot_count, salt = _get_slot_range(index, forest.status, i)
    code = index.codes[i]
    one = np.uint32(1)
    has_corners = is_adjacent(reach, one, one)
    first = np.int32(NONE)
    second = np.int32(NONE)
    if reach.x != 0:
        first = _find_pixel(index, forest, i, code - pitch, first_slot, slot_count, salt)
    if reach.y != 0 and (first < 0 or not has_corners):  # (x - 1, y) touches the three other neighbours.
        second = _find_pixel(index, forest, i, code - one, first_slot, slot_count, salt)
        if has_corners:
            first = _find_pixel(index, forest, i, code - pitch + one, first_slot, slot_count, salt)
            if second < 0:
                second = _find_pixel(index, forest, i, code - pitch - one, first_slot, slot_count, salt)
    if first >= 0:
        union_sets(forest.parent, i, first)
    if second >= 0:
        union_sets(forest.parent, i, second)


class TimeIndex(NamedTuple):
    """Sorted keys of a hash of the ids, then the quantised time, then the row."""

    keys: Array
    row_bits: np.uint64
    time_bits: np.uint64
    id_mask: np.uint64
    time_origin: Number
    quanta_per_time: float


class TimedHits(NamedTuple):
    x: Array
    y: Array
    time: Array
    ids: Keys


@kernel
def encode_time(
    i: int, hits: TimedHits, window: Window, index: TimeIndex, multiplier: np.uint64, parent: Array
) -> None:
    offset = np.float64(subtract_times(window, hits.time[i], index.time_origin))
    bucket = np.uint64(hash_key(hits.ids, i, multiplier)) & index.id_mask
    position = (bucket << index.time_bits) | np.uint64(offset * index.quanta_per_time)
    index.keys[i] = (position << index.row_bits) | np.uint64(i)
    parent[i] = i


@kernel
def link_in_window(
    k: int,
    hits: TimedHits,
    index: TimeIndex,
    reach: Neighbourhood,
    window: Window,
    margin: np.uint64,
    forest: Forest,
    output: Forest | Duplicates,
) -> None:
    """Scan the keys before key ``k`` up to ``margin`` quanta, and test each candidate exactly."""
    row_mask = (np.uint64(1) << index.row_bits) - np.uint64(1)
    position = index.keys[k] >> index.row_bits
    i = np.int64(index.keys[k] & row_mask)
    if _skip_dropped(forest, i):
        return
    x = hits.x[i]
    y = hits.y[i]
    for step in range(1, k + 1):
        key = probe_index(index.keys, k - step)
        if position - (key >> index.row_bits) > margin:
            return
        j = np.int64(key & row_mask)
        if (
            is_neighbour(reach, x, y, hits.x[j], hits.y[j])
            and is_within_window(window, max(hits.time[i], hits.time[j]), min(hits.time[i], hits.time[j]))
            and has_equal_keys(hits.ids, i, hits.ids, j)
            and at(forest.dropped, j) == 0
        ):
            record_pair(output, i, j)
        if step & (PROBES_PER_CHARGE - 1) == 0 and atomic_add(forest.status, SCAN_BUDGET, -1) <= 0:
            return


def link_on_gpu(
    target: Target,
    hits: PixelHits,
    ranges: Ranges,
    reach: Neighbourhood,
    window: Window,
    drop_duplicates: bool,
) -> Forest | None:
    """Link ``hits``, which are not empty.

    Args:
        ranges: Those of ``x`` and ``y``. Those of ``time``, ``event`` and ``module`` spare a synchronisation.
        drop_duplicates: Flag all copies of a repeated hit in ``Forest.dropped``, and link none of them.

    Returns:
        The forest, or None if neither index suits the reach and the ranges.
    """
    hit_count = len(hits.x)
    forest = Forest(target.empty(hit_count, INDEX), ZEROS, target.zeros(STATUS_SIZE, np.int64))
    duplicates = Duplicates(target.zeros(hit_count, np.bool_)) if drop_duplicates else None
    if not isinstance(hits.time, np.generic):
        return _link_by_time(target, hits, ranges, reach, window, forest, duplicates)
    return (
        _link_by_hash(target, hits, ranges, reach, forest, duplicates) if isinstance(reach, Reach) else None
    )


def _link_by_hash(
    target: Target,
    hits: PixelHits,
    ranges: Ranges,
    reach: Reach,
    forest: Forest,
    duplicates: Duplicates | None,
) -> Forest | None:
    (x_min, x_max), (y_min, y_max), hit_count = ranges["x"], ranges["y"], len(hits.x)
    pitch = y_max - y_min + 2  # The spare cell and the spare line keep a neighbour's code from wrapping.
    if max(reach.x, reach.y) > 1 or (x_max - x_min + 3) * pitch >= 2**32 or hit_count > MAX_HASHED_ROWS:
        return None
    ids, codes = Keys(hits.event, hits.module), target.empty(hit_count, np.uint32)
    origin = np.uint32(((x_min - 1) * pitch + y_min - 1) % 2**32)
    offsets = target.scan(
        encode_pixel, hit_count, hits.x, hits.y, ids, np.uint32(pitch), origin, codes, forest
    )
    slots = target.full(SLOTS_PER_HIT * hit_count, NONE, INDEX)
    index = PixelIndex(codes, ids, offsets, target.empty(hit_count + 1, INDEX), slots, hit_count, MULTIPLIER)
    target.launch(
        store_group_start, hit_count, index, create_hash_table(target, ids, hit_count), forest.status
    )
    target.launch(insert_pixel, hit_count, index, forest.status, duplicates or forest)
    forest = forest._replace(dropped=duplicates.flags) if duplicates else forest
    target.launch(link_hashed, hit_count, index, np.uint32(pitch), reach, forest)
    return forest


def _link_by_time(
    target: Target,
    hits: PixelHits,
    ranges: Ranges,
    reach: Neighbourhood,
    window: Window,
    forest: Forest,
    duplicates: Duplicates | None,
) -> Forest | None:
    names = [name for name in ("time", "event", "module") if not isinstance(getattr(hits, name), np.generic)]
    ranges = ranges | compute_ranges(target, hits, [name for name in names if name not in ranges])
    hit_count, (time_min, time_max) = len(hits.x), ranges["time"]
    if time_max - time_min == np.inf:
        return None
    row_bits = (hit_count - 1).bit_length()
    id_count = prod(ranges[name][1] - ranges[name][0] + 1 for name in names[1:])
    id_bits = min(id_count.bit_length() + 2, row_bits) if id_count > 1 else 0
    time_bits = min(64 - row_bits - id_bits, MAX_TIME_BITS)
    index = TimeIndex(
        target.empty(hit_count, np.uint64),
        np.uint64(row_bits),
        np.uint64(time_bits),
        id_mask=np.uint64(2**id_bits - 1),
        time_origin=np.float64(time_min) if isinstance(window, FloatWindow) else np.uint64(time_min % 2**64),
        quanta_per_time=(2**time_bits - 1) / max(time_max - time_min, 1e-290),
    )
    timed_hits = TimedHits(hits.x, hits.y, hits.time, Keys(hits.event, hits.module))
    target.launch(encode_time, hit_count, timed_hits, window, index, MULTIPLIER, forest.parent)
    target.sort(index.keys)
    forest.status[SCAN_BUDGET : SCAN_BUDGET + 1].fill(hit_count)

    def scan_windows(reach: Neighbourhood, window: Window, output: Forest | Duplicates) -> None:
        margin = np.uint64(min(float(window.width) * index.quanta_per_time + 2, 2**time_bits))
        target.launch(link_in_window, hit_count, timed_hits, index, reach, window, margin, forest, output)

    if duplicates:
        scan_windows(create_radius(hits.x, 0), create_window(hits.time, 0), duplicates)
        forest = forest._replace(dropped=duplicates.flags)
    scan_windows(reach, window, forest)
    return forest
