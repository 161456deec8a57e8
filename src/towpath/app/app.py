"""`App`, the entry point of the library, and `app.sync`, its blocking form."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from towpath._util.errors import InvalidValue, NotFound
from towpath._util.labels import LabelValue
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath._util.logs import log
from towpath._util.text import check_actor_name, check_name
from towpath._util.time import to_milliseconds
from towpath._util.values import to_json_value
from towpath.app.blocking import (
    Blocking,
    BlockingBridge,
    SyncJobs,
    SyncOutbox,
    SyncOverview,
    make_blocking,
    make_blocking_run,
)
from towpath.app.inbox import InboxItem, read_inbox
from towpath.app.jobs import RemoteJobs, parse_lease_ms
from towpath.app.lifecycle import AppSimulation, SessionManager
from towpath.app.outbox import AppOutbox
from towpath.app.overview import Overview
from towpath.app.run import Run
from towpath.app.session import Session, Settings
from towpath.core.faults import FaultPolicy, StaleTrigger
from towpath.core.handlers import InMemoryNodeHandlerRegistry, NodeHandler
from towpath.core.plan import Effect, ExecutionConfig, Plan
from towpath.core.tokens import NewTokenPerIterationStrategy, TokenStrategy
from towpath.core.triggers import AlreadyStarted, Trigger
from towpath.engine.notifications import EngineErrorHandler, EngineNotifier
from towpath.engine.requests import create_instance_id, create_start_trigger, to_start_variables
from towpath.expressions.jsonlogic import ConditionEvaluator, JsonLogicEvaluator
from towpath.formats.documents import split_bpmn_path
from towpath.formats.drafts import DefinitionSource
from towpath.formats.loading import validate_workflow_definition
from towpath.inputs.errors import InvalidInput
from towpath.model.definition import WorkflowDefinition
from towpath.model.diagnostics import InvalidDefinition
from towpath.nodes.activities.wait import ExpireExternal, ResumeExternal, parse_wait_token
from towpath.nodes.registration import register_advanced_handlers, register_generic_handlers
from towpath.services.jobs.handlers import Duration, Retry, Task
from towpath.services.messaging.router import SendOutcome, Sent
from towpath.services.outbox.signing import INBOUND_SECRET_VARIABLE, OutboxSigner, check_signer
from towpath.services.retention import PruneReport, Retention, prune
from towpath.services.tracing import Tracing
from towpath.storage import listings
from towpath.storage.definitions import Deployment
from towpath.storage.message_ids import MessageIdentity, build_identity
from towpath.storage.pending_messages import QueuedStart, Signal, check_message_id, create_message
from towpath.storage.rows import CachedInstance
from towpath.storage.search import scan
from towpath.storage.search.filters import InstanceFilter, parse_filter
from towpath.storage.sqlite.files import write_backup
from towpath.storage.urls import resolve_url
from towpath.validation.handlers import check_handlers

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


class App:
    """Deploys definitions, starts instances, and runs their handlers and timers.

    The constructor does no I/O. `async with app` opens the database, and runs jobs and timers until the block ends.
    A duration is ISO 8601 text, a `timedelta` or a number of seconds.

    Args:
        url: A SQLite path, `memory://` or a PostgreSQL URL. By default `$TOWPATH_DB`, else `towpath.db`.
        concurrency: The maximum number of jobs that this process runs at once.
        lease: How long the jobs of a process that has stopped responding stay assigned to it.
        work: Whether `async with app` runs jobs and timers.
        shutdown_grace: How long closing waits for running handlers.
        max_catch_up_fires: How many missed occurrences of a cyclic timer fire after downtime. None means all.
        notifiers: Objects that are notified after each commit.
        error_handler: Receives the fault behind each incident, after the commit.
        token_strategy: Decides whether each loop iteration gets a new token.
        condition_evaluator: Evaluates conditions instead of JSONLogic.
        outbox_signer: Signs outgoing webhooks.
        inbound_signer: Verifies incoming webhooks.
        retention: How long finished instances are kept. None keeps them indefinitely.
        limits: The size limits of definitions and values.
        tracer_provider: The OpenTelemetry provider to use instead of the global one.

    Attributes:
        sync: The same methods, blocking.

    Raises:
        InvalidValue: An argument is out of range or malformed.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        concurrency: int = 256,
        lease: Duration = "PT30S",
        work: bool = True,
        shutdown_grace: Duration = "PT30S",
        max_catch_up_fires: int | None = 1,
        notifiers: Iterable[EngineNotifier] = (),
        error_handler: EngineErrorHandler | None = None,
        token_strategy: TokenStrategy | None = None,
        condition_evaluator: ConditionEvaluator | None = None,
        outbox_signer: OutboxSigner | None = None,
        inbound_signer: OutboxSigner | None = None,
        retention: Retention | Duration | None = None,
        limits: Limits = DEFAULT_LIMITS,
        tracer_provider: TracerProvider | None = None,
    ) -> None:
        if concurrency < 1:
            raise InvalidValue(f"concurrency must be at least 1, not {concurrency}; work=False runs no jobs")
        self.work = work
        self.node_handlers = InMemoryNodeHandlerRegistry()
        register_generic_handlers(self.node_handlers)
        register_advanced_handlers(self.node_handlers)
        self._effects: dict[str, Effect] = {}
        execution_config = ExecutionConfig(
            handlers=self.node_handlers,
            policy=FaultPolicy.INCIDENT,
            effects=self._effects,
            evaluator=condition_evaluator or JsonLogicEvaluator(),
            strategy=token_strategy or NewTokenPerIterationStrategy(),
            limits=limits,
            max_catch_up_fires=max_catch_up_fires,
        )
        settings = Settings(
            url=resolve_url(url),
            execution_config=execution_config,
            concurrency=concurrency,
            notifiers=tuple(notifiers),
            error_handler=error_handler,
            signer=check_signer(outbox_signer, "outbox_signer") or OutboxSigner.from_environment(),
            inbound_signer=check_signer(inbound_signer, "inbound_signer")
            or OutboxSigner.from_environment(INBOUND_SECRET_VARIABLE),
            retention=retention if isinstance(retention, Retention | None) else Retention(retention),
            tracing=Tracing(tracer_provider),
            lease_ms=parse_lease_ms(lease),
            shutdown_grace_s=to_milliseconds(shutdown_grace) / 1000,
        )
        self._sessions = SessionManager(settings)
        self._bridge = BlockingBridge(self._sessions)
        self.outbox = AppOutbox(self._sessions.get_session, self._sessions.add_receiver)
        self.on = self.outbox.on
        self.jobs = RemoteJobs(self._sessions.get_session)
        self.overview = Overview(self._sessions.get_session)
        self.sync = SyncApp(self, self._bridge)

    # Lifecycle

    @property
    def settings(self) -> Settings:
        """The configuration and the registered handlers."""
        return self._sessions.settings

    @property
    def opened(self) -> Session | None:
        """The open session, or None if the app is closed."""
        return self._sessions.find_session()

    def session(self) -> Session:
        """Return the open session. Raises `TowpathError` unless the app is open on the running event loop."""
        return self._sessions.get_session()

    async def __aenter__(self) -> Self:
        if self._bridge.owns_session:
            await asyncio.to_thread(self._bridge.close)
        await self.open(work=self.work)
        return self

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.close()

    async def open(self, *, work: bool) -> None:
        """Connect to the database and migrate it. With `work`, also run jobs and timers.

        Raises:
            StoreError: The database cannot be opened.
            TowpathError: The app is already open.
        """
        await self._sessions.open(work)

    async def close(self) -> None:
        """Wait up to `shutdown_grace` for running handlers, then disconnect. Closing a closed app does nothing."""
        await self._sessions.close()

    # Registration

    @overload
    def task[F: Callable[..., object]](self, task_type: F, /) -> F: ...
    @overload
    def task[F: Callable[..., object]](
        self,
        task_type: str | None = None,
        /,
        *,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        concurrency: int | None = None,
    ) -> Callable[[F], F]: ...
    def task(
        self,
        task_type: str | Callable[..., object] | None = None,
        /,
        *,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        concurrency: int | None = None,
    ) -> Callable[..., object]:
        """Register the decorated function as the handler of a task type. A plain `def` runs in a thread.

        Args:
            task_type: By default, the function's name.
            retry: The retry policy for failed attempts.
            timeout: The time limit of one attempt.
            concurrency: The maximum number of jobs of this type that run at once, over all workers.

        Raises:
            InvalidValue: The task type is already registered.
        """

        def register(name: str, function: Callable[..., object]) -> None:
            task = Task(name, function, retry or Retry(), timeout, concurrency, self.settings.tracing)
            _add_unique(self.settings.tasks, "task type", name, task)

        return _apply_decorator(task_type, register, "task_type")

    @overload
    def effect[F: Callable[..., object]](self, name: F, /) -> F: ...
    @overload
    def effect[F: Callable[..., object]](self, name: str | None = None, /) -> Callable[[F], F]: ...
    def effect(self, name: str | Callable[..., object] | None = None, /) -> Callable[..., object]:
        """Register the decorated function as an effect: a pure function from the context to a dict of updates.

        Args:
            name: The name that nodes list in `effects`. By default, the function's name.

        Raises:
            InvalidValue: The name is already registered.
        """

        def register(name: str, function: Callable[..., Any]) -> None:
            _add_unique(self._effects, "effect", name, function)

        return _apply_decorator(name, register, "effect_name")

    def node_type[H: NodeHandler](self, handler: type[H]) -> type[H]:
        """Register the decorated `NodeHandler` class as a custom node type, and return the class."""
        self.node_handlers.register(handler())
        return handler

    # Definitions

    async def deploy(self, definition: DefinitionSource, *, activate: bool = False, pin: bool = True) -> Deployment:
        """Validate and store a definition, and return its deployment. The warnings of a BPMN import are logged.

        Args:
            definition: A path, a mapping or a definition object.
            activate: Make this version current even if it was deployed before. New content always becomes current.
            pin: Make this process start this version, whichever version other processes deploy.

        Raises:
            InvalidDefinition: Validation found errors.
        """
        config = self.settings.execution_config
        validation = validate_workflow_definition(
            definition,
            node_types=self.node_handlers,
            limits=config.limits,
            has_custom_evaluator=config.has_custom_evaluator,
        )
        if validation.result is None:
            raise InvalidDefinition(validation.errors)
        handler_errors, handler_warnings = check_handlers([validation.result], self.settings.tasks)
        if handler_errors:
            raise InvalidDefinition(handler_errors)
        # An app without any handler only deploys or starts instances, and leaves all tasks to other processes.
        for warning in handler_warnings if self.settings.tasks else ():
            log.warning("%s: %s", validation.result.id, warning.message)
        if isinstance(definition, str | os.PathLike) and split_bpmn_path(definition):
            for warning in validation.warnings:
                log.warning("%s: %s", os.fspath(definition), warning.message)
        return await self.session().catalog.deploy(validation.result, activate, pin)

    async def deployments(self) -> list[Deployment]:
        """Return every stored version of every definition."""
        return await self.session().catalog.list_deployments()

    async def definition(self, definition_id: str, version: str | None = None) -> WorkflowDefinition:
        """Return a deployed definition, by default in the version that `start` uses.

        Raises:
            NotFound: The definition or the version is not deployed.
        """
        catalog = self.session().catalog
        check_name(definition_id, "a definition id")
        version = check_name(version, "a version") if version else await catalog.get_current_version(definition_id)
        return (await catalog.load_plan(definition_id, version)).definition

    # Instances

    async def start(
        self,
        definition_id: str,
        context: Any = None,
        *,
        id: str | None = None,
        at: str | None = None,
        requester: str | None = None,
        beneficiary: str | None = None,
        labels: Mapping[str, LabelValue | None] | None = None,
        transaction: object = None,
    ) -> Run:
        """Start an instance, and return its handle once the instance is on disk.

        Args:
            definition_id: The ID of a deployed definition.
            context: The initial variables.
            id: The instance ID. Repeating a call with the same `id` and input returns the same run.
            at: The ID of the START node, if the definition has several.
            requester: The user who requests the instance.
            beneficiary: The user for whom it is requested.
            labels: Names and values by which `instances` finds it. They are part of the input of a repeated call.
            transaction: Your own database connection. The run is then `queued`, and starts only if you commit.

        Raises:
            AlreadyStarted: An instance with this `id` has a different input.
            InvalidInput: `context` does not match the definition's input.
            NotFound: The definition is not deployed.
        """
        with self.settings.tracing.trace_call("start", check_name(definition_id, "a definition id")) as annotate:
            queue = None if transaction is None else self._sessions.create_queue(transaction)
            store = queue or self.session()
            version = await store.catalog.get_current_version(definition_id)
            plan = await store.catalog.load_plan(definition_id, version)
            variables, now_ms = to_start_variables(plan, context), store.database.now_ms()
            simulation = self._sessions.find_simulation() or self.settings.simulation
            create_id = simulation.create_instance_id if simulation else create_instance_id
            id = create_id(now_ms) if id is None else check_name(id, "an instance id")
            annotate({"towpath.instance.id": id, "towpath.definition.id": definition_id})
            runs_model = not (plan.input and plan.input.is_model_instance(context))
            arguments = variables, now_ms, at, check_actor_name(requester), check_actor_name(beneficiary), labels
            try:
                start = create_start_trigger(plan, version, *arguments, runs_model=runs_model)
                if queue:
                    await queue.put(QueuedStart(id, start))
                    return Run(self.session, id, queued_input_digest=start.origin.input_digest)
                await self.session().writer.call(id, start)
            except (AlreadyStarted, InvalidInput) as error:
                is_repeated = isinstance(error, AlreadyStarted) and error.same_input
                if not is_repeated and (queue or not await self._is_repeated_start(id, plan, *arguments)):
                    raise
                return Run(self.session, id)
            return Run(self.session, id, created=True)

    async def _is_repeated_start(self, id: str, plan: Plan, *arguments: Any) -> bool:
        """Compare under the version that `id` started with, because the declared input may have changed since."""
        session = self.session()
        stored = (await session.instance_store.read([id])).get(id)
        if not isinstance(stored, CachedInstance) or stored.instance.origin.definition_id != plan.definition.id:
            return False
        origin = stored.instance.origin
        original_plan = await session.catalog.load_plan(origin.definition_id, origin.definition_version)
        try:
            start = create_start_trigger(original_plan, origin.definition_version, *arguments, runs_model=False)
        except InvalidValue:
            return False
        return start.origin.input_digest == origin.input_digest

    def run(self, id: str) -> Run:
        """Return the handle of the instance `id`, without checking that the instance exists."""
        return Run(self.session, check_name(id, "an instance id"))

    async def instances(
        self, *, limit: int = 100, cursor: str | None = None, **filters: Unpack[InstanceFilter]
    ) -> listings.Page[listings.InstanceSummary]:
        """Return a page of the instances that match all `filters`, newest first.

        Args:
            limit: The page size.
            cursor: The `next_cursor` of the previous page.
            **filters: The keys of `InstanceFilter`, such as `state="WAITING"` or `labels={"customer": "X"}`.

        Raises:
            InvalidValue: The value of a filter, `limit` or `cursor` is invalid.
        """
        return await scan.find_instances(self.session().database, parse_filter(filters), limit, cursor)

    async def count_instances(self, **filters: Unpack[InstanceFilter]) -> int:
        """Return the number of instances that `instances` lists for the same `filters`.

        Raises:
            InvalidValue: The value of a filter is invalid.
        """
        return await scan.count_instances(self.session().database, parse_filter(filters))

    async def unclaimed_jobs(self) -> list[listings.UnclaimedJobs]:
        """Return, for each task type, the number of ready jobs that no worker has claimed."""
        return await self.session().database.read(listings.list_unclaimed_jobs())

    # Messages, signals, user tasks and external waits

    async def send(
        self,
        name: str,
        *,
        key: str | int | None = None,
        payload: Any = None,
        id: str | None = None,
        ttl: Duration | None = None,
        transaction: object = None,
    ) -> Sent:
        """Deliver a message to the oldest matching subscription, else to its MESSAGE starts, else buffer it.

        Args:
            name: The message name.
            key: The correlation key.
            payload: A JSON value for the receiver.
            id: An idempotency key.
            ttl: How long the message is buffered. The default is a day; a message with a `key` then also stays
                available to the instances that had started by the end of that day.
            transaction: Your own database connection. The message is then sent only if you commit.

        Returns:
            The outcome, and the IDs of the instances that received the message or were started by it.

        Raises:
            DuplicateMessage: This message was already accepted with this `id`. Not raised with `transaction`.
            MessageIdConflict: A different message has this `id`. With `transaction`, the outcome is `conflict` instead.
            Undeliverable: `ttl` is 0 and the message has no receiver.
        """
        message = create_message(name, key, payload, id, ttl, self.settings.execution_config.limits)
        with self.settings.tracing.trace_call("send", message.name):
            if transaction is not None:
                is_queued = await self._sessions.create_queue(transaction).put(message)
                return Sent(SendOutcome.QUEUED if is_queued else SendOutcome.CONFLICT)
            session = self.session()
            sent = await session.message_router.send(message, session.database.now_ms())
            await session.forwarder.wait_for_instances(sent.instance_ids)
            return sent

    async def signal(self, name: str, payload: Any = None, *, transaction: object = None) -> tuple[str, ...]:
        """Broadcast a signal to every current subscription and every SIGNAL start.

        Args:
            name: The signal name.
            payload: A JSON value for the receivers.
            transaction: Your own database connection. The signal is then sent only if you commit.

        Returns:
            The IDs of the started instances. With `transaction`, an empty tuple.
        """
        signal = Signal(check_name(name, "a signal name"), self._convert_payload(payload))
        with self.settings.tracing.trace_call("signal", signal.name):
            if transaction is not None:
                await self._sessions.create_queue(transaction).put(signal)
                return ()
            session = self.session()
            started_ids = await session.message_router.signal(signal, session.database.now_ms())
        session.scheduler.schedule_poll()
        session.database.notify_workers()
        await session.forwarder.wait_for_instances(started_ids)
        return started_ids

    async def kept_messages(
        self, *, expired: bool = False, limit: int = 100, cursor: str | None = None
    ) -> listings.Page[listings.KeptMessage]:
        """Return a page of buffered messages, latest expiry first. With `expired`, those that cannot be received."""
        database = self.session().database
        return await database.read(listings.list_buffered_messages(expired, database.now_ms(), limit, cursor))

    async def inbox(
        self, assignee: str | None = None, groups: Iterable[str] = (), *, limit: int = 100, cursor: str | None = None
    ) -> listings.Page[InboxItem]:
        """Return a page of the user tasks open to `assignee` or `groups`, oldest first. With neither, all of them."""
        return await read_inbox(self.session(), check_actor_name(assignee), groups, limit, cursor)

    async def resume_from_external(self, token: str, payload: Any = None, *, id: str | None = None) -> Run:
        """Resume the WAIT that `token` identifies with `payload`, and return the handle of its instance.

        Raises:
            DuplicateMessage: This call was already accepted with the idempotency key `id`.
            MessageIdConflict: `id` was used for a different call or message.
            StaleTrigger: No open WAIT has this token.
        """
        value = self._convert_payload(payload)
        identity = build_identity(check_message_id(id), "", {"wait": parse_wait_token(token)}, value)
        return await self._trigger_wait(token, lambda ticket: ResumeExternal(ticket, value), identity)

    async def expire_external_wait(self, token: str) -> Run:
        """Apply the `onTimeout` of the WAIT that `token` identifies, if it has one, and return its instance's handle.

        Raises:
            StaleTrigger: No open WAIT has this token.
        """
        return await self._trigger_wait(token, ExpireExternal, None)

    async def _trigger_wait(
        self, token: str, create_trigger: Callable[[str], Trigger], identity: MessageIdentity | None
    ) -> Run:
        instance_id, ticket = parse_wait_token(token)
        try:
            await self.session().message_router.trigger_once(instance_id, create_trigger(ticket), identity)
        except NotFound, StaleTrigger:
            raise StaleTrigger("no open external wait has this token") from None
        return Run(self.session, instance_id)

    def _convert_payload(self, payload: Any) -> Any:
        return to_json_value(payload, "payload", self.settings.execution_config.limits)

    # Maintenance

    async def backup(self, destination: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Copy a SQLite database that may be in use to `destination`, and return that path. The app need not be open.

        Raises:
            InvalidValue: The database is not a SQLite file, or `destination` exists and `overwrite` is false.
        """
        return await asyncio.to_thread(self.sync.backup, destination, overwrite=overwrite)

    async def prune(
        self, older_than: Duration, *, refuse_ids_for: Duration = "P30D", dry_run: bool = False
    ) -> PruneReport:
        """Delete finished instance trees and expired messages, and return their counts.

        Args:
            older_than: The minimum time since a tree finished or a message expired.
            refuse_ids_for: How long `start` still rejects the ID of a deleted instance.
            dry_run: Count without deleting.
        """
        return await prune(self.session().database, Retention(older_than, refuse_ids_for=refuse_ids_for), dry_run)


class SyncApp(Blocking[App]):
    """The methods of `App` for code without an event loop.

    The first call opens the app on a background thread, unless it is already open. A forked child opens its own
    session. Jobs and timers run only after `work()` or inside `with app.sync:`.
    """

    def __init__(self, app: App, bridge: BlockingBridge) -> None:
        super().__init__(app, bridge.call)
        self._bridge = bridge
        self.outbox = SyncOutbox(app.outbox, bridge.call)
        self.jobs = SyncJobs(app.jobs, bridge.call)
        self.overview = SyncOverview(app.overview, bridge.call)
        self.settings, self.node_handlers = app.settings, app.node_handlers
        self.task, self.effect, self.node_type, self.on = app.task, app.effect, app.node_type, app.on

    def __enter__(self) -> Self:
        if self._target.work:
            self.work()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self, *, work: bool) -> None:
        """Open the app now instead of on the first call. With `work`, also run jobs and timers."""
        self._bridge.open(work)

    def work(self) -> None:
        """Run jobs and timers in the background until `close`."""
        self.open(work=True)

    def close(self) -> None:
        """Close the app if `app.sync` opened it. This also happens when the process exits."""
        self._bridge.close()

    def backup(self, destination: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Like `App.backup`. It does not open the app, because that would create or migrate the database."""
        if self._target._sessions.find_simulation():
            raise InvalidValue("a simulated handler cannot call backup, which would read the real database")
        return write_backup(self._target.settings.url, destination, overwrite)

    deploy = make_blocking(App.deploy)
    deployments = make_blocking(App.deployments)
    definition = make_blocking(App.definition)
    start = make_blocking_run(App.start)
    run = make_blocking_run(App.run)
    instances = make_blocking(App.instances)
    count_instances = make_blocking(App.count_instances)
    unclaimed_jobs = make_blocking(App.unclaimed_jobs)
    send = make_blocking(App.send)
    signal = make_blocking(App.signal)
    kept_messages = make_blocking(App.kept_messages)
    inbox = make_blocking(App.inbox)
    resume_from_external = make_blocking_run(App.resume_from_external)
    expire_external_wait = make_blocking_run(App.expire_external_wait)
    prune = make_blocking(App.prune)


def create_simulated_app(real_app: App | None, clock_ms: Callable[[], int]) -> tuple[App, AppSimulation]:
    """Create an in-memory app that shares only its handlers and options with `real_app`, and uses `clock_ms`."""
    app = App("memory://")
    real_app = real_app or app
    simulation = AppSimulation(real_app._sessions, app._sessions)
    app.node_handlers = real_app.node_handlers
    app._sessions.settings = replace(
        real_app.settings,
        url=app.settings.url,
        execution_config=replace(real_app.settings.execution_config, create_seed=simulation.create_seed),
        pins={},
        clock_ms=clock_ms,
        simulation=simulation,
    )
    return app, simulation


def _apply_decorator(
    name_or_function: str | Callable[..., object] | None,
    register: Callable[[str, Callable[..., object]], None],
    name_attribute: str,
) -> Callable[..., object]:
    """Implement the three forms `@decorator`, `@decorator()` and `@decorator("name")`."""

    def decorate(function: Callable[..., object]) -> Callable[..., object]:
        name = name_or_function if isinstance(name_or_function, str) else function.__name__
        register(name, function)
        # A block such as `tp.task(function)` reads the registered name from this attribute.
        with contextlib.suppress(AttributeError):
            setattr(function, name_attribute, name)
        return function

    return decorate(name_or_function) if callable(name_or_function) else decorate


def _add_unique[T](registry: dict[str, T], kind: str, name: str, entry: T) -> None:
    if name in registry:
        raise InvalidValue(f"the {kind} {name!r} is already registered")
    registry[name] = entry
