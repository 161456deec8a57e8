"""The implementation of `app.sync`: typed blocking methods, and the bridge that runs them on an event loop."""

import asyncio
import atexit
import functools
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, cast

from towpath._util.concurrency import BlockingPortal, start_portal, stop_portal
from towpath._util.errors import InvalidValue
from towpath._util.logs import log
from towpath.app.jobs import RemoteJobs
from towpath.app.lifecycle import SessionManager
from towpath.app.outbox import AppOutbox
from towpath.app.overview import Overview
from towpath.app.run import Run
from towpath.app.transactions import DeferredInsert, TransactionReader
from towpath.services.jobs.isolation import EXIT_TIMEOUT_S
from towpath.services.messaging.router import SendOutcome, Sent
from towpath.storage.external_transaction import ExternalTransaction


class Blocking[T]:
    """The base of a class whose methods are the blocking forms of the coroutine methods of `target`.

    Args:
        target: The object with the coroutine methods.
        call: Takes a bound method of `target` and its arguments, and blocks until it has the result.
    """

    def __init__(self, target: T, call: Callable[..., object]) -> None:
        self._target, self._call = target, call


def make_blocking[T, **P, R](
    method: Callable[Concatenate[T, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Blocking[T], P], R]:
    """Create a method for a `Blocking` subclass, with the signature and docstring of `method`."""

    @functools.wraps(method)
    def call(self: Blocking[T], /, *args: P.args, **kwargs: P.kwargs) -> R:
        # The lookup by name respects a subclass or a mock that overrides the method.
        return cast("R", self._call(getattr(self._target, method.__name__), *args, **kwargs))

    return call


def make_blocking_run[T, **P](
    method: Callable[Concatenate[T, P], Run | Coroutine[Any, Any, Run]],
) -> Callable[Concatenate[Blocking[T], P], SyncRun]:
    """Like `make_blocking`, for a method that returns a `Run`."""

    @functools.wraps(method)
    def call(self: Blocking[T], /, *args: P.args, **kwargs: P.kwargs) -> SyncRun:
        return SyncRun(cast("Run", self._call(getattr(self._target, method.__name__), *args, **kwargs)), self._call)

    return call


class SyncRun(Blocking[Run]):
    """The blocking form of `Run`."""

    def __init__(self, run: Run, call: Callable[..., object]) -> None:
        super().__init__(run, call)
        self.id, self.created, self.queued = run.id, run.created, run.queued

    def __repr__(self) -> str:
        return f"SyncRun({self.id!r})"

    instance = make_blocking(Run.instance)
    definition = make_blocking(Run.definition)
    result = make_blocking(Run.result)
    history = make_blocking(Run.history)
    history_page = make_blocking(Run.history_page)
    tokens = make_blocking(Run.tokens)
    jobs = make_blocking(Run.jobs)
    cancel = make_blocking(Run.cancel)
    retry = make_blocking(Run.retry)
    set_variables = make_blocking(Run.set_variables)
    set_labels = make_blocking(Run.set_labels)
    submit = make_blocking(Run.submit)
    children = make_blocking(Run.children)
    send = make_blocking(Run.send)
    act = make_blocking(Run.act)
    erase = make_blocking(Run.erase)
    trigger = make_blocking(Run.trigger)


class SyncOutbox(Blocking[AppOutbox]):
    """The blocking form of `app.outbox`."""

    def __init__(self, outbox: AppOutbox, call: Callable[..., object]) -> None:
        super().__init__(outbox, call)
        self.post_to, self.on = outbox.post_to, outbox.on

    signer = make_blocking(AppOutbox.signer)
    secrets = make_blocking(AppOutbox.secrets)
    events = make_blocking(AppOutbox.events)
    resend = make_blocking(AppOutbox.resend)
    discard = make_blocking(AppOutbox.discard)
    receivers = make_blocking(AppOutbox.receivers)
    forget = make_blocking(AppOutbox.forget)


class SyncJobs(Blocking[RemoteJobs]):
    """The blocking form of `app.jobs`."""

    lease = make_blocking(RemoteJobs.lease)
    renew = make_blocking(RemoteJobs.renew)
    complete = make_blocking(RemoteJobs.complete)
    fail = make_blocking(RemoteJobs.fail)
    release = make_blocking(RemoteJobs.release)
    escalate = make_blocking(RemoteJobs.escalate)


class SyncOverview(Blocking[Overview]):
    """The blocking form of `app.overview`."""

    definitions = make_blocking(Overview.definitions)
    tokens_at = make_blocking(Overview.tokens_at)
    incident_groups = make_blocking(Overview.incident_groups)
    incidents = make_blocking(Overview.incidents)
    retry_incident = make_blocking(Overview.retry_incident)
    retry_group = make_blocking(Overview.retry_group)
    lags = make_blocking(Overview.lags)
    recent_history = make_blocking(Overview.recent_history)


class BlockingBridge:
    """Runs calls on the event loop of the open session. If there is none, it opens one on a background thread."""

    def __init__(self, sessions: SessionManager) -> None:
        self._sessions = sessions
        self._lock = threading.RLock()
        self._portal: BlockingPortal | None = None
        self._reader: tuple[BlockingPortal, TransactionReader] | None = None
        self._inherited_resources: list[object] = []
        self._has_process_hooks = False

    @property
    def owns_session(self) -> bool:
        return self._portal is not None

    def call(self, method: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
        if kwargs.get("transaction") is not None and not self._sessions.find_simulation():
            return self._call_in_transaction(functools.partial(method, *args), **kwargs)
        result = method(*args, **kwargs)
        if not asyncio.iscoroutine(result):
            return result
        try:
            session = self._sessions.find_process_session()
            portal = session.portal if session else self._open_session()
        except BaseException:
            result.close()
            raise
        return portal.wait_for(result)

    def open(self, work: bool) -> None:
        async def start_work_if_requested() -> None:
            if work:
                self._sessions.get_session().start_work()

        self.call(start_work_if_requested)

    def close(self) -> None:
        if self._sessions.find_simulation():
            return
        with self._lock:
            try:
                if self._portal:
                    stop_portal(self._portal, self._sessions.close())
            finally:
                open_reader, self._portal, self._reader = self._reader, None, None
                if open_reader:
                    portal, reader = open_reader
                    stop_portal(portal, reader.database.close())

    def _call_in_transaction(self, method: Callable[..., Any], /, transaction: object, **kwargs: object) -> object:
        """Validate the call on an event loop, then insert its row on this thread, which owns the connection."""
        connection = ExternalTransaction(transaction, self._sessions.settings.url)
        if connection.is_async:
            raise InvalidValue("app.sync cannot use an async connection: await the call on the app instead")
        # Opening the app can write, and on SQLite the caller may hold the only write lock, so open only a reader.
        session = self._sessions.find_process_session()
        portal, reader = (session.portal, None) if session else self._open_reader()
        deferred = DeferredInsert(reader)
        result = portal.wait_for(method(transaction=deferred, **kwargs))
        # Only a message can be rejected here, because an earlier message of this transaction has its ID.
        if deferred.row and not connection.insert_blocking(deferred.row):
            return Sent(SendOutcome.CONFLICT)
        return result

    def _open_session(self) -> BlockingPortal:
        with self._lock:
            if self._portal is None:
                self._register_process_hooks()
                self._portal = start_portal(self._sessions.open(work=False))
            return self._portal

    def _open_reader(self) -> tuple[BlockingPortal, TransactionReader]:
        with self._lock:
            if self._reader is None:
                self._register_process_hooks()
                reader = TransactionReader(self._sessions.settings)
                self._reader = start_portal(reader.open()), reader
            return self._reader

    def _register_process_hooks(self) -> None:
        if not self._has_process_hooks:
            self._has_process_hooks = True
            atexit.register(_create_weak_callback(self._close_at_exit))
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=_create_weak_callback(self._reset_after_fork))

    def _close_at_exit(self) -> None:
        """Close with a timeout, because a handler that blocks the event loop would keep the process from exiting."""
        thread = threading.Thread(target=self.close, name="towpath-close", daemon=True)
        thread.start()
        thread.join(self._sessions.settings.shutdown_grace_s + EXIT_TIMEOUT_S)
        if thread.is_alive():
            log.error("exiting before the app has closed: shutdown_grace has expired; its jobs wait for their lease")

    def _reset_after_fork(self) -> None:
        # The parent's threads do not exist here. Its connections stay referenced, since closing them would affect it.
        self._inherited_resources += [self._sessions.session, self._reader]
        self._lock = threading.RLock()
        self._portal = self._reader = self._sessions.session = None


def _create_weak_callback(method: Callable[[], None]) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)

    def callback() -> None:
        if live_method := reference():
            live_method()

    return callback
