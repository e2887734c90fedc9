"""Applies steps 2 to 5 on a CPU, to one *strip* of consecutive lines at a time.

A strip's digits are scattered to a dense grid that stays in the cache. Consecutive strips overlap by a halo,
and each peak is reported by the strip that contains every digit on which its cluster depends.
"""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Number, cpu_kernel, device_function
from hitmill.kernels.primitives.flag_compaction import SPARE_ELEMENTS, compact_flags
from hitmill.kernels.primitives.inlining import prevent_inlining
from hitmill.kernels.primitives.prefetch import prefetch
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.tpc.digit_encoding import CHARGE_BITS, CHARGE_MASK, MIN_LINE_GAP, InvalidDigitsError
from hitmill.kernels.tpc.peak_finding import (
    SUM_COUNT,
    WEIGHT,
    Cuts,
    Peaks,
    claim_rings,
    compute_share,
    compute_sharing,
    find_connected_outer,
    find_members,
    flag_peak,
    is_line_maximum,
    is_ring_maximum,
    passes_noise_suppression,
    sum_members,
)
from hitmill.kernels.tpc.simd import LANES
from hitmill.kernels.tpc.window import INNER_CLAIM, DenseCells, clear_dense_claims

HALO_LINES = 8
"""A cluster depends on no digit that is more than this many lines from its peak."""
MARGIN_LINES = MIN_LINE_GAP + 1
"""The empty lines before and after a strip, which the windows at its ends read."""
STRIP_CELLS = 1 << 16
SEARCH_STEP = 16
"""The stride of the linear search for the end of a strip."""
WORDS_PER_CACHE_LINE, PREFETCHED_LINES = 8, 2
"""For each cluster, so many cache lines of the next strip are prefetched."""
DIGITS_PER_PEAK = 6
"""An estimate that sizes the output buffers. When they are full, further buffers are allocated."""
SHARING_TABLE = np.array([compute_sharing(claims) for claims in range(5 * INNER_CLAIM)], np.int32).ravel()
"""``compute_sharing`` for every value of a digit's claims. At most four peaks fit in an inner ring."""

STRIP_START, REPORT_START, PEAK_COUNT, IS_UNSORTED, PROGRESS_SIZE = range(5)
"""The entries of ``progress``: the next strip's first digit, its first digit after the halo, the number of
peaks written, and whether the words were found out of order."""


class Strip(NamedTuple):
    """The scratch memory for one strip. Between strips, all values and claims of ``cells`` are 0."""

    cells: DenseCells
    line_count: int
    sharing_table: Array
    slots: Array
    """The slot of each of the strip's digits. Like ``charges``, it has a spare element before and after."""
    charges: Array
    flags: Array
    peaks: Array
    """Indices into ``slots``."""
    kept: Array
    """Indices into ``peaks``."""
    centres: Array
    """The slot of each of ``kept``."""
    masks: Array
    """For each of ``kept``, a mask that one loop passes to the next. Short loops overlap their iterations."""


@device_function
def _unpack_strip(strip: Strip, words: Array, start: int, end: int) -> int:
    """Unpack the digits from ``start`` on. Return how many fit in the strip, or 0 if they do not ascend."""
    prevent_inlining()
    stride = strip.cells.line_stride
    origin = ((words[start] >> CHARGE_BITS) & -stride) - MARGIN_LINES * stride
    end_cell = origin + (MARGIN_LINES + strip.line_count) * stride
    last, limit = start, min(end, start + strip.line_count * stride)
    while last + SEARCH_STEP < limit and words[last + SEARCH_STEP] >> CHARGE_BITS < end_cell:
        last += SEARCH_STEP
    while last + 1 < limit and words[last + 1] >> CHARGE_BITS < end_cell:
        last += 1
    gap_signs = 0
    for i in range(start, min(last + 1, end - 1)):
        gap_signs |= (words[i + 1] | CHARGE_MASK) - (words[i] | CHARGE_MASK) - 1
    for i in range(last + 1 - start):
        strip.slots[i] = (words[start + i] >> CHARGE_BITS) - origin
        strip.charges[i] = words[start + i] & CHARGE_MASK
    return 0 if gap_signs < 0 else last + 1 - start


@device_function
def _count_below(ascending: Array, length: int, value: int) -> int:
    """Return the number of elements below ``value``, by a branch-free binary search."""
    low = 0
    while length:
        half = length >> 1
        low += (length - half) * (ascending[low + half] < value)
        length = half
    return low


@device_function
def _get_peak_slot(strip: Strip, peak: int) -> Number:
    return np.int64(strip.slots[strip.peaks[peak]])


