"""The handle of a job that the service has accepted."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any, cast
from urllib.parse import quote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hitmill.client.bodies import encode_settings
from hitmill.client.http import Transport
from hitmill.client.submission import Submission, parse_result
from hitmill.images.files import Image, decode_npy_image
from hitmill.readers import read
from hitmill.result import Outcome, Result, Tracks
from hitmill.schemas.columns import ColumnMappingError
from hitmill.schemas.errors import InputError, ServiceError
from hitmill.schemas.images import parse_image_settings
from hitmill.schemas.jobs import Job

POLL_S = 30
PROGRESS_POLL_S = 0.25
_READ_OPTIONS = pa.ipc.IpcReadOptions()
_OUTCOME_NAMES = [field.name for field in fields(Outcome)]


class RemoteJob[ResultT: Result | Tracks]:
    """A job on the service. It runs whether or not this object exists.

    Each method sends a request, and raises ``ServiceError`` if the service cannot be reached or no longer has
    the job.
    """

    def __init__(
        self,
        transport: Transport,
        id: str,
        hits: Any = None,
        settings: Mapping[str, Any] | None = None,
        final_response: tuple[Job, pa.Buffer] | None = None,
    ) -> None:
        self.id = id
        self._transport, self._path = transport, f"/v1/jobs/{quote(id, safe='')}"
        self._hits, self._settings, self._final_response = hits, settings or {}, final_response

    def __repr__(self) -> str:
        return f"<job {self.id} at {self._transport.url}>"

    def status(self) -> Job:
        """Return the job's record."""
        return self._request_job("GET")

    def wait(self, timeout_s: float | None = None) -> Job:
        """Return the job's record once it has succeeded, failed or been cancelled.

        Raises:
            TimeoutError: The job has not ended after ``timeout_s``. It keeps running.
        """
        jobs = (self._request_job("GET", wait=wait_s) for wait_s in self._split_timeout(timeout_s, POLL_S))
        return next(job for job in jobs if job.ended)

    def result(
        self, timeout_s: float | None = None, progress: Callable[[float], None] | None = None
    ) -> ResultT:
        """Wait for the job, and return what the library call would have returned.

        Args:
            timeout_s: The longest wait. By default there is no limit.
            progress: Called with the completed fraction, about four times a second.

        Raises:
            InputError: The input or the settings cannot be used.
            ServiceError: The job failed for another reason, or was cancelled.
            TimeoutError: The job has not ended after ``timeout_s``. It keeps running.
        """
        for wait_s in self._split_timeout(timeout_s, PROGRESS_POLL_S if progress else POLL_S):
            job, data = self._final_response or parse_result(
                self._transport.request("GET", f"{self._path}/result", {"wait": wait_s})
            )
            self._final_response = None  # Decoding changes it.
            if progress:
                progress(job.progress)
            if job.ended:
                break
        return cast(ResultT, _decode_result(job, data, self._load_hits))

    def fetch_image(self, timeout_s: float | None = None, **bins: Any) -> Image:
        """Wait for the job, and return its image. A worker builds it, so the clusters are not downloaded.

        Args:
            timeout_s: The longest wait, for the job and for the image each. By default there is no limit.
            bins: ``super_resolution``, ``tof_bins``, ``module`` and ``frame``, as for ``Result.image``.

        Returns:
            The ``counts``, with the ``tof`` edges, the spectrum and the number of clusters outside the bins.

        Raises:
            InputError: The input, the settings or ``bins`` cannot be used, or the image exceeds 2^27 cells.
            ServiceError: The job failed for another reason, or was cancelled.
            TimeoutError: The wait has exceeded ``timeout_s``.
        """
        parse_image_settings(bins)
        query = encode_settings({name: value for name, value in bins.items() if value is not None})
        if self.wait(timeout_s).state != "succeeded":
            self.result()  # It raises the job's error.
        responses = (
            self._transport.request("GET", f"{self._path}/image", {**query, "format": "npy", "wait": wait_s})
            for wait_s in self._split_timeout(timeout_s, POLL_S)
        )
        data = next(data for data in responses if data[0] != ord("{"))  # JSON is the status of a 202.
        return decode_npy_image(pa.BufferReader(data))

    def rerun(
        self,
        *,
        name: str | None = None,
        tags: Iterable[str] = (),
        labels: bool | None = None,
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> "RemoteJob[ResultT]":
        """Start a new job on this job's stored input, which is not uploaded again.

        Args:
            name: The new job's name. By default this job's.
            tags: The new job's tags. By default this job's.
            labels: As for ``Client.submit``. By default as in this job.
            idempotency_key: As for ``Client.submit``.
            settings: The settings that change. None resets one to its default.

        Returns:
            The new job, at once.

        Raises:
            InputError: The settings cannot be used.
        """
        changed = {key: value for key, value in settings.items() if value is not None}
        parameters = dict.fromkeys(settings.keys() - changed.keys(), "")
        if labels is not None:
            parameters["labels"] = "true" if labels else "false"
        submission = Submission(f"{self._path}/rerun", {}, changed, name, tags, idempotency_key, parameters)
        job, _ = submission.post(self._transport)
        unchanged = {key: value for key, value in self._settings.items() if key not in settings}
        return RemoteJob(self._transport, job.id, self._hits, unchanged | changed)

    def cancel(self) -> Job:
        """Stop the job unless it has ended, and return its record."""
        return self._request_job("DELETE", cancel_only="true")

    def delete(self) -> None:
        """Stop the job unless it has ended, and delete it with its input and result."""
        self.cancel()
        self._request_job("DELETE")

    def _request_job(self, method: str, **query: object) -> Job:
        return Job.model_validate_json(self._transport.request(method, self._path, query).to_pybytes())

    def _split_timeout(self, timeout_s: float | None, max_wait_s: float) -> Iterator[float]:
        """Yield the duration of each long poll, and raise ``TimeoutError`` after ``timeout_s``."""
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while True:
            yield round(max(0, min(max_wait_s, deadline - time.monotonic())), 3)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"job {self.id} has not ended after {timeout_s} s")

    def _load_hits(self) -> pa.Table:
        if self._hits is None:
            raise InputError(f"this needs the hits of job {self.id}, which this client did not upload")
        return read(self._hits, **self._settings)


