import numpy as np
import pyarrow as pa
import pytest

from hitmill.plots import occupancy
from hitmill.plots.bins import Axis, HistogramBuilder
from hitmill.plots.columns import subtract_origin, take_rows
from hitmill.plots.occupancy import Occupancy


def fill_histogram(axis, values):
    builder = HistogramBuilder(axis)
    builder.fill(np.array(values))
    return builder.build()


@pytest.mark.parametrize("bin_count", [3, 160, 416, 514])
def test_value_on_edge_falls_in_upper_bin(bin_count):
    histogram = fill_histogram(Axis(-0.5, 1, bin_count), np.arange(bin_count + 1) - 0.5)
    assert (histogram.counts.tolist(), histogram.outside_count) == ([1] * bin_count, 1)


@pytest.mark.parametrize("seed", range(20))
def test_axis_covers_range_within_bin_limit(seed):
    rng = np.random.default_rng(seed)
    low, extent = rng.normal(0, 10.0 ** rng.integers(-3, 9)), 10.0 ** rng.uniform(-3, 12)
    axis = Axis.from_bounds(low, low + extent, 100)
    assert np.flatnonzero(fill_histogram(axis, [low, low + extent]).counts).tolist() == [
        0,
        axis.bin_count - 1,
    ]
    assert 39 <= axis.bin_count <= 102


@pytest.mark.parametrize(("step", "step_count"), [(1, 7), (1, 3333), (1.5625, 1000)])
def test_uniform_discrete_values_do_not_alias(step, step_count):
    histogram = fill_histogram(
        Axis.from_bounds(0, step * step_count, 100, step), step * np.arange(step_count + 1)
    )
    assert len(set(histogram.counts[:-1])) == 1
    assert histogram.outside_count == 0


def test_nan_and_out_of_range_values_count_as_outside():
    histogram = fill_histogram(Axis(0, 1, 2), [-1, 0.5, 1.5, 1.9, 2, 1e308, np.nan])
    assert (histogram.counts.tolist(), histogram.outside_count) == ([1, 2], 4)


def test_subtract_origin_is_exact_for_64_bit_integers():
    assert subtract_origin(np.array([2**64 - 1], np.uint64), 2**64 - 4).tolist() == [3]
    assert subtract_origin(np.array([-(2**63) + 1, 5]), np.array([-(2**63), -2])).tolist() == [1, 7]


def test_take_rows_crosses_chunks():
    column = pa.chunked_array([[0, 10], [], [20, 30, 40], [50]], pa.int64())
    for rows in ([5, 0, 3, 3], [2, 4], []):
        assert take_rows(column, np.array(rows, int)).tolist() == [10 * row for row in rows]


@pytest.mark.parametrize("seed", range(30))
def test_growing_grid_matches_fixed_grid(seed, monkeypatch):
    monkeypatch.setattr(occupancy, "MAX_CELLS", 600)
    rng = np.random.default_rng(seed)
    dtype = (np.int8, np.uint16, np.int64, np.uint64)[seed % 4]
    limits, grid, batches = np.iinfo(dtype), Occupancy(), []
    centre = int(rng.integers(limits.min // 2, limits.max // 2, dtype=dtype))
    for reach in rng.choice([2, 9, 60, 2**63], 4, p=[0.4, 0.3, 0.2, 0.1]).tolist():
        bounds = max(centre - int(reach), limits.min), min(centre + int(reach), limits.max)
        batches.append({name: rng.integers(*bounds, 50, dtype=dtype) for name in "xy"})
        grid.add_hits(batches[-1] | {"module": rng.integers(3, size=50)})

    histogram = grid.build_histogram()
    shifts = [int(np.log2(axis.width)) for axis in histogram.axes]
    bins = [
        [int(value) >> shift for batch in batches for value in batch[name]]
        for name, shift in zip("xy", shifts, strict=True)
    ]
    expected = np.zeros_like(histogram.counts)
    np.add.at(expected, tuple(np.array([index - min(axis) for index in axis]) for axis in bins), 1)
    assert histogram.counts.size <= 600
    assert (histogram.counts == expected).all()
