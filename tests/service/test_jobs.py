import gzip
import json
import subprocess
from datetime import datetime, timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

import hitmill
from hitmill.readers import Upload, read_table
from support.jobs import (
    assert_matches_library,
    encode_hits,
    list_job_directories,
    make_random_hits,
    submit_hits,
)
from support.service import wait_until
from support.shared import get_real_file

HITS = make_random_hits(500)


def assert_problem(response, status, message):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    assert message in response.json()["detail"]


def test_job_runs_through_celery_and_reports_its_outcome(service):
    response = service.http.post("/v1/jobs?min_size=2", json={"column": [1, 2, 9], "row": [1, 1, 9]})
    assert (response.status_code, response.json()["state"]) == (202, "queued")
    job = service.http.get(response.headers["location"], params={"wait": 200}).json()
    assert (job["state"], job["progress"], job["complete"], job["attempts"]) == ("succeeded", 1, True, 1)
    assert (job["counters"]["clusters"], job["counters"]["hits_cut"]) == (1, 1)
    assert (job["columns"], job["device"]) == ({"x": "column", "y": "row"}, "cpu")
    assert {"read", "cluster", "merge_resolve", "compaction", "store"} <= job["stages_s"].keys()
    retention = datetime.fromisoformat(job["expires_at"]) - datetime.fromisoformat(job["finished_at"])
    assert abs(retention - timedelta(days=7)) < timedelta(seconds=1)
    (worker,) = wait_until(lambda: [worker for worker in service.client.workers() if worker.wake_ups])
    assert (worker.name, worker.device.kind) == (job["worker"], "cpu")
    wait_until(
        lambda: (
            {"api", "worker"}
            == {r["process"] for r in service.process.read_log_records() if r.get("job") == job["id"]}
        )
    )


def test_submission_can_wait_for_its_job(service):
    response = service.http.post("/v1/jobs?wait=200", json=[{"x": 1, "y": 1}, {"x": 5, "y": 1}])
    assert (response.status_code, response.json()["counters"]["clusters"]) == (202, 2)
    assert_problem(service.http.post("/v1/jobs?wait=nan"), 422, "wait='nan'")


def test_curl_sends_a_test_beam_file(service):
    path = get_real_file("mimosa26_testbeam.h5")
    command = ["curl", "-sS", "--noproxy", "*", "--data-binary", f"@{path}"]
    response = subprocess.run([*command, f"{service.url}/v1/jobs"], capture_output=True, check=True)
    job = service.client.job(json.loads(response.stdout)["id"])
    assert job.wait().counters.clusters == 3496
    assert_matches_library(job, path)


def test_unnamed_raw_file_accepts_timepix3_settings(service):
    path = get_real_file("lanl_neutron_part1.tpx3")
    response = service.http.post("/v1/jobs?chip_gap=4", content=path.read_bytes())
    actual = service.client.job(response.json()["id"]).result()
    assert actual.counters == hitmill.cluster(path, chip_gap=4).counters


@pytest.mark.parametrize("format", ["arrow", "parquet", "csv", "json", "jsonl"])
def test_format_round_trips(service, format):
    response = service.http.post("/v1/jobs", content=encode_hits(HITS, format))
    expected, path = hitmill.cluster(HITS), response.headers["location"]
    clusters = service.http.get(f"{path}/clusters", params={"format": format, "wait": 200})
    assert read_table(Upload(clusters.content)).to_pydict() == expected.clusters.to_pydict()
    accept = f"text/html, text/csv;q=0.1, {clusters.headers['content-type']};q=0.9"
    labels = service.http.get(f"{path}/labels", headers={"Accept": accept})
    assert labels.headers["content-type"] == clusters.headers["content-type"]
    assert read_table(Upload(labels.content)).to_pydict() == {"cluster": expected.labels.tolist()}


def test_body_can_be_gzipped_chunked_or_multipart(service):
    text = encode_hits(HITS, "csv")
    responses = [
        service.http.post("/v1/jobs", content=gzip.compress(text)),
        service.http.post("/v1/jobs?format=csv", content=iter([text[:99], text[99:]])),
        service.http.post("/v1/jobs", files={"hits": ("run 1.csv", text)}),
    ]
    for response, settings in zip(responses, [{}, {"format": "csv"}, {}], strict=True):
        assert_matches_library(service.client.job(response.json()["id"]), Upload(text), **settings)
    assert responses[2].json()["name"] == "run 1.csv"


