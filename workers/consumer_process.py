"""The main process's handle of one consumer: it starts, restarts and kills that process."""

import logging
import multiprocessing
import os
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from hitmill.schemas.devices import DeviceReport
from hitmill.workers.consumer import EXIT_CANNOT_SERVE, ConsumerConfig, run_consumer

RESTART_DELAY_S = 1
"""The delay before restarting a consumer that exited before it was ready."""

log = logging.getLogger(__name__)


class ConsumerProcess:
    """The successive processes of one consumer. They are forked, so a restart imports nothing."""

    def __init__(self, config: ConsumerConfig) -> None:
        self.name, self.queue, self.state = config.name, config.queue, config.state
        self.report: DeviceReport | None = None
        """The device, once a process has been ready."""
        self.cannot_serve = False
        self._config = config
        self._process: BaseProcess | None = None
        self._report_pipe: Connection | None = None
        self._start_at = 0.0

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start_if_absent(self) -> None:
        """Fork a consumer, unless one is running or the restart delay has not passed."""
        if self._process is None and time.monotonic() >= self._start_at:
            self._report_pipe, child_pipe = multiprocessing.Pipe(duplex=False)
            with child_pipe:
                fork_context = multiprocessing.get_context("fork")
                self._process = fork_context.Process(target=run_consumer, args=(self._config, child_pipe))
                self._process.start()

    def list_descriptors(self) -> list[int]:
        """Return the file descriptors that become readable when ``poll`` has something to do."""
        pipes = [self._report_pipe.fileno()] if self._report_pipe else []
        return [self._process.sentinel, *pipes] if self._process else []

    def poll(self) -> None:
        """Read the consumer's device report, and reap the process if it has exited."""
        if self._report_pipe and self._report_pipe.poll():
            with self._report_pipe, suppress(EOFError, OSError):
                self._start_at = time.monotonic() + RESTART_DELAY_S
                self.report, self._start_at = self._report_pipe.recv(), 0
            self._report_pipe = None
        if self._process and not self._report_pipe and (exit_code := self._process.exitcode) is not None:
            self._process.close()
            self._process, self.cannot_serve = None, exit_code == EXIT_CANNOT_SERVE
            if not (self.state.is_stopping or self.state.was_killed or self.cannot_serve):
                log.warning(
                    "consumer %s exited with status %d", self.name, exit_code, extra={"action": "restart"}
                )

    def is_suspended(self) -> bool:
        """Return whether a signal such as SIGSTOP has suspended the process."""
        with suppress(ChildProcessError):
            if self._process and self._process.pid:
                return bool(os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
        return False

    def terminate(self) -> None:
        """Make the consumer finish its task, claim no other, and exit."""
        self.state.is_stopping = True
        if self._process:
            self._process.terminate()

    def kill(self) -> None:
        """Kill the consumer. Its successor requeues any task that it held without counting an attempt."""
        if self._process:
            self._process.kill()
            self._process.join()
            self.state.was_killed = True
