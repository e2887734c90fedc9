"""The pixel stages: cluster (link), merge-resolve (label) and compaction (cut and write the table).

A CPU takes cache-sized tiles of whole groups through the stages, on several threads. On a GPU the whole batch
is one tile. Clusters are counted before the table is allocated, so the table is written once, in place.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hitmill.kernels.language import ZEROS, Array, Column
from hitmill.kernels.pixel.adjacency import (
    GroupedHits,
    Neighbourhood,
    PixelHits,
    Ranges,
    Reach,
    Window,
    create_radius,
    create_window,
    slice_column,
)
from hitmill.kernels.pixel.cluster_columns import get_column_dtypes, write_columns
from hitmill.kernels.pixel.compact import Cuts, apply_cuts, create_cut_inputs, keep_clusters, shift_label
from hitmill.kernels.pixel.grouping import (
    find_ascending_groups,
    find_groups,
    sort_groups,
    split_into_tiles,
    starts_ascending,
)
from hitmill.kernels.pixel.link import has_cached_grid, link_hits
from hitmill.kernels.pixel.partitioning import partition_hits, restore_input_order
from hitmill.kernels.pixel.reductions import Estimators, Reducer
from hitmill.kernels.pixel.single_pass import SinglePass, plan_single_pass
from hitmill.kernels.pixel.small_batch import is_small_batch, label_small_batch, write_small_columns
from hitmill.kernels.pixel.time_series import label_time_series, split_time_series
from hitmill.kernels.primitives.capacity import Overflows, apply_capacity, is_flagged
from hitmill.kernels.primitives.sort import gather, scatter
from hitmill.kernels.primitives.union_find import label_components, start_labelling, unpermute_forest
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import INDEX, TILES_PER_SWEEP, Target
from hitmill.kernels.targets.cpu import CpuTarget

MAX_ROWS_WITH_KEPT_SUMS = 1 << 21
"""Later tiles sum their hits again after the cuts, because keeping the sums would need fresh memory."""


@dataclass(frozen=True)
class PixelParameters:
    """The settings that the stages depend on."""

    reach: Reach
    time_window: float = 0
    drop_duplicates: bool = False
    cuts: Cuts = Cuts()  # noqa: RUF009
    max_clusters: int | None = None
    optional_columns: tuple[str, ...] = ()
    """``shape``, or the names of single optional columns."""
    estimators: Estimators = Estimators()  # noqa: RUF009
    radius: float | None = None
    """It replaces ``reach``. ``x`` and ``y`` may then both be float64."""


@dataclass
class Clusters:
    """The result of the stages. The arrays are on the target."""

    labels: Array
    columns: dict[str, Array] = field(default_factory=dict)
    hits_duplicate: int = 0
    hits_cut: int = 0
    hits_overflow: int = 0
    overflows: Overflows | None = None


class _Context(NamedTuple):
    target: Target
    ranges: Ranges
    parameters: PixelParameters
    reach: Neighbourhood
    window: Window
    timer: StageTimer
    get_uncut_rows: Callable[[], Array] | None
    column_dtypes: dict[str, DTypeLike]
    single_pass: SinglePass | None


class _Tile(NamedTuple):
    clusters: Reducer
    hits_duplicate: int
    hits_cut: int


def run_pixel_stages(
    target: Target,
    hits: PixelHits,
    ranges: Ranges,
    parameters: PixelParameters,
    timer: StageTimer,
    get_uncut_rows: Callable[[], Array] | None = None,
) -> Clusters:
    """Cluster at most ``MAX_ROWS`` valid ``hits``, which are on ``target``.

    Args:
        ranges: Those of ``x``, ``y`` and ``charge``. For hits with a time on a GPU, those of ``time``,
            ``event`` and ``module`` spare a synchronisation.
        timer: Receives the time of each stage.
        get_uncut_rows: Returns the hits whose clusters pass the cuts whatever their size and charge. It is
            called after a synchronisation, on any thread.

    Returns:
        The clusters in order of their first rows, the label of each hit, and the counts of lost hits.

    Raises:
        ChargeOverflowError: A cluster's integer charge does not fit 63 bits.
    """
    window = create_window(hits.time, parameters.time_window)
    reach = parameters.reach if parameters.radius is None else create_radius(hits.x, parameters.radius)
    rows = hits.get_reduced_columns()
    dtypes = get_column_dtypes(rows, parameters.optional_columns)
    single_pass = plan_single_pass(target, rows, ranges, parameters.estimators, dtypes)
    context = _Context(target, ranges, parameters, reach, window, timer, get_uncut_rows, dtypes, single_pass)
    labels, positions = target.empty(len(hits.x), INDEX), None
    if isinstance(target, CpuTarget) and is_small_batch(target, hits):
        return _run_small_batch(target, context, hits, labels)
    if target.on_gpu and len(labels) and (tile := _label_on_gpu(context, hits, labels)):
        return _write_table(context, labels, [tile])

    row_slices = [] if parameters.drop_duplicates else split_time_series(target, hits, reach, window, ranges)
    if row_slices:
        timer.record_stage("arrange")
        attempts = target.map(partial(_label_series_tile, context, hits, labels), row_slices)
        tiles = [tile for tile in attempts if tile]
        del attempts
        if len(tiles) == len(row_slices):
            return _write_table(context, labels, tiles)

    # The grid and the single pass keep their scratch arrays in the cache, however long a tile is.
    is_streamed = single_pass and single_pass.is_complete and has_cached_grid(target, reach, ranges)
    tile_rows = target.tile_rows * (TILES_PER_SWEEP if is_streamed else 1)
    if is_streamed and target.threads > 1 and (tiles := _label_ascending_tiles(context, hits, labels)):
        return _write_table(context, labels, tiles)
    segment_flags = find_groups(target, hits, window)
    if segment_flags is None:
        hits, row_slices, positions = partition_hits(
            target, hits, window, parameters.max_clusters is not None
        )
        if positions is not None and get_uncut_rows:
            uncut_rows = gather(target, positions, get_uncut_rows())
            context = context._replace(get_uncut_rows=lambda: uncut_rows)
    elif 0 < len(labels) <= target.tile_rows // 4:  # This is one tile, and most calls are small.
        timer.record_stage("arrange")
        return _write_table(context, labels, [_label_tile(context, hits, segment_flags, labels)])
    else:
        row_slices = split_into_tiles(target, segment_flags, tile_rows)
    timer.record_stage("arrange")
    tiles = target.map(partial(_label_tile, context, hits, segment_flags, labels), row_slices)
    result = _write_table(context, labels, tiles)
    if positions is not None:
        del hits  # The partitioned copy makes room for the second table.
        result.columns, result.labels = restore_input_order(target, positions, labels, result.columns)
        timer.record_stage("compaction")
    return result


def _run_small_batch(target: CpuTarget, context: _Context, hits: PixelHits, labels: Array) -> Clusters:
    _, ranges, parameters, reach, window, timer, _, dtypes, single_pass = context
    timer.record_stage("arrange")  # A batch of any size reports the same stages.
    count, duplicate_count = label_small_batch(
        target, hits, reach, window, parameters.drop_duplicates, labels
    )
    timer.record_stage("cluster")
    timer.record_stage("merge_resolve")
    is_cut = parameters.max_clusters is not None or parameters.cuts.can_reject(ranges["charge"][0])
    if single_pass and single_pass.is_plain and not is_cut:
        columns = target.empty_columns(count, dtypes)
        if write_small_columns(target, hits, labels, columns):
            timer.record_stage("compaction")
            return Clusters(labels, columns, duplicate_count)
    return _write_table(context, labels, [_cut_tile(context, hits, labels, count, duplicate_count, 0)])


def _label_on_gpu(context: _Context, hits: PixelHits, labels: Array) -> _Tile | None:
    """Return None if the hits need one of the general indexes of ``link_hits``."""
    from hitmill.kernels.pixel.gpu_link import DUPLICATE_COUNT, SCAN_BUDGET, link_on_gpu

    target, ranges, parameters, reach, window, timer = context[:6]
    forest = link_on_gpu(target, hits, ranges, reach, window, parameters.drop_duplicates)
    if forest is None:
        return None
    timer.record_stage("cluster")
    component_count = start_labelling(target, forest.parent, labels, forest.dropped)
    cluster_count, *status = target.read_scalars(component_count, forest.status)
    timer.record_stage("merge_resolve")
    if status[SCAN_BUDGET] < 0:
        return None
    return _cut_tile(context, hits, labels, cluster_count, status[DUPLICATE_COUNT], 0)


def _slice_hits(hits: PixelHits, row_slice: slice) -> PixelHits:
    return PixelHits(*[slice_column(column, row_slice) for column in hits])


def _label_series_tile(context: _Context, hits: PixelHits, labels: Array, row_slice: slice) -> _Tile | None:
    """Return None if the hits need sorting."""
    context.timer.start()
    hits, labels = _slice_hits(hits, row_slice), labels[row_slice]
    count = label_time_series(context.target, hits, context.reach, context.window, context.ranges, labels)
    context.timer.record_stage("cluster")
    return None if count is None else _cut_tile(context, hits, labels, count, 0, row_slice.start)


def _label_ascending_tiles(context: _Context, hits: PixelHits, labels: Array) -> list[_Tile]:
    """Let each thread find its own groups and label them, which spares the threads one synchronisation.

    Returns nothing unless the ids of all groups ascend, and the times within each.
    """
    target, window = context.target, context.window
    if not (isinstance(target, CpuTarget) and starts_ascending(target, hits, window)):
        return []
    segment_flags = target.empty(len(labels), np.uint8)
    context.timer.record_stage("arrange")

    def label_sweep(sweep: slice) -> _Tile | None:
        context.timer.start()
        row_slice = find_ascending_groups(target, hits, window, sweep, segment_flags)
        context.timer.record_stage("arrange")
        return row_slice and _label_tile(context, hits, segment_flags, labels, row_slice)

    tiles = target.map(label_sweep, target.split_into_sweeps(len(labels)))
    return [*filter(None, tiles)] if all(tiles) else []


def _label_tile(
    context: _Context,
    hits: PixelHits,
    segment_flags: Array | None,
    labels: Array,
    row_slice: slice | None = None,
) -> _Tile:
    """No cluster may extend beyond ``row_slice``. Without ``segment_flags`` its rows are sorted first."""
    target, timer, first_row = context.target, context.timer, 0
    if row_slice:
        timer.start()
        hits, labels, first_row = _slice_hits(hits, row_slice), labels[row_slice], row_slice.start
        segment_flags = None if segment_flags is None else segment_flags[row_slice]
    if segment_flags is None:
        parent, dropped = _link_unordered(context, hits)
    else:
        parent, dropped = _link_grouped(
            context, GroupedHits(hits.x, hits.y, hits.time, segment_flags, ZEROS), labels
        )
    duplicate_count = 0 if dropped is ZEROS else int(target.xp.count_nonzero(dropped))
    timer.record_stage("cluster")
    cluster_count = label_components(target, parent, labels, dropped)
    timer.record_stage("merge_resolve")
    return _cut_tile(context, hits, labels, cluster_count, duplicate_count, first_row)


def _cut_tile(
    context: _Context,
    hits: PixelHits,
    labels: Array,
    cluster_count: int,
    duplicate_count: int,
    first_row: int,
) -> _Tile:
    target, ranges, parameters = context[:3]
    clusters = Reducer(
        target, hits.get_reduced_columns(), labels, cluster_count, ranges, parameters.estimators
    )
    cuts, cut_count = parameters.cuts, 0
    if cuts.can_reject(ranges["charge"][0]):
        uncut_rows = context.get_uncut_rows() if context.get_uncut_rows else None
        inputs = create_cut_inputs(clusters, cuts, uncut_rows, first_row)
        keeps_sums = first_row + len(labels) <= MAX_ROWS_WITH_KEPT_SUMS or not first_row
        if context.single_pass:
            clusters, cut_count = context.single_pass.apply_cuts(clusters, inputs, keeps_sums)
        else:
            clusters, cut_count = apply_cuts(clusters, inputs)
        if not keeps_sums:
            clusters = Reducer(
                target, clusters.rows, labels, clusters.cluster_count, ranges, parameters.estimators
            )
        context.timer.record_stage("compaction")
    return _Tile(clusters, duplicate_count, cut_count)


def _link_grouped(context: _Context, hits: GroupedHits, scratch: Array | None = None) -> tuple[Array, Column]:
    target, ranges, parameters, reach, window = context[:5]
    return link_hits(target, hits, reach, window, ranges, parameters.drop_duplicates, scratch)


def _link_unordered(context: _Context, hits: PixelHits) -> tuple[Array, Column]:
    """Clusters are numbered by their first row in the input, so the links are mapped back to that order."""
    target, timer, hit_count = context.target, context.timer, len(hits.x)
    permutation, time, segment_flags = sort_groups(target, hits, context.window)
    parent = target.empty(hit_count, INDEX)
    dropped = target.zeros(hit_count, np.bool_) if context.parameters.drop_duplicates else ZEROS
    timer.record_stage("arrange")

    def link_tile(tile: slice) -> None:
        timer.start()
        x, y = (gather(target, column, permutation[tile]) for column in (hits.x, hits.y))
        links, flags = _link_grouped(
            context, GroupedHits(x, y, slice_column(time, tile), segment_flags[tile], ZEROS)
        )
        unpermute_forest(target, links, permutation[tile], parent)
        scatter(target, flags, permutation[tile], dropped)
        timer.record_stage("cluster")

    if hit_count <= target.tile_rows:
        link_tile(slice(0, hit_count))
    else:
        target.map(link_tile, split_into_tiles(target, segment_flags, target.tile_rows))
    timer.start()
    return parent, dropped


def _get_table_slices(tiles: list[Reducer]) -> list[slice]:
    """Return each tile's rows of the cluster table."""
    return [
        slice(*bounds) for bounds in pairwise(accumulate((tile.cluster_count for tile in tiles), initial=0))
    ]


