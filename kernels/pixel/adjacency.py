"""The hit columns, and the rules that decide whether two hits are linked."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Column, Number, device_function, dispatch

Ranges = dict[str, tuple[Any, Any]]
"""The minimum and the maximum of some columns, by name."""


class PixelHits(NamedTuple):
    """Columns of equal length. An absent one is its default scalar."""

    x: Array
    y: Array
    event: Column = np.int32(0)
    module: Column = np.int32(0)
    charge: Column = np.int64(1)
    time: Column = np.int64(0)
    tof: Column = np.float64(0)
    corrected_time: Column = np.float64(0)
    """If present, it replaces ``time`` in the cluster columns, but not in linking."""

    def get_reduced_columns(self) -> dict[str, Column]:
        """Return, by name, the columns from which the cluster columns are computed."""
        x, y, event, module, charge, time, tof, corrected_time = self
        time = time if isinstance(corrected_time, np.generic) else corrected_time
        return {"x": x, "y": y, "event": event, "module": module, "charge": charge, "time": time, "tof": tof}


def slice_column(column: Column, row_slice: slice) -> Column:
    """Return the rows ``row_slice`` of ``column``. A scalar stands for any number of rows."""
    return column if isinstance(column, np.generic) else column[row_slice]


class Reach(NamedTuple):
    """The maximum distance of linked pixels along each axis, and whether they may differ along both."""

    x: np.uint64
    y: np.uint64
    corners: bool


class IntegerRadius(NamedTuple):
    squared: float


class FloatRadius(NamedTuple):
    squared: float


Neighbourhood = Reach | IntegerRadius | FloatRadius
RADIUS_MARGIN = 1 + 1e-9
"""Centroids are simple fractions, so many pairs lie at exactly the radius. Rounding must not part them."""


def create_radius(x: Array, radius: float) -> Neighbourhood:
    """Return the disc of ``radius`` for positions of the type of ``x``. One of few pixels is a ``Reach``."""
    squared = float(radius) ** 2 * RADIUS_MARGIN
    if x.dtype.kind == "f":
        return FloatRadius(squared)
    if squared < 4:
        return Reach(np.uint64(squared >= 1), np.uint64(squared >= 1), squared >= 2)
    return IntegerRadius(squared)


@device_function
def get_distance(a: Number, b: Number) -> Number:
    """Exact for any two integers of one type."""
    return np.uint64(max(a, b)) - np.uint64(min(a, b))


@device_function
def is_adjacent(reach: Reach, dx: Number, dy: Number) -> Number:
    """Whether two pixels at the distances ``dx`` and ``dy`` are neighbours. A pixel is its own neighbour."""
    return (dx <= reach.x) & (dy <= reach.y) & (reach.corners | (dx == 0) | (dy == 0))


@device_function
def _is_within_reach(reach: Reach, x: Number, y: Number, other_x: Number, other_y: Number) -> Number:
    return is_adjacent(reach, get_distance(x, other_x), get_distance(y, other_y))


@device_function
def _is_within_integer_radius(
    radius: IntegerRadius, x: Number, y: Number, other_x: Number, other_y: Number
) -> Number:
    dx = np.float64(get_distance(x, other_x))
    dy = np.float64(get_distance(y, other_y))
    return dx * dx + dy * dy <= radius.squared


@device_function
def _is_within_float_radius(
    radius: FloatRadius, x: Number, y: Number, other_x: Number, other_y: Number
) -> Number:
    return (x - other_x) * (x - other_x) + (y - other_y) * (y - other_y) <= radius.squared


is_neighbour = dispatch(
    {Reach: _is_within_reach, IntegerRadius: _is_within_integer_radius, FloatRadius: _is_within_float_radius}
)
"""``is_neighbour(neighbourhood, x, y, other_x, other_y)``: whether two positions are near enough to link."""


class IntegerWindow(NamedTuple):
    width: np.uint64


class FloatWindow(NamedTuple):
    width: np.float64


Window = IntegerWindow | FloatWindow


@device_function
def _subtract_integers(window: IntegerWindow, later: Number, earlier: Number) -> Number:
    return np.uint64(later) - np.uint64(earlier)


@device_function
def _subtract_floats(window: FloatWindow, later: Number, earlier: Number) -> Number:
    return np.float64(later) - np.float64(earlier)


subtract_times = dispatch({IntegerWindow: _subtract_integers, FloatWindow: _subtract_floats})
"""``subtract_times(window, later, earlier)``: the difference, in the type of the window's width."""


@device_function
def is_within_window(window: Window, later: Number, earlier: Number) -> Number:
    return subtract_times(window, later, earlier) <= window.width


def create_window(time: Column, width: float) -> Window:
    """Return the window of ``width`` that compares values of the type of ``time`` exactly."""
    return _create_window(time.dtype.kind == "f", width)


@lru_cache(64)
def _create_window(is_float: bool, width: float) -> Window:
    if is_float:
        return FloatWindow(np.float64(width))
    return IntegerWindow(np.uint64(min(int(width), 2**64 - 1)))


class GroupedHits(NamedTuple):
    """Hits in the order that linking needs: contiguous groups, each in order of time.

    A group is the hits of one event and module, up to a pause longer than the window.
    """

    x: Array
    y: Array
    time: Column
    segment_flags: Array
    """Not 0 where a group starts."""
    dropped: Column
    """Not 0 for a hit that takes no part."""
