"""The rules of O2's cluster finder, from peaks to the integer sums of each cluster, for every target.

A cell's value starts as its charge in sixteenths of an ADC count. Peak finding adds the flag ``PEAK``.
Deconvolution replaces the value with the share that each claiming peak gets, and the flags ``SPLIT`` and
``NEAR``. The step numbers are those of ``docs/tpc.md``.
"""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Number, device_function
from hitmill.kernels.tpc.cell_index import count_bits
from hitmill.kernels.tpc.digit_encoding import CHARGE_MASK
from hitmill.kernels.tpc.window import (
    INNER_CLAIM,
    LINE_SHIFT,
    Cells,
    Windows,
    add_claims,
    find_above,
    make_mask,
    pack_triplet,
    sum_moments,
)

PEAK = SPLIT = 1 << 14
NEAR = 1 << 15
FACTOR_BITS = 18
"""The precision of a fixed-point reciprocal. It is enough to divide any charge exactly by 1 to 8."""

_PADS, _TIMES, _ADJACENT = range(-2, 3), range(-3, 4), range(-1, 2)
WINDOW = make_mask(_PADS, _TIMES)
CENTRE = make_mask([0], [0])
INNER = make_mask(_ADJACENT, _ADJACENT) - CENTRE
OUTER = make_mask(_PADS, _PADS) - INNER - CENTRE
SECOND_LINES, THIRD_LINES = make_mask(_ADJACENT, [-2, 2]), make_mask(_PADS, [-3, 3])
LOWER_PAD, HIGHER_PAD = make_mask([-1], _TIMES), make_mask([1], _TIMES)
EARLIER, LATER = make_mask(_PADS, [-2, -1]), make_mask(_PADS, [1, 2])
OTHER_PADS, OTHER_TIMES = WINDOW - make_mask([0], _TIMES), WINDOW - make_mask(_PADS, [0])
FIELD_ONES, EARLY_TIE_WINNERS, LATE_TIE_WINNERS = 0x0001_0001_0001, 0x0001_0000_0000, 0x0001_0001_0000
"""Constants with the fields of ``pack_triplet``."""

WEIGHT, PAD_SUM, TIME_SUM, PAD_SQUARES, TIME_SQUARES, SPLIT_FLAGS, SUM_COUNT = range(7)
"""The index of each sum among a peak's ``SUM_COUNT`` integers."""
SPLIT_IN_PAD, SPLIT_IN_TIME = 1, 2


class Cuts(NamedTuple):
    """The fields of ``TpcSettings`` with these names."""

    q_max_cut: int
    dip_abs: int
    dip_rel: int
    inner_threshold: int
    min_split: int
    q_tot_cut: int
    single_pad_cut: int
    single_time_cut: int


class Peaks(NamedTuple):
    """Peaks in output order."""

    words: Array
    sums: Array
    """``SUM_COUNT`` integers for each peak. If noise suppression removed it, only ``WEIGHT`` is set, to 0."""


@device_function
def is_kept(sums: Array, peak: int) -> Number:
    """Return whether ``peak`` passed noise suppression. Its cluster then has at least the peak's charge."""
    return sums[SUM_COUNT * peak + WEIGHT] != 0


@device_function
def dilate_outward(mask: int) -> Number:
    """Return ``mask`` dilated by one cell, away from the centre. The inner ring gives both rings."""
    wider = mask | ((mask & LOWER_PAD) >> 1) | ((mask & HIGHER_PAD) << 1)
    return wider | ((wider & EARLIER) >> LINE_SHIFT) | ((wider & LATER) << LINE_SHIFT)


@device_function
def is_line_maximum(cuts: Cuts, lower: Number, charge: Number, higher: Number) -> Number:
    """Step 2, first half: the digit exceeds ``q_max_cut`` and its two adjacent pads. Higher pads win ties."""
    return (charge >= lower) & (charge > higher) & (charge > np.int32(16 * cuts.q_max_cut))


@device_function
def is_ring_maximum(cells: Cells, slot: Number) -> Number:
    """Step 2, second half: it exceeds the rest of its inner ring. On one pad, the later time wins a tie."""
    # The top bit of a field is set where a value exceeds the charge, or equals it and wins the tie.
    complement = (0x7FFF - np.int64(cells.values[slot])) * FIELD_ONES
    early = pack_triplet(cells, slot, -1) + complement + EARLY_TIE_WINNERS
    late = pack_triplet(cells, slot, 1) + complement + LATE_TIE_WINNERS
    return ((early | late) & (0x8000 * FIELD_ONES)) == 0


@device_function
def flag_peak(cells: Cells, slot: Number) -> None:
    """Set ``PEAK`` in the value of ``slot``. Step 2 must be complete for the digits around it."""
    cells.values[slot] = np.uint16(cells.values[slot] | PEAK)


