"""Timing and printing, the same for every benchmark."""

import ctypes
import platform
import re
import signal
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from time import perf_counter

import numba
import numpy as np
from numba.extending import intrinsic

from hitmill.allocator import trim_heap
from hitmill.kernels.targets.cpu import CpuTarget

LOCK_SAMPLE_INTERVAL_S = 97e-6


def measure_best_s(function: Callable[[], object], repeats: int = 7) -> float:
    """Return the minimum wall time of ``repeats`` calls, after one to warm up."""
    function()
    times = []
    for _ in range(repeats):
        start = perf_counter()
        result = function()
        times.append(perf_counter() - start)
        del result
    return min(times)


def measure_interleaved_s(
    functions: Sequence[Callable[[], object] | None], rounds: int, repeats: int = 1
) -> list[float | None]:
    """Return the best time of each function that is not None. They alternate, to cancel drift."""
    times = [
        [function and measure_best_s(function, repeats) for function in functions] for _ in range(rounds)
    ]
    return [function_times[0] and min(function_times) for function_times in zip(*times, strict=True)]


@intrinsic
def _to_pointer(typing_context, address):
    pointer = numba.types.CPointer(numba.int64)

    def generate(context, builder, _, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), generate


@cache
def _compile_lock_sampler() -> tuple[object, np.ndarray]:
    """Return a C signal handler, and its counts of the samples without and with the interpreter lock."""
    counts = np.zeros(2, np.int64)
    holds_lock = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.CFUNCTYPE(ctypes.c_int))
    address = counts.ctypes.data

    @numba.cfunc("void(intc)", _nrt=False)
    def count_sample(_: int) -> None:
        _to_pointer(address)[holds_lock()] += 1

    return count_sample, counts


def measure_lock_fraction(function: Callable[[], object], duration_s: float = 0.5) -> float:
    """Return the fraction of its time for which ``function`` holds the interpreter lock.

    A timer signal interrupts the main thread, which must be the caller, and its handler asks CPython whether
    that thread holds the lock. ``function`` is repeated for ``duration_s``, after one call to warm up.
    """
    function()
    handler, counts = _compile_lock_sampler()
    counts[:] = 0
    ctypes.CDLL(None).signal(signal.SIGALRM, handler.ctypes)
    signal.setitimer(signal.ITIMER_REAL, LOCK_SAMPLE_INTERVAL_S, LOCK_SAMPLE_INTERVAL_S)
    try:
        deadline = perf_counter() + duration_s
        while perf_counter() < deadline:
            function()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return float(counts[1] / counts.sum())


def measure_added_bytes(function: Callable[[], object]) -> int | None:
    """Return the peak resident memory that a call adds to this process. Needs Linux and glibc."""
    if platform.libc_ver()[0] != "glibc":
        return None
    import pyarrow as pa

    def read_status_bytes(name: str) -> int:
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    # What the allocators hold for reuse would hide what the call needs.
    pa.default_memory_pool().release_unused()
    CpuTarget().release_memory()
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read_status_bytes("VmRSS")
    function()
    return read_status_bytes("VmHWM") - before


def round_figure(value: float) -> str:
    """Return ``value`` to three digits."""
    return f"{float(f'{value:.3g}'):g}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, one row at a time, with floats to three digits."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (
            round_figure(cell) if isinstance(cell, float) else "-" if cell is None else cell for cell in row
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print()
