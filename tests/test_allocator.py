import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")

RETAIN_SCRIPT = """
import psutil
from hitmill.allocator import retain_freed_memory, trim_heap

retain_freed_memory(2**30)
before = psutil.Process().memory_info().rss
size = 40 * 2**20
b"x" * size
print(round((psutil.Process().memory_info().rss - before) / size))
trim_heap()
print(round((psutil.Process().memory_info().rss - before) / size))
"""
HOST_SCRIPT = """
import psutil, hitmill

hitmill.cluster({"x": [1], "y": [1]}, device="cpu")
before = psutil.Process().memory_info().rss
size = 16 * 2**20
blocks = [b"x" * size for _ in range(10)]
del blocks[:-1]  # In the heap, the last block would keep the others resident.
print(round((psutil.Process().memory_info().rss - before) / size))
"""


def test_freed_block_is_retained_until_heap_is_trimmed():
    assert subprocess.check_output([sys.executable, "-c", RETAIN_SCRIPT], text=True).split() == ["1", "0"]


def test_library_leaves_host_allocator_unchanged():
    assert subprocess.check_output([sys.executable, "-c", HOST_SCRIPT], text=True).split() == ["1"]
