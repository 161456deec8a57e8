"""Calls an app's notifiers and error handler, in commit order, without delaying the next commit."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from towpath._util.logs import log
from towpath.core.changes import Changes
from towpath.core.faults import Fault
from towpath.engine.notifications import (
    EngineErrorHandler,
    EngineNotifier,
    Notification,
    build_notifications,
    call_best_effort,
)

_MAX_QUEUE_SIZE = 100_000
"""In commits. Blocking the writer instead would deadlock a notifier that calls the app."""
_MAX_BLOCKING_S = 0.01
"""How long plain notifiers run before the event loop runs again, which shutdown needs to enforce its deadline."""


class NotificationDispatcher:
    def __init__(
        self,
        notifiers: Sequence[EngineNotifier],
        error_handler: EngineErrorHandler | None,
        create_task: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self._notifiers, self._error_handler, self._create_task = notifiers, error_handler, create_task
        self._queue: deque[list[Notification]] = deque()
        self.task: asyncio.Task[None] | None = None

    def notify_commit(self, changes: Changes) -> None:
        calls: list[Notification] = []
        for fault in changes.faults:
            if isinstance(fault.error, Fault) and fault.error.code == "INVALID_LABEL":
                log.warning("instance %r continues without a label: %s", fault.instance_id, fault.error)
            else:
                log.warning("incident in instance %r at node %r: %s", fault.instance_id, fault.node_id, fault.error)
            if self._error_handler:
                calls.append((self._error_handler.on_fault, fault))
        for notifier in self._notifiers:
            calls += build_notifications(notifier, changes)
        if not calls:
            return
        if len(self._queue) >= _MAX_QUEUE_SIZE:
            log.error(
                "notification queue is full (max_size=%d); dropped notifications for instance_id=%r, version=%d",
                _MAX_QUEUE_SIZE,
                changes.instance.id,
                changes.instance.version,
            )
            return
        self._queue.append(calls)
        if self.task is None or self.task.done():  # An eager task can end before it is assigned.
            self.task = self._create_task(self._dispatch_queue())

    async def close(self, grace_s: float) -> None:
        if task := self.task:
            await asyncio.wait([task], timeout=grace_s)
            if task.cancel():
                log.error("shutdown_grace has expired; dropped the notifications of %d commits", len(self._queue) + 1)
                self._queue.clear()  # A notifier can suppress the cancellation.

    async def _dispatch_queue(self) -> None:
        try:
            yield_at_s = time.monotonic() + _MAX_BLOCKING_S
            while self._queue:
                for notification in self._queue.popleft():
                    await call_best_effort([notification])
                    if time.monotonic() > yield_at_s:
                        await asyncio.sleep(0)
                        yield_at_s = time.monotonic() + _MAX_BLOCKING_S
        finally:
            self.task = None
