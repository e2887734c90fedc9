"""What the single pass needs beyond Numba's Python, as LLVM IR."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hitmill.jit_cache import hash_file

hash_file(__file__)  # No device function of this file records its digest for the kernel cache.

SIGN_BIT = -(2**63)
WORD_BITS, FIELD_BITS = 64, 16


@intrinsic  # type: ignore[untyped-decorator]
def call_each(typing_context: Any, function: Any, records: Any, first_index: Any, arguments: Any) -> Any:
    """Return ``function(record, index, *arguments)`` for each of ``records``, whose types may differ."""
    signatures = [
        typing_context.resolve_function_type(function, (record, types.int64, *arguments), {})
        for record in records
    ]
    result_type = types.BaseTuple.from_types([signature.return_type for signature in signatures])

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        shared, results = [builder.extract_value(values[3], k) for k in range(len(arguments))], []
        for k, signature in enumerate(signatures):
            record, index = builder.extract_value(values[1], k), builder.add(values[2], values[2].type(k))
            results.append(context.get_function(function, signature)(builder, [record, index, *shared]))
        return context.make_tuple(builder, result_type, results)

    return result_type(function, records, types.int64, arguments), generate


def _flip_bits(builder: Any, kind: Any, bits: Any, is_negative: Any) -> Any:
    if isinstance(kind, types.Float):
        return builder.xor(bits, builder.select(is_negative, bits.type(-1), bits.type(SIGN_BIT)))
    return builder.xor(bits, bits.type(SIGN_BIT if kind.signed else 0))


def _widen(kind: Any) -> Any:
    return types.float64 if isinstance(kind, types.Float) else types.int64 if kind.signed else types.uint64


@intrinsic  # type: ignore[untyped-decorator]
def encode_ordered(typing_context: Any, value: Any) -> Any:
    """Return an unsigned integer that sorts as ``value`` does."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        number = arguments[0]
        number = (
            builder.fadd(number, number.type(0)) if isinstance(value, types.Float) else number
        )  # No -0.0.
        bits = builder.bitcast(number, ir.IntType(WORD_BITS))
        return _flip_bits(builder, value, bits, builder.icmp_signed("<", bits, bits.type(0)))

    return types.uint64(_widen(value)), generate


@intrinsic  # type: ignore[untyped-decorator]
def decode_ordered(typing_context: Any, code: Any, model: Any) -> Any:
    """The inverse of ``encode_ordered`` for a value of the type of ``model``."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        bits = arguments[0]
        bits = _flip_bits(builder, model, bits, builder.icmp_signed(">=", bits, bits.type(0)))
        return builder.bitcast(bits, context.get_value_type(_widen(model)))

    return _widen(model)(types.uint64, model), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_field_maxima(typing_context: Any, array: Any, index: Any, word: Any) -> Any:
    """Raise each unsigned field of ``FIELD_BITS`` in ``array[index]`` to that in ``word``."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(FIELD_BITS), WORD_BITS // FIELD_BITS)
        address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), vector.as_pointer())
        old, new = builder.load(address, align=8), builder.bitcast(arguments[2], vector)
        builder.store(builder.select(builder.icmp_unsigned(">", old, new), old, new), address, align=8)

    return types.void(array, types.int64, types.uint64), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_maximum(typing_context: Any, array: Any, index: Any, words: Any) -> Any:
    """Raise the unsigned number at ``array[index:]`` to that of ``words``, least significant word first."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if not len(words):
            return
        wide, start = ir.IntType(WORD_BITS * len(words)), builder.gep(arguments[0], [arguments[1]])
        address, new = builder.bitcast(start, wide.as_pointer()), wide(0)
        for k in range(len(words)):
            word = builder.zext(builder.extract_value(arguments[2], k), wide)
            new = builder.or_(new, builder.shl(word, wide(WORD_BITS * k)))
        old = builder.load(address, align=8)
        maximum = builder.select(builder.icmp_unsigned(">", old, new), old, new)
        maximum.set_metadata("unpredictable", builder.module.add_metadata([]))  # So that it is not a branch.
        builder.store(maximum, address, align=8)

    return types.void(array, types.int64, words), generate
