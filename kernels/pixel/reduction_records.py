"""The declared reductions as records, from whose types Numba generates the loop body of the single pass.

Each extreme becomes the maximum of a *word*: an unsigned 64-bit integer that is computed from a hit. A
cluster has one partial result, which starts at 0, for each word and each second moment.
"""

from typing import Any, NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Number, Zeros, at, device_function, dispatch
from hitmill.kernels.pixel.cluster_columns import compute_rms
from hitmill.kernels.pixel.reduction_intrinsics import (
    call_each,
    decode_ordered,
    encode_ordered,
    store_field_maxima,
    store_maximum,
)
from hitmill.kernels.pixel.reductions import SUM_COUNT, WEIGHT
from hitmill.kernels.primitives.prefetch import prefetch


class Sources(NamedTuple):
    """One entry for each hit column that can be reduced. The compiler drops what concerns ``ZEROS``."""

    x: Any
    y: Any
    charge: Any
    time: Any
    tof: Any


class PackedWord(NamedTuple):
    """Bit fields of bounded integers: the sum of each value times its factor, plus ``offset``."""

    factors: Sources
    offset: np.uint64


class OrderedWord(NamedTuple):
    """``encode_ordered`` of the one value that has an entry in ``flips``, XORed with that entry."""

    flips: Sources


class SecondMoment(NamedTuple):
    """The sum of the weight times the square of the one value that has an entry in ``flags``."""

    flags: Sources


class Field(NamedTuple):
    """A value in a ``PackedWord``: it is ``origin + (word >> shift & mask ^ flip)``, modulo 2**64."""

    partial_index: np.uint64
    origin: np.uint64
    flip: np.uint64
    shift: np.uint64
    mask: np.uint64


class PackedColumn(NamedTuple):
    values: Array
    field: Field


class OrderedColumn(NamedTuple):
    values: Array
    partial_index: int
    flip: np.uint64
    model: Number
    """Any value of the type of the hit column."""


class SigmaColumn(NamedTuple):
    """Its moments are summed about 0, and then moved to ``origin``. In integers that is exact."""

    values: Array
    partial_index: int
    first_moment_index: int
    origin: Field


class Reductions(NamedTuple):
    """The records of the partial results, in order, and those of the table's columns."""

    chain: tuple[PackedWord | OrderedWord, ...] = ()
    """Compared as one number, so each extreme is among the hits that attain the more significant ones."""
    others: tuple[PackedWord | OrderedWord | SecondMoment, ...] = ()
    """A ``PackedWord`` among these is compared field by field."""
    columns: tuple[PackedColumn | OrderedColumn | SigmaColumn, ...] = ()


class Backlog(NamedTuple):
    """The results of finished clusters whose columns are not yet written, transposed for vector loops."""

    values: Array
    """``capacity`` entries for each of a cluster's sums, and then for each of its partial results."""
    capacity: int


@device_function
def read_row(columns: Sources, i: int) -> Sources:
    x, y, charge, time, tof = columns
    return Sources(at(x, i), at(y, i), at(charge, i), at(time, i), at(tof, i))


@device_function
def _multiply(factor: np.uint64, value: Number) -> Number:
    return factor * np.uint64(value)


@device_function
def _encode_flipped(flip: np.uint64, value: Number) -> Number:
    return encode_ordered(value) ^ flip


@device_function
def _convert(flag: np.uint64, value: Number) -> Number:
    return np.uint64(value)


@device_function
def _omit(entry: Zeros, value: Number) -> Number:
    return np.uint64(0)


_get_product, _get_code, _get_value = (
    dispatch({np.generic: function, Zeros: _omit}) for function in (_multiply, _encode_flipped, _convert)
)


@device_function
def _sum_sources(get_term: Any, entries: Sources, hit: Sources) -> Number:
    position = get_term(entries.x, hit.x) + get_term(entries.y, hit.y)
    times = get_term(entries.time, hit.time) + get_term(entries.tof, hit.tof)
    return position + get_term(entries.charge, hit.charge) + times


@device_function
def _compute_packed(word: PackedWord, index: int, hit: Sources) -> Number:
    return _sum_sources(_get_product, word.factors, hit) + word.offset


@device_function
def _compute_ordered(word: OrderedWord, index: int, hit: Sources) -> Number:
    return _sum_sources(_get_code, word.flips, hit)


