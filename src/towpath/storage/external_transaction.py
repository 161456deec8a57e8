"""Inserts a pending message through the application's own connection.

Each database library is recognized by its class names and is never imported, so its objects are typed as `Any`.
"""

import inspect
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple

from towpath._util.errors import InvalidValue, StoreError
from towpath._util.stored_json import encode_stored
from towpath.storage.database import TABLE, Procedure, list_pending_migrations, query
from towpath.storage.message_ids import MessageIdentity
from towpath.storage.pending_messages import ConflictingMessage, Message, decode_pending_message
from towpath.storage.postgres.address import Address
from towpath.storage.sqlite.driver import migrate_in_background
from towpath.storage.sqlite.files import connect_existing

_INSERT = """INSERT INTO tp.posts (accepted_ms, due_ms, message_id, message_digest, document, source)
SELECT CAST(? AS bigint), CAST(? AS bigint), CAST(? AS text), CAST(? AS text), {columns}
WHERE {condition} RETURNING {result}"""
# SQLite does not number its transactions, so the source is the connection.
_DOCUMENT_AND_SOURCE = {"sqlite": "?, ?", "postgres": "CAST(? AS bytea), txid_current()"}
_HAS_DATABASE_ID = "(SELECT id FROM tp.identity) = ?"
_IS_OWN_DATABASE = {
    # The path is compared too, because a copy of the file has the same database ID.
    "sqlite": f"(SELECT file FROM pragma_database_list WHERE name = 'main') = ? AND {_HAS_DATABASE_ID}",
    "postgres": _HAS_DATABASE_ID,
}
# Only the caller's connection can see the earlier messages of its transaction.
# On PostgreSQL their IDs are in transaction-local settings: reading `posts` would need another privilege, and would
# make concurrent SERIALIZABLE transactions fail.
_SETTING = "coalesce(current_setting(?, true), '')"
_HAS_NO_ID_CONFLICT = {
    "sqlite": "NOT EXISTS (SELECT 1 FROM tp.posts WHERE message_id = ? AND message_digest <> ?)",
    "postgres": f"strpos(replace({_SETTING}, ?, ''), ?) = 0",
}
_RECORD_ID = f"set_config(?, {_SETTING} || CAST(? AS text), true) IS NULL"
_NO_SUCH_TABLE = "42P01"
_MIGRATION_TIMEOUT_S = 2


class PendingMessageRow(NamedTuple):
    accepted_ms: int
    document: bytes
    database_id: str
    """The row is inserted only into the database that has this ID."""
    message_identity: MessageIdentity | None = None

    def to_conflict(self) -> PendingMessageRow:
        message = decode_pending_message(self.document)
        assert isinstance(message, Message)
        return PendingMessageRow(self.accepted_ms, encode_stored(ConflictingMessage(message)), self.database_id)


@dataclass(frozen=True)
class _Statement:
    """The INSERT of `row` into the database at `url`, for any driver."""

    url: str
    row: PendingMessageRow

    def __call__(self, vendor: str, style: str, driver_connection: object) -> tuple[str, tuple[object, ...]]:
        """Return the SQL and its values for the database product `vendor` and the DB-API parameter `style`."""
        row, dialect = self.row, get_dialect(self.url)
        if not vendor.startswith(dialect):
            raise InvalidValue(f"the transaction is on {vendor}, and the app's database is on {dialect}")
        id_and_digest = row.message_identity or (None, None)
        values: tuple[object, ...] = (row.accepted_ms, row.accepted_ms, *id_and_digest, row.document)
        condition, condition_values = _IS_OWN_DATABASE[dialect], [row.database_id]
        if dialect == "sqlite":
            with connect_existing(self.url.removeprefix("sqlite:///")) as db:
                file = db.execute("PRAGMA database_list").fetchone()[2]
            table, values = r"main.towpath_\1", (*values, hash((os.getpid(), id(driver_connection))))
            condition_values.insert(0, file)
        else:
            table = rf'"{Address.parse(self.url).schema}".\1'
        result = "seq"
        if row.message_identity:
            condition += f" AND {_HAS_NO_ID_CONFLICT[dialect]}"
            if dialect == "sqlite":
                condition_values += row.message_identity
            else:
                id_hash = blake2b(f"{row.database_id} {row.message_identity.id}".encode(), digest_size=16).hexdigest()
                # 256 settings keep each one short. A connection never frees a setting, so there is not one for each ID.
                setting, entry = f"towpath.message_ids_{id_hash[:2]}", f"{id_hash}={row.message_identity.digest};"
                condition_values += [setting, entry, f"{id_hash}=", setting, setting, entry]
                result = _RECORD_ID
        sql = _INSERT.format(columns=_DOCUMENT_AND_SOURCE[dialect], condition=condition, result=result)
        first, *parts = TABLE.sub(table, sql).split("?")
        placeholder = {"qmark": "?", "numeric_dollar": "${}"}.get(style, "%s")
        sql = first + "".join(placeholder.format(number) + part for number, part in enumerate(parts, 1))
        return sql, (*values, *condition_values)

    def matches_engine(self, engine: Any) -> bool:
        """Compare the URL of a SQLAlchemy engine without connecting to it. The INSERT verifies the choice."""
        dialect, database = get_dialect(self.url), engine.url.database or ""
        if not engine.dialect.name.startswith(dialect):
            return False
        if dialect == "sqlite":
            return os.path.realpath(database) == os.path.realpath(self.url.removeprefix("sqlite:///"))
        return database == Address.parse(self.url).options.get("dbname", "")


