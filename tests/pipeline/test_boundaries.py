"""Clusters that cross the boundary of a batch or a file."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.detectors.pixel.boundary_merge import BoundaryMerger
from hitmill.detectors.pixel.relabeling import PixelMerger
from hitmill.simulate import timepix3
from support.batches import assert_same_result, cluster_in_one_batch, cluster_in_parts, cluster_to_files
from support.pixel_reference import make_hits
from support.shared import get_real_file


def make_time_series(x, charge=1, y=0, time=None):
    """By default a hit every 10."""
    time = 10 * np.arange(len(x)) if time is None else time
    columns = np.broadcast_arrays(x, y, charge, time)
    return dict(zip(("x", "y", "charge", "time"), map(np.array, columns), strict=True))


def test_cluster_across_file_boundary_is_merged(tmp_path, set_batch_rows, batches, target):
    files = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    pq.write_table(pa.table(make_hits([(5, 5, 10, 990), (50, 50, 1, 995)])), files[0])
    pq.write_table(pa.table(make_hits([(6, 5, 30, 1010)])), files[1])
    set_batch_rows(2)
    result = cluster_to_files(tmp_path, files, device=target, time_window=200)
    assert sorted(batch.hit_count for batch in batches) == [1, 2]
    assert result.clusters.select(["size", "charge", "x"]).to_pylist() == [
        {"size": 2, "charge": 40, "x": 5.75},
        {"size": 1, "charge": 1, "x": 50},
    ]
    assert result.labels.tolist() == [0, 1, 0]


def test_output_is_written_while_input_is_read(tmp_path, monkeypatch, set_batch_rows):
    """Nothing waits for the end of the input, so memory cannot grow with it."""
    pairs, delays = 500, []
    hits = make_time_series(np.tile([0, 1], pairs), time=(1000 * np.arange(pairs)[:, None] + [0, 10]).ravel())
    drain = PixelMerger.drain

    def record_call(self, frontier, complete_row_count):
        for chunk in drain(self, frontier, complete_row_count):
            delays.append(self.counters.hits_in - chunk.rows.stop)
            yield chunk

    monkeypatch.setattr(PixelMerger, "drain", record_call)
    set_batch_rows(25)
    result = cluster_to_files(tmp_path, hits, time_window=200)
    assert result.clusters["size"].to_pylist() == [2] * pairs
    assert len(delays) == 40
    assert max(delays) <= 25


def test_open_cluster_carries_only_boundary_hits(tmp_path, monkeypatch, set_batch_rows):
    hits, carried, close = make_time_series(np.arange(3000)), [], BoundaryMerger.close_fragments

    def record_call(self, frontier):
        carried.append(self.boundary_hit_count)
        return close(self, frontier)

    monkeypatch.setattr(BoundaryMerger, "close_fragments", record_call)
    set_batch_rows(100)
    result = cluster_to_files(tmp_path, hits, time_window=10, shape=True)
    assert result.clusters.select(["size", "x", "x_max"]).to_pylist() == [
        {"size": 3000, "x": 1499.5, "x_max": 2999}
    ]
    assert_same_result(result, cluster_in_one_batch(hits, time_window=10, shape=True))
    assert len(carried) == 30
    assert max(carried) <= 5


@pytest.mark.parametrize(
    ("hits", "settings", "sizes"),
    [
        (make_time_series([0, 1, 2, 3, 9]), {"min_size": 4}, [4]),
        (make_time_series([0, 1, 2, 3, 9], charge=5), {"min_charge": 20}, [4]),
        (make_time_series([0, 1, 2, 3, 9], charge=5), {"min_charge": 21}, []),
        (make_time_series([0, 5, 1, 9, 2, 6]), {"max_clusters": 2}, [3, 2]),
        (make_time_series([0, 4, 1, 3, 2]), {}, [5]),
        (make_time_series([0, 1, 2, 3], charge=[0, 0, 0, 7]), {}, [4]),
        (make_time_series([0, 1, 2, 3], charge=0), {}, [4]),
        (make_time_series([0, 1, 1, 2], time=[0, 10, 10, 20]), {"duplicates": "drop"}, [1, 1]),
        (make_time_series(2**40 + np.arange(6), charge=2**60 + np.arange(6)), {}, [6]),
        (make_time_series(-(2**62) - np.arange(6), time=2**62 + np.arange(6)), {}, [6]),
    ],
    ids=[
        *["size cut", "charge cut passed", "charge cut failed", "max_clusters", "a late bridge"],
        *["charge in one batch", "no charge", "duplicates", "moments that wrap", "huge ticks"],
    ],
)
def test_settings_apply_to_merged_cluster(tmp_path, set_batch_rows, hits, settings, sizes):
    set_batch_rows(1)
    settings = {"time_window": 200, "shape": True, **settings}
    result = cluster_to_files(tmp_path, hits, **settings)
    assert result.clusters["size"].to_pylist() == sizes
    assert_same_result(result, cluster_in_one_batch(hits, **settings))


def test_charge_overflow_in_merge_raises(tmp_path, set_batch_rows):
    set_batch_rows(1)
    with pytest.raises(hitmill.InputError, match=r"'charge': a cluster's charge exceeds 2\^63"):
        cluster_to_files(tmp_path, make_time_series([0, 1], charge=2**62), time_window=200)


def test_fragments_are_calibrated_and_masked(tmp_path, set_batch_rows, target):
    hits = make_time_series([0, 7, 1, 7, 2, 3], charge=[3, 9, 4, 9, 5, 6])
    gains = {"x": [0, 1, 2, 3], "y": [0] * 4, "gain": [0.5, 2.0, 3.0, 0.25]}
    settings = {"time_window": 200, "mask": [(7, 0)], "calibration": gains}
    set_batch_rows(2)
    result = cluster_to_files(tmp_path, hits, device=target, **settings)
    assert result.clusters["charge"].to_pylist() == [26]
    assert_same_result(result, cluster_in_one_batch(hits, **settings))


def test_cms_cuts_and_skipped_rows(tmp_path, set_batch_rows):
    hits = pq.read_table(Path(__file__).parents[1] / "pixel" / "reference" / "invalid_module.digis.parquet")
    pq.write_table(hits, tmp_path / "cms.parquet")
    set_batch_rows(len(hits) // 9)
    expected = cluster_in_one_batch(hits, detector="cms-phase1", max_clusters=20)
    assert (
        min(expected.counters.hits_invalid, expected.counters.hits_cut, expected.counters.hits_overflow) > 0
    )
    assert_same_result(
        cluster_to_files(tmp_path, tmp_path / "cms.parquet", detector="cms-phase1", max_clusters=20), expected
    )


def test_first_hundred_overflows_are_listed(tmp_path, set_batch_rows):
    hits = make_time_series(np.tile([0, 5, 9], 130)) | {"event": np.arange(390) // 3}
    expected = cluster_in_one_batch(hits, time_window=5, max_clusters=1)
    assert len(expected.counters.overflows) == 100
    for rows in (2, 50):
        set_batch_rows(rows)
        assert_same_result(cluster_to_files(tmp_path, hits, time_window=5, max_clusters=1), expected)


@pytest.mark.parametrize("source", ["simulated", "real"])
def test_raw_run_has_same_tof_on_every_path(tmp_path, set_batch_rows, batches, source):
    if source == "real":
        run = get_real_file("lanl_neutron_part1.tpx3")
    else:
        run = tmp_path / "run.tpx3"
        run.write_bytes(b"".join(timepix3.generate_words(1, 60_000)))
    expected = cluster_in_one_batch(run, shape=True)
    assert "tof" in expected.clusters.column_names
    set_batch_rows(9000)
    assert_same_result(cluster_to_files(tmp_path, run, shape=True), expected)
    assert_same_result(hitmill.cluster(run, shape=True), expected)
    assert len(batches) > 10
    result, plan = cluster_in_parts(3, run, shape=True)
    assert len(plan.parts) == 3
    assert_same_result(result, expected)


def test_late_second_chip_selects_quad_layout(tmp_path, set_batch_rows):
    last = timepix3.encode_pixels(*(np.array([value]) for value in (3, 4, 5, 64 * 60_000)))
    (run := tmp_path / "run.tpx3").write_bytes(
        b"".join([*timepix3.generate_words(1, 60_000), timepix3.add_chunk_headers(last, 2)])
    )
    expected = cluster_in_one_batch(run)
    assert min(expected.clusters["x"].to_pylist()[:100]) > 255
    set_batch_rows(9000)
    assert_same_result(hitmill.cluster(run), expected)
    assert_same_result(cluster_to_files(tmp_path, run), expected)


def test_raw_run_is_clustered_where_it_is_decoded(tmp_path, set_batch_rows, batches, gpu):
    (run := tmp_path / "run.tpx3").write_bytes(b"".join(timepix3.generate_words(1, 6000)))
    expected = cluster_in_one_batch(run, min_size=2)
    set_batch_rows(2000)
    assert_same_result(hitmill.cluster(run, device=gpu, min_size=2), expected)
    assert_same_result(cluster_to_files(tmp_path, run, device=gpu, min_size=2), expected)
    assert len(batches) >= 4
    assert not any(isinstance(batch.columns["x"], np.ndarray) for batch in batches)
