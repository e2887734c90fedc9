"""The blobs and the Redis operations of one attempt at a stream's task."""

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pyarrow as pa

from hitmill.schemas.errors import ServiceError
from hitmill.store.batch_upload import recycle_batch
from hitmill.store.records import Blob
from hitmill.store.stream_records import BLOB_PREFIX
from hitmill.workers.task_context import TaskAborted, TaskContext

FLUSH_THREAD_COUNT = 4
"""A flush is a chain of small writes that each wait for the disk, so one thread cannot keep it busy."""
MAX_UNFLUSHED_BYTES = 2**26
"""Writing waits for the disk beyond this, which bounds the wait for it at a checkpoint."""


class StreamStorage:
    """Writes new blobs and flushes them in threads. It is the ``ResultStore`` of the stream's state.

    Attributes:
        obsolete_blobs: The blobs that the next checkpoint does not need.
    """

    def __init__(self, context: TaskContext) -> None:
        self._context, self._job_id, self._blobs = context, context.task.job, context.store.blobs
        self.obsolete_blobs: list[Blob] = []
        self._flusher = ThreadPoolExecutor(FLUSH_THREAD_COUNT, "hitmill-flush")
        self._flushes: deque[tuple[int, Future[None]]] = deque()

    def run_operation(self, operation: str, **arguments: Any) -> Any:
        """Run an operation of ``streams.lua`` under the task's lease, or raise ``TaskAborted``."""
        task, run_operation = self._context.task, self._context.store.run_operation
        arguments |= {"id": task.id, "lease": task.lease}
        if response := self._context.call_with_retry(lambda: run_operation(operation, **arguments)):
            return response
        raise TaskAborted

    def read_blob(self, blob: Blob) -> pa.Buffer:
        """Return the bytes of ``blob``, once the store is available."""
        return self._context.call_with_retry(lambda: self._blobs.read_buffer(self._job_id, blob))

    def pop_blob(self, blob: Blob) -> pa.Buffer:
        """Return the bytes of ``blob``, and add it to ``obsolete_blobs``."""
        self.obsolete_blobs.append(blob)
        return self.read_blob(blob)

    def save_blob(self, name_prefix: str, output: pa.Table | bytes) -> Blob:
        """Store ``output`` under a unique name that starts with ``name_prefix``, and start to flush it."""
        while sum(size for size, _ in self._flushes) > MAX_UNFLUSHED_BYTES:
            self._flushes.popleft()[1].result()
        blob = self._context.save_named_output(name_prefix, output)
        if blob.storage == "files":
            flush = self._flusher.submit(self._blobs.sync_files, self._job_id, [blob])
            self._flushes.append((blob.size, flush))
        return blob

    def get_flush_future(self) -> Future[None]:
        """Return a future that is done once the blobs so far are on disk. It raises an error of any flush."""
        flushes, self._flushes = self._flushes, deque()

        def check_flushes() -> None:
            for _, flush in flushes:
                flush.result()

        return self._flusher.submit(check_flushes)

    def save_result(self, table: pa.Table) -> Any:
        """See ``ResultStore``."""
        return self.save_blob(f"{BLOB_PREFIX}held-", table).model_dump()

    def pop_result(self, key: Any) -> pa.Table:
        """See ``ResultStore``."""
        return pa.ipc.open_stream(self.pop_blob(Blob(**key))).read_all()

    def delete_blobs(self, blobs: list[Blob], batches: Iterable[tuple[int, Blob]] = ()) -> None:
        """Start to delete ``blobs``, and to recycle the numbered ``batches``.

        What a failure leaves behind is deleted when the stream ends.
        """

        def delete_each() -> None:
            with suppress(ServiceError):
                for number, blob in batches:
                    recycle_batch(self._blobs, self._job_id, number, blob)
                for blob in blobs:
                    self._blobs.delete_blob(self._job_id, blob)

        threading.Thread(target=delete_each, name="hitmill-delete").start()

    def close(self) -> None:
        """End the flushing threads."""
        self._flusher.shutdown(wait=False)
