"""The resumable run behind ``hitmill watch``: a stream in this process, or on a service.

The output is a directory of Parquet files, each named after its first row. The checkpoint is replaced after a
file has been flushed to disk, so a kill or a power loss between the two only writes that file again.
"""

import secrets
from abc import ABC, abstractmethod
from dataclasses import fields
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, Field

from hitmill.cli.watch_directory import DirectoryFollower, FileBatch
from hitmill.client import Client, RemoteStream
from hitmill.readers import Upload
from hitmill.result import Outcome
from hitmill.writers import atomic_write, write_table
from hitmill.writers.atomic_file import sync_file

STATE_DIRECTORY_NAME = ".hitmill-watch"
CHECKPOINT_NAME = "checkpoint.json"
REMOTE_IDLE_TIMEOUT_S = 7 * 86400


class Checkpoint(BaseModel):
    """How far a run has come."""

    request: dict[str, str]
    """The directory, the server and the settings, which a resumed run must repeat."""
    run_id: str = Field(default_factory=lambda: secrets.token_hex(16))
    taken: dict[str, int] = Field(default_factory=dict)
    pending: list[FileBatch] = Field(default_factory=list)
    """The batches that the stream still needs, from the number ``first_index`` on."""
    first_index: int = 0
    row_count: int = 0
    format_name: str | None = None
    """Set for raw words without a signature."""
    stream_id: str | None = None
    state_name: str | None = None
    is_closed: bool = False


class WatchRun(ABC):
    """Passes the batches of ``checkpoint`` to a stream, and writes its clusters to ``output_directory``."""

    def __init__(
        self,
        output_directory: Path,
        checkpoint: Checkpoint,
        follower: DirectoryFollower,
        settings: dict[str, Any],
    ) -> None:
        self._output_directory, self._state_directory = (
            output_directory,
            output_directory / STATE_DIRECTORY_NAME,
        )
        self.checkpoint, self._follower, self._given_settings = checkpoint, follower, settings

    def add_batches(self, batches: list[FileBatch]) -> None:
        """Record ``batches`` before they are used, so that a resumed run cuts the files at the same bytes."""
        file_format = self._follower.get_format(batches[0].name)
        self.checkpoint.format_name = "raw" if file_format and file_format.name == "raw" else None
        self.checkpoint.pending += batches
        self.save_checkpoint()

    def save_checkpoint(self) -> None:
        """Replace the stored checkpoint."""
        with atomic_write(self._state_directory / CHECKPOINT_NAME, is_durable=True) as path:
            path.write_text(self.checkpoint.model_dump_json(), "utf-8")

    @abstractmethod
    def process_batches(self) -> None:
        """Process the pending batches, and write the clusters that have closed."""

    @abstractmethod
    def close_run(self) -> Outcome:
        """End the stream, write the remaining clusters, and return the outcome of the whole run."""

    def _get_settings(self) -> dict[str, Any]:
        format_name = self.checkpoint.format_name
        return self._given_settings | ({"format": format_name} if format_name else {})

    def _write_clusters(self, table: pa.Table) -> None:
        if len(table) or not self.checkpoint.row_count:  # A run without clusters has one empty file.
            path = self._output_directory / f"clusters-{self.checkpoint.row_count:015d}.parquet"
            write_table(table, path)
            sync_file(path)
            self.checkpoint.row_count += len(table)


class RemoteRun(WatchRun):
    """Sends the batches to a stream of ``client``, with the ``job_options`` ``name`` and ``tags``."""

    def __init__(self, *arguments: Any, client: Client, **job_options: Any) -> None:
        super().__init__(*arguments)
        self._client, self._job_options = client, job_options
        self._stream: RemoteStream | None = None

    def process_batches(self) -> None:
        checkpoint = self.checkpoint
        while checkpoint.pending:
            batch = self._follower.load_batch(checkpoint.pending[0])
            self._open_stream().send(
                batch.data if isinstance(batch, Upload) else batch, checkpoint.first_index
            )
            checkpoint.pending, checkpoint.first_index = checkpoint.pending[1:], checkpoint.first_index + 1
            self.save_checkpoint()
        while checkpoint.stream_id and len(table := self._open_stream().fetch_clusters(checkpoint.row_count)):
            self._write_clusters(table)
            self.save_checkpoint()

    def close_run(self) -> Outcome:
        stream = self._open_stream()
        stream.close(self.checkpoint.first_index)
        for table in stream.iterate_clusters(self.checkpoint.row_count):
            self._write_clusters(table)
            self.save_checkpoint()
        self._write_clusters(stream.fetch_clusters(self.checkpoint.row_count))
        job = stream.status()
        return Outcome(**{field.name: getattr(job, field.name) for field in fields(Outcome)})

    def _open_stream(self) -> RemoteStream:
        checkpoint = self.checkpoint
        if checkpoint.stream_id is None:
            self.save_checkpoint()  # It holds the idempotency key.
            options: dict[str, Any] = {
                "idempotency_key": checkpoint.run_id,
                "idle_timeout_s": REMOTE_IDLE_TIMEOUT_S,
            }
            checkpoint.stream_id = self._client.open_stream(
                **options, **self._job_options, **self._get_settings()
            ).id
        self._stream = self._stream or self._client.stream(checkpoint.stream_id)
        return self._stream
