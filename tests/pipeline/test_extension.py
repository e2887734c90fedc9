"""A new detector and a new format need one registry entry each, and then work through every interface."""

import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.schemas.formats import FORMATS
from hitmill.schemas.settings import DETECTORS
from support.batches import cluster_in_parts
from support.service import run_server
from support.toy_plugin import CALO_FORMAT, RECORD, SIGNATURE, CalorimeterSettings

REGISTRATION = """
from hitmill.schemas.formats import FORMATS
from hitmill.schemas.settings import DETECTORS
from support.toy_plugin import CALO_FORMAT, CalorimeterSettings

DETECTORS["calorimeter"] = CalorimeterSettings
FORMATS["calo"] = CALO_FORMAT
"""
RECORDS = np.array([(row // 3, row) for row in range(300)], RECORD)
EXPECTED = {"event": list(range(2, 100)), "energy": [9.0 * event + 3 for event in range(2, 100)]}


@pytest.fixture
def calo_file(tmp_path, monkeypatch):
    monkeypatch.setitem(DETECTORS, "calorimeter", CalorimeterSettings)
    monkeypatch.setitem(FORMATS, "calo", CALO_FORMAT)
    (tmp_path / "run.calo").write_bytes(SIGNATURE + RECORDS.tobytes())
    return tmp_path / "run.calo"


def assert_expected(clusters, outcome):
    assert clusters.to_pydict() == EXPECTED
    assert (outcome.counters.hits_in, outcome.counters.clusters) == (300, 98)
    assert outcome.columns == {"event": "event", "energy": "adc"}
    assert outcome.warnings == ["1 dead channels"]


@pytest.mark.parametrize("batch_rows", [20, 1000])
def test_toy_plugin_in_library_files_and_parts(calo_file, set_batch_rows, batch_rows):
    set_batch_rows(batch_rows)
    result = hitmill.cluster(RECORDS, detector="calorimeter", min_energy=20)
    assert (result.clusters.to_pydict(), result.labels) == (EXPECTED, None)

    result = hitmill.cluster(calo_file, device="cpu", min_energy=20)
    assert_expected(result.clusters, result)
    assert (result.clusters["event"].num_chunks > 1) == (batch_rows == 20)

    outcome = hitmill.cluster_file(calo_file, output := calo_file.with_suffix(".parquet"), min_energy=20)
    assert_expected(pq.read_table(output), outcome)
    with pytest.raises(hitmill.InputError, match="has no labels"):
        hitmill.cluster_file(calo_file, output, calo_file.with_name("labels.csv"))

    result, plan = cluster_in_parts(3, calo_file, min_energy=20)
    assert len(plan.parts) == 3
    assert_expected(result.clusters, result)


def test_toy_plugin_in_service(calo_file, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(REGISTRATION)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])]))
    with run_server(tmp_path) as service:
        result = service.client.cluster(calo_file, min_energy=20)
        assert_expected(result.clusters, result)
        assert result.labels is None
        job_id = service.http.get("/v1/jobs").json()["jobs"][0]["id"]
        assert service.http.get(f"/v1/jobs/{job_id}/plots?wait=100").json()["figures"] == []
        with pytest.raises(hitmill.InputError, match="min_size"):
            service.client.cluster(calo_file, detector="calorimeter", min_size=2)
