"""A consumer process: a Celery worker that runs the tasks of one queue, one at a time."""

import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from celery.app.trace import setup_worker_optimizations
from celery.worker import state as celery_state
from numba.core import event

from hitmill.allocator import retain_freed_memory, trim_heap
from hitmill.devices import selection
from hitmill.schemas.columns import ColumnMappingError
from hitmill.schemas.deployment import Deployment
from hitmill.schemas.errors import DeviceError, HitmillError, InputError, ServiceError
from hitmill.schemas.jobs import ErrorKind, QueueName
from hitmill.store.celery_app import TASK_NAME, create_celery_app
from hitmill.store.errors import BlobError
from hitmill.store.jobs import Store
from hitmill.store.leases import Leases
from hitmill.store.records import JobSplit, TaskOutcome, TaskRecord, generate_id
from hitmill.workers.consumer_state import ConsumerState
from hitmill.workers.task_context import (
    LargeTaskError,
    TaskAborted,
    TaskContext,
    call_with_retry,
    delete_uncommitted_outputs,
)
from hitmill.workers.tasks import execute_task

EXIT_CANNOT_SERVE = os.EX_CONFIG
RELEASE_DELAY_S = 1
"""The pause after a failure of this worker, in which another worker can claim the task."""
RETAINED_HEAP_BYTES = 2**30
TRIM_INTERVAL_S = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConsumerConfig:
    """The arguments of a consumer process."""

    deployment: Deployment
    worker_name: str
    name: str
    """Unique within the worker."""
    queue: QueueName
    device: str
    """``cpu``, ``gpu``, or ``auto`` for a GPU that leaves small inputs to the CPU."""
    state: ConsumerState


def run_consumer(config: ConsumerConfig, report_pipe: Connection) -> None:
    """Consume a queue until SIGTERM. This is the entry point of a forked process.

    Args:
        config: The queue and the device.
        report_pipe: Receives the ``DeviceReport`` once the consumer is ready. If it cannot serve, the process
            exits with ``EXIT_CANNOT_SERVE`` instead.
    """
    # A terminal sends these to the whole process group, and the main process acts on them.
    for signal_number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_monitor_process, args=(config.state,), daemon=True).start()
    retain_freed_memory(RETAINED_HEAP_BYTES)
    runner = TaskRunner(config)
    try:
        runner.recover_tasks()
        report = selection.prepare_device(
            "cpu" if config.device == "cpu" else "gpu"
        )  # CUDA cannot be forked.
        celery_worker = _create_celery_worker(config, runner)
    except Exception as error:
        is_unexpected = not isinstance(error, HitmillError)
        log.error("refusing to serve: %s", error, exc_info=is_unexpected, extra={"action": "refuse"})
        sys.exit(EXIT_CANNOT_SERVE)
    event.register("numba:compile", _CompileListener(config.state))
    signal.signal(signal.SIGTERM, lambda *_: setattr(celery_state, "should_stop", os.EX_OK))
    gc.freeze()
    report_pipe.send(report)
    if not config.state.is_stopping:
        celery_worker.start()


