"""The SQLite driver: one thread writes, another reads, and any number of processes may share the file."""

import asyncio
import os
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import cache, lru_cache
from itertools import chain

from towpath._util.concurrency import DaemonThreadPool
from towpath._util.errors import StoreError
from towpath._util.logs import log
from towpath._util.time import read_system_clock_ms
from towpath.storage.database import PLACEHOLDER, TABLE, Procedure, Query, Row, list_pending_migrations, load_queries
from towpath.storage.search.backfill import backfill_indexes
from towpath.storage.sqlite.files import create_private_file
from towpath.storage.sqlite.wal import CHECKPOINT_PAGE_COUNT, WriteAheadLog, has_wal_reset_bug

MEMORY = ":memory:"
_BUSY_TIMEOUT_S = 30
_MAX_ROWS_PER_STATEMENT = 512
_EMPTY_BYTEARRAY = bytearray()
"""Concatenation with it copies `bytes` faster than the `bytearray` constructor."""
_MAX_INLINE_WRITE_S = 0.002
_MIN_SQLITE_VERSION = (3, 35)
_MAX_VACUUM_SIZE = 64 * 2**20
"""VACUUM holds the write lock, for about a second at this size."""
_FILE_GROWTH_ERRORS = ("SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_SHMOPEN")
_FENCED_STATEMENT = re.compile(
    r"INSERT INTO tp\.(definitions|commands|messages)\b|DELETE FROM tp\.(posts|messages|instances)\b"
    r"|UPDATE tp\.(instances\b.*\borigin =|outbox SET.*claim = :claim,|jobs SET lease = 'remote')",
    re.DOTALL,
)
"""Matches the statements that fire one of the triggers with which `2_upgrade.sql` locks out release 0.1.0."""
_ROWS_SUBQUERY = r"\(SELECT [\w ,]+ FROM \(VALUES <rows>\)\) r"
_PLAIN_INSERTION = re.compile(rf"(?<=\)\s)SELECT \*(?P<constants>(, \d+)*) FROM {_ROWS_SUBQUERY}$")
_ROW_MEMBERSHIP = re.compile(rf"(?<!NOT )IN \(SELECT \* FROM {_ROWS_SUBQUERY}\)")


class Statement:
    """A named query in SQLite's dialect.

    Rows are bound as one VALUES list. `executemany` would reacquire the GIL after each row, which is very slow while
    another thread is busy. The lists' lengths are powers of two, which limits the number of prepared statements.
    """

    def __init__(self, text: str) -> None:
        self._names_before_rows: list[str] = []
        self._names_after_rows: list[str] = []
        self._row_sql, self._column_count = "", 0
        self._blob_columns: list[int] = []
        self._sql = PLACEHOLDER.sub(
            self._replace_placeholder, TABLE.sub(r"towpath_\1", text).replace("SKIP_LOCKED", "")
        )
        # These forms spare SQLite a temporary table, which costs more than writing a row.
        if insertion := _PLAIN_INSERTION.search(self._sql):
            self._sql = self._sql[: insertion.start()] + "VALUES <rows>"
            self._row_sql = f"{self._row_sql[:-1]}{insertion['constants']})"
        self._single_row_sql = _ROW_MEMBERSHIP.sub("= <rows>", self._sql).replace("<rows>", self._row_sql)
        self._sql_by_row_count: dict[int, str] = {}
        self.is_fenced = bool(_FENCED_STATEMENT.search(text))

    def _replace_placeholder(self, match: re.Match[str]) -> str:
        if match["parameter"]:
            (self._names_after_rows if self._row_sql else self._names_before_rows).append(match["parameter"])
            return "?"
        names, types = zip(*map(str.split, match["columns"].split(",")), strict=True)
        self._row_sql, self._column_count = f"({','.join('?' * len(names))})", len(names)
        self._blob_columns = [number for number, type in enumerate(types) if type == "bytea"]
        columns = ", ".join(f"column{number} AS {name}" for number, name in enumerate(names, 1))
        return f"(SELECT {columns} FROM (VALUES <rows>))"

    def run(self, execute: Callable[[str, Sequence[object]], Iterable[Row]], query: Query) -> list[Row]:
        if not self._sql:
            return []
        parameters, rows = query.parameters, query.rows
        before = [parameters[name] for name in self._names_before_rows] if parameters else ()
        if rows is None:
            return list(execute(self._sql, before))
        after = [parameters[name] for name in self._names_after_rows] if parameters else ()
        if len(rows) == 1:
            return list(execute(self._single_row_sql, [*before, *rows[0], *after]))
        results: list[Row] = []
        start, step = 0, self._column_count
        while start < len(rows):
            count = min(_MAX_ROWS_PER_STATEMENT, 1 << (len(rows) - start).bit_length() - 1)
            if (sql := self._sql_by_row_count.get(count)) is None:
                sql = self._sql_by_row_count[count] = self._sql.replace("<rows>", ",".join([self._row_sql] * count))
            values = [*chain.from_iterable(rows[start : start + count])]
            # sqlite3 looks up an adapter for each `bytes` value, which is slower than copying it to a `bytearray`.
            for column in self._blob_columns:
                values[column::step] = [blob and _EMPTY_BYTEARRAY + blob for blob in values[column::step]]
            results += execute(sql, [*before, *values, *after])
            start += count
        return results


