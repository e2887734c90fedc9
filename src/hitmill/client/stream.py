"""The handle of a stream on the service."""

import os
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa

from hitmill.client.bodies import FormFile, create_form_files, create_plain_body
from hitmill.client.http import Body, Transport
from hitmill.client.job import POLL_S, RemoteJob
from hitmill.result import Result
from hitmill.schemas.errors import InputError, ServiceError
from hitmill.schemas.formats import get_format_by_path
from hitmill.schemas.jobs import Job


class RemoteStream(RemoteJob[Result]):
    """A job that takes its hits in batches. Threads may share it.

    Leaving its ``with`` block closes the stream. After an exception it stays open, so that a program can
    continue it with ``Client.stream``, until its ``idle_timeout_s`` has passed.
    """

    def __init__(self, transport: Transport, id: str, batch_count: int = 0) -> None:
        super().__init__(transport, id)
        self.batch_count = batch_count
        """One more than the highest batch number that this handle has used."""
        self._stream_path = self._path.replace("/v1/jobs/", "/v1/streams/", 1)
        self._lock = threading.Lock()

    def send(self, batch: Any, number: int | None = None) -> None:
        """Upload a batch, and return once the service has stored it.

        Args:
            batch: A table, a path, or the next bytes of a raw run, cut anywhere.
            number: The batch's position in the run, from 0. By default ``batch_count``. After a
                ``ServiceError``, pass the number to send that batch again.

        Raises:
            InputError: The batch cannot be read or is too large, or an earlier one has failed the stream.
            ServiceError: The stream has ended, or has other bytes under ``number``.
        """
        if isinstance(batch, bytes | bytearray | memoryview | pa.Buffer):
            data = memoryview(pa.py_buffer(batch)).cast("B")
            files = [FormFile("hits", "batch", len(data), [data])]
        elif len(files := create_form_files("hits", batch, allows_image=False)) > 1:
            raise InputError("A batch is one file. Send each file of the list separately.")
        body = create_plain_body(files[0])
        if isinstance(batch, str | os.PathLike) and (file_format := get_format_by_path(os.fspath(batch))):
            body = replace(body, content_type=file_format.media_types[0])
        with self._lock:
            number = self.batch_count if number is None else number
            self.batch_count = max(self.batch_count, number + 1)
        self._request("PUT", f"{self._stream_path}/batches/{number}", None, body)

    def close(self, batch_count: int | None = None) -> Job:
        """State that the run has ``batch_count`` batches, by default those of this handle. It does not wait.

        Returns:
            The job's record. Its ``stream.missing_batch`` is the first batch that has yet to arrive.

        Raises:
            InputError, ServiceError: As for ``send``.
        """
        query = {"batch_count": self.batch_count if batch_count is None else batch_count}
        return Job.model_validate_json(
            self._request("POST", f"{self._stream_path}/close", query).to_pybytes()
        )

    def fetch_clusters(self, offset: int = 0, wait_s: float = 0) -> pa.Table:
        """Return the next closed clusters from the row ``offset`` on. It waits up to ``wait_s`` for one.

        Raises:
            InputError, ServiceError: The stream has failed or been cancelled before that row.
        """
        data = self._request("GET", f"{self._path}/clusters", {"offset": offset, "wait": min(wait_s, POLL_S)})
        return pa.ipc.open_stream(data).read_all()

    def iterate_clusters(self, offset: int = 0) -> Iterator[pa.Table]:
        """Yield the clusters from the row ``offset`` on as they close, until the stream has succeeded.

        Raises:
            InputError, ServiceError: As for ``fetch_clusters``.
        """
        while True:
            if len(table := self.fetch_clusters(offset, POLL_S)):
                offset += len(table)
                yield table
            elif (counters := self.status().counters) and offset >= counters.clusters:
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()

    def _request(
        self, method: str, path: str, query: dict[str, Any] | None, body: Body | None = None
    ) -> pa.Buffer:
        try:
            return self._transport.request(method, path, query, body)
        except ServiceError as error:
            if "409" in str(error) and self.status().error_kind == "input":
                self.result()  # It raises the job's own error.
            raise
