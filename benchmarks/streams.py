"""A Timepix3 stream in 1 MB batches: in process, and on the service with its default persistence.

python -m benchmarks.streams [HIT_COUNT [WORKER_COUNT]]

The run is generated while it is sent, and the service deletes the batches, so only the result grows with
HIT_COUNT: it takes DISK_BYTES_PER_HIT of the temporary directory at the end. The service's rate ends when the
last row can be fetched. The other two measurements take at most LOCAL_HITS and LATENCY_HITS.
"""

import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import hitmill
from benchmarks.serving import Service, run_service
from benchmarks.timing import print_table
from hitmill.pipeline.streams.steps import BatchExecutor, FramingState, MergingState
from hitmill.schemas.streams import StreamOptions
from hitmill.simulate import timepix3
from hitmill.workers.app import SMALL_CONSUMER_COUNT
from hitmill.writers import open_table_writers

BATCH_WORDS = 10**6 // 8
CONNECTION_COUNT = 8
"""Batches in flight. With one, the producer would idle during each flush to disk."""
CYCLE_HITS = 2 * 10**6
CYCLE_SLOTS = -(-CYCLE_HITS * timepix3.TICKS_PER_HIT // 2**18) + 1
"""The duration of the simulated hits, in periods of the pixels' 14-bit ToA counter."""
LOCAL_HITS = 3 * 10**7
LATENCY_HITS, LATENCY_RATE = 10**8, 7.5e6
DISK_BYTES_PER_HIT = 21
CYCLE = np.concatenate(list(timepix3.generate_words(0, CYCLE_HITS)))


def count_cycles(hit_count: float) -> int:
    return max(round(hit_count / CYCLE_HITS), 1)


def generate_batches(hit_count: float) -> Iterator[bytes]:
    """Yield a run of about ``hit_count`` hits. It repeats ``CYCLE`` at later times, which costs little."""
    words = CYCLE.copy()
    steps = (CYCLE >> 60 == 0xB - 16) * CYCLE_SLOTS  # A pixel's lowest 16 bits count its periods.
    clock_indices = np.flatnonzero(CYCLE >> 56 == 0x44)
    for cycle in range(count_cycles(hit_count)):
        for number, index in enumerate(clock_indices):
            ticks = cycle * CYCLE_SLOTS * 2**18 + number * timepix3.SLICE_HITS * timepix3.TICKS_PER_HIT
            words[index : index + 3] = [
                *timepix3.encode_global_time(ticks // 16),
                timepix3.encode_tdc_edge(ticks // 2),
            ]
        for start in range(0, len(words), BATCH_WORDS):
            yield (batch := words[start : start + BATCH_WORDS]).tobytes()
            batch.view(np.uint16)[:] += steps[start : start + BATCH_WORDS].view(np.uint16)


def measure_library(hit_count: float) -> list[str]:
    """Both calls read one raw file and write one Arrow file."""
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "run.tpx3"), Path(directory, "clusters.arrow")
        with source.open("wb") as file:
            file.writelines(generate_batches(hit_count))

        def run_file() -> int:
            return hitmill.cluster_file(source, output).counters.hits_in

        def run_stream() -> int:
            with source.open("rb") as file:
                stream = hitmill.cluster_stream(iter(lambda: file.read(8 * BATCH_WORDS), b""))
                first = next(stream)
                with open_table_writers({output: first.schema}) as writers:
                    writers[output].write(first)
                    for table in stream:
                        writers[output].write(table)
            return stream.outcome.counters.hits_in

        rates = {run_file: [], run_stream: []}
        for function in [run_file, run_stream] * 6:
            output.unlink(missing_ok=True)
            started_at = time.perf_counter()
            rates[function].append(function() / (time.perf_counter() - started_at) / 1e6)
    file_rate, stream_rate = (np.median(values[1:]) for values in rates.values())
    return [f"{file_rate:.1f}", f"{stream_rate:.1f}", f"{stream_rate / file_rate:.2f}"]


def send_batches(hit_count: float, send_batch: Callable[[bytes, int], None]) -> None:
    """Pass each batch and its number to ``send_batch``, on ``CONNECTION_COUNT`` threads."""
    batches, lock = enumerate(generate_batches(hit_count)), threading.Lock()

    def run_thread(_: int) -> None:
        while True:
            with lock:
                number, batch = next(batches, (None, None))
            if batch is None:
                return
            send_batch(batch, number)

    with ThreadPoolExecutor(CONNECTION_COUNT) as pool:
        list(pool.map(run_thread, range(CONNECTION_COUNT)))


def measure_throughput(service: Service, hit_count: float) -> list[str]:
    """Send as fast as the service accepts, and check that no hit is lost."""
    stream, sent_count = service.client.open_stream(), count_cycles(hit_count) * CYCLE_HITS
    processes = service.get_process_roles()
    peak_bytes = dict.fromkeys(("api", "redis", "consumer", "waiting batches"), 0)

    def record_peaks() -> None:
        sizes = [
            (role, process.memory_info().rss) for process, role in processes.items() if role in peak_bytes
        ]
        for role, size in [*sizes, ("waiting batches", stream.status().stream.waiting_bytes)]:
            peak_bytes[role] = max(peak_bytes[role], size)

    def send_batch(batch: bytes, number: int) -> None:
        stream.send(batch, number)
        if number % 100 == 0:
            record_peaks()

    cpu_s, started_at = service.get_cpu_times_s(), time.perf_counter()
    send_batches(hit_count, send_batch)
    stream.close()
    while (job := stream.status()).stream.counters.hits_in < sent_count and not job.ended:
        time.sleep(0.05)
    duration_s = time.perf_counter() - started_at
    cpu_ns = {
        role: 1e9 * (end_s - cpu_s[role]) / sent_count for role, end_s in service.get_cpu_times_s().items()
    }
    if (job := stream.wait()).counters is None or job.counters.hits_in != sent_count:
        sys.exit(f"The stream lost hits: {job.error or job.counters}")
    final_s = time.perf_counter() - started_at - duration_s
    stream.delete()
    return [
        f"{sent_count:,}",
        f"{sent_count / duration_s / 1e6:.1f}",
        f"{final_s:.1f}",
        ", ".join(f"{role} {duration_ns:.0f}" for role, duration_ns in cpu_ns.items()),
        ", ".join(f"{role} {size / 1e6:.0f}" for role, size in peak_bytes.items()),
    ]


def measure_latency(service: Service, hit_count: float) -> list[str]:
    """For each batch: the time from its 202 until a client has downloaded the rows that it closes."""
    closed_counts = count_closed_rows(hit_count)
    period_s = count_cycles(hit_count) * CYCLE_HITS / len(closed_counts) / LATENCY_RATE
    stream = service.client.open_stream(look_ahead=0)
    accepted_at, fetched = np.zeros(len(closed_counts)), []

    def fetch_clusters() -> None:
        row_count = 0
        for table in stream.iterate_clusters():
            fetched.append((time.perf_counter(), row_count := row_count + len(table)))

    def send_batch(batch: bytes, number: int) -> None:
        time.sleep(max(started_at + number * period_s - time.perf_counter(), 0))
        stream.send(batch, number)
        accepted_at[number] = time.perf_counter()

    with ThreadPoolExecutor() as pool:
        fetching, started_at = pool.submit(fetch_clusters), time.perf_counter()
        send_batches(hit_count, send_batch)
        stream.close()
        fetching.result()
    stream.delete()
    fetched_at, row_counts = np.array(fetched).T
    closed_at = np.maximum.accumulate(accepted_at)  # No row closes before all earlier batches have arrived.
    latencies_ms = 1000 * (fetched_at[row_counts.searchsorted(closed_counts)] - closed_at)
    rate = LATENCY_RATE * len(accepted_at) * period_s / (accepted_at.max() - started_at) / 1e6
    return [f"{rate:.1f}", *(f"{value:.0f}" for value in np.percentile(latencies_ms, [50, 99, 100]))]


def count_closed_rows(hit_count: float) -> list[int]:
    """Return the number of rows that are closed after each batch."""
    framing, merging, row_counts = FramingState({}, StreamOptions(look_ahead=0)), MergingState(), [0]
    executor = BatchExecutor("cpu", 1)
    for number, batch in enumerate(generate_batches(hit_count)):
        while framing.next_index <= number:  # The first batch is read twice.
            frame = framing.frame_batches([batch])
        tables = (
            merging.merge_frame(frame, executor.cluster_batch(frame.batch, frame.detector)) if frame else ()
        )
        row_counts.append(row_counts[-1] + sum(map(len, tables)))
    return row_counts[1:]


def warm_up(service: Service) -> None:
    """Make each small consumer load its kernels. A stream stays on one consumer, so this needs several."""
    count = SMALL_CONSUMER_COUNT * len(service.client.workers())
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(measure_latency, [service] * count, [2 * CYCLE_HITS] * count))


def main(hit_count: float = 1e8, worker_count: float = 1) -> None:
    if shutil.disk_usage(tempfile.gettempdir()).free < DISK_BYTES_PER_HIT * hit_count:
        sys.exit(f"{tempfile.gettempdir()} needs {DISK_BYTES_PER_HIT * hit_count / 1e9:.0f} GB. Set TMPDIR.")
    headings = ["M hits/s in process: cluster_file", "cluster_stream", "ratio (target 0.9)"]
    print_table(headings, [measure_library(min(hit_count, LOCAL_HITS))])
    with run_service(int(worker_count)) as service:
        warm_up(service)
        headings = ["M hits/s", "ms from the 202 to the rows: median", "p99 (target 100)", "maximum"]
        print_table(headings, [measure_latency(service, min(hit_count, LATENCY_HITS))])
        headings = ["hits on the service", "M hits/s (target 15)", "s to the final file", "CPU ns a hit"]
        print_table([*headings, "peak MB"], [measure_throughput(service, hit_count)])


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
