"""The Python client of the service."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from hitmill.client.http import Transport
from hitmill.client.job import RemoteJob
from hitmill.client.stream import RemoteStream
from hitmill.client.submission import Submission, list_tags
from hitmill.result import Result, Tracks
from hitmill.schemas.errors import InputError, ServiceError
from hitmill.schemas.jobs import JobPage, State, Worker

__all__ = ["Client", "RemoteJob", "RemoteStream"]

FIRST_WAIT_S = 0.25
"""A job that ends within this time takes one request. Until then it has no id, and cannot be cancelled."""


class Client:
    """Runs jobs on a hitmill service. Threads may share a client.

    Every method raises ``ServiceError`` if the service cannot be reached or rejects the token.

    Args:
        url: The service's address. A user name and password in it are neither sent nor shown.
        token: The API token. By default ``HITMILL_API_TOKEN``.
        retry_s: How long a request is retried while the service is full or unavailable. A retry never
            creates a second job.

    Raises:
        InputError: ``url`` or ``token`` is malformed.
    """

    def __init__(self, url: str = "http://127.0.0.1:8000", token: str | None = None, *, retry_s: float = 60):
        self._transport = Transport(url, (token or os.environ.get("HITMILL_API_TOKEN", "")).strip(), retry_s)

    def cluster(
        self,
        hits: Any = None,
        *,
        source: str | None = None,
        labels: bool = True,
        name: str | None = None,
        tags: Iterable[str] = (),
        progress: Callable[[float], None] | None = None,
        **settings: Any,
    ) -> Result:
        """Submit a job, wait for it, and return what ``hitmill.cluster`` would return.

        The arguments are those of ``submit``, and ``progress`` and the errors those of ``RemoteJob.result``.
        Ctrl-C, or an exception from ``progress``, cancels the job.
        """
        submission = _create_cluster_submission(hits, source, labels, settings)
        job: RemoteJob[Result] = self._post(replace(submission, name=name, tags=tags), FIRST_WAIT_S)
        return _wait_for_result(job, progress)

    def resolve(
        self, segments: Any, links: Any, *, name: str | None = None, tags: Iterable[str] = (), **settings: Any
    ) -> Tracks:
        """Submit a resolve job, wait for it, and return what ``hitmill.resolve`` would return.

        The arguments are those of ``submit_resolve``, and the errors those of ``RemoteJob.result``.
        """
        submission = Submission(
            "/v1/jobs/resolve", {"segments": segments, "links": links}, settings, name, tags
        )
        job: RemoteJob[Tracks] = self._post(submission, FIRST_WAIT_S)
        return _wait_for_result(job, None)

    def submit(
        self,
        hits: Any = None,
        *,
        source: str | None = None,
        labels: bool = True,
        name: str | None = None,
        tags: Iterable[str] = (),
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> RemoteJob[Result]:
        """Submit a clustering job without waiting for it.

        Args:
            hits: Anything that ``hitmill.cluster`` takes.
            source: In place of ``hits``, a path or S3 URL that the workers read.
            labels: With False no labels are stored or sent, and ``result.labels`` is None.
            name: The job's name. By default the name of the first file.
            tags: Texts by which ``jobs`` can select the job.
            idempotency_key: A repeated key returns the job of its first use.
            settings: ``detector`` and that detector's settings.

        Returns:
            The job, once the service has stored it.

        Raises:
            InputError: The input cannot be read or is too large, or the settings cannot be used.
        """
        submission = _create_cluster_submission(hits, source, labels, settings)
        return self._post(replace(submission, name=name, tags=tags, idempotency_key=idempotency_key))

    def submit_resolve(
        self,
        segments: Any,
        links: Any,
        *,
        name: str | None = None,
        tags: Iterable[str] = (),
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> RemoteJob[Tracks]:
        """Submit the inputs and settings of ``hitmill.resolve`` as a job. The rest is as for ``submit``."""
        inputs = {"segments": segments, "links": links}
        return self._post(Submission("/v1/jobs/resolve", inputs, settings, name, tags, idempotency_key))

    def open_stream(
        self,
        *,
        name: str | None = None,
        tags: Iterable[str] = (),
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> RemoteStream:
        """Open a job that takes one run in batches. Its result is that of the whole run, without labels.

        Args:
            name, tags, idempotency_key: As for ``submit``.
            settings: As for ``hitmill.cluster_stream``, and ``idle_timeout_s``.

        Raises:
            InputError: The settings cannot be used.
        """
        job, _ = Submission("/v1/streams", {}, settings, name, tags, idempotency_key).post(self._transport)
        return RemoteStream(self._transport, job.id)

    def stream(self, id: str) -> RemoteStream:
        """Return the handle of the stream ``id``. Its next batch is the lowest one that the service lacks.

        Raises:
            InputError: The job is no stream.
        """
        if (status := self.job(id).status().stream) is None:
            raise InputError(f"Job {id} is no stream.")
        return RemoteStream(self._transport, id, status.received_count)

    def job(self, id: str) -> RemoteJob[Any]:
        """Return the handle of the job ``id``, which any program may have submitted. It sends no request."""
        return RemoteJob(self._transport, id)

    def jobs(
        self,
        state: State | None = None,
        name: str | None = None,
        tag: Iterable[str] | str | None = None,
        *,
        complete: bool | None = None,
        before: int | None = None,
        limit: int = 50,
    ) -> JobPage:
        """Return a page of the jobs that match every filter, the newest first.

        Args:
            state: Only jobs in this state.
            name: Only jobs with exactly this name.
            tag: Only jobs that have this tag, or all of these tags.
            complete: Only succeeded jobs without (True) or with (False) an overflow.
            before: The ``next`` of the previous page.
            limit: The most jobs on the page.

        Raises:
            InputError: A value is out of range.
        """
        filters = {"state": state, "name": name, "complete": complete, "before": before, "limit": limit}
        query = {key: value for key, value in filters.items() if value is not None}
        return JobPage.model_validate(self._get_json("/v1/jobs", query | {"tag": list_tags(tag)}))

    def workers(self) -> list[Worker]:
        """Return the live workers."""
        return [Worker.model_validate(worker) for worker in self._get_json("/v1/workers")]

    def close(self) -> None:
        """Close the idle connections. The client and its jobs stay usable."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post(self, submission: Submission, wait_s: float = 0) -> RemoteJob[Any]:
        job, tables = submission.post(self._transport, wait_s)
        response = (job, tables) if wait_s and job.ended else None
        return RemoteJob(
            self._transport, job.id, submission.inputs.get("hits"), submission.settings, response
        )

    def _get_json(self, path: str, query: dict[str, Any] | None = None) -> Any:
        return json.loads(self._transport.request("GET", path, query).to_pybytes())


def _create_cluster_submission(
    hits: Any, source: str | None, labels: bool, settings: dict[str, Any]
) -> Submission:
    if (hits is None) == (source is None):
        raise InputError("Pass either hits or source.")
    parameters = {} if labels else {"labels": "false"}
    if source is not None:
        return Submission("/v1/jobs", {}, settings, parameters=parameters | {"source": source})
    return Submission("/v1/jobs", {"hits": hits}, settings, parameters=parameters)


def _wait_for_result[ResultT: Result | Tracks](
    job: RemoteJob[ResultT], progress: Callable[[float], None] | None
) -> ResultT:
    try:
        return job.result(progress=progress)
    except ServiceError:
        raise
    except BaseException:  # After Ctrl-C or an exception from progress, nobody will fetch the result.
        with suppress(ServiceError):
            job.cancel()
        raise
