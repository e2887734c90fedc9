"""Reads the 64-bit words of a raw file into the memory of a target."""

from collections.abc import Iterator

import numpy as np

from hitmill.arrays import allocate_array
from hitmill.kernels.language import Array
from hitmill.kernels.targets.base import Target
from hitmill.readers.files import File
from hitmill.schemas.errors import InputError

WORD_BYTES = 8
CACHE_WORDS = 2**18
"""A batch on the CPU. It stays in the cache between passes; at 2**16, call overhead adds 15% to a read."""
SCAN_WORDS = 2**24
"""A batch on a GPU, in a pass that decodes no hits."""
TRANSFER_WORDS = 2**19
"""What one thread reads and uploads at a time, while the others do the same."""


def read_word_batches(file: File, start_byte: int, target: Target, batch_words: int) -> Iterator[Array]:
    """Yield the whole words of ``file`` from ``start_byte`` on, as int64 arrays on ``target``.

    Args:
        batch_words: The maximum length of a batch. A batch is valid only until the next one is requested.

    Raises:
        InputError: The file became shorter after it was opened.
    """
    word_count = (file.size - start_byte) // WORD_BYTES
    buffer = None if target.on_gpu else allocate_array(min(batch_words, word_count), np.int64)
    with file.open() as stream:
        stream.seek(start_byte)
        for start in range(0, word_count, batch_words):
            count = min(batch_words, word_count - start)
            if buffer is None:
                yield _upload_words(file, start_byte + WORD_BYTES * start, count, target)
            else:
                _check_read(stream.readinto(buffer[:count]), count)
                yield buffer[:count]


def _upload_words(file: File, start_byte: int, count: int, target: Target) -> Array:
    words = target.empty(count, np.int64)

    def upload_range(start: int) -> None:
        pinned = target.allocate_host(min(TRANSFER_WORDS, count - start), np.int64)
        with file.open() as stream:
            stream.seek(start_byte + WORD_BYTES * start)
            _check_read(stream.readinto(pinned), len(pinned))
        target.upload(pinned, out=words[start : start + len(pinned)])
        target.synchronize()  # The pinned buffer returns to its pool here.

    target.map_streams(upload_range, range(0, count, TRANSFER_WORDS))
    return words


def _check_read(byte_count: int, word_count: int) -> None:
    if byte_count != WORD_BYTES * word_count:
        raise InputError("the file was truncated while it was being read")
