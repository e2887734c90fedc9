"""``HitBatch``, the input of a detector: hit columns, their row indices in the input, and boundaries."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from math import isnan
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hitmill.detectors.columns import Columns, Indices, concatenate_rows, take_rows
from hitmill.kernels.targets.base import Target
from hitmill.readers import Hits

ValueRanges = Mapping[str, tuple[Any, Any]]
"""The minimum and maximum of each named column."""

NO_ROWS: Indices = np.empty(0, np.int64)
TIME_SAMPLE_ROWS = 1024


class UnexpectedRangeError(Exception):
    """A batch has values outside its ``expected_ranges``, so the input must be partitioned another way."""


class Boundary(NamedTuple):
    """A limit of a batch. Hits beyond it may belong to other batches."""

    key: dict[str, Any]
    """Values of some columns. Hits are compared with them lexicographically."""
    is_upper: bool

    @property
    def splits_event(self) -> bool:
        """Whether one event can have hits on both sides."""
        return set(self.key) != {"event"}


class SummarizedColumns(Columns):
    """Columns with what both partitioning and validation would read from them.

    On a GPU, one synchronisation fetches the summary. The columns must have rows. A selection of their rows
    is a plain dictionary again.

    Args:
        names: The columns that get a range.

    Attributes:
        ranges: The minimum and maximum of each of ``names`` that has no NaN.
        time_sample: The result of ``sample_times``, on the host, if there is a ``time``.
    """

    def __init__(self, columns: Columns, target: Target, names: Collection[str]) -> None:
        super().__init__(columns)
        if "time" in columns:
            self.time_sample = target.start_download(sample_times(columns))
        ranges = zip(names, target.compute_min_max([columns[name] for name in names]), strict=True)
        self.ranges = {name: extremes for name, extremes in ranges if not isnan(extremes[0])}


def get_summary_ranges(columns: Columns) -> ValueRanges:
    """Return the ranges that are known without reading ``columns``."""
    return columns.ranges if isinstance(columns, SummarizedColumns) else {}


def sample_times(columns: Columns) -> NDArray[Any]:
    """Return at most ``TIME_SAMPLE_ROWS`` evenly spaced values of the column ``time``."""
    if isinstance(columns, SummarizedColumns):
        return columns.time_sample
    return columns["time"][:: len(columns["time"]) // TIME_SAMPLE_ROWS + 1]


class RowChunk(NamedTuple):
    """Some hits, on the host or on a GPU, and their ascending row indices in the input."""

    columns: Columns
    rows: range | Indices

    @classmethod
    def from_hits(cls, hits: Hits) -> Self:
        """Return all of ``hits`` as one chunk."""
        return cls(hits.columns, range(hits.first_row, hits.first_row + len(hits)))

    def slice(self, start: int, stop: int | None) -> "RowChunk":
        """Return a view of the hits from index ``start`` to ``stop``."""
        return RowChunk(
            {name: self.columns[name][start:stop] for name in self.columns}, self.rows[start:stop]
        )


class BatchRows(NamedTuple):
    """The input rows of a batch: its longest contiguous range, and the scattered rows around that."""

    contiguous: range
    scattered: Indices
    offset: int
    """The number of scattered rows that precede the contiguous ones."""

    @classmethod
    def from_chunks(cls, chunks: Iterable[RowChunk]) -> Self:
        """Combine the rows of ascending, non-empty chunks. ``contiguous`` is empty only without any."""
        runs: list[range | Indices] = []
        for _, rows in chunks:
            if (
                runs
                and isinstance(runs[-1], range)
                and isinstance(rows, range)
                and runs[-1].stop == rows.start
            ):
                runs[-1] = range(runs[-1].start, rows.stop)
            else:
                runs.append(rows)
        if not runs or not isinstance(runs[0], range):
            runs[:1] = [range(runs[0][0], runs[0][0] + 1), runs[0][1:]] if runs else [range(0)]
        ranges = {index: run for index, run in enumerate(runs) if isinstance(run, range)}
        longest = max(ranges, key=lambda index: len(ranges[index]))
        del runs[longest]
        scattered = [np.arange(run.start, run.stop) if isinstance(run, range) else run for run in runs]
        return cls(ranges[longest], np.concatenate([NO_ROWS, *scattered]), sum(map(len, runs[:longest])))

    @property
    def contiguous_indices(self) -> slice:
        """The indices of the contiguous rows within the batch."""
        return slice(self.offset, self.offset + len(self.contiguous))

    def get_input_rows(self, indices: Indices) -> Indices:
        """Return the input rows of the hits at ascending ``indices`` of the batch."""
        start, stop = indices.searchsorted([self.offset, self.contiguous_indices.stop])
        before, after = self.scattered[indices[:start]], self.scattered[indices[stop:] - len(self.contiguous)]
        inside = indices[start:stop].astype(np.int64) + (self.contiguous.start - self.offset)
        return np.concatenate([before, inside, after])


class HitBatch:
    """The hits that one call of ``Detector.cluster_batch`` processes.

    Chunks are selected and concatenated on first use, so the thread that clusters the batch pays for that,
    and not the one that reads the input.

    Args:
        source: Any hits of the input. They supply the settings and the names and types of the columns.
        chunks: The hits, in ascending row order. May be a generator.
        boundaries: Empty if the batch is the whole input.
        complete_row_count: Every input row below this index is in this batch or an earlier one.
        expected_ranges: Value ranges that ``boundaries`` assume and that nothing has verified yet.
    """

    def __init__(
        self,
        source: Hits,
        chunks: Iterable[RowChunk],
        boundaries: Sequence[Boundary] = (),
        complete_row_count: int = 0,
        expected_ranges: ValueRanges | None = None,
    ) -> None:
        self.source, self._chunks, self.boundaries = source, chunks, boundaries
        self.complete_row_count, self.expected_ranges = complete_row_count, expected_ranges or {}

    @classmethod
    def from_hits(cls, hits: Hits) -> Self:
        """Return a whole input as one batch."""
        batch = cls(hits, map(RowChunk.from_hits, [hits]))
        batch.columns, batch.hit_count = hits.columns, len(hits)
        return batch

    @cached_property
    def chunks(self) -> list[RowChunk]:
        """The non-empty chunks."""
        return [chunk for chunk in self._chunks if len(chunk.rows)]

    @cached_property
    def hit_count(self) -> int:
        """The number of hits."""
        return sum(len(chunk.rows) for chunk in self.chunks)

    @cached_property
    def columns(self) -> Columns:
        """The hit columns under their standard names. They are views if the batch has one chunk."""
        return concatenate_rows([chunk.columns for chunk in self.chunks]) or take_rows(
            self.source.columns, slice(0)
        )

    @cached_property
    def rows(self) -> BatchRows:
        """The input row of each hit."""
        return BatchRows.from_chunks(self.chunks)

    def get_known_ranges(self) -> dict[str, tuple[Any, Any]]:
        """Return the range of each column that the summaries of all chunks cover."""
        known = [get_summary_ranges(chunk.columns) for chunk in self.chunks] or [{}]
        names = [name for name in known[0] if all(name in ranges for ranges in known)]
        extremes = {name: [value for ranges in known for value in ranges[name]] for name in names}
        return {name: (min(values), max(values)) for name, values in extremes.items()}

    def get_input_row(self, index: int) -> int:
        """Return the input row of the hit at ``index``, for an error message."""
        return int(self.rows.get_input_rows(np.array([index]))[0])

    def verify_ranges(self, ranges: ValueRanges) -> None:
        """Compare the measured ``ranges`` with ``expected_ranges``, whose names they must include.

        Raises:
            UnexpectedRangeError: A measured range is not inside the expected one.
        """
        for name, (minimum, maximum) in self.expected_ranges.items():
            if not minimum <= ranges[name][0] <= ranges[name][1] <= maximum:
                raise UnexpectedRangeError(name)
