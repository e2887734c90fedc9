"""The run of ``hitmill watch`` without a server. Its state is stored after each batch."""

import secrets
from pathlib import Path
from typing import Any

import pyarrow as pa

from hitmill.cli.watch_runs import WatchRun
from hitmill.pipeline.streams.state import dump_state, load_state
from hitmill.pipeline.streams.steps import BatchExecutor, FramingState, MergingState
from hitmill.result import Outcome
from hitmill.schemas.streams import StreamOptions, split_stream_options
from hitmill.writers import atomic_write


class LocalRun(WatchRun):
    """Clusters in this process, on ``device`` with ``threads``. It is the ``ResultStore`` of its state."""

    def __init__(self, *arguments: Any, device: str, threads: int | None) -> None:
        super().__init__(*arguments)
        self._executor = BatchExecutor(device, threads, max_concurrency=1)
        self._states: tuple[FramingState, MergingState] | None = None
        self._replaced_names: list[str] = []

    def process_batches(self) -> None:
        while self.checkpoint.pending and self._get_states()[0].next_index < self._get_batch_count():
            self._run_step()

    def close_run(self) -> Outcome:
        while (outcome := self._get_states()[1].outcome) is None:
            self._run_step()
        return outcome

    def save_result(self, table: pa.Table) -> str:
        """See ``ResultStore``."""
        with (
            atomic_write(self._state_directory / (name := secrets.token_hex(8)), is_durable=True) as path,
            pa.ipc.new_stream(str(path), table.schema) as writer,
        ):
            writer.write_table(table)
        return name

    def pop_result(self, key: str) -> pa.Table:
        """See ``ResultStore``."""
        self._replaced_names.append(key)
        return pa.ipc.open_stream((self._state_directory / Path(key).name).read_bytes()).read_all()

    def _get_batch_count(self) -> int:
        return self.checkpoint.first_index + len(self.checkpoint.pending)

    def _get_states(self) -> tuple[FramingState, MergingState]:
        """They are created on first use, because the first file can add the setting ``format``."""
        if self._states is None:
            options, settings = split_stream_options(StreamOptions, self._get_settings())
            framing, name = FramingState(settings, options), self.checkpoint.state_name
            self._states = (
                framing,
                load_state(self.pop_result(name), framing, self) if name else MergingState(),
            )
        return self._states

    def _run_step(self) -> None:
        """Process the next pending batch, or end the run if there is none."""
        checkpoint, (framing, merging) = self.checkpoint, self._get_states()
        batches = checkpoint.pending[framing.next_index - checkpoint.first_index :][:1]
        frame = (
            framing.frame_batches(map(self._follower.load_batch, batches))
            if batches
            else framing.finish_run()
        )
        if frame:
            for table in merging.merge_frame(
                frame, self._executor.cluster_batch(frame.batch, frame.detector)
            ):
                self._write_clusters(table)
        del checkpoint.pending[: framing.consumed_count - checkpoint.first_index]
        checkpoint.first_index = framing.consumed_count
        checkpoint.state_name = self.save_result(dump_state(framing, merging, self))
        self.save_checkpoint()
        for name in self._replaced_names:
            (self._state_directory / Path(name).name).unlink(missing_ok=True)
        self._replaced_names = [checkpoint.state_name]
