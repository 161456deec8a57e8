"""A connection pool that reconnects during an outage, and resolves the outcome of a COMMIT that got no reply."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import asyncpg

from towpath._util.errors import StoreError
from towpath._util.logs import log
from towpath.storage.postgres.address import Address
from towpath.storage.postgres.connect import Connector

CONNECTION_ERRORS = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.AdminShutdownError,
    asyncpg.CrashShutdownError,
    asyncpg.CannotConnectNowError,
    asyncpg.TooManyConnectionsError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.IdleSessionTimeoutError,
    asyncpg.ReadOnlySQLTransactionError,  # In a failover, the address may lead to a standby for a while.
)
DATABASE_ERRORS = (asyncpg.PostgresError, *CONNECTION_ERRORS)
MAX_MARKER_AGE_S = 24 * 3600
_WRITER_ID_BYTES = 12
"""The schema rejects the 8 bytes of release 0.1.0."""
_MAX_CONNECTIONS = 5
_OUTAGE_TIMEOUT_S = 30
"""How long a call retries while the server is unreachable."""
_SETTINGS = {
    "default_transaction_isolation": "read committed",
    # A process that stalls inside a transaction must not hold its locks for long.
    "idle_in_transaction_session_timeout": "5s",
    # The size of a queue table changes faster than its statistics, so force the index that every query has.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
}
# This runs in each transaction, so that it follows a reload of the server's configuration.
_SET_SYNCHRONOUS_COMMIT = (
    "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') <> 'remote_apply'"
)


class CommitMarker(NamedTuple):
    """A connection's row in `commits`, as its current transaction has written it."""

    writer: str
    number: int = 0
    written_s: float = 0


class Connection(asyncpg.Connection):  # type: ignore[misc]
    marker: CommitMarker
    is_behind_pooler: bool


def is_connection_error(error: BaseException) -> bool:
    """asyncpg's errors for a bad argument or option are `InterfaceError` too, but a retry cannot fix them."""
    return isinstance(error, CONNECTION_ERRORS) and not isinstance(error, ValueError)


async def connect(connector: Connector, *, pooled: bool = False, timeout_s: float = 120) -> Connection:
    try:
        connection: Connection = await connector.connect(
            command_timeout=timeout_s,
            connection_class=Connection,
            statement_cache_size=0 if pooled else 256,
            max_cached_statement_lifetime=60,
        )
    except (ValueError, OverflowError) as error:
        raise connector.address.build_error(error) from None
    connection.marker, connection.is_behind_pooler = CommitMarker(os.urandom(_WRITER_ID_BYTES).hex()), pooled
    return connection


async def set_up_session(connection: Connection, settings: dict[str, str]) -> bool:
    """Behind a pooler, which reports a fake process ID, set nothing, close `connection` and return False."""
    calls = ", ".join(f"set_config('{name}', '{value}', false)" for name, value in settings.items())
    is_direct = False
    try:
        status = await connection.execute(f"SELECT {calls} WHERE pg_backend_pid() = {connection.get_server_pid()}")
        is_direct = bool(status == "SELECT 1")
    finally:
        if not is_direct:
            connection.terminate()
    return is_direct


