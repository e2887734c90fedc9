"""Reads a text file as chunks of UTF-8."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

from hitmill.readers.files import File

GZIP_CHUNK_BYTES = 2**21
"""Decompression of the first chunk overlaps no parsing, so chunks are short."""
LOOKAHEAD_BYTES = 2**12


class TextStream(ExitStack):
    """The decompressed UTF-8 of ``file``, as a context manager."""

    def __init__(self, file: File) -> None:
        super().__init__()
        self._file, self._stored = file, self.enter_context(file.open())
        self._stream = file.decode_text(self._stored)
        self.progress = 0.0
        """The fraction of the file that has been read."""

    def read(self, size: int | None = None) -> bytes:
        """Read up to ``size`` bytes, or all that remain."""
        text: bytes = self._stream.read(size)
        self.progress = self._stored.tell() / max(self._file.size, 1)
        return text

    def _read_lines(self, size: int) -> bytes:
        """Read about ``size`` bytes. Ending with a line, where that is cheap, saves a copy of the chunk."""
        if self._stream is not self._stored:
            return self.read(size)
        if (start := self._stored.tell()) + size + LOOKAHEAD_BYTES < self._file.size:
            size += self._stored.read_at(LOOKAHEAD_BYTES, start + size).find(b"\n") + 1
            self._stored.seek(start)
        return self.read(min(size, max(self._file.size - start, LOOKAHEAD_BYTES)))

    def read_line_chunks(
        self, text: bytes, size: int, is_incomplete: Callable[[bytes], bool] | None = None
    ) -> Iterator[bytes]:
        """Yield ``text`` and the rest of the file in chunks of about ``size`` bytes that end with a line.

        A chunk for which ``is_incomplete`` is true is extended.
        """
        # Decompression takes nearly as long as parsing, so it runs concurrently, as in Arrow's readers.
        executor = None
        if self._file.is_gzipped and self.progress < 1:
            size, executor = min(size, GZIP_CHUNK_BYTES), self.enter_context(ThreadPoolExecutor(1))
        data = self._read_lines(size)
        while data:
            read_next: Callable[[], bytes] = partial(self._read_lines, max(size, len(text)))
            if executor:
                with suppress(RuntimeError):  # An executor accepts no work once the main thread has ended.
                    read_next = executor.submit(read_next).result
            end = data.rfind(b"\n") + 1
            end = data.rfind(b"\r", end) + 1 or end
            chunk = text + memoryview(data)[:end] if text else data[:end]
            if end and not (is_incomplete and is_incomplete(chunk)):
                yield chunk
                text = data[end:]
            else:
                text += data
            data = read_next()
        yield text
