"""Groups of many blocks, and positions whose low 16 bits are equal."""

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

import hitmill
from hitmill.kernels.pixel import box_scan, link

NEIGHBOURHOODS = [
    ({"reach_x": 3, "reach_y": 0}, lambda dx, dy: (dx <= 3) & (dy == 0)),
    ({"reach_x": 9, "reach_y": 5, "connectivity": 4}, lambda dx, dy: (dx <= 9) & (dy <= 5) & (dx * dy == 0)),
    ({"radius": 5}, lambda dx, dy: dx**2 + dy**2 <= 25),
    ({"radius": 40000}, lambda dx, dy: dx**2 + dy**2 <= 40000**2),
]


@pytest.mark.parametrize(("settings", "is_near"), NEIGHBOURHOODS)
@pytest.mark.parametrize("route", ["scan", "sweep", "window", "fallback"])
def test_labels_equal_those_of_all_pairs(monkeypatch, settings, is_near, route):
    rng = np.random.default_rng(5)
    x, y = rng.integers(-40, 40, (2, 700)) + rng.integers(-1, 2, (2, 700)) * 2**16
    hits = {"event": np.sort(rng.integers(0, 2, 700)), "x": x, "y": y}
    is_linked = is_near(abs(x - x[:, None]), abs(y - y[:, None])) & (hits["event"] == hits["event"][:, None])
    if route == "window":
        hits["time"], settings = np.arange(700), settings | {"time_window": 129}
        is_linked &= abs(hits["time"] - hits["time"][:, None]) <= 129
    monkeypatch.setattr(box_scan, "STEPS_PER_HIT", 0 if route == "fallback" else 1000)
    if route != "fallback":
        for name in "link_by_cell_tree", "link_by_sorted_search":
            monkeypatch.delattr(link, name)
    if route == "sweep":
        monkeypatch.setattr(box_scan, "MAX_GROUP_ROWS", 0)
    np.testing.assert_array_equal(
        hitmill.cluster(hits, **settings).labels, connected_components(is_linked)[1]
    )
