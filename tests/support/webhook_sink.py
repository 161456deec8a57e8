"""An HTTP receiver on loopback, and processes that relay events."""

import asyncio
import contextlib
import os
import signal
import socket
from typing import NamedTuple

from standardwebhooks import Webhook

import towpath as tp
from tests.support.processes import append_record


class Request(NamedTuple):
    target: str
    headers: dict
    body: bytes


class Sink:
    """Binds its port at once, and refuses connections until `listen`. `get_status` returns None to hang."""

    def __init__(self):
        self._socket = socket.socket(proto=socket.IPPROTO_TCP)  # Without proto, asyncio leaves Nagle on.
        self._socket.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/hook"
        self.requests, self.accepted = [], []
        self.get_status, self.location, self.endless = lambda request: 200, "/", False
        self.retry_after = None
        self._server, self._connections = None, []

    async def listen(self, tls=None):
        self._server = await asyncio.start_server(self._serve, sock=self._socket, ssl=tls)
        return self

    def close(self):
        (self._server or self._socket).close()
        for writer in self._connections:
            writer.transport.abort()

    def verify_accepted(self, secret):
        return [Webhook(secret).verify(request.body, request.headers) for request in self.accepted]

    async def _serve(self, reader, writer):
        self._connections.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                request = Request(first.split()[1], headers, await reader.readexactly(int(headers["content-length"])))
                self.requests.append(request)
                if (status := self.get_status(request)) is None:
                    continue
                if status == 200:
                    self.accepted.append(request)
                length = 10**15 if self.endless else 0
                writer.write(f"HTTP/1.1 {status} X\r\nlocation: {self.location}\r\n".encode())
                if self.retry_after:
                    writer.write(f"retry-after: {self.retry_after}\r\n".encode())
                writer.write(f"content-length: {length}\r\n\r\n".encode())
                while self.endless:
                    writer.write(b"x" * 65_536)
                    await writer.drain()
                    await asyncio.sleep(0)


async def run_outbox_relay(db_url, url, name, ready, options):
    app = tp.App(db_url, lease=options.pop("lease", 30))
    app.outbox.post_to("crm", url, headers={"x-process": name}, **options)
    async with app:
        append_record(ready, (await app.outbox.secrets())[0])
        await asyncio.Event().wait()


async def run_crashing_subscriber(db_url, fatal_instance_id, log):
    app = tp.App(db_url, lease=0.1)

    @app.on("instance.completed", timeout=0.2)
    async def archive(event):
        if event.instance_id == fatal_instance_id:
            os.kill(os.getpid(), signal.SIGKILL)
        append_record(log, event.instance_id)

    async with app:
        while any(event.due_ms for event in (await app.outbox.events()).items):
            await asyncio.sleep(0.02)
