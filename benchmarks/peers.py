"""The pixel workloads, and the other clusterers that run beside hitmill."""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.timing import measure_interleaved_s
from hitmill.simulate.pixels import generate

EVENTS = {"cms_pu50": 30, "dense": 3, "telescope": 50000, "shapes": 150}
COLUMNS = ("event", "module", "x", "y", "adc")
ACTS = Path(os.environ.get("ACTS_PREFIX") or Path(__file__).parents[1] / ".tools" / "acts")


def _pack_keys(hits: pa.Table) -> np.ndarray:
    event, module, x, y = (hits[name].to_numpy().astype(np.int64) for name in COLUMNS[:4])
    return event << 32 | module << 20 | x << 10 | y


@cache
def simulate_pixels(name: str, seed: int = 1) -> pa.Table:
    """Return a simulated workload without its repeated pixels, which ACTS refuses."""
    hits = generate(name, seed, EVENTS[name])
    return hits.take(np.sort(np.unique(_pack_keys(hits), return_index=True)[1])).combine_chunks()


@cache
def _load_acts() -> ctypes.CDLL | None:
    if not (ACTS / "include" / "Acts").exists():
        if not shutil.which("micromamba"):
            print("ACTS is left out: install micromamba, or set ACTS_PREFIX", file=sys.stderr)
            return None
        create = ["micromamba", "create", "-qy", "-p", ACTS, "-c", "conda-forge", "--no-deps"]
        subprocess.run([*create, "acts-core", "libboost-headers"], check=True)
    source, library = (
        Path(__file__).with_name("acts_driver.cpp"),
        Path(__file__).with_name("__pycache__") / "acts.so",
    )
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        library.parent.mkdir(exist_ok=True)
        flags = [
            "-std=c++20",
            "-O3",
            "-march=native",
            "-DNDEBUG",
            "-shared",
            "-fPIC",
            f"-I{ACTS / 'include'}",
        ]
        subprocess.run(["g++", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def count_acts_clusters(hits: pa.Table) -> int | None:
    """Return the number of clusters that ACTS finds, or None if ACTS is unavailable."""
    if not (library := _load_acts()):
        return None
    arrays = [hits[name].to_numpy() for name in COLUMNS] + [np.zeros(1, np.int64)]
    return int(library.cluster(ctypes.c_int64(len(hits)), *(ctypes.c_void_p(a.ctypes.data) for a in arrays)))


def measure_ns_beside_acts(
    calls: list[tuple[Callable[[], object], int]], rounds: int = 12, name: str = "cms_pu50"
) -> list[float | None]:
    """Return each call's time per row, then that of ACTS per hit of the workload ``name``."""
    hits = simulate_pixels(name)
    functions, rows = zip(
        *calls, (_load_acts() and partial(count_acts_clusters, hits), len(hits)), strict=True
    )
    times_s = measure_interleaved_s(functions, rounds, 3)
    return [time_s and time_s / count * 1e9 for time_s, count in zip(times_s, rows, strict=True)]


def count_scipy_clusters(hits: pa.Table) -> int:
    """The baseline that needs only pip: a sort, a search and SciPy's components. Labels only."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    keys = np.sort(_pack_keys(hits))
    rows, padded = np.arange(len(keys)), np.append(keys, [np.iinfo(np.int64).max] * 3)
    next_column = np.searchsorted(keys, keys + 1023)  # The next x holds up to three neighbours, from here on.
    pairs = [(rows + 1, padded[rows + 1] == keys + 1)]
    pairs += [(next_column + k, padded[next_column + k] <= keys + 1025) for k in range(3)]
    edges = (
        np.concatenate([rows[is_neighbour] for _, is_neighbour in pairs]),
        np.concatenate([neighbours[is_neighbour] for neighbours, is_neighbour in pairs]),
    )
    graph = coo_array((np.ones(len(edges[0]), np.int8), edges), (len(keys), len(keys)))
    return int(connected_components(graph, directed=False)[0])
