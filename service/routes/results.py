"""The routes that return a job's results."""

import asyncio
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, get_args
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from hitmill.schemas.errors import InputError
from hitmill.schemas.formats import FORMATS, Format, get_format_by_media_type, get_format_by_path
from hitmill.schemas.jobs import RESULT_MEDIA_TYPE, TableName
from hitmill.service.context import Context, JobId, Wait, get_context, require_success
from hitmill.service.http_protocol import get_direct_transfer
from hitmill.service.stream_output import read_cluster_page
from hitmill.store.blobs import BlobStore, Bytes
from hitmill.store.records import Blob, TaskRecord, list_segments
from hitmill.writers import encode_table

STATUS_LINE_ALIGNMENT = 64
"""The status line is padded to a multiple of this, so that a client can use the columns without a copy."""
STORED_FORMAT, STORED_EXTENSION = FORMATS["arrow"], ".arrows"
DOWNLOAD_FORMATS = {name: file_format for name, file_format in FORMATS.items() if file_format.is_streamable}
TABLE_DESCRIPTIONS = {
    "clusters": "One row for each cluster.",
    "labels": "The column `cluster`: for each hit, its row in the clusters or -1.",
    "peaks": "The TPC's peaks, for a job with `peaks=true`.",
    "tracks": "One row for each segment of a resolve job.",
}
FormatName = Annotated[
    str | None,
    Query(
        description="Overrides the Accept header. The default is `arrow`, an IPC stream.",
        json_schema_extra={"enum": [*DOWNLOAD_FORMATS]},
    ),
]
Offset = Annotated[
    int | None,
    Query(
        ge=0,
        description="Return the next rows from this one on, also of an open stream. `wait` waits for one.",
    ),
]

router = APIRouter(tags=["results"])


