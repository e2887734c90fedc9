"""The inputs of the GPU benchmarks."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks import tpc
from benchmarks.peers import simulate_pixels
from hitmill.simulate import timepix3
from hitmill.simulate.repeat import repeat_events


class Workload(NamedTuple):
    """The arguments of one ``hitmill.cluster`` call."""

    name: str
    hits: pa.Table | Path
    settings: dict[str, Any]


def generate_workloads(row_count: int) -> Iterator[Workload]:
    """Yield the workloads that have GPU targets, with about ``row_count`` rows each."""
    collisions = repeat_events(simulate_pixels("cms_pu50"), row_count)
    yield Workload("cms_pu50", collisions, {})
    yield Workload("cms_pu50 as cms-phase1", collisions, {"detector": "cms-phase1"})
    for name in ("dense", "shapes", "telescope"):
        yield Workload(name, repeat_events(simulate_pixels(name), row_count), {})
    with tempfile.TemporaryDirectory() as directory:
        np.concatenate(list(timepix3.generate_words(1, row_count))).tofile(
            path := Path(directory, "run.tpx3")
        )
        yield Workload("raw Timepix3 file", path, {"detector": "timepix3"})
    for name in tpc.WORKLOADS:
        digits = repeat_events(tpc.simulate_workload(name), row_count)
        yield Workload(f"TPC, {name}", digits, {"detector": "alice-tpc"})
