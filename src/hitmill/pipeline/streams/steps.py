"""The three steps of a stream: frame the batches in order, cluster the frames anywhere, merge in order."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from hitmill.detectors.base import BatchResult, Detector, HoldResult, Merger
from hitmill.detectors.batch import HitBatch
from hitmill.detectors.columns import HOST
from hitmill.devices.selection import activate_target, open_target
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import Target
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.pipeline import limits
from hitmill.pipeline.executor import cluster_with_splitting, create_merger
from hitmill.pipeline.streams.framing import Frame, StreamFramer
from hitmill.pipeline.streams.sink import StreamSink
from hitmill.readers import Hits
from hitmill.readers.formats.timepix3.stream import RewindError
from hitmill.readers.stream import StreamReader
from hitmill.result import Outcome
from hitmill.schemas.counters import Counters
from hitmill.schemas.streams import StreamOptions

MAX_CONCURRENCY = 3
"""One thread that reads and merges cannot feed more. Further CPU threads work within the batches."""
MAX_BUFFERED_CLUSTERS = 2**19
"""When a long cluster closes, those that waited behind it are output in tables of about this size."""


class FramingState:
    """The decoder's clock and the hits that wait for the watermark.

    Args:
        raw_settings: ``detector`` and that detector's settings, not yet validated.
        options: The stream's options.
        max_buffered_rows: The limit on the waiting hits, or None.

    Attributes:
        next_index: The number of the batch to pass next. It returns to 0 during the look-ahead.
    """

    def __init__(
        self, raw_settings: Mapping[str, Any], options: StreamOptions, max_buffered_rows: int | None = None
    ) -> None:
        self.reader = StreamReader(raw_settings, options.look_ahead)
        self.framer = StreamFramer(options.max_lateness, max_buffered_rows)
        self.next_index = 0

    @property
    def consumed_count(self) -> int:
        """The number of batches that will not be needed again. Empty batches may precede a look-ahead."""
        return 0 if self.reader.needs_batches or not self.reader.format_name else self.next_index

    def frame_batches(self, batches: Iterable[Any]) -> Frame | None:
        """Read ``batches``, which start at ``next_index``, and return the hits that are ready, if any.

        Raises:
            InputError: As for ``cluster_stream``.
        """
        try:
            for batch in batches:
                for block in self.reader.read_batch(batch, f"batch {self.next_index}"):
                    self.framer.add_block(block)
                self.next_index += 1
        except RewindError:
            self.next_index = 0
        return self.framer.pop_frame()

    def finish_run(self, is_abandoned: bool = False) -> Frame | None:
        """Return the last frame, or None if the look-ahead has ended and the batches must be passed again.

        Args:
            is_abandoned: Whether the run may end inside a chunk.

        Raises:
            InputError: As for ``cluster_stream``.
        """
        try:
            if block := self.reader.finish(is_abandoned):
                self.framer.add_block(block)
        except RewindError:
            self.next_index = 0
            return None
        return self.framer.pop_last_frame()


class ClusteredBatch(NamedTuple):
    """The results of a frame's batch, on the host."""

    results: list[BatchResult]
    device: str
    stages_s: dict[str, float]


