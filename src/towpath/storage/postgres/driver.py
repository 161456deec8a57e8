"""The PostgreSQL driver.

Its connections run on their own thread and event loop, so a handler that blocks the application's loop stalls neither
a transaction that holds locks nor the renewal of a lease.
"""

import asyncio
import contextlib
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from functools import lru_cache, partial

import asyncpg

from towpath._util.errors import StoreError
from towpath.storage.database import (
    PLACEHOLDER,
    TABLE,
    Procedure,
    Query,
    RolledBack,
    Row,
    list_pending_migrations,
    load_queries,
)
from towpath.storage.postgres.address import Address
from towpath.storage.postgres.pool import DATABASE_ERRORS, MAX_MARKER_AGE_S, Connection, Pool, is_connection_error
from towpath.storage.search.backfill import backfill_indexes

_MAINTENANCE_INTERVAL_S = 5
_MIGRATION_TIMEOUT_S = 60
_MIGRATION_SCRIPT_TIMEOUT_S = 3600
_MIGRATION_LOCK_TIMEOUT_MS = 500
"""Below the default deadlock_timeout, so that the migration is aborted and never another transaction."""
_MIN_NOTIFY_INTERVAL_S = 0.005
_CONFLICT_ERRORS = (asyncpg.UniqueViolationError, asyncpg.TransactionRollbackError)


class Statement:
    """A named query in PostgreSQL's dialect. `Query.rows` is bound as one array per column."""

    def __init__(self, text: str, schema: str) -> None:
        self._parameter_names: list[str] = []
        text = TABLE.sub(rf'"{schema}".\1', text).replace("SKIP_LOCKED", "FOR UPDATE SKIP LOCKED")
        for match in PLACEHOLDER.finditer(text):
            if match["parameter"] and match["parameter"] not in self._parameter_names:
                self._parameter_names.append(match["parameter"])
        self._sql = PLACEHOLDER.sub(self._replace_placeholder, text)

    def _replace_placeholder(self, match: re.Match[str]) -> str:
        if match["parameter"]:
            return f"${self._parameter_names.index(match['parameter']) + 1}"
        columns = [column.split() for column in match["columns"].split(",")]
        arrays = ", ".join(
            f"${number}::{sql_type}[]" for number, (_, sql_type) in enumerate(columns, len(self._parameter_names) + 1)
        )
        return f"(SELECT * FROM unnest({arrays}) AS u({', '.join(name for name, _ in columns)}))"

    async def run(self, connection: Connection, query: Query) -> list[Row]:
        if not self._sql or (query.rows is not None and not query.rows):
            return []
        parameters = query.parameters or {}
        columns = zip(*query.rows, strict=True) if query.rows else ()
        rows: list[Row] = await connection.fetch(
            self._sql, *[parameters[name] for name in self._parameter_names], *columns
        )
        return rows


_compile_statement = lru_cache(maxsize=256)(Statement)


