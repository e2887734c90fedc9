"""The options of every Redis connection, and the prefix of hitmill's keys."""

from typing import Any

from redis.connection import parse_url

PREFIX = "hitmill:"
TIMEOUTS: dict[str, Any] = {"socket_timeout": 10, "socket_connect_timeout": 3}


def get_tls_options(url: str) -> dict[str, Any]:
    """Return the ``ssl_*`` options of a ``rediss://`` URL, or none for another scheme.

    Unless the URL says otherwise, they verify the server's certificate and host name.
    """
    if not url.startswith("rediss://"):
        return {}
    url_options = parse_url(url)  # type: ignore[no-untyped-call]
    ssl_options = {name: value for name, value in url_options.items() if name.startswith("ssl_")}
    return {"ssl_cert_reqs": "required", "ssl_check_hostname": True, **ssl_options}
