"""An open `App`: its settings, and its engine and services in one process and on one event loop."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from towpath._util.concurrency import BlockingPortal
from towpath._util.errors import NotFound
from towpath.core.changes import Changes
from towpath.core.instance import TERMINAL_STATES
from towpath.core.plan import ExecutionConfig
from towpath.engine.catalog import Catalog, ProcessRecord
from towpath.engine.engine import Engine
from towpath.engine.group_commit import GroupCommit
from towpath.engine.notifications import EngineErrorHandler, EngineNotifier
from towpath.engine.sql_store import SqlInstanceStore
from towpath.services.cluster.delegation import Delegation
from towpath.services.cluster.forwarding import CallForwarder
from towpath.services.cluster.presence import Presence
from towpath.services.jobs.handlers import Task
from towpath.services.jobs.isolation import CLEANUP_TIMEOUT_S, HandlerIsolation
from towpath.services.jobs.queue import JobQueue
from towpath.services.jobs.worker import Worker, create_unserved_job_monitor
from towpath.services.messaging.participant import CorrelationParticipant
from towpath.services.messaging.router import MessageRouter
from towpath.services.notifications import NotificationDispatcher
from towpath.services.outbox.receivers import Receiver
from towpath.services.outbox.relay import Relay
from towpath.services.outbox.signing import OutboxSigner, SecretStore
from towpath.services.polling import PollingTask, ServiceGroup
from towpath.services.result_waiters import ResultWaiters
from towpath.services.retention import Retention, create_retention_service
from towpath.services.scheduler import Scheduler
from towpath.services.simulation import TIME_SLICE_S, DrainingGroupCommit, HandlerScheduler, SimulationState
from towpath.services.tracing import Tracing
from towpath.storage.rows import CachedInstance
from towpath.storage.urls import create_database

_MIN_FLUSH_TIMEOUT_S = 0.1
"""Notifiers and follow-up steps get this long even if handlers have consumed `shutdown_grace`."""
_SIMULATION_POLL_INTERVAL_S = 0.02


@dataclass(kw_only=True)
class Settings:
    url: str = field(repr=False)
    execution_config: ExecutionConfig
    concurrency: int
    lease_ms: int
    shutdown_grace_s: float
    notifiers: Sequence[EngineNotifier] = ()
    error_handler: EngineErrorHandler | None = None
    tasks: dict[str, Task] = field(default_factory=dict)
    receivers: dict[str, Receiver] = field(default_factory=dict)
    signer: OutboxSigner | None = None
    inbound_signer: OutboxSigner | None = None
    retention: Retention | None = None
    tracing: Tracing = field(default_factory=Tracing)
    pins: dict[str, str] = field(default_factory=dict)
    clock_ms: Callable[[], int] | None = None
    """A simulation's clock. With one, nothing polls: the simulation calls `Session.run_due_work`."""
    simulation: SimulationState | None = None


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.loop, self.pid = asyncio.get_running_loop(), os.getpid()
        self.portal = BlockingPortal(self.loop)
        self.database = database = create_database(settings.url, settings.clock_ms)
        self.catalog = Catalog(database, settings.execution_config, settings.pins)
        self.instance_store = SqlInstanceStore(database, self.catalog)
        on_commit = settings.tracing.wrap_commit_callback(self._dispatch_changes, database.now_ms)
        self._isolation, simulation = HandlerIsolation(settings.concurrency), settings.simulation
        writer_type = DrainingGroupCommit if simulation else GroupCommit
        engine = Engine(database, self.catalog, self.instance_store, CorrelationParticipant(database), on_commit)
        self.writer = writer_type(engine.process, database.now_ms)
        self.delegation = Delegation(database, settings.execution_config, settings.tasks)
        self.forwarder = CallForwarder(database, self.writer, self.delegation)
        engine.on_missing_capability = self.delegation.defer_instance
        self.writer.forward_call = self.forwarder.forward_call
        scheduler = HandlerScheduler(simulation, self.writer, settings.concurrency) if simulation else None
        self._handler_scheduler, limits = scheduler, settings.execution_config.limits
        self.job_queue = JobQueue(database, self.instance_store, self.writer, self.delegation, settings.tasks, limits)
        self.worker = engine.job_participant = Worker(
            database,
            self.writer,
            self.job_queue,
            concurrency=settings.concurrency,
            lease_ms=settings.lease_ms,
            isolation=self._isolation,
            scheduler=scheduler,
        )
        self.catalog.process = ProcessRecord(settings.pins, settings.lease_ms, self._get_offered_capabilities)
        self._presence = Presence(database, self.catalog.process, settings.lease_ms)
        self._offers_capabilities = False
        self.result_waiters = ResultWaiters(database)
        self.steps_committed = 0
        self._notifications = NotificationDispatcher(
            settings.notifiers, settings.error_handler, self._isolation.create_task
        )
        self.message_router = MessageRouter(database, self.catalog, self.writer, self.delegation)
        self.scheduler = Scheduler(
            database,
            self.writer,
            self.worker,
            self.result_waiters,
            self.message_router,
            self.delegation,
            self.forwarder,
        )
        self.job_queue.on_retry_scheduled = database.on_work_notification = self.scheduler.schedule_poll
        self.secrets = SecretStore(database, settings.signer, settings.inbound_signer)
        self.relay = Relay(
            database, settings.receivers.values(), self.secrets, settings.lease_ms, settings.clock_ms is not None
        )
        self._services = ServiceGroup()
        self._maintenance_services: list[PollingTask] = []
        self._exit_stack, self._close_lock = AsyncExitStack(), asyncio.Lock()
        self._deadline_s: float | None = None
        if simulation and scheduler:
            self._isolation.context.run(simulation.enter_context)
            self.result_waiters.on_wait = scheduler.yield_time_slice
            self.message_router.create_instance_id = simulation.create_instance_id

    async def open(self, work: bool) -> None:
        """Each part registers its cleanup here. `close` runs them in reverse order, even if one of them raises."""
        async with AsyncExitStack() as stack:
            await self.database.open()
            stack.push_async_callback(self.database.close)
            stack.callback(self.result_waiters.close)
            await self.relay.open(work)
            self._offers_capabilities = work
            await self._presence.open(renews=self.settings.clock_ms is None)
            stack.push_async_callback(self._presence.close)
            stack.push_async_callback(self.delegation.flush)
            stack.push_async_callback(self.worker.release_lease)
            self._isolation.install()
            stack.callback(self._isolation.close)
            stack.push_async_callback(self._services.close)
            stack.push_async_exit(self._close_application_tasks)
            stack.push_async_callback(lambda: self.writer.close(self._get_remaining_grace_s(_MIN_FLUSH_TIMEOUT_S)))
            # The relay closes before the writer, since a subscriber can call the app.
            stack.push_async_callback(lambda: self.relay.close(self._get_remaining_grace_s(0)))
            stack.callback(self.database.disable_outage_retries)
            if work:
                self.start_work()
            if self.settings.clock_ms is None:
                self._services.start(self.scheduler.service)
                self._start_maintenance_service(create_unserved_job_monitor(self.database, self.worker))
            self._exit_stack = stack.pop_all()

    def start_work(self) -> None:
        if not self.worker.is_accepting and self._deadline_s is None:
            self.worker.start()
            if not self._offers_capabilities:
                self._offers_capabilities = True
                self._presence.service.schedule_poll()
            self._isolation.context.copy().run(self.relay.start, self._services)
            if self.settings.retention and self.settings.clock_ms is None:
                self._start_maintenance_service(create_retention_service(self.database, self.settings.retention))

    def begin_shutdown(self) -> float:
        """Stop taking jobs, and start `shutdown_grace`. Return the loop time at which it expires."""
        if self._deadline_s is None:
            self._deadline_s = self.loop.time() + self.settings.shutdown_grace_s
            self.worker.stop_accepting()
            self._presence.service.stop()
            self._isolation.set_deadline(self._deadline_s + CLEANUP_TIMEOUT_S)
        return self._deadline_s

    async def close(self) -> None:
        deadline_s = self.begin_shutdown()
        self.scheduler.service.stop()
        for service in self._maintenance_services:
            service.cancel()
        # With the lock, a concurrent call cannot run cleanups out of order.
        async with self._close_lock, self._exit_stack as stack:
            stack.callback(self.loop.call_at(deadline_s, self.database.disable_outage_retries).cancel)
            await self.worker.drain(deadline_s)
            self.database.disable_outage_retries()
            await self.scheduler.service.join()

    def _start_maintenance_service(self, service: PollingTask) -> None:
        """Shutdown cancels such a service, instead of waiting for its current poll."""
        self._maintenance_services.append(service)
        self._services.start(service)

    def _get_remaining_grace_s(self, min_s: float) -> float:
        return max(min_s, self.begin_shutdown() - self.loop.time())

    async def _close_application_tasks(self, error_type: type[BaseException] | None, *_: object) -> None:
        """If `close` was cancelled or has failed, it does not wait for notifiers or for cancelled tasks."""
        await self._notifications.close(0 if error_type else self._get_remaining_grace_s(_MIN_FLUSH_TIMEOUT_S))
        if not error_type:
            await self._isolation.wait_for_cleanup()

    async def read(self, instance_id: str) -> CachedInstance:
        result = (await self.instance_store.read([instance_id])).get(instance_id)
        if isinstance(result, CachedInstance):
            return result
        raise result or NotFound(f"there is no instance {instance_id!r}")

    async def run_due_work(self) -> None:
        """For a simulation: run all work that is due now. The next work is due at `scheduler.next_due_ms`."""
        scheduler, slow_notifier = self._handler_scheduler, None
        while True:
            await self.writer.drain()
            if error := self.delegation.last_error:
                self.delegation.last_error = None
                raise error
            if (notifier := self._notifications.task) and not notifier.done() and notifier is not slow_notifier:
                await asyncio.wait([notifier], timeout=TIME_SLICE_S)
                slow_notifier = notifier
            elif not scheduler and (runners := self.worker.pool.list_runners()):
                await asyncio.wait(runners, return_when=asyncio.FIRST_COMPLETED)
            elif (
                (scheduler and await scheduler.run_next())
                or await self.scheduler.poll_once(batch_size=1)
                or self.writer.is_busy
                or await self._isolation.create_task(self.relay.poll_once())
            ):
                continue
            elif runners := self.worker.pool.list_runners():
                # These handlers have exceeded their time slice, and their calls can create more work.
                await asyncio.wait(runners, timeout=_SIMULATION_POLL_INTERVAL_S, return_when=asyncio.FIRST_COMPLETED)
            elif not self.writer.is_busy:
                due = (self.scheduler.next_due_ms, self.relay.next_due_ms)
                self.scheduler.next_due_ms = min((ms for ms in due if ms is not None), default=None)
                return

    def _get_offered_capabilities(self) -> frozenset[str]:
        return self.delegation.get_offered_capabilities() if self._offers_capabilities else frozenset()

    def _dispatch_changes(self, changes: Changes) -> None:
        instance = changes.instance
        if self.settings.simulation:
            self.settings.simulation.record_order(changes)
        self.worker.pool.cancel_closed_attempts(changes)
        self.result_waiters.notify_commit(changes)
        self.steps_committed += len(changes.records)
        if instance.timers_armed and (timer := instance.find_next_timer()):
            if timer[0] > self.database.now_ms():
                self.scheduler.schedule_poll(timer[0])
            elif self.worker.is_accepting:
                self.writer.schedule_wakeup(instance.id)
        if changes.commands:
            for instance_id in dict.fromkeys(command.instance_id for command in changes.commands):
                self.writer.schedule_wakeup(instance_id)
        if changes.thrown or (instance.origin.message_key and instance.state in TERMINAL_STATES):
            self.scheduler.schedule_poll()
        if changes.events:
            self.relay.notify_events_stored(changes.events)
        self._notifications.notify_commit(changes)
