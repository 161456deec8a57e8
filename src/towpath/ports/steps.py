"""The load, apply and commit loop of the builder's engine. It runs under the lock of one instance.

A step loads the instance, applies its requests, performs the side effects, and commits: log, save, then notify. If a
fault fails the instance, the commit is four best-effort calls instead: error handler, log, hook, then save.
"""

import asyncio
from collections.abc import Container, Sequence
from functools import partial
from time import time_ns

from towpath._util.values import copy_value
from towpath.core import history
from towpath.core.changes import NO_KEYS, Changes
from towpath.core.faults import EngineFault, EngineFaultType, StaleTrigger
from towpath.core.instance import TERMINAL_STATES
from towpath.core.step import Step
from towpath.core.triggers import ChildRaised, Start, TaskCompleted, TimerFired
from towpath.engine.apply import InstanceBatch, apply_requests
from towpath.engine.notifications import build_notifications, call_best_effort
from towpath.ports.definitions import PlanCache, pin_version
from towpath.ports.lock_scopes import LockScope, PortRequest
from towpath.ports.protocols import Ports, VersionConflictError
from towpath.ports.records import STORABLE_TRIGGER_TYPES, PortState, decode_record, encode_record, remove_pending_items
from towpath.ports.side_effects import SideEffects


class StepRunner:
    def __init__(self, ports: Ports, plans: PlanCache) -> None:
        self._ports, self._plans = ports, plans

    async def run_step(self, requests: Sequence[PortRequest], scope: LockScope) -> None:
        """Save `requests` as one step, with retries after version conflicts. The first request gets the outcome."""
        request = requests[0]
        scope.step_start_index = scope.attempt_start_index = len(scope.queue)
        while True:
            delay_ms = None
            try:
                await self._attempt_step(requests, scope)
            except VersionConflictError as conflict:
                request.retry_count += 1
                if not request.is_new:
                    delay_ms = self._ports.save_retry_policy.next_delay_ms(request.retry_count)
                request.error = conflict if delay_ms is None else None
            except Exception as error:
                request.error = error
            if scope.queue:
                scope.remove_duplicates()
            if delay_ms is None:
                break
            await asyncio.sleep(delay_ms / 1000)
            scope.attempt_start_index = len(scope.queue)
        if isinstance(request.error, StaleTrigger) and isinstance(request.trigger, TaskCompleted):
            await call_best_effort([(partial(self._log_late_result, request.instance_id), request.trigger)])

    async def run_queued(self, request: PortRequest, scope: LockScope) -> None:
        """No caller awaits a queued request, so its error goes to the error handler."""
        await self.run_step((request,), scope)
        if (error := request.error) is not None and not request.is_error_reported:
            fault_type = error.type if isinstance(error, StaleTrigger) else EngineFaultType.UNKNOWN
            fault = EngineFault(type=fault_type, instance_id=request.instance_id, error=error)
            await call_best_effort([(self._ports.error_handler.on_fault, fault)])
        if request.is_self_sent and request.is_final and scope.saved is None:
            scope.rejected_numbers.add(request.sequence_number)
        if scope.rejected_numbers and not scope.queue:
            # Otherwise they would be delivered, and rejected or even applied, a second time.
            await call_best_effort([(partial(self.acknowledge_items, scope.rejected_numbers), scope)])

    async def acknowledge_items(self, sequence_numbers: Container[int], scope: LockScope) -> None:
        """Save the scope's instance without the pending items that have these numbers."""
        scope.saved, attempt = None, 0
        while record := await self._ports.storage.load(scope.instance_id):
            remove_pending_items(record, sequence_numbers)
            try:
                return await self._ports.storage.save(record)
            except VersionConflictError:
                if (delay_ms := self._ports.save_retry_policy.next_delay_ms(attempt := attempt + 1)) is None:
                    raise
                await asyncio.sleep(delay_ms / 1000)
        return None

    async def _attempt_step(self, requests: Sequence[PortRequest], scope: LockScope) -> None:
        ports, request, batch = self._ports, requests[0], InstanceBatch(scope.instance_id, [*requests])
        state = await self._load(batch, request, scope)
        if request.sequence_number and batch.instance:
            _skip_duplicate_items(requests, state)
        child_ids = batch.plan and batch.plan.child_definition_ids
        child_plans = await self._plans.load_child_plans(child_ids) if child_ids else NO_KEYS
        apply_requests(batch, ports.clock_ms(), child_plans)
        if batch.failure:
            raise batch.failure
        changes, request.error = batch.changes, request.rejection
        if not (changes and changes.records):
            request.is_final = True
            return
        side_effects = SideEffects(ports, changes, state.external_data)
        try:
            await side_effects.perform()
            if changes.faults:
                await call_best_effort([(ports.error_handler.on_fault, fault) for fault in changes.faults])
            if changes.faults and side_effects.has_failed:
                request.error, request.is_error_reported = request.error or changes.faults[0].error, True
                await call_best_effort([(ports.activity_log.append, entry) for entry in _pop_log_entries(changes)])
                await side_effects.disarm_after_failure()
                await call_best_effort([(ports.activity_log.append, entry) for entry in _pop_log_entries(changes)])
                await call_best_effort([(partial(self._save, request, batch, changes, state), scope)])
            else:
                for entry in _pop_log_entries(changes):
                    await ports.activity_log.append(entry)
                await self._save(request, batch, changes, state, scope)
        finally:
            if not request.is_final:
                await side_effects.restore(request.trigger.ticket if isinstance(request.trigger, TimerFired) else None)

    async def _load(self, batch: InstanceBatch, request: PortRequest, scope: LockScope) -> PortState:
        """Set `batch.instance` and `batch.plan`, if they exist."""
        if scope.saved:
            (instance, state, batch.plan), scope.saved = scope.saved, None
            instance.context = instance.context.copy()  # The storage may have retained the record that it was given.
        elif not request.is_new and (record := await self._ports.storage.load(batch.instance_id)) is not None:
            instance, state = decode_record(record)
            # An instance that has ended rejects every trigger as stale, whichever version it ran.
            has_ended = instance.state in TERMINAL_STATES
            pinned_version = "" if has_ended else instance.origin.definition_version
            version, batch.plan = await self._plans.load_plan(instance.origin.definition_id, pinned_version)
            if not (pinned_version or has_ended):
                pin_version(instance, version, batch.plan)
        else:
            if isinstance(request.trigger, Start):
                origin = request.trigger.origin
                _, batch.plan = await self._plans.load_plan(origin.definition_id, origin.definition_version)
            return PortState()
        batch.instance, state.external_data = instance, state.external_data.copy()
        return state

    async def _save(
        self, request: PortRequest, batch: InstanceBatch, changes: Changes, state: PortState, scope: LockScope
    ) -> None:
        ports, instance = self._ports, changes.instance
        # A step is one version, however many faults or commands it consists of.
        if len(changes.records) > 1:
            instance.version = changes.base_version + 1
        if changes.thrown and ports.outbox is not None:
            _emit_thrown_events(changes, ports.clock_ms())
        if changes.commands or ports.outbox is not None:
            state.add_outgoing_items(changes, include_events=ports.outbox is not None)
        stored_requests = _store_queued_triggers(scope, state) if scope.queue else ()
        if batch.instance is None:
            await ports.storage.create(encode_record(changes, instance.version, state))
        else:
            await ports.storage.save(encode_record(changes, changes.base_version, state))
        request.is_final, scope.saved = True, (instance, state, changes.plan)
        for stored_request in stored_requests:
            stored_request.is_self_sent = True
        if state.pending:
            scope.pending_source_ids[instance.id] = None
        elif scope.pending_source_ids:
            scope.pending_source_ids.pop(instance.id, None)
        await call_best_effort(build_notifications(ports.notifier, changes))

    async def _log_late_result(self, instance_id: str, completed: TaskCompleted) -> None:
        """If the task was cancelled, its work was done nevertheless, and the history should record that."""
        activity_log, entry_type = self._ports.activity_log, history.ActivityLogEntryType.LATE_RESULT
        entries = await activity_log.list_for_instance(instance_id)
        if node_instance := history.find_cancelled_node_instance(entries, completed.ticket):
            now_ms, values = self._ports.clock_ms(), {"result": completed.result}
            record = history.create_out_of_band_record(entry_type, *node_instance, now_ms, None, values, time_ns())
            await activity_log.append(history.build_log_entries(instance_id, record)[0])


