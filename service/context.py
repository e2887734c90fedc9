"""The state that the routes of one API process share."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Annotated, Any, NoReturn

from fastapi import HTTPException, Path, Query, Request

from hitmill.schemas.deployment import Deployment
from hitmill.schemas.jobs import LIVE_STATES, MAX_WAIT_S
from hitmill.store.capacity import UploadCapacity
from hitmill.store.jobs import Store, is_job_id
from hitmill.store.notifications import CompletionEvent, CompletionListener
from hitmill.store.records import TaskRecord, parse_record

POLL_INTERVAL_S = 1

JobId = Annotated[str, Path(description="The job's id.")]
Wait = Annotated[
    float,
    Query(ge=0, description=f"Wait up to this many seconds for the job to finish (at most {MAX_WAIT_S})."),
]


class Context:
    """Most methods of ``store`` block: call them in a thread, or from a synchronous route."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.store = Store(deployment)
        self.capacity = UploadCapacity(self.store)
        self.completions = CompletionListener(self.store.connection.url)
        self.is_stopping = False
        self._background_tasks: set[asyncio.Task[None]] = set()
        self.recent_streams: dict[str, TaskRecord] = {}
        """The record after a stream's latest batch. It saves the next batch a round trip to Redis."""

    def start_background_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run ``coroutine`` to its end, even if its request ends first."""
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    async def get_job(self, job_id: str, wait_s: float = 0, *, with_outputs: bool = False) -> TaskRecord:
        """The same as ``get_task``, for an id that a client sent."""
        if not is_job_id(job_id):
            raise_job_not_found(job_id)
        return await self.get_task(job_id, wait_s, with_outputs=with_outputs)

    async def wait_for_job(
        self, job_id: str, wait_s: float, is_ready: Callable[[TaskRecord], bool]
    ) -> TaskRecord:
        """The same as ``get_job``, but also return once ``is_ready`` is true of the live job's record."""
        with self.completions.subscribe(job_id) as completion:
            job = await self.get_job(job_id)
            return await self.wait_for_task(job, wait_s, completion, with_outputs=False, is_ready=is_ready)

    async def get_task(self, task_id: str, wait_s: float, *, with_outputs: bool = False) -> TaskRecord:
        """Return a task's record once it has finished, or after ``wait_s``.

        With ``with_outputs``, small outputs are in the record's ``blobs``.

        Raises:
            HTTPException: 404, if the task does not exist.
        """
        with self.completions.subscribe(task_id) as completion:
            task = await self._read_task(task_id, with_outputs)
            return await self.wait_for_task(task, wait_s, completion, with_outputs=with_outputs)

    async def wait_for_task(
        self,
        task: TaskRecord,
        wait_s: float,
        completion: CompletionEvent,
        *,
        with_outputs: bool,
        is_ready: Callable[[TaskRecord], bool] = lambda _: False,
    ) -> TaskRecord:
        """The same as ``get_task``, if ``completion`` was subscribed before ``task`` was read."""
        get_time = asyncio.get_running_loop().time
        deadline = get_time() + min(wait_s, MAX_WAIT_S)
        while (
            task.state in LIVE_STATES and get_time() < deadline and not (self.is_stopping or is_ready(task))
        ):
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(deadline, get_time() + POLL_INTERVAL_S)):
                    await completion.wait()
            completion.clear()  # A failed follow-up can be queued again.
            task = parse_record(completion.fields) or await self._read_task(task.id, with_outputs)
        return task

    async def _read_task(self, task_id: str, with_outputs: bool) -> TaskRecord:
        task = await self.store.get_task_async(task_id, with_outputs=with_outputs)
        return task or raise_job_not_found(task_id)


def get_context(request: Request) -> Context:
    """Return the context of the application that handles ``request``."""
    context: Context = request.app.state.context
    return context


def raise_job_not_found(job_id: str) -> NoReturn:
    """Respond with 404."""
    raise HTTPException(404, f"There is no job {job_id!r:.40}. It may have expired or been deleted.")


def require_success(job: TaskRecord) -> None:
    """Respond with 409 unless ``job`` has succeeded."""
    if job.state in LIVE_STATES:
        raise HTTPException(409, f"The job is still {job.state}. Repeat the request with wait=SECONDS.")
    if job.state != "succeeded":
        raise HTTPException(409, f"The job has no result: {job.error or 'it was cancelled.'}")
