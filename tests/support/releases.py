"""Empty databases with the schema of release 0.1.0."""

import os
import sqlite3
from contextlib import closing

import psycopg

from towpath.storage.database import TABLE, list_pending_migrations


def create_postgres_database(server):
    """Returns the URL of a new database, for tests that involve more than one schema."""
    server.execute(f"CREATE DATABASE {(name := f'test_{os.urandom(6).hex()}')}")
    return f"{server.url.rpartition('/')[0]}/{name}"


def create_initial_schema(url):
    script = list_pending_migrations("sqlite" if url.startswith("sqlite") else "postgres", 0)[0][1]
    script += ";UPDATE tp.schema SET version = 1"
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            db.executescript(TABLE.sub(r"towpath_\1", script))
    else:
        with psycopg.connect(url) as connection:
            connection.execute("CREATE SCHEMA towpath;" + TABLE.sub(r"towpath.\1", script))
