"""The files in ``reference`` hold simulated digits, and the output of ALICE O2's code for them."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.kernels.tpc.self_test import run_self_test
from support.tpc_digits import get_alice_pad_count
from support.tpc_reference import compute_reference

WORKLOADS = ["sparse", "dense", "edges"]


def load_workload(name):
    directory = Path(__file__).with_name("reference")
    return [pq.read_table(directory / f"{name}.{kind}.parquet") for kind in ("digis", "peaks", "clusters")]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", WORKLOADS)
def test_peaks_and_clusters_equal_o2_bit_for_bit(cluster, name, shuffle):
    digits, peaks, clusters = load_workload(name)
    if shuffle:
        digits = digits.take(np.random.default_rng(0).permutation(len(digits)))
    result = cluster(digits, packed=True, peaks=True)
    assert result.peaks.equals(peaks)
    assert result.clusters.schema.equals(clusters.schema)
    for column in clusters.column_names:
        assert result.clusters[column].to_numpy().tobytes() == clusters[column].to_numpy().tobytes(), column
    counters = result.counters
    assert (counters.hits_in, counters.peaks, counters.clusters) == (len(digits), len(peaks), len(clusters))
    assert result.complete
    assert result.labels is None


def test_default_time_is_float64_and_rounds_to_o2(cluster):
    digits, _, clusters = load_workload("dense")
    result = cluster(digits)
    assert result.peaks is None
    assert result.clusters.column_names == [name for name in clusters.column_names if "packed" not in name]
    assert result.clusters["time"].type == "float64"
    np.testing.assert_array_equal(result.clusters["time"].to_numpy().astype(np.float32), clusters["time"])


def test_python_reference_equals_o2():
    digits, peaks, clusters = load_workload("edges")
    actual = compute_reference(digits, get_alice_pad_count, packed=True)
    assert [peak for peak, _ in actual] == peaks.to_pylist()
    assert [cluster for _, cluster in actual if cluster] == clusters.to_pylist()


def test_self_test_matches_cpu(target):
    for actual, expected in zip(run_self_test(target), run_self_test(CpuTarget()), strict=True):
        assert len(actual) > 50
        np.testing.assert_array_equal(actual, expected)
