"""Reads what a stream has output so far: its closed clusters and its histograms."""

import asyncio
import io
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile

import pyarrow as pa
from fastapi import HTTPException

from hitmill.schemas.jobs import LIVE_STATES
from hitmill.service.context import Context, require_success
from hitmill.store.blobs import BlobStore
from hitmill.store.errors import BlobError, BlobNotFoundError, BlobUnavailableError
from hitmill.store.records import Blob, TaskRecord
from hitmill.store.stream_records import MAX_PAGE_ROWS, ResultIndex, get_stream_output
from hitmill.store.stream_segments import decode_segment

MAX_READ_ATTEMPTS = 8


async def read_cluster_page(
    context: Context, job_id: str, offset: int, wait_s: float
) -> tuple[TaskRecord, pa.Table]:
    """Return a job, and up to ``MAX_PAGE_ROWS`` of its clusters from the row ``offset`` on.

    It waits up to ``wait_s`` for such a row. The table of a stream that has no output yet has no columns.

    Raises:
        HTTPException: 404 if the job does not exist, or 409 if it has ended without these rows.
    """
    job = await context.wait_for_job(job_id, wait_s, lambda job: job.stream_row_count > offset)
    return await read_current_blobs(
        context, job, lambda job: (job, read_rows(context.store.blobs, job, offset))
    )


async def read_current_blobs[T](context: Context, job: TaskRecord, read: Callable[[TaskRecord], T]) -> T:
    """Return ``read(job)`` from a thread. If a worker has replaced a blob meanwhile, use the new record."""
    for _ in range(MAX_READ_ATTEMPTS - 1):
        with suppress(BlobNotFoundError, BlobError):
            return await asyncio.to_thread(read, job)
        job = await context.get_job(job.id)
    try:
        return await asyncio.to_thread(read, job)
    except BlobNotFoundError:
        if job.state in LIVE_STATES:  # A power loss has damaged rows that the next attempt writes again.
            raise BlobUnavailableError("The stream's latest rows are being restored. Try again.") from None
        raise


def read_page(reader: pa.RecordBatchReader, offset: int) -> pa.Table:
    """Return up to ``MAX_PAGE_ROWS`` rows of ``reader`` from ``offset`` on. No later record batch is read."""
    batches, row_count = [], 0
    for batch in reader:
        if offset < len(batch):
            batches.append(batch.slice(offset, MAX_PAGE_ROWS - row_count))
            row_count += len(batches[-1])
        if row_count == MAX_PAGE_ROWS:
            break
        offset = max(offset - len(batch), 0)
    return pa.Table.from_batches(batches, reader.schema)


def read_rows(blobs: BlobStore, job: TaskRecord, offset: int) -> pa.Table:
    """Return the page of ``read_cluster_page`` that the record ``job`` names. This blocks."""
    if job.spec.kind != "stream" or job.state == "succeeded":
        require_success(job)
        if "clusters" not in job.outputs:
            raise HTTPException(404, "This job has no clusters.")
        return _read_result_rows(blobs, job, offset)
    index = get_stream_output(job).index
    segments = index.find_segments(offset, lambda page: blobs.read_buffer(job.id, page).to_pybytes())
    if not segments and job.state not in LIVE_STATES:
        require_success(job)
    segments = list(
        takewhile(lambda segment: segment.start < offset + MAX_PAGE_ROWS, segments or index.segments[-1:])
    )
    if not segments:
        return pa.table({})
    table = pa.concat_tables(decode_segment(blobs.read_buffer(job.id, segment.blob)) for segment in segments)
    return table.slice(min(offset - segments[0].start, len(table)), MAX_PAGE_ROWS)


def _read_result_rows(blobs: BlobStore, job: TaskRecord, offset: int) -> pa.Table:
    """A stream's table has an index, so only the page is read. Another job's is read up to the page's end."""
    blob, index_blob = job.outputs["clusters"], get_stream_output(job).result_index
    if index_blob is None:
        return read_page(pa.ipc.open_stream(_BlobFile(blobs, job.id, blob)), offset)
    index = ResultIndex.model_validate_json(blobs.read_buffer(job.id, index_blob).to_pybytes())
    first = bisect_right(index.rows, offset) - 1
    stop = min(bisect_left(index.rows, offset + MAX_PAGE_ROWS), len(index.rows) - 1)
    schema = pa.ipc.read_schema(blobs.read_range(job.id, blob, 0, index.offsets[0]))
    data = blobs.read_range(job.id, blob, index.offsets[first], index.offsets[stop]) if first < stop else b""
    batches = (
        pa.ipc.read_record_batch(message, schema) for message in pa.ipc.MessageReader.open_stream(data)
    )
    return read_page(pa.RecordBatchReader.from_batches(schema, batches), offset - index.rows[first])


class _BlobFile(io.RawIOBase):
    """Reads a blob sequentially, and fetches only the requested bytes."""

    def __init__(self, blobs: BlobStore, job_id: str, blob: Blob) -> None:
        self._read_range, self._size, self._position = partial(blobs.read_range, job_id, blob), blob.size, 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> pa.Buffer:
        start, self._position = self._position, min(self._position + size, self._size)
        return self._read_range(start, self._position)
