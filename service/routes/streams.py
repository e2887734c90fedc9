"""The routes of streams: runs that arrive in numbered batches."""

import asyncio
from typing import Annotated, NoReturn

from fastapi import APIRouter, HTTPException, Path, Query, Request, Response

from hitmill.schemas.formats import get_format_by_media_type
from hitmill.schemas.jobs import LIVE_STATES, Job
from hitmill.schemas.streams import ServiceStreamOptions, split_stream_options
from hitmill.service.context import Context, JobId, Wait, get_context, raise_job_not_found
from hitmill.service.job_request import parse_job_request
from hitmill.service.openapi import describe_stream
from hitmill.service.problems import create_json_response
from hitmill.service.routes.submit import accept_job, receive_tables
from hitmill.service.uploads import receive_body
from hitmill.store.batch_upload import BatchUpload
from hitmill.store.blobs import Bytes
from hitmill.store.records import TaskRecord, parse_record
from hitmill.store.upload_session import UploadSession

MAX_BATCH_COUNT = 2**40
MAX_RECENT_STREAMS = 64
BACKPRESSURE_DELAY_S = 2
"""The lowest missing batch is never refused, so a producer that sends in order is slowed by this delay."""
SOFT_LIMIT_FRACTION = 7 / 8
"""The delay starts here. It ends at the next checkpoint, while a 429 costs an upload and a whole second."""
BATCH_BODY = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}

router = APIRouter(tags=["streams"])


@router.post("/v1/streams", status_code=201, response_model=Job, openapi_extra=describe_stream())
async def open_stream(request: Request) -> Response:
    """Create a job of the kind `stream`. The body is empty, or a form with a field for each table setting."""
    job_request = parse_job_request(request, "stream")

    async def add_inputs(session: UploadSession) -> None:
        session.begin_file("hits", "stream", job_request.format)  # The batches replace its content.
        await receive_tables(request, session, job_request)

    response = await accept_job(request, job_request, add_inputs)
    response.status_code = 201
    return response


@router.put(
    "/v1/streams/{id}/batches/{n}",
    status_code=202,
    response_model=Job,
    openapi_extra={"requestBody": BATCH_BODY},
)
async def put_batch(
    request: Request, id: JobId, n: Annotated[int, Path(ge=0, lt=MAX_BATCH_COUNT, description="From 0.")]
) -> Response:
    """Store a batch: a whole file of a table, or the next bytes of a raw run. A repeat changes nothing."""
    context = get_context(request)
    job, limit = context.recent_streams.get(id), context.deployment.max_stream_waiting_bytes
    soft_limit = SOFT_LIMIT_FRACTION * limit
    if job is None or job.stream_waiting_bytes > soft_limit:
        job = await _get_stream(context, id)
    if job.stream_waiting_bytes > limit and n > job.stream_received:
        _raise_full(job, limit)
    if job.stream_waiting_bytes > soft_limit and n >= job.stream_received:
        await context.wait_for_job(
            id, BACKPRESSURE_DELAY_S, lambda job: job.stream_waiting_bytes <= soft_limit
        )
    if context.capacity.is_stale:
        await asyncio.to_thread(context.capacity.measure)
    media = get_format_by_media_type(request.headers.get("content-type", ""))
    upload = BatchUpload(context.capacity, id, n, media.name if media else None)

    content_length = int(request.headers.get("content-length", -1))
    idle_timeout_s = split_stream_options(ServiceStreamOptions, job.spec.settings)[0].idle_timeout_s

    def write_chunk(data: Bytes) -> None:
        _check_batch_size(upload, upload.inputs[0].size + len(data))
        upload.write(data)
        if data and upload.inputs[0].size == content_length:
            upload.add_batch(limit, idle_timeout_s)

    try:
        _check_batch_size(upload, content_length)
        context.capacity.check_upload(max(content_length, 0), is_small=False)
        await receive_body(request, upload, write_chunk)
        if upload.verdict is None:  # The body is empty or chunked.
            await asyncio.to_thread(upload.add_batch, limit, idle_timeout_s)
    finally:
        await upload.close()
    job, verdict = upload.job or raise_job_not_found(id), upload.verdict
    if verdict == "full":
        _raise_full(job, limit)
    if verdict == "conflict":
        raise HTTPException(409, f"Batch {n} has already been stored with other bytes.")
    if verdict == "ended":
        _raise_ended(job)
    if len(context.recent_streams) >= MAX_RECENT_STREAMS:
        context.recent_streams.clear()
    context.recent_streams[id] = job
    return create_json_response(job.to_job(), 202)


@router.post("/v1/streams/{id}/close", status_code=202, response_model=Job)
async def close_stream(
    request: Request,
    id: JobId,
    batch_count: Annotated[int, Query(ge=0, le=MAX_BATCH_COUNT, description="The number of all batches.")],
    wait: Wait = 0,
) -> Response:
    """End the run. The job succeeds once all batches are done. `stream.missing_batch` names a gap."""
    context = get_context(request)
    await _get_stream(context, id)
    fields = await context.store.connection.run_operation_async(
        "close_stream", id=id, batch_count=batch_count
    )
    job = parse_record(fields) or raise_job_not_found(id)
    if job.stream_batch_count is None and job.state in LIVE_STATES:
        raise HTTPException(
            409, f"batch_count={batch_count}, but batch {job.stream_stop - 1} has been stored."
        )
    if job.stream_batch_count != batch_count or job.stream_is_abandoned:
        _raise_ended(job)
    return create_json_response((await context.get_job(id, wait) if wait else job).to_job(), 202)


async def _get_stream(context: Context, job_id: str) -> TaskRecord:
    job = await context.get_job(job_id)
    if job.spec.kind != "stream":
        raise HTTPException(404, f"Job {job_id} has kind={job.spec.kind!r}, and is no stream.")
    return job


def _check_batch_size(upload: BatchUpload, size: int) -> None:
    if size > (limit := upload.get_max_bytes()):
        raise HTTPException(413, f"A batch can have at most {limit} bytes. Split it.")


def _raise_full(job: TaskRecord, limit: int) -> NoReturn:
    detail = (
        f"Over {limit} bytes of the stream are waiting. Only batch {job.stream_received} is accepted now."
    )
    raise HTTPException(429, detail, {"Retry-After": "1"})


def _raise_ended(job: TaskRecord) -> NoReturn:
    if job.state in ("failed", "cancelled"):
        raise HTTPException(409, f"The stream has ended: {job.error or 'it was cancelled.'}")
    cause = "ended by its `idle_timeout_s`" if job.stream_is_abandoned else "closed"
    raise HTTPException(409, f"The stream was {cause} with batch_count={job.stream_batch_count}.")
