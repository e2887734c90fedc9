"""The TPC chain on a CPU, table to table, beside ACTS as the yardstick for ALICE O2."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import pyarrow as pa

import hitmill
from benchmarks.peers import measure_ns_beside_acts
from benchmarks.timing import measure_added_bytes, print_table
from hitmill.detectors.tpc.pad_layout import load_layout, upload_layout
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import Target
from hitmill.kernels.tpc.digit_encoding import Digits
from hitmill.kernels.tpc.peak_finding import Cuts
from hitmill.kernels.tpc.stages import TpcOptions, find_clusters
from hitmill.schemas.tpc import TpcSettings
from hitmill.simulate.repeat import repeat_events
from hitmill.simulate.tpc import Config, simulate

O2_PER_ACTS = 5.3
"""O2's time for a digit of either workload over ACTS's time for a cms_pu50 hit, measured in one run."""
TIMED_DIGITS = 12_000_000
"""Divided by the size of a case, its number of rounds. The whole run then takes under a minute."""
WORKLOADS = {"sparse": Config(tracks=5200, sectors=range(9)), "dense": Config(tracks=60000, sectors=[0])}


@cache
def simulate_workload(name: str) -> pa.Table:
    return simulate(1, WORKLOADS[name])


def shuffle_rows(table: pa.Table) -> pa.Table:
    return table.take(np.random.default_rng(0).permutation(len(table)))


def spread_times(digits: pa.Table) -> pa.Table:
    """Offset each sector's times by 2**28 times the sector."""
    times = digits["sector"].to_numpy().astype(np.uint32) * 2**28 + digits["time"].to_numpy()
    return digits.set_column(digits.column_names.index("time"), "time", pa.array(times))


def generate_gpu_cases(row_count: int) -> Iterator[tuple[str, pa.Table]]:
    """Yield the name and the digits of each GPU workload. Together they use every sort of the chain."""
    sparse, dense = (repeat_events(simulate_workload(name), row_count) for name in WORKLOADS)
    yield "sparse", sparse
    yield "dense", dense
    yield "dense, shuffled", shuffle_rows(dense.slice(0, row_count // 4))
    yield "dense, scattered events", dense.set_column(0, "event", pa.array(dense["event"].to_numpy() * 1000))
    yield "sparse, times up to 2^31", spread_times(sparse)


def prepare_device_call(gpu: Target, digits: pa.Table) -> Callable[[Target], object]:
    """Upload ``digits``. Return a function that queues the whole chain on ``gpu`` or a copy of it."""
    settings = TpcSettings()
    columns = Digits(*(gpu.upload(digits[name].to_numpy()) for name in Digits._fields))
    layout = upload_layout(gpu, load_layout(settings))
    cuts = Cuts(*(getattr(settings, name) for name in Cuts._fields))
    return lambda target: find_clusters(target, columns, layout, cuts, TpcOptions(), StageTimer())


def generate_cpu_cases() -> Iterator[tuple[str, pa.Table, dict[str, object]]]:
    sparse, dense = map(simulate_workload, WORKLOADS)
    wide_columns = {
        name: sparse[name].cast("f8" if name == "charge" else "i8") for name in sparse.column_names
    }
    yield "sparse", sparse, {}
    yield "dense", dense, {}
    yield "dense, packed and peaks", dense, {"packed": True, "peaks": True}
    yield "dense, capped", dense, {"max_peaks": 200_000, "max_clusters": 150_000}
    yield "dense, shuffled", shuffle_rows(dense), {}
    yield "dense, pad by pad", dense.sort_by([(name, "ascending") for name in ("row", "pad", "time")]), {}
    yield "sparse, 64-bit columns", pa.table(wide_columns), {}
    yield "sparse, 2,000 small events", repeat_events(sparse.slice(0, 1000), 2_000_000), {}
    yield "sparse, times up to 2^31", spread_times(sparse), {}
    yield "sparse, ten times", repeat_events(sparse, 10 * len(sparse)), {}


def measure_case(name: str, digits: pa.Table, settings: dict[str, object]) -> list[object]:
    cluster = partial(hitmill.cluster, digits, detector="alice-tpc", device="cpu", **settings)
    one_ns, two_ns, acts_ns = measure_ns_beside_acts(
        [(partial(cluster, threads=n), len(digits)) for n in (1, 2)], max(TIMED_DIGITS // len(digits), 1)
    )
    added_bytes = measure_added_bytes(partial(cluster, threads=2))
    memory_ratio = added_bytes and added_bytes / digits.nbytes
    o2_ratio = acts_ns and O2_PER_ACTS * acts_ns / one_ns
    return [name, f"{len(digits):,}", one_ns, o2_ratio, one_ns / two_ns, memory_ratio]


def main() -> None:
    header = [
        "Workload",
        "Digits",
        "ns a digit",
        "Times O2",
        "Two threads over one",
        "Added memory over input",
    ]
    print_table(header, (measure_case(*case) for case in generate_cpu_cases()))


if __name__ == "__main__":
    main()
