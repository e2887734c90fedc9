"""Segmented reductions over the rows of each cluster.

A row is either a hit or a fragment: the partial results of some hits of a cluster. The same kernels reduce
both, so a cluster that crosses batches gets the values that one batch would give. Integer sums are exact, so
no order of rows or threads changes them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import numpy as np

from hitmill.kernels.language import (
    ZEROS,
    Array,
    Column,
    Kernel,
    Number,
    at,
    atomic_add,
    cast_like,
    device_function,
    kernel,
)
from hitmill.kernels.pixel.adjacency import Ranges
from hitmill.kernels.pixel.extremes import (
    FloatAxis,
    IntegerAxis,
    add_spread,
    reduce_maximum,
    reduce_minimum,
    select_matching,
)
from hitmill.kernels.targets.base import INDEX, Target

SIZE, WEIGHT, MOMENT_X, MOMENT_Y, SUM_COUNT = range(5)
WRAP = 2.0**64
ONE = np.int64(1)
GRID_STEPS = 2.0**20
"""A float position is split into a multiple of ``1 / GRID_STEPS`` and a remainder."""


class ChargeOverflowError(OverflowError):
    """A cluster's integer charge does not fit 63 bits."""


class Estimators(NamedTuple):
    """How a cluster's position and time follow from its hits."""

    is_weighted: bool = True
    """Whether a hit weighs its charge plus ``weight_offset``. Otherwise it weighs 1."""
    weight_offset: float = 0
    uses_seed_time: bool = False


@dataclass(frozen=True)
class Extreme:
    """The minimum or maximum of the hit column ``source``."""

    name: str
    source: str
    is_maximum: bool = False
    among: "Extreme | None" = None
    """Restricts the reduction to the hits that attain this other extreme."""
    compares_bits: bool = False
    """Order float64 values by their bit patterns, so that a NaN is a value like any other."""


@dataclass(frozen=True)
class Spread:
    """The first and second weighted moments of ``origin.source`` about ``origin``.

    About a point inside the cluster, the variance loses no digits to cancellation.
    """

    name: str
    origin: Extreme


class Sum(NamedTuple):
    """Interleaved sums of each cluster."""

    wrapped: Array
    """Integer sums modulo 2**64, or float sums. For float positions, the moments of their remainders."""
    unwrapped: Array
    """The same array, or the complete sums as float64 where ``wrapped`` may hold only their low bits."""


class Sums(NamedTuple):
    """``SUM_COUNT`` interleaved sums of each cluster: size, weight and the first moments about 0."""

    values: Sum
    member: Array
    """Any one row of each cluster."""


class Terms(NamedTuple):
    """What a row adds to ``Sums``. A hit has a position, and a fragment has moments instead."""

    size: Column
    weight: Column
    x: Column
    y: Column
    moment_x: Column = ZEROS
    moment_y: Column = ZEROS


@device_function
def add_row_terms(i: int, slot: Number, member: Array, terms: Terms, sums: Array) -> None:
    weight = cast_like(sums, at(terms.weight, i))
    moment_x = weight * cast_like(sums, at(terms.x, i)) + cast_like(sums, at(terms.moment_x, i))
    moment_y = weight * cast_like(sums, at(terms.y, i)) + cast_like(sums, at(terms.moment_y, i))
    atomic_add(sums, SUM_COUNT * slot + SIZE, at(terms.size, i))
    atomic_add(sums, SUM_COUNT * slot + WEIGHT, weight)
    atomic_add(sums, SUM_COUNT * slot + MOMENT_X, moment_x)
    atomic_add(sums, SUM_COUNT * slot + MOMENT_Y, moment_y)
    member[slot] = i


@kernel
def add_terms(i: int, labels: Array, member: Array, terms: Terms, sums: Array) -> None:
    if labels[i] >= 0:
        add_row_terms(i, np.int64(labels[i]), member, terms, sums)


@device_function
def _round_to_grid(value: Number) -> Number:
    return np.floor(np.float64(value) * GRID_STEPS + 0.5) / GRID_STEPS


@device_function
def _add_split_moment(
    sums: Sum, index: Number, weight: Number, position: Number, moment: Number, remainder: Number
) -> None:
    coarse = _round_to_grid(position)
    product = _round_to_grid(weight * coarse)  # This rounds only if the weight is a fraction.
    atomic_add(sums.unwrapped, index, product + _round_to_grid(moment - remainder))
    atomic_add(sums.wrapped, index, weight * (position - coarse) + (weight * coarse - product) + remainder)


