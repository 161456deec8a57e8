import asyncio
import sqlite3
from contextlib import closing, suppress
from functools import partial

import psycopg
import pytest

import towpath as tp
from tests.support import connections
from tests.support.connections import begin_dbapi, get_database_location
from tests.support.flows import TIMEOUT_S, build_event, build_sequence, deploy_and_start, wait_for_context, wait_until
from tests.support.messaging import (
    FakeClock,
    build_loop,
    build_message_event,
    build_signal_event,
    build_throw_event,
    get_context,
    run_due_work,
)

PAYMENT = build_sequence(paid=build_message_event(key="order"))
BLOCKING = {
    "plain": begin_dbapi,
    "sqlalchemy": connections.begin_sqlalchemy,
    "session": partial(connections.begin_sqlalchemy, session=True),
    "django": connections.begin_django,
}
ASYNC = {
    "plain": connections.begin_dbapi_async,
    "sqlalchemy": connections.begin_sqlalchemy_async,
    "session": partial(connections.begin_sqlalchemy_async, session=True),
}
TEXT = "100% '?' $1 :x %s"


class Abort(Exception):
    pass


@pytest.mark.parametrize("library", BLOCKING)
def test_start_is_applied_only_if_blocking_transaction_commits(app, db_url, rows, library):
    with app.sync:
        app.sync.deploy(PAYMENT)
        with suppress(Abort), BLOCKING[library](db_url) as transaction:
            app.sync.start("flow", {"order": 1}, transaction=transaction)
            app.sync.send("paid", key=2, payload="never", transaction=transaction)
            raise Abort
        with BLOCKING[library](db_url) as transaction:
            run = app.sync.start("flow", {"order": 2}, transaction=transaction)
            sent = app.sync.send("paid", key=2, payload=TEXT, ttl=0, transaction=transaction)
        assert (run.queued, run.created, sent.outcome) == (True, False, "queued")
        assert run.result(TIMEOUT_S).context == {"order": 2, "got": TEXT}
    assert (rows.count("instances"), rows.count("messages"), rows.count_remaining_work()) == (1, 0, {})


async def roll_back_then_commit(app, rows, begun):
    async with app:
        await app.deploy(PAYMENT)
        with suppress(Abort):
            async with begun() as transaction:
                await app.start("flow", {"order": 1}, transaction=transaction)
                raise Abort
        async with begun() as transaction:
            run = await app.start("flow", {"order": 2}, transaction=transaction)
            waiting = asyncio.create_task(wait_for_context(run))
            await app.send("paid", key=2, payload=TEXT, ttl=0, transaction=transaction)
            with pytest.raises(TimeoutError, match="has not committed"):
                await run.result(0.01)
        assert await waiting == {"order": 2, "got": TEXT}
    assert (rows.count("instances"), rows.count_remaining_work()) == (1, {})


@pytest.mark.parametrize("library", ASYNC)
async def test_start_is_applied_only_if_async_transaction_commits(app, db_url, rows, library):
    await roll_back_then_commit(app, rows, partial(ASYNC[library], db_url))


@pytest.mark.parametrize("db_url", ["postgres"], indirect=True)
async def test_start_is_applied_only_if_asyncpg_transaction_commits(app, db_url, rows):
    await roll_back_then_commit(app, rows, partial(connections.begin_asyncpg, db_url))


def test_first_use_under_the_callers_write_lock_writes_nothing_else(app, db_url):
    with app.sync:
        app.sync.deploy(PAYMENT)
        web = tp.App(db_url)
        web.on("instance.succeeded")(print)
        with closing(web.sync), begin_dbapi(db_url) as connection:
            if isinstance(connection, sqlite3.Connection):
                connection.execute("BEGIN IMMEDIATE")
            run = web.sync.start("flow", {"order": 1}, transaction=connection)
            web.sync.send("paid", key=1, payload=5, transaction=connection)
            connection.commit()
            assert run.result(TIMEOUT_S).context["got"] == 5


def test_uninitialized_database_is_rejected_immediately(sqlite_url):
    with begin_dbapi(sqlite_url) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(tp.StoreError, match=r"has not set up.*deploy a definition"):
            tp.App(sqlite_url).sync.send("paid", transaction=connection)


async def test_calls_keep_their_order_when_another_worker_has_claimed_the_first(app, db_url, rows):
    clock = FakeClock(app)
    async with app:
        await app.deploy(build_sequence(go=build_signal_event(result="signal"), paid=build_message_event()))
        with begin_dbapi(db_url) as connection:
            early = await app.start("flow", transaction=connection)
            assert await app.signal("go", 1, transaction=connection) == ()
            late = await app.start("flow", transaction=connection)
            await app.send("paid", payload=2, transaction=connection)
        rows("UPDATE tp.posts SET due_ms = ? WHERE seq = (SELECT min(seq) FROM tp.posts)", clock.now_ms + 2000)
        await run_due_work(app)
        assert (await get_context(early), await get_context(late)) == ({"signal": 1, "got": 2}, {})


async def test_competing_workers_route_each_pending_message_once_in_order(app, db_url, rows):
    async with tp.App(db_url) as other, app:
        await other.deploy(
            build_sequence(
                a=build_message_event(key="order", result="a"), b=build_message_event(key="order", result="b")
            )
        )
        with begin_dbapi(db_url) as connection:
            runs = []
            for order in range(12):
                runs.append(await app.start("flow", {"order": order}, transaction=connection))
                for payload in "ab":
                    await app.send("paid", key=order, payload=payload, transaction=connection)
        await asyncio.gather(
            *(worker.session().message_router.route_pending_messages(5) for worker in (app, other) * 3)
        )
        assert [await wait_for_context(run) for run in runs] == [{"order": n, "a": "a", "b": "b"} for n in range(12)]
    assert (rows.count("messages"), rows.count_remaining_work()) == (0, {})


