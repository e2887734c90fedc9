"""Other people's files give the results of an independent clustering."""

import json

import numpy as np
import pytest

import hitmill
from hitmill.readers import read_table
from support.shared import get_real_file

WINDOWS = {f"time_window_ns={window}": {"time_window": window} for window in (50, 500, 1000)}
# For variant file, the settings of its main result and of variant variant.
CASES = {
    "lanl_neutron_part1.tpx3": {None: {}, **WINDOWS},
    "asi_quad_1khz.tpx3": {None: {"layout": "chips"}, "chips stitched to 512x512, no gap": {}, **WINDOWS},
    "nsls2_no_hits.tpx3": {None: {}},
    "converted_lanl_part1.t3pa": {None: {}},
    "mimosa26_testbeam.h5": {None: {}, "also same frame": {"columns": "time=frame", "time_window": 0}},
    "pybar_fei4_triggered.h5": {
        None: {},
        "also |d relative_BCID| <= 0": {"columns": "time=relative_BCID", "time_window": 0},
        "also |d relative_BCID| <= 1": {"columns": "time=relative_BCID", "time_window": 1},
    },
    "traccc-cells.csv": {None: {}},
    "trackml-cells.csv.gz": {None: {"columns": {"module": ["volume_id", "layer_id", "module_id"]}}},
}


def load_expected_results():
    return json.loads(get_real_file("expected.json").read_text())["files"]


def load_hits(name):
    if name != "trackml-cells.csv.gz":
        return get_real_file(name)
    return read_table(get_real_file(name)).join(read_table(get_real_file("trackml-hits.csv.gz")), "hit_id")


def test_every_expected_result_has_a_case():
    expected = {
        name: {None, *reference.get("variants", ())} for name, reference in load_expected_results().items()
    }
    assert {name: set(variants) for name, variants in CASES.items()} == expected


@pytest.mark.parametrize(("name", "variant"), [(name, variant) for name in CASES for variant in CASES[name]])
def test_real_file_gives_expected_result(name, variant):
    reference = load_expected_results()[name]
    result = hitmill.cluster(load_hits(name), **CASES[name][variant])
    sizes = result.clusters["size"].to_numpy().astype(np.int64)
    expected = reference["variants"][variant] if variant else reference
    assert (len(sizes), (sizes**2).sum()) == (expected["clusters"], expected["sum_size_squared"])
    assert sizes.sum() == result.counters.hits_in == reference["hits"]
    assert result.clusters["charge"].to_numpy().sum() == pytest.approx(
        reference["total_charge"], rel=1e-6, abs=1e-6
    )
    if not variant:
        assert sizes.max(initial=0) == reference["max_size"]


@pytest.mark.parametrize("name", ["lanl_neutron_part1.tpx3", "asi_quad_1khz.tpx3"])
def test_raw_times_are_exact(name):
    hits = hitmill.read(get_real_file(name))
    ticks = hits["time"].to_numpy() / 1.5625
    assert (ticks.min(), ticks.max()) == (
        load_expected_results()[name]["first_tick"],
        load_expected_results()[name]["last_tick"],
    )
    assert np.nanmax(hits["tof"]) < (5.01e7 if name.startswith("lanl") else 1.01e6)  # 20 Hz and 1 kHz


@pytest.mark.parametrize("source", ["cells alone", "joined"])
def test_trackml_is_refused_without_module_columns(source):
    name = "trackml-cells.csv.gz"
    with pytest.raises(hitmill.InputError, match="would be merged"):
        hitmill.cluster(load_hits(name) if source == "joined" else get_real_file(name))


@pytest.mark.parametrize(
    ("ci", "has_shared", "outcome"),
    [("true", True, pytest.fail), ("true", False, pytest.skip), ("", True, pytest.skip)],
)
def test_absent_real_file_fails_only_in_ci_with_shared_directory(
    tmp_path, monkeypatch, ci, has_shared, outcome
):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr("support.shared.SHARED", tmp_path if has_shared else tmp_path / "absent")
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
        get_real_file("hits.csv")
    assert raised.type is outcome.Exception
