"""Batches for streams, and a stream that keeps nothing but its stored state between them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

import hitmill
from hitmill.detectors.registry import create_detector
from hitmill.pipeline.streams import state
from hitmill.pipeline.streams.steps import BatchExecutor, FramingState, MergingState
from hitmill.schemas.streams import StreamOptions, split_stream_options
from support.batches import assert_same_result


class StoredStream:
    """Restores the state before each batch, and passes each frame as if to another worker.

    ``blobs`` has the stored bytes: the state under ``"state"``, and the results that it refers to.
    """

    def __init__(self, settings, blobs=None):
        self.options, self.settings = split_stream_options(StreamOptions, settings)
        self._executor = BatchExecutor(self.settings.pop("device", "cpu"), 1, max_concurrency=1)
        self.blobs, self.outcome, self.state_sizes = dict(blobs or {}), None, []

    def save_result(self, table, key=None):
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        key = key or str(max(map(int, self.blobs.keys() - {"state"}), default=0) + 1)
        self.blobs[key] = sink.getvalue().to_pybytes()
        return key

    def pop_result(self, key):
        return pa.ipc.open_stream(self.blobs.pop(key)).read_all()

    def load_state(self):
        framing = FramingState(self.settings, self.options)
        if "state" not in self.blobs:
            return framing, MergingState()
        return framing, state.load_state(pa.ipc.open_stream(self.blobs["state"]).read_all(), framing, self)

    def run(self, batches, is_closed=True):
        """Continue with all of ``batches`` that are still needed, and return the new tables."""
        tables = []
        while True:
            framing, merging = self.load_state()
            self.outcome, pending = merging.outcome, batches[framing.next_index :][:1]
            if self.outcome or not (pending or is_closed):
                return tables
            if frame := framing.frame_batches(pending) if pending else framing.finish_run():
                other_framing = FramingState(self.settings, self.options)
                batch = state.load_batch(state.dump_batch(frame.batch, framing), other_framing)
                results = state.dump_results(
                    self._executor.cluster_batch(batch, create_detector(batch.source))
                )
                tables += merging.merge_frame(frame, state.load_results(results))
            self.save_result(state.dump_state(framing, merging, self), "state")
            self.state_sizes.append(len(self.blobs["state"]))


def assert_same_as_one_call(streamed, hits, **settings):
    """``streamed`` is a stream's tables and its outcome."""
    tables, outcome = streamed
    expected = hitmill.cluster(hits, labels=False, **settings)
    assert_same_result(replace(expected, **vars(outcome), clusters=pa.concat_tables(tables)), expected)


def split_rows(columns, cuts):
    parts = {name: np.split(values, cuts) for name, values in columns.items()}
    return [{name: parts[name][index] for name in parts} for index in range(len(cuts) + 1)]


def split_bytes(data, count, seed=0):
    cuts = [0, *np.sort(np.random.default_rng(seed).integers(0, len(data), count - 1)), None]
    return [data[start:stop] for start, stop in pairwise(cuts)]
