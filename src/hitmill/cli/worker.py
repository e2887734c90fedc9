"""``hitmill worker``."""

import socket
import sys
from contextlib import closing
from typing import Any

import click

from hitmill.cli.logs import configure_logging
from hitmill.schemas.deployment import Deployment
from hitmill.schemas.errors import ServiceError

device_option = click.option("--device", help="auto, cpu, gpu (any that is free) or gpu:N.  [default: auto]")


@click.command()
@device_option
@click.option("--threads", type=int, help="CPU threads.  [default: one for each core]")
@click.option(
    "--name",
    help="A name unique among live workers. If a worker restarts under the same name, its jobs are "
    "requeued at once.",
)
@click.option("--check", is_flag=True, help="Start nothing; exit with 0 if a worker of this host is live.")
def command(name: str | None, check: bool, **options: Any) -> None:
    """Run one worker, on the Redis at HITMILL_REDIS_URL. SIGTERM lets it finish its running jobs."""
    deployment = Deployment.load(**options)
    if check:
        _check_liveness(deployment)
        return
    from hitmill.workers.app import run_worker

    configure_logging(deployment, "worker")
    sys.exit(run_worker(deployment, name))


def _check_liveness(deployment: Deployment) -> None:
    from hitmill.store.jobs import Store

    with closing(Store(deployment)) as store:
        if not any(worker.host == socket.gethostname() for worker in store.list_workers()):
            raise ServiceError("No worker of this host has sent a heartbeat within HITMILL_LEASE_S.")
