"""An application's own transaction in each library. It commits when its block ends, and rolls back on an error."""

import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager
from urllib.parse import urlsplit

import aiosqlite
import asyncpg
import django.conf
import django.db
import django.db.transaction
import psycopg
import sqlalchemy
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker


def get_database_location(url):
    """Return the file path, or the URL without Towpath's own options."""
    return url.removeprefix("sqlite:///").partition("?")[0]


@contextmanager
def begin_dbapi(url):
    connect = sqlite3.connect if url.startswith("sqlite") else psycopg.connect
    with closing(connect(get_database_location(url))) as connection:
        yield connection
        connection.commit()


@contextmanager
def begin_sqlalchemy(url, session=False):
    engine = sqlalchemy.create_engine(url.partition("?")[0].replace("postgresql:", "postgresql+psycopg:"))
    try:
        with (sessionmaker(engine) if session else engine).begin() as transaction:
            yield transaction
    finally:
        engine.dispose()


@contextmanager
def begin_django(url):
    if not django.conf.settings.configured:
        django.conf.settings.configure()
        django.setup()
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": get_database_location(url)}
    if not url.startswith("sqlite"):
        parts = urlsplit(url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.path[1:], "USER": parts.username}
        database |= {"HOST": parts.hostname, "PORT": parts.port}
    django.db.connections["default"] = django.db.ConnectionHandler({"default": database})["default"]
    with closing(django.db.connection), django.db.transaction.atomic():
        yield django.db.connection


@asynccontextmanager
async def begin_dbapi_async(url):
    opening = (
        aiosqlite.connect(get_database_location(url))
        if url.startswith("sqlite")
        else psycopg.AsyncConnection.connect(get_database_location(url))
    )
    connection = await opening
    try:
        yield connection
        await connection.commit()
    finally:
        await connection.close()


@asynccontextmanager
async def begin_asyncpg(url):
    pool = asyncpg.create_pool(get_database_location(url), min_size=1)
    async with pool, pool.acquire() as connection, connection.transaction():
        yield connection


@asynccontextmanager
async def begin_sqlalchemy_async(url, session=False):
    url = url.partition("?")[0].replace("postgresql:", "postgresql+asyncpg:").replace("sqlite:", "sqlite+aiosqlite:")
    engine = create_async_engine(url)
    try:
        async with (async_sessionmaker(engine) if session else engine).begin() as transaction:
            yield transaction
    finally:
        await engine.dispose()
