"""Stream compaction inside a CPU kernel, of eight flags at a time by a table lookup."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hitmill.kernels.language import Array, device_function

SPARE_ELEMENTS = 8
"""``compact_flags`` overwrites up to so many elements beyond the end of its flags and of its result."""
_IS_CLEAR = ~np.arange(256)[:, None] >> np.arange(8) & 1
_SET_BITS = _IS_CLEAR.argsort(kind="stable").astype(np.uint8)
"""For each byte, the positions of its set bits, followed by those of the others."""


@intrinsic  # type: ignore[untyped-decorator]
def _append_flagged(typing_context: Any, flags: Any, first: Any, indices: Any, length: Any) -> Any:
    """Append the indices of the non-zero ``flags[first : first + 8]``, and return the new ``length``."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        flags, first, indices, length = arguments
        i8, i32, i64 = (ir.IntType(bits) for bits in (8, 32, 64))
        zeros, row_type = ir.VectorType(i32, 8)(None), ir.VectorType(i8, 8)

        def get_address(array: Any, index: Any) -> Any:
            return builder.bitcast(builder.gep(array, [index]), zeros.type.as_pointer())

        is_set = builder.icmp_signed("!=", builder.load(get_address(flags, first), align=4), zeros)
        mask = builder.zext(builder.bitcast(is_set, i8), i64)
        table = builder.bitcast(
            context.insert_const_bytes(builder.module, _SET_BITS.tobytes(), "set_bits"), row_type.as_pointer()
        )
        positions = builder.zext(builder.load(builder.gep(table, [mask]), align=1), zeros.type)
        base = builder.shuffle_vector(
            builder.insert_element(zeros, builder.trunc(first, i32), i32(0)), zeros, zeros
        )
        builder.store(builder.add(base, positions), get_address(indices, length), align=4)
        return builder.add(length, builder.ctpop(mask))

    return types.int64(flags, types.int64, indices, types.int64), generate_code


@device_function
def compact_flags(flags: Array, flag_count: int, indices: Array) -> int:
    """Write the indices of the non-zero ``flags[:flag_count]``, and return their number. Both are int32."""
    for index in range(flag_count, flag_count + SPARE_ELEMENTS):
        flags[index] = 0
    length = 0
    for first in range(0, flag_count, 8):
        length = _append_flagged(flags, first, indices, length)
    return length
