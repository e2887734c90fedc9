"""The event display: paging through it shows every hit once."""

from collections import Counter
from itertools import combinations

import numpy as np
import pyarrow.compute as pc
import pytest

import hitmill
from hitmill.plots.builder import make_page, make_plots
from hitmill.plots.plot_data import PlotData, read_file_hits
from support.figures import collect_views, decode_array, get_cells, get_plot_data, get_traces


def get_labels(view):
    return [label for trace in get_traces(view, "hits") for _, label in decode_array(trace["customdata"])]


def make_random_hits(seed, timed):
    rng = np.random.default_rng(seed)
    hits = {name: rng.integers(30, size=900) for name in "xy"}
    if timed:
        return hits | {"time": rng.integers(-5000, 5000, 900) + (2**62 if seed % 2 else 0.25)}
    return hits | {"event": 2**63 - 1 - 3 * rng.integers(12, size=900), "module": rng.integers(-1, 2, 900)}


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_paging_shows_each_hit_once_in_its_own_view(seed, timed, backwards, small_chunks, monkeypatch):
    monkeypatch.setattr("hitmill.plots.pixel_views.SLICE_CLUSTERS", 30)
    hits = make_random_hits(seed, timed)
    result = hitmill.cluster(hits, **({"time_window": 20} if timed else {}))
    views = collect_views(get_plot_data(result), backwards)

    positions = [tuple(map(int, view["place"].values())) for view in views]
    assert positions == sorted(set(positions))
    assert len(positions) > 15
    if timed:
        starts = [start for (start,) in positions]
        keys = [(max(start for start in starts if start <= time),) for time in hits["time"].tolist()]
    else:
        keys = zip(hits["event"].tolist(), hits["module"].tolist(), strict=True)
    expected = zip(keys, zip(hits["x"], hits["y"], strict=True), result.labels, strict=True)
    shown = [
        (position, cell, cluster)
        for position, view in zip(positions, views, strict=True)
        for cell, cluster in zip(get_cells(view, "hits"), get_labels(view), strict=True)
    ]
    assert Counter(shown) == Counter(expected)


def test_page_at_empty_position_starts_at_next_view():
    data = get_plot_data(
        hitmill.cluster({"event": [2, 7, 7], "module": [0, 1, 4], "x": [0] * 3, "y": [0] * 3})
    )

    def get_positions(backwards=False, **position):
        return [tuple(view["place"].values()) for view in make_page(data, position, backwards)["views"]]

    assert get_positions(event="3") == [("7", "1"), ("7", "4")]
    assert get_positions(event="7", module="2") == [("7", "4")]
    assert get_positions(backwards=True, event="6") == [("2", "0")]
    assert get_positions(event="1e999") == []
    with pytest.raises(hitmill.InputError, match="no `time`\\. Use event, module"):
        get_positions(time="0")


def test_truncated_view_has_note(small_chunks):
    result = hitmill.cluster({"event": [0] * 400 + [1], "x": np.arange(401), "y": [0] * 401})
    large, small = collect_views(get_plot_data(result))
    assert get_cells(large, "hits") == [(x, 0) for x in range(150)]
    assert "Only the first 150 hits in input order are shown." in large["notes"]
    assert small["notes"] == ["1 hit in 1 cluster."]


def test_cluster_has_one_colour_and_unclustered_hits_are_grey():
    result = hitmill.cluster({"x": [0, 1, 5, 9, 9], "y": [0, 0, 5, 0, 1]}, min_size=2)
    (view,) = collect_views(get_plot_data(result))
    assert [decode_array(trace["x"]).tolist() for trace in get_traces(view, "hits")] == [[0, 1], [9, 9]]
    assert len({trace["marker"]["color"] for trace in view["data"] if trace["type"] == "bar"}) == 3
    assert get_cells(view, "in no cluster") == [(5, 5)]


@pytest.mark.parametrize("backwards", [False, True])
def test_tpc_rows_show_every_digit_and_peak(digits, backwards, small_chunks):
    digits = digits.filter(pc.field("row") < 4)
    result = hitmill.cluster(digits, detector="alice-tpc", peaks=True)
    shown = {"digits": [], "peaks": [], "peaks with no cluster": []}
    for view in collect_views(get_plot_data(result), backwards):
        ids = [int(view["place"][name]) for name in ("event", "sector", "row")]
        shown["digits"] += [(*ids, *cell) for cell in get_cells(view, "digits")]
        for trace in view["data"][1:]:
            if trace["name"] in shown:
                shown[trace["name"]] += [
                    (*ids, *point)
                    for point in zip(decode_array(trace["x"]), decode_array(trace["y"]), strict=True)
                ]

    def get_rows(table, *names):
        return sorted(
            tuple(row.values()) for row in table.select(["event", "sector", "row", *names]).to_pylist()
        )

    assert sorted(shown["digits"]) == get_rows(digits, "time", "pad")
    assert sorted(shown["peaks"]) == get_rows(result.clusters, "peak_time", "peak_pad")
    assert sorted(shown["peaks"] + shown["peaks with no cluster"]) == get_rows(result.peaks, "time", "pad")
    assert shown["peaks with no cluster"]


