"""A simulated CUDA device whose streams run as late as CUDA allows.

Each copy and launch is queued on its stream, and runs only when the host waits for that stream or for a
later event on it. Memory is reused as in CuPy's pool: a freed block returns at once to the stream that
allocated it. So a missing wait reads poisoned memory, and an early reuse raises ``StreamHazardError``.

This is one legal schedule among many. It finds faults; it does not prove their absence.
"""

import ctypes
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from cupy.cuda import runtime
from cupy.cuda.memory import OutOfMemoryError

POISON = 0x7B
ALLOCATION_UNIT = 512
ERROR_MEMORY_ALLOCATION = 2
STREAM_PTR_STEP = 16
"""The handles 1 and 2 name CUDA's legacy and per-thread default streams."""


class StreamHazardError(AssertionError):
    """Two accesses to the same memory are not ordered, and at least one is a write."""


def overlaps(a, b):
    return max(a.start, b.start) < min(a.stop, b.stop)


@dataclass
class Operation:
    sequence: int
    run: Callable[[], object]
    accesses: list[range]
    """The device addresses that it may read or write."""
    writes: list[range]
    """Those that it is known to write. A kernel's are unknown."""


@dataclass(eq=False)
class Block:
    memory: np.ndarray
    stream: object = None
    is_leased: bool = False
    addresses: range = field(init=False)

    def __post_init__(self):
        self.addresses = range(self.memory.ctypes.data, self.memory.ctypes.data + len(self.memory))


class Stream:
    def __init__(self, device):
        self.device, self.queue = device, deque()
        self.ptr = STREAM_PTR_STEP * len(device.streams)
        device.streams.append(self)

    def __enter__(self):
        self.device.thread.streams = [*self.device.thread.streams, self]
        return self

    def __exit__(self, *exception):
        self.device.thread.streams = self.device.thread.streams[:-1]

    def synchronize(self):
        self.device.run_until(self, next(self.device.sequence))


class Event:
    def __init__(self, device):
        self.device, self.position = device, None

    def record(self, stream=None):
        self.position = stream or self.device.get_current_stream(), next(self.device.sequence)

    def synchronize(self):
        if self.position:
            self.device.run_until(*self.position)


class ThreadState(threading.local):
    streams = ()


