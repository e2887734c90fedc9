"""Each figure against a plain NumPy histogram of the same result."""

import json
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import hitmill
from hitmill.plots.builder import make_page, make_plots
from hitmill.plots.plot_data import PlotData, read_file_hits, read_table_hits
from hitmill.schemas.settings import DETECTORS
from hitmill.simulate import pixels
from support.figures import decode_array, get_histogram, get_plot_data, get_trace, get_traces, make_figures
from support.shared import get_real_file


def get_column(table, name):
    return table[name].to_numpy()


def assert_histogram(figure, values, name=None):
    """Assert that the series matches NumPy's histogram, and that the caption counts what the axis omits."""
    counts, edges = get_histogram(figure, name)
    assert counts.any()
    assert counts.tolist() == np.histogram(values, edges)[0].tolist()
    beyond = re.search(r"Beyond the axis: ([\d,]+)", " ".join(figure["notes"]))
    beyond_count, omitted_count = int(beyond[1].replace(",", "")) if beyond else 0, len(values) - counts.sum()
    # The caption counts the first series, of which a named one is a subset.
    assert omitted_count <= beyond_count if name else omitted_count == beyond_count
    assert beyond_count <= 0.01 * get_histogram(figure)[0].sum()


@pytest.fixture(scope="module")
def radiograph_figures(radiograph):
    return make_figures(radiograph)


def test_timed_run_has_every_figure_with_labelled_axes(radiograph_figures):
    assert list(radiograph_figures) == ["hit_map", "centroid_map", "size", "charge", "rate", "tof", "delay"]
    titles = {name: figure["layout"]["xaxis"]["title"]["text"] for name, figure in radiograph_figures.items()}
    assert all(title.endswith("]") for title in titles.values())
    assert titles["charge"] == "Cluster charge [ToT counts of 25 ns]"
    assert all(figure["layout"]["yaxis"]["title"]["text"] for figure in radiograph_figures.values())


def test_hit_map_counts_pixels_and_marks_hot_pixels(radiograph, radiograph_figures):
    hits = radiograph.load_hits()
    expected = np.histogram2d(get_column(hits, "y"), get_column(hits, "x"), np.arange(257))[0]
    assert (decode_array(radiograph_figures["hit_map"]["data"][0]["z"]) == expected).all()
    hot = get_trace(radiograph_figures["hit_map"], "hot pixels")
    assert sorted(zip(hot["x"], hot["y"], strict=True)) == [(31, 212), (203, 47), (228, 181)]
    assert radiograph_figures["hit_map"]["data"][0]["zmax"] == np.sort(expected, None)[-4]


def test_colours_are_spaced_logarithmically(radiograph_figures):
    stops = [stop for stop, _ in radiograph_figures["hit_map"]["data"][0]["colorscale"][3:]]
    assert np.ptp(np.diff(np.log(stops))) < 0.005


def test_centroid_map_matches_numpy(radiograph, radiograph_figures):
    heat_map, clusters = radiograph_figures["centroid_map"]["data"][0], radiograph.clusters
    edges = np.arange(-0.5, 256, heat_map["dx"])
    assert (
        decode_array(heat_map["z"])
        == np.histogram2d(get_column(clusters, "y"), get_column(clusters, "x"), edges)[0]
    ).all()


def test_size_and_charge_histograms_match_numpy(radiograph, radiograph_figures):
    size, charge = (get_column(radiograph.clusters, name) for name in ("size", "charge"))
    assert_histogram(radiograph_figures["size"], size)
    assert_histogram(radiograph_figures["charge"], charge)
    for name, mask in {"1 hit": size == 1, "3": size == 3, "4 or more": size >= 4}.items():
        assert_histogram(radiograph_figures["charge"], charge[mask], name)
    beyond = len(charge) - get_histogram(radiograph_figures["charge"])[0].sum()
    assert radiograph_figures["charge"]["notes"] == [
        f"Beyond the axis: {beyond:,} clusters, up to {charge.max():,}."
    ]


def test_rate_is_in_hertz(radiograph, radiograph_figures):
    for name, total in {"clusters": len(radiograph.clusters), "their hits": len(radiograph.labels)}.items():
        hertz, edges_ms = get_histogram(radiograph_figures["rate"], name)
        assert (hertz * np.diff(edges_ms) / 1000).sum() == pytest.approx(total)


