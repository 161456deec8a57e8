import asyncio
import contextlib
import subprocess
import sys

import asyncpg
import pytest

import towpath as tp
from tests.support.flows import (
    TIMEOUT_S,
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
    wait_until,
)
from tests.support.postgres import ScratchPostgres, run_pgbouncer
from tests.support.programs import require_program
from tests.support.rows import Rows
from towpath.storage.database import Query, RolledBack
from towpath.storage.postgres import driver

TWO_TASKS = build_sequence(a=build_task(result="n"), b=build_task(result="n"))


def create_counter_app(url, **options):
    app = tp.App(url, **options)
    app.task("work")(lambda n: n + 1)
    return app


async def assert_instance_completes(app):
    run = await deploy_and_start(app, TWO_TASKS, {"n": 0})
    assert await wait_for_context(run) == {"n": 2}
    assert [entry.node_id for entry in await list_history_entries(run, "NODE_COMPLETED") if entry.node_id in "ab"] == [
        "a",
        "b",
    ]


@contextlib.asynccontextmanager
async def run_disconnecting_proxy(server, disconnects):
    """Each of `disconnects` closes a connection at the COMMIT of a step: "before" or "after" the server receives it."""

    async def serve_client(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server.port)
        drops_reply = is_step = False

        async def forward_replies():
            while (data := await from_server.read(65536)) and not drops_reply:
                to_client.write(data)
            to_client.close()

        reply_task = asyncio.create_task(forward_replies())
        with contextlib.suppress(OSError):
            while data := await from_client.read(65536):
                is_step = b"BEGIN" not in data and (is_step or b"watched" in data)
                if b"COMMIT\0" in data and is_step and disconnects:
                    if disconnects.pop(0) == "before":
                        break
                    drops_reply = True
                to_server.write(data)
        to_server.close()
        to_client.close()
        await asyncio.gather(reply_task, return_exceptions=True)

    async with await asyncio.start_server(serve_client, "127.0.0.1", 0) as proxy:
        yield proxy.sockets[0].getsockname()[1]


async def test_a_commit_without_a_reply_is_applied_once(postgres, postgres_url):
    disconnects, calls = ["before", "after"] * 3, []
    async with run_disconnecting_proxy(postgres, disconnects) as port:
        app = tp.App(postgres_url.replace(f":{postgres.port}/", f":{port}/"))
        app.task("work")(lambda n: calls.append(n) or n + 1)
        async with app:
            run = await deploy_and_start(app, TWO_TASKS, {"n": 0}, id="watched")
            assert run.created
            assert await wait_for_context(run) == {"n": 2}
    assert (disconnects, calls) == ([], [0, 1])
    assert Rows(postgres_url).count("history") == 3


async def test_worker_survives_server_crash_and_failover(postgres):
    with ScratchPostgres(fsync="off") as primary, ScratchPostgres(standby_of=primary) as standby:
        # The standby comes first, and must be skipped.
        async with create_counter_app(primary.url.replace("@", f"@127.0.0.1:{standby.port},")) as app:
            await assert_instance_completes(app)
            primary.crash()
            waiting = asyncio.create_task(assert_instance_completes(app))
            await asyncio.to_thread(primary.start)
            await waiting
            await wait_until(lambda: standby.execute("SELECT count(*) FROM towpath.history") == [(6,)])
            primary.crash()
            waiting = asyncio.create_task(assert_instance_completes(app))
            await asyncio.to_thread(standby.execute, "SELECT pg_promote()")
            await waiting
        assert standby.execute("SELECT state FROM towpath.instances") == [("SUCCEEDED",)] * 3


@pytest.mark.parametrize("pooled", ["false", "true"])
@pytest.mark.parametrize(("configured", "expected"), [("off", "on"), ("remote_apply", "remote_apply")])
async def test_synchronous_commit_is_raised_but_never_lowered(postgres_url, configured, expected, pooled):
    async with tp.App(f"{postgres_url}&pgbouncer={pooled}&options=-csynchronous_commit%3D{configured}") as app:
        rows = Rows(postgres_url)
        rows("ALTER TABLE tp.history ADD level text DEFAULT current_setting('synchronous_commit')")
        await deploy_and_start(app, build_sequence())
    assert rows("SELECT level FROM tp.history") == [(expected,)]


