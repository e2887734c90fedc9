"""Creates a job in three steps: the capacity check, the input's bytes, and the job's record."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from hashlib import sha256

from hitmill.schemas.errors import InputError, ServiceError
from hitmill.store.blobs import MAX_SMALL_BLOB_BYTES, BlobWriter, Bytes, encode_small_fields
from hitmill.store.capacity import UploadCapacity
from hitmill.store.errors import QUEUE_FULL, CapacityError, RedisUnavailableError, translate_redis_errors
from hitmill.store.filesystem import find_source
from hitmill.store.records import Blob, Input, JobSpec, TaskRecord, generate_id, sum_file_bytes
from hitmill.store.redis_config import PREFIX


class UploadSession:
    """The inputs of one submission. Call ``submit_job`` to accept it, and ``close`` in any case.

    The methods that store bytes block, unless the whole upload ``fits_in_memory``. They raise the errors of
    :mod:`hitmill.store.errors`.

    Args:
        capacity: The process's admission control.
        idempotency_key: The request's ``Idempotency-Key``.
    """

    def __init__(self, capacity: UploadCapacity, idempotency_key: str | None) -> None:
        self.id = generate_id()
        self.capacity, self.store = capacity, capacity.store
        self.inputs: list[Input] = []
        self.defers_flush = False
        """Unless this is set, files are sent to the disk while they arrive."""
        self._key = sha256(idempotency_key.encode()).hexdigest() if idempotency_key else None
        self._avoid_redis = capacity.is_redis_above_watermark and self.store.blobs.root is not None
        self._writers: list[BlobWriter] = []
        self._received_bytes = 0
        self._is_registered = self._is_accepted = self._is_repeat = False
        capacity.active_uploads[self.id] = 0

    def check_capacity(self, size: int) -> None:
        """Raise ``CapacityError`` unless a job of ``size`` bytes fits now. This reserves nothing."""
        self.capacity.check_upload(size, is_small=self.fits_in_memory(size))
        self.capacity.check_queue()

    def get_max_bytes(self) -> int:
        """Return the size above which a retry of this upload cannot succeed."""
        return self.capacity.get_max_upload_bytes()

    def fits_in_memory(self, size: int) -> bool:
        """Return whether an upload of ``size`` bytes is buffered, so that writes never block."""
        return size <= MAX_SMALL_BLOB_BYTES and not self._avoid_redis

    def detect_repeat(self) -> bool:
        """Return whether the idempotency key has a job. If so, the bytes are only hashed."""
        with translate_redis_errors():
            self._is_repeat = bool(
                self._key and self.store.connection.redis.exists(f"{PREFIX}key:{self._key}")
            )
        return self._is_repeat

    def begin_file(self, field: str, name: str, format: str | None) -> None:
        """End the current file, and start an input of the form field ``field``."""
        self.end_file()
        buffered_bytes = sum(writer.size for writer in self._writers if writer.small_blobs)
        writer = BlobWriter(
            self.store.blobs,
            self.id,
            self._get_blob_name(),
            "files" if self.store.blobs.root else "redis",
            max_small_bytes=0 if self._avoid_redis else MAX_SMALL_BLOB_BYTES - buffered_bytes,
            before_store=lambda _: self._register(),
        )
        self._writers.append(writer)
        self.inputs.append(Input(field=field, name=name, format=format, size=0))

    def write(self, data: Bytes) -> None:
        """Append ``data`` to the current file."""
        size, writer = len(data), self._writers[-1]
        self.inputs[-1].size += size
        if self._is_repeat:
            writer.update_checksum(data)
            return
        is_small = self.fits_in_memory(self._received_bytes + size)
        if not is_small and self.capacity.is_stale:
            with suppress(RedisUnavailableError):
                self.capacity.measure()
        self.capacity.check_upload(size, is_small=is_small)
        writer.write(data)
        if not self.defers_flush:
            writer.start_write_back()
        self._received_bytes += size
        self.capacity.record_write(self.id, size, writer.storage)

    def end_file(self) -> None:
        """Store the rest of the current file, if there is one."""
        if self.inputs and not (self.inputs[-1].blob or self.inputs[-1].source):
            self.inputs[-1].blob = self._writers[-1].finish()

    def add_source(self, field: str, url: str, format: str | None) -> None:
        """Add the file at ``url`` on shared storage as an input of ``field``.

        Raises:
            InputError: ``url`` is outside the source roots, or is not a readable file.
        """
        self.end_file()
        file = find_source(url, self.store.deployment.source_roots)
        try:
            size = file.get_size()
        except (OSError, ValueError):
            size = None
        if size is None:
            raise InputError(f"source={url!r:.200} is not a file that the service can read.")
        name = file.path.rpartition("/")[2]
        self.inputs.append(Input(field=field, name=name, format=format, size=size, source=url))

    def copy_input(self, job_id: str, file: Input) -> None:
        """Add an input of the job ``job_id``, as a copy or a hard link that outlasts that job."""
        if file.blob is None:
            self.add_source(file.field, file.source or "", file.format)
            return
        self.end_file()
        blobs, name = self.store.blobs, self._get_blob_name()
        if not self._is_repeat and (path := blobs.get_local_path(job_id, file.blob)):
            self._register()
            if blobs.link_file(path, self.id, name):
                self.inputs.append(
                    file.model_copy(update={"blob": file.blob.model_copy(update={"name": name})})
                )
                self._received_bytes += file.size
                self.capacity.record_write(self.id, file.size, "files")
                return
        self.begin_file(file.field, file.name, file.format)
        for chunk in blobs.read_chunks(job_id, file.blob):
            self.write(chunk)
        self.end_file()

    async def submit_job(self, spec: JobSpec, deliver_to: str | None = None) -> TaskRecord:
        """Store the record and send the Celery message in one transaction.

        Args:
            spec: The job, with this session's ``inputs``. Call ``end_file`` first.
            deliver_to: The ``channel`` of the ``CompletionListener`` that is to receive the finished job.

        Returns:
            The new job, or the existing job of the idempotency key. Call ``sync_inputs`` before reporting it.

        Raises:
            InputError: The idempotency key was used with other data or settings.
        """
        blobs = [file.blob for file in spec.inputs]
        small_blobs = {field: data for writer in self._writers for field, data in writer.small_blobs.items()}
        fingerprint = _compute_fingerprint(spec)
        response = await self.store.connection.run_operation_async(
            "submit_job",
            small_blobs,
            id=self.id,
            spec=spec.model_dump_json(),
            queue=spec.initial_queue,
            name=spec.display_name,
            tags=spec.tags,
            small_inputs=encode_small_fields(blobs, small_blobs),
            deliver_to=deliver_to,
            key=self._key,
            fingerprint=fingerprint,
            # A repeat stored no bytes. If its job has just been deleted, it must be rejected as aborted.
            is_registered=self._is_registered or self._is_repeat,
            keep_s=self.store.deployment.keep_s,
            uploaded_bytes=self._received_bytes,
            file_bytes=sum_file_bytes(blobs),
            max_queued_jobs=self.store.deployment.max_queued_jobs,
        )
        if response == "queue-full":
            raise CapacityError(QUEUE_FULL)
        if response == "aborted":
            raise RedisUnavailableError("The upload was interrupted. Send it again.")
        if response["fingerprint"] != fingerprint:
            raise InputError("This Idempotency-Key was used with other data or settings. Use a new key.")
        job = TaskRecord.model_validate(response)
        self._is_accepted = job.id == self.id
        if self._is_accepted:
            self.capacity.record_acceptance(self.id)
        return job

    async def sync_inputs(self, job: TaskRecord, flush: Awaitable[None] | None = None) -> None:
        """Wait until the job's files are on disk. If that fails, delete the job.

        Args:
            job: The result of ``submit_job``.
            flush: A call of ``flush_inputs`` that has been started, if there is one.
        """
        try:
            await (flush or self.flush_inputs(job))
        except ServiceError:
            if self._is_accepted:  # The job of a repeat belongs to the first request.
                await asyncio.to_thread(self.store.cancel_or_delete_job, job.id, cancel_only=True)
                await asyncio.to_thread(self.store.cancel_or_delete_job, job.id)
            raise

    async def flush_inputs(self, job: TaskRecord) -> None:
        """Flush the job's files to disk."""
        if blobs := job.spec.file_blobs:
            await asyncio.to_thread(self._sync_files, job.id, blobs)

    async def close(self) -> None:
        """Delete the stored bytes unless they became a job. If that fails, they expire after one lease."""
        self.capacity.active_uploads.pop(self.id, None)
        if self._is_registered and not self._is_accepted:
            with suppress(ServiceError):
                await asyncio.to_thread(self._abort)

    def _sync_files(self, job_id: str, blobs: list[Blob]) -> None:
        for writer in self._writers:
            writer.finish_write_back()
        self.store.blobs.sync_files(job_id, blobs, is_written_back=True)

    def _get_blob_name(self) -> str:
        return f"input-{len(self.inputs)}"

    def _register(self) -> None:
        if not self._is_registered:
            self.store.run_operation("register_upload", id=self.id, lease_s=self.store.deployment.lease_s)
            self._is_registered = True

    def _abort(self) -> None:
        for writer in self._writers:
            writer.close()
        # Only Redis knows whether a submission whose response was lost created the job.
        if self.store.run_operation("abort_upload", id=self.id):
            self.store.delete_files(self.id)


def _compute_fingerprint(spec: JobSpec) -> str:
    files = [
        (file.field, file.format, file.blob.checksum if file.blob else file.source) for file in spec.inputs
    ]
    return sha256(ascii((spec.kind, sorted(spec.settings.items()), files)).encode()).hexdigest()
