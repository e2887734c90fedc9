"""A full or unavailable service rejects a request before its body, and a failed upload leaves nothing."""

import shutil
import socket
from contextlib import contextmanager

import psutil
import pytest

from support.jobs import encode_hits, get_totals, list_job_directories, make_random_hits, submit_hits
from support.service import HITMILL, wait_until

MIB = 2**20
HITS = make_random_hits(100)


@contextmanager
def start_upload(api, size):
    """Yield the connection of a POST whose headers have been sent."""
    with socket.create_connection(("127.0.0.1", api.port), timeout=200) as connection:
        connection.sendall(
            f"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n".encode()
        )
        yield connection


def get_early_response(api, size):
    with start_upload(api, size) as connection:
        return connection.recv(4096).decode().lower()


def test_oversized_body_is_rejected_with_or_without_content_length(processes):
    api = processes.start_api(max_upload_bytes="6MiB")
    assert get_early_response(api, 6 * MIB + 1).startswith("http/1.1 413")
    assert api.http.post("/v1/jobs", content=(bytes(MIB) for _ in range(7))).status_code == 413
    assert list_job_directories(processes.blob_directory) == []
    assert api.http.post("/v1/jobs", content=bytes(6 * MIB)).status_code == 202


def test_full_queue_rejects_new_jobs_but_accepts_a_repeat(processes):
    api = processes.start_api(max_queued_jobs=1)
    request = {"url": "/v1/jobs", "content": encode_hits(HITS), "headers": {"Idempotency-Key": "run-1"}}
    first = api.http.post(**request).json()
    rejection = api.http.post("/v1/jobs", content=b"x,y\n")
    assert (rejection.status_code, rejection.headers["retry-after"]) == (429, "2")
    wait_until(lambda: api.http.post("/v1/jobs", files={"no such field": b""}).status_code == 429)
    assert api.http.post(**request).json()["id"] == first["id"]
    assert api.http.post(**{**request, "content": b"x,y\n"}).status_code == 422
    assert api.http.delete(f"/v1/jobs/{first['id']}").json()["state"] == "cancelled"
    api.client.submit(HITS)


def test_full_disk_is_rejected_before_the_body_with_413_unless_the_upload_could_fit_later(processes):
    api = processes.start_api(min_free_bytes=shutil.disk_usage(processes.directory).total - 10 * MIB)
    assert get_early_response(api, MIB).startswith("http/1.1 413")
    response = get_early_response(api, 1000)
    assert response.startswith("http/1.1 429")
    assert "retry-after" in response


def test_declared_size_does_not_block_other_clients(processes):
    processes.redis.redis.config_set("maxmemory", "40mb")
    api = processes.start_api(blob_url=None)
    with start_upload(api, 4 * MIB) as connection:
        connection.sendall(b"x,y\n")
        assert api.http.post("/v1/jobs", content=bytes(4 * MIB)).status_code == 202


@pytest.mark.parametrize(("header_bytes", "status"), [(60_000, 200), (70_000, 431), (20 * MIB, 431)])
def test_header_limit(service, header_bytes, status):
    with socket.create_connection(("127.0.0.1", service.port), timeout=200) as connection:
        request = (
            b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nX-Padding: " + b"a" * header_bytes + b"\r\n\r\n"
        )
        connection.sendall(request)
        assert connection.recv(4096).startswith(f"HTTP/1.1 {status}".encode())


def test_eviction_policy_that_can_delete_jobs_is_refused(processes):
    api = processes.start_api()
    processes.redis.redis.config_set("maxmemory-policy", "allkeys-lru")
    commands = [processes.start_process([*HITMILL, name], port=0) for name in ("api", "worker", "serve")]
    response = api.http.post("/v1/jobs", content=b"x,y\n")
    assert (response.status_code, "noeviction" in response.json()["detail"]) == (503, True)
    for command in commands:
        assert command.wait() == 1
        assert "maxmemory-policy=allkeys-lru" in command.read_log()


def test_full_redis_returns_429_and_unavailable_redis_503(processes):
    processes.redis.redis.config_set("maxmemory", "40mb")
    api = processes.start_api(blob_url=None)
    job = api.http.post("/v1/jobs", content=bytes(4 * MIB)).json()
    assert get_early_response(api, 4 * MIB).startswith("http/1.1 429")
    assert get_early_response(api, 7 * MIB).startswith("http/1.1 413")

    processes.redis.kill()
    for response in (
        api.http.get("/readyz"),
        api.http.get("/v1/jobs"),
        api.http.post("/v1/jobs", content=b"x"),
    ):
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert api.http.get("/healthz").status_code == 200
    processes.redis.start()
    assert api.client.job(job["id"]).status().state == "queued"


def test_space_is_reserved_for_the_results_of_accepted_jobs(processes):
    processes.redis.redis.config_set("maxmemory", "40mb")
    api, hits, jobs = processes.start_api(blob_url=None), make_random_hits(100_000), []
    while (response := api.http.post("/v1/jobs", content=encode_hits(hits))).status_code == 202:
        jobs.append(api.client.job(response.json()["id"]))
    assert (response.status_code, len(jobs) > 1) == (429, True)
    processes.start_worker(blob_url=None)
    assert {job.wait().state for job in jobs} == {"succeeded"}
    assert processes.redis.redis.hget("hitmill:totals", "live_bytes") == b"0"


def test_upload_leaves_nothing_when_its_client_or_the_api_is_killed(processes):
    api = processes.start_api()
    with start_upload(api, 20 * MIB) as connection:
        connection.sendall(bytes(10 * MIB))
        wait_until(lambda: list_job_directories(processes.blob_directory))
    wait_until(lambda: not list_job_directories(processes.blob_directory))

    with start_upload(api, 20 * MIB) as connection:
        connection.sendall(bytes(10 * MIB))
        wait_until(lambda: list_job_directories(processes.blob_directory))
        api.process.kill()
    api.process.start()
    wait_until(
        lambda: not list_job_directories(processes.blob_directory) and not processes.redis.redis.keys()
    )
    assert get_totals(api)["submitted"] == 0


def test_api_memory_does_not_grow_with_the_upload(processes):
    api = processes.start_api()
    api.http.post("/v1/jobs", content=bytes(20 * MIB))
    process, sizes = psutil.Process(api.process.pid), []

    def generate_body():
        for _ in range(300):
            sizes.append(process.memory_info().rss)
            yield bytes(MIB)

    job = api.http.post("/v1/jobs", content=generate_body()).json()
    assert job["input_bytes"] == 300 * MIB
    assert max(sizes) - sizes[0] < 60 * MIB
    api.client.job(job["id"]).delete()


def test_expired_job_is_deleted_with_its_files(processes):
    api = processes.start_api(keep_s=0.5)
    job = submit_hits(api, make_random_hits(50_000))
    assert list_job_directories(processes.blob_directory) == [job.id]
    assert job.status().expires_at is None
    assert job.cancel().expires_at is not None
    wait_until(
        lambda: (
            api.http.get(f"/v1/jobs/{job.id}").status_code == 404
            and not list_job_directories(processes.blob_directory)
        )
    )