@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        ({"url": "/v1/jobs?min_chrage=1"}, 422, "min_charge"),
        ({"url": "/v1/jobs?reach_x=1000000"}, 422, "reach_x"),
        ({"url": "/v1/jobs?detector=atlas"}, 422, "unknown detector"),
        ({"url": "/v1/jobs?min_charge_layer1=1"}, 422, "no setting"),
        ({"url": "/v1/jobs?format=xls"}, 422, "unknown format"),
        ({"url": "/v1/jobs?min_size=1&min_size=2"}, 422, "more than once"),
        ({"url": "/v1/jobs?mask=mask.csv"}, 422, "multipart field"),
        ({"url": "/v1/jobs?source=/data/run.csv"}, 422, "HITMILL_SOURCE_ROOTS"),
        ({"url": "/v1/jobs", "files": {"hit": b"1"}}, 422, "Unknown field"),
        ({"url": "/v1/jobs", "files": {"mask": b"1"}}, 422, "lacks the field hits"),
        ({"url": "/v1/jobs?detector=alice-tpc", "files": {"hits": b"1", "mask": b"1"}}, 422, "no setting"),
        ({"url": "/v1/jobs/resolve", "files": {"segments": b"1"}}, 422, "lacks the field links"),
        ({"url": "/v1/jobs", "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        (
            {
                "url": "/v1/jobs",
                "headers": {"Content-Type": "multipart/form-data; boundary=b"},
                "content": b'--b\r\nContent-Disposition: form-data; name="hits"\r\n\r\nx,y\n1,1\n',
            },
            400,
            "truncated",
        ),
    ],
)
def test_invalid_request_is_rejected_and_creates_no_job(service, request_, status, message):
    before = service.client.jobs().total
    assert_problem(service.http.post(**request_), status, message)
    assert service.client.jobs().total == before


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"x": [1, 2], "y": [1, null]}', "row 1"),
        (encode_hits(HITS)[:-8], "truncated"),
        (b"[" * 100_000, "nest"),
        (b"", "is empty"),
    ],
    ids=["null", "cut", "nested", "empty"],
)
def test_invalid_data_fails_the_job(service, body, message):
    path = service.http.post("/v1/jobs", content=body).headers["location"]
    job = service.http.get(path, params={"wait": 200}).json()
    assert (job["state"], job["error_kind"], job["attempts"], job["counters"]) == ("failed", "input", 1, None)
    assert message in job["error"]
    assert_problem(service.http.get(f"{path}/clusters"), 409, message)


def test_missing_resources_return_problem_details(service):
    job = submit_hits(service, HITS)
    job.wait()
    assert_problem(service.http.get(f"/v1/jobs/{job.id}/tracks"), 404, "it has clusters and labels")
    assert_problem(service.http.get(f"/v1/jobs/{job.id}/clusters?format=xml"), 422, "format")
    assert_problem(
        service.http.get(f"/v1/jobs/{job.id}/clusters", headers={"Accept": "image/png"}), 406, "csv"
    )
    assert_problem(service.http.get(f"/v1/jobs/{'0' * 24}?wait=100"), 404, "no job")
    assert_problem(service.http.put("/v1/jobs"), 405, "")


def test_large_job_is_in_the_blob_directory_until_deleted(service):
    hits = make_random_hits(100_000)
    job = submit_hits(service, hits)
    assert_matches_library(job, hits)
    assert len(list((service.directory / "blobs" / job.id).iterdir())) == 3
    assert service.http.delete(f"/v1/jobs/{job.id}").json()["state"] == "succeeded"
    assert job.id not in list_job_directories(service.directory / "blobs")
    assert_problem(service.http.get(f"/v1/jobs/{job.id}"), 404, "no job")


def test_metrics_count_hits_overflow_and_latency(service):
    def read_metrics():
        families = text_string_to_metric_families(service.http.get("/metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    for job in service.client.jobs().jobs:
        service.client.job(job.id).wait()
    before = read_metrics()
    status = submit_hits(service, HITS, max_clusters=5).wait()
    increases = {name: value - before[name] for name, value in read_metrics().items()}
    assert status.counters.cluster_overflow > 0
    assert increases["hitmill_cluster_overflow_total",] == status.counters.cluster_overflow
    assert increases["hitmill_hits_total",] == len(HITS)
    assert (
        increases["hitmill_jobs_total", "succeeded"]
        == increases["hitmill_job_latency_seconds_bucket", "+Inf"]
        == 1
    )
    assert (
        increases["hitmill_celery_queue_length", "small"]
        == increases["hitmill_queue_length",]
        == increases["hitmill_peak_overflow_total",]
        == 0
    )


def test_file_name_is_escaped_in_headers_and_logs(service):
    name = 'a\r\nSet-Cookie: x\n{"level": "error"}.csv'
    response = service.http.post("/v1/jobs", params={"name": name}, content=b"x\n1\n")
    job = service.client.job(response.json()["id"]).wait()
    assert job.name == 'a__Set-Cookie: x_{"level": "error"}.csv'
    assert "set-cookie" not in response.headers
    (record,) = wait_until(
        lambda: [record for record in service.process.read_log_records() if job.name in record["message"]]
    )
    assert record["job"] == job.id


def test_repeated_submission_waits(processes):
    api = processes.start_api()
    request = {"url": "/v1/jobs", "content": b"x,y\n1,1\n", "headers": {"Idempotency-Key": "once"}}
    api.http.post(**request)
    assert api.http.post(**request, params={"wait": 0.5}).elapsed >= timedelta(seconds=0.5)


def test_text_wildcard_selects_csv_and_foreign_table_is_rejected(service):
    job = submit_hits(service, make_random_hits(10))
    response = service.http.get(f"/v1/jobs/{job.id}/labels?wait=200", headers={"Accept": "text/*"})
    assert response.headers["content-type"].startswith("text/csv")
    assert service.http.post("/v1/jobs", files={"hits": b"x,y\n", "gain_map": b"x\n"}).status_code == 422