@cache
def _load_statements() -> dict[str, Statement]:
    return {name: Statement(text) for name, text in load_queries("sqlite").items()}


_compile_statement = lru_cache(maxsize=256)(Statement)


class _WouldBlock(Exception):
    """A call with `wait=False` would have had to wait. Its transaction has not begun."""


class _Connection:
    """Connects on first use, and again after a fork."""

    def __init__(self, path: str, statements: dict[str, Statement]) -> None:
        self._path, self._statements = path, statements
        self._db: sqlite3.Connection | None = None
        self.lock = threading.Lock()
        self._has_busy_timeout = True
        self._wal: WriteAheadLog | None = None
        self._change_count_at_vacuum: int | None = None
        self._has_warned_of_size = False
        self._guards_wal = path != MEMORY and has_wal_reset_bug(sqlite3.sqlite_version_info)

    def run[T](self, procedure: Procedure[T], write: bool, wait: bool = True) -> T:
        return self.use(lambda db: self._run_procedure(db, procedure), write, wait)

    def use[T](self, action: Callable[[sqlite3.Connection], T], write: bool, wait: bool = True) -> T:
        if not ((wait or self._db) and self.lock.acquire(wait)):
            raise _WouldBlock
        try:
            db = self._db or self._connect()
            if wait is not self._has_busy_timeout:
                db.execute(f"PRAGMA busy_timeout={round(_BUSY_TIMEOUT_S * 1000) * wait}")
                self._has_busy_timeout = wait
            if not write:
                return action(db)
            self._begin_write(db)
            if self._guards_wal:
                return self._write_guarded(db, action)
            with db:
                return action(db)
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"SQLite database {self._path}: {_describe_error(error)}") from error
        finally:
            self.lock.release()

    def migrate(self) -> None:
        # Building an index sorts a whole table, which must be able to spill to disk.
        self.use(lambda db: db.execute("PRAGMA temp_store=FILE"), False)
        self.use(self._apply_migrations, True)
        self.use(lambda db: db.execute("PRAGMA temp_store=MEMORY"), False)

    def _apply_migrations(self, db: sqlite3.Connection) -> None:
        for _, script in (migrations := list_pending_migrations("sqlite", old_version := _read_schema_version(db))):
            # A trigger's body ends with "; END".
            for statement in re.split(r";(?! END)", TABLE.sub(r"towpath_\1", script)):
                db.execute(statement)
        # The version is updated last, so that a script can distinguish a new database (version 0) from an old one.
        if migrations:
            self._run_procedure(db, backfill_indexes(old_version))
            db.execute("UPDATE towpath_schema SET version = ?", (migrations[-1][0],))

    def disconnect(self) -> None:
        if self._wal:
            self._wal.close()
        if self._db:
            self._db.close()
        self._db = self._wal = self._change_count_at_vacuum = None

    def vacuum_if_needed(self, db: sqlite3.Connection) -> None:
        """secure_delete clears neither the unused space of a rebalanced page nor what release 0.1.0 deleted."""
        if db.total_changes == self._change_count_at_vacuum:
            return
        [(size, has_old_free_space)] = db.execute(
            "SELECT page_count * page_size, has_old_free_space FROM pragma_page_count, pragma_page_size, towpath_schema"
        )
        if size <= _MAX_VACUUM_SIZE or has_old_free_space:
            with self._get_wal(db).guard_reset() if self._guards_wal else nullcontext():
                _vacuum(db)
            self._change_count_at_vacuum = db.total_changes
        elif not self._has_warned_of_size:
            self._has_warned_of_size = True
            log.warning(
                "SQLite database %s is over %d MiB, so it is not vacuumed after erasing or pruning, and a few deleted "
                "values may remain in it. To remove them, run: VACUUM; PRAGMA wal_checkpoint(TRUNCATE)",
                self._path,
                _MAX_VACUUM_SIZE // 2**20,
            )

    def try_truncate_wal(self, db: sqlite3.Connection) -> bool:
        return self._get_wal(db).try_truncate(lambda: self._begin_write(db))

    def _begin_write(self, db: sqlite3.Connection) -> None:
        try:
            db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            if self._has_busy_timeout:
                raise
            raise _WouldBlock from None

    def _write_guarded[T](self, db: sqlite3.Connection, action: Callable[[sqlite3.Connection], T]) -> T:
        try:
            if (wal := self._get_wal(db)).is_checkpoint_due():
                wal.run_checkpoint()
                self._begin_write(db)
            with wal.guard_reset(), db:
                return action(db)
        finally:
            db.rollback()

    def _get_wal(self, db: sqlite3.Connection) -> WriteAheadLog:
        self._wal = self._wal or WriteAheadLog(db, self._open_connection())
        return self._wal

    def _run_procedure[T](self, db: sqlite3.Connection, procedure: Procedure[T]) -> T:
        try:
            query = next(procedure)
            while True:
                statement = _compile_statement(query.sql) if query.sql else self._statements[query.name]
                if statement.is_fenced and (query.rows is None or query.rows):
                    db.execute("UPDATE towpath_schema SET has_write_permit = 1")
                    rows = statement.run(db.execute, query)
                    db.execute("UPDATE towpath_schema SET has_write_permit = 0")
                else:
                    rows = statement.run(db.execute, query)
                query = procedure.send(rows)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def _connect(self) -> sqlite3.Connection:
        if self._path != MEMORY:
            create_private_file(self._path)
        self._db, self._has_busy_timeout = self._open_connection(), True
        return self._db

    def _open_connection(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            self._path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, cached_statements=512
        )
        try:
            _enter_wal_mode(db)
            # On macOS, only fullfsync flushes the disk's own cache.
            for pragma in ("synchronous=FULL", "fullfsync=ON", "cache_size=-16000", "temp_store=MEMORY"):
                db.execute(f"PRAGMA {pragma}")
            db.execute("PRAGMA secure_delete=ON")
            db.execute(f"PRAGMA wal_autocheckpoint={0 if self._guards_wal else CHECKPOINT_PAGE_COUNT}")
        except sqlite3.Error:
            db.close()
            raise
        return db


