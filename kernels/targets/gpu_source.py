"""Turns a kernel into CUDA or HIP source. The only file that touches the private parts of ``cupyx.jit``."""

import hashlib
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import cupy
import numpy as np
from cupyx.jit import _compile, _cuda_types
from cupyx.jit._internal_types import BuiltinFunc, Data

from hitmill.kernels.language import (
    DEVICE_BUILTINS,
    DEVICE_FUNCTIONS,
    DISPATCHES,
    Kernel,
    Signature,
    get_referenced_globals,
)

PRELUDE = Path(__file__).with_name("prelude.cuh").read_text()
NVRTC_OPTIONS = ("--std=c++17", "--fmad=false")  # A fused multiply-add would round unlike the CPU.
HIP_OPTIONS = ("-std=c++17", "-ffp-contract=off")

_transpile_lock = threading.Lock()


class _GeneratedCode(_compile.Generated):  # type: ignore[misc]
    """Collects functions without CuPy's limit of 100, which only a private global of CuPy's can raise."""

    def add_code(self, code: str) -> None:
        if code not in self.codes:
            self.codes.append(code)


class _Array(_cuda_types.Ptr):  # type: ignore[misc]
    kind = np.ndarray


class _Record(_cuda_types.TypeBase):  # type: ignore[misc]
    """A NamedTuple as a C struct. Its own attributes start with ``_``, which no field's name does."""

    def __init__(self, kind: Any, signature: Signature) -> None:
        self._kind = kind
        self._fields = {name: _get_ctype(*item) for name, item in zip(kind._fields, signature, strict=True)}
        self._members = " ".join(f"{ctype} {name};" for name, ctype in self._fields.items())
        for name in self._fields:  # The transpiler takes a bound method for the way to read an attribute.
            setattr(self, name, _Field(name, self._fields[name]).read)

    def __str__(self) -> str:
        return f"{self._kind.__name__}_{hashlib.sha256(self._members.encode()).hexdigest()[:8]}"


class _Field:
    def __init__(self, name: str, ctype: Any) -> None:
        self.name, self.ctype = name, ctype

    def read(self, record: Any) -> Any:
        return Data(f"{record.code}.{self.name}", self.ctype)


@cache  # The transpiler compares our types by identity.
def _get_ctype(kind: type, detail: Any) -> Any:
    if kind is np.generic:
        return _cuda_types.Scalar(detail)
    return _Array(_cuda_types.Scalar(detail)) if kind is np.ndarray else _Record(kind, detail)


class _Call(BuiltinFunc):  # type: ignore[misc]
    """A call of a device function, a dispatch or a function of the prelude."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def call(self, env: Any, *arguments: Any) -> Any:
        values = [Data.init(argument, env) for argument in arguments]
        function, first = self.function, values[0].ctype
        if function in DISPATCHES:
            kind = first._kind if isinstance(first, _Record) else getattr(first, "kind", np.generic)
            function = DISPATCHES[function][kind]
        if function in DEVICE_BUILTINS:
            name, returned = DEVICE_BUILTINS[function], first.child_type
        else:
            ctypes = tuple(value.ctype for value in values)
            name, returned = _transpile(function, ctypes, env.generated)
        return Data(f"{name}({', '.join(value.code for value in values)})", returned)


@cache
def _bind_device_globals(function: Callable[..., Any]) -> FunctionType:
    """Return a copy of ``function`` whose globals are their GPU counterparts."""
    scope = {"abs": cupy.abs}
    for name, value in get_referenced_globals(function).items():
        is_device_code = callable(value) and (
            value in DEVICE_FUNCTIONS or value in DISPATCHES or value in DEVICE_BUILTINS
        )
        scope[name] = _Call(value) if is_device_code else cupy if value is np else value
    return FunctionType(function.__code__, scope)


def _transpile(function: Callable[..., Any], ctypes: tuple[Any, ...], generated: Any) -> Any:
    return _compile._transpile_func_obj(
        _bind_device_globals(function), ["__device__"], "numpy", ctypes, None, generated
    )


def _declare_structs(ctypes: Any) -> Iterator[str]:
    for ctype in ctypes:
        if isinstance(ctype, _Record):
            yield from _declare_structs(ctype._fields.values())
            yield f"struct {ctype} {{ {ctype._members} }};"


def _declare_argument(ctype: Any, parameters: list[str]) -> str:
    """Return the C expression for one argument. Each array or scalar in it is added to ``parameters``."""
    if isinstance(ctype, _Record):
        fields = [_declare_argument(field, parameters) for field in ctype._fields.values()]
        return f"{ctype}{{{', '.join(fields)}}}"
    parameters.append(f"{ctype} p{len(parameters)}")
    return f"p{len(parameters) - 1}"


@cache
def generate_source(
    kernel: Kernel, signature: Signature, launch_bounds: tuple[int, int], stores_result: bool
) -> str:
    """Return a program whose entry point runs ``kernel`` in a grid-stride loop.

    Its parameters are the count and then each array and scalar of the signature, records flattened. With
    ``stores_result`` the first argument is the array that receives the kernel's return values.
    """
    ctypes = [_get_ctype(*item) for item in signature]
    generated = _GeneratedCode()
    with _transpile_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Decorator .* may not supported")
        body, _ = _transpile(
            kernel.body, (_get_ctype(np.generic, np.dtype(int)), *ctypes[stores_result:]), generated
        )
    parameters: list[str] = []
    arguments = [_declare_argument(ctype, parameters) for ctype in ctypes]
    entry = f"""
extern "C" __global__ void __launch_bounds__({launch_bounds[0]}, {launch_bounds[1]})
{get_entry_name(kernel)}({", ".join(["long long count", *parameters])}) {{
  long long stride = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride)
    {"p0[i] = " if stores_result else ""}{body}({", ".join(["i", *arguments[stores_result:]])});
}}
"""
    return "\n".join([PRELUDE, *dict.fromkeys(_declare_structs(ctypes)), *generated.codes, entry])


def get_entry_name(kernel: Kernel) -> str:
    """Return the name of the entry point in the source of ``kernel``."""
    return f"hitmill_{kernel.name}"
