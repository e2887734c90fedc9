"""The periodic tasks of an API process. Each runs until it is cancelled."""

import asyncio
import logging
from collections.abc import Callable

from hitmill.schemas.errors import ServiceError
from hitmill.service.context import Context
from hitmill.store.leases import Reaper

MAX_REAPER_INTERVAL_S = 0.5
GARBAGE_INTERVAL_S = 1

log = logging.getLogger(__name__)


async def run_reaper(context: Context) -> None:
    """Resend lost tasks, renew this process's uploads, and delete expired jobs and aborted uploads."""
    store, reaper = context.store, Reaper(context.store)

    def reap() -> None:
        reaper.reap_tasks()
        while store.delete_expired(dict(context.capacity.active_uploads)):
            pass
        store.connection.flush()  # This bounds the work that a power loss makes the workers repeat.

    await _run_periodically(reap, min(context.deployment.lease_s / 4, MAX_REAPER_INTERVAL_S))


async def run_garbage_collector(context: Context) -> None:
    """Delete the files of deleted jobs. That can be slow, so it is separate from the reaper."""
    await _run_periodically(context.store.delete_garbage, GARBAGE_INTERVAL_S)


async def _run_periodically(function: Callable[[], None], interval_s: float) -> None:
    is_failing = False
    while True:
        try:
            await asyncio.to_thread(function)
            is_failing = False
        except Exception as error:
            if not is_failing:
                is_unexpected = not isinstance(error, ServiceError)
                log.warning("%s", error, exc_info=is_unexpected, extra={"action": "sweep"})
            is_failing = True
        await asyncio.sleep(interval_s)