def _describe_error(error: Exception) -> str:
    """SQLite reports a full disk only for some writes, and "disk I/O error" for a quota or a file size limit."""
    if getattr(error, "sqlite_errorname", None) in _FILE_GROWTH_ERRORS:
        return f"{error}: the disk or a quota may be full, or the file at its size limit"
    return str(error)


def _enter_wal_mode(db: sqlite3.Connection) -> None:
    """When several processes open a new file at once, this pragma fails without waiting for the lock."""
    deadline = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            db.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _read_schema_version(db: sqlite3.Connection) -> int:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'towpath_schema'").fetchall():
        return 0
    version: int = db.execute("SELECT version FROM towpath_schema").fetchall()[0][0]
    return version


def _vacuum(db: sqlite3.Connection) -> None:
    """VACUUM renumbers the rows of a table that has no index, and the application may rely on its rowids."""
    unindexed_tables = db.execute(
        "SELECT t.name, (SELECT name FROM pragma_table_info(t.name)) FROM sqlite_master t"
        " WHERE type = 'table' AND rootpage > 0 AND t.name NOT GLOB 'sqlite_*' AND t.name NOT GLOB 'towpath_*'"
        " AND NOT EXISTS (SELECT 1 FROM pragma_index_list(t.name))"
        " AND NOT EXISTS (SELECT 1 FROM pragma_table_info(t.name) WHERE pk)"
    ).fetchall()
    index_prefix = f"towpath_vacuum_{os.urandom(4).hex()}"
    db.execute("PRAGMA temp_store=FILE")
    try:
        for number, (table, column) in enumerate(unindexed_tables):
            db.execute(f"CREATE INDEX {index_prefix}_{number} ON {_quote_name(table)} ({_quote_name(column)}) WHERE 0")
        db.execute("VACUUM")
        db.execute("UPDATE towpath_schema SET has_old_free_space = 0")
    finally:
        db.execute("PRAGMA temp_store=MEMORY")
        for number in range(len(unindexed_tables)):
            db.execute(f"DROP INDEX IF EXISTS {index_prefix}_{number}")


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def migrate_in_background(path: str, timeout_s: float) -> bool:
    """Return False if the migration has not ended after `timeout_s`. It then keeps waiting for the write lock."""
    _fork_guard.add(connection := _Connection(path, _load_statements()))

    def migrate() -> None:
        # Opening the database repeats a migration that has failed, and reports the error.
        with suppress(StoreError):
            connection.migrate()
        _disconnect(connection)

    thread = threading.Thread(target=migrate, name="towpath-sqlite-migration", daemon=True)
    thread.start()
    thread.join(timeout_s)
    return not thread.is_alive()


