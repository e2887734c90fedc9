"""Lets a signal stop a command at any time, without leaving temporary files."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hitmill.cli import EXIT_FAILED

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CLEANUP_TIMEOUT_S = 2.0
"""The time that a command has for its own cleanup, which includes cancelling a job on a server."""


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Handle SIGTERM and SIGHUP like Ctrl-C, unless they are ignored, as under nohup.

    Python cannot run a handler during a kernel, so a thread also receives the signal and exits the process.
    """
    signal_numbers = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=_exit_after_signal, args=(receiver,), daemon=True).start()
    previous_wakeup_fd = signal.set_wakeup_fd(sender.fileno())
    previous_handlers = {
        number: signal.signal(number, signal.default_int_handler) for number in signal_numbers
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_wakeup_fd)
        sender.close()


def _exit_after_signal(receiver: socket.socket) -> None:
    with receiver:
        if not any(byte[0] in STOP_SIGNALS for byte in iter(lambda: receiver.recv(1), b"")):
            return
    time.sleep(CLEANUP_TIMEOUT_S)
    try:
        from hitmill.writers import delete_temporary_files

        delete_temporary_files()
    finally:
        os._exit(EXIT_FAILED)
