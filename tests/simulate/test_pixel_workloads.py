import numpy as np
import pytest

import hitmill
from hitmill.readers import Upload
from hitmill.simulate import pixels, timepix3


@pytest.mark.parametrize("workload", pixels.WORKLOADS)
def test_workload_is_deterministic_in_bounds_and_sorted(workload):
    table = pixels.generate(workload, 1, 1)
    assert table.equals(pixels.generate(workload, 1, 1))
    assert not table.equals(pixels.generate(workload, 2, 1))
    assert np.max(table["x"]) < pixels.ROWS
    assert np.max(table["y"]) < pixels.COLS
    assert table["module"].to_pylist() == sorted(table["module"].to_pylist())


def make_raw_run(seed, hits):
    return Upload(b"".join(timepix3.generate_words(seed, hits)), "tpx3")


@pytest.mark.parametrize("hits", [0, 1, 1000])
def test_raw_run_has_requested_hit_count(hits):
    assert len(hitmill.read(make_raw_run(0, hits))) == hits
    assert make_raw_run(0, hits) == make_raw_run(0, hits)


def test_raw_run_matches_measured_statistics():
    run = make_raw_run(1, 600_000)
    time = hitmill.read(run)["time"].to_numpy()
    assert len(time) / np.ptp(time) * 1e9 == pytest.approx(1e7, rel=0.01)
    assert (np.diff(time) < 0).mean() == pytest.approx(0.48, abs=0.03)
    assert (np.maximum.accumulate(time) - time).max() == pytest.approx(421_000, rel=0.05)
    clusters = hitmill.cluster(run).clusters
    sizes = clusters["size"].to_numpy()
    assert (sizes.mean(), (sizes**2).sum() / sizes.sum()) == pytest.approx((4.70, 6.22), rel=0.04)
    assert np.max(clusters["tof"]) == pytest.approx(5e7, rel=0.01)
