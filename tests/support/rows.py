"""Direct SQL access for tests. Write tables as `tp.jobs`, and parameters as `?`."""

import sqlite3
from contextlib import closing, contextmanager

import psycopg

from towpath.storage.database import TABLE

_WORK_TABLES = ("jobs", "timers", "incidents", "waits", "commands", "signals", "posts", "start_keys")


class Rows:
    def __init__(self, url):
        self.is_postgres = url.startswith("postgres")
        self._url, _, self._schema = url.partition("?schema=")

    def __call__(self, sql, *parameters):
        if self.is_postgres:
            with psycopg.connect(self._url, autocommit=True) as connection:
                sql = TABLE.sub(rf"{self._schema or 'towpath'}.\1", sql).replace("?", "%s")
                cursor = connection.execute(sql, parameters or None)
                return cursor.fetchall() if cursor.description else []
        with closing(sqlite3.connect(self._url.removeprefix("sqlite:///"), timeout=30, isolation_level=None)) as db:
            return db.execute(TABLE.sub(r"towpath_\1", sql), parameters).fetchall()

    def count(self, table, where="true"):
        return self(f"SELECT count(*) FROM tp.{table} WHERE {where}")[0][0]

    def count_remaining_work(self):
        """Count the rows and counter errors that must not remain after every instance has ended."""
        [counts] = self("SELECT " + ", ".join(f"(SELECT count(*) FROM tp.{table})" for table in _WORK_TABLES))
        [(waiting, instance_count, tokens)] = self(
            "SELECT (SELECT count(*) FROM tp.instances WHERE state = 'WAITING'),"
            " (SELECT coalesce(sum(count), 0) FROM tp.tallies WHERE kind = 'WAITING'),"
            " (SELECT coalesce(sum(count), 0) FROM tp.tallies WHERE kind = 'token')"
        )
        counter_errors = {
            "instance counter": int(instance_count) - waiting,
            "token counter": 0 if waiting else int(tokens),
            "waiting nodes": 0 if waiting else self.count("waiting_nodes"),
        }
        return {
            name: count for name, count in [*zip(_WORK_TABLES, counts, strict=True), *counter_errors.items()] if count
        }

    @contextmanager
    def fail_commits(self):
        """Every transaction that records a step is rolled back."""
        if self.is_postgres:
            self('ALTER TABLE tp.history ADD CONSTRAINT "disk on fire" CHECK (false) NOT VALID')
        else:
            self("CREATE TRIGGER broken BEFORE INSERT ON tp.history BEGIN SELECT RAISE(ABORT, 'disk on fire'); END")
        try:
            yield
        finally:
            self('ALTER TABLE tp.history DROP CONSTRAINT "disk on fire"' if self.is_postgres else "DROP TRIGGER broken")
