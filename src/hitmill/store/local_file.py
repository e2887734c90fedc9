"""Writes local files, and flushes them to disk without delaying Redis's own flushes."""

import ctypes
import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

WRITE_BACK_CHUNK_BYTES = 2 * 2**20
MIN_PREALLOCATION_BYTES, MAX_PREALLOCATION_BYTES = 2**20, 16 * 2**20

# Only Linux has these two. Unlike `fallocate`, `os.posix_fallocate` writes each block on some file systems.
_libc = ctypes.CDLL(None, use_errno=True)
_fallocate, _sync_file_range = (getattr(_libc, name, None) for name in ("fallocate", "sync_file_range"))
_FALLOC_FL_KEEP_SIZE = 1
_SYNC_FILE_RANGE_WRITE_AND_WAIT = 7


class LocalFileWriter:
    """Creates or replaces the file ``path`` with the permissions ``mode``. Its methods raise ``OSError``.

    Disk blocks are allocated ahead, by at most the file's size. On ext4 that saves a quarter of the CPU time.
    """

    def __init__(self, path: Path, mode: int) -> None:
        self._path = path
        # Only `close` truncates an existing file, so that its blocks and cached pages are reused.
        self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, mode & 0o666), "wb", 0)
        self._old_size = os.fstat(self._file.fileno()).st_size
        self._size = self._written_back_bytes = 0
        self._allocated_bytes = MIN_PREALLOCATION_BYTES
        self._write_back_thread: threading.Thread | None = None
        self._write_back_error: OSError | None = None

    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Append all of ``data``."""
        if _fallocate and self._size >= self._allocated_bytes:
            length = min(self._size, MAX_PREALLOCATION_BYTES)
            _fallocate(self._file.fileno(), _FALLOC_FL_KEEP_SIZE, *map(ctypes.c_int64, (self._size, length)))
            self._allocated_bytes = self._size + length  # If the disk is full, `write` reports that.
        remainder = memoryview(data)
        while remainder:
            remainder = remainder[(size := self._file.write(remainder)) :]
            self._size += size

    def close(self) -> None:
        """Release the blocks beyond the end of the file, and close it. A second call does nothing."""
        if not self._file.closed:
            with self._file:
                if self._old_size > self._size or self._allocated_bytes > max(
                    self._size, MIN_PREALLOCATION_BYTES
                ):
                    self._file.truncate()

    def start_write_back(self) -> None:
        """Send what has been written to the disk, in a thread that ends once it has caught up."""
        is_due = self._size >= self._written_back_bytes + 2 * WRITE_BACK_CHUNK_BYTES
        if is_due and not (self._write_back_thread and self._write_back_thread.is_alive()):
            with suppress(RuntimeError):  # At the system's thread limit, `finish_write_back` does the work.
                (thread := threading.Thread(target=self._write_back)).start()
                self._write_back_thread = thread

    def finish_write_back(self) -> None:
        """Send the rest of the closed file to the disk. Raise any error, which ``fsync`` would not repeat."""
        if self._write_back_thread:
            self._write_back_thread.join()
        self._write_back()
        if self._write_back_error:
            raise self._write_back_error

    def _write_back(self) -> None:
        try:
            while (offset := self._written_back_bytes) + WRITE_BACK_CHUNK_BYTES <= self._size:
                self._written_back_bytes = write_back_chunks(self._path, offset, self._size)
        except OSError as error:
            self._write_back_error = error


def write_back_chunks(path: Path, start: int, stop: int) -> int:
    """Send the whole chunks from byte ``start`` to ``stop`` of a file to the disk, and return their end.

    Each chunk passes through the disk's cache before the next, so Redis's own flush waits for at most one.
    On a virtual disk that flush then takes 3 ms, and 60 to 500 ms without the ``fsync`` of the directory,
    which makes ext4 flush the cache.
    """
    offsets = range(start, stop - WRITE_BACK_CHUNK_BYTES + 1, WRITE_BACK_CHUNK_BYTES)
    if _sync_file_range and offsets:
        with open_descriptor(path) as file, open_descriptor(path.parent) as directory:
            for offset in offsets:
                byte_range = map(ctypes.c_int64, (offset, WRITE_BACK_CHUNK_BYTES))
                has_failed = _sync_file_range(file, *byte_range, _SYNC_FILE_RANGE_WRITE_AND_WAIT)
                if has_failed and (code := ctypes.get_errno()) in (errno.EIO, errno.ENOSPC):
                    raise OSError(code, os.strerror(code))  # A later `fsync` would not repeat it.
                os.fsync(directory)
    return start + len(offsets) * WRITE_BACK_CHUNK_BYTES


def sync_file(path: Path) -> None:
    """Flush a closed file, its directory and that directory's parent to disk."""
    for entry in (path, path.parent, path.parent.parent):
        with open_descriptor(entry) as descriptor:
            os.fsync(descriptor)


@contextmanager
def open_descriptor(path: str | Path) -> Iterator[int]:
    """Yield a read-only descriptor of a file or a directory, as a flush needs."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
