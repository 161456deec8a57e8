"""`serve(asgi)` runs any ASGI application under uvicorn on loopback, on the test's own event loop.

`served` is the server of the `app` fixture, which it opens, and `client` an httpx client that holds the token.
"""

import asyncio
import contextlib
import socket
from dataclasses import dataclass

import httpx
import pytest
import uvicorn

import towpath as tp

TOKEN = "a-token-for-the-tests"


@dataclass
class RunningServer:
    url: str
    token: str = TOKEN

    @property
    def login_link(self):
        return f"{self.url}/login?token={self.token}"

    def client(self, *, token=True, **options):
        headers = {"authorization": f"Bearer {self.token}"} if token else {}
        # Loading the certificates would take longer than most tests.
        return httpx.AsyncClient(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False, **options
        )


class _Uvicorn(uvicorn.Server):
    capture_signals = staticmethod(contextlib.nullcontext)


@pytest.fixture
async def serve():
    servers = []

    async def start(asgi, **config):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = _Uvicorn(uvicorn.Config(asgi, log_config=None, lifespan="on", ws="none", **config))
        task = asyncio.create_task(server.serve([listener]))
        servers.append((asgi, server, task))
        while not server.started:
            assert not task.done(), "the server did not start"
            await asyncio.sleep(0.005)
        return RunningServer(f"http://127.0.0.1:{listener.getsockname()[1]}")

    yield start
    for asgi, server, task in reversed(servers):
        if isinstance(asgi, tp.Server):
            asgi.drain()
        server.should_exit = True
        await task


@pytest.fixture
def token():
    return TOKEN


@pytest.fixture
async def served(app, serve):
    return await serve(tp.create_server(app, token=TOKEN))


@pytest.fixture
async def client(served):
    async with served.client() as client:
        yield client
