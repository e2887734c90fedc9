"""Raw Timepix3 files beside rustpix, and test-beam tables beside pixel-clusterizer.

    python -m benchmarks.timepix3 [--hits 100000000]

With more than 10**7 hits, the tables are left out. Above twice that, rustpix is timed once and hitmill twice.
The peers come from ``pip install rustpix pixel-clusterizer``. A peer that is not installed is skipped.
"""

import argparse
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from time import perf_counter

import h5py
import hdf5plugin  # noqa: F401  The test-beam files are compressed with Blosc.
import numpy as np

import hitmill
from benchmarks.peers import simulate_pixels
from benchmarks.timing import measure_interleaved_s, print_table
from hitmill.simulate.timepix3 import SLICE_HITS, encode_slice, generate_slices

REAL_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "real"
DISTINCT_HITS = 10**7
TEST_BEAM_CHARGES = {"mimosa26_testbeam.h5": "charge", "pybar_fei4_triggered.h5": "tot"}
TEST_BEAM_ROW = [("event_number", "i8"), ("frame", "u2"), ("column", "u2"), ("row", "u2"), ("charge", "u2")]

Peer = Callable[[], int] | None
"""Clusters the input, and returns the cluster count."""


def write_run(path: Path, hit_count: int) -> Path:
    """Write a simulated run. After ``DISTINCT_HITS`` hits it repeats them, which is five times as fast."""
    slices = cycle(generate_slices(1, min(hit_count, DISTINCT_HITS)))
    with path.open("wb") as file:
        for index, first in enumerate(range(0, hit_count, SLICE_HITS)):
            file.write(encode_slice(index, *(column[: hit_count - first] for column in next(slices))).data)
    return path


def create_rustpix_peer(path: Path) -> Peer:
    if not find_spec("rustpix"):
        return None
    os.environ["RAYON_NUM_THREADS"] = "1"
    import rustpix

    config = rustpix.ClusteringConfig(radius=1.5, temporal_window_ns=200.0, min_cluster_size=1)
    return lambda: rustpix.cluster_hits(rustpix.read_tpx3_hits(str(path)), config, algorithm="abs").len()


def create_clusterizer_peer(hits: np.ndarray) -> Peer:
    if not find_spec("pixel_clusterizer"):
        return None
    from pixel_clusterizer.clusterizer import HitClusterizer

    logging.disable(logging.WARNING)  # It warns each time that it sees the same events again.
    peer = HitClusterizer(hit_dtype=hits.dtype, ignore_same_hits=False)
    return lambda: len(peer.cluster_hits(hits)[1])


def make_beam_records(
    event: np.ndarray, column: np.ndarray, row: np.ndarray, charge: np.ndarray
) -> np.ndarray:
    """Return the record array that pixel-clusterizer takes. Both tools get this same array."""
    hits = np.zeros(len(event), TEST_BEAM_ROW)
    hits["event_number"], hits["column"], hits["row"], hits["charge"] = event, column, row, charge
    return hits


def iterate_beam_tables() -> Iterator[tuple[str, np.ndarray]]:
    for name, charge in TEST_BEAM_CHARGES.items():
        if (REAL_DIRECTORY / name).exists():
            with h5py.File(REAL_DIRECTORY / name) as file:
                table = file["Hits"][:]
            yield (
                name,
                make_beam_records(*(table[field] for field in ("event_number", "column", "row", charge))),
            )
    event, plane, x, y, adc = (
        np.asarray(simulate_pixels("telescope")[name]) for name in ("event", "module", "x", "y", "adc")
    )
    yield "simulated telescope", make_beam_records(event * (int(plane.max()) + 1) + plane, x, y, adc)


def measure_call_s[R](function: Callable[[], R]) -> tuple[float, R]:
    start = perf_counter()
    result = function()
    return perf_counter() - start, result


def compare_with_peer(name: str, hits: object, peer: Peer) -> list[object]:
    cluster = partial(hitmill.cluster, hits, device="cpu")
    counters = cluster().counters
    calls = [partial(cluster, threads=1), partial(cluster, threads=2)]
    peer_s, peer_count = measure_call_s(peer) if peer else (None, None)
    if counters.hits_in > 2 * DISTINCT_HITS:  # The peer takes so long that its first call is the only one.
        times_s = [*(min(measure_call_s(call)[0] for _ in range(2)) for call in calls), peer_s]
    else:
        rounds, repeats = np.clip([3e7 // counters.hits_in, 1e6 // counters.hits_in], 1, 30).astype(int)
        times_s = measure_interleaved_s([*calls, peer], rounds, repeats)
    one_thread_rate, two_thread_rate, peer_rate = (
        time_s and counters.hits_in / time_s / 1e6 for time_s in times_s
    )
    return [
        name,
        counters.hits_in,
        one_thread_rate,
        two_thread_rate,
        two_thread_rate / one_thread_rate,
        peer_rate,
        peer_rate and one_thread_rate / peer_rate,
        counters.clusters,
        peer_count,
    ]


def make_header(peer: str) -> list[str]:
    rates = ["1 thread, M hits/s", "2 threads, M hits/s", "2 / 1", f"{peer}, M hits/s", f"1 thread / {peer}"]
    return ["Input", "Hits", *rates, "Clusters", f"Clusters of {peer}"]


def parse_hit_count(description: str | None) -> int:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--hits", type=lambda text: int(float(text)), default=10**7, help="the hit count of the simulated run"
    )
    return parser.parse_args().hits


def main() -> None:
    hit_count = parse_hit_count(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        runs = [
            REAL_DIRECTORY / "lanl_neutron_part1.tpx3",
            write_run(Path(directory) / "simulated.tpx3", hit_count),
        ]
        print_table(
            make_header("rustpix"),
            (compare_with_peer(path.name, path, create_rustpix_peer(path)) for path in runs if path.exists()),
        )
    if hit_count > DISTINCT_HITS:
        return
    tables = iterate_beam_tables()
    print_table(
        make_header("pixel-clusterizer"),
        (compare_with_peer(name, table, create_clusterizer_peer(table)) for name, table in tables),
    )


if __name__ == "__main__":
    main()
