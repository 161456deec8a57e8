"""Keeps the tasks and threads that handlers start from stopping the event loop or delaying process exit.

asyncio stops the loop when any task raises `SystemExit` or `KeyboardInterrupt`, and at exit it waits for every task
and for the threads of the default executor. While an app is open, two hooks on its loop change that for code that runs
in the context of a `HandlerIsolation`. All other code on the loop is unaffected.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine, Iterable
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any

from towpath._util.concurrency import DaemonThreadPool
from towpath._util.errors import reraise_if_signal

CLEANUP_TIMEOUT_S = 0.5
"""How long cancelled handlers, subscribers and notifiers can run after `shutdown_grace` has expired."""
EXIT_TIMEOUT_S = 2.0
"""How long after `shutdown_grace` an exiting process waits for a blocked event loop or for non-daemon threads."""

_TERMINATE_INTERVAL_S = 0.05
_DEFAULT_EXECUTOR_SIZE = min(32, (os.process_cpu_count() or 1) + 4)
"""The size of asyncio's default executor."""

_current_isolation: ContextVar[HandlerIsolation | None] = ContextVar("towpath_isolation", default=None)
running_executor_calls: ContextVar[set[asyncio.Future[None]] | None] = ContextVar("towpath_calls", default=None)
"""If set, it has a future for each call of the default executor that is running. Cancellation does not end one."""


class HandlerIsolation:
    def __init__(self, concurrency: int) -> None:
        self._loop = asyncio.get_running_loop()
        self.context: Context = copy_context()
        """Has the context variables of the code that opened the app. Handlers run in copies of it."""
        self.context.run(_current_isolation.set, self)
        self.executor = DaemonThreadPool("towpath-executor", max(_DEFAULT_EXECUTOR_SIZE, concurrency))
        """Has a thread for each job, since it replaces a default executor that the application may have enlarged."""
        self.tasks: set[asyncio.Task[Any]] = set()
        """The unfinished tasks that were created in `context`."""
        self._hooks: _LoopHooks | None = None
        self._terminate_timer: asyncio.TimerHandle | None = None

    def install(self) -> None:
        factory = self._loop.get_task_factory()
        self._hooks = factory if isinstance(factory, _LoopHooks) else _LoopHooks(self._loop)
        self._hooks.isolations.add(self)

    def create_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run application code in a copy of `context`."""
        return self.context.copy().run(self._loop.create_task, coroutine)

    def create_runner(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Like `create_task`, for a coroutine that handles every exception and that its owner tracks.

        It runs for every job. Unless the application has a task factory, it bypasses the loop's hooks and runs the
        task's first step before it returns.
        """
        if (hooks := self._hooks) and hooks.previous_factory is None and self._loop.get_task_factory() is hooks:
            return asyncio.Task(coroutine, loop=self._loop, context=self.context.copy(), eager_start=True)
        return self._loop.create_task(coroutine, context=self.context.copy())

    def add_task(self, task: asyncio.Task[Any]) -> None:
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def set_deadline(self, deadline_s: float) -> None:
        """From the loop time `deadline_s` on, terminate every task that still runs after it was cancelled."""
        self._terminate_timer = self._loop.call_at(deadline_s, self._terminate_periodically)

    async def wait_for_cleanup(self) -> None:
        if cancelled_tasks := self._get_cancelled_tasks():
            await asyncio.wait(cancelled_tasks, timeout=CLEANUP_TIMEOUT_S)

    def close(self) -> None:
        """Tasks that were not cancelled keep running: a handler can have started one for a shared connection pool."""
        if self._terminate_timer:
            self._terminate_timer.cancel()
        self._terminate_cancelled_tasks()
        self.executor.close()
        if hooks := self._hooks:
            hooks.isolations.discard(self)
            if not hooks.isolations:
                hooks.uninstall()

    def _get_cancelled_tasks(self) -> list[asyncio.Task[Any]]:
        return [
            task for task in self.tasks if task.cancelling() and not task.done() and task is not asyncio.current_task()
        ]

    def _terminate_periodically(self) -> None:
        self._terminate_cancelled_tasks()
        self.set_deadline(self._loop.time() + _TERMINATE_INTERVAL_S)

    def _terminate_cancelled_tasks(self) -> None:
        cancelled_tasks = self._get_cancelled_tasks()
        self.tasks.difference_update(cancelled_tasks)
        terminate_tasks(cancelled_tasks)


