"""The CPU's single pass and its ring buffer against the general reductions, bit for bit."""

import numpy as np
import pytest

import hitmill
from hitmill.kernels.pixel import cluster_columns, ring, single_pass, stages
from hitmill.kernels.pixel.cluster_columns import ClusterColumn
from hitmill.kernels.pixel.reductions import Extreme
from hitmill.kernels.targets.cpu import CpuTarget
from support.pixel_reference import assert_as_reference

HIT_COUNT = 6000


def make_hits(seed, coordinate=np.uint16, start=0, charge=np.uint16, time=None):
    """Frames with many ties in charge. With an odd ``seed``, some rows are far from their clusters."""
    rng = np.random.default_rng(seed)
    hits = {
        "event": np.sort(rng.integers(0, 90, HIT_COUNT, np.uint16)),
        "module": np.zeros(HIT_COUNT, np.uint16),
        "x": rng.integers(start, start + 30, HIT_COUNT, coordinate),
        "y": rng.integers(start, start + 14, HIT_COUNT, coordinate),
        "charge": rng.choice([1, 2, 7.3, 65535], HIT_COUNT).astype(charge),
    }
    if time:
        hits["time"] = np.round(rng.uniform(-9, 9, HIT_COUNT)).astype(time)  # With ties, also -0.0 and 0.0.
        hits["tof"] = rng.choice([-1.5, 0, 3, np.nan], HIT_COUNT)
    order = np.argsort(np.arange(HIT_COUNT) + seed % 2 * rng.standard_cauchy(HIT_COUNT))
    return {name: column[order] for name, column in hits.items()}


def assert_as_general_reductions(monkeypatch, hits, **settings):
    with monkeypatch.context() as patch:
        patch.setattr(stages, "plan_single_pass", lambda *arguments: None)
        expected = hitmill.cluster(hits, device="cpu", **settings)
    with monkeypatch.context() as patch:
        patch.delattr(stages, "apply_cuts")
        if "shape" in settings or not {"min_size", "min_charge"} & set(settings):
            patch.delattr(stages, "write_columns")  # It writes only the sums that the cuts have kept.
        patch.setattr(stages, "MAX_ROWS_WITH_KEPT_SUMS", HIT_COUNT // 2)
        patch.setattr(ring, "MAX_UNPLANNED_CLUSTERS", 50)
        for target in CpuTarget(1), CpuTarget(3, tile_rows=64):
            result = hitmill.cluster(hits, device=target, **settings)
            assert result.counters == expected.counters
            np.testing.assert_array_equal(result.labels, expected.labels)
            assert result.clusters.schema == expected.clusters.schema
            for name in expected.clusters.column_names:
                np.testing.assert_array_equal(result.clusters[name], expected.clusters[name], name)


@pytest.mark.parametrize(
    ("types", "settings"),
    [
        ({}, {}),
        ({}, {"shape": True}),
        ({}, {"shape": True, "weighting": "none"}),
        ({}, {"shape": True, "weight_offset": 3}),
        ({"coordinate": np.int64, "start": -9, "charge": np.int64, "time": np.int64}, {"shape": True}),
        (
            {"coordinate": np.int64, "start": -9, "charge": np.float64, "time": np.float64},
            {"shape": True, "time_estimator": "seed"},
        ),
        ({"time": np.float64}, {}),
    ],
)
def test_single_pass_equals_general_reductions(monkeypatch, types, settings):
    settings = settings | ({"time_window": 12} if "time" in types else {})
    cuts = [{}, {"min_size": 2}, {"min_charge": 9, "max_clusters": 11}]
    for seed in range(6):
        assert_as_general_reductions(monkeypatch, make_hits(seed, **types), **settings, **cuts[seed // 2])


def test_single_pass_follows_new_declarations(monkeypatch):
    last_y = Extreme("last_y", "y", is_maximum=True, among=Extreme("x_min", "x"))
    declarations = {"last_y": last_y, "min_charge": Extreme("min_charge", "charge")}
    columns = {name: ClusterColumn("shape", reduction) for name, reduction in declarations.items()}
    monkeypatch.setattr(cluster_columns, "OPTIONAL_COLUMNS", columns)
    assert_as_general_reductions(monkeypatch, make_hits(0), shape=True)


@pytest.mark.parametrize("case", ["single pass", "late cluster without charge", "sums over 63 bits"])
def test_positions_wider_than_16_bits_match_reference(monkeypatch, case):
    monkeypatch.setattr(single_pass, "MIN_ROWS_WITH_OPTIONAL_COLUMNS", 0)
    monkeypatch.setattr(ring, "MAX_UNPLANNED_CLUSTERS", 0)
    hits = {name: column[:400] for name, column in make_hits(0, np.int64, -9, np.int64).items()}
    hits["x"][hits["event"] == 1] -= 70_000
    if case == "late cluster without charge":
        hits["charge"][hits["event"] == hits["event"][-1]] = 0
    elif case == "sums over 63 bits":
        hits["charge"] <<= 40
    assert_as_reference(hitmill.cluster(hits, device="cpu", shape=True), hits, shape=True)


@pytest.mark.parametrize("charge", [np.uint16, np.float64])
def test_uncharged_clusters_need_no_second_pass(monkeypatch, charge):
    hits = make_hits(0, charge=charge)
    hits["charge"][hits["x"] < 20] = 0
    assert_as_general_reductions(monkeypatch, hits)
