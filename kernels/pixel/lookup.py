"""Per-pixel tables: masks and calibrations. A dense grid or a hash table finds each hit's row."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.language import Array, Column, Number, Zeros, at, device_function, dispatch, kernel
from hitmill.kernels.pixel.adjacency import slice_column
from hitmill.kernels.primitives.hash_table import NONE, HashTable, Keys, build_hash_table, find_row
from hitmill.kernels.targets.base import INDEX, Target

# A sparse table makes the first probe the last, which a CPU predicts.
SLOTS_PER_PIXEL, MIN_SLOTS = 4, 2**13
MAX_SMALL_GRID_CELLS = 2**20
"""A grid of up to this many cells is used however few of them are listed."""
UNCALIBRATED = -1.0


class GridAxis(NamedTuple):
    start: np.uint64
    length: np.uint64


class KeyGrid(NamedTuple):
    """A dense index over the bounding box of a table's keys."""

    rows: Array
    """A row or ``NONE`` for each cell, and then one ``NONE`` for all keys outside the box."""
    a: GridAxis
    b: GridAxis
    c: GridAxis


TableIndex = KeyGrid | HashTable | Zeros
"""``ZEROS`` is the index of an empty table."""


class Linear(NamedTuple):
    gain: Column
    offset: Column


class Surrogate(NamedTuple):
    """Timepix's curve: ``ToT = a E + b - c / (E - t)``."""

    a: Array
    b: Array
    c: Array
    t: Array


@device_function
def _find_grid_row(grid: KeyGrid, keys: Keys, i: int) -> Number:
    a = np.uint64(at(keys.a, i)) - grid.a.start
    b = np.uint64(at(keys.b, i)) - grid.b.start
    c = np.uint64(at(keys.c, i)) - grid.c.start
    is_inside = (a < grid.a.length) & (b < grid.b.length) & (c < grid.c.length)
    cell = (c * grid.a.length + a) * grid.b.length + b
    return np.int64(grid.rows[cell if is_inside else grid.a.length * grid.b.length * grid.c.length])


@device_function
def _find_no_row(index: Zeros, keys: Keys, i: int) -> Number:
    return np.int64(NONE)


find_table_row = dispatch({KeyGrid: _find_grid_row, HashTable: find_row, Zeros: _find_no_row})
"""``find_table_row(index, keys, i)``: the table's row that equals row ``i`` of ``keys``, or ``NONE``."""


@kernel
def is_unlisted(
    i: int,
    pixel_index: TableIndex,
    pixels: Keys,
    x_index: TableIndex,
    x_lines: Keys,
    y_index: TableIndex,
    y_lines: Keys,
) -> Number:
    return (
        (find_table_row(pixel_index, pixels, i) == NONE)
        & (find_table_row(x_index, x_lines, i) == NONE)
        & (find_table_row(y_index, y_lines, i) == NONE)
    )


@kernel
def compute_linear_energy(
    i: int, index: TableIndex, pixels: Keys, charge: Column, curve: Linear, energy: Array
) -> None:
    row = find_table_row(index, pixels, i)
    value = UNCALIBRATED
    if row != NONE:
        value = max(at(curve.gain, row) * np.float64(at(charge, i)) + at(curve.offset, row), 0.0)
    energy[i] = value


@kernel
def compute_surrogate_energy(
    i: int, index: TableIndex, pixels: Keys, charge: Column, curve: Surrogate, energy: Array
) -> None:
    """The greater root of the curve's quadratic, which is the branch above the threshold ``t``."""
    row = find_table_row(index, pixels, i)
    value = UNCALIBRATED
    if row != NONE:
        a = curve.a[row]
        t = curve.t[row]
        excess = np.float64(at(charge, i)) - curve.b[row] - a * t
        root = np.sqrt(max(excess * excess + 4.0 * a * curve.c[row], 0.0))
        value = max(t + (excess + root) / (2.0 * a), 0.0)
    energy[i] = value


def build_table_index(target: Target, columns: Sequence[NDArray[Any]], row_count: int) -> TableIndex:
    """Index a table on ``target``.

    Args:
        columns: Up to three key columns on the host, in the types of the hits that will be looked up.
        row_count: Their length. A table without keys has at most one row, which every hit finds.
    """
    if not row_count:
        return Zeros()
    starts = [int(column.min()) for column in columns]
    lengths = [int(column.max()) - start + 1 for column, start in zip(columns, starts, strict=True)]
    if prod(lengths) > max(SLOTS_PER_PIXEL * row_count, MAX_SMALL_GRID_CELLS):
        keys = Keys(*map(target.upload, columns))
        return build_hash_table(target, keys, row_count, max(SLOTS_PER_PIXEL * row_count, MIN_SLOTS))[0]
    axes = [
        GridAxis(np.uint64(start % 2**64), np.uint64(n)) for start, n in zip(starts, lengths, strict=True)
    ]
    offsets: list[Any] = [
        column.astype(np.uint64) - axis.start for column, axis in zip(columns, axes, strict=True)
    ]
    a, b, c = offsets + [0] * (3 - len(columns))
    axes += [GridAxis(np.uint64(0), np.uint64(1))] * (3 - len(columns))
    rows = np.full(prod(lengths) + 1, NONE, INDEX)
    rows[np.atleast_1d((c * axes[0].length + a) * axes[1].length + b)] = np.arange(row_count)
    return KeyGrid(target.upload(rows), *axes)


def compute_energies(
    target: Target, index: TableIndex, pixels: Keys, charge: Array, curve: Linear | Surrogate
) -> Array:
    """Return each hit's energy by its row of ``curve``, or ``UNCALIBRATED``. Negative energies become 0."""
    energy = target.empty(len(charge), np.float64)
    converter = compute_linear_energy if isinstance(curve, Linear) else compute_surrogate_energy

    def convert_rows(rows: slice) -> None:
        keys = Keys(*(key if isinstance(key, Zeros) else slice_column(key, rows) for key in pixels))
        target.launch(converter, rows.stop - rows.start, index, keys, charge[rows], curve, energy[rows])

    if target.threads > 1 and len(charge) > target.tile_rows:
        target.map(convert_rows, target.split_into_sweeps(len(charge)))
    else:
        target.launch(converter, len(charge), index, pixels, charge, curve, energy)
    return energy
