"""The cluster stage: link each hit to its neighbours, through the index that suits the hits.

Every index finds the same links. A CPU tries its grid first, and a GPU comes here only if ``gpu_link`` does
not apply. Otherwise each hit scans the earlier hits of its group, which is fastest while those are few. Where
they are many, the hits are sorted by pixel, or into cells if the reach is large.
"""

from math import prod

import numpy as np

from hitmill.kernels.language import (
    Array,
    Column,
    Number,
    at,
    atomic_add,
    cpu_kernel,
    device_function,
    kernel,
)
from hitmill.kernels.pixel.adjacency import (
    FloatRadius,
    GroupedHits,
    IntegerWindow,
    Neighbourhood,
    Ranges,
    Reach,
    Window,
    create_radius,
    create_window,
    is_neighbour,
    is_within_window,
)
from hitmill.kernels.pixel.box_scan import MAX_BOX_REACH, get_box_reach, link_by_box_scan
from hitmill.kernels.pixel.cell_tree import link_by_cell_tree
from hitmill.kernels.pixel.grid import can_use_grid, link_by_grid
from hitmill.kernels.pixel.sorted_search import link_by_sorted_search
from hitmill.kernels.primitives.capacity import is_flagged
from hitmill.kernels.primitives.sort import gather, is_shuffled, scatter, sort_indices
from hitmill.kernels.primitives.union_find import find_root, make_singleton_sets, union_sets, unpermute_forest
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.targets.cpu import CpuTarget

# A warp reads the same earlier hits together, so a GPU can scan further back before a sort is cheaper.
GPU_SCAN_LIMIT, CPU_SCAN_LIMIT = 256, 48
SWEEP_SCAN_LIMIT = 96
GPU_SWEEP_CANDIDATES, CPU_SWEEP_CANDIDATES = 8, 1000
"""A sweep along x is for hits that have on average so few others in the columns within their reach."""
SCAN_BLOCK = 16
MAX_SEARCHED_REACH = 4
"""The sorted search visits every occupied pixel in reach. Beyond this, the cell tree bounds the cost."""


@kernel
def link_earlier_hits(
    i: int, hits: GroupedHits, reach: Neighbourhood, window: Window, limit: int, parent: Array, budget: Array
) -> None:
    """Each time that a hit has more than ``limit`` further candidates, it spends one unit of ``budget``."""
    if budget[0] < 0 or at(hits.dropped, i):
        return
    x = hits.x[i]
    y = hits.y[i]
    time = at(hits.time, i)
    j = i
    last_free = i - limit
    while hits.segment_flags[j] == 0 and is_within_window(window, time, at(hits.time, j - 1)):
        j -= 1
        if is_neighbour(reach, x, y, hits.x[j], hits.y[j]) and at(hits.dropped, j) == 0:
            union_sets(parent, i, j)
        if j < last_free:
            last_free = j - limit
            if atomic_add(budget, 0, -1) <= 0:
                return


@device_function
def _is_linked(
    hits: GroupedHits, reach: Neighbourhood, window: Window, i: int, j: int, group_start: int
) -> Number:
    """Whether hit ``j`` precedes hit ``i`` in its group and is linked to it. Free of branches."""
    return (
        (j >= group_start)
        & (j < i)
        & is_within_window(window, at(hits.time, i), at(hits.time, j))
        & is_neighbour(reach, hits.x[i], hits.y[i], hits.x[j], hits.y[j])
        & (at(hits.dropped, i) == 0)
        & (at(hits.dropped, j) == 0)
    )


@cpu_kernel
def link_earlier_blocks(
    _: int, count: int, hits: GroupedHits, reach: Neighbourhood, window: Window, parent: Array, budget: Array
) -> None:
    """``link_earlier_hits`` with vector loads. Each block of candidates spends one unit of ``budget``.

    A hit's neighbours usually share one parent, which it then takes without a union. That links the photons
    of a neutron camera in three quarters of the time.
    """
    group_start, remaining = 0, budget[0]
    for i in range(count):
        group_start = i if hits.segment_flags[i] else group_start
        start, low, high = i, np.int32(i), np.int32(-1)
        while True:
            start, remaining = max(start - SCAN_BLOCK, 0), remaining - 1
            for k in range(min(SCAN_BLOCK, count)):  # LLVM would unroll a constant length, not vectorise it.
                is_linked, other = (
                    _is_linked(hits, reach, window, i, start + k, group_start),
                    parent[start + k],
                )
                low = min(low, other if is_linked else np.int32(i))
                high = max(high, other if is_linked else np.int32(-1))
            if (start <= group_start) | (
                not is_within_window(window, at(hits.time, i), at(hits.time, start))
            ):
                break
        parent[i] = low
        if low < high:
            for j in range(start, i):
                if _is_linked(hits, reach, window, i, j, group_start):
                    union_sets(parent, i, j)
                    parent[j] = find_root(parent, j)
            parent[i] = find_root(parent, i)
        if remaining < 0:
            break
    budget[0] = remaining


@kernel
def flag_linked(i: int, parent: Array, flags: Array) -> None:
    if parent[i] != i:
        flags[i] = True
        flags[parent[i]] = True


