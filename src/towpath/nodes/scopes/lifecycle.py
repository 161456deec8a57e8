"""The lifecycle that the process, subprocesses, event subprocesses and multi-instance iterations share.

`open_scope` creates a scope for the token that owns it, and `create_start_token` enters it. The scope's subscriptions
open at that time. When `end_token` has removed its last member, the subscriptions close and the owner completes.

The process is the root scope. It has no owner, and it has a `Scope` record only if it has event subprocesses.
"""

from functools import partial
from typing import Any

from msgspec.structs import replace

from towpath.core.faults import EngineFaultType, Fault
from towpath.core.handlers import NodeHandler
from towpath.core.history import ActivityLogEntryType as Log
from towpath.core.instance import WorkflowError, WorkflowState
from towpath.core.plan import Plan, PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Scope, Token, Wait, WaitKind, derive_token_id
from towpath.core.triggers import TicketTrigger
from towpath.inputs.errors import InvalidInput
from towpath.model.configs import EndConfig
from towpath.model.nodes import is_event_subprocess
from towpath.nodes.events.subscriptions import catch_error, store_branch_payload
from towpath.nodes.gateways.paired import leave_fork, merge_unpaired_locals

_WAIT_FOR_SCOPE = Wait(WaitKind.SCOPE)

_PAYLOAD_MAPPED_KEY = "payload_mapped"
"""Handler state that keeps the retry of an `INVALID_INPUT` incident from overwriting the corrected variables."""


class _ScopeCompleted(TicketTrigger):
    """Tells the owner of a scope that the scope has no members left."""


def find_owned_scope(step: Step, owner: Token) -> Scope | None:
    return step.instance.scopes.get(step.derive_id(owner.key, "frame"))


def open_scope(step: Step, owner: Token, variables: dict[str, Any], extra_bytes: int = 0) -> Scope:
    """Create a scope with `variables`, and make `owner` wait for it. `extra_bytes` also count towards its size.

    The scope has no `parent`, because it is cancelled through `owner`.
    """
    scope = Scope(step.derive_id(owner.key, "frame"), owner.position_node_id, 0, variables=variables)
    scope.owner_ticket, scope.outer_scope_id = owner.ticket, owner.variable_scope_id
    scope.local_bytes = step.measure_variables(variables) + extra_bytes
    step.check_local_bytes(scope.local_bytes, f"the local variables of node {owner.position_node_id!r}")
    step.wait(owner, _WAIT_FOR_SCOPE)
    step.save_scope(scope)
    return scope


def create_start_token(step: Step, owner: Token, scope: Scope, node_id: str) -> Token:
    token_id, ticket = derive_token_id(owner, scope.id), step.derive_id(scope.id, "first")
    step.log(Log.TOKEN_FORKED, owner, {"children": {token_id: node_id}})
    token = Token(token_id, node_id, ticket, None, scope.id, owner.id, variable_scope_id=scope.id)
    if owner.locals:
        # A variable that the scope declares shadows the payload of the non-interrupting branch around it.
        declared = {*scope.variables, *scope.absent_paths}
        token.locals = {path: value for path, value in owner.locals.items() if path.partition(".")[0] not in declared}
    return token


def end_token(step: Step, token: Token) -> None:
    """Account for a token that has completed a node without an outgoing edge."""
    if token.scope:
        schedule_completion_check(step, token.scope)


def schedule_completion_check(step: Step, scope_id: str) -> None:
    """Once no token is runnable, complete the scope if all its tokens have ended or have reached its OR join."""
    step.defer(partial(_complete_if_done, step, scope_id))


def _complete_if_done(step: Step, scope_id: str) -> None:
    instance = step.instance
    scope = instance.scopes.get(scope_id)
    if scope is None or instance.count_members(scope) > scope.arrived_count:
        return
    step.close_subscriptions(scope)
    if scope.owner_ticket:
        if (owner := instance.tokens[scope.owner_ticket]).wait:
            step.deliver_trigger(owner, _ScopeCompleted(owner.ticket))
    elif scope.arrived_count:
        _, arrivals = instance.list_descendants(scope)
        step.remove_waiting_token(arrivals[-1])
        step.cancel_scope(scope)
        leave_fork(step, replace(arrivals[-1], locals=merge_unpaired_locals(arrivals)), scope)
    else:
        step.remove_scope(scope)
        if scope.parent:
            schedule_completion_check(step, scope.parent)


