"""A ring buffer for the partial results of the clusters that are open while a CPU passes over the rows.

A cluster's rows are usually close together. So a pass can finish most clusters soon after it starts them, and
reuse their slots while those are still in the cache. Any order of rows is valid; it only needs more slots.
"""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Number, cpu_kernel, device_function
from hitmill.kernels.targets.base import INDEX
from hitmill.kernels.targets.cpu import CpuTarget

BLOCK_ROWS = 128
MAX_UNPLANNED_CLUSTERS = 1024
"""Up to this many clusters each get their own slot, which spares the pass that plans the ring."""


class Ring(NamedTuple):
    """The plan of a pass in blocks of rows. Cluster ``c`` has the slot ``c & slot_mask``."""

    labels: Array
    row_count: int
    block_rows: int
    first_open: Array
    """For each block, the lowest label from its first row on. The last entry is the cluster count."""
    slot_mask: int
    slot_count: int


@device_function
def count_blocks(ring: Ring) -> int:
    return (ring.row_count + ring.block_rows - 1) // ring.block_rows


@device_function
def get_block_rows(ring: Ring, block: int) -> Number:
    return range(block * ring.block_rows, min((block + 1) * ring.block_rows, ring.row_count))


@device_function
def get_finished_clusters(ring: Ring, block: int) -> Number:
    """Return the clusters that are complete after ``block``, and were not returned for an earlier one."""
    return range(np.int64(ring.first_open[block]), np.int64(ring.first_open[block + 1]))


@cpu_kernel
def find_open_clusters(_: int, ring: Ring, cluster_count: int, max_labels: Array) -> int:
    """Fill ``ring.first_open``, and return the most clusters that need a slot at the same time."""
    for block in range(count_blocks(ring)):
        low, high = np.uint32(cluster_count), np.int32(-1)
        for i in get_block_rows(ring, block):
            low, high = min(low, np.uint32(ring.labels[i])), max(high, ring.labels[i])  # Both ignore -1.
        ring.first_open[block], max_labels[block] = low, high
    ring.first_open[count_blocks(ring)], slot_count = cluster_count, 1
    for block in range(count_blocks(ring) - 1, -1, -1):
        ring.first_open[block] = min(ring.first_open[block], ring.first_open[block + 1])
        slot_count = max(slot_count, max_labels[block] + 1 - ring.first_open[block])
    return slot_count


def plan_ring(target: CpuTarget, labels: Array, cluster_count: int) -> Ring:
    """Return the plan for ``labels``, which hold -1 or a cluster. Each cluster must have a row."""
    if cluster_count <= MAX_UNPLANNED_CLUSTERS:
        bounds = np.array((0, cluster_count), INDEX)
        return Ring(labels, len(labels), len(labels) or 1, bounds, -1, cluster_count)
    first_open, max_labels = np.empty((2, len(labels) // BLOCK_ROWS + 2), INDEX)
    ring = Ring(labels, len(labels), BLOCK_ROWS, first_open, 0, 0)
    slot_count = 1 << (target.call(find_open_clusters, ring, cluster_count, max_labels) - 1).bit_length()
    return Ring(labels, len(labels), BLOCK_ROWS, first_open, slot_count - 1, min(slot_count, cluster_count))
