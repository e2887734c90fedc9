"""Inputs and features that nothing was tuned to, beside the nearest tuned case, on one thread.

python -m benchmarks.untuned [REGEX] [--sizes 100 10000000]
"""

import argparse
import re
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import hitmill
from benchmarks.peers import simulate_pixels
from benchmarks.timing import measure_added_bytes, measure_interleaved_s, print_table
from hitmill.simulate.repeat import repeat_events

Case = tuple[object, dict[str, object]]
SIZES = (100, 10**4, 10**6)
PLAIN, TIME_SERIES = "another seed", "time series"
WINDOW = {"time_window": 100}


@cache
def _repeat_collisions(rows: int) -> pa.Table:
    return repeat_events(simulate_pixels("cms_pu50", seed=7), rows)


def make_collisions(rows: int, **changes: Callable[[np.ndarray], np.ndarray]) -> pa.Table:
    hits = _repeat_collisions(rows)
    return pa.table(
        {name: changes.get(name, np.asarray)(hits[name].to_numpy()) for name in hits.column_names}
    )


def to_arrays(hits: pa.Table) -> dict[str, np.ndarray]:
    return {name: hits[name].to_numpy() for name in hits.column_names}


def add_column(hits: pa.Table, name: str, compute: Callable[[dict[str, np.ndarray]], np.ndarray]) -> pa.Table:
    return hits.append_column(name, pa.array(compute(to_arrays(hits))))


def shuffle_rows(hits: pa.Table) -> pa.Table:
    return hits.take(np.random.default_rng(0).permutation(len(hits)))


def hash_ids(ids: np.ndarray) -> np.ndarray:
    return ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def spread_positions(position: np.ndarray) -> np.ndarray:
    """Blocks of 16 pixels, a million apart."""
    return position // 16 * np.int64(10**6) + position % 16


def make_full_frame(rows: int) -> pa.Table:
    x, y = np.divmod(np.arange(rows, dtype=np.int32), int(rows**0.5))
    return pa.table({"x": x, "y": y})


def make_random_frame(rows: int, width: int) -> pa.Table:
    x, y = np.random.default_rng(0).integers(0, width, (2, rows))
    return pa.table({"x": x, "y": y})


def make_time_series(rows: int) -> pa.Table:
    """One sensor that sees each module's hits in turn, a microsecond apart."""
    hits = make_collisions(rows)
    time = hits["event"].to_numpy() * 2e6 + hits["module"].to_numpy() * 1e3
    return hits.select(["x", "y", "adc"]).append_column("time", pa.array(time))


