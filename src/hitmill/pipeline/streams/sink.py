"""The sink of a stream: it collects the tables of closed clusters until the caller takes them."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from hitmill.detectors.base import BatchResult, HoldResult, OutputChunk
from hitmill.pipeline.sinks import Sink
from hitmill.pipeline.streams.framing import Frame
from hitmill.result import Outcome
from hitmill.schemas.counters import Counters


class StreamSink(Sink[Outcome]):
    """Converts output chunks to tables, with only the TDC edges that unfinished frames may need.

    Args:
        hold_result: Keeps a result that waits behind an open cluster.

    Attributes:
        row_count: The number of clusters that ``pop_table`` would return.
    """

    with_labels = False

    def __init__(self, hold_result: HoldResult) -> None:
        self._hold_result = hold_result
        self._tables: list[pa.Table] = []
        self._edges: np.ndarray | None = None
        self._frames: deque[tuple[int, float]] = deque()
        """The ``row_count`` and ``min_time`` of each frame that has clusters left to output."""
        self._output_row_count = 0
        """All clusters that start in an earlier input row have been output."""
        self.row_count = 0

    def add_frame(self, frame: Frame) -> None:
        """Take the edges of ``frame``, and discard those that precede all unfinished frames."""
        if frame.edges is None:
            return
        self._frames.append((frame.row_count, frame.min_time))
        while len(self._frames) > 1 and self._frames[0][0] <= self._output_row_count:
            self._frames.popleft()
        edges = np.empty(0) if self._edges is None else self._edges
        edges = edges[max(int(edges.searchsorted(self._frames[0][1], "right")) - 1, 0) :]
        self._edges = np.sort(np.concatenate([edges, frame.edges]), kind="stable")
        self.source = replace(frame.batch.source, triggers=self._edges)

    def hold_result(self, result: BatchResult) -> Callable[[], BatchResult]:
        return self._hold_result(result)

    def write(self, chunk: OutputChunk) -> None:
        self._tables.append(self._create_table(chunk.tables["clusters"]))
        self.row_count += len(self._tables[-1])
        self._output_row_count = max(self._output_row_count, chunk.rows.stop)

    def pop_table(self) -> pa.Table | None:
        """Return the chunks since the last call as one table, which may be empty, or None without any."""
        tables, self._tables, self.row_count = self._tables, [], 0
        return pa.concat_tables(tables) if tables else None

    def finish(self, counters: Counters) -> Outcome:
        return Outcome(**self._get_outcome_fields(counters))
