"""Runs a further pass over the clusters that a merger outputs, as they become final.

The clusters wait until no later one can precede them in event and time. They then form a batch of the next
pass, which has a merger of its own. The labels of the input hits wait until their clusters have labels.
On a GPU, only the clusters near a boundary pass through the host.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np

from hitmill.detectors.base import BatchResult, Detector, LabelSegment, Merger, OutputChunk
from hitmill.detectors.batch import Boundary, HitBatch, RowChunk
from hitmill.detectors.columns import HOST, Columns, Indices, create_empty_table, get_row_count
from hitmill.detectors.pixel.batch_layout import BatchLayout
from hitmill.detectors.pixel.stage_input import StageInput
from hitmill.detectors.registry import create_detector
from hitmill.kernels.pixel.relabel import LabelMapping, write_final_labels
from hitmill.kernels.targets.base import INDEX
from hitmill.pipeline.executor import cluster_with_splitting, create_merger
from hitmill.pipeline.partitioning import HitBuffer, Key, create_boundary
from hitmill.pipeline.sinks import Sink
from hitmill.schemas.counters import Counters

NO_LIMIT = Boundary({"event": 0}, is_upper=False)
"""No link crosses this boundary. A batch needs one for its result to be mergeable."""
MAX_DEVICE_BATCHES = 8
"""While more batches than this wait, the clusters of further ones wait on the host."""


class _WaitingChunk(NamedTuple):
    """An output chunk of the first pass whose clusters have no labels yet."""

    rows: range
    cluster_rows: range
    row_stop: int
    """No hit of these clusters lies in this input row or later."""
    label_segments: list[LabelSegment]
    """Without the labels of the contiguous rows."""
    load_result: Callable[[], BatchResult]
    """Returns those labels, and the ``size`` column of each of the chunk's tables."""


class _LabelWindow:
    """The next pass's labels of the clusters from ``start`` to ``stop``."""

    def __init__(self) -> None:
        self.start = self.stop = self._offset = 0
        self._buffer = np.empty(1, np.int64)

    def extend(self, count: int) -> Indices:
        """Return the array to fill with the next ``count`` labels. It may drop those before ``start``."""
        if self.stop + count > self._offset + len(self._buffer):
            kept = self.get_labels(range(self.start, self.stop))
            self._buffer, self._offset = np.empty(2 * (len(kept) + count), np.int64), self.start
            self._buffer[: len(kept)] = kept
        self.stop += count
        return self.get_labels(range(self.stop - count, self.stop))

    def get_labels(self, cluster_rows: range) -> Indices:
        """Return a view of the labels of ``cluster_rows``."""
        return self._buffer[cluster_rows.start - self._offset : cluster_rows.stop - self._offset]

    def compose_segment(self, segment: LabelSegment) -> LabelSegment:
        """Return ``segment`` with a mapping that leads on to the next pass's labels."""
        rows, labels, mapping = segment
        assert mapping is not None
        local_labels = labels
        if isinstance(
            rows, range
        ):  # Mapping each cluster spares a pass over the hits, which may be on a GPU.
            local_labels = np.arange(mapping.stop - mapping.start + len(mapping.exceptions), dtype=INDEX)
        else:
            labels = np.arange(len(labels), dtype=INDEX)
        write_final_labels(HOST, local_labels, mapping, clusters := np.empty(len(local_labels), np.int64))
        # A cluster that has no hit in this segment may have no label yet.
        final_labels = self._buffer.take(clusters - self._offset, mode="clip")
        final_labels[clusters < 0] = -1
        return LabelSegment(rows, labels, LabelMapping(0, 0, 0, final_labels))


