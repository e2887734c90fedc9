"""The CPU's backward scan for integer positions: it tests 64 earlier hits at a time against a bounding box.

The box test uses the low 16 bits of each position, so it can pass a distant hit but never misses a neighbour.
``is_neighbour`` then decides.
"""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from hitmill.kernels.language import Array, Column, Number, at, cpu_kernel, device_function, dispatch
from hitmill.kernels.pixel.adjacency import (
    GroupedHits,
    Neighbourhood,
    Reach,
    Window,
    is_neighbour,
    is_within_window,
)
from hitmill.kernels.primitives.union_find import find_root
from hitmill.kernels.targets.base import INDEX
from hitmill.kernels.targets.cpu import CpuTarget

BLOCK_ROWS = 64
MAX_HALF_WIDTH = 2**15
MAX_BOX_REACH = 2**62
STEPS_PER_HIT = 40
"""A step is a block or a hit in the box. With more on average, a sorted index is faster."""
MAX_GROUP_ROWS = 2048
"""Without a time window, groups of a larger mean size are not worth a trial."""
MIN_TRIAL_ROWS = 1024
"""The scan gives up when it exceeds the steps of the rows so far, plus those of this many and a sixteenth."""


class UnorderedHits(NamedTuple):
    """Hits whose groups may be interleaved, and in no order of time."""

    x: Array
    y: Array
    event: Column
    module: Column
    time: Column
    dropped: Column


class BoxAxis(NamedTuple):
    positions: Array
    """The low 16 bits of each position, after ``BLOCK_ROWS`` entries of padding."""
    reach: int
    span: int
    """Twice ``reach``, as far as 16 bits hold it."""


