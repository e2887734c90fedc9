"""Extends uvicorn's httptools protocol with a header size limit and with direct transfers of large bodies."""

import asyncio
import os
import socket
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hitmill.service.problems import create_problem_response
from hitmill.service.socket_transfer import receive_bytes, send_file

MAX_HEADER_BYTES = 64 * 1024
LINGER_S = 2
SEND_TIMEOUT_S = 600
DRAIN_POLL_INTERVAL_S = 0.01
EXTENSION_NAME = "hitmill.direct_transfer"


class HttpProtocol(HttpToolsProtocol):
    """Responds with 431 once the request line and headers, or the trailers, exceed ``MAX_HEADER_BYTES``."""

    header_bytes = 0
    """The bytes received since the last body byte, or since the end of the last headers or request."""
    body_bytes = 0
    """The bytes of the latest request's body that have been read."""
    skip_bytes = 0
    """The rest of a body whose direct transfer has failed. It is discarded as it arrives."""

    def data_received(self, data: bytes | memoryview) -> None:
        if self.skip_bytes:
            data, self.skip_bytes = data[self.skip_bytes :], max(self.skip_bytes - len(data), 0)
        self.header_bytes += len(data)
        super().data_received(data)
        if self.header_bytes > MAX_HEADER_BYTES and self.parser is not None:
            self._reject_headers()

    def on_headers_complete(self) -> None:
        # The last read can include the start of the body, so `header_bytes` is only an upper bound.
        if self.header_bytes > MAX_HEADER_BYTES:
            self.header_bytes = len(self.url) + sum(
                len(name) + len(value) + 4 for name, value in self.headers
            )
            if self.header_bytes > MAX_HEADER_BYTES:
                raise ValueError("The headers are too large.")  # httptools stops and reports a parser error.
        self.header_bytes = self.body_bytes = 0
        super().on_headers_complete()
        self.scope["extensions"] = {EXTENSION_NAME: {"transfer": DirectTransfer(self)}}

    def on_body(self, body: bytes) -> None:
        self.header_bytes, self.body_bytes = 0, self.body_bytes + len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.header_bytes = 0
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        if self.header_bytes <= MAX_HEADER_BYTES:
            super().send_400_response(msg)

    def _reject_headers(self) -> None:
        status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
        detail = f"The request line and headers must have at most {MAX_HEADER_BYTES} bytes."
        response = create_problem_response(status, detail, {"Connection": "close"})
        head = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), *map(b": ".join, response.raw_headers)]
        self.transport.write(b"\r\n".join([*head, b"", bytes(response.body)]))
        # Closing with unread input would reset the connection before the client has read the response.
        self.parser = None  # type: ignore[assignment]
        self.loop.call_later(LINGER_S, self.transport.close)


class DirectTransfer:
    """Transfers the body of one request or its response on the socket itself.

    For an uploaded job of 10 M hits, this halves the API's CPU time: 14 ns a hit instead of 27 through ASGI.
    """

    def __init__(self, protocol: HttpProtocol) -> None:
        self._protocol, self._cycle = protocol, protocol.cycle

    async def receive_body(
        self, content_length: int, consume: Callable[[memoryview], None], timeout_s: float
    ) -> None:
        """Pass the unread part of the request's body to ``consume``, as ``receive_bytes`` does.

        Call this after ASGI's ``receive`` has returned with ``more_body``, and before any other ``await``.
        """
        protocol = self._protocol

        def consume_chunk(chunk: memoryview) -> None:
            protocol.body_bytes += len(chunk)
            consume(chunk)

        protocol.flow.pause_reading()
        try:
            with self._duplicate_socket() as connection:
                await receive_bytes(connection, protocol.body_bytes, content_length, consume_chunk, timeout_s)
        finally:
            protocol.skip_bytes, self._cycle.more_body = content_length - protocol.body_bytes, False
            protocol.parser = httptools.HttpRequestParser(protocol)  # The old one still expects the body.

    async def send_file(self, path: Path, byte_count: int) -> None:
        """Send a file as the next ``byte_count`` bytes of a response that has a Content-Length.

        A failure closes the connection, so that the client detects a truncated response.
        """
        transport = self._protocol.transport
        try:
            async with asyncio.timeout(SEND_TIMEOUT_S):
                while not transport.is_closing() and transport.get_write_buffer_size():
                    await asyncio.sleep(DRAIN_POLL_INTERVAL_S)
            with self._duplicate_socket() as connection:
                await send_file(connection, path, byte_count, SEND_TIMEOUT_S)
            self._cycle.expected_content_length -= byte_count
        except OSError:
            self._cycle.disconnected = True
            transport.abort()

    def _duplicate_socket(self) -> socket.socket:
        """The event loop lets others watch only descriptors that no transport owns."""
        transport = self._protocol.transport
        if transport.is_closing():
            raise ConnectionError("The connection is closed.")
        connection = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
        connection.setblocking(False)
        return connection


def get_direct_transfer(scope: Scope) -> DirectTransfer:
    """Return the ``DirectTransfer`` of the request with this ASGI ``scope``."""
    transfer: DirectTransfer = scope["extensions"][EXTENSION_NAME]["transfer"]
    return transfer
