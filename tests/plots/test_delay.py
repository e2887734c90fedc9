"""The point where the peak of the delays meets the floor."""

import re

import numpy as np
import pytest

import hitmill
from hitmill.plots.delay import find_peak_end
from support.figures import get_histogram, make_figures
from support.shared import get_real_file

PEAK_HEIGHT, DECAY_BINS = 20_000, 20


def simulate_counts(seed, window, floor, peak_height=PEAK_HEIGHT):
    return np.random.default_rng(seed).poisson(peak_height * np.exp(-np.arange(window) / DECAY_BINS) + floor)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("window", [400, 60_000])
@pytest.mark.parametrize("floor", [2, 20, 200])
def test_peak_end_is_where_peak_equals_floor(seed, window, floor):
    expected = DECAY_BINS * np.log(PEAK_HEIGHT / floor)
    assert 0.8 * expected <= find_peak_end(simulate_counts(seed, window, floor), window) <= 1.3 * expected


@pytest.mark.parametrize("seed", range(5))
def test_coarse_clock_does_not_end_peak_early(seed):
    counts = simulate_counts(seed, 1600, 20)
    coarse = np.zeros_like(counts)
    coarse[::16] = counts.reshape(-1, 16).sum(1)
    assert 0.8 <= find_peak_end(coarse, 1600) / find_peak_end(counts, 1600) <= 1.25


@pytest.mark.parametrize("seed", range(5))
def test_peak_without_floor_ends_in_its_tail(seed):
    counts = simulate_counts(seed, 5000, 0)
    end = find_peak_end(counts, 5000)
    assert counts[end:].sum() <= 1e-3 * counts.sum()
    assert end <= np.flatnonzero(counts)[-1] + 1


@pytest.mark.parametrize("seed", range(5))
def test_no_peak_end_without_peak_or_with_narrow_window(seed):
    assert find_peak_end(simulate_counts(seed, 5000, 20, peak_height=0), 5000) is None
    for window in (10, 30, 60, 100):
        assert find_peak_end(simulate_counts(seed, window, 20), window) is None


@pytest.mark.parametrize("window", [200, 1000, 10_000, 100_000])
def test_real_run_marks_the_same_point_for_any_window(window):
    result = hitmill.cluster(get_real_file("lanl_neutron_part1.tpx3"), time_window=window)
    figure = make_figures(result)["delay"]
    marked = int(re.match(r"The peak meets the floor at about (\d+) ns", figure["notes"][0])[1])
    assert 140 <= marked <= 200
    assert figure["layout"]["shapes"][-1]["x0"] == marked
    assert figure["layout"]["xaxis"]["title"]["text"].endswith("[ns]")
    assert np.diff(get_histogram(figure)[1]).max() <= marked / 20
