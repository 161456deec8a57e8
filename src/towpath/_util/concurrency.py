"""Concurrency primitives that asyncio lacks: backoff, request batching, keyed locks and bridges to threads."""

import asyncio
import random
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from queue import SimpleQueue
from typing import Any

from towpath._util.errors import StoreError, TowpathError

_BATCH_SIZE = 1000
_LOOP_POLL_INTERVAL_S = 1.0
"""A closing loop discards its callbacks silently, so a blocked caller polls whether the loop has closed."""

jitter_enabled = ContextVar("towpath_jitter_enabled", default=True)
"""False in a simulation, where every delay has its full length."""


def compute_backoff_ms(attempt: int, first_ms: float, max_ms: float, *, factor: float = 2, jitter: bool) -> float:
    """Return the delay after attempt number `attempt`, counted from 1. Jitter shortens it by up to half."""
    growth = min(float(factor), 1000.0) ** min(attempt - 1, 100)  # The caps prevent a float overflow.
    delay_ms = min(first_ms * growth, max_ms)
    return delay_ms * random.uniform(0.5, 1) if jitter and jitter_enabled.get() else delay_ms


class BatchLoader[Key, Value]:
    """Combines concurrent requests into one database call."""

    def __init__(self, load_batch: Callable[[Sequence[Key]], Awaitable[Sequence[Value]]]) -> None:
        self._load_batch = load_batch
        self._pending: list[tuple[Key, asyncio.Future[Value]]] = []
        self._task: asyncio.Task[None] | None = None

    def load(self, key: Key) -> asyncio.Future[Value]:
        """Return a future that is resolved by a batch that starts after this call."""
        future: asyncio.Future[Value] = asyncio.get_running_loop().create_future()
        self._pending.append((key, future))
        self._task = self._task or asyncio.create_task(self._run_batches())
        return future

    async def _run_batches(self) -> None:
        try:
            while batch := self._pending[:_BATCH_SIZE]:
                del self._pending[:_BATCH_SIZE]
                try:
                    values = await self._load_batch([key for key, _ in batch])
                except Exception as error:
                    for _, future in batch:
                        if not future.done():
                            future.set_exception(error)
                else:
                    for (_, future), value in zip(batch, values, strict=True):
                        if not future.done():
                            future.set_result(value)
        finally:
            self._task = None


class KeyedLock:
    """A FIFO lock for each key. A key that is not locked uses no memory."""

    def __init__(self) -> None:
        self._waiters_by_key: dict[str, deque[asyncio.Future[None]] | None] = {}
        """Has an entry for each locked key. The queue is created when the first task has to wait."""

    def __len__(self) -> int:
        return len(self._waiters_by_key)

    def __contains__(self, key: str) -> bool:
        return key in self._waiters_by_key

    @asynccontextmanager
    async def __call__(self, key: str) -> AsyncIterator[None]:
        await self.acquire(key)
        try:
            yield
        finally:
            self.release(key)

    async def acquire(self, key: str) -> None:
        if key not in self._waiters_by_key:
            self._waiters_by_key[key] = None
            return
        queue = self._waiters_by_key[key] = self._waiters_by_key[key] or deque()
        queue.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release(key)  # The lock was granted just before the cancellation.
            raise

    def release(self, key: str) -> None:
        queue = self._waiters_by_key[key]
        while queue:
            if not (waiter := queue.popleft()).cancelled():
                waiter.set_result(None)
                return
        del self._waiters_by_key[key]


