"""Databases that last for one driver's run."""

import contextlib
import os
import sqlite3
import tempfile
import uuid
from collections.abc import Iterator
from urllib.parse import urlsplit


@contextlib.contextmanager
def create_sqlite_file(existing: str = "") -> Iterator[str]:
    if existing:
        yield existing
        return
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        path = os.path.join(directory, "bench.db")
        # WAL is a property of the file, so a peer that would keep the slower rollback journal gets it too.
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA journal_mode=WAL")
        yield path


@contextlib.contextmanager
def create_postgres_database() -> Iterator[str]:
    """A new database on the server of BENCH_PG_URL, dropped afterwards."""
    import psycopg

    server = urlsplit(os.environ.get("BENCH_PG_URL", ""))
    if server.hostname != "127.0.0.1":
        raise SystemExit("set BENCH_PG_URL=postgresql://USER@127.0.0.1:PORT/postgres to a scratch server")
    name = "bench_" + uuid.uuid4().hex[:12]
    with psycopg.connect(server.geturl(), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield server._replace(path="/" + name).geturl()
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