@device_function
def _update_packed(word: PackedWord, index: int, hit: Sources, weight: Number, partials: Array) -> None:
    store_field_maxima(partials, index, _compute_packed(word, index, hit))


@device_function
def _update_ordered(word: OrderedWord, index: int, hit: Sources, weight: Number, partials: Array) -> None:
    store_maximum(partials, index, (_compute_ordered(word, index, hit),))


@device_function
def _update_moment(moment: SecondMoment, index: int, hit: Sources, weight: Number, partials: Array) -> None:
    value = _sum_sources(_get_value, moment.flags, hit)
    partials[index] += np.uint64(weight) * value * value


@device_function
def _get_sum(backlog: Backlog, index: Number, k: int) -> Number:
    return backlog.values[index * backlog.capacity + k]


@device_function
def _get_partial(backlog: Backlog, index: Number, k: int) -> Number:
    return _get_sum(backlog, SUM_COUNT + np.int64(index), k)


@device_function
def _unpack_field(field: Field, backlog: Backlog, k: int) -> Number:
    word = _get_partial(backlog, field.partial_index, k)
    return field.origin + (word >> field.shift & field.mask ^ field.flip)


@device_function
def _write_packed(column: PackedColumn, _: int, backlog: Backlog, start: int, count: int) -> None:
    for k in range(count):
        column.values[start + k] = _unpack_field(column.field, backlog, k)


@device_function
def _write_ordered(column: OrderedColumn, _: int, backlog: Backlog, start: int, count: int) -> None:
    for k in range(count):
        code = _get_partial(backlog, column.partial_index, k) ^ column.flip
        column.values[start + k] = decode_ordered(code, column.model)


@device_function
def _write_sigma(column: SigmaColumn, _: int, backlog: Backlog, start: int, count: int) -> None:
    for k in range(count):
        origin, weight = _unpack_field(column.origin, backlog, k), _get_sum(backlog, WEIGHT, k)
        first = _get_sum(backlog, column.first_moment_index, k)
        moved_first = first - origin * weight
        moved_second = _get_partial(backlog, column.partial_index, k) - origin * (first + moved_first)
        # The sign does not matter, and only unsigned integers convert to floats in vectors.
        column.values[start + k] = compute_rms(np.uint64(abs(np.int64(moved_first))), moved_second, weight)


@device_function
def _prefetch_column(column: Any, _: int, row: int) -> None:
    prefetch(column.values, row)


_compute = dispatch({PackedWord: _compute_packed, OrderedWord: _compute_ordered})
_update = dispatch({PackedWord: _update_packed, OrderedWord: _update_ordered, SecondMoment: _update_moment})
_write = dispatch({PackedColumn: _write_packed, OrderedColumn: _write_ordered, SigmaColumn: _write_sigma})


@device_function
def count_partials(reductions: Reductions) -> int:
    """Return the number of partial results of a cluster."""
    return len(reductions.chain) + len(reductions.others)


@device_function
def update_partials(reductions: Reductions, hit: Sources, weight: Number, slot: int, partials: Array) -> None:
    """Add the values ``hit`` to the partial results in ``slot``."""
    index = count_partials(reductions) * slot
    store_maximum(partials, index, call_each(_compute, reductions.chain, index, (hit,)))
    call_each(_update, reductions.others, index + len(reductions.chain), (hit, weight, partials))


@device_function
def move_to_backlog(
    reductions: Reductions, slot: int, partials: Array, sums: Array, backlog: Backlog, position: int
) -> None:
    """Copy the results in ``slot`` to ``position`` of ``backlog``, and reset the partial results."""
    count = count_partials(reductions)
    for index in range(WEIGHT, SUM_COUNT if len(reductions.chain) else 0):  # A sigma's origin is in a chain.
        backlog.values[index * backlog.capacity + position] = sums[SUM_COUNT * slot + index]
    for index in range(count):
        backlog.values[(SUM_COUNT + index) * backlog.capacity + position] = partials[count * slot + index]
    for index in range(count):
        partials[count * slot + index] = 0


@device_function
def write_backlog(reductions: Reductions, backlog: Backlog, start: int, count: int) -> None:
    """Write ``count`` clusters of ``backlog`` to the table, from row ``start``."""
    call_each(_write, reductions.columns, 0, (backlog, start, count))


@device_function
def prefetch_columns(reductions: Reductions, row: int) -> None:
    call_each(_prefetch_column, reductions.columns, 0, (row,))
