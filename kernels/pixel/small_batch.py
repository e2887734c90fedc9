"""The CPU's stages for a batch so small that each launch's Python costs more than its work.

One launch compares all pairs of hits, so the rows may be in any order, and labels them. A second writes a
table that has only the base columns. Both are made of the device functions of the general stages.
"""

from collections.abc import Mapping

import numpy as np

from hitmill.kernels.language import ZEROS, Array, Column, at, cpu_kernel
from hitmill.kernels.pixel.adjacency import Neighbourhood, PixelHits, Window, create_radius, create_window
from hitmill.kernels.pixel.box_scan import BLOCK_ROWS, UnorderedHits, create_box, get_box_reach, link_to_box
from hitmill.kernels.pixel.cluster_columns import FLOAT_SUM_ERROR, BaseColumns, write_base_columns
from hitmill.kernels.pixel.reductions import SUM_COUNT, WEIGHT, Terms, add_row_terms
from hitmill.kernels.primitives.union_find import label_in_order
from hitmill.kernels.targets.base import INDEX
from hitmill.kernels.targets.cpu import CpuTarget

MAX_SMALL_ROWS = 1024
ID_MULTIPLIER = 40503
"""Odd and near 2**16 over the golden ratio. It shifts each event and module to its own part of a box axis."""

_assign_labels = label_in_order.body


@cpu_kernel
def label_all_pairs(
    _: int,
    count: int,
    hits: PixelHits,
    dropped: Column,
    reach: Neighbourhood,
    window: Window,
    box_reach: tuple[int, int],
    positions: tuple[Array, Array],
    labels: Array,
) -> int:
    """Union-find by a box scan over all earlier rows, then labelling in place. Returns the cluster count."""
    x, y = create_box(positions, box_reach)
    unordered = UnorderedHits(hits.x, hits.y, hits.event, hits.module, hits.time, dropped)
    for i in range(count):
        x.positions[BLOCK_ROWS + i] = np.uint64(hits.x[i]) + np.uint64(at(hits.event, i)) * np.uint64(
            ID_MULTIPLIER
        )
        y.positions[BLOCK_ROWS + i] = np.uint64(hits.y[i]) + np.uint64(at(hits.module, i)) * np.uint64(
            ID_MULTIPLIER
        )
    for i in range(count):
        link_to_box(i, 0, unordered, reach, window, x, y, labels)
    return _assign_labels(0, count, labels, dropped, labels)  # type: ignore[no-any-return]


@cpu_kernel
def write_small_table(
    _: int,
    counts: tuple[int, int],
    hits: PixelHits,
    labels: Array,
    sums: Array,
    member: Array,
    error_per_hit: Column,
    table: tuple[Array, Array, Array, Array, Array, Array],
) -> bool:
    """``counts`` has the hits and the clusters. Returns False, and stops, at a cluster without charge."""
    for i in range(counts[0]):
        if labels[i] >= 0:
            add_row_terms(i, labels[i], member, Terms(1, hits.charge, hits.x, hits.y, 0, 0), sums)
    columns = BaseColumns(*table)
    for cluster in range(counts[1]):
        if sums[SUM_COUNT * cluster + WEIGHT] == 0:
            return False
        write_base_columns(
            cluster, cluster, sums, sums, member, hits.event, hits.module, error_per_hit, columns
        )
    return True


def is_small_batch(target: CpuTarget, hits: PixelHits) -> bool:
    """Whether ``hits`` have integer positions, and are few, also beside a tile."""
    return 0 < len(hits.x) <= min(MAX_SMALL_ROWS, target.tile_rows // 128) and hits.x.dtype.kind != "f"


def label_small_batch(
    target: CpuTarget,
    hits: PixelHits,
    reach: Neighbourhood,
    window: Window,
    drop_duplicates: bool,
    labels: Array,
) -> tuple[int, int]:
    """Fill ``labels``, and return the number of clusters and that of the hits dropped as duplicates."""
    count, dropped, duplicate_count = len(labels), ZEROS, 0
    positions = np.empty(count + BLOCK_ROWS, np.uint16), np.empty(count + BLOCK_ROWS, np.uint16)
    if drop_duplicates:
        same_hit = create_radius(hits.x, 0), create_window(hits.time, 0), (0, 0)
        if target.call(label_all_pairs, count, hits, ZEROS, *same_hit, positions, labels) < count:
            dropped = np.bincount(labels)[labels] > 1  # type: ignore[assignment]
            duplicate_count = int(np.count_nonzero(dropped))
    box_reach = get_box_reach(reach)
    cluster_count = target.call(
        label_all_pairs, count, hits, dropped, reach, window, box_reach, positions, labels
    )
    return cluster_count, duplicate_count


def write_small_columns(
    target: CpuTarget, hits: PixelHits, labels: Array, columns: Mapping[str, Array]
) -> bool:
    """Like ``SinglePass.write_columns``, where that applies and ``columns`` are the base columns."""
    count, dtype = len(columns["charge"]), columns["charge"].dtype
    scratch = np.zeros(SUM_COUNT * count, dtype), np.empty(count, INDEX)
    error = FLOAT_SUM_ERROR if dtype.kind == "f" else ZEROS
    is_written: bool = target.call(
        write_small_table, (len(labels), count), hits, labels, *scratch, error, tuple(columns.values())
    )
    return is_written
