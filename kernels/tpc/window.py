"""How a rule reads the cells around a digit, on either kind of target.

A digit's *window* is the cells within 2 pads and 3 time bins of it. A subset of a window is a *mask*, with
one byte for each line and one bit for each pad. A *slot* is an index into ``values`` and ``claims``.

The CPU keeps a slot for every cell of a few hundred lines (``DenseCells``) and reads them with vector loads.
The GPU keeps a slot for each digit (``SparseCells``), and looks up each peak's window once (``PeakWindows``).
A *centre* identifies a window: it is the digit's slot, or in ``PeakWindows`` the peak's index.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Number, atomic_add, device_function, dispatch
from hitmill.kernels.tpc.cell_index import LINE_MASK, WINDOW_PADS, CellIndex, find_line, get_cell
from hitmill.kernels.tpc.digit_encoding import PAD_REACH, TIME_REACH
from hitmill.kernels.tpc.simd import compare_lines, load_packed, store_packed, sum_square_moments

LINE_SHIFT = 8
"""Shifting a mask by this many bits moves it by one time bin. Shifting it by 1 moves it by one pad."""
WINDOW_LINES = 2 * TIME_REACH + 1
INNER_CLAIM = 16
"""The weight of a claim from the inner ring. Claims from the outer ring weigh 1 and sum to less."""


def make_mask(pad_offsets: Iterable[int], time_offsets: Iterable[int]) -> int:
    """Return the mask of the cells at every combination of ``pad_offsets`` and ``time_offsets``."""
    line = sum(1 << (dp + PAD_REACH) for dp in pad_offsets)
    return sum(line << LINE_SHIFT * (dt + TIME_REACH) for dt in time_offsets)


class DenseCells(NamedTuple):
    """A grid with a slot for every cell. The value of an empty cell is 0."""

    values: Array
    claims: Array
    line_stride: int


class SparseCells(NamedTuple):
    """A slot for each digit, in the order of the ascending ``words``."""

    values: Array
    claims: Array
    words: Array
    cell_index: CellIndex


class PeakWindows(NamedTuple):
    """The slots of ``SparseCells`` that lie in each peak's window."""

    values: Array
    claims: Array
    first_slots: Array
    """Entry ``line * peak_count + peak`` is the first slot in that line of the peak's window."""
    occupied: Array
    """For each peak, the mask of the cells that have a slot."""
    peak_count: int


Cells = DenseCells | SparseCells
Windows = DenseCells | PeakWindows
Moments = tuple[Number, Number, Number, Number, Number]


@device_function
def _get_dense_line(cells: DenseCells, centre: int, dt: int) -> Number:
    return centre + dt * cells.line_stride - PAD_REACH


@device_function
def _get_peak_line(windows: PeakWindows, peak: int, dt: int) -> tuple[Number, Number]:
    line = dt + TIME_REACH
    occupied = (windows.occupied[peak] >> LINE_SHIFT * line) & LINE_MASK
    return np.int64(windows.first_slots[line * windows.peak_count + peak]), occupied


@device_function
def store_window(windows: PeakWindows, peak: int, index: CellIndex, word: Number) -> None:
    """Look up each line of the window around ``word`` in ``index``, and store them for ``peak``."""
    cell = get_cell(index, word)
    window = np.int64(0)
    for line in range(WINDOW_LINES):
        first_slot, occupied = find_line(index, cell, line - TIME_REACH)
        windows.first_slots[line * windows.peak_count + peak] = first_slot
        window |= occupied << LINE_SHIFT * line
    windows.occupied[peak] = window


@device_function
def read_triplet(cells: SparseCells, slot: int, dt: int) -> tuple[Number, Number, Number]:
    """Return the values at pad offsets -1, 0 and 1, ``dt`` time bins later."""
    neighbour, occupied = find_line(cells.cell_index, get_cell(cells.cell_index, cells.words[slot]), dt)
    neighbour += occupied & 1
    lower = np.int64(cells.values[neighbour]) if occupied & 2 else np.int64(0)
    neighbour += (occupied >> 1) & 1
    middle = np.int64(cells.values[neighbour]) if occupied & 4 else np.int64(0)
    neighbour += (occupied >> 2) & 1
    return lower, middle, np.int64(cells.values[neighbour]) if occupied & 8 else np.int64(0)


@device_function
def _pack_sparse_triplet(cells: SparseCells, slot: int, dt: int) -> Number:
    lower, middle, higher = read_triplet(cells, slot, dt)
    return lower | (middle << 16) | (higher << 32)


@device_function
def _pack_dense_triplet(cells: DenseCells, slot: int, dt: int) -> Number:
    return load_packed(cells.values, slot + dt * cells.line_stride - 1)


pack_triplet = dispatch({DenseCells: _pack_dense_triplet, SparseCells: _pack_sparse_triplet})
"""``pack_triplet(cells, slot, dt)``: the values of ``read_triplet`` as the 16-bit fields of an integer.

The highest field is unspecified.
"""


