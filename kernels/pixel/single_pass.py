"""The CPU's compaction stage for the usual estimators: one pass for the cuts, and one for the table.

Both passes call the device functions of ``Reducer``'s kernels, and give the same results. They keep the sums
in a ring buffer, so their scratch memory does not grow with the number of hits.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import (
    ZEROS,
    Array,
    Column,
    Number,
    Zeros,
    cpu_kernel,
    device_function,
    dispatch,
)
from hitmill.kernels.pixel.adjacency import Ranges
from hitmill.kernels.pixel.cluster_columns import (
    FLOAT_SUM_ERROR,
    BaseColumns,
    get_base_columns,
    get_declarations,
    write_base_columns,
    write_optional_columns,
)
from hitmill.kernels.pixel.compact import (
    CutInputs,
    add_label_offset,
    copy_sums,
    passes_cuts_in_slot,
    shift_label,
)
from hitmill.kernels.pixel.reduction_plan import ReductionPlan
from hitmill.kernels.pixel.reduction_records import (
    Backlog,
    Reductions,
    Sources,
    count_partials,
    move_to_backlog,
    prefetch_columns,
    read_row,
    update_partials,
    write_backlog,
)
from hitmill.kernels.pixel.reductions import (
    SIZE,
    SUM_COUNT,
    WEIGHT,
    Estimators,
    Reducer,
    Sum,
    Sums,
    Terms,
    add_row_terms,
    get_sum_dtype,
)
from hitmill.kernels.pixel.ring import (
    Ring,
    count_blocks,
    get_block_rows,
    get_finished_clusters,
    plan_ring,
)
from hitmill.kernels.primitives.inlining import prevent_inlining
from hitmill.kernels.primitives.prefetch import prefetch
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.targets.cpu import CpuTarget

NO_REDUCTIONS, NO_BACKLOG = Reductions(), Backlog(np.empty(0, np.uint64), 0)
BACKLOG_CLUSTERS = 128
"""The optional columns are written once this many clusters are finished."""
PREFETCH_ROWS = 32
UNCHARGED_SEARCH_ROWS = 256
MAX_CACHED_SLOTS = 1 << 16
"""A larger ring, which shuffled rows need, misses the cache unless its slots are prefetched."""
MIN_ROWS_WITH_OPTIONAL_COLUMNS = 1 << 12
"""Each set of optional columns is compiled anew, which a smaller input would not repay."""


@device_function
def _clear_sums(sums: Array, slot: int) -> None:
    for index in range(SUM_COUNT):
        sums[SUM_COUNT * slot + index] = 0


class LinearWeights(NamedTuple):
    """A hit weighs ``scale * charge + offset``. In its absence, ``ZEROS``, a hit weighs its charge."""

    scale: int
    offset: int


@device_function
def _add_charged_hit(weighting: Zeros, i: int, slot: int, hit: Sources, member: Array, sums: Array) -> Number:
    add_row_terms(i, slot, member, Terms(1, hit.charge, hit.x, hit.y, 0, 0), sums)
    return hit.charge


@device_function
def _add_weighted_hit(
    weighting: LinearWeights, i: int, slot: int, hit: Sources, member: Array, sums: Array
) -> Number:
    weight = _compute_weight(weighting, hit.charge, 1)
    terms = Terms(1, hit.charge, 0, 0, weight * np.int64(hit.x), weight * np.int64(hit.y))
    add_row_terms(i, slot, member, terms, sums)
    return weight


@device_function
def _compute_weight(weighting: LinearWeights, charge: Number, size: Number) -> Number:
    return weighting.scale * np.int64(charge) + weighting.offset * size


@device_function
def _get_charge(weighting: Zeros, charge: Number, size: Number) -> Number:
    return charge


_add_hit = dispatch({Zeros: _add_charged_hit, LinearWeights: _add_weighted_hit})
"""Adds hit ``i`` to the sums in ``slot``, where ``WEIGHT`` is the charge, and returns the hit's weight."""
_get_weight = dispatch({Zeros: _get_charge, LinearWeights: _compute_weight})


