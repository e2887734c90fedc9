"""One attempt at one task: its inputs, its device, and the blobs that it writes."""

import mmap
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from hitmill.kernels.targets.base import INDEX, MAX_ROWS
from hitmill.readers import Upload
from hitmill.result import Outcome
from hitmill.schemas.errors import InputError, ServiceError
from hitmill.schemas.formats import get_format_by_signature
from hitmill.schemas.jobs import TableName
from hitmill.store.blobs import MAX_SMALL_BLOB_BYTES, BlobWriter, Bytes
from hitmill.store.capacity import ResultQuota
from hitmill.store.errors import (
    BlobNotFoundError,
    BlobUnavailableError,
    CapacityError,
    RedisUnavailableError,
    translate_blob_errors,
)
from hitmill.store.filesystem import find_source
from hitmill.store.jobs import Store
from hitmill.store.records import Blob, Input, Storage, TaskOutcome, TaskRecord, get_job_id
from hitmill.store.table_writer import TableBlobWriter
from hitmill.workers.consumer_state import ConsumerState
from hitmill.workers.work_estimate import get_max_input_bytes

REDIS_RETRY_INTERVAL_S = 0.2
BLOB_RETRY_INTERVAL_S = 1
BLOB_TIMEOUT_S = 600
FLUSH_DELAY_S = 0.5
"""A client that waits for a result downloads it first, without competing with the flush."""
SIGNATURE_BYTES = 8

_OUTCOME_FIELDS, _TABLE_NAMES = fields(Outcome), get_args(TableName)

Outputs = Mapping[str, pa.Table | bytes]


class TaskAborted(BaseException):
    """The task has lost its lease. This must pass through every ``except Exception``."""


class LargeTaskError(Exception):
    """The task's estimated work is too much for the small queue."""


def call_with_retry[T](
    function: Callable[[], T],
    sleep: Callable[[float], None] = time.sleep,
    *,
    waits_for_capacity: bool = False,
) -> T:
    """Return ``function()``, retrying while Redis or (up to ``BLOB_TIMEOUT_S``) the blob store is down.

    With ``waits_for_capacity``, a ``CapacityError`` is retried like a ``BlobUnavailableError``.
    """
    transient_errors = (
        (BlobUnavailableError, CapacityError) if waits_for_capacity else (BlobUnavailableError,)
    )
    deadline = None
    while True:
        try:
            return function()
        except RedisUnavailableError:
            sleep(REDIS_RETRY_INTERVAL_S)
        except transient_errors:
            deadline = deadline or time.monotonic() + BLOB_TIMEOUT_S
            if time.monotonic() > deadline:
                raise
            sleep(BLOB_RETRY_INTERVAL_S)


def delete_uncommitted_outputs(store: Store, task_id: str, lease: int) -> None:
    """Delete the blobs of an attempt, unless it was committed. What remains is deleted with the job."""
    job_id = get_job_id(task_id)
    with suppress(ServiceError):
        task = store.get_task(task_id)
        if not (task and (task.split_lease == lease or (task.state, task.lease) == ("succeeded", lease))):
            store.blobs.delete_by_prefix(job_id, _get_blob_prefix(task_id, lease))
        if store.get_task(job_id) is None:
            store.blobs.delete_directory(job_id)


def create_task_outcome(outcome: Outcome, outputs: Mapping[str, Blob]) -> TaskOutcome:
    """Return the library's ``outcome`` and the blobs of its tables in the form that a commit stores."""
    if "write" in outcome.stages_s:
        outcome.stages_s["store"] = outcome.stages_s.pop("write")
    values = {field.name: getattr(outcome, field.name) for field in _OUTCOME_FIELDS}
    return TaskOutcome(outputs={name: outputs[name] for name in _TABLE_NAMES if name in outputs}, **values)


class WriterOptions(NamedTuple):
    """The arguments of a ``WriterSink`` after ``open_writers``, named as in ``cluster_to_writers``."""

    spill_directory: Path
    labels: bool
    label_dtype: DTypeLike


