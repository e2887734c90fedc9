"""Restarts child processes that exit, and ends them all when this process ends, even by SIGKILL."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

HITMILL_COMMAND = (sys.executable, "-m", "hitmill")
POLL_INTERVAL_S = 0.05
MIN_UPTIME_S = 10
"""A process that exits with an error sooner has failed to start. Each such failure delays it by 1 s."""
MAX_RESTART_DELAY_S = 10

log = logging.getLogger(__name__)


@dataclass
class Program:
    """A command to keep running, and its current process."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables in addition to this process's."""
    descriptors: Sequence[int] = ()
    """The file descriptors to inherit."""
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0
    restart_at: float = 0
    failed_starts: int = 0
    """The number of consecutive failed starts. Death by a signal does not count."""


class Supervisor:
    """Runs programs in a separate process group, so Ctrl-C reaches them only through ``stop_programs``.

    The group's leader reads a pipe from this process, and kills the group when the pipe closes.

    Args:
        lock_descriptors: File locks for the leader to inherit, so that they last while any program can run.
    """

    def __init__(self, lock_descriptors: Sequence[int] = ()) -> None:
        self._programs: list[Program] = []
        self._group_leader = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -KILL 0"],
            stdin=subprocess.PIPE,
            pass_fds=lock_descriptors,
            process_group=0,
        )

    def start_programs(self, programs: Sequence[Program]) -> None:
        """Start ``programs`` and supervise them from now on."""
        for program in programs:
            self._programs.append(program)
            self._spawn_process(program)

    def restart_exited_processes(self) -> None:
        """Restart each program whose process has exited, once its restart delay has passed."""
        now = time.monotonic()
        for program in self._programs:
            if program.process and (status := program.process.poll()) is not None:
                log.warning("%s exited with status %d", program.name, status, extra={"action": "restart"})
                failed_to_start = status > 0 and now <= program.started_at + MIN_UPTIME_S
                program.failed_starts = program.failed_starts + 1 if failed_to_start else 0
                program.process, program.restart_at = (
                    None,
                    now + min(program.failed_starts, MAX_RESTART_DELAY_S),
                )
            if program.process is None and now >= program.restart_at:
                self._spawn_process(program)

    def stop_programs(self, programs: Sequence[Program], *steps: tuple[signal.Signals, float]) -> None:
        """For each of ``steps``, send its signal to ``programs`` and wait up to its timeout in seconds."""
        processes = [program.process for program in programs if program.process]
        for signal_number, timeout_s in steps:
            deadline = time.monotonic() + timeout_s
            for process in processes:
                process.send_signal(signal_number)
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        """Kill all remaining processes."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group_leader.pid, signal.SIGKILL)
        self._group_leader.communicate()
        for program in self._programs:
            if program.process:
                program.process.wait()

    def _spawn_process(self, program: Program) -> None:
        program.started_at = time.monotonic()
        program.process = subprocess.Popen(
            program.command,
            env={**os.environ, **program.environment},
            stdin=subprocess.DEVNULL,
            pass_fds=program.descriptors,
            process_group=self._group_leader.pid,
        )


def get_core_count() -> int:
    """Return the number of cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
