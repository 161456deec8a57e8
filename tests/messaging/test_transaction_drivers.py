"""Less common configurations of the libraries whose transactions a call can join."""

import sqlite3
from contextlib import closing

import psycopg
import pytest
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import towpath as tp
from tests.support.connections import get_database_location
from tests.support.flows import build_sequence, wait_for_context
from tests.support.rows import Rows

ORDERS, VISITS = (sqlalchemy.Table(name, sqlalchemy.MetaData()) for name in ("orders", "visits"))


def get_engine_url(url, sqlite_driver="pysqlite"):
    url = url.partition("?")[0].replace("postgresql:", "postgresql+psycopg:")
    return url.replace("sqlite:", f"sqlite+{sqlite_driver}:")


async def assert_only_commit_starts(app, transaction):
    """Accepts blocking and async connections and sessions."""
    await app.deploy(build_sequence())
    for instance_id, end_transaction in ("rolled back", transaction.rollback), ("committed", transaction.commit):
        run = await app.start("flow", {"text": "100% $1 %s"}, id=instance_id, transaction=transaction)
        if pending := end_transaction():
            await pending
    assert await wait_for_context(run) == {"text": "100% $1 %s"}
    assert [instance.id for instance in (await app.instances()).items] == ["committed"]


@pytest.mark.parametrize("cursor_class", [psycopg.RawCursor, psycopg.ClientCursor])
async def test_psycopg_cursor_factory(postgres_url, cursor_class):
    async with tp.App(postgres_url) as app:
        with psycopg.connect(get_database_location(postgres_url), cursor_factory=cursor_class) as connection:
            await assert_only_commit_starts(app, connection)


async def test_psycopg_async_raw_cursor(postgres_url):
    connection = await psycopg.AsyncConnection.connect(
        get_database_location(postgres_url), cursor_factory=psycopg.AsyncRawCursor
    )
    async with tp.App(postgres_url) as app, connection:
        await assert_only_commit_starts(app, connection)


@pytest.mark.parametrize("other_database", [None, "in binds", "as default"])
async def test_session_with_binds_uses_the_engine_on_the_apps_database(app, db_url, tmp_path, other_database):
    engine = sqlalchemy.create_engine(get_engine_url(db_url), poolclass=sqlalchemy.NullPool)
    other_engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path / 'other.db'}")
    binds = {VISITS: other_engine if other_database == "in binds" else engine, ORDERS: engine}
    session = orm.scoped_session(
        orm.sessionmaker(other_engine if other_database == "as default" else None, binds=binds)
    )
    async with app:
        with closing(session):
            await assert_only_commit_starts(app, session)
    assert not (tmp_path / "other.db").exists()


async def test_async_session_with_binds(app, db_url):
    engine = create_async_engine(get_engine_url(db_url, "aiosqlite"), poolclass=sqlalchemy.NullPool)
    async with app, AsyncSession(binds={ORDERS: engine}) as session:
        await assert_only_commit_starts(app, session)


async def test_session_with_two_engines_on_the_apps_database_is_rejected(sqlite_url):
    binds = {table: sqlalchemy.create_engine(sqlite_url) for table in (ORDERS, VISITS)}
    async with tp.App(sqlite_url) as app:
        with orm.Session(binds=binds) as session, pytest.raises(tp.InvalidValue, match="pass its connection"):
            await app.send("paid", transaction=session)


async def test_documented_sqlalchemy_setup_locks_at_begin_and_rolls_back_savepoints(sqlite_url):
    engine = sqlalchemy.create_engine(sqlite_url, connect_args={"isolation_level": None}, poolclass=sqlalchemy.NullPool)
    sqlalchemy.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
    async with tp.App(sqlite_url, work=False) as app:
        await app.deploy(build_sequence())
        with (
            orm.Session(engine) as session,
            closing(sqlite3.connect(get_database_location(sqlite_url), timeout=0)) as other_writer,
        ):
            session.execute(sqlalchemy.select(1))
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                other_writer.execute("BEGIN IMMEDIATE")
            with session.begin_nested():
                await app.start("flow", transaction=session)
            session.rollback()
    assert Rows(sqlite_url).count("posts") == 0
