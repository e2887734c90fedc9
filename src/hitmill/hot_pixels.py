"""Counts each pixel's hits over a run, and finds the pixels that fire far more often than those nearby."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from hitmill.arrays import Array, ColumnLocation, is_text, to_array, to_arrow
from hitmill.grouped_sums import sum_by_key
from hitmill.readers.dataset import ColumnTypes, open_batches, retry_with_wider_types
from hitmill.readers.hits import Hits
from hitmill.schemas.errors import InputError

RADIUS = 2
CANDIDATES_PER_CHUNK = 2**16
BATCH_ROWS = 2**21
MAX_UNCOMPRESSED_SPAN = 2**15
MAX_PARAMETER = 1e9


def find_hot_pixels(hits: Any, *, factor: float = 5, sigmas: float = 5, **settings: Any) -> pa.Table:
    """Find the pixels with more than ``L + sigmas * sqrt(L)`` hits, where ``L = factor * typical``.

    ``typical`` is the median count of the other pixels in the 5 x 5 square, and at least 1. Files are read in
    batches, so memory grows only with the number of pixels that fired.

    Args:
        hits: Any input of ``hitmill.cluster``.
        factor: At least 1.
        sigmas: At least 0.
        settings: ``detector`` and the settings that say how to read the hits, such as ``file_role``.

    Returns:
        A table for the setting ``mask``: ``module`` (if the hits have one), ``x``, ``y``, ``hits`` and
        ``typical``.

    Raises:
        InputError: The hits or a parameter are invalid, or the detector has no pixels.

    Example:
        >>> find_hot_pixels({"x": [3] * 20 + [0, 9], "y": [4] * 20 + [0, 9]}).to_pylist()
        [{'x': 3, 'y': 4, 'hits': 20, 'typical': 1.0}]
    """
    for name, value, minimum in (("factor", factor, 1), ("sigmas", sigmas, 0)):
        if not (isinstance(value, Real) and minimum <= float(value) <= MAX_PARAMETER):
            raise InputError(f"`{name}` must be a number from {minimum} to 10^9, got {value!r:.40}.")
    return select_hot_pixels(count_hits(hits, settings), factor, sigmas, is_sorted=True)


def count_hits(source: Any, raw_settings: Mapping[str, Any]) -> pa.Table:
    """Count the hits of each pixel.

    Args:
        source: Any input of ``hitmill.cluster``.
        raw_settings: ``detector`` and that detector's settings.

    Returns:
        ``module`` (if the input has one), ``x``, ``y`` and ``hits``, for each pixel that fired, in order.

    Raises:
        InputError: The input is invalid, or the detector has no pixels.
    """

    def count_batches(types: ColumnTypes) -> pa.Table:
        counts: list[pa.Table] = []
        for batch in open_batches(source, raw_settings, BATCH_ROWS, types, purpose="count"):
            counts.append(_count_batch(batch))
            if sum(map(len, counts[1:])) > len(counts[0]):  # Merging at each doubling takes linear time.
                counts = [_merge_counts(counts)]
        return _merge_counts(counts) if len(counts) > 1 else counts[0]

    return retry_with_wider_types(count_batches)


def select_hot_pixels(counts: pa.Table, factor: float, sigmas: float, is_sorted: bool = False) -> pa.Table:
    """Select the pixels with more than ``L + sigmas * sqrt(L)`` hits, where ``L = factor * typical``.

    ``typical`` is the median count of the other pixels in the 5 x 5 square, and at least 1. The square is
    clipped to the range of the pixels that fired, so that a sensor's edge does not stand out.

    Args:
        counts: A table like the result of ``count_hits``.
        is_sorted: Whether it is sorted by pixel, as that result is.

    Returns:
        The selected rows of ``counts``, sorted by pixel, with the column ``typical`` added.

    Raises:
        InputError: The modules and coordinates span more than 2^63 pixels.
    """

    def compute_limit(typical: Any) -> Any:
        return factor * typical + sigmas * np.sqrt(factor * typical)

    counts = counts if is_sorted else _merge_counts([counts])
    columns = {}
    for name, values in zip(counts.column_names, counts.columns, strict=True):
        numbers = values.combine_chunks().dictionary_encode().indices if is_text(values.type) else values
        columns[name] = to_array(numbers, "integer", ColumnLocation(name))
    hit_counts = columns["hits"]
    candidates = np.flatnonzero(hit_counts > compute_limit(1))
    typical = _compute_medians(columns, candidates).clip(min=1) if len(candidates) else np.empty(0)
    is_hot = hit_counts[candidates] > compute_limit(typical)
    return counts.take(to_arrow(candidates[is_hot])).append_column("typical", to_arrow(typical[is_hot]))


def _count_batch(hits: Hits) -> pa.Table:
    keys = [role for role in ("module", "x", "y") if role in hits.columns]
    if "x" not in keys:
        raise InputError(f"the detector {hits.settings.detector} has no pixels")
    return sum_by_key(hits.to_table().select(keys), {"hits": None})


def _merge_counts(counts: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(counts)
    return sum_by_key(
        table.drop_columns("hits"), {"hits": to_array(table["hits"], "integer", ColumnLocation("hits"))}
    )


def _compute_medians(columns: dict[str, Array], candidates: Array) -> Array:
    """Return the median count around each candidate. The pixels are sorted by module, x and y."""
    modules = columns.get("module", np.zeros_like(columns["x"]))
    module = np.append(0, np.cumsum(modules[1:] != modules[:-1]))
    x, y = _compress_coordinates(columns["x"]), _compress_coordinates(columns["y"])
    width, height = int(x.max()) + 1, int(y.max()) + 1
    if (int(module.max()) + 1) * width * height >= 2**63:
        raise InputError("the hits span too many modules, columns and rows to come from one detector")
    keys = (module * width + x) * height + y
    offsets = np.indices((2 * RADIUS + 1,) * 2).reshape(2, -1) - RADIUS
    dx, dy = offsets[:, offsets.any(axis=0)]
    medians = []
    for rows in np.array_split(candidates[:, None], -(-len(candidates) // CANDIDATES_PER_CHUNK)):
        neighbour_keys = keys[rows] + dx * height + dy
        indices = np.searchsorted(keys, neighbour_keys).clip(max=len(keys) - 1)
        counts = np.where(keys[indices] == neighbour_keys, columns["hits"][indices], 0)
        is_outside = (
            (x[rows] + dx < 0) | (x[rows] + dx >= width) | (y[rows] + dy < 0) | (y[rows] + dy >= height)
        )
        # Positions outside the range sort first, and the median is the middle of the rest.
        counts = np.sort(np.where(is_outside, -1, counts))
        middle = (is_outside.sum(axis=1, keepdims=True) + len(dx) - np.array([1, 0])) // 2
        medians.append(np.take_along_axis(counts, middle.clip(max=len(dx) - 1), 1).mean(axis=1))
    return np.concatenate(medians).astype(np.float64)


def _compress_coordinates(values: Array) -> Array:
    """Shift coordinates to start at 0 and shrink gaps wider than the square, so that keys do not overflow."""
    if int(values.max()) - int(start := values.min()) < MAX_UNCOMPRESSED_SPAN:
        return values.astype(np.int64) - start.astype(np.int64)  # type: ignore[no-any-return]
    distinct, inverse = np.unique(values, return_inverse=True)
    unsigned = distinct.astype(np.uint64)
    gaps = np.diff(unsigned, prepend=unsigned[:1]).clip(max=2 * RADIUS + 1)
    compressed: Array = np.cumsum(gaps).astype(np.int64)[inverse]
    return compressed
