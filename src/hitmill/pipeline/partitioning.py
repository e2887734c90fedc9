"""Partitions an input into batches: while it is read, by row position, or by the values of all its hits."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from hitmill.detectors.base import Detector
from hitmill.detectors.batch import (
    Boundary,
    HitBatch,
    RowChunk,
    SummarizedColumns,
    get_summary_ranges,
    sample_times,
)
from hitmill.detectors.columns import HOST, Columns
from hitmill.kernels.language import Array
from hitmill.kernels.targets.base import Target
from hitmill.kernels.targets.cpu import parallel_map
from hitmill.pipeline import limits
from hitmill.pipeline.batch import select_within, split_chunk
from hitmill.readers import Hits
from hitmill.schemas.errors import InputError

SAMPLES_PER_BATCH = 32

Key = tuple[Any, ...]
"""Values of the leading partition keys. The empty key is below all others."""


class LateHitsError(Exception):
    """Hits were read after the batch that they belong to. Read again, passing ``chunks`` as known."""

    def __init__(self, chunks: list[RowChunk]) -> None:
        super().__init__()
        self.chunks = chunks


def create_boundary(names: Sequence[str], key: Key, is_upper: bool) -> Boundary:
    """Return the boundary at ``key``, which has values for the first of ``names``."""
    return Boundary(dict(zip(names, key, strict=False)), is_upper)


def _count_rows(chunks: Iterable[RowChunk]) -> int:
    return sum(len(chunk.rows) for chunk in chunks)


def _reduce(operation: np.ufunc, values: Array) -> Any:
    """Apply ``np.fmin`` or ``np.fmax``. Validation reports a NaN later; a device decoder produces none."""
    if isinstance(values, np.ndarray):
        return operation.reduce(values).item()
    return (values.min() if operation is np.fmin else values.max()).item()


def _find_latest_time(columns: Columns) -> Any:
    time_range = get_summary_ranges(columns).get("time")
    return time_range[1] if time_range else _reduce(np.fmax, columns["time"])


def _estimate_count(columns: Columns, compare: np.ufunc, time: Any) -> float:
    """Estimate the number of hits for which ``compare(their time, time)`` holds."""
    sample = sample_times(columns)
    return int(np.count_nonzero(compare(sample, time))) * len(columns["time"]) / len(sample)


class HitBuffer:
    """Hits that wait for their batch, as chunks with the minimum key of each."""

    def __init__(self, names: Sequence[str], chunks: Iterable[RowChunk] = ()) -> None:
        self._names = names
        self.entries = [(self.find_minimum_key(chunk), chunk) for chunk in chunks]

    def find_minimum_key(self, chunk: RowChunk) -> Key:
        """Return the lexicographically smallest key of a non-empty chunk."""
        if len(self._names) == 1 and (key_range := get_summary_ranges(chunk.columns).get(self._names[0])):
            return key_range[:1]
        key, is_minimum = [], None
        for name in self._names:
            values = chunk.columns[name] if is_minimum is None else chunk.columns[name][is_minimum]
            key.append(_reduce(np.fmin, values))
            is_minimum = values == key[-1] if name != self._names[-1] else None
        return tuple(key)

    def pop_below(self, key: Key) -> list[RowChunk]:
        popped: list[RowChunk] = []
        entries, self.entries = self.entries, []
        for minimum, chunk in entries:
            if minimum >= key:
                self.entries.append((minimum, chunk))
            else:
                below, above = split_chunk(chunk, dict(zip(self._names, key, strict=False)))
                popped += below
                self.entries += HitBuffer(self._names, above).entries
        return popped

    def pop_all(self) -> list[RowChunk]:
        entries, self.entries = self.entries, []
        return [chunk for _, chunk in entries]

    def find_small_overlap(self, next_minimum: float, next_columns: Columns) -> Key:
        """Return the latest buffered time if few hits overlap in time with the next block, else ``()``."""
        buffered = [chunk.columns for _, chunk in self.entries]
        latest = max([next_minimum, *map(_find_latest_time, buffered)])
        overlap_count = _estimate_count(next_columns, np.less_equal, latest)
        overlap_count += sum(_estimate_count(columns, np.greater_equal, next_minimum) for columns in buffered)
        return (latest,) if overlap_count <= limits.MAX_OVERLAP_FRACTION * len(next_columns["time"]) else ()


def partition_stream(
    source: Hits,
    later_blocks: Iterator[Hits],
    detector: Detector,
    target: Target,
    min_row_count: int,
    known_late: list[RowChunk] | None,
    collect_late: bool,
    max_buffered_rows: int | None = None,
) -> Iterator[HitBatch]:
    """Yield the batches of an input that is roughly sorted by ``detector.sort_keys``, as it is read.

    After ``min_row_count`` rows, the minimum key of the next block becomes a boundary, so disorder within the
    length of a block is free. Where the blocks of a time series barely overlap, no hit is moved across the
    boundary, which saves a copy: the next lower boundary is the latest time so far, and the merger links the
    overlap.

    Args:
        source: The first block.
        later_blocks: The other blocks.
        detector: Supplies the keys.
        target: The GPU on which a format has decoded the blocks, if it has.
        min_row_count: The minimum number of input rows between two boundaries.
        known_late: The late hits of a previous reading. The boundaries repeat, and each joins its batch.
        collect_late: Whether to read on after a late hit, to report them all.
        max_buffered_rows: The limit on the hits that wait for their batch, besides the latest block.

    Raises:
        LateHitsError: A hit lies below a boundary whose batch was already yielded.
        InputError: The late hits differ from ``known_late``, or more than ``max_buffered_rows`` wait.
    """
    if not (second := list(islice(later_blocks, 1))):
        yield HitBatch.from_hits(source)
        return
    names = [name for name in detector.sort_keys if name in source.columns]
    may_overlap = names == ["time"] and detector.allows_time_overlap
    buffered, preloaded = HitBuffer(names), HitBuffer(names, known_late or [])
    unmatched_count = _count_rows(known_late or [])
    new_late: list[RowChunk] = []
    lower: list[Boundary] = []
    key: Key = ()
    max_key: Key = ()
    boundary_row = max_block_length = 0
    for block in chain([source, second.pop()], later_blocks):
        chunk = RowChunk.from_hits(block)
        if not isinstance(next(iter(chunk.columns.values())), np.ndarray):
            chunk = chunk._replace(columns=SummarizedColumns(chunk.columns, target, chunk.columns))
        elif may_overlap:
            chunk = chunk._replace(columns=SummarizedColumns(chunk.columns, HOST, names))
        incoming = HitBuffer(names, [chunk])
        late = incoming.pop_below(key)
        unmatched_count -= _count_rows(late)
        if late and known_late is None:
            if not collect_late:
                raise LateHitsError([])
            new_late += late
        if max_buffered_rows is not None:
            waiting = chain(new_late, (chunk for _, chunk in buffered.entries + preloaded.entries))
            if _count_rows(waiting) > max_buffered_rows:
                raise InputError(
                    f"More than {max_buffered_rows:,} hits would have to be in memory at once, which is the "
                    f"limit here. Sort the hits by {' and '.join(detector.sort_keys)}, or split the input."
                )
        next_key = min((minimum for minimum, _ in incoming.entries), default=key)
        if next_key[:1] != key[:1]:
            next_key = next_key[:1]  # A boundary between two events leaves nothing to merge.
        max_block_length = max(max_block_length, len(block))
        is_short = 2 * len(block) < max_block_length  # It looks too few rows ahead to set a boundary.
        if block.first_row - boundary_row < min_row_count or is_short or not next_key > key:
            buffered.entries += incoming.entries
            continue
        key, boundary_row = next_key, block.first_row
        overlap = buffered.find_small_overlap(key[0], chunk.columns) if may_overlap else ()
        chunks = (buffered.pop_all() if overlap else buffered.pop_below(key)) + preloaded.pop_below(key)
        max_key = max(max_key, overlap, key)
        buffered.entries += incoming.entries
        if new_late:
            buffered.entries.clear()
        elif chunks:
            boundaries = [*lower, create_boundary(names, key, is_upper=True)]
            yield HitBatch(source, chunks, boundaries, int(buffered.entries[0][1].rows[0]))
            lower = [create_boundary(names, max_key, is_upper=False)]
    if new_late:
        raise LateHitsError(new_late)
    if unmatched_count:
        raise InputError("The input changed between two readings. Wait until it is completely written.")
    yield HitBatch(source, buffered.pop_all() + preloaded.pop_all(), lower)


def partition_by_position(hits: Hits, detector: Detector, batch_count: int) -> list[HitBatch]:
    """Slice a sorted host table into about ``batch_count`` batches, reading only rows near the cuts.

    The boundaries assume the order that a sample suggests. Each batch carries that assumption as
    ``expected_ranges``, and the detector verifies it on the device.

    Returns:
        The batches, or an empty list if the table does not look sorted.
    """
    ids: dict[str, Any] = {}
    for name in (name for name in detector.partition_keys if name in hits.columns):
        values = hits.columns[name]
        if values[0] != values[-1]:
            break
        ids[name] = values[0].item()
    else:
        return []
    sample = values[:: len(values) // (batch_count * SAMPLES_PER_BATCH) + 1]
    if not (sample[:-1] <= sample[1:]).all() or (name == "time" and not detector.allows_time_overlap):
        return []
    cuts, probe_length = np.arange(1, batch_count) * len(values) // batch_count, limits.PROBE_ROWS
    if name != "time":  # Binary search moves each cut back to the first row of its value.
        cuts, probe_length = values.searchsorted(values[cuts]), 1
    row_ranges = list(pairwise(sorted({0, *cuts.tolist(), len(values)})))
    minima = [values[start:stop][:probe_length].min().item() for start, stop in row_ranges]
    maxima = [values[start:stop][-probe_length:].max().item() for start, stop in row_ranges]
    may_overlap = name == "time"
    if len(row_ranges) < 2 or not (_is_ascending(minima) and _is_ascending(maxima)):
        return []
    if not may_overlap and any(high >= low for high, low in zip(maxima, minima[1:], strict=False)):
        return []
    whole, batches = RowChunk.from_hits(hits), []
    for index, (start, stop) in enumerate(row_ranges):
        boundaries = [Boundary(ids | {name: value}, False) for value in maxima[:index][-1:]]
        boundaries += [Boundary(ids | {name: value}, True) for value in minima[index + 1 : index + 2]]
        expected = {key: (value, value) for key, value in ids.items()} | {
            name: (minima[index], maxima[index])
        }
        batches.append(HitBatch(hits, [whole.slice(start, stop)], boundaries, stop, expected))
    return batches


def _is_ascending(values: list[Any]) -> bool:
    return all(map(isfinite, values)) and values == sorted(values)


class Partition(NamedTuple):
    """A batch that is not selected yet: the hits within ``boundaries``, among rows ``start`` to ``stop``."""

    boundaries: list[Boundary]
    start: int
    stop: int
    complete_row_count: int = 0

    def create_batch(self, source: Hits, chunks: Iterable[RowChunk] | None = None) -> HitBatch:
        """Select the partition from ``chunks``, or by default from ``source``, which is the whole input."""
        chunks = [RowChunk.from_hits(source).slice(self.start, self.stop)] if chunks is None else chunks
        return HitBatch(
            source, select_within(chunks, self.boundaries), self.boundaries, self.complete_row_count
        )


def split_into_blocks(hits: Hits, block_length: int) -> list[RowChunk]:
    """Return consecutive views of ``hits`` with ``block_length`` rows each."""
    whole = RowChunk.from_hits(hits)
    return [whole.slice(start, start + block_length) for start in range(0, len(hits), block_length)]


def partition_by_value(
    blocks: list[RowChunk], detector: Detector, batch_count: int, threads: int
) -> list[Partition]:
    """Partition host hits in any order at sampled quantiles of their first two partition keys.

    Args:
        blocks: All hits, in non-empty blocks. A partition searches the blocks whose key range meets its own.
        detector: Supplies the keys.
        batch_count: The approximate number of partitions.
        threads: The number of threads that compute the key ranges.

    Returns:
        The partitions, or a single one if the row order would make several slower.
    """
    row_count = _count_rows(blocks)
    whole = [Partition([], 0, row_count)]
    names = [name for name in detector.partition_keys if blocks and name in blocks[0].columns]
    names = names[: 2 if "event" in names else 1]
    if not names or batch_count < 2:
        return whole

    stride = max(row_count // (batch_count * SAMPLES_PER_BATCH), 1)
    sample = sorted(
        key
        for block in blocks
        for key in zip(*(block.columns[name][::stride].tolist() for name in names), strict=True)
    )
    quantiles = (sample[len(sample) * index // batch_count] for index in range(batch_count))
    keys = [
        key[:1] if detector.orders_by_first_hit and key[0] != previous[0] else key
        for previous, key in pairwise(quantiles)
        if key > previous
    ]
    if not keys:
        return whole
    names = names[: max(map(len, keys))]

    def compute_key_range(block: RowChunk) -> tuple[Key, Key]:
        columns = [block.columns[name] for name in names]
        return tuple(c.min().item() for c in columns), tuple(c.max().item() for c in columns)

    key_ranges = parallel_map(compute_key_range, blocks, threads)
    if not all(isfinite(value) for minimum, maximum in key_ranges for value in minimum + maximum):
        return whole
    partitions, later_start = [], row_count
    for low, high in reversed(list(pairwise([(), *keys, ()]))):
        rows = [
            block.rows
            for block, (minimum, maximum) in zip(blocks, key_ranges, strict=True)
            if maximum >= low and (not high or minimum < high)
        ]
        if rows:
            sides = [create_boundary(names, key, upper) for key, upper in ((low, False), (high, True)) if key]
            partitions.append(Partition(sides, int(rows[0][0]), int(rows[-1][-1]) + 1, later_start))
            later_start = min(later_start, partitions[-1].start)
    # The clusters of shuffled hits would have to be put in order one by one.
    searched_count = sum(partition.stop - partition.start for partition in partitions)
    is_shuffled = searched_count > 1.5 * row_count + len(partitions) * max(len(b.rows) for b in blocks)
    return whole if is_shuffled and detector.orders_by_first_hit else partitions[::-1]
