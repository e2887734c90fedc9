"""The records in Redis. Later releases must read them: give a new field a default, or migrate the version.

A *task* is what one worker runs under one lease. A job is a task with the job's id. The parts of a split
job, and follow-ups on a finished one, are tasks with the id ``JOB.NAME``.
"""

import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, Json

from hitmill.schemas.columns import ColumnMappingDetails
from hitmill.schemas.counters import Counters
from hitmill.schemas.errors import ServiceError
from hitmill.schemas.jobs import ErrorKind, Job, Kind, QueueName, State, Status, StreamStatus

FORMAT_VERSION = 2
MAX_SMALL_JOB_BYTES = 2**20

Storage = Literal["redis", "files"]


def generate_id() -> str:
    """Return a random id that matches ``JOB_ID_PATTERN``."""
    return secrets.token_hex(12)


def get_job_id(task_id: str) -> str:
    """Return the id of the job to which a task belongs."""
    return task_id.partition(".")[0]


class Blob(BaseModel):
    """A stored byte string of a job."""

    name: str
    size: int
    storage: Storage = Field(validation_alias=AliasChoices("storage", "place"))
    """Format version 1 stored this as ``place``."""
    checksum: str | None = None
    """The 64-bit XXH3 hash in hexadecimal."""
    segments: list["Blob"] | None = None
    """If set, the blob is the concatenation of these, and nothing is stored under its own name."""

    @classmethod
    def concatenate(cls, blobs: Iterable["Blob"]) -> "Blob":
        """Return a blob that refers to ``blobs`` in order, without copying them."""
        segments = [blob for blob in blobs if blob.size]
        return cls(name="", size=sum(blob.size for blob in segments), storage="files", segments=segments)


def list_segments(blobs: Iterable[Blob | None]) -> list[Blob]:
    """Return the stored blobs of which ``blobs`` consist, in order."""
    return [segment for blob in blobs if blob for segment in blob.segments or [blob]]


def sum_file_bytes(blobs: Iterable[Blob | None]) -> int:
    """Return the total size of the blobs that are in the blob store and not in Redis."""
    return sum(blob.size for blob in list_segments(blobs) if blob.storage == "files")


class Input(BaseModel):
    """One file of a job: uploaded as ``blob``, or on shared storage at ``source``."""

    field: str
    name: str
    format: str | None
    size: int
    blob: Blob | None = None
    source: str | None = None


class JobSpec(BaseModel):
    """The request that created a job."""

    kind: Kind
    settings: dict[str, Any]
    inputs: list[Input]
    """The files of the main field, such as ``hits``, come first."""
    has_blob_store: bool = Field(validation_alias=AliasChoices("has_blob_store", "files"))
    """Whether the API can serve results from a blob store. Format version 1 stored this as ``files``."""
    name: str | None = None
    tags: list[str] = Field(default_factory=list)
    format_setting: str | None = None
    """The query's ``format``. Unlike a Content-Type, it is a setting, which the result's metadata records."""

    @property
    def display_name(self) -> str:
        return self.name or self.inputs[0].name

    @property
    def library_settings(self) -> dict[str, Any]:
        """A copy of the settings as the library takes them: with ``format``, and without ``labels``."""
        settings = {name: value for name, value in self.settings.items() if name != "labels"}
        return settings | {"format": self.format_setting} if self.format_setting else settings

    @property
    def input_bytes(self) -> int:
        return sum(file.size for file in self.inputs)

    @property
    def file_blobs(self) -> list[Blob]:
        """The uploads that are in the blob store."""
        return [file.blob for file in self.inputs if file.blob and file.blob.storage == "files"]

    @property
    def main_inputs(self) -> list[Input]:
        return [file for file in self.inputs if file.field == self.inputs[0].field]

    @property
    def initial_queue(self) -> QueueName:
        """The API decodes nothing. A worker refines this choice from the row count and the settings."""
        return "small" if self.input_bytes <= MAX_SMALL_JOB_BYTES or self.kind == "stream" else "large"


class TaskOutcome(BaseModel):
    """The result of a task that succeeded."""

    outputs: dict[str, Blob] = Field(default_factory=dict)
    counters: Counters | None = None
    device: str | None = None
    stages_s: dict[str, float] = Field(default_factory=dict)
    columns: dict[str, str] = Field(default_factory=dict)
    unused_columns: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    is_misplanned: bool = False
    """Of a part without outputs: its rows are not sorted as planned, or its decoded hits are lost."""


class JobSplit(NamedTuple):
    """The result of a job's first task if the job is to run in parts."""

    part_arguments: list[dict[str, Any]]


