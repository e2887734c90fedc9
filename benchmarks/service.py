"""The service from the client's table to its result table, with persistence on.

python -m benchmarks.service [large] [small] [split] [poll] [cancel] [--baseline CHECKOUT [--compare]]

Each section takes 10 to 30 s. ``--baseline`` makes that release's library the reference of ``large``, and
with ``--compare`` its service runs each section too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.service_measurements import ROLES, create_environment
from benchmarks.serving import run_service
from benchmarks.timing import print_table
from hitmill.simulate import pixels, tpc
from hitmill.simulate.repeat import repeat_events
from hitmill.writers import write_table

Rows = dict[str, list[Any]]

NAMES = ("large", "small", "split", "poll", "cancel")
INPUTS = {
    "large": ("pixels", lambda: repeat_events(pixels.generate("cms_pu50", 1, 10), 10_000_000)),
    "small": ("small", lambda: pixels.generate("cms_pu50", 1, 1)[:1000]),
    "split": ("digits", lambda: repeat_events(tpc.simulate(1, tpc.Config(tracks=1000)), 30_000_000)),
}
HEADERS = {
    "large": [
        "cms_pu50, 10 M hits",
        "times the library",
        "M hits/s",
        *(f"{role} CPU ns/hit" for role in ROLES),
    ],
    "small": [
        "1000-hit jobs, clients",
        "jobs/s",
        "median ms",
        "p99 ms",
        *(f"{role} CPU ms" for role in ROLES),
    ],
    "split": ["TPC, 30 M digits", "one one-thread worker, M digits/s", "two", "ratio"],
    "poll": ["stored jobs", "status poll ms", "first page of the list ms"],
}
TARGETS = {
    "large": "Targets: 0.4 times the library when uploaded, and 0.65 times with source=.",
    "small": "Targets: a median of 6 ms with one client, and 300 jobs/s with eight.",
    "split": "Target: a ratio of 1.5 when uploaded.",
}


def run_measurement(name: str, directory: Path, checkout: Path | None, baseline: Path | None) -> Rows:
    """Return the table of one section, measured on the service of ``checkout``."""
    command = [sys.executable, "-m", "benchmarks.service_measurements", directory, name]
    command += [baseline] if baseline and name == "large" else []
    process = subprocess.run(command, env=create_environment(checkout), stdout=subprocess.PIPE, check=True)
    rows = json.loads(process.stdout)
    if name != "large":
        return rows
    return {case: [row[0] / rows["library"][0], *row, *[None] * (5 - len(row))] for case, row in rows.items()}


def print_measurement(name: str, directory: Path, baseline: Path | None, compare: bool) -> None:
    if name in INPUTS:
        stem, create_input = INPUTS[name]
        write_table(create_input(), path := directory / f"{stem}.arrows")
        with path.open("rb") as file:
            os.fsync(file.fileno())  # A later write-back would compete with the service for the disk.
    rows = run_measurement(name, directory, None, baseline)
    if baseline and compare:
        baseline_rows = run_measurement(name, directory, baseline, baseline)
        rows |= {f"{case} (baseline service)": row for case, row in baseline_rows.items()}
    if name in TARGETS:
        print(TARGETS[name], end="\n\n")
    print_table(HEADERS[name], [[case, *row] for case, row in rows.items()])


def print_cancel_latency() -> None:
    """The time from cancelling a job that is inside one long call until the next job on its queue starts."""
    rng, rows = np.random.default_rng(0), []
    hits = pa.table({name: rng.integers(0, 20_000, 10**7, np.int16) for name in "xy"})
    with run_service(1, "--threads", "1") as service:
        service.client.cluster(hits[: 10**6], reach_x=30, reach_y=30)
        for index in range(3):
            job, next_job = (
                service.client.submit(table, reach_x=30, reach_y=30) for table in (hits, hits[: 10**6])
            )
            time.sleep(0.3)
            cancelled, started_at = job.cancel(), next_job.wait().started_at
            rows.append([index, cancelled.state, (started_at - cancelled.finished_at).total_seconds()])
    print("Target: 2 s.", end="\n\n")
    print_table(["run", "first job", "s until the next job starts"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=NAMES)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--compare", action="store_true")
    options = parser.parse_args()
    for name in options.names or NAMES:
        if name == "cancel":
            print_cancel_latency()
            continue
        with tempfile.TemporaryDirectory(prefix="hitmill-") as directory:
            print_measurement(name, Path(directory), options.baseline, options.compare)


if __name__ == "__main__":
    main()