@intrinsic  # type: ignore[untyped-decorator]
def _find_box_hits(typing_context: Any, x: Any, y: Any, row: Any, stop: Any) -> Any:
    """Return a bit for each of the ``BLOCK_ROWS`` rows before ``stop`` that is in the box around ``row``."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        i16, i32, i64 = map(ir.IntType, (16, 32, 64))
        vector = ir.VectorType(i16, BLOCK_ROWS)

        def broadcast(value: Any) -> Any:
            first = builder.insert_element(vector(None), value, i32(0))
            return builder.shuffle_vector(first, first, ir.VectorType(i32, BLOCK_ROWS)(None))

        def test_axis(axis: Any) -> Any:
            positions, reach, span = (builder.extract_value(axis, i) for i in range(3))
            own = builder.load(builder.gep(positions, [builder.add(arguments[2], i64(BLOCK_ROWS))]))
            block = builder.bitcast(builder.gep(positions, [arguments[3]]), vector.as_pointer())
            offsets = builder.sub(
                builder.load(block, align=2), broadcast(builder.sub(own, builder.trunc(reach, i16)))
            )
            return builder.icmp_unsigned("<=", offsets, broadcast(builder.trunc(span, i16)))

        return builder.bitcast(builder.and_(test_axis(arguments[0]), test_axis(arguments[1])), i64)

    return types.uint64(x, y, types.int64, types.int64), generate


@device_function
def _is_linked_in_group(hits: GroupedHits, reach: Neighbourhood, window: Window, i: int, j: int) -> Number:
    return is_neighbour(reach, hits.x[i], hits.y[i], hits.x[j], hits.y[j]) & (at(hits.dropped, j) == 0)


@device_function
def _is_linked_in_any_order(
    hits: UnorderedHits, reach: Neighbourhood, window: Window, i: int, j: int
) -> Number:
    times = at(hits.time, i), at(hits.time, j)
    return (
        _is_linked_in_group(hits, reach, window, i, j)  # type: ignore[arg-type]
        & (at(hits.event, i) == at(hits.event, j))
        & (at(hits.module, i) == at(hits.module, j))
        & is_within_window(window, max(times[0], times[1]), min(times[0], times[1]))
    )


_is_linked = dispatch({GroupedHits: _is_linked_in_group, UnorderedHits: _is_linked_in_any_order})


@device_function
def _create_axis(positions: Array, reach: int) -> BoxAxis:
    return BoxAxis(positions, min(reach, MAX_HALF_WIDTH), min(2 * min(reach, MAX_HALF_WIDTH), 2**16 - 1))


@device_function
def create_box(positions: tuple[Array, Array], box_reach: tuple[int, int]) -> tuple[BoxAxis, BoxAxis]:
    """Return the axes x and y. The caller fills ``positions``."""
    return _create_axis(positions[0], box_reach[0]), _create_axis(positions[1], box_reach[1])


@device_function
def link_to_box(
    i: int,
    oldest: int,
    hits: GroupedHits | UnorderedHits,
    reach: Neighbourhood,
    window: Window,
    x: BoxAxis,
    y: BoxAxis,
    parent: Array,
) -> int:
    """Add hit ``i`` to the forest, linked to its neighbours from row ``oldest`` on. Returns the steps."""
    parent[i], root, stop, step_count = i, i, oldest if at(hits.dropped, i) else i, 0
    while stop > oldest:
        start = stop - BLOCK_ROWS
        first = max(start, oldest)
        candidates: Number = _find_box_hits(x, y, i, stop) >> np.uint64(first - start)
        stop, step_count = start, step_count + 1
        while candidates:
            j = first + np.int64(trailing_zeros(candidates))
            candidates, step_count = candidates & (candidates - np.uint64(1)), step_count + 1
            if parent[j] != root and _is_linked(hits, reach, window, i, j):
                other = find_root(parent, j)
                root, other = min(root, other), max(root, other)
                parent[other] = parent[j] = root
    parent[i] = root
    return step_count


@cpu_kernel
def link_within_boxes(
    _: int,
    count: int,
    hits: GroupedHits,
    reach: Neighbourhood,
    window: Window,
    box_reach: tuple[int, int],
    positions: tuple[Array, Array],
    steps_per_hit: int,
    parent: Array,
) -> bool:
    """Union-find by a backward scan over each hit's group and time window. Returns false if it gives up."""
    x, y = create_box(positions, box_reach)
    for i in range(count):
        x.positions[BLOCK_ROWS + i], y.positions[BLOCK_ROWS + i] = hits.x[i], hits.y[i]
    oldest, budget = 0, steps_per_hit * (MIN_TRIAL_ROWS + count // 16)
    for i in range(count):
        oldest = i if hits.segment_flags[i] else oldest
        while not is_within_window(window, at(hits.time, i), at(hits.time, oldest)):
            oldest += 1
        budget += steps_per_hit - link_to_box(i, oldest, hits, reach, window, x, y, parent)
        if budget < 0:
            return False
    return True


def get_box_reach(reach: Neighbourhood) -> tuple[int, int]:
    """Return bounds on the distance of linked integer positions along x and y, up to ``MAX_BOX_REACH``."""
    if isinstance(reach, Reach):
        return int(reach.x), int(reach.y)
    return (min(int(sqrt(reach.squared) * (1 + 1e-12)), MAX_BOX_REACH),) * 2


def link_by_box_scan(
    target: CpuTarget, hits: GroupedHits, reach: Neighbourhood, window: Window
) -> Array | None:
    """Return the forest of ``hits`` with integer positions, or None if they have too many candidates."""
    count = len(hits.x)
    if isinstance(hits.time, np.generic) and count > MAX_GROUP_ROWS * np.count_nonzero(hits.segment_flags):
        return None
    positions = target.empty(count + BLOCK_ROWS, np.uint16), target.empty(count + BLOCK_ROWS, np.uint16)
    parent, box = target.empty(count, INDEX), (get_box_reach(reach), positions)
    is_complete = target.call(link_within_boxes, count, hits, reach, window, *box, STEPS_PER_HIT, parent)
    return parent if is_complete else None
