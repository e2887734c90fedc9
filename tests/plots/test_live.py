"""The histograms of an open stream."""

import numpy as np
import pyarrow as pa

from hitmill.plots.live import MAP_BIN_COUNT, LiveHistograms
from hitmill.workers.stream_histograms import add_clusters, add_hits


def test_growing_hit_map_equals_one_histogram_of_all_hits():
    rng, live, batches = np.random.default_rng(0), LiveHistograms(), []
    for extent in (3, 200, 50, 5000, 10**7):
        batches.append({name: rng.integers(-extent // 3, extent, 500) for name in "xy"})
        add_hits(live, batches[-1], invalid_module=None)
        live = LiveHistograms.decode(pa.py_buffer(live.encode()))
        histogram = live._histograms["hit_map"]
        edges = [axis.low + axis.width * np.arange(axis.bin_count + 1) for axis in histogram.axes]
        expected = np.histogram2d(
            *(np.concatenate([batch[name] for batch in batches]) for name in "xy"), edges
        )[0]
        np.testing.assert_array_equal(histogram.counts, expected)
        assert expected.sum() == 500 * len(batches)
        assert max(expected.shape) <= MAP_BIN_COUNT


def test_growing_spectrum_equals_one_histogram_of_the_finite_values():
    rng, live = np.random.default_rng(0), LiveHistograms()
    chunks = [rng.normal(mean, 10.0**power, 200) for mean, power in [(1, -9), (1, -3), (-5, 0), (1e9, 7)]]
    for chunk in chunks:
        add_clusters(live, pa.table({"tof": pa.chunked_array([chunk, [np.nan, np.inf, -np.inf]])}))
    histogram = live._histograms["tof"]
    edges = histogram.axes[0].low + histogram.axes[0].width * np.arange(histogram.axes[0].bin_count + 1)
    np.testing.assert_array_equal(histogram.counts, np.histogram(chunks, edges)[0])
    assert histogram.counts.sum() == 800
