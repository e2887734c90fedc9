"""How each chain scales: a one-thread call's share of the interpreter lock, and two threads beside one.

python -m benchmarks.threads [REGEX]
"""

import argparse
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import hitmill
from benchmarks.peers import simulate_pixels
from benchmarks.reconstruction import NEUTRONS, PHOTONS
from benchmarks.timepix3 import write_run
from benchmarks.timing import measure_interleaved_s, measure_lock_fraction, print_table
from benchmarks.tpc import simulate_workload
from benchmarks.untuned import CASES
from hitmill.simulate import segments

RAW_HITS = 5 * 10**6
SEGMENT_COUNT = 500_000

Chain = Callable[[], Callable[..., object]]
"""Creates the input, and returns the call that takes ``threads``."""


def prepare_cluster_call(hits: object, settings: dict[str, object]) -> Callable[..., object]:
    return partial(hitmill.cluster, hits, **settings)


def list_chains(directory: Path) -> dict[str, Chain]:
    def prepare_raw_call(**settings: object) -> Callable[..., object]:
        path = directory / "run.tpx3"
        return prepare_cluster_call(path if path.exists() else write_run(path, RAW_HITS), settings)

    def prepare_pixel_call(workload: str, **settings: object) -> Callable[..., object]:
        return prepare_cluster_call(simulate_pixels(workload), settings)

    def prepare_tpc_call(workload: str) -> Callable[..., object]:
        return prepare_cluster_call(simulate_workload(workload), {"detector": "alice-tpc"})

    return {
        "cms_pu50": partial(prepare_pixel_call, "cms_pu50"),
        "cms_pu50, 10^7 hits": lambda: prepare_cluster_call(*CASES["another seed"](10**7)),
        "cms_pu50 as cms-phase1": partial(prepare_pixel_call, "cms_pu50", detector="cms-phase1"),
        "cms_pu50 with shape": partial(prepare_pixel_call, "cms_pu50", shape=True),
        "telescope": partial(prepare_pixel_call, "telescope"),
        "mask": lambda: prepare_cluster_call(*CASES["mask"](10**6)),
        "calibration": lambda: prepare_cluster_call(*CASES["calibration"](10**6)),
        "time series": lambda: prepare_cluster_call(*CASES["time series"](3 * 10**6)),
        "raw Timepix3": prepare_raw_call,
        "raw Timepix3, two stages": partial(prepare_raw_call, stages=[NEUTRONS], **PHOTONS),
        "TPC, sparse": partial(prepare_tpc_call, "sparse"),
        "TPC, dense": partial(prepare_tpc_call, "dense"),
        "resolve": lambda: partial(hitmill.resolve, *segments.generate(1, SEGMENT_COUNT)),
    }


def measure_chains(pattern: str) -> Iterator[list[object]]:
    with tempfile.TemporaryDirectory() as directory:
        for name, prepare_call in list_chains(Path(directory)).items():
            if re.search(pattern, name):
                call = prepare_call()
                calls = [partial(call, device="cpu", threads=threads) for threads in (1, 2)]
                rounds = 2 if measure_interleaved_s(calls[:1], 1)[0] > 0.05 else 12
                one_s, two_s = measure_interleaved_s(calls, rounds, 2)
                yield [name, 1e3 * one_s, 100 * measure_lock_fraction(calls[0], 0.4), one_s / two_s]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects chains by name")
    header = ["Chain", "One thread, ms", "Interpreter lock held, %", "Two threads, times one"]
    print_table(header, measure_chains(parser.parse_args().pattern))


if __name__ == "__main__":
    main()
