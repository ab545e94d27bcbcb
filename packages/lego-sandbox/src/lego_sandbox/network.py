"""The one network path: a listener inside the sandbox whose every connection goes to one address on the host."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

MAX_CONNECTIONS = 64
"""Per sandbox, so that an agent cannot use up the host's file descriptors."""


@asynccontextmanager
async def relay(listener: socket.socket, endpoint: tuple[str, int]) -> AsyncIterator[None]:
    """Carry the listener's connections to `endpoint`, and cut them all on exit."""
    connections: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(connections) >= MAX_CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(_connect(reader, writer, endpoint))
        connections.add(task)
        task.add_done_callback(connections.discard)
        task.add_done_callback(lambda _: writer.close())

    server = await asyncio.start_server(accept, sock=listener)
    try:
        yield
    finally:
        server.close()
        for task in connections:
            task.cancel()


async def _connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, endpoint: tuple[str, int]) -> None:
    with suppress(OSError):
        host_reader, host_writer = await asyncio.open_connection(*endpoint)
        try:
            await asyncio.gather(_copy(reader, host_writer), _copy(host_reader, writer))
        finally:
            host_writer.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    with suppress(OSError):
        writer.write_eof()
