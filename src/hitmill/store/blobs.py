"""The inputs and results of jobs. Large blobs are in the blob store if there is one, others in Redis."""

import json
import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from hitmill.schemas.jobs import JOB_ID_PATTERN
from hitmill.store.connection import Connection
from hitmill.store.errors import (
    BlobError,
    BlobNotFoundError,
    BlobUnavailableError,
    translate_blob_errors,
    translate_redis_errors,
)
from hitmill.store.filesystem import StoragePath, open_root, restrict_permissions
from hitmill.store.local_file import LocalFileWriter
from hitmill.store.records import Blob, Storage, list_segments
from hitmill.store.redis_config import PREFIX

MAX_SMALL_BLOB_BYTES = 256 * 1024
REDIS_CHUNK_BYTES = 2**20
"""Redis transfers bulk data fastest in values of this size. It is part of the stored format."""
WRITE_CHUNK_BYTES = 256 * 1024
"""A file is hashed and written in aligned chunks of this size.

The write then reads from the CPU's cache, and Linux caches each chunk as one large folio.
"""
MARKER_NAME = "hitmill-blobs"
"""A file that the API creates in the blob store. A worker that cannot see it does not share that store."""

Bytes = bytes | memoryview


class BlobStore:
    """The blobs of all jobs, in Redis and under the directory or S3 prefix ``url``.

    Every method can raise the errors of :mod:`hitmill.store.errors`. Only ``read_record_batches``,
    ``read_range`` and ``sync_files`` take a blob that has ``segments``.
    """

    def __init__(self, connection: Connection, url: str | None) -> None:
        self.redis = connection.redis
        self.root = open_root(url) if url else None
        self._is_shared = False
        self._verified_paths: set[str] = set()

    def create_root(self) -> None:
        """Create the blob store if necessary, and make the files of existing jobs private."""
        if not self.root:
            return
        with translate_blob_errors():
            self.root.create_directory(0o700)
            with closing((self.root / MARKER_NAME).create_file(0o666)) as marker:
                marker.write(b"Each directory here holds the large inputs and results of one hitmill job.\n")
            # The root itself may be a mount point or hold other files, so only the jobs' directories change.
            mode = self.root.get_private_mode()
            for directory in Path(self.root.path).iterdir() if self.root.is_local else ():
                if re.fullmatch(JOB_ID_PATTERN, directory.name):
                    restrict_permissions(directory, mode)

    def is_shared(self) -> bool:
        """Return whether this process has access to the API's blob store."""
        if self.root and not self._is_shared:
            with translate_blob_errors():
                self._is_shared = (self.root / MARKER_NAME).get_size() is not None
        return self._is_shared

    def read_buffer(self, job_id: str, blob: Blob) -> pa.Buffer:
        """Return a whole blob. A local file is memory-mapped."""
        if blob.storage == "files":
            with translate_blob_errors():
                return self._get_verified_file(job_id, blob).read_buffer()
        if blob.size <= REDIS_CHUNK_BYTES:
            return pa.py_buffer(b"".join(self.read_chunks(job_id, blob)))
        buffer = pa.allocate_buffer(blob.size)
        writer = pa.FixedSizeBufferWriter(buffer)
        for chunk in self.read_chunks(job_id, blob):
            writer.write(chunk)
        return buffer

    def read_record_batches(self, job_id: str, blob: Blob) -> pa.RecordBatchReader:
        """Open a blob that holds an Arrow stream. Each of its segments is loaded when it is reached."""
        buffers = (self.read_buffer(job_id, segment) for segment in list_segments([blob]))
        messages = (message for buffer in buffers for message in pa.ipc.MessageReader.open_stream(buffer))
        if not blob.segments:
            return pa.ipc.open_stream(next(buffers))
        schema = pa.ipc.read_schema(next(messages))
        batches = (pa.ipc.read_record_batch(message, schema) for message in messages)
        return pa.RecordBatchReader.from_batches(schema, batches)

    def read_range(self, job_id: str, blob: Blob, start: int, stop: int) -> pa.Buffer:
        """Return a blob's bytes from ``start`` to ``stop <= blob.size``. A local file is memory-mapped."""
        if blob.segments:
            offsets = accumulate((segment.size for segment in blob.segments), initial=0)
            buffers = [
                self.read_range(job_id, segment, max(start - offset, 0), min(stop - offset, segment.size))
                for segment, offset in zip(blob.segments, offsets, strict=False)
                if start < offset + segment.size and offset < stop
            ]
            return buffers[0] if len(buffers) == 1 else pa.py_buffer(b"".join(buffers))
        if blob.storage == "files":
            with translate_blob_errors():
                return self._get_verified_file(job_id, blob).read_buffer(start, stop)
        first_index, offset = divmod(start, REDIS_CHUNK_BYTES)
        fields = _list_fields(blob)[first_index : -(-stop // REDIS_CHUNK_BYTES)]
        return pa.py_buffer(b"".join(self._read_fields(job_id, fields))).slice(offset, stop - start)

    def read_chunks(self, job_id: str, blob: Blob) -> Iterator[Bytes]:
        """Yield a blob in chunks of a few megabytes at most."""
        if blob.storage == "files":
            with translate_blob_errors():
                yield from self._get_verified_file(job_id, blob).read_chunks()
        else:
            yield from self._read_fields(job_id, _list_fields(blob))

    def get_local_path(self, job_id: str, blob: Blob) -> Path | None:
        """Return a blob's path, or None if it is in Redis or on S3."""
        if blob.storage == "redis" or not (file := self._get_verified_file(job_id, blob)).is_local:
            return None
        return Path(file.path)

    def create_file(self, job_id: str, name: str) -> LocalFileWriter | pa.NativeFile:
        """Open a new private file of a job for writing. Requires a blob store."""
        with translate_blob_errors():
            mode = self._create_directory(job_id)
            return (self._get_root() / job_id / name).create_file(mode)

    def link_file(self, path: Path, job_id: str, name: str) -> bool:
        """Add the local blob at ``path`` to a job as a hard link. Return False if the file system cannot."""
        with suppress(OSError):
            self._create_directory(job_id)
            Path((self._get_root() / job_id / name).path).hardlink_to(path)
            return True
        return False

    def write_redis_chunk(self, job_id: str, name: str, chunk_index: int, chunk: Bytes) -> None:
        """Store one chunk of a blob in Redis. This is idempotent."""
        with translate_redis_errors():
            self.redis.hset(_get_key(job_id), _get_field(name, chunk_index), chunk)

    def sync_files(self, job_id: str, blobs: Iterable[Blob], *, is_written_back: bool = False) -> None:
        """Flush the files among ``blobs`` to disk. They are readable before that.

        Pass ``is_written_back`` after ``BlobWriter.finish_write_back``.
        """
        with translate_blob_errors(), suppress(FileNotFoundError):
            for blob in list_segments(blobs):
                if blob.storage == "files":
                    file = self._get_root() / job_id / blob.name
                    file.write_back(0 if is_written_back else blob.size)
                    file.sync()

    def delete_blob(self, job_id: str, blob: Blob) -> None:
        """Delete one blob of a job."""
        if blob.storage == "files":
            with translate_blob_errors():
                (self._get_root() / job_id / blob.name).delete_file()
        elif blob.size:
            with translate_redis_errors():
                self.redis.hdel(_get_key(job_id), *_list_fields(blob))

    def delete_by_prefix(self, job_id: str, name_prefix: str) -> None:
        """Delete the job's blobs whose names start with ``name_prefix``, including incomplete ones."""
        if self.root and self.is_shared():
            with translate_blob_errors():
                for name in (self.root / job_id).list_file_names():
                    if name.startswith(name_prefix):
                        (self.root / job_id / name).delete_file()
        with translate_redis_errors():
            fields = self.redis.hkeys(_get_key(job_id))
            if matches := [field for field in fields if field.startswith(name_prefix.encode())]:
                self.redis.hdel(_get_key(job_id), *matches)

    def delete_directory(self, job_id: str) -> None:
        """Delete all files of a job."""
        if self.root:
            with translate_blob_errors():
                (self.root / job_id).delete_directory()

    def _read_fields(self, job_id: str, fields: Iterable[str]) -> Iterator[bytes]:
        for field in fields:
            with translate_redis_errors():
                chunk = self.redis.hget(_get_key(job_id), field)
            if chunk is None:
                raise BlobNotFoundError(f"Job {job_id} has been deleted.")
            yield chunk

    def _create_directory(self, job_id: str) -> int:
        root = self._get_root()
        if root.is_local and not Path(root.path).exists():
            raise _create_unmounted_error()
        mode = root.get_private_mode()
        (root / job_id).create_directory(mode)
        return mode

    def _get_verified_file(self, job_id: str, blob: Blob) -> StoragePath:
        """A record can name a file that is not yet on disk, so after a reboot its checksum is verified."""
        root = self._get_root()
        file = root / job_id / blob.name
        with translate_blob_errors():
            try:
                if file.path in self._verified_paths or not file.predates_boot():
                    return file
                if xxhash.xxh3_64_hexdigest(file.read_buffer()) == blob.checksum:
                    self._verified_paths.add(file.path)
                    return file
            except FileNotFoundError:
                if (root / MARKER_NAME).get_size() is None:
                    raise _create_unmounted_error() from None
        raise BlobNotFoundError(
            f"The files of job {job_id} were deleted, or corrupted by a power loss. Submit the job again."
        )

    def _get_root(self) -> StoragePath:
        if self.root is None or not self.is_shared():
            raise BlobError(
                "This process cannot access the API's blob store. "
                "Set the same HITMILL_BLOB_URL for the API and all workers."
            )
        return self.root


class BlobWriter:
    """Stores a blob incrementally, buffering at most one chunk.

    Args:
        blobs: The destination.
        job_id: The job that owns the blob.
        name: The blob's name, unique within the job.
        storage: Where the blob goes if it is not small.
        max_small_bytes: A blob of at most this size is not stored. ``finish`` leaves it in ``small_blobs``,
            to be stored atomically with the record that names it.
        before_store: Called with the byte count before each write to ``storage``. It can raise to abort.
        call_with_retry: Wraps each write to Redis.
    """

    def __init__(
        self,
        blobs: BlobStore,
        job_id: str,
        name: str,
        storage: Storage,
        *,
        max_small_bytes: int = MAX_SMALL_BLOB_BYTES,
        before_store: Callable[[int], None] = lambda _: None,
        call_with_retry: Callable[[Callable[[], None]], None] = lambda function: function(),
    ) -> None:
        self.small_blobs: dict[str, bytes] = {}
        self.size = 0
        self.closed = False
        self._blobs, self._job_id, self._name, self._storage = blobs, job_id, name, storage
        self._max_small_bytes = max_small_bytes
        self._before_store, self._call_with_retry = before_store, call_with_retry
        self._buffer = bytearray()
        self._file: Any = None
        self._chunk_count = 0
        self._hash = xxhash.xxh3_64()

    @property
    def storage(self) -> Storage:
        return "redis" if self._file is None else "files"

    def update_checksum(self, data: Bytes) -> None:
        """Add ``data`` to the blob's size and checksum without storing it."""
        self.size += len(data)
        self._hash.update(data)

    def write(self, data: Bytes) -> None:
        """Append ``data`` to the blob. After ``close``, discard it: Arrow's destructors still flush."""
        if self.closed:
            return
        data = memoryview(data).cast("B") if len(data) else memoryview(b"")
        if self._storage == "files" and self.size + len(data) > self._max_small_bytes:
            self._write_to_file(data)
            return
        self.update_checksum(data)
        while len(self._buffer) + len(data) >= REDIS_CHUNK_BYTES:
            missing_bytes = REDIS_CHUNK_BYTES - len(self._buffer)
            head, data = data[:missing_bytes], data[missing_bytes:]
            self._write_to_redis(memoryview(self._buffer + head) if self._buffer else head)
            self._buffer = bytearray()
        self._buffer += data

    def finish(self) -> Blob:
        """Store the remaining bytes, and return the blob's description."""
        if self._file:
            with translate_blob_errors():
                if self._buffer:
                    self._file.write(self._buffer)
                self._file.close()
        elif self._buffer and self.size > self._max_small_bytes:
            self._write_to_redis(memoryview(self._buffer))
        elif self._buffer:
            self.small_blobs = {_get_field(self._name, 0): bytes(self._buffer)}
        self._buffer = bytearray()
        return Blob(name=self._name, size=self.size, storage=self.storage, checksum=self._hash.hexdigest())

    def close(self) -> None:
        """Stop writing. Unless ``finish`` came first, the blob is incomplete and the caller deletes it."""
        self.closed = True
        if self._file:
            with suppress(OSError):
                self._file.close()

    def start_write_back(self) -> None:
        """Begin to flush a local file while it is being written, which shortens ``BlobStore.sync_files``."""
        if isinstance(self._file, LocalFileWriter):
            self._file.start_write_back()

    def finish_write_back(self) -> None:
        """Complete ``start_write_back``, and raise its error. Call this before ``BlobStore.sync_files``."""
        if isinstance(self._file, LocalFileWriter):
            with translate_blob_errors(), suppress(FileNotFoundError):
                self._file.finish_write_back()

    def _write_to_file(self, data: memoryview) -> None:
        self._before_store(len(data) if self._file else len(self._buffer) + len(data))
        with translate_blob_errors():
            self._file = self._file or self._blobs.create_file(self._job_id, self._name)
            while data:
                missing_bytes = max(WRITE_CHUNK_BYTES - len(self._buffer), 0)
                chunk, data = data[:missing_bytes], data[missing_bytes:]
                self.update_checksum(chunk)
                if len(chunk) < WRITE_CHUNK_BYTES:
                    self._buffer += chunk
                if len(chunk) == missing_bytes:
                    self._file.write(self._buffer or chunk)
                    self._buffer = bytearray()

    def _write_to_redis(self, chunk: memoryview) -> None:
        def write_chunk() -> None:
            self._before_store(len(chunk))
            self._blobs.write_redis_chunk(self._job_id, self._name, self._chunk_count, chunk)

        self._call_with_retry(write_chunk)
        self._chunk_count += 1


def encode_small_fields(blobs: Iterable[Blob | None], small_blobs: Container[str]) -> str | None:
    """Return the Redis hash fields of ``blobs`` as JSON, or None unless all are in ``small_blobs``."""
    fields = [_get_field(blob.name, 0) if blob else "" for blob in blobs]
    return json.dumps(fields) if fields and all(field in small_blobs for field in fields) else None


def _create_unmounted_error() -> BlobUnavailableError:
    return BlobUnavailableError("The blob store's directory is missing. Check that it is mounted.")


def _get_key(job_id: str) -> str:
    return f"{PREFIX}data:{job_id}"


def _get_field(name: str, chunk_index: int) -> str:
    return f"{name}/{chunk_index}"


def _list_fields(blob: Blob) -> list[str]:
    return [_get_field(blob.name, index) for index in range(-(-blob.size // REDIS_CHUNK_BYTES))]
