"""Peak memory of file-to-file clustering, by the length of the run.

    python -m benchmarks.streaming [--clusters 1e7 1e8]

Each of N clusters is (0, 0) at time 1000 k and (1, 0) at time 1000 k + 10. With a window of 200 they are
separate; with one of 1000 they are a single cluster that never ends. In the third run such a cluster lies
beside the N others, so none of them can be written until the input ends.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.timing import print_table

PAIRS_PER_GROUP = 2**19
RUNS = {
    "N clusters": (200, False),
    "one endless cluster": (1000, False),
    "N behind an endless one": (500, True),
}


def write_pairs(path: Path, pair_count: int, hot_pixel: bool) -> None:
    """With ``hot_pixel``, (9, 0) also fires every 500."""
    x, delay = ([9, 0, 1, 9], [0, 0, 10, 500]) if hot_pixel else ([0, 1], [0, 10])
    schema = pa.schema({"x": pa.uint16(), "y": pa.uint16(), "charge": pa.uint16(), "time": pa.int64()})
    encodings = {"use_dictionary": ["x", "y", "charge"], "column_encoding": {"time": "DELTA_BINARY_PACKED"}}
    with pq.ParquetWriter(path, schema, **encodings) as writer:
        for first in range(0, pair_count, PAIRS_PER_GROUP):
            time = (
                1000 * np.arange(first, min(first + PAIRS_PER_GROUP, pair_count))[:, None] + delay
            ).ravel()
            ones = np.ones(len(time), np.uint16)
            writer.write_table(pa.table([np.tile(x, len(time) // len(x)), ones - 1, ones, time], schema))


def measure_peak_memory(directory: Path, name: str, pair_count: int) -> list[object]:
    """Run ``hitmill cluster`` in a new process, because peak memory is counted for a whole process."""
    window, hot_pixel = RUNS[name]
    hits, clusters, labels = (directory / f"{stem}.parquet" for stem in ("hits", "clusters", "labels"))
    write_pairs(hits, pair_count, hot_pixel)
    options = ["-o", clusters, "--labels", labels, "--time-window", str(window), "--device", "cpu", "--json"]
    start = perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "hitmill", "cluster", hits, *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    elapsed_s = perf_counter() - start
    if status:
        sys.exit(output.decode())
    counters = json.loads(output.splitlines()[-1])
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [name, pair_count, counters["hits_in"], counters["clusters"], peak_bytes / 1e6, elapsed_s]


def measure_runs(sizes: list[int], every_size: bool) -> Iterator[list[object]]:
    with tempfile.TemporaryDirectory() as directory:
        for index, name in enumerate(RUNS):
            measure_peak_memory(
                Path(directory), name, 2 * PAIRS_PER_GROUP
            )  # Compiling takes memory too, but only once.
            for pair_count in sizes if every_size or not index else sizes[:1]:
                yield measure_peak_memory(Path(directory), name, pair_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clusters", type=lambda text: int(float(text)), nargs="+", default=[10**7, 10**8])
    parser.add_argument(
        "--all", action="store_true", help="run the endless clusters at every N, not only the first"
    )
    options = parser.parse_args()
    print_table(
        ["Run", "N", "Hits", "Clusters", "Peak memory, MB", "Seconds"],
        measure_runs(options.clusters, options.all),
    )


if __name__ == "__main__":
    main()
