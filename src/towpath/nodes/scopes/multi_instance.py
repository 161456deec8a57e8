"""Multi-instance activities. One token waits at `x#rounds` and owns the body scope, which contains a scope for each
iteration. The token of an iteration passes through `x` to `x#done`.

Each output is a separate entry of the handler state, so the cost of an iteration does not depend on their number.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from towpath._util.typed_text import DecimalText
from towpath._util.values import to_json_value
from towpath.core.faults import Fault
from towpath.core.handlers import HandlerState, NodeHandler
from towpath.core.paths import Target, WriteKind, apply_overlay, expand_updates, parse_target, select_variables
from towpath.core.plan import GeneratedNodeType, Plan, PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Scope, Token
from towpath.expressions.jsonlogic import ABSENT, Rule, is_truthy
from towpath.model.configs import MultiInstance
from towpath.nodes.scopes.lifecycle import create_start_token, find_owned_scope, open_scope

TOTAL, COMPLETED, ACTIVE = "nrOfInstances", "nrOfCompletedInstances", "nrOfActiveInstances"
"""The names of the counter variables that every iteration can read."""
_MAX_LOOP_PASSES = 10
"""How often a loop that never waits can repeat a large multi-instance node before it is an `ENDLESS_LOOP`."""
_SEQUENTIAL_ITEMS = HandlerState[list[Any]]("{}")
"""By the ID of the body."""
_OUTPUT = HandlerState[Any]("{}/{}")
"""By the ID of the body and the index of the iteration."""


class _Activity(NamedTuple):
    node_id: str
    config: MultiInstance
    items: Rule
    until: Rule
    output: Rule


type _Node = PlanNode[dict[str, str], _Activity]


class _MultiInstanceHandler(NodeHandler[dict[str, str], _Activity]):
    def prepare(self, node: _Node, plan: Plan) -> _Activity:
        config = plan.nodes[node.config["node"]].model.multi_instance
        assert config is not None
        items = plan.compile_value(config.for_each or config.count)
        # The elements of a list may be expressions too.
        until, output = (
            plan.compile(rule) if isinstance(rule, list) else plan.compile_value(rule)
            for rule in (config.until, config.output)
        )
        return _Activity(node.config["node"], config, items, until, output)


class BodyHandler(_MultiInstanceHandler):
    node_type = GeneratedNodeType.MULTI_INSTANCE_BODY

    def prepare(self, node: _Node, plan: Plan) -> _Activity:
        node.completion_hooks.append(_close_body)
        return super().prepare(node, plan)

    def enter(self, step: Step, token: Token, node: _Node) -> None:
        activity, config = node.prepared, node.prepared.config
        items = _evaluate_items(step, token, activity)
        if not items:
            _write_outputs(step, token, config, [])
            step.take(token, node.edges[0])
            return
        active_count = 1 if config.sequential else len(items)
        if len(step.instance.scopes) + active_count > (limit := step.limits.tokens):
            cause = f"node {activity.node_id!r} takes the instance past its limit of {limit:,} variable scopes (tokens)"
            raise Fault(cause, code="TOO_MANY_CHILDREN")
        counters = {TOTAL: len(items), COMPLETED: 0, ACTIVE: active_count}
        body = open_scope(step, token, counters, _measure_iterations(step, token, config, items, active_count))
        body.iteration_count, body.transition_count = len(items), step.transition_count
        body.overlay = {} if config.isolates_writes else None
        if config.sequential and isinstance(items, list):
            _SEQUENTIAL_ITEMS.set(step, items, body.id)
        indexes = range(active_count)
        step.schedule_tokens([_open_iteration(step, token, body, activity, index, items[index]) for index in indexes])

    def withdraw(self, step: Step, token: Token, node: _Node) -> None:
        _close_body(step, token)


class IterationEndHandler(_MultiInstanceHandler):
    node_type = GeneratedNodeType.ITERATION_END

    def enter(self, step: Step, token: Token, node: _Node) -> None:
        """Do everything that can fail before changing the body, so that a retry repeats no iteration."""
        activity, config, instance = node.prepared, node.prepared.config, step.instance
        iteration, body, *_ = instance.iter_variable_scopes(token)
        owner, completed_count = instance.tokens[body.owner_ticket or ""], body.arrived_count + 1
        counters = {TOTAL: body.iteration_count, COMPLETED: completed_count, ACTIVE: instance.count_members(body) - 1}
        limits = step.limits
        output = to_json_value(activity.output(step.variables(token) | counters), "output", limits)
        if completed_count == body.iteration_count or (
            config.until is not None and is_truthy(activity.until(_get_until_variables(step, token) | counters))
        ):
            outputs = [_OUTPUT.find(instance, body.id, index) for index in range(body.iteration_count)]
            outputs[iteration.index] = output
            _write_outputs(step, owner, config, outputs)
            step.complete_node(token)
            iteration_cost = max(step.transition_count - body.transition_count, 0)
            body_cost = min(iteration_cost * completed_count, limits.moves_without_trigger // _MAX_LOOP_PASSES)
            step.transition_count = min(step.transition_count, body.transition_count) + body_cost
            step.take(instance.tokens[owner.ticket], step.nodes[owner.position_node_id].edges[0])
            return
        if output is not None:
            _add_output_size(step, body, activity.node_id, output)
            _OUTPUT.set(step, output, body.id, iteration.index)
        step.complete_node(token)
        step.remove_scope(iteration)
        body.arrived_count, body.variables = completed_count, counters | ({ACTIVE: 1} if config.sequential else {})
        step.save_scope(body)
        if config.sequential:
            index = iteration.index + 1
            item = _SEQUENTIAL_ITEMS.get(instance, body.id)[index] if config.for_each else index
            step.schedule_tokens([_open_iteration(step, owner, body, activity, index, item)])


def _get_until_variables(step: Step, token: Token) -> dict[str, Any]:
    """`until` is a condition on all iterations, so it also sees what the other iterations wrote."""
    iteration, body, *_ = step.instance.iter_variable_scopes(token)
    variables = step.instance.get_scope_variables(body.outer_scope_id)
    for overlay in (iteration.overlay, iteration.variables, token.locals):
        apply_overlay(variables, overlay or {})
    return variables


def _add_output_size(step: Step, body: Scope, node_id: str, output: Any) -> None:
    size, limit = step.measure_value(output), step.limits.value_bytes
    if body.output_bytes + size > limit:
        cause = f"the outputs of node {node_id!r} exceed the limit of {limit:,} bytes (value_bytes)"
        raise Fault(cause, code="CONTEXT_TOO_LARGE")
    step.check_local_bytes(size, f"the outputs of node {node_id!r}")
    body.output_bytes += size
    step.resize_scope(body, size)


def _measure_iterations(step: Step, owner: Token, config: MultiInstance, items: Sequence[Any], count: int) -> int:
    """Return the size of `items`, plus the size of the variables that each of `count` active iterations copies."""
    roots = {path.partition(".")[0] for path in (config.item_variable, config.index_variable) if path and "." in path}
    if config.output_variable and config.copies_output_variable:
        roots.add(config.output_variable)
    copied_variables = select_variables(step.variables(owner), roots)
    copied_bytes = step.measure_variables(copied_variables) + step.measure_variables(owner.locals)
    return (step.measure_value(items) if config.for_each else 0) + count * copied_bytes


def _evaluate_items(step: Step, token: Token, activity: _Activity) -> Sequence[Any]:
    config, value = activity.config, activity.items(step.variables(token))
    if type(value) is DecimalText:
        value = value.value
    if config.for_each:
        if not isinstance(value, list):
            raise Fault(f"forEach {config.for_each} is absent, or not a list", code="UNUSABLE_VALUE")
    elif type(value) not in (int, float, Decimal) or value < 0 or not _is_whole(value):
        raise Fault(f"count {config.count} is absent, or not a whole number", code="UNUSABLE_VALUE")
    if (len(value) if isinstance(value, list) else value) > (limit := step.limits.children):
        cause = f"node {activity.node_id!r} has more than the limit of {limit:,} iterations (children)"
        raise Fault(cause, code="TOO_MANY_CHILDREN")
    return value if isinstance(value, list) else range(int(value))


def _is_whole(number: float | Decimal) -> bool:
    # `int` would expand a Decimal with a huge exponent into all its digits.
    return number == (number.to_integral_value() if isinstance(number, Decimal) else int(number))


def _open_iteration(step: Step, owner: Token, body: Scope, activity: _Activity, index: int, item: Any) -> Token:
    """Create the scope of iteration `index`, and return its first token."""
    config = activity.config
    initial_output = ABSENT if config.distinguishes_absent_output else None
    if config.output_variable and config.copies_output_variable:
        initial_output = step.variables(owner).get(config.output_variable, initial_output)
    declared = {config.output_variable: initial_output, config.item_variable: item, config.index_variable: index}
    variables: dict[str, Any] = {name: value for name, value in declared.items() if name and value is not ABSENT}
    if any("." in name for name in variables):
        variables = expand_updates(step.variables(owner), {parse_target(name): variables[name] for name in variables})
    scope_id = step.derive_id(body.id, str(index))
    iteration = Scope(scope_id, activity.node_id, 0, body.id, outer_scope_id=body.id, variables=variables, index=index)
    if config.output_variable and initial_output is ABSENT:
        iteration.absent_paths = (config.output_variable,)
    iteration.overlay = None if body.overlay is None else {}
    step.save_scope(iteration)
    token = create_start_token(step, owner, iteration, activity.node_id)
    token.transition_count = min(step.transition_count, body.transition_count) or 1
    return token


def _write_outputs(step: Step, owner: Token, config: MultiInstance, outputs: list[Any]) -> None:
    if config.result_variable:
        step.set(owner, {Target(config.result_variable, WriteKind.RESULT): outputs})


def _close_body(step: Step, owner: Token) -> None:
    """Cancel the iterations that are still active, and delete the handler state."""
    if body := find_owned_scope(step, owner):
        step.cancel_scope(body)
        _SEQUENTIAL_ITEMS.set(step, None, body.id)
        for index in range(body.iteration_count):
            _OUTPUT.set(step, None, body.id, index)
