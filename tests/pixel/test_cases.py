"""Small inputs with known answers, many of which other clusterers have got wrong."""

import json
from itertools import permutations

import numpy as np
import pytest

from hitmill import InputError
from hitmill.kernels.pixel import grid, stages
from support.pixel_reference import assert_as_reference, make_hits, parse_picture


def get_column(result, name):
    return result.clusters[name].to_pylist()


def test_hits_that_touch_at_corner_form_one_cluster(cluster):
    hits = parse_picture("#.", ".#")
    assert get_column(cluster(hits), "size") == [2]
    assert get_column(cluster(hits, connectivity=4), "size") == [1, 1]


def test_sum_does_not_wrap(cluster):
    assert get_column(cluster(make_hits([(1, 1, 65536), (2, 1, 40000), (3, 1, 40000)])), "charge") == [145536]


def test_cluster_has_no_cap_on_size_or_span(cluster):
    result = cluster(make_hits([(i, 0, 1) for i in range(300)]))
    assert (get_column(result, "size"), get_column(result, "x")) == ([300], [149.5])


def test_busy_module_overruns_no_buffer(cluster):
    x, y = np.indices((80, 80)).reshape(2, -1)
    assert get_column(cluster({"x": 2 * x, "y": 2 * y}), "size") == [1] * 6400
    assert get_column(cluster({"x": x, "y": y}), "size") == [6400]


def test_pixel_that_fires_again_is_no_duplicate(cluster):
    hits = make_hits([(0, 0, 1, 0), (0, 0, 1, 1000), (0, 0, 1, 2000), (1, 0, 1, 10)])
    for duplicates in ("keep", "drop"):
        assert get_column(cluster(hits, time_window=200, duplicates=duplicates), "size") == [2, 1, 1]


def test_duplicates_give_one_answer_in_every_order(cluster):
    for rows in permutations([(3, 3, 100), (3, 3, 300), (4, 3, 100)]):
        kept, dropped = cluster(make_hits(rows)), cluster(make_hits(rows), duplicates="drop")
        assert (get_column(kept, "charge"), get_column(kept, "x")) == ([500], [3.2])
        assert (get_column(dropped, "charge"), dropped.counters.hits_duplicate) == ([100], 2)


def test_float_charge_on_threshold_passes_in_every_order(cluster):
    for rows in permutations([(0, 0, 0.1), (1, 0, 0.2), (2, 0, 0.7)]):
        assert [len(cluster(make_hits(rows), min_charge=cut).clusters) for cut in (1, 1 + 1e-9)] == [1, 0]


def test_module_may_be_left_without_hits(cluster):
    hits = make_hits([(1, 1, 5), (4, 4, 5), (1, 1, 5)]) | {"module": [0, 1, 2]}
    result = cluster(hits, mask=[(1, 1)])
    assert (result.labels.tolist(), result.counters.hits_masked) == ([-1, 0, -1], 2)
    assert result.modules.to_pydict() == {
        "event": [0] * 3,
        "module": [0, 1, 2],
        "hits": [1] * 3,
        "clusters": [0, 1, 0],
    }
    assert cluster(hits, mask=[(1, 1), (4, 4)]).counters.hits_masked == 3


@pytest.mark.parametrize(
    "settings", [{}, {"detector": "cms-phase1", "shape": True, "max_clusters": 1}, {"detector": "timepix3"}]
)
def test_no_rows_give_no_clusters(cluster, settings):
    names = ["x", "y", "charge"] + ["time"] * (settings.get("detector") == "timepix3")
    result = cluster(dict.fromkeys(names, np.zeros(0, np.int64)), **settings)
    assert (len(result.clusters), len(result.labels), len(result.modules), result.complete) == (0, 0, 0, True)


def test_64_bit_ids_stay_distinct(cluster):
    modules = [2**60 + 1, 2**60 + 2]
    assert get_column(cluster(make_hits([(4, 4, 1), (5, 4, 1)]) | {"module": modules}), "module") == modules


def test_mask_removes_only_its_pixel(cluster):
    hits = make_hits([(1, 1, 5), (2, 1, 99), (3, 1, 5), (1, 2, 7)])
    assert get_column(cluster(hits, mask=[(2, 1)]), "charge") == [12, 5]


def test_mask_can_name_module_and_pixels_that_hits_cannot_hold(cluster):
    hits = {
        name: np.array(values, np.uint16)
        for name, values in {"x": [1, 1], "y": [2, 2], "module": [0, 1]}.items()
    }
    assert cluster(hits, mask=[(1, 2, 1), (1 + 2**16, 2, 0)]).labels.tolist() == [0, -1]
    assert cluster({"x": [1, 5], "y": [2, 5]}, mask=[(1, 2, 1), (5, 5, 0)]).labels.tolist() == [0, -1]


