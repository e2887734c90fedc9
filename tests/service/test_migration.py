"""A data directory that commit 6f873b2 wrote (see ``data/make_format_1.py``) opens with all its jobs."""

import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest

from support.jobs import assert_matches_library, get_totals
from support.service import run_server

FINISHED_JOBS = ["done-small", "done-large", "overflow", "failed", "cancelled"]
LIVE_JOBS = ["hold-a-part", "queued-large", "queued-small"]


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    directory = tmp_path_factory.mktemp("upgraded")
    with tarfile.open(Path(__file__).parent / "data/format_1.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    with run_server(directory) as api:
        api.old_jobs = {
            path.stem: json.loads(path.read_text()) for path in directory.glob("responses/*.json")
        }
        yield api


@pytest.mark.parametrize("name", FINISHED_JOBS)
def test_finished_job_has_its_record_and_tables(upgraded, name):
    expected = upgraded.old_jobs[name]
    (actual,) = upgraded.http.get("/v1/jobs", params={"name": name}).json()["jobs"]
    counters = actual["counters"] and {key: actual["counters"][key] for key in expected["counters"]}
    assert {key: actual[key] for key in expected} | {"counters": counters} == expected
    for table in expected["tables"]:
        content = upgraded.http.get(f"/v1/jobs/{expected['id']}/{table}").content
        assert content == (upgraded.directory.parent / f"responses/{name}.{table}.arrows").read_bytes()


def test_queued_and_partly_finished_jobs_run_once(upgraded):
    split_job = upgraded.old_jobs["hold-a-part"]
    assert (split_job["state"], split_job["parts"] > 1, split_job["progress"] > 0) == ("running", True, True)
    for name in LIVE_JOBS:
        path = upgraded.directory.parent / ("small.arrows" if name == "queued-small" else "large.arrows")
        assert_matches_library(
            upgraded.client.job(upgraded.old_jobs[name]["id"]), pa.ipc.open_stream(path).read_all()
        )
    totals = get_totals(upgraded)
    assert totals["stored"] == {"queued": 0, "running": 0, "succeeded": 6, "failed": 1, "cancelled": 1}
    assert (totals["succeeded"], totals["hits_in"]) == (6, 3 * 100 + 3 * 12_000)


def test_old_jobs_are_indexed_and_private_and_keep_their_keys(upgraded):
    assert [job["name"] for job in upgraded.http.get("/v1/jobs?complete=false").json()["jobs"]] == [
        "overflow"
    ]
    for path in [
        upgraded.directory / "blobs",
        upgraded.directory / "redis",
        *upgraded.directory.glob("blobs/*/*"),
    ]:
        assert path.stat().st_mode & 0o077 == 0
    content = (upgraded.directory.parent / "small.arrows").read_bytes()
    repeat = upgraded.http.post("/v1/jobs", content=content, headers={"Idempotency-Key": "key-1"})
    assert repeat.json()["id"] == upgraded.old_jobs["queued-small"]["id"]
    assert upgraded.http.get(f"/v1/jobs/{upgraded.old_jobs['done-small']['id']}/plots?wait=200").json()[
        "figures"
    ]
