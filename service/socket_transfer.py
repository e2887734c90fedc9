"""Moves bulk data between a client's socket and the store, without the copies of the event loop and ASGI.

A thread transfers while data flows, and otherwise the event loop waits, so a slow client holds no thread.
"""

import asyncio
import os
import select
import socket
from collections.abc import Callable
from pathlib import Path

RECEIVE_BUFFER_BYTES = 2**20
THREAD_IDLE_TIMEOUT_MS = 2
MAX_THREAD_BYTES = 16 * 2**20
"""A thread returns after this much, so that concurrent transfers take turns."""


async def receive_bytes(
    connection: socket.socket, start: int, stop: int, consume: Callable[[memoryview], None], timeout_s: float
) -> None:
    """Pass the bytes ``start`` to ``stop`` of a body from a non-blocking socket to ``consume``, in a thread.

    While data is waiting, chunks end at multiples of the buffer's size, which saves ``BlobWriter`` a copy.
    The view that ``consume`` gets is valid only during the call.

    Raises:
        TimeoutError: No byte arrived for ``timeout_s``.
        ConnectionError: The client disconnected.
    """
    buffer = memoryview(bytearray(min(RECEIVE_BUFFER_BYTES, stop - start)))

    def receive_chunk(remaining_bytes: int) -> int:
        aligned_size = RECEIVE_BUFFER_BYTES - (stop - remaining_bytes) % RECEIVE_BUFFER_BYTES
        if size := connection.recv_into(buffer[: min(aligned_size, remaining_bytes)]):
            consume(buffer[:size])
        return size

    await _transfer(connection, select.POLLIN, stop - start, receive_chunk, timeout_s)


async def send_file(connection: socket.socket, path: Path, byte_count: int, timeout_s: float) -> None:
    """Send the first ``byte_count`` bytes of a file to a non-blocking socket, with ``sendfile``.

    Raises:
        TimeoutError: The client read no byte for ``timeout_s``.
        OSError: The client disconnected, or the file is missing or too short.
    """
    with await asyncio.to_thread(path.open, "rb", buffering=0) as file:

        def send_chunk(remaining_bytes: int) -> int:
            offset, size = byte_count - remaining_bytes, min(remaining_bytes, MAX_THREAD_BYTES)
            return os.sendfile(connection.fileno(), file.fileno(), offset, size)

        await _transfer(connection, select.POLLOUT, byte_count, send_chunk, timeout_s)


async def _transfer(
    connection: socket.socket,
    event: int,
    byte_count: int,
    transfer_chunk: Callable[[int], int],
    timeout_s: float,
) -> None:
    poller = select.poll()
    poller.register(connection, event)

    def transfer_while_ready(remaining_bytes: int) -> int:
        stop_at = max(remaining_bytes - MAX_THREAD_BYTES, 0)
        while remaining_bytes > stop_at:
            try:
                if not (size := transfer_chunk(remaining_bytes)):
                    raise ConnectionError(f"The transfer ended {remaining_bytes} bytes early.")
                remaining_bytes -= size
            except BlockingIOError:
                if not poller.poll(THREAD_IDLE_TIMEOUT_MS):
                    break
        return remaining_bytes

    remaining_bytes = byte_count
    while remaining_bytes:
        if not poller.poll(0):
            await asyncio.wait_for(_wait_until_ready(connection, event), timeout_s)
        step = asyncio.get_running_loop().run_in_executor(None, transfer_while_ready, remaining_bytes)
        try:
            remaining_bytes = await asyncio.shield(step)
        except asyncio.CancelledError:
            await asyncio.wait([step])  # The caller closes the descriptors that the thread uses.
            raise


async def _wait_until_ready(connection: socket.socket, event: int) -> None:
    loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
    is_read = event == select.POLLIN
    (loop.add_reader if is_read else loop.add_writer)(connection.fileno(), is_ready.set)
    try:
        await is_ready.wait()
    finally:
        (loop.remove_reader if is_read else loop.remove_writer)(connection.fileno())