class TaskContext:
    """What ``execute_task`` needs to run one attempt. Its methods raise the errors of the store.

    Args:
        task: The claimed task.
        store: The job store.
        device: The ``device`` argument of the library calls.
        state: Carries the progress to the main process, and the abort request from it.
    """

    def __init__(self, task: TaskRecord, store: Store, device: str, state: ConsumerState) -> None:
        self.task, self.store, self.device, self.threads = task, store, device, store.deployment.threads
        self.outputs: dict[str, Blob] = {}
        """The blobs that the last ``open_table_writers`` block wrote."""
        self.intermediate_blobs: list[Blob] = []
        """Blobs that other tasks stored for this one. They are deleted once it has succeeded."""
        self.intermediate_prefix: str | None = None
        """The same for all blobs whose names start with this."""
        self._state = state
        # A failed stream cannot be submitted again, because its batches are deleted.
        self._is_live_stream = task.spec.kind == "stream" and task.action == "job"
        uploaded_bytes = sum(file.size for file in task.spec.inputs if file.blob)
        self._quota = ResultQuota(store, uploaded_bytes, ignores_reservations=self._is_live_stream)
        self._writers: list[BlobWriter] = []
        self._blob_numbers = count()
        self._has_stored_bytes = self._may_spill_to_blob_store = False

    @property
    def small_blobs(self) -> dict[str, bytes]:
        """The small outputs, which the commit stores."""
        return {field: data for writer in self._writers for field, data in writer.small_blobs.items()}

    @property
    def with_labels(self) -> bool:
        return self.task.spec.settings.get("labels") != "false"

    @property
    def is_stopping(self) -> bool:
        """Whether the worker waits for this task to end, and then exits."""
        return bool(self._state.is_stopping)

    def restart_timeout(self) -> None:
        """Restart the small queue's timeout. Only for a task that ends by itself when others wait."""
        self._state.step_count += 1

    def report_progress(self, fraction: float) -> None:
        """Publish the completed fraction of the task. Raise ``TaskAborted`` if it has lost its lease."""
        self._state.progress = min(max(fraction, 0.0), 1.0)
        self._check_lease()
        if self._may_spill_to_blob_store and fraction < 1:
            self._quota.check_disk()

    def get_spill_directory(self) -> Path:
        """Return the directory for the pipeline's temporary file: the blob store's, if that is local."""
        root = self.store.blobs.root
        if self.task.queue == "large" and root and root.is_local and self.store.blobs.is_shared():
            self._may_spill_to_blob_store = True
            return Path(root.path)
        return Path(tempfile.gettempdir())

    def get_writer_options(self, row_count: int) -> WriterOptions:
        """Return how the tables of a job with about ``row_count`` hits are written."""
        label_dtype = INDEX if row_count <= MAX_ROWS else np.int64
        return WriterOptions(self.get_spill_directory(), self.with_labels, label_dtype)

    def call_with_retry[T](self, function: Callable[[], T]) -> T:
        """The same as the function ``call_with_retry``. The waits do not count as running time."""

        def sleep(duration_s: float) -> None:
            self._state.wait_count += 1
            time.sleep(duration_s)
            self._state.wait_count -= 1

        return call_with_retry(function, sleep, waits_for_capacity=self._is_live_stream)

    def load_arguments(self, excluded_field: str | None = None) -> dict[str, Any]:
        """Return the job's settings and files as the keyword arguments of ``cluster`` or ``resolve``.

        Raises:
            InputError: A ``source`` file has changed since the submission.
        """
        uploads: dict[str, list[Upload]] = {}
        for index, file in enumerate(self.task.spec.inputs):
            if file.field != excluded_field:
                data = self.task.blobs[index] if self.task.blobs else self._load_input(file)
                uploads.setdefault(file.field, []).append(Upload(data, file.format, file.name))
        arguments = self.task.spec.library_settings
        for field, files in uploads.items():
            setting, _, key = field.partition(".")
            value = files[0] if len(files) == 1 else files
            arguments[setting] = {**(arguments.get(setting) or {}), key: value} if key else value
        return arguments

    def has_local_input(self) -> bool:
        """Return whether the job's first file is in a directory, and so can be memory-mapped."""
        file, root = self.task.spec.inputs[0], self.store.blobs.root
        if file.blob is None:
            return find_source(file.source or "", self.store.deployment.source_roots).is_local
        return file.blob.storage == "files" and root is not None and root.is_local

    def get_task(self, task_id: str) -> TaskRecord:
        """Return another task of this job. Raise ``BlobNotFoundError`` if the job has been deleted."""
        if task := self.call_with_retry(lambda: self.store.get_task(task_id)):
            return task
        raise BlobNotFoundError(f"Job {self.task.job} has been deleted.")

    def read_table(self, blob: Blob) -> pa.Table:
        """Return a table that a task of this job has stored."""
        blobs = self.store.blobs
        return self.call_with_retry(lambda: blobs.read_record_batches(self.task.job, blob).read_all())

    @contextmanager
    def open_table_writers(
        self, schemas: Mapping[str, pa.Schema], *, is_first: bool = True, is_last: bool = True
    ) -> Iterator[dict[str, TableBlobWriter]]:
        """Yield a ``TableBlobWriter`` for each schema. Success sets ``outputs``; an error discards them."""
        try:
            writers = {
                name: TableBlobWriter(self._create_writer(), schema, is_first, is_last)
                for name, schema in schemas.items()
            }
            yield writers
            self.outputs = {name: writer.finish() for name, writer in writers.items()}
        except BaseException:
            self.discard_outputs()
            raise

    def save_outputs(self, outputs: Outputs) -> dict[str, Blob]:
        """Store tables as Arrow streams, and bytes unchanged. The commit adds them to the job."""
        return {name: _write_output(self._create_writer(), output) for name, output in outputs.items()}

    def save_named_output(self, name_prefix: str, output: pa.Table | bytes) -> Blob:
        """Store ``output`` at once, under a unique name with ``name_prefix``. No lost attempt deletes it."""
        return _write_output(self._create_writer(name_prefix), output)

    def finalize_outputs(self, committed_outputs: Mapping[str, Blob]) -> None:
        """After the commit, in a thread: delete the intermediate blobs, and flush the outputs to disk."""
        outputs = [] if self.task.action == "part" else list(committed_outputs.values())

        def finalize() -> None:
            with suppress(ServiceError):
                self.store.connection.flush()  # Without the commit, the blobs below would still be needed.
                for blob in self.intermediate_blobs:
                    self.store.blobs.delete_blob(self.task.job, blob)
                self.store.blobs.sync_files(self.task.job, outputs)
                if self.intermediate_prefix:
                    self.store.blobs.delete_by_prefix(self.task.job, self.intermediate_prefix)

        if (
            self.intermediate_blobs
            or self.intermediate_prefix
            or any(blob.storage == "files" for blob in outputs)
        ):
            try:
                threading.Timer(FLUSH_DELAY_S, finalize).start()
            except RuntimeError:  # The system's thread limit is reached.
                finalize()

    def discard_outputs(self) -> None:
        """Delete everything that this attempt has stored."""
        for writer in self._writers:
            writer.close()
        if self._has_stored_bytes:
            delete_uncommitted_outputs(self.store, self.task.id, self.task.lease)
        self._writers, self._has_stored_bytes = [], False

    def _check_lease(self) -> None:
        if self._state.is_aborted:
            raise TaskAborted

    def _load_input(self, file: Input) -> pa.Buffer | Path:
        blobs, job_id = self.store.blobs, self.task.job
        fits_in_memory = file.size <= get_max_input_bytes(self.store.deployment)
        with translate_blob_errors():
            if file.blob is None:
                source = find_source(file.source or "", self.store.deployment.source_roots)
                if source.get_size() != file.size:
                    raise InputError(f"{file.name} has been changed or deleted since the job was submitted.")
                path = Path(source.path) if source.is_local else None
                data = source.read_buffer() if path or fits_in_memory else _spool_chunks(source.read_chunks())
            elif (path := blobs.get_local_path(job_id, file.blob)) or fits_in_memory:
                data = blobs.read_buffer(job_id, file.blob)
            else:
                data = _spool_chunks(blobs.read_chunks(job_id, file.blob))
        # A zero-copy format uses the memory map. The libraries of other formats are faster with a path.
        file_format = get_format_by_signature(data[:SIGNATURE_BYTES].to_pybytes())
        return data if path is None or (file_format and file_format.is_zero_copy) else path

    def _create_writer(self, name_prefix: str = "") -> BlobWriter:
        spec = self.task.spec
        storage: Storage = "files" if spec.has_blob_store and self.store.blobs.is_shared() else "redis"
        # An input can be a file because Redis is above its watermark, so its result must be one too.
        has_file_input = bool(spec.file_blobs)

        def allocate(size: int) -> None:
            self._check_lease()
            self._quota.allocate(size, storage)
            self._has_stored_bytes = True

        def allocate_with_retry(size: int) -> None:
            self.call_with_retry(lambda: allocate(size))

        writer = BlobWriter(
            self.store.blobs,
            self.task.job,
            name_prefix + _get_blob_prefix(self.task.id, self.task.lease) + str(next(self._blob_numbers)),
            storage,
            max_small_bytes=0
            if name_prefix or (has_file_input and storage == "files")
            else MAX_SMALL_BLOB_BYTES,
            # The writer itself retries only writes to Redis. Restarting the task would orphan named outputs.
            before_store=allocate_with_retry if self._is_live_stream and storage == "files" else allocate,
            call_with_retry=self.call_with_retry,
        )
        if not name_prefix:  # A stream's task can store any number of named outputs.
            self._writers.append(writer)
        return writer


def _spool_chunks(chunks: Iterable[Bytes]) -> pa.Buffer:
    """Copy a remote input to an unnamed temporary file and map it, so that the system can page it out."""
    with tempfile.TemporaryFile() as file:
        file.writelines(chunks)
        file.flush()
        return pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _write_output(blob_writer: BlobWriter, output: pa.Table | bytes) -> Blob:
    writer = blob_writer if isinstance(output, bytes) else TableBlobWriter(blob_writer, output.schema)
    writer.write(output)
    return writer.finish()


def _get_blob_prefix(task_id: str, lease: int) -> str:
    """It is unique to an attempt, so a worker that resumes after losing its lease overwrites nothing."""
    return f"{task_id.partition('.')[2] or 'result'}-{lease}-"
