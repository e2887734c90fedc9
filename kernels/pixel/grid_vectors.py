"""The vector operations of the CPU's grid, as LLVM IR. LLVM selects the processor's instructions.

The 3 x 3 cells around a hit are its lanes, numbered ``4 * (dx + 1) + dy + 1``. An occupancy mask has a bit
for each of the eight outer lanes, which is set if the lane holds an earlier hit of the same group and window.
"""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hitmill.jit_cache import hash_file
from hitmill.kernels.language import Array
from hitmill.kernels.pixel.adjacency import Reach, is_adjacent

hash_file(__file__)  # No device function of this file records its digest for the kernel cache.

LANES, CENTRE = 12, 5
OUTER_LANES = (0, 1, 2, 4, 6, 8, 9, 10)
SYMMETRIC_LANES = ((0, 2, 8, 10), (1, 9), (4, 6))
"""The corners, and the neighbours along each axis. A reach includes all lanes of such a set or none."""
MASK_COUNT = 2 ** len(OUTER_LANES)
VECTOR_ROWS = 8
CHUNK_ROWS = 512
CORNERS, OLDEST, MASKS, PENDING, LAST_PARENTS, SCRATCH_SIZE = range(0, 6 * (CHUNK_ROWS + 16), CHUNK_ROWS + 16)
"""The sections of the scratch array. For each hit of a chunk they hold the cell of its lane 0, the oldest row
that it may link to, its occupancy mask, and a bit that says whether it needs a union."""
MIN_INT32 = -(2**31)

_I8, _I32, _I64 = (ir.IntType(bits) for bits in (8, 32, 64))
_VECTOR = ir.VectorType(_I32, VECTOR_ROWS)


@cache
def find_lane_components(reach: Reach) -> Array:
    """Per set of occupied lanes: the lowest lane of each connected component that touches the hit.

    Earlier hits that touch each other are linked already, so one link to each component is enough.
    """
    row, column = np.divmod(np.arange(LANES), 4)
    bits, sets = 1 << np.arange(LANES), np.arange(2**LANES)
    neighbours = is_adjacent(reach, abs(row[:, None] - row), abs(column[:, None] - column)) @ bits
    dilation = np.bitwise_or.reduce(np.where(sets[:, None] & bits, neighbours, 0), axis=1)
    remaining, components = sets & neighbours[CENTRE], np.zeros_like(sets)
    while remaining.any():
        component = remaining & -remaining
        components |= component
        for _ in range(LANES):
            component = dilation[component] & remaining
        remaining &= ~component
    return components


@cache
def build_lane_table(reach: Reach) -> Array:
    """Return the table of ``find_parents``.

    It holds ``find_lane_components`` of each occupancy mask, a bitmap of the masks with several components,
    and for each of ``SYMMETRIC_LANES`` a vector of the lowest integer if it is in reach, else of the highest.
    """
    is_occupied = np.arange(MASK_COUNT)[:, None] >> np.arange(len(OUTER_LANES)) & 1
    components = find_lane_components(reach)
    floors = [MIN_INT32 if components[1 << lanes[0]] else ~MIN_INT32 for lanes in SYMMETRIC_LANES]
    components = components[is_occupied @ (1 << np.array(OUTER_LANES))]
    bitmap = np.packbits(np.bitwise_count(components) > 1).view(">i4")
    return np.concatenate([components, bitmap, np.repeat(floors, VECTOR_ROWS)], dtype=np.int32)


