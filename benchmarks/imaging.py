"""A raw run to a TIFF stack of neutrons on one thread, beside rustpix's raw file to clusters.

    python -m benchmarks.imaging [--hits 100000000]

The peer comes from ``pip install rustpix``. It is skipped if it is not installed.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import hitmill
from benchmarks.reconstruction import NEUTRONS, ONE_THREAD, PHOTONS
from benchmarks.timepix3 import create_rustpix_peer, write_run
from benchmarks.timing import measure_added_bytes, measure_interleaved_s, print_table

STACKS = {"1 x 256 x 256": (1, 1), "200 x 512 x 512": (200, 2)}
"""The number of ``tof`` bins, and the super-resolution."""
PULSE_PERIOD_NS = 5e7


def compare_with_rustpix(path: Path, hit_count: int) -> list[list[object]]:
    write_stack = partial(hitmill.image_file, path, path.with_suffix(".tiff"), **ONE_THREAD, **PHOTONS)
    calls = [
        partial(write_stack, stages=[NEUTRONS], super_resolution=scale, tof_bins=(bins, (0, PULSE_PERIOD_NS)))
        for bins, scale in STACKS.values()
    ]
    image_bytes = [call().image.counts.nbytes for call in calls]
    peak_bytes = list(map(measure_added_bytes, calls))  # Before the peer, which holds all hits in memory.
    *times_s, peer_s = measure_interleaved_s(
        [*calls, create_rustpix_peer(path)], min(3 * 10**7 // hit_count, 5) or 1
    )
    rates = hit_count / 1e6, peer_s and hit_count / peer_s / 1e6
    return [
        [name, rates[0] / time_s, rates[1], peer_s and peer_s / time_s, size / 1e6, peak and peak / 1e6]
        for name, time_s, size, peak in zip(STACKS, times_s, image_bytes, peak_bytes, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--hits", type=lambda text: int(float(text)), default=10**7, help="the hit count of the simulated run"
    )
    hit_count = parser.parse_args().hits
    rates = ["hitmill, M hits/s", "rustpix, M hits/s", "hitmill / rustpix"]
    with tempfile.TemporaryDirectory() as name:
        rows = compare_with_rustpix(write_run(Path(name) / "simulated.tpx3", hit_count), hit_count)
    print_table([f"Stack of {hit_count:,} hits", *rates, "Image, MB", "Added memory, MB"], rows)


if __name__ == "__main__":
    main()
