"""Admission control: whether Redis, the blob store and the queue can take an upload or a result."""

import time
from contextlib import suppress
from typing import Any

from hitmill.store.blobs import MAX_SMALL_BLOB_BYTES
from hitmill.store.errors import (
    DISK_FULL,
    QUEUE_FULL,
    REDIS_FULL,
    CapacityError,
    RedisUnavailableError,
    translate_blob_errors,
)
from hitmill.store.jobs import Store, check_eviction_policy
from hitmill.store.records import Storage

REDIS_SPILL_FRACTION = 0.5
"""Above this fraction of Redis's memory, small inputs also go to the blob store."""
REDIS_UPLOAD_FRACTION = 0.75
"""The fraction of Redis's memory that uploads and the reservations for their results may use."""
REDIS_RESULT_FRACTION = 0.9
"""The fraction of Redis's memory that large results may use. The remainder is for the records."""
RESULT_BYTES_PER_INPUT_BYTE = 4
"""The reservation for a live job's result. It suffices for uncompressed hits even if none touch."""
RECORD_BYTES = 2048
MEASUREMENT_INTERVAL_S = 0.25
RESULT_CHECK_BYTES = 16 * 2**20


class UploadCapacity:
    """An API process's view of the free capacity: measured often, and estimated between measurements.

    An upload reserves space only for the bytes that have arrived, so its declared size blocks nobody.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.active_uploads: dict[str, int] = {}
        """The bytes received by each upload in progress in this process, by id."""
        self._measured_at = -float("inf")
        self._redis_used_bytes = self._redis_limit_bytes = 0.0
        self._disk_free_bytes = self._disk_limit_bytes = 0.0
        self._queued_job_count = self._live_input_bytes = 0

    @property
    def is_stale(self) -> bool:
        return time.monotonic() > self._measured_at + MEASUREMENT_INTERVAL_S

    @property
    def is_redis_above_watermark(self) -> bool:
        return self._redis_used_bytes > REDIS_SPILL_FRACTION * self._redis_limit_bytes

    def measure(self) -> None:
        """Read the current usage from Redis and the file system. This blocks.

        Raises:
            ServiceError: Either is unavailable, or Redis's eviction policy can delete jobs.
        """
        memory_info, usage = self.store.get_memory_info(), self.store.run_operation("get_usage")
        check_eviction_policy(memory_info)
        self._redis_used_bytes, self._redis_limit_bytes = _parse_memory_info(memory_info)
        self._queued_job_count = usage["queued_job_count"]
        uploads = usage["upload_bytes"].items()
        self._live_input_bytes = int(usage["live_bytes"]) + sum(
            int(size) for upload_id, size in uploads if upload_id not in self.active_uploads
        )
        if root := self.store.blobs.root:
            with translate_blob_errors():
                free_bytes, total_bytes = root.get_disk_space()
            # Only the service's own files can expire. The size of those that are being deleted is unknown.
            reclaimable_bytes = int(usage["file_bytes"]) + self._compute_reserved_bytes()
            limit_bytes = (
                total_bytes if usage["has_garbage"] else min(free_bytes + reclaimable_bytes, total_bytes)
            )
            self._disk_free_bytes = free_bytes - self.store.deployment.min_free_bytes
            self._disk_limit_bytes = limit_bytes - self.store.deployment.min_free_bytes
        self._measured_at = time.monotonic()

    def get_max_upload_bytes(self) -> int:
        """Return the size of the largest upload that would fit, with its result, if no job were stored."""
        has_blob_store = self.store.blobs.root is not None
        limit_bytes = (
            self._disk_limit_bytes if has_blob_store else REDIS_UPLOAD_FRACTION * self._redis_limit_bytes
        )
        storage_limit = max(limit_bytes / (1 + RESULT_BYTES_PER_INPUT_BYTE), MAX_SMALL_BLOB_BYTES)
        return int(min(self.store.deployment.max_upload_bytes, storage_limit))

    def check_upload(self, size: int, *, is_small: bool) -> None:
        """Raise ``CapacityError`` unless ``size`` more bytes and their result fit beside all reservations.

        An upload that ``is_small`` stays in Redis, so the reservations on the disk do not count against it.
        """
        own_bytes = (1 + RESULT_BYTES_PER_INPUT_BYTE) * size
        required_bytes = own_bytes + self._compute_reserved_bytes()
        has_blob_store = self.store.blobs.root is not None
        redis_bytes = self._redis_used_bytes + (0 if has_blob_store else required_bytes)
        if redis_bytes > REDIS_UPLOAD_FRACTION * self._redis_limit_bytes:
            raise CapacityError(REDIS_FULL)
        if has_blob_store and (own_bytes if is_small else required_bytes) > self._disk_free_bytes:
            raise CapacityError(DISK_FULL)

    def check_queue(self) -> None:
        """Raise ``CapacityError`` if the queue was full at the last measurement."""
        if self._queued_job_count >= self.store.deployment.max_queued_jobs:
            raise CapacityError(QUEUE_FULL)

    def record_write(self, upload_id: str, size: int, storage: Storage) -> None:
        """Account for ``size`` bytes that an upload has added to ``storage``."""
        self.active_uploads[upload_id] += size
        if storage == "files":
            self._disk_free_bytes -= size
        else:
            self._redis_used_bytes += size

    def record_acceptance(self, upload_id: str) -> None:
        """Transfer an upload's reservation to its new job."""
        self._live_input_bytes += self.active_uploads.pop(upload_id)
        self._redis_used_bytes += RECORD_BYTES

    def _compute_reserved_bytes(self) -> int:
        return RESULT_BYTES_PER_INPUT_BYTE * (self._live_input_bytes + sum(self.active_uploads.values()))


