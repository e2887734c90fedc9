"""The CPU target: Numba loops over cache-sized tiles, on a thread pool."""

import mmap
import os
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import accumulate, cycle
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import config
from numpy.typing import DTypeLike, NDArray

from hitmill.kernels.language import Array, Kernel, Number, cpu_kernel, get_signature
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.targets.buffer_pool import BufferPool
from hitmill.kernels.targets.cpu_arguments import INVALID_KEY, compile_type_hash
from hitmill.kernels.targets.cpu_compiler import call_once, compile_loop, launch_loop, scan_loop, select_loop

CORE_COUNT: int = config.NUMBA_DEFAULT_NUM_THREADS
CACHE_LINE_BYTES = 64
MIN_POOLED_ROWS = 1 << 15
MAX_POOLED_BYTES = 64 << 20
MAX_IDLE_BYTES = 128 << 20
HUGE_PAGE_BYTES = 2 << 20
INFINITY_BITS = 0x7FF << 52


_page_offsets = cycle(range(0, 64 * 5 * CACHE_LINE_BYTES, 5 * CACHE_LINE_BYTES))


def _map_memory(size: int) -> memoryview:
    # Arrays at equal offsets in their pages would compete for the same cache sets, and alias in loads.
    offset = next(_page_offsets) % mmap.PAGESIZE
    # Linux aligns a mapping of whole huge pages, so that its ends need no faults of small pages.
    padding = -(offset + size) % HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else 0
    block = mmap.mmap(-1, offset + size + padding, mmap.MAP_PRIVATE)
    if size >= HUGE_PAGE_BYTES:
        with suppress(AttributeError, OSError):  # Only Linux has transparent huge pages.
            block.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(block)[offset : offset + size]


# malloc returns large blocks to the system, and the page faults of the next use cost as much as a kernel. A
# library must not retune the allocator of its host process, so it keeps its own scratch buffers.
_scratch_pool = BufferPool(_map_memory, MAX_IDLE_BYTES)
_thread_state = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_thread_state).clear())  # A child inherits no pool thread.


def _is_pooled(count: int, dtype: DTypeLike) -> bool:
    return count >= MIN_POOLED_ROWS and count * np.dtype(dtype).itemsize <= MAX_POOLED_BYTES


type _Task = tuple[threading.Lock, Callable[[], None]]
"""A function that runs only if its lock is free, and holds the lock meanwhile."""


class _ThreadPool:
    """Daemon threads that end when this object is dropped.

    With cold caches, the futures of ``ThreadPoolExecutor`` add 6% to a two-thread call on 10^6 hits.
    """

    def __init__(self) -> None:
        self._size = 0
        self.tasks: SimpleQueue[_Task | None] = SimpleQueue()
        weakref.finalize(self, self.tasks.put, None).atexit = False

    def grow_to(self, size: int) -> None:
        """Start threads until there are at least ``size``."""
        while self._size < size:
            try:
                threading.Thread(target=_run_tasks, args=[self.tasks], name="hitmill", daemon=True).start()
            except RuntimeError:  # No thread starts at shutdown, or beyond the system's limit.
                return
            self._size += 1


def _run_tasks(tasks: SimpleQueue[_Task | None]) -> None:
    while task := tasks.get():
        lock, function = task
        if lock.acquire(blocking=False):
            try:
                function()
            finally:
                del task, function  # They hold the caller's arrays.
                lock.release()
        else:
            del task, function
    tasks.put(None)


def parallel_map[T, R](function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """Return ``function`` of each item, in order, with up to ``threads`` concurrent calls.

    The caller and the threads of its pool each take the next item until none is left. The caller does
    not wait for a thread that has not started, so nested calls cannot deadlock.

    Raises:
        BaseException: That of the earliest item that failed, when no call is running any more.
    """
    items = list(items)
    if threads == 1 or len(items) < 2:
        return [function(item) for item in items]
    pools = vars(_thread_state)
    if (key := f"pool_{threads}") not in pools:
        pools[key] = _ThreadPool()
    pending = deque(enumerate(items))
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}

    def process_items() -> None:
        while True:
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as error:
                pending.clear()
                errors[index] = error

    locks = [threading.Lock() for _ in range(min(threads, len(items)) - 1)]
    pools[key].grow_to(len(locks))
    try:
        for lock in locks:
            pools[key].tasks.put((lock, process_items))
        process_items()
    finally:
        pending.clear()
        for lock in locks:
            lock.acquire()
    try:
        if errors:
            raise errors[min(errors)]
        return results.copy()
    finally:  # A task that has not started stays in the queue, and must not keep the results alive.
        results.clear()
        errors.clear()


_compiled_loops: dict[tuple[Callable[..., Any], Kernel, int], Callable[..., Any]] = {}
_ARRAY_TYPE = id(np.ndarray)


