"""The client's HTTP transport: a urllib3 connection pool, with retries that end at a deadline."""

import http.client
import json
import os
import random
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import urlencode

import pyarrow as pa
from urllib3 import BaseHTTPResponse, HTTPConnectionPool, Retry, connection_from_url, exceptions
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.util import parse_url, wait_for_read

from hitmill.schemas.errors import HitmillError, InputError, ServiceError

SOCKET_TIMEOUT_S = 120
FIRST_CONNECT_TIMEOUT_S = 2
"""How long to retry an address that has never been reached, and so is probably wrong."""
EXPECT_CONTINUE_BYTES = 32 * 2**20
"""A larger body is sent only after the service has accepted the headers."""
MAX_SINGLE_WRITE_BYTES = 2**16
MAX_IDLE_CONNECTIONS = 64
RETRY_POLICY = Retry(
    total=None,
    allowed_methods=None,  # A POST has an Idempotency-Key.
    status_forcelist=(408, 429, 502, 503, 504),
    backoff_factor=0.025,
    backoff_max=2,
)


@dataclass(frozen=True)
class Body:
    """A request body that can be sent more than once."""

    content_type: str
    size: int
    read_chunks: Callable[[], Iterable[bytes | memoryview]]


class Transport:
    """Sends requests to one service. Threads may share it, and a forked process may go on using it."""

    def __init__(self, url: str, token: str | None, retry_s: float) -> None:
        self.url = redact_url(url)
        """The address for messages."""
        try:
            address = parse_url(url if "://" in url else f"http://{url}")
        except exceptions.LocationParseError:
            address = None  # The error's text contains the whole URL.
        if address is None or address.scheme not in ("http", "https") or not address.host:
            raise InputError(f"{self.url!r} is not the URL of a service, such as http://127.0.0.1:8000.")
        if token and not (token.isascii() and token.isprintable()):
            raise InputError("The API token must consist of printable ASCII characters.")
        self._origin, self._path_prefix = (
            f"{address.scheme}://{address.netloc}",
            (address.path or "").rstrip("/"),
        )
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._retry_s, self._has_connected = retry_s, False
        self._pool, self._pid = self._create_pool(), os.getpid()

    def close(self) -> None:
        """Close the idle connections. A later request opens a new one."""
        pool, self._pool, self._pid = self._pool, self._create_pool(), os.getpid()
        pool.close()

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Body | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> pa.Buffer:
        """Send an idempotent request, and retry it for ``retry_s`` while the service is full or unavailable.

        urllib3's retry loop is not used: it limits the count and not the time, recurses on each retry, and
        does not cover the reading of a streamed response.

        Args:
            method: The HTTP method.
            path: The route.
            query: The parameters. A list repeats its parameter.
            body: The request body.
            headers: Headers besides the token and those of ``body``.

        Returns:
            The response body, in a writable buffer.

        Raises:
            InputError: The service answered 413 or 422.
            ServiceError: It answered with another error, or cannot be reached.
        """
        target = self._path_prefix + path + (f"?{urlencode(query, doseq=True)}" if query else "")
        retry, first_failure_time = RETRY_POLICY, None
        while True:
            try:
                response, data = self._send(method, target, body, {**self._headers, **(headers or {})})
            except exceptions.HTTPError as cause:
                self._has_connected |= isinstance(
                    cause, exceptions.ProtocolError | exceptions.ReadTimeoutError
                )
                reason = cause.__cause__ or cause
                error: HitmillError = ServiceError(f"cannot reach the service at {self.url}: {reason}")
                retry, retry_after_s = retry.increment(method, error=cause), 0.0
                if isinstance(cause, exceptions.ProtocolError) and len(retry.history) == 1:
                    continue  # The service may have closed an idle connection just as it was reused.
            else:
                if response.status < 300:
                    return data
                error = _create_error(response, data)
                if not retry.is_retry(method, response.status):
                    raise error
                retry, retry_after_s = retry.increment(method, response=response), 0.0
                with suppress(exceptions.InvalidHeader):
                    retry_after_s = retry.get_retry_after(response) or 0
            first_failure_time = first_failure_time or time.monotonic()
            timeout_s = self._retry_s if self._has_connected else min(self._retry_s, FIRST_CONNECT_TIMEOUT_S)
            delay_s = max(retry.get_backoff_time(), retry_after_s)
            if time.monotonic() + delay_s >= first_failure_time + timeout_s:
                raise error
            time.sleep(delay_s * random.uniform(1, 1.2))

    def _create_pool(self) -> HTTPConnectionPool:
        pool = connection_from_url(
            self._origin, maxsize=MAX_IDLE_CONNECTIONS, timeout=SOCKET_TIMEOUT_S, retries=False
        )
        pool.ConnectionCls = _HttpsConnection if pool.scheme == "https" else _HttpConnection
        return pool

    def _send(
        self, method: str, target: str, body: Body | None, headers: dict[str, str]
    ) -> tuple[BaseHTTPResponse, pa.Buffer]:
        if self._pid != os.getpid():  # A connection inherited by fork could deliver the parent's response.
            self.close()
        if body:
            headers |= {"Content-Type": body.content_type, "Content-Length": str(body.size)}
            if body.size > EXPECT_CONTINUE_BYTES:
                headers |= {"Expect": "100-continue", "Connection": "close"}
        chunks: Any = body.read_chunks() if body else None
        response = self._pool.urlopen(
            method, target, chunks, headers, redirect=False, assert_same_host=False, preload_content=False
        )
        self._has_connected = True
        try:
            return response, cast(_HttpConnection, response.connection).read_body()
        finally:
            response.release_conn()


