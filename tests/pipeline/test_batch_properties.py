"""Seeded random hits, settings, disorder and batch sizes: every path gives the result of one batch."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.pipeline import limits
from hitmill.readers import Upload
from hitmill.writers import encode_table
from support.batches import (
    TYPES,
    assert_same_result,
    cluster_in_one_batch,
    cluster_in_parts,
    cluster_to_files,
    limit_target_memory,
    make_random_case,
)

SIZES = (2, 3, 7, 20, 50)


@pytest.mark.parametrize("types", TYPES)
def test_cluster_file_matches_one_batch(tmp_path, monkeypatch, set_batch_rows, types):
    for seed in range(40):
        columns, settings = make_random_case(seed, types)
        set_batch_rows(SIZES[seed % 5])
        monkeypatch.setattr(limits, "SPILL_BYTES", 0 if seed % 3 else 2**20)
        result = cluster_to_files(tmp_path, columns, threads=1 + seed % 4, **settings)
        assert_same_result(result, cluster_in_one_batch(columns, **settings))


@pytest.mark.parametrize("types", TYPES)
def test_overlapping_time_batches_match_one_batch(tmp_path, monkeypatch, set_batch_rows, types):
    cases = (make_random_case(seed, types) for seed in range(500, 545))
    for index, (columns, settings) in enumerate(case for case in cases if "time" in case[0]):
        events = columns.pop("event")
        rows = np.flatnonzero(events == events[0])
        columns = {name: column[rows] for name, column in columns.items()}
        set_batch_rows(SIZES[index % 4])
        monkeypatch.setattr(limits, "MAX_OVERLAP_FRACTION", (0.7, 1.5, np.inf)[index % 3])
        expected = cluster_in_one_batch(columns, **settings)
        assert_same_result(cluster_to_files(tmp_path, columns, threads=1 + index % 2, **settings), expected)
        assert_same_result(hitmill.cluster(tmp_path / "hits.parquet", device="cpu", **settings), expected)


def test_streamed_file_matches_one_batch(tmp_path, set_batch_rows, target):
    for seed in range(100, 120):
        columns, settings = make_random_case(seed)
        set_batch_rows(SIZES[2 + seed % 3])
        pq.write_table(pa.table(columns), tmp_path / "hits.parquet")
        result = hitmill.cluster(tmp_path / "hits.parquet", device=target, **settings)
        assert_same_result(result, cluster_in_one_batch(columns, **settings))


def test_partitioned_table_matches_one_batch(set_batch_rows, target):
    for seed in range(200, 230):
        columns, settings = make_random_case(seed)
        set_batch_rows(SIZES[2 + seed % 3])
        assert_same_result(
            hitmill.cluster(columns, device=target, **settings), cluster_in_one_batch(columns, **settings)
        )


@pytest.mark.parametrize("location", ["host", "device"])
def test_out_of_memory_splitting_matches_one_batch(monkeypatch, gpu, location):
    monkeypatch.setattr("hitmill.kernels.pixel.lookup.MAX_SMALL_GRID_CELLS", 0)  # A mask must fit the limit.
    failure_count = 0
    for seed in range(300, 325):
        columns, settings = make_random_case(seed)
        limited_target = limit_target_memory(gpu, SIZES[3 + seed % 2])
        expected = cluster_in_one_batch(columns, **settings)
        if location == "device":
            columns = {name: gpu.upload(column) for name, column in columns.items()}
        assert_same_result(hitmill.cluster(columns, device=limited_target, **settings), expected)
        failure_count += len(limited_target.failed_uploads)
    assert failure_count > 50


@pytest.mark.parametrize("types", TYPES)
def test_parts_match_one_batch(set_batch_rows, types):
    counts = []
    for seed in range(400, 460):
        columns, settings = make_random_case(seed, types)
        set_batch_rows(SIZES[seed % 5])
        upload = Upload(b"".join(encode_table(pa.table(columns), "arrow" if seed % 2 else "parquet")))
        result, plan = cluster_in_parts(2 + seed % 7, upload, in_place=seed % 4 != 1, **settings)
        assert (plan.decoded is None) == (seed % 4 == 3)
        assert_same_result(result, cluster_in_one_batch(columns, **settings))
        counts.append(len(plan.parts))
    assert sum(count > 1 for count in counts) > 30