class _Vectors:
    """Emits operations on vectors of eight 32-bit integers."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def get_address(self, array: Any, *offsets: Any, kind: Any = _VECTOR) -> Any:
        for offset in offsets:
            array = self._builder.gep(array, [_I64(offset) if isinstance(offset, int) else offset])
        return self._builder.bitcast(array, kind.as_pointer())

    def load(self, array: Any, *offsets: Any, kind: Any = _VECTOR) -> Any:
        return self._builder.load(self.get_address(array, *offsets, kind=kind), align=1)

    def store(self, value: Any, array: Any, *offsets: Any) -> None:
        self._builder.store(value, self.get_address(array, *offsets, kind=value.type), align=1)

    def shuffle(self, a: Any, b: Any, indices: Sequence[int]) -> Any:
        return self._builder.shuffle_vector(a, b, ir.VectorType(_I32, len(indices))(list(indices)))

    def shuffle_halves(self, a: Any, b: Any, indices: Sequence[int]) -> Any:
        return self.shuffle(a, b, [*indices, *(index + 4 for index in indices)])

    def broadcast(self, value: Any) -> Any:
        first = self._builder.insert_element(_VECTOR(None), self._builder.trunc(value, _I32), _I32(0))
        return self.shuffle(first, first, [0] * VECTOR_ROWS)

    def count_from(self, row: Any) -> Any:
        return self._builder.add(self.broadcast(row), _VECTOR([*range(VECTOR_ROWS)]))

    def take_minimum(self, a: Any, b: Any) -> Any:
        return self._builder.select(self._builder.icmp_signed("<", a, b), a, b)

    def take_maximum(self, a: Any, b: Any) -> Any:
        return self._builder.select(self._builder.icmp_signed(">", a, b), a, b)

    def load_lanes(self, cells: Any, pitch: Any, corners: Any) -> dict[int, Any]:
        """Return, by lane, the stamps around eight hits: three loads for each hit, and a transposition."""
        builder, lanes, quad = self._builder, {}, ir.VectorType(_I32, 4)
        lines = [builder.gep(cells, [builder.mul(pitch, _I64(line))]) for line in range(3)]
        pairs = {}
        for k in range(4):
            both = [builder.zext(self.load(corners, hit, kind=_I32), _I64) for hit in (k, k + 4)]
            for line, start in enumerate(lines):
                low, high = (self.load(start, corner, kind=quad) for corner in both)
                pairs[line, k] = self.shuffle(low, high, range(8))
        for line in range(3):
            for column, i, j in (0, 0, 0), (1, 0, 2), (2, 2, 0):
                low, high = (
                    self.shuffle_halves(pairs[line, k], pairs[line, k + 1], [i, i + 8, i + 1, i + 9])
                    for k in (0, 2)
                )
                lanes[4 * line + column] = self.shuffle_halves(low, high, [j, j + 1, j + 8, j + 9])
        return lanes


@intrinsic  # type: ignore[untyped-decorator]
def find_group_starts(
    typing_context: Any, flags: Any, row: Any, scratch: Any, index: Any, previous: Any
) -> Any:
    """Set ``OLDEST`` of the eight hits from ``row``, at ``index`` of the chunk, to their groups' first rows.

    A prefix maximum, which continues from ``previous``. Returns the entry of the last hit.
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        (flags, row, scratch, index, previous), vectors, zeros = arguments, _Vectors(builder), _VECTOR(0)
        flags = builder.zext(vectors.load(flags, row, kind=ir.VectorType(_I8, VECTOR_ROWS)), _VECTOR)
        starts = builder.select(builder.icmp_signed(">", flags, zeros), vectors.count_from(row), zeros)
        for indices in [0, 0, 2, 2, 4, 4, 6, 6], [0, 1, 1, 1, 4, 5, 5, 5], [0, 1, 2, 3, 3, 3, 3, 3]:
            starts = vectors.take_maximum(starts, vectors.shuffle(starts, starts, indices))
        vectors.store(vectors.take_maximum(starts, vectors.broadcast(previous)), scratch, index, OLDEST)
        last = builder.zext(builder.extract_element(starts, _I32(VECTOR_ROWS - 1)), _I64)
        return vectors.take_maximum(last, previous)

    return types.int64(flags, types.int64, scratch, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def find_parents(
    typing_context: Any, grid: Any, index: Any, row: Any, step: Any, out: Any, offset: Any
) -> Any:
    """Write the parents of the eight hits from ``row``, at ``index`` of the chunk, to ``out[offset:]``.

    A hit's parent is its earliest neighbour, or itself. This also fills ``MASKS``, and byte ``step`` of
    ``PENDING`` with a bit for each hit whose earlier neighbours form more than one connected component.
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        (record, index, row, step, out, offset), vectors = arguments, _Vectors(builder)
        cells, pitch, base, table, scratch = (
            builder.extract_value(record, grid.fields.index(name))
            for name in ("cells", "pitch", "base", "lane_table", "scratch")
        )
        stamps = vectors.load_lanes(cells, pitch, vectors.get_address(scratch, index, CORNERS, kind=_I32))
        # With the sign bit flipped, one signed comparison of offsets from the oldest row tests both bounds.
        oldest = builder.xor(vectors.load(scratch, index, OLDEST), _VECTOR(MIN_INT32))
        own, oldest_stamp = (
            builder.sub(vectors.count_from(row), oldest),
            builder.add(oldest, vectors.broadcast(base)),
        )
        offsets = {lane: builder.sub(stamps[lane], oldest_stamp) for lane in OUTER_LANES}
        mask, earliest = _VECTOR(0), own
        for bit, lane in enumerate(OUTER_LANES):
            is_occupied = builder.icmp_signed("<", offsets[lane], own)
            mask = builder.or_(mask, builder.select(is_occupied, _VECTOR(1 << bit), _VECTOR(0)))
        for k, lanes in enumerate(SYMMETRIC_LANES, 1):
            minimum = reduce(vectors.take_minimum, (offsets[lane] for lane in lanes))
            floor = vectors.load(table, MASK_COUNT + VECTOR_ROWS * k)
            earliest = vectors.take_minimum(earliest, vectors.take_maximum(minimum, floor))

        bitmap, words, word_indices = (
            vectors.load(table, MASK_COUNT),
            _VECTOR(None),
            builder.lshr(mask, _VECTOR(5)),
        )
        for hit in map(_I32, range(VECTOR_ROWS)):  # LLVM turns this into one permutation.
            word = builder.extract_element(bitmap, builder.extract_element(word_indices, hit))
            words = builder.insert_element(words, word, hit)
        is_pending = builder.icmp_signed("<", builder.shl(words, builder.and_(mask, _VECTOR(31))), _VECTOR(0))
        vectors.store(builder.add(earliest, oldest), out, offset)
        vectors.store(mask, scratch, index, MASKS)
        vectors.store(builder.bitcast(is_pending, _I8), vectors.get_address(scratch, PENDING, kind=_I8), step)

    return types.void(grid, types.int64, types.int64, types.int64, out, types.int64), generate