class StartHandler(NodeHandler):
    node_type = "START"

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        if not token.variable_scope_id and token.key != step.derive_id("", "start"):
            raise Fault(f"an edge leads into START node {node.id!r}", EngineFaultType.INVARIANT_VIOLATION)
        contract = None if token.variable_scope_id or step.instance.origin.input_digest else step.changes.plan.input
        if node.map_result and not token.variable_scope_id and _PAYLOAD_MAPPED_KEY not in step.instance.notes:
            payload = token.event_payload
            if payload is None and node.result_variable:
                # After a manual start, the caller's context takes the place of the payload.
                payload = step.variables(token).get(node.result_variable)
            step.store_result(token, node, payload)
        if contract:
            try:
                variables = contract.parse(step.instance.context, keeps_undeclared=True)
            except InvalidInput as error:
                step.note(_PAYLOAD_MAPPED_KEY, True)
                raise Fault(str(error), code=error.code) from None
            step.set(token, variables)
            if _PAYLOAD_MAPPED_KEY in step.instance.notes:
                step.note(_PAYLOAD_MAPPED_KEY, None)
        if node.start_events:
            root_scope = Scope(step.derive_id("", "root"), node.id, 0)
            token.scope = token.variable_scope_id = root_scope.id
            if not step.open_subscriptions(token, root_scope, node.start_events):
                return
        step.take(token, node.edges[0])


class EndHandler(NodeHandler[EndConfig]):
    node_type = "END"

    def enter(self, step: Step, token: Token, node: PlanNode[EndConfig]) -> None:
        step.complete_node(token)
        config = node.config
        if config.error_code:
            error = WorkflowError(config.error_code, config.error_message or "", node.id)
            if not catch_error(step, token, error.code, error.message):
                step.end_instance(WorkflowState.FAILED, error)
        elif config.terminate and token.variable_scope_id:
            step.cancel_scope(step.instance.scopes[token.variable_scope_id], keep_open=True)
            schedule_completion_check(step, token.variable_scope_id)
        elif config.terminate:
            step.end_instance(WorkflowState.SUCCEEDED)
        else:
            end_token(step, token)


class ScopeHandler(NodeHandler):
    """An embedded subprocess or an event subprocess. Its token owns the scope, and waits until the scope completes."""

    node_type = "SCOPE"

    def prepare(self, node: PlanNode, plan: Plan) -> None:
        if is_event_subprocess(node.model):
            node.completion_hooks.append(end_token)

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        inputs, token.inputs = token.inputs or {}, None
        if scope := find_owned_scope(step, token):
            # This is a retry: the scope has completed, and its output mapping failed.
            scope.owner_ticket = token.ticket
            step.save_scope(scope)
            return _complete_subprocess(step, token, node, scope)
        scope = open_scope(step, token, _unpack_wildcard_input(inputs))
        start_token = create_start_token(step, token, scope, node.inner_start_id or "")
        if is_event_subprocess(node.model):
            _store_event_payload(step, token, scope, start_token)
        if node.start_events and not step.open_subscriptions(start_token, scope, node.start_events):
            return None
        if is_event_subprocess(node.model):
            return step.pass_through(start_token)
        return step.schedule_tokens([start_token])

    def trigger(self, step: Step, token: Token, node: PlanNode, trigger: TicketTrigger) -> None:
        if isinstance(trigger, _ScopeCompleted) and (scope := find_owned_scope(step, token)):
            _complete_subprocess(step, token, node, scope)
        else:
            super().trigger(step, token, node, trigger)

    def withdraw(self, step: Step, token: Token, node: PlanNode) -> None:
        if scope := find_owned_scope(step, token):
            step.cancel_scope(scope)


def _unpack_wildcard_input(inputs: dict[str, Any]) -> dict[str, Any]:
    """Replace the input `*` with its members if it is an object, and otherwise drop it."""
    members = inputs["*"] if isinstance(inputs.get("*"), dict) else {}
    return members | {name: value for name, value in inputs.items() if name != "*"}


def _store_event_payload(step: Step, owner: Token, scope: Scope, start_token: Token) -> None:
    start_event = step.nodes[start_token.position_node_id]
    step.log(Log.NODE_ENTERED, start_token, {"fired": True})
    try:
        updates = start_event.build_updates(owner.event_payload, step.variables(start_token))
        if start_event.interrupts:
            step.set(start_token, updates)
        else:
            store_branch_payload(step, start_token, start_event, updates)
    except Exception:
        # The owner keeps the payload, so that a retry can enter the event subprocess again.
        step.remove_scope(scope)
        raise
    step.update_token(owner, event_payload=None, locals=(owner.locals or {}) | (start_token.locals or {}) or None)


def _complete_subprocess(step: Step, owner: Token, node: PlanNode, scope: Scope) -> None:
    step.set(owner, node.build_updates(None, step.variables(owner) | scope.variables))
    step.remove_scope(scope)
    if node.edges:
        step.take(owner, node.edges[0])
    else:
        step.complete_node(owner)
