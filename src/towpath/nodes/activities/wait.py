"""WAIT: waits until an external system calls back with its wait token, or until its timeout."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any

from towpath._util.errors import InvalidValue
from towpath._util.text import check_name
from towpath._util.time import format_instant
from towpath.core.faults import Fault, Refused, StaleTrigger
from towpath.core.handlers import NodeHandler
from towpath.core.plan import Plan, PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Token, Wait, WaitKind
from towpath.core.triggers import TicketTrigger, TimerFired
from towpath.expressions.jsonlogic import EvaluationError
from towpath.model.configs import WaitConfig
from towpath.nodes.events.intermediate import ScheduleRule, compile_schedule

type _Node = PlanNode[WaitConfig, ScheduleRule | None]


class ResumeExternal(TicketTrigger):
    payload: Any = None


class ExpireExternal(TicketTrigger):
    pass


def build_wait_token(instance_id: str, ticket: str) -> str:
    """The ticket makes the token unguessable. It includes the instance ID, so no store needs an index of tokens."""
    return f"{ticket}.{urlsafe_b64encode(instance_id.encode()).decode().rstrip('=')}"


def parse_wait_token(token: str) -> tuple[str, str]:
    """Return the instance ID and the ticket, or raise `StaleTrigger` if `token` is malformed."""
    try:
        ticket, encoded = token.split(".")
        return check_name(urlsafe_b64decode(encoded + "==").decode(), "an instance id"), check_name(ticket, "a ticket")
    except ValueError, AttributeError:
        raise StaleTrigger("no external wait has this token") from None


class WaitHandler(NodeHandler[WaitConfig, ScheduleRule | None]):
    node_type = "WAIT"

    def prepare(self, node: _Node, plan: Plan) -> ScheduleRule | None:
        timeout = node.config.timeout
        return None if timeout is None else compile_schedule(plan, "timeout", "duration", timeout, None)

    def enter(self, step: Step, token: Token, node: _Node) -> None:
        timer = node.prepared(step.variables(token)).get_first_slot(step.now_ms) if node.prepared else None
        key = build_wait_token(step.instance.id, token.ticket)
        step.wait(token, Wait(WaitKind.EXTERNAL, "", key), timer)
        timeout = timer and format_instant(timer.due_ms)
        step.emit("case.external.waiting", token.ticket, {"nodeID": node.id, "token": key, "timeoutAt": timeout})

    def trigger(self, step: Step, token: Token, node: _Node, trigger: TicketTrigger) -> None:
        config = node.config
        if isinstance(trigger, ResumeExternal):
            try:
                step.store_result(token, node, trigger.payload)
            except (EvaluationError, InvalidValue, Fault) as error:
                raise Refused(str(error)) from None
            step.take(token, node.edge_for(config.on_resolve))
        elif isinstance(trigger, ExpireExternal) or (isinstance(trigger, TimerFired) and token.timer):
            step.transition_count = token.transition_count
            if config.on_timeout:
                step.take(token, node.edge_for(config.on_timeout), {"timed_out": True})
            elif isinstance(trigger, TimerFired):
                step.update_token(token, timer=None)
        else:
            super().trigger(step, token, node, trigger)
