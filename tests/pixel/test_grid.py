"""The CPU's grid against the backward scan, on inputs that span many of its chunks."""

import numpy as np
import pytest

import hitmill
from hitmill.kernels.pixel import link
from support.batches import assert_same_result


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("duplicates", ["keep", "drop"])
def test_grid_equals_backward_scan(monkeypatch, duplicates, is_timed):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        hit_count, width = rng.integers(500, 3000), rng.choice([3, 20, 60, 400])
        hits = {"event": np.sort(rng.integers(0, rng.choice([1, 3, 30, 900]), hit_count, np.uint16))}
        hits["x"], hits["y"], hits["charge"] = rng.integers(1, width + 1, (3, hit_count), np.uint16)
        hits["module"] = np.zeros(hit_count, np.uint16)
        settings = {"duplicates": duplicates, "connectivity": [8, 4][seed % 2]}
        settings |= [{}, {}, {}, {"reach_x": 0}, {"reach_y": 0}][seed % 5]
        if is_timed:
            hits["time"] = np.sort(rng.integers(0, rng.choice([2, 50, 2000]), hit_count)).astype(np.float64)
            settings["time_window"] = int(rng.choice([0, 1, 30]))
        actual = hitmill.cluster(hits, device="cpu", **settings)
        with monkeypatch.context() as patch:
            patch.setattr(link, "can_use_grid", lambda *arguments: False)
            patch.setattr(link, "CPU_SCAN_LIMIT", hit_count)
            assert_same_result(actual, hitmill.cluster(hits, device="cpu", **settings))
