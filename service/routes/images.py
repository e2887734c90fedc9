"""The route of a job's image. A worker builds it on the first request, and it is stored with the job."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from hitmill.schemas.images import IMAGE_MEDIA_TYPES, ImageSettings, parse_image_settings
from hitmill.schemas.jobs import LIVE_STATES, MAX_WAIT_S, Status
from hitmill.service.context import JobId, get_context, raise_job_not_found, require_success
from hitmill.service.problems import create_json_response
from hitmill.service.routes.results import format_disposition, get_file_stem, stream_blobs

RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The image.", "content": {name: {} for name in IMAGE_MEDIA_TYPES.values()}},
    202: {
        "description": "The image is queued or being built. Repeat the request.",
        "content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{Status.__name__}"}}},
    },
}
EXTENSIONS = {"tiff": "tiff", "npy": "npy", "hdf5": "h5"}

router = APIRouter(tags=["results"])


def create_text_field(model: type[BaseModel], name: str) -> Any:
    """Return an optional query field for the setting ``name``, whose text ``model`` then validates."""
    return Field(default=None, description=model.model_fields[name].description)


class ImageQuery(BaseModel):
    """The query of an image. An unknown parameter is refused, because ignoring it would change the bins."""

    model_config = ConfigDict(extra="forbid")

    super_resolution: str | None = create_text_field(ImageSettings, "super_resolution")
    tof_bins: str | None = create_text_field(ImageSettings, "tof_bins")
    module: str | None = create_text_field(ImageSettings, "module")
    frame: str | None = create_text_field(ImageSettings, "frame")
    format: Literal["tiff", "npy", "hdf5"] = "tiff"
    wait: float = Field(
        default=MAX_WAIT_S, ge=0, description="Wait up to this many seconds for the job and its image."
    )


@router.get("/v1/jobs/{id}/image", response_class=Response, responses=RESPONSES)
async def get_image(request: Request, id: JobId, query: Annotated[ImageQuery, Query()]) -> Response:
    """The cluster counts by position and `tof`, with the bin edges and the spectrum. 422 above 2^27 cells."""
    bins = query.model_dump(include=set(ImageSettings.model_fields), exclude_none=True)
    await asyncio.to_thread(parse_image_settings, bins)
    context, get_time = get_context(request), asyncio.get_running_loop().time
    deadline = get_time() + min(query.wait, MAX_WAIT_S)
    job = await context.get_job(id, query.wait)
    require_success(job)
    if "clusters" not in job.outputs:
        raise HTTPException(404, "This job has no clusters, so no image.")
    arguments = {"bins": bins, "format": query.format}
    task = await asyncio.to_thread(context.store.request_follow_up, id, "image", arguments)
    if task is None:
        raise_job_not_found(id)
    if task.state in LIVE_STATES:
        task = await context.get_task(task.id, max(deadline - get_time(), 0))
    if task.state in LIVE_STATES:
        return create_json_response(task.to_status(), 202)
    if task.state != "succeeded":
        raise HTTPException(422 if task.error_kind == "input" else 409, task.error)
    headers = {
        "Content-Type": IMAGE_MEDIA_TYPES[query.format],
        "Content-Disposition": format_disposition(f"{get_file_stem(job)}.image.{EXTENSIONS[query.format]}"),
    }
    return await stream_blobs(context.store.blobs, id, [task.outputs["image"]], headers)
