"""Stable sorting of rows by several columns, on top of the array library's sort of plain 64-bit keys.

The row index is stored in the low bits of its key. That makes the sort stable, and several times as fast as
``argsort``. Columns too wide for one key take several passes, least significant bits first.
"""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Column, Kernel, Zeros, at, kernel
from hitmill.kernels.targets.base import INDEX, Target

SAMPLE_ROWS = 1024


class Field(NamedTuple):
    """Some bits of a column's distance from its minimum, and where they go in the key."""

    values: Array
    minimum: np.uint64
    skip: np.uint64
    mask: np.uint64
    shift: np.uint64


@kernel
def pack_field(i: int, field: Field, lower_bits: Column, row_step: np.uint64, keys: Array) -> None:
    bits = ((np.uint64(field.values[i]) - field.minimum) >> field.skip) & field.mask
    keys[i] = (bits << field.shift) | at(lower_bits, i) | (np.uint64(i) * row_step)


@kernel
def unpack_row(i: int, keys: Array, mask: np.uint64, permutation: Array) -> None:
    permutation[i] = np.int32(keys[i] & mask)


@kernel
def gather_rows(i: int, values: Array, permutation: Array, gathered: Array) -> None:
    gathered[i] = values[permutation[i]]


@kernel
def scatter_rows(i: int, values: Array, positions: Array, scattered: Array) -> None:
    scattered[positions[i]] = values[i]


@kernel
def scale_to_integer(i: int, values: Array, integers: Array, is_inexact: Array) -> None:
    scaled = np.float64(values[i]) * 16.0
    integer = np.int64(scaled if abs(scaled) < 2.0**62 else 0.0)
    integers[i] = integer
    if integer != scaled:
        is_inexact[0] = True


def is_shuffled(values: Array) -> bool:
    """Whether, by two samples, neighbours on the host differ about as much as rows that are far apart."""
    near, far = values[len(values) // 2 :][:SAMPLE_ROWS], values[:: len(values) // SAMPLE_ROWS + 1]
    with np.errstate(over="ignore"):
        near, far = (np.sort(np.abs(np.diff(sample.astype(np.float64)))) for sample in (near, far))
    return bool(near[len(near) // 2] > far[len(far) // 2] / 2)


def gather(target: Target, column: Column, permutation: Array | None, out: Array | None = None) -> Column:
    """Return the rows ``permutation`` of ``column``, in ``out`` if given. None selects all rows."""
    return column if permutation is None else _move_rows(target, gather_rows, column, permutation, out)


def scatter(target: Target, column: Column, positions: Array, out: Array | None = None) -> Column:
    """Return ``column`` with row ``i`` at ``positions[i]``, in ``out`` if given."""
    return _move_rows(target, scatter_rows, column, positions, out)


def _move_rows(target: Target, mover: Kernel, column: Column, rows: Array, out: Array | None) -> Column:
    if isinstance(column, np.generic | Zeros):
        return column
    out = target.empty(len(rows), column.dtype) if out is None else out
    bits = f"u{column.itemsize}"  # One kernel serves all types of a width.
    target.launch(mover, len(rows), column.view(bits), rows, out.view(bits))
    return out


def to_sortable_integers(target: Target, values: Array) -> Array:
    """Return integers that sort as ``values`` do. No value may be NaN."""
    if values.dtype.kind != "f":
        return values
    # Clock ticks in ns are whole sixteenths, and as such need far fewer bits than a float's pattern.
    integers, is_inexact = target.empty(len(values), np.int64), target.zeros(1, np.bool_)
    target.launch(scale_to_integer, len(values), values, integers, is_inexact)
    if not target.read_scalars(is_inexact)[0]:
        return integers
    pattern = (values.astype(np.float64) + 0.0).view(np.int64)  # The addition turns -0.0 into 0.0.
    return pattern ^ ((pattern >> 63) & np.int64(2**63 - 1))


def sort_indices(
    target: Target, row_count: int, columns: list[Column], ranges: list[tuple[int, int]] | None = None
) -> Array:
    """Return the stable permutation that sorts the rows by ``columns``, the first being the most significant.

    ``ranges`` gives bounds for each of the integer arrays among ``columns``, which spares a synchronisation.
    """
    arrays = [to_sortable_integers(target, column) for column in reversed(columns) if not np.isscalar(column)]
    row_bits = (row_count - 1).bit_length()
    passes: list[list[Field]] = []
    used_bits = 64
    ranges = ranges[::-1] if ranges else target.compute_min_max(arrays) if row_count else []
    for values, (minimum, maximum) in zip(arrays, ranges, strict=bool(row_count)):
        skip, width = 0, (maximum - minimum).bit_length()
        while skip < width:
            if used_bits == 64:
                passes.append([])
                used_bits = row_bits
            bit_count = min(width - skip, 64 - used_bits)
            passes[-1].append(
                Field(values, *map(np.uint64, (minimum % 2**64, skip, 2**bit_count - 1, used_bits)))
            )
            skip, used_bits = skip + bit_count, used_bits + bit_count

    permutation = None
    for fields in passes:
        keys = target.empty(row_count, np.uint64)
        for field in fields:
            lower_bits, row_step = (np.uint64(0), 1) if field is fields[0] else (keys, 0)
            permuted = field._replace(values=gather(target, field.values, permutation))
            target.launch(pack_field, row_count, permuted, lower_bits, np.uint64(row_step), keys)
        target.sort(keys)
        pass_permutation = target.empty(row_count, INDEX)
        target.launch(unpack_row, row_count, keys, np.uint64(2**row_bits - 1), pass_permutation)
        permutation = (
            pass_permutation if permutation is None else gather(target, permutation, pass_permutation)
        )
    return target.xp.arange(row_count, dtype=INDEX) if permutation is None else permutation
