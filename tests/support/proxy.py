"""A reverse proxy on the loopback address that serves an API under a path prefix."""

from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx

HOP_BY_HOP_HEADERS = ("connection", "content-length", "transfer-encoding")


@contextmanager
def run_prefix_proxy(upstream_url, prefix):
    """Yield the URL of ``prefix``. Requests below it go to ``upstream_url`` without it; others get 404."""

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            if not self.path.startswith(f"{prefix}/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path, headers = self.path.removeprefix(prefix), self.headers.items()
            with client.stream(self.command, path, headers=headers, content=body) as response:
                content = b"".join(response.iter_raw())
            self.send_response_only(response.status_code)
            for name, value in response.headers.items():
                if name not in HOP_BY_HOP_HEADERS:
                    self.send_header(name, value)
            self.send_header("Content-Length", len(content))
            with suppress(ConnectionError):  # The browser aborts a page's requests when it leaves.
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = forward_request

    with (
        httpx.Client(base_url=upstream_url, trust_env=False, timeout=None) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()