def _limit_clusters(target: Target, tiles: list[Reducer], capacity: int, result: Clusters) -> list[Reducer]:
    """Keep the first ``capacity`` clusters of each event, and record the loss in ``result``."""
    event, table_slices = tiles[0].rows["event"], _get_table_slices(tiles)
    if not isinstance(event, np.generic):
        events = target.map(lambda tile: gather(target, tile.rows["event"], tile.get_totals().member), tiles)
        event = target.xp.concatenate(events)
    is_kept, result.overflows = apply_capacity(target, table_slices[-1].stop, event, np.int32(0), capacity)
    kept = [
        keep_clusters(tile, is_flagged, is_kept[rows]) for tile, rows in zip(tiles, table_slices, strict=True)
    ]
    result.hits_overflow = sum(removed_count for _, removed_count in kept)
    return [tile for tile, _ in kept]


def _write_columns(
    context: _Context, clusters: Reducer, columns: dict[str, Array], first_label: int = 0
) -> None:
    if not (context.single_pass and context.single_pass.write_columns(clusters, columns, first_label)):
        write_columns(clusters, columns)
        if first_label:
            context.target.launch(shift_label, len(clusters.labels), np.int32(first_label), clusters.labels)
    context.timer.record_stage("compaction")


def _write_table(context: _Context, labels: Array, tiles: list[_Tile]) -> Clusters:
    """Write the cluster table, and turn each tile's labels into rows of it. This empties ``tiles``."""
    target, parameters, timer = context.target, context.parameters, context.timer
    timer.start()
    result, reducers = Clusters(labels), [tile.clusters for tile in tiles]
    for _, duplicate_count, cut_count in tiles:
        result.hits_duplicate += duplicate_count
        result.hits_cut += cut_count
    tiles.clear()
    if parameters.max_clusters is not None and reducers:
        reducers = _limit_clusters(target, reducers, parameters.max_clusters, result)
    if len(reducers) == 1:
        result.columns = target.empty_columns(reducers[0].cluster_count, context.column_dtypes)
        _write_columns(context, reducers[0], result.columns)
        return result

    table_slices, pending = _get_table_slices(reducers), dict(enumerate(reducers))
    del reducers  # Each tile's scratch arrays are freed once it is written, and reused while they are cached.
    result.columns = target.empty_columns(table_slices[-1].stop if table_slices else 0, context.column_dtypes)
    timer.record_stage("compaction")

    def write_tile(index: int) -> None:
        timer.start()
        reducer, rows = pending.pop(index), table_slices[index]
        columns = {name: column[rows] for name, column in result.columns.items()}
        _write_columns(context, reducer, columns, rows.start)

    target.map(write_tile, range(len(table_slices)))
    timer.start()
    return result
