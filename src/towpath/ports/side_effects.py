"""The calls of the dispatcher and the lifecycle hook that precede a step's commit. Their exceptions become faults."""

from inspect import isawaitable
from typing import Any

from msgspec import Struct

from towpath._util.values import copy_value, to_json_value
from towpath.core.changes import Changes, EventNodeDepartureReason
from towpath.core.faults import FaultPolicy
from towpath.core.history import TYPE_CODES, ActivityLogEntryType
from towpath.core.instance import WorkflowState
from towpath.core.step import Step
from towpath.core.tokens import Token, WaitKind
from towpath.engine.notifications import call_best_effort
from towpath.model.nodes import CustomNode, EventNode, WaitNode, WorkflowNode
from towpath.ports.protocols import EventNodeEnteredContext, EventNodeLeftContext, Ports

_JOB = WaitKind.JOB
_HOOKED_NODE_TYPES = (EventNode, WaitNode, CustomNode)


class SideEffects(Struct):
    _ports: Ports
    _changes: Changes
    _external_data: dict[str, Any]
    _armed_by_ticket: dict[str, Token] = {}
    _disarmed_tickets: set[str] = set()

    @property
    def has_failed(self) -> bool:
        """Whether a fault has failed the instance. An END with an error code is a regular outcome, not a fault."""
        return bool(self._changes.faults) and self._changes.instance.state is WorkflowState.FAILED

    async def perform(self) -> None:
        """Dispatch the new jobs, disarm the closed subscriptions and arm the new ones, until the instance fails."""
        changes, instance, subscriptions = self._changes, self._changes.instance, []
        for token in changes.opened_waits:
            wait = token.wait
            assert wait is not None
            if wait.kind is not _JOB:
                subscriptions.append(token)
            elif not (changes.faults and self.has_failed):
                try:
                    payload = copy_value(wait.payload) if wait.payload else {}
                    variables = copy_value(instance.variables(token))
                    result = self._ports.dispatcher.dispatch(instance.id, token.ticket, wait.name, payload, variables)
                    if result is not None and isawaitable(result):
                        await result
                except Exception as error:
                    _apply_fault(changes, token, error, self._ports.clock_ms())
        if not (subscriptions or changes.closed_subscriptions):
            return
        # Disarming comes first, because a token keeps its ID from event to event and its data is stored by that ID.
        hook_calls = [(self._disarm, token) for token in self._list_tokens_to_disarm()]
        for call, token in hook_calls + [(self._arm, token) for token in subscriptions if self._is_hooked(token)]:
            if not self.has_failed:
                try:
                    await call(token)
                except Exception as error:
                    _apply_fault(changes, token, error, self._ports.clock_ms())

    async def disarm_after_failure(self) -> None:
        await call_best_effort([(self._disarm, token) for token in self._list_tokens_to_disarm()])

    async def restore(self, fired_ticket: str | None) -> None:
        """After a failed save, rearm the disarmed tokens, except `fired_ticket`, whose scheduler retries it."""
        hook, method_name = self._ports.hook, "on_event_node_restored"
        if hasattr(type(hook), method_name):
            tickets = self._disarmed_tickets - self._armed_by_ticket.keys() - {fired_ticket}
            contexts = [self._build_entered_context(self._changes.removed_tokens[ticket], {}) for ticket in tickets]
            await call_best_effort([(getattr(hook, method_name), context) for context in contexts])

    def _list_tokens_to_disarm(self) -> list[Token]:
        """These include the tokens that this step armed and a later fault removed."""
        closed = {token.ticket: token for token in self._changes.closed_subscriptions if self._is_hooked(token)}
        active = self._changes.instance.tokens
        return [
            token
            for ticket, token in (closed | self._armed_by_ticket).items()
            if ticket not in self._disarmed_tickets and not (ticket in active and active[ticket].wait)
        ]

    async def _arm(self, token: Token) -> None:
        variables = copy_value(self._changes.instance.variables(token))
        data = self._ports.hook.on_event_node_entered(self._build_entered_context(token, variables))
        if isawaitable(data):
            data = await data
        self._armed_by_ticket[token.ticket] = token
        if data is not None:
            limits = self._changes.plan.execution_config.limits
            self._external_data[token.id] = to_json_value(data, "the result of on_event_node_entered", limits)
            self._add_log_entry(ActivityLogEntryType.EVENT_NODE_ARMED, token)

    async def _disarm(self, token: Token) -> None:
        self._disarmed_tickets.add(token.ticket)
        data = self._external_data.pop(token.id, None)
        reason = self._changes.reasons.get(token.ticket, EventNodeDepartureReason.RESOLVED)
        if data is not None:
            self._add_log_entry(ActivityLogEntryType.EVENT_NODE_DISARMED, token, {"reason": reason.value})
        instance_id, node = self._changes.instance.id, self._get_node(token)
        context = EventNodeLeftContext(
            instance_id=instance_id, token_id=token.id, ticket=token.ticket, node=node, reason=reason, data=data
        )
        if isawaitable(result := self._ports.hook.on_event_node_left(context)):
            await result

    def _build_entered_context(self, token: Token, context: dict[str, Any]) -> EventNodeEnteredContext:
        instance_id, node, timer = self._changes.instance.id, self._get_node(token), token.timer
        return EventNodeEnteredContext(
            instance_id=instance_id, token_id=token.id, ticket=token.ticket, node=node, context=context, timer=timer
        )

    def _is_hooked(self, token: Token) -> bool:
        return isinstance(self._get_node(token), _HOOKED_NODE_TYPES)

    def _get_node(self, token: Token) -> WorkflowNode:
        node: WorkflowNode = self._changes.plan.nodes[token.position_node_id].model
        return node

    def _add_log_entry(self, type: ActivityLogEntryType, token: Token, detail: dict[str, str] | None = None) -> None:
        self._changes.records[-1].entries.append((TYPE_CODES[type], token.id, token.position_node_id, detail))


def _apply_fault(changes: Changes, token: Token, error: Exception, now_ms: int) -> None:
    """Extend `changes` with the consequences of a port's `error` for `token`. This does no I/O."""
    plan = changes.plan
    step = Step(changes, changes.instance, plan.execution_config, now_ms, nodes=plan.nodes)
    active_token = changes.instance.tokens.get(token.ticket)
    if plan.execution_config.policy is FaultPolicy.FAIL or (active_token and active_token.wait):
        step.handle_fault(token, error, len(plan.nodes[token.position_node_id].effects))
    else:
        step.record_fault(token, error)  # The token has left the node, so it cannot hold an incident.
    step.run_to_completion()