class ResultQuota:
    """Stops a task's output before it uses the space that must stay free, or other jobs' reservations.

    Args:
        store: The job store.
        uploaded_bytes: The size of the job's upload, which determines its own reservation.
        ignores_reservations: Only the minimum free space is a limit, as for a stream, which reserves nothing.
    """

    def __init__(self, store: Store, uploaded_bytes: int, *, ignores_reservations: bool = False) -> None:
        self._store, self._uploaded_bytes = store, uploaded_bytes
        self._ignores_reservations = ignores_reservations
        self._written_bytes = self._checked_bytes = 0

    def allocate(self, size: int, storage: Storage) -> None:
        """Raise ``CapacityError`` unless ``size`` more bytes may be written to ``storage``."""
        total_bytes = self._written_bytes + size
        if total_bytes <= self._checked_bytes:
            self._written_bytes = total_bytes
            return
        available_bytes = self._measure_free_bytes(storage)
        if (
            not self._ignores_reservations
            and total_bytes > RESULT_BYTES_PER_INPUT_BYTE * self._uploaded_bytes
        ):
            with suppress(RedisUnavailableError):
                other_input_bytes = (
                    int(self._store.run_operation("get_usage")["live_bytes"]) - self._uploaded_bytes
                )
                available_bytes -= RESULT_BYTES_PER_INPUT_BYTE * max(other_input_bytes, 0)
        if size > available_bytes:
            cause = DISK_FULL if storage == "files" else REDIS_FULL
            raise CapacityError(f"The result needs at least {total_bytes} bytes. {cause}")
        self._written_bytes = total_bytes
        self._checked_bytes = total_bytes + int(min((available_bytes - size) / 16, RESULT_CHECK_BYTES))

    def check_disk(self) -> None:
        """Raise ``CapacityError`` if temporary files have left less than the minimum free space."""
        if self._measure_free_bytes("files") < 0:
            raise CapacityError(DISK_FULL)

    def _measure_free_bytes(self, storage: Storage) -> float:
        if storage == "files" and (root := self._store.blobs.root):
            with translate_blob_errors():
                return root.get_disk_space()[0] - self._store.deployment.min_free_bytes
        used_bytes, limit_bytes = _parse_memory_info(self._store.get_memory_info())
        return REDIS_RESULT_FRACTION * limit_bytes - used_bytes


def _parse_memory_info(memory_info: dict[str, Any]) -> tuple[float, float]:
    """Return the bytes that Redis uses, and its limit."""
    used_bytes = memory_info["used_memory"] - memory_info.get("mem_not_counted_for_evict", 0)
    return used_bytes, memory_info["maxmemory"] or memory_info.get("total_system_memory") or float("inf")
