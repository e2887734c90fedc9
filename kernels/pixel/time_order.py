"""The CPU's fast sort for a stream that is nearly in order of time, as a detector's read-out is.

NumPy's vector sort orders short blocks by a coarse 32-bit key, four times as fast as it sorts the whole
stream. One insertion pass over the exact times then corrects the block boundaries and the key's rounding.
"""

import numpy as np

from hitmill.kernels.language import Array, cpu_kernel
from hitmill.kernels.primitives.sort import is_shuffled
from hitmill.kernels.targets.base import INDEX, Target

BLOCK_BITS = 8
BLOCK = 1 << BLOCK_BITS
MAX_COARSE_KEY = 2.0 ** (31 - BLOCK_BITS) - 1
MOVES_PER_ROW = 32  # Beyond this a full sort is cheaper.
SPARE_MOVES = 1 << 17
MIN_SAMPLED_ROWS = 1 << 15


@cpu_kernel
def compute_coarse_keys(
    block: int, count: int, time: Array, minimum: Array, maximum: Array, keys: Array
) -> None:
    start, origin = block * BLOCK, 0.5 * minimum[block]  # Halves, so that no difference overflows.
    scale = MAX_COARSE_KEY / max(0.5 * maximum[block] - origin, 1e-290)
    for k in range(min(BLOCK, count - start)):
        keys[start + k] = np.int32((0.5 * time[start + k] - origin) * scale) << BLOCK_BITS | k


@cpu_kernel
def insert_by_time(
    _: int, count: int, keys: Array, time: Array, sorted_time: Array, is_complete: Array
) -> None:
    """An insertion sort that turns ``keys`` into the rows in order of time, in place."""
    move_count = 0
    for i in range(count):
        row = (i & -BLOCK) + (keys[i] & (BLOCK - 1))
        value, position = time[row], i
        while position and sorted_time[position - 1] > value:
            sorted_time[position], keys[position] = sorted_time[position - 1], keys[position - 1]
            position -= 1
        sorted_time[position], keys[position] = value, row
        move_count += i - position
        if move_count > MOVES_PER_ROW * i + SPARE_MOVES:
            return
    is_complete[0] = True


def sort_by_time(target: Target, time: Array) -> tuple[Array, Array] | None:
    """Return the rows in order of time and their times, or None if they are too far from that order."""
    count = len(time)
    if count > MIN_SAMPLED_ROWS and is_shuffled(time):
        return None
    starts = np.arange(0, count, BLOCK)
    keys = target.empty(len(starts) * BLOCK, INDEX)
    keys[count:] = np.iinfo(INDEX).max
    min_max = np.minimum.reduceat(time, starts), np.maximum.reduceat(time, starts)
    target.launch(compute_coarse_keys, len(starts), count, time, *min_max, keys)
    keys.reshape(-1, BLOCK).sort()
    sorted_time, is_complete = target.empty(count, time.dtype), target.zeros(1, np.bool_)
    target.launch(insert_by_time, 1, count, keys, time, sorted_time, is_complete)
    return (keys[:count], sorted_time) if is_complete[0] else None
