"""The routes that list, get, cancel and delete jobs."""

import logging
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from hitmill.schemas.jobs import Job, JobPage, JobQuery
from hitmill.service.context import JobId, Wait, get_context, raise_job_not_found
from hitmill.service.problems import create_json_response

router = APIRouter(tags=["jobs"])
log = logging.getLogger(__name__)


@router.get("/v1/jobs", response_model=JobPage)
def list_jobs(request: Request, query: Annotated[JobQuery, Query()]) -> Response:
    """List the jobs that match all filters, newest first."""
    return create_json_response(get_context(request).store.list_jobs(query))


@router.get("/v1/jobs/{id}", response_model=Job)
async def get_job(request: Request, id: JobId, wait: Wait = 0) -> Response:
    """Get a job's state and, once it has succeeded, its counters."""
    return create_json_response((await get_context(request).get_job(id, wait)).to_job())


@router.delete("/v1/jobs/{id}", response_model=Job)
def cancel_or_delete_job(
    request: Request,
    id: JobId,
    cancel_only: Annotated[bool, Query(description="Do not delete the job if it has finished.")] = False,
) -> Response:
    """Cancel a live job, or delete a finished one with its input and result. Returns its last state."""
    job = get_context(request).store.cancel_or_delete_job(id, cancel_only=cancel_only) or raise_job_not_found(
        id
    )
    log.info("cancelled or deleted", extra={"action": "delete", "job": id})
    return create_json_response(job.to_job())
