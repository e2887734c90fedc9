"""The GPU's launch sequence. ``cuda`` runs it on a device, and the tests also run it on host threads."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from copy import copy
from math import isnan, nan
from time import perf_counter
from typing import Any, Self

import numpy as np

from hitmill.kernels.language import Array, Kernel, Signature, atomic_max, get_signature, kernel
from hitmill.kernels.targets.base import INDEX, MAX_ROWS, Target
from hitmill.kernels.targets.geometry import GpuProperties, LaunchPlan

Program = Callable[[int, int, tuple[Any, ...]], None]
"""A compiled entry point, called with the block count, the block size and its parameters."""

MIN_MAX_ROWS_PER_THREAD = 64
MAX_KEY = 2**64 - 1
_NUMPY_SCALARS: dict[type, Any] = {int: np.int64, float: np.float64, bool: np.bool_}


@kernel
def store_selected(i: int, offsets: Array, indices: Array) -> None:
    if offsets[i + 1] != offsets[i]:
        indices[offsets[i]] = i


def store_indices(target: Target, offsets: Array, selected_count: int) -> Array:
    """Return the indices of the ``selected_count`` items whose flags ``offsets`` is the scan of."""
    indices = target.empty(selected_count, INDEX)
    target.launch(store_selected, len(offsets) - 1 if selected_count else 0, offsets, indices)
    return indices


@kernel
def reduce_min_max(
    thread: int, stride: int, count: int, bits: Array, sign: np.uint64, negation: np.uint64, keys: Array
) -> None:
    """Reduce a column by the order-preserving unsigned keys that a radix sort would use.

    ``keys`` starts as zeros and receives the complement of the minimum key, then the maximum key.
    """
    low = np.uint64(0)
    high = np.uint64(0)
    for i in range(thread, count, stride):
        value = np.uint64(bits[i])
        key = value ^ sign ^ (negation if value & sign else np.uint64(0))
        low = max(low, ~key)
        high = max(high, key)
    if low > keys[0]:
        atomic_max(keys, 0, low)
    if high > keys[1]:
        atomic_max(keys, 1, high)


def _get_key_masks(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Return the sign bit of ``dtype``, and the bits whose order is reversed in its negative values."""
    sign = 1 << 8 * dtype.itemsize - 1 if dtype.kind in "if" else 0
    return sign, sign - 1 if dtype.kind == "f" else 0


def _decode_key(key: int, dtype: np.dtype[Any]) -> Any:
    sign, negation = _get_key_masks(dtype)
    bits = key ^ sign ^ (0 if key & sign else negation)
    return np.array(bits, f"u{dtype.itemsize}").view(dtype).item()


def _flatten_arguments(arguments: tuple[Any, ...], parameters: list[Any]) -> list[Any]:
    for argument in arguments:
        if isinstance(argument, tuple):
            _flatten_arguments(argument, parameters)
        else:
            scalar_type = _NUMPY_SCALARS.get(type(argument))
            parameters.append(scalar_type(argument) if scalar_type else argument)
    return parameters


class GpuTarget(Target):
    """Compiles each kernel for each signature, and launches it with its plan's geometry.

    Args:
        properties: The GPU.
        plans: The plans of the kernels that do not use the default geometry, by kernel name.
    """

    on_gpu = True
    tile_rows = MAX_ROWS

    def __init__(self, properties: GpuProperties, plans: Mapping[str, LaunchPlan]) -> None:
        self.properties = properties
        self.plans = plans
        self.programs: dict[tuple[Kernel, Signature, bool], tuple[Program, LaunchPlan]] = {}
        self.kernel_times_s: dict[str, float] | None = None
        """If set, each launch is synchronised and its time is added here, by kernel name."""

    def copy_for_timing(self, plans: Mapping[str, LaunchPlan]) -> Self:
        """Return a target for the same GPU that uses ``plans`` and records ``kernel_times_s``."""
        target = copy(self)
        target.plans, target.programs, target.kernel_times_s = plans, {}, {}
        return target

    @abstractmethod
    def compile(self, source: str, entry_name: str, threads: int) -> tuple[Program, int]:
        """Return the program, and how many of its blocks of ``threads`` a compute unit holds at once."""

    @abstractmethod
    def get_memory_bytes(self) -> tuple[int, int]:
        """Return the GPU's free and total memory."""

    def get_toolchain_versions(self) -> tuple[Any, ...]:
        """Return the versions of the driver and the compiler, on which the self-test's result depends."""
        return ()

    def launch(self, kernel: Kernel, count: int, *arguments: Any) -> None:
        self._launch_program(kernel, count, arguments, stores_result=False)

    def scan(self, kernel: Kernel, count: int, *arguments: Any) -> Array:
        totals = self.empty(count + 1, INDEX)
        totals[:1].fill(0)
        self._launch_program(kernel, count, (totals[1:], *arguments), stores_result=True)
        return self.xp.cumsum(totals, dtype=INDEX)

    def select(self, kernel: Kernel, count: int, *arguments: Any) -> Array:
        offsets = self.scan(kernel, count, *arguments)
        return store_indices(self, offsets, self.read_scalars(offsets[-1:])[0])

    def compute_min_max(self, arrays: list[Array]) -> list[tuple[Any, Any]]:
        if not arrays:
            return []
        keys = self.zeros(2 * len(arrays), np.uint64)
        for index, array in enumerate(arrays):
            stride, bits = -(-len(array) // MIN_MAX_ROWS_PER_THREAD), array.view(f"u{array.itemsize}")
            masks = map(np.uint64, _get_key_masks(array.dtype))
            self.launch(reduce_min_max, stride, stride, len(array), bits, *masks, keys[2 * index :])
        values, ranges = self.read_scalars(keys), []
        for array, low, high in zip(arrays, values[::2], values[1::2], strict=True):
            minimum, maximum = _decode_key(low ^ MAX_KEY, array.dtype), _decode_key(high, array.dtype)
            ranges.append((nan, nan) if isnan(minimum) or isnan(maximum) else (minimum, maximum))
        return ranges

    def _launch_program(
        self, kernel: Kernel, count: int, arguments: tuple[Any, ...], stores_result: bool
    ) -> None:
        if not count:
            return
        key = kernel, get_signature(arguments), stores_result
        if (entry := self.programs.get(key)) is None:
            entry = self.programs[key] = self._build_program(*key)
        program, plan = entry
        parameters = tuple(_flatten_arguments(arguments, [np.int64(count)]))
        if self.kernel_times_s is None:
            program(plan.get_block_count(count), plan.threads, parameters)
            return
        self.synchronize()
        start = perf_counter()
        program(plan.get_block_count(count), plan.threads, parameters)
        self.synchronize()
        self.kernel_times_s[kernel.name] = self.kernel_times_s.get(kernel.name, 0) + perf_counter() - start

    def _build_program(
        self, kernel: Kernel, signature: Signature, stores_result: bool
    ) -> tuple[Program, LaunchPlan]:
        from hitmill.kernels.targets.gpu_source import generate_source, get_entry_name  # It imports CuPy.

        if not kernel.on_gpu:
            raise TypeError(f"{kernel.name} relies on the CPU's order of items")
        plan = self.plans.get(kernel.name) or LaunchPlan.create_default(self.properties)
        source = generate_source(kernel, signature, plan.launch_bounds, stores_result)
        program, occupancy = self.compile(source, get_entry_name(kernel), plan.threads)
        return program, plan.limit_to_occupancy(occupancy)
