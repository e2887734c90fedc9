"""Tunes glibc's allocator for a process that hitmill owns: the command, the API or a worker.

The library never calls this. By default glibc returns each large block to the system, which must clear its
pages for the next use; that doubles the CPU time of a part of a TPC job. With another C library these
functions do nothing.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "gnu_get_libc_version")


def retain_freed_memory(up_to_bytes: int) -> None:
    """Serve all allocations from the heap, and keep ``up_to_bytes`` of freed memory at its top for reuse."""
    if _is_glibc:
        _libc.mallopt(_M_TRIM_THRESHOLD, up_to_bytes)
        _libc.mallopt(_M_MMAP_MAX, 0)


def trim_heap() -> None:
    """Return the heap's free pages to the system."""
    if _is_glibc:
        _libc.malloc_trim(0)