class SqliteDatabase:
    poll_interval_s = 0.05

    def __init__(self, path: str, clock_ms: Callable[[], int] | None = None) -> None:
        self.now_ms = clock_ms or read_system_clock_ms
        statements = _load_statements()
        self.on_work_notification: Callable[[], None] = lambda: None
        self._path, self._is_closed = path, False
        self._mean_write_s = _MAX_INLINE_WRITE_S
        """An exponential moving average of the duration of small writes."""
        self._writer = self._reader = _Connection(path, statements)
        if path != MEMORY:
            self._reader = _Connection(path, statements)
            _fork_guard.add(self._writer, self._reader)

    async def open(self) -> None:
        if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
            raise StoreError(f"Towpath needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}")
        if (directory := os.path.dirname(self._path)) and not os.path.isdir(directory):
            raise StoreError(f"SQLite database {self._path}: the directory {directory} does not exist")
        self._writer_thread = DaemonThreadPool("towpath-sqlite-writer", 1)
        self._reader_thread = DaemonThreadPool("towpath-sqlite-reader", 1)
        try:
            # Both threads must start here, because `close` may run at exit, when Python cannot start a thread.
            await self._writer_thread.run(self._writer.use, _read_schema_version, False)
            if list_pending_migrations(
                "sqlite", await self._reader_thread.run(self._reader.use, _read_schema_version, False)
            ):
                await self._writer_thread.run(self._writer.migrate)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self._is_closed = True
        for threads, connection in (self._reader_thread, self._reader), (self._writer_thread, self._writer):
            await threads.run(_disconnect, connection)
            threads.close()

    async def read[T](self, procedure: Procedure[T]) -> T:
        self._check_open()
        return await self._reader_thread.run(self._reader.run, procedure, False)

    async def write[T](self, procedure: Procedure[T], is_small: bool = False) -> T:
        """A small write runs on the event loop if the disk is so fast that a thread switch would dominate its time."""
        self._check_open()
        if not is_small:
            return await self._writer_thread.run(self._writer.run, procedure, True)
        if self._mean_write_s < _MAX_INLINE_WRITE_S:
            with suppress(_WouldBlock):
                return self._write_and_measure(procedure, wait=False)
        return await self._writer_thread.run(self._write_and_measure, procedure, True)

    def write_blocking[T](self, procedure: Procedure[T]) -> T:
        return self._writer.run(procedure, True)

    async def purge_deleted_data(self) -> None:
        if self._path == MEMORY:
            return
        self._check_open()
        writer = self._writer
        await self._writer_thread.run(writer.use, writer.vacuum_if_needed, False)
        deadline_s, delay_s = time.monotonic() + _BUSY_TIMEOUT_S, 0.001
        while not await self._writer_thread.run(writer.use, writer.try_truncate_wal, False):
            if time.monotonic() > deadline_s:
                raise StoreError(
                    f"SQLite database {self._path}: the rows are deleted, but another connection's read transaction "
                    f"has kept their bytes in the files for {_BUSY_TIMEOUT_S} s; end it, then repeat this call"
                )
            await asyncio.sleep(delay_s := min(delay_s * 2, 0.1))
            self._check_open()

    def notify_workers(self) -> None:
        """SQLite has no notifications. Polling it is cheap, so `poll_interval_s` is short instead."""

    def disable_outage_retries(self) -> None:
        """This driver never retries, since a local file has no outages."""

    def _write_and_measure[T](self, procedure: Procedure[T], wait: bool) -> T:
        started_s = time.perf_counter()
        result = self._writer.run(procedure, True, wait)
        # The sample is capped, so that a single checkpoint is not mistaken for a slow disk.
        duration_s = min(time.perf_counter() - started_s, 4 * _MAX_INLINE_WRITE_S)
        self._mean_write_s += (duration_s - self._mean_write_s) / 8
        return result

    def _check_open(self) -> None:
        if self._is_closed:
            raise StoreError(f"SQLite database {self._path} is closed")


def _disconnect(connection: _Connection) -> None:
    with connection.lock:
        connection.disconnect()


class _ForkGuard:
    """Closes all connections before fork(). One that stays open can corrupt the file, even if the child ignores it."""

    def __init__(self) -> None:
        self._connections: weakref.WeakSet[_Connection] = weakref.WeakSet()
        self._locked: list[_Connection] = []
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._disconnect_all, after_in_parent=self._release, after_in_child=self._release
            )

    def add(self, *connections: _Connection) -> None:
        with self._lock:
            self._connections.update(connections)

    def _disconnect_all(self) -> None:
        self._lock.acquire()
        self._locked = list(self._connections)
        for connection in self._locked:
            connection.lock.acquire()
            connection.disconnect()

    def _release(self) -> None:
        while self._locked:
            self._locked.pop().lock.release()
        self._lock.release()


# Fork hooks cannot be unregistered, so all apps share one guard.
_fork_guard = _ForkGuard()
