"""Applies steps 2 to 5 on a GPU. Each kernel runs once, over all digits or all peaks of the batch."""

import numpy as np

from hitmill.kernels.language import Array, Number, kernel
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.tpc.cell_index import CellIndex
from hitmill.kernels.tpc.digit_encoding import CHARGE_MASK, InvalidDigitsError
from hitmill.kernels.tpc.peak_finding import (
    SUM_COUNT,
    WEIGHT,
    Cuts,
    Peaks,
    claim_digits,
    compute_share,
    compute_sharing,
    flag_peak,
    is_kept,
    is_line_maximum,
    is_ring_maximum,
    passes_noise_suppression,
    sum_cluster,
)
from hitmill.kernels.tpc.window import WINDOW_LINES, PeakWindows, SparseCells, read_triplet, store_window


@kernel
def unpack_charge(i: int, cells: SparseCells) -> None:
    """Initialise slot ``i`` with the digit's charge and no claim."""
    cells.values[i] = np.uint16(cells.words[i] & CHARGE_MASK)
    cells.claims[i] = 0


@kernel
def is_peak(i: int, cells: SparseCells, cuts: Cuts) -> Number:
    """Step 2: test digit ``i`` for a local maximum of its 3 by 3 neighbourhood."""
    lower, charge, higher = read_triplet(cells, i, 0)
    return is_line_maximum(cuts, lower, charge, higher) and is_ring_maximum(cells, i)


@kernel
def collect_peak(i: int, cells: SparseCells, peak_offsets: Array, peak_words: Array) -> None:
    """Stream compaction: if digit ``i`` is a peak, flag it and copy its word to ``peak_words``."""
    if peak_offsets[i + 1] != peak_offsets[i]:
        flag_peak(cells, i)
        peak_words[peak_offsets[i]] = cells.words[i]


@kernel
def suppress_noise(i: int, peaks: Peaks, index: CellIndex, windows: PeakWindows, cuts: Cuts) -> None:
    """Steps 3 and 4: look up the window of peak ``i``, and if the peak is kept, claim the digits in it."""
    store_window(windows, i, index, peaks.words[i])
    passes = passes_noise_suppression(windows, cuts, i, peaks.words[i] & CHARGE_MASK)
    peaks.sums[SUM_COUNT * i + WEIGHT] = np.int32(passes)  # For ``is_kept``, until step 5 writes the sum.
    if passes:
        claim_digits(windows, cuts, i)


@kernel
def deconvolve_digit(i: int, cells: SparseCells) -> None:
    """Step 4: divide the charge of digit ``i`` among the peaks that claim it."""
    factor, flags = compute_sharing(np.int64(cells.claims[i]))
    cells.values[i] = compute_share(np.int64(cells.values[i]) & CHARGE_MASK, factor, flags)


@kernel
def sum_peak_cluster(i: int, peaks: Peaks, windows: PeakWindows, cuts: Cuts) -> None:
    """Step 5: if peak ``i`` is kept, sum the moments of its cluster."""
    if is_kept(peaks.sums, i):
        sum_cluster(windows, cuts, i, peaks.sums, i)


def find_peaks(target: Target, words: Array, index: CellIndex, cuts: Cuts, invalid: Array) -> Peaks:
    """Find the peaks of a batch and sum their clusters. Synchronises the device once.

    Args:
        target: A GPU target.
        words: The ascending words of the batch.
        index: The index of ``words``.
        cuts: The thresholds.
        invalid: The flag that encoding and indexing set. It is read together with the peak count.

    Raises:
        InvalidDigitsError: ``invalid[0]`` is set.
    """
    digit_count = len(words)
    values, claims = target.empty(digit_count, np.uint16), target.empty(digit_count, np.int32)
    cells = SparseCells(values, claims, words, index)
    target.launch(unpack_charge, digit_count, cells)
    peak_offsets = target.scan(is_peak, digit_count, cells, cuts)
    peak_count, is_invalid = target.read_scalars(peak_offsets[-1:], invalid)
    if is_invalid:
        raise InvalidDigitsError

    peaks = Peaks(target.empty(peak_count, np.int64), target.empty(SUM_COUNT * peak_count, np.int32))
    first_slots, occupied = target.empty(WINDOW_LINES * peak_count, INDEX), target.empty(peak_count, np.int64)
    windows = PeakWindows(values, claims, first_slots, occupied, peak_count)
    target.launch(collect_peak, digit_count, cells, peak_offsets, peaks.words)
    target.launch(suppress_noise, peak_count, peaks, index, windows, cuts)
    target.launch(deconvolve_digit, digit_count, cells)
    target.launch(sum_peak_cluster, peak_count, peaks, windows, cuts)
    return peaks
