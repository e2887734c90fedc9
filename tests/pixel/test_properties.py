"""Seeded random hits and settings against the slow reference, through each neighbour index."""

import numpy as np
import pytest

import hitmill
from hitmill.kernels.pixel import box_scan, gpu_link, grouping, link, ring
from hitmill.kernels.targets.cpu import CpuTarget
from support.batches import TYPES, assert_same_result, make_random_case
from support.pixel_reference import assert_as_reference


def make_varied_case(seed, types):
    """A random case, also with any reach along y, and with its modules in descending order."""
    columns, settings = make_random_case(seed, types)
    if seed % 3 == 0:
        settings["reach_y"] = seed // 3 % 4
    if seed % 4 == 0:
        permutation = np.lexsort([~columns["module"], columns["event"]])
        columns = {name: column[permutation] for name, column in columns.items()}
    return columns, settings


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("index", ["default", "backward scan", "sweep", "sorted"])
def test_random_hits_and_settings_match_reference(cluster, monkeypatch, index, types):
    if index != "default":
        monkeypatch.setattr(link, "can_use_grid", lambda *arguments: False)
        monkeypatch.setattr(gpu_link, "link_on_gpu", lambda *arguments: None)
        for name in ("CPU_SCAN_LIMIT", "GPU_SCAN_LIMIT"):
            monkeypatch.setattr(link, name, 1000 if index == "backward scan" else 0)
        for name in ("CPU_SWEEP_CANDIDATES", "GPU_SWEEP_CANDIDATES"):
            monkeypatch.setattr(link, name, 1000 if index == "sweep" else 0)
        monkeypatch.setattr(box_scan, "MAX_GROUP_ROWS", 1000 if index == "backward scan" else 0)
        monkeypatch.setattr(box_scan, "STEPS_PER_HIT", -1 if index == "sorted" else 1000)
        monkeypatch.setattr(link, "SWEEP_SCAN_LIMIT", 20)
    for seed in range(60):
        columns, settings = make_varied_case(100 * len(index) + seed, types)
        assert_as_reference(cluster(columns, **settings), columns, **settings)


@pytest.mark.parametrize("permutation", ["none", "by event", "events descend", "one group"])
def test_rows_partitioned_into_slices_give_result_of_one_sort(monkeypatch, permutation):
    monkeypatch.setattr(grouping, "MIN_PROBED_ROWS", 100)
    for seed in range(40):
        columns, settings = make_random_case(seed)
        rng = np.random.default_rng(seed)
        rows = rng.integers(0, len(columns["x"]), 1000)
        columns = {name: column[rows] for name, column in columns.items()}
        columns["x"] += rng.integers(0, 40, 1000, np.uint16)
        if "time" in columns and seed % 2:
            columns["time"] += rng.integers(0, 30, 1000) * 400
        if permutation == "one group":
            del columns["event"], columns["module"]
        elif permutation != "none":
            rows = np.argsort(columns["event"], kind="stable")[:: 1 if permutation == "by event" else -1]
            columns = {name: column[rows] for name, column in columns.items()}
        actual = hitmill.cluster(columns, device=CpuTarget(threads=2, tile_rows=90), **settings)
        assert_same_result(actual, hitmill.cluster(columns, device="cpu", **settings))


@pytest.mark.parametrize("event_count", [1, 3, 300])
@pytest.mark.parametrize("flaw", ["none", "late lower id", "late cluster without charge"])
def test_threads_that_find_their_own_groups_give_result_of_one_thread(monkeypatch, event_count, flaw):
    monkeypatch.setattr(grouping, "MIN_PROBED_ROWS", 100)
    monkeypatch.setattr(grouping, "LOOKAHEAD_ROWS", 2)
    rng = np.random.default_rng(event_count)
    x, y, charge = rng.integers(1, 11, (3, 9000), np.uint16)
    event = np.sort(rng.integers(0, event_count, 9000, np.uint16))
    event[-900:] += event_count
    if flaw == "late lower id":
        event[-9:] = 0
    elif flaw != "none":
        event[-9:], charge[-9:] = 999, 0
    hits = {"event": event, "module": np.zeros_like(event), "x": x, "y": y, "charge": charge}
    monkeypatch.setattr(ring, "MAX_UNPLANNED_CLUSTERS", 0)
    actual = hitmill.cluster(hits, device=CpuTarget(threads=2, tile_rows=200))
    assert_same_result(actual, hitmill.cluster(hits, device=CpuTarget(threads=1)))


@pytest.mark.parametrize("disorder", [0, 30, 10**6], ids=["in order", "nearly in order", "shuffled"])
@pytest.mark.parametrize("start", [0.0, 2**62])
def test_stream_gives_clusters_of_sorted_stream(cluster, monkeypatch, disorder, start):
    rng = np.random.default_rng(disorder)
    time = start + np.cumsum(rng.integers(0, 4, 20_000))
    hits = {"x": rng.integers(0, 8, 20_000), "y": rng.integers(0, 8, 20_000), "time": time}
    permutation = np.argsort(np.arange(20_000) + rng.normal(0, disorder, 20_000))
    with monkeypatch.context() as patch:
        patch.setattr(grouping, "sort_by_time", lambda *arguments: None)
        expected = cluster({name: hits[name][permutation] for name in hits}, time_window=12)
    actual = cluster({name: hits[name][permutation] for name in hits}, time_window=12)
    np.testing.assert_array_equal(actual.labels, expected.labels)
    assert len(actual.clusters) == len(cluster(hits, time_window=12).clusters) < 20_000
