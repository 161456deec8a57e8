"""Fires subscriptions: the tokens that wait at a boundary event or at the start event of an event subprocess.

An error or escalation propagates outwards to the nearest one: through the enclosing scopes, then the calling instances.
When a child is spawned, it is told which error codes its callers catch. An error that nobody catches therefore opens an
incident where it occurred, and can be retried there, while a caught error opens no incident in any instance.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from towpath.core.history import ActivityLogEntryType as Log
from towpath.core.instance import WorkflowError, WorkflowState
from towpath.core.paths import extend_overlay
from towpath.core.plan import PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Scope, Token, derive_token_id
from towpath.core.triggers import ChildRaised
from towpath.model.nodes import ErrorEventNode, EscalationEventNode, is_event_subprocess

TASK_FAILED = "TASK_FAILED"
"""The error code of a task whose last attempt raised an exception. The wildcard `*` does not match it."""


def fire_subscription(step: Step, subscription: Token, payload: Any) -> None:
    assert subscription.subscription_owner_id is not None
    if scope := step.instance.scopes.get(subscription.subscription_owner_id):
        _start_event_subprocess(step, subscription, scope, payload)
    else:
        _fire_boundary_event(step, subscription, step.instance.tokens[subscription.subscription_owner_id], payload)


def store_branch_payload(step: Step, token: Token, node: PlanNode, updates: dict[str, Any]) -> None:
    """Write the `updates` of a non-interrupting event, and give `token` its own copy of the result variable."""
    step.set(replace(token, locals=None), updates)
    if (name := node.result_variable) and name in updates:
        token.locals = extend_overlay(token.locals or {}, name, updates[name])


def _fire_boundary_event(step: Step, subscription: Token, activity: Token, payload: Any) -> None:
    node = step.nodes[subscription.position_node_id]
    updates = node.build_updates(payload, step.variables(subscription))
    token = _create_branch_token(step, subscription, node.id, activity.variable_scope_id)
    token.loop_counts, token.locals = activity.loop_counts, activity.locals
    if node.interrupts:
        step.set(activity, updates)
        activity = step.instance.tokens[activity.ticket]
        # The branch continues the subscription's token under a new ticket, in place of the activity.
        token.id, token.parent_token_id = subscription.id, activity.id
        token.scope, token.locals = activity.scope, activity.locals
        step.log(Log.NODE_ENTERED, token, {"fired": True})
        step.cancel_token(activity, except_ticket=subscription.ticket)
        step.remove_waiting_token(subscription)
    else:
        store_branch_payload(step, token, node, updates)
        step.update_token(subscription, fire_count=subscription.fire_count + 1)
        step.log(Log.NODE_ENTERED, token, {"fired": True, "parent_token_id": subscription.id})
    step.pass_through(token)


def _start_event_subprocess(step: Step, subscription: Token, scope: Scope, payload: Any) -> None:
    start_event = step.nodes[subscription.position_node_id]
    token = _create_branch_token(step, subscription, start_event.model.parent_node_id or "", scope.id)
    token.event_payload = payload
    step.log(Log.TOKEN_FORKED, subscription, {"children": {token.id: token.position_node_id}})
    if start_event.interrupts:
        step.remove_waiting_token(subscription)
        step.cancel_scope(scope, keep_open=True)
    else:
        step.update_token(subscription, fire_count=subscription.fire_count + 1)
    step.schedule_tokens([token])


def _create_branch_token(step: Step, subscription: Token, node_id: str, scope_id: str | None) -> Token:
    label = f"#{subscription.fire_count + 1}"
    return Token(
        derive_token_id(subscription, label),
        node_id,
        step.derive_id(subscription.ticket, label),
        scope=scope_id,
        parent_token_id=subscription.id,
        locals=subscription.locals,
        variable_scope_id=scope_id,
    )


def catch_error(step: Step, token: Token, code: str, message: str) -> Token | None:
    """Fire and return the nearest subscription of this instance that matches the error `code`, if there is one."""
    return _fire_nearest(step, token, ErrorEventNode, _list_error_patterns(code), {"code": code, "message": message})


def catch_escalation(step: Step, token: Token, code: str) -> Token | None:
    """Fire and return the nearest subscription of this instance that matches the escalation `code`, if there is one."""
    return _fire_nearest(step, token, EscalationEventNode, (code, "*"), None)


def fail_if_caller_catches(step: Step, token: Token, code: str, message: str) -> bool:
    """End the instance with the error and return True, if a calling instance catches `code`."""
    parent, node = step.instance.origin.parent, step.nodes[token.position_node_id]
    if not (parent and node.propagates_to_caller) or set(parent.caught_errors).isdisjoint(_list_error_patterns(code)):
        return False
    step.end_instance(WorkflowState.FAILED, WorkflowError(code, message, token.position_node_id))
    return True


def forward_to_caller(
    step: Step, is_error: bool, code: str, message: str, child_id: str = "", child_ticket: str = ""
) -> bool:
    """Send the event to the parent, and return False if no parent waits for this instance.

    `child_id` and `child_ticket` identify the throwing token, if it waits until the event has been processed.
    """
    parent = step.instance.origin.parent
    if not (parent and parent.key):
        return False
    raised = ChildRaised(parent.key, child_id or step.instance.id, child_ticket, is_error, code, message)
    step.send_command(parent.instance_id, raised)
    return True


def list_caught_error_codes(step: Step, token: Token) -> tuple[str, ...]:
    """Return the codes that this instance or its callers catch if an error is thrown at `token`."""
    codes = {code for level in _iter_subscriptions(step, token, ErrorEventNode) for code in level}
    parent = step.instance.origin.parent
    return tuple(sorted(codes.union(parent.caught_errors if parent else ())))


def _list_error_patterns(code: str) -> tuple[str, ...]:
    """Return the subscription codes that match `code`, in order of precedence."""
    return (code,) if code == TASK_FAILED else (code, "*")


def _fire_nearest(step: Step, token: Token, event_type: type, codes: Sequence[str], payload: Any) -> Token | None:
    for subscriptions in _iter_subscriptions(step, token, event_type):
        for code in codes:
            if subscription := subscriptions.get(code):
                fire_subscription(step, subscription, payload)
                return subscription
    return None


def _iter_subscriptions(step: Step, token: Token, event_type: type) -> Iterator[dict[str, Token]]:
    """Yield the subscriptions of `event_type` by code, for each level that an event thrown at `token` reaches."""
    for tickets in _iter_subscription_tickets(step, token):
        subscriptions: dict[str, Token] = {}
        for subscription in (step.instance.tokens[ticket] for ticket in tickets):
            node = step.nodes[subscription.position_node_id]
            if isinstance(node.model, event_type) and subscription.wait:
                code = node.config.error_code if event_type is ErrorEventNode else node.config.escalation_code
                subscriptions.setdefault(code, subscription)
        yield subscriptions


def _iter_subscription_tickets(step: Step, token: Token) -> Iterator[tuple[str, ...]]:
    """Yield the boundary events of `token`, then the event subprocesses and boundary events of each enclosing scope."""
    yield token.boundary_tickets
    is_from_event_subprocess = False
    for scope in step.instance.iter_variable_scopes(token):
        # In BPMN, an event subprocess does not catch what it or one of its siblings throws.
        if not is_from_event_subprocess:
            yield scope.subscription_tickets
        if scope.owner_ticket:
            yield step.instance.tokens[scope.owner_ticket].boundary_tickets
        is_from_event_subprocess = is_event_subprocess(step.nodes[scope.split_node_id].model)
