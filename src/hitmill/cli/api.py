"""``hitmill api``."""

import signal
import socket
import time
from contextlib import closing, suppress
from typing import Any

import click

from hitmill.cli.logs import configure_logging
from hitmill.cli.server_socket import create_listener, format_url, get_api_token, is_loopback, server_options
from hitmill.cli.supervisor import HITMILL_COMMAND, POLL_INTERVAL_S, Program, Supervisor, get_core_count
from hitmill.schemas.deployment import Deployment
from hitmill.schemas.errors import HitmillError

CORES_PER_PROCESS = 2
MAX_DEFAULT_PROCESSES = 4
MAX_FAILED_STARTS = 3
SHUTDOWN_TIMEOUT_S = 12


@click.command()
@server_options
@click.option("--fd", type=int, hidden=True, help="Serve this listening socket, in one process.")
def command(fd: int | None, **options: Any) -> None:
    """Run only the HTTP API, on the Redis at HITMILL_REDIS_URL."""
    deployment = Deployment.load(**options)
    configure_logging(deployment, "api")
    with create_listener(deployment) if fd is None else socket.socket(fileno=fd) as listener:
        token = get_api_token(deployment, listener)
        if fd is not None:
            _serve_in_process(deployment, listener, token)
            return
        _prepare_store(deployment)
        programs = create_api_programs(deployment, listener, {"HITMILL_API_TOKEN": token or ""})
        click.echo(f"hitmill is listening on {format_url(listener)}")
        if len(programs) == 1:
            _serve_in_process(deployment, listener, token)
        else:
            _supervise_processes(programs)


def create_api_programs(
    deployment: Deployment, listener: socket.socket, environment: dict[str, str]
) -> list[Program]:
    """Return the API processes that share ``listener``, with the additional variables ``environment``."""
    default_count = min(max(get_core_count() // CORES_PER_PROCESS, 1), MAX_DEFAULT_PROCESSES)
    arguments = [*HITMILL_COMMAND, "api", "--fd", str(listener.fileno())]
    return [
        Program(f"api {index}", arguments, environment, [listener.fileno()])
        for index in range(deployment.api_processes or default_count)
    ]


def check_api_started(programs: list[Program]) -> None:
    """Raise ``HitmillError`` if one of the API's processes has repeatedly failed to start."""
    if any(program.failed_starts >= MAX_FAILED_STARTS for program in programs):
        raise HitmillError("The API cannot start. The log above has the cause.")


def _prepare_store(deployment: Deployment) -> None:
    from hitmill.store.errors import RedisUnavailableError
    from hitmill.store.jobs import Store

    with closing(Store(deployment)) as store:
        store.blobs.create_root()
        with suppress(RedisUnavailableError):  # Each submission checks the eviction policy too.
            store.prepare()


def _serve_in_process(deployment: Deployment, listener: socket.socket, token: str | None) -> None:
    from hitmill.service.app import create_app
    from hitmill.service.server import serve_app

    serve_app(create_app(deployment, token, is_loopback=is_loopback(listener)), listener)


def _supervise_processes(programs: list[Program]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with closing(Supervisor()) as supervisor, suppress(KeyboardInterrupt):
        try:
            supervisor.start_programs(programs)
            while True:
                supervisor.restart_exited_processes()
                check_api_started(programs)
                time.sleep(POLL_INTERVAL_S)
        finally:
            supervisor.stop_programs(programs, (signal.SIGTERM, SHUTDOWN_TIMEOUT_S))
