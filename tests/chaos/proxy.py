"""A loopback proxy in front of the scratch server that aborts connections, optionally during a COMMIT."""

import asyncio
import contextlib
from collections import Counter, deque

_COMMIT = b"Q\0\0\0\x0bCOMMIT\0"
_COMMIT_DELAY_S = 0.3

COMMIT_LOST, REPLY_LOST, COMMIT_LATE = "COMMIT lost", "reply to COMMIT lost", "COMMIT arrived after the disconnect"


class Proxy:
    def __init__(self, server_port, counts: Counter):
        self._server_port, self._counts = server_port, counts
        self._clients_by_task = {}
        self.commit_faults = deque()
        """The faults to inject into the next COMMITs."""

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = (
            f"postgresql://postgres@127.0.0.1:{self._listener.sockets[0].getsockname()[1]}/postgres?sslmode=disable"
        )
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.abort_connections()
        await asyncio.gather(*self._clients_by_task)

    def abort_connections(self):
        for client in self._clients_by_task.values():
            client.transport.abort()
        return len(self._clients_by_task)

    async def _serve(self, from_client, client):
        self._clients_by_task[asyncio.current_task()] = client
        try:
            with contextlib.suppress(OSError), contextlib.closing(client):
                from_server, server = await asyncio.open_connection("127.0.0.1", self._server_port)
                with contextlib.closing(server):
                    replies = asyncio.create_task(_relay(from_server, client))
                    try:
                        if fault := await self._relay_until_fault(from_client, server):
                            replies.cancel()
                            await asyncio.wait([replies])
                            await _inject_commit_fault(fault, client, from_server, server)
                            self._counts[fault] += 1
                    finally:
                        replies.cancel()
        finally:
            del self._clients_by_task[asyncio.current_task()]

    async def _relay_until_fault(self, from_client, server):
        while data := await from_client.read(1 << 18):
            if data == _COMMIT and self.commit_faults:
                return self.commit_faults.popleft()
            server.write(data)
        return None


async def _relay(source, destination):
    with contextlib.suppress(OSError):
        while data := await source.read(1 << 18):
            destination.write(data)
    destination.close()


async def _inject_commit_fault(fault, client, from_server, server):
    if fault == COMMIT_LATE:
        # The client now queries the status of a transaction that is still open and will commit.
        client.transport.abort()
        await asyncio.sleep(_COMMIT_DELAY_S)
    if fault != COMMIT_LOST:
        server.write(_COMMIT)
        await from_server.read(1 << 10)
