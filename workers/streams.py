"""The task of an open stream. It keeps the stream's state in memory while batches arrive.

Rows are published as soon as they close. A checkpoint flushes them and the state to disk, and only then are
the batches before it deleted. An attempt that is lost is therefore repeated from the last checkpoint, and
publishes the same rows again.
"""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from hitmill.pipeline.streams.framing import Frame
from hitmill.pipeline.streams.state import dump_state, load_state
from hitmill.pipeline.streams.steps import BatchExecutor, ClusteredBatch, FramingState, MergingState
from hitmill.plots.live import LiveHistograms
from hitmill.readers import Upload, estimate_row_count
from hitmill.schemas.errors import InputError
from hitmill.schemas.jobs import QueueName
from hitmill.schemas.streams import ServiceStreamOptions, split_stream_options
from hitmill.store.batch_listener import BatchListener
from hitmill.store.records import Blob, TaskOutcome
from hitmill.store.stream_records import BLOB_PREFIX, MAX_PAGE_ROWS, BatchListing, StoredBatch, StreamOutput
from hitmill.store.stream_segments import encode_segment
from hitmill.workers.stream_helpers import RemoteFrame
from hitmill.workers.stream_histograms import add_clusters, add_hits
from hitmill.workers.stream_result import concatenate_segments
from hitmill.workers.stream_storage import StreamStorage
from hitmill.workers.task_context import TaskContext
from hitmill.workers.work_estimate import get_max_batch_hits

FRAME_BYTES = 2**23
"""A frame combines the batches that are waiting, up to about this size."""
MAX_SMALL_BATCH_BYTES = 2**24
CHECKPOINT_INTERVAL_S = 1.0
TIME_SLICE_S = 0.1
"""After this long, the task ends as soon as other tasks wait for a consumer."""
LINGER_S = 0.1
"""The task ends if no batch arrives for this long."""
MAX_REMOTE_FRAMES = 8


class _Checkpoint(NamedTuple):
    """A checkpoint that is being flushed."""

    arguments: dict[str, Any]
    """Those of the operation ``commit_checkpoint``."""
    flushed: Future[None]
    obsolete_blobs: list[Blob]
    consumed_batches: dict[int, Blob]


def run_stream_task(context: TaskContext) -> TaskOutcome | None:
    """Continue a stream until it pauses or must make way. Only its last task returns an outcome to commit."""
    with closing(StreamStorage(context)) as storage:
        output = StreamOutput.model_validate_json(storage.run_operation("resume_stream"))
        if output.outcome:
            return concatenate_segments(context, storage, output, output.outcome.model_copy())
        _StreamTask(context, storage, output).run()
    return None


