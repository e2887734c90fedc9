"""The kernel language: a subset of Python that compiles for CPUs and GPUs.

A kernel is a function of one work item, ``function(i, *arguments)``. It may use atomics but no barrier, so
it must be right in any thread order. Numba compiles it for the CPU, and ``cupyx.jit`` for the GPU.

An argument is a flat contiguous array, a scalar, or a record (a ``NamedTuple``) of those. Inside a kernel
an array is a bare pointer on every target: it has no length, and a negative index does not wrap.

``docs/kernels.md`` lists the limits of the GPU's transpiler.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from hitmill.jit_cache import hash_file

type Array = Any
"""A NumPy array on the CPU, a CuPy array on the GPU."""
type Column = Any
"""An array, or a scalar that stands for the same value in every row. Read it with ``at``."""
type Number = Any
"""A scalar whose type follows the arguments."""
type Signature = tuple[tuple[type, Any], ...]
"""Per argument: ``(np.ndarray, dtype)``, ``(np.generic, dtype)`` or ``(record class, Signature)``."""

Function = TypeVar("Function", bound=Callable[..., Any])

NUMBA_OPTIONS = {"_nrt": False, "forceinline": True, "error_model": "numpy"}


@dataclass(frozen=True, eq=False)
class Kernel:
    body: Callable[..., Any]
    on_gpu: bool

    @property
    def name(self) -> str:
        return self.body.__name__


KERNELS: dict[str, Kernel] = {}
DEVICE_FUNCTIONS: set[Callable[..., Any]] = set()
DISPATCHES: dict[Callable[..., Any], Mapping[type, Callable[..., Any]]] = {}
DEVICE_BUILTINS: dict[Callable[..., Any], str] = {}


def device_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call ``function`` on every target. It stays callable from Python."""
    if function not in DEVICE_FUNCTIONS:
        hash_file(inspect.getfile(function))
        register_jitable(**NUMBA_OPTIONS)(function)
        DEVICE_FUNCTIONS.add(function)
    return function


def kernel(function: Callable[..., Any]) -> Kernel:
    """Make ``function(i, ...)`` launchable on every target."""
    return _register_kernel(Kernel(device_function(function), on_gpu=True))


def cpu_kernel(function: Callable[..., Any]) -> Kernel:
    """Make ``function(i, ...)`` launchable on the CPU alone, where items run in order and may rely on it."""
    return _register_kernel(Kernel(device_function(function), on_gpu=False))


def _register_kernel(kernel: Kernel) -> Kernel:
    if KERNELS.setdefault(kernel.name, kernel) is not kernel:
        raise ValueError(f"two kernels are named {kernel.name}; tuning files need the names to differ")
    return kernel


def dispatch(cases: Mapping[type, Any]) -> Callable[..., Any]:
    """Return a function that calls the one of ``cases`` that fits its first argument's type.

    A key is a record class, ``np.ndarray`` for any array or ``np.generic`` for any scalar.
    """

    def call_case(*arguments: Any) -> Any:
        return cases[get_signature(arguments[:1])[0][0]](*arguments)

    @overload(call_case, jit_options=NUMBA_OPTIONS, strict=False)  # type: ignore[untyped-decorator]
    def _select_case(*arguments: Any) -> Any:
        first = arguments[0]
        if isinstance(first, types.BaseNamedTuple):
            return cases[first.instance_class]
        return cases[np.ndarray if isinstance(first, types.CPointer) else np.generic]

    DISPATCHES[call_case] = cases
    return call_case


_SCALARS: list[type] = [bool, int, float, *np.sctypeDict.values()]
_SCALAR_TYPES: dict[type, tuple[type, Any]] = {scalar: (np.generic, np.dtype(scalar)) for scalar in _SCALARS}


def get_signature(arguments: tuple[Any, ...]) -> Signature:
    """Return the types of a launch's arguments. Each signature is compiled once."""
    signature: list[tuple[type, Any]] = []
    for argument in arguments:
        if scalar := _SCALAR_TYPES.get(type(argument)):
            signature.append(scalar)
        elif isinstance(argument, tuple):
            signature.append((type(argument), get_signature(argument)))
        elif argument.flags.c_contiguous:
            signature.append((np.ndarray, argument.dtype))
        else:
            raise ValueError("a kernel takes contiguous arrays only")
    return tuple(signature)


class Zeros(NamedTuple):
    """A column that is 0 in every row. Unlike a scalar, the compiler knows it, and drops what tests it."""


ZEROS = Zeros()


def _get_element(array: Array, i: int) -> Number:
    return array[i]


def _get_scalar(value: Number, i: int) -> Number:
    return value


def _get_zero(zeros: Zeros, i: int) -> int:
    return 0


at = dispatch(
    {
        np.ndarray: device_function(_get_element),
        np.generic: device_function(_get_scalar),
        Zeros: device_function(_get_zero),
    }
)
"""``at(column, i)``: row ``i`` of an array, or the value that stands for an absent column."""


def _device_builtin(name: str) -> Callable[[Function], Function]:
    """On the GPU, call the prelude's function ``name``, which returns an element of its first argument."""

    def register(function: Function) -> Function:
        DEVICE_BUILTINS[function] = name
        return function

    return register


@_device_builtin("cast_like")
@intrinsic  # type: ignore[untyped-decorator]
def cast_like(typing_context: Any, array: Any, value: Any) -> Any:
    """``like(array, value)``: ``value`` converted to the type of the array's elements."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[1], value, array.dtype)

    return array.dtype(array, value), generate


@_device_builtin("probe_index")
@device_function
def probe_index(index: Array, i: Number) -> Number:
    """Read entry ``i`` of a neighbour index. ``benchmarks.gpu_budget`` counts these reads."""
    return index[i]


# The atomics return the old value. On the CPU one thread owns a whole launch, so they are plain code.


@_device_builtin("atomic_add")
@device_function
def atomic_add(array: Array, i: Number, value: Number) -> Number:
    old = array[i]
    array[i] = old + cast_like(array, value)
    return old


@_device_builtin("atomic_min")
@device_function
def atomic_min(array: Array, i: Number, value: Number) -> Number:
    old = array[i]
    array[i] = min(old, cast_like(array, value))
    return old


@_device_builtin("atomic_max")
@device_function
def atomic_max(array: Array, i: Number, value: Number) -> Number:
    old = array[i]
    array[i] = max(old, cast_like(array, value))
    return old


@_device_builtin("atomic_cas")
@device_function
def atomic_cas(array: Array, i: Number, expected: Number, value: Number) -> Number:
    """Store ``value`` if the element equals ``expected``."""
    old = array[i]
    if old == cast_like(array, expected):
        array[i] = value
    return old


def get_referenced_globals(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the globals that a kernel or device function refers to."""
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}
