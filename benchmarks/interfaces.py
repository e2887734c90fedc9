"""Each feature through the library, files, the command, HTTP and the client, and the start-up times.

python -m benchmarks.interfaces [REGEX] [--sizes 100 10000000]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import httpx
import pyarrow as pa

import hitmill
from benchmarks.serving import Service, run_service
from benchmarks.timepix3 import write_run
from benchmarks.timing import measure_best_s, measure_interleaved_s, print_table, round_figure
from benchmarks.untuned import make_calibration, make_collisions, make_geometry, make_module_mask
from hitmill.simulate import tpc
from hitmill.simulate.repeat import repeat_events
from hitmill.writers import write_table

SIZES = (100, 10**6)
TABLES = {"mask": make_module_mask, "calibration": make_calibration, "geometry": make_geometry}
INTERFACES = ("Table to table", "File to file", "Command", "HTTP", "Client")


class Case(NamedTuple):
    detector: str
    settings: dict[str, object] = {}  # noqa: RUF012
    table_name: str | None = None


# The first case of each detector is the tuned one.
CASES = {
    "pixel": Case("pixel"),
    "labels=False": Case("pixel", {"labels": False}),
    "mask": Case("pixel", table_name="mask"),
    "calibration": Case("pixel", table_name="calibration"),
    "geometry": Case("pixel", table_name="geometry"),
    "cuts and shape": Case("pixel", {"min_size": 2, "min_charge": 5000, "shape": True}),
    "timepix3 with tof": Case("timepix3"),
    "stages": Case("timepix3", {"stages": "radius=10,time_window=10000"}),
    "alice-tpc": Case("alice-tpc"),
}


def run_command(*arguments: object, **variables: str) -> None:
    command = [sys.executable, "-m", "hitmill", *map(str, arguments)]
    subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)


def measure_once_s(function: Callable[[], object]) -> float:
    start = perf_counter()
    function()
    return perf_counter() - start


@cache
def write_hits(directory: Path, detector: str, row_count: int) -> Path:
    if detector == "timepix3":
        return write_run(directory / f"{row_count}.tpx3", row_count)
    if detector == "pixel":
        table = make_collisions(row_count)
    else:
        table = repeat_events(tpc.simulate(7, tpc.Config(tracks=5200, sectors=range(2))), row_count)
    write_table(table, path := directory / f"{detector}-{row_count}.arrow")
    return path


def prepare_calls(service: Service, http: httpx.Client, path: Path, case: Case) -> list[Callable[[], object]]:
    """Return a call for each of ``INTERFACES``. A table setting is in memory where the hits are."""
    hits, output = hitmill.read(path, detector=case.detector), path.with_name("clusters.arrow")
    settings = {"detector": case.detector} | case.settings
    tables = {case.table_name: pa.table(TABLES[case.table_name]())} if case.table_name else {}
    table_paths = {name: path.with_name(f"{name}.arrow") for name in tables}
    for name, table in tables.items():
        write_table(table, table_paths[name])
    bodies = {name: (each.name, each.read_bytes()) for name, each in ({"hits": path} | table_paths).items()}
    file_settings = {name: value for name, value in settings.items() if name != "labels"} | table_paths
    options = [
        f"--{name.replace('_', '-')}" + f"={value}" * (value is not True)
        for name, value in file_settings.items()
    ]

    def cluster_over_http() -> bytes:
        body = {"files": bodies} if tables else {"content": bodies["hits"][1]}
        job = http.post("/v1/jobs", params=settings | {"wait": 60}, **body).raise_for_status().json()
        return http.get(f"/v1/jobs/{job['id']}/clusters?format=arrow").raise_for_status().content

    return [
        lambda: hitmill.cluster(hits, **settings, **tables),
        lambda: hitmill.cluster_file(path, output, **file_settings),
        lambda: run_command("cluster", path, "-o", output, *options),
        cluster_over_http,
        lambda: service.client.cluster(hits, **settings, **tables),
    ]


def measure_cases(directory: Path, pattern: str, sizes: list[int]) -> Iterator[list[object]]:
    with run_service(1) as service, httpx.Client(base_url=service.url, timeout=120) as http:
        measure_command_s = cache(measure_once_s)  # Its start dominates, and takes too long to repeat.
        for row_count in sizes:
            tuned_calls: dict[str, list[Callable[[], object]]] = {}
            for name, case in CASES.items():
                if case != Case(case.detector) and not re.search(pattern, name):
                    continue
                calls = prepare_calls(service, http, write_hits(directory, case.detector, row_count), case)
                row: list[object] = [name, f"{row_count:,}"]
                tuned = tuned_calls.setdefault(case.detector, calls)
                for interface, *pair in zip(INTERFACES, calls, tuned, strict=True):
                    pair = pair[:1] if calls is tuned else pair
                    if interface == "Command":
                        times_s = list(map(measure_command_s, pair))
                    else:
                        times_s = measure_interleaved_s(pair, 1, 2 if row_count > 10**5 else 10)
                    row.append(f"{round_figure(1e3 * times_s[0])} ({times_s[0] / times_s[-1]:.1f})")
                yield row


def measure_start_times(directory: Path) -> Iterator[list[object]]:
    yield ["`hitmill --help`", measure_best_s(lambda: run_command("--help"), 2)]
    write_table(make_collisions(100), path := directory / "small.parquet")
    arguments = "cluster", path, "-o", directory / "clusters.parquet"
    yield ["`hitmill cluster`, 100 hits in Parquet", measure_best_s(lambda: run_command(*arguments), 1)]
    empty_cache = str(directory / "empty")
    yield [
        "The same with no compiled kernel",
        measure_once_s(lambda: run_command(*arguments, NUMBA_CACHE_DIR=empty_cache)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects features by name")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if not arguments.pattern:
            print_table(["Start", "s"], measure_start_times(Path(name)))
        print("Times are in ms. In parentheses: times the detector's default settings on that interface.\n")
        print_table(
            ["Case", "Hits", *INTERFACES], measure_cases(Path(name), arguments.pattern, arguments.sizes)
        )


if __name__ == "__main__":
    main()
