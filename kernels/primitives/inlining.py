"""Control of inlining in CPU kernels."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from hitmill.jit_cache import hash_file

hash_file(__file__)  # No device function of this file records its digest for the kernel cache.


@intrinsic  # type: ignore[untyped-decorator]
def prevent_inlining(typing_context: Any) -> Any:
    """Keep the calling device function a function of its own, with its own register allocation.

    In a kernel with many loops, LLVM otherwise reloads a short loop's pointers in every iteration.
    """

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        builder.function.attributes.discard("alwaysinline")
        builder.function.attributes.add("noinline")

    return types.void(), generate_code