@kernel
def add_split_terms(
    i: int, labels: Array, terms: Terms, x_remainder: Column, y_remainder: Column, sums: Sum
) -> None:
    """``add_terms`` for float positions, in two parts (Rump's error-free extraction).

    With integer weights, and positions on the scale of a sensor's pixels, neither sum is ever rounded. So no
    order of rows moves a centroid across the edge of an image bin, where plain means often lie.
    """
    start = SUM_COUNT * np.int64(labels[i])
    if start >= 0:
        weight = np.float64(at(terms.weight, i))
        atomic_add(sums.unwrapped, start + WEIGHT, weight)
        _add_split_moment(
            sums, start + MOMENT_X, weight, at(terms.x, i), at(terms.moment_x, i), at(x_remainder, i)
        )
        _add_split_moment(
            sums, start + MOMENT_Y, weight, at(terms.y, i), at(terms.moment_y, i), at(y_remainder, i)
        )


@kernel
def select_weight(
    i: int, labels: Array, size: Column, charge: Column, totals: Array, weight: Array, weighted_labels: Array
) -> None:
    """In a cluster with no charge each hit weighs 1. In any other, a row with no charge takes no part."""
    is_uncharged = labels[i] >= 0 and totals[SUM_COUNT * np.int64(labels[i]) + WEIGHT] == 0
    weight[i] = cast_like(weight, at(size, i)) if is_uncharged else cast_like(weight, at(charge, i))
    weighted_labels[i] = labels[i] if weight[i] != 0 else np.int32(-1)


@kernel
def offset_weight(i: int, size: Column, charge: Column, offset: Number, weight: Array) -> None:
    weight[i] = cast_like(weight, at(charge, i)) + offset * cast_like(weight, at(size, i))


def get_sum_dtype(charge: Column) -> type[np.float64 | np.int64]:
    """Return the type of the sums of ``charge``."""
    return np.float64 if charge.dtype.kind == "f" else np.int64


