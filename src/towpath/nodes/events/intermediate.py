"""EVENT: intermediate events, boundary events and the start events of event subprocesses, of all five types."""

from collections.abc import Callable
from typing import Any

from towpath._util.errors import InvalidValue
from towpath._util.time import Schedule, Slot, format_instant, parse_schedule
from towpath.core.faults import Fault, StaleTrigger
from towpath.core.handlers import NodeHandler
from towpath.core.history import ActivityLogEntryType as Log
from towpath.core.paths import read_correlation_key, select_variables
from towpath.core.plan import Plan, PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Token, Wait, WaitKind
from towpath.core.triggers import MessageReceived, ResumeChild, SignalReceived, TicketTrigger, TimerFired
from towpath.model.configs import (
    ErrorEventConfig,
    EscalationEventConfig,
    MessageEventConfig,
    SignalEventConfig,
    TimerEventConfig,
)
from towpath.nodes.events.subscriptions import catch_error, catch_escalation, fire_subscription, forward_to_caller
from towpath.nodes.gateways.paired import win_race

type ScheduleRule = Callable[[dict[str, Any]], Schedule]
"""A function from the variables to the schedule of a timer."""
type _TimerNode = PlanNode[TimerEventConfig, ScheduleRule]


def fire_event(step: Step, token: Token, node: PlanNode, value: Any) -> None:
    try:
        if token.subscription_owner_id:
            fire_subscription(step, token, value)
            return
        step.store_result(token, node, value)
    except Exception:
        # The sender has already been told that the event was delivered, so keep its payload in the history.
        step.log(Log.LATE_RESULT, token, None, {"result": value})
        raise
    if token.is_racing:
        token = win_race(step, token)
    step.take(token, node.edges[0])


class MessageHandler(NodeHandler[MessageEventConfig]):
    node_type = "EVENT/MESSAGE"

    def enter(self, step: Step, token: Token, node: PlanNode[MessageEventConfig]) -> None:
        config, variables = node.config, step.variables(token)
        key = read_correlation_key(variables, config.correlation_key)
        if node.throws:
            payload = select_variables(variables, config.payload_variables or ())
            step.throw(is_signal=False, name=config.message_name, key=key, payload=payload)
            step.take(token, node.edges[0])
        else:
            step.wait(token, Wait(WaitKind.MESSAGE, config.message_name, key))

    def trigger(self, step: Step, token: Token, node: PlanNode[MessageEventConfig], trigger: TicketTrigger) -> None:
        if isinstance(trigger, MessageReceived):
            fire_event(step, token, node, trigger.payload)
        else:
            super().trigger(step, token, node, trigger)


class SignalHandler(NodeHandler[SignalEventConfig]):
    node_type = "EVENT/SIGNAL"

    def enter(self, step: Step, token: Token, node: PlanNode[SignalEventConfig]) -> None:
        config = node.config
        if node.throws:
            payload = select_variables(step.variables(token), config.payload_variables or ())
            step.throw(is_signal=True, name=config.signal_name, key=None, payload=payload)
            step.take(token, node.edges[0])
        else:
            step.wait(token, Wait(WaitKind.SIGNAL, config.signal_name, data=len(step.changes.thrown) or None))

    def trigger(self, step: Step, token: Token, node: PlanNode[SignalEventConfig], trigger: TicketTrigger) -> None:
        if isinstance(trigger, SignalReceived):
            fire_event(step, token, node, trigger.payload)
        else:
            super().trigger(step, token, node, trigger)


def compile_schedule(plan: Plan, field: str, kind: str, value: Any, zone: str | None) -> ScheduleRule:
    """Compile a date, duration or cycle (`kind`) that is a constant, or is evaluated when a token enters the node.

    A computed duration is negative when its deadline has passed, and the timer is then due at once.
    """
    rule = plan.compile_value(value)

    def evaluate_schedule(variables: dict[str, Any]) -> Schedule:
        evaluated = rule(variables)
        try:
            if evaluated is None:
                raise InvalidValue("it is null or absent")
            return parse_schedule(**{kind: evaluated}, zone=zone, allow_negative=True)
        except InvalidValue as error:
            raise Fault(f"{field} {value} is unusable: {error}", code="UNUSABLE_VALUE") from None

    return evaluate_schedule


class CycleFired(TimerFired):
    """Sent by an external scheduler, with the occurrence of the cycle that fired and the next one."""

    slot: Slot
    next_slot: Slot | None


