"""What reaches the result on every path, and the options ``labels``, ``output`` and ``overwrite``."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.pipeline import limits
from hitmill.pipeline.api import cluster_to_writers
from hitmill.pipeline.parts import join_parts, join_parts_to_writers, plan_parts, run_part
from hitmill.readers import Upload
from hitmill.simulate import timepix3, tpc
from hitmill.writers import encode_table
from support.batches import (
    assert_same_result,
    cluster_in_one_batch,
    cluster_in_parts,
    cluster_to_files,
    make_random_case,
)


def make_pairs(pair_count):
    """Pairs of adjacent hits, 10 apart in time, with 1000 between pairs."""
    rows = np.arange(2 * pair_count)
    return {"x": rows % 2, "y": 0 * rows, "charge": 1 + rows, "time": 1000 * (rows // 2) + 10 * (rows % 2)}


def make_upload(columns, format_name="arrow"):
    return Upload(b"".join(encode_table(pa.table(columns), format_name)))


class TableRecorder:
    """Keeps the tables that were written since ``open_writers`` was last entered."""

    open_count = 0

    @contextmanager
    def open_writers(self, schemas):
        self.open_count += 1
        self.tables = {name: [schema.empty_table()] for name, schema in schemas.items()}
        yield {name: SimpleNamespace(write=tables.append) for name, tables in self.tables.items()}

    def assert_tables_equal(self, expected):
        assert pa.concat_tables(self.tables["clusters"]).equals(expected.clusters, check_metadata=True)
        labels = pa.concat_tables(self.tables["labels"])["cluster"].to_numpy()
        np.testing.assert_array_equal(labels, expected.labels, strict=True)


def cluster_on_every_path(directory, columns, **settings):
    yield hitmill.cluster(columns, device="cpu", threads=2, **settings)
    yield cluster_to_files(directory, columns, **settings)
    yield hitmill.cluster(directory / "hits.parquet", device="cpu", **settings)
    for format_name in ("arrow", "parquet"):
        result, plan = cluster_in_parts(3, make_upload(columns, format_name), **settings)
        assert len(plan.parts) == 3
        yield result


def test_text_ids_and_unused_columns_reach_every_result(tmp_path, set_batch_rows):
    events = [f"run-{99 - row // 4}" for row in range(120)]
    hits = make_pairs(60) | {"event": events, "module": ["top", "top", "bottom", "bottom"] * 30}
    del hits["time"]
    hits["temperature"] = np.linspace(20, 21, 120)
    set_batch_rows(7)
    for result in cluster_on_every_path(tmp_path, hits, max_clusters=1):
        assert result.clusters["event"].to_pylist() == events[::4]
        assert result.clusters["module"].to_pylist() == ["top"] * 30
        assert [overflow.event for overflow in result.counters.overflows] == events[::4]
        assert result.unused_columns == ["temperature"]
    mask = {"module": ["spare", "top"], "x": [1, 0], "y": [0, 0]}
    for result in cluster_on_every_path(tmp_path, hits, mask=mask):
        assert result.clusters["size"].to_pylist() == [1, 2] * 30
    assert hitmill.cluster(hits).modules["hits"].to_pylist() == [2] * 60


def test_input_tof_reaches_every_result(tmp_path, set_batch_rows):
    hits = make_pairs(50)
    hits["time"] = hits["time"].reshape(-1, 2)[:, ::-1].flatten()  # The second row has the cluster's time.
    hits["tof"] = np.arange(100) / 4
    set_batch_rows(5)
    for result in cluster_on_every_path(tmp_path, hits, time_window=200):
        assert result.clusters["tof"].to_pylist() == hits["tof"][1::2].tolist()


def test_labels_false_changes_only_the_labels(set_batch_rows, target):
    for seed in range(600, 612):
        columns, settings = make_random_case(seed)
        set_batch_rows((7, 1000)[seed % 3 == 0])
        expected = cluster_in_one_batch(columns, **settings)
        expected.labels = None
        for hits in (columns, make_upload(columns, "parquet")):
            assert_same_result(hitmill.cluster(hits, labels=False, device=target, **settings), expected)
        parts = zip(*plan_parts(3, hits=columns, **settings), strict=True)
        results = [run_part(*part, labels=False, device=target, **settings) for part in parts]
        assert_same_result(join_parts(results), expected)


@pytest.mark.parametrize("max_rows", [1000, 30], ids=["fits", "split"])
def test_device_output_equals_host_output(monkeypatch, gpu, max_rows):
    monkeypatch.setattr(limits, "MAX_BATCH_ROWS", max_rows)
    columns, settings = make_random_case(3)
    result = hitmill.cluster(columns, output="device", device=gpu, **settings)
    expected = cluster_in_one_batch(columns, **settings)
    assert len(columns["x"]) > 30
    assert list(result.clusters) == expected.clusters.column_names
    for array in (*result.clusters.values(), result.labels):
        assert hasattr(array, "__cuda_array_interface__")
    assert_same_result(result.to_host(), expected)
    assert result.modules.equals(expected.modules)


def test_device_output_of_raw_run_and_tpc(gpu):
    run = Upload(b"".join(timepix3.generate_words(1, 2000)))
    digits = tpc.simulate(1, tpc.Config(tracks=10, sectors=[0]))
    for hits, settings in ((run, {}), (digits, {"detector": "alice-tpc", "peaks": True})):
        result = hitmill.cluster(hits, output="device", device=gpu, **settings)
        assert all(hasattr(array, "__cuda_array_interface__") for array in result.clusters.values())
        assert_same_result(result.to_host(), cluster_in_one_batch(hits, **settings))


def test_device_output_rejects_text_ids(gpu):
    with pytest.raises(hitmill.InputError, match="text ids of 'module'"):
        hitmill.cluster({"x": [1], "y": [1], "module": ["top"]}, output="device", device=gpu)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "device", "device": "cpu"}, "needs a GPU"),
        ({"output": "clusters.csv"}, "`output` must be 'host' or 'device'"),
        ({"labels": "labels.csv"}, "`labels` must be True or False"),
    ],
)
def test_invalid_output_options_raise(options, message):
    with pytest.raises(hitmill.InputError, match=message):
        hitmill.cluster({"x": [1], "y": [1]}, **options)


def test_cluster_file_replaces_other_data_only_with_overwrite(tmp_path):
    pq.write_table(raw_hits := pa.table(make_pairs(2)), path := tmp_path / "run1.parquet")
    with pytest.raises(hitmill.InputError, match="overwrite=True"):
        hitmill.cluster_file(make_pairs(3), path, time_window=200)
    assert pq.read_table(path) == raw_hits
    hitmill.cluster_file(make_pairs(3), path, overwrite=True, time_window=200)
    hitmill.cluster_file(make_pairs(4), path, time_window=200)
    assert len(pq.read_table(path)) == 4


def test_writers_are_reopened_for_late_hits(tmp_path, set_batch_rows):
    hits = {name: np.roll(column, -1) for name, column in make_pairs(50).items()}
    set_batch_rows(10)
    recorder, options = TableRecorder(), {"spill_directory": tmp_path, "label_dtype": np.int32}
    outcome = cluster_to_writers(make_upload(hits), recorder.open_writers, time_window=200, **options)
    expected = cluster_in_one_batch(hits, time_window=200)
    assert (recorder.open_count, outcome.counters) == (2, expected.counters)
    recorder.assert_tables_equal(expected)


def test_parts_are_written_while_they_are_joined(tmp_path, set_batch_rows):
    set_batch_rows(10)
    hits, recorder, written_counts = make_pairs(50), TableRecorder(), []

    def run_parts():
        for part in zip(*plan_parts(5, hits=hits, time_window=200), strict=True):
            written_counts.append(sum(map(len, recorder.tables["labels"])) if recorder.open_count else 0)
            yield run_part(*part, time_window=200)

    join_parts_to_writers(run_parts(), recorder.open_writers, spill_directory=tmp_path, label_dtype=np.int32)
    recorder.assert_tables_equal(cluster_in_one_batch(hits, time_window=200))
    assert len(written_counts) == 5
    assert written_counts[-1] >= 60


def test_writer_limits_raise(tmp_path, set_batch_rows):
    set_batch_rows(10)
    hits, options = make_pairs(200), {"spill_directory": tmp_path, "max_buffered_rows": 30}
    upload, open_writers = make_upload(hits), TableRecorder().open_writers
    assert cluster_to_writers(upload, open_writers, time_window=200, **options).counters.clusters == 200
    with pytest.raises(hitmill.InputError, match="More than 30 hits would have to be in memory"):
        cluster_to_writers(upload, open_writers, columns={"time": None}, **options)
    with pytest.raises(hitmill.InputError, match="more clusters than int8 labels"):
        cluster_to_writers(upload, open_writers, label_dtype=np.int8, time_window=200, **options)


def test_mask_lines_and_calibration_without_pixels(tmp_path, target):
    hits = {"module": [0, 0, 0, 1, 1], "x": [1, 5, 9, 1, 3], "y": [1, 7, 2, 1, 3], "charge": [10] * 5}
    hits = {name: np.array(column, np.uint16) for name, column in hits.items()}
    (mask := tmp_path / "mask.txt").write_text("c 5\nr 2\nc 65537\np 3 3\n")
    assert hitmill.cluster(hits, mask=mask, device=target).labels.tolist() == [0, -1, -1, 1, -1]
    for calibration, charges in [
        ({"gain": [2.0]}, [20] * 5),
        ({"module": [1, 0], "gain": [3.0, 0.5]}, [5, 5, 5, 30, 30]),
    ]:
        assert (
            hitmill.cluster(hits, calibration=calibration, device=target).clusters["charge"].to_pylist()
            == charges
        )
    with pytest.raises(hitmill.InputError, match="row 3: the calibration has no usable constants"):
        hitmill.cluster(hits, calibration={"module": [0, 1], "gain": [1.0, np.nan]}, device=target)
