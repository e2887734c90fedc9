"""The measurements of ``scripts/check-gpu``. Each takes the row count, and yields the rows of one table."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa

import hitmill
from benchmarks import resolve
from benchmarks.gpu_workloads import Workload, generate_workloads
from benchmarks.peers import simulate_pixels
from benchmarks.timing import measure_best_s
from hitmill.devices.selection import open_gpu, prepare_device
from hitmill.kernels.targets.cpu import CORE_COUNT
from hitmill.kernels.targets.gpu import GpuTarget
from hitmill.result import Result
from hitmill.simulate import segments
from hitmill.simulate.repeat import repeat_events

Row = dict[str, Any]
LINK_BYTES = 256 << 20
RESOLVE_SEGMENTS = 500_000


def check_self_test(_: int) -> Iterator[Row]:
    """The GPU beside the CPU on the built-in input."""
    report = prepare_device("gpu")
    versions = open_gpu(0).get_toolchain_versions()
    yield {
        "GPU": report.name,
        "Tuned": report.tuned,
        "CPU cores": CORE_COUNT,
        "CuPy, driver, compiler": str(versions),
    }


def measure_link(_: int) -> Iterator[Row]:
    """The bandwidth between host and device, in GB/s."""
    gpu = open_gpu(0)
    pinned = [gpu.allocate_host(LINK_BYTES, np.uint8) for _ in range(2)]
    device, pageable = [gpu.zeros(LINK_BYTES, np.uint8) for _ in range(2)], np.ones(LINK_BYTES, np.uint8)
    copies = [partial(gpu.upload, pinned[0], device[0]), partial(gpu.download, device[1], pinned[1])]
    calls = {
        "Upload, pinned": copies[0],
        "Download, pinned": copies[1],
        "Each way, both at once": lambda: gpu.map_streams(lambda copy: copy(), copies),
        "Upload, staged": partial(gpu.upload, pageable, device[0]),
    }
    yield {name: LINK_BYTES / _time_on_device(gpu, call) / 1e9 for name, call in calls.items()}


def _time_on_device(gpu: GpuTarget, call: Callable[[], object]) -> float:
    return measure_best_s(lambda: (call(), gpu.synchronize()), 5)


def _time_kernels_ms(gpu: GpuTarget, call: Callable[[GpuTarget], object]) -> dict[str, float]:
    call(timed := gpu.copy_for_timing(gpu.plans))
    timed.kernel_times_s = {}  # The first call has loaded the programs.
    call(timed)
    return {
        name: 1e3 * time_s for name, time_s in sorted(timed.kernel_times_s.items(), key=lambda item: -item[1])
    }


def _require_equal(name: str, result: Result, expected: Result) -> None:
    for column in expected.clusters.column_names:
        np.testing.assert_array_equal(result.clusters[column], expected.clusters[column], f"{name}: {column}")
    np.testing.assert_array_equal(result.labels, expected.labels, f"{name}: labels")


def _measure_workload(gpu: GpuTarget, case: Workload) -> Row:
    cluster = partial(hitmill.cluster, case.hits, **case.settings)
    _require_equal(case.name, result := cluster(device=gpu), cluster(device="cpu"))
    row_count = result.counters.hits_in
    del result
    table = case.hits if isinstance(case.hits, pa.Table) else hitmill.read(case.hits).drop_columns("tof")
    columns = {name: gpu.upload(table[name].to_numpy()) for name in table.column_names}

    def cluster_on_device(target: GpuTarget) -> Result:
        return hitmill.cluster(columns, device=target, output="device", **case.settings)

    device_s, kernels_ms = (
        measure_best_s(partial(cluster_on_device, gpu), 5),
        _time_kernels_ms(gpu, cluster_on_device),
    )
    if isinstance(case.hits, Path):  # The decoder's kernels are part of the work on the device.
        file_kernels_ms = _time_kernels_ms(gpu, lambda target: cluster(device=target, output="device"))
        device_s += sum(file_kernels_ms[name] for name in file_kernels_ms.keys() - kernels_ms.keys()) / 1e3
        kernels_ms = file_kernels_ms
    times_s = {
        "On the device": device_s,
        "Host to host": measure_best_s(partial(cluster, device=gpu), 7),
        "Without labels": measure_best_s(partial(cluster, device=gpu, labels=False), 5),
        "CPU, all cores": measure_best_s(partial(cluster, device="cpu"), 2),
    }
    rates = {name: row_count / time_s / 1e6 for name, time_s in times_s.items()}
    return {
        "Workload": case.name,
        **rates,
        "kernels_ms": kernels_ms,
        "stages_s": cluster(device=gpu).stages_s,
    }


def measure_chains(row_count: int) -> Iterator[Row]:
    """Each chain in M rows/s. Every GPU result is compared with the CPU's."""
    return map(partial(_measure_workload, open_gpu(0)), generate_workloads(row_count))


