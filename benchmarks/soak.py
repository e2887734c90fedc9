"""Runs jobs and streams while the service's processes are killed and suspended. Checks each result and total.

python -m benchmarks.soak [JOB_COUNT]
"""

import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx
import numpy as np
import psutil
import pyarrow as pa

import hitmill
from benchmarks.serving import Service, run_service
from benchmarks.timing import print_table
from hitmill.readers import Upload
from hitmill.simulate import pixels, timepix3

CLIENT_COUNT = 8
LEASE_S = 3
FAULT_INTERVAL_RANGE_S = (0.5, 3.5)
SPLIT_JOB_PERIOD = 200
"""One job in this many is large enough to be split."""
STREAM_PERIOD = 50
"""One job in this many is a stream."""
FAULTS = [(role, signal.SIGKILL) for role in ("redis", "api", "worker", "consumer")]
FAULTS += [("api", signal.SIGTERM), ("worker", signal.SIGTERM), ("consumer", signal.SIGSTOP)]
CORRECT, ATTEMPTS_EXHAUSTED = "correct", "failed after three lost attempts"


def inject_faults(service: Service, is_finished: threading.Event) -> Counter[str]:
    """Signal random processes until ``is_finished`` is set, and return the count of each fault."""
    rng, fault_counts = random.Random(0), Counter()
    while not is_finished.wait(rng.uniform(*FAULT_INTERVAL_RANGE_S)):
        role, signal_number = rng.choice(FAULTS)
        with suppress(IndexError, psutil.Error):
            roles = service.get_process_roles()
            process = rng.choice([process for process in roles if roles[process] == role])
            process.send_signal(signal_number)
            fault_counts[f"{signal_number.name} to {role}"] += 1
            if signal_number == signal.SIGSTOP:
                is_finished.wait(1.5 * LEASE_S)
                process.resume()
    return fault_counts


def cluster_as_stream(service: Service, data: bytes, rng: random.Random) -> hitmill.Result:
    """Send a raw run in batches of random sizes, roughly in order and some twice."""
    cuts = [0, *sorted(rng.sample(range(len(data)), 30)), len(data)]
    numbers = [*range(len(cuts) - 1), *rng.sample(range(len(cuts) - 1), 5)]
    stream = service.client.open_stream(look_ahead=1e6, max_lateness=1e6)
    with suppress(hitmill.ServiceError), stream:  # If the stream has failed, its result gives the cause.
        for number in sorted(numbers, key=lambda number: number + rng.gauss(0, 2)):
            stream.send(data[cuts[number] : cuts[number + 1]], number)
    return stream.result(timeout_s=600)


def run_job(service: Service, all_hits: pa.Table, index: int) -> tuple[str, int]:
    """Return the job's outcome, and the hits that it must add to the totals. Each job has different hits."""
    hits = all_hits.slice(index, 600_000 if index % SPLIT_JOB_PERIOD == 0 else 200 + index % 1000)
    if is_stream := index % STREAM_PERIOD == 1:
        hits = Upload(np.concatenate(list(timepix3.generate_words(index, 200_000))).tobytes())
    try:
        actual = (
            cluster_as_stream(service, hits.data, random.Random(index))
            if is_stream
            else service.client.cluster(hits)
        )
    except hitmill.ServiceError as error:
        return (ATTEMPTS_EXHAUSTED if "gave up after 3 attempts" in str(error) else f"WRONG: {error}"), 0
    expected = hitmill.cluster(hits, labels=not is_stream, threads=1)
    is_equal = actual.clusters.equals(expected.clusters) and np.array_equal(actual.labels, expected.labels)
    outcome = CORRECT if is_equal and actual.counters == expected.counters else "WRONG: another result"
    return outcome, expected.counters.hits_in


def main(job_count: int = 10_000) -> None:
    all_hits, is_finished = pixels.generate("cms_pu50", 1, 30), threading.Event()
    with (
        run_service(2, lease_s=LEASE_S, part_bytes="1MB") as service,
        ThreadPoolExecutor(CLIENT_COUNT + 1) as pool,
    ):
        started_at, fault_injection = time.perf_counter(), pool.submit(inject_faults, service, is_finished)
        try:
            outcomes, hit_counts = zip(
                *pool.map(partial(run_job, service, all_hits), range(job_count)), strict=True
            )
        finally:
            is_finished.set()
        fault_counts, duration_s = fault_injection.result(), time.perf_counter() - started_at
        service.client.jobs()  # The client retries until the service is available.
        totals = httpx.get(f"{service.url}/v1/totals", trust_env=False).json()

    outcome_counts = Counter(outcomes)
    expected = {
        "submitted": job_count,
        "succeeded": outcome_counts[CORRECT],
        "failed": outcome_counts[ATTEMPTS_EXHAUSTED],
        "hits_in": sum(hit_counts),
    }
    print_table(["fault", "count"], sorted(fault_counts.items()))
    print_table(
        [f"{job_count} jobs in {duration_s:.0f} s", "count"],
        [*outcome_counts.items(), ["retried attempts", totals["retries"]]],
    )
    print_table(["total", "service", "clients"], [[name, totals[name], expected[name]] for name in expected])
    has_wrong_total = any(totals[name] != expected[name] for name in expected)
    if has_wrong_total or outcome_counts.keys() - {CORRECT, ATTEMPTS_EXHAUSTED}:
        sys.exit("A job was lost, counted twice or had a wrong result.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
