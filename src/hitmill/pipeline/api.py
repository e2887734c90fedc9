"""The entry points of the library, the command and the workers. Each feeds ``run_pipeline`` a sink."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from hitmill.detectors.base import Detector
from hitmill.detectors.batch import HitBatch, RowChunk, UnexpectedRangeError
from hitmill.detectors.registry import create_detector
from hitmill.devices.selection import activate_target, get_auto_gpu, open_target
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import Target
from hitmill.kernels.targets.cpu import CORE_COUNT
from hitmill.pipeline import limits
from hitmill.pipeline.executor import run_pipeline, run_single_batch
from hitmill.pipeline.inputs import (
    Progress,
    get_stored_size,
    make_monotonic,
    open_progress_bar,
    resolve_paths,
)
from hitmill.pipeline.partitioning import (
    LateHitsError,
    partition_by_position,
    partition_by_value,
    partition_stream,
    split_into_blocks,
)
from hitmill.pipeline.sinks import MemorySink, OpenWriters, Sink, WriterSink
from hitmill.readers import (
    DecoderParametersError,
    Hits,
    open_batches,
    open_hits,
    read,
    retry_with_wider_types,
)
from hitmill.readers.dataset import ColumnTypes
from hitmill.readers.files import expand_user, open_files
from hitmill.result import Outcome, Result
from hitmill.schemas.errors import InputError
from hitmill.writers import FilePath, TableWriter, open_table_writers, validate_cluster_outputs


@dataclass(slots=True)
class _Request:
    hits: Any
    settings: Mapping[str, Any]
    device: str | Target
    threads: int | None
    progress: Progress | None
    stored_size: int | None
    max_buffered_rows: int | None = None
    writes_tables: bool = True


def cluster(
    hits: Any,
    *,
    labels: bool = True,
    output: Literal["host", "device"] = "host",
    device: str | Target = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Result:
    """Cluster ``hits`` and return the result in memory.

    Args:
        hits: A path, a list of paths that make one run, an Arrow table, a pandas or polars frame, a NumPy
            record array, an Awkward array, or a mapping of columns (lists, NumPy or CuPy arrays).
        labels: Whether to return the cluster index of each hit. If false, ``Result.labels`` is None.
        output: With ``device``, the result stays on the GPU: its tables are mappings of CuPy arrays, and its
            labels are a CuPy array.
        device: ``auto``, ``cpu``, ``gpu`` or ``gpu:N``.
        threads: The number of CPU threads. By default, one for each core.
        progress: Called with the completed fraction, from any thread but never concurrently. It may raise to
            stop the call.
        settings: ``detector`` and that detector's settings.

    Returns:
        The clusters, labels and counters.

    Raises:
        InputError: The hits or the settings are invalid.
        DeviceError: The GPU is absent or has failed.

    Example:
        >>> cluster({"x": [1, 2, 9], "y": [1, 1, 4]}).clusters["size"].to_pylist()
        [2, 1]
    """
    if output not in ("host", "device"):
        raise InputError(f"`output` must be 'host' or 'device', got {output!r}. `cluster_file` writes files.")
    if not isinstance(labels, (bool, np.bool_)):
        raise InputError(f"`labels` must be True or False, got {labels!r:.80}.")
    if on_device := output == "device":
        device = "gpu" if device == "auto" else device
        if device == "cpu" or (isinstance(device, Target) and not device.on_gpu):
            raise InputError("output='device' needs a GPU, but device='cpu'.")
    progress = progress and make_monotonic(progress)
    request, result = _Request(hits, settings, device, threads, progress, get_stored_size(hits)), None
    if request.stored_size and not on_device and _is_worth_streaming(request):
        create_sink = partial(MemorySink, labels, load_hits=partial(read, resolve_paths(hits), **settings))
        with suppress(LateHitsError, DecoderParametersError):  # Such files are faster to read whole.
            result = retry_with_wider_types(partial(_run_stream, request, create_sink, False, None))
    result = result or _run_table(request, partial(MemorySink, labels, on_device))
    if progress:
        progress(1.0)
    return result


def cluster_file(
    inputs: Any,
    output: FilePath,
    labels: FilePath | None = None,
    *,
    peaks_file: FilePath | None = None,
    overwrite: bool = False,
    device: str | Target = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Outcome:
    """Cluster a run of any length into files, one batch at a time. The output equals that of ``cluster``.

    Memory stays bounded if the hits are sorted by event and roughly by time. Otherwise the input is read
    twice, and the hits that are out of order are held in memory. No file appears unless all are complete.

    Args:
        inputs: A path, or a list of paths that make one run. A pipe or a table in memory is read whole.
        output: The file for the clusters. Its extension selects the format.
        labels: A file for the column ``cluster``: each hit's row in ``output``, or -1.
        peaks_file: A file for the TPC's peaks.
        overwrite: Whether to replace any existing file, and not only an empty one or an earlier output of the
            same kind. An input is never replaced.
        device: ``auto``, ``cpu``, ``gpu`` or ``gpu:N``.
        threads: The number of CPU threads. By default, one for each core.
        progress: As for ``cluster``. By default a bar is shown if the standard error is a terminal.
        settings: ``detector`` and that detector's settings.

    Returns:
        The counters, warnings, device and stage times.

    Raises:
        InputError: The hits, the settings or an output path are invalid.
        DeviceError: The GPU is absent or has failed.
        HitmillError: A file cannot be written.
    """
    validate_cluster_outputs(output, labels, peaks_file, inputs, settings, overwrite=overwrite)
    given_paths = {"clusters": output, "labels": labels, "peaks": peaks_file}
    paths = {name: expand_user(path) for name, path in given_paths.items() if path is not None}
    if peaks_file is not None:
        settings["peaks"] = True

    @contextmanager
    def open_writers(schemas: dict[str, pa.Schema]) -> Iterator[dict[str, TableWriter]]:
        if missing := paths.keys() - schemas.keys():
            raise InputError(f"The detector of this input has no {missing.pop()}. Give no file for them.")
        with open_table_writers({path: schemas[name] for name, path in paths.items()}) as writers:
            yield {name: writers[path] for name, path in paths.items()}

    create_sink = partial(WriterSink, open_writers, paths["clusters"].parent, labels is not None, np.int64)
    return cluster_to_sink(inputs, create_sink, settings, device, threads, progress)


def cluster_to_sink[ResultT: Outcome](
    inputs: Any,
    create_sink: Callable[[], Sink[ResultT]],
    settings: Mapping[str, Any],
    device: str | Target,
    threads: int | None,
    progress: Progress | None,
    writes_tables: bool = True,
) -> ResultT:
    """Like ``cluster_file``, but return what a sink returns. Each reading of ``inputs`` gets a new sink.

    Unless the sink ``writes_tables``, one thread has memory to spare for larger batches, which saves 6%.
    """
    with nullcontext(make_monotonic(progress)) if progress else open_progress_bar() as report_progress:
        size = get_stored_size(inputs)
        request = _Request(inputs, settings, device, threads, report_progress, size, None, writes_tables)
        return _run_bounded(request, create_sink)


def cluster_to_writers(
    hits: Any,
    open_writers: OpenWriters,
    *,
    spill_directory: Path,
    labels: bool = True,
    label_dtype: DTypeLike = np.int64,
    max_buffered_rows: int | None = None,
    device: str | Target = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Outcome:
    """Like ``cluster_file``, but pass the output tables to the caller's writers.

    Args:
        hits: Any input of ``cluster``.
        open_writers: Called with the schemas of ``clusters``, ``labels`` and ``peaks``, as far as they exist.
            Its context is entered before the first write, possibly on another thread. If the input must be
            read again, the context exits with an exception and a new one is opened: discard what was written.
        spill_directory: The directory of a temporary file for results that wait behind an open cluster.
        labels: Whether to write the table ``labels``, which has the one column ``cluster``.
        label_dtype: The type of that column.
        max_buffered_rows: The limit on the hits of a file that wait in memory because they are out of order
            or cannot be separated.
        device, threads, progress, settings: As for ``cluster``.

    Returns:
        The counters, warnings, device and stage times.

    Raises:
        InputError: The hits or the settings are invalid.
        DeviceError: The GPU is absent or has failed.
    """
    progress = progress and make_monotonic(progress)
    request = _Request(hits, settings, device, threads, progress, get_stored_size(hits), max_buffered_rows)
    return _run_bounded(request, partial(WriterSink, open_writers, spill_directory, labels, label_dtype))


def _is_worth_streaming(request: _Request) -> bool:
    if (size := request.stored_size or 0) < limits.STREAMING_BYTES:
        return False
    files = open_files(request.hits, request.settings.get("format"))
    return files is not None and (
        size >= limits.ZERO_COPY_STREAMING_BYTES or not files[0].format.is_zero_copy
    )


def _open_file_target(request: _Request) -> Target:
    """Select the target before the hits are counted, so that a format can decode on it."""
    is_large = request.device == "auto" and (request.stored_size or 0) >= limits.STREAMING_BYTES
    return (get_auto_gpu() if is_large else None) or open_target(request.device, request.threads)


def _run_bounded[ResultT: Outcome](request: _Request, create_sink: Callable[[], Sink[ResultT]]) -> ResultT:
    def run_with_types(types: ColumnTypes) -> ResultT:
        try:
            return _run_stream(request, create_sink, True, None, types)
        except LateHitsError as error:
            late_chunks = error.chunks
        return _run_stream(request, create_sink, True, late_chunks, types)

    is_stored = request.stored_size is not None
    outcome = retry_with_wider_types(run_with_types) if is_stored else _run_table(request, create_sink)
    if request.progress:
        request.progress(1.0)
    return outcome


def _run_stream[ResultT: Outcome](
    request: _Request,
    create_sink: Callable[[], Sink[ResultT]],
    is_bounded: bool,
    known_late: list[RowChunk] | None,
    types: ColumnTypes,
) -> ResultT:
    """Cluster files while they are read. Unless memory ``is_bounded``, the output is written at the end."""
    target, timer = _open_file_target(request), StageTimer()
    batch_rows = limits.GPU_FILE_BATCH_ROWS if target.on_gpu else limits.CPU_BATCH_ROWS
    concurrency = min(CORE_COUNT if target.on_gpu else target.threads, limits.MAX_CONCURRENCY)
    if is_bounded and (request.writes_tables or concurrency > 1 or target.on_gpu):
        batch_rows = limits.GPU_BATCH_ROWS if target.on_gpu else limits.WRITER_BATCH_ROWS
        if target.on_gpu and request.max_buffered_rows:
            batch_rows = min(batch_rows, max(request.max_buffered_rows // 2, 1))
        concurrency = min(concurrency, max(limits.WRITER_ACTIVE_ROWS // batch_rows, 2))
    edges: list[Any] = []
    # Output that is written at the end can wait for the TDC edges, which saves one pass over a raw run.
    on_edges = None if is_bounded else lambda *arrays: edges.extend(arrays)

    def read_blocks() -> Generator[Hits, None, None]:
        first = None
        timer.start()
        for block in open_batches(
            request.hits, request.settings, batch_rows, types, on_edges=on_edges, target=target
        ):
            timer.record_stage("read")
            if request.progress:
                request.progress(0.99 * block.progress)
            first = block if first is None else first
            yield block
            timer.start()
        if edges and first is not None:
            first.triggers, first.trigger_events = edges

    with activate_target(target), closing(read_blocks()) as blocks:
        source = next(blocks)
        detector = create_detector(source)
        min_rows = batch_rows // 2 if target.on_gpu else batch_rows * 3 // 4
        batches = partition_stream(
            source, blocks, detector, target, min_rows, known_late, is_bounded, request.max_buffered_rows
        )
        with create_sink().open(source, target, timer) as sink:
            return run_pipeline(batches, detector, target, sink, concurrency)


def _run_table[ResultT: Outcome](request: _Request, create_sink: Callable[[], Sink[ResultT]]) -> ResultT:
    """Read the whole input, and then cluster it."""
    timer = StageTimer()
    hits = open_hits(request.hits, request.settings) if request.stored_size is None else _read_files(request)
    target = open_target(request.device, request.threads, hits.columns.values())
    timer.record_stage("read")
    detector, sink = create_detector(hits), create_sink()
    batch_count = 1 if sink.on_device else _choose_batch_count(hits, detector, target)
    if batch_count < 2:
        if request.progress:
            request.progress(0.5)
        with activate_target(target), sink.open(hits, target, timer):
            return run_single_batch(HitBatch.from_hits(hits), detector, target, sink)

    def run_batches(batches: list[HitBatch]) -> ResultT:
        concurrency = min(limits.MAX_CONCURRENCY if target.on_gpu else target.threads, len(batches))
        with activate_target(target), sink.open(hits, target, timer):
            return run_pipeline(
                _iterate_batches(batches, request.progress), detector, target, sink, concurrency
            )

    if target.on_gpu and (batches := partition_by_position(hits, detector, batch_count)):
        with suppress(UnexpectedRangeError):
            return run_batches(batches)
        sink = create_sink()
    blocks = split_into_blocks(hits, len(hits) // (4 * batch_count) + 1)
    partitions = partition_by_value(
        blocks, detector, batch_count, CORE_COUNT if target.on_gpu else target.threads
    )
    return run_batches([partition.create_batch(hits) for partition in partitions])


def _read_files(request: _Request) -> Hits:
    target = _open_file_target(request)
    try:
        with activate_target(target):
            return open_hits(request.hits, request.settings, target=target)
    except MemoryError:  # Hits that a GPU cannot decode at once are decoded on the host.
        if not target.on_gpu:
            raise
    return open_hits(request.hits, request.settings)


def _choose_batch_count(hits: Hits, detector: Detector, target: Target) -> int:
    row_count = len(hits)
    batch_count = row_count // (limits.GPU_BATCH_ROWS if target.on_gpu else limits.CPU_BATCH_ROWS)
    if not batch_count or not all(isinstance(column, np.ndarray) for column in hits.columns.values()):
        return 1
    if target.on_gpu or row_count > limits.MAX_BATCH_ROWS:
        return batch_count
    # The CPU kernels distribute whole events among threads, but most of some time series would be serial.
    is_time_series = [name for name in detector.sort_keys if name in hits.columns] == ["time"]
    if (
        target.threads > 1
        and is_time_series
        and ("module" in hits.columns or not detector.divides_time_series)
    ):
        return target.threads * -(-row_count // (target.threads * limits.CPU_BATCH_ROWS))
    return 1


def _iterate_batches(batches: list[HitBatch], progress: Progress | None) -> Iterator[HitBatch]:
    """Yield ``batches`` with progress reports, and drop each so that its copy of the hits can be freed."""
    batch_count = len(batches)
    for index in range(batch_count):
        if progress:
            progress((index + 0.5) / batch_count)
        yield batches.pop(0)
