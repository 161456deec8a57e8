"""The in-process timer scheduler, its snapshot format, and the hook that connects a scheduler to the engine."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context, ContextVar
from enum import StrEnum
from heapq import heapify, heappop, heappush
from inspect import isawaitable
from itertools import count
from typing import Any, NotRequired, Protocol, Self, TypedDict

from msgspec import Struct

from towpath._util.errors import InvalidValue, NotFound
from towpath._util.logs import log
from towpath._util.time import Schedule, Slot, format_instant, parse_instant_ms, parse_schedule, read_system_clock_ms
from towpath.core.faults import StaleTrigger
from towpath.core.instance import WorkflowState
from towpath.model.configs import TimerEventConfig
from towpath.model.nodes import EventNode, EventType, TimerEventNode, WorkflowNode, convert_start_event
from towpath.ports.adapters.memory import decode_snapshot
from towpath.ports.adapters.retry import ExponentialBackoffRetryPolicy
from towpath.ports.definitions import DefinitionReplaced, DefinitionResolver
from towpath.ports.protocols import (
    CycleFiring,
    EventNodeEnteredContext,
    EventNodeLeftContext,
    RetryPolicy,
    StateStorage,
    WorkflowDefinitionRegistry,
    current_cycle_firing,
)
from towpath.ports.records import list_instance_ids


class ArmedTimerKind(StrEnum):
    """Whether a timer in a snapshot fires once or repeats."""

    ONCE = "ONCE"
    CYCLE = "CYCLE"


class _CycleRecord(TypedDict):
    timer_cycle: str
    time_zone: str | None
    armed_at: str
    index: int


class ArmedTimerRecord(TypedDict):
    """A timer in a `TimerSchedulerSnapshot`. `fire_at` is its next due time, in ISO 8601."""

    kind: ArmedTimerKind
    instance_id: str
    ticket: str
    fire_at: str
    cycle: NotRequired[_CycleRecord]


TimerSchedulerSnapshot = dict[str, ArmedTimerRecord]
"""One record for each armed timer, under an opaque key. Users store this, so add only optional fields."""


def _encode_timer(instance_id: str, ticket: str, config: TimerEventConfig, slot: Slot) -> ArmedTimerRecord:
    record = ArmedTimerRecord(
        kind=ArmedTimerKind.ONCE, instance_id=instance_id, ticket=ticket, fire_at=format_instant(slot.due_ms)
    )
    if cycle := _get_cycle(config):
        record["kind"] = ArmedTimerKind.CYCLE
        record["cycle"] = _CycleRecord(
            timer_cycle=cycle, time_zone=config.time_zone, armed_at=format_instant(slot.armed_ms), index=slot.index
        )
    return record


def _get_cycle(config: TimerEventConfig) -> str | None:
    """As in the validator, a blank field counts as absent."""
    return (config.timer_cycle or "").strip() or None


def _decode_timing(record: ArmedTimerRecord) -> tuple[TimerEventConfig, Slot]:
    due_ms = parse_instant_ms(record["fire_at"])
    if record["kind"] is ArmedTimerKind.ONCE:
        return TimerEventConfig(timer_date=record["fire_at"]), Slot(due_ms, due_ms)
    if (cycle := record.get("cycle")) is None:
        raise InvalidValue(f"the snapshot's CYCLE timer of instance {record['instance_id']!r} has no `cycle`")
    config = TimerEventConfig(timer_cycle=cycle["timer_cycle"], time_zone=cycle["time_zone"])
    return config, Slot(due_ms, parse_instant_ms(cycle["armed_at"]), cycle["index"])


type OnFire = Callable[[str, str], Awaitable[object] | None]

# The event loop's clock ignores changes of the wall clock and system suspension.
_MAX_SLEEP_MS = 1_000
# A backlog starts in batches, so that other tasks run in between.
_FIRING_BATCH_SIZE = 100
_DEFAULT_RETRY_POLICY = ExponentialBackoffRetryPolicy(max_attempts=300, base_delay_ms=1_000, max_delay_ms=300_000)


class TimerScheduler(Protocol):
    """Calls `WorkflowEngine.on_timer_fired` when a timer is due."""

    def schedule(self, instance_id: str, ticket: str, config: TimerEventConfig, slot: Slot | None = None, /) -> None:
        """Arm or replace the timer of `ticket`, due at `slot` or else as `config` specifies, relative to now."""

    def cancel(self, instance_id: str, ticket: str, /) -> None:
        """Disarm the timer of `ticket`, if it is armed."""

    def cancel_all(self) -> None:
        """Disarm all timers."""


class _Timer(Struct, eq=False):
    key: tuple[str, str]
    config: TimerEventConfig
    cycle: Schedule | None
    slot: Slot | None
    """The next occurrence, or None while a cycle's last occurrence fires."""
    failure_count: int = 0
    is_cancel_deferred: bool = False
    """Whether it was cancelled from inside its own running `on_fire` call."""


