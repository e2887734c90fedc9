import json
import re

import pytest
from click.testing import CliRunner

from hitmill.cli import main


@pytest.fixture
def hits(tmp_path):
    path = tmp_path / "<!--<script>&$title.csv"
    path.write_text("event,x,y\n0,1,1\n0,2,1\n0,9,9\n4,1,1\n")
    return path


def run_plot(*arguments):
    return CliRunner().invoke(main, ["plot", *map(str, arguments)])


def read_content(report):
    return json.loads(re.search(r'type="application/json">([^<]*)</script>', report.read_text("utf-8"))[1])


def test_report_contains_plots_settings_and_escaped_name(hits, tmp_path):
    report = tmp_path / "report.html"
    result = run_plot(hits, "-o", report, "--connectivity", 4, "--at", "event=4")
    assert (result.exit_code, result.stdout) == (0, "")
    content = read_content(report)
    assert (content["title"], content["counters"]["clusters"]) == (hits.name, 3)
    assert content["plots"]["settings"]["connectivity"] == 4
    assert [view["place"] for view in content["plots"]["page"]["views"]] == [{"event": "4"}]
    assert hits.name not in report.read_text("utf-8")


def test_overflow_writes_report_and_exits_with_status_3(hits, tmp_path):
    assert run_plot(hits, "-o", tmp_path / "report.html", "--max-clusters", 1).exit_code == 3
    assert read_content(tmp_path / "report.html")["counters"]["cluster_overflow"] == 1


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("report.png", [], "must end in .html"),
        ("missing/report.html", [], "missing"),
        ("report.html", ["--at", "event"], "`event` must be an integer"),
        ("report.html", ["--at", "sector=1"], "no `sector`. Use event"),
        ("report.html", ["--at", "event=3"], "No hits at event=3"),
        ("report.html", ["--min-size", 0], "min_size"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(hits, tmp_path, output, options, message):
    result = run_plot(hits, "-o", tmp_path / output, *options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == [hits]


def test_only_a_report_is_replaced_without_overwrite(hits, tmp_path):
    report = tmp_path / "index.html"
    report.write_text("<title>Logbook</title>")
    assert run_plot(hits, "-o", report).exit_code == 2
    assert report.read_text() == "<title>Logbook</title>"
    assert run_plot(hits, "-o", report, "--overwrite").exit_code == 0
    assert run_plot(hits, "-o", report, "--min-size", 2).exit_code == 0
    assert read_content(report)["counters"]["clusters"] == 1
