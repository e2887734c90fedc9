"""Encodes inputs as a request body, and settings as a query."""

import io
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hitmill.client.http import Body
from hitmill.readers import read_table
from hitmill.readers.files import expand_user
from hitmill.readers.geometry import ACTS_HEADER, expand_single_row
from hitmill.schemas.errors import InputError

CHUNK_BYTES = 2**20
_WRITE_OPTIONS = pa.ipc.IpcWriteOptions()
WORKER_OPTIONS = ("device", "threads")
REQUEST_PARAMETERS = ("filename", "name", "source", "tag", "wait")
"""The service does not read these as settings, so it would not reject them."""


@dataclass(frozen=True)
class FormFile:
    """A file to upload: a path, or buffers in memory. The service detects the format."""

    field: str
    name: str
    size: int
    content: Path | list[memoryview]

    def read_chunks(self) -> Iterator[bytes | memoryview]:
        """Yield exactly ``size`` bytes, or raise ``InputError``."""
        if not isinstance(self.content, Path):
            yield from self.content
            return
        remaining_bytes = self.size
        try:
            with self.content.open("rb") as file:
                while remaining_bytes and (chunk := file.read(min(remaining_bytes, CHUNK_BYTES))):
                    remaining_bytes -= len(chunk)
                    yield chunk
        except OSError as error:
            raise InputError(f"{self.content}: {error.strerror}") from None
        if remaining_bytes:
            raise InputError(f"{self.content}: the file was truncated during the upload")


def create_form_files(field: str, source: Any, *, allows_image: bool) -> list[FormFile]:
    """Encode one input.

    Args:
        field: The form field, such as ``hits`` or ``mask``.
        source: Paths are sent unchanged, and a table as an Arrow stream.
        allows_image: Send an array as ``.npy``, and a mapping of arrays or paths as one field ``FIELD.KEY``
            each.

    Raises:
        InputError: A file cannot be read, or ``source`` is no table.
    """
    if _is_path(source):
        return [_open_file(field, expand_user(source))]
    if isinstance(source, list | tuple) and source and _is_path(source[0]):
        return [file for path in source for file in create_form_files(field, path, allows_image=False)]
    if allows_image and _is_image(source):
        np.save(stream := io.BytesIO(), source, allow_pickle=False)
        return [FormFile(field, field, stream.tell(), [stream.getbuffer()])]
    if allows_image and isinstance(source, Mapping) and ACTS_HEADER in source:
        data = encode_settings({field: source})[field].encode()
        return [FormFile(field, f"{field}.json", len(data), [memoryview(data)])]
    if allows_image and _is_image_mapping(source):
        return [
            file
            for key in source
            for file in create_form_files(f"{field}.{key}", source[key], allows_image=True)
        ]
    chunks = _encode_arrow_stream(read_table(expand_single_row(source) if allows_image else source))
    return [FormFile(field, field, sum(map(len, chunks)), chunks)]


def create_plain_body(file: FormFile) -> Body:
    """Return a body that is the content of ``file``."""
    return Body("application/octet-stream", file.size, file.read_chunks)


def create_form_body(files: list[FormFile]) -> Body:
    """Return a multipart body. It is streamed, whereas urllib3's encoder holds every file in memory."""
    boundary = secrets.token_hex(16)
    headers = [
        f'--{boundary}\r\nContent-Disposition: form-data; name="{_sanitize_name(file.field)}"; '
        f'filename="{file.name}"\r\nContent-Type: application/octet-stream\r\n\r\n'.encode()
        for file in files
    ]
    footer = f"--{boundary}--\r\n".encode()

    def read_chunks() -> Iterator[bytes | memoryview]:
        for header, file in zip(headers, files, strict=True):
            yield header
            yield from file.read_chunks()
            yield b"\r\n"
        yield footer

    size = sum(map(len, headers)) + sum(file.size + 2 for file in files) + len(footer)
    return Body(f"multipart/form-data; boundary={boundary}", size, read_chunks)


def encode_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return ``settings`` as query parameters: text unchanged, and other values as JSON.

    Raises:
        InputError: A name is no setting of a job, or a value has no JSON form.
    """

    def convert_scalar(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise InputError(f"A {type(value).__name__} cannot be sent as a setting.")

    for name in settings:
        if name in WORKER_OPTIONS:
            raise InputError(f"{name} is an option of each worker (hitmill worker --{name}). Omit it.")
        if name in REQUEST_PARAMETERS:
            raise InputError(f"There is no setting {name!r}.")
    return {
        name: value if isinstance(value, str) else json.dumps(value, default=convert_scalar)
        for name, value in settings.items()
    }


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_image(source: Any) -> bool:
    return isinstance(source, np.ndarray) and source.ndim >= 2 and source.dtype.kind in "biuf"


def _is_image_mapping(source: Any) -> bool:
    items = source.items() if isinstance(source, Mapping) else ()
    return bool(items) and all(
        isinstance(key, Integral) or _is_path(value) or _is_image(value) for key, value in items
    )


def _sanitize_name(name: str) -> str:
    return "".join(letter if letter.isprintable() and letter not in '"\\' else "_" for letter in name)


def _open_file(field: str, path: Path) -> FormFile:
    name = _sanitize_name(path.name)
    try:
        if path.is_file():
            return FormFile(field, name, path.stat().st_size, path)
        data = path.read_bytes()  # A retry could not read a pipe again.
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return FormFile(field, name, len(data), [memoryview(data)])


class _BufferCollector:
    """A file that keeps references to large buffers, and concatenates the small ones between them."""

    closed = False

    def __init__(self) -> None:
        self.chunks: list[Any] = [bytearray()]

    def write(self, data: Any) -> None:
        if len(data) < CHUNK_BYTES // 16:
            self.chunks[-1] += data
        else:
            self.chunks += [data, bytearray()]


def _encode_arrow_stream(table: pa.Table) -> list[memoryview]:
    if table.get_total_buffer_size() < CHUNK_BYTES // 16:
        with pa.ipc.new_stream(
            sink := pa.BufferOutputStream(), table.schema, options=_WRITE_OPTIONS
        ) as writer:
            writer.write_table(table)
        return [memoryview(sink.getvalue()).cast("B")]
    collector = _BufferCollector()
    with pa.ipc.new_stream(pa.PythonFile(collector, "w"), table.schema, options=_WRITE_OPTIONS) as writer:
        writer.write_table(table)
    return [memoryview(chunk).cast("B") for chunk in collector.chunks if len(chunk)]
