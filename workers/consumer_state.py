"""The memory that a consumer process shares with the worker's main process."""

import ctypes
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from hitmill.store.jobs import RunningTask
from hitmill.store.records import TaskRecord


class ConsumerState(ctypes.Structure):
    """One consumer's state. It outlasts the process, so its successor can clean up after it.

    There is no lock, because the consumer can be killed at any time. Each field has one writer at a time.
    """

    progress: float
    _fields_ = (
        # Written by the consumer:
        ("message_count", ctypes.c_uint64),
        ("attempt", ctypes.c_uint64),  # The `message_count` of the running task, or 0 if there is none.
        ("task_id", ctypes.c_char * 128),
        ("lease", ctypes.c_uint64),
        ("progress", ctypes.c_double),
        ("step_count", ctypes.c_uint64),  # A change restarts the small queue's timeout.
        (
            "wait_count",
            ctypes.c_int64,
        ),  # Positive while the task compiles, or waits for Redis or the blob store.
        # Written by the main process:
        ("aborted_attempt", ctypes.c_uint64),  # An attempt that has lost its lease.
        ("was_killed", ctypes.c_bool),  # The main process killed the previous consumer.
        ("is_stopping", ctypes.c_bool),
    )

    @classmethod
    def allocate(cls) -> Self:
        """Return a zeroed instance that forked processes share."""
        state: Self = multiprocessing.RawValue(cls)
        return state

    @property
    def is_aborted(self) -> bool:
        return bool(self.attempt and self.attempt == self.aborted_attempt)

    @contextmanager
    def track_attempt(self, task: TaskRecord) -> Iterator[None]:
        """Publish ``task`` as running, so that the main process renews its lease."""
        self.task_id, self.lease, self.progress = task.id.encode(), task.lease, 0
        self.attempt = self.message_count
        try:
            yield
        finally:
            self.attempt = 0

    def get_running_task(self) -> tuple[int, RunningTask] | None:
        """Return the number and the task of the running attempt, or None. This is a seqlock read."""
        attempt = self.attempt
        task = RunningTask(self.task_id.decode(), self.lease, self.progress)
        return (attempt, task) if attempt and attempt == self.attempt else None
