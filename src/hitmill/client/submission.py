"""The POST that creates a job."""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from hitmill.client.bodies import create_form_body, create_form_files, create_plain_body, encode_settings
from hitmill.client.http import Body, Transport
from hitmill.schemas.jobs import RESULT_MEDIA_TYPE, Job
from hitmill.schemas.settings import TABLE_SETTINGS

WAIT_BYTES_PER_S, MAX_EXTRA_WAIT_S = 10**9, 1
"""A larger upload waits longer, by about the time that the service needs to flush it before giving an id."""


@dataclass(frozen=True)
class Submission:
    """The content of a request for a job."""

    path: str
    inputs: Mapping[str, Any]
    """The form fields besides the table settings."""
    settings: Mapping[str, Any]
    name: str | None = None
    tags: Iterable[str] | str = ()
    idempotency_key: str | None = None
    parameters: Mapping[str, str] = field(default_factory=dict)
    """Further query parameters."""

    def post(self, transport: Transport, wait_s: float = 0) -> tuple[Job, pa.Buffer]:
        """Send the request, and return the job's status and, if it ended within ``wait_s``, its tables."""
        tables = {name: self.settings[name] for name in TABLE_SETTINGS if self.settings.get(name) is not None}
        scalars = {name: value for name, value in self.settings.items() if name not in tables}
        query: dict[str, Any] = {**encode_settings(scalars), **self.parameters}
        files = []
        for name, source in {**self.inputs, **tables}.items():
            allows_image = name in tables or self.settings.get("format") is not None
            files += create_form_files(name, source, allows_image=allows_image)
        body: Body | None
        if [file.field for file in files] == ["hits"]:
            body, query["filename"] = create_plain_body(files[0]), files[0].name
        else:
            body = create_form_body(files) if files else None
        if self.name is not None:
            query["name"] = self.name
        query["tag"] = list_tags(self.tags)
        headers = {"Idempotency-Key": self.idempotency_key or secrets.token_hex(16)}
        if wait_s:
            extra_wait_s = min((body.size if body else 0) / WAIT_BYTES_PER_S, MAX_EXTRA_WAIT_S)
            query["wait"], headers["Accept"] = round(wait_s + extra_wait_s, 2), RESULT_MEDIA_TYPE
        return parse_result(transport.request("POST", self.path, query, body, headers))


def list_tags(tags: Iterable[str] | str | None) -> list[str]:
    """Return ``tags`` as a list. A string is one tag."""
    return [tags] if isinstance(tags, str) else list(tags or ())


def parse_result(data: pa.Buffer) -> tuple[Job, pa.Buffer]:
    """Split a response into the job's status, which is its first line, and the Arrow streams after it."""
    newline = re.search(b"\n", memoryview(data))
    end = newline.end() if newline else data.size
    return Job.model_validate_json(data[:end].to_pybytes()), pa.py_buffer(memoryview(data)[end:])
