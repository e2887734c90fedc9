"""Reads a launch's arguments in machine code, from the address of their Python tuple.

Numba's own type check and unboxing of nested tuples take 4 to 8 µs a launch, with the interpreter lock held.
The code here takes under 1 µs. It calls CPython's stable API, and reads the fields that NumPy's macros
``PyArray_DATA``, ``PyArray_DESCR``, ``PyArray_FLAGS`` and ``PyArrayScalar_VAL`` read, which its ABI fixes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hitmill.jit_cache import compile_cached, hash_file
from hitmill.kernels.language import Signature

SOURCE_DIGEST = hash_file(__file__)
BODY_OFFSET = object.__basicsize__
"""The offset of an array's data pointer, and of the value of a float or a NumPy scalar."""
TYPE_OFFSET, DTYPE_OFFSET, FLAGS_OFFSET = BODY_OFFSET - 8, BODY_OFFSET + 40, BODY_OFFSET + 48
DTYPE_CODE_OFFSET = BODY_OFFSET + 8
"""That of a dtype's kind, type code and byte order."""
C_CONTIGUOUS, LONG_SUBCLASS, TUPLE_SUBCLASS = 1, 1 << 24, 1 << 26
HASH_MULTIPLIER = 0x2545F4914F6CDD1D
INVALID_KEY = 0

_WORD, _INT = ir.IntType(64), ir.IntType(32)


def _load(builder: Any, address: Any, offset: int, value_type: Any = _WORD) -> Any:
    return builder.load(builder.inttoptr(builder.add(address, _WORD(offset)), value_type.as_pointer()))


def _call_api(builder: Any, name: str, *arguments: Any, result_type: Any = _WORD) -> Any:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _has_type_flag(builder: Any, address: Any, flag: int) -> Any:
    flags = _call_api(builder, "PyType_GetFlags", _load(builder, address, TYPE_OFFSET))
    return cgutils.is_not_null(builder, builder.and_(flags, _WORD(flag)))


def _read_integer(builder: Any, address: Any) -> tuple[Any, Any]:
    """Return the value of a Python integer, and whether it fits 64 bits. This sets no exception."""
    overflow = cgutils.alloca_once(builder, _INT)
    value = _call_api(builder, "PyLong_AsLongLongAndOverflow", address, overflow)
    return value, cgutils.is_null(builder, builder.load(overflow))


def _define_hash_function(module: Any) -> Any:
    """Define the recursive ``hash_types(object, ndarray_type)``, which is odd or else ``INVALID_KEY``."""
    function = ir.Function(module, ir.FunctionType(_WORD, [_WORD, _WORD]), "hash_types")
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    address, array_type = function.args
    object_type = _load(builder, address, TYPE_OFFSET)
    state = cgutils.alloca_once_value(builder, _WORD(0))

    def mix(value: Any) -> None:
        product = builder.mul(builder.add(builder.load(state), value), _WORD(HASH_MULTIPLIER))
        builder.store(builder.xor(product, builder.lshr(product, _WORD(32))), state)

    def require(condition: Any) -> None:
        with builder.if_then(builder.not_(condition), likely=False):
            builder.ret(_WORD(INVALID_KEY))

    mix(object_type)
    is_array = _call_api(builder, "PyType_IsSubtype", object_type, array_type, result_type=_INT)
    with builder.if_then(cgutils.is_not_null(builder, is_array)):
        flags = builder.and_(_load(builder, address, FLAGS_OFFSET, _INT), _INT(C_CONTIGUOUS))
        require(cgutils.is_not_null(builder, flags))
        code = _load(builder, _load(builder, address, DTYPE_OFFSET), DTYPE_CODE_OFFSET, ir.IntType(24))
        mix(builder.zext(code, _WORD))
    with builder.if_then(_has_type_flag(builder, address, LONG_SUBCLASS)):
        require(_read_integer(builder, address)[1])
    with (
        builder.if_then(_has_type_flag(builder, address, TUPLE_SUBCLASS)),
        cgutils.for_range(builder, _call_api(builder, "PyTuple_Size", address)) as loop,
    ):
        key = builder.call(function, [_call_api(builder, "PyTuple_GetItem", address, loop.index), array_type])
        require(builder.icmp_unsigned("!=", key, _WORD(INVALID_KEY)))
        mix(key)
    builder.ret(builder.or_(builder.load(state), _WORD(1)))
    return function


@intrinsic  # type: ignore[untyped-decorator]
def _hash_types(typing_context: Any, address: Any, array_type: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.call(_define_hash_function(builder.module), values)

    return types.int64(address, array_type), generate


def hash_argument_types(address: int, array_type: int) -> Any:
    return _hash_types(address, array_type)


@cache
def compile_type_hash() -> Callable[[int, int], int]:
    """Return the function of ``id(arguments)`` and ``id(np.ndarray)`` that hashes the arguments' types.

    It returns ``INVALID_KEY`` if an array is not contiguous or an integer does not fit 64 bits.
    """
    return compile_cached(hash_argument_types, (types.int64, types.int64), "the type hash", nogil=False)


def _get_numba_type(kind: type, detail: Any) -> Any:
    """An array is a pointer, which Numba indexes with no test for a negative index."""
    if kind is np.ndarray:  # Numba has no pointer to bool.
        return types.CPointer(types.uint8 if detail.kind == "b" else numba.from_dtype(detail))
    if kind is np.generic:
        return numba.from_dtype(detail)
    return types.BaseTuple.from_types([_get_numba_type(*item) for item in detail], kind)


def _read_argument(context: Any, builder: Any, kind: Any, address: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        addresses = (_call_api(builder, "PyTuple_GetItem", address, _WORD(i)) for i in range(len(kind)))
        items = [_read_argument(context, builder, *item) for item in zip(kind, addresses, strict=True)]
        return context.make_tuple(builder, kind, items)
    model = context.data_model_manager[kind]
    data_type = model.get_data_type()
    if kind not in (types.int64, types.boolean):
        return _load(builder, address, BODY_OFFSET, data_type)
    value = cgutils.alloca_once(builder, data_type)
    with builder.if_else(_has_type_flag(builder, address, LONG_SUBCLASS)) as (python_case, numpy_case):
        with python_case:
            builder.store(builder.trunc(_read_integer(builder, address)[0], data_type), value)
        with numpy_case:
            builder.store(_load(builder, address, BODY_OFFSET, data_type), value)
    return model.from_data(builder, builder.load(value))


def create_argument_reader(signature: Signature) -> Any:
    """Return the Numba function from the address of a tuple of ``signature`` to its pointers and scalars.

    It checks no type and needs no interpreter lock. The caller must keep the tuple alive.
    """

    @intrinsic  # type: ignore[untyped-decorator]
    def read_arguments(typing_context: Any, address: Any) -> Any:
        kind = _get_numba_type(tuple, signature)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return _read_argument(context, builder, kind, values[0])

        return kind(address), generate

    return read_arguments
