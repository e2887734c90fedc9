import mmap

import numpy as np
import pyarrow as pa

from hitmill.kernels.targets.buffer_pool import BufferPool
from hitmill.kernels.targets.cpu import parallel_map


def create_pool(max_idle_bytes, max_total_bytes=None):
    """Return a pool, and the list of the block sizes that it has allocated."""
    sizes = []
    return BufferPool(
        lambda size: sizes.append(size) or mmap.mmap(-1, size), max_idle_bytes, max_total_bytes
    ), sizes


def test_block_is_reused_only_after_its_last_view_is_dropped():
    pool, sizes = create_pool(2**20)
    view = pa.py_buffer(pool.allocate(1000, np.int32)[10:].view(np.uint8))
    other = pool.allocate(1000, np.int32)
    assert sizes == [4096, 4096]
    address = view.address - 40
    del view
    assert pool.allocate(1010, np.float32).ctypes.data == address != other.ctypes.data
    assert sizes == [4096, 4096]


def test_idle_blocks_are_limited():
    pool, sizes = create_pool(2 * 4096)
    for _ in range(2):
        arrays = [pool.allocate(4096, np.uint8) for _ in range(5)]
        arrays.clear()
    assert len(sizes) == 5 + 3


def test_total_limit_evicts_idle_blocks_then_falls_back_to_ordinary_memory():
    pool, sizes = create_pool(8192, 8192)
    pool.allocate(4096, np.uint8)
    pooled, ordinary = pool.allocate(8192, np.uint8), pool.allocate(4096, np.uint8)
    assert (pooled.flags.owndata, ordinary.flags.owndata, sizes) == (False, True, [4096, 8192])


def test_concurrent_arrays_never_share_a_block():
    pool, _ = create_pool(3 * 4096)

    def fill_and_check(value):
        array = pool.allocate(1024 * (1 + value % 2), np.int32)
        array[:] = value
        return all((array == value).all() for _ in range(3))

    assert all(parallel_map(fill_and_check, range(3000), 4))
