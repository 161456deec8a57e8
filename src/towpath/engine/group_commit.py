"""Group commit: requests queue up while one batch is being committed, and then form the next batch."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import copy_context

from towpath._util.errors import NotFound, StoreError
from towpath._util.logs import log
from towpath.core.changes import Changes
from towpath.core.plan import MissingCapability
from towpath.core.triggers import Trigger
from towpath.engine.requests import Request
from towpath.storage.writes import CommitCondition

_MAX_BATCH_SIZE = 2048
_MAX_QUEUED_CALLS = 8192
_MAX_FOLLOW_UP_S = 2


class _Call(Request, kw_only=True):
    """A request whose caller awaits the outcome."""

    future: asyncio.Future[None]

    def finish(self, error: Exception | None, changes: Changes | None) -> None:
        if self.future.done():
            return
        if error or changes is None:
            self.future.set_exception(error or StoreError("the request was dropped"))
        else:
            self.future.set_result(None)


class _Wakeup(Request, kw_only=True):
    done: asyncio.Future[None]

    def finish(self, error: Exception | None, changes: Changes | None) -> None:
        if error and not isinstance(error, NotFound | MissingCapability):
            log.error("cannot wake instance %r, will try again: %s", self.instance_id, error)
        if not self.done.done():
            self.done.set_result(None)


class GroupCommit:
    def __init__(
        self, process: Callable[[Sequence[Request]], Awaitable[list[Request]]], now_ms: Callable[[], int]
    ) -> None:
        self._process = process
        self._now_ms = now_ms
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Request] = deque()
        self._queue_slots = asyncio.Semaphore(_MAX_QUEUED_CALLS)
        self._context = copy_context()
        """A batch serves many callers, so it must not run with the context variables of the first."""
        self._is_flush_requested = False
        self._closed_at_s: float | None = None
        self._follow_up_s: float = _MAX_FOLLOW_UP_S
        self._writer_task: asyncio.Task[None] | None = None
        self._batch_ended = asyncio.Event()
        self.forward_call: Callable[[Request, MissingCapability], Awaitable[None]] | None = None
        """Forwards a call to a process that has the capabilities that this one lacks."""

    @property
    def is_busy(self) -> bool:
        return self._writer_task is not None

    async def call(
        self,
        instance_id: str,
        trigger: Trigger,
        condition: CommitCondition | None = None,
        at_ms: int | None = None,
        transition_count: int = 0,
    ) -> None:
        """Return once the step is committed, or raise its rejection. If the queue is full, wait for a slot first."""
        async with self._queue_slots:
            future = self._loop.create_future()
            call = _Call(instance_id, trigger, at_ms or self._now_ms(), condition, transition_count, future=future)
            self.submit(call)
            try:
                return await call.future
            except MissingCapability as missing:
                if self.forward_call is None:
                    raise
                error = missing
        return await self.forward_call(call, error)

    async def wake(self, instance_ids: Collection[str]) -> None:
        """Apply the stored commands and due timers of each instance. Those that fail stay stored for a retry."""
        wakeups = [_Wakeup(id, None, self._now_ms(), done=self._loop.create_future()) for id in instance_ids]
        for wakeup in wakeups:
            self.submit(wakeup)
        for wakeup in wakeups:
            await wakeup.done

    def schedule_wakeup(self, instance_id: str) -> None:
        """Queue a follow-up step from within a batch. After `close`, this still works for `_follow_up_s`."""
        if self._closed_at_s is None or time.monotonic() < self._closed_at_s + self._follow_up_s:
            self._queue.append(Request(instance_id, None, self._now_ms()))

    def submit(self, request: Request) -> None:
        """Queue `request` without back pressure. The caller must bound the number of its requests."""
        if self._closed_at_s is not None:
            request.finish(StoreError("the app is closed"), None)
            return
        self._queue.append(request)
        if self._writer_task is None:
            self.request_flush()

    def request_flush(self) -> None:
        """Run a batch even if no request is queued, to commit the job participant's writes and claim."""
        self._is_flush_requested = True
        if self._writer_task is None and self._closed_at_s is None:
            # With an eager task factory, `create_task` would run a batch before `_writer_task` is assigned.
            self._writer_task = asyncio.Task(self._write(), loop=self._loop, context=self._context.copy())

    async def drain(self) -> None:
        while self._writer_task:
            await asyncio.shield(self._writer_task)

    async def wait_for_batch(self) -> None:
        """Wait for the current batch. Unlike `drain`, this returns even if the queue never becomes empty."""
        if self._writer_task:
            self.request_flush()
            self._batch_ended.clear()
            await self._batch_ended.wait()

    async def close(self, timeout_s: float = _MAX_FOLLOW_UP_S) -> None:
        """Reject new requests, finish those that are queued, and run their follow-up steps for at most `timeout_s`."""
        self._follow_up_s = min(timeout_s, _MAX_FOLLOW_UP_S)
        self._closed_at_s = time.monotonic()
        await self.drain()

    async def _write(self) -> None:
        queue = self._queue
        try:
            while queue or self._is_flush_requested:
                self._is_flush_requested = False
                if len(queue) <= _MAX_BATCH_SIZE:
                    batch = list(queue)
                    queue.clear()
                else:
                    batch = [queue.popleft() for _ in range(_MAX_BATCH_SIZE)]
                queue.extendleft(reversed(await self._process(batch)))
                self._batch_ended.set()
                # Yield once to the handlers and callers that this commit resumed, so that they can join the next.
                await asyncio.sleep(0)
        finally:
            self._writer_task = None
