"""The nested settings, as values and as text, through the command and HTTP."""

import pytest
from click.testing import CliRunner

import hitmill
from hitmill.cli import main
from hitmill.readers import read_table
from support.jobs import assert_matches_library, submit_hits
from support.service import service  # noqa: F401

SETTINGS = {
    "time_window": 200,
    "min_hit_charge": 3,
    "time_walk": {"a": 778, "b": 4, "c": -9},
    "stages": [{"radius": 10, "time_window": 10000, "weighting": "none"}],
}
TEXT_SETTINGS = SETTINGS | {
    "time_walk": "a=778,b=4,c=-9",
    "stages": "radius=10,time_window=10000,weighting=none",
}


@pytest.fixture(scope="module")
def run_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.tpx3"
    assert (
        CliRunner().invoke(main, ["simulate", "timepix3", "-o", str(path), "--hits", "5000"]).exit_code == 0
    )
    return path


def test_command_takes_text_forms(run_path, tmp_path):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in TEXT_SETTINGS.items()]
    result = CliRunner().invoke(main, ["cluster", str(run_path), "-o", str(tmp_path / "out.arrow"), *options])
    assert result.exit_code == 0, result.output
    assert read_table(tmp_path / "out.arrow").equals(hitmill.cluster(run_path, **SETTINGS).clusters)


def test_http_takes_text_forms_and_values(service, run_path):  # noqa: F811
    hits = hitmill.read(run_path).drop_columns("tof")
    assert_matches_library(submit_hits(service, hits, **TEXT_SETTINGS), hits, **SETTINGS)
    assert_matches_library(service.client.submit(run_path, **SETTINGS), run_path, **SETTINGS)
    response = service.http.post("/v1/jobs", content=b"x,y\n1,1\n", params={"stages": "weighting=none"})
    assert (response.status_code, "stages[0].radius is required" in response.text) == (422, True)
