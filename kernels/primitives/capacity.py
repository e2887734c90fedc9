"""Fixed buffers: keeps the first entries of each event and sector, and reports exactly what was lost."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.language import Array, Column, Number, at, device_function, kernel
from hitmill.kernels.primitives.sort import gather, sort_indices
from hitmill.kernels.targets.base import Target


class Overflows(NamedTuple):
    """The events and sectors that needed more than the capacity, in ascending order."""

    event: NDArray[np.integer]
    sector: NDArray[np.integer]
    needed: NDArray[np.integer]


@device_function
def is_same_group(event: Column, sector: Column, a: int, b: int) -> Number:
    return at(event, a) == at(event, b) and at(sector, a) == at(sector, b)


@kernel
def is_group_start(i: int, event: Column, sector: Column) -> Number:
    return i == 0 or not is_same_group(event, sector, i, i - 1)


@kernel
def flag_within_capacity(
    i: int, event: Column, sector: Column, permutation: Array, capacity: int, is_kept: Array
) -> None:
    is_kept[permutation[i]] = i < capacity or not is_same_group(event, sector, i, i - capacity)


@kernel
def is_flagged(i: int, flags: Array) -> Number:
    return flags[i] != 0


def apply_capacity(
    target: Target, entry_count: int, event: Column, sector: Column, capacity: int
) -> tuple[Array, Overflows]:
    """Flag the first ``capacity`` entries of each event and sector. The entries may come in any order.

    Returns:
        The flag of each entry, on the target, and the overflows, on the host.
    """
    permutation = sort_indices(target, entry_count, [event, sector])
    event, sector = gather(target, event, permutation), gather(target, sector, permutation)
    is_kept = target.empty(entry_count, np.bool_)
    target.launch(flag_within_capacity, entry_count, event, sector, permutation, capacity, is_kept)
    starts = target.select(is_group_start, entry_count, event, sector)
    ids = [
        np.full(len(starts), column) if np.isscalar(column) else target.start_download(column[starts])
        for column in (event, sector)
    ]
    needed = np.diff(target.download(starts), append=entry_count)
    return is_kept, Overflows(*(column[needed > capacity] for column in (*ids, needed)))
