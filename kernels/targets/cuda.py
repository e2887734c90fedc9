"""The GPU target: CuPy compiles and launches the generated source, on CUDA or HIP."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

import cupy
import numpy as np
from cupy.cuda import driver, runtime
from cupy.cuda.compiler import CompileException
from numpy.typing import DTypeLike, NDArray

from hitmill.kernels.language import Array
from hitmill.kernels.targets.base import TargetError
from hitmill.kernels.targets.buffer_pool import BufferPool
from hitmill.kernels.targets.cpu import CORE_COUNT, parallel_map
from hitmill.kernels.targets.geometry import GpuProperties, LaunchPlan
from hitmill.kernels.targets.gpu import GpuTarget, Program
from hitmill.kernels.targets.gpu_source import HIP_OPTIONS, NVRTC_OPTIONS

STAGING_BYTES = 4 << 20
STREAM_COUNT = min(CORE_COUNT, 8)
"""One thread copies only a fraction of what the bus carries."""
MAX_PINNED_BYTES = min(4 << 30, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 8)
"""Pinned memory cannot be swapped. Results beyond this limit go to ordinary memory."""
MIN_PINNED_BYTES = 1 << 16
"""A smaller array gets no pinned block of its own: the driver stages its upload faster than we can."""


@contextmanager
def translate_errors(name: str) -> Iterator[None]:
    """Turn CuPy's errors into ``MemoryError``, after which the GPU is still usable, or ``TargetError``."""
    try:
        yield
    except (runtime.CUDARuntimeError, driver.CUDADriverError, CompileException) as error:
        if "out of memory" in str(error):
            raise MemoryError(f"{name}: {error}") from error
        raise TargetError(f"{name} failed: {error}") from error


@translate_errors("the driver")
def count_gpus() -> int:
    """Return the number of GPUs that the driver finds, or raise ``TargetError``."""
    return int(runtime.getDeviceCount())


@translate_errors("the driver")
def read_gpu_properties(device_index: int) -> GpuProperties:
    """Return the properties of GPU ``device_index`` from the driver, or raise ``TargetError``."""
    fields = runtime.getDeviceProperties(device_index)
    arch = (
        fields["gcnArchName"].decode().split(":")[0]
        if runtime.is_hip
        else f"sm_{fields['major']}{fields['minor']}"
    )
    names = "multiProcessorCount", "warpSize", "maxThreadsPerMultiProcessor", "maxThreadsPerBlock"
    return GpuProperties(fields["name"].decode(), arch, *(fields[name] for name in names))


def _allocate_pinned(size: int) -> Any:
    return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size, runtime.hostAllocPortable), 0)


def _is_pinned(array: NDArray[Any]) -> bool:
    return bool(runtime.pointerGetAttributes(array.ctypes.data).type == runtime.memoryTypeHost)


def _check_output(out: Array, array: Array) -> Array:
    if (out.shape, out.dtype, out.flags.c_contiguous) != (array.shape, array.dtype, True):
        raise ValueError(f"`out` must be contiguous, with shape {array.shape} and dtype {array.dtype}")
    return out


def _start_copy(destination: int, source: int, size: int, stream: Any = None) -> None:
    stream = stream or cupy.cuda.get_current_stream()
    runtime.memcpyAsync(destination, source, size, runtime.memcpyDefault, stream.ptr)


def _split_bytes(host_array: NDArray[Any], device_array: Array) -> list[tuple[NDArray[np.uint8], int]]:
    """Return the chunks of ``host_array`` that fit a staging buffer, each with its device address."""
    host_bytes, address = host_array.view(np.uint8), device_array.data.ptr
    offsets = range(0, len(host_bytes), STAGING_BYTES)
    return [(host_bytes[offset : offset + STAGING_BYTES], address + offset) for offset in offsets]


