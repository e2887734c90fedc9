"""What a GPU call costs, counted without a GPU: the generated source runs on host threads.

Launches, reads and waits are per batch. Launches include CuPy's own operations. A read fetches scalars that
decide the next step; waits are all synchronisations, so they include the reads and the downloads. Bytes,
probes of the neighbour index and the host's CPU time are per hit.

The host's time comes from a replay, in which each operation of the device returns its recorded result. It
includes reading a file and staging the input, but not the driver.
"""

import argparse
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from time import thread_time
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakValueDictionary

import numpy as np

import hitmill
from benchmarks.gpu_workloads import Workload, generate_workloads
from benchmarks.timing import print_table
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.kernels.targets.cuda import STAGING_BYTES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.device_array import DeviceArray, execution, statistics
from support.host_target import HostTarget

REPLAY_COUNT = 5
BATCH_KERNELS = ("hitmill_write_cluster", "hitmill_compute_cluster_columns")
"""Each batch launches exactly one of these."""


class Budget(NamedTuple):
    """The costs of one workload."""

    batches: int
    launches: float
    reads: float
    waits: float
    bytes_up: float
    bytes_down: float
    probes: float


class StagingTarget(HostTarget):
    """Also makes the host copy with which ``CudaTarget`` stages an array that is not pinned."""

    def __init__(self) -> None:
        super().__init__()
        self._staging = np.ones(STAGING_BYTES, np.uint8)
        self._pinned: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()

    def allocate_host(self, count: int, dtype: Any) -> np.ndarray:
        array = CpuTarget().allocate_host(count, dtype)  # Pooled, as pinned memory is.
        self._pinned[id(array)] = array
        return array

    def upload(self, array: Any, out: Any = None) -> Any:
        if isinstance(array, np.ndarray) and not {id(array), id(array.base)} & set(self._pinned):
            source = np.ascontiguousarray(array).view(np.uint8)
            for offset in range(0, len(source), STAGING_BYTES):
                chunk = source[offset : offset + STAGING_BYTES]
                self._staging[: len(chunk)] = chunk
        return super().upload(array, out)


def measure_budget(target: HostTarget, workload: Workload) -> Budget:
    """Cluster ``workload`` once on ``target``, and return the counts."""
    statistics.clear()
    hit_count = hitmill.cluster(workload.hits, device=target, **workload.settings).counters.hits_in
    batch_count = sum(statistics[name] for name in BATCH_KERNELS)
    return Budget(
        batch_count,
        *(statistics[name] / batch_count for name in ("launches", "reads", "waits")),
        *(statistics[name] / hit_count for name in ("bytes_up", "bytes_down", "probes")),
    )


def _drop_contents(result: Any) -> Any:
    """Replace device arrays with untouched memory. The host can read only their types and shapes."""
    if isinstance(result, tuple):
        return tuple(map(_drop_contents, result))
    return DeviceArray(np.empty_like(result.memory)) if isinstance(result, DeviceArray) else deepcopy(result)


def measure_workload(target: HostTarget, workload: Workload) -> list[Any]:
    """Return the name of ``workload``, its counts, and the host's CPU time per hit in ns."""
    results, times_ns = [], []

    def record_result(function: Callable[[], Any]) -> Any:
        results.append(_drop_contents(result := function()))
        return result

    with patch.object(execution, "run", record_result):
        budget = measure_budget(target, workload)
    for _ in range(REPLAY_COUNT):
        remaining = iter(list(map(_drop_contents, results)))
        with patch.object(execution, "run", lambda _, remaining=remaining: next(remaining)):
            start = thread_time()
            result = hitmill.cluster(workload.hits, device=target, **workload.settings)
            times_ns.append((thread_time() - start) / result.counters.hits_in * 1e9)
        assert not list(remaining), "the replay has left the recorded sequence"
    return [workload.name, *budget, min(times_ns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hits", type=int, default=10_000_000, help="the row count of each workload")
    header = ["Workload", *(name.replace("_", " ").capitalize() for name in Budget._fields), "Host ns"]
    workloads = generate_workloads(parser.parse_args().hits)
    print_table(header, map(partial(measure_workload, StagingTarget()), workloads))


if __name__ == "__main__":
    main()
