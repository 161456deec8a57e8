"""Delivers pending items in batches: commands, then outbox events, then one save per source to acknowledge them.

- Only one instance is locked at a time, so parents and children cannot deadlock.
- The items that a delivery creates join the next batch, so nothing recurses.
- A batch's commands for one instance are one step, so 10,000 completed children load their parent once.
- An item whose delivery fails stays pending, and so do the items that must follow it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from contextvars import ContextVar
from functools import partial
from inspect import isawaitable

import msgspec

from towpath._util.errors import InvalidValue, StoreError
from towpath.core.changes import OutboxEvent
from towpath.core.faults import EngineFault, EngineFaultType
from towpath.engine.notifications import call_best_effort
from towpath.ports.lock_scopes import LockScopes, PortRequest
from towpath.ports.protocols import Ports
from towpath.ports.records import PendingItem, decode_pending_items
from towpath.ports.steps import StepRunner

_CALLS_BETWEEN_YIELDS = 100

type _NumbersBySource = defaultdict[str, set[int]]


class _Drain(msgspec.Struct):
    """One run of `PendingItemDispatcher.drain`. The dicts are ordered sets of source instance IDs."""

    next_ids: dict[str, None] = {}
    failed_ids: dict[str, None] = {}
    is_open: bool = True


class PendingItemDispatcher:
    def __init__(self, ports: Ports, scopes: LockScopes, runner: StepRunner) -> None:
        self._ports, self._scopes, self._runner = ports, scopes, runner
        self._current_drain: ContextVar[_Drain | None] = ContextVar("towpath_drain", default=None)
        self._drains_by_source: dict[str, _Drain] = {}
        """Each instance belongs to at most one drain, because a second one would deliver the same items again."""
        self._call_count = 0

    async def drain(self, source_ids: Iterable[str]) -> list[str]:
        """Return the instances whose items were not all delivered. The error handler has received the causes."""
        current = self._current_drain.get()
        drain = current if current and current.is_open else _Drain()
        for source_id in source_ids:
            self._drains_by_source.setdefault(source_id, drain).next_ids[source_id] = None
        if drain is current:
            return []
        reset_token = self._current_drain.set(drain)
        batch: dict[str, None] = {}
        try:
            while drain.next_ids:
                batch, drain.next_ids = drain.next_ids, {}
                await self._deliver_batch(drain, batch)
                for source_id in batch.keys() - drain.next_ids.keys():
                    del self._drains_by_source[source_id]
                batch = {}
        finally:
            drain.is_open = False
            for source_id in batch | drain.next_ids:
                del self._drains_by_source[source_id]
            self._current_drain.reset(reset_token)
        return [*drain.failed_ids]

    async def _deliver_batch(self, drain: _Drain, source_ids: Iterable[str]) -> None:
        events_by_source: dict[str, list[PendingItem]] = defaultdict(list)
        commands_by_target: dict[str, list[tuple[str, PendingItem]]] = defaultdict(list)
        delivered: _NumbersBySource = defaultdict(set)

        async def run_and_report(work: Awaitable[None], *affected_ids: str) -> None:
            try:
                await work
            except Exception as error:
                drain.failed_ids.update(dict.fromkeys(affected_ids))
                fault = EngineFault(type=EngineFaultType.UNKNOWN, instance_id=affected_ids[0], error=error)
                await call_best_effort([(self._ports.error_handler.on_fault, fault)])
            self._call_count += 1
            if self._call_count % _CALLS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)

        async def load_items(source_id: str) -> None:
            for item in decode_pending_items(await self._ports.storage.load(source_id)):
                if item.target_id is None:
                    events_by_source[source_id].append(item)
                else:
                    commands_by_target[item.target_id].append((source_id, item))

        for source_id in source_ids:
            drain.failed_ids.pop(source_id, None)
            await run_and_report(load_items(source_id), source_id)
        for target_id, commands in commands_by_target.items():
            await run_and_report(self._apply_commands(target_id, commands, delivered), *(id for id, _ in commands))
        for source_id, events in events_by_source.items():
            # The receiver of an event about a child must be able to load that child.
            if source_id not in drain.failed_ids:
                await run_and_report(self._publish_events(events, delivered[source_id]), source_id)
        for source_id, numbers in delivered.items():
            if numbers:
                acknowledge = partial(self._runner.acknowledge_items, numbers)
                await run_and_report(self._scopes.run_locked(source_id, acknowledge), source_id)

    async def _apply_commands(
        self, target_id: str, commands: list[tuple[str, PendingItem]], delivered: _NumbersBySource
    ) -> None:
        requests = [
            PortRequest(
                target_id,
                item.decode_trigger(),
                transition_count=item.transition_count,
                sequence_number=item.sequence_number,
                is_self_sent=source_id == target_id,
            )
            for source_id, item in commands
        ]
        await self._scopes.run_locked(target_id, partial(self._runner.run_step, requests))
        if not requests[0].is_final:
            raise requests[0].error or StoreError(f"instance {target_id!r} could not be saved")
        for source_id, item in commands:
            delivered[source_id].add(item.sequence_number)

    async def _publish_events(self, events: list[PendingItem], delivered_numbers: set[int]) -> None:
        if (outbox := self._ports.outbox) is None:
            raise InvalidValue("the instance has pending outbox events, but the engine was built without with_outbox")
        for item in events:
            if isawaitable(result := outbox.publish(msgspec.convert(item.body, OutboxEvent))):
                await result
            delivered_numbers.add(item.sequence_number)
