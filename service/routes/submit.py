"""The routes that create jobs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.routing import APIRoute

from hitmill.schemas.errors import InputError, ServiceError
from hitmill.schemas.jobs import LIVE_STATES, MAX_WAIT_S, RESULT_MEDIA_TYPE, Job, Kind
from hitmill.service.context import Context, JobId, get_context
from hitmill.service.job_request import (
    INPUT_FIELDS,
    JobRequest,
    get_setting_name,
    parse_job_request,
    parse_rerun_request,
    validate_fields,
)
from hitmill.service.openapi import describe_rerun, describe_submission
from hitmill.service.problems import create_json_response
from hitmill.service.routes.results import create_result_response
from hitmill.service.uploads import FormReader, check_upload_size, receive_body
from hitmill.store.blobs import Bytes
from hitmill.store.errors import CapacityError
from hitmill.store.notifications import CompletionEvent
from hitmill.store.records import JobSpec, TaskRecord
from hitmill.store.upload_session import UploadSession

MAX_DEFERRED_FLUSH_BYTES = 2**30
MAX_FLUSH_DELAY_S = 1


class _RequestOnlyRoute(APIRoute):
    """Calls an endpoint whose only parameter is the request, without FastAPI's 0.1 ms to resolve them."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return super().get_route_handler() if self.param_convertors else self.endpoint


router = APIRouter(tags=["jobs"], route_class=_RequestOnlyRoute)
log = logging.getLogger(__name__)


@router.post("/v1/jobs", status_code=202, response_model=Job, openapi_extra=describe_submission("cluster"))
async def submit_hits(request: Request) -> Response:
    """Cluster a file of hits: the body, or the form field `hits` with a field for each table setting."""
    return await _submit_job(request, "cluster")


@router.post(
    "/v1/jobs/resolve", status_code=202, response_model=Job, openapi_extra=describe_submission("resolve")
)
async def submit_segments(request: Request) -> Response:
    """Join the form's `segments` into tracks by its `links`."""
    return await _submit_job(request, "resolve")


@router.post("/v1/jobs/{id}/rerun", status_code=202, response_model=Job, openapi_extra=describe_rerun())
async def rerun_job(request: Request, id: JobId) -> Response:
    """Create a job from another's stored input and settings. The query and the form override settings.

    An empty value restores a setting's default.
    """
    original = await get_context(request).get_job(id)
    if original.spec.kind == "stream":
        raise HTTPException(409, "A stream does not keep its batches, so it cannot be rerun.")
    job_request = parse_rerun_request(request, original.spec)

    async def add_inputs(session: UploadSession) -> None:
        await receive_tables(request, session, job_request)
        await asyncio.to_thread(_copy_inputs, session, job_request, original)

    stored_bytes = sum(file.size for file in original.spec.inputs if file.blob)
    return await accept_job(request, job_request, add_inputs, stored_bytes)


async def _submit_job(request: Request, kind: Kind) -> Response:
    job_request, main_field = parse_job_request(request, kind), INPUT_FIELDS[kind][0]

    async def add_inputs(session: UploadSession) -> None:
        if _is_form(request):
            await _receive_form(request, session, job_request, INPUT_FIELDS[kind])
        elif job_request.source:
            await _reject_body(request, session, "Send either a body or `source`, not both.")
        else:
            session.begin_file(main_field, job_request.filename or "upload", job_request.format)
            await receive_body(request, session, session.write)
        if job_request.source:
            if any(file.field == main_field for file in session.inputs):
                raise InputError(f"Send either the field {main_field} or `source`, not both.")
            await asyncio.to_thread(session.add_source, main_field, job_request.source, job_request.format)

    return await accept_job(request, job_request, add_inputs)