def _describe_response(*media_types: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": {name: {} for name in media_types}}}}


@router.get("/v1/jobs/{id}/result", **_describe_response(RESULT_MEDIA_TYPE))
async def get_result(request: Request, id: JobId, wait: Wait = 0) -> Response:
    """Get the job as one line of JSON, followed by an Arrow stream for each of its `tables`."""
    context = get_context(request)
    return await create_result_response(context, await context.get_job(id, wait, with_outputs=True))


async def create_result_response(context: Context, job: TaskRecord) -> Response:
    """Return ``job`` and its tables as ``RESULT_MEDIA_TYPE``."""
    status_line = job.to_job().model_dump_json().encode()
    status_line += b" " * (-(len(status_line) + 1) % STATUS_LINE_ALIGNMENT) + b"\n"
    if job.blobs or not job.outputs:
        return Response(b"".join([status_line, *job.blobs]), media_type=RESULT_MEDIA_TYPE)
    headers = {"Content-Type": RESULT_MEDIA_TYPE}
    return await stream_blobs(context.store.blobs, job.id, [*job.outputs.values()], headers, status_line)


def _add_table_route(table_name: str) -> None:
    async def get_table(request: Request, id: JobId, format: FormatName = None, wait: Wait = 0) -> Response:
        return await get_rows(request, id, format, wait)

    async def get_rows(
        request: Request, id: JobId, format: FormatName = None, wait: Wait = 0, offset: Offset = None
    ) -> Response:
        if format is not None and format not in DOWNLOAD_FORMATS:
            raise InputError(f"`format` must be one of {', '.join(DOWNLOAD_FORMATS)}, got {format!r:.40}.")
        context = get_context(request)
        if offset is None:
            job, page = await context.get_job(id, wait), None
            require_success(job)
        else:
            job, page = await read_cluster_page(context, id, offset, wait)
        if page is None and table_name not in job.outputs:
            raise HTTPException(404, f"This job has no {table_name}; it has {' and '.join(job.outputs)}.")
        file_format = FORMATS[format] if format else _negotiate_format(request.headers.get("accept", ""))
        extension = STORED_EXTENSION if file_format is STORED_FORMAT else file_format.extensions[0]
        headers = {
            "Content-Type": file_format.media_types[0],
            "Content-Disposition": format_disposition(f"{get_file_stem(job)}.{table_name}{extension}"),
            "Vary": "Accept",
        }
        if page is not None:
            body = await asyncio.to_thread(b"".join, encode_table(page, file_format.name))
            return Response(body, headers=headers | {"Hitmill-State": job.state})
        blobs, blob = context.store.blobs, job.outputs[table_name]
        if file_format is STORED_FORMAT:
            return await stream_blobs(blobs, job.id, [blob], headers)
        table = await asyncio.to_thread(lambda: blobs.read_record_batches(job.id, blob).read_all())
        return StreamingResponse(encode_table(table, file_format.name), headers=headers)

    options = _describe_response(*(file_format.media_types[0] for file_format in DOWNLOAD_FORMATS.values()))
    path, description = f"/v1/jobs/{{id}}/{table_name}", TABLE_DESCRIPTIONS[table_name]
    router.get(path, name=f"get_{table_name}", description=description, **options)(
        get_rows if table_name == "clusters" else get_table
    )


for _table_name in get_args(TableName):
    _add_table_route(_table_name)


class _LocalFilesResponse(Response):
    """``prefix`` followed by files, each given with its size. They are sent without a copy."""

    def __init__(self, prefix: bytes, files: list[tuple[Path, int]], headers: dict[str, str]) -> None:
        super().__init__(prefix, headers=headers)
        self._files = files

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        for path, size in self._files:
            await get_direct_transfer(scope).send_file(path, size)
        await send({"type": "http.response.body"})


async def stream_blobs(
    store: BlobStore, job_id: str, blobs: list[Blob], headers: dict[str, str], prefix: bytes = b""
) -> Response:
    """Return a response with ``headers`` whose body is ``prefix`` followed by the job's ``blobs``."""

    def create_response() -> Response:
        """Before the first byte is sent, a missing blob can still become an error response."""
        files = [(path, blob.size) for blob in blobs if (path := store.get_local_path(job_id, blob))]
        if len(files) == len(blobs):
            return _LocalFilesResponse(prefix, files, headers)
        chunks: Iterator[Bytes] = chain.from_iterable(store.read_chunks(job_id, blob) for blob in blobs)
        first_chunk = next(chunks, b"")
        if len(prefix) + len(first_chunk) == length:
            return Response(b"".join([prefix, first_chunk]), headers=headers)
        return StreamingResponse(chain([prefix, first_chunk], chunks), headers=headers)

    blobs = list_segments(blobs)
    length = len(prefix) + sum(blob.size for blob in blobs)
    headers = {**headers, "Content-Length": str(length)}
    return await asyncio.to_thread(create_response)


def get_file_stem(job: TaskRecord) -> str:
    """Return the job's name without its extension, as a valid file name."""
    name = job.spec.display_name
    if get_format_by_path(name):
        name = re.sub(r"(?i)\.[^.]+(\.gz)?$", "", name)
    return re.sub(r'[\\/:*?"<>|]', "_", name).strip(". ") or job.id


def format_disposition(file_name: str) -> str:
    """Return a download's Content-Disposition (RFC 6266): an ASCII name, and the exact one if it differs."""
    ascii_name = re.sub(r"[^\w .+=-]", "_", file_name, flags=re.ASCII)
    exact_name = f"; filename*=UTF-8''{quote(file_name, safe='')}" if ascii_name != file_name else ""
    return f'attachment; filename="{ascii_name}"{exact_name}'


def _negotiate_format(accept_header: str) -> Format:
    def get_weight(entry: str) -> float:
        try:
            return float(entry.partition("q=")[2] or 1)
        except ValueError:
            return 0

    formats = DOWNLOAD_FORMATS.values()
    entries = (entry for entry in accept_header.split(",") if get_weight(entry) > 0)
    for entry in sorted(entries, key=get_weight, reverse=True):
        if (file_format := get_format_by_media_type(entry)) and file_format.is_streamable:
            return file_format
        if entry.partition(";")[0].strip().lower() == "text/*":
            return next(
                text_format for text_format in formats if text_format.media_types[0].startswith("text/")
            )
    if not accept_header.strip() or any(
        text in accept_header for text in ("*/*", "application/*", "octet-stream")
    ):
        return STORED_FORMAT
    media_types = ", ".join(file_format.media_types[0] for file_format in formats)
    raise HTTPException(406, f"A table is available as {media_types}.")