class TaskRunner:
    """Runs the task of each Celery message: claim, execute, commit."""

    def __init__(self, config: ConsumerConfig) -> None:
        self.store = Store(config.deployment)
        self._config, self._state = config, config.state
        self._leases = Leases(self.store, config.worker_name, config.name)

    def recover_tasks(self) -> None:
        """Wait for Redis, requeue the task of this consumer's predecessor, and delete its partial outputs.

        Raises:
            ServiceError: Redis's eviction policy can delete jobs.
        """
        state, interrupted = self._state, self._state.get_running_task()
        state.attempt = state.wait_count = 0
        call_with_retry(self.store.ping)  # While Redis's disk is full, Celery would exit at once.
        call_with_retry(self.store.prepare)
        call_with_retry(lambda: self._leases.recover_tasks(has_crashed=not state.was_killed))
        state.was_killed = False
        if interrupted:
            delete_uncommitted_outputs(self.store, interrupted[1].id, interrupted[1].lease)

    def run_task(self, task_id: str) -> None:
        """Handle one message. If it ends without a claim or a commit, the reaper sends the task again."""
        self._state.message_count += 1
        claim_id, queue = generate_id(), self._config.queue
        try:
            task = call_with_retry(
                lambda: None if self._state.is_stopping else self._leases.claim_task(task_id, queue, claim_id)
            )
            if task:
                with self._state.track_attempt(task):
                    self._run_attempt(task)
        except Exception:
            log.exception("cannot finish the task", extra={"action": "claim", "task": task_id})

    def _run_attempt(self, task: TaskRecord) -> None:
        context = TaskContext(task, self.store, self._config.device, self._state)
        log_fields = {
            "action": task.action,
            "job": task.job,
            "task": task.id,
            "worker": self._config.worker_name,
        }
        started_at = time.perf_counter()

        def execute_from_start() -> TaskOutcome | JobSplit | None:
            context.discard_outputs()
            return execute_task(context)

        try:
            outcome = context.call_with_retry(execute_from_start)
            if outcome is None:  # One of the many tasks of a stream, which has committed itself.
                return
            if not context.call_with_retry(lambda: self._commit_outcome(context, outcome)):
                raise TaskAborted
        except TaskAborted:
            context.discard_outputs()
            log.info("aborted: the task was cancelled or moved, or its lease expired", extra=log_fields)
        except LargeTaskError:
            context.call_with_retry(lambda: self._leases.move_to_large_queue(task))
            log.info("moved to the large queue", extra=log_fields)
        except Exception as error:
            context.discard_outputs()
            log.warning("failed: %s", error, exc_info=not isinstance(error, HitmillError), extra=log_fields)
            self._report_failure(context, error)
        else:
            run_s = round(time.perf_counter() - started_at, 4)
            log.info(
                "split" if isinstance(outcome, JobSplit) else "succeeded",
                extra={**log_fields, "run_s": run_s},
            )
            context.finalize_outputs(outcome.outputs if isinstance(outcome, TaskOutcome) else {})

    def _commit_outcome(self, context: TaskContext, outcome: TaskOutcome | JobSplit) -> bool:
        if isinstance(outcome, JobSplit):
            return self._leases.split_job(context.task, outcome, context.small_blobs)
        return self._leases.commit_task(context.task, outcome, context.small_blobs)

    def _report_failure(self, context: TaskContext, error: Exception) -> None:
        """Fail the task, or release it if the cause is in this worker and another could succeed."""
        message = str(error) if isinstance(error, HitmillError) else f"{type(error).__name__}: {error}"
        if isinstance(error, DeviceError | BlobError | MemoryError):
            context.call_with_retry(lambda: self._leases.release_task(context.task, message))
            if isinstance(error, DeviceError):
                log.error("exiting after a device failure", extra={"action": "exit"})
                os._exit(1)
            time.sleep(RELEASE_DELAY_S)
            return
        kind: ErrorKind = "input" if isinstance(error, InputError) else "service"
        column_mapping = None
        if isinstance(error, ColumnMappingError):
            message, column_mapping = error.format_message("http"), error.details
        context.call_with_retry(lambda: self._leases.fail_task(context.task, message, kind, column_mapping))


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Keeps Numba's compile time out of the small queue's timeout."""

    def __init__(self, state: ConsumerState) -> None:
        self._state = state

    def on_start(self, _: Any) -> None:
        self._state.wait_count += 1

    def on_end(self, _: Any) -> None:
        self._state.wait_count -= 1


def _create_celery_worker(config: ConsumerConfig, runner: TaskRunner) -> Any:
    app = create_celery_app(runner.store.connection.url, config.queue)
    # Remote control (`celery inspect`, Flower) declares a queue, which a full Redis would reject.
    with suppress(ServiceError):
        memory_info = runner.store.get_memory_info()
        app.conf.worker_enable_remote_control = not 0 < memory_info["maxmemory"] < memory_info["used_memory"]

    @app.task(name=TASK_NAME, bind=True)  # type: ignore[untyped-decorator]
    def run_task(celery_task: Any) -> None:
        runner.run_task(celery_task.request.id)

    warnings.filterwarnings("ignore", module=r"celery\.")  # These announce defaults of unused features.
    hostname = f"{config.name}@{config.worker_name}"
    setup_worker_optimizations(app, hostname)  # `celery worker` does this too.
    # The main process forks and kills consumers, so Celery needs no process pool. A large task gets a
    # thread, so that the event loop still responds to remote control. A small one saves that switch.
    return app.WorkController(
        hostname=hostname,
        pool_cls="solo" if config.queue == "small" else "threads",
        concurrency=1,
        without_gossip=True,
        without_mingle=True,
    )


def _monitor_process(state: ConsumerState) -> None:
    """Exit when the main process has, and return freed memory to the system after an idle interval."""
    parent, previous_count = multiprocessing.parent_process(), 0
    while parent and parent.is_alive():
        if not state.attempt and state.message_count == previous_count:
            trim_heap()
        previous_count = state.message_count
        parent.join(TRIM_INTERVAL_S)
    os._exit(1)