def _decode_result(job: Job, data: pa.Buffer, load_hits: Callable[[], pa.Table]) -> Result | Tracks:
    if job.column_mapping:
        raise ColumnMappingError(job.column_mapping)
    if job.error_kind == "input":
        raise InputError(job.error)
    if job.counters is None:
        raise ServiceError(f"job {job.id} {f'failed: {job.error}' if job.error else 'was cancelled'}")
    streams = pa.BufferReader(data)
    tables = {name: pa.ipc.open_stream(streams, options=_READ_OPTIONS).read_all() for name in job.tables}
    outcome = {name: getattr(job, name) for name in _OUTCOME_NAMES}
    if "tracks" in tables:
        return Tracks(tracks=tables["tracks"], **outcome)
    labels = _compact_labels(tables["labels"]["cluster"], data) if "labels" in tables else None
    return Result(
        clusters=tables["clusters"], labels=labels, peaks=tables.get("peaks"), load_hits=load_hits, **outcome
    )


def _compact_labels(column: pa.ChunkedArray, response: pa.Buffer) -> NDArray[Any]:
    """Return ``column`` as one writable array in ``response``, whose Arrow stream this overwrites.

    Moving the chunks together in place avoids the page faults of a new array.
    """
    dtype = np.dtype(f"i{column.type.byte_width}")
    spans = [
        (chunk.buffers()[1].address - response.address, len(chunk)) for chunk in column.chunks if len(chunk)
    ]
    if not spans:
        return np.empty(0, dtype)
    labels = np.frombuffer(response, dtype, len(column), spans[0][0])
    stop = spans[0][1]
    for offset, length in spans[1:]:
        labels[stop : stop + length] = np.frombuffer(response, dtype, length, offset)
        stop += length
    return labels