class InProcessTimerScheduler:
    """A `TimerScheduler` for one process. Use it from the thread of a running event loop.

    Args:
        on_fire: Called with the instance ID and ticket of each due timer, in its own task.
        max_catch_up_fires: How many of a cycle's missed occurrences fire after an outage, or None for all.
        once_retry_policy: When to call `on_fire` again after an exception, or None for no retry.
        clock_ms: Returns the time in milliseconds since the Unix epoch.
    """

    def __init__(
        self,
        on_fire: OnFire,
        max_catch_up_fires: int | None = None,
        once_retry_policy: RetryPolicy | None = _DEFAULT_RETRY_POLICY,
        *,
        clock_ms: Callable[[], int] = read_system_clock_ms,
    ) -> None:
        if max_catch_up_fires is not None and not (isinstance(max_catch_up_fires, int) and max_catch_up_fires >= 0):
            raise InvalidValue(
                f"max_catch_up_fires must be None or an integer of at least 0, not {max_catch_up_fires!r}"
            )
        self._on_fire, self._clock_ms = on_fire, clock_ms
        self._max_catch_up_fires, self._once_retry_policy = max_catch_up_fires, once_retry_policy
        self._timers: dict[tuple[str, str], _Timer] = {}
        self._heap: list[tuple[float, int, _Timer]] = []
        """Excludes the timers that are firing. Cancelled ones remain until they are popped or the heap is compacted."""
        self._sequence = count()
        self._wakeup_handle: asyncio.TimerHandle | None = None
        self._firing_tasks: set[asyncio.Task[None]] = set()
        self._current_timer: ContextVar[_Timer | None] = ContextVar("firing", default=None)

    def schedule(self, instance_id: str, ticket: str, config: TimerEventConfig, slot: Slot | None = None) -> None:
        """Arm a timer as `TimerScheduler.schedule` specifies. Raises `InvalidValue` for an invalid `config`."""
        asyncio.get_running_loop()  # Without a running loop, raise before any state has changed.
        cycle = _build_schedule(config) if _get_cycle(config) else None
        if cycle and slot is None and cycle.has_ended(self._clock_ms()):
            self.cancel(instance_id, ticket)
            return
        slot = slot or _build_schedule(config).get_first_slot(self._clock_ms())
        timer = _Timer((instance_id, ticket), config, cycle, slot)
        self._timers[timer.key] = timer
        self._push_timer(timer, slot.due_ms)

    def cancel(self, instance_id: str, ticket: str) -> None:
        """Disarm the timer of `ticket`, if it is armed."""
        timer = self._timers.get((instance_id, ticket))
        if timer and timer is self._current_timer.get():
            # The engine disarms before it saves. If the save fails, the token still waits for this timer.
            timer.is_cancel_deferred = True
        elif timer:
            del self._timers[timer.key]
            self._compact_heap()

    def cancel_all(self) -> None:
        """Disarm all timers. Running calls of `on_fire` complete, and are not retried."""
        self._timers.clear()
        self._heap.clear()
        self._cancel_wakeup()

    async def run_due(self) -> None:
        """Fire all due timers, and wait for all running calls of `on_fire`. This is for tests and for shutdown."""
        self._start_due_timers()
        while self._firing_tasks:
            await asyncio.wait(self._firing_tasks)
            self._start_due_timers()

    def to_json(self) -> TimerSchedulerSnapshot:
        """Return the armed timers as JSON values, with absolute due times."""
        timers = self._timers.items()
        return {json.dumps(key): _encode_timer(*key, timer.config, timer.slot) for key, timer in timers if timer.slot}

    @classmethod
    def from_json(cls, data: TimerSchedulerSnapshot, on_fire: OnFire, **options: Any) -> Self:
        """Restore the result of `to_json`, with the constructor's arguments. Raises `InvalidValue` for other `data`."""
        scheduler = cls(on_fire, **options)
        try:
            for record in decode_snapshot(data, TimerSchedulerSnapshot).values():
                scheduler.schedule(record["instance_id"], record["ticket"], *_decode_timing(record))
        except InvalidValue:
            scheduler.cancel_all()
            raise
        return scheduler

    def _is_armed(self, timer: _Timer) -> bool:
        return self._timers.get(timer.key) is timer

    def _push_timer(self, timer: _Timer, due_ms: float) -> None:
        heappush(self._heap, (due_ms, next(self._sequence), timer))
        if self._heap[0][2] is timer:
            self._schedule_wakeup()
        self._compact_heap()

    def _compact_heap(self) -> None:
        if len(self._heap) > 2 * len(self._timers):
            self._heap = [entry for entry in self._heap if self._is_armed(entry[2])]
            heapify(self._heap)
            if not self._heap:
                self._cancel_wakeup()

    def _cancel_wakeup(self) -> None:
        if self._wakeup_handle:
            self._wakeup_handle.cancel()
            self._wakeup_handle = None

    def _schedule_wakeup(self) -> None:
        self._cancel_wakeup()
        if self._heap:
            sleep_ms = min(self._heap[0][0] - self._clock_ms(), _MAX_SLEEP_MS)
            # The context is empty, or the engine would treat `on_fire` as a call from inside the step that armed it.
            self._wakeup_handle = asyncio.get_running_loop().call_later(
                sleep_ms / 1000, self._start_due_timers, context=Context()
            )

    def _start_due_timers(self) -> None:
        now_ms, started_count = self._clock_ms(), 0
        while self._heap and self._heap[0][0] <= now_ms and started_count < _FIRING_BATCH_SIZE:
            timer = heappop(self._heap)[2]
            if self._is_armed(timer):
                started_count += 1
                firing = asyncio.create_task(self._fire_timer(timer), context=Context())
                self._firing_tasks.add(firing)
                firing.add_done_callback(self._firing_tasks.discard)
        self._schedule_wakeup()

    async def _fire_timer(self, timer: _Timer) -> None:
        if not (self._is_armed(timer) and timer.slot):
            return
        should_fire, timer.is_cancel_deferred, slot, cycle_firing = True, False, timer.slot, None
        if timer.cycle:
            # Advance before the call, so that a snapshot taken during it does not repeat the occurrence.
            should_fire, timer.slot = timer.cycle.advance(timer.slot, self._clock_ms(), self._max_catch_up_fires)
            current_cycle_firing.set(cycle_firing := CycleFiring(*timer.key, slot, timer.slot))
        due_ms: float | None = timer.slot.due_ms if timer.cycle and timer.slot else None
        self._current_timer.set(timer)
        try:
            if should_fire and isawaitable(result := self._on_fire(*timer.key)):
                await result
            timer.failure_count = 0
            if timer.is_cancel_deferred:
                due_ms = None
        except StaleTrigger:
            due_ms = None
        except Exception:
            if not timer.cycle and self._is_armed(timer):
                due_ms = self._compute_retry_time_ms(timer)
            elif (
                cycle_firing
                and cycle_firing.needs_retry
                and (retry_ms := self._compute_retry_time_ms(timer)) is not None
            ):
                timer.slot, due_ms = slot, retry_ms
            outcome = "it stays armed" if due_ms is not None and self._is_armed(timer) else "it is dropped"
            log.exception("the timer of instance %r with ticket %r failed to fire; %s", *timer.key, outcome)
        if not self._is_armed(timer):
            return
        if due_ms is None:
            del self._timers[timer.key]
        else:
            self._push_timer(timer, due_ms)

    def _compute_retry_time_ms(self, timer: _Timer) -> float | None:
        timer.failure_count += 1
        policy = self._once_retry_policy
        delay_ms = None if policy is None else policy.next_delay_ms(timer.failure_count)
        return None if delay_ms is None else self._clock_ms() + delay_ms