@device_function
def passes_noise_suppression(windows: Windows, cuts: Cuts, centre: Number, charge: Number) -> Number:
    """Step 3: return whether a dip lies between a peak of ``charge`` and each higher peak in its window."""
    higher_peaks = find_above(windows, centre, 3, PEAK | CHARGE_MASK, PEAK | charge) & WINDOW
    if higher_peaks == 0:
        return True
    max_dip_charge = charge - 1 - max(16 * cuts.dip_abs, cuts.dip_rel * charge // 255)
    if max_dip_charge < 0:
        return False
    dips = ~find_above(windows, centre, 2, CHARGE_MASK, max_dip_charge)
    behind_dips = dilate_outward(dips & INNER)
    behind_dips |= dilate_outward(behind_dips | (dips & SECOND_LINES)) & THIRD_LINES
    return (higher_peaks & ~behind_dips) == 0


@device_function
def find_connected_outer(windows: Windows, cuts: Cuts, centre: Number) -> Number:
    """Return the cells of the outer ring that lie behind an inner cell above ``inner_threshold``."""
    inner = find_above(windows, centre, 1, CHARGE_MASK, 16 * cuts.inner_threshold) & INNER
    return dilate_outward(inner) & OUTER


@device_function
def claim_rings(windows: Windows, centre: Number, connected_outer: Number) -> None:
    """Step 4, first half: a kept peak adds its claim to its inner ring and to ``connected_outer``.

    O2 gathers the claims for each digit. Scattering from the peaks, which are far fewer, gives the same
    counts: a cell of a peak's inner ring is never a peak, so its charge alone decides whether it connects.
    """
    add_claims(windows, centre, CENTRE | INNER, connected_outer & OUTER)


@device_function
def claim_digits(windows: Windows, cuts: Cuts, centre: Number) -> None:
    """``find_connected_outer`` and ``claim_rings``, which a CPU runs in separate loops."""
    claim_rings(windows, centre, find_connected_outer(windows, cuts, centre))


@device_function
def compute_sharing(claims: Number) -> tuple[Number, Number]:
    """Step 4: the peaks of the nearest ring that claims a digit get equal shares.

    Returns:
        The fixed-point reciprocal of the number of shares, and the digit's flags.
    """
    inner_count = claims // INNER_CLAIM
    share_count = inner_count if inner_count else claims + np.int64(claims == 0)
    factor = ((1 << FACTOR_BITS) + share_count - 1) // share_count
    return factor, SPLIT * np.int64(share_count > 1) + NEAR * np.int64(inner_count > 0)


@device_function
def compute_share(charge: Number, factor: Number, flags: Number) -> Number:
    """Step 4, second half: return a digit's new value, given the results of ``compute_sharing``."""
    return np.uint16(((np.int64(charge) * factor) >> FACTOR_BITS) | flags)


@device_function
def find_members(windows: Windows, cuts: Cuts, centre: Number, sums: Array, peak: int) -> Number:
    """Step 5: return the cells of the cluster at ``centre``. Step 6: write its split flags for ``peak``."""
    outer = find_connected_outer(windows, cuts, centre) & ~find_above(windows, centre, 2, NEAR, 0)
    members = CENTRE | INNER | outer
    split = find_above(windows, centre, 2, SPLIT, 0) & members
    is_pad_split = np.int64(count_bits(split & OTHER_PADS) >= cuts.min_split)
    is_time_split = np.int64(count_bits(split & OTHER_TIMES) >= cuts.min_split)
    sums[SUM_COUNT * peak + SPLIT_FLAGS] = SPLIT_IN_PAD * is_pad_split + SPLIT_IN_TIME * is_time_split
    return members


@device_function
def sum_members(windows: Windows, centre: Number, members: Number, sums: Array, peak: int) -> None:
    """Step 5: write the sums over the cells ``members`` of the cluster at ``centre`` for ``peak``."""
    weight, pad_sum, time_sum, pad_squares, time_squares = sum_moments(windows, centre, CHARGE_MASK, members)
    sums[SUM_COUNT * peak + WEIGHT] = weight
    sums[SUM_COUNT * peak + PAD_SUM] = pad_sum
    sums[SUM_COUNT * peak + TIME_SUM] = time_sum
    sums[SUM_COUNT * peak + PAD_SQUARES] = pad_squares
    sums[SUM_COUNT * peak + TIME_SQUARES] = time_squares


@device_function
def sum_cluster(windows: Windows, cuts: Cuts, centre: Number, sums: Array, peak: int) -> None:
    """``find_members`` and ``sum_members``, which a CPU runs in separate loops."""
    sum_members(windows, centre, find_members(windows, cuts, centre, sums, peak), sums, peak)
