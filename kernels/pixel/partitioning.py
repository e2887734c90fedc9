"""Partitions rows that need sorting into slices that share no cluster, so that each fits a CPU's cache.

Whole events are such slices already. Otherwise the rows are distributed to buckets, by a hash of their ids or
by pauses in time, and the result is put back in input order. Both steps access memory in a few hundred
sequential streams, where a sort of all rows would miss the cache several times for each hit.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, cpu_kernel
from hitmill.kernels.pixel.adjacency import PixelHits, Window, create_window
from hitmill.kernels.pixel.grouping import NO_ID, compute_segment_flags, find_groups, split_into_tiles
from hitmill.kernels.primitives.counting_sort import Groups, get_sorted_indices, group_items
from hitmill.kernels.primitives.hash_table import MULTIPLIER, Keys, hash_key
from hitmill.kernels.primitives.sort import gather, is_shuffled, scatter
from hitmill.kernels.targets.base import INDEX, Target

PARTITIONS_PER_TILE = 2  # Sorting needs more of the cache than the stages after it.
MAX_BUCKETS = 1024
SEARCH_BLOCK = 256


class Partitions(NamedTuple):
    hits: PixelHits
    row_slices: list[slice]
    positions: Array | None = None
    """If the rows were moved: the new position of each input row."""


@cpu_kernel
def assign_bucket_by_id(
    i: int, ids: Keys, multiplier: np.uint64, buckets: int, bucket_indices: Array
) -> None:
    bucket_indices[i] = (hash_key(ids, i, multiplier) * buckets) >> 32


@cpu_kernel
def assign_bucket_by_time(
    block: int, count: int, time: Array, end_times: Array, bits: int, bucket_indices: Array
) -> None:
    """A binary search of ``end_times``, for a block of hits in lockstep, which hides the load latency."""
    for bit in range(bits - 1, -1, -1):
        for i in range(block * SEARCH_BLOCK, min((block + 1) * SEARCH_BLOCK, count)):
            bucket_indices[i] += np.int64(end_times[bucket_indices[i] + (1 << bit) - 1] < time[i]) << bit


@cpu_kernel
def flag_first_hits(_: int, count: int, labels: Array, first_labels: Array) -> None:
    """Write the label of each cluster's first hit, and -1 for the others. Labels count up by first hits."""
    cluster_count = np.int64(0)
    for i in range(count):
        new = np.int64(labels[i] == cluster_count)
        cluster_count += new
        first_labels[i] = cluster_count * new - 1


@cpu_kernel
def list_clusters(_: int, count: int, positions: Array, first_labels: Array, sources: Array) -> None:
    cluster_count = 0
    for i in range(count):
        sources[cluster_count] = cluster = first_labels[
            positions[i]
        ]  # Always stored, which costs less than a branch.
        cluster_count += cluster >= 0


@cpu_kernel
def invert_sources(label: int, sources: Array, new_labels: Array) -> None:
    new_labels[sources[label] + 1] = label


@cpu_kernel
def renumber_label(i: int, new_labels: Array, labels: Array) -> None:
    labels[i] = new_labels[labels[i] + 1]


def partition_hits(target: Target, hits: PixelHits, window: Window, whole_events: bool) -> Partitions:
    """Partition ``hits``. With ``whole_events``, each event keeps its row order and is in one slice."""
    count, unpartitioned = len(hits.x), Partitions(hits, [slice(0, len(hits.x))])
    if count <= target.tile_rows:
        return unpartitioned
    partition_rows = max(target.tile_rows // PARTITIONS_PER_TILE, count // MAX_BUCKETS)
    events = PixelHits(hits.x, hits.y, hits.event)
    if (segment_flags := find_groups(target, events, create_window(events.time, 0))) is not None:
        row_slices = split_into_tiles(target, segment_flags, partition_rows)
        if whole_events or all(
            row_slice.stop - row_slice.start <= PARTITIONS_PER_TILE * partition_rows
            for row_slice in row_slices
        ):
            return Partitions(hits, row_slices)

    buckets = _bucket_by_ids(
        target, count, Keys(hits.event, NO_ID if whole_events else hits.module), partition_rows
    )
    is_uneven = not buckets or np.diff(buckets.starts).max() > PARTITIONS_PER_TILE * partition_rows
    if is_uneven and not whole_events and isinstance(hits.time, np.ndarray) and is_shuffled(hits.time):
        buckets = _bucket_by_time(target, hits.time, window, partition_rows) or buckets
    if not buckets:
        return unpartitioned
    positions = get_sorted_indices(target, buckets)
    row_slices = [slice(start, stop) for start, stop in pairwise(buckets.starts.tolist()) if stop > start]
    return Partitions(
        PixelHits(*target.map(lambda column: scatter(target, column, positions), hits)), row_slices, positions
    )


def _bucket_by_ids(target: Target, count: int, ids: Keys, partition_rows: int) -> Groups | None:
    if isinstance(ids.a, np.generic) and isinstance(ids.b, np.generic):
        return None
    buckets, bucket_indices = count // partition_rows, target.empty(count, np.uint16)
    target.launch(assign_bucket_by_id, count, ids, MULTIPLIER, buckets, bucket_indices)
    return _group_buckets(target, bucket_indices, buckets)


def _bucket_by_time(target: Target, time: Array, window: Window, partition_rows: int) -> Groups | None:
    sorted_time = np.sort(time)
    row_slices = split_into_tiles(
        target, compute_segment_flags(target, len(time), (NO_ID, NO_ID, sorted_time), window), partition_rows
    )
    bits, bucket_indices = (len(row_slices) - 1).bit_length(), target.zeros(len(time), np.uint16)
    end_times = np.pad(sorted_time[[row_slice.stop - 1 for row_slice in row_slices]], (0, 2**bits), "edge")
    target.launch(
        assign_bucket_by_time, -(-len(time) // SEARCH_BLOCK), len(time), time, end_times, bits, bucket_indices
    )
    return _group_buckets(target, bucket_indices, len(row_slices))


def _group_buckets(target: Target, bucket_indices: Array, count: int) -> Groups | None:
    """Return None if one bucket would hold most rows, so that partitioning would gain nothing."""
    buckets = group_items(target, bucket_indices, count, stable=True)
    return (
        buckets if np.diff(buckets.starts).max() <= max(len(bucket_indices) // 2, target.tile_rows) else None
    )


def restore_input_order(
    target: Target, positions: Array, partitioned_labels: Array, columns: dict[str, Array]
) -> tuple[dict[str, Array], Array]:
    """Return the cluster table and the labels in input order, given those of the partitioned rows."""
    count, clusters = len(positions), len(columns["size"])
    labels, sources, new_labels = (
        target.empty(length, INDEX) for length in (count, clusters + 1, clusters + 1)
    )
    target.launch(flag_first_hits, 1, count, partitioned_labels, labels)
    target.launch(list_clusters, 1, count, positions, labels, sources)
    new_labels[0] = -1
    target.launch(invert_sources, clusters, sources, new_labels)
    target.launch(renumber_label, count, new_labels, partitioned_labels)
    table = target.empty_columns(clusters, {name: column.dtype for name, column in columns.items()})
    gathers = [
        (partitioned_labels, positions, labels),
        *((columns[name], sources[:-1], table[name]) for name in columns),
    ]
    target.map(lambda arguments: gather(target, *arguments), gathers)
    return table, labels
