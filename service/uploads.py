"""Streams a request's body to the store, as one file or as the files of a multipart form."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Collection, Iterable

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from hitmill.schemas.errors import InputError
from hitmill.schemas.formats import get_format_by_media_type
from hitmill.service.http_protocol import get_direct_transfer
from hitmill.service.job_request import INPUT_FIELDS, TABLE_FIELDS, JobRequest, sanitize_file_name
from hitmill.store.blobs import Bytes
from hitmill.store.upload_session import UploadSession

BATCH_BYTES = 2**20
READ_TIMEOUT_S = 60
MAX_FILE_COUNT = 4096


class FormReader:
    """Writes each file of a multipart form to an upload session.

    Args:
        session: The destination.
        content_type: The request's Content-Type, with the boundary.
        job_request: Determines the valid fields, and the format of the main input.
        input_fields: The fields that the form may have besides the table settings.

    Raises:
        HTTPException: The form is malformed, or has too many files.
        InputError: A field is unknown.
    """

    def __init__(
        self,
        session: UploadSession,
        content_type: str,
        job_request: JobRequest,
        input_fields: Collection[str],
    ) -> None:
        self._session, self._job_request, self._input_fields = session, job_request, input_fields
        self._headers: dict[str, bytes] = {}
        self._header_name = self._header_value = b""
        self._is_complete = False
        try:
            self._parser = MultipartParser(
                parse_options_header(content_type)[1][b"boundary"],
                {
                    "on_header_field": self._append_header_name,
                    "on_header_value": self._append_header_value,
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_file,
                    "on_part_data": lambda data, start, end: session.write(memoryview(data)[start:end]),
                    "on_end": self._end_form,
                },
            )
        except (KeyError, ValueError):
            raise HTTPException(400, "The multipart Content-Type has no valid boundary.") from None

    def write(self, data: Bytes) -> None:
        """Parse the next bytes of the body."""
        try:
            self._parser.write(bytes(data))
        except FormParserError as error:
            raise HTTPException(400, f"The multipart body is malformed: {error}") from None

    def check_complete(self) -> None:
        """Respond with 400 unless the closing boundary has arrived."""
        if not self._is_complete:
            raise HTTPException(400, "The multipart body is truncated: it has no closing boundary.")

    def _append_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _append_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _end_header(self) -> None:
        self._headers[self._header_name.decode("latin-1").lower()] = self._header_value
        self._header_name = self._header_value = b""

    def _begin_file(self) -> None:
        headers, self._headers = self._headers, {}
        options = parse_options_header(headers.get("content-disposition"))[1]
        field, name = (options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
        self._validate_field(field)
        if len(self._session.inputs) >= MAX_FILE_COUNT:
            raise HTTPException(413, f"A job can have at most {MAX_FILE_COUNT} files.")
        format = self._job_request.format if field == INPUT_FIELDS[self._job_request.kind][0] else None
        media = get_format_by_media_type(headers.get("content-type", b"").decode("latin-1"))
        self._session.begin_file(
            field, sanitize_file_name(name) or field, format or (media.name if media else None)
        )

    def _validate_field(self, field: str) -> None:
        table_fields = TABLE_FIELDS[self._job_request.kind]
        setting, has_key, key = field.partition(".")
        is_table = setting in table_fields and (not has_key or bool(re.fullmatch(r"[\w-]{1,40}", key)))
        if not is_table and field not in self._input_fields:
            valid_fields = ", ".join([*self._input_fields, *table_fields])
            raise InputError(
                f"Unknown field {field!r:.40}. The form takes {valid_fields}; "
                "other settings belong in the query."
            )

    def _end_form(self) -> None:
        self._is_complete = True


async def receive_body(request: Request, session: UploadSession, write: Callable[[Bytes], None]) -> None:
    """Pass the request's body in chunks to ``write``, which stores it in ``session``, and end the last file.

    ``write`` runs in a thread unless the body fits in memory, and must not keep a reference to its argument.

    Raises:
        HTTPException: The body is too large or truncated, or the client has stopped sending it.
    """
    content_length = int(request.headers.get("content-length", -1))
    try:
        if content_length >= 0 and session.fits_in_memory(content_length):
            async for chunk in _read_chunks(request):
                write(chunk)
            session.end_file()
            return
        if content_length >= 0:
            await _receive_directly(request, content_length, write)
        else:
            await _receive_chunked(request, session, write)
    except TimeoutError:
        detail = f"No byte of the body arrived for {READ_TIMEOUT_S} s."
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    except ConnectionError:
        raise HTTPException(400, "The client disconnected during the upload.") from None
    if not session.inputs or session.inputs[-1].blob is None:  # ``write`` ends a stream's batch itself.
        await asyncio.to_thread(session.end_file)


def check_upload_size(session: UploadSession, size: int) -> None:
    """Respond with 413 if an upload of ``size`` bytes could not be accepted even by an empty service."""
    if size > (limit := session.get_max_bytes()):
        raise HTTPException(413, f"An upload can have at most {limit} bytes. Split it, or use source=URL.")


async def _receive_directly(request: Request, content_length: int, write: Callable[[Bytes], None]) -> None:
    first_chunk, has_more = await _read_chunk(request)  # This responds to `Expect: 100-continue`.
    unwritten_chunks = [first_chunk]

    def write_in_order(chunk: Bytes) -> None:
        if unwritten_chunks:
            write(unwritten_chunks.pop())
        write(chunk)

    if has_more:
        await get_direct_transfer(request.scope).receive_body(content_length, write_in_order, READ_TIMEOUT_S)
    else:
        await asyncio.to_thread(write, first_chunk)


async def _receive_chunked(request: Request, session: UploadSession, write: Callable[[Bytes], None]) -> None:
    """A thread writes one batch while the next arrives."""

    def write_batch(chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            write(chunk)

    batch: list[bytes] = []
    received_bytes = submitted_bytes = 0
    pending_write = None
    try:
        async for chunk in _read_chunks(request):
            received_bytes += len(chunk)
            check_upload_size(session, received_bytes)
            batch.append(chunk)
            if received_bytes >= submitted_bytes + BATCH_BYTES:
                if pending_write:
                    await pending_write
                pending_write = asyncio.get_running_loop().run_in_executor(None, write_batch, batch)
                batch, submitted_bytes = [], received_bytes
    finally:
        if pending_write:
            await pending_write
    await asyncio.to_thread(write_batch, batch)


async def _read_chunks(request: Request) -> AsyncIterator[bytes]:
    has_more = True
    while has_more:
        chunk, has_more = await _read_chunk(request)
        yield chunk


async def _read_chunk(request: Request) -> tuple[bytes, bool]:
    """Return the next bytes of the body, and whether more follow."""
    async with asyncio.timeout(READ_TIMEOUT_S):
        message = await request.receive()
    if message["type"] == "http.disconnect":
        raise ConnectionError
    return message.get("body", b""), message.get("more_body", False)
