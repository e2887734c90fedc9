"""Stores one batch of a stream: its bytes, and then its entry in the stream's record."""

import asyncio
import os
import threading
from contextlib import suppress
from typing import Literal

from hitmill.schemas.errors import ServiceError
from hitmill.store.blobs import BlobStore, BlobWriter, Bytes
from hitmill.store.capacity import UploadCapacity
from hitmill.store.records import Blob, Input, TaskRecord, parse_record
from hitmill.store.stream_records import BATCH_BLOB_PREFIX, StoredBatch
from hitmill.store.upload_session import UploadSession

MAX_BATCH_BYTES = 2**28
MIN_ACCOUNTED_BYTES = 4096
"""A smaller batch counts as this much, which bounds the number of waiting batches."""
SPARE_FILE_COUNT, MAX_SPARE_FILE_BYTES = 320, 2**21
"""Batch N overwrites the file of batch N - 320. More batches of 1 MB than that never wait by default."""

Verdict = Literal["stored", "repeat", "conflict", "ended", "full"]


class BatchUpload(UploadSession):
    """Write the bytes of batch ``number`` of the stream ``job_id``, call ``add_batch``, and always ``close``.

    ``format`` is the name of the format that the request states, or None.

    Attributes:
        verdict: What has become of the batch. None before ``add_batch``.
        job: The stream's record after ``add_batch``, or None if it has been deleted.
    """

    def __init__(self, capacity: UploadCapacity, job_id: str, number: int, format: str | None) -> None:
        super().__init__(capacity, None)
        self._job_id, self._number, self._must_keep_blob = job_id, number, False
        self._lock, self._is_closed = threading.Lock(), False
        self.verdict: Verdict | None = None
        self.job: TaskRecord | None = None
        blobs, name = self.store.blobs, f"{BATCH_BLOB_PREFIX}{number}-{self.id}"
        self._writers = [
            BlobWriter(blobs, job_id, name, "files" if blobs.root else "redis", max_small_bytes=0)
        ]
        self.inputs = [Input(field="hits", name=name, format=format, size=0)]

    def get_max_bytes(self) -> int:
        """Return the fixed limit. It excludes the free disk space, which other programs can change."""
        limit = self.store.deployment.max_upload_bytes if self.store.blobs.root else super().get_max_bytes()
        return min(limit, MAX_BATCH_BYTES)

    def fits_in_memory(self, size: int) -> bool:
        return False

    def write(self, data: Bytes) -> None:
        if data and not self.inputs[0].size:
            _rename_file(self.store.blobs, self._job_id, _get_spare_name(self._number), self.inputs[0].name)
        super().write(data)

    def add_batch(self, max_waiting_bytes: int, idle_timeout_s: float) -> None:
        """Flush the bytes to disk, add the batch to the stream if it can take it, and set ``verdict``.

        This blocks, so that the thread which has received the bytes can do it all without another switch.
        """
        self.end_file()
        (file,) = self.inputs
        assert file.blob is not None
        self._sync_files(self._job_id, [file.blob])
        batch = StoredBatch(
            blob=file.blob, format=file.format, accounted_bytes=max(file.size, MIN_ACCOUNTED_BYTES)
        )
        with self._lock:
            if self._is_closed:  # The request was cancelled during the flush.
                return
            self._must_keep_blob = True  # Without a response, only Redis knows whether the batch was added.
        fields = self.store.run_operation(
            "add_batch",
            id=self._job_id,
            number=self._number,
            batch=batch.model_dump_json(),
            checksum=file.blob.checksum,
            max_waiting_bytes=max_waiting_bytes,
            idle_timeout_s=idle_timeout_s,
        )
        self.verdict, self.job = fields["verdict"] if fields else "ended", parse_record(fields)
        self._must_keep_blob = self.verdict == "stored"

    async def close(self) -> None:
        """Delete the bytes unless they became a batch. If that fails, they are deleted with the job."""
        with self._lock:
            self._is_closed, must_delete_blob = True, not self._must_keep_blob
        await super().close()
        if must_delete_blob:
            with suppress(ServiceError):
                await asyncio.to_thread(self._delete_blob)

    def _delete_blob(self) -> None:
        self.store.blobs.delete_blob(self._job_id, self.inputs[0].blob or self._writers[0].finish())
        if self.store.get_task(self._job_id) is None:
            self.store.blobs.delete_directory(self._job_id)


def recycle_batch(blobs: BlobStore, job_id: str, number: int, blob: Blob) -> None:
    """Keep the file of the consumed batch ``number`` for a later batch to overwrite, or else delete it.

    That saves a quarter of the API's CPU time for a batch of 1 MB, and half of the disk's time.
    """
    is_reusable = blob.storage == "files" and blob.size <= MAX_SPARE_FILE_BYTES
    if not (is_reusable and _rename_file(blobs, job_id, blob.name, _get_spare_name(number))):
        blobs.delete_blob(job_id, blob)


def _get_spare_name(number: int) -> str:
    return f"{BATCH_BLOB_PREFIX}spare-{number % SPARE_FILE_COUNT}"


def _rename_file(blobs: BlobStore, job_id: str, old_name: str, new_name: str) -> bool:
    """Return False if the job has no local file ``old_name``."""
    if blobs.root and blobs.root.is_local:
        with suppress(OSError):
            os.replace(*(f"{blobs.root.path}/{job_id}/{name}" for name in (old_name, new_name)))  # noqa: PTH105
            return True
    return False
