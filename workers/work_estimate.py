"""Estimates a job's work from its files' metadata and its settings, and the worker's memory limits."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from hitmill.readers import estimate_row_count
from hitmill.schemas.deployment import Deployment
from hitmill.schemas.errors import InputError
from hitmill.schemas.settings import parse_settings
from hitmill.store.records import JobSpec

MAX_SMALL_WORK = 1_000_000
"""The most work that a job on the small queue may have, in hits at the default settings."""
MIN_COSTLY_ROWS = 1000
"""Fewer hits are small work at any settings."""
MEMORY_BYTES_PER_HIT = 128
MIN_BATCH_HITS = 5_000_000
"""More than two batches of any device."""
CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def estimate_rows(spec: JobSpec, arguments: Mapping[str, Any]) -> int:
    """Return the approximate number of rows in the job's inputs, given its loaded ``arguments``."""
    if spec.kind == "cluster":
        return estimate_row_count(arguments["hits"], spec.library_settings)
    return sum(estimate_row_count(arguments[field], {}) for field in ("segments", "links"))


def is_large_work(spec: JobSpec, row_count: int) -> bool:
    """Return whether a job with about ``row_count`` rows belongs on the large queue."""
    relative_cost = 1.0
    if spec.kind == "cluster" and row_count > MIN_COSTLY_ROWS:
        with suppress(InputError):  # The file can select another detector. The timeout then covers the cost.
            relative_cost = parse_settings(spec.library_settings).relative_cost
    return row_count * relative_cost > MAX_SMALL_WORK


def get_max_batch_hits(deployment: Deployment) -> int:
    """Return the number of hits that this worker may hold in memory at once."""
    return deployment.max_batch_hits or max(_get_memory_limit() // MEMORY_BYTES_PER_HIT, MIN_BATCH_HITS)


def get_max_input_bytes(deployment: Deployment) -> int:
    """Return the size of the largest file that this worker loads into memory from Redis or S3."""
    return get_max_batch_hits(deployment) * MEMORY_BYTES_PER_HIT // 8


@cache
def _get_memory_limit() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in CGROUP_MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
