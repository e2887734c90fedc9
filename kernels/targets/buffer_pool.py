"""A bounded pool of host buffers."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

SIZE_CLASS_BITS = 3
"""A block size keeps this many leading bits, so a block is at most a quarter larger than its array."""


class BufferPool:
    """Reuses the memory of an array once the array and all views of it are unreachable.

    The pool takes no lock: a finalizer can run on any thread at any time, also inside
    ``allocate``, and a forked child must not inherit a held lock. Each step is one atomic container
    operation, so concurrent callers can pass a limit by one block each.

    Args:
        allocate_block: Returns a writable buffer of the given size, which is freed when it is dropped.
        max_idle_bytes: Beyond this, the least recently used idle blocks are freed.
        max_total_bytes: The limit on idle and leased blocks together.
    """

    def __init__(
        self, allocate_block: Callable[[int], Any], max_idle_bytes: int, max_total_bytes: int | None = None
    ) -> None:
        self._allocate_block = allocate_block
        self._max_idle_bytes, self._max_total_bytes = max_idle_bytes, max_total_bytes
        self._sizes: dict[int, int] = {}
        """The size of each block, by its id."""
        self._total_bytes = 0
        self._leases: dict[int, tuple[Any, int, Any]] = {}
        """The weak reference to each array in use, and its block with the size, by the reference's id."""
        self._idle: defaultdict[int, list[tuple[float, Any]]] = defaultdict(list)
        """For each size, a stack of blocks with their release times."""

    def allocate(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """Return ``count > 0`` uninitialised elements, in ordinary memory beyond ``max_total_bytes``."""
        size = count * np.dtype(dtype).itemsize
        shift = max(size.bit_length() - SIZE_CLASS_BITS, 0)
        size = -(-size >> shift) << shift
        try:
            block = self._idle[size].pop()[1]
        except IndexError:
            if (block := self._create_block(size)) is None:
                return np.empty(count, dtype)
        array = np.frombuffer(block, dtype, count)  # Every view of it keeps this array as its base.
        lease = weakref.ref(array, self._release_block)  # ``weakref.finalize`` takes four times as long.
        self._leases[id(lease)] = lease, size, block
        return array

    def clear(self) -> None:
        """Free all idle blocks."""
        self._trim_idle(0)

    def _create_block(self, size: int) -> Any:
        if self._max_total_bytes is not None and self._total_bytes + size > self._max_total_bytes:
            leased_bytes = self._total_bytes - self._get_idle_bytes()
            if leased_bytes + size > self._max_total_bytes:
                return None
            self._trim_idle(self._max_total_bytes - leased_bytes - size)
        block = self._allocate_block(size)
        self._sizes[id(block)] = size
        self._total_bytes = sum(self._sizes.values())
        return block

    def _release_block(self, lease: Any) -> None:
        _, size, block = self._leases.pop(id(lease))
        self._idle[size].append((monotonic(), block))
        if self._total_bytes > self._max_idle_bytes:
            self._trim_idle(self._max_idle_bytes)

    def _get_idle_bytes(self) -> int:
        return sum([size * len(stack) for size, stack in self._idle.copy().items()])

    def _trim_idle(self, max_bytes: int) -> None:
        if (excess_bytes := self._get_idle_bytes() - max_bytes) <= 0:
            return
        stacks = self._idle.copy()
        for _, size in sorted((time, size) for size, stack in stacks.items() for time, _ in stack.copy()):
            with suppress(IndexError):  # Another thread has taken the block.
                block = stacks[size].pop(0)[1]  # It must outlive its entry, as a new block can get its id.
                del self._sizes[id(block)]
                excess_bytes -= size
            if excess_bytes <= 0:
                break
        self._total_bytes = sum(self._sizes.values())
