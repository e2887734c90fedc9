"""``hitmill serve``."""

import fcntl
import signal
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from hitmill.cli.api import check_api_started, create_api_programs
from hitmill.cli.logs import configure_logging
from hitmill.cli.private_redis import configure_private_redis
from hitmill.cli.server_socket import create_listener, format_url, get_api_token, server_options
from hitmill.cli.supervisor import HITMILL_COMMAND, POLL_INTERVAL_S, Program, Supervisor, get_core_count
from hitmill.cli.worker import device_option
from hitmill.schemas.deployment import Deployment
from hitmill.schemas.errors import HitmillError, ServiceError

CORES_PER_WORKER = 4
LOCK_TIMEOUT_S = 2
"""After a SIGKILL, the processes of the previous run can hold the lock for a moment."""
SHUTDOWN_STEPS = ((signal.SIGTERM, 10), (signal.SIGQUIT, 3))
"""Running jobs and requests get 10 s to finish. Unfinished jobs run again at the next start."""
REDIS_SHUTDOWN_STEP = (signal.SIGTERM, 60)


@click.command()
@server_options
@click.option(
    "--workers",
    type=click.IntRange(0),
    help="The number of workers.  [default: one for each GPU, or without a GPU one for every 4 cores]",
)
@device_option
@click.option("--threads", type=int, help="CPU threads of each worker.  [default: the cores / the workers]")
def command(workers: int | None, **options: Any) -> None:
    """Run Redis, the API and the workers on this machine, and restart any process that exits.

    With HITMILL_REDIS_URL it uses that Redis. Jobs and results are stored in the data directory.
    """
    deployment = Deployment.load(**options)
    data_directory = deployment.data_dir = deployment.data_dir.expanduser().resolve()
    deployment.blob_url = deployment.blob_url or str(data_directory / "blobs")
    configure_logging(deployment, "serve")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signal.signal(signal.SIGHUP, signal.default_int_handler)

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        lock_descriptor = stack.enter_context(_lock_directory(data_directory))
        listener = stack.enter_context(create_listener(deployment))
        redis_programs = [] if deployment.redis_url else [configure_private_redis(deployment, stack)]
        supervisor = stack.enter_context(closing(Supervisor([lock_descriptor])))
        stack.callback(supervisor.stop_programs, redis_programs, REDIS_SHUTDOWN_STEP)
        supervisor.start_programs(redis_programs)

        environment = {
            "HITMILL_REDIS_URL": deployment.redis_url or "",
            "HITMILL_BLOB_URL": deployment.blob_url,
            "HITMILL_DATA_DIR": str(data_directory),
            "HITMILL_API_TOKEN": get_api_token(deployment, listener) or "",
        }
        api_programs = create_api_programs(deployment, listener, environment)
        programs = api_programs + _create_worker_programs(deployment, workers, environment)
        _prepare_store(deployment, redis_programs)
        stack.callback(supervisor.stop_programs, programs, *SHUTDOWN_STEPS)
        supervisor.start_programs(programs)
        # Until these have started, requests wait in the socket's backlog and jobs in the queue.
        click.echo(f"hitmill is listening on {format_url(listener)} and keeps its jobs in {data_directory}")
        while True:
            supervisor.restart_exited_processes()
            check_api_started(api_programs)
            time.sleep(POLL_INTERVAL_S)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[int]:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock_file = (directory / "lock").open("a")
    except OSError as error:
        raise HitmillError(
            f"Cannot use the data directory {directory}: {error.strerror}. See --data-dir."
        ) from None
    with lock_file:
        for _ in range(round(LOCK_TIMEOUT_S / POLL_INTERVAL_S)):
            with suppress(BlockingIOError):
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(POLL_INTERVAL_S)
        else:
            raise HitmillError(
                f"Another `hitmill serve` is using {directory}. Stop it, or pass another --data-dir."
            )
        yield lock_file.fileno()


def _create_worker_programs(
    deployment: Deployment, worker_count: int | None, environment: dict[str, str]
) -> list[Program]:
    core_count, gpu_count = get_core_count(), 0
    if deployment.device != "cpu" and worker_count != 0:
        from hitmill.devices.selection import get_gpu_uuids
        from hitmill.workers.gpu_lock import list_candidate_gpus

        gpu_count = len(list_candidate_gpus(deployment.device, get_gpu_uuids()))
    if worker_count is None:
        worker_count = gpu_count or max(1, core_count // CORES_PER_WORKER)
    name_prefix = f"{socket.gethostname()}-{zlib.crc32(bytes(deployment.data_dir)):08x}"
    programs = []
    for index in range(worker_count):
        device = "cpu" if deployment.device == "auto" and index >= gpu_count else deployment.device
        thread_count = deployment.threads or max(1, core_count // worker_count)
        options = ["--name", f"{name_prefix}-{index}", "--device", device, "--threads", str(thread_count)]
        programs.append(Program(f"worker {index}", [*HITMILL_COMMAND, "worker", *options], environment))
    return programs


def _prepare_store(deployment: Deployment, redis_programs: list[Program]) -> None:
    """Wait for Redis. An unusable Redis or blob store ends this command before it starts the API."""
    from hitmill.store.errors import RedisUnavailableError
    from hitmill.store.filesystem import restrict_permissions
    from hitmill.store.jobs import Store

    with closing(Store(deployment)) as store:
        store.blobs.create_root()
        restrict_permissions(deployment.data_dir / "redis", 0o700)
        if (root := store.blobs.root) and root.path == str(deployment.data_dir / "blobs"):
            restrict_permissions(Path(root.path), root.get_private_mode())
        while True:
            try:
                store.prepare()
                return
            except RedisUnavailableError as error:
                if not redis_programs:
                    raise ServiceError(f"{error} Check HITMILL_REDIS_URL.") from None
                if (process := redis_programs[0].process) and process.poll() is not None:
                    raise ServiceError(
                        f"Redis could not start. See {deployment.data_dir}/redis/redis.log."
                    ) from None
            time.sleep(POLL_INTERVAL_S)
