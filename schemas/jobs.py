"""The service's public models of jobs and workers."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from hitmill.schemas.columns import ColumnMappingDetails
from hitmill.schemas.counters import Counters
from hitmill.schemas.devices import DeviceReport

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Kind = Literal["cluster", "resolve", "stream"]
QueueName = Literal["small", "large"]
ErrorKind = Literal["input", "service"]
TableName = Literal["clusters", "labels", "peaks", "tracks"]

LIVE_STATES = ("queued", "running")
JOB_ID_PATTERN = "^[0-9a-f]{24}$"
MAX_WAIT_S = 300
MAX_TAG_COUNT = 32
MAX_TAG_LENGTH = 100
RESULT_MEDIA_TYPE = "application/vnd.hitmill.result"
"""One line of JSON, the job, and then an Arrow IPC stream for each of its ``tables``."""


class DocumentedModel(BaseModel):
    """Puts the docstrings of its fields into the OpenAPI document."""

    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class Status(DocumentedModel):
    """The state of a job or of a follow-up task."""

    state: State
    progress: float = Field(ge=0, le=1)
    error: str | None = None
    error_kind: ErrorKind | None = None
    """``input`` if the data or the settings are invalid, so that the same request will fail again."""

    @property
    def ended(self) -> bool:
        return self.state not in LIVE_STATES


class StreamStatus(DocumentedModel):
    """The progress of a job of the kind ``stream``."""

    received_count: int
    """All batches below this number have been stored."""
    batch_count: int | None
    """The number of all batches. Null until the stream is closed."""
    missing_batch: int | None
    """The first batch that has not arrived, although a later one has or the stream was closed."""
    waiting_bytes: int
    """The size of the batches that no worker has read yet."""
    is_abandoned: bool
    """Whether the stream was ended by its ``idle_timeout_s``, so that its run may be incomplete."""
    counters: Counters
    """The counts so far. ``clusters`` is the number of rows that can be fetched."""


class Job(Status):
    """One submission, with its state and result."""

    id: str
    kind: Kind
    name: str
    """The name that was given, or else that of the first file."""
    tags: list[str] = Field(default_factory=list)
    files: list[str] = Field(default_factory=list)
    """The names of the files of ``hits`` or ``segments``, in order."""
    source: str | None = None
    """The input's URL, if it was on shared storage."""
    format: str | None = None
    """The input's format, if the request stated one."""
    settings: dict[str, Any]
    """The settings as they were given."""
    inputs: list[str]
    """The fields that were uploaded, such as ``hits`` and ``mask``."""
    input_bytes: int
    complete: bool | None = None
    """False after an overflow, or for an abandoned stream. Null unless the job has succeeded."""
    counters: Counters | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    """For each standard column that was used, its name in the input."""
    unused_columns: list[str] = Field(default_factory=list)
    """The input's columns that had no effect on the result."""
    warnings: list[str] = Field(default_factory=list)
    column_mapping: ColumnMappingDetails | None = None
    """If the job failed because its columns are ambiguous: the input's columns, and the roles to assign."""
    tables: list[TableName] = Field(default_factory=list)
    """The results that can be fetched."""
    stream: StreamStatus | None = None
    attempts: int
    """1, plus the number of retries of the job or its parts."""
    parts: int = 1
    queue: QueueName = "small"
    worker: str | None = None
    device: str | None = None
    stages_s: dict[str, float] = Field(default_factory=dict)
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    expires_at: datetime | None = None
    """When the job, its input and its result will be deleted."""
    queued_s: float | None = None
    run_s: float | None = None


class JobQuery(DocumentedModel):
    """The filters and the page of a job list. A job must match all filters."""

    model_config = ConfigDict(extra="forbid")

    state: State | None = None
    """The job's state."""
    name: str | None = None
    """The job's exact name."""
    tag: list[str] = Field(default_factory=list, max_length=MAX_TAG_COUNT)
    """A tag that the job has. It can be repeated."""
    complete: bool | None = None
    """False selects the succeeded jobs that lost a peak or a cluster, and true selects the others."""
    before: Annotated[int, Field(ge=1, le=2**53)] | None = None
    """The previous page's ``next``."""
    limit: int = Field(50, ge=1, le=500)
    """The most jobs on one page."""


class JobPage(DocumentedModel):
    """A page of jobs, newest first."""

    jobs: list[Job]
    total: int
    """The number of jobs on all pages."""
    next: int | None
    """Pass this as ``before`` to get the next page."""


class Worker(DocumentedModel):
    """A live worker."""

    name: str
    host: str
    pid: int
    """The worker's main process, which supervises the consumer processes that run the jobs."""
    threads: int | None
    device: DeviceReport
    started_at: datetime
    jobs: list[str] = Field(default_factory=list)
    """The jobs that it is running."""
    wake_ups: int = 0
    """The number of Celery messages that it has received."""


class Totals(DocumentedModel):
    """The service's gauges, and its counters since its Redis was empty."""

    stored: dict[State, int]
    """The number of jobs in each state."""
    queue_length: int
    """The number of tasks (jobs, parts of jobs and plots) that wait for a worker."""
    queue_lengths: dict[QueueName, int]
    """The number of messages in each Celery queue."""
    workers: int
    submitted: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    retries: int = 0
    hits_in: int = 0
    clusters: int = 0
    peak_overflow: int = 0
    cluster_overflow: int = 0
    latency_sum_s: float = 0
    latency_counts: dict[str, int] = Field(default_factory=dict)
    """Succeeded jobs by the time from acceptance to result; each key is a bin's upper edge in seconds."""


class Problem(DocumentedModel):
    """An error, as in RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
