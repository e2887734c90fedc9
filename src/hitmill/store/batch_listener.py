"""Wakes the task of a stream when a batch arrives."""

from contextlib import suppress

import redis

from hitmill.store.connection import Connection
from hitmill.store.redis_config import PREFIX


class BatchListener:
    """A subscription to the notifications of the stream ``job_id``. The first wait opens it."""

    def __init__(self, connection: Connection, job_id: str) -> None:
        self._subscription, self._channel = connection.redis.pubsub(), f"{PREFIX}batches:{job_id}"

    def wait_for_batch(self, timeout_s: float) -> bool:
        """Return whether a batch may have arrived since the last call, waiting up to ``timeout_s`` for one.

        The first call returns True as soon as it has subscribed, because it has missed earlier batches.
        """
        has_message = False
        with suppress(redis.RedisError):  # The task ends, and its commit waits for Redis.
            if not self._subscription.subscribed:
                self._subscription.subscribe(self._channel)
            while self._subscription.get_message(timeout=0 if has_message else timeout_s):
                has_message = True
        return has_message

    def close(self) -> None:
        """Close the connection."""
        self._subscription.close()
