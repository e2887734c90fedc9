"""Runs a pass with random memory accesses: on a CPU with prefetches, and in one slice for each thread."""

from collections.abc import Callable
from operator import call
from typing import Any

from hitmill.kernels.language import Kernel
from hitmill.kernels.targets.base import Target

PREFETCH_DISTANCE = 16
"""A CPU prefetches for the item so far ahead, and twice as far for an access that leads to another."""
CHECK_BLOCK_ROWS = 4096
"""A check that can end early takes so many rows in one vectorised loop."""


def needs_prefetch(target: Target, row_count: int) -> bool:
    """Return whether ``target`` is a CPU whose cache does not hold the arrays of ``row_count`` rows."""
    return not target.on_gpu and row_count > target.tile_rows


def launch_slices(target: Target, kernel: Kernel, slice_kernel: Kernel, count: int, *arguments: Any) -> None:
    """Run ``kernel(i, *arguments)`` for each ``i < count``. The items must write to different elements.

    Args:
        slice_kernel: Replaces ``kernel`` if ``needs_prefetch``. ``slice_kernel(k, first, last, *arguments)``
            runs item ``first + k``, and may look ahead up to item ``last``.
    """
    if not needs_prefetch(target, count):
        target.launch(kernel, count, *arguments)
        return

    def launch_slice(rows: slice) -> None:
        target.launch(slice_kernel, rows.stop - rows.start, rows.start, count - 1, *arguments)

    target.map(launch_slice, split_rows(target, count))


def split_rows(target: Target, count: int, slices_per_thread: int = 1) -> list[slice]:
    """Divide ``count`` rows into slices for the threads of ``target``. One thread or a GPU gets one slice."""
    length = max(count, 1)
    if target.threads > 1 and not target.on_gpu:
        length = -(-max(-(-count // target.threads), target.tile_rows // 2, 1) // slices_per_thread)
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


def run_tasks(target: Target, row_count: int, *tasks: Callable[[], Any]) -> list[Any]:
    """Return the result of each of ``tasks``. They overlap if ``row_count`` is worth a second thread."""
    return target.map(call, tasks) if row_count > target.tile_rows else [task() for task in tasks]
