"""A real ``hitmill serve`` in a temporary directory, with its default persistence."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import hitmill


@dataclass
class Service:
    url: str
    client: hitmill.Client
    process: psutil.Process
    directory: Path

    def get_process_roles(self) -> dict[psutil.Process, str]:
        """Return the role of each process: ``redis``, ``api``, ``worker`` or a worker's ``consumer``."""
        roles = {}
        for process in self.process.children(recursive=True):
            with suppress(psutil.Error):
                arguments = process.cmdline()
                if process.name().endswith("-server"):
                    roles[process] = "redis"
                elif arguments[1:3] == ["-m", "hitmill"]:
                    roles[process] = arguments[3] if process.ppid() == self.process.pid else "consumer"
        return roles

    def get_cpu_times_s(self) -> dict[str, float]:
        """Return the CPU time of this process (the client), the API, Redis and the workers."""
        times_s = {"client": time.process_time(), "api": 0.0, "redis": 0.0, "worker": 0.0}
        for process, role in self.get_process_roles().items():
            times_s["worker" if role == "consumer" else role] += sum(process.cpu_times()[:2])
        return times_s


@contextmanager
def run_service(worker_count: int, *options: str, **settings: object) -> Iterator[Service]:
    """Yield a service once its workers are ready. ``settings`` are HITMILL_ variables in lower case."""
    variables = {f"HITMILL_{name.upper()}": str(value) for name, value in settings.items()}
    with tempfile.TemporaryDirectory(prefix="hitmill-") as directory, Path(directory, "log").open("w") as log:
        command = [sys.executable, "-m", "hitmill", "serve", "--port", "0", "--data-dir", directory]
        command += ["--workers", str(worker_count), *options]
        environment = os.environ | variables
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process:
            try:
                address = re.search(r"http://\S+", process.stdout.readline())
                if not address:
                    sys.exit(Path(log.name).read_text())
                with hitmill.Client(address[0], retry_s=300) as client:
                    while len(client.workers()) < worker_count:
                        time.sleep(0.1)
                    yield Service(address[0], client, psutil.Process(process.pid), Path(directory))
            finally:
                process.terminate()
                process.communicate()
