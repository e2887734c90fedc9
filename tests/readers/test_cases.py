"""Small files that each stand for one kind of input that could give a wrong result without an error."""

import json
from pathlib import Path

import pytest

import hitmill

INPUT_DIRECTORY = Path(__file__).with_name("inputs")
CASES = json.loads((INPUT_DIRECTORY / "cases.json").read_text())


def get_case_id(case):
    tables = [value for name, value in case["settings"].items() if name in ("mask", "calibration")]
    return "+".join([case["file"], *(table if isinstance(table, str) else "images" for table in tables)])


@pytest.mark.parametrize("case", CASES, ids=get_case_id)
def test_case_gives_expected_clusters_or_names_the_cause(case, monkeypatch):
    monkeypatch.chdir(INPUT_DIRECTORY)
    try:
        clusters = hitmill.cluster(case["file"], device="cpu", **case["settings"]).clusters
    except hitmill.InputError as error:
        expected_text = case.get("error") or case.get("or_error")
        if expected_text is None or expected_text not in str(error).removeprefix(case["file"]):
            raise
        return
    assert "error" not in case
    for column in ("charge", "time"):
        if f"{column}s" in case:
            tolerance = {"rel": 1e-6} if column == "charge" else {"abs": 1e-3}
            assert sorted(clusters[column].to_pylist()) == pytest.approx(case[f"{column}s"], **tolerance)
