"""STATE: a user task, which waits until an actor takes one of its actions.

A revision identifies the variables that an actor saw. It has a digest for each, so a change can be named.
"""

import re
from collections.abc import Sequence
from hashlib import blake2b
from itertools import batched
from typing import Any, NamedTuple

from towpath._util.errors import InvalidValue
from towpath._util.text import abbreviate, check_name, sanitize_text
from towpath._util.values import encode_json
from towpath.core.faults import Fault, Refused, StaleTrigger
from towpath.core.handlers import HandlerState, NodeHandler
from towpath.core.instance import Instance
from towpath.core.paths import apply_updates
from towpath.core.plan import Plan, PlanEdge, PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Token, Wait, WaitKind
from towpath.core.triggers import TicketTrigger
from towpath.expressions.jsonlogic import EvaluationError, Rule, is_truthy
from towpath.model.configs import StateConfig
from towpath.nodes.activities.variable_usage import get_variable_usage
from towpath.nodes.scopes.multi_instance import ACTIVE, COMPLETED

_PREFIX = "r"
"""Keeps the revision of an empty context from being an empty string, which a form would drop."""
_DIGEST_LENGTH = 16
_REVISION = re.compile(rf"{_PREFIX}(?:[0-9a-f]{{{_DIGEST_LENGTH}}})*+")
_EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})


class ActionWrite(NamedTuple):
    """The last write of a variable by an action."""

    node_id: str
    vote_digest: str | None
    """The digest of the value, if every action that wrote the variable ran concurrently with other tokens."""


_ACTION_WRITE = HandlerState("action variable/{}", ActionWrite)
"""By variable name."""
_CONCURRENT_ACTION_COUNT = HandlerState[int]("concurrent actions")


def _compute_digest(value: Any) -> str:
    return blake2b(encode_json(value), digest_size=8).hexdigest()


def _store_action_data(step: Step, token: Token, node: PlanNode, updates: dict[str, Any]) -> None:
    instance, variables = step.instance, step.variables(token)
    is_concurrent = any(other.ticket != token.ticket and _is_branch(other) for other in instance.tokens.values())
    writes = {}
    for name, value in updates.items():
        previous, old_value = _ACTION_WRITE.find(instance, name), variables.get(name)
        if previous or old_value in _EMPTY_VALUES or (old_value is False and value is True):
            is_vote = is_concurrent and (previous is None or previous.vote_digest is not None)
            writes[name] = ActionWrite(node.id, _compute_digest(value) if is_vote else None)
    step.set(token, updates)
    for name, write in writes.items():
        _ACTION_WRITE.set(step, write, name)
    if is_concurrent and get_variable_usage(step.changes.plan).counter_names:
        _CONCURRENT_ACTION_COUNT.set(step, (_CONCURRENT_ACTION_COUNT.find(instance) or 0) + 1)


def _is_branch(token: Token) -> bool:
    """Subscriptions and the owners of scopes wait beside a sequential flow, and do not make it concurrent."""
    return not (token.subscription_owner_id or (token.wait and token.wait.kind is WaitKind.SCOPE))


def _is_vote_count(step: Step, name: str, value: Any) -> bool:
    """Return whether `name` is a counter, and `value` is at most the number of concurrent actions taken so far."""
    return (
        type(value) is int
        and 0 < value <= (_CONCURRENT_ACTION_COUNT.find(step.instance) or 0)
        and name in get_variable_usage(step.changes.plan).counter_names
    )


def _find_forbidden_variable(step: Step, token: Token, node: PlanNode, updates: dict[str, Any]) -> str | None:
    """Describe the first variable in `updates` that an untrusted action may not set.

    Under the bpmn rules the actor chooses the variable names, and could otherwise appoint the approver, change an
    approved amount, or answer a later task.
    """
    if node.result_variable or not updates:
        return None
    plan, variables = step.changes.plan, step.variables(token)
    usage = get_variable_usage(plan)
    decision_names = usage.get_decision_names(node.source_id)
    declared_names = {name.partition(".")[0] for name in (node.model.mapping and node.model.mapping.outputs) or ()}
    for name, value in updates.items():
        if name in declared_names or (name in variables and encode_json(variables[name]) == encode_json(value)):
            continue
        if "." in name:
            return f"{name!r}, which is a path into another variable"
        if name in usage.assignment_names:
            return f"{name!r}, which chooses who may act on a task"
        write = _ACTION_WRITE.find(step.instance, name)
        if variables.get(name) is not None and not (write and (write.node_id == node.id or name in decision_names)):
            return f"{name!r}, which was set outside this task"
        if name in usage.referenced_names and name not in decision_names:
            return f"{name!r}, which another part of the workflow uses"
    return None


def compute_revision(variables: dict[str, Any]) -> str:
    return _PREFIX + "".join(map(_compute_digest, variables.items()))


def compute_ticket_revision(instance: Instance, ticket: str) -> str:
    if (token := instance.tokens.get(ticket)) is None:
        raise StaleTrigger(f"ticket {abbreviate(ticket)} of instance {instance.id!r} is consumed or unknown")
    return compute_revision(instance.variables(token))


def check_revision(revision: str | None) -> str | None:
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise InvalidValue(f"revision must be the revision of an inbox item, not {abbreviate(revision)}")
    return revision


