"""What Redis holds about a stream. Its size does not depend on the length of the run."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field, Json

from hitmill.schemas.counters import Counters
from hitmill.store.records import Blob, TaskOutcome, TaskRecord

BLOB_PREFIX = "stream-"
"""Starts the name of each blob that is deleted when the stream has succeeded."""
BATCH_BLOB_PREFIX = f"{BLOB_PREFIX}batch-"
PAGE_SEGMENT_COUNT = 32
MAX_PAGE_ROWS = 2**20
"""The most rows in one segment, and in one response."""


class StoredBatch(BaseModel):
    """A batch that waits to be framed."""

    blob: Blob
    format: str | None
    accounted_bytes: int
    """What it counts towards the limit on waiting bytes."""


class BatchListing(BaseModel):
    """The next batches of a stream, and what decides how its task goes on."""

    batches: Json[list[StoredBatch]]
    is_full: bool
    """The batches reach the requested size, so more may be waiting."""
    is_ended: bool
    """The stream has been closed, and has no further batch."""
    is_abandoned: bool
    has_other_tasks: bool
    """Tasks of other jobs wait in the task's queue."""
    worker_count: int


class Segment(BaseModel):
    """Consecutive rows of the cluster table, as ``encode_segment`` returns them."""

    start: int
    stop: int
    blob: Blob


class PageReference(BaseModel):
    """A stored ``SegmentIndex``. Pages are numbered from 1."""

    number: int
    stop: int
    """The row after its last segment."""
    blob: Blob


class SegmentIndex(BaseModel):
    """The latest segments, and references to full pages at exponentially growing distances: a skip list."""

    segments: list[Segment] = Field(default_factory=list)
    pages: list[PageReference] = Field(default_factory=list)

    @property
    def row_count(self) -> int:
        return self.segments[-1].stop if self.segments else 0

    def append_segment(self, blob: Blob, row_count: int, save_page: Callable[[bytes], Blob]) -> None:
        """Add the next ``row_count`` rows. A full page is first passed to ``save_page``."""
        start = self.row_count
        if len(self.segments) >= PAGE_SEGMENT_COUNT:
            number = self.pages[-1].number + 1 if self.pages else 1
            page = PageReference(number=number, stop=start, blob=save_page(self.model_dump_json().encode()))
            self.pages = [old for old in self.pages if number - old.number < old.number & -old.number]
            self.pages, self.segments = [*self.pages, page], []
        self.segments.append(Segment(start=start, stop=start + row_count, blob=blob))

    def find_segments(self, offset: int, read_page: Callable[[Blob], bytes]) -> list[Segment]:
        """Return the segment that has the row ``offset``, and those after it on its page."""
        index = self
        while page := next((page for page in index.pages if page.stop > offset), None):
            index = SegmentIndex.model_validate_json(read_page(page.blob))
        return [segment for segment in index.segments if segment.stop > offset]


class ResultIndex(BaseModel):
    """Where each record batch of a succeeded stream's table starts. The last entries are the table's end."""

    rows: list[int]
    offsets: list[int]
    """In bytes. The schema precedes the first."""


class StreamOutput(BaseModel):
    """The rows so far. Later releases must read it: give a new field a default."""

    state: Blob | None = None
    """The state of the last checkpoint, in the format of ``pipeline.streams.state``."""
    histograms: Blob | None = None
    """The live view at the last checkpoint."""
    index: SegmentIndex = Field(default_factory=SegmentIndex)
    counters: Counters = Field(default_factory=Counters)
    byte_count: int = 0
    outcome: TaskOutcome | None = None
    """Set once the last frame is merged. Only the concatenation of the segments remains."""
    result_index: Blob | None = None
    """The ``ResultIndex`` of that concatenation."""


def get_stream_output(job: TaskRecord) -> StreamOutput:
    """Return a new object with the output of the stream ``job``."""
    fields: Any = job.stream_output or {}
    return StreamOutput.model_validate(fields)
