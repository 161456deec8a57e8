"""Erased and pruned values are gone from the bytes of the files, and from the planner's statistics."""

import asyncio
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import towpath as tp
from tests.support.flows import build_sequence, build_task, deploy_and_start, wait_for_context, wait_until
from tests.support.releases import create_initial_schema, create_postgres_database
from tests.support.rows import Rows
from towpath.storage.sqlite import driver as sqlite

SECRET = "DE89370400440532013000"


def read_files(directory):
    """In another process, since closing a descriptor would release this process's SQLite locks."""
    program = (
        "import pathlib, sys; sys.stdout.buffer.writelines(map(pathlib.Path.read_bytes, pathlib.Path().iterdir()))"
    )
    return subprocess.run([sys.executable, "-S", "-c", program], cwd=directory, capture_output=True, check=True).stdout


@pytest.mark.parametrize("version", [sqlite3.sqlite_version_info, (3, 40, 1)], ids=["installed", "wal-reset-bug"])
async def test_erase_and_prune_remove_values_from_files_in_use(sqlite_url, tmp_path, monkeypatch, version):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    app, sizes = tp.App(sqlite_url), random.Random(1)
    app.task("work")(lambda iban: iban * sizes.randrange(1, 30))

    def find_numbers():
        return {int(number) for number in re.findall(rb"<iban (\d+)>", read_files(tmp_path))}

    async with app, tp.App(sqlite_url):
        await app.deploy(build_sequence(a=build_task(result="a"), b=build_task(result="b")))
        runs = await asyncio.gather(*(app.start("flow", {"iban": f"<iban {n}>"}) for n in range(200)))
        await asyncio.gather(*map(wait_for_context, runs))
        await asyncio.gather(*(run.erase() for run in runs[:10]))
        assert find_numbers() == set(range(10, 200))
        assert (await app.prune(0)).trees == 200
        assert find_numbers() == set()


async def test_retention_policy_removes_values_from_files(sqlite_url, tmp_path):
    async with tp.App(sqlite_url, retention=0) as app:
        await deploy_and_start(app, build_sequence(), {"iban": SECRET})
        await wait_until(lambda: SECRET.encode() not in read_files(tmp_path))


async def test_first_erase_cleans_what_the_first_release_deleted_at_any_size(sqlite_url, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_MAX_VACUUM_SIZE", 0)
    create_initial_schema(sqlite_url)
    with closing(sqlite3.connect(tmp_path / "towpath.db", autocommit=True)) as db:
        db.execute("PRAGMA secure_delete=OFF")
        db.execute("INSERT INTO towpath_signals VALUES ('old', ?)", [SECRET.encode() * 50_000])
        db.execute("DELETE FROM towpath_signals")
    async with tp.App(sqlite_url) as app:
        await app.deploy(build_sequence())
        for _ in range(2):  # The second erase needs no VACUUM.
            run = await app.start("flow", {"iban": SECRET})
            assert SECRET.encode() in read_files(tmp_path)
            await run.erase()
            assert SECRET.encode() not in read_files(tmp_path)
            assert Rows(sqlite_url)("SELECT has_old_free_space FROM tp.schema") == [(0,)]


async def test_erase_leaves_the_applications_rowids_and_schema_unchanged(sqlite_url):
    rows = Rows(sqlite_url)
    rows('CREATE TABLE "my notes" ("the text")')
    rows("""INSERT INTO "my notes" (rowid, "the text") VALUES (7, 'a'), (9, 'b')""")
    rows("PRAGMA user_version = 5")
    async with tp.App(sqlite_url) as app:
        schema = rows("SELECT name FROM sqlite_master ORDER BY name")
        await (await deploy_and_start(app, build_sequence())).erase()
    assert rows('SELECT rowid, * FROM "my notes"') == [(7, "a"), (9, "b")]
    assert (rows("SELECT name FROM sqlite_master ORDER BY name"), rows("PRAGMA user_version")) == (schema, [(5,)])


async def test_erase_reports_a_reader_that_keeps_the_value_and_can_be_repeated(sqlite_url, tmp_path, monkeypatch):
    async with tp.App(sqlite_url, work=False) as app:
        run = await deploy_and_start(app, build_sequence(), {"iban": SECRET})
        with closing(sqlite3.connect(tmp_path / "towpath.db", autocommit=False)) as reader:
            reader.execute("SELECT count(*) FROM towpath_instances").fetchall()
            monkeypatch.setattr(sqlite, "_BUSY_TIMEOUT_S", 0.05)
            with pytest.raises(tp.StoreError, match=r"read transaction.*repeat this call"):
                await run.erase()
        monkeypatch.undo()
        await run.erase()
        assert SECRET.encode() not in read_files(tmp_path)


async def test_postgres_keeps_no_statistics_of_values_and_drops_those_of_the_first_release(postgres):
    rows = Rows(url := create_postgres_database(postgres))

    def find_sampled_columns():
        rows("ANALYZE")
        statistics = rows("SELECT tablename::text, attname::text, s::text FROM pg_stats s WHERE schemaname = 'towpath'")
        return {(table, name) for table, name, text in statistics if SECRET in text or SECRET.encode().hex() in text}

    create_initial_schema(url)
    for ticket in "ab":
        rows("INSERT INTO tp.history VALUES (?, 1, 0, 0, '', ?)", ticket, SECRET.encode())
        rows("INSERT INTO tp.waits VALUES ('old', ?, ?, 0, 0)", ticket, f"user {SECRET}")
    assert find_sampled_columns() == {("history", "data"), ("waits", "address")}
    async with tp.App(url, work=False) as app:
        for _ in range(2):
            await deploy_and_start(app, build_sequence(), {"iban": SECRET})
        assert find_sampled_columns() == set()
    sampled_binary_columns = rows(
        "SELECT relname::text, attname::text FROM pg_attribute JOIN pg_class c ON c.oid = attrelid"
        " WHERE relnamespace = 'towpath'::regnamespace AND relkind = 'r' AND atttypid = 'bytea'::regtype"
        " AND attstattarget IS DISTINCT FROM 0"
    )
    assert sampled_binary_columns == [], "a bytea column may hold users' values: SET STATISTICS 0 in the migration"
