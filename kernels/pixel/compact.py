"""The cuts, and the stable compaction of the clusters that pass them."""

from math import ceil, floor, inf
from typing import Any, NamedTuple, Self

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
from hitmill.kernels.pixel.cluster_columns import SEED_CHARGE
from hitmill.kernels.pixel.reductions import SIZE, SUM_COUNT, WEIGHT, Reducer, Sum, Sums, get_sum_dtype
from hitmill.kernels.targets.base import INDEX

FLOAT_MARGIN = 1 - 1e-12
"""A float sum's last bits depend on its order. One that meets a threshold must pass in every order."""
MAX_INTEGER = 2**63 - 1
COUNTER_STRIPES = 64
"""A GPU serialises atomic additions to one address, so a count is spread over several."""


class Cuts(NamedTuple):
    """The thresholds that a cluster must meet."""

    min_size: int = 1
    min_charge: Number = 0
    inner_modules: int = 0
    """Modules below this number use ``min_charge_inner``."""
    min_charge_inner: Number = 0
    min_seed_charge: Number = 0
    max_size: int = MAX_INTEGER
    max_charge: Number = inf

    def for_charge(self, charge: Column) -> Self:
        """Return the same cuts with thresholds in the type of the sums of ``charge``."""
        outer, inner, seed = self.min_charge, self.min_charge_inner, self.min_seed_charge
        if get_sum_dtype(charge) is np.float64:
            outer, inner, seed = outer * FLOAT_MARGIN, inner * FLOAT_MARGIN, float(seed)
            maximum = self.max_charge / FLOAT_MARGIN
        else:
            outer, inner, seed = (min(ceil(limit), MAX_INTEGER) for limit in (outer, inner, seed))
            maximum = floor(min(self.max_charge, MAX_INTEGER))
        inner = inner if self.inner_modules else outer
        return self._replace(
            min_charge=outer, min_charge_inner=inner, min_seed_charge=seed, max_charge=maximum
        )

    def can_reject(self, min_hit_charge: float) -> bool:
        """Whether a cluster of hits with at least ``min_hit_charge`` each can fail."""
        return bool(
            self.min_size > 1
            or max(self.min_charge, self.min_charge_inner, self.min_seed_charge) > min_hit_charge
            or self.max_size < MAX_INTEGER
            or self.max_charge < inf
        )


@device_function
def is_within_cuts(cuts: Cuts, size: Number, charge: Number, seed_charge: Number, module: Number) -> Number:
    limit = cuts.min_charge_inner if np.int64(module) < cuts.inner_modules else cuts.min_charge
    is_large_enough = (size >= cuts.min_size) & (charge >= limit) & (seed_charge >= cuts.min_seed_charge)
    return is_large_enough & (size <= cuts.max_size) & (charge <= cuts.max_charge)


@kernel
def flag_uncut(i: int, rows: Array, first_row: int, row_count: int, labels: Array, is_uncut: Array) -> None:
    row = rows[i] - first_row
    if row >= 0 and row < row_count and labels[row] >= 0:
        is_uncut[labels[row]] = True


class CutInputs(NamedTuple):
    """What the cuts depend on, besides the sums."""

    cuts: Cuts
    module: Column
    """Of each hit."""
    seed_charges: Column
    is_uncut: Column


@device_function
def passes_cuts_in_slot(cluster: int, slot: int, totals: Array, member: Array, inputs: CutInputs) -> Number:
    """Whether ``cluster``, whose sums are entry ``slot`` of ``totals``, is kept."""
    start = SUM_COUNT * slot
    seed_charge = cast_like(totals, at(inputs.seed_charges, cluster))
    passes = is_within_cuts(
        inputs.cuts,
        totals[start + SIZE],
        totals[start + WEIGHT],
        seed_charge,
        at(inputs.module, member[slot]),
    )
    return passes | (at(inputs.is_uncut, cluster) != 0)


