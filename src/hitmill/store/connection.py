"""Runs the operations of the Lua scripts in ``lua/``."""

import asyncio
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import hiredis
import redis
import redis.asyncio
from redis.exceptions import NoScriptError

from hitmill.schemas.errors import InputError
from hitmill.store.append_only_file import AppendOnlyFile
from hitmill.store.errors import translate_redis_errors
from hitmill.store.redis_config import TIMEOUTS, get_tls_options
from hitmill.store.scripts import Script, build_script

MAX_ASYNC_CONNECTIONS = 64
UNFLUSHED_OPERATIONS = {
    *("get_totals", "get_usage", "list_batches", "list_jobs", "list_workers", "read_task"),
    *("claim_task", "commit_task", "move_to_large_queue", "split_job", "send_heartbeat", "reap_tasks"),
    *("create_stream_child", "delete_stream_child", "publish_rows", "resume_stream", "delete_expired"),
}
"""These only read, or make a change that would be made again if a power loss undid it."""


class Connection:
    """A thread-safe client of the Redis at ``url``. It connects on first use.

    The operations use redis-py's connections directly, and send each command with one system call. Its
    client would add 0.1 ms to each.

    Raises:
        InputError: ``url`` is None.
    """

    def __init__(self, url: str | None) -> None:
        if url is None:
            raise InputError("Set HITMILL_REDIS_URL to the service's Redis, or run `hitmill serve`.")
        self.url = url
        self.redis: Any = redis.Redis.from_url(url, **TIMEOUTS, **get_tls_options(url))
        self._has_flush_work = url.startswith("unix://")
        self._append_only_file: AppendOnlyFile | None = None
        self._started_flush_count = self._finished_flush_number = 0

    def run_operation(
        self, operation: str, small_blobs: Mapping[str, bytes] | None = None, **arguments: Any
    ) -> Any:
        """Run one operation atomically, and ``flush`` it unless it is in ``UNFLUSHED_OPERATIONS``.

        Args:
            operation: The name of a function in the Lua table ``operations``.
            small_blobs: Chunks to store in the job's data hash, by field.
            arguments: The script's ``args``. Those that are None are omitted.

        Returns:
            The decoded response: False for nil, and ``{}`` for an empty list. Small blobs that accompany a
            record are under its key ``blobs``.

        Raises:
            RedisUnavailableError: Redis did not respond. The operation may have been applied.
            CapacityError: Redis is full.
        """
        script, pool = build_script(operation), self.redis.connection_pool
        values = _encode_arguments(small_blobs, arguments)
        with translate_redis_errors():
            connection = pool.get_connection()
            try:
                response = _evaluate(connection, script, values)
            finally:
                pool.release(connection)
        if operation not in UNFLUSHED_OPERATIONS:
            self.flush()
        return response

    async def run_operation_async(
        self, operation: str, small_blobs: Mapping[str, bytes] | None = None, **arguments: Any
    ) -> Any:
        """The same as ``run_operation``. The operation must be idempotent: a reconnect repeats it."""
        script, values = build_script(operation), _encode_arguments(small_blobs, arguments)
        connections = self._async_connections
        with translate_redis_errors():
            async with asyncio.timeout(TIMEOUTS["socket_timeout"]):
                connection = await connections.get()
                try:
                    response = await _evaluate_async(connection, script, values)
                except redis.ConnectionError:  # Redis may have restarted since the connection was last used.
                    response = await _evaluate_async(connection, script, values)
                finally:
                    connections.put_nowait(connection)
        if operation not in UNFLUSHED_OPERATIONS:
            await self.flush_async()
        return response

    def flush(self) -> None:
        """Return once all operations that have returned are on disk, unless Redis does that by itself.

        Raises:
            RedisUnavailableError: Redis or its disk has failed.
        """
        if self._has_flush_work:
            with translate_redis_errors():
                file = self._append_only_file = self._append_only_file or AppendOnlyFile.find(self.redis)
                self._has_flush_work = file is not None
                if file:
                    file.flush()

    async def flush_async(self) -> None:
        """The same as ``flush``. Concurrent callers share a flush that starts after their call."""
        earlier_flush_count = self._started_flush_count
        if self._has_flush_work:
            async with self._flush_lock:
                if self._finished_flush_number <= earlier_flush_count:
                    number = self._started_flush_count = self._started_flush_count + 1
                    await asyncio.get_running_loop().run_in_executor(None, self.flush)
                    self._finished_flush_number = number

    async def close_async(self) -> None:
        """Close the idle connections of ``run_operation_async``, in the event loop that opened them."""
        vars(self).pop("_flush_lock", None)
        connections = vars(self).pop("_async_connections", None)
        while connections and not connections.empty():
            await connections.get_nowait().disconnect()

    def close(self) -> None:
        """Close the synchronous connections."""
        self.redis.close()

    @cached_property
    def _flush_lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    @cached_property
    def _async_connections(self) -> asyncio.LifoQueue[Any]:
        """Each connects on first use. One timeout covers a whole operation, so they have none."""
        pool: Any = redis.asyncio.ConnectionPool.from_url(
            self.url, socket_timeout=None, **get_tls_options(self.url)
        )
        connections: asyncio.LifoQueue[Any] = asyncio.LifoQueue()
        for _ in range(MAX_ASYNC_CONNECTIONS):
            connections.put_nowait(pool.make_connection())
        return connections


def _evaluate(connection: Any, script: Script, values: list[Any]) -> Any:
    """redis-py closes a connection on which a call fails or is cancelled, so no response is left unread."""
    try:
        connection.send_packed_command(_pack_command("EVALSHA", script.sha, values))
        return _decode_response(connection.read_response())
    except NoScriptError:
        connection.send_packed_command(_pack_command("EVAL", script.source, values))
        return _decode_response(connection.read_response())


async def _evaluate_async(connection: Any, script: Script, values: list[Any]) -> Any:
    try:
        await connection.send_packed_command(_pack_command("EVALSHA", script.sha, values))
        return _decode_response(await connection.read_response())
    except NoScriptError:
        await connection.send_packed_command(_pack_command("EVAL", script.source, values))
        return _decode_response(await connection.read_response())


def _pack_command(name: str, script: str, values: list[Any]) -> list[bytes]:
    return [hiredis.pack_command((name, script, 0, *values))]  # type: ignore[arg-type]


def _encode_arguments(small_blobs: Mapping[str, bytes] | None, arguments: dict[str, Any]) -> list[Any]:
    text = json.dumps({name: value for name, value in arguments.items() if value is not None})
    return [text, *(item for pair in (small_blobs or {}).items() for item in pair)]


def _decode_response(response: list[bytes]) -> Any:
    value = json.loads(response[0])
    if response[1:]:
        value["blobs"] = response[1:]
    return value
