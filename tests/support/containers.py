"""Runs a container's own command, with its own environment, as a process: CI has no container engine.

Directories replace the container's paths, free ports its ports, and loopback the host ``redis``.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from support.service import Endpoint, Process, find_free_port, make_environment, wait_until

ROOT = Path(__file__).parents[2]
PORTS = ("6379", "6380", "8000")


@dataclass
class Image:
    """The configuration of a Dockerfile stage. The defaults describe a third-party image."""

    entrypoint: list = field(default_factory=list)
    env: dict = field(default_factory=dict)
    directories: list = field(default_factory=list)
    user: str = "root"


def read_image(target):
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        match line.split():
            case ["FROM", parent, "AS", name]:
                image = stages[name] = Image(**vars(stages.get(parent, Image())))
            case ["ENV", *pairs]:
                image.env = image.env | dict(pair.split("=", 1) for pair in pairs)
            case ["ENTRYPOINT", *arguments]:
                image.entrypoint = json.loads(" ".join(arguments))
            case ["USER", user]:
                image.user = user
            case ["RUN", *arguments] if "-d" in arguments:
                image.directories = [
                    argument for argument in arguments[arguments.index("-d") :] if argument.startswith("/")
                ]
    return stages[target]


@dataclass
class Container:
    image: Image
    command: list
    env: dict
    mounts: dict
    """Each path in the container, with its file or directory on the host."""
    health_check: list | None = None


class Host(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory, self.container_count = directory, 0
        self.ports = {port: str(find_free_port()) for port in PORTS}

    def create_volume(self, name):
        path = self.directory / "volumes" / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def start(self, container):
        """Return the process, whose ``is_healthy()`` runs the container's health check."""
        self.container_count += 1
        private = {
            path: self.create_volume(f"container-{self.container_count}{path}")
            for path in container.image.directories
        }
        replacements = {**private, **container.mounts, **self.ports, "redis:": "127.0.0.1:"}
        pattern = "|".join(rf"(?<![\w.]){re.escape(text)}" for text in replacements)

        def replace_paths(text):
            return re.sub(rf"(?:{pattern})(?!//|[a-z])", lambda match: str(replacements[match[0]]), text)

        env = make_environment() | {
            name: replace_paths(value) for name, value in (container.image.env | container.env).items()
        }
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        env.pop("NUMBA_CACHE_DIR", None)  # The user's cache saves compiling every kernel again.
        command = [replace_paths(argument) for argument in container.command]
        command += ["--bind", "127.0.0.1"] * (command[0] == "redis-server")
        process = Process(command, self.directory / f"container-{self.container_count}.log", env)
        self.callback(process.kill)

        def is_healthy():
            check = [replace_paths(argument) for argument in container.health_check]
            return subprocess.run(check, env=env, capture_output=True).returncode == 0

        process.is_healthy = is_healthy
        return process

    def connect(self, api, token):
        endpoint = Endpoint(api, token)
        self.callback(endpoint.close)
        return endpoint


def wait_until_healthy(process):
    def is_healthy():
        assert process.popen.poll() is None, process.read_log()
        return process.is_healthy()

    wait_until(is_healthy, f"{process.command} to be healthy")
