import os
import sqlite3
from contextlib import closing

import asyncpg
import pytest

import towpath as tp
from tests.support.flows import build_sequence, deploy_and_start, wait_for_context
from tests.support.rows import Rows
from tests.support.shared_database_programs import open_concurrently
from towpath.storage.database import load_queries
from towpath.storage.postgres.driver import Statement

POSTGRES_TYPES = {"integer": "bigint", "text": "text", "blob": "bytea"}
DRIVER_TABLES = ["commits", "schema", "identity"]
"""The tables that differ between the drivers."""


async def migrate(url):
    async with tp.App(url, work=False):
        return url.partition("?schema=")[2]


async def test_ten_processes_migrate_at_once(postgres_url, processes, tmp_path):
    started = [processes.start(open_concurrently, postgres_url, tmp_path / "log", 10) for _ in range(10)]
    assert [await processes.wait_for_exit_code(process) for process in started] == [0] * 10
    assert Rows(postgres_url)("SELECT version FROM tp.schema") == [(2,)]


async def test_newer_schema_version_is_rejected(postgres_url):
    await migrate(postgres_url)
    Rows(postgres_url)("UPDATE tp.schema SET version = 99")
    with pytest.raises(tp.StoreError, match=r"schema version 99.*upgrade Towpath"):
        await migrate(postgres_url)


def read_sqlite_schema(path):
    columns, indexes = {}, set()
    with closing(sqlite3.connect(path)) as db:
        for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'towpath%'"):
            if (table := name.removeprefix("towpath_")) in DRIVER_TABLES:
                continue
            table_info = db.execute(
                'SELECT name, lower(type), "notnull", pk FROM pragma_table_info(?)', [name]
            ).fetchall()
            columns[table] = [
                (column, POSTGRES_TYPES[column_type], bool(is_not_null or key))
                for column, column_type, is_not_null, key in table_info
            ]
            if key := tuple(row[0] for row in sorted(table_info, key=lambda row: row[3]) if row[3]):
                indexes.add((table, key, True, False))
            for _, index, unique, _, partial in db.execute(f"PRAGMA index_list({name})"):
                names = tuple(row[2] for row in db.execute(f"PRAGMA index_info({index})"))
                indexes.add((table, names, bool(unique), bool(partial)))
    return columns, indexes


async def test_both_dialects_create_the_same_tables_and_indexes(postgres, postgres_url, sqlite_url):
    await migrate(sqlite_url)
    schema, columns = await migrate(postgres_url), {}
    for table, *column in postgres.execute(
        "SELECT table_name::text, column_name::text, data_type::text, is_nullable = 'NO'"
        " FROM information_schema.columns WHERE table_schema = %s AND table_name <> ALL (%s)"
        " ORDER BY ordinal_position",
        schema,
        DRIVER_TABLES,
    ):
        columns.setdefault(table, []).append(tuple(column))
    indexes = postgres.execute(
        "SELECT relname::text, ARRAY(SELECT attname::text FROM unnest(indkey) WITH ORDINALITY k(number, key_index)"
        " JOIN pg_attribute ON attrelid = indrelid AND attnum = number ORDER BY key_index), indisunique,"
        " indpred IS NOT NULL FROM pg_index JOIN pg_class c ON c.oid = indrelid"
        " WHERE relnamespace = %s::regnamespace AND relname <> ALL (%s)",
        schema,
        DRIVER_TABLES,
    )
    sqlite_columns, sqlite_indexes = read_sqlite_schema(sqlite_url.removeprefix("sqlite:///"))
    assert columns == sqlite_columns
    # SQLite has no INCLUDE, so it needs two indexes in place of PostgreSQL's primary key of `instances`.
    sqlite_indexes.remove(("instances", ("id",), True, False))
    sqlite_indexes.remove(("instances", ("id", "created_ms"), False, False))
    sqlite_indexes.add(("instances", ("id", "created_ms"), True, False))
    assert {(table, tuple(names), *rest) for table, names, *rest in indexes} == sqlite_indexes


async def test_every_named_query_prepares(postgres, postgres_url):
    schema, failures = await migrate(postgres_url), {}
    connection = await asyncpg.connect(postgres.url)
    for name, text in load_queries("postgres").items():
        try:
            await connection.prepare(Statement(text, schema)._sql)
        except asyncpg.PostgresError as error:
            failures[name] = str(error)
    await connection.close()
    assert failures == {}


async def test_error_names_the_missing_schema_privilege(postgres, postgres_url):
    role, schema = "role_" + os.urandom(4).hex(), postgres_url.partition("?schema=")[2]
    postgres.execute(f"CREATE ROLE {role} LOGIN")
    url = postgres_url.replace("postgres@", f"{role}@")
    with pytest.raises(tp.StoreError, match=f"permission denied.*have the schema {schema} made for this role"):
        await migrate(url)
    postgres.execute(f"CREATE SCHEMA {schema} AUTHORIZATION {role}")
    async with tp.App(url) as app:
        assert await wait_for_context(await deploy_and_start(app, build_sequence(), {"a": 1})) == {"a": 1}


async def test_role_with_only_dml_privileges_can_run_instances(postgres, postgres_url):
    role, schema = "role_" + os.urandom(4).hex(), await migrate(postgres_url)
    postgres.execute(
        f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA {schema} TO {role};"
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role}"
    )
    async with tp.App(postgres_url.replace("postgres@", f"{role}@")) as app:
        assert await wait_for_context(await deploy_and_start(app, build_sequence(), {"a": 1})) == {"a": 1}
        assert (await app.send("unsubscribed", key=1)).outcome
