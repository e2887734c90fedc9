"""The unsorted index for time series, against the connected components of all pairs of hits."""

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

import hitmill
from hitmill.kernels.pixel import time_series
from hitmill.kernels.pixel.adjacency import PixelHits, Reach, create_window, is_adjacent
from hitmill.kernels.targets.cpu import CpuTarget

SQUARE = Reach(np.uint64(1), np.uint64(1), True)
REACHES = [SQUARE, SQUARE._replace(corners=False), SQUARE._replace(x=np.uint64(0))]
REACHES += [Reach(np.uint64(0), np.uint64(0), True)]
CPU = CpuTarget(threads=1)


def label_all_pairs(hits, reach, width):
    dx, dy = (abs(values.astype(int)[:, None] - values) for values in hits[:2])
    is_simultaneous = np.maximum.outer(hits.time, hits.time) - np.minimum.outer(hits.time, hits.time) <= width
    return connected_components(is_adjacent(reach, dx, dy) & is_simultaneous, directed=False)[1]


def generate_hits(rng, time, side):
    x, y = rng.integers(1000, 1000 + side, (2, len(time)), np.uint16)
    return PixelHits(x, y, time=time)


def get_ranges(hits):
    return {name: (int(values.min()), int(values.max())) for name, values in zip("xy", hits, strict=False)}


def label_hits(hits, reach, width):
    labels, window = np.empty(len(hits.x), np.int32), create_window(hits.time, width)
    cluster_count = time_series.label_time_series(CPU, hits, reach, window, get_ranges(hits), labels)
    assert cluster_count in (None, labels.max() + 1)
    return None if cluster_count is None else labels


@pytest.mark.parametrize("seed", range(96))
def test_labels_equal_the_components_of_all_pairs(seed, monkeypatch):
    """Whole times give many ties at the window. A late last hit makes the keys coarser than the window."""
    monkeypatch.setattr(time_series, "SPARE_SEARCH_STEPS", 2**40)
    rng = np.random.default_rng(seed)
    count, width, reach = int(rng.integers(1, 700)), rng.choice([0, 1, 8, 20]), REACHES[seed // 2 % 4]
    time = np.cumsum(rng.integers(rng.choice([2, 4, 12]), size=count))
    time += rng.integers(rng.choice([1, 10, 60]), size=count)
    time[-1] += rng.choice([0, 2**25, 3**17, 2**27, 3**18, 2**29, 3**19, 2**40])
    hits = generate_hits(rng, time * 1.0 - 77 if seed % 2 else time + 2**62, rng.choice([3, 6, 12]))
    assert np.array_equal(label_hits(hits, reach, width), label_all_pairs(hits, reach, width))


def test_an_earlier_hit_of_a_near_pixel_is_linked():
    """Rows 0 and 1 share a pixel and are 1.4 windows apart. Only row 2 connects them."""
    hits = PixelHits(np.uint16([5, 5, 6]), np.uint16([5, 5, 5]), time=np.array([0.0, 140, 95]))
    assert label_hits(hits, SQUARE, 100).tolist() == [0, 0, 0]


def test_long_lists_and_infinite_time_spans_are_declined():
    rng = np.random.default_rng(0)
    assert label_hits(generate_hits(rng, rng.random(2000), 2), SQUARE, 0.001) is None
    assert label_hits(generate_hits(rng, np.array([-1e308, 1e308]), 2), SQUARE, 1) is None


@pytest.mark.parametrize(("gap", "late_time", "stops"), [(11, 0, [5003]), (10, 0, []), (11, 5010, [])])
def test_slices_end_only_at_a_pause_in_all_rows(gap, late_time, stops):
    time = np.arange(10_000.0)
    time[5003:] += gap - 1
    time[0] = late_time
    hits, target = generate_hits(np.random.default_rng(0), time, 9), CpuTarget(threads=2, tile_rows=1000)
    slices = time_series.split_time_series(target, hits, SQUARE, create_window(time, 10), get_ranges(hits))
    assert [row_slice.stop for row_slice in slices] == [*stops, len(time)]


def test_a_long_series_is_divided_for_finer_keys_and_keeps_its_labels(monkeypatch):
    monkeypatch.setattr(time_series, "PAUSE_PROBE_ROWS", 20)
    rng = np.random.default_rng(0)
    time = np.repeat(np.arange(100) * 1e7, 6) + rng.integers(30, size=600)
    hits, target = generate_hits(rng, time, 3), CpuTarget(threads=1, tile_rows=200)
    slices = time_series.split_time_series(target, hits, SQUARE, create_window(time, 10), get_ranges(hits))
    assert len(slices) == 6
    result = hitmill.cluster({"x": hits.x, "y": hits.y, "time": time}, time_window=10, device=target)
    assert np.array_equal(result.labels, label_all_pairs(hits, SQUARE, 10))


def test_a_noisy_pixel_costs_one_step_a_hit_and_its_neighbours_steps_are_counted():
    rows = np.arange(20_000)
    noisy = PixelHits(np.zeros(len(rows), np.uint16), np.zeros(len(rows), np.uint16), time=rows * 1000.0)
    assert np.array_equal(label_hits(noisy, SQUARE, 200), rows)
    pairs = noisy._replace(x=np.uint16(rows % 2), time=rows // 2 * 1000.0)
    assert label_hits(pairs, SQUARE, 200) is None
