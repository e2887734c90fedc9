"""The measurements of ``benchmarks.service``. They use only the public interface, so any release runs them.

python -m benchmarks.service_measurements INPUT_DIRECTORY NAME [LIBRARY_CHECKOUT]
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import redis

import hitmill
from benchmarks.serving import Service, run_service

CMS, TPC = {"detector": "cms-phase1"}, {"detector": "alice-tpc"}
ROLES = ("client", "api", "redis", "worker")
SMALL_JOB_DURATION_S = 3
LARGE_ROUND_COUNT = 5
SPLIT_ROUND_COUNT = 3
# Submitting 100,000 jobs would take minutes.
COPY_JOB_SCRIPT = """
for number = 11, 10 + ARGV[2] do
  local id = string.format('%024x', number)
  redis.call('COPY', 'hitmill:task:' .. ARGV[1], 'hitmill:task:' .. id)
  redis.call('HSET', 'hitmill:task:' .. id, 'id', id, 'job', id, 'number', number)
  for _, key in ipairs({ 'jobs', 'jobs:queued' }) do redis.call('ZADD', 'hitmill:' .. key, number, id) end
end
"""


def read_table(path: Path) -> pa.Table:
    return pa.ipc.open_stream(path.read_bytes()).read_all()


def measure_times_s(function: Callable[[], object], repeat_count: int) -> list[float]:
    times_s = []
    for _ in range(repeat_count + 1):
        started_at = time.perf_counter()
        function()
        times_s.append(time.perf_counter() - started_at)
    return times_s[1:]


def create_environment(checkout: Path | None) -> dict[str, str]:
    """Return the environment of a process that imports hitmill from ``checkout``, or from where this does."""
    return os.environ | ({"PYTHONPATH": str(checkout / "src")} if checkout else {})


def measure_job(service: Service, **arguments: Any) -> list[float]:
    """Return the wall time of one job, and the CPU time of each role."""
    cpu_before_s, started_at = service.get_cpu_times_s(), time.perf_counter()
    service.client.cluster(**arguments)
    wall_s, cpu_after_s = time.perf_counter() - started_at, service.get_cpu_times_s()
    service.client.job(service.client.jobs(limit=1).jobs[0].id).delete()
    return [wall_s, *(cpu_after_s[role] - cpu_before_s[role] for role in ROLES)]


def measure_interleaved(
    cases: Mapping[Any, Callable[[], list[float]]], hit_count: int, round_count: int
) -> dict[Any, list[float]]:
    """Return each case's median rate in M hits/s, and its mean CPU times in ns a hit.

    In each round a case counts with the faster of two consecutive runs. The first can find the caches cold,
    and on a virtual machine it can be slowed by memory that the host has reclaimed since the last round.
    """
    rounds = [[min(measure(), measure()) for measure in cases.values()] for _ in range(round_count)]
    results = {}
    for name, rows in zip(cases, zip(*rounds, strict=True), strict=True):
        wall_times_s, *cpu_times_s = zip(*rows, strict=True)
        cpu_ns = [1e9 * statistics.mean(times_s) / hit_count for times_s in cpu_times_s]
        results[name] = [hit_count / 1e6 / statistics.median(wall_times_s), *cpu_ns]
    return results


def time_library_on_request(directory: Path) -> None:
    """For each line of the standard input, print the wall time of one library call."""
    hits = read_table(directory / "pixels.arrows")
    for _ in sys.stdin:
        started_at = time.perf_counter()
        hitmill.cluster(hits, **CMS)
        print(time.perf_counter() - started_at, flush=True)


@contextmanager
def open_library_timer(directory: Path, checkout: Path | None) -> Iterator[Callable[[], list[float]]]:
    """Yield a function that times the library of ``checkout`` in a process of its own."""
    command = [sys.executable, "-m", "benchmarks.service_measurements", directory, "library"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=create_environment(checkout), text=True, **pipes) as process:

        def measure_library() -> list[float]:
            print(file=process.stdin, flush=True)
            return [float(process.stdout.readline())]

        yield measure_library


def measure_large(directory: Path, library_checkout: Path | None = None) -> dict[str, Any]:
    hits = read_table(path := directory / "pixels.arrows")
    inputs = {"uploaded": {"hits": hits}, "source=": {"source": str(path)}}
    if "labels" in hitmill.cluster.__kwdefaults__:
        inputs |= {f"{name}, labels=False": {**case, "labels": False} for name, case in inputs.items()}
    with (
        open_library_timer(directory, library_checkout) as measure_library,
        run_service(1, source_roots=directory) as service,
    ):
        cases = {name: partial(measure_job, service, **case, **CMS) for name, case in inputs.items()}
        return measure_interleaved({"library": measure_library} | cases, len(hits), LARGE_ROUND_COUNT)


def measure_small(directory: Path) -> dict[str, Any]:
    hits = read_table(directory / "small.arrows")

    def run_client(service: Service, duration_s: float) -> list[float]:
        timestamps = [time.perf_counter()]
        while timestamps[-1] < timestamps[0] + duration_s:
            service.client.cluster(hits, **CMS)
            timestamps.append(time.perf_counter())
        return list(np.diff(timestamps))

    def run_clients(service: Service, client_count: int) -> list[float]:
        cpu_before_s = service.get_cpu_times_s()
        with ThreadPoolExecutor(client_count) as pool:
            futures = [pool.submit(run_client, service, SMALL_JOB_DURATION_S) for _ in range(client_count)]
        times_s = np.concatenate([future.result() for future in futures])
        cpu_after_s = service.get_cpu_times_s()
        cpu_ms = [1e3 * (cpu_after_s[role] - cpu_before_s[role]) / len(times_s) for role in ROLES]
        return [len(times_s) / SMALL_JOB_DURATION_S, *(1e3 * np.percentile(times_s, [50, 99])), *cpu_ms]

    with run_service(1) as service:
        service.client.cluster(hits, **CMS)
        run_client(service, 0.5)
        return {str(client_count): run_clients(service, client_count) for client_count in (1, 8)}


def measure_split(directory: Path) -> dict[str, Any]:
    digits = read_table(path := directory / "digits.arrows")
    inputs = {"uploaded": {"hits": digits}, "source=": {"source": str(path)}}
    start_service = partial(run_service, threads=1, source_roots=directory)
    with start_service(1) as one_worker, start_service(2) as two_workers:
        results = {}
        for name, case in inputs.items():
            services = {1: one_worker, 2: two_workers}
            cases = {count: partial(measure_job, services[count], **case, **TPC) for count in services}
            rows = measure_interleaved(cases, len(digits), SPLIT_ROUND_COUNT)
            results[name] = [rows[1][0], rows[2][0], rows[2][0] / rows[1][0]]
    return results


def measure_poll(_: Path) -> dict[str, Any]:
    with (
        run_service(0) as service,
        redis.Redis(unix_socket_path=f"{service.directory}/redis/redis.sock") as server,
    ):
        jobs, results = [service.client.submit({"x": [1], "y": [1]}) for _ in range(10)], {}
        for copy_count in (0, 99_990):
            server.eval(COPY_JOB_SCRIPT, 0, jobs[0].id, copy_count)
            calls = (jobs[0].status, lambda: service.client.jobs(limit=10))
            results[str(10 + copy_count)] = [
                1e3 * statistics.median(measure_times_s(call, 200)) for call in calls
            ]
    return results


def main(directory: str, name: str, *library_checkout: str) -> None:
    if name == "library":
        time_library_on_request(Path(directory))
    else:
        print(json.dumps(globals()[f"measure_{name}"](Path(directory), *map(Path, library_checkout))))


if __name__ == "__main__":
    main(*sys.argv[1:])
