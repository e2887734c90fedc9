"""A worker's main process. It holds the GPU lock, supervises the consumers and sends the heartbeats."""

import logging
import os
import secrets
import signal
import socket
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from multiprocessing.connection import wait
from pkgutil import resolve_name

from hitmill.devices import selection
from hitmill.schemas.deployment import Deployment
from hitmill.schemas.devices import DeviceReport
from hitmill.schemas.errors import ServiceError
from hitmill.schemas.jobs import QueueName, Worker
from hitmill.schemas.settings import DETECTORS
from hitmill.store.jobs import Store
from hitmill.store.leases import Leases
from hitmill.workers import gpu_lock
from hitmill.workers.consumer import ConsumerConfig
from hitmill.workers.consumer_process import ConsumerProcess
from hitmill.workers.consumer_state import ConsumerState
from hitmill.workers.heartbeat import MAX_INTERVAL_S, Heartbeat
from hitmill.workers.tasks import FOLLOW_UPS

SMALL_CONSUMER_COUNT = 2
"""One runs a task while the other waits for Redis to flush. A worker that must use its GPU has only one."""

log = logging.getLogger(__name__)


def run_worker(deployment: Deployment, name: str | None = None) -> int:
    """Serve both queues until a signal stops the worker.

    SIGTERM or SIGINT lets the running tasks finish. SIGQUIT or a second SIGINT requeues them.

    Args:
        deployment: The settings.
        name: Unique among live workers. A worker that restarts under its name recovers its tasks at once.

    Returns:
        The exit status: 1 if the device failed its self-test or Redis can evict jobs, and otherwise 0.

    Raises:
        DeviceError: The requested GPU is absent.
    """
    store = Store(deployment)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    device = _acquire_device(deployment)
    _preload_code()
    return WorkerSupervisor(store, name or f"{socket.gethostname()}-{secrets.token_hex(3)}", device).run()


class WorkerSupervisor:
    """The event loop of the main process. It starts no thread, because it forks."""

    def __init__(self, store: Store, name: str, device: str) -> None:
        self._store, self._name = store, name
        self._large = self._create_consumer("large", "large", device)
        small_devices = ["gpu"] if device == "gpu" else ["cpu"] * SMALL_CONSUMER_COUNT
        self._consumers = [self._large]
        for index, small_device in enumerate(small_devices):
            self._consumers.append(self._create_consumer(f"small-{index}", "small", small_device))
        self._heartbeat: Heartbeat | None = None
        self._is_stopping = self._must_abort = False

    def run(self) -> int:
        """Supervise the consumers until they have stopped, and return the exit status."""
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
            signal.signal(signal_number, self._handle_signal)
        next_tick_at = 0.0
        try:
            while self._update_consumers():
                if time.monotonic() >= next_tick_at:
                    interval_s = self._heartbeat.interval_s if self._heartbeat else MAX_INTERVAL_S
                    next_tick_at = time.monotonic() + interval_s
                    if self._heartbeat:
                        self._heartbeat.tick()
                descriptors = [item for consumer in self._consumers for item in consumer.list_descriptors()]
                wait(descriptors, max(0, next_tick_at - time.monotonic()))
        finally:
            for consumer in self._consumers:
                consumer.kill()
        with suppress(ServiceError):
            Leases(self._store, self._name).unregister_worker()
        return int(any(consumer.cannot_serve for consumer in self._consumers))

    def _create_consumer(self, name: str, queue: QueueName, device: str) -> ConsumerProcess:
        state = ConsumerState.allocate()
        return ConsumerProcess(ConsumerConfig(self._store.deployment, self._name, name, queue, device, state))

    def _handle_signal(self, signal_number: int, _: object) -> None:
        is_repeated_interrupt = signal_number == signal.SIGINT and self._is_stopping
        self._must_abort |= signal_number == signal.SIGQUIT or is_repeated_interrupt
        self._is_stopping = True

    def _update_consumers(self) -> bool:
        """Start, restart or stop the consumers. Return False when the worker is to exit."""
        for consumer in self._consumers:
            consumer.poll()
            self._is_stopping |= consumer.cannot_serve
        if self._is_stopping:
            if not self._large.state.is_stopping:
                for consumer in self._consumers:
                    consumer.terminate()
                log.info("stopping after the running tasks", extra={"action": "stop", "worker": self._name})
            return not self._must_abort and any(consumer.is_running for consumer in self._consumers)
        self._large.start_if_absent()
        if self._large.report:  # The device has passed its self-test.
            for consumer in self._consumers:
                consumer.start_if_absent()
            self._heartbeat = self._heartbeat or self._create_heartbeat(self._large.report)
        return True

    def _create_heartbeat(self, device: DeviceReport) -> Heartbeat:
        worker = Worker(
            name=self._name,
            host=socket.gethostname(),
            pid=os.getpid(),
            threads=self._store.deployment.threads,
            device=device,
            started_at=datetime.now(UTC),
        )
        log.info("ready on %s", device.name, extra={"action": "start", "worker": self._name})
        return Heartbeat(self._store, worker, self._consumers)


def _preload_code() -> None:
    """Load the CPU kernels and the plots once, for every forked consumer."""
    selection.prepare_device("cpu")
    for name in filter(None, [FOLLOW_UPS["plots"], *(model.spec.plots for model in DETECTORS.values())]):
        resolve_name(name)


def _acquire_device(deployment: Deployment) -> str:
    """Lock a GPU if the worker is to use one, and return the ``device`` argument of its large tasks."""
    gpu_uuids = [] if deployment.device == "cpu" else selection.get_gpu_uuids()
    if not (candidates := gpu_lock.list_candidate_gpus(deployment.device, gpu_uuids)):
        return "cpu"
    uuid = gpu_lock.acquire_gpu(candidates, deployment.gpu_lock_dir or deployment.data_dir / "gpus")
    gpu_lock.restrict_visible_gpus(gpu_uuids.index(uuid))
    return "auto" if deployment.device == "auto" else "gpu"
