"""Implementations of `DistributedLockAdapter` for Redis and PostgreSQL."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from math import inf

lazy from asyncpg import Connection
lazy from redis.asyncio import Redis

from towpath._util.concurrency import KeyedLock
from towpath._util.errors import InvalidValue, StoreError
from towpath.storage.postgres.address import Address
from towpath.storage.urls import require_asyncpg, resolve_url
lazy import towpath.storage.postgres.pool as pool
lazy from towpath.storage.postgres.connect import Connector

_RENEWALS_PER_LEASE = 3
_MAX_LEASE_MS = 2**31 - 1
_POLL_INTERVAL_S = 0.02


@dataclass(frozen=True)
class _Lease:
    renew: Callable[[], Awaitable[object]]
    release: Callable[[], Awaitable[None]]
    renew_interval_ms: float


class RedisLockAdapter:
    """Locks instances with Redis keys. Requires the extra `redis`.

    Args:
        client: The Redis client, which the caller closes.
        prefix: Precedes the instance ID in a lock's name.
        lease_ms: The maximum time for which a dead holder blocks its instance.
        acquire_timeout_ms: The maximum wait for a lock, or None for no limit.
    """

    def __init__(
        self,
        client: Redis,
        *,
        prefix: str = "towpath:lock:",
        lease_ms: float = 30_000,
        acquire_timeout_ms: float | None = 60_000,
    ) -> None:
        if not 1 <= lease_ms < inf:
            raise InvalidValue(f"lease_ms must be a finite number, 1 or more, not {lease_ms!r}")
        self._client, self._prefix, self._lease_ms = client, prefix, lease_ms
        self.acquire_timeout_ms = acquire_timeout_ms
        self._acquire_timeout_s = None if acquire_timeout_ms is None else acquire_timeout_ms / 1000

    async def acquire(self, instance_id: str) -> _Lease:
        """Wait for the lock of `instance_id`, and return its lease. Raises `StoreError` after `acquire_timeout_ms`."""
        lock = self._client.lock(
            self._prefix + instance_id,
            timeout=self._lease_ms / 1000,
            sleep=_POLL_INTERVAL_S,
            blocking_timeout=self._acquire_timeout_s,
            thread_local=False,
        )
        if not await lock.acquire():
            raise _build_timeout_error(instance_id, self.acquire_timeout_ms)
        return _Lease(lock.reacquire, lock.release, self._lease_ms / _RENEWALS_PER_LEASE)


class PostgresLockAdapter:
    """Locks instances with advisory locks on the PostgreSQL server at `url`. Requires the extra `postgres`.

    The options are those of `RedisLockAdapter`. One connection holds all locks, so they cannot exhaust the server's
    connections. The server releases them when that connection ends, or has been idle for `lease_ms`.
    """

    def __init__(
        self,
        url: str,
        *,
        prefix: str = "towpath:lock:",
        lease_ms: float = 30_000,
        acquire_timeout_ms: float | None = 60_000,
    ) -> None:
        if not 1 <= lease_ms <= _MAX_LEASE_MS:
            raise InvalidValue(f"lease_ms must be from 1 to {_MAX_LEASE_MS}, not {lease_ms!r}")
        if not (url := resolve_url(url)).startswith("postgresql://"):
            raise InvalidValue("PostgresLockAdapter requires a url such as postgresql://user@host/name")
        require_asyncpg()
        self._address = Address.parse(url)
        self._connector = Connector(self._address)
        self._prefix, self._lease_ms = prefix, lease_ms
        self.acquire_timeout_ms = acquire_timeout_ms
        self._acquire_timeout_s = None if acquire_timeout_ms is None else acquire_timeout_ms / 1000
        self._connection: Connection | None = None
        self._connection_lock = asyncio.Lock()
        # The server grants a session a lock that it already holds, so callers in this process queue here.
        self._local_locks = KeyedLock()
        self._tasks: set[asyncio.Task[object]] = set()

    async def acquire(self, instance_id: str) -> _Lease:
        """Wait for the lock of `instance_id`, and return its lease. Raises `StoreError` after `acquire_timeout_ms`."""
        try:
            async with asyncio.timeout(self._acquire_timeout_s):
                await self._local_locks.acquire(instance_id)
                connection = await self._poll_lock(instance_id)
        except TimeoutError:
            raise _build_timeout_error(instance_id, self.acquire_timeout_ms) from None
        return _Lease(
            lambda: asyncio.shield(self._spawn_query(self._query_condition(connection, "true"))),
            lambda: asyncio.shield(self._spawn_query(self._release_lock(instance_id, connection))),
            self._lease_ms / _RENEWALS_PER_LEASE,
        )

    async def close(self) -> None:
        """Close the connection, which releases all locks. A later `acquire` reconnects."""
        while self._tasks:
            await asyncio.wait(self._tasks)
        if self._connection:
            self._connection.terminate()

    async def _poll_lock(self, instance_id: str) -> Connection:
        try:
            while not (connection := await asyncio.shield(attempt := self._spawn_query(self._try_lock(instance_id)))):
                await asyncio.sleep(_POLL_INTERVAL_S)
        except BaseException:
            attempt.add_done_callback(partial(self._release_abandoned, instance_id))
            raise
        return connection

    def _release_abandoned(self, instance_id: str, attempt: asyncio.Task[Connection | None]) -> None:
        """The server may have granted the lock to a caller that was cancelled."""
        if not attempt.cancelled() and not attempt.exception() and attempt.result():
            self._spawn_query(self._release_lock(instance_id, attempt.result()))
        else:
            self._local_locks.release(instance_id)

    async def _try_lock(self, instance_id: str) -> Connection | None:
        """Return the connection that now holds the lock, or None."""
        condition = f"pg_try_advisory_lock({self._compute_lock_key(instance_id)})"
        connection = await self._get_connection()
        with contextlib.suppress(StoreError):  # The idle session may have just timed out.
            return connection if await self._query_condition(connection, condition) else None
        connection = await self._get_connection()
        return connection if await self._query_condition(connection, condition) else None

    async def _release_lock(self, instance_id: str, connection: Connection) -> None:
        try:
            await self._query_condition(connection, f"pg_advisory_unlock({self._compute_lock_key(instance_id)})")
        finally:
            self._local_locks.release(instance_id)

    async def _get_connection(self) -> Connection:
        async with self._connection_lock:
            if self._connection is None or self._connection.is_closed():
                settings = {"idle_session_timeout": str(int(self._lease_ms))}
                try:
                    connection = await pool.connect(self._connector, timeout_s=max(1, self._lease_ms / 1000))
                    if not await pool.set_up_session(connection, settings):
                        raise StoreError(f"{self._address} is behind a pooler; advisory locks need a direct connection")
                except pool.DATABASE_ERRORS as error:
                    raise self._address.build_error(error) from None
                self._connection = connection
            return self._connection

    async def _query_condition(self, connection: Connection, condition: str) -> bool:
        async with self._connection_lock:
            try:
                # A single unprepared statement leaves the session idle, so it times out if this process freezes.
                return bool(await connection.execute(f"SELECT WHERE {condition}") == "SELECT 1")
            except pool.DATABASE_ERRORS as error:
                connection.terminate()  # It is unknown which locks the session still holds.
                raise self._address.build_error(error) from None

    def _spawn_query[T](self, work: Coroutine[object, object, T]) -> asyncio.Task[T]:
        """Queries outlive a cancelled caller, because the connection also holds other callers' locks."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._discard_task)
        return task

    def _discard_task(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Marks it as retrieved, in case the caller was cancelled.

    def _compute_lock_key(self, instance_id: str) -> int:
        name = (self._prefix + instance_id).encode("utf-8", "surrogatepass")
        return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()) >> 1


def _build_timeout_error(instance_id: str, timeout_ms: float | None) -> StoreError:
    return StoreError(f"instance {instance_id!r} was still locked after acquire_timeout_ms={timeout_ms}")
