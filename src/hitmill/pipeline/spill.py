"""Holds batch results until the merger can output them: in memory up to a limit, and then on disk."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import pyarrow as pa

from hitmill.detectors.base import BatchResult
from hitmill.pipeline import limits
from hitmill.pipeline.serialization import decode_results, encode_results
from hitmill.schemas.errors import HitmillError


class SpillBuffer(ExitStack):
    """Results wait here behind an open cluster, at worst until the input ends.

    Args:
        directory: The location of an unnamed temporary file. The system's default may itself be in memory.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._file: IO[bytes] | None = None
        self._memory_bytes = 0

    def hold_result(self, result: BatchResult) -> Callable[[], BatchResult]:
        """Store ``result``, and return the function that loads it once.

        Raises:
            HitmillError: The temporary file cannot be written.
        """
        if self._memory_bytes >= limits.SPILL_BYTES:
            try:
                return self._write_result(result)
            except OSError as error:
                reason = error.strerror or error
                raise HitmillError(f"Cannot write waiting clusters to {self._directory}: {reason}") from error
        byte_count = sum(column.nbytes for column in result.tables["clusters"].values())
        byte_count += 4 * result.counters.hits_in
        self._memory_bytes += byte_count

        def release_result() -> BatchResult:
            self._memory_bytes -= byte_count
            return result

        return release_result

    def _write_result(self, result: BatchResult) -> Callable[[], BatchResult]:
        file = self._file = self._file or self.enter_context(tempfile.TemporaryFile(dir=self._directory))  # noqa: SIM115
        start, table = file.seek(0, os.SEEK_END), encode_results([result])
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        file.flush()
        byte_count = file.tell() - start

        def read_result() -> BatchResult:
            file.seek(start)
            return decode_results(pa.ipc.open_stream(file.read(byte_count)).read_all())[0][0]

        return read_result
