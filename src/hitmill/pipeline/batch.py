"""Selects hits by partition key, and splits batches. NumPy passes CuPy arrays on to CuPy throughout."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hitmill.detectors.batch import Boundary, HitBatch, RowChunk
from hitmill.detectors.columns import HOST, Columns, find_longest_gap, take_rows
from hitmill.kernels.language import Array


def _is_below(columns: Columns, key: dict[str, Any]) -> Array:
    """Return which hits compare below ``key``. A NaN never does."""
    below = None
    for name, value in reversed(key.items()):
        column = columns[name]
        below = column < value if below is None else (column < value) | ((column == value) & below)
    return below


def _take(chunk: RowChunk, indices: Array) -> RowChunk:
    host_indices = HOST.upload(indices)
    rows = host_indices + chunk.rows.start if isinstance(chunk.rows, range) else chunk.rows[host_indices]
    is_contiguous = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    return RowChunk(
        take_rows(chunk.columns, indices), range(rows[0], rows[-1] + 1) if is_contiguous else rows
    )


def _select(chunk: RowChunk, mask: Array) -> list[RowChunk]:
    """Return the hits where ``mask`` is true. If they are many, their longest contiguous run is a view."""
    count, length = int(np.count_nonzero(mask)), len(mask)
    if count in (0, length):
        return [chunk] if count else []
    if 4 * count < length:  # A view would keep all the other hits in memory.
        return [_take(chunk, np.flatnonzero(mask))]
    first = int(mask.argmax())
    if mask[first : first + count].all():
        return [chunk.slice(first, first + count)]
    run = find_longest_gap(HOST.upload(np.flatnonzero(~mask[first:])) + first, first, length)
    before, after = np.flatnonzero(mask[: run.start]), np.flatnonzero(mask[run.stop :]) + run.stop
    selected = _take(chunk, before), chunk.slice(run.start, run.stop), _take(chunk, after)
    return [subset for subset in selected if len(subset.rows)]


def split_chunk(chunk: RowChunk, key: dict[str, Any]) -> tuple[list[RowChunk], list[RowChunk]]:
    """Return the hits of ``chunk`` that compare below ``key``, and the others."""
    below = _is_below(chunk.columns, key)
    return _select(chunk, below), _select(chunk, ~below)


def select_within(chunks: Iterable[RowChunk], boundaries: Sequence[Boundary]) -> Iterator[RowChunk]:
    """Yield the hits of ``chunks`` that lie within all ``boundaries``."""
    for chunk in chunks:
        mask = None
        for key, is_upper in boundaries:
            side = _is_below(chunk.columns, key) if is_upper else ~_is_below(chunk.columns, key)
            mask = side if mask is None else mask & side
        yield from [chunk] if mask is None else _select(chunk, mask)


def split_batch(batch: HitBatch, names: Iterable[str]) -> list[HitBatch]:
    """Split ``batch`` at the median of the first column in ``names`` that has two distinct values.

    Returns:
        The lower and the upper half, or an empty list if no column has two values.
    """
    for name in names:
        values = batch.columns.get(name)
        if values is None or not len(values) or not (minimum := values.min()) < values.max():
            continue
        sample = np.sort(HOST.upload(values[:: len(values) // 1024 + 1]))
        key = {name: max(sample[len(sample) // 2].item(), values[values > minimum].min().item())}
        del batch.columns  # The halves concatenate their own copies.
        return [
            HitBatch(
                batch.source,
                select_within(batch.chunks, [boundary]),
                [*batch.boundaries, boundary],
                expected_ranges=batch.expected_ranges,
            )
            for boundary in (Boundary(key, is_upper=True), Boundary(key, is_upper=False))
        ]
    return []
