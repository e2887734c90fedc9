"""The life cycle of a task on a worker: claim, then commit, fail or release. Also the reaper."""

import json
import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

from hitmill.schemas.columns import ColumnMappingDetails
from hitmill.schemas.jobs import ErrorKind, QueueName
from hitmill.store.blobs import encode_small_fields
from hitmill.store.jobs import RunningTask, Store
from hitmill.store.records import JobSplit, TaskOutcome, TaskRecord, get_job_id, parse_record, sum_file_bytes

TOTALLED_COUNTERS = ("hits_in", "clusters", "peak_overflow", "cluster_overflow")
MAX_ERROR_LENGTH = 4000
CLAIM_TIMEOUT_S = 1
"""A message that a worker has popped counts as lost if no claim follows within this time."""

log = logging.getLogger(__name__)


class Leases:
    """The leases of a worker, or of its consumer process ``consumer_name``.

    A method that changes a claimed task returns whether the lease was still valid. If not, it does nothing.
    Every method is idempotent, so it can be repeated after a ``RedisUnavailableError``.
    """

    def __init__(self, store: Store, worker_name: str, consumer_name: str | None = None) -> None:
        self._store, self._worker_name, self._consumer_name = store, worker_name, consumer_name

    def claim_task(self, task_id: str, queue: QueueName, claim_id: str) -> TaskRecord | None:
        """Take the lease of the task whose Celery message has arrived.

        Args:
            task_id: The id in the message.
            queue: The queue that delivered the message.
            claim_id: Unique to this delivery. A repeated call with the same value returns the same lease.

        Returns:
            The task, or None if it has been claimed, cancelled or moved to the other queue.
        """
        fields = self._store.run_operation(
            "claim_task",
            id=task_id,
            queue=queue,
            claim_id=claim_id,
            worker=self._worker_name,
            consumer=self._consumer_name,
            lease_s=self._store.deployment.lease_s,
        )
        return parse_record(fields)

    def commit_task(self, task: TaskRecord, outcome: TaskOutcome, small_blobs: Mapping[str, bytes]) -> bool:
        """Store ``outcome`` and ``small_blobs``, finish the task, and add a job's counters to the totals."""
        return self._run_fenced(
            "commit_task",
            task,
            small_blobs=small_blobs,
            outcome=outcome.model_dump_json(exclude_defaults=True),
            totals={
                name: count for name in TOTALLED_COUNTERS if (count := getattr(outcome.counters, name, 0))
            },
            is_complete=(not outcome.counters or outcome.counters.complete) and not task.stream_is_abandoned,
            file_bytes=sum_file_bytes(outcome.outputs.values()),
            small_outputs=encode_small_fields(outcome.outputs.values(), small_blobs),
        )

    def split_job(self, job: TaskRecord, split: JobSplit, small_blobs: Mapping[str, bytes]) -> bool:
        """Queue a task for each part of ``split``. When all have succeeded, the job is queued again."""
        parts = [json.dumps(arguments) for arguments in split.part_arguments]
        return self._run_fenced("split_job", job, small_blobs=small_blobs, parts=parts)

    def fail_task(
        self,
        task: TaskRecord,
        message: str,
        kind: ErrorKind,
        column_mapping: ColumnMappingDetails | None = None,
    ) -> bool:
        """Finish the task as failed, with the job's ``error``, ``error_kind`` and ``column_mapping``."""
        return self._run_fenced(
            "fail_task",
            task,
            message=_sanitize_message(message),
            kind=kind,
            column_mapping=column_mapping and column_mapping.model_dump_json(),
        )

    def release_task(self, task: TaskRecord, reason: str) -> bool:
        """Requeue the task as a lost attempt. The third such attempt fails it, with ``reason``."""
        return self._run_fenced("release_task", task, reason=_sanitize_message(reason))

    def move_to_large_queue(self, task: TaskRecord | RunningTask) -> bool:
        """Send the task to the back of the large queue. That does not count as an attempt."""
        return self._run_fenced("move_to_large_queue", task)

    def recover_tasks(self, *, has_crashed: bool) -> None:
        """Requeue what the previous process of this consumer held, as lost if it ``has_crashed``."""
        task_ids = self._store.run_operation(
            "recover_tasks", worker=self._worker_name, consumer=self._consumer_name, has_crashed=has_crashed
        )
        _log_lost_tasks(task_ids)

    def unregister_worker(self) -> None:
        """Remove this worker from the live workers and requeue its tasks, which do not count as lost."""
        self._store.run_operation("unregister_worker", worker=self._worker_name)

    def _run_fenced(self, operation: str, task: TaskRecord | RunningTask, **arguments: Any) -> bool:
        return bool(self._store.run_operation(operation, id=task.id, lease=task.lease, **arguments))


class Reaper:
    """Resends the tasks whose message or worker was lost. Every API process and every worker runs one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_contact_at = self._connected_at = -float("inf")

    def reap_tasks(self) -> None:
        """Run one pass. Call this at least twice a second."""
        # No lease can be renewed while Redis is unavailable, so workers get half a lease to do so afterwards.
        grace_s = self._store.deployment.lease_s / 2
        self._store.ping()
        previous_contact_at, self._last_contact_at = self._last_contact_at, time.monotonic()
        if self._last_contact_at > previous_contact_at + max(grace_s, 1):
            self._connected_at = self._last_contact_at
        expire_leases = self._last_contact_at > self._connected_at + grace_s
        run_operation = self._store.run_operation
        _log_lost_tasks(
            run_operation("reap_tasks", expire_leases=expire_leases, claim_timeout_s=CLAIM_TIMEOUT_S)
        )


def _sanitize_message(message: str) -> str:
    return message[:MAX_ERROR_LENGTH].encode(errors="backslashreplace").decode()


def _log_lost_tasks(task_ids: Iterable[str]) -> None:
    for task_id in task_ids:
        log.warning("worker lost", extra={"action": "reap", "job": get_job_id(task_id), "task": task_id})