class BatchExecutor(ThreadPoolExecutor):
    """Clusters batches in threads. No task waits for another, so an open stream never blocks Python's exit.

    Args:
        device: As for ``open_target``. With ``auto``, each batch's size selects the device.
        threads: The CPU threads, which concurrent batches share.
        max_concurrency: The limit on ``concurrency``.
        reserved_threads: How many of ``threads`` are left to read, merge and store.

    Attributes:
        concurrency: The number of batches that are clustered at once.
    """

    def __init__(
        self,
        device: str | Target,
        threads: int | None,
        max_concurrency: int = MAX_CONCURRENCY,
        reserved_threads: int = 1,
    ) -> None:
        self._device, self._thread_count = device, threads
        target = open_target(device, threads)
        cpu_concurrency = min(max(target.threads - reserved_threads, 1), max_concurrency)
        self.concurrency = 1 if target.on_gpu or device == "auto" else cpu_concurrency
        super().__init__(self.concurrency, "hitmill-stream")

    def submit_frame(self, frame: Frame) -> Future[ClusteredBatch]:
        """Call ``cluster_batch`` for ``frame`` in a thread."""
        return self.submit(self.cluster_batch, frame.batch, frame.detector)

    def cluster_batch(self, batch: HitBatch, detector: Detector) -> ClusteredBatch:
        """Cluster ``batch`` in the calling thread.

        Raises:
            InputError: A hit is invalid.
            DeviceError: The GPU has failed.
        """
        timer = StageTimer()
        target = open_target(self._device, self._thread_count, batch.columns.values())
        timer.record_stage("read")
        if isinstance(target, CpuTarget) and batch.hit_count <= 2 * self.concurrency * limits.CPU_BATCH_ROWS:
            target = CpuTarget(target.threads // self.concurrency, target.tile_rows)
        with activate_target(target):
            results = cluster_with_splitting(batch, detector, target, timer, with_labels=False)
            for result in results:
                result.download_tables(target, timer)
        return ClusteredBatch(results, target.name, timer.stages_s)


@dataclass
class HeldResult:
    """A result that waits in the merger. It is in memory until ``dump_state`` stores it under ``key``."""

    result: BatchResult | None
    key: Any = None
    load_result: Callable[[Any], BatchResult] | None = None

    def __call__(self) -> BatchResult:
        if self.result:
            return self.result
        assert self.load_result is not None
        return self.load_result(self.key)


class MergingState:
    """The open clusters and the counters.

    Args:
        hold_result: Keeps a result that waits behind an open cluster. Only the default can be stored.

    Attributes:
        outcome: The outcome of the whole run, once its last frame has been merged.
    """

    def __init__(self, hold_result: HoldResult = HeldResult) -> None:
        self.outcome: Outcome | None = None
        self._merger: Merger | None = None
        self._sink = StreamSink(hold_result)
        self._stages_s: dict[str, float] = {}

    @property
    def counters(self) -> Counters:
        """The counters of the frames so far. ``clusters`` is exact only at the end."""
        source = self.outcome or self._merger
        return source.counters if source else Counters()

    def open_merger(self, source: Hits, detector: Detector) -> Merger:
        """Return the merger. The first call creates it."""
        if self._merger is None:
            self._merger = create_merger(detector, self._sink.open(source, HOST, StageTimer()))
        return self._merger

    def merge_frame(self, frame: Frame, clustered: ClusteredBatch) -> Iterator[pa.Table]:
        """Take the results of the next ``frame``, and yield the clusters that have closed.

        A table may be empty. The last frame gives at least one, unless an earlier frame has.

        Raises:
            InputError: A merged charge is too large.
        """
        batch, sink, results = frame.batch, self._sink, clustered.results
        merger = self.open_merger(batch.source, frame.detector)
        sink.timer = timer = StageTimer()
        sink.add_frame(frame)
        if batch.boundaries or len(results) > 1:
            for result in results:
                merger.add(result)
            frontier, row_count = (
                [side for side in batch.boundaries if side.is_upper],
                batch.complete_row_count,
            )
            chunks = (
                merger.finish()
                if frame.is_last
                else chain(merger.drain(frontier, row_count), merger.drain_partial(row_count))
            )
            for chunk in chunks:
                sink.write(chunk)
                timer.record_stage("join")
                if sink.row_count >= MAX_BUFFERED_CLUSTERS:
                    yield sink.pop_table()
                    timer.start()
            self.outcome = sink.finish(merger.counters) if frame.is_last else None
        else:
            self.outcome = sink.write_whole(results[0])
        for name, duration_s in (*clustered.stages_s.items(), *timer.stages_s.items()):
            self._stages_s[name] = self._stages_s.get(name, 0) + duration_s
        if self.outcome:
            self.outcome.device, self.outcome.stages_s = clustered.device, self._stages_s
        if (table := sink.pop_table()) is not None:
            yield table
