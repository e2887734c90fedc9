"""The route of a stream's live view. Its cost does not depend on the length of the run."""

import time
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import JSONResponse

from hitmill.service.context import JobId, get_context
from hitmill.service.stream_output import read_current_blobs
from hitmill.store.records import TaskRecord
from hitmill.store.stream_records import get_stream_output

router = APIRouter(tags=["dashboard"])


@router.get("/v1/jobs/{id}/live", response_model=dict[str, Any])
async def get_live_view(request: Request, id: JobId) -> JSONResponse:
    """The Plotly `figures` of a stream's hits and closed clusters so far."""
    context = get_context(request)
    job = await context.get_job(id)
    if job.spec.kind != "stream":
        raise HTTPException(404, f"A job of kind={job.spec.kind!r} has no live view.")

    def create_response(job: TaskRecord) -> JSONResponse:
        from hitmill.plots.live import LiveHistograms  # It loads the plotting modules.

        blob = get_stream_output(job).histograms
        live = LiveHistograms.decode(context.store.blobs.read_buffer(id, blob)) if blob else LiveHistograms()
        figures = live.build_figures(job.finished_at or time.time())
        return JSONResponse({"figures": list(map(vars, figures))})

    return await read_current_blobs(context, job, create_response)
