from math import fsum

import numpy as np
import pytest

from hitmill.kernels.pixel import cluster_columns
from hitmill.kernels.pixel.cluster_columns import ClusterColumn
from hitmill.kernels.pixel.reductions import Extreme
from hitmill.pipeline.parts import join_parts, plan_parts, run_part


def test_float_centroid_stays_in_bounding_box(cluster):
    assert cluster({"x": [3], "y": [3], "charge": [0.7]}).clusters.select("xy").to_pylist() == [
        {"x": 3, "y": 3}
    ]
    rng = np.random.default_rng(0)
    x, y = rng.integers(-60, 60, (2, 4000))
    charge = rng.random(4000) * rng.choice([0, 1e-20, 1, 1, 1e9], 4000)
    clusters = cluster({"x": x, "y": y, "charge": charge}, shape=True).clusters
    for axis in "xy":
        low, centroid, high = (clusters[axis + suffix].to_numpy() for suffix in ("_min", "", "_max"))
        assert ((low <= centroid) & (centroid <= high)).all()


def test_centroid_of_float_positions_stays_in_bounding_box(cluster):
    x = np.repeat(np.arange(500) * 3.3 + 0.1, 3)
    hits = {"x": x, "y": -x, "charge": np.random.default_rng(0).integers(1, 99, 1500, np.uint16)}
    clusters = cluster(hits, radius=1).clusters
    assert clusters["x"].to_pylist() == x[::3].tolist()
    assert clusters["y"].to_pylist() == (-x[::3]).tolist()


def test_mean_of_float_positions_is_that_of_their_exact_sum(cluster):
    x, y = np.random.default_rng(0).uniform(0.25, 500, (2, 20, 300))
    hits = {"event": np.repeat(np.arange(20, dtype=np.uint16), 300), "x": x.ravel(), "y": y.ravel()}
    clusters = cluster(hits, radius=1000).clusters
    assert clusters["x"].to_pylist() == [fsum(values) / 300 for values in x]


@pytest.mark.parametrize(
    ("settings", "time", "tof"),
    [
        ({"time_estimator": "seed"}, 6.0, 0.5),
        ({"time_walk": {"a": 40, "b": 0, "c": 1}}, -6.0, 89.0),
        ({"time_walk": "a=40,b=0,c=1", "time_estimator": "seed"}, 3.0, -2.5),
    ],
)
def test_tof_follows_cluster_time(cluster, settings, time, tof):
    hits = {
        "x": [1, 2, 3],
        "y": [1] * 3,
        "charge": [10, 4, 20],
        "time": [4.0, 5.0, 6.0],
        "tof": [99, 100, 0.5],
    }
    clusters = cluster(hits, time_window=1, **settings).clusters
    assert clusters.select(["time", "tof"]).to_pylist() == [{"time": time, "tof": tof}]


def test_tof_is_that_of_earliest_hit(cluster):
    hits = {"x": [1, 2, 7, 8], "y": [1] * 4, "time": [5.0, 4.0, 1.0, 2.0], "tof": [0.5, 9.0, np.nan, 0.0]}
    np.testing.assert_array_equal(cluster(hits, time_window=2).clusters["tof"], [9.0, np.nan])


@pytest.mark.parametrize("part_count", [1, 7])
def test_declared_column_is_right_where_clusters_cross_batches(monkeypatch, part_count):
    last_time = Extreme("last_time", "time", is_maximum=True)
    column = ClusterColumn("time", Extreme("last_x", "x", among=last_time))
    monkeypatch.setitem(cluster_columns.OPTIONAL_COLUMNS, "last_x", column)
    rng = np.random.default_rng(1)
    x, y, charge = rng.integers(1, 6, (3, 3000), np.uint16)
    hits = {"x": x, "y": y, "charge": charge, "time": np.arange(3000.0)}
    plan = plan_parts(part_count, hits=hits, time_window=8)
    assert len(plan.parts) == part_count
    result = join_parts([run_part(*part, device="cpu", time_window=8) for part in zip(*plan, strict=True)])
    expected = dict(zip(result.labels.tolist(), x.tolist(), strict=True))  # The last hit of a label wins.
    assert result.clusters["last_x"].to_pylist() == [expected[label] for label in range(len(expected))]