@cpu_kernel
def cut_in_order(
    _: int,
    ring: Ring,
    hits: Sources,
    scratch: tuple[Array, Array, Array],
    inputs: CutInputs,
    kept: tuple[Array, Array, int],
) -> tuple[int, int]:
    """Renumber the clusters that pass the cuts, in place. Returns their count and that of the other hits.

    ``kept`` receives their sums and members. Its last entry is a mask for their indices.
    """
    labels, (sums, member, new_labels), kept_count, removed_count = ring.labels, scratch, 0, 0
    for block in range(count_blocks(ring)):
        for i in get_block_rows(ring, block):
            if labels[i] >= 0:
                _add_hit(Zeros(), i, labels[i] & ring.slot_mask, read_row(hits, i), member, sums)
        for cluster in get_finished_clusters(ring, block):
            slot = cluster & ring.slot_mask
            passes: Number = np.int64(passes_cuts_in_slot(cluster, slot, sums, member, inputs))
            copy_sums(slot, sums, member, kept_count & kept[2], kept[0], kept[1])  # Cheaper than a branch.
            new_labels[cluster + 1] = kept_count | passes - 1
            kept_count += passes
            removed_count += int(sums[SUM_COUNT * slot + SIZE]) & passes - 1
            _clear_sums(sums, slot)
    new_labels[0] = -1
    for i in range(ring.row_count if removed_count else 0):
        labels[i] = new_labels[np.int64(labels[i]) + 1]
    return kept_count, removed_count


