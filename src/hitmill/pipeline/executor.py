"""``run_pipeline``, the one loop from batches to a sink."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, count
from threading import Lock
from typing import Any

from hitmill.detectors.base import BatchResult, Detector, Merger, OutputChunk
from hitmill.detectors.batch import HitBatch
from hitmill.detectors.columns import HOST
from hitmill.devices.selection import activate_target
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import Target
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.pipeline import limits
from hitmill.pipeline.batch import split_batch
from hitmill.pipeline.sinks import Sink
from hitmill.result import Outcome


def run_pipeline[ResultT: Outcome](
    batches: Iterable[HitBatch], detector: Detector, target: Target, sink: Sink[ResultT], concurrency: int = 1
) -> ResultT:
    """Cluster ``batches``, merge their results in order, and write the output to ``sink``.

    Args:
        batches: At least one batch, in the order of their boundaries. One thread at a time advances it.
        detector: Clusters each batch and creates the merger.
        target: Runs the kernels. It must be active. Concurrent batches share a CPU's threads.
        sink: An open sink.
        concurrency: The maximum number of batches between being read and being written.

    Returns:
        What the sink returns.

    Raises:
        Exception: The error of the earliest batch that failed, as with one thread.
    """
    batches, timer = iter(batches), sink.timer
    first = [next(batches)]
    if not first[0].boundaries:
        return run_single_batch(first[0], detector, target, sink)

    merger, batch_numbers = create_merger(detector, sink), count(1)
    drain_interval = 1 if target.on_gpu else sink.drain_interval
    shared_target = target
    if isinstance(target, CpuTarget):
        shared_target = CpuTarget(max(target.threads // concurrency, 1), target.tile_rows)

    def process_batch(batch: HitBatch) -> list[BatchResult]:
        timer.start()
        is_oversized = batch.hit_count > 2 * concurrency * limits.CPU_BATCH_ROWS
        batch.columns  # noqa: B018 - Concatenation counts as reading.
        timer.record_stage("read")
        batch_target = target if is_oversized else shared_target
        return cluster_with_splitting(batch, detector, batch_target, timer, sink.with_labels)

    def merge_batch(batch: HitBatch, results: list[BatchResult]) -> None:
        add_results(merger, sink, results, batch, drains=next(batch_numbers) % drain_interval == 0)

    _map_ordered(chain(_pop_all(first), batches), process_batch, merge_batch, sink.flush, target, concurrency)
    return finish_merge(merger, sink)


def run_single_batch[ResultT: Outcome](
    batch: HitBatch, detector: Detector, target: Target, sink: Sink[ResultT]
) -> ResultT:
    """``run_pipeline`` for a ``batch`` that is the whole input."""
    results = cluster_with_splitting(batch, detector, target, sink.timer, sink.with_labels, sink.on_device)
    return (
        sink.write_whole(results[0])
        if len(results) == 1
        else merge_results([(results, batch)], detector, sink)
    )


def merge_results[ResultT: Outcome](
    clustered_batches: Iterable[tuple[list[BatchResult], HitBatch]], detector: Detector, sink: Sink[ResultT]
) -> ResultT:
    """Merge and write the results of at least one batch. Only the boundaries of each batch are used."""
    merger = None
    for results, batch in clustered_batches:
        if len(results) == 1 and not batch.boundaries:  # The whole input in one batch needs no merger.
            return sink.write_whole(results[0])
        merger = merger or create_merger(detector, sink)
        add_results(merger, sink, results, batch)
    assert merger is not None
    return finish_merge(merger, sink)


def create_merger(detector: Detector, sink: Sink[Any]) -> Merger:
    """Return the merger of the results of ``detector``, which also runs any further stages."""
    merger = detector.create_merger(sink.hold_result)
    if detector.stage_input is None:
        return merger
    from hitmill.pipeline.stage_merger import StageMerger  # It imports this module.

    return StageMerger(merger, detector.stage_input, sink)


def cluster_with_splitting(
    batch: HitBatch,
    detector: Detector,
    target: Target,
    timer: StageTimer,
    with_labels: bool,
    on_device: bool = False,
) -> list[BatchResult]:
    """Cluster one batch, and halve it recursively while it is too large for the kernels or the GPU.

    Returns:
        One result for each piece, with its tables on the host. Those of an unsplit batch stay on the target
        with ``on_device``, or if a merger will pass them to a further stage.

    Raises:
        MemoryError: Hits that are equal in all partition keys do not fit the GPU.
    """
    halves = split_batch(batch, detector.partition_keys) if batch.hit_count > limits.MAX_BATCH_ROWS else []
    if not halves:
        timer.start()
        if not target.on_gpu:
            return [detector.cluster_batch(batch, target, timer, with_labels)]
        try:
            with activate_target(target):  # It translates the driver's out-of-memory errors.
                result = detector.cluster_batch(batch, target, timer, with_labels)
                if not (on_device or (batch.boundaries and detector.stage_input)):
                    result.download_tables(target, timer)
                return [result]
        except MemoryError as error:
            reason = str(error)
        target.release_memory()  # Outside the handler, whose traceback keeps the failed arrays alive.
        if not (halves := split_batch(batch, detector.partition_keys)):
            raise MemoryError(
                f"Out of memory on {target.name}: a batch of {batch.hit_count:,} hits cannot be split "
                f"further ({reason})."
            )
    results = []
    while halves:
        for result in cluster_with_splitting(halves.pop(0), detector, target, timer, with_labels):
            result.download_tables(target, timer)  # Device memory is short, so the result waits on the host.
            if result.labels is not None:
                result.labels = HOST.upload(result.labels)
            results.append(result)
    return results


def add_results(
    merger: Merger, sink: Sink[Any], results: Sequence[BatchResult], batch: HitBatch, drains: bool = True
) -> None:
    """Pass the ``results`` of the next ``batch`` to ``merger``. If it ``drains``, write the final output."""
    sink.timer.start()
    for result in results:
        merger.add(result)
    if drains and (frontier := [boundary for boundary in batch.boundaries if boundary.is_upper]):
        _write_chunks(merger.drain(frontier, batch.complete_row_count), sink)


def finish_merge[ResultT: Outcome](merger: Merger, sink: Sink[ResultT]) -> ResultT:
    """Write the remaining output of ``merger``, and return what ``sink`` returns."""
    sink.timer.start()
    _write_chunks(merger.finish(), sink)
    return sink.finish(merger.counters)


def _write_chunks(chunks: Iterable[OutputChunk], sink: Sink[Any]) -> None:
    for chunk in chunks:
        sink.timer.record_stage("join")
        sink.write(chunk)
    sink.timer.record_stage("join")


def _pop_all[T](items: list[T]) -> Iterator[T]:
    """Iterate without keeping the items alive."""
    while items:
        yield items.pop(0)


def _map_ordered[T, R](
    items: Iterator[T],
    process: Callable[[T], R],
    consume: Callable[[T, R], None],
    follow_up: Callable[[], None],
    target: Target,
    concurrency: int,
) -> None:
    """On each of ``concurrency`` threads, repeat: take an item, process it, consume it in order, follow up.

    Each item's future waits for that of the previous item, which orders ``consume`` and passes an error on.
    ``Executor.map`` would read and write on the calling thread alone, and these two steps take most of the
    time from file to file.
    """
    lock, is_stopped = Lock(), False
    latest: Future[None] = Future()
    latest.set_result(None)

    def run_step() -> bool:
        nonlocal latest, is_stopped
        previous, current = latest, Future[None]()
        try:
            with lock:
                previous, latest = latest, current
                item = None if is_stopped else next(items, None)
            if item is not None:
                result = process(item)
            previous.result()
            if item is not None:
                consume(item, result)
        except BaseException as error:
            is_stopped = True
            current.set_exception(previous.exception() or error)
            current.result()
        current.set_result(None)
        return item is not None

    def run_thread(_: int) -> None:
        nonlocal is_stopped
        try:
            while run_step():
                follow_up()
        finally:
            is_stopped = True

    target.map_streams(run_thread, range(concurrency))
