"""The destinations of the pipeline's output: a ``Result`` in memory, or table writers."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from hitmill.arrays import allocate_array, to_arrow
from hitmill.detectors.base import BatchResult, LabelSegment, OutputChunk
from hitmill.detectors.columns import HOST, Columns, Indices, concatenate_rows, get_row_count
from hitmill.kernels.language import Array
from hitmill.kernels.pixel.relabel import write_final_labels
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import INDEX, MAX_ROWS, Target
from hitmill.kernels.timepix3.time_of_flight import compute_time_of_flight
from hitmill.pipeline import limits
from hitmill.pipeline.geometry import PositionCalculator
from hitmill.pipeline.spill import SpillBuffer
from hitmill.readers import Hits
from hitmill.result import DeviceTable, Outcome, Result, create_result_table, wrap_column
from hitmill.schemas.counters import Counters
from hitmill.schemas.errors import InputError
from hitmill.writers import TableWriter

OpenWriters = Callable[[dict[str, pa.Schema]], AbstractContextManager[Mapping[str, TableWriter]]]
"""Takes the schema of each output table, and returns a context with a writer for each."""
MIN_GPU_TOF_ROWS = 2**14
"""The host computes ``tof`` for fewer clusters in less time than a wait for a GPU takes."""


class Sink[ResultT: Outcome](ABC):
    """Receives the output of one run of the pipeline. Use it as ``with sink.open(...)``."""

    with_labels = True
    on_device = False
    """Whether the output stays on the target."""
    _positions: PositionCalculator | None = None
    drain_interval = 1
    """The number of a CPU's batches that are merged at once. Each merge costs about a millisecond."""

    def open(self, source: Hits, target: Target, timer: StageTimer) -> Self:
        """Start a run on the input that ``source`` belongs to. ``timer`` collects the times of all stages."""
        self.source, self.target, self.timer = source, target, timer
        if vars(source.settings).get("geometry") is not None:
            self._positions = PositionCalculator(source, target)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:  # noqa: B027
        pass

    @abstractmethod
    def write(self, chunk: OutputChunk) -> None:
        """Take the next chunk. Calls come in order and never overlap."""

    def flush(self) -> None:  # noqa: B027
        """Do the work on written chunks that needs no order. Several threads may call this at once."""

    def hold_result(self, result: BatchResult) -> Callable[[], BatchResult]:
        """Keep a result until the merger can output it, and return the function that loads it."""
        return lambda: result

    @abstractmethod
    def finish(self, counters: Counters) -> ResultT:
        """Complete the output, and return the outcome of the run."""

    def write_whole(self, result: BatchResult) -> ResultT:
        """Write the ``result`` of a whole input, which needs no merger, and finish."""
        rows = range(result.counters.hits_in)
        segments = [] if result.labels is None else [LabelSegment(rows, result.labels)]
        self.write(OutputChunk({name: [table] for name, table in result.tables.items()}, rows, segments))
        return self.finish(result.counters)

    def _get_outcome_fields(self, counters: Counters) -> dict[str, Any]:
        source = self.source
        if event_names := source.categories.get("event"):
            for overflow in counters.overflows:
                overflow.event = event_names[int(overflow.event)]
        return {
            "counters": counters,
            "device": self.target.name,
            "stages_s": self.timer.stages_s,
            "columns": dict(source.names),
            "unused_columns": list(source.unused_columns),
            "warnings": list(source.warnings),
        }

    def _add_time_of_flight(self, table: Columns) -> Columns:
        """With TDC edges, ``tof`` is a function of a cluster's final time, so no merger needs to carry it."""
        target, edges, edge_events = self.target, self.source.triggers, self.source.trigger_events
        if edges is None or "time" not in table:
            return table
        if not self.on_device and get_row_count(table) < MIN_GPU_TOF_ROWS:
            target = HOST
        events = None if edge_events is None else target.upload(table["event"])
        tof = compute_time_of_flight(target, edges, target.upload(table["time"]), edge_events, events)
        return table | {"tof": tof if self.on_device else target.download(tof)}

    def _create_table(self, parts: list[Columns]) -> pa.Table:
        """Wrap consecutive host tables in one Arrow table. Text ids replace their integer codes."""
        if len(parts) > 1:
            parts = [part for part in parts if get_row_count(part)] or parts[:1]
        if self.source.triggers is not None:
            parts = self.target.map_streams(self._add_time_of_flight, parts)
        if self._positions:
            parts = self.target.map_streams(self._positions.add_positions, parts)
        for name in (
            self.source.categories.keys() & self.source.names.keys() if self.source.categories else ()
        ):
            texts = self.source.categories[name]
            parts = [part | {name: _decode_ids(part[name], texts)} for part in parts if name in part] or parts
        columns = parts[0]
        if len(parts) > 1:
            columns = {
                name: pa.chunked_array([wrap_column(part[name]) for part in parts]) for name in columns
            }
        return create_result_table(columns, self.source.settings)

    def write_labels(self, chunk: OutputChunk, out: Indices) -> None:
        """Fill the host array ``out`` with the final labels of ``chunk.rows``."""
        for rows, labels, mapping in chunk.label_segments:
            target = HOST if isinstance(labels, np.ndarray) else self.target
            if mapping is None:
                out[:] = target.download(labels)  # This also converts the type.
            elif isinstance(rows, range):
                write_final_labels(target, labels, mapping, out[rows.start - chunk.rows.start :][: len(rows)])
            else:
                write_final_labels(target, labels, mapping, final_labels := np.empty(len(rows), out.dtype))
                out[rows - chunk.rows.start] = final_labels


