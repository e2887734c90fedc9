"""Vector operations on the CPU's dense grid, as LLVM IR. LLVM selects the processor's instructions."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hitmill.jit_cache import hash_file

hash_file(__file__)  # No device function of this file records its digest for the kernel cache.

LANES = 8
_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def _get_address(builder: Any, array: Any, index: Any, ir_type: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), ir_type.as_pointer())


def _shuffle_lanes(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _broadcast_int16(builder: Any, value: Any, lane_count: int = LANES) -> Any:
    single_lane = builder.insert_element(
        ir.Constant(ir.VectorType(_I16, 1), None), builder.trunc(value, _I16), _I32(0)
    )
    return _shuffle_lanes(builder, single_lane, single_lane, [0] * lane_count)


def _load_lines(builder: Any, values: Any, first: Any, stride: Any, line_count: int) -> list[Any]:
    indices = [builder.add(first, builder.mul(stride, _I64(line))) for line in range(line_count)]
    return [
        builder.load(_get_address(builder, values, index, ir.VectorType(_I16, LANES)), align=2)
        for index in indices
    ]


def _add_pairs(builder: Any, first: Any, second: Any, even_lanes: list[int]) -> Any:
    odd_lanes = [lane + 1 for lane in even_lanes]
    return builder.add(*(_shuffle_lanes(builder, first, second, lanes) for lanes in (even_lanes, odd_lanes)))


def _multiply_add(builder: Any, lines: Any, *line_weights: list[int]) -> Any:
    """Multiply two int16 lines by their leading weights, and add adjacent products: ``pmaddwd``."""
    wide = ir.VectorType(_I32, 2 * LANES)
    weights = wide([weight for row in line_weights for weight in row + [0] * (LANES - len(row))])
    product = builder.mul(builder.sext(lines, wide), weights)
    return _add_pairs(builder, product, product, [*range(0, 2 * LANES, 2)])


def _sum_each_vector(builder: Any, vectors: list[Any]) -> list[Any]:
    """Return the sum of each of up to eight int32 vectors. They share their steps, which are ``phaddd``."""
    count = len(vectors)
    for _ in range(2):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [_add_pairs(builder, *pair, [0, 2, 8, 10, 4, 6, 12, 14]) for pair in pairs]
    halves = [[lane + offset for lane in (0, 1, 2, 3, 8, 9, 10, 11)] for offset in (0, 4)]
    sums = builder.add(*(_shuffle_lanes(builder, vectors[0], vectors[-1], lanes) for lanes in halves))
    return [builder.sext(builder.extract_element(sums, _I32(index)), _I64) for index in range(count)]


@intrinsic  # type: ignore[untyped-decorator]
def compare_lines(
    typing_context: Any, values: Any, first: Any, stride: Any, bits: Any, threshold: Any
) -> Any:
    """Compare two lines.

    Result bit ``8 * line + k`` is ``values[first + line * stride + k] & bits > threshold``.
    """

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values, first, stride, bits, threshold = arguments
        bits, threshold = _broadcast_int16(builder, bits), _broadcast_int16(builder, threshold)
        low, high = (
            builder.icmp_unsigned(">", builder.and_(line, bits), threshold)
            for line in _load_lines(builder, values, first, stride, 2)
        )
        return builder.zext(
            builder.bitcast(_shuffle_lanes(builder, low, high, [*range(2 * LANES)]), _I16), _I64
        )

    return types.int64(values, *[types.int64] * 4), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def store_packed(typing_context: Any, array: Any, first: Any, packed: Any) -> Any:
    """The inverse of ``load_packed``."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _get_address(builder, arguments[0], arguments[1], _I64), align=1)

    return types.void(array, types.int64, types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def sum_square_moments(
    typing_context: Any, values: Any, first: Any, stride: Any, bits: Any, mask: Any
) -> Any:
    """Sum ``value & bits`` times 1, x, y, x² and y² over the cells of ``mask`` in a 5 by 5 square.

    x runs along a line; x and y run from -2 to 2. ``bits`` must be below 2**14, so that the sum of two
    values fits an int16.
    """
    result = types.UniTuple(types.int64, 5)

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values, first, stride, bits, mask = arguments
        lines = _load_lines(builder, values, first, stride, 5)
        mask_words = builder.bitcast(mask, ir.VectorType(_I16, 4))

        def select_members(*ys: int) -> Any:
            """Return the lines ``ys`` side by side, with 0 outside ``mask``."""
            cells = _shuffle_lanes(builder, lines[ys[0]], lines[ys[-1]], [*range(LANES * len(ys))])
            words = _shuffle_lanes(
                builder, mask_words, mask_words, [y // 2 for y in ys for _ in range(LANES)]
            )
            lane_bits = cells.type([1 << (x + y % 2 * LANES) for y in ys for x in range(LANES)])
            is_member = builder.icmp_unsigned("==", builder.and_(words, lane_bits), lane_bits)
            charges = builder.and_(cells, _broadcast_int16(builder, bits, cells.type.count))
            return builder.select(is_member, charges, cells.type(None))

        earlier, later, middle = select_members(0, 1), select_members(4, 3), select_members(2)
        middle = _shuffle_lanes(builder, middle, middle.type(None), [*range(2 * LANES)])
        outer, slope = builder.add(later, earlier), builder.sub(later, earlier)
        one, x, x_squared = ([k**power for k in range(-2, 3)] for power in range(3))
        terms = [
            builder.add(_multiply_add(builder, outer, row, row), _multiply_add(builder, middle, row, row))
            for row in (one, x, x_squared)
        ]
        terms[2:2] = [_multiply_add(builder, slope, [2] * 5, one)]
        terms.append(_multiply_add(builder, outer, [4] * 5, one))
        return context.make_tuple(builder, result, _sum_each_vector(builder, terms))

    return result(values, *[types.int64] * 4), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def load_packed(typing_context: Any, values: Any, first: Any) -> Any:
    """Return the eight bytes from ``values[first]`` on as one integer, with that value in its lowest bits."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_get_address(builder, arguments[0], arguments[1], _I64), align=1)

    return types.int64(values, types.int64), generate_code
