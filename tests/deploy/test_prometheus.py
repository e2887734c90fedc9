import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.containers import ROOT
from support.service import run_server
from support.tools import require_program

DIRECTORY = ROOT / "deploy/prometheus"
CASES = Path(__file__).with_name("alert_cases.yml")
RULES = yaml.safe_load((DIRECTORY / "alerts.yml").read_text())["groups"][0]["rules"]


def run_promtool(*arguments, text=None):
    result = subprocess.run(
        [require_program("promtool"), *arguments], input=text, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def add_labels(selector, labels):
    return selector.replace("{", f"{{{labels},") if "{" in selector else f"{selector}{{{labels}}}"


@pytest.fixture(scope="module")
def metrics_text(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("metrics"), workers=0) as service:
        return service.http.get("/metrics").text


def test_configuration_and_its_rules_are_valid(tmp_path):
    shutil.copytree(DIRECTORY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "token").write_text("token")
    run_promtool("check", "config", tmp_path / "prometheus.yml")


def test_metrics_follow_prometheuss_conventions(metrics_text):
    run_promtool("check", "metrics", text=metrics_text)


def test_rules_use_only_exported_series(metrics_text):
    exported = set()
    for family in text_string_to_metric_families(metrics_text):
        for sample in family.samples:
            labelled = [f'{sample.name}{{{name}="{value}"}}' for name, value in sample.labels.items()]
            exported |= {sample.name, *labelled}
    used = {series for rule in RULES for series in re.findall(r"hitmill_\w+(?:\{.*?\})?", rule["expr"])}
    assert used
    assert used <= exported


def test_each_alert_fires_on_its_fault_and_on_no_other(tmp_path):
    healthy, faults = yaml.safe_load_all(CASES.read_text())
    assert set(faults) == {rule["alert"] for rule in RULES}

    def create_case(alert, changed):
        # Two replicas of the API give the same series, which must not count twice.
        series = [
            {"series": add_labels(selector, f'job="hitmill",instance="{replica}"'), "values": values}
            for selector, values in (healthy | changed).items()
            for replica in "ab"
        ]
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m"}
        return {
            "interval": "1m",
            "input_series": series,
            "promql_expr_test": [check | {"exp_samples": firing}],
        }

    cases = [create_case(None, {}), *(create_case(*fault) for fault in faults.items())]
    (tmp_path / "cases.yml").write_text(
        yaml.dump({"rule_files": [str(DIRECTORY / "alerts.yml")], "tests": cases})
    )
    run_promtool("test", "rules", tmp_path / "cases.yml")