def _decode_ids(codes: Indices, texts: list[str]) -> pa.Array:
    if len(texts) > len(codes):  # The texts of a long run must not be converted for each of its batches.
        distinct, codes = np.unique(codes, return_inverse=True)
        texts = [texts[code] for code in distinct.tolist()]
    return pa.array(texts, pa.string()).take(to_arrow(codes))


class MemorySink(Sink[Result]):
    """Collects the output as a ``Result``. Its tables are views of the batches' tables.

    Args:
        with_labels: Whether the result has labels.
        on_device: Whether the result stays on the GPU.
        load_hits: Loads the input again. None if the ``source`` of ``open`` is the whole input. As far as
            the length of the labels is known or estimated, each batch writes its own while others are still
            being clustered.
    """

    drain_interval = 4

    def __init__(
        self, with_labels: bool, on_device: bool = False, load_hits: Callable[[], pa.Table] | None = None
    ) -> None:
        self.with_labels, self.on_device, self._load_hits = with_labels, on_device, load_hits
        self._tables: defaultdict[str, list[Columns]] = defaultdict(list)
        self._unwritten: deque[OutputChunk] = deque()
        self._postponed: list[OutputChunk] = []
        """The chunks that end beyond the estimated length of the labels."""
        self._labels: Array = None

    def write(self, chunk: OutputChunk) -> None:
        for name, parts in chunk.tables.items():
            self._tables[name] += parts
        if not (segments := chunk.label_segments):
            return
        if segments[0].mapping is None:
            self._labels = segments[0].labels if self.on_device else self.target.download(segments[0].labels)
            return
        if self._labels is None:
            self._labels = self._allocate_labels(self._estimate_hit_count())
        is_allocated = chunk.rows.stop <= len(self._labels)
        if not is_allocated and chunk.rows.stop > limits.MAX_BATCH_ROWS:  # Bounds the device memory.
            segments = [segment._replace(labels=HOST.upload(segment.labels)) for segment in segments]
        (self._unwritten if is_allocated else self._postponed).append(OutputChunk({}, chunk.rows, segments))

    def flush(self) -> None:
        while True:
            try:
                chunk = self._unwritten.popleft()
            except IndexError:
                return
            self.timer.start()
            self.write_labels(chunk, self._labels[chunk.rows.start : chunk.rows.stop])
            self.timer.record_stage("join")

    def finish(self, counters: Counters) -> Result:
        if self._postponed:
            written = self._labels[: self._postponed[0].rows.start]
            self._labels = self._allocate_labels(counters.hits_in)
            self._labels[: len(written)] = written
            self._unwritten += self._postponed
            self._postponed.clear()
        if self._unwritten:
            self.target.map_streams(
                lambda _: self.flush(), range(min(len(self._unwritten), limits.MAX_CONCURRENCY))
            )
        labels = None if self._labels is None else self._labels[: counters.hits_in]
        tables: dict[str, Any]
        if self.on_device:
            tables = {name: self._create_device_table(parts) for name, parts in self._tables.items()}
            labels = None if labels is None else self.target.upload(labels)
            self.target.synchronize()
        else:
            tables = {name: self._create_table(parts) for name, parts in self._tables.items()}
        return self._create_result(counters, tables, labels)

    def write_whole(self, result: BatchResult) -> Result:
        if self.target.on_gpu:
            return super().write_whole(result)
        # Passing the result as a chunk would add a tenth to a call on 100 hits.
        tables = {name: self._create_table([table]) for name, table in result.tables.items()}
        return self._create_result(result.counters, tables, result.labels)

    def _create_result(self, counters: Counters, tables: dict[str, Any], labels: Array | None) -> Result:
        load_hits = self._load_hits or self.source.to_table
        return Result(**self._get_outcome_fields(counters), **tables, labels=labels, load_hits=load_hits)

    def _estimate_hit_count(self) -> int:
        """Extrapolate from the first block of files. Unused labels cost nothing, unless they are pinned."""
        source = self.source
        if self._load_hits is None:
            return len(source)
        estimate = int(limits.LABEL_HEADROOM * len(source) / source.progress) if source.progress else 0
        return 0 if self.target.on_gpu or estimate > limits.MAX_ESTIMATED_LABELS else estimate

    def _allocate_labels(self, hit_count: int) -> Indices:
        return self.target.allocate_host(hit_count, INDEX if hit_count <= MAX_ROWS else np.int64)

    def _create_device_table(self, parts: list[Columns]) -> DeviceTable:
        if self.source.categories:
            names = " and ".join(repr(self.source.names[name]) for name in self.source.categories)
            raise InputError(f"output='device' cannot hold the text ids of {names}. Use integer ids.")
        columns = self._add_time_of_flight(concatenate_rows(parts))
        if self._positions:
            columns = self._positions.add_positions(columns, on_device=True)
        return DeviceTable(
            {name: self.target.upload(columns[name]) for name in columns}, self.source.settings
        )


