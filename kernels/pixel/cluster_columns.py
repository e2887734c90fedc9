"""The declaration of each cluster column: reductions over the cluster's hits, and a final formula.

A batch's table and the merge of clusters that cross batches both follow this declaration. To add a column,
add one entry to ``OPTIONAL_COLUMNS``.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hitmill.kernels.language import ZEROS, Array, Column, Number, at, device_function, kernel
from hitmill.kernels.pixel.reductions import (
    MOMENT_X,
    MOMENT_Y,
    SIZE,
    SUM_COUNT,
    WEIGHT,
    Estimators,
    Extreme,
    Reducer,
    Spread,
    get_sum_dtype,
)

FLOAT_SUM_ERROR = np.float64(2.0**-51)
"""For each hit, a bound on the relative rounding error of a centroid from float sums."""


class BaseColumns(NamedTuple):
    """The columns of every cluster table. One kernel writes them all, for speed."""

    event: Array
    module: Array
    size: Array
    charge: Array
    x: Array
    y: Array


def get_base_columns(columns: Mapping[str, Array]) -> BaseColumns:
    """Return those of a table's ``columns`` that every table has."""
    return BaseColumns(*_select_base_columns(columns))


_select_base_columns = itemgetter(*BaseColumns._fields)


@device_function
def _compute_centroid(moment: Number, weight: Number, relative_error: Number) -> Number:
    """A centroid within its rounding error of a pixel centre is that centre, so it stays in its cluster."""
    centroid = np.float64(moment) / np.float64(weight)
    if relative_error != 0:
        offset = np.floor(centroid + 0.5) - centroid  # Exact, and a product avoids a mispredicted branch.
        centroid += offset * np.float64(abs(offset) <= relative_error * abs(centroid))
    return centroid


@device_function
def write_base_columns(
    row: int,
    slot: int,
    totals: Array,
    moments: Array,
    member: Array,
    event: Column,
    module: Column,
    error_per_hit: Column,
    table: BaseColumns,
) -> None:
    """Write ``row`` of the table from entry ``slot`` of the sums."""
    start = SUM_COUNT * slot
    size = np.int64(totals[start + SIZE])
    error = at(error_per_hit, 0) * size
    charge = totals[start + WEIGHT]
    hit = member[slot]
    x = _compute_centroid(moments[start + MOMENT_X], moments[start + WEIGHT], error)
    y = _compute_centroid(moments[start + MOMENT_Y], moments[start + WEIGHT], error)
    table.event[row] = at(event, hit)
    table.module[row] = at(module, hit)
    table.size[row] = size
    table.charge[row] = charge
    table.x[row] = x
    table.y[row] = y


@kernel
def write_cluster(
    cluster: int,
    totals: Array,
    moments: Array,
    member: Array,
    event: Column,
    module: Column,
    error_per_hit: Column,
    table: BaseColumns,
) -> None:
    write_base_columns(cluster, cluster, totals, moments, member, event, module, error_per_hit, table)


@device_function
def compute_rms(first_moment: Number, second_moment: Number, weight: Number) -> Number:
    """Return the weighted RMS about the centroid, from the moments about any one point."""
    mean = np.float64(first_moment) / np.float64(weight)
    return np.sqrt(max(np.float64(second_moment) / np.float64(weight) - mean * mean, 0.0))


@kernel
def write_rms(cluster: int, spread: Array, moments: Array, rms: Array) -> None:
    rms[cluster] = compute_rms(
        spread[2 * cluster], spread[2 * cluster + 1], moments[SUM_COUNT * cluster + WEIGHT]
    )


@kernel
def clamp_centroid(cluster: int, minima: Array, maxima: Array, centroids: Array) -> None:
    """Undo a rounding error that would put the centroid of float positions outside their range."""
    centroids[cluster] = min(max(centroids[cluster], minima[cluster]), maxima[cluster])


@dataclass(frozen=True)
class ClusterColumn:
    """An optional column of the cluster table."""

    requires: str
    """``shape``, or the hit column without which this one is absent. It may also be requested by name."""
    reduction: Extreme | Spread
    dtype: DTypeLike | None = None
    """By default, the type of the reduction's hit column."""
    formula: Callable[[Reducer, Any], Array] | None = None
    """Turns the reduction's result into the column. By default the result is the column."""

    @property
    def source(self) -> str:
        """The name of the hit column that is reduced."""
        return (self.reduction if isinstance(self.reduction, Extreme) else self.reduction.origin).source


def compute_sigma(reducer: Reducer, spread: Any) -> Array:
    """The formula that turns a ``Spread`` into the weighted RMS about the centroid."""
    sigma = reducer.target.empty(reducer.cluster_count, np.float64)
    reducer.target.launch(write_rms, len(sigma), spread.unwrapped, reducer.get_moments().unwrapped, sigma)
    return sigma


TIME = Extreme("time", "time")
SEED_CHARGE = Extreme("seed_charge", "charge", is_maximum=True)
SEED_X = Extreme("seed_x", "x", among=SEED_CHARGE)
SEED_Y = Extreme("seed_y", "y", among=SEED_X)
SEED_TIME = Extreme("time", "time", among=SEED_Y)
BOUNDS = {
    axis: (Extreme(f"{axis}_min", axis), Extreme(f"{axis}_max", axis, is_maximum=True)) for axis in "xy"
}


