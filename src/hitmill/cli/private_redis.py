"""The Redis that ``hitmill serve`` starts for itself."""

import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from urllib.parse import quote

from hitmill.cli.supervisor import Program
from hitmill.schemas.deployment import Deployment
from hitmill.schemas.errors import HitmillError

MAX_SOCKET_PATH_LENGTH = 100


def configure_private_redis(deployment: Deployment, stack: ExitStack) -> Program:
    """Return a Redis server that stores its data in the data directory, and set ``deployment.redis_url``.

    Args:
        deployment: The settings.
        stack: Owns the socket's temporary directory, if the data directory's path is unsuitable for one.

    Raises:
        HitmillError: No Redis or Valkey server is installed.
    """
    executable = shutil.which("redis-server") or shutil.which("valkey-server")
    if executable is None:
        raise HitmillError(
            "Neither redis-server nor valkey-server is on PATH. Install one (`apt install redis-server`, "
            "`brew install valkey` or `conda install -c conda-forge valkey-server`), "
            "or set HITMILL_REDIS_URL."
        )
    directory = deployment.data_dir / "redis"
    directory.mkdir(mode=0o700, exist_ok=True)
    socket_path = str(directory / "redis.sock")
    if len(socket_path) > MAX_SOCKET_PATH_LENGTH or quote(socket_path) != socket_path:
        socket_path = stack.enter_context(tempfile.TemporaryDirectory(prefix="hitmill-")) + "/redis.sock"
    deployment.redis_url = f"unix://{socket_path}"
    options = {
        "port": 0,
        "unixsocket": socket_path,
        "unixsocketperm": 600,
        "dir": directory,
        "logfile": directory / "redis.log",
        "save": "",
        "appendonly": "yes",
        # A job must be on disk before its 202 is sent. With "no", `AppendOnlyFile` sees to that, but before
        # version 7 a rewrite would replace the file with an unflushed one. It also needs a UTF-8 path.
        "appendfsync": "no"
        if _get_major_version(executable) >= 7 and str(directory).isprintable()
        else "always",
        "maxmemory": int(deployment.redis_max_bytes),
        "maxmemory-policy": "noeviction",
    }
    arguments = [str(argument) for name, value in options.items() for argument in (f"--{name}", value)]
    return Program("redis", [executable, *arguments])


def _get_major_version(executable: str) -> int:
    version = subprocess.run([executable, "--version"], capture_output=True, text=True).stdout
    return int(match[1]) if (match := re.search(r" v=(\d+)", version)) else 0