async def test_call_checks_its_input_and_leaves_the_transaction_usable(app, db_url, rows):
    async with app:
        await deploy_and_start(app, PAYMENT, {"order": 1}, id="taken")
        with begin_dbapi(db_url) as connection:
            start = partial(app.start, transaction=connection)
            with pytest.raises(tp.NotFound, match="no definition 'absent'"):
                await start("absent")
            with pytest.raises(tp.InvalidValue):
                await start("flow", {"order": object()})
            with pytest.raises(tp.AlreadyStarted):
                await start("flow", {"order": 2}, id="taken")
            assert not (await start("flow", {"order": 1}, id="taken")).queued
            with pytest.raises(tp.InvalidValue, match=r"must be a connection.*Cursor"):
                await app.send("paid", transaction=connection.cursor())
            await start("flow", {"order": 3})
        await wait_until(lambda: rows.count("instances") == 2)


async def test_queued_start_with_conflicting_id_is_reported_and_stored(app, db_url, rows, caplog):
    async with app:
        await app.deploy(build_sequence())
        with begin_dbapi(db_url) as connection:
            first, repeat, loser = [
                await app.start("flow", {"n": n}, id="x", transaction=connection) for n in (1, 1, 2)
            ]
        assert await wait_for_context(first) == await wait_for_context(repeat) == {"n": 1}
        with pytest.raises(tp.AlreadyStarted):
            await wait_for_context(loser)
        await wait_until(lambda: "a queued start is refused" in caplog.text and not rows.count("posts"))
        [buffered] = (await app.kept_messages(expired=True)).items
        assert (buffered.name, buffered.key, buffered.payload["context"]) == ("towpath.refused-start", "x", {"n": 2})


async def test_connection_to_another_file_is_rejected(sqlite_url, postgres_url, tmp_path):
    async with tp.App(sqlite_url) as app:
        with begin_dbapi(sqlite_url) as connection:
            connection.execute("VACUUM INTO ?", (str(tmp_path / "copy.db"),))
        for url, reason in [
            (f"sqlite:///{tmp_path / 'copy.db'}", "another Towpath database"),
            (f"sqlite:///{tmp_path / 'empty.db'}", "none of Towpath's tables"),
            (postgres_url, "is on postgresql"),
        ]:
            with begin_dbapi(url) as connection, pytest.raises(tp.InvalidValue, match=reason):
                await app.send("paid", transaction=connection)
    async with tp.App("memory://") as app:
        with begin_dbapi(sqlite_url) as connection, pytest.raises(tp.InvalidValue, match="memory://"):
            await app.send("paid", transaction=connection)


async def test_connection_to_another_postgres_database_is_rejected(postgres_url):
    name = postgres_url.rpartition("=")[2]
    other_database = postgres_url.replace("/postgres?", f"/{name}?")
    with psycopg.connect(get_database_location(postgres_url), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    async with tp.App(postgres_url) as app:
        with pytest.raises(tp.InvalidValue, match="none of Towpath's tables"):
            async with connections.begin_sqlalchemy_async(other_database) as connection:
                await app.send("paid", transaction=connection)
        async with tp.App(other_database):
            with (
                begin_dbapi(other_database) as connection,
                pytest.raises(tp.InvalidValue, match="another Towpath database"),
            ):
                await app.send("paid", transaction=connection)


async def test_call_commits_immediately_in_autocommit_mode(app, db_url, rows):
    connect = partial(psycopg.connect, autocommit=True)
    async with app:
        await app.deploy(build_sequence())
        with closing(
            connect(get_database_location(db_url))
            if rows.is_postgres
            else sqlite3.connect(get_database_location(db_url), isolation_level=None)
        ) as connection:
            assert await wait_for_context(await app.start("flow", {"n": 1}, transaction=connection)) == {"n": 1}


async def test_open_transaction_blocks_no_timer(postgres_url):
    async with tp.App(postgres_url) as app:
        with begin_dbapi(postgres_url) as connection:
            await app.send("paid", transaction=connection)
            assert (
                await wait_for_context(
                    await deploy_and_start(app, build_sequence(nap=build_event("TIMER", timerDuration="PT0.02S")))
                )
                == {}
            )


async def test_loop_that_consumes_buffered_external_messages_is_not_endless(db_url, rows):
    async with tp.App(db_url, limits=tp.Limits(moves_without_trigger=60)) as app:
        await deploy_and_start(
            app,
            build_loop("echo", hear=build_message_event("ask"), answer=build_throw_event(build_message_event("reply"))),
            {"stop": False},
        )
        for last in [False] * 29 + [True]:
            await app.send("order", payload=last)
        drain = build_loop(
            order=build_message_event("order", result="stop"),
            ask=build_throw_event(build_message_event("ask")),
            reply=build_message_event("reply"),
        )
        assert (await wait_for_context(await deploy_and_start(app, drain)))["stop"] is True
    assert rows.count("incidents") == 0


async def test_failed_queued_start_is_retried_and_no_message_overtakes_it(app, db_url, rows):
    clock = FakeClock(app)
    async with app:
        await app.deploy(PAYMENT)
        with begin_dbapi(db_url) as connection:
            run = await app.start("flow", {"order": 1}, transaction=connection)
            await app.send("paid", key=1, payload=5, ttl=0, transaction=connection)
        with rows.fail_commits():
            await run_due_work(app)
        assert rows.count("posts") == 2
        clock.now_ms += 2000
        await run_due_work(app)
        assert await get_context(run) == {"order": 1, "got": 5}
