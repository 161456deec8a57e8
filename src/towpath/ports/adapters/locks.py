"""Implementations of `InstanceLock`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from math import inf
from random import uniform

from msgspec import Struct

from towpath._util.concurrency import KeyedLock
from towpath._util.errors import InvalidValue, StoreError, TowpathError
from towpath._util.logs import log
from towpath.ports.protocols import DistributedLockAdapter, DistributedLockHandle

_ACQUIRE_TIMEOUT_MS = 60_000
NESTED_TIMEOUT_MS = 10_000


class LockRenewalError(TowpathError):
    """A lease could not be renewed. The work has completed, but possibly without mutual exclusion."""


class _HeldLock(Struct, gc=False):
    """One call of `with_lock`. Tasks that the work spawns inherit it, and may outlive it."""

    is_held: bool = True


_held_lock: ContextVar[_HeldLock | None] = ContextVar("towpath_held_lock", default=None)


class _TimedLock:
    def __init__(self, acquire_timeout_ms: float | None, nested_timeout_ms: float | None) -> None:
        for name, value in (("acquire_timeout_ms", acquire_timeout_ms), ("nested_timeout_ms", nested_timeout_ms)):
            if value is not None and not value >= 0:
                raise InvalidValue(f"{name} must be None or at least 0, not {value!r}")
        self._acquire_timeout_ms, self._nested_timeout_ms = acquire_timeout_ms, nested_timeout_ms

    async def _acquire_with_timeout[T](self, instance_id: str, acquire: Callable[[str], Awaitable[T]]) -> T:
        timeout_ms, hint = self._acquire_timeout_ms, ""
        if (held := _held_lock.get()) and held.is_held and self._nested_timeout_ms is not None:
            # With jitter, one side of a deadlock times out first and the other can finish.
            timeout_ms = min(self._nested_timeout_ms * uniform(0.5, 1), inf if timeout_ms is None else timeout_ms)
            hint = (
                "; this call was made inside a port call that holds another lock, so it is probably a deadlock: "
                "trigger the instance after the port call has returned"
            )
        timeout = asyncio.timeout(None if timeout_ms is None else timeout_ms / 1000)
        try:
            async with timeout:
                return await acquire(instance_id)
        except TimeoutError:
            if not timeout.expired():
                raise
            raise StoreError(f"instance {instance_id!r} was still locked after {timeout_ms:.0f} ms{hint}") from None


class InProcessInstanceLock(_TimedLock):
    """A FIFO `InstanceLock` for one event loop.

    Args:
        acquire_timeout_ms: The maximum wait for a lock, or None for no limit.
        nested_timeout_ms: The maximum wait of a caller that holds another instance's lock, or None for no lower limit.
    """

    def __init__(
        self,
        *,
        acquire_timeout_ms: float | None = _ACQUIRE_TIMEOUT_MS,
        nested_timeout_ms: float | None = NESTED_TIMEOUT_MS,
    ) -> None:
        super().__init__(acquire_timeout_ms, nested_timeout_ms)
        self._locks = KeyedLock()

    @property
    def held_count(self) -> int:
        """The number of instances that are locked now."""
        return len(self._locks)

    async def with_lock[T](self, instance_id: str, work: Callable[[], Awaitable[T]]) -> T:
        """Return `await work()`, run under the lock of `instance_id`. Raises `StoreError` if the wait times out."""
        if instance_id in self._locks:
            await self._acquire_with_timeout(instance_id, self._locks.acquire)
        else:
            await self._locks.acquire(instance_id)
        reset_token = _held_lock.set(held := _HeldLock())
        try:
            return await work()
        finally:
            self._locks.release(instance_id)
            held.is_held = False
            _held_lock.reset(reset_token)


class DistributedInstanceLock(_TimedLock):
    """An `InstanceLock` that acquires a lease from `adapter`, renews it while the work runs, and always releases it.

    It has the timeouts of `InProcessInstanceLock`. An adapter with an attribute `acquire_timeout_ms` applies that one.
    """

    def __init__(self, adapter: DistributedLockAdapter, *, nested_timeout_ms: float | None = NESTED_TIMEOUT_MS) -> None:
        super().__init__(None if hasattr(adapter, "acquire_timeout_ms") else _ACQUIRE_TIMEOUT_MS, nested_timeout_ms)
        self._adapter = adapter

    async def with_lock[T](self, instance_id: str, work: Callable[[], Awaitable[T]]) -> T:
        """Return `await work()`, run under the lock of `instance_id`.

        Raises:
            StoreError: The wait for the lock timed out.
            LockRenewalError: The work completed, but a renewal failed while it ran.
        """
        handle = await self._acquire_with_timeout(instance_id, self._adapter.acquire)
        failures: list[Exception] = []
        renewal_task = asyncio.create_task(_renew_periodically(instance_id, handle, failures))
        reset_token = _held_lock.set(held := _HeldLock())
        try:
            if not handle.renew_interval_ms > 0:
                raise InvalidValue(f"renew_interval_ms must be greater than 0, not {handle.renew_interval_ms!r}")
            result = await work()
        finally:
            renewal_task.cancel()
            held.is_held = False
            _held_lock.reset(reset_token)
            await asyncio.shield(_release_lease(instance_id, handle, renewal_task))
        if failures:
            raise LockRenewalError(
                f"the lock of instance {instance_id!r} could not be renewed while a step ran: {failures[0]!r}"
            ) from failures[0]
        return result


async def _renew_periodically(instance_id: str, handle: DistributedLockHandle, failures: list[Exception]) -> None:
    task = asyncio.current_task()
    # A client library may swallow the cancellation that arrives during a request.
    while task and not task.cancelling():
        await asyncio.sleep(handle.renew_interval_ms / 1000)
        try:
            await handle.renew()
        except Exception as error:
            # The work continues, so renewal does too, in case the failure is transient.
            if not failures:
                failures.append(error)
                log.warning("the lock of instance %r could not be renewed: %r", instance_id, error)


async def _release_lease(instance_id: str, handle: DistributedLockHandle, renewal_task: asyncio.Task[None]) -> None:
    await asyncio.wait([renewal_task])
    try:
        await handle.release()
    except Exception:
        log.exception("the lock of instance %r could not be released", instance_id)
