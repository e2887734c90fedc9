"""The client's retries, uploads and messages, against a scripted HTTP server on loopback."""

import logging
import socket
import ssl
import subprocess
import threading
import traceback
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pytest

import hitmill
from hitmill.client.http import Body, Transport
from hitmill.client.job import _compact_labels
from support.tools import require_program

BODY = Body("application/octet-stream", 6, lambda: [b"abc", memoryview(b"def")])


def make_response(status, content=b"", headers=""):
    head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(content)}\r\nConnection: close\r\n{headers}\r\n"
    return head.encode() + content


@contextmanager
def serve_responses(*responses, tls=None):
    """Answer each request with the next of ``responses``. Yields the URL, and each request's body.

    With ``Expect``, an error response comes in place of the 100, and the body is recorded as None.
    """
    pending, bodies = list(responses), []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle_expect_100(self):
            if pending[0].startswith(b"HTTP/1.1 2"):
                return super().handle_expect_100()
            self.wfile.write(pending.pop(0))
            bodies.append(None)
            self.close_connection = True
            return False

        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.wfile.write(pending.pop(0))
            self.close_connection = True

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


def post_body(url, retry_s=60):
    transport = Transport(url, None, retry_s)
    try:
        return transport.request("POST", "/", body=BODY).to_pybytes()
    finally:
        transport.close()


@pytest.mark.parametrize("has_length", [True, False], ids=["content-length", "through-a-proxy"])
@pytest.mark.parametrize("chunk_lengths", [[], [0], [5], [3, 0, 1000, 1, 77]])
def test_labels_of_several_batches_become_one_writable_array(chunk_lengths, has_length):
    expected = np.arange(sum(chunk_lengths), dtype=np.int32)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), pa.schema({"cluster": pa.int32()})) as writer:
        for start, stop in pairwise(accumulate(chunk_lengths, initial=0)):
            writer.write_batch(pa.record_batch({"cluster": expected[start:stop]}))
    content = sink.getvalue().to_pybytes()
    response = make_response(200, content) if has_length else b"HTTP/1.1 200 OK\r\n\r\n" + content
    with serve_responses(response) as (url, _), closing(Transport(url, None, 60)) as transport:
        data = transport.request("POST", "/", body=BODY)
    labels = _compact_labels(pa.ipc.open_stream(data).read_all()["cluster"], data)
    np.testing.assert_array_equal(labels, expected, strict=True)
    assert labels.flags.writeable


def test_transient_failures_are_retried_with_the_whole_body():
    truncated = make_response(200, b"result")[:-2]
    failures = [make_response(503, headers="Retry-After: soon\r\n"), truncated, b"", make_response(429)]
    with serve_responses(*failures, make_response(200, b"result")) as (url, bodies):
        assert post_body(url) == b"result"
    assert bodies == [b"abcdef"] * 5


@pytest.mark.parametrize(
    ("response", "error_type", "message"),
    [
        (make_response(422, b'{"detail": "bad x"}'), hitmill.InputError, "^bad x$"),
        (make_response(500, b"<html>"), hitmill.ServiceError, "500.*not from a hitmill service"),
        (make_response(302, headers="Location: /other\r\n"), hitmill.ServiceError, "302"),
        (make_response(429, headers="Retry-After: 61\r\n"), hitmill.ServiceError, "429"),
    ],
    ids=["input", "foreign", "redirect", "past-deadline"],
)
def test_other_failures_are_not_retried(response, error_type, message):
    with serve_responses(response) as (url, bodies), pytest.raises(error_type, match=message):
        post_body(url)
    assert len(bodies) == 1


@pytest.fixture(params=["http", "https"])
def tls(request, tmp_path, monkeypatch):
    if request.param == "http":
        return None
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    options += " -addext keyUsage=critical,digitalSignature,keyCertSign"
    command = [require_program("openssl"), *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


def test_large_body_is_sent_only_after_the_headers_are_accepted(monkeypatch, tls):
    monkeypatch.setattr("hitmill.client.http.EXPECT_CONTINUE_BYTES", 5)
    responses = make_response(429), make_response(200, b"result")
    read_counts = []
    body = Body("a/b", 6, lambda: (read_counts.append(1) or chunk for chunk in [b"abcdef"]))
    with serve_responses(*responses, tls=tls) as (url, bodies):
        assert Transport(url, None, 60).request("POST", "/", body=body).to_pybytes() == b"result"
    assert (bodies, read_counts) == ([None, b"abcdef"], [1])


@pytest.mark.parametrize("tls", ["https"], indirect=True)
def test_untrusted_certificate_is_rejected(monkeypatch, tls):
    monkeypatch.delenv("SSL_CERT_FILE")
    with serve_responses(tls=tls) as (url, bodies), pytest.raises(hitmill.ServiceError, match="certificate"):
        post_body(url, retry_s=0)
    assert bodies == []


@pytest.mark.parametrize(
    "template",
    [
        "http://user:{password}@127.0.0.1:{port}",
        "user:{password}@127.0.0.1:{port}/prefix",
        "http://user:a@{password}@127.0.0.1:{port}",
        "http://127.0.0.1:{port}/?token={password}",
        "ftp://user:{password}@127.0.0.1:{port}",
        "http://user:{password}@127.0.0.1:port",
        "http://user:{password}/a@127.0.0.1:{port}",
        "http://user:{password}#a@127.0.0.1:{port}",
        "http://user:{password}@[",
    ],
)
def test_password_in_url_is_never_shown_or_logged(caplog, template):
    caplog.set_level(logging.DEBUG)
    password = "".join(["s3", "cret"])  # A traceback shows source lines.
    shown = []

    def use_client(url):
        client = hitmill.Client(url, retry_s=0)
        shown.append(repr(client.job("a")))
        client.jobs()

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(hitmill.HitmillError, match=r"cannot reach|is not the URL") as raised:
            use_client(template.format(password=password, port=unused.getsockname()[1]))
    assert password not in "".join([*traceback.format_exception(raised.value), *shown, caplog.text])