def _build_schedule(config: TimerEventConfig) -> Schedule:
    date, duration = (
        (value.strip() or None) if isinstance(value, str) else value
        for value in (config.timer_date, config.timer_duration)
    )
    return parse_schedule(date=date, duration=duration, cycle=_get_cycle(config), zone=config.time_zone)


class TimerSchedulerEventNodeLifecycleHook:
    """A lifecycle hook that arms the timers of TIMER events, WAIT nodes and custom nodes in `scheduler`."""

    def __init__(self, scheduler: TimerScheduler) -> None:
        self._scheduler = scheduler

    def on_event_node_entered(self, context: EventNodeEnteredContext) -> dict[str, str] | None:
        """Arm `context.timer` and return a marker for `external_data`, or return None if there is no timer."""
        if context.timer is None:
            return None
        _arm_timer(self._scheduler, context.instance_id, context.ticket, context.node, context.timer)
        return {"eventType": EventType.TIMER.value}

    def on_event_node_left(self, context: EventNodeLeftContext) -> None:
        """Disarm the timer of `context.ticket`."""
        if isinstance(context.node, TimerEventNode) or not isinstance(context.node, EventNode):
            self._scheduler.cancel(context.instance_id, context.ticket)

    def on_event_node_restored(self, context: EventNodeEnteredContext) -> None:
        """Rearm `context.timer`, because the step that disarmed it was not saved."""
        self.on_event_node_entered(context)


