"""The neighbour index for a large reach or a radius. A hit's cost does not depend on how many it reaches.

The hits are sorted into cells so small that all hits of a cell are linked, and in Morton order within a cell.
Consecutive linked hits form a chain, so a hit has only a few chains in reach and needs one link to each. It
finds that link in a bounding volume hierarchy over the sorted hits, usually in log n steps. The cells
affect only the speed: every link is tested exactly. Compare Prokopenko et al., "Fast tree-based algorithms
for DBSCAN for low-dimensional data on GPUs" (2023).
"""

from math import sqrt
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import ZEROS, Array, Column, Number, at, device_function, kernel
from hitmill.kernels.pixel.adjacency import (
    FloatRadius,
    GroupedHits,
    IntegerWindow,
    Neighbourhood,
    Reach,
    Window,
    create_window,
    is_neighbour,
    is_within_window,
    subtract_times,
)
from hitmill.kernels.pixel.sorted_search import is_unflagged
from hitmill.kernels.primitives.sort import gather, sort_indices
from hitmill.kernels.primitives.union_find import find_root, make_singleton_sets, union_sets
from hitmill.kernels.targets.base import INDEX, Target

SUBCELLS = 1024
"""The steps of the Morton order along each side of a cell."""
MAX_CELL = 1e300


class Bounds(NamedTuple):
    """A sorted column, and its range in each aligned block of ``length = 2, 4, 8, ...`` hits.

    The block from hit ``start`` has the index ``start + length / 2 - 1``, as in an in-order traversal.
    """

    values: Column
    minima: Column
    maxima: Column


class CellTree(NamedTuple):
    group: Array
    x: Bounds
    y: Bounds
    time: Bounds
    hit_count: int


@kernel
def assign_cell(
    i: int, values: Array, kind: Window, origin: Number, side: float, axis: int, cells: Array, codes: Array
) -> None:
    """Store the cell along one axis, and add the position within it to the hit's Morton code."""
    position = min(max(np.float64(subtract_times(kind, values[i], origin)) / side, -MAX_CELL), MAX_CELL)
    cells[i] = np.floor(position)
    bits = np.int64(min((position - cells[i]) * SUBCELLS, SUBCELLS - 1.0))
    bits = (bits | (bits << 16)) & 0x030000FF
    bits = (bits | (bits << 8)) & 0x0300F00F
    bits = (bits | (bits << 4)) & 0x030C30C3
    bits = (bits | (bits << 2)) & 0x09249249
    codes[i] += bits << axis


@kernel
def merge_bounds(block: int, half_length: int, minima: Array, maxima: Array, bounds: Bounds) -> None:
    """Combine the ``minima`` and ``maxima`` of the two halves of a block."""
    node = (2 * block + 1) * half_length - 1
    left = node - (half_length >> 1)
    bounds.minima[node] = min(minima[left], minima[left + half_length])
    bounds.maxima[node] = max(maxima[left], maxima[left + half_length])


@device_function
def _get_nearest(bounds: Bounds, i: int, start: Number, length: Number) -> Number:
    """Return the value in the range of a block that is nearest to that of hit ``i``."""
    if length == 1:
        return at(bounds.values, start)
    node = start + (length >> 1) - 1
    return min(max(at(bounds.values, i), at(bounds.minima, node)), at(bounds.maxima, node))


@device_function
def _may_link(
    tree: CellTree, reach: Neighbourhood, window: Window, i: int, start: Number, length: Number
) -> Number:
    """Whether hit ``i`` reaches the bounding box of a block. For a single hit the test is exact."""
    time = at(tree.time.values, i)
    nearest_time = _get_nearest(tree.time, i, start, length)
    return is_within_window(window, max(time, nearest_time), min(time, nearest_time)) and is_neighbour(
        reach,
        tree.x.values[i],
        tree.y.values[i],
        _get_nearest(tree.x, i, start, length),
        _get_nearest(tree.y, i, start, length),
    )


@kernel
def starts_chain(i: int, tree: CellTree, reach: Neighbourhood, window: Window) -> Number:
    return i == 0 or tree.group[i] != tree.group[i - 1] or not _may_link(tree, reach, window, i, i - 1, 1)


@kernel
def store_chain_start(i: int, chain_offsets: Array, chain_starts: Array) -> None:
    if chain_offsets[i + 1] != chain_offsets[i]:
        chain_starts[chain_offsets[i]] = i


