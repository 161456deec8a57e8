import asyncio
import socket

import pytest

import towpath as tp
from tests.support.flows import build_sequence, deploy_and_start, wait_for_context, wait_until
from tests.support.postgres import ScratchPostgres, find_free_port


@pytest.fixture
def unresponsive_listener():
    """The kernel accepts its connections, and nothing ever answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def count_connections(listener):
    connection_count = 0
    while True:
        try:
            listener.accept()[0].close()
        except BlockingIOError:
            return connection_count
        connection_count += 1


async def test_promoted_standby_is_reached_after_an_unresponsive_host(postgres, unresponsive_listener):
    with ScratchPostgres(fsync="off") as primary, ScratchPostgres(standby_of=primary) as standby:
        ports = unresponsive_listener.getsockname()[1], primary.port, standby.port
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
        async with tp.App(f"postgresql://postgres@{hosts}/postgres?connect_timeout=2") as app:
            await deploy_and_start(app, build_sequence(), id="before")
            await wait_until(lambda: standby.execute("SELECT 1 FROM pg_tables WHERE tablename = 'instances'"))
            await wait_until(lambda: standby.execute("SELECT 1 FROM towpath.instances"))
            primary.crash()
            await asyncio.to_thread(standby.execute, "SELECT pg_promote()")
            assert await wait_for_context(await app.start("flow", {"n": 1}, id="after")) == {"n": 1}
        assert standby.execute("SELECT id FROM towpath.instances ORDER BY id") == [("after",), ("before",)]
    assert count_connections(unresponsive_listener) >= 1


async def test_each_address_has_its_own_timeout_and_is_tried_last_after_one(postgres, postgres_url, monkeypatch):
    def resolve_to_two_addresses(host, port, *arguments, **options):
        assert host == "db.invalid"
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in ("127.0.0.2", "127.0.0.1")]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_two_addresses)
    with socket.create_server(("127.0.0.2", postgres.port)) as listener:
        listener.setblocking(False)
        async with tp.App(postgres_url.replace("127.0.0.1", "db.invalid") + "&connect_timeout=2") as app:
            assert await wait_for_context(await deploy_and_start(app, build_sequence(), {"n": 1})) == {"n": 1}
        assert count_connections(listener) == 1


async def test_error_names_each_host_and_its_cause(unresponsive_listener):
    unresponsive_port, closed_port = unresponsive_listener.getsockname()[1], find_free_port()
    expected = (
        f"port {unresponsive_port}: no answer within connect_timeout; .*port {closed_port}: .*Connect call failed"
    )
    with pytest.raises(tp.StoreError, match=expected):
        await tp.App(
            f"postgresql://shop@127.0.0.1:{unresponsive_port},127.0.0.1:{closed_port}/shop?connect_timeout=1"
        ).open(work=False)