def _allocate_staging() -> NDArray[np.uint8]:
    try:
        return np.frombuffer(_allocate_pinned(STAGING_BYTES), np.uint8, STAGING_BYTES)
    except runtime.CUDARuntimeError:  # Without pinned memory the copies are synchronous, but right.
        return np.empty(STAGING_BYTES, np.uint8)


_pinned_pool = BufferPool(_allocate_pinned, MAX_PINNED_BYTES, MAX_PINNED_BYTES)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stream: Any = None
        self.is_mapped = False
        """Whether the thread is inside ``map_streams``."""
        self.in_flight: list[NDArray[Any]] = []
        """The host arrays of asynchronous copies. The pool must not reuse them before a synchronisation."""
        self.receive_buffer = np.empty(0, np.uint8)
        """Pinned memory for downloads to ordinary memory, of which ``received_bytes`` are in use."""
        self.received_bytes = 0
        self.pending_copies: list[tuple[NDArray[np.uint8], int]] = []
        """The destination of each such download, and its offset in ``receive_buffer``."""


class CudaTarget(GpuTarget):
    """Runs kernels on the GPU ``device_index``, on the calling thread's current stream."""

    xp = cupy

    def __init__(self, device_index: int, properties: GpuProperties, plans: Mapping[str, LaunchPlan]) -> None:
        super().__init__(properties, plans)
        self.device_index = device_index
        self.name = f"gpu:{device_index} ({properties.name})"
        self._thread = _ThreadState()
        self._staging_lock = threading.Lock()
        self._staging: deque[tuple[NDArray[np.uint8], Any]] = deque()
        """Pinned buffers, least recently used first, each with the event that ends its latest upload."""

    @contextmanager
    def activate(self) -> Iterator[None]:
        with translate_errors(self.name), cupy.cuda.Device(self.device_index):
            yield

    def compile(self, source: str, entry_name: str, threads: int) -> tuple[Program, int]:
        # CuPy caches the binary on disk, by a hash of the source, the options and the architecture.
        function = cupy.RawKernel(source, entry_name, HIP_OPTIONS if runtime.is_hip else NVRTC_OPTIONS).kernel
        occupancy = driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, threads, 0)
        return lambda blocks, threads, parameters: function((blocks,), (threads,), parameters), occupancy

    def get_toolchain_versions(self) -> tuple[Any, ...]:
        return cupy.__version__, runtime.driverGetVersion(), cupy.cuda.nvrtc.getVersion()

    def get_uuid(self) -> str:
        """Return the GPU's name for CUDA_VISIBLE_DEVICES, or on HIP its PCI bus id."""
        if runtime.is_hip:
            return str(runtime.deviceGetPCIBusId(self.device_index))
        # Some CuPy versions read the 16 bytes as a C string, so they may be truncated or overlong.
        raw = runtime.getDeviceProperties(self.device_index)["uuid"]
        return f"GPU-{UUID(bytes=raw[:16].ljust(16, bytes(1)))}"

    def get_memory_bytes(self) -> tuple[int, int]:
        """The idle blocks of CuPy's pool count as free."""
        free, total = runtime.memGetInfo()
        return free + cupy.get_default_memory_pool().free_bytes(), total

    def release_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
        state = self._thread
        for out, offset in state.pending_copies:
            out[:] = state.receive_buffer[offset : offset + len(out)]
        state.in_flight.clear()
        state.pending_copies, state.received_bytes = [], 0

    def map_streams[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The uploads, kernels and downloads of different items overlap. All have ended on return."""
        items = list(items)
        if len(items) < 2 or self._thread.is_mapped:
            return [function(item) for item in items]
        self.synchronize()

        def call_on_stream(item: T) -> R:
            state = self._thread
            with self.activate():
                state.stream = state.stream or cupy.cuda.Stream(non_blocking=True)
                with state.stream:
                    state.is_mapped = True
                    try:
                        return function(item)
                    finally:
                        state.is_mapped = False
                        self.synchronize()

        return parallel_map(call_on_stream, items, STREAM_COUNT)

    def allocate_host(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        if count * np.dtype(dtype).itemsize >= MIN_PINNED_BYTES:
            with suppress(runtime.CUDARuntimeError):  # The system can refuse to pin more memory.
                return _pinned_pool.allocate(count, dtype)
        return np.empty(count, dtype)

    def upload(self, array: Array, out: Array | None = None) -> Array:
        is_on_host = isinstance(array, np.ndarray)
        if out is None and not is_on_host:
            return array if array.device.id == self.device_index else array.copy()
        out = cupy.empty(len(array), array.dtype) if out is None else _check_output(out, array)
        if is_on_host:
            self._upload_arrays([(array, out)])
        else:
            cupy.copyto(out, array)
        return out

    def upload_columns(self, columns: Mapping[str, Array]) -> dict[str, Array]:
        host_columns = {name: column for name, column in columns.items() if isinstance(column, np.ndarray)}
        outputs = {name: cupy.empty(len(column), column.dtype) for name, column in host_columns.items()}
        self._upload_arrays(zip(host_columns.values(), outputs.values(), strict=True))
        return {name: outputs[name] if name in outputs else self.upload(columns[name]) for name in columns}

    def start_download(self, array: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        out = self.allocate_host(len(array), array.dtype) if out is None else _check_output(out, array)
        array, state = cupy.ascontiguousarray(array), self._thread
        if out.nbytes >= MIN_PINNED_BYTES and _is_pinned(out):
            state.in_flight.append(out)
            _start_copy(out.ctypes.data, array.data.ptr, out.nbytes)
            return out
        # A copy to ordinary memory would block, so ``synchronize`` makes it from a pinned buffer.
        for chunk, address in _split_bytes(out, array):
            if not len(state.receive_buffer):
                state.receive_buffer = _allocate_staging()
            if state.received_bytes + len(chunk) > STAGING_BYTES:
                self.synchronize()
            _start_copy(state.receive_buffer.ctypes.data + state.received_bytes, address, len(chunk))
            state.pending_copies.append((chunk, state.received_bytes))
            state.received_bytes += len(chunk)
        return out

    def _upload_arrays(self, pairs: Iterable[tuple[NDArray[Any], Array]]) -> None:
        """Queue the copy of each host array to its device array on the current stream."""
        chunks, stream = [], cupy.cuda.get_current_stream()
        for array, out in pairs:
            source = np.ascontiguousarray(array)
            if source.nbytes >= MIN_PINNED_BYTES and not _is_pinned(source):
                chunks += _split_bytes(source, out)
            elif source.nbytes:
                self._thread.in_flight.append(source)
                _start_copy(out.data.ptr, source.ctypes.data, source.nbytes)
        if not chunks:
            return
        # On another thread, the handle of the per-thread default stream would name another stream.
        is_serial = stream.ptr == runtime.streamPerThread or sum(len(c) for c, _ in chunks) <= STAGING_BYTES
        # One batch at a time has all threads and the whole bus. Batches that shared them would all arrive
        # late and together, and no kernel or download would overlap their uploads.
        with self._staging_lock:
            parallel_map(
                lambda chunk: self._stage_chunk(*chunk, stream), chunks, 1 if is_serial else STREAM_COUNT
            )

    def _stage_chunk(self, chunk: NDArray[np.uint8], address: int, stream: Any) -> None:
        """Double buffering: each thread fills one pinned buffer while the device reads another."""
        with cupy.cuda.Device(self.device_index):
            if len(self._staging) > STREAM_COUNT:  # So one remains for each thread that passes this test.
                buffer, event = self._staging.popleft()
                event.synchronize()
            else:
                buffer, event = _allocate_staging(), cupy.cuda.Event(disable_timing=True)
            buffer[: len(chunk)] = chunk
            _start_copy(address, buffer.ctypes.data, len(chunk), stream)
            event.record(stream)
            self._staging.append((buffer, event))
