"""Partitions a stream at a watermark: the lowest key that a later hit may have."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import floor, isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitmill.detectors.base import Detector
from hitmill.detectors.batch import HitBatch, RowChunk
from hitmill.detectors.columns import take_rows
from hitmill.detectors.registry import create_detector
from hitmill.pipeline import limits
from hitmill.pipeline.geometry import load_geometry
from hitmill.pipeline.partitioning import HitBuffer, Key, create_boundary
from hitmill.readers import Hits
from hitmill.readers.stream import StreamBlock
from hitmill.schemas.errors import InputError

MAX_TIME_WALK_NS = 1e7
"""Edges are kept this long after the hits that follow them, whose times a correction may lower."""
SCATTERED_TAIL_ROWS = 512
"""The merger outputs a batch's contiguous rows only all at once, so its last rows are passed as scattered."""


@dataclass
class Frame:
    """The hits between two watermarks, with what is needed to cluster and to output them."""

    batch: HitBatch
    detector: Detector
    edges: NDArray[np.float64] | None
    """The TDC edges that were read since the previous frame."""
    min_time: float
    """No cluster of this batch or a later one has an earlier time."""
    row_count: int
    """The number of hits that were read so far."""
    is_last: bool


class StreamFramer:
    """Holds each hit until the watermark has passed it. The watermark follows the latest hit.

    Args:
        max_lateness: See ``StreamOptions``.
        max_buffered_rows: The limit on the hits above the watermark, or None.

    Attributes:
        source: The settings and the columns of the stream, without any hits. None before the first block.
        new_row_count: The number of hits that were added since the last frame.
    """

    def __init__(self, max_lateness: float, max_buffered_rows: int | None = None) -> None:
        self._max_lateness, self._max_buffered_rows = max_lateness, max_buffered_rows
        self.source: Hits | None = None
        self._detector: Detector | None = None
        self.new_row_count = self._row_count = 0
        self._names: list[str] = []
        self._buffer = HitBuffer([])
        self._watermark: Key = ()
        self._lower_key: Key = ()
        self._edges: list[NDArray[np.float64]] | None = None

    def get_detector(self) -> Detector:
        """Return the detector of ``source``. Raise ``InputError`` if a table setting is invalid."""
        assert self.source is not None
        if self._detector is None:  # Both calls may add text ids, which only the reader's thread may do.
            self._detector = create_detector(self.source)
            load_geometry(self.source)
        return self._detector

    def add_block(self, block: StreamBlock) -> None:
        """Take the next hits and edges.

        Raises:
            InputError: A hit or an edge is below the watermark, or the hits have no column to order them by.
        """
        hits = block.hits
        if not self._row_count:
            self._set_source(hits)
        if block.edges is not None:
            if len(block.edges) and self._names == ["time"]:
                self._check_key((block.edges[0].item(),), "A TDC edge")
            self._edges = [*(self._edges or []), block.edges]
        if not len(hits):
            return
        incoming = HitBuffer(self._names, [RowChunk.from_hits(hits)])
        self._check_key(
            incoming.entries[0][0], f"A hit in rows {hits.first_row} to {hits.first_row + len(hits) - 1}"
        )
        self._buffer.entries += incoming.entries
        self._watermark = max(self._watermark, self._compute_watermark(hits))
        self.new_row_count += len(hits)
        self._row_count += len(hits)

    def pop_frame(self) -> Frame | None:
        """Return the hits below the watermark, or None if it has not moved.

        Raises:
            InputError: More than ``max_buffered_rows`` hits remain.
        """
        self.new_row_count, frame = 0, None
        if self._watermark > self._lower_key:
            frame = self._create_frame(self._buffer.pop_below(self._watermark), self._watermark)
        row_count = sum(len(chunk.rows) for _, chunk in self._buffer.entries)
        if row_count > (self._max_buffered_rows or limits.MAX_BATCH_ROWS):
            raise InputError(
                f"{row_count:,} hits wait because a later hit could still precede them, which exceeds the "
                "limit. Give `max_lateness` in the unit of the time column, or send smaller events."
            )
        return frame

    def pop_last_frame(self) -> Frame:
        """Return all remaining hits. At least one block must have been added."""
        return self._create_frame(self._buffer.pop_all(), ())

    def _set_source(self, hits: Hits) -> None:
        self.source, self._detector = replace(hits, columns=take_rows(hits.columns, np.empty(0, int))), None
        if not len(hits):
            return
        self._names = [name for name in self.get_detector().sort_keys if name in hits.columns]
        self._buffer = HitBuffer(self._names)
        if not self._names and "event" not in hits.settings.columns:
            raise InputError(
                "A stream needs an `event` column, or a `time` column and a `time_window`, or else the hits "
                "of all batches would be merged. If all are one event, set `event` to no column in `columns`."
            )

    def _check_key(self, key: Key, subject: str) -> None:
        if not key < self._watermark:
            return
        assert self.source is not None
        if self._names[0] == "event" and key[0] < self._watermark[0]:
            events: Sequence[Any] = [key[0], self._watermark[0]]
            if texts := self.source.categories.get("event"):
                events = [repr(texts[event]) for event in events]
            raise InputError(
                f"{subject} has the event {events[0]}, but an earlier batch reached the event {events[1]}. "
                "A stream cannot go back: send the events in ascending order, or cluster the finished run."
            )
        lateness = self._watermark[-1] - key[-1] + self._max_lateness
        raise InputError(
            f"{subject} has the time {key[-1]}, which is {lateness:g} before the latest hit of an earlier "
            f"batch. A stream cannot go back: raise `max_lateness` (now {self._max_lateness:g}), or cluster "
            "the finished run."
        )

    def _compute_watermark(self, hits: Hits) -> Key:
        key: list[Any] = []
        is_latest = None
        for name in self._names:
            values = hits.columns[name] if is_latest is None else hits.columns[name][is_latest]
            latest = values.max().item()
            if name != "time":
                is_latest = values == latest if name != self._names[-1] else None
                key.append(latest)
            elif values.dtype.kind != "f":
                key.append(max(latest - floor(self._max_lateness), int(np.iinfo(values.dtype).min)))
            elif isfinite(latest):  # A comparison would round the key to the column's type.
                lowest = float(np.finfo(values.dtype).min)
                key.append(values.dtype.type(max(latest - self._max_lateness, lowest)).item())
            else:
                row = hits.get_input_row(int(np.isfinite(hits.columns[name]).argmin()))
                raise InputError(f"row {row}: the time must be finite. Correct or remove the row.")
        return tuple(key)

    def _create_frame(self, chunks: list[RowChunk], upper_key: Key) -> Frame:
        assert self.source is not None
        sides = (self._lower_key, False), (upper_key, True)
        boundaries = [create_boundary(self._names, key, side) for key, side in sides if key]
        waiting = self._buffer.entries
        complete_row_count = int(waiting[0][1].rows[0]) if waiting else self._row_count
        if upper_key and "time" in self._names:
            chunks = _scatter_rows(chunks, complete_row_count - SCATTERED_TAIL_ROWS)
        edges = None if self._edges is None else np.concatenate([np.empty(0), *self._edges])
        has_time_key = self._lower_key and self._names == ["time"]
        min_time = self._lower_key[0] - MAX_TIME_WALK_NS if has_time_key else -np.inf
        self._lower_key, self._edges = upper_key, None if edges is None else []
        batch = HitBatch(self.source, chunks, boundaries, complete_row_count)
        if len(batch.chunks) > 1:
            batch = _concatenate_chunks(batch)
        return Frame(batch, self.get_detector(), edges, min_time, self._row_count, is_last=not upper_key)


def _scatter_rows(chunks: list[RowChunk], first_row: int) -> list[RowChunk]:
    """Return ``chunks`` with an index array in place of each range of rows from ``first_row`` on."""
    scattered = []
    for chunk in chunks:
        if isinstance(chunk.rows, range) and chunk.rows.stop > first_row:
            length = max(first_row - chunk.rows.start, 0)
            tail_rows = np.arange(chunk.rows.start + length, chunk.rows.stop)
            scattered += [chunk.slice(0, length), RowChunk(chunk.slice(length, None).columns, tail_rows)]
        else:
            scattered.append(chunk)
    return scattered


def _concatenate_chunks(batch: HitBatch) -> HitBatch:
    """Return ``batch`` with its chunks as views of its columns, so that the blocks can be freed now."""
    bounds = pairwise(accumulate((len(chunk.rows) for chunk in batch.chunks), initial=0))
    chunks = [
        RowChunk(take_rows(batch.columns, slice(start, stop)), chunk.rows)
        for chunk, (start, stop) in zip(batch.chunks, bounds, strict=True)
    ]
    joined = HitBatch(batch.source, chunks, batch.boundaries, batch.complete_row_count)
    joined.columns = batch.columns
    return joined
