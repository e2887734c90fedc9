"""``cluster_stream``: a stream in one process."""

import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from hitmill.devices.selection import open_target
from hitmill.kernels.targets.base import Target
from hitmill.pipeline import limits
from hitmill.pipeline.spill import SpillBuffer
from hitmill.pipeline.streams.framing import Frame, StreamFramer
from hitmill.pipeline.streams.steps import BatchExecutor, ClusteredBatch, MergingState
from hitmill.readers.formats.timepix3.stream import RewindError
from hitmill.readers.stream import StreamBlock, StreamReader
from hitmill.result import Outcome
from hitmill.schemas.errors import InputError
from hitmill.schemas.streams import StreamOptions, split_stream_options

LINGER_S, MAX_LINGER_S = 0.01, 0.1
"""Each frame has a fixed cost, so it waits this long for its next block, and at most this long in total."""
_END = object()


class ClusterStream:
    """An iterator over tables of closed clusters. Leaving its ``with`` block, or ``close``, stops it early.

    Attributes:
        outcome: The counters and warnings of the whole run. None until the iteration has ended.
    """

    def __init__(self, tables: Generator[pa.Table, None, Outcome]) -> None:
        self._tables = tables
        self.outcome: Outcome | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pa.Table:
        try:
            return next(self._tables)
        except StopIteration as end:
            self.outcome = self.outcome or end.value
            raise

    def close(self) -> None:
        """Take no further batch, and discard the open clusters."""
        self._tables.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def cluster_stream(
    batches: Iterable[Any], *, device: str | Target = "auto", threads: int | None = None, **settings: Any
) -> ClusterStream:
    """Cluster one run that arrives in batches, and yield its clusters as they close.

    The tables together equal ``cluster(...).clusters`` of the whole run, and memory does not grow with the
    run. Another thread iterates over ``batches``, so clusters are yielded while it waits for the next one.
    A batch's memory may be reused once the next batch is requested.

    Args:
        batches: Each is an input of ``cluster``, or the next bytes of a raw Timepix3 run, cut anywhere.
        device: ``auto`` or ``cpu`` for the CPU, ``gpu`` or ``gpu:N``.
        threads: The number of CPU threads. By default, one for each core.
        settings: ``detector``, that detector's settings, and ``max_lateness`` and ``look_ahead`` of
            ``hitmill.schemas.streams.StreamOptions``.

    Returns:
        An iterator over at least one Arrow table. After the last, its ``outcome`` has the counters.

    Raises:
        InputError: During the iteration: a batch or a setting is invalid, or a hit is later than
            ``max_lateness``. The tables so far stay valid unless the message says otherwise.
        DeviceError: The GPU is absent or has failed.

    Example:
        >>> batches = [{"event": [0], "x": [1], "y": [1]}, {"event": [0, 1], "x": [2, 2], "y": [1, 1]}]
        >>> pa.concat_tables(cluster_stream(batches))["size"].to_pylist()
        [2, 1]
    """
    if isinstance(batches, str | bytes | Mapping | pa.Table) or not isinstance(batches, Iterable):
        raise InputError(f"`batches` must be a list or an iterator of batches, got {type(batches).__name__}.")
    options, settings = split_stream_options(StreamOptions, settings)
    reader, framer = StreamReader(settings, options.look_ahead), StreamFramer(options.max_lateness)
    return ClusterStream(_run_stream(_read_blocks(reader, batches), framer, open_target(device, threads)))


def _read_blocks(reader: StreamReader, batches: Iterable[Any]) -> Iterator[StreamBlock]:
    """Keep the batches of the look-ahead, and pass them again whenever the reader rewinds."""
    kept: list[tuple[int, Any]] = []
    for index, batch in enumerate(chain(batches, [_END])):
        pending = [(index, bytes(batch) if isinstance(batch, bytearray | memoryview) else batch)]
        while pending:
            kept.append(entry := pending.pop())
            try:
                if entry[1] is _END:
                    yield from filter(None, [reader.finish()])
                else:
                    yield from reader.read_batch(entry[1], f"batch {entry[0]}")
            except RewindError:
                pending += reversed(kept)
                kept.clear()
            if not reader.needs_batches:
                kept.clear()


class _FrameQueue:
    """Reads ``blocks`` in a thread, and submits a frame when it is full or the source pauses."""

    def __init__(self, blocks: Iterator[StreamBlock], framer: StreamFramer, target: Target) -> None:
        self._framer, self._executor = framer, BatchExecutor(target, None, reserved_threads=0)
        self._frame_rows = limits.GPU_BATCH_ROWS if target.on_gpu else limits.CPU_BATCH_ROWS
        self._condition = threading.Condition()
        self._frames: deque[tuple[Frame, Future[ClusteredBatch]]] = deque()
        self._deadline: float | None = None
        self._max_deadline = 0.0
        self._error: BaseException | None = None
        self._is_closed = False
        threading.Thread(target=self._read_blocks, args=(blocks,), name="hitmill-stream", daemon=True).start()

    def pop_frame(self) -> tuple[Frame, ClusteredBatch]:
        """Wait for the next frame and its results. An error of the source is raised after its frames."""
        with self._condition:
            while not self._frames:
                if self._deadline is None and self._error:
                    raise self._error
                timeout_s = self._deadline and self._deadline - time.monotonic()
                if timeout_s is None or timeout_s > 0:
                    self._condition.wait(timeout_s)
                else:
                    self._submit_frame(self._framer.pop_frame())
            frame, future = self._frames.popleft()
            self._condition.notify()
        return frame, future.result()

    def close(self) -> None:
        """Request no further batch, and wait for the frames that are being clustered."""
        if sys.is_finalizing():  # The reading thread has been stopped, and may hold the lock.
            return
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._executor.shutdown(cancel_futures=True)

    def _submit_frame(self, frame: Frame | None) -> None:
        self._deadline = None
        if frame:
            self._frames.append((frame, self._executor.submit_frame(frame)))
            self._condition.notify()

    def _read_blocks(self, blocks: Iterator[StreamBlock]) -> None:
        try:
            for block in blocks:
                with self._condition:
                    self._add_block(block)
                    if self._is_closed:
                        return
            with self._condition:
                self._submit_frame(self._framer.pop_last_frame())
        except BaseException as error:
            with self._condition:
                self._error = error
                self._condition.notify()

    def _add_block(self, block: StreamBlock) -> None:
        self._framer.add_block(block)
        if self._framer.new_row_count >= self._frame_rows:
            self._submit_frame(self._framer.pop_frame())
            self._condition.wait_for(
                lambda: self._is_closed or len(self._frames) < self._executor.concurrency
            )
            return
        if self._deadline is None:
            self._max_deadline = time.monotonic() + MAX_LINGER_S
            self._condition.notify()
        self._deadline = min(time.monotonic() + LINGER_S, self._max_deadline)


def _run_stream(
    blocks: Iterator[StreamBlock], framer: StreamFramer, target: Target
) -> Generator[pa.Table, None, Outcome]:
    with (
        SpillBuffer(Path(tempfile.gettempdir())) as spill_buffer,
        closing(_FrameQueue(blocks, framer, target)) as frames,
    ):
        merging, has_rows = MergingState(spill_buffer.hold_result), False
        while merging.outcome is None:
            for table in merging.merge_frame(*frames.pop_frame()):
                if len(table):
                    has_rows = True
                    yield table
    if not has_rows:
        yield table
    return merging.outcome