class Pool:
    def __init__(self, address: Address) -> None:
        self._address, self._connector = address, Connector(address)
        self._idle: list[Connection] = []
        self._connection_slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._commits_table = f'"{address.schema}".commits'
        self._is_behind_pooler = address.pooled
        self.retry_on_outage = False
        """It is False while the database opens, so that a wrong address is reported immediately."""

    async def connect(self) -> Connection:
        if not self._is_behind_pooler:
            connection = await connect(self._connector)
            if await set_up_session(connection, _SETTINGS):
                return connection
            # The prepared statements of different clients would collide by name, so they are disabled.
            self._is_behind_pooler = True
            log.warning("%s is behind a pooler, so acting as if its URL had pgbouncer=true; add that", self._address)
        return await connect(self._connector, pooled=True)

    async def run_with_retry[T](self, action: Callable[[Connection], Awaitable[T]], durable: bool = False) -> T:
        """Run `action`, which must be idempotent. If `durable` is True, run it in a synchronous commit."""

        async def run(connection: Connection) -> T:
            if not (durable or connection.is_behind_pooler):
                return await action(connection)
            await connection.execute(_build_begin_sql(connection))
            result = await action(connection)
            await connection.execute("COMMIT")
            return result

        async with self._connection_slots:
            connection, result = await self._acquire_and_run(run)
            self._idle.append(connection)
            return result

    @contextlib.asynccontextmanager
    async def transaction(self, with_marker: bool = False) -> AsyncIterator[Connection]:
        """The caller must run COMMIT. If `with_marker` is True, `was_committed` can later resolve the outcome."""

        async def begin(connection: Connection) -> None:
            sql = _build_begin_sql(connection)
            if with_marker:
                writer, number = connection.marker.writer, connection.marker.number + 1
                connection.marker = CommitMarker(writer, number, time.time())
                sql += (
                    f"; INSERT INTO {self._commits_table} AS c VALUES ('{writer}', {number}, now())"
                    " ON CONFLICT (writer) DO UPDATE SET number = excluded.number, written = excluded.written"
                )
            await connection.execute(sql)

        async with self._connection_slots:
            connection, _ = await self._acquire_and_run(begin)
            try:
                yield connection
            except BaseException as error:
                await self._roll_back(connection, error)
                raise
            self._idle.append(connection)

    async def was_committed(self, marker: CommitMarker) -> bool:
        """Wait for the lock on the marker's row, which proves that the transaction has ended, and read the row.

        The transaction ID is not used, because the server may reuse it after a crash. The check is itself a durable
        write, so a synchronous standby has the commit before this returns True.
        """
        sql = (
            f"INSERT INTO {self._commits_table} AS c VALUES ($1, 0, now())"
            " ON CONFLICT (writer) DO UPDATE SET written = excluded.written RETURNING number"
        )
        message = "a commit got no reply, and may or may not have happened"
        try:
            number = await self.run_with_retry(lambda connection: connection.fetchval(sql, marker.writer), durable=True)
        except (StoreError, *DATABASE_ERRORS) as error:
            raise StoreError(f"{message}: {error}") from None
        if not number and time.time() - marker.written_s > MAX_MARKER_AGE_S / 2:
            raise StoreError(f"{message}: this process was suspended for hours")
        return bool(number == marker.number)

    async def close(self, final_sql: str) -> None:
        idle, self._idle = self._idle, []
        if writers := ", ".join(f"'{c.marker.writer}'" for c in idle if c.marker.number):
            with contextlib.suppress(*DATABASE_ERRORS):
                await idle[-1].execute(
                    f"DELETE FROM {self._commits_table} WHERE writer IN ({writers}); {final_sql}", timeout=2
                )
        for connection in idle:
            with contextlib.suppress(*DATABASE_ERRORS):
                await connection.close(timeout=2)

    async def _roll_back(self, connection: Connection, cause: BaseException) -> None:
        """After a server error, keep the connection for its prepared statements. Otherwise, closing it rolls back."""
        is_reusable = False
        try:
            if isinstance(cause, asyncpg.PostgresError) and not is_connection_error(cause):
                with contextlib.suppress(*DATABASE_ERRORS):
                    await connection.execute("ROLLBACK", timeout=2)
                    is_reusable = True
        finally:
            if is_reusable:
                self._idle.append(connection)
            else:
                connection.terminate()

    async def _acquire_and_run[T](self, action: Callable[[Connection], Awaitable[T]]) -> tuple[Connection, T]:
        deadline_s, delay_s = time.monotonic() + _OUTAGE_TIMEOUT_S, 0.02
        while True:
            connection = self._idle.pop() if self._idle else None
            was_idle = connection is not None
            try:
                connection = connection or await self.connect()
                return connection, await action(connection)
            except BaseException as error:
                if connection:
                    connection.terminate()
                if not is_connection_error(error):
                    raise
                if was_idle:
                    # The other idle connections are probably broken too, and each could take a full timeout to fail.
                    while self._idle:
                        self._idle.pop().terminate()
                else:
                    if not self.retry_on_outage or time.monotonic() > deadline_s:
                        raise self._address.build_error(error) from None
                    await asyncio.sleep(delay_s := min(delay_s * 2, 1))


def _build_begin_sql(connection: Connection) -> str:
    settings = (
        [f"SET LOCAL {name} = '{value}'" for name, value in _SETTINGS.items()] if connection.is_behind_pooler else []
    )
    return "; ".join(["BEGIN ISOLATION LEVEL READ COMMITTED", *settings, _SET_SYNCHRONOUS_COMMIT])