def _skip_duplicate_items(requests: Sequence[PortRequest], state: PortState) -> None:
    for request in requests:
        if request.is_self_sent:
            # The save of its step also removes it from the pending items, so it takes effect once.
            if not state.remove_item(request.sequence_number):
                request.trigger = None
        elif isinstance(request.trigger, ChildRaised) and not state.mark_received(
            request.trigger, request.sequence_number
        ):
            request.trigger = None


def _store_queued_triggers(scope: LockScope, state: PortState) -> list[PortRequest]:
    """The calls that queued them have returned successfully, so they must survive a crash or a cancellation."""
    scope.remove_duplicates()
    stored_requests = []
    for request in scope.queue:
        if not request.is_self_sent and request.trigger and type(request.trigger) in STORABLE_TRIGGER_TYPES:
            request.sequence_number = state.add_item(request.trigger, scope.instance_id)
            stored_requests.append(request)
    return stored_requests


def _emit_thrown_events(changes: Changes, now_ms: int) -> None:
    """This engine routes no messages or signals, so each thrown one becomes an outbox event."""
    step = Step(changes, changes.instance, changes.plan.execution_config, now_ms)
    for index, thrown in enumerate(changes.thrown):
        data = {"name": thrown.name, "key": thrown.key, "payload": thrown.payload}
        step.emit("signal.thrown" if thrown.is_signal else "message.thrown", f"{changes.base_version}/{index}", data)


def _pop_log_entries(changes: Changes) -> list[history.ActivityLogEntry]:
    """Remove and return the history entries. A step may be logged and then retried, so their IDs include the time."""
    entries: list[history.ActivityLogEntry] = []
    for record in changes.records:
        record.out_of_band_number = time_ns()
        if record.values:
            record.values = {index: copy_value(values) for index, values in record.values.items()}
        entries += history.build_log_entries(changes.instance.id, record)
        record.entries, record.values = [], None
    return entries