class TaskRecord(BaseModel):
    """A task's hash, which only the Lua script writes. Times are Unix times on Redis's clock."""

    version: int
    id: str
    job: str
    action: str
    """``job``, ``part`` or the name of a follow-up."""
    spec: Json[JobSpec]
    arguments: Json[dict[str, Any]] = Field(default_factory=dict)
    queue: QueueName
    state: State
    lease: int = 0
    """The number of claims. Only the latest claim can change the task."""
    split_lease: int | None = None
    """The lease under which the job was split."""
    retries: int = 0
    lost_count: int = 0
    """The number of attempts that ended with the loss of their worker."""
    parts: int = 0
    worker: str | None = None
    progress: float = 0
    outcome: Json[TaskOutcome] | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None
    column_mapping: Json[ColumnMappingDetails] | None = None
    created_at: float
    started_at: float | None = None
    finished_at: float | None = None
    expires_at: float | None = None

    stream_received: int = 0
    """All batches below this number have been stored."""
    stream_stop: int = 0
    """One more than the highest batch number that is known to exist."""
    stream_batch_count: int | None = None
    stream_input_bytes: int = 0
    stream_waiting_bytes: int = 0
    stream_is_abandoned: bool = False
    stream_output: Json[dict[str, Any]] | None = Field(default=None, repr=False)
    """The fields of ``stream_records.StreamOutput``."""

    blobs: list[bytes] = Field(default_factory=list, repr=False)
    """Not in the hash: a claimed job's inputs, or a finished job's outputs, if all of them are small."""

    @property
    def outputs(self) -> dict[str, Blob]:
        return self.outcome.outputs if self.outcome else {}

    @property
    def stream_row_count(self) -> int:
        return int(self.stream_output["counters"]["clusters"]) if self.stream_output else 0

    def get_stream_status(self) -> StreamStatus:
        """Return the API's view of a stream's progress."""
        return StreamStatus(
            received_count=self.stream_received,
            batch_count=self.stream_batch_count,
            missing_batch=self.stream_received if self.stream_received < self.stream_stop else None,
            waiting_bytes=self.stream_waiting_bytes,
            is_abandoned=self.stream_is_abandoned,
            counters=self.stream_output["counters"] if self.stream_output else Counters(),
        )

    def to_status(self) -> Status:
        """Return the API's view of any task."""
        return Status(state=self.state, progress=self.progress, error=self.error, error_kind=self.error_kind)

    def to_job(self) -> Job:
        """Return the API's view of a job."""
        spec, outcome = self.spec, self.outcome or TaskOutcome()
        return Job.model_validate(
            {
                **vars(outcome),
                "id": self.id,
                "kind": spec.kind,
                "name": spec.display_name,
                "tags": spec.tags,
                "files": [file.name for file in spec.main_inputs],
                "source": spec.inputs[0].source,
                "format": spec.inputs[0].format,
                "settings": spec.settings,
                "inputs": [file.field for file in spec.inputs],
                "input_bytes": spec.input_bytes + self.stream_input_bytes,
                "stream": self.get_stream_status() if spec.kind == "stream" else None,
                "state": self.state,
                "progress": self.progress,
                "error": self.error,
                "error_kind": self.error_kind,
                "column_mapping": self.column_mapping,
                "complete": outcome.counters and outcome.counters.complete and not self.stream_is_abandoned,
                "tables": list(outcome.outputs),
                "attempts": min(self.lease, 1) + self.retries,
                "parts": max(self.parts, 1),
                "queue": self.queue,
                "worker": self.worker,
                "created_at": _to_datetime(self.created_at),
                "started_at": _to_datetime(self.started_at),
                "finished_at": _to_datetime(self.finished_at),
                "expires_at": _to_datetime(self.expires_at),
                "queued_s": _compute_duration_s(self.created_at, self.started_at),
                "run_s": _compute_duration_s(self.started_at, self.finished_at),
            }
        )


def parse_record(fields: Any) -> TaskRecord | None:
    """Return the record in a response of the Lua script, or None if ``fields`` is false.

    Raises:
        ServiceError: The record has a later format version.
    """
    if not fields:
        return None
    if int(fields["version"]) > FORMAT_VERSION:
        raise ServiceError(f"Job {fields['job']} was stored by a later release of hitmill. Upgrade this one.")
    return TaskRecord.model_validate(fields)


def _to_datetime(time_s: float | None) -> datetime | None:
    return None if time_s is None else datetime.fromtimestamp(time_s, UTC)


def _compute_duration_s(start_s: float | None, end_s: float | None) -> float | None:
    return None if start_s is None or end_s is None else round(end_s - start_s, 6)