def _find_changed_variables(step: Step, token: Token, revision: str) -> list[str]:
    """List the variables added or changed since `revision`, except by reminders and by concurrent votes."""
    digests = set(map("".join, batched(revision.removeprefix(_PREFIX), _DIGEST_LENGTH, strict=True)))
    changed_names = []
    for name, value in step.variables(token).items():
        if _compute_digest((name, value)) in digests or (token.variable_scope_id and name in (ACTIVE, COMPLETED)):
            continue
        write = _ACTION_WRITE.find(step.instance, name)
        is_vote = (write and write.vote_digest == _compute_digest(value)) or _is_vote_count(step, name, value)
        if not is_vote and name not in get_variable_usage(step.changes.plan).reminder_names:
            changed_names.append(name)
    return changed_names


class Act(TicketTrigger):
    action: str
    data: Any = None
    actor: str | None = None
    groups: tuple[str, ...] = ()
    revision: str | None = None
    trusted: bool = True


class ActionRefused(Refused):
    """The action is unknown, its guard is not true, its data is rejected, or the actor may not take it."""


class VariablesChanged(ActionRefused):
    """Variables were added or changed after the revision that was passed with the action.

    Attributes:
        names: The names of those variables.
    """

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = tuple(names)


class _AssignmentRules(NamedTuple):
    assignee: Rule
    groups: Rule


type _Node = PlanNode[StateConfig, _AssignmentRules]


class StateHandler(NodeHandler[StateConfig, _AssignmentRules]):
    node_type = "STATE"

    def prepare(self, node: _Node, plan: Plan) -> _AssignmentRules:
        return _AssignmentRules(*map(plan.compile_value, (node.config.assignee, node.config.candidate_groups)))

    def enter(self, step: Step, token: Token, node: _Node) -> None:
        variables, config = step.variables(token), node.config
        assignee, groups = node.prepared.assignee(variables), node.prepared.groups(variables)
        if config.assignee is not None:
            assignee = _check_assignment(assignee, f"assignee {config.assignee}")
        if isinstance(groups, str) and node.splits_candidate_groups:
            groups = [group.strip() for group in groups.split(",")]  # Camunda splits a computed string too.
        if config.candidate_groups:
            # An empty list must not make the task available to every user.
            group_values = groups if isinstance(groups, list | tuple) and (groups or assignee) else [groups]
            field = f"candidateGroups {config.candidate_groups}"
            groups = dict.fromkeys(_check_assignment(group, field) for group in group_values)
        step.wait(token, Wait(WaitKind.USER_TASK, assignee or "", None, list(groups or ())))

    def trigger(self, step: Step, token: Token, node: _Node, trigger: TicketTrigger) -> None:
        if not isinstance(trigger, Act) or token.wait is None:
            return super().trigger(step, token, node, trigger)
        assignee, groups = token.wait.name, token.wait.candidate_groups
        if (assignee or groups) and not (
            trigger.actor and (trigger.actor == assignee or any(group in groups for group in trigger.groups))
        ):
            actor_text = repr(trigger.actor) if trigger.actor else "a call with no actor"
            raise ActionRefused(
                f"{actor_text} is neither the assignee of {node.id!r} nor in one of its candidate groups"
            )
        if trigger.revision is not None and (names := _find_changed_variables(step, token, trigger.revision)):
            listed_names = sanitize_text(", ".join(map(repr, names)), 500)
            raise VariablesChanged(f"{listed_names} changed since the task was read; read the inbox again", names)
        variables = step.variables(token)
        try:
            updates = node.build_updates(trigger.data, variables)
            if not trigger.trusted and (cause := _find_forbidden_variable(step, token, node, updates)):
                raise ActionRefused(f"the data at {node.id!r} may not set {cause}, unless the node has it as an output")
            guard_variables = apply_updates(variables, updates) | {"$actor": trigger.actor}
            if not trigger.actor:
                # As null it would differ from every name, and pass a guard such as `$actor != author`.
                del guard_variables["$actor"]
            edge = _find_enabled_edge(node, trigger.action, guard_variables)
            _store_action_data(step, token, node, updates)
        except (EvaluationError, InvalidValue, Fault) as error:
            raise ActionRefused(str(error)) from None
        values: dict[str, Any] = {"action": trigger.action, "actor": trigger.actor}
        is_stored = trigger.data is updates or any(value is trigger.data for value in updates.values())
        if trigger.data is not None and not is_stored:
            values["data"] = trigger.data
        return step.take(token, edge, values)


def _check_assignment(value: Any, field: str) -> str:
    try:
        return check_name(str(value) if type(value) is int else value, "its value")
    except InvalidValue as error:
        raise Fault(f"{field} is unusable: {error}", code="UNUSABLE_VALUE") from None


def _find_enabled_edge(node: _Node, action: str, variables: dict[str, Any]) -> PlanEdge:
    edge = next((edge for edge in node.edges if edge.action == action), None)
    if edge is None:
        actions = ", ".join(repr(edge.action) for edge in node.edges)
        raise ActionRefused(f"{node.id!r} has no action {action!r}; it has {actions}")
    try:
        if edge.condition is None or is_truthy(edge.condition(variables)):
            return edge
    except (EvaluationError, Fault) as error:
        # An actor's data must not be able to open an incident.
        raise ActionRefused(f"the guard of {action!r} at {node.id!r} cannot be evaluated: {error}") from None
    raise ActionRefused(f"the guard of {action!r} at {node.id!r} is not true")
