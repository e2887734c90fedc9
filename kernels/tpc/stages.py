"""Runs the TPC chain on one batch of digits, and builds the columns of its clusters and peaks."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hitmill.kernels.language import Array, Column, kernel
from hitmill.kernels.primitives.capacity import Overflows, apply_capacity, is_flagged
from hitmill.kernels.primitives.sort import gather
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import Target
from hitmill.kernels.tpc import dense_cpu, sparse_gpu
from hitmill.kernels.tpc.clusters import (
    PACKED_TIMES,
    PACKED_TYPES,
    ClusterColumns,
    PackedColumns,
    compute_cluster_columns,
    pack_cluster,
    passes_cluster_cuts,
)
from hitmill.kernels.tpc.digit_encoding import IDS, Digits, Ids, InvalidDigitsError, Layout
from hitmill.kernels.tpc.peak_finding import Cuts, Peaks, is_kept
from hitmill.kernels.tpc.sorting import Decoder, Tile, sort_digits

Columns = dict[str, Array]
Kind = Literal["peak", "cluster"]

CLUSTER_ID_COLUMNS = {
    "event": "event",
    "sector": "sector",
    "row": "row",
    "pad": "peak_pad",
    "time": "peak_time",
}
"""The cluster column for each id, in the order of both output tables."""


class TpcOptions(NamedTuple):
    """The fields of ``TpcSettings`` with these names."""

    packed: bool = False
    peaks: bool = False
    max_peaks: int | None = None
    max_clusters: int | None = None

    @property
    def last_time(self) -> int:
        """The maximum time bin that the output can represent."""
        return PACKED_TIMES - 1 if self.packed else 2**32 - 1


class TpcOutput(NamedTuple):
    """The result of ``find_clusters``. The columns are on the target."""

    clusters: Columns
    peaks: Columns | None
    peak_count: int
    overflows: dict[Kind, Overflows]
    """One entry for each capacity that is set."""
    ranges: dict[str, tuple[int, int]]
    """The minimum and maximum ``event``, ``sector``, ``row`` and ``time``. Zeros for an absent column."""


class PeakTile(NamedTuple):
    """Consecutive peaks, and the indices of those that each output table includes."""

    peaks: Peaks
    decode: Decoder
    cluster_rows: Array
    peak_rows: Array | None = None
    """None selects all peaks."""

    @property
    def peak_count(self) -> int:
        """The number of rows in the peak table."""
        return len(self.peaks.words if self.peak_rows is None else self.peak_rows)


def find_clusters(
    target: Target, digits: Digits, layout: Layout, cuts: Cuts, options: TpcOptions, timer: StageTimer
) -> TpcOutput:
    """Find the peaks and clusters of one batch.

    Without a capacity, a GPU is synchronised three times: for the ranges of the ids, the peak count and the
    cluster count. The kernels that write the columns may still be running on return.

    Args:
        target: The target that holds ``digits`` and ``layout``.
        digits: At most ``MAX_DIGITS`` digits, in any order.
        layout: The pad layout and gains.
        cuts: The thresholds.
        options: The optional outputs and capacities.
        timer: Receives the stages ``sort``, ``cluster`` and ``compact``.

    Returns:
        The columns, ordered by event, sector, row, peak time and peak pad.

    Raises:
        InvalidDigitsError: A digit is out of range, or two digits share a cell.
    """
    invalid = target.zeros(1, np.bool_)
    tiles, encoding = sort_digits(target, digits, layout, options.last_time, invalid)
    timer.record_stage("sort")

    def cluster_tile(tile: Tile) -> list[PeakTile]:
        if tile.cell_index is not None:
            buffers = [sparse_gpu.find_peaks(target, tile.words, tile.cell_index, cuts, invalid)]
        elif invalid[0]:
            raise InvalidDigitsError
        else:
            buffers = dense_cpu.find_peaks(target, tile.words, encoding.line_stride, cuts)
        return [
            PeakTile(peaks, tile.decode, _select_clusters(target, peaks, cuts, True)) for peaks in buffers
        ]

    peak_tiles = [peak_tile for results in target.map(cluster_tile, tiles) for peak_tile in results]
    timer.record_stage("cluster")
    overflows: dict[Kind, Overflows] = {}
    if peak_tiles and (options.max_peaks is not None or options.max_clusters is not None):
        peak_tiles, overflows = _apply_capacities(target, peak_tiles, digits, cuts, options)
    clusters = _build_cluster_columns(target, peak_tiles, digits, layout, options.packed)
    peaks = _build_peak_columns(target, peak_tiles, digits) if options.peaks else None
    timer.record_stage("compact")
    return TpcOutput(clusters, peaks, sum(tile.peak_count for tile in peak_tiles), overflows, encoding.ranges)


def _select_clusters(target: Target, peaks: Peaks, cuts: Cuts, within_capacity: Column) -> Array:
    return target.select(passes_cluster_cuts, len(peaks.words), peaks, cuts, within_capacity)


def _apply_capacities(
    target: Target, tiles: list[PeakTile], digits: Digits, cuts: Cuts, options: TpcOptions
) -> tuple[list[PeakTile], dict[Kind, Overflows]]:
    """Apply ``max_peaks``, then ``max_clusters``.

    This runs last, because a peak beyond the capacity still suppresses other peaks and still takes shares.
    """
    columns = _build_peak_columns(target, tiles, digits)
    event, sector, cluster_mask = columns["event"], columns["sector"], columns["kept"]
    overflows: dict[Kind, Overflows] = {}
    peak_mask = None
    if options.max_peaks is not None:
        peak_mask, overflows["peak"] = apply_capacity(target, len(event), event, sector, options.max_peaks)
        cluster_mask &= peak_mask
    if options.max_clusters is not None:
        rows = target.select(is_flagged, len(cluster_mask), cluster_mask)
        keys = gather(target, event, rows), gather(target, sector, rows)
        cluster_mask[rows], overflows["cluster"] = apply_capacity(
            target, len(rows), *keys, options.max_clusters
        )

    def restrict_tile(tile: PeakTile, rows: slice) -> PeakTile:
        cluster_rows = _select_clusters(target, tile.peaks, cuts, cluster_mask[rows])
        peak_rows = None if peak_mask is None else target.select(is_flagged, tile.peak_count, peak_mask[rows])
        return tile._replace(cluster_rows=cluster_rows, peak_rows=peak_rows)

    return list(map(restrict_tile, tiles, _get_row_slices([tile.peak_count for tile in tiles]))), overflows


def _get_row_slices(row_counts: list[int]) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(accumulate(row_counts, initial=0))]


def _build_columns(
    target: Target,
    dtypes: dict[str, DTypeLike],
    tiles: list[PeakTile],
    row_counts: list[int],
    fill_rows: Callable[[PeakTile, Columns], None],
) -> Columns:
    """Allocate columns of ``dtypes``, and call ``fill_rows`` with each tile and its slice of the columns."""
    columns = target.empty_columns(sum(row_counts), dtypes)
    if len(tiles) == 1:
        fill_rows(tiles[0], columns)
    else:
        slices = [
            {name: column[rows] for name, column in columns.items()} for rows in _get_row_slices(row_counts)
        ]
        target.map(lambda k: fill_rows(tiles[k], slices[k]), range(len(tiles)))
    return columns


def _build_cluster_columns(
    target: Target, tiles: list[PeakTile], digits: Digits, layout: Layout, packed: bool
) -> Columns:
    dtypes = {column: getattr(digits, name).dtype for name, column in CLUSTER_ID_COLUMNS.items()}
    dtypes |= {"pad": np.float32, "time": np.float32 if packed else np.float64}
    dtypes |= dict.fromkeys(["sigma_pad", "sigma_time", "q_max", "q_tot"], np.float32) | {"flags": np.uint8}
    dtypes |= PACKED_TYPES._asdict() if packed else {}

    def fill_rows(tile: PeakTile, output: Columns) -> None:
        words = gather(target, tile.peaks.words, tile.cluster_rows)
        tile.decode(target, words, Ids(*(output[CLUSTER_ID_COLUMNS[name]] for name in IDS)))
        clusters = ClusterColumns(*map(output.get, ClusterColumns._fields))
        target.launch(compute_cluster_columns, len(words), tile.peaks, tile.cluster_rows, layout, clusters)
        if packed:
            target.launch(
                pack_cluster, len(words), clusters, PackedColumns(*map(output.get, PackedColumns._fields))
            )

    return _build_columns(target, dtypes, tiles, [len(tile.cluster_rows) for tile in tiles], fill_rows)


@kernel
def write_kept_flag(i: int, sums: Array, kept: Array) -> None:
    """Write whether peak ``i`` passed noise suppression to ``kept[i]``."""
    kept[i] = is_kept(sums, i)


def _build_peak_columns(target: Target, tiles: list[PeakTile], digits: Digits) -> Columns:
    def fill_rows(tile: PeakTile, output: Columns) -> None:
        tile.decode(target, gather(target, tile.peaks.words, tile.peak_rows), Ids(*map(output.get, IDS)))
        kept = target.empty(len(tile.peaks.words), np.bool_)
        target.launch(write_kept_flag, len(kept), tile.peaks.sums, kept)
        output["kept"][:] = gather(target, kept, tile.peak_rows)

    dtypes = {name: getattr(digits, name).dtype for name in CLUSTER_ID_COLUMNS} | {"kept": np.bool_}
    return _build_columns(target, dtypes, tiles, [tile.peak_count for tile in tiles], fill_rows)