def terminate_tasks(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """A closed coroutine cannot be resumed, so each task fails at its next step, even if it suppresses cancellation."""
    for task in tasks:
        if not task.done():
            with contextlib.suppress(BaseException):
                task.get_context().run(task.get_coro().close)  # type: ignore[union-attr]
            task.cancel()
            task.add_done_callback(lambda terminated: terminated.cancelled() or terminated.exception())


class _LoopHooks:
    """The loop's task factory. It also wraps `run_in_executor`, because a loop does not expose its default executor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.isolations: set[HandlerIsolation] = set()
        self._loop = loop
        self.previous_factory: Any = loop.get_task_factory()
        self._previous_run_in_executor = loop.run_in_executor
        self._had_instance_attribute = "run_in_executor" in vars(loop)
        loop.set_task_factory(self)
        vars(loop)["run_in_executor"] = self._run_in_executor

    def __getattr__(self, name: str) -> Any:
        """AnyIO recognizes asyncio's eager task factory by its `__code__` and `__closure__`."""
        return getattr(self.previous_factory, name)

    def uninstall(self) -> None:
        """A hook that other code has wrapped since stays in its chain, and passes every call through."""
        if self._loop.get_task_factory() is self:
            self._loop.set_task_factory(self.previous_factory)
        if self._loop.run_in_executor == self._run_in_executor:
            del vars(self._loop)["run_in_executor"]
            if self._had_instance_attribute:
                vars(self._loop)["run_in_executor"] = self._previous_run_in_executor

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
        isolation = _current_isolation.get()
        is_isolated = _inherits_isolation(options.get("context")) and asyncio.iscoroutine(coroutine)
        if isolation not in self.isolations or not is_isolated:
            return self._create_task(coroutine, options)
        task = self._create_task(_convert_exit_exceptions(coroutine), options)
        # If the task is cancelled before its first step, nothing awaits `coroutine`.
        task.add_done_callback(lambda _: _close_unstarted(coroutine))
        isolation.add_task(task)
        return task

    def _create_task(self, coroutine: Any, options: dict[str, Any]) -> asyncio.Task[Any]:
        if self.previous_factory is None:
            return asyncio.Task(coroutine, loop=self._loop, **options)
        task: asyncio.Task[Any] = self.previous_factory(self._loop, coroutine, **options)
        return task

    def _run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        """The parameters have the names of asyncio's, for callers that pass keywords."""
        isolation = _current_isolation.get()
        if executor is None and isolation in self.isolations:
            if (calls := running_executor_calls.get()) is not None:
                func = partial(self._call_tracked, calls, self._loop.create_future(), func)
            return isolation.executor.run(copy_context().run, func, *args)
        return self._previous_run_in_executor(executor, func, *args)

    def _call_tracked(
        self, calls: set[asyncio.Future[None]], ended: asyncio.Future[None], function: Callable[..., Any], *args: Any
    ) -> Any:
        calls.add(ended)
        try:
            return function(*args)
        finally:
            calls.remove(ended)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(ended.set_result, None)


def _inherits_isolation(context: Context | None) -> bool:
    """False for a task that a handler's call creates with a context of its own, such as the writer task."""
    return context is None or context.get(_current_isolation) is not None


def _close_unstarted(coroutine: Any) -> None:
    if not getattr(coroutine, "cr_suspended", True):
        coroutine.close()


async def _convert_exit_exceptions(coroutine: Coroutine[Any, Any, Any]) -> Any:
    task = asyncio.current_task()
    try:
        return await coroutine
    except (KeyboardInterrupt, SystemExit, GeneratorExit) as error:
        reraise_if_signal(error)
        if isinstance(error, GeneratorExit) and not _is_current_task(task):
            raise
        raise RuntimeError(f"a task raised {type(error).__name__}") from error


def _is_current_task(task: asyncio.Task[Any] | None) -> bool:
    """False while the coroutine of `task` is being closed from outside, by shutdown or by the garbage collector."""
    return task is not None and asyncio.current_task(task.get_loop()) is task
