"""Renews a worker's leases, and stops the tasks that have lost theirs.

This runs in the worker's main process, so no task can block it, even by holding the interpreter lock.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from hitmill.schemas.errors import ServiceError
from hitmill.schemas.jobs import Worker
from hitmill.store.jobs import RunningTask, Store
from hitmill.store.leases import Leases, Reaper
from hitmill.store.records import get_job_id
from hitmill.workers.consumer_process import ConsumerProcess

MAX_INTERVAL_S = 0.25
ABORT_TIMEOUT_S = 0.5
"""A task that has lost its lease has this long to stop by itself. Then its consumer is killed."""

log = logging.getLogger(__name__)


@dataclass
class _Attempt:
    consumer: ConsumerProcess
    number: int
    task: RunningTask
    step_count: int
    run_s: float = 0
    """The running time, without compiling and waiting for the store."""
    aborted_at: float | None = None


class Heartbeat:
    """The periodic work for ``worker`` and its ``consumers``. Call ``tick`` every ``interval_s``."""

    def __init__(self, store: Store, worker: Worker, consumers: Sequence[ConsumerProcess]) -> None:
        self.interval_s = min(MAX_INTERVAL_S, store.deployment.lease_s / 4)
        self._store, self._worker, self._consumers = store, worker, consumers
        self._leases, self._reaper = Leases(store, worker.name), Reaper(store)
        self._attempts: dict[str, _Attempt] = {}
        self._next_heartbeat_at = 0.0
        self._previous_tick_at = time.monotonic()
        self._is_failing = False

    def tick(self) -> None:
        """Enforce the small queue's timeout, send a heartbeat if one is due, and run the reaper."""
        self._update_attempts()
        try:
            self._move_overdue_tasks()
            self._send_heartbeat()
            self._reaper.reap_tasks()
            self._is_failing = False
        except Exception as error:
            if not self._is_failing:
                log_fields = {"action": "beat", "worker": self._worker.name}
                log.warning("%s", error, exc_info=not isinstance(error, ServiceError), extra=log_fields)
            self._is_failing, self._next_heartbeat_at = True, 0
        self._kill_unresponsive_consumers()

    def _update_attempts(self) -> None:
        now, previous_attempts, self._attempts = time.monotonic(), self._attempts, {}
        for consumer in self._consumers:
            if consumer.is_running and (running := consumer.state.get_running_task()):
                attempt = previous_attempts.get(consumer.name)
                if attempt is None or attempt.number != running[0]:
                    attempt = _Attempt(consumer, *running, consumer.state.step_count)
                elif attempt.step_count != consumer.state.step_count:
                    attempt.run_s, attempt.step_count = 0, consumer.state.step_count
                elif consumer.state.wait_count <= 0:
                    attempt.run_s += now - self._previous_tick_at
                attempt.task = running[1]
                self._attempts[consumer.name] = attempt
        self._previous_tick_at = now

    def _move_overdue_tasks(self) -> None:
        timeout_s = self._store.deployment.small_job_timeout_s
        for attempt in self._attempts.values():
            is_overdue = attempt.consumer.queue == "small" and attempt.run_s >= timeout_s
            if is_overdue and not attempt.aborted_at and self._leases.move_to_large_queue(attempt.task):
                _log_attempt("moved to the large queue after HITMILL_SMALL_JOB_TIMEOUT_S", "move", attempt)

    def _send_heartbeat(self) -> None:
        # The lease of a suspended consumer must expire, so that another worker takes over its task.
        attempts = [attempt for attempt in self._attempts.values() if not attempt.consumer.is_suspended()]
        worker, message_count = (
            self._worker,
            sum(consumer.state.message_count for consumer in self._consumers),
        )
        has_changed = bool(attempts or worker.jobs or worker.wake_ups != message_count)
        if has_changed or time.monotonic() >= self._next_heartbeat_at:
            worker.jobs, worker.wake_ups = (
                [get_job_id(attempt.task.id) for attempt in attempts],
                message_count,
            )
            for index in self._store.send_heartbeat(worker, [attempt.task for attempt in attempts]):
                attempt = attempts[index]
                attempt.consumer.state.aborted_attempt = attempt.number
                attempt.aborted_at = attempt.aborted_at or time.monotonic()
            self._next_heartbeat_at = time.monotonic() + self._store.deployment.lease_s / 4

    def _kill_unresponsive_consumers(self) -> None:
        for attempt in self._attempts.values():
            is_overdue = attempt.aborted_at and time.monotonic() >= attempt.aborted_at + ABORT_TIMEOUT_S
            if is_overdue and attempt.consumer.state.is_aborted:
                attempt.consumer.kill()
                _log_attempt("killed the consumer of an aborted task", "kill", attempt)


def _log_attempt(message: str, action: str, attempt: _Attempt) -> None:
    log.info(message, extra={"action": action, "job": get_job_id(attempt.task.id), "task": attempt.task.id})
