"""Checks the bearer token and, on loopback, rejects DNS rebinding and cross-origin requests."""

import secrets
from collections.abc import Sequence
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hitmill.service.problems import create_problem_response

PUBLIC_PATHS = ("/healthz", "/readyz", "/", "/docs", "/favicon.ico")
PUBLIC_PREFIX = "/static/"


class AuthMiddleware:
    """Responds with 401 or 403 to requests that may not reach ``app``, and disables MIME sniffing.

    Args:
        app: The protected application.
        token: The bearer token, or None if requests need none.
        allowed_hosts: The Host names to accept besides those of loopback, or None to accept any.
    """

    def __init__(self, app: ASGIApp, token: str | None, allowed_hosts: Sequence[str] | None) -> None:
        self.app = app
        self._token = token and token.encode()
        self._allowed_hosts = None if allowed_hosts is None else {host.lower() for host in allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_nosniff(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
            await send(message)

        error_response = self._check_request(scope) if scope["type"] == "http" else None
        await (error_response or self.app)(scope, receive, send_with_nosniff)

    def _check_request(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self._allowed_hosts is not None:
            host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
            # DNS rebinding: a web page's owner can resolve its name to 127.0.0.1, which is then the Host.
            if not _is_loopback(name := _parse_host_name(f"//{host}")) and name not in self._allowed_hosts:
                return create_problem_response(403, "This Host is not allowed. See HITMILL_ALLOWED_HOSTS.")
            is_cross_origin = origin is not None and origin.partition("://")[2] != host
            if is_cross_origin and _parse_host_name(origin) not in self._allowed_hosts:
                return create_problem_response(403, "Requests from another Origin are not allowed.")
        if self._token and scope["path"] not in PUBLIC_PATHS and not scope["path"].startswith(PUBLIC_PREFIX):
            scheme, _, credentials = headers.get("authorization", "").partition(" ")
            is_valid = secrets.compare_digest(credentials.strip().encode("latin-1"), self._token)
            if scheme.lower() != "bearer" or not is_valid:
                detail = (
                    "Send the service's token as `Authorization: Bearer TOKEN`, or set HITMILL_API_TOKEN."
                )
                return create_problem_response(401, detail, {"WWW-Authenticate": "Bearer"})
        return None


@lru_cache(16)
def _is_loopback(host_name: str) -> bool:
    try:
        return host_name == "localhost" or ip_address(host_name).is_loopback
    except ValueError:
        return False


def _parse_host_name(url: str | None) -> str:
    try:
        return urlsplit(url or "").hostname or ""
    except ValueError:
        return ""