def link_hits(
    target: Target,
    hits: GroupedHits,
    reach: Neighbourhood,
    window: Window,
    ranges: Ranges,
    drop_duplicates: bool = False,
    scratch: Array | None = None,
) -> tuple[Array, Column]:
    """Link ``hits``, of which none is dropped yet.

    Args:
        ranges: Bounds on ``x`` and ``y``.
        drop_duplicates: Flag all copies of a repeated hit, and link none of them.
        scratch: An index for each hit, which the forest may use.

    Returns:
        A union-find forest whose sets are the clusters, and the flags of the dropped hits.
    """
    hit_count = len(hits.x)
    if not (
        isinstance(target, CpuTarget) and isinstance(reach, Reach) and can_use_grid(hit_count, reach, ranges)
    ):
        if drop_duplicates:
            hits = hits._replace(dropped=_find_duplicates(target, hits, ranges))
        return _link_without_grid(target, hits, reach, window, ranges), hits.dropped
    permutation, parent = None, target.empty(hit_count, INDEX) if scratch is None else scratch
    if hit_count > 2 * target.tile_rows and _misses_cache(target, hits, reach, ranges):
        permutation, hits = _sort_within_groups(target, hits, [_number_groups(target, hits), hits.x, hits.y])
    if drop_duplicates:
        hits = hits._replace(dropped=target.zeros(hit_count, np.bool_))
    dropped = link_by_grid(target, hits, reach, window, ranges, parent)
    if permutation is None:
        return parent, dropped
    return unpermute_forest(target, parent, permutation), scatter(target, dropped, permutation)


def _link_without_grid(
    target: Target, hits: GroupedHits, reach: Neighbourhood, window: Window, ranges: Ranges
) -> Array:
    hit_count, has_no_time = len(hits.x), isinstance(hits.time, np.generic)
    is_wide = not isinstance(reach, Reach) or max(reach.x, reach.y) > MAX_SEARCHED_REACH
    # A few full windows do not justify the cell tree's cost for every hit.
    budget = hit_count if is_wide and not has_no_time else 0
    limit = GPU_SCAN_LIMIT if target.on_gpu else CPU_SCAN_LIMIT
    parent = _scan_earlier_hits(target, hits, reach, window, limit, budget)
    if parent is not None:
        return parent
    group = _number_groups(target, hits)
    if isinstance(reach, FloatRadius) or (target.on_gpu and not isinstance(reach, Reach)):
        return link_by_cell_tree(target, hits, group, reach, window)
    column_count, reach_x = int(group[-1]) * (ranges["x"][1] - ranges["x"][0] + 1), get_box_reach(reach)[0]
    max_candidates = GPU_SWEEP_CANDIDATES if target.on_gpu else CPU_SWEEP_CANDIDATES
    if has_no_time and reach_x < MAX_BOX_REACH and hit_count * (reach_x + 1) <= max_candidates * column_count:
        permutation, sorted_hits = _sort_within_groups(target, hits, [group, hits.x])
        # In order of x, the reach along x ends the scan as a window in time would.
        links = _scan_earlier_hits(
            target,
            sorted_hits._replace(time=sorted_hits.x),
            reach,
            IntegerWindow(np.uint64(reach_x)),
            SWEEP_SCAN_LIMIT,
        )
        if links is not None:
            return unpermute_forest(target, links, permutation)
    if is_wide or not isinstance(reach, Reach):
        return link_by_cell_tree(target, hits, group, reach, window)
    return link_by_sorted_search(target, hits, group, reach, window)


def has_cached_grid(target: Target, reach: Neighbourhood, ranges: Ranges) -> bool:
    """Whether a CPU links any number of hits through a grid that fits its cache."""
    pixel_count = prod(ranges[axis][1] - ranges[axis][0] + 1 for axis in "xy")
    return isinstance(reach, Reach) and can_use_grid(0, reach, ranges) and pixel_count <= 2 * target.tile_rows


def _misses_cache(target: Target, hits: GroupedHits, reach: Reach, ranges: Ranges) -> bool:
    """Whether the hits of a large group have no time, and lie on a large sensor in no order."""
    return (
        isinstance(hits.time, np.generic)
        and not has_cached_grid(target, reach, ranges)
        and is_shuffled(hits.x)
    )


def _scan_earlier_hits(
    target: Target, hits: GroupedHits, reach: Neighbourhood, window: Window, limit: int, budget: int = 0
) -> Array | None:
    """Return the forest, or None if the hits exceed ``limit`` candidates more than ``budget`` times.

    The box scan, which a CPU uses for integer positions, has its own limit.
    """
    if isinstance(target, CpuTarget) and not isinstance(reach, FloatRadius):
        return link_by_box_scan(target, hits, reach, window)
    parent, remaining = make_singleton_sets(target, len(hits.x)), target.full(1, budget, np.int64)
    if target.on_gpu:
        target.launch(link_earlier_hits, len(parent), hits, reach, window, limit, parent, remaining)
    else:
        remaining[0] = (len(parent) + budget) * limit // SCAN_BLOCK
        target.launch(link_earlier_blocks, 1, len(parent), hits, reach, window, parent, remaining)
    return None if target.read_scalars(remaining)[0] < 0 else parent


def _number_groups(target: Target, hits: GroupedHits) -> Array:
    """Return the number of each hit's group, from 1."""
    return target.scan(is_flagged, len(hits.x), hits.segment_flags)[1:]


def _sort_within_groups(target: Target, hits: GroupedHits, keys: list[Column]) -> tuple[Array, GroupedHits]:
    permutation = sort_indices(target, len(hits.x), keys)
    x, y, dropped = (gather(target, column, permutation) for column in (hits.x, hits.y, hits.dropped))
    return permutation, hits._replace(x=x, y=y, dropped=dropped)


def _find_duplicates(target: Target, hits: GroupedHits, ranges: Ranges) -> Array:
    """Return a flag for every copy of a repeated hit: the same pixel at the same time."""
    parent, _ = link_hits(target, hits, create_radius(hits.x, 0), create_window(hits.time, 0), ranges)
    flags = target.zeros(len(parent), np.bool_)
    target.launch(flag_linked, len(parent), parent, flags)
    return flags
