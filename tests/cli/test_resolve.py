"""``hitmill resolve``, and the TPC's overflow through the command, locally and through a service."""

import json

import pytest
from click.testing import CliRunner

from hitmill.cli import main
from hitmill.readers import read_table

FILES = {
    "segments.csv": "segment,n_clusters,q_pt,z_min,z_max\n30,20,3,0,10\n10,15,-3,10,20\n20,15,1,0,5\n",
    "links.csv": "source,target\n30,10\n",
    "unknown.csv": "source,target\n30,10\n30,11\n",
    "digits.csv": "sector,row,pad,time,charge\n" + "".join(f"7,0,{pad},5,50\n" for pad in (10, 20, 30, 40)),
    "gains.csv": "sector,row,pad,gain\n7,0,10,2\n",
    "pads.csv": "row,n_pads\n0,41\n",
}


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture(params=["local", "service"])
def run_command(request):
    server_option = f"--server {request.getfixturevalue('service').url}" if request.param == "service" else ""
    return lambda arguments: CliRunner().invoke(main, f"{arguments} {server_option}", catch_exceptions=False)


@pytest.mark.parametrize(
    ("option", "legs", "positions"),
    [("", [0, 1, 0], [0, 0, 0]), ("--magnetic-field-t 0.2", [0, 0, 0], [0, 1, 0])],
)
def test_writes_the_tracks_and_prints_the_counters(run_command, option, legs, positions):
    result = run_command(f"resolve segments.csv links.csv -o tracks.parquet --json {option}")
    assert result.exit_code == 0
    expected = {"segment": [30, 10, 20], "track": [10, 10, 20], "leg": legs, "position": positions}
    assert read_table("tracks.parquet").to_pydict() == expected
    assert json.loads(result.stdout).items() >= {"hits_in": 3, "clusters": 2, "complete": True}.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("segments.csv unknown.csv -o tracks.csv", "row 1: 11 is an unknown segment"),
        ("segments.csv absent.csv -o tracks.csv", "absent.csv"),
        ("links.csv segments.csv -o tracks.csv", "no column is named segment"),
        ("segments.csv links.csv -o tracks.csv --magnetic-field-t strong", "magnetic_field_t"),
        ("segments.csv links.csv -o links.csv", "would be overwritten"),
        ("segments.csv links.csv -o digits.csv", "--overwrite"),
    ],
)
def test_bad_input_gives_status_2_and_changes_no_file(run_command, directory, arguments, message):
    result = run_command(f"resolve {arguments}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert {path.name: path.read_text() for path in directory.iterdir()} == FILES


@pytest.mark.parametrize(
    ("max_peaks", "max_clusters", "status"), [(4, 4, 0), (3, 4, 3), (4, 3, 3), (3, 1, 3)]
)
def test_tpc_overflow_gives_status_3_and_its_locations(run_command, max_peaks, max_clusters, status):
    limits = f"--max-peaks {max_peaks} --max-clusters {max_clusters}"
    result = run_command(f"cluster digits.csv -o out.csv --detector alice-tpc --json {limits}")
    assert result.exit_code == status
    kept_count, counters = min(max_peaks, max_clusters), json.loads(result.stdout)
    assert read_table("out.csv")["peak_pad"].to_pylist() == [10, 20, 30, 40][:kept_count]
    assert (counters["peak_overflow"], counters["cluster_overflow"]) == (
        4 - max_peaks,
        max_peaks - kept_count,
    )
    assert counters["overflows"] == [
        {"kind": kind, "event": 0, "sector": 7, "needed": needed, "capacity": capacity}
        for kind, needed, capacity in [("peak", 4, max_peaks), ("cluster", max_peaks, max_clusters)]
        if needed > capacity
    ]


def test_tpc_takes_its_gains_and_layout_from_files(run_command):
    result = run_command(
        "cluster digits.csv -o out.parquet --detector alice-tpc --gain-map gains.csv --pad-layout pads.csv"
    )
    assert result.exit_code == 0
    actual = read_table("out.parquet").to_pydict()
    assert (actual["q_max"], actual["flags"]) == ([100, 50, 50, 50], [8, 8, 8, 12])
