"""A hint to the CPU's cache."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hitmill.jit_cache import hash_file

hash_file(__file__)  # No device function of this file records its digest for the kernel cache.


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, column: Any, index: Any) -> Any:
    """Start loading the cache line of ``column[index]``. Any index is safe, and a scalar is ignored."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if isinstance(column, types.CPointer):
            i32 = ir.IntType(32)
            address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), ir.IntType(8).as_pointer())
            signature = ir.FunctionType(ir.VoidType(), [address.type, i32, i32, i32])
            function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
            builder.call(function, [address, i32(0), i32(3), i32(1)])  # Read, all cache levels, data.

    return types.void(column, types.int64), generate