@kernel
def join_chain(i: int, chain_offsets: Array, chain_starts: Array, chain_stops: Array, parent: Array) -> None:
    parent[i] = chain_starts[chain_offsets[i + 1] - 1]
    chain_stops[i] = chain_starts[chain_offsets[i + 1]]


@kernel
def link_chains(
    i: int, tree: CellTree, reach: Neighbourhood, window: Window, chain_stops: Array, parent: Array
) -> None:
    """Visit the blocks after the chain of hit ``i``, depth first. A connected chain is skipped whole."""
    start = np.int64(chain_stops[i])
    length = start & -start
    while start < tree.hit_count and tree.group[start] == tree.group[i]:
        if start + length > tree.hit_count:
            length >>= 1
        elif not _may_link(tree, reach, window, i, start, length):
            start += length
            length = start & -start
        elif length == 1 or find_root(parent, i) == find_root(parent, start):
            union_sets(parent, i, start)
            start = np.int64(chain_stops[start])
            length = start & -start
        else:
            length >>= 1


@kernel
def union_permuted(i: int, links: Array, permutation: Array, parent: Array) -> None:
    if links[i] != i:
        union_sets(parent, permutation[i], permutation[links[i]])


def link_by_cell_tree(
    target: Target, hits: GroupedHits, group: Array, reach: Neighbourhood, window: Window
) -> Array:
    """Return the union-find forest of ``hits``. ``group`` has the number of each hit's group."""
    parent, reaches = make_singleton_sets(target, len(group)), [reach]
    if isinstance(reach, Reach) and not reach.corners:  # Only a cell within one row or column is all linked.
        reaches = [reach._replace(x=np.uint64(0)), reach._replace(y=np.uint64(0))]
    for neighbourhood in reaches:
        permutation = _sort_by_cell(target, hits, group, neighbourhood, window)
        if hits.dropped is not ZEROS:
            is_dropped = gather(target, hits.dropped, permutation)
            permutation = gather(target, permutation, target.select(is_unflagged, len(group), is_dropped))
        x, y, time = (
            _build_bounds(target, gather(target, column, permutation))
            for column in (hits.x, hits.y, hits.time)
        )
        tree = CellTree(gather(target, group, permutation), x, y, time, len(permutation))
        links = _link_sorted_hits(target, tree, neighbourhood, window)
        target.launch(union_permuted, tree.hit_count, links, permutation, parent)
    return parent


def _sort_by_cell(
    target: Target, hits: GroupedHits, group: Array, reach: Neighbourhood, window: Window
) -> Array:
    if isinstance(reach, Reach):
        side_x, side_y = float(reach.x) + 1, float(reach.y) + 1
    else:
        side = sqrt(reach.squared / 2)
        side_x = side_y = side * (1 - 1e-9) if isinstance(reach, FloatRadius) else side // 1 + 1
    duration = float(window.width) + isinstance(window, IntegerWindow)
    keys, codes = [group], target.zeros(len(group), np.int64)
    for axis, (values, side) in enumerate([(hits.time, duration), (hits.x, side_x), (hits.y, side_y)]):
        cells = values
        if side and not isinstance(values, np.generic):
            kind, origin, cells = create_window(values, 0), 0.0, target.empty(len(group), np.float64)
            if isinstance(kind, IntegerWindow):
                origin = np.uint64(target.compute_min_max([values])[0][0] % 2**64)  # type: ignore[assignment]
            target.launch(assign_cell, len(group), values, kind, origin, side, axis, cells, codes)
        keys.append(cells)
    return sort_indices(target, len(group), [*keys, codes])


def _build_bounds(target: Target, values: Column) -> Bounds:
    if isinstance(values, np.generic):
        return Bounds(values, values, values)
    count = len(values)
    bounds = Bounds(values, target.empty(count, values.dtype), target.empty(count, values.dtype))
    for level in range(1, count.bit_length()):
        halves = (values, values) if level == 1 else bounds[1:]
        target.launch(merge_bounds, count >> level, 1 << level - 1, *halves, bounds)
    return bounds


def _link_sorted_hits(target: Target, tree: CellTree, reach: Neighbourhood, window: Window) -> Array:
    count = tree.hit_count
    offsets = target.scan(starts_chain, count, tree, reach, window)
    starts = target.full(count + 1, count, INDEX)
    stops, links = target.empty(count, INDEX), target.empty(count, INDEX)
    target.launch(store_chain_start, count, offsets, starts)
    target.launch(join_chain, count, offsets, starts, stops, links)
    target.launch(link_chains, count, tree, reach, window, stops, links)
    return links
