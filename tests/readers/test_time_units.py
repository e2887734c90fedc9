"""Stated units of time, which are converted for a detector whose times are in ns."""

import numpy as np
import pytest

import hitmill
from hitmill.readers import Upload

PIXELS = {"x": [1, 2], "y": [1, 1]}


def read_times(hits, **settings):
    return hitmill.read(hits, detector="timepix3", **settings)["time"]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("toa [s]", [0.001, 0.001000025], [1_000_000.0, 1_000_025.0]),
        ("ToA (seconds)", [1, 2], [10**9, 2 * 10**9]),
        ("time_us", [1, 2], [1000, 2000]),
        ("timeMs", [1, 2], [10**6, 2 * 10**6]),
        ("t [\u00b5s]", [0.5, 2.0], [500.0, 2000.0]),
        ("toa_ps", [1500, 2000], [1.5, 2.0]),
        ("ToA [25 ns]", [1, 2], [25, 50]),
        ("time_ns", [1, 2], [1, 2]),
        ("time", np.array([1, 2], "m8[ms]"), [10**6, 2 * 10**6]),
        ("timestamp", np.array([2**50 + 1, 2], "M8[us]"), [(2**50 + 1) * 1000, 2000]),
    ],
)
def test_stated_unit_is_converted_to_ns(name, values, expected):
    for hits in (PIXELS | {name: values}, hitmill.read(PIXELS | {name: values})):
        times = read_times(hits).to_pylist()
        assert (times, type(times[0])) == (expected, type(expected[0]))


def test_other_detectors_keep_the_input_unit():
    assert hitmill.read(PIXELS | {"toa [s]": [1, 2]}, time_window=0.5)["time"].to_pylist() == [1, 2]


def test_units_row_and_tof_are_converted():
    hits = hitmill.read(Upload(b"x,y,toa,tof\npx,px,[us],ms\n1,1,3,2\n"), detector="timepix3")
    assert hits.select(["time", "tof"]).to_pydict() == {"time": [3000], "tof": [2e6]}


def test_conversion_keeps_differences_of_exactly_one_window():
    ticks = np.random.default_rng(2).integers(0, 60 * 640_000_000, 1000)
    seconds = [float(f"{tick * 15625}e-13") for tick in ticks.tolist()]
    assert read_times({"x": ticks, "y": ticks, "toa_s": seconds}).to_pylist() == (ticks * 1.5625).tolist()


@pytest.mark.parametrize("coarse_name", ["ToA", "TOA_Combined"])
def test_coarse_and_fine_counters_are_combined(coarse_name):
    hits = PIXELS | {"FToA": np.array([3, 9], np.uint8), "tot": [1, 1]}
    if coarse_name == "TOA_Combined":
        hits |= {"TOA": [5, 6], "TOA_Extension": [0, 1], "hit_index": [0, 1]}
    hits[coarse_name] = np.array([0, 4001], np.uint16)
    assert read_times(hits).to_pylist() == [-4.6875, 100_010.9375]


def test_time_in_ns_is_preferred_to_counters():
    assert read_times(PIXELS | {"toa": [1, 2], "ftoa": [3, 4], "toa_ns": [20.5, 40.5]}).to_pylist() == [
        20.5,
        40.5,
    ]


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"toa [s]": [1, 2]}, {"time_window": 2e-7}, "time_window=2e-07 is less than 1 ns"),
        (
            {"toa [s]": [1, 2]},
            {"stages": [{"radius": 10, "time_window": 1e-5}]},
            r"stages\[0\]\.time_window=1e-05 is less than 1 ns",
        ),
        ({"toa [ticks]": [1, 2]}, {}, "unit 'ticks'.*set `time_window`"),
        ({"toa [s]": [1, 2**40]}, {}, "row 1: .* overflows 64 bits"),
        ({"ts": [1, 2]}, {}, "needs a `time` column"),
    ],
)
def test_ambiguous_time_is_refused(columns, settings, message):
    with pytest.raises(hitmill.InputError, match=message):
        read_times(PIXELS | columns, **settings)


@pytest.mark.parametrize(("name", "window"), [("toa [ticks]", 8), ("toa [ns]", 0.5), ("toa [s]", 0)])
def test_explicit_window_is_accepted_where_unambiguous(name, window):
    assert len(read_times(PIXELS | {name: [1, 2]}, time_window=window)) == 2