@pytest.mark.parametrize(
    "names",
    [names for count in (1, 2, 3) for names in combinations(("event", "sector", "row", "time"), count)],
)
def test_partial_position_selects_first_matching_view(digits, names):
    data = get_plot_data(hitmill.cluster(digits.filter(pc.field("row") < 2), detector="alice-tpc"))
    positions = [view["place"] for view in collect_views(data)]
    requested = {name: positions[-1][name] for name in names}
    matches = [position for position in positions if requested.items() <= position.items()]
    pages = [make_plots(data, requested)["page"], make_page(data, requested, False)]
    assert [page["views"][page["first"]]["place"] for page in pages] == [matches[0]] * 2
    assert not any("notice" in page for page in pages)
    assert make_page(data, requested, True)["views"][-1]["place"] == matches[-1]


def test_absent_position_gives_error_or_notice():
    result = hitmill.cluster({"event": [2, 7, 7], "module": [0, 1, 4], "x": [0] * 3, "y": [0] * 3})
    for position in ({"event": 3}, {"module": 2}, {"event": 2, "module": 4}):
        with pytest.raises(hitmill.InputError, match="No hits at"):
            result.plot(**position)
    data = get_plot_data(result)
    assert (
        make_page(data, {"event": "3"}, False)["notice"] == "No hits at event=3. Showing event=7, module=1."
    )
    assert make_page(data, {"module": "2"}, False)["views"] == []


def test_position_accepts_any_spelling_of_an_integer(telescope):
    data = get_plot_data(telescope)
    for text in ("+5", "5.", "5.0", ".5e1", "05"):
        page = make_page(data, {"event": text}, False)
        assert (page["views"][0]["place"]["event"], "notice" in page) == ("5", False)
    for text in ("5.5", "0x5", "", "1e9999"):
        with pytest.raises(hitmill.InputError, match="`event` must be an integer"):
            make_page(data, {"event": text}, False)


@pytest.mark.parametrize("sensor_size", [1, 4, 12])
def test_touching_clusters_have_different_colours(sensor_size):
    rng = np.random.default_rng(sensor_size)
    hits = {name: rng.integers(sensor_size, size=120) for name in "xy"}
    result = hitmill.cluster(hits | {"time": rng.integers(3000, size=120)}, time_window=20)
    (view,) = collect_views(get_plot_data(result))
    colours = [
        colour
        for trace in get_traces(view, "hits")
        for colour in np.broadcast_to(trace["marker"]["color"], len(trace["base"]))
    ]
    shown = list(zip(get_cells(view, "hits"), get_labels(view), colours, strict=True))
    assert len(shown) == 120
    for (cell, label, colour), (other_cell, other_label, other_colour) in combinations(shown, 2):
        if label == other_label or np.abs(np.subtract(cell, other_cell)).max() <= 1:
            assert (colour == other_colour) == (label == other_label)


@pytest.mark.parametrize("from_file", [False, True])
def test_text_ids_are_positions_and_escaped_labels(tmp_path, small_chunks, from_file):
    planes = ["masked", "up", "<b>DUT</b>"]
    rows = [(event, plane, x) for event in range(9) for x, plane in enumerate(planes)]
    (path := tmp_path / "hits.csv").write_text(
        "event,module,x,y\n" + "".join("{},{},{},0\n".format(*row) for row in rows)
    )
    result = hitmill.cluster(path, mask=[(0, 0)])

    def create_data():
        return PlotData.from_result(result, read_file_hits(path, {})) if from_file else get_plot_data(result)

    for backwards in (False, True):
        views = collect_views(create_data(), backwards)
        shown = [
            (int(view["place"]["event"]), view["place"]["module"], decode_array(view["data"][0]["x"])[0])
            for view in views
        ]
        assert sorted(shown) == sorted(rows)
    plots = make_plots(create_data(), {"event": "4", "module": "masked"})
    assert plots["page"]["views"][0]["place"] == {"event": "4", "module": "masked"}
    (by_module,) = (figure for figure in plots["figures"] if figure["name"] == "by_module")
    assert by_module["layout"]["xaxis"]["labelalias"] == {"0": "up", "1": "&lt;b&gt;DUT&lt;/b&gt;"}
    with pytest.raises(hitmill.InputError, match="No hits at module='down'"):
        result.plot(module="down")
