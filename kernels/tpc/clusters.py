"""Computes a cluster's columns from its integer sums. Each float32 operation rounds separately, as in O2."""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Column, Number, at, cast_like, device_function, kernel
from hitmill.kernels.tpc.digit_encoding import CHARGE_MASK, Layout
from hitmill.kernels.tpc.peak_finding import (
    PAD_SQUARES,
    PAD_SUM,
    SPLIT_FLAGS,
    SUM_COUNT,
    TIME_SQUARES,
    TIME_SUM,
    WEIGHT,
    Cuts,
    Peaks,
    is_kept,
)

EDGE, SINGLE = 4, 8
EDGE_PADS = 2
PACKED_TIMES, PACKED_PADS = 2**24 // 64, 2**16 // 64
"""The number of time bins and of pads that the packed columns can represent."""


class ClusterColumns(NamedTuple):
    """The columns of the cluster table that kernels read or write."""

    sector: Array
    row: Array
    peak_pad: Array
    peak_time: Array
    pad: Array
    time: Array
    sigma_pad: Array
    sigma_time: Array
    q_max: Array
    q_tot: Array
    flags: Array


class PackedColumns(NamedTuple):
    """O2's fixed-point columns."""

    pad_packed: Array
    time_packed: Array
    sigma_pad_packed: Array
    sigma_time_packed: Array
    q_max_packed: Array
    q_tot_packed: Array


PACKED_TYPES = PackedColumns(np.uint16, np.uint32, np.uint8, np.uint8, np.uint16, np.uint16)


@device_function
def _compute_mean_and_sigma(
    sums: Array, peak: Number, linear_sum: int, square_sum: int
) -> tuple[Number, Number]:
    weight = np.float32(sums[SUM_COUNT * peak + WEIGHT])
    mean = np.float32(sums[SUM_COUNT * peak + linear_sum]) / weight
    return mean, np.sqrt(np.float32(sums[SUM_COUNT * peak + square_sum]) / weight - mean * mean)


@device_function
def _convert_to_adc(sixteenths: int) -> Number:
    return np.float32(sixteenths) * np.float32(0.0625)


@device_function
def _round_scaled(value: Number, scale: int) -> Number:
    """Round ``value * scale`` half up. ``value`` is never negative, so the cast rounds down."""
    return np.int64(np.float64(value) * scale + 0.5)


@kernel
def passes_cluster_cuts(i: int, peaks: Peaks, cuts: Cuts, within_capacity: Column) -> Number:
    """Step 7: return whether peak ``i`` is kept and within capacity, and its cluster passes the cuts."""
    if not is_kept(peaks.sums, i):
        return False
    charge = peaks.words[i] & CHARGE_MASK
    if charge <= 16 * cuts.single_pad_cut:
        _, sigma = _compute_mean_and_sigma(peaks.sums, i, PAD_SUM, PAD_SQUARES)
        if sigma == 0:
            return False
    if charge <= 16 * cuts.single_time_cut:
        _, sigma = _compute_mean_and_sigma(peaks.sums, i, TIME_SUM, TIME_SQUARES)
        if sigma == 0:
            return False
    return (_round_scaled(_convert_to_adc(peaks.sums[SUM_COUNT * i + WEIGHT]), 1) > cuts.q_tot_cut) & (
        at(within_capacity, i) != 0
    )


@kernel
def compute_cluster_columns(
    i: int, peaks: Peaks, selected_peaks: Array, layout: Layout, output: ClusterColumns
) -> None:
    """Steps 5 and 6: write the centre of gravity, widths, charges and flags of cluster ``i``.

    The ids in ``output`` must already be filled in.
    """
    peak = np.int64(selected_peaks[i])
    sums = peaks.sums
    pad_offset, sigma_pad = _compute_mean_and_sigma(sums, peak, PAD_SUM, PAD_SQUARES)
    time_offset, sigma_time = _compute_mean_and_sigma(sums, peak, TIME_SUM, TIME_SQUARES)
    peak_pad = np.int64(output.peak_pad[i])
    pad = pad_offset + np.float32(peak_pad)
    flags = np.int64(sums[SUM_COUNT * peak + SPLIT_FLAGS])
    if peak_pad < EDGE_PADS:
        pad = min(pad, np.float32(peak_pad))
        flags |= EDGE
    if (
        peak_pad + EDGE_PADS
        >= layout.pads[np.int64(output.sector[i]) * layout.rows + np.int64(output.row[i])]
    ):
        pad = max(pad, np.float32(peak_pad))
        flags |= EDGE
    output.pad[i] = pad
    output.time[i] = cast_like(output.time, time_offset) + cast_like(output.time, output.peak_time[i])
    output.sigma_pad[i] = sigma_pad
    output.sigma_time[i] = sigma_time
    output.q_max[i] = _convert_to_adc(peaks.words[peak] & CHARGE_MASK)
    output.q_tot[i] = _convert_to_adc(sums[SUM_COUNT * peak + WEIGHT])
    output.flags[i] = np.uint8(flags | (SINGLE * np.int64((sigma_pad == 0) | (sigma_time == 0))))


@kernel
def pack_cluster(i: int, clusters: ClusterColumns, output: PackedColumns) -> None:
    """Convert cluster ``i`` to O2's fixed-point format."""
    output.pad_packed[i] = np.uint16(_round_scaled(clusters.pad[i], 64))
    output.time_packed[i] = np.uint32(_round_scaled(clusters.time[i], 64))
    # A sigma is at most 2, so its packed value is at most 64.
    output.sigma_pad_packed[i] = np.uint8(_round_scaled(clusters.sigma_pad[i], 32))
    output.sigma_time_packed[i] = np.uint8(_round_scaled(clusters.sigma_time[i], 32))
    output.q_max_packed[i] = np.uint16(clusters.q_max[i])
    output.q_tot_packed[i] = np.uint16(_round_scaled(clusters.q_tot[i], 1))