class TimerHandler(NodeHandler[TimerEventConfig, ScheduleRule]):
    node_type = "EVENT/TIMER"

    def prepare(self, node: _TimerNode, plan: Plan) -> ScheduleRule:
        config = node.config
        values_by_kind = {"date": config.timer_date, "duration": config.timer_duration, "cycle": config.timer_cycle}
        kind = next(
            kind for kind, value in values_by_kind.items() if isinstance(value, dict) or (value and value.strip())
        )
        return compile_schedule(plan, f"timer{kind.capitalize()}", kind, values_by_kind[kind], config.time_zone)

    def enter(self, step: Step, token: Token, node: _TimerNode) -> None:
        schedule = node.prepared(step.variables(token))
        # An intermediate event must fire even after the end of its cycle, or its token could never move.
        never_fires = token.subscription_owner_id and schedule.has_ended(step.now_ms)
        step.wait(token, timer=None if never_fires else schedule.get_first_slot(step.now_ms))

    def trigger(self, step: Step, token: Token, node: _TimerNode, trigger: TicketTrigger) -> None:
        if not isinstance(trigger, TimerFired):
            return super().trigger(step, token, node, trigger)
        step.transition_count = token.transition_count
        if token.subscription_owner_id and not node.interrupts:
            cycle = node.prepared({}) if node.config.timer_cycle else None
            if token.fire_count == (cycle.count if cycle else 1):
                raise StaleTrigger(f"the timer at node {node.id!r} has no occurrences left")
            should_fire, next_slot = True, token.timer if cycle else None
            if isinstance(trigger, CycleFired) and next_slot and next_slot.armed_ms == trigger.slot.armed_ms:
                if next_slot.due_ms > trigger.slot.due_ms:
                    return None  # A retry or another replica repeats an occurrence that has fired.
                next_slot = trigger.next_slot
            # Only an external scheduler fires before the due time, to catch up on occurrences that the token skipped.
            elif cycle and next_slot and next_slot.due_ms <= step.now_ms:
                should_fire, next_slot = cycle.advance(next_slot, step.now_ms, step.execution_config.max_catch_up_fires)
            if cycle and should_fire and token.fire_count + 1 == cycle.count:
                next_slot = None
            token = step.update_token(token, timer=next_slot)
            if not should_fire:
                return None
        return fire_event(step, token, node, format_instant(step.now_ms))


class _ThrowableEventHandler[Config](NodeHandler[Config]):
    """As a subscription it waits for a matching throw. As an intermediate event it throws, and the token continues."""

    def trigger(self, step: Step, token: Token, node: PlanNode, trigger: TicketTrigger) -> None:
        if isinstance(trigger, ResumeChild) and not token.subscription_owner_id:
            step.take(token, node.edges[0])
        else:
            super().trigger(step, token, node, trigger)


class ErrorHandler(_ThrowableEventHandler[ErrorEventConfig]):
    node_type = "EVENT/ERROR"

    def enter(self, step: Step, token: Token, node: PlanNode[ErrorEventConfig]) -> None:
        if token.subscription_owner_id:
            step.wait(token)
            return
        code, message = node.config.error_code, node.config.error_message or ""
        if name := node.config.result_variable:
            step.set(token, {name: {"code": code, "message": message}})
        _throw_event(step, token, node, Log.ERROR_RAISED, "error.raised", code, message)


class EscalationHandler(_ThrowableEventHandler[EscalationEventConfig]):
    node_type = "EVENT/ESCALATION"

    def enter(self, step: Step, token: Token, node: PlanNode[EscalationEventConfig]) -> None:
        if token.subscription_owner_id:
            step.wait(token)
            return
        code, message = node.config.escalation_code, node.config.escalation_message or ""
        _throw_event(step, token, node, Log.ESCALATION_RAISED, "escalation.raised", code, message)


def _throw_event(
    step: Step, token: Token, node: PlanNode, entry_type: Log, event_type: str, code: str, message: str
) -> None:
    step.log(entry_type, token, {"code": code}, {"message": message})
    step.emit(event_type, token.ticket, {"nodeID": node.id, "code": code, "message": message})
    is_error = entry_type is Log.ERROR_RAISED
    caught = catch_error(step, token, code, message) if is_error else catch_escalation(step, token, code)
    if not caught and forward_to_caller(step, is_error, code, message, child_ticket=token.ticket):
        step.wait(token)
    elif caught and caught.subscription_owner_id in step.instance.scopes and caught.ticket not in step.instance.tokens:
        step.complete_node(token)  # An event subprocess has interrupted the token's scope, which stays open.
    else:
        step.take(token, node.edges[0])
