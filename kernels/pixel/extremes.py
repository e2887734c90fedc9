"""The kernels that reduce the rows of each cluster to an extreme, or to the moments about an extreme."""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import (
    Array,
    Column,
    Number,
    at,
    atomic_add,
    atomic_max,
    atomic_min,
    cast_like,
    device_function,
    dispatch,
    kernel,
)


@kernel
def reduce_minimum(i: int, labels: Array, values: Column, minima: Array) -> None:
    if labels[i] >= 0:
        atomic_min(minima, labels[i], at(values, i))


@kernel
def reduce_maximum(i: int, labels: Array, values: Column, maxima: Array) -> None:
    if labels[i] >= 0:
        atomic_max(maxima, labels[i], at(values, i))


@kernel
def select_matching(i: int, labels: Array, values: Column, extremes: Array, matching_labels: Array) -> None:
    matches = labels[i] >= 0 and cast_like(extremes, at(values, i)) == extremes[labels[i]]
    matching_labels[i] = labels[i] if matches else np.int32(-1)


class IntegerAxis(NamedTuple):
    position: Array
    """One for each row."""
    origin: Array
    """One for each cluster."""


class FloatAxis(NamedTuple):
    position: Array
    origin: Array


@device_function
def _get_integer_offset(axis: IntegerAxis, i: int, cluster: Number) -> Number:
    return np.int64(np.uint64(axis.position[i]) - np.uint64(axis.origin[cluster]))


@device_function
def _get_float_offset(axis: FloatAxis, i: int, cluster: Number) -> Number:
    return axis.position[i] - axis.origin[cluster]


get_offset = dispatch({IntegerAxis: _get_integer_offset, FloatAxis: _get_float_offset})


@kernel
def add_spread(
    i: int,
    labels: Array,
    axis: IntegerAxis | FloatAxis,
    weight: Column,
    first: Column,
    second: Column,
    sums: Array,
) -> None:
    """Move a row's moments from its position to its cluster's origin: the parallel axis theorem."""
    cluster = np.int64(labels[i])
    if cluster >= 0:
        offset = cast_like(sums, get_offset(axis, i, cluster))
        row_first = cast_like(sums, at(first, i))
        moved_first = row_first + cast_like(sums, at(weight, i)) * offset
        atomic_add(sums, 2 * cluster, moved_first)
        atomic_add(sums, 2 * cluster + 1, cast_like(sums, at(second, i)) + (row_first + moved_first) * offset)
