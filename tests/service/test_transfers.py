"""Large bodies bypass the HTTP parser. The connection must stay usable, and slow clients block nobody."""

import random
import socket
import time
from http.client import HTTPConnection, HTTPResponse

import pytest

from hitmill.service.app import THREAD_COUNT
from support.jobs import assert_matches_library, encode_hits, make_random_hits, submit_hits

HITS = make_random_hits(400_000)


@pytest.fixture
def connection(service):
    connection = HTTPConnection("127.0.0.1", service.port, timeout=200)
    yield connection
    connection.close()


def read_response(connection):
    with connection.getresponse() as response:
        return response.status, response.getheader("location"), response.read()


@pytest.mark.parametrize("seed", range(3))
def test_one_connection_uploads_and_downloads_repeatedly_in_any_chunks(service, connection, seed):
    rng = random.Random(seed)

    def generate_chunks(data):
        while data:
            size = rng.choice([1, 1000, 100_000, 1_000_000])
            yield data[:size]
            data = data[size:]
            time.sleep(rng.choice([0, 0, 0.005]))

    for hits in (HITS[: rng.randrange(12_000, 60_000)] for _ in range(2)):
        body = encode_hits(hits)
        connection.request("POST", "/v1/jobs", generate_chunks(body), {"Content-Length": len(body)})
        status, location, _ = read_response(connection)
        connection.request("GET", f"{location}/clusters?wait=200")
        clusters, job_id = read_response(connection)[2], location.rpartition("/")[2]
        assert (status, (service.directory / "blobs" / job_id / "input-0").read_bytes()) == (202, body)
        assert clusters == (service.directory / "blobs" / job_id / "result-1-0").read_bytes()


def test_request_that_fails_midway_gets_its_response_and_keeps_the_connection(connection):
    part = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n' + bytes(3_000_000) + b"\r\n"
    body = part % b"hits" + part % b"unknown" + b"--b--\r\n"
    connection.request("POST", "/v1/jobs", body, {"Content-Type": "multipart/form-data; boundary=b"})
    assert read_response(connection)[0] == 422
    connection.request("GET", "/healthz")
    assert read_response(connection)[0] == 200


def test_stalled_transfers_block_no_other_client(service):
    job = submit_hits(service, HITS)
    job.wait()
    download = f"GET /v1/jobs/{job.id}/result HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    upload = b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\nx,y\n"
    connections = [
        socket.create_connection(("127.0.0.1", service.port), 200) for _ in range(2 * THREAD_COUNT + 2)
    ]
    try:
        for index, connection in enumerate(connections):
            connection.sendall(upload if index % 2 else download)
        assert_matches_library(submit_hits(service, HITS), HITS)
        with HTTPResponse(connections[0]) as response:
            response.begin()
            assert response.read() == service.http.get(f"/v1/jobs/{job.id}/result").content
    finally:
        for connection in connections:
            connection.close()
