"""The real service for tests: ``hitmill serve`` as a whole, or its processes individually.

Import the ``service`` fixture into a conftest.py for a shared service, or call ``run_server``.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import redis

import hitmill
from support.tools import require_program

HITMILL = [sys.executable, "-m", "hitmill"]
TIMEOUT_S = 240  # The first worker may have to compile every kernel.
SHARED_SERVICE = pytest.StashKey()


def wait_until(condition, description="the condition", timeout_s=TIMEOUT_S):
    """Poll until ``condition()`` returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.03)
    return value


def make_environment(**settings):
    """Return this process's environment with no HITMILL_ variables but ``settings``, named in lower case."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("HITMILL_", "AWS_"))
    }
    # The small queue's timeout must not move a job just because the test machine is slow.
    settings = {
        "device": "cpu",
        "min_free_bytes": 0,
        "api_processes": 1,
        "small_job_timeout_s": 3600,
        **settings,
    }
    variables = {
        f"HITMILL_{name.upper()}": str(value) for name, value in settings.items() if value is not None
    }
    # Without these, the S3 library would look for credentials and a region on the network.
    aws = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
    }
    return {**inherited, **aws, **variables}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process:
    """A command in its own session, with its output in a file."""

    def __init__(self, command, log_path, env=None):
        self.command, self.log_path, self.env = [str(argument) for argument in command], log_path, env
        self.start()

    def start(self):
        with self.log_path.open("wb") as log:
            self.popen = subprocess.Popen(
                self.command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    def read_log(self):
        return self.log_path.read_text(errors="replace")

    def read_log_records(self):
        """Return the JSON lines of the log."""
        lines = self.read_log().splitlines(True)
        return [json.loads(line) for line in lines if re.fullmatch(r"\{.*\}\n", line)]

    def wait_for_log(self, pattern):
        def search_log():
            is_finished = self.popen.poll() is not None
            match = re.search(pattern, self.read_log())
            assert match or not is_finished, f"{self.command} exited:\n{self.read_log()}"
            return match

        return wait_until(search_log, pattern)

    def signal_group(self, signal_number):
        os.killpg(self.pid, signal_number)

    def wait(self):
        return self.popen.wait(TIMEOUT_S)

    def kill(self):
        if self.popen.poll() is None:
            with suppress(ProcessLookupError):
                self.signal_group(signal.SIGKILL)
        self.popen.wait()


class Endpoint:
    """An API, with a ``hitmill.Client`` and an ``httpx.Client`` for it."""

    def __init__(self, process, token=None):
        self.process = process
        self.port = int(process.wait_for_log(r"listening on http://\S+:(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = hitmill.Client(self.url, token, retry_s=TIMEOUT_S)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=TIMEOUT_S, trust_env=False)

    def wait_for_workers(self, worker_count):
        def get_workers():
            assert self.process.popen.poll() is None, self.process.read_log()
            return len(workers := self.client.workers()) == worker_count and (workers or True)

        return wait_until(get_workers, f"{worker_count} workers")

    def close(self):
        self.client.close()
        self.http.close()


@contextmanager
def run_server(directory, workers=1, options=(), **settings):
    """Run ``hitmill serve`` on a free port, and yield once its workers are ready.

    ``settings`` are HITMILL_ variables. The endpoint's ``directory`` is the data directory.
    """
    command = [
        *HITMILL,
        "serve",
        "--port",
        0,
        "--data-dir",
        directory / "data",
        "--workers",
        workers,
        *options,
    ]
    with ExitStack() as stack:
        process = Process(command, directory / "serve.log", make_environment(**settings))
        stack.callback(process.kill)
        endpoint = Endpoint(process, settings.get("api_token"))
        stack.callback(endpoint.close)
        endpoint.directory = directory / "data"
        endpoint.wait_for_workers(workers)
        descendants = psutil.Process(process.pid).children(recursive=True)
        socket_paths = [
            Path(argument.partition(":")[2])
            for descendant in descendants
            for argument in _get_arguments(descendant)
            if argument.startswith("unixsocket:")
        ]
        yield endpoint
        process.kill()  # A clean shutdown takes seconds.
        wait_until(lambda: all(map(has_exited, descendants)))
        for path in socket_paths:
            if path.parent.name.startswith(
                "hitmill-"
            ):  # The data directory's path was too long for a socket.
                shutil.rmtree(path.parent, ignore_errors=True)


def _get_arguments(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline()).split()
    return []


@pytest.fixture(scope="session")
def service(request, tmp_path_factory):
    """One service with one worker, shared between tests: ``url``, ``client``, ``http`` and ``directory``."""
    # Each module that imports this fixture has its own instance of it.
    if SHARED_SERVICE not in request.config.stash:
        stack = ExitStack()
        request.config.add_cleanup(stack.close)
        request.config.stash[SHARED_SERVICE] = stack.enter_context(
            run_server(tmp_path_factory.mktemp("service"))
        )
    return request.config.stash[SHARED_SERVICE]


class RedisServer(Process):
    """A Redis with an append-only file, so that ``kill`` and ``start`` lose no data."""

    def __init__(self, directory, stack, *options):
        # A socket's path must be short.
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hitmill-"))) / "redis.sock"
        self.url = f"unix://{path}"
        self.redis = stack.enter_context(redis.Redis.from_url(self.url))
        executable = require_program("redis-server", "valkey-server")
        defaults = [
            "--port",
            0,
            "--unixsocket",
            path,
            "--dir",
            directory,
            "--save",
            "",
            "--appendonly",
            "yes",
        ]
        super().__init__([executable, *defaults, "--appendfsync", "no", *options], directory / "redis.log")
        stack.callback(self.kill)

    def start(self):
        super().start()
        self.wait_for_log("(?i)ready to accept connections")

    def ignore_file_size_signal(self):
        """Restart so that a write beyond RLIMIT_FSIZE fails as on a full disk, and does not kill Redis."""
        self.kill()
        self.command = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh", *self.command]
        self.start()


class ServiceProcesses(ExitStack):
    """A Redis, with APIs and workers that a test starts, suspends and kills individually."""

    def __init__(self, directory, *redis_options, **settings):
        super().__init__()
        self.directory, self._process_count = directory, 0
        self.redis = RedisServer(directory, self, *redis_options)
        self.settings = {"redis_url": self.redis.url, "data_dir": directory / "data", **settings}

    def start_process(self, command, **settings):
        self._process_count += 1
        log_path = self.directory / f"process-{self._process_count}.log"
        process = Process(command, log_path, make_environment(**{**self.settings, **settings}))
        self.callback(process.kill)
        return process

    def start_api(self, **settings):
        process = self.start_process([*HITMILL, "api"], **{"port": 0, **settings})
        endpoint = Endpoint(process, {**self.settings, **settings}.get("api_token"))
        self.callback(endpoint.close)
        process.env["HITMILL_PORT"] = str(endpoint.port)  # A restart must keep the address.
        return endpoint

    def start_worker(self, *options, **settings):
        """Start a real worker with the faults of ``support.fault_injection_worker``."""
        script = Path(__file__).with_name("fault_injection_worker.py")
        command = [sys.executable, "-P", script, self.directory, "worker", *options]
        return self.start_process(command, **{"threads": 1, **settings})

    def wait_until_held(self, name):
        """Wait until a worker holds the job named ``name``, and return the id of the process that runs it."""
        marker = self.directory / f"{name}.held"
        return int(wait_until(lambda: marker.exists() and marker.read_text(), f"a worker to hold {name}"))

    def release(self, name):
        """Let the held job named ``name`` continue."""
        (self.directory / f"{name}.released").touch()


@pytest.fixture
def processes(tmp_path):
    """A Redis and a ``blob_directory``, with a short lease."""
    with ServiceProcesses(tmp_path, lease_s=2, blob_url=tmp_path / "blobs") as processes:
        processes.blob_directory = tmp_path / "blobs"
        yield processes