def _declare_time_columns(time: Extreme) -> dict[str, ClusterColumn]:
    tof = Extreme("tof", "tof", among=time, compares_bits=True)
    return {"time": ClusterColumn("time", time), "tof": ClusterColumn("tof", tof, np.float64)}


TIME_COLUMNS, SEED_TIME_COLUMNS = _declare_time_columns(TIME), _declare_time_columns(SEED_TIME)
OPTIONAL_COLUMNS = {
    "time": TIME_COLUMNS["time"],
    "sigma_x": ClusterColumn("shape", Spread("spread_x", SEED_X), np.float64, compute_sigma),
    "sigma_y": ClusterColumn("shape", Spread("spread_y", SEED_Y), np.float64, compute_sigma),
    "x_min": ClusterColumn("shape", BOUNDS["x"][0]),
    "x_max": ClusterColumn("shape", BOUNDS["x"][1]),
    "y_min": ClusterColumn("shape", BOUNDS["y"][0]),
    "y_max": ClusterColumn("shape", BOUNDS["y"][1]),
    "seed_x": ClusterColumn("shape", SEED_X),
    "seed_y": ClusterColumn("shape", SEED_Y),
    "seed_charge": ClusterColumn("shape", SEED_CHARGE),
    "tof": TIME_COLUMNS["tof"],
}


def get_declarations(estimators: Estimators) -> dict[str, ClusterColumn]:
    """Return the optional columns by name, with the ``time`` that ``estimators`` selects."""
    return OPTIONAL_COLUMNS | SEED_TIME_COLUMNS if estimators.uses_seed_time else OPTIONAL_COLUMNS


def get_column_dtypes(hits: Mapping[str, Column], requested: Collection[str]) -> dict[str, DTypeLike]:
    """Return the name and type of each column of the cluster table, in order.

    Args:
        hits: The result of ``PixelHits.get_reduced_columns``.
        requested: ``shape``, or the names of single optional columns.
    """
    charge_dtype = get_sum_dtype(hits["charge"])
    dtypes: dict[str, DTypeLike] = {
        "event": hits["event"].dtype,
        "module": hits["module"].dtype,
        "size": np.int64,
        "charge": charge_dtype,
        "x": np.float64,
        "y": np.float64,
    }
    features = set(requested)
    if not isinstance(hits["time"], np.generic):
        features |= {"time"} if isinstance(hits["tof"], np.generic) else {"time", "tof"}
    for name, column in OPTIONAL_COLUMNS.items() if features else ():
        if column.requires in features or name in features:
            source = column.source
            dtypes[name] = column.dtype or (charge_dtype if source == "charge" else hits[source].dtype)
    return dtypes


def list_reductions(
    column_names: Iterable[str], estimators: Estimators, has_float_positions: bool = False
) -> list[Extreme | Spread]:
    """Return the reductions, besides the sums, that the columns ``column_names`` depend on."""
    declarations = get_declarations(estimators)
    reductions: dict[str, Extreme | Spread] = {}
    if has_float_positions:
        reductions = {bound.name: bound for bounds in BOUNDS.values() for bound in bounds}
    for name in column_names:
        reduction = declarations[name].reduction if name in declarations else None
        while reduction:
            reductions[reduction.name] = reduction
            reduction = reduction.among if isinstance(reduction, Extreme) else reduction.origin
    return list(reductions.values())


def list_stored_reductions(fragments: Mapping[str, Array], estimators: Estimators) -> list[Extreme | Spread]:
    """Return the reductions whose partial results ``fragments`` hold."""
    reductions = list_reductions(OPTIONAL_COLUMNS, estimators)
    return [each for each in reductions if each.name in fragments or f"{each.name}_first" in fragments]


def write_columns(reducer: Reducer, columns: Mapping[str, Array]) -> None:
    """Fill ``columns``, which have one row for each cluster of ``reducer``."""
    totals, moments, rows = reducer.get_totals(), reducer.get_moments(), reducer.rows
    reducer.target.launch(
        write_cluster,
        reducer.cluster_count,
        totals.values.wrapped,
        moments.unwrapped,
        totals.member,
        rows["event"],
        rows["module"],
        FLOAT_SUM_ERROR if reducer.moment_dtype is np.float64 else ZEROS,
        get_base_columns(columns),
    )
    if reducer.has_float_positions:
        for axis, bounds in BOUNDS.items():
            reducer.target.launch(
                clamp_centroid, reducer.cluster_count, *map(reducer.evaluate, bounds), columns[axis]
            )
    write_optional_columns(reducer, columns, columns)


def write_optional_columns(reducer: Reducer, columns: Mapping[str, Array], names: Collection[str]) -> None:
    """Fill those optional ``columns`` that ``names`` lists. The others must be filled already."""
    declarations = {
        name: each for name, each in get_declarations(reducer.estimators).items() if name in columns
    }
    for name, column in declarations.items():
        if name not in names and not column.formula and column.source in ("x", "y"):
            reducer.set_result(column.reduction, columns[name])  # It may be the origin of a spread.
    for name, column in declarations.items():
        if name in names:
            result = reducer.evaluate(column.reduction)
            columns[name][:] = column.formula(reducer, result) if column.formula else result
