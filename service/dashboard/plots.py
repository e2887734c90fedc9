"""The routes of a job's plots. A worker builds them on the first request."""

import asyncio
import gzip
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from hitmill.plots import FORMAT_VERSION
from hitmill.schemas.images import PlotBins, parse_plot_bins
from hitmill.schemas.jobs import LIVE_STATES, MAX_WAIT_S, Status
from hitmill.service.context import JobId, get_context, raise_job_not_found, require_success
from hitmill.service.problems import create_json_response
from hitmill.service.routes.images import create_text_field
from hitmill.store.jobs import Store
from hitmill.store.records import TaskRecord

PositionField = Annotated[str | None, Query(max_length=200, description="Where the views start.")]
Wait = Annotated[
    float, Query(ge=0, description=f"Wait up to this many seconds ({MAX_WAIT_S} at most) for the plots.")
]
RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "Plotly figures.", "content": {"application/json": {"schema": {"type": "object"}}}},
    202: {"description": "The plots are queued or being built. Repeat the request.", "model": Status},
}

router = APIRouter(tags=["dashboard"])


@router.get("/v1/jobs/{id}/plots", responses=RESPONSES)
async def get_plots(request: Request, id: JobId, wait: Wait = 0) -> Response:
    """The job's `figures`, and the first `page` of its event display."""
    return await _serve_plots(request, id, wait, {})


class FigureQuery(BaseModel):
    """The query of one figure."""

    model_config = ConfigDict(extra="forbid")

    super_resolution: str | None = create_text_field(PlotBins, "super_resolution")
    tof_bins: str | None = create_text_field(PlotBins, "tof_bins")
    tof_range: str | None = create_text_field(PlotBins, "tof_range")
    wait: float = Field(default=0, ge=0, description="Wait up to this many seconds for the figure.")


@router.get("/v1/jobs/{id}/plots/{name}", responses=RESPONSES)
async def get_figure(
    request: Request, id: JobId, name: Literal["centroid_map", "tof"], query: Annotated[FigureQuery, Query()]
) -> Response:
    """One figure with other bins. It is built from the clusters alone."""
    bins = query.model_dump(exclude={"wait"}, exclude_none=True)
    await asyncio.to_thread(parse_plot_bins, bins)
    return await _serve_plots(request, id, query.wait, {"figure": name, "bins": bins})


@router.get("/v1/jobs/{id}/views", responses=RESPONSES)
async def get_views(
    request: Request,
    id: JobId,
    event: PositionField = None,
    module: PositionField = None,
    sector: PositionField = None,
    row: PositionField = None,
    time: PositionField = None,
    backwards: Annotated[bool, Query(description="End at the position, instead of starting there.")] = False,
    wait: Wait = 0,
) -> Response:
    """A page of the event display. Its `next` and `previous` are the positions of the adjacent pages.

    If the position has no hits, the page starts at the next view and has a `notice`.
    """
    fields = {"event": event, "module": module, "sector": sector, "row": row, "time": time}
    position = {name: value for name, value in fields.items() if value is not None}
    return await _serve_plots(request, id, wait, {"place": position, "backwards": backwards})


async def _serve_plots(request: Request, job_id: str, wait_s: float, arguments: dict[str, Any]) -> Response:
    context = get_context(request)
    store, record = context.store, await context.get_job(job_id)
    require_success(record)
    job = record.to_job()
    if job.kind != "cluster" or job.counters is None:
        raise HTTPException(404, f"A job of kind={job.kind!r} has no plots.")
    arguments |= {"version": FORMAT_VERSION, "hits_in": job.counters.hits_in}

    task = await asyncio.to_thread(store.request_follow_up, job_id, "plots", arguments)
    if task is None:
        raise_job_not_found(job_id)
    if task.state in LIVE_STATES:
        task = await context.get_task(task.id, wait_s)
    if task.state in LIVE_STATES:
        return create_json_response(task.to_status(), 202)
    if task.state != "succeeded":
        # The input may have become unreadable since an earlier version stored its plots.
        if (older_task := await asyncio.to_thread(_find_older_plots, store, job_id, arguments)) is None:
            raise HTTPException(422 if task.error_kind == "input" else 409, f"Cannot plot: {task.error}")
        task = older_task
    compressed = (await asyncio.to_thread(store.blobs.read_buffer, job_id, task.outputs["json"])).to_pybytes()
    headers = {"Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(compressed, 200, headers | {"Content-Encoding": "gzip"}, "application/json")
    return Response(gzip.decompress(compressed), 200, headers, "application/json")


def _find_older_plots(store: Store, job_id: str, arguments: dict[str, Any]) -> TaskRecord | None:
    """Return the newest succeeded task with ``arguments`` and an earlier format version."""
    versions = reversed(range(1, FORMAT_VERSION))
    tasks = (store.get_follow_up(job_id, "plots", arguments | {"version": version}) for version in versions)
    return next((task for task in tasks if task and task.state == "succeeded"), None)
