"""The neighbour index that suits any hits: sorted by pixel, each searches the columns within its reach."""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import ZEROS, Array, Column, Number, at, cast_like, device_function, kernel
from hitmill.kernels.pixel.adjacency import (
    GroupedHits,
    Reach,
    Window,
    get_distance,
    is_adjacent,
    is_within_window,
)
from hitmill.kernels.primitives.sort import gather, sort_indices
from hitmill.kernels.primitives.union_find import make_singleton_sets, union_sets, unpermute_forest
from hitmill.kernels.targets.base import INDEX, Target


class SortedHits(NamedTuple):
    """Hits in order of group, x, y and time."""

    group: Array
    x: Array
    y: Array
    time: Column
    hit_count: int
    y_limit: np.integer


@device_function
def _is_in_column(hits: SortedHits, j: int, k: int, y: Number) -> Number:
    return k < hits.hit_count and hits.group[k] == hits.group[j] and hits.x[k] == hits.x[j] and hits.y[k] <= y


@device_function
def _find_column_end(hits: SortedHits, j: int, y: Number) -> int:
    """Return the first hit after ``j`` in another column or beyond ``y``, by a galloping search."""
    low = j
    step = 1
    while _is_in_column(hits, j, low + step, y):
        low += step
        step *= 2
    while step > 1:
        step >>= 1
        if _is_in_column(hits, j, low + step, y):
            low += step
    return low + 1


@device_function
def _link_to_pixel(hits: SortedHits, i: int, start: int, window: Window, parent: Array) -> int:
    """Link hit ``i`` to the hits just before and after it on the pixel at ``start``, and return its end.

    The pixel's other hits are chained to those two.
    """
    time = at(hits.time, i)
    stop = _find_column_end(hits, start, hits.y[start])
    low = start
    high = stop
    while low < high:
        middle = (low + high) >> 1
        if at(hits.time, middle) < time:
            low = middle + 1
        else:
            high = middle
    if low < stop and is_within_window(window, at(hits.time, low), time):
        union_sets(parent, i, low)
    if low > start and is_within_window(window, time, at(hits.time, low - 1)):
        union_sets(parent, i, low - 1)
    return stop


@device_function
def _is_in_reach(hits: SortedHits, i: int, j: int, reach: Reach) -> Number:
    """Whether ``j`` is a hit in a column that hit ``i`` reaches."""
    return (
        j < hits.hit_count
        and hits.group[j] == hits.group[i]
        and get_distance(hits.x[j], hits.x[i]) <= reach.x
    )


@device_function
def _is_touching(hits: SortedHits, i: int, j: int, reach: Reach) -> Number:
    return is_adjacent(reach, get_distance(hits.x[j], hits.x[i]), get_distance(hits.y[j], hits.y[i]))


@device_function
def _skip_low_hits(hits: SortedHits, i: int, start: Number, reach: Reach) -> Number:
    """Return the first hit from ``start``, in a later column, whose y is high enough to touch hit ``i``."""
    j = start
    margin = reach.y if reach.corners else np.uint64(0)
    while _is_in_reach(hits, i, j, reach) and hits.y[j] < hits.y[i] and not _is_touching(hits, i, j, reach):
        j = _find_column_end(hits, j, cast_like(hits.y, np.uint64(hits.y[i]) - margin - np.uint64(1)))
    return j


@kernel
def link_sorted(i: int, hits: SortedHits, reach: Reach, window: Window, hints: Array, parent: Array) -> None:
    """Visit each occupied pixel that sorts after hit ``i`` and touches it.

    A hit leaves the next one of its column a hint: where to start in the later columns. 0 is no hint.
    """
    j = i + 1
    while _is_in_column(hits, i, j, hits.y_limit) and _is_touching(hits, i, j, reach):
        j = _link_to_pixel(hits, i, j, window, parent)
    hint = np.int64(hints[i])
    j = _skip_low_hits(hits, i, hint if hint else _find_column_end(hits, i, hits.y_limit), reach)
    if _is_in_column(hits, i, i + 1, hits.y_limit):
        hints[i + 1] = j
    while _is_in_reach(hits, i, j, reach):
        if _is_touching(hits, i, j, reach):
            j = _link_to_pixel(hits, i, j, window, parent)
        elif get_distance(hits.x[j], hits.x[i]) == reach.x and hits.y[j] > hits.y[i]:
            return
        else:
            j = _skip_low_hits(
                hits, i, j if hits.y[j] < hits.y[i] else _find_column_end(hits, j, hits.y_limit), reach
            )


@kernel
def is_unflagged(i: int, flags: Array) -> bool:
    return bool(flags[i] == 0)


def link_by_sorted_search(
    target: Target, grouped: GroupedHits, group: Array, reach: Reach, window: Window
) -> Array:
    """Return the union-find forest of ``grouped``. ``group`` has the number of each hit's group."""
    permutation, parent = (
        sort_indices(target, len(group), [group, grouped.x, grouped.y]),
        None,
    )  # Time stays in order.
    if grouped.dropped is not ZEROS:
        parent = make_singleton_sets(target, len(permutation))
        kept_rows = target.select(
            is_unflagged, len(permutation), gather(target, grouped.dropped, permutation)
        )
        permutation, group = gather(target, permutation, kept_rows), gather(target, group, kept_rows)
    x, y, time = (gather(target, column, permutation) for column in (grouped.x, grouped.y, grouped.time))
    hits = SortedHits(group, x, y, time, len(permutation), y.dtype.type(np.iinfo(y.dtype).max))
    links = make_singleton_sets(target, hits.hit_count)
    target.launch(
        link_sorted, hits.hit_count, hits, reach, window, target.zeros(hits.hit_count, INDEX), links
    )
    return unpermute_forest(target, links, permutation, parent)
