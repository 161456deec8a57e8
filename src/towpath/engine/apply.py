"""Applies requests to a loaded instance, without I/O. Each front end loads before it and commits after it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from sys import maxsize

from towpath._util.errors import NotFound
from towpath.core.changes import Changes
from towpath.core.faults import Refused
from towpath.core.handlers import UnregisteredNodeHandler
from towpath.core.instance import TERMINAL_STATES, Instance
from towpath.core.plan import Plan
from towpath.core.step import Step, create_first_step
from towpath.core.triggers import Cancel, Start, TimerFired, Trigger
from towpath.engine.requests import Request
from towpath.nodes.events.message_buffer import find_buffered_message_trigger

type ChildPlans = Mapping[str, tuple[str, Plan]]
"""By definition ID, the version and plan with which a child instance starts."""

_MAX_TIMERS_PER_REQUEST = 1000
"""Keeps an instance whose timers are always due from blocking a commit. The remaining timers fire in the next one."""


@dataclass(slots=True, eq=False)
class InstanceBatch:
    """The requests for one instance that commit together, under one version check."""

    instance_id: str
    requests: list[Request]
    instance: Instance | None = None
    """The instance as loaded, or None if it did not exist. `changes.instance` also covers one that `Start` creates."""
    plan: Plan | None = None
    timer_watermark_ms: int | None = None
    """Timers that are due by this time fire, in time order with the requests. If None, no timer fires."""
    changes: Changes | None = None
    step: Step | None = None
    failure: Exception | None = None
    """An error that fails all the requests. `instance` may be partly modified, and must not be committed."""
    postponed: Sequence[Request] = ()
    """The requests that exceed the commit's size limit."""

    def postpone(self, start_index: int = 0) -> None:
        """Leave the requests from `start_index` on to the next commit, which reads stored commands again."""
        remaining, self.requests = self.requests[start_index:], self.requests[:start_index]
        postponed = [*(request for request in remaining if not request.from_store), *self.postponed]
        if any(request.from_store for request in remaining) and all(request.trigger for request in postponed):
            postponed.append(Request(self.instance_id, None, remaining[-1].at_ms))
        self.postponed = postponed

    def apply(self, trigger: Trigger, now_ms: int, transition_count: int = 0) -> None:
        """Apply `trigger`, and then each message in the instance's buffer that a new subscription can receive."""
        assert self.step is not None
        self.step.apply(trigger, now_ms, transition_count)
        while self.step.instance.notes and (buffered := find_buffered_message_trigger(self.step)):
            self.step.apply(buffered, now_ms)


def apply_requests(batch: InstanceBatch, now_ms: int, child_plans: ChildPlans, max_bytes: int = maxsize) -> None:
    """Apply `batch.requests` in order, and set `batch.changes` or `batch.failure`, and each request's `rejection`.

    A rejection is final only after the commit's version check, because the loaded instance may be stale. If this
    process lacks a capability that the plan requires, it can only cancel the instance, and any other batch fails with
    `MissingCapability`.

    Args:
        batch: Has its `instance` and `plan`. For an instance that a `Start` creates, it has only the `plan`.
        now_ms: The time of the steps.
        child_plans: Has an entry for each of `plan.child_definition_ids` that is deployed.
        max_bytes: Once the changes reach this size, the remaining requests are postponed.
    """
    instance, plan = batch.instance, batch.plan
    # An instance that has ended runs no node, so it requires no capability.
    if plan and plan.missing_capabilities and not (instance and instance.state in TERMINAL_STATES):
        if (cancellation := _find_applicable_cancellation(batch, plan)) is None:
            batch.failure = plan.build_capability_error(batch.instance_id)
            return
        # The cancellation precedes the due timers and the other requests, which this process cannot apply.
        batch.requests.sort(key=lambda request: request is not cancellation)
        batch.timer_watermark_ms = None
    if instance and plan:
        batch.step = create_first_step(plan, instance, child_plans)
        batch.changes = batch.step.changes
    if (watermark_ms := batch.timer_watermark_ms) is not None:
        batch.requests.sort(key=attrgetter("at_ms"))
    try:
        for index, request in enumerate(batch.requests):
            if index and batch.changes and batch.changes.written_bytes >= max_bytes:
                batch.postpone(index)
                break
            trigger = request.trigger
            if request.rejection:
                request.rejection = None  # It is from an attempt that conflicted.
            if batch.step is None and plan and isinstance(trigger, Start):
                batch.step = create_first_step(plan, Instance(batch.instance_id, trigger.origin), child_plans)
                batch.changes = batch.step.changes
            if batch.step is None:
                request.rejection = NotFound(f"there is no instance {batch.instance_id!r}")
                continue
            if watermark_ms is not None:
                _fire_timers(batch, batch.step.instance, min(request.at_ms, watermark_ms), now_ms)
            if trigger is not None:
                try:
                    batch.apply(trigger, now_ms, request.transition_count)
                except Refused as rejection:
                    request.rejection = rejection
    except Exception as error:
        # The core turns node handlers' errors into faults, so this is a defect. It must fail only this instance.
        batch.failure = error


def _find_applicable_cancellation(batch: InstanceBatch, plan: Plan) -> Request | None:
    """A cancellation runs no effect or condition. It needs only the handler of each node that has a token."""
    cancellation = next((request for request in batch.requests if type(request.trigger) is Cancel), None)
    if cancellation is None or batch.instance is None:
        return None
    handlers = (plan.nodes[token.position_node_id].handler for token in batch.instance.tokens.values())
    return None if any(isinstance(handler, UnregisteredNodeHandler) for handler in handlers) else cancellation


def _fire_timers(batch: InstanceBatch, instance: Instance, until_ms: int, now_ms: int) -> None:
    for _ in range(_MAX_TIMERS_PER_REQUEST):
        if (timer := instance.find_next_timer()) is None:
            return
        due_ms, ticket = timer
        if due_ms > until_ms:
            return
        batch.apply(TimerFired(ticket), now_ms)