class _HttpConnection(HTTPConnection):
    """Adds what urllib3 lacks for fast transfers.

    Without ``Expect: 100-continue``, each attempt that the service rejects would upload the whole body.
    urllib3's ``readinto`` copies twice, which adds 45 ms to the 120 MB result of a 10 M-hit job.
    """

    _response: http.client.HTTPResponse | None = None
    _small_body = b""

    def request(self, method: str, url: str, body: Any = None, headers: Any = None, **options: Any) -> None:
        self._response, self._small_body = None, b""
        if "Expect" not in headers:
            if 0 < int(headers.get("Content-Length", 0)) <= MAX_SINGLE_WRITE_BYTES:
                self._small_body, body = b"".join(body), None
            super().request(method, url, body, headers, **options)
            return
        super().request(method, url, None, headers, **options)
        # The response keeps the bytes that are peeked, and skips an interim 100.
        response = http.client.HTTPResponse(self.sock, method=method)
        with ExitStack() as on_error:
            on_error.enter_context(response)
            if not wait_for_read(self.sock, 1) or response.fp.peek(12).startswith(b"HTTP/1.1 100"):
                for chunk in body:
                    self.send(chunk)
            on_error.pop_all()
        self._response = response

    def send(self, data: Any) -> None:
        """Send a small body together with the headers, so that the service wakes up only once."""
        small_body, self._small_body = self._small_body, b""
        super().send(data + small_body if small_body else data)

    def response_class(self, *args: Any, **kwargs: Any) -> http.client.HTTPResponse:  # type: ignore[override]
        """The hook by which ``http.client`` creates the response."""
        if self._response is None:
            self._response = http.client.HTTPResponse(*args, **kwargs)
        return self._response

    def read_body(self) -> pa.Buffer:
        """Read the body of the response straight into a new buffer."""
        assert self._response is not None
        try:
            with self._response as response:
                if not response.length:
                    return pa.py_buffer(bytearray(response.read()))
                data = pa.allocate_buffer(response.length)
                if response.readinto(memoryview(data).cast("B")) < data.size:
                    raise ConnectionError("the response was truncated")
                return data
        except BaseException as error:
            self.close()
            if isinstance(error, OSError | http.client.HTTPException):
                raise exceptions.ProtocolError(str(error)) from error
            raise


class _HttpsConnection(_HttpConnection, HTTPSConnection):
    pass


def redact_url(url: str) -> str:
    """Return ``url`` without the user name, the password and the query, even if it is malformed."""
    return re.sub(r"[?#].*", "", re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL), flags=re.DOTALL)


def _create_error(response: BaseHTTPResponse, data: pa.Buffer) -> HitmillError:
    try:
        detail = str(json.loads(data.to_pybytes())["detail"])
    except (ValueError, KeyError, TypeError):
        detail = "the response is not from a hitmill service. Check the URL."
    if response.status in (413, 422):
        return InputError(detail)
    return ServiceError(f"the service answered {response.status} {response.reason}: {detail}")