class DaemonThreadPool:
    """A thread pool with two differences from `ThreadPoolExecutor`.

    Its threads are daemons, so a handler that hangs cannot keep the process from exiting, and concurrent results wake
    the loop only once. Without `max_thread_count` it grows whenever every thread is busy, so the caller sets the bound.
    """

    def __init__(self, name: str, max_thread_count: int | None = None) -> None:
        self._name, self._max_thread_count = name, max_thread_count
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        self._results: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._delivery_scheduled = False
        self._thread_count = 0
        self._pending_count = 0

    def run[T](self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        future = self._loop.create_future()
        if self._pending_count >= self._thread_count and self._thread_count != self._max_thread_count:
            threading.Thread(target=self._run_calls, name=self._name, daemon=True).start()
            self._thread_count += 1
        self._pending_count += 1
        self._calls.put((future, function, args))
        return future

    def close(self) -> None:
        for _ in range(self._thread_count):
            self._calls.put(None)

    def _run_calls(self) -> None:
        while call := self._calls.get():
            future, function, args = call
            try:
                # A call that was cancelled while it was queued must not run.
                self._results.append((future, None if future.cancelled() else function(*args), None))
            except BaseException as error:
                self._results.append((future, None, error))
            del call, future, function, args
            if not self._delivery_scheduled:
                self._delivery_scheduled = True
                with suppress(RuntimeError):  # The loop has closed, so no task awaits the result.
                    self._loop.call_soon_threadsafe(self._deliver_results)

    def _deliver_results(self) -> None:
        self._delivery_scheduled = False
        while self._results:
            future, result, error = self._results.popleft()
            self._pending_count -= 1
            if future.cancelled():
                continue
            if error is None:
                future.set_result(result)
            elif isinstance(error, StopIteration | GeneratorExit):
                # Thrown into a coroutine, these end it instead of being raised at its `await`.
                wrapper = RuntimeError(f"a thread raised {type(error).__name__}")
                wrapper.__cause__ = error
                future.set_exception(wrapper)
            else:
                future.set_exception(error)


class BlockingPortal:
    """Runs coroutines from other threads. Unlike `run_coroutine_threadsafe`, it wakes the loop once per batch."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._calls: deque[tuple[Coroutine[Any, Any, Any], Context, list[asyncio.Task[Any]], threading.Lock]] = deque()
        self._scheduled = False

    def wait_for[T](self, call: Coroutine[Any, Any, T]) -> T:
        if self.loop.is_closed():
            call.close()
            raise StoreError("the app was closed before this call")
        if asyncio._get_running_loop() is self.loop:
            call.close()
            raise TowpathError("app.sync would block the event loop that runs the app: await the call instead")
        task: list[asyncio.Task[T]] = []
        (done := threading.Lock()).acquire()
        self._calls.append((call, copy_context(), task, done))
        if not self._scheduled:
            self._scheduled = True
            with suppress(RuntimeError):  # The loop has closed since the check above, which the check below reports.
                self.loop.call_soon_threadsafe(self._start_calls)
        while not done.acquire(timeout=_LOOP_POLL_INTERVAL_S) and not self.loop.is_closed():
            pass
        if not (task and task[0].done()) or task[0].cancelled():
            raise StoreError("the app was closed during this call")
        return task[0].result()

    def _start_calls(self) -> None:
        self._scheduled = False
        while self._calls:
            call, context, task, done = self._calls.popleft()
            task.append(self.loop.create_task(call, context=context))
            task[0].add_done_callback(lambda _, done=done: done.release())  # type: ignore[misc]


def start_portal(startup: Coroutine[Any, Any, None]) -> BlockingPortal:
    """Start an event loop in a new thread, and run `startup` on it."""
    portal = BlockingPortal(asyncio.new_event_loop())
    threading.Thread(target=_run_loop, args=(portal.loop,), name="towpath-sync", daemon=True).start()
    try:
        portal.wait_for(startup)
    except BaseException:
        portal.loop.call_soon_threadsafe(portal.loop.stop)
        raise
    return portal


def stop_portal(portal: BlockingPortal, shutdown: Coroutine[Any, Any, None]) -> None:
    try:
        portal.wait_for(shutdown)
    finally:
        portal.loop.call_soon_threadsafe(portal.loop.stop)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    # The runner cancels the calls that still wait when the loop is stopped.
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()
