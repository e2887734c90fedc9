"""Serves the API with uvicorn."""

import gc
import socket

import uvicorn
from fastapi import FastAPI

from hitmill.allocator import retain_freed_memory
from hitmill.service.http_protocol import HttpProtocol

SHUTDOWN_TIMEOUT_S = 10
KEEP_ALIVE_TIMEOUT_S = 75
RETAINED_HEAP_BYTES = 32 * 2**20


def serve_app(app: FastAPI, listener: socket.socket) -> None:
    """Serve ``app`` on the listening socket until SIGTERM or SIGINT."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            app.state.context.is_stopping = True  # This ends the long polls, for which uvicorn would wait.
            await super().shutdown(sockets)

    retain_freed_memory(RETAINED_HEAP_BYTES)
    gc.freeze()  # Full collections then skip the imported modules' objects.
    config = uvicorn.Config(
        app,
        http=HttpProtocol,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
        timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
    )
    Server(config).run([listener])
