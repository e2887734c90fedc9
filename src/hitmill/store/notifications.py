"""Notifies waiting requests that a task has finished, through one Redis subscription for each process."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis.asyncio

from hitmill.store.records import generate_id
from hitmill.store.redis_config import PREFIX, TIMEOUTS, get_tls_options

RECONNECT_DELAY_S = 0.5


class CompletionEvent(asyncio.Event):
    """Is set when a task finishes."""

    fields: dict[str, Any] | None = None
    """The task's record with its small outputs, if it was submitted with this listener's ``channel``."""


class CompletionListener:
    """Notifications are lost while Redis is unavailable, so a waiter must also poll the task's record."""

    def __init__(self, redis_url: str) -> None:
        self._redis_url = redis_url
        self._events: dict[str, set[CompletionEvent]] = {}
        self.channel = f"{PREFIX}deliveries:{generate_id()}"

    @contextmanager
    def subscribe(self, task_id: str) -> Iterator[CompletionEvent]:
        """Yield an event for the task. Subscribe before reading its record, to miss no notification."""
        event = CompletionEvent()
        self._events.setdefault(task_id, set()).add(event)
        try:
            yield event
        finally:
            self._events[task_id].remove(event)
            if not self._events[task_id]:
                del self._events[task_id]

    async def listen(self) -> None:
        """Set the subscribed events until cancelled, reconnecting after errors."""
        options: dict[str, Any] = get_tls_options(self._redis_url) | {"protocol": 2, "socket_timeout": None}
        options["socket_connect_timeout"] = TIMEOUTS["socket_connect_timeout"]
        while True:
            with suppress(redis.RedisError, OSError):
                async with redis.asyncio.Redis.from_url(self._redis_url, **options) as client:
                    await self._dispatch_messages(client)
            await asyncio.sleep(RECONNECT_DELAY_S)

    async def _dispatch_messages(self, client: Any) -> None:
        async with client.pubsub() as subscription:
            await subscription.subscribe(PREFIX + "ended", self.channel)
            while True:  # `subscription.listen()` would add 0.1 ms to each job.
                kind, _, data = await subscription.connection.read_response()
                if kind != b"message":
                    continue
                # The channel "ended" carries an id. A delivery is a record, a line feed and the outputs.
                line, is_delivery, outputs = data.partition(b"\n")
                fields = json.loads(line) | {"blobs": [outputs] if outputs else []} if is_delivery else None
                for event in self._events.get(fields["id"] if fields else line.decode(), ()):
                    event.fields = event.fields or fields
                    event.set()