async def rearm_timers_from_storage(
    state_storage: StateStorage,
    definition_registry: WorkflowDefinitionRegistry,
    scheduler: TimerScheduler,
    states: Iterable[WorkflowState] = (WorkflowState.WAITING,),
) -> None:
    """Arm the timers of the instances in `states` in `scheduler`, each for its stored due time.

    Call it once, before the first trigger. An instance whose definition version is missing is logged and skipped.
    """
    definitions = DefinitionResolver(definition_registry)
    for instance_id in await list_instance_ids(state_storage, states):
        instance = await state_storage.load(instance_id)
        timers = [(token, token.timer) for token in instance.waiting if token.timer] if instance else []
        if not (instance and timers):
            continue
        try:
            _, definition = await definitions.load_definition(instance.definition_id, instance.definition_version)
        except (NotFound, DefinitionReplaced) as error:
            log.error("the timers of instance %r are not armed: %s", instance_id, error)
            continue
        for token, slot in timers:
            if node := convert_start_event(definition.nodes.get(token.position_node_id)):
                _arm_timer(scheduler, instance_id, token.ticket, node, slot)
            else:
                message = "a timer of instance %r is not armed: definition %r has no node %r"
                log.error(message, instance_id, instance.definition_id, token.position_node_id)


class TimerSchedulerRuntime:
    """Starts and stops the `scheduler` of one process, for the instances in `state_storage`."""

    def __init__(
        self, scheduler: TimerScheduler, state_storage: StateStorage, definition_registry: WorkflowDefinitionRegistry
    ) -> None:
        self._scheduler, self._storage, self._registry = scheduler, state_storage, definition_registry

    async def start(self) -> None:
        """Arm the stored timers. Call it before the first trigger."""
        await rearm_timers_from_storage(self._storage, self._registry, self._scheduler)

    def stop(self) -> None:
        """Disarm all timers."""
        self._scheduler.cancel_all()


def _is_repeating(node: WorkflowNode) -> bool:
    return isinstance(node, TimerEventNode) and node.attached_to_node_id is not None and not node.interrupts


def _arm_timer(scheduler: TimerScheduler, instance_id: str, ticket: str, node: WorkflowNode, slot: Slot) -> None:
    config = node.config if isinstance(node, TimerEventNode) else None
    if config and _get_cycle(config) and not _is_repeating(node):
        config = None  # It fires once, so it is retried like a date and never skipped by the catch-up limit.
    if config is None or isinstance(config.timer_date, dict) or isinstance(config.timer_duration, dict):
        # A scheduler knows neither WAIT nodes nor variables, so it gets the computed date.
        config = TimerEventConfig(timer_date=format_instant(slot.due_ms))
    scheduler.schedule(instance_id, ticket, config, slot)