def test_tof_and_delay_histograms_match_numpy(radiograph, radiograph_figures):
    assert radiograph_figures["tof"]["layout"]["xaxis"]["title"]["text"].endswith("[ms]")
    counts, edges = get_histogram(radiograph_figures["tof"])
    assert abs(counts - np.histogram(get_column(radiograph.clusters, "tof"), edges * 1e6)[0]).sum() <= 10
    first_times = get_column(radiograph.clusters, "time")[radiograph.labels]
    assert_histogram(radiograph_figures["delay"], get_column(radiograph.load_hits(), "time") - first_times)


@pytest.mark.parametrize("shuffled", [False, True])
def test_clusters_per_event_and_module(shuffled, small_chunks):
    hits = pixels.generate("telescope", 2, 300)
    result = hitmill.cluster(hits.take(np.random.default_rng(0).permutation(len(hits))) if shuffled else hits)
    figures = make_figures(result)
    assert_histogram(
        figures["per_event"], np.unique(get_column(result.clusters, "event"), return_counts=True)[1]
    )
    assert_histogram(figures["by_module"], get_column(result.clusters, "module"))
    assert not {"rate", "tof", "delay"} & set(figures)


def test_hot_pixel_in_one_module_is_marked():
    module, x, y = np.repeat(np.indices((40, 8, 8)).reshape(3, -1), 2, axis=1)
    hits = {"module": np.r_[module, [17] * 60], "x": np.r_[x, [3] * 60], "y": np.r_[y, [4] * 60]}
    hot = get_trace(make_figures(hitmill.cluster(hits))["hit_map"], "hot pixels")
    assert hot["hovertext"] == ["module: 17<br>x: 3<br>y: 4<br>hits: 62<br>typical: 2"]


def test_hit_map_excludes_invalid_module():
    hits = {"module": [0, 65534], "x": [1, 60000], "y": [2, 60000], "charge": [9000, 9000]}
    counts = decode_array(
        make_figures(hitmill.cluster(hits, detector="cms-phase1"))["hit_map"]["data"][0]["z"]
    )
    assert (counts.shape, counts.sum(), counts[2, 1]) == ((416, 160), 1, 1)


def test_tpc_figures_match_numpy(digits):
    result = hitmill.cluster(digits, detector="alice-tpc")
    figures, clusters = make_figures(result), result.clusters
    for name, column in {"q_max": "q_max", "q_tot": "q_tot", "by_row": "row", "by_sector": "sector"}.items():
        assert_histogram(figures[name], get_column(clusters, column))
    counts = decode_array(figures["row_sector"]["data"][0]["z"])
    assert counts.sum(1).tolist() == np.bincount(get_column(clusters, "sector")).tolist()


def test_plots_are_independent_of_chunking(telescope):
    data = get_plot_data(telescope)
    chunked = pa.Table.from_batches(telescope.clusters.to_batches(333))
    hits = read_table_hits(pa.Table.from_batches(telescope.load_hits().to_batches(501)))
    assert make_plots(replace(data, clusters=chunked, hits=hits)) == make_plots(data)


def test_widened_column_counts_hits_once(tmp_path, monkeypatch):
    monkeypatch.setattr("hitmill.plots.plot_data.BATCH_ROWS", 2)
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    paths[0].write_text("event,x,y,charge\n0,1,1,1\n1,1,1,1\n")
    paths[1].write_text("event,x,y,charge\n2,1,1,1.5\n")
    plots = make_plots(PlotData.from_result(hitmill.cluster(paths), read_file_hits(paths, {})))
    assert decode_array(plots["figures"][0]["data"][0]["z"]).tolist() == [[3]]


@pytest.mark.parametrize("row_count", [10, 10**6])
def test_changed_input_is_rejected(telescope, row_count):
    other = pa.table({"x": np.zeros(row_count, int), "y": np.zeros(row_count, int)})
    with pytest.raises(hitmill.InputError, match="no longer has the"):
        make_plots(PlotData.from_result(telescope, read_table_hits(other)))


def test_progress_is_monotonic(telescope, small_chunks):
    fractions = []
    make_plots(replace(get_plot_data(telescope), progress=fractions.append))
    assert fractions == sorted(fractions)
    assert fractions[0] < 0.1 < 0.9 < fractions[-1] < 1


