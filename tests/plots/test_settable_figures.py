"""The figures whose bins the user sets, and the correlations between planes."""

import numpy as np
import pytest

import hitmill
from hitmill.plots import correlation
from hitmill.plots.builder import make_figure
from hitmill.plots.plot_data import PlotData
from hitmill.schemas.images import parse_plot_bins
from support.figures import decode_array, get_histogram, make_figures
from support.shared import get_real_file


def build_figure(result, name, **bins):
    return make_figure(PlotData.from_result(result, None, parse_plot_bins(bins)), name)


@pytest.mark.parametrize("scale", [None, 0.5, 4])
def test_centroid_map_equals_the_image_of_the_tof_range(radiograph, scale):
    figure = build_figure(radiograph, "centroid_map", super_resolution=scale, tof_range="1e6:3e6")
    (expected,) = radiograph.image(scale or 1, [1e6, 3e6])
    np.testing.assert_array_equal(decode_array(figure["data"][0]["z"]), expected)
    assert figure["notes"][0] == f"{expected.sum():,} clusters with tof from 1,000,000 to 3,000,000 ns."


@pytest.mark.parametrize(
    ("bins", "scale"), [("0:8e6:40", None), ("1e5:8e6:9:log", "log"), ("0,1e6,7e6", None)]
)
def test_tof_plot_equals_the_spectrum_of_the_image(radiograph, bins, scale):
    figure = build_figure(radiograph, "tof", tof_bins=bins)
    expected = radiograph.image(tof_bins=bins).sum((1, 2))
    np.testing.assert_array_equal(decode_array(figure["data"][0]["y"])[1:-1], expected)
    assert figure["layout"]["xaxis"].get("type") == scale
    assert radiograph.plot(tof_bins=bins)["tof"].layout.xaxis.type == scale


def test_bins_that_cannot_apply_are_refused(radiograph, telescope):
    for result, bins, message in [
        (telescope, {"tof_range": (0, 1)}, "needs the cluster column `tof`"),
        (radiograph, {"tof_range": (1, 0)}, "the start must be below the stop"),
        (radiograph, {"super_resolution": 9}, "more than 5,000,000 cells"),
    ]:
        with pytest.raises(hitmill.InputError, match=message):
            result.plot(**bins)


@pytest.mark.parametrize("seed", range(10))
def test_coincidences_match_the_comparison_of_all_pairs(seed, monkeypatch):
    rng, window = np.random.default_rng(seed), 2
    planes = [
        {"event": rng.integers(2**62, 2**62 + 4, 30)} | {"time": 2**60 + rng.integers(9, size=30)}
        for _ in range(2)
    ]
    first, second = ({"event": plane["event"]} if seed % 2 else plane for plane in planes)
    expected = {
        (i, j)
        for i in range(30)
        for j in range(30)
        if first["event"][i] == second["event"][j]
        and ("time" not in first or abs(first["time"][i] - second["time"][j]) <= window)
    }
    assert sorted(zip(*correlation.find_coincidences(first, second, window), strict=True)) == sorted(expected)
    monkeypatch.setattr(correlation, "MAX_PAIRS", 20)
    pairs = set(zip(*correlation.find_coincidences(first, second, window), strict=True))
    assert len(pairs) == 20
    assert pairs < expected


def test_tracks_make_a_shifted_diagonal_for_each_pair_of_planes(small_chunks):
    x, y = np.random.default_rng(0).integers(60, size=(2, 500))
    hits = {"event": np.tile(np.arange(500), 3), "module": np.repeat(["A", "<b>", "C"], 500).tolist()}
    result = hitmill.cluster(hits | {"x": np.r_[x, x + 3, x + 10], "y": np.tile(y, 3)})
    figure = make_figures(result)["correlation_x"]
    assert [label for label, _ in figure["choices"]] == ["A and <b>", "<b> and C"]
    for choice, offset in zip((figure, figure["choices"][1][1]), (3, 7), strict=True):
        heat_map = choice["data"][0]
        assert heat_map["y0"] - heat_map["x0"] == offset
        np.testing.assert_array_equal(decode_array(heat_map["z"]), np.diag(np.bincount(x)))
    assert result.plot()["correlation_y <b> and C"].layout.xaxis.title.text == "y in module &lt;b&gt;"


def test_fine_bins_show_the_tantalum_resonances_of_the_lanl_run():
    result = hitmill.cluster(get_real_file("lanl_neutron_part1.tpx3"))
    counts, edges_us = get_histogram(build_figure(result, "tof", tof_bins="1.5e5:4.5e5:30"))
    for resonance_us in (205, 365):
        index = edges_us.searchsorted(resonance_us) - 1
        assert (
            counts[index] == counts[index - 3 : index + 4].min() < 0.7 * counts[index - 3 : index + 4].mean()
        )