class WriterSink(Sink[Outcome]):
    """Writes the output as it becomes final, in bounded memory. See ``api.cluster_to_writers``."""

    def __init__(
        self, open_writers: OpenWriters, spill_directory: Path, with_labels: bool, label_dtype: DTypeLike
    ) -> None:
        self._open_writers, self.with_labels, self._label_dtype = open_writers, with_labels, label_dtype
        self._resources = ExitStack()
        self._spill_buffer = self._resources.enter_context(SpillBuffer(spill_directory))
        self._writers: Mapping[str, TableWriter] = {}
        self._cluster_count = 0

    def __exit__(self, *exception: Any) -> None:
        self._resources.__exit__(*exception)

    def hold_result(self, result: BatchResult) -> Callable[[], BatchResult]:
        return self._spill_buffer.hold_result(result)

    def write(self, chunk: OutputChunk) -> None:
        self.timer.start()
        tables = {name: self._create_table(parts) for name, parts in chunk.tables.items()}
        if self.with_labels and "labels" in self.source.settings.spec.outputs:
            self._cluster_count += len(tables["clusters"])
            if self._cluster_count > np.iinfo(dtype := np.dtype(self._label_dtype).name).max:
                raise InputError(
                    f"The input has more clusters than {dtype} labels can index. Pass labels=False."
                )
            self.write_labels(chunk, labels := allocate_array(len(chunk.rows), dtype))
            tables["labels"] = pa.Table.from_arrays([to_arrow(labels)], ["cluster"])
        if not self._writers:
            schemas = {name: table.schema for name, table in tables.items()}
            self._writers = self._resources.enter_context(self._open_writers(schemas))
        for name, table in tables.items():
            if len(table):
                self._writers[name].write(table)
        self.timer.record_stage("write")

    def finish(self, counters: Counters) -> Outcome:
        return Outcome(**self._get_outcome_fields(counters))
