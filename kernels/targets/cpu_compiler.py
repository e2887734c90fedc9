"""Compiles a kernel with Numba into a loop over its items, and keeps the machine code on disk."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
from numba import types

from hitmill.jit_cache import compile_cached, hash_file
from hitmill.kernels import language
from hitmill.kernels.language import (
    DEVICE_FUNCTIONS,
    DISPATCHES,
    Array,
    Kernel,
    Signature,
    device_function,
    get_referenced_globals,
)
from hitmill.kernels.targets.cpu_arguments import SOURCE_DIGEST, create_argument_reader

# Each copy of a loop binds its own: a function passed as an argument defeats the cache.
body: Callable[..., Any]
read_arguments: Callable[[int], Any]


def launch_loop(count: int, address: int) -> None:
    arguments = read_arguments(address)  # noqa: F821
    for i in range(count):
        body(i, *arguments)  # noqa: F821


def call_once(item: int, address: int) -> Any:
    return body(item, *read_arguments(address))  # noqa: F821


def scan_loop(count: int, address: int) -> None:
    totals, arguments = read_arguments(address)  # noqa: F821
    total = 0
    for i in range(count):
        totals[i] = total
        total += body(i, *arguments)  # noqa: F821
    totals[count] = total


@device_function
def compact_indices(
    predicate: Callable[..., Any], count: int, indices: Array, arguments: tuple[Any, ...]
) -> int:
    """The CPU's stable compaction, also for use inside a CPU kernel. Returns the number of selected items."""
    total = 0
    for i in range(count):
        indices[total] = i  # Always stored and only sometimes kept, which costs less than a branch.
        total += predicate(i, *arguments) != 0
    return total


def select_loop(count: int, address: int) -> int:
    indices, arguments = read_arguments(address)  # noqa: F821
    return compact_indices(body, count, indices, arguments)  # noqa: F821


@cache
def _get_dependencies(function: Any) -> frozenset[str]:
    """Return the digests of the files, and the constants, that the code of ``function`` depends on."""
    if function in DISPATCHES:
        return frozenset().union(*map(_get_dependencies, DISPATCHES[function].values()))
    dependencies = {hash_file(inspect.getfile(inspect.unwrap(function)))}
    for name, value in get_referenced_globals(function).items() if function in DEVICE_FUNCTIONS else ():
        if isinstance(value, int | float | np.generic):
            dependencies.add(f"{name}={value!r}")
        elif inspect.isfunction(value) or hasattr(value, "__wrapped__"):
            dependencies |= _get_dependencies(value)
    return frozenset(dependencies)


def _describe_signature(signature: Signature) -> list[Any]:
    return [
        (
            kind.__name__,
            getattr(kind, "_fields", ()),
            _describe_signature(detail) if issubclass(kind, tuple) else detail.str,
        )
        for kind, detail in signature
    ]


@cache
def compile_loop(loop: Callable[..., Any], kernel: Kernel, signature: Signature) -> Callable[..., Any]:
    """Compile ``loop`` around ``kernel``. Call it as ``(count, id(arguments))``; it checks no type."""
    identity = repr(
        (
            sorted(_get_dependencies(kernel.body)),
            hash_file(language.__file__),
            SOURCE_DIGEST,
            _describe_signature(signature),
        )
    )
    name = f"{loop.__name__}_{kernel.name}_{hashlib.sha256(identity.encode()).hexdigest()[:20]}"
    bindings = {"body": kernel.body, "read_arguments": create_argument_reader(signature)}
    copy = FunctionType(loop.__code__, loop.__globals__ | bindings, name)
    copy.__qualname__ = name
    return compile_cached(copy, (types.int64, types.int64), kernel.name)