class StageMerger(Merger):
    """Outputs the clusters of the clusters of ``merger``, and the labels that map input hits to them.

    Args:
        merger: The merger of the first pass.
        stage_input: Describes the next pass.
        sink: Supplies the target and the timer, and holds labels that wait. Nothing is written to it.
    """

    def __init__(self, merger: Merger, stage_input: StageInput, sink: Sink[Any]) -> None:
        self._merger, self._input, self._sink, self.counters = merger, stage_input, sink, merger.counters
        self._detector: Detector | None = None
        self._open_batches: list[tuple[int, Key]] = []
        """The ``row_stop`` and the minimum cluster key of each batch that is not completely output."""
        self._key: Key = ()
        self._lower = NO_LIMIT
        self._labels = _LabelWindow()
        self._waiting: deque[_WaitingChunk] = deque()
        self._referenced: deque[tuple[int, int]] = deque()
        """The ``row_stop`` and the end of the clusters of each output chunk whose labels are still held."""
        self._empty_table: Columns = {}
        self._row_stop = self._cluster_count = self._cut_count = 0

    def add(self, result: BatchResult) -> None:
        if len(self._open_batches) + len(self._waiting) > MAX_DEVICE_BATCHES:
            result.download_tables(self._sink.target, self._sink.timer)
        clusters = result.tables["clusters"]
        if self._detector is None:
            self._source = self._input.create_hits(create_empty_table(clusters))
            self._detector = create_detector(self._source)
            self._stage_merger = create_merger(self._detector, self._sink)
            self._names = [name for name in self._detector.sort_keys if name in self._source.columns]
            self._buffer = HitBuffer(self._names)
        if get_row_count(clusters):
            # A merged cluster has the event and the time of one of its fragments.
            key = self._buffer.find_minimum_key(RowChunk(clusters, range(0)))
            row_stop = BatchLayout(**result.merge_state).row_stop
            self._open_batches.append((row_stop, key))
            self._row_stop = max(self._row_stop, row_stop)
        self._merger.add(result)

    def drain(self, frontier: Sequence[Boundary], complete_row_count: int) -> Iterator[OutputChunk]:
        chunks = self._merger.drain(frontier, complete_row_count)
        return self._process_chunks(chunks, [self._get_frontier_key(frontier[0])])

    def finish(self) -> Iterator[OutputChunk]:
        yield from self._process_chunks(self._merger.finish(), [])
        self._cluster_stage_batch(self._buffer.pop_all(), [self._lower])
        yield from self._output_chunks(self._stage_merger.finish())
        self.counters.add(Counters(hits_cut=self._cut_count, hits_clustered=-self._cut_count))
        self.counters.clusters = self._stage_merger.counters.clusters

    def _get_frontier_key(self, frontier: Boundary) -> Key:
        """Return a lower bound on the keys of the clusters of all later batches."""
        key = []
        for name in self._names:
            shift = self._input.max_time_shift if name == "time" else 0
            if name not in frontier.key or shift == inf:
                break
            key.append(frontier.key[name] - shift if shift else frontier.key[name])
        return tuple(key)

    def _process_chunks(self, chunks: Iterable[OutputChunk], later_keys: list[Key]) -> Iterator[OutputChunk]:
        for chunk in chunks:
            self._buffer_chunk(chunk)
            self._open_batches = [batch for batch in self._open_batches if batch[0] > chunk.rows.stop]
            key = min([*later_keys, *(key for _, key in self._open_batches)], default=())
            if key > self._key and (hits := self._buffer.pop_below(key)):
                upper = create_boundary(self._names, key, is_upper=True)
                self._cluster_stage_batch(hits, [self._lower, upper])
                self._key, self._lower = key, upper._replace(is_upper=False)
                buffered = self._buffer.entries
                complete_count = int(buffered[0][1].rows[0]) if buffered else self._cluster_count
                yield from self._output_chunks(self._stage_merger.drain([upper], complete_count))

    def _buffer_chunk(self, chunk: OutputChunk) -> None:
        tables, first_cluster = chunk.tables["clusters"], self._cluster_count
        for table in filter(get_row_count, tables):
            hits = RowChunk.from_hits(self._input.create_hits(table, self._cluster_count))
            self._buffer.entries += HitBuffer(self._names, [hits]).entries
            self._cluster_count += len(hits.rows)
        # On the host, a view of one column would keep the whole table in memory.
        columns = [t["size"].copy() if isinstance(t["size"], np.ndarray) else t["size"] for t in tables]
        sizes = {str(index): column for index, column in enumerate(columns)}
        result, segments = BatchResult(Counters(hits_in=len(chunk.rows)), {"clusters": sizes}), []
        for segment in chunk.label_segments:
            if isinstance(segment.rows, range):
                result.labels, segment = segment.labels, segment._replace(labels=None)
            segments.append(segment)
        cluster_rows, load_result = range(first_cluster, self._cluster_count), self._sink.hold_result(result)
        self._waiting.append(_WaitingChunk(chunk.rows, cluster_rows, self._row_stop, segments, load_result))

    def _cluster_stage_batch(self, hits: list[RowChunk], boundaries: list[Boundary]) -> None:
        assert self._detector is not None
        target, timer = self._sink.target, self._sink.timer
        if not all(isinstance(chunk.columns["x"], np.ndarray) for chunk in hits):
            hits = [
                RowChunk({n: target.upload(c) for n, c in columns.items()}, rows) for columns, rows in hits
            ]
        batch = HitBatch(self._source, hits, boundaries)
        timer.record_stage("join")
        for result in cluster_with_splitting(batch, self._detector, target, timer, with_labels=True):
            self._stage_merger.add(result)

    def _output_chunks(self, stage_chunks: Iterable[OutputChunk]) -> Iterator[OutputChunk]:
        """Pass on the next pass's tables, and then the labels that these make final."""
        for chunk in stage_chunks:
            self._empty_table = self._empty_table or create_empty_table(chunk.tables["clusters"][0])
            self._sink.write_labels(chunk, self._labels.extend(len(chunk.rows)))
            yield OutputChunk(chunk.tables)
            while self._waiting and self._waiting[0].cluster_rows.stop <= self._labels.stop:
                yield self._compose_labels(self._waiting.popleft())

    def _compose_labels(self, chunk: _WaitingChunk) -> OutputChunk:
        result = chunk.load_result()
        if (is_cut := self._labels.get_labels(chunk.cluster_rows) < 0).any():
            sizes = np.concatenate([HOST.upload(column) for column in result.tables["clusters"].values()])
            self._cut_count += int(sizes @ is_cut)
        segments = [
            self._labels.compose_segment(each._replace(labels=result.labels) if each.labels is None else each)
            for each in chunk.label_segments
        ]
        self._referenced.append((chunk.row_stop, chunk.cluster_rows.stop))
        while self._referenced and self._referenced[0][0] <= chunk.rows.stop:
            self._labels.start = self._referenced.popleft()[1]
        return OutputChunk({"clusters": [self._empty_table]}, chunk.rows, segments)