def _run_loop(loop: Callable[..., Any], kernel: Kernel, count: int, arguments: tuple[Any, ...]) -> Any:
    address = id(arguments)
    key = loop, kernel, compile_type_hash()(address, _ARRAY_TYPE)
    if (compiled := _compiled_loops.get(key)) is None:
        if key[2] == INVALID_KEY:
            raise ValueError(f"{kernel.name} takes only contiguous arrays, and integers that fit 64 bits")
        compiled = _compiled_loops[key] = compile_loop(loop, kernel, get_signature(arguments))
    return compiled(count, address)


@cpu_kernel
def find_min_max(_: int, count: int, values: Array) -> tuple[Number, Number]:
    minimum = maximum = values[0]
    for i in range(count):
        minimum, maximum = min(minimum, values[i]), max(maximum, values[i])
    return minimum, maximum


def _find_float_range(values: Array) -> tuple[Any, Any]:
    """Floats from 0 to infinity sort as their bits do, so one pass over integers usually suffices."""
    if values.dtype == np.float64 and not values[0] < 0:
        low, high = _run_loop(call_once, find_min_max, 0, (len(values), values.view(np.int64)))
        if low >= 0 and high <= INFINITY_BITS:
            return struct.unpack("2d", struct.pack("2q", low, high))
    return np.minimum.reduce(values).item(), np.maximum.reduce(values).item()  # They propagate a NaN.


class CpuTarget(Target):
    """Runs kernels on the CPU.

    Args:
        threads: The number of threads. By default, one for each core.
        tile_rows: The number of rows whose scratch arrays fit a core's cache.
    """

    name = "cpu"
    xp = np
    on_gpu = False

    def __init__(self, threads: int | None = None, tile_rows: int = 3 << 16) -> None:
        self.threads = threads or CORE_COUNT
        self.tile_rows = tile_rows

    def launch(self, kernel: Kernel, count: int, *arguments: Any) -> None:
        _run_loop(launch_loop, kernel, count, arguments)

    def call(self, kernel: Kernel, *arguments: Any) -> Any:
        """Return ``kernel(0, *arguments)``, which is a number or a plain tuple of numbers."""
        return _run_loop(call_once, kernel, 0, arguments)

    def scan(self, kernel: Kernel, count: int, *arguments: Any) -> Array:
        totals = self.empty(count + 1, INDEX)
        _run_loop(scan_loop, kernel, count, (totals, arguments))
        return totals

    def select(self, kernel: Kernel, count: int, *arguments: Any) -> Array:
        indices = self.empty(count, INDEX)
        return indices[: _run_loop(select_loop, kernel, count, (indices, arguments))]

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return parallel_map(function, items, self.threads) if self.threads > 1 else [*map(function, items)]

    def compute_min_max(self, arrays: list[Array]) -> list[tuple[Any, Any]]:
        return [
            _run_loop(call_once, find_min_max, 0, (len(values), values))
            if values.dtype.kind in "iu"
            else _find_float_range(values)
            for values in arrays
        ]

    def release_memory(self) -> None:
        _scratch_pool.clear()

    def empty(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        if count >= MIN_POOLED_ROWS and _is_pooled(count, dtype):  # Most arrays are small.
            with suppress(OSError):  # If memory is exhausted, NumPy raises the MemoryError below.
                return _scratch_pool.allocate(count, dtype)
        return np.empty(count, dtype)

    allocate_host = empty

    def zeros(self, count: int, dtype: DTypeLike) -> Array:
        return self.full(count, 0, dtype) if _is_pooled(count, dtype) else np.zeros(count, dtype)

    def empty_columns(self, count: int, dtypes: Mapping[str, DTypeLike]) -> dict[str, Array]:
        """One block holds all columns, so that it is large enough for huge pages."""
        if count < MIN_POOLED_ROWS:
            return {name: np.empty(count, dtype) for name, dtype in dtypes.items()}
        stride = -(-count // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        offsets = [*accumulate((stride * np.dtype(dtype).itemsize for dtype in dtypes.values()), initial=0)]
        block = self.empty(offsets.pop(), np.uint8)
        return {
            name: np.frombuffer(block, dtype, count, offset)
            for (name, dtype), offset in zip(dtypes.items(), offsets, strict=True)
        }

    def upload(self, array: Array, out: Array | None = None) -> Array:
        return array if out is None and type(array) is np.ndarray else super().upload(array, out)

    def upload_columns(self, columns: Mapping[str, Array]) -> dict[str, Array]:
        return {name: c if type(c) is np.ndarray else self.upload(c) for name, c in columns.items()}

    def read_scalars(self, *arrays: Array) -> list[Any]:
        return [value for array in arrays for value in array.tolist()]
