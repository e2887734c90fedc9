"""Workers on other hosts: no shared directory, S3 for the bytes, and TLS to Redis."""

import json
import subprocess
from contextlib import suppress

import httpx
import pytest
from pyarrow import fs

import hitmill
from support.jobs import (
    assert_matches_library,
    assert_same_result,
    encode_hits,
    list_job_directories,
    make_random_hits,
    submit_hits,
)
from support.service import HITMILL, ServiceProcesses, find_free_port, make_environment, wait_until
from support.tools import require_program

HITS = make_random_hits(400_000)


@pytest.fixture
def s3(processes, monkeypatch):
    """A SeaweedFS on loopback with the bucket ``hits``: a file system for it, and the query of its URLs."""
    weed, directory, env = require_program("weed"), processes.directory / "weed", make_environment()
    directory.mkdir()
    for name in env:
        if name.startswith("AWS_"):
            monkeypatch.setenv(name, env[name])
    keys = {"accessKey": env["AWS_ACCESS_KEY_ID"], "secretKey": env["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    roles = ("master", "volume", "filer", "s3")
    ports = {f"{role}.port{kind}": find_free_port() for role in roles for kind in ("", ".grpc")}
    options = {
        **ports,
        "dir": directory,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.raftHashicorp": "true",  # elects itself in a second, not in ten
        "master.volumeSizeLimitMB": 256,
        "volume.minFreeSpace": "10MiB",
        "s3": "true",
        "s3.config": directory / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": directory / "s3.sock",
        "filer.localSocket": directory / "filer.sock",
    }
    server = processes.start_process(
        [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    )
    endpoint = f"127.0.0.1:{ports['s3.port']}"

    def is_ready():
        assert server.popen.poll() is None, server.read_log()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{endpoint}/healthz", trust_env=False).is_success

    wait_until(is_ready)
    files = fs.S3FileSystem(
        access_key=keys["accessKey"],
        secret_key=keys["secretKey"],
        region="us-east-1",
        scheme="http",
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )
    files.create_dir("hits")
    return files, f"?endpoint_override={endpoint}&scheme=http&region=us-east-1"


def test_worker_without_a_shared_directory_uses_s3(processes, s3):
    files, query = s3
    processes.settings |= {"blob_url": f"s3://hits/blobs{query}", "source_roots": f"s3://hits/runs{query}"}
    processes.start_worker(data_dir=processes.directory / "elsewhere", lease_s=3600)
    api = processes.start_api(lease_s=3600)

    def list_files(id):
        selector = fs.FileSelector(f"hits/blobs/{id}", allow_not_found=True)
        return [info for info in files.get_file_info(selector) if info.is_file]

    job = submit_hits(api, HITS)
    assert_matches_library(job, HITS)
    assert len(list_files(job.id)) == 3
    assert not processes.redis.redis.exists(f"hitmill:data:{job.id}")
    labels = api.http.get(f"/v1/jobs/{job.id}/labels?format=jsonl").text.splitlines()
    assert len(labels) == len(HITS)
    job.delete()
    assert list_files(job.id) == []

    expected = hitmill.cluster(hits := HITS.sort_by("event")[:3000]).clusters
    with api.client.open_stream() as stream:
        stream.send(hits[:2000])
        assert stream.fetch_clusters(5, wait_s=30)[:10] == expected[5:15]
        wait_until(lambda: stream.status().stream.waiting_bytes == 0, "a checkpoint")
        stream.send(hits[2000:])
    assert stream.result().clusters == expected
    assert stream.fetch_clusters(7) == expected[7:]

    with files.open_output_stream("hits/runs/run 1.parquet") as file:
        file.write(encode_hits(HITS, "parquet"))
    assert_same_result(api.client.cluster(source="s3://hits/runs/run 1.parquet"), hitmill.cluster(HITS))
    for source in ("s3://hits/blobs/hitmill-blobs", "s3://hits/runs/../blobs/hitmill-blobs"):
        with pytest.raises(hitmill.InputError, match="HITMILL_SOURCE_ROOTS"):
            api.client.submit(source=source)


def test_worker_with_an_unshared_directory_stores_no_result_there(processes):
    processes.settings["source_roots"] = runs = processes.directory / "runs"
    runs.mkdir()
    (runs / "run.arrow").write_bytes(encode_hits(HITS))
    processes.start_worker(blob_url=processes.directory / "private", lease_s=3600)
    api = processes.start_api()
    job = api.client.submit(source=f"file://{runs}/run.arrow")
    assert_matches_library(job, HITS)
    assert (job.status().name, list_job_directories(processes.blob_directory)) == ("run.arrow", [])
    assert not (processes.directory / "private").exists()
    job.delete()
    assert (runs / "run.arrow").exists()
    with pytest.raises(hitmill.InputError, match="not a file"):
        api.client.submit(source=str(runs / "absent.arrow"))
    with pytest.raises(hitmill.ServiceError, match="HITMILL_BLOB_URL"):
        api.client.cluster(HITS)


def test_service_works_on_one_redis_with_tls_and_a_password(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", find_free_port()
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [
        require_program("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-days",
        "2",
        *subject,
    ]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    ]
    (password := tmp_path / "password").write_text("p@ss\n")
    url = f"rediss://127.0.0.1:{port}/2?ssl_ca_certs={certificate}"
    with ServiceProcesses(
        tmp_path, *tls, "--bind", "127.0.0.1", "--requirepass", "p@ss", redis_url=url
    ) as processes:
        processes.settings["redis_password_file"] = password
        processes.start_worker(data_dir=tmp_path / "elsewhere")
        api = processes.start_api()
        assert_matches_library(submit_hits(api, HITS), HITS)
        wait_until(lambda: api.client.workers()[0].wake_ups)
        for invalid_url in (url.partition("?")[0], url.replace("127.0.0.1", "localhost")):
            check = processes.start_process([*HITMILL, "worker", "--check"], redis_url=invalid_url)
            assert check.wait() == 1
            assert "certificate verify failed" in check.read_log()