@device_function
def _fill_cells(cells: DenseCells, slots: Array, charges: Array, digit_count: int) -> None:
    prevent_inlining()
    for i in range(digit_count):
        cells.values[slots[i]] = charges[i]


@device_function
def _clear_cells(cells: DenseCells, slots: Array, digit_count: int, centres: Array, kept_count: int) -> None:
    prevent_inlining()
    for i in range(digit_count):
        cells.values[slots[i]] = 0
    for i in range(kept_count):
        clear_dense_claims(cells, np.int64(centres[i]))


@device_function
def _claim_for_kept_peaks(strip: Strip, cuts: Cuts, peak_count: int) -> int:
    """Step 3, and the first half of step 4. Returns the number of kept peaks."""
    prevent_inlining()
    for peak in range(peak_count):
        charge = np.int64(strip.charges[strip.peaks[peak]])
        strip.flags[peak] = passes_noise_suppression(strip.cells, cuts, _get_peak_slot(strip, peak), charge)
    kept_count = compact_flags(strip.flags, peak_count, strip.kept)
    for i in range(kept_count):
        strip.centres[i] = centre = _get_peak_slot(strip, strip.kept[i])
        strip.masks[i] = find_connected_outer(strip.cells, cuts, centre)
    for i in range(kept_count):
        claim_rings(strip.cells, np.int64(strip.centres[i]), strip.masks[i])
    return kept_count


@device_function
def _share_charges(cells: DenseCells, slots: Array, charges: Array, table: Array, digit_count: int) -> None:
    prevent_inlining()
    for i in range(digit_count):
        slot = np.int64(slots[i])
        entry = 2 * np.int64(cells.claims[slot])
        cells.values[slot] = compute_share(charges[i], table[entry], table[entry + 1])


@device_function
def _sum_clusters(
    strip: Strip, cuts: Cuts, first: int, stop: int, sums: Array, offset: int, words: Array, next_word: int
) -> None:
    """Step 5 for ``strip.kept[first:stop]``. It also prefetches ``words`` from ``next_word`` on."""
    prevent_inlining()
    for i in range(first, stop):
        for line in range(PREFETCHED_LINES):
            prefetch(words, next_word + WORDS_PER_CACHE_LINE * (PREFETCHED_LINES * (i - first) + line))
        strip.masks[i] = find_members(
            strip.cells, cuts, np.int64(strip.centres[i]), sums, offset + strip.kept[i]
        )
    for i in range(first, stop):
        sum_members(strip.cells, np.int64(strip.centres[i]), strip.masks[i], sums, offset + strip.kept[i])


@device_function
def _find_strip_peaks(strip: Strip, cuts: Cuts, digit_count: int) -> int:
    """Step 2 as two compactions, because a branch between its halves would be mispredicted.

    A digit's neighbours in its own line are next to it in the list, so the first half vectorises.
    """
    prevent_inlining()
    slots, charges, candidates = strip.slots, strip.charges, strip.kept
    slots[-1] = slots[digit_count] = 0
    for i in range(digit_count):
        lower = charges[i - 1] * (np.int32(slots[i] - slots[i - 1]) == 1)
        higher = charges[i + 1] * (np.int32(slots[i + 1] - slots[i]) == 1)
        strip.flags[i] = is_line_maximum(cuts, np.int32(lower), charges[i], np.int32(higher))
    candidate_count = compact_flags(strip.flags, digit_count, candidates)
    for i in range(candidate_count):
        strip.flags[i] = is_ring_maximum(strip.cells, np.int64(slots[candidates[i]]))
    peak_count = compact_flags(strip.flags, candidate_count, strip.peaks)
    for peak in range(peak_count):
        strip.peaks[peak] = candidates[strip.peaks[peak]]
        flag_peak(strip.cells, _get_peak_slot(strip, peak))
    return peak_count


@device_function
def _find_boundary(strip: Strip, words: Array, start: int, digit_count: int, end: int) -> tuple[int, int]:
    """Return the next strip's first digit and its first digit after the halo, relative to ``start``."""
    last, stride = start + digit_count - 1, strip.cells.line_stride
    if last + 1 == end or (words[last + 1] - words[last]) >> CHARGE_BITS >= MIN_LINE_GAP * stride:
        return digit_count, digit_count
    boundary_slot = (MARGIN_LINES + strip.line_count - HALO_LINES) * stride
    next_start = _count_below(strip.slots, digit_count, boundary_slot - HALO_LINES * stride)
    return next_start, _count_below(strip.slots, digit_count, boundary_slot)


