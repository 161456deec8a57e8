"""The interface of a database driver, which runs procedures that consist of named queries.

A procedure is a generator that yields queries and receives their rows. It does no I/O itself, so the same procedure
runs on SQLite's writer thread and on an asyncpg connection.

The SQL is in ``sql/queries``, and a dialect's own ``queries.sql`` overrides single queries by name. In those files:

- ``tp.x`` is Towpath's table x, and ``:x`` is a parameter.
- ``ROWS(a text, b bigint)`` is a table of `Query.rows`, so that a batch needs only one statement per table.
- ``SKIP_LOCKED`` locks the selected rows if the database has row locks, and skips those that are already locked.
"""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any, Protocol

from msgspec import Struct

from towpath._util.errors import StoreError

TABLE = re.compile(r"\btp\.(\w+)")
PLACEHOLDER = re.compile(r"(?<![:\w]):(?P<parameter>\w+)|\bROWS\((?P<columns>[^)]*)\)")
_QUERY_HEADER = re.compile(r"^-- name: (\w+)\n", re.MULTILINE)
_COMMENT = re.compile(r"^\s*--.*\n", re.MULTILINE)
_MAX_ROLLBACK_RETRIES = 20

type Row = Sequence[Any]
type Procedure[T] = Generator[Query, Sequence[Row], T]


class Query(Struct, gc=False):
    name: str
    rows: Sequence[Row] | None = None
    """The content of `ROWS(...)`. If it is empty, the driver skips the query."""
    parameters: Mapping[str, object] | None = None
    sql: str | None = None
    """The text of a query that is composed at run time, in the same notation. It must contain no user's value."""


def query(name: str, rows: Sequence[Row] | None = None, /, **parameters: object) -> Query:
    return Query(name, rows, parameters)


class RolledBack(StoreError):
    """The transaction conflicted with another or lost its connection. It wrote nothing, and can be retried."""


class Database(Protocol):
    poll_interval_s: float
    on_work_notification: Callable[[], None]
    """Called when another process has called `notify_workers`."""

    def now_ms(self) -> int:
        """Read the clock that all processes on this database share."""

    async def open(self) -> None:
        """Connect, and apply the pending migrations."""

    async def close(self) -> None: ...

    async def read[T](self, procedure: Procedure[T]) -> T:
        """Run `procedure` without a transaction: each query sees what was committed before it."""

    async def write[T](self, procedure: Procedure[T], is_small: bool = False) -> T:
        """Run `procedure` in one durable transaction. If `is_small`, it may run on the caller's thread."""

    def write_blocking[T](self, procedure: Procedure[T]) -> T:
        """Like `write`, for another thread. It works even while the event loop is blocked."""

    async def purge_deleted_data(self) -> None:
        """Remove the bytes of deleted and overwritten values from the database's files, if a client can."""

    def notify_workers(self) -> None:
        """Ask other processes to poll now. The notification may be lost, since polling alone guarantees progress."""

    def disable_outage_retries(self) -> None:
        """Make calls fail immediately from now on, instead of waiting for an unreachable database."""


async def write_with_retry[T](database: Database, create_procedure: Callable[[], Procedure[T]]) -> T:
    for _ in range(_MAX_ROLLBACK_RETRIES):
        with suppress(RolledBack):
            return await database.write(create_procedure())
    return await database.write(create_procedure())


@cache
def load_queries(dialect: str) -> Mapping[str, str]:
    """Return the SQL by query name. It is empty for a query that `dialect` does not need."""
    directory = files(__package__) / "sql"
    queries = {}
    for file in [*(directory / "queries").iterdir(), directory / dialect / "queries.sql"]:
        _, *parts = _QUERY_HEADER.split(file.read_text("utf-8"))
        for name, sql in zip(parts[::2], parts[1::2], strict=True):
            queries[name] = _COMMENT.sub("", sql).strip().removesuffix(";")
    return queries


def list_pending_migrations(dialect: str, version: int) -> list[tuple[int, str]]:
    """Return (resulting version, script) for each migration that a schema at `version` lacks."""
    directory = files(__package__) / "sql" / dialect / "migrations"
    scripts = sorted((int(file.name.partition("_")[0]), file) for file in directory.iterdir())
    if version > (latest_version := scripts[-1][0]):
        raise StoreError(
            f"the database has schema version {version}, and this Towpath knows up to {latest_version}: upgrade Towpath"
        )
    return [(number, _COMMENT.sub("", file.read_text("utf-8"))) for number, file in scripts if number > version]