class Reducer:
    """Evaluates reductions over labelled rows, each at most once.

    Args:
        rows: The hit columns by name, or the columns of fragments from ``export_fragments``.
        labels: The cluster of each row, or -1.
        ranges: Those of the hits' ``x``, ``y`` and ``charge``. None says that the rows are fragments.
        estimators: They decide the weight of each hit.
        totals: The result of ``get_totals``, where it is known.
    """

    def __init__(
        self,
        target: Target,
        rows: Mapping[str, Column],
        labels: Array,
        cluster_count: int,
        ranges: Ranges | None,
        estimators: Estimators,
        totals: Sums | None = None,
    ) -> None:
        self.target, self.rows, self.labels = target, rows, labels
        self.cluster_count, self.ranges, self.estimators = cluster_count, ranges, estimators
        is_weighted, offset, _ = estimators
        self._charge_dtype = get_sum_dtype(rows["charge"])
        self.has_float_positions = rows.get("x" if ranges else "x_min", ONE).dtype.kind == "f"
        has_float_weights = is_weighted and (offset % 1 or self._charge_dtype is np.float64)
        self.moment_dtype = np.float64 if has_float_weights or self.has_float_positions else np.int64
        self._totals_have_moments = is_weighted and not (offset or self.has_float_positions)
        self._totals = totals
        self._weighted: tuple[Sum, Array, Column] | None = None
        self._results: dict[str, Any] = {}

    @property
    def has_totals(self) -> bool:
        """Whether ``get_totals`` needs no pass over the rows."""
        return self._totals is not None

    def get_totals(self) -> Sums:
        """Return the sizes and, as the weights, the charges. Raises ``ChargeOverflowError``."""
        if self._totals is None:
            sums = self._add_terms(self.labels, self.rows["charge"], self._totals_have_moments)
            wrapped, unwrapped = sums.values
            if (
                wrapped is not unwrapped
                and (wrapped[WEIGHT::SUM_COUNT] != unwrapped[WEIGHT::SUM_COUNT]).any()
            ):
                raise ChargeOverflowError
            self._totals = sums
        return self._totals

    def get_moments(self) -> Sum:
        """Return the sums for the centroid. The hits of a cluster with no charge weigh 1 each."""
        return self._get_weighted()[0]

    def evaluate(self, reduction: Extreme | Spread) -> Any:
        """Return an ``Extreme`` as a 64-bit array, or a ``Spread`` as a ``Sum`` of two entries a cluster."""
        if reduction.name not in self._results:
            self._results[reduction.name] = (
                self._reduce_extreme(reduction)
                if isinstance(reduction, Extreme)
                else self._add_spread(reduction)
            )
        return self._results[reduction.name]

    def set_result(self, reduction: Extreme | Spread, result: Any) -> None:
        """Make ``evaluate`` return ``result`` for ``reduction``."""
        self._results[reduction.name] = result

    def export_fragments(self, reductions: list[Extreme | Spread]) -> dict[str, Array]:
        """Return one row for each cluster, from which another ``Reducer`` can continue ``reductions``."""
        totals, moments = self.get_totals(), self.get_moments()
        columns = {name: self.rows[name][totals.member] for name in ("event", "module")}
        columns["size"] = totals.values.wrapped[SIZE::SUM_COUNT].astype(np.int64)
        columns["charge"] = totals.values.wrapped[WEIGHT::SUM_COUNT].copy()

        def add_sum(name: str, values: Sum, entries: slice) -> None:
            columns[name] = values.wrapped[entries].copy()
            columns[f"{name}_unwrapped"] = values.unwrapped[entries].astype(np.float64)

        add_sum("moment_x", moments, slice(MOMENT_X, None, SUM_COUNT))
        add_sum("moment_y", moments, slice(MOMENT_Y, None, SUM_COUNT))
        for reduction in reductions:
            if isinstance(reduction, Extreme):
                columns[reduction.name] = self.evaluate(reduction)
            else:
                add_sum(f"{reduction.name}_first", self.evaluate(reduction), slice(0, None, 2))
                add_sum(f"{reduction.name}_second", self.evaluate(reduction), slice(1, None, 2))
        return columns

    def _get_partial_sum(self, name: str, is_unwrapped: bool) -> Column:
        return ZEROS if self.ranges else self.rows[f"{name}_unwrapped" if is_unwrapped else name]

    def _get_partial_extreme(self, extreme: Extreme) -> Column:
        values = self.rows[extreme.source if self.ranges else extreme.name]
        return values.astype(np.float64, copy=False).view(np.int64) if extreme.compares_bits else values

    def _get_bound(self, max_factor: Callable[[Ranges], float]) -> Any:
        """Return a bound on a sum of weights, each multiplied by at most ``max_factor``."""
        if not self.ranges:
            return inf
        max_weight = max(self.ranges["charge"][1] + self.estimators.weight_offset, 1)
        return len(self.labels) * max_weight * max_factor(self.ranges)

    def _add_exactly(
        self,
        adder: Kernel,
        get_arguments: Callable[[bool], tuple[Any, ...]],
        width: int,
        dtype: type,
        bound: float,
    ) -> Sum:
        """Launch ``adder``, whose last argument has ``width`` sums for each cluster.

        An integer sum whose ``bound`` exceeds 63 bits is repeated in floats. The integer has the low bits and
        the float tells how often it wrapped, so together they give a value that no order changes.
        """
        target, row_count = self.target, len(self.labels)
        sums = target.zeros(width * self.cluster_count, dtype)
        target.launch(
            adder, row_count, *get_arguments(False), sums if dtype is np.float64 else sums.view(np.uint64)
        )
        if dtype is np.float64 or bound < 2**63:
            return Sum(sums, sums)
        estimate, low = target.zeros(len(sums), np.float64), sums.astype(np.float64)
        target.launch(adder, row_count, *get_arguments(True), estimate)
        return Sum(sums, target.xp.rint((estimate - low) / WRAP) * WRAP + low)

    def _add_terms(self, labels: Array, weight: Column, with_moments: bool) -> Sums:
        rows, member = self.rows, self.target.empty(self.cluster_count, INDEX)

        def get_arguments(is_unwrapped: bool) -> tuple[Any, ...]:
            if not with_moments:
                return labels, member, Terms(rows.get("size", ONE), weight, ZEROS, ZEROS)
            if self.ranges:
                return labels, member, Terms(ONE, weight, rows["x"], rows["y"])
            moments = (self._get_partial_sum(name, is_unwrapped) for name in ("moment_x", "moment_y"))
            return labels, member, Terms(rows["size"], weight, ZEROS, ZEROS, *moments)

        bound = self._get_bound(lambda ranges: max(1, *map(abs, ranges["x"] + ranges["y"])))
        dtype = self.moment_dtype if with_moments else self._charge_dtype
        return Sums(self._add_exactly(add_terms, get_arguments, SUM_COUNT, dtype, bound), member)

    def _add_split_terms(self, labels: Array, weight: Column) -> Sum:
        rows, names = self.rows, ("moment_x", "moment_y")
        positions = (rows["x"], rows["y"]) if self.ranges else (ZEROS, ZEROS)
        terms = Terms(ZEROS, weight, *positions, *(self._get_partial_sum(name, True) for name in names))
        remainders = (self._get_partial_sum(name, False) for name in names)
        low, high = (self.target.zeros(SUM_COUNT * self.cluster_count, np.float64) for _ in range(2))
        self.target.launch(add_split_terms, len(labels), labels, terms, *remainders, Sum(low, high))
        high += low
        return Sum(low, high)

    def _get_weighted(self) -> tuple[Sum, Array, Column]:
        """Return the sums for the centroid, and the labels and weights of the rows in them."""
        if self._weighted is None:
            labels, weight = self._compute_weights()
            if self._totals_have_moments and weight is self.rows["charge"]:
                sums = self.get_totals().values
            elif self.has_float_positions:
                sums = self._add_split_terms(labels, weight)
            else:
                sums = self._add_terms(labels, weight, with_moments=True).values
            self._weighted = sums, labels, weight
        return self._weighted

    def _compute_weights(self) -> tuple[Array, Column]:
        """Return the labels of the rows that the centroid depends on, and the weight of each row."""
        target, labels, count = self.target, self.labels, len(self.labels)
        size, charge = self.rows.get("size", ONE), self.rows["charge"]
        if not self.estimators.is_weighted:
            return labels, size
        if offset := self.estimators.weight_offset:
            weight = target.empty(count, np.float64 if self.moment_dtype is np.float64 else np.uint64)
            target.launch(offset_weight, count, size, charge, weight.dtype.type(offset), weight)
            return labels, weight
        totals = self.get_totals().values.wrapped
        if self.ranges["charge"][0] or totals[WEIGHT::SUM_COUNT].all() if self.ranges else charge.all():
            return labels, charge
        weight, weighted_labels = target.empty(count, charge.dtype), target.empty(count, INDEX)
        target.launch(select_weight, count, labels, size, charge, totals, weight, weighted_labels)
        return weighted_labels, weight

    def _get_candidates(self, among: Extreme | None) -> Array:
        """Return the labels of the rows that attain ``among``, and -1 for the others."""
        if among is None:
            return self.labels
        if (key := f"rows at {among.name}") not in self._results:
            labels, values = self._get_candidates(among.among), self._get_partial_extreme(among)
            self._results[key] = self.target.empty(len(labels), INDEX)
            self.target.launch(
                select_matching, len(labels), labels, values, self.evaluate(among), self._results[key]
            )
        return self._results[key]

    def _reduce_extreme(self, extreme: Extreme) -> Array:
        labels, values = self._get_candidates(extreme.among), self._get_partial_extreme(extreme)
        dtype = np.dtype(f"{values.dtype.kind}8")
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        extremes = self.target.full(
            self.cluster_count, limits.min if extreme.is_maximum else limits.max, dtype
        )
        self.target.launch(
            reduce_maximum if extreme.is_maximum else reduce_minimum, len(labels), labels, values, extremes
        )
        return extremes.view(np.float64) if extreme.compares_bits else extremes

    def _add_spread(self, spread: Spread) -> Sum:
        _, labels, weight = self._get_weighted()
        position, source = self._get_partial_extreme(spread.origin), spread.origin.source
        axis_type = FloatAxis if position.dtype.kind == "f" else IntegerAxis
        axis = axis_type(position, self.evaluate(spread.origin))

        def get_arguments(is_unwrapped: bool) -> tuple[Any, ...]:
            moments = (
                self._get_partial_sum(f"{spread.name}_{order}", is_unwrapped) for order in ("first", "second")
            )
            return labels, axis, weight, *moments

        bound = self._get_bound(lambda ranges: (ranges[source][1] - ranges[source][0]) ** 2)
        return self._add_exactly(add_spread, get_arguments, 2, self.moment_dtype, bound)
