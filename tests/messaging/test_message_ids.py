"""Distinguishes a repeated message from a different message with the same ID."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager

import psycopg
import pytest

import towpath as tp
from tests.support.flows import build_sequence, deploy_and_start, wait_for_context
from tests.support.messaging import FakeClock, build_message_event, run_due_work, set_start_trigger
from towpath.testing import Simulation

ORIGINAL = {"name": "paid", "key": 1, "payload": {"amount": 5, "currency": "EUR"}, "id": "m1"}
VARIANTS = [ORIGINAL | change for change in ({"name": "shipped"}, {"key": 2}, {"key": None}, {"payload": 6})]


@contextmanager
def open_transaction(db_url):
    is_sqlite = db_url.startswith("sqlite")
    path = db_url.removeprefix("sqlite:///").partition("?schema=")[0]
    with closing(sqlite3.connect(path) if is_sqlite else psycopg.connect(path)) as connection:
        yield connection
        connection.commit()


async def test_repeat_and_conflict_raise_unrelated_errors(app, rows):
    assert not issubclass(tp.MessageIdConflict, tp.DuplicateMessage)
    async with app:
        await app.send(**ORIGINAL)
        with pytest.raises(tp.DuplicateMessage):
            await app.send("paid", key="1", payload={"currency": "EUR", "amount": 5}, id="m1", ttl="PT1H")
        for variant in VARIANTS:
            with pytest.raises(tp.MessageIdConflict, match="'m1'"):
                await app.send(**variant)
    assert rows.count("messages") == 1


async def test_conflict_covers_instance_and_wait_token(app):
    async with app:
        runs = [await deploy_and_start(app, build_sequence(callback={"nodeType": "WAIT"})) for _ in range(2)]
        tokens = [(await run.instance()).waiting[0].wait.key for run in runs]
        await runs[0].send("paid", 1, id="direct")
        await app.resume_from_external(tokens[0], 1, id="callback")
        for error, call in [
            (tp.DuplicateMessage, runs[0].send("paid", 1, id="direct")),
            (tp.MessageIdConflict, runs[0].send("paid", 2, id="direct")),
            (tp.MessageIdConflict, runs[1].send("paid", 1, id="direct")),
            (tp.MessageIdConflict, app.send("paid", payload=1, id="direct")),
            (tp.DuplicateMessage, app.resume_from_external(tokens[0], 1, id="callback")),
            (tp.MessageIdConflict, app.resume_from_external(tokens[0], 2, id="callback")),
            (tp.MessageIdConflict, app.resume_from_external(tokens[1], 1, id="callback")),
        ]:
            with pytest.raises(error):
                await call
        assert (await runs[1].instance()).state == "WAITING"


@pytest.mark.parametrize("first_send", ["routed", "committed", "same transaction"])
async def test_conflict_inside_transaction_is_returned_and_listed_after_commit(app, db_url, first_send, caplog):
    FakeClock(app)
    async with app:
        run = await deploy_and_start(app, build_sequence(paid=build_message_event("other")))
        with open_transaction(db_url) as connection:
            await app.send(**ORIGINAL, transaction=connection)
            if first_send != "same transaction":
                connection.commit()
                for call in (app.send(**VARIANTS[0]), run.send("other", id="m1")):
                    with pytest.raises(tp.MessageIdConflict):
                        await call
            if first_send == "routed":
                await run_due_work(app)
            for variant in VARIANTS:
                assert await app.send(**variant, transaction=connection) == tp.Sent("conflict")
            assert (await app.send(**ORIGINAL, transaction=connection)).outcome == "queued"
            await app.send("shipped", id="m2", transaction=connection)
        await run_due_work(app)
        assert sorted(item.name for item in (await app.kept_messages()).items) == ["paid", "shipped"]
        expired = (await app.kept_messages(expired=True)).items
        assert sorted(f"{item.name} {item.key}" for item in expired) == ["paid 1", "paid 2", "paid None", "shipped 1"]
    assert caplog.text.count("is rejected and listed as expired: MessageIdConflict") == len(VARIANTS)


def test_blocking_send_returns_conflict_and_rollback_frees_the_id(app, db_url):
    with app.sync, open_transaction(db_url) as connection:
        outcomes = [app.sync.send(**item, transaction=connection).outcome for item in (ORIGINAL, VARIANTS[0], ORIGINAL)]
        assert outcomes == ["queued", "conflict", "queued"]
        connection.rollback()
        assert app.sync.send(**VARIANTS[0], transaction=connection).outcome == "queued"


async def test_simulated_handler_gets_conflict_inside_transaction(sqlite_url):
    app = tp.App(sqlite_url)

    @app.task
    async def notify():
        return [(await app.send(**item, transaction=object())).outcome for item in (ORIGINAL, VARIANTS[0], ORIGINAL)]

    async with Simulation(app) as simulation:
        await simulation.deploy(tp.workflow("flow", tp.task("notify", into="outcomes")))
        assert (await simulation.start("flow")).context["outcomes"] == ["queued", "conflict", "queued"]


async def test_message_ids_need_no_read_of_pending_messages_on_postgres(postgres, postgres_url):
    """A read would exceed the documented grants, and fail one of two SERIALIZABLE transactions."""
    schema = postgres_url.partition("?schema=")[2]
    role = f"role_{schema}"
    async with tp.App(postgres_url) as app:
        postgres.execute(
            f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA {schema} TO {role};"
            f"GRANT SELECT ON {schema}.identity TO {role}; GRANT INSERT, SELECT (seq) ON {schema}.posts TO {role}"
        )
        with open_transaction(postgres_url) as first, open_transaction(postgres_url) as second:
            for id, connection in [("m1", first), ("m2", second)]:
                connection.execute(f"SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SET ROLE {role}")
                sent = [await app.send("paid", payload=item, id=id, transaction=connection) for item in (1, 1, 2)]
                assert [item.outcome for item in sent] == ["queued", "queued", "conflict"]


async def test_acknowledged_message_that_loses_its_id_is_listed_as_expired(postgres_url, caplog):
    app = tp.App(postgres_url)
    FakeClock(app)
    async with app:
        with open_transaction(postgres_url) as first, open_transaction(postgres_url) as second:
            await app.send("paid", key=1, payload="first", id="m1", transaction=first)
            await app.send("paid", key=1, payload="second", id="m1", transaction=second)
        await run_due_work(app)
        [[accepted], [rejected]] = [(await app.kept_messages(expired=expired)).items for expired in (False, True)]
    assert {accepted.payload, rejected.payload} == {"first", "second"}
    assert "'paid' is rejected and listed as expired: MessageIdConflict" in caplog.text


async def test_racing_repeats_are_duplicates(app, db_url):
    async with app, tp.App(db_url) as other:
        for number in range(5):
            sends = (item.send("paid", id=str(number)) for item in (app, other))
            results = await asyncio.gather(*sends, return_exceptions=True)
            assert {type(result) for result in results} == {tp.Sent, tp.DuplicateMessage}


@pytest.mark.parametrize("route", ["delivered", "buffered", "started", "direct"])
async def test_erasure_leaves_nothing_that_confirms_a_payload(app, rows, route):
    flow = build_sequence(paid=build_message_event(key="order"))
    async with app:
        if route == "buffered":
            await app.send(**ORIGINAL)
        if route == "started":
            await app.deploy(set_start_trigger(build_sequence(), "MESSAGE", messageName="paid"))
            run = app.run((await app.send(**ORIGINAL)).instance_ids[0])
        else:
            run = await deploy_and_start(app, flow, {"order": 1})
        if route in ("delivered", "direct"):
            await (app.send(**ORIGINAL) if route == "delivered" else run.send("paid", ORIGINAL["payload"], id="m1"))
        await wait_for_context(run)
        await run.erase()
        with pytest.raises(tp.DuplicateMessage):
            await app.send("paid", key=2, payload="any guess", id="m1")
        with pytest.raises(tp.MessageIdConflict):
            await app.send("shipped", id="m1")


async def test_id_stored_without_digest_counts_as_repeat(app, rows):
    async with app:
        rows("INSERT INTO tp.message_ids (id, accepted_ms) VALUES ('m1', 0)")
        with pytest.raises(tp.DuplicateMessage):
            await app.send(**ORIGINAL)