async def test_old_commit_markers_are_deleted(postgres_url, monkeypatch):
    monkeypatch.setattr(driver, "_MAINTENANCE_INTERVAL_S", 0.02)
    rows = Rows(postgres_url)
    async with tp.App(postgres_url):
        rows("INSERT INTO tp.commits VALUES ('dead', 1, now() - interval '25 h'), ('slow', 1, now() - interval '1 h')")
        await wait_until(lambda: not rows.count("commits", "writer = 'dead'"))
    assert rows.count("commits", "writer = 'slow'") == 1


async def test_stalled_writer_is_terminated_when_it_blocks_another(postgres, postgres_url, monkeypatch):
    monkeypatch.setattr(driver, "_MAINTENANCE_INTERVAL_S", 0.1)
    schema = postgres_url.partition("?schema=")[2]
    async with tp.App(postgres_url) as app:
        run = await deploy_and_start(app, build_sequence(a=build_task()))
        stalled = await asyncpg.connect(postgres.url)
        await stalled.execute(f"BEGIN; INSERT INTO {schema}.commits VALUES ('stalled', 1, now())")
        await stalled.execute(f"SELECT FROM {schema}.instances FOR UPDATE")
        await stalled.prepare("SELECT 1")  # The server now waits for the rest of the statement.
        await asyncio.wait_for(run.cancel(), TIMEOUT_S)
        await wait_until(stalled.is_closed)


def delete_lease():
    yield Query("delete_lease", None, {"lease": 1})


async def test_invalid_argument_is_not_treated_as_a_connection_error(postgres_url):
    async with tp.App(postgres_url, work=False) as app:
        with pytest.raises(tp.StoreError, match="invalid input") as raised:
            await app.session().database.write(delete_lease())
    assert not isinstance(raised.value, RolledBack)


def test_forked_child_does_not_close_the_parents_connections(postgres, postgres_url):
    name = postgres_url.partition("?schema=")[2]
    script = f"""
import asyncio, gc, os, sys, warnings
import psycopg, towpath as tp
warnings.simplefilter("ignore", DeprecationWarning)
def list_backend_pids():
    with psycopg.connect({postgres.url!r}) as db:
        return set(db.execute("SELECT pid FROM pg_stat_activity WHERE application_name = '{name}'"))
async def run_child():
    async with app:
        gc.collect()
        await app.start("flow", id="child")
app = tp.App("{postgres_url}&application_name={name}")
app.sync.deploy({build_sequence()!r})
before = list_backend_pids()
if not os.fork():
    asyncio.run(run_child())
    sys.exit()
assert os.wait()[1] == 0
app.sync.start("flow", id="parent")
assert before and before <= list_backend_pids()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=TIMEOUT_S)
    assert (result.returncode, result.stderr) == (0, "")
    assert Rows(postgres_url).count("instances") == 2


@pytest.mark.parametrize("option", ["&pgbouncer=true", ""])
async def test_pgbouncer_in_transaction_mode_works_with_and_without_the_option(postgres, postgres_url, option, caplog):
    with run_pgbouncer(require_program("pgbouncer"), postgres) as pooler:
        url = postgres_url.replace(postgres.url, pooler) + option
        async with create_counter_app(url) as first, create_counter_app(url) as second:
            await asyncio.gather(*(assert_instance_completes(app) for app in [first, second] * 10))
        others = [await asyncpg.connect(pooler, statement_cache_size=0) for _ in range(3)]
        for other in others:
            await other.execute("BEGIN")
            assert await other.fetchval("SHOW enable_seqscan") == "on"
            assert await other.fetchval("SELECT count(*) FROM pg_prepared_statements") == 0
        await asyncio.gather(*(other.close() for other in others))
    assert ["pgbouncer=true; add that" in message for message in caplog.messages] == ([] if option else [True] * 2)
