"""Queries and changes of jobs that need no lease."""

import json
import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from hitmill.schemas.deployment import Deployment
from hitmill.schemas.errors import ServiceError
from hitmill.schemas.jobs import JOB_ID_PATTERN, JobPage, JobQuery, Totals, Worker
from hitmill.store.blobs import BlobStore
from hitmill.store.connection import Connection
from hitmill.store.errors import translate_redis_errors
from hitmill.store.records import TaskRecord, parse_record
from hitmill.store.redis_config import PREFIX
from hitmill.store.stream_records import BATCH_BLOB_PREFIX

FOLLOW_UP_RETRY_DELAY_S = 10


class RunningTask(NamedTuple):
    """A worker's attempt at a task."""

    id: str
    lease: int
    progress: float = 0


class Store:
    """The jobs of a deployment. Every method can raise the errors of :mod:`hitmill.store.errors`."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.connection = Connection(deployment.redis_url)
        self.run_operation = self.connection.run_operation
        self.blobs = BlobStore(self.connection, deployment.blob_url)

    def close(self) -> None:
        """Close the connections to Redis."""
        self.connection.close()

    def ping(self) -> None:
        """Raise ``RedisUnavailableError`` unless Redis responds."""
        with translate_redis_errors():
            self.connection.redis.ping()

    def get_memory_info(self) -> dict[str, Any]:
        """Return the section ``memory`` of Redis's ``INFO``."""
        with translate_redis_errors():
            return dict(self.connection.redis.info("memory"))

    def prepare(self) -> None:
        """Check Redis's eviction policy, and migrate the records of earlier releases.

        Raises:
            ServiceError: The eviction policy can delete jobs.
        """
        check_eviction_policy(self.get_memory_info())
        cursor = "+inf"
        while cursor:
            cursor = self.run_operation("migrate", before=cursor)

    def get_task(self, task_id: str) -> TaskRecord | None:
        """Return the record of a task, or None if there is none."""
        return parse_record(self.run_operation("read_task", id=task_id))

    async def get_task_async(self, task_id: str, *, with_outputs: bool = False) -> TaskRecord | None:
        """The same as ``get_task``. With ``with_outputs``, small outputs are in the record's ``blobs``."""
        run_operation = self.connection.run_operation_async
        return parse_record(await run_operation("read_task", id=task_id, with_outputs=with_outputs))

    def list_jobs(self, query: JobQuery) -> JobPage:
        """Return one page of the jobs that match all filters of ``query``, newest first."""
        indexes = [f"tag:{tag}" for tag in query.tag]
        if query.name is not None:
            indexes.append(f"name:{query.name}")
        if query.complete is not None:
            indexes.append(f"complete:{json.dumps(query.complete)}")
        if query.state and not (query.state == "succeeded" and query.complete is not None):
            indexes.append(query.state)
        before = query.before and str(query.before)
        response = self.run_operation("list_jobs", indexes=indexes, before=before, limit=query.limit + 1)
        records = list(response["records"])
        return JobPage(
            jobs=[TaskRecord.model_validate(fields).to_job() for fields in records[: query.limit]],
            total=response["total"],
            next=records[query.limit - 1]["number"] if len(records) > query.limit else None,
        )

    def get_totals(self) -> Totals:
        """Return the service's counters and queue lengths."""
        totals = Totals.model_validate(self.run_operation("get_totals"))
        totals.latency_counts = dict(sorted(totals.latency_counts.items(), key=lambda bin: float(bin[0])))
        return totals

    def list_workers(self) -> list[Worker]:
        """Return the workers whose heartbeat has not expired, sorted by name."""
        workers = [Worker.model_validate_json(info) for info in self.run_operation("list_workers")]
        return sorted(workers, key=lambda worker: worker.name)

    def send_heartbeat(self, worker: Worker, tasks: Sequence[RunningTask]) -> list[int]:
        """Register ``worker`` as live, renew the leases of ``tasks`` and store their progress.

        Returns:
            The indices in ``tasks`` of those that were cancelled or whose lease has expired.
        """
        lost_indices = self.run_operation(
            "send_heartbeat",
            worker=worker.name,
            lease_s=self.deployment.lease_s,
            info=worker.model_dump_json(),
            tasks=[task._asdict() for task in tasks],
        )
        return list(lost_indices)

    def request_follow_up(self, job_id: str, action: str, arguments: Mapping[str, Any]) -> TaskRecord | None:
        """Queue a task on a succeeded job, unless it exists with the same ``arguments``.

        Its outputs last as long as the job. A failed task is queued again by a request that comes
        ``FOLLOW_UP_RETRY_DELAY_S`` or more after its failure.

        Args:
            job_id: The job.
            action: A key of ``hitmill.workers.tasks.FOLLOW_UPS``.
            arguments: JSON values for the action.

        Returns:
            The task, or None if no job with this id has succeeded.
        """
        fields = self.run_operation(
            "request_follow_up",
            id=_get_follow_up_id(job_id, action, arguments),
            job=job_id,
            action=action,
            arguments=json.dumps(arguments),
            retry_after_s=FOLLOW_UP_RETRY_DELAY_S,
        )
        return parse_record(fields)

    def get_follow_up(self, job_id: str, action: str, arguments: Mapping[str, Any]) -> TaskRecord | None:
        """Return the task that ``request_follow_up`` has created for these arguments, or None."""
        return self.get_task(_get_follow_up_id(job_id, action, arguments))

    def cancel_or_delete_job(self, job_id: str, *, cancel_only: bool = False) -> TaskRecord | None:
        """Cancel a live job, or delete a finished one unless ``cancel_only``. Return its last record."""
        if not is_job_id(job_id):
            return None
        fields = self.run_operation("cancel_or_delete_job", id=job_id, cancel_only=cancel_only)
        if fields and fields.get("is_deleted"):
            self.delete_files(job_id)
        return parse_record(fields)

    def delete_expired(self, active_uploads: Mapping[str, int]) -> bool:
        """Delete a batch of expired jobs and aborted uploads. Return whether more jobs have expired.

        Args:
            active_uploads: The bytes received by each upload of this process, by id. These are renewed.
        """
        lease_s = self.deployment.lease_s
        return bool(self.run_operation("delete_expired", uploads=active_uploads, lease_s=lease_s))

    def delete_garbage(self) -> None:
        """Delete the files of deleted jobs and aborted uploads, and the batches of unsuccessful streams."""
        with translate_redis_errors():
            for job_id in self.connection.redis.sscan_iter(PREFIX + "garbage", count=1000):
                self.delete_files(job_id.decode())
            for job_id in self.connection.redis.sscan_iter(PREFIX + "garbage-batches", count=1000):
                self.blobs.delete_by_prefix(job_id.decode(), BATCH_BLOB_PREFIX)
                self.connection.redis.srem(PREFIX + "garbage-batches", job_id)

    def delete_files(self, job_id: str) -> None:
        """Finish the deletion of a job or an upload. After a failure, ``delete_garbage`` repeats it."""
        self.blobs.delete_directory(job_id)
        with translate_redis_errors():
            self.connection.redis.srem(PREFIX + "garbage", job_id)


def check_eviction_policy(memory_info: Mapping[str, Any]) -> None:
    """Raise ``ServiceError`` if Redis can evict hitmill's keys. ``volatile-*`` cannot: they have no TTL."""
    policy = str(memory_info.get("maxmemory_policy", ""))
    if policy.startswith("allkeys"):
        raise ServiceError(
            f"Redis has maxmemory-policy={policy}, which deletes accepted jobs when its memory is full. "
            "Set maxmemory-policy to noeviction."
        )


def _get_follow_up_id(job_id: str, action: str, arguments: Mapping[str, Any]) -> str:
    return f"{job_id}.{action}-{sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()[:16]}"


def is_job_id(task_id: str) -> bool:
    """Return whether ``task_id`` can be a job's. Clients may not address parts or follow-ups."""
    return re.fullmatch(JOB_ID_PATTERN, task_id) is not None
