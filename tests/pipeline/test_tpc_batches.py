"""The TPC in batches of whole events or sectors."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.readers import Upload
from hitmill.simulate.tpc import Config, simulate
from hitmill.writers import encode_table
from support.batches import (
    assert_same_result,
    cluster_in_one_batch,
    cluster_in_parts,
    cluster_to_files,
    limit_target_memory,
)

SETTINGS = {"detector": "alice-tpc", "peaks": True, "max_peaks": 60, "max_clusters": 40}


@pytest.fixture(scope="module")
def digits():
    return simulate(1, Config(events=4, tracks=40, sectors=range(4), time_bins=100))


def shuffle_rows(table):
    return table.take(np.random.default_rng(1).permutation(len(table)))


@pytest.mark.parametrize("in_order", [True, False])
def test_cluster_file_matches_one_batch(tmp_path, set_batch_rows, batches, digits, in_order):
    pq.write_table(digits if in_order else digits[::-1], tmp_path / "digits.parquet")
    set_batch_rows(len(digits) // 20)
    expected = cluster_in_one_batch(digits, **SETTINGS)
    assert {overflow.kind for overflow in expected.counters.overflows} == {"peak", "cluster"}
    assert_same_result(cluster_to_files(tmp_path, tmp_path / "digits.parquet", **SETTINGS), expected)
    assert len(batches) == 4 or not in_order


@pytest.mark.parametrize("in_order", [True, False])
def test_one_event_is_split_by_sector(set_batch_rows, digits, in_order):
    event = digits[: np.count_nonzero(np.asarray(digits["event"]) == 0)]
    set_batch_rows(len(event) // 20)
    upload = Upload(b"".join(encode_table(event if in_order else shuffle_rows(event), "arrow")))
    result, plan = cluster_in_parts(8, upload, **SETTINGS)
    assert len(plan.parts) > 2
    assert plan.decoded is None
    assert_same_result(result, cluster_in_one_batch(event, **SETTINGS))


def test_out_of_memory_splitting_matches_one_batch(digits, gpu):
    limited_target = limit_target_memory(gpu, max(len(digits) // 5, 36 * 152))
    assert_same_result(
        hitmill.cluster(shuffle_rows(digits), device=limited_target, **SETTINGS),
        cluster_in_one_batch(digits, **SETTINGS),
    )
    assert limited_target.failed_uploads


def test_invalid_digit_reports_input_row(tmp_path, set_batch_rows, digits):
    columns = {name: digits[name].to_numpy().copy() for name in digits.column_names}
    columns["pad"][-5] = 255
    set_batch_rows(len(digits) // 20)
    with pytest.raises(hitmill.InputError, match=f"row {len(digits) - 5}"):
        cluster_to_files(tmp_path, columns, **SETTINGS)


@pytest.mark.parametrize("has_misplaced_digit", [False, True])
def test_gpu_batches_match_one_batch(set_batch_rows, batches, digits, gpu, has_misplaced_digit):
    rows = np.arange(len(digits))
    if has_misplaced_digit:
        rows = np.insert(np.delete(rows, 5), len(rows) - 3, 5)
    set_batch_rows(len(digits) // 8)
    result = hitmill.cluster(digits.take(rows), device=gpu, **SETTINGS)
    assert_same_result(result, cluster_in_one_batch(digits, **SETTINGS))
    assert bool(batches[-1].expected_ranges) != has_misplaced_digit