class ExternalTransaction:
    def __init__(self, connection: Any, url: str) -> None:
        get_dialect(url)  # This rejects memory://.
        self._connection, self._url = connection, url
        self._run = _find_runner(connection)
        self.is_async = inspect.iscoroutinefunction(self._run)

    def insert_blocking(self, row: PendingMessageRow) -> bool:
        """Return False, and insert a conflict instead, if the transaction has used the ID for a different message."""
        with self._translate_errors():
            if self._run(self._connection, _Statement(self._url, row)):
                return True
        self.insert_blocking(_build_fallback_row(row))
        return False

    async def insert(self, row: PendingMessageRow) -> bool:
        if not self.is_async:
            return self.insert_blocking(row)
        with self._translate_errors():
            if await self._run(self._connection, _Statement(self._url, row)):
                return True
        await self.insert(_build_fallback_row(row))
        return False

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Explain a missing table. Other errors pass through unchanged, for the application's retry logic."""
        try:
            yield
        except Exception as error:
            cause = getattr(error, "orig", None) or error.__cause__ or error
            if getattr(cause, "sqlstate", None) == _NO_SUCH_TABLE or "no such table: main.towpath_" in str(cause):
                raise _build_wrong_database_error("it finds none of Towpath's tables") from error
            raise


def read_database_id() -> Procedure[str]:
    """Return the random ID that distinguishes this database from other Towpath databases."""
    [(database_id,)] = yield query("get_database_id")
    return str(database_id)


def get_dialect(url: str) -> str:
    if url == "memory://":
        raise InvalidValue("no other connection can reach a memory:// database: use a file or PostgreSQL")
    return "sqlite" if url.startswith("sqlite") else "postgres"


def require_ready_file(url: str) -> None:
    """Raise unless the file is initialized, since that needs the write lock, which the caller may hold."""
    path = url.removeprefix("sqlite:///")
    advice = "before the transaction begins, deploy a definition or start a worker"
    try:
        with connect_existing(path) as db:
            [(version, mode)] = db.execute("SELECT version, journal_mode FROM towpath_schema, pragma_journal_mode")
    except sqlite3.Error as error:
        raise StoreError(f"Towpath has not set up SQLite database {path} ({error}): {advice}") from error
    if mode != "wal":
        raise StoreError(f"Towpath has to bring SQLite database {path} up to date: {advice}")
    if list_pending_migrations("sqlite", version) and not migrate_in_background(path, _MIGRATION_TIMEOUT_S):
        raise StoreError(
            f"Towpath is migrating SQLite database {path}, which needs the write lock: end the transaction and retry"
        )


def _build_fallback_row(row: PendingMessageRow) -> PendingMessageRow:
    """Handle an INSERT that wrote no row. Without a message ID, only the check of the database can have failed."""
    if row.message_identity is None:
        raise _build_wrong_database_error("it leads to another Towpath database")
    return row.to_conflict()


def _build_wrong_database_error(reason: str) -> InvalidValue:
    return InvalidValue(f"the transaction must be on the app's own database, and {reason}")