async def accept_job(
    request: Request,
    job_request: JobRequest,
    add_inputs: Callable[[UploadSession], Awaitable[None]],
    stored_bytes: int = 0,
) -> Response:
    """Store the job of ``job_request``, whose files ``add_inputs`` stores, and return the 202 response.

    ``stored_bytes`` is the size of the inputs that are not in the request's body.
    """
    context = get_context(request)
    if context.capacity.is_stale:
        await asyncio.to_thread(context.capacity.measure)
    session = UploadSession(context.capacity, request.headers.get("idempotency-key"))
    with_outputs = RESULT_MEDIA_TYPE in request.headers.get("accept", "")
    deliver_to = context.completions.channel if with_outputs and job_request.wait_s else None
    size = stored_bytes + int(request.headers.get("content-length", 0))
    session.defers_flush = bool(deliver_to) and 0 < size <= MAX_DEFERRED_FLUSH_BYTES
    with context.completions.subscribe(session.id) as completion:
        try:
            await _check_capacity(session, size)
            await add_inputs(session)
            job = await session.submit_job(_create_spec(session, job_request), deliver_to)
            is_flush_deferred = session.defers_flush and job.id == session.id and job.spec.file_blobs
            if not is_flush_deferred:
                await session.sync_inputs(job)
        finally:
            await session.close()
        log.info("accepted", extra={"action": "submit", "job": job.id, "bytes": job.spec.input_bytes})
        if is_flush_deferred:
            job = await _wait_for_result_or_flush(context, session, job, job_request.wait_s, completion)
        elif job_request.wait_s:
            with suppress(ServiceError):  # The job is accepted even if the wait fails.
                if job.id == session.id:
                    job = await context.wait_for_task(
                        job, job_request.wait_s, completion, with_outputs=with_outputs
                    )
                else:
                    job = await context.get_job(job.id, job_request.wait_s)
    response = (
        await create_result_response(context, job) if with_outputs else create_json_response(job.to_job())
    )
    response.status_code, response.headers["Location"] = 202, f"/v1/jobs/{job.id}"
    return response


async def _wait_for_result_or_flush(
    context: Context, session: UploadSession, job: TaskRecord, wait_s: float, completion: CompletionEvent
) -> TaskRecord:
    """Return the job's record once it has finished, or after ``wait_s`` once its inputs are on disk.

    A response that holds the result promises no further work, so the flush may follow it. That keeps the
    flush from competing with a short job for the CPU, which saves a tenth of the time for 10 M hits.
    """

    async def flush_after_delay() -> None:
        await asyncio.sleep(min(wait_s, MAX_FLUSH_DELAY_S))
        await session.flush_inputs(job)

    flush = context.start_background_task(flush_after_delay())
    flush.add_done_callback(lambda _: completion.set())
    wait = partial(context.wait_for_task, completion=completion, with_outputs=True)
    with suppress(ServiceError):
        job = await wait(await wait(job, wait_s), MAX_WAIT_S, is_ready=lambda _: flush.done())
    if job.state in LIVE_STATES:
        await session.sync_inputs(job, flush)
    else:
        await context.store.connection.flush_async()  # After a power loss, the job must not run again.
    return job


async def _check_capacity(session: UploadSession, size: int) -> None:
    with suppress(CapacityError, HTTPException):
        check_upload_size(session, size)
        session.check_capacity(size)
        return
    if not await asyncio.to_thread(session.detect_repeat):
        await asyncio.to_thread(session.capacity.measure)  # The estimate omits jobs that have just finished.
        check_upload_size(session, size)
        session.check_capacity(size)


async def receive_tables(request: Request, session: UploadSession, job_request: JobRequest) -> None:
    """Store the table settings of a request that has no hits in its body."""
    if _is_form(request):
        await _receive_form(request, session, job_request, input_fields=())
    else:
        await _reject_body(request, session, "The body must be empty, or a form of table settings.")


def _is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/")


async def _receive_form(
    request: Request, session: UploadSession, job_request: JobRequest, input_fields: Collection[str]
) -> None:
    form = FormReader(session, request.headers["content-type"], job_request, input_fields)
    await receive_body(request, session, form.write)
    form.check_complete()


async def _reject_body(request: Request, session: UploadSession, message: str) -> None:
    def reject(data: Bytes) -> None:
        if data:
            raise InputError(message)

    await receive_body(request, session, reject)


def _copy_inputs(session: UploadSession, job_request: JobRequest, original: TaskRecord) -> None:
    replaced = {*job_request.removed_tables, *(get_setting_name(file.field) for file in session.inputs)}
    first_file = original.spec.inputs[0]
    for file in original.spec.inputs:
        if file.field == first_file.field and job_request.format != first_file.format:
            file = file.model_copy(update={"format": job_request.format})
        if get_setting_name(file.field) not in replaced:
            session.copy_input(original.id, file)


def _create_spec(session: UploadSession, job_request: JobRequest) -> JobSpec:
    validate_fields(job_request, {file.field for file in session.inputs})
    return JobSpec(
        kind=job_request.kind,
        settings=job_request.settings,
        inputs=sorted(session.inputs, key=lambda file: file.field != INPUT_FIELDS[job_request.kind][0]),
        has_blob_store=session.store.blobs.root is not None,
        name=job_request.name,
        tags=job_request.tags,
        format_setting=job_request.format_setting,
    )