class PostgresDatabase:
    poll_interval_s = 0.1

    def __init__(self, url: str, clock_ms: Callable[[], int] | None = None) -> None:
        self._address = address = Address.parse(url)
        self._statements = {name: Statement(text, address.schema) for name, text in load_queries("postgres").items()}
        self.now_ms = clock_ms or self._read_server_clock_ms
        self.on_work_notification: Callable[[], None] = lambda: None
        self._clock_offset_ms = 0.0
        self._id = os.urandom(8).hex()
        self._notify_requested = asyncio.Event()
        self._background_tasks: list[asyncio.Task[None]] = []
        self._is_closed = False
        self._pid = os.getpid()

    async def open(self) -> None:
        self._caller_loop, self._loop = asyncio.get_running_loop(), asyncio.new_event_loop()
        threading.Thread(target=_run_loop, args=(self._loop,), name="towpath-postgres", daemon=True).start()
        self._pool = Pool(self._address)
        try:
            await asyncio.wrap_future(self._submit(self._open()))
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        closing = self._submit(self._close())
        self._is_closed = True
        closing.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        await asyncio.wrap_future(closing)

    async def read[T](self, procedure: Procedure[T]) -> T:
        return await asyncio.wrap_future(self._submit(_run_procedure(procedure, self._fetch)))

    async def write[T](self, procedure: Procedure[T], is_small: bool = False) -> T:
        return await asyncio.wrap_future(self._submit(self._write(procedure)))

    def write_blocking[T](self, procedure: Procedure[T]) -> T:
        return self._submit(self._write(procedure)).result()

    async def purge_deleted_data(self) -> None:
        """This does nothing: only VACUUM FULL rewrites the server's files, and it would block every worker."""

    def notify_workers(self) -> None:
        if not (self._is_closed or self._notify_requested.is_set()):
            self._loop.call_soon_threadsafe(self._notify_requested.set)

    def disable_outage_retries(self) -> None:
        self._pool.retry_on_outage = False

    def _read_server_clock_ms(self) -> int:
        return int(time.monotonic() * 1000 + self._clock_offset_ms)

    def _submit[T](self, coroutine: Coroutine[object, None, T]) -> Future[T]:
        if self._is_closed or self._pid != os.getpid():
            coroutine.close()
            state = "is closed" if self._is_closed else "was opened before a fork; open the app again in this process"
            raise StoreError(f"{self._address} {state}")
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    # The methods below run on the driver's own event loop.

    async def _open(self) -> None:
        try:
            deadline_s = time.monotonic() + _MIGRATION_TIMEOUT_S
            while not await self._try_migration():
                if time.monotonic() > deadline_s:
                    raise StoreError(
                        f"cannot migrate {self._address}: another transaction has held a lock on its tables for "
                        f"{_MIGRATION_TIMEOUT_S} s; end it and try again"
                    )
                await asyncio.sleep(_MIGRATION_LOCK_TIMEOUT_MS / 1000)
        except asyncpg.InsufficientPrivilegeError as error:
            advice = f"have the schema {self._address.schema} made for this role to own, or name another with ?schema="
            raise StoreError(f"{self._address.build_error(error)}; {advice}") from None
        except DATABASE_ERRORS as error:
            raise self._address.build_error(error) from None
        self._pool.retry_on_outage = True
        coroutines = self._listen(), self._send_notifications(), self._run_maintenance()
        self._background_tasks = list(map(asyncio.create_task, coroutines))

    async def _close(self) -> None:
        self._pool.retry_on_outage = False
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in self._background_tasks:
            task.cancel()
        if other_tasks:
            await asyncio.wait(other_tasks)
        await self._pool.close(final_sql=self._build_notify_sql() if self._notify_requested.is_set() else "")

    async def _try_migration(self) -> bool:
        """Return False on a lock timeout. A longer wait would stall the transactions that queue behind this one."""
        try:
            async with self._pool.transaction() as connection:
                await self._migrate(connection)
                await self._sync_clock(connection)
                await connection.execute("COMMIT")
        except asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError:
            return False
        return True

    async def _migrate(self, connection: Connection) -> None:
        schema = self._address.schema

        async def list_migrations() -> list[tuple[int, str]]:
            # The cache of to_regclass may miss a table that was created during the wait for the lock.
            exists = "SELECT 1 FROM pg_tables WHERE schemaname = $1 AND tablename = 'schema'"
            has_table = await connection.fetchval(exists, schema)
            version = await connection.fetchval(f'SELECT version FROM "{schema}".schema') if has_table else 0
            return list_pending_migrations("postgres", version)

        # The read locks the table `schema`, which a migration that holds the advisory lock may be waiting to alter.
        await connection.execute("SAVEPOINT version_check")
        is_outdated = bool(await list_migrations())
        await connection.execute("ROLLBACK TO version_check; RELEASE version_check")
        if is_outdated:
            await connection.execute(
                "SELECT pg_advisory_xact_lock(hashtext('towpath migrations'), hashtext($1))", schema
            )
            await connection.execute(f"SET LOCAL lock_timeout = {_MIGRATION_LOCK_TIMEOUT_MS}")
            if not await connection.fetchval("SELECT 1 FROM pg_namespace WHERE nspname = $1", schema):
                await connection.execute(f'CREATE SCHEMA "{schema}"')
            for _, script in (migrations := await list_migrations()):
                await connection.execute(TABLE.sub(rf'"{schema}".\1', script), timeout=_MIGRATION_SCRIPT_TIMEOUT_S)
            # The version is updated last: in a publication, the table needs the primary key of version 2 for that.
            if migrations:
                await _run_procedure(backfill_indexes(migrations[0][0] - 1), partial(self._run_query, connection))
                await connection.execute(f'UPDATE "{schema}".schema SET version = $1', migrations[-1][0])

    async def _sync_clock(self, connection: Connection) -> None:
        before_s = time.monotonic()
        server_s = await connection.fetchval("SELECT extract(epoch FROM clock_timestamp())::float8")
        after_s = time.monotonic()
        # The server read its clock between these two times. Move the offset only if it is outside that range.
        earliest, latest = (server_s - after_s) * 1000, (server_s - before_s) * 1000
        self._clock_offset_ms = min(max(self._clock_offset_ms, earliest), latest)

    def _run_query(self, connection: Connection, query: Query) -> Awaitable[list[Row]]:
        statement = _compile_statement(query.sql, self._address.schema) if query.sql else self._statements[query.name]
        return statement.run(connection, query)

    async def _fetch(self, query: Query) -> list[Row]:
        if query.rows is not None and not query.rows:
            return []
        try:
            return await self._pool.run_with_retry(partial(self._run_query, query=query))
        except DATABASE_ERRORS as error:
            raise self._address.build_error(error) from None

    async def _write[T](self, procedure: Procedure[T]) -> T:
        marker = None
        try:
            async with self._pool.transaction(with_marker=True) as connection:
                result = await _run_procedure(procedure, partial(self._run_query, connection))
                marker = connection.marker
                await connection.execute("COMMIT")
        except _CONFLICT_ERRORS as error:
            raise self._address.build_error(error, RolledBack) from None
        except DATABASE_ERRORS as error:
            # After any error from COMMIT the outcome is unknown, since the server may have failed after committing.
            if not (marker and await self._pool.was_committed(marker)):
                raise self._address.build_error(
                    error, RolledBack if is_connection_error(error) else StoreError
                ) from None
        return result

    async def _listen(self) -> None:
        """A notification only shortens the wait for the next poll, so no work is lost while this connection is down."""

        def on_notification(connection: Connection, pid: int, channel: str, sender: str) -> None:
            if sender != self._id:
                with contextlib.suppress(RuntimeError):  # The application's loop has closed.
                    self._caller_loop.call_soon_threadsafe(self.on_work_notification)

        while True:
            with contextlib.suppress(StoreError, *DATABASE_ERRORS):
                connection = await self._pool.connect()
                try:
                    if connection.is_behind_pooler:
                        return
                    await connection.add_listener(self._address.schema, on_notification)
                    while True:
                        await asyncio.sleep(_MAINTENANCE_INTERVAL_S)
                        await connection.execute("SELECT 1")
                finally:
                    connection.terminate()
            await asyncio.sleep(1)

    async def _run_maintenance(self) -> None:
        queries = (
            Query("terminate_stalled_writers", None, {"stalled_s": _MAINTENANCE_INTERVAL_S}),
            Query("delete_old_commit_markers", None, {"max_age_s": MAX_MARKER_AGE_S}),
        )
        while True:
            await asyncio.sleep(_MAINTENANCE_INTERVAL_S)
            with contextlib.suppress(StoreError, *DATABASE_ERRORS):
                await self._pool.run_with_retry(self._sync_clock)
            for query in queries:
                with contextlib.suppress(StoreError):
                    await self._fetch(query)

    async def _send_notifications(self) -> None:
        """NOTIFY takes a cluster-wide lock at commit, so it gets its own transaction, and requests are coalesced."""
        while await self._notify_requested.wait():
            self._notify_requested.clear()
            with contextlib.suppress(StoreError, *DATABASE_ERRORS):
                await self._pool.run_with_retry(lambda connection: connection.execute(self._build_notify_sql()))
            await asyncio.sleep(_MIN_NOTIFY_INTERVAL_S)

    def _build_notify_sql(self) -> str:
        return f"NOTIFY \"{self._address.schema}\", '{self._id}'"


async def _run_procedure[T](procedure: Procedure[T], run_query: Callable[[Query], Awaitable[list[Row]]]) -> T:
    try:
        query = next(procedure)
        while True:
            query = procedure.send(await run_query(query))
    except StopIteration as stop:
        result: T = stop.value
        return result


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
