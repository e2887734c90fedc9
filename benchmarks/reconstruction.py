"""Clusters of clusters on one thread: beside SciPy's k-d tree, with a large reach, and beside rustpix.

    python -m benchmarks.reconstruction [--hits 100000000]

The peers come from ``pip install scipy rustpix``. A peer that is not installed is skipped.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa

import hitmill
from benchmarks.timepix3 import REAL_DIRECTORY, create_rustpix_peer, parse_hit_count, write_run
from benchmarks.timing import measure_added_bytes, measure_best_s, measure_interleaved_s, print_table

PHOTONS = {"weighting": "none", "min_size": 2, "max_size": 64, "time_walk": {"a": 778, "b": 4, "c": -9}}
NEUTRONS = {"radius": 10, "time_window": 10000, "weighting": "none"}
ONE_THREAD = {"device": "cpu", "threads": 1}
MAX_SCIPY_PHOTONS = 500_000
DENSE_HIT_COUNT = 100_000


def count_neutrons_with_scipy(photons: pa.Table) -> int:
    """Find the pairs within a box of the radius and the window, and keep those within the radius."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    x, y, time = (photons[name].to_numpy() for name in ("x", "y", "time"))
    radius, window = NEUTRONS["radius"], NEUTRONS["time_window"]
    tree = KDTree(np.column_stack([x, y, time * (radius / window)]))
    a, b = tree.query_pairs(radius * (1 + 1e-6), np.inf, output_type="ndarray").T
    is_linked = (x[a] - x[b]) ** 2 + (y[a] - y[b]) ** 2 <= radius**2 * (1 + 1e-9)
    is_linked &= abs(time[a] - time[b]) <= window
    links = coo_array((np.ones(is_linked.sum(), bool), (a[is_linked], b[is_linked])), shape=(len(x), len(x)))
    return connected_components(links, directed=False)[0]


def compare_with_scipy(path: Path) -> list[object]:
    photons = hitmill.cluster(path, labels=False, **PHOTONS).clusters[:MAX_SCIPY_PHOTONS]
    photons = photons.select(["x", "y", "time"]).combine_chunks()
    cluster = partial(hitmill.cluster, photons, **ONE_THREAD, **NEUTRONS)
    peer = partial(count_neutrons_with_scipy, photons) if find_spec("scipy") else None
    times_s = measure_interleaved_s([cluster, peer], rounds=1_000_000 // len(photons), repeats=2)
    own_ns, peer_ns = (time_s and 1e9 * time_s / len(photons) for time_s in times_s)
    counts = [cluster().counters.clusters, peer and peer()]
    return [path.name, len(photons), own_ns, peer_ns, peer and peer_ns / own_ns, *counts]


def measure_large_reaches() -> Iterator[list[object]]:
    rng = np.random.default_rng(1)
    for side in 316, 3000:
        x, y = np.divmod(rng.choice(side**2, min(DENSE_HIT_COUNT, side**2), replace=False), side)
        hits = {"x": x.astype(np.uint16), "y": y.astype(np.uint16)}
        for reach in 4, 10, 100, 1000:
            square = {"reach_x": reach, "reach_y": reach}
            times_s = (
                measure_best_s(partial(hitmill.cluster, hits, **ONE_THREAD, **settings), 3)
                for settings in (square, square | {"connectivity": 4}, {"radius": reach})
            )
            yield [f"{len(x):,} on {side} x {side}", reach, *(1e3 * time_s for time_s in times_s)]


def compare_with_rustpix(path: Path, directory: Path) -> list[object]:
    settings = ONE_THREAD | PHOTONS | {"stages": [NEUTRONS]}
    to_memory = partial(hitmill.cluster, path, labels=False, **settings)
    to_file = partial(hitmill.cluster_file, path, directory / "neutrons.arrow", **settings)
    hit_count = to_file().counters.hits_in
    streamed_bytes = measure_added_bytes(to_file)
    rounds = int(np.clip(2e7 // hit_count, 1, 20))
    times_s = measure_interleaved_s([to_memory, to_file, create_rustpix_peer(path)], rounds)
    rate, file_rate, peer_rate = (time_s and hit_count / time_s / 1e6 for time_s in times_s)
    ratio = peer_rate and rate / peer_rate
    return [path.name, hit_count, rate, file_rate, peer_rate, ratio, streamed_bytes and streamed_bytes / 1e6]


def main() -> None:
    hit_count = parse_hit_count(__doc__)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        runs = [
            REAL_DIRECTORY / "lanl_neutron_part1.tpx3",
            write_run(directory / "simulated.tpx3", hit_count),
        ]
        runs = [path for path in runs if path.exists()]
        times = ["hitmill, ns/photon", "SciPy, ns/photon", "SciPy / hitmill"]
        print_table(["Photons of", "Photons", *times, "Neutrons", "Of SciPy"], map(compare_with_scipy, runs))
        rates = [f"{name}, M hits/s" for name in ("Both stages", "To a file", "rustpix's one stage")]
        print_table(
            ["Raw file", "Hits", *rates, "Both stages / rustpix", "Memory to a file, MB"],
            (compare_with_rustpix(path, directory) for path in runs),
        )
    print_table(["Hits", "Reach", "Square, ms", "Cross, ms", "Radius, ms"], measure_large_reaches())


if __name__ == "__main__":
    main()
