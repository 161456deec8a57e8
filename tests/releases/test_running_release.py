"""A process of release 0.1.0 that is still running when the schema is migrated stops writing."""

import asyncio
import os
import sqlite3
from contextlib import closing

import psycopg
import pytest

import towpath as tp
from tests.releases.write import WRITTEN_MS, create_app
from tests.support.flows import wait_until
from tests.support.rows import Rows
from tests.support.shared_database_programs import open_concurrently
from towpath.storage import external_transaction
from towpath.storage.database import TABLE

BLOB = "(SELECT origin FROM tp.instances WHERE id = 'order')"
OLD_WRITES = {
    "step": "INSERT INTO tp.history (instance_id, version, aside, at_ms, entries, data)"
    f" VALUES ('order', 999, 0, 0, {BLOB}, NULL)",
    "lease": "INSERT INTO tp.leases (id, expires_ms, task_types) VALUES ('0123456789abcdef', 0, '[]')",
    "remote claim": "UPDATE tp.jobs SET lease = 'remote', fence = fence + 1, retry_ms = 0 WHERE lease IS NULL",
    "event claim": "UPDATE tp.outbox SET due_ms = 0, claim = 'claim', lost = lost + 1",
    "buffered message": "INSERT INTO tp.messages (address, name, key, payload, accepted_ms, expires_ms, moves)"
    f" VALUES ('address', 'name', {BLOB}, {BLOB}, 0, 0, 0)",
    "triggered start": "INSERT INTO tp.commands (instance_id, accepted_ms, due_ms, moves, trigger)"
    f" VALUES ('new', 0, 0, 0, {BLOB})",
    "routed message": "DELETE FROM tp.posts",
    "deploy": "INSERT INTO tp.definitions (id, version, deployed_ms, document)"
    " SELECT id, 'new', 0, document FROM tp.definitions WHERE true ON CONFLICT DO NOTHING",
    "pruned root": f"UPDATE tp.instances SET state = 'PRUNED', origin = {BLOB} WHERE id = 'ended'",
    "pruned children": "DELETE FROM tp.instances WHERE root_id IS NOT NULL",
    "pruned messages": "DELETE FROM tp.messages WHERE expires_ms = 0",
}
"""A statement of each kind of write transaction that release 0.1.0 has."""
INSERT_PENDING_MESSAGE = f"INSERT INTO tp.posts (accepted_ms, due_ms, document) VALUES (0, 0, {BLOB})"
OLD_POSTGRES_PREAMBLE = (
    "INSERT INTO tp.commits AS c VALUES ('0123456789abcdef', 1, now())"
    " ON CONFLICT (writer) DO UPDATE SET number = excluded.number, written = excluded.written"
)


def connect(url):
    if url.startswith("sqlite"):
        return closing(sqlite3.connect(url.removeprefix("sqlite:///")))
    return closing(psycopg.connect(url))


def try_old_write(connection, statement):
    """Return the row count or the error message, and roll back."""
    try:
        if isinstance(connection, sqlite3.Connection):
            return connection.execute(TABLE.sub(r"towpath_\1", statement)).rowcount
        connection.execute(TABLE.sub(r"towpath.\1", OLD_POSTGRES_PREAMBLE))
        return connection.execute(TABLE.sub(r"towpath.\1", statement)).rowcount
    except (sqlite3.IntegrityError, psycopg.IntegrityError) as error:
        return str(error)
    finally:
        connection.rollback()


async def open_and_close(url):
    app = create_app(url, lambda: WRITTEN_MS)
    await app.open(work=False)
    await app.close()


async def test_every_write_of_an_open_connection_fails_after_the_migration(stored_url):
    rows = Rows(stored_url)
    rows(OLD_WRITES["buffered message"])
    rows(INSERT_PENDING_MESSAGE)
    with connect(stored_url) as connection:
        assert [name for name, statement in OLD_WRITES.items() if try_old_write(connection, statement) == 0] == []
        await open_and_close(stored_url)
        errors = {name: str(try_old_write(connection, statement)) for name, statement in OLD_WRITES.items()}
    assert [name for name, error in errors.items() if "upgrade Towpath in this process" not in error] == []


async def test_processes_migrate_at_once_after_an_applications_transaction(stored_url, processes, tmp_path):
    rows = Rows(stored_url)
    pending_count = rows.count("posts")
    with connect(stored_url) as connection:
        connection.execute(TABLE.sub(r"towpath.\1" if rows.is_postgres else r"towpath_\1", INSERT_PENDING_MESSAGE))
        started = [processes.start(open_concurrently, stored_url, tmp_path / "log", 3) for _ in range(3)]
        await wait_until(lambda: os.path.exists(tmp_path / "log"))
        await asyncio.sleep(0.7)
        connection.commit()
    assert [await processes.wait_for_exit_code(process) for process in started] == [0] * 3
    assert (rows("SELECT version FROM tp.schema"), rows.count("posts")) == ([(2,)], pending_count + 1)


@pytest.mark.parametrize("stored_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("holds_lock", [False, True])
async def test_sync_call_in_a_transaction_migrates_the_file(stored_url, monkeypatch, holds_lock):
    app, rows = tp.App(stored_url), Rows(stored_url)
    rows("PRAGMA journal_mode=WAL")
    pending_count = rows.count("posts")

    def send_message():
        with connect(stored_url) as connection:
            if holds_lock:
                connection.execute("BEGIN IMMEDIATE")
                with (
                    monkeypatch.context() as patch,
                    pytest.raises(tp.StoreError, match="end the transaction and retry"),
                ):
                    patch.setattr(external_transaction, "_MIGRATION_TIMEOUT_S", 0.05)
                    app.sync.send("paid", transaction=connection)
                connection.rollback()
            with connection:
                assert app.sync.send("paid", transaction=connection).outcome == "queued"
        app.sync.close()

    await asyncio.to_thread(send_message)
    assert (rows("SELECT version FROM tp.schema"), rows.count("posts")) == ([(2,)], pending_count + 1)
