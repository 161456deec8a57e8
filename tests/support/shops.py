"""Runs the servers of an example shop, and sends requests to them."""

import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx

import towpath as tp
from tests.support.flows import TIMEOUT_S, wait_for_context, wait_until


class Shop:
    def __init__(self, example, data_directory):
        self.db = data_directory / "shop.db"
        self._options = {
            "cwd": Path(__file__).parents[2] / "examples" / example,
            "env": os.environ
            | {"SHOP_DB": str(self.db), "HOME": str(data_directory), "XDG_RUNTIME_DIR": str(data_directory)},
        }

    def run(self, command):
        subprocess.run([sys.executable, "-B", "-m", *command.split()], check=True, **self._options)

    @asynccontextmanager
    async def run_servers(self, *commands):
        """`{fd}` in a command is a socket that already listens, so a request waits until the server is up."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
            command_lines = [[sys.executable, "-B", "-m", *command.format(fd=fd).split()] for command in commands]
            servers = [subprocess.Popen(line, pass_fds=[fd], **self._options) for line in command_lines]
        try:
            async with httpx.AsyncClient(base_url=url, timeout=TIMEOUT_S, trust_env=False) as client:
                yield client
        finally:
            for server in servers:
                server.terminate()
            for server in servers:
                server.wait(TIMEOUT_S)

    async def assert_orders_commit_and_roll_back(self, client):
        assert (await client.post("/buy/99")).status_code == 409
        assert (await client.post("/buy/3")).json() == {"id": 1, "queued": True}
        assert (await client.post("/orders/1/pay")).json() == {"outcome": "queued"}
        assert (await client.post("/orders/1/pay")).status_code == 404
        assert (await client.post("/buy/8")).status_code == 409
        async with tp.App(self.db, work=False) as app:
            await wait_until(lambda: _list_instance_ids(app))
            assert await wait_for_context(app.run("order-1")) == {"order_id": 1}
            assert await _list_instance_ids(app) == ["order-1"]
        assert (await client.get("/orders/1")).json() == {"status": "shipped"}


async def _list_instance_ids(app):
    return [instance.id for instance in (await app.instances()).items]