@device_function
def _find_sparse_above(windows: PeakWindows, peak: int, reach: int, bits: int, threshold: int) -> Number:
    mask = np.int64(0)
    for dt in range(-reach, reach + 1):
        slot, occupied = _get_peak_line(windows, peak, dt)
        for pad in range(WINDOW_PADS):
            if (occupied >> pad) & 1:
                is_above = (np.int64(windows.values[slot]) & bits) > threshold
                mask |= np.int64(is_above) << (LINE_SHIFT * (dt + TIME_REACH) + pad)
                slot += 1
    return mask


@device_function
def _find_dense_above(cells: DenseCells, centre: int, reach: int, bits: int, threshold: int) -> Number:
    mask = 0
    for dt in range(-reach, reach + 1, 2):
        pair = compare_lines(
            cells.values, _get_dense_line(cells, centre, dt), cells.line_stride, bits, threshold
        )
        mask |= pair << LINE_SHIFT * (dt + TIME_REACH)
    return mask


find_above = dispatch({DenseCells: _find_dense_above, PeakWindows: _find_sparse_above})
"""``find_above(windows, centre, reach, bits, threshold)``: a mask of the cells above ``threshold``.

Each value is first masked with ``bits``. ``threshold`` must not be negative. Result bits
beyond ``reach`` time bins or 2 pads are unspecified.
"""


@device_function
def _sum_sparse_moments(windows: PeakWindows, peak: int, bits: int, mask: int) -> Moments:
    weight = np.int64(0)
    pad_sum = weight
    time_sum = weight
    pad_squares = weight
    time_squares = weight
    for dt in range(-2, 3):
        slot, occupied = _get_peak_line(windows, peak, dt)
        for dp in range(-2, 3):
            if (occupied >> (dp + PAD_REACH)) & 1:
                is_member = (mask >> (LINE_SHIFT * (dt + TIME_REACH) + dp + PAD_REACH)) & 1
                value = (np.int64(windows.values[slot]) & bits) * is_member
                weight += value
                pad_sum += value * dp
                time_sum += value * dt
                pad_squares += value * dp * dp
                time_squares += value * dt * dt
                slot += 1
    return weight, pad_sum, time_sum, pad_squares, time_squares


@device_function
def _sum_dense_moments(cells: DenseCells, centre: int, bits: int, mask: int) -> Number:
    first_slot = _get_dense_line(cells, centre, -2)
    return sum_square_moments(cells.values, first_slot, cells.line_stride, bits, mask >> LINE_SHIFT)


sum_moments = dispatch({DenseCells: _sum_dense_moments, PeakWindows: _sum_sparse_moments})
"""``sum_moments(windows, centre, bits, mask)``: the sums of ``value & bits`` times 1, dp, dt, dp² and dt².

The sums run over ``mask``, which must lie within 2 time bins of the centre.
"""


@device_function
def _add_sparse_claims(windows: PeakWindows, peak: int, inner: int, outer: int) -> None:
    for dt in range(-2, 3):
        slot, occupied = _get_peak_line(windows, peak, dt)
        for pad in range(WINDOW_PADS):
            if (occupied >> pad) & 1:
                bit = LINE_SHIFT * (dt + TIME_REACH) + pad
                claim = ((inner >> bit) & 1) * INNER_CLAIM + ((outer >> bit) & 1)
                if claim:
                    atomic_add(windows.claims, slot, claim)
                slot += 1


@device_function
def _expand_line_to_bytes(mask: int, dt: int) -> Number:
    return (((mask >> LINE_SHIFT * (dt + TIME_REACH)) & LINE_MASK) * 0x10204081) & 0x0101010101


@device_function
def _add_dense_claims(cells: DenseCells, centre: int, inner: int, outer: int) -> None:
    for dt in range(-2, 3):
        claims = _expand_line_to_bytes(inner, dt) * INNER_CLAIM + _expand_line_to_bytes(outer, dt)
        first_slot = _get_dense_line(cells, centre, dt)  # No sum exceeds its byte.
        store_packed(cells.claims, first_slot, load_packed(cells.claims, first_slot) + claims)


@device_function
def clear_dense_claims(cells: DenseCells, centre: Number) -> None:
    """Set at least the claims that ``add_claims`` has changed around ``centre`` to 0."""
    for dt in range(-2, 3):
        store_packed(cells.claims, _get_dense_line(cells, centre, dt), 0)


add_claims = dispatch({DenseCells: _add_dense_claims, PeakWindows: _add_sparse_claims})
"""``add_claims(windows, centre, inner, outer)``: add ``INNER_CLAIM`` to the claims of mask ``inner``,
and 1 to those of ``outer``. Both must lie within 2 time bins of the centre.
"""