def test_reach_bridges_dead_pixel(cluster):
    hits = parse_picture("#", "#", ".", "#", "#")
    assert get_column(cluster(hits), "size") == [2, 2]
    assert get_column(cluster(hits, reach_x=2), "size") == [4]


def test_two_ends_of_type_do_not_touch(cluster):
    hits = {"x": np.array([-(2**63), 2**63 - 1, 2**63 - 2]), "y": np.zeros(3, np.int64)}
    assert_as_reference(cluster(hits, shape=True), hits, shape=True)


def test_sums_past_64_bits_stay_right_and_same_in_any_order(cluster):
    x = 2**40 + np.arange(3000)
    charge = np.random.default_rng(0).integers(2**50, 2**51, 3000)
    forwards, backwards = (
        cluster({"x": x[::k], "y": 0 * x, "charge": charge[::k]}, shape=True) for k in (1, -1)
    )
    assert forwards.clusters.equals(backwards.clusters)
    assert get_column(forwards, "charge") == [sum(charge.tolist())]
    offset = np.average(x - 2**40, weights=charge)
    assert get_column(forwards, "x") == [pytest.approx(2**40 + offset, rel=1e-15)]
    spread = np.average((x - 2**40 - offset) ** 2, weights=charge) ** 0.5
    assert get_column(forwards, "sigma_x") == [pytest.approx(spread, rel=1e-12)]


def test_charge_that_no_integer_holds_is_rejected(cluster):
    with pytest.raises(InputError, match="store the charges as floats"):
        cluster(make_hits([(0, 0, 2**62), (0, 1, 2**62)]))


def test_time_is_exact_to_its_last_tick(cluster):
    result = cluster(
        make_hits([(0, 0, 1, 2**62 + 1), (0, 1, 1, 2**62 + 3), (0, 1, 1, 2**62 + 6)]), time_window=2
    )
    assert get_column(result, "time") == [2**62 + 1, 2**62 + 6]


@pytest.mark.parametrize("reach", [1, 2])
def test_very_many_hits_on_one_pixel_form_one_cluster(cluster, reach):
    same = np.zeros(300_000, np.int64)
    result = cluster({"x": same, "y": same, "time": np.arange(300_000)}, time_window=10**6, reach_x=reach)
    assert get_column(result, "size") == [300_000]


@pytest.mark.parametrize(("capacity", "lost"), [(2, 1), (3, 0), (4, 0)])
def test_max_clusters_keeps_first_of_each_event(cluster, capacity, lost):
    hits = {"event": [7, 9, 7, 7, 7], "x": [0, 0, 3, 6, 7], "y": [0] * 5}
    result = cluster(hits, max_clusters=capacity)
    assert result.labels.tolist() == ([0, 1, 2, -1, -1] if lost else [0, 1, 2, 3, 3])
    assert (result.counters.cluster_overflow, result.counters.hits_overflow) == (lost, 2 * lost)
    group = {"kind": "cluster", "event": 7, "sector": None, "needed": 3, "capacity": 2}
    assert [overflow.model_dump() for overflow in result.counters.overflows] == [group] * lost
    assert result.complete == (not lost)


def test_only_first_hundred_overflows_are_listed(cluster):
    counters = cluster({"event": range(150), "x": [0] * 150, "y": [0] * 150}, max_clusters=0).counters
    assert counters.cluster_overflow == 150
    assert [overflow.event for overflow in counters.overflows] == list(range(100))


def test_grouped_rows_are_not_sorted_even_if_their_ids_descend(cluster, monkeypatch):
    monkeypatch.delattr(stages, "sort_groups")
    hits = {"module": np.repeat([5, 3, 4], 10), "x": np.arange(30), "y": np.zeros(30, np.int64)}
    assert get_column(cluster(hits), "module") == [5, 3, 4]


def test_module_that_reappears_is_still_one_module(cluster):
    hits = {"module": np.repeat([3, 5, 3], 10), "x": np.r_[0:10, 0:10, 10:20], "y": np.zeros(30, np.int64)}
    assert get_column(cluster(hits), "size") == [20, 10]


def test_grid_whose_stamps_overflow_is_reset(cluster, monkeypatch):
    monkeypatch.setattr(grid, "MAX_STAMP", 5)
    for _ in range(4):
        assert get_column(cluster(parse_picture("#.#", "..#")), "size") == [1, 2]


def test_full_sensor_may_be_larger_than_grid_that_thread_keeps(cluster, monkeypatch):
    monkeypatch.setattr(grid, "MAX_CACHED_CELLS", 0)
    x, y = np.indices((100, 100)).reshape(2, -1)
    for _ in range(2):
        assert get_column(cluster({"x": x + (x > 49), "y": y}), "size") == [5000, 5000]


def test_table_holds_its_settings(cluster):
    settings = json.loads(cluster(parse_picture("#"), min_size=2).clusters.schema.metadata[b"hitmill"])
    assert (settings["detector"], settings["min_size"], settings["connectivity"]) == ("pixel", 2, 8)
