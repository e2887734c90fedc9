"""Flushes the append-only file of a Redis on this machine that leaves the flush to its clients.

With ``appendfsync always``, Redis stops for a flush after each change: three times for each job, although
only the submission must be on disk before its response. With ``appendfsync no``, Redis still writes each
change to the file at once, so killing it loses nothing. hitmill then flushes the file where a power loss
would matter, while Redis and the job continue.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from redis.exceptions import NoPermissionError, ResponseError

from hitmill.store.errors import RedisUnavailableError
from hitmill.store.local_file import open_descriptor

_sync_data = getattr(os, "fdatasync", os.fsync)


class AppendOnlyFile:
    """The multi-part append-only file in ``directory`` of the server behind the redis-py ``client``."""

    def __init__(self, client: Any, directory: Path) -> None:
        self._client, self._directory = client, directory

    @classmethod
    def find(cls, client: Any) -> Self | None:
        """Return the file of the server behind ``client``, or None unless this process is to flush it.

        Raises:
            RedisUnavailableError: Redis cannot report its configuration now.
        """
        try:
            config = client.config_get("append*") | client.config_get("dir")
        except ResponseError as error:
            if isinstance(error, NoPermissionError) or "unknown command" in str(error):
                return None  # A managed server forbids CONFIG.
            raise RedisUnavailableError(f"Redis is unavailable: {error}") from error
        if (config.get("appendonly"), config.get("appendfsync")) != (
            "yes",
            "no",
        ) or "appenddirname" not in config:
            return None
        directory = Path(config["dir"], config["appenddirname"])
        return cls(client, directory) if directory.is_dir() else None

    def flush(self) -> None:
        """Return once every change to which Redis has responded is on disk.

        Raises:
            RedisUnavailableError: The disk has failed.
            redis.RedisError: Redis is unavailable, or could not write a change to the file.
        """
        self._client.ping()  # Redis responds to a change even if that write fails, and then rejects PING.
        try:
            # Redis itself flushes the base file, the manifest and the directory when it rewrites them.
            # During a rewrite there are two such files. The older goes first, so the log has no gap.
            for name in sorted(os.listdir(self._directory), key=lambda name: (len(name), name)):  # noqa: PTH208
                if name.endswith(".incr.aof"):
                    _flush_file(f"{self._directory}/{name}")
        except OSError as error:
            raise RedisUnavailableError(f"Redis's append-only file cannot be flushed: {error}") from error


def _flush_file(path: str) -> None:
    with suppress(FileNotFoundError), open_descriptor(path) as descriptor:  # A rewrite may have replaced it.
        _sync_data(descriptor)
