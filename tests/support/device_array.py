"""Host memory with CuPy's restrictions, so that code which confuses host and device fails without a GPU too.

As in CuPy: nothing converts to NumPy implicitly, host arrays cannot be operands, and an element is an array
with no dimensions. Only functions and methods that CuPy has can be called.
"""

from collections import Counter
from operator import attrgetter, call
from types import SimpleNamespace

import numpy as np

statistics = Counter()
"""What a GPU would have done, for ``benchmarks.gpu_budget``."""
NO_LAUNCH = {"view", "reshape", "ravel", "empty", "item"}
SYNCHRONISING = {"flatnonzero", "nonzero", "unique", "item", "tolist"}
"""The functions for which CuPy reads a value or a length from the device."""


execution = SimpleNamespace(run=call)
"""``run(function)`` executes each operation of the device. ``benchmarks.gpu_budget`` replaces it."""


def run_device_work(function, *counters):
    """Increment ``counters``, and return the result of ``function``, which stands for a GPU's work."""
    for name in counters:
        statistics[name] += 1
    return execution.run(function)


def _unwrap(value, host_allowed=False):
    if isinstance(value, DeviceArray):
        return value.memory
    if isinstance(value, np.ndarray) and not host_allowed:
        raise TypeError("a host array is used on the device; upload it")
    if isinstance(value, list | tuple):
        return type(value)(_unwrap(item, host_allowed) for item in value)
    return value


def _wrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_wrap, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _run_on_device(function, name):
    counters = ["launches"] * (name not in NO_LAUNCH) + ["reads", "waits"] * (name in SYNCHRONISING)

    def run_operation(*arguments, **keywords):
        arguments, keywords = _unwrap(arguments), {key: _unwrap(value) for key, value in keywords.items()}
        return run_device_work(lambda: _wrap(function(*arguments, **keywords)), *counters)

    return run_operation


class DeviceNumPy:
    """Stands in for the module ``cupy``."""

    def __getattr__(self, name):
        import cupy

        getattr(cupy, name)
        return _run_on_device(getattr(np, name), name)


xp = DeviceNumPy()


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    device = SimpleNamespace(id=0)
    __cuda_array_interface__ = None

    def __init__(self, memory):
        self.memory = memory

    dtype, flags, ndim, shape = (
        property(attrgetter(f"memory.{name}")) for name in ("dtype", "flags", "ndim", "shape")
    )

    @property
    def __class__(self):
        """So that it passes for CuPy input."""
        import cupy

        return cupy.ndarray

    def __getattr__(self, name):
        import cupy

        getattr(cupy.ndarray, name)
        attribute = getattr(self.memory, name)
        return _run_on_device(attribute, name) if callable(attribute) else attribute

    def get(self):
        statistics["bytes_down"] += self.memory.nbytes
        return run_device_work(self.memory.copy, "reads", "waits")

    def __array__(self, *arguments, **keywords):
        raise TypeError("a device array is used on the host; download it")

    def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
        return _run_on_device(getattr(ufunc, method), method)(*arguments, **keywords)

    def __array_function__(self, function, types, arguments, keywords):
        return getattr(xp, function.__name__)(*arguments, **keywords)

    def __getitem__(self, index):
        counters = ["launches"] * isinstance(index, DeviceArray | np.ndarray)
        return run_device_work(lambda: _wrap(self.memory[_unwrap(index, host_allowed=True)]), *counters)

    def __setitem__(self, index, value):
        index, value = _unwrap(index, host_allowed=True), _unwrap(value)
        run_device_work(lambda: self.memory.__setitem__(index, value), "launches")

    def __len__(self):
        return len(self.memory)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __str__(self):
        return str(self.memory)