@device_function
def _prefetch_rows(start: int, row: int, ids: tuple[Column, Column], table: BaseColumns) -> None:
    """Prefetch the ids of the ``PREFETCH_ROWS`` hits from ``start``, and the table at ``row``."""
    prefetch(ids[0], start)
    prefetch(ids[0], start + PREFETCH_ROWS // 2)
    prefetch(ids[1], start)
    prefetch(table.event, row)
    prefetch(table.module, row)
    prefetch(table.size, row)
    prefetch(table.charge, row)
    prefetch(table.x, row)
    prefetch(table.y, row)


@device_function
def _prefetch_slots(start: int, ring: Ring, sums: Array, member: Array) -> None:
    for i in range(start, min(start + PREFETCH_ROWS, ring.row_count)):
        slot = ring.labels[i] & ring.slot_mask
        prefetch(sums, SUM_COUNT * slot)
        prefetch(member, slot)


@device_function
def _shift_labels(start: int, stop: int, offset: np.int32, labels: Array) -> None:
    if offset:
        for i in range(start, stop):
            add_label_offset(i, offset, labels)


@device_function
def _add_unit_weights(
    cluster: int,
    slot: int,
    block_start: int,
    first_label: Number,
    labels: Array,
    hits: Sources,
    member: Array,
    sums: Array,
) -> bool:
    """Sum an uncharged cluster again, with weights of 1. Returns False if its rows are too far apart.

    The labels before ``block_start`` already include ``first_label``.
    """
    prevent_inlining()
    last_row: Number = np.int64(member[slot])
    size = sums[SUM_COUNT * slot + SIZE]
    for i in range(last_row, max(last_row - UNCHARGED_SEARCH_ROWS, -1), -1):
        if labels[i] == cluster + (first_label if i < block_start else 0):
            hit = read_row(hits, i)
            add_row_terms(last_row, slot, member, Terms(0, 1, hit.x, hit.y, 0, 0), sums)
            if sums[SUM_COUNT * slot + WEIGHT] == size:
                return True
    return False


@cpu_kernel
def write_table_in_order(
    _: int,
    ring: Ring,
    hits: Sources,
    weighting: LinearWeights | Zeros,
    reductions: Reductions,
    scratch: tuple[Array, Array, Array, Backlog],
    ids: tuple[Column, Column],
    error_per_hit: Column,
    table: BaseColumns,
    first_label: np.int32,
) -> bool:
    """Write each cluster as soon as it is complete, and add ``first_label`` to the labels.

    Returns False, with the labels unchanged, at a cluster without weight that has optional columns or
    scattered rows.
    """
    labels, (sums, member, partials, backlog) = ring.labels, scratch
    written_count = 0
    for block in range(count_blocks(ring)):
        rows, clusters = get_block_rows(ring, block), get_finished_clusters(ring, block)
        for start in range(rows.start, rows.stop, PREFETCH_ROWS):
            _prefetch_rows(start, clusters.start + (start - rows.start) // 4, ids, table)
            prefetch_columns(reductions, clusters.start + (start - rows.start) // 4)
            if ring.slot_count > MAX_CACHED_SLOTS:
                _prefetch_slots(start + PREFETCH_ROWS, ring, sums, member)
            for i in range(start, min(start + PREFETCH_ROWS, rows.stop)):
                if labels[i] >= 0:
                    slot, hit = labels[i] & ring.slot_mask, read_row(hits, i)
                    weight = _add_hit(weighting, i, slot, hit, member, sums)
                    update_partials(reductions, hit, weight, slot, partials)
        for cluster in clusters:
            slot = cluster & ring.slot_mask
            charge = sums[SUM_COUNT * slot + WEIGHT]
            sums[SUM_COUNT * slot + WEIGHT] = _get_weight(weighting, charge, sums[SUM_COUNT * slot + SIZE])
            if sums[SUM_COUNT * slot + WEIGHT] == 0 and (
                backlog.capacity
                or not _add_unit_weights(cluster, slot, rows.start, first_label, labels, hits, member, sums)
            ):
                _shift_labels(0, rows.start, np.int32(-first_label), labels)
                return False
            write_base_columns(cluster, slot, sums, sums, member, ids[0], ids[1], error_per_hit, table)
            table.charge[cluster] = charge
            move_to_backlog(reductions, slot, partials, sums, backlog, cluster - written_count)
            _clear_sums(sums, slot)
        _shift_labels(rows.start, rows.stop, first_label, labels)
        if clusters.stop - written_count >= BACKLOG_CLUSTERS or rows.stop == ring.row_count:
            write_backlog(reductions, backlog, written_count, clusters.stop - written_count)
            written_count = clusters.stop
    return True


class SinglePass(NamedTuple):
    """The result of ``plan_single_pass``."""

    target: CpuTarget
    optional_columns: ReductionPlan | None
    weighting: LinearWeights | Zeros

    def apply_cuts(self, clusters: Reducer, inputs: CutInputs, keeps_sums: bool) -> tuple[Reducer, int]:
        """Like ``compact.apply_cuts``. Only with ``keeps_sums`` does the result hold its totals."""
        target, rows, labels, count = self.target, clusters.rows, clusters.labels, clusters.cluster_count
        ring, dtype = plan_ring(target, labels, count), get_sum_dtype(rows["charge"])
        keeps_sums = keeps_sums and self.is_plain
        capacity, slot_count = count if keeps_sums else 1, ring.slot_count
        sums, member = target.empty(SUM_COUNT * capacity, dtype), target.empty(capacity, INDEX)
        x, y = (rows["x"], rows["y"]) if keeps_sums else (ZEROS, ZEROS)
        kept_count, removed_count = target.call(
            cut_in_order,
            ring,
            Sources(x, y, rows["charge"], ZEROS, ZEROS),
            (
                target.zeros(SUM_COUNT * slot_count, dtype),
                target.empty(slot_count, INDEX),
                target.empty(count + 1, INDEX),
            ),
            inputs,
            (sums, member, -keeps_sums),
        )
        sums = sums[: SUM_COUNT * kept_count]
        totals = Sums(Sum(sums, sums), member[:kept_count]) if keeps_sums else None
        kept = Reducer(target, rows, labels, kept_count, clusters.ranges, clusters.estimators, totals)
        return kept, removed_count

    def write_columns(self, clusters: Reducer, columns: Mapping[str, Array], first_label: int) -> bool:
        """Like ``cluster_columns.write_columns``. It then adds ``first_label`` to the labels.

        Returns False, and does neither, if a cluster has no weight, or if the table needs no pass over the
        hits.
        """
        (target, plan, weighting), rows, count = self, clusters.rows, clusters.cluster_count
        if not count or (clusters.has_totals and self.is_plain):
            return not count
        ring, dtype = plan_ring(target, clusters.labels, count), get_sum_dtype(rows["charge"])
        slot_count = ring.slot_count
        if plan:
            (hits, reductions), capacity = plan.bind(rows, columns), slot_count + BACKLOG_CLUSTERS
            partials = target.zeros(count_partials(reductions) * slot_count, np.uint64)
            backlog = Backlog(
                target.empty((SUM_COUNT + count_partials(reductions)) * capacity, np.uint64), capacity
            )
        else:
            hits = Sources(rows["x"], rows["y"], rows["charge"], ZEROS, ZEROS)
            reductions, partials, backlog = NO_REDUCTIONS, NO_BACKLOG.values, NO_BACKLOG
        is_written: bool = target.call(
            write_table_in_order,
            ring,
            hits,
            weighting,
            reductions,
            (target.zeros(SUM_COUNT * slot_count, dtype), target.empty(slot_count, INDEX), partials, backlog),
            (rows["event"], rows["module"]),
            FLOAT_SUM_ERROR if dtype is np.float64 else ZEROS,
            get_base_columns(columns),
            np.int32(first_label if self.is_complete else 0),
        )
        if is_written and plan and plan.other_names:
            write_optional_columns(clusters, columns, plan.other_names)
            target.launch(shift_label, ring.row_count, np.int32(first_label), ring.labels)
        return is_written

    @property
    def is_plain(self) -> bool:
        """Whether the table follows from the sums of the charges, with no further pass over the hits."""
        return self.optional_columns is None and self.weighting is ZEROS

    @property
    def is_complete(self) -> bool:
        """Whether it writes all columns, with no scratch array that grows with a tile."""
        return not (self.optional_columns and self.optional_columns.other_names)


def plan_single_pass(
    target: Target,
    rows: Mapping[str, Column],
    ranges: Ranges,
    estimators: Estimators,
    names: Mapping[str, object],
) -> SinglePass | None:
    """Return the passes for the hits ``rows`` and a table of the columns ``names``, where they apply.

    They need a CPU, integer positions, weights that are integers unless they are the charges, and integer
    sums that cannot overflow.
    """
    x, plan, has_float_charge = rows["x"], None, rows["charge"].dtype.kind == "f"
    if not isinstance(target, CpuTarget) or x.dtype.kind == "f":
        return None
    max_weight, (is_weighted, offset, _) = ranges["charge"][1], estimators
    weighting: LinearWeights | Zeros = ZEROS
    if offset or not is_weighted:
        if has_float_charge or offset % 1 or offset < 0:
            return None
        weighting, max_weight = (
            LinearWeights(int(is_weighted), int(offset) if is_weighted else 1),
            max_weight + offset + 1,
        )
    if not max_weight:
        return None
    (x_min, x_max), (y_min, y_max) = ranges["x"], ranges["y"]
    max_factor = max(1, -x_min, x_max, -y_min, y_max)
    if len(names) > len(BaseColumns._fields):
        if len(x) < MIN_ROWS_WITH_OPTIONAL_COLUMNS:
            return None
        declarations = get_declarations(estimators)
        plan = ReductionPlan(
            {name: declarations[name] for name in names if name in declarations}, rows, ranges
        )
        if len(plan.other_names) == len(names) - len(BaseColumns._fields):
            return None
        max_factor = max(max_factor, (x_max - x_min) ** 2, (y_max - y_min) ** 2)
    if not has_float_charge and len(x) * max_weight * max_factor >= 2**63:
        return None
    return SinglePass(target, plan, weighting)
