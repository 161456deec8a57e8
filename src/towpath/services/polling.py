"""The lifecycle of background services.

A service is a poll function that does the work that is due and returns the delay, in seconds, until its next poll.
If a poll raises, the error is logged and the service polls again after `error_delay_s`, so a failure ends nothing.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from math import inf

from towpath._util.errors import StoreError
from towpath._util.logs import log

_CANCEL_TIMEOUT_S = 0.5


class PollingTask:
    """A service on the event loop. `action` completes the log message "cannot ...".

    With `drains`, a stopped service polls again until a poll returns a positive delay.
    """

    def __init__(
        self,
        name: str,
        action: str,
        poll: Callable[[], Awaitable[float]],
        *,
        error_delay_s: float = 1,
        drains: bool = False,
    ) -> None:
        self.name, self._action, self._poll = name, action, poll
        self._error_delay_s, self._drains = error_delay_s, drains
        self._loop = asyncio.get_running_loop()
        self._wakeup_event = asyncio.Event()
        self._next_poll_s = 0.0
        self._is_stopping = False
        self.task: asyncio.Task[None] | None = None
        """Set by `ServiceGroup.start`."""

    def schedule_poll(self, delay_s: float = 0) -> None:
        """Poll after `delay_s` at the latest. A poll that is in progress does not count."""
        if (due_s := self._loop.time() + delay_s) < self._next_poll_s:
            self._next_poll_s = due_s
            self._wakeup_event.set()

    def stop(self) -> None:
        """End the service without interrupting its current poll."""
        self._is_stopping = True
        self._wakeup_event.set()

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()

    async def join(self) -> None:
        if self.task:
            await asyncio.wait([self.task])

    async def run(self) -> None:
        while not self._is_stopping:
            self._next_poll_s = inf
            self.schedule_poll(await self._poll_once())
            while not self._is_stopping and self._loop.time() < self._next_poll_s:
                self._wakeup_event.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._next_poll_s):
                        await self._wakeup_event.wait()
        while self._drains and await self._poll_once() <= 0:
            pass

    async def _poll_once(self) -> float:
        try:
            return await self._poll()
        except Exception as error:
            _log_failure(self._action, error)
            return self._error_delay_s


class PollingThread(threading.Thread):
    """A service that must keep its schedule while a handler blocks the event loop. `finalize` runs after `stop`."""

    def __init__(
        self,
        name: str,
        action: str,
        poll: Callable[[], float],
        *,
        error_delay_s: float,
        finalize: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(name=name, daemon=True)
        self._action, self._poll, self._error_delay_s, self._finalize = action, poll, error_delay_s, finalize
        self._wakeup_event = threading.Event()
        self._is_stopping = False
        self._finished: Future[None] = Future()
        self._finished.set_running_or_notify_cancel()  # A cancelled `close` must not cancel this future.

    def schedule_poll(self) -> None:
        self._wakeup_event.set()

    def stop(self) -> None:
        self._is_stopping = True
        self._wakeup_event.set()

    async def close(self) -> None:
        """Wait without `join`, which would block the event loop for as long as the database does not respond."""
        self.stop()
        if self.is_alive():
            await asyncio.wrap_future(self._finished)

    def run(self) -> None:
        try:
            self._poll_until_stopped()
            self._finalize()
        finally:
            self._finished.set_result(None)

    def _poll_until_stopped(self) -> None:
        while not self._is_stopping:
            try:
                delay_s = self._poll()
            except Exception as error:
                _log_failure(self._action, error)
                delay_s = self._error_delay_s
            self._wakeup_event.wait(delay_s)
            self._wakeup_event.clear()


class ServiceGroup:
    """Owns the tasks of an app's services.

    A `TaskGroup` must be exited by the task that entered it, and cancels that task if a child fails. The group
    therefore has a supervisor task of its own, and any task can start a service or close the group.
    """

    def __init__(self) -> None:
        self._task_group = asyncio.TaskGroup()
        self._supervisor: asyncio.Task[None] | None = None

    def start(self, service: PollingTask) -> None:
        """Run `service` with the caller's context variables."""
        if self._supervisor is None:
            # The eager start enters the task group before this call continues.
            loop = asyncio.get_running_loop()
            self._supervisor = asyncio.Task(
                self._supervise(), loop=loop, name="towpath-services", context=Context(), eager_start=True
            )
        service.task = self._task_group.create_task(service.run(), name=service.name)

    async def close(self) -> None:
        """Cancel the services that still run."""
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor], timeout=_CANCEL_TIMEOUT_S)

    async def _supervise(self) -> None:
        try:
            async with self._task_group:
                await asyncio.Event().wait()
        except* Exception:
            log.exception("a background service was terminated")


def _log_failure(action: str, error: Exception) -> None:
    # An outage is expected and needs no traceback. Any other error is a defect.
    log.error("cannot %s, will retry: %s", action, error, exc_info=not isinstance(error, StoreError))