@device_function
def _process_strip(strip: Strip, words: Array, end: int, cuts: Cuts, progress: Array, output: Peaks) -> None:
    cells, start = strip.cells, progress[STRIP_START]
    digit_count = _unpack_strip(strip, words, start, end)
    if not digit_count:
        progress[IS_UNSORTED] = True
        return
    _fill_cells(cells, strip.slots, strip.charges, digit_count)
    peak_count = _find_strip_peaks(strip, cuts, digit_count)
    for peak in range(progress[PEAK_COUNT], progress[PEAK_COUNT] + peak_count, 2):
        prefetch(output.sums, SUM_COUNT * peak)
        prefetch(output.words, peak)
    kept_count = _claim_for_kept_peaks(strip, cuts, peak_count)
    _share_charges(cells, strip.slots, strip.charges, strip.sharing_table, digit_count)

    next_start, next_report_start = _find_boundary(strip, words, start, digit_count, end)
    low = _count_below(strip.peaks, peak_count, progress[REPORT_START] - start)
    high = _count_below(strip.peaks, peak_count, next_report_start)
    offset = progress[PEAK_COUNT] - low
    for peak in range(low, high):
        output.words[offset + peak] = words[start + strip.peaks[peak]]
        output.sums[SUM_COUNT * (offset + peak) + WEIGHT] = 0
    first, stop = _count_below(strip.kept, kept_count, low), _count_below(strip.kept, kept_count, high)
    _sum_clusters(strip, cuts, first, stop, output.sums, offset, words, start + digit_count)
    _clear_cells(cells, strip.slots, digit_count, strip.centres, kept_count)
    progress[STRIP_START], progress[REPORT_START] = start + next_start, start + next_report_start
    progress[PEAK_COUNT] = offset + high


@cpu_kernel
def process_strips(
    _: int, strip: Strip, words: Array, end: int, cuts: Cuts, progress: Array, output: Peaks, peak_limit: int
) -> None:
    """Process strips until ``words[:end]`` are done or out of order, or ``peak_limit`` is exceeded."""
    while progress[REPORT_START] < end and progress[PEAK_COUNT] <= peak_limit and not progress[IS_UNSORTED]:
        _process_strip(strip, words, end, cuts, progress, output)


def find_peaks(target: Target, words: Array, line_stride: int, cuts: Cuts) -> list[Peaks]:
    """Find the peaks of whole planes and sum their clusters.

    Args:
        target: A CPU target.
        words: The words of the planes. They usually ascend already; otherwise they are sorted in place.
        line_stride: ``WordEncoding.line_stride``.
        cuts: The thresholds.

    Returns:
        The peaks, in one or more consecutive buffers.

    Raises:
        InvalidDigitsError: Two digits share a cell.
    """
    buffers = _find_peaks_if_sorted(target, words, line_stride, cuts)
    if buffers is None:
        target.sort(words.view(np.uint64))
        buffers = _find_peaks_if_sorted(target, words, line_stride, cuts)
    if buffers is None:
        raise InvalidDigitsError
    return buffers


def _find_peaks_if_sorted(target: Target, words: Array, stride: int, cuts: Cuts) -> list[Peaks] | None:
    """Return None unless the cells of ``words`` ascend strictly."""
    line_count = max(min(STRIP_CELLS // stride, target.tile_rows), 6 * HALO_LINES)
    slot_count, max_digits = (
        (line_count + 2 * MARGIN_LINES) * stride + LANES,
        min(len(words), line_count * stride),
    )
    cells = DenseCells(np.zeros(slot_count, np.uint16), np.zeros(slot_count, np.uint8), stride)
    slots, charges, flags, peaks, kept, centres = (
        row[1:] for row in target.empty(6 * (max_digits + 2 + SPARE_ELEMENTS), INDEX).reshape(6, -1)
    )
    masks = target.empty(max_digits, np.int64)
    strip = Strip(cells, line_count, SHARING_TABLE, slots, charges, flags, peaks, kept, centres, masks)

    peak_limit = min(len(words), len(words) // DIGITS_PER_PEAK + 1024)
    capacity = peak_limit + min(max_digits, (line_count + 1) * stride // 4)  # Peaks are never adjacent.
    buffers, progress = [], np.zeros(PROGRESS_SIZE, np.int64)
    while progress[REPORT_START] < len(words):
        output = Peaks(target.empty(capacity, np.int64), target.empty(SUM_COUNT * capacity, np.int32))
        progress[PEAK_COUNT] = 0
        target.launch(process_strips, 1, strip, words, len(words), cuts, progress, output, peak_limit)
        peak_count, is_unsorted = progress[PEAK_COUNT:].tolist()
        if is_unsorted:
            return None
        buffers.append(Peaks(output.words[:peak_count], output.sums[: SUM_COUNT * peak_count]))
    return buffers
