"""Track merging on a CPU, table to table, beside ACTS as the yardstick for ALICE O2."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

import hitmill
from benchmarks.peers import measure_ns_beside_acts
from benchmarks.timing import print_table
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import Target
from hitmill.kernels.targets.gpu import GpuTarget, Program
from hitmill.kernels.tracks.link_order import Links
from hitmill.kernels.tracks.stages import SegmentFeatures, resolve_tracks
from hitmill.simulate.segments import generate

O2_PER_ACTS = 169 / 29
"""O2's time for a link, the joins alone, over ACTS's time for a cms_pu50 hit, measured in one run."""
SEGMENT_COUNT = 500_000


def prepare_device_call(gpu: Target, segments: pa.Table, links: pa.Table) -> Callable[[Target], object]:
    """Upload the tables. Return a function that resolves them on ``gpu`` or a copy of it, checks included."""
    ids, *features = (gpu.upload(segments[name].to_numpy()) for name in ("segment", *SegmentFeatures._fields))
    link_columns = Links(*(gpu.upload(links[name].to_numpy()) for name in Links._fields))
    return lambda target: resolve_tracks(
        target, ids, SegmentFeatures(*features), link_columns, 1, StageTimer()
    )


def create_one_thread_target(gpu: GpuTarget) -> GpuTarget:
    """Return a copy of ``gpu`` that launches each kernel on one thread, and records ``kernel_times_s``."""
    target = gpu.copy_for_timing(gpu.plans)

    def compile_serial(source: str, entry_name: str, threads: int) -> tuple[Program, int]:
        program, occupancy = gpu.compile(source, entry_name, threads)
        return lambda blocks, threads, parameters: program(1, 1, parameters), occupancy

    target.compile = compile_serial
    return target


def replace_columns(table: pa.Table, **columns: np.ndarray) -> pa.Table:
    return pa.table({name: columns.get(name, table[name]) for name in table.column_names})


def generate_cpu_cases() -> Iterator[tuple[str, pa.Table, pa.Table]]:
    rng = np.random.default_rng(0)
    segments, links = generate(1, SEGMENT_COUNT)
    yield "usual", segments, links
    yield "tracks alone", segments.select(["segment"]), links
    yield "shuffled links", segments, links.take(rng.permutation(len(links)))
    ids = rng.integers(0, 2**63, SEGMENT_COUNT)
    link_ids = {name: ids[links[name].to_numpy()] for name in ("source", "target")}
    yield "random 64-bit ids", replace_columns(segments, segment=ids), replace_columns(links, **link_ids)
    for segment_count in 100_000, 1_000_000:
        segments, sources = generate(2, segment_count)[0], np.arange(1, segment_count, dtype=np.uint32)
        yield "one chain", segments, pa.table({"source": sources, "target": sources - 1})
        yield "one star", segments, pa.table({"source": sources, "target": sources * 0})


def measure_case(name: str, segments: pa.Table, links: pa.Table) -> list[object]:
    calls = [partial(hitmill.resolve, segments, links, device="cpu", threads=threads) for threads in (1, 2)]
    one_ns, two_ns, acts_ns = measure_ns_beside_acts([(call, len(links)) for call in calls], rounds=4)
    return [name, f"{len(links):,}", one_ns, acts_ns and O2_PER_ACTS * acts_ns / one_ns, one_ns / two_ns]


def main() -> None:
    header = ["Graph", "Links", "ns a link", "Times O2", "Two threads over one"]
    print_table(header, (measure_case(*case) for case in generate_cpu_cases()))


if __name__ == "__main__":
    main()