# These reuse the column types of other tests, to avoid compiling more kernels.
EDGE_CASES = {
    "no hits": ({"x": [], "y": []}, {}),
    "one hit": ({"x": [0], "y": [0], "charge": [0]}, {}),
    "all cut": ({"x": [1, 5], "y": [1, 5], "time": [0, 9]}, {"min_size": 9, "time_window": 1}),
    "extreme coordinates": (
        {"x": [-(2**62), 2**62], "y": [2**62, 2**62], "event": [-(2**63), 2**63 - 1]},
        {},
    ),
    "extreme times": ({"x": [1, 1], "y": [1, 1], "time": [-1.7e308, 1.7e308]}, {"time_window": 1e100}),
    "no window": ({"x": [1, 1], "y": [1, 1], "time": [5.0, 5.0]}, {"time_window": 0}),
    "extreme charges": ({"x": [1, 5, 9], "y": [1, 1, 1], "charge": [0, 5e-324, 1e100]}, {}),
    "masked NaN": (
        {"x": [1, 5], "y": [1, 1], "time": [np.nan, 1.0]},
        {"mask": [(1, 1)], "time_window": 1},
    ),
    "no TPC cluster": (
        {"sector": [0], "row": [0], "pad": [5], "time": [0], "charge": [0.5]},
        {"detector": "alice-tpc", "peaks": True},
    ),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_case_gives_valid_json_and_figures(case):
    hits, settings = EDGE_CASES[case]
    result = hitmill.cluster(hits, **settings)
    plots = json.loads(json.dumps(make_plots(get_plot_data(result)), allow_nan=False))
    assert bool(plots["page"]["views"]) == (case != "no hits")
    assert all(figure.data for figure in result.plot().values())


def test_real_run_figures_count_every_hit_and_cluster():
    figures = make_figures(hitmill.cluster(get_real_file("lanl_neutron_part1.tpx3")))
    assert decode_array(figures["hit_map"]["data"][0]["z"]).sum() == 255_077
    assert decode_array(figures["centroid_map"]["data"][0]["z"]).sum() == 54_243
    assert figures["tof"]["notes"][0] == "Before the first TDC edge: 2 clusters."


def test_sparse_map_marks_each_filled_cell(radiograph_figures):
    hits = {"x": [3, 3, 250], "y": [7, 7, 200]}
    markers = get_trace(make_figures(hitmill.cluster(hits))["hit_map"], "filled cells")
    assert [decode_array(markers[key]).tolist() for key in ("x", "y", "customdata")] == [
        [3, 250],
        [7, 200],
        [2, 1],
    ]
    assert get_traces(radiograph_figures["hit_map"], "filled cells") == []


def test_detector_without_plots_gives_empty_report(telescope, monkeypatch):
    model = DETECTORS["pixel"]
    monkeypatch.setattr(model, "spec", replace(model.spec, plots=None))
    assert list(telescope.plot()) == []
    assert make_page(get_plot_data(telescope), {}, False)["views"] == []
    with pytest.raises(hitmill.InputError, match="has no event display"):
        telescope.plot(event=1)


def test_result_without_labels_omits_only_the_delay_figure(radiograph, radiograph_figures):
    plots = make_plots(replace(get_plot_data(radiograph), labels=None))
    assert plots["figures"] == [figure for name, figure in radiograph_figures.items() if name != "delay"]
    assert "labels=False" in plots["page"]["views"][0]["notes"][0]


@pytest.mark.parametrize(
    "setting",
    [{"time_estimator": "seed"}, {"time_walk": {"a": 1, "b": 1, "c": 0}}, {"stages": [{"radius": 1}]}],
)
def test_delay_figure_is_omitted_if_cluster_time_is_adjusted(radiograph, setting):
    data = get_plot_data(radiograph)
    data.settings |= setting
    assert [figure["name"] for figure in make_plots(data)["figures"]][-2:] == ["rate", "tof"]


def test_float_positions_are_mapped_to_nearest_pixel():
    result = hitmill.cluster({"x": [0, 2], "y": [0, 0]})
    hits = read_table_hits(pa.table({"x": [-0.4, 1.6], "y": [0.2, -0.5]}))
    plots = make_plots(PlotData.from_result(result, hits))
    assert decode_array(plots["figures"][0]["data"][0]["z"]).tolist() == [[1, 0, 1]]
    assert plots["page"]["views"][0]["layout"]["xaxis"]["range"] == [-0.5, 2.5]