def measure_resolve(_: int) -> Iterator[Row]:
    """``resolve`` on the device, beside its own kernels on one GPU thread."""
    gpu, tables = open_gpu(0), segments.generate(1, RESOLVE_SEGMENTS)
    call = resolve.prepare_device_call(gpu, *tables)
    time_ms = 1e3 * _time_on_device(gpu, partial(call, gpu))
    call(serial := resolve.create_one_thread_target(gpu))
    serial_ms = 1e3 * sum(serial.kernel_times_s.values())
    yield {
        "Segments": RESOLVE_SEGMENTS,
        "ms": time_ms,
        "One thread, ms": serial_ms,
        "Ratio": serial_ms / time_ms,
    } | {"kernels_ms": _time_kernels_ms(gpu, call)}


def measure_cpu_scaling(row_count: int) -> Iterator[Row]:
    """``cms_pu50`` on the CPU, in M hits/s."""
    hits = repeat_events(simulate_pixels("cms_pu50"), row_count)
    for threads in sorted({min(2**power, CORE_COUNT) for power in range(CORE_COUNT.bit_length() + 1)}):
        time_s = measure_best_s(partial(hitmill.cluster, hits, device="cpu", threads=threads), 3)
        yield {"Threads": threads, "M hits/s": len(hits) / time_s / 1e6}


def measure_crossover(row_count: int) -> Iterator[Row]:
    """``cms_pu50`` host to host, in ms. ``MIN_GPU_ROWS`` is the size from which the GPU wins."""
    options = {
        "GPU": {"device": "gpu"},
        "CPU, all cores": {"device": "cpu"},
        "CPU, one thread": {"device": "cpu", "threads": 1},
    }
    for size in (
        size for size in (10**4, 3 * 10**4, 10**5, 3 * 10**5, 10**6, 3 * 10**6) if size <= row_count
    ):
        cluster = partial(hitmill.cluster, repeat_events(simulate_pixels("cms_pu50"), size))
        yield {"Hits": size} | {
            name: 1e3 * measure_best_s(partial(cluster, **each)) for name, each in options.items()
        }


def measure_service(row_count: int) -> Iterator[Row]:
    """``cms-phase1`` jobs through Redis, the API and one GPU worker, from table to result."""
    if not (shutil.which("redis-server") or shutil.which("valkey-server")):
        yield {"Skipped": "redis-server is not on PATH"}
        return
    from benchmarks.serving import run_service

    with run_service(1, "--device", "gpu") as service:
        for size in 1000, row_count // 30, row_count // 3:
            hits = repeat_events(simulate_pixels("cms_pu50"), size)
            cluster = partial(service.client.cluster, hits, detector="cms-phase1")
            start, result = perf_counter(), cluster()
            first_s, time_s = perf_counter() - start, measure_best_s(cluster, 3)
            _require_equal("service", result, hitmill.cluster(hits, detector="cms-phase1", device="cpu"))
            times_ms = {"First job, ms": 1e3 * first_s, "Later jobs, ms": 1e3 * time_s}
            yield {"Hits": size, "Device": result.device, **times_ms, "M hits/s": size / time_s / 1e6}


STEPS = {
    "self-test": check_self_test,
    "link": measure_link,
    "chains": measure_chains,
    "resolve": measure_resolve,
    "cpu-scaling": measure_cpu_scaling,
    "crossover": measure_crossover,
    "service": measure_service,
}