@kernel
def passes_cuts(cluster: int, totals: Array, member: Array, inputs: CutInputs) -> Number:
    return passes_cuts_in_slot(cluster, cluster, totals, member, inputs)


@device_function
def copy_sums(
    source: int, totals: Array, member: Array, index: Number, new_totals: Array, new_member: Array
) -> None:
    new_member[index] = member[source]
    for k in range(SUM_COUNT):
        new_totals[SUM_COUNT * index + k] = totals[SUM_COUNT * source + k]


@kernel
def compact_sums(
    cluster: int,
    offsets: Array,
    totals: Array,
    member: Array,
    new_totals: Array,
    new_member: Array,
    removed: Array,
) -> None:
    """Move the sums of a kept cluster to its new index, or count the hits of a removed one."""
    index = np.int64(offsets[cluster])
    if offsets[cluster + 1] != index:
        copy_sums(cluster, totals, member, index, new_totals, new_member)
    else:
        atomic_add(removed, cluster & (COUNTER_STRIPES - 1), totals[SUM_COUNT * cluster + SIZE])


@kernel
def compact_label(i: int, offsets: Array, labels: Array) -> None:
    old = labels[i]
    if old >= 0:
        labels[i] = offsets[old] if offsets[old + 1] != offsets[old] else np.int32(-1)


@device_function
def add_label_offset(i: int, offset: np.int32, labels: Array) -> None:
    labels[i] += offset if labels[i] >= 0 else np.int32(0)


@kernel
def shift_label(i: int, offset: np.int32, labels: Array) -> None:
    add_label_offset(i, offset, labels)


def keep_clusters(clusters: Reducer, predicate: Kernel, *arguments: Any) -> tuple[Reducer, int]:
    """Keep the clusters that ``predicate`` accepts, in order. The other hits get the label -1, in place.

    Returns:
        The kept clusters, and the number of removed hits. Reading them synchronises the device once.
    """
    target, labels, count = clusters.target, clusters.labels, clusters.cluster_count
    (totals, unwrapped), member = clusters.get_totals()
    new_totals, new_member = target.empty(len(totals), totals.dtype), target.empty(count, INDEX)
    offsets, removed = target.scan(predicate, count, *arguments), target.zeros(COUNTER_STRIPES, INDEX)
    target.launch(compact_sums, count, offsets, totals, member, new_totals, new_member, removed)
    target.launch(compact_label, len(labels), offsets, labels)
    kept_count, *removed_counts = target.read_scalars(offsets[-1:], removed)
    new_totals = new_totals[: SUM_COUNT * kept_count]
    sums = Sums(Sum(new_totals, new_totals), new_member[:kept_count]) if totals is unwrapped else None
    kept = Reducer(target, clusters.rows, labels, kept_count, clusters.ranges, clusters.estimators, sums)
    return kept, sum(removed_counts)


def create_cut_inputs(clusters: Reducer, cuts: Cuts, uncut_rows: Array | None, first_row: int) -> CutInputs:
    """Return the inputs for ``cuts``. A cluster with a hit in ``uncut_rows - first_row`` always passes."""
    target, labels, is_uncut = clusters.target, clusters.labels, ZEROS
    if uncut_rows is not None and len(uncut_rows):
        is_uncut = target.zeros(clusters.cluster_count, np.bool_)
        target.launch(flag_uncut, len(uncut_rows), uncut_rows, first_row, len(labels), labels, is_uncut)
    seed_charges = clusters.evaluate(SEED_CHARGE) if cuts.min_seed_charge else ZEROS
    return CutInputs(
        cuts.for_charge(clusters.rows["charge"]), clusters.rows["module"], seed_charges, is_uncut
    )


def apply_cuts(clusters: Reducer, inputs: CutInputs) -> tuple[Reducer, int]:
    """``keep_clusters`` for those that pass the cuts."""
    (totals, _), member = clusters.get_totals()
    return keep_clusters(clusters, passes_cuts, totals, member, inputs)