def split_into_chunks(hits: pa.Table) -> pa.Table:
    return pa.Table.from_batches(hits.to_batches(max(len(hits) // 100, 50))).slice(1)


def make_calibration() -> dict[str, np.ndarray]:
    x, y = np.indices((160, 416), np.uint16).reshape(2, -1)
    return {"x": x, "y": y, "gain": np.full(len(x), 1.5), "offset": np.full(len(x), 2.5)}


def make_surrogate_images() -> dict[str, np.ndarray]:
    return {
        name: np.full((416, 160), value) for name, value in zip("abct", (1.5, 30.0, 150.0, 2.0), strict=True)
    }


def make_module_mask() -> dict[str, np.ndarray]:
    module, x, y = np.random.default_rng(0).integers(0, [[1856], [160], [416]], (3, 5000))
    return {"module": module, "x": x, "y": y}


def make_geometry() -> dict[str, np.ndarray]:
    modules = np.arange(1856)
    return {
        "module": modules,
        "pitch_x": np.full(1856, 0.1),
        "pitch_y": np.full(1856, 0.15),
        "centre_z": modules / 9,
    }


def make_jagged(hits: pa.Table) -> pa.Table:
    offsets = np.append(np.unique(hits["event"], return_index=True)[1], len(hits))
    names = hits.column_names[1:]
    return pa.table({name: pa.ListArray.from_arrays(offsets, hits[name].chunk(0)) for name in names})


CASES: dict[str, Callable[[int], Case]] = {
    PLAIN: lambda n: (make_collisions(n), {}),
    "cms-phase1": lambda n: (make_collisions(n), {"detector": "cms-phase1"}),
    "shuffled rows": lambda n: (shuffle_rows(make_collisions(n)), {}),
    "shuffled within events": lambda n: (shuffle_rows(make_collisions(n)).sort_by("event"), {}),
    "64-bit ids": lambda n: (make_collisions(n, event=hash_ids, module=hash_ids), {}),
    "64-bit ids, shuffled": lambda n: (shuffle_rows(make_collisions(n, event=hash_ids, module=hash_ids)), {}),
    "all int64": lambda n: (
        make_collisions(n, **dict.fromkeys(["event", "module", "x", "y", "adc"], np.int64)),
        {},
    ),
    "float charges": lambda n: (make_collisions(n, adc=lambda adc: adc / 7), {}),
    "huge sparse sensor": lambda n: (make_collisions(n, x=spread_positions, y=spread_positions), {}),
    "one huge sparse frame": lambda n: (make_random_frame(n, 10**9), {}),
    "one frame, a tenth full": lambda n: (make_random_frame(n, int((10 * n) ** 0.5)), {}),
    "one giant cluster": lambda n: (make_full_frame(n), {}),
    "one giant cluster, shuffled": lambda n: (shuffle_rows(make_full_frame(n)), {}),
    "one hit per event": lambda n: (make_collisions(n, event=lambda event: np.arange(len(event))), {}),
    TIME_SERIES: lambda n: (make_time_series(n), WINDOW),
    "time series, shuffled": lambda n: (shuffle_rows(make_time_series(n)), WINDOW),
    "time series, tof": lambda n: (add_column(make_time_series(n), "tof", lambda c: c["time"] % 1e5), WINDOW),
    "time series, time_walk": lambda n: (make_time_series(n), WINDOW | {"time_walk": "a=778,b=4,c=-9"}),
    "time series, seed time": lambda n: (make_time_series(n), WINDOW | {"time_estimator": "seed"}),
    "time series, stages": lambda n: (make_time_series(n), WINDOW | {"stages": [WINDOW | {"radius": 10}]}),
    "radius 2.5": lambda n: (make_collisions(n), {"radius": 2.5}),
    "connectivity 4": lambda n: (make_collisions(n), {"connectivity": 4}),
    "reach 2": lambda n: (make_collisions(n), {"reach_x": 2, "reach_y": 2}),
    "reach 10": lambda n: (make_collisions(n), {"reach_x": 10, "reach_y": 10}),
    "reach 100": lambda n: (make_collisions(n), {"reach_x": 100, "reach_y": 100}),
    "mask": lambda n: (make_collisions(n), {"mask": {"x": np.arange(160), "y": np.arange(160)}}),
    "mask of each module": lambda n: (make_collisions(n), {"mask": make_module_mask()}),
    "shape": lambda n: (make_collisions(n), {"shape": True}),
    "calibration": lambda n: (make_collisions(n), {"calibration": make_calibration()}),
    "calibration, four images": lambda n: (make_collisions(n), {"calibration": make_surrogate_images()}),
    "geometry": lambda n: (make_collisions(n), {"geometry": make_geometry()}),
    "cuts": lambda n: (make_collisions(n), {"min_size": 2, "min_charge": 5000, "max_size": 20}),
    "min_seed_charge": lambda n: (make_collisions(n), {"min_seed_charge": 9000}),
    "min_hit_charge": lambda n: (make_collisions(n), {"min_hit_charge": 3000}),
    "duplicates dropped": lambda n: (make_collisions(n), {"duplicates": "drop"}),
    "weighting none": lambda n: (make_collisions(n), {"weighting": "none"}),
    "weight_offset": lambda n: (make_collisions(n), {"weight_offset": 1}),
    "max_clusters": lambda n: (make_collisions(n), {"max_clusters": 5000}),
    "labels=False": lambda n: (make_collisions(n), {"labels": False}),
    "chunked and sliced": lambda n: (split_into_chunks(make_collisions(n + 1)), {}),
    "NumPy columns": lambda n: (to_arrays(make_collisions(n)), {}),
    "record array": lambda n: (make_collisions(n).to_pandas().to_records(index=False), {}),
    "pandas": lambda n: (pd.DataFrame(to_arrays(make_collisions(n))), {}),
    "polars": lambda n: (pl.from_arrow(make_collisions(n)), {}),
    "one list per event": lambda n: (make_jagged(make_collisions(n)), {}),
    "text modules": lambda n: (make_collisions(n, module=lambda m: np.strings.add("m", m.astype(str))), {}),
    "columns=": lambda n: (make_collisions(n), {"columns": {"x": "y", "y": "x"}}),
    "unknown column": lambda n: (add_column(make_collisions(n), "lumi", lambda c: c["event"] // 9), {}),
    "unknown column, no charge": lambda n: (
        add_column(make_collisions(n), "lumi", lambda c: c["event"] / 9).drop_columns("adc"),
        {},
    ),
}
CLUSTER = partial(hitmill.cluster, device="cpu", threads=1)
OTHER_CALLS: dict[str, Callable[[pa.Table], object]] = {
    "cluster, then image": lambda hits: CLUSTER(hits.drop_columns("module")).image(super_resolution=2),
    "cluster, then modules": lambda hits: CLUSTER(hits).modules,
    "find_hot_pixels": hitmill.find_hot_pixels,
    "find_hot_pixels, one sensor": lambda hits: hitmill.find_hot_pixels(hits.drop_columns("module")),
}


def prepare_call(name: str, rows: int) -> Callable[[], object]:
    if name in OTHER_CALLS:
        return partial(OTHER_CALLS[name], make_collisions(rows))
    hits, settings = CASES[name](rows)
    return partial(CLUSTER, hits, **settings)


def measure_case(name: str, sizes: list[int]) -> list[object]:
    row: list[object] = [name]
    for rows in sizes:
        call = prepare_call(name, rows)
        tuned_call = prepare_call(TIME_SERIES if name.startswith(f"{TIME_SERIES},") else PLAIN, rows)
        time_s, tuned_s = measure_interleaved_s([call, tuned_call], 2, int(np.clip(2e5 // rows, 1, 60)))
        row += [time_s * 1e6 if rows < 1000 else time_s / rows * 1e9, time_s / tuned_s]
    added_bytes = measure_added_bytes(call)
    return [*row, added_bytes and added_bytes / rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects cases by name")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    arguments = parser.parse_args()
    pa.set_cpu_count(1)
    print(f"The tuned case is `{PLAIN}` (cms_pu50), and `{TIME_SERIES}` for the rows that extend it.\n")
    header = ["Input"]
    for rows in arguments.sizes:
        header += [f"{rows:,} hits, {'µs' if rows < 1000 else 'ns a hit'}", "Times tuned"]
    names = [name for name in CASES | OTHER_CALLS if re.search(arguments.pattern, name)]
    print_table([*header, "Added bytes a hit"], (measure_case(name, arguments.sizes) for name in names))


if __name__ == "__main__":
    main()