def _run_sqlite3(connection: Any, statement: _Statement) -> Any:
    return connection.execute(*statement("sqlite", "qmark", connection)).fetchall()


async def _run_aiosqlite(connection: Any, statement: _Statement) -> Any:
    return await connection.execute_fetchall(*statement("sqlite", "qmark", connection))


def _run_psycopg(connection: Any, statement: _Statement) -> Any:
    return connection.execute(*statement("postgresql", _get_parameter_style(connection), connection)).fetchall()


async def _run_async_psycopg(connection: Any, statement: _Statement) -> Any:
    cursor = await connection.execute(*statement("postgresql", _get_parameter_style(connection), connection))
    return await cursor.fetchall()


def _get_parameter_style(connection: Any) -> str:
    """psycopg's raw cursors take PostgreSQL's own placeholders."""
    return "numeric_dollar" if "psycopg.RawCursorMixin" in _get_class_names(type(connection.cursor())) else "format"


async def _run_asyncpg(connection: Any, statement: _Statement) -> Any:
    sql, values = statement("postgresql", "numeric_dollar", connection)
    return await connection.fetch(sql, *values)


def _run_django(connection: Any, statement: _Statement) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(*statement(connection.vendor, "format", connection.connection))
        return cursor.fetchall()


def _run_sqlalchemy(connection: Any, statement: _Statement) -> Any:
    dialect, driver_connection = connection.dialect, connection.connection.driver_connection
    return connection.exec_driver_sql(*statement(dialect.name, dialect.paramstyle, driver_connection)).fetchall()


async def _run_async_sqlalchemy(connection: Any, statement: _Statement) -> Any:
    return await connection.run_sync(_run_sqlalchemy, statement)


def _run_session(session: Any, statement: _Statement) -> Any:
    """A session with `binds` has several engines, and the row goes through the one on the app's database."""
    if not session.binds:
        return _run_sqlalchemy(session.connection(), statement)
    binds = list(dict.fromkeys(filter(None, [session.bind, *session.binds.values()])))
    if len(binds) > 1:
        binds = [bind for bind in binds if statement.matches_engine(bind.engine)] or binds
    if session.bind not in binds and len(binds) > 1:
        raise InvalidValue(
            f"cannot tell which of the session's {len(binds)} engines has the transaction on the app's database: "
            "pass its connection, such as session.connection(bind_arguments={'mapper': Order})"
        )
    return _run_sqlalchemy(session.connection(bind_arguments={"bind": binds[0]}), statement)


def _run_scoped_session(registry: Any, statement: _Statement) -> Any:
    return _run_session(registry(), statement)


async def _run_async_session(session: Any, statement: _Statement) -> Any:
    return await session.run_sync(_run_session, statement)


async def _run_async_scoped_session(registry: Any, statement: _Statement) -> Any:
    return await _run_async_session(registry(), statement)


_RUNNERS: dict[str, Callable[[Any, _Statement], Any]] = {
    "sqlite3.Connection": _run_sqlite3,
    "aiosqlite.Connection": _run_aiosqlite,
    "psycopg.Connection": _run_psycopg,
    "psycopg.AsyncConnection": _run_async_psycopg,
    "asyncpg.Connection": _run_asyncpg,
    "asyncpg.PoolConnectionProxy": _run_asyncpg,
    "django.BaseDatabaseWrapper": _run_django,
    "django.ConnectionProxy": _run_django,
    "sqlalchemy.Connection": _run_sqlalchemy,
    "sqlalchemy.AsyncConnection": _run_async_sqlalchemy,
    "sqlalchemy.Session": _run_session,
    "sqlalchemy.scoped_session": _run_scoped_session,
    "sqlalchemy.AsyncSession": _run_async_session,
    "sqlalchemy.async_scoped_session": _run_async_scoped_session,
}


def _get_class_names(subclass: type) -> list[str]:
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in subclass.__mro__]


def _find_runner(connection: Any) -> Callable[[Any, _Statement], Any]:
    names = _get_class_names(type(connection))
    for name in names:
        if name in _RUNNERS:
            return _RUNNERS[name]
    raise InvalidValue(
        "transaction must be a connection of sqlite3, aiosqlite, psycopg, asyncpg, SQLAlchemy or Django, "
        f"or a SQLAlchemy session, not {names[0]}"
    )