class _StreamTask:
    """One attempt. It frames and merges in its own thread, while other threads and workers cluster."""

    def __init__(self, context: TaskContext, storage: StreamStorage, output: StreamOutput) -> None:
        self._context, self._storage, self._output = context, storage, output
        self._started_at = time.monotonic()
        self._options, self._settings = split_stream_options(
            ServiceStreamOptions, context.load_arguments("hits")
        )
        self._max_hit_count = get_max_batch_hits(context.store.deployment)
        self._framing = FramingState(self._settings, self._options, self._max_hit_count)
        self._merging, self._histograms = MergingState(), LiveHistograms()
        if output.state and output.histograms:
            self._merging = load_state(context.read_table(output.state), self._framing, storage)
            self._histograms = LiveHistograms.decode(storage.read_blob(output.histograms))
        self._executor = BatchExecutor(context.device, context.threads)
        self._frames: deque[tuple[Frame, Future[ClusteredBatch] | RemoteFrame]] = deque()
        """The frames that are being clustered, in order."""
        self._read_batches: dict[int, Blob] = {}
        """The batches that have been read since the last checkpoint."""
        self._checkpoint: _Checkpoint | None = None
        self._checkpoint_at, self._checkpoint_index = self._started_at, self._framing.next_index
        self._has_progressed = self._has_unpublished_output = False
        self._next_queue: QueueName = "small"

    def run(self) -> None:
        """Process batches, and end the lease with a last checkpoint."""
        context, timeout_s = self._context, self._context.store.deployment.small_job_timeout_s
        with self._executor, closing(BatchListener(context.store.connection, context.task.id)) as listener:
            goes_on = True
            while goes_on:
                context.restart_timeout()  # Between two steps, the task makes way by itself.
                started_at, goes_on = time.monotonic(), self._run_step(listener)
                if context.task.queue == "large" and time.monotonic() > started_at + timeout_s:
                    self._next_queue = "large"
            self._publish_all_rows()
        if self._checkpoint:
            self._commit_checkpoint(self._checkpoint)
        self._commit_checkpoint(self._start_checkpoint(), self._next_queue)

    def _run_step(self, listener: BatchListener) -> bool:
        """Publish the rows so far, and do what is due next. Return False if the task is to end."""
        listing = self._list_batches()
        is_contended = listing.has_other_tasks and time.monotonic() > self._started_at + TIME_SLICE_S
        if self._has_progressed and (is_contended or self._context.is_stopping):
            return False
        if self._checkpoint and self._checkpoint.flushed.done():
            self._commit_checkpoint(self._checkpoint)
        if not self._checkpoint and self._is_checkpoint_due():
            self._merge_frames(0)
            self._checkpoint = self._start_checkpoint()
        elif listing.batches and self._is_too_large(listing.batches[0]):
            self._next_queue = "large"
            return False
        elif self._frames and not listing.is_full:
            # Meanwhile more batches arrive, which then share the fixed cost of a frame.
            self._merge_frames(len(self._frames) - 1)
        elif listing.batches:
            self._frame_batches(listing)
        elif listing.is_ended:
            self._start_frame(frame := self._framing.finish_run(listing.is_abandoned), listing)
            return frame is None
        else:
            return self._has_progressed and listener.wait_for_batch(LINGER_S)
        return True

    def _list_batches(self) -> BatchListing:
        output = self._output.model_dump_json() if self._has_unpublished_output else None
        start, self._has_unpublished_output = self._framing.next_index, False
        fields = self._storage.run_operation(
            "list_batches", start=start, max_bytes=FRAME_BYTES, output=output
        )
        return BatchListing.model_validate(fields)

    def _publish_all_rows(self) -> None:
        self._merge_frames(0)
        if self._has_unpublished_output:
            self._list_batches()

    def _frame_batches(self, listing: BatchListing) -> None:
        try:
            frame = self._framing.frame_batches(self._load_batches(listing.batches))
        except InputError:  # First publish the rows that the batches before the invalid one have closed.
            self._publish_all_rows()
            self._start_frame(self._framing.framer.pop_frame(), listing)
            self._publish_all_rows()
            raise
        self._start_frame(frame, listing)

    def _is_checkpoint_due(self) -> bool:
        """Only a checkpoint releases batches, so it must come well before the producer is slowed down."""
        byte_count = sum(blob.size for blob in self._read_batches.values())
        return bool(self._read_batches) and (
            time.monotonic() > self._checkpoint_at + CHECKPOINT_INTERVAL_S
            or 4 * byte_count > self._context.store.deployment.max_stream_waiting_bytes
        )

    def _is_too_large(self, batch: StoredBatch) -> bool:
        return self._context.task.queue == "small" and batch.blob.size > MAX_SMALL_BATCH_BYTES

    def _load_batches(self, batches: list[StoredBatch]) -> Iterator[Upload]:
        """Yield the first of ``batches``, with at most the worker's limit of estimated rows in total."""
        total_row_count = 0
        for number, batch in enumerate(batches, self._framing.next_index):
            if self._is_too_large(batch):
                return
            upload = Upload(self._storage.read_blob(batch.blob), batch.format, f"batch {number}")
            is_raw = self._framing.reader.is_raw
            row_count = batch.blob.size // 8 if is_raw else estimate_row_count(upload, self._settings)
            if total_row_count and total_row_count + row_count > self._max_hit_count:
                return
            if row_count > self._max_hit_count:
                raise InputError(
                    f"batch {number} has about {row_count:,} hits, and the worker's limit is "
                    f"{self._max_hit_count:,} (HITMILL_MAX_BATCH_HITS). Send smaller batches."
                )
            total_row_count += row_count
            self._read_batches[number], self._has_progressed = batch.blob, True
            yield upload

    def _start_frame(self, frame: Frame | None, listing: BatchListing) -> None:
        """Cluster ``frame`` here, or on another worker if this one is busy. Then make room for the next."""
        if frame is None:
            return
        if not (self._frames or listing.is_full):  # Without a backlog, another thread would only add delay.
            self._merge_frame(frame, None)
            return
        local_limit = self._executor.concurrency
        remote_limit = min(max(listing.worker_count - 1, 0), MAX_REMOTE_FRAMES)
        remote_count = sum(isinstance(pending, RemoteFrame) for _, pending in self._frames)
        if len(self._frames) - remote_count >= local_limit and remote_count < remote_limit:
            self._frames.append((frame, RemoteFrame(frame, self._framing, self._context, self._storage)))
        else:
            self._frames.append((frame, self._executor.submit_frame(frame)))
        self._merge_frames(local_limit + remote_limit)
        while sum(frame.batch.hit_count for frame, _ in self._frames) > self._max_hit_count // 2:
            self._merge_frames(len(self._frames) - 1)

    def _merge_frames(self, remaining_count: int) -> None:
        """Merge the oldest frames, until at most ``remaining_count`` are left."""
        while len(self._frames) > remaining_count:
            frame, pending = self._frames.popleft()
            self._merge_frame(
                frame, pending.result() if isinstance(pending, Future) else pending.pop_results()
            )
            self._context.restart_timeout()

    def _merge_frame(self, frame: Frame, clustered: ClusteredBatch | None) -> None:
        """Store the rows that ``frame`` closes. If ``clustered`` is None, cluster it in this thread first."""
        batch, output, histograms = frame.batch, self._output, self._histograms
        clustered = clustered or self._executor.cluster_batch(batch, frame.detector)
        for table in self._merging.merge_frame(frame, clustered):
            self._save_rows(table)
            add_clusters(histograms, table)
        add_hits(histograms, batch.columns, batch.source.settings.spec.invalid_module)
        histograms.record_rate(batch.hit_count, time.time())
        output.counters = self._merging.counters.model_copy(update={"clusters": output.index.row_count})
        self._has_unpublished_output = True

    def _save_rows(self, table: pa.Table) -> None:
        """Append ``table`` to the output. The first segment is stored even without rows, for its schema."""
        output, save_blob = self._output, self._storage.save_blob
        for start in range(0, max(len(table), not output.index.segments), MAX_PAGE_ROWS):
            segment = save_blob(
                f"{BLOB_PREFIX}rows-", encode_segment(rows := table.slice(start, MAX_PAGE_ROWS))
            )
            output.index.append_segment(segment, len(rows), partial(save_blob, f"{BLOB_PREFIX}page-"))
            output.byte_count += segment.size

    def _start_checkpoint(self) -> _Checkpoint:
        """Store the state, if it has changed. All frames must have been merged."""
        storage, output, framing = self._storage, self._output, self._framing
        if self._read_batches or self._merging.outcome or framing.next_index != self._checkpoint_index:
            storage.obsolete_blobs += filter(None, [output.state, output.histograms])
            state = dump_state(framing, self._merging, storage)
            output.state = storage.save_blob(f"{BLOB_PREFIX}state-", state)
            output.histograms = storage.save_blob("histograms-", self._histograms.encode())
            output.outcome = self._create_outcome()
        consumed = {
            number: blob for number, blob in self._read_batches.items() if number < framing.consumed_count
        }
        obsolete_blobs, storage.obsolete_blobs = storage.obsolete_blobs, []
        self._read_batches, self._checkpoint_at, self._checkpoint_index = (
            {},
            time.monotonic(),
            framing.next_index,
        )
        arguments = {
            "checkpoint": output.model_dump_json(),
            "next_index": framing.next_index,
            "consumed_count": framing.consumed_count,
            "idle_timeout_s": self._options.idle_timeout_s,
        }
        return _Checkpoint(arguments, storage.get_flush_future(), obsolete_blobs, consumed)

    def _commit_checkpoint(self, checkpoint: _Checkpoint, next_queue: QueueName | None = None) -> None:
        """Wait for the flush, and commit. With ``next_queue``, which gets the next task, end the lease."""
        checkpoint.flushed.result()
        output, self._checkpoint = self._output.model_dump_json(), None
        self._storage.run_operation(
            "commit_checkpoint", **checkpoint.arguments, output=output, next_queue=next_queue
        )
        if next_queue:
            self._storage.delete_blobs([*checkpoint.obsolete_blobs, *checkpoint.consumed_batches.values()])
        else:  # Batches keep arriving.
            self._storage.delete_blobs(checkpoint.obsolete_blobs, checkpoint.consumed_batches.items())

    def _create_outcome(self) -> TaskOutcome | None:
        if (outcome := self._merging.outcome) is None:
            return None
        status = self._context.get_task(self._context.task.id).get_stream_status()
        if status.is_abandoned:
            gap = "" if status.missing_batch is None else f" Batch {status.missing_batch} never arrived."
            outcome.warnings.append(
                f"The stream was abandoned: no batch arrived for {self._options.idle_timeout_s:g} s "
                f"(`idle_timeout_s`).{gap} The result has the first {status.received_count} batches."
            )
        return TaskOutcome(**vars(outcome))