class SimulatedDevice:
    """The streams, memory pool and pinned memory of one GPU.

    Attributes:
        memory_limit: Beyond this many bytes, an allocation raises CuPy's ``OutOfMemoryError``.
        pinned_limit: The same for pinned memory, with ``CUDARuntimeError``.
        error: If set, every later wait raises it and no operation runs, like a sticky CUDA error.
    """

    def __init__(self, memory_limit=2**32, pinned_limit=2**32):
        self.memory_limit, self.pinned_limit, self.error = memory_limit, pinned_limit, None
        self.lock, self.sequence, self.thread = threading.RLock(), itertools.count(), ThreadState()
        self.streams, self.blocks, self.pinned_blocks = [], [], []
        self.null_stream = Stream(self)
        self.out_of_memory_count = self.peak_bytes = 0

    def get_current_stream(self):
        return self.thread.streams[-1] if self.thread.streams else self.null_stream

    def enqueue(self, run, accesses, writes=(), stream=None):
        with self.lock:
            operation = Operation(next(self.sequence), run, list(accesses), list(writes))
            (stream or self.get_current_stream()).queue.append(operation)

    def run_until(self, stream, sequence):
        """Run the operations that were queued on ``stream`` before ``sequence``."""
        with self.lock:
            while not self.error and stream.queue and stream.queue[0].sequence < sequence:
                operation = stream.queue.popleft()
                for other in self.list_pending(except_stream=stream):
                    if other.sequence < operation.sequence and (
                        any(overlaps(a, b) for a in other.writes for b in operation.accesses)
                        or any(overlaps(a, b) for a in other.accesses for b in operation.writes)
                    ):
                        self.report_hazard("a stream overtakes another stream's access to the same memory")
                operation.run()
            if self.error:
                raise self.error

    def synchronize(self):
        for stream in self.streams:
            stream.synchronize()

    def list_pending(self, except_stream=None):
        return [item for stream in self.streams if stream is not except_stream for item in stream.queue]

    def report_hazard(self, message):
        self.error = StreamHazardError(message)
        raise self.error

    def count_bytes(self, is_leased):
        return sum(len(block.memory) for block in self.blocks if block.is_leased == is_leased)

    def get_memory_info(self):
        return self.memory_limit - self.count_bytes(True) - self.count_bytes(False), self.memory_limit

    def allocate(self, size):
        """Return ``size`` bytes. They return to the current stream's pool with their last view."""
        stream, block_size = self.get_current_stream(), -(-max(size, 1) // ALLOCATION_UNIT) * ALLOCATION_UNIT
        with self.lock:
            idle = (b for b in reversed(self.blocks) if not b.is_leased and b.stream is stream)
            block = next((b for b in idle if len(b.memory) == block_size), None)
            if block is None:
                block = self._create_block(block_size, stream)
            pending = self.list_pending(except_stream=stream)
            if any(overlaps(block.addresses, used) for operation in pending for used in operation.accesses):
                self.report_hazard("the pool reuses a block that another stream has yet to access")
            block.is_leased = True
            self.peak_bytes = max(self.peak_bytes, self.count_bytes(True))
            self.enqueue(lambda: block.memory.fill(POISON), [block.addresses])
        lease = np.frombuffer(memoryview(block.memory), np.uint8, size)
        weakref.finalize(lease, setattr, block, "is_leased", False)
        return lease

    def _create_block(self, size, stream):
        if size > self.get_memory_info()[0]:
            self.free_all_blocks()
        if size > self.get_memory_info()[0]:
            self.out_of_memory_count += 1
            raise OutOfMemoryError(size, self.count_bytes(True))
        self.blocks.append(Block(np.full(size, POISON, np.uint8), stream))
        return self.blocks[-1]

    def free_all_blocks(self):
        """Like ``cudaFree``, this waits for the whole device."""
        with self.lock:
            if idle := [block for block in self.blocks if not block.is_leased]:
                self.synchronize()
                self.blocks = [block for block in self.blocks if block not in idle]

    def allocate_pinned(self, size):
        """Return a buffer that is pinned for as long as it is referenced."""
        with self.lock:
            if size + sum(len(b.memory) for b in self.pinned_blocks if b.is_leased) > self.pinned_limit:
                raise runtime.CUDARuntimeError(ERROR_MEMORY_ALLOCATION)
            self.pinned_blocks.append(block := Block(np.full(size, POISON, np.uint8), is_leased=True))
        buffer = (ctypes.c_char * size).from_address(block.addresses.start)
        weakref.finalize(buffer, setattr, block, "is_leased", False)
        return buffer

    def find_block(self, address):
        return next((block for block in self.blocks if address in block.addresses), None)

    def is_pinned(self, address):
        return any(block.is_leased and address in block.addresses for block in self.pinned_blocks)

    def start_copy(self, destination, source, size, kind, stream_ptr):
        """``cudaMemcpyAsync``. A pageable source is staged at the call; everything else is deferred."""
        assert kind == runtime.memcpyDefault
        reads, writes = (range(address, address + size) for address in (source, destination))
        for addresses in reads, writes:
            block = self.find_block(addresses.start)
            assert not block or (block.is_leased and addresses.stop <= block.addresses.stop)
        snapshot = None if self.find_block(source) else ctypes.string_at(source, size)
        is_source_pinned, is_download = self.is_pinned(source), not self.find_block(destination)
        if is_download:
            ctypes.memset(destination, POISON, size)

        def copy():
            if is_source_pinned and ctypes.string_at(source, size) != snapshot:
                self.report_hazard("the host changes a pinned buffer before its upload has ended")
            if is_download and ctypes.string_at(destination, size) != bytes([POISON]) * size:
                self.report_hazard("the host changes a buffer before its download has ended")
            ctypes.memmove(destination, snapshot or source, size)

        self.enqueue(copy, [reads, writes], [writes], self.streams[stream_ptr // STREAM_PTR_STEP])
