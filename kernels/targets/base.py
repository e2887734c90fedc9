"""The interface of a device that runs kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hitmill.kernels.language import Array, Kernel

INDEX = np.int32
"""The type of a row index. Half the width of int64 is half the memory traffic of every stage."""
MAX_ROWS = 2**31 - 2
TILES_PER_SWEEP = 8


class TargetError(RuntimeError):
    """A GPU is absent, or has failed in a way that this process cannot recover from."""


class Target(ABC):
    """A CPU or a GPU. Stages are ordinary Python that allocates arrays and launches kernels through this."""

    name: str
    xp: Any
    """The array library, NumPy or CuPy."""
    on_gpu: bool
    tile_rows: int
    """The number of rows that pass through all stages together."""
    threads = 1
    """The number of concurrent calls in ``map``."""

    @abstractmethod
    def launch(self, kernel: Kernel, count: int, *arguments: Any) -> None:
        """Run ``kernel(i, *arguments)`` for each ``i < count``: in order on a CPU, in parallel on a GPU."""

    @abstractmethod
    def scan(self, kernel: Kernel, count: int, *arguments: Any) -> Array:
        """Compute the exclusive prefix sum of the flags or counts that ``kernel`` returns.

        Returns:
            ``count + 1`` entries. Entry ``i`` is the index of item ``i`` in a compaction, and the last entry
            is the total.
        """

    @abstractmethod
    def select(self, kernel: Kernel, count: int, *arguments: Any) -> Array:
        """Return the ascending indices for which ``kernel`` returns true. This synchronises the device."""

    @abstractmethod
    def compute_min_max(self, arrays: list[Array]) -> list[tuple[Any, Any]]:
        """Return each non-empty array's minimum and maximum, or two NaNs if it has one. Synchronises once."""

    def sort(self, keys: Array) -> None:
        """Sort unsigned 64-bit keys in place."""
        keys.sort()

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return ``function`` of each item. The calls may overlap, so their writes must be disjoint."""
        return [function(item) for item in items]

    def map_streams[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Like ``map``, for whole batches. On a GPU each call has its own thread and stream."""
        return self.map(function, items)

    def get_tile_length(self, count: int, max_length: int) -> int:
        """Return a tile length up to ``max_length`` that divides ``count`` rows evenly among the threads."""
        round_count = -(-count // (max_length * self.threads)) or 1
        return max(-(-count // (round_count * self.threads)), max_length // 4)

    def split_into_sweeps(self, count: int) -> list[slice]:
        """Split ``count`` rows for a pass so cheap that Python would dominate a call for each tile."""
        length = self.get_tile_length(count, TILES_PER_SWEEP * self.tile_rows)
        return [slice(start, min(start + length, count)) for start in range(0, count, length)]

    def activate(self) -> AbstractContextManager[None]:
        """Return the context for all use of the target. It makes a GPU current and translates its errors."""
        return nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the calling thread's launches and copies."""

    @abstractmethod
    def release_memory(self) -> None:
        """Free the idle memory of the target's pool."""

    def empty(self, count: int, dtype: DTypeLike) -> Array:
        """Return an uninitialised array on the target."""
        return self.xp.empty(count, dtype)

    def zeros(self, count: int, dtype: DTypeLike) -> Array:
        """Return a zeroed array on the target."""
        return self.xp.zeros(count, dtype)

    def full(self, count: int, value: Any, dtype: DTypeLike) -> Array:
        """Return an array on the target with ``value`` in every element."""
        array = self.empty(count, dtype)
        array.fill(value)
        return array

    def empty_columns(self, count: int, dtypes: Mapping[str, DTypeLike]) -> dict[str, Array]:
        """Return the uninitialised columns of a table with ``count`` rows."""
        return {name: self.empty(count, dtype) for name, dtype in dtypes.items()}

    def allocate_host(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """Return an uninitialised host array. For a GPU it is pinned, so a transfer needs no host copy."""
        return np.empty(count, dtype)

    def upload(self, array: Array, out: Array | None = None) -> Array:
        """Return a host or GPU ``array`` in the target's memory: in ``out``, else possibly the array itself.

        A pinned ``array`` is copied asynchronously, and must not change before the next synchronisation.
        """
        return self.start_download(array if isinstance(array, np.ndarray) else array.get(), out)

    def upload_columns(self, columns: Mapping[str, Array]) -> dict[str, Array]:
        """Like ``upload`` for each column. A GPU transfers them together, ahead of any later call's."""
        return {name: self.upload(column) for name, column in columns.items()}

    def start_download(self, array: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Like ``download``, but the result is valid only after the calling thread's next ``synchronize``."""
        if out is None:
            return np.asarray(array)
        out[:] = array
        return out

    def download(self, array: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return ``array`` on the host: in ``out`` if that is given, else possibly the array itself."""
        out = self.start_download(array, out)
        self.synchronize()
        return out

    def download_columns(self, columns: Mapping[str, Array]) -> dict[str, NDArray[Any]]:
        """Return ``columns`` on the host. This synchronises the device once."""
        host_columns = {name: self.start_download(column) for name, column in columns.items()}
        self.synchronize()
        return host_columns

    def read_scalars(self, *arrays: Array) -> list[Any]:
        """Return all elements of some small ``arrays`` as one list of Python numbers. Synchronises once."""
        host_arrays = [self.start_download(array) for array in arrays]
        self.synchronize()
        return [value for array in host_arrays for value in array.tolist()]
