"""Thresholds, estimators, the radius and stages: single cases, invalid settings and real files."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill import InputError
from hitmill.kernels.pixel import cell_tree
from hitmill.pipeline import limits, stage_merger
from hitmill.schemas.settings import parse_settings
from support.batches import assert_same_result, cluster_in_parts, cluster_to_files
from support.pixel_reference import make_hits
from support.shared import get_real_file

TIME_WALK = {"a": 778, "b": 4, "c": -9}
PHOTONS = {"weighting": "none", "min_size": 2, "max_size": 64, "time_walk": TIME_WALK}
NEUTRONS = {"radius": 10, "time_window": 10000, "weighting": "none"}


def test_strip_sensor_has_two_thresholds():
    strips = {"strip": list(range(9)), "adc": [-3, 5, 12, 4, 1, 6, 7, -1, 30]}
    result = hitmill.cluster(strips, columns="x=strip,y=", min_hit_charge=4, min_seed_charge=10)
    assert result.labels.tolist() == [-1, 0, 0, 0, -1, -1, -1, -1, 1]
    assert (result.counters.hits_below_threshold, result.counters.hits_cut) == (3, 2)


def test_threshold_uses_calibrated_charge_and_time_walk_uses_raw_charge():
    hits = make_hits([(0, 0, 10, 100.0), (1, 0, 20, 100.0)])
    calibration = {"x": [0, 1], "y": [0, 0], "gain": [5.0, 0.5]}
    walk = {"a": 100, "b": 0, "c": 0}
    result = hitmill.cluster(hits, calibration=calibration, min_hit_charge=15, time_window=1, time_walk=walk)
    assert result.labels.tolist() == [0, -1]
    assert result.clusters.select(["charge", "time"]).to_pylist() == [{"charge": 50.0, "time": 90.0}]


def test_time_walk_rejects_only_hits_that_take_part_and_have_no_delay():
    hits = make_hits([(0, 0, 9, 0.0), (5, 0, 3, 0.0)])
    settings = {"time_window": 1, "time_walk": {"a": 6, "b": -3, "c": 0}}
    with pytest.raises(InputError, match=r"'charge', row 1: 3 .*charge \+ b must be above 0"):
        hitmill.cluster(hits, **settings)
    assert hitmill.cluster(hits, min_hit_charge=4, **settings).clusters["time"].to_pylist() == [-1.0]


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"min_hit_charge": 0}, "min_hit_charge"),
        ({"min_seed_charge": 1}, "min_seed_charge"),
        ({"max_charge": 0}, "max_charge"),
        ({"time_walk": TIME_WALK}, "time_walk"),
        ({"time_estimator": "seed"}, "time_estimator"),
        ({"stages": [NEUTRONS | {"min_charge": 2}]}, "min_charge"),
    ],
)
def test_charge_setting_without_charge_column_is_rejected(settings, name):
    with pytest.raises(InputError, match=f"`{name}` needs a `charge` column"):
        hitmill.cluster({"x": [1], "y": [1], "time": [0]}, time_window=1, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_hit_charge": -1}, "min_hit_charge=-1"),
        ({"weight_offset": -1}, "weight_offset=-1"),
        ({"radius": float("nan")}, "radius=nan"),
        ({"radius": 3, "reach_x": 2}, "`radius` replaces `reach_x`"),
        ({"time_walk": TIME_WALK}, "`time_walk` needs `time_window`"),
        ({"time_estimator": "seed"}, "`time_estimator` needs `time_window`"),
        ({"time_walk": "778,4,-9"}, "write NAME=VALUE"),
        ({"time_walk": "a=1,b=2"}, "time_walk.c is required"),
        ({"stages": "weighting=none"}, r"stages\[0\].radius is required"),
        ({"stages": "radius=1;radius=2,size=3"}, r"stages\[1\].size does not exist; choose from radius"),
        ({"stages": "radius=1,time_window=-1"}, r"stages\[0\].time_window='-1'"),
        ({"stages": "radius=1,radius=2"}, "separate stages with a semicolon"),
        ({"stages": [NEUTRONS]}, "needs `time_window` in the pass before"),
        ({"stages": [{"radius": 1}] * 9}, "at most 8"),
    ],
)
def test_invalid_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        parse_settings(settings)


def test_text_forms_equal_python_values():
    stages = [NEUTRONS, {"radius": 2.5}]
    expected = parse_settings({"time_walk": TIME_WALK, "stages": stages}, "timepix3")
    pairs = {
        "time_walk": "a=778, b=4, c=-9",
        "stages": "radius=10,time_window=10000,weighting=none; radius=2.5",
    }
    for text in pairs, {"time_walk": json.dumps(TIME_WALK), "stages": json.dumps(stages)}:
        assert parse_settings(text, "timepix3") == expected
    assert parse_settings(json.loads(expected.model_dump_json())) == expected


@pytest.mark.parametrize(
    ("x", "settings", "message"),
    [
        (0.5, {}, "0.5 is not a whole number.*`radius`"),
        (0.5, {"radius": 2, "mask": [(1, 1)]}, "0.5 is not a whole number"),
        (np.inf, {"radius": 2}, "column 'x', row 1: inf is not valid"),
        (np.nan, {"radius": 2}, "column 'x', row 1"),
    ],
)
def test_invalid_float_position_is_rejected(x, settings, message):
    with pytest.raises(InputError, match=message):
        hitmill.cluster({"x": [1.0, x], "y": [1, 1]}, **settings)


def test_stage_that_would_merge_a_whole_run_is_rejected():
    with pytest.raises(InputError, match="Set `time_window` in each stage"):
        hitmill.cluster(make_hits([(0, 0, 1, 0.0)]), time_window=1, stages=[{"radius": 3}])


@pytest.mark.parametrize("connectivity", [4, 8])
def test_dense_hits_with_large_reach_need_few_chains(monkeypatch, connectivity):
    chain_counts = []

    def count_chains(target, tree, reach, window, link_sorted_hits=cell_tree._link_sorted_hits):
        chain_counts.append(target.scan(cell_tree.starts_chain, tree.hit_count, tree, reach, window)[-1])
        return link_sorted_hits(target, tree, reach, window)

    monkeypatch.setattr(cell_tree, "_link_sorted_hits", count_chains)
    x, y = np.divmod(np.random.default_rng(0).permutation(90_000).astype(np.uint32), 300)
    hits = {"x": (x + 1000 * (x >= 200)).astype(np.uint16), "y": y.astype(np.uint16)}
    result = hitmill.cluster(hits, device="cpu", reach_x=1000, reach_y=1000, connectivity=connectivity)
    assert sorted(result.clusters["size"].to_pylist()) == [30_000, 60_000]
    assert 2 <= max(chain_counts) <= (2 if connectivity == 8 else 600)


@pytest.fixture(scope="module")
def lanl_run():
    return get_real_file("lanl_neutron_part1.tpx3")


def test_lanl_photons_are_earlier_with_time_walk(lanl_run):
    corrected = hitmill.cluster(lanl_run, **PHOTONS).clusters["time"].to_numpy()
    raw = hitmill.cluster(lanl_run, **PHOTONS | {"time_walk": None}).clusters["time"].to_numpy()
    assert len(corrected) == 50_321
    assert (raw - corrected).mean() == pytest.approx(35.091, abs=5e-4)


def test_lanl_neutrons_and_spectrum(cluster, lanl_run):
    result = cluster(lanl_run, **PHOTONS, stages=[NEUTRONS])
    sizes, tof = (result.clusters[name].to_numpy() for name in ("size", "tof"))
    assert (len(sizes), (sizes > 1).sum(), (sizes**2).sum()) == (22_667, 6_599, 286_617)
    assert np.histogram(tof, 5, (0, 5e6))[0].tolist() == [7_487, 2_694, 3_588, 3_758, 1_952]
    assert np.isnan(tof).sum() == 1
    assert result.counters.hits_clustered == (result.labels >= 0).sum()


def test_cluster_table_as_input_gives_result_of_stage(lanl_run):
    photons = hitmill.cluster(lanl_run, shape=True, **PHOTONS)
    neutrons = hitmill.cluster(photons.clusters, **NEUTRONS)
    expected = hitmill.cluster(lanl_run, **PHOTONS, stages=[NEUTRONS])
    np.testing.assert_array_equal(np.append(neutrons.labels, -1)[photons.labels], expected.labels)
    assert neutrons.clusters.column_names == expected.clusters.column_names
    for name in expected.clusters.column_names:
        np.testing.assert_allclose(neutrons.clusters[name], expected.clusters[name], rtol=1e-12, atol=1e-6)


def test_streamed_stage_holds_only_a_few_batches(lanl_run, tmp_path, monkeypatch):
    settings, batch_lengths = PHOTONS | {"stages": [NEUTRONS]}, []
    expected = hitmill.cluster(lanl_run, **settings)

    def record_batch(batch, *arguments, cluster_batch=stage_merger.cluster_with_splitting, **options):
        batch_lengths.append(batch.hit_count)
        return cluster_batch(batch, *arguments, **options)

    monkeypatch.setattr(stage_merger, "cluster_with_splitting", record_batch)
    monkeypatch.setattr(limits, "WRITER_BATCH_ROWS", 10_000)
    assert_same_result(cluster_to_files(tmp_path, lanl_run, **settings), expected)
    assert sum(batch_lengths) == 50_321
    assert max(batch_lengths) < 10_000
    assert_same_result(cluster_in_parts(5, lanl_run, **settings)[0], expected)


@pytest.mark.parametrize("batch_rows", [10**6, 60_000])
def test_photons_are_not_downloaded_between_stages(lanl_run, tmp_path, monkeypatch, batch_rows):
    pytest.importorskip("cupy")
    from support.device_array import statistics
    from support.host_target import HostTarget

    monkeypatch.setattr(limits, "GPU_BATCH_ROWS", batch_rows)
    statistics.clear()
    settings = PHOTONS | {"stages": [NEUTRONS], "tdc": "none"}
    hitmill.cluster_file(lanl_run, tmp_path / "neutrons.parquet", device=HostTarget(), **settings)
    neutron_bytes = pq.read_table(tmp_path / "neutrons.parquet").nbytes
    assert (statistics["hitmill_add_split_terms"] > 1) == (batch_rows < 10**6)
    assert (statistics["bytes_down"] - neutron_bytes) / 50_321 < 12  # A label has 8 bytes, and a row 48.


def test_pybar_tot_code_zero_has_weight_by_default():
    path = get_real_file("pybar_fei4_triggered.h5")
    result, hits = hitmill.cluster(path), hitmill.read(path)
    weights = hits["charge"].to_numpy() + 1.0
    for axis in "xy":
        moments = np.bincount(result.labels, weights * hits[axis].to_numpy())
        np.testing.assert_array_equal(result.clusters[axis], moments / np.bincount(result.labels, weights))
    np.testing.assert_array_equal(result.clusters["charge"], np.bincount(result.labels, weights - 1))
    assert json.loads(result.clusters.schema.metadata[b"hitmill"])["weight_offset"] == 1
    assert_same_result(cluster_in_parts(3, path)[0], result)

    without_offset = hitmill.cluster(path, weight_offset=0).clusters
    differs = [result.clusters[axis].to_numpy() != without_offset[axis].to_numpy() for axis in "xy"]
    assert ((result.clusters["size"].to_numpy() > 1).sum(), np.logical_or(*differs).sum()) == (3_478, 3_024)
