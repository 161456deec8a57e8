"""SUBPROCESS: spawns child instances, and waits until their outcomes meet its join.

Each child is a separate entry of the handler state, so the cost of ending a child does not depend on their number.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from msgspec.structs import replace

from towpath._util.errors import InvalidValue
from towpath._util.labels import BUSINESS_KEY_LABEL
from towpath._util.stored_json import encode_stored
from towpath.core.faults import EngineFaultType, Fault, StaleTrigger
from towpath.core.handlers import HandlerState, NodeHandler
from towpath.core.history import ActivityLogEntryType as Log
from towpath.core.instance import CHECKED_INPUT_DIGEST, Instance, Origin, ParentLink, WorkflowState
from towpath.core.labeling_step import LabelRule, compile_labels, record_label_error
from towpath.core.paths import apply_updates, expand_updates, parse_target, require_variable
from towpath.core.plan import Plan, PlanNode
from towpath.core.step import CHILD_BYTES, Step
from towpath.core.tokens import Token
from towpath.core.triggers import (
    MAX_ACTIVATION_BYTES,
    ActivateChild,
    ActivateDetachedChildren,
    ActivateQueuedChildren,
    Cancel,
    ChildEnded,
    ChildRaised,
    ResendChildEnded,
    Start,
    TicketTrigger,
)
from towpath.inputs.errors import InvalidInput
from towpath.model.configs import ChildSpec, SubprocessConfig
from towpath.model.definition import WorkflowDefinitionDraft
from towpath.model.nodes import SubprocessNode
from towpath.nodes.events.subscriptions import (
    catch_error,
    catch_escalation,
    fail_if_caller_catches,
    forward_to_caller,
    list_caught_error_codes,
)

type _Node = PlanNode[SubprocessConfig, list[dict[str, LabelRule]]]

_MAX_COPIED_BYTES = 1_000_000
_SMALL_VARIABLES_BYTES = 256
"""A copy of this size is smaller than the rest of a child's `Start`."""


class ChildStatus(IntEnum):
    QUEUED = 0
    """The child is a draft that waits for a `maxParallel` slot or for its variables."""
    ACTIVE = 1
    SUCCEEDED = 2
    FAILED = 3
    OUTPUT_REJECTED = 4
    """The child succeeded, but its output exceeded a limit. It counts as active until a retry fetches the output."""


class Child(NamedTuple):
    spec_index: int
    item: Any
    status: int = ChildStatus.ACTIVE
    id: str = ""
    generation: int = 0
    """How often a retry has replaced the child at this index."""
    output: Any = None
    variables_number: int = 0
    """The entry of `SHARED_VARIABLES` that it receives on activation, or 0 if its draft has all its variables."""


class ChildCounts(NamedTuple):
    ticket: str
    total: int
    active: int = 0
    succeeded: int = 0
    failed: int = 0
    first_queued_index: int = 0
    """No child with a lower index is queued."""
    transition_count: int = 0
    """The `transition_count` of the step that spawned the children."""
    variables_count: int = 0
    """The number of entries in `SHARED_VARIABLES`."""
    local_bytes: int = 0
    """The size of the shared variables, the items and the outputs."""
    output_bytes: int = 0
    is_activating: bool = False
    """An `ActivateQueuedChildren` is pending."""


CHILD_COUNTS = HandlerState("{}", ChildCounts)
"""By the key of the SUBPROCESS token."""
CHILD = HandlerState("{}/{}", Child)
"""By token key and child index."""
SHARED_VARIABLES = HandlerState[list[dict[str, Any]]]("{}/variables/{}")
"""By token key and `variables_number`: for each child spec, the variables that all its queued children receive."""
_TOTAL_CHILD_BYTES = HandlerState[int](CHILD_BYTES)


def _is_call(node: _Node) -> bool:
    """Return whether errors propagate through `node`. Any other join handles failures, or may detach its children."""
    return node.propagates_to_caller and node.config.join == "all" and not node.config.on_unmet


def _iter_children(step: Step, token: Token, node: _Node) -> Iterator[Child]:
    """Yield one child for each child spec of `node`, or for each item of a spec with `forEach`."""
    limit, child_count = step.limits.children, 0
    for spec_index, spec in enumerate(node.config.children):
        items = require_variable(step.variables(token), spec.for_each, "forEach") if spec.for_each else [None]
        if not isinstance(items, list):
            raise Fault(f"forEach names the variable {spec.for_each!r}, which is not a list", code="UNUSABLE_VALUE")
        if (child_count := child_count + len(items)) > limit:
            raise Fault(f"node {node.id!r} has more than the limit of {limit:,} children", code="TOO_MANY_CHILDREN")
        yield from (Child(spec_index, item) for item in items)


def _add_local_bytes(step: Step, counts: ChildCounts, added_bytes: int) -> ChildCounts:
    _TOTAL_CHILD_BYTES.set(step, (_TOTAL_CHILD_BYTES.find(step.instance) or 0) + added_bytes or None)
    return counts._replace(local_bytes=counts.local_bytes + added_bytes)


def _spawn_children(
    step: Step, token: Token, node: _Node, counts: ChildCounts, children: dict[int, Child]
) -> ChildCounts:
    """Spawn all of `children`, which are keyed by index, or none. Record them unless they are detached at once.

    If they would hold many copies of large variables, the parent stores one copy and queues all of them. Each then
    receives the variables when it is activated.
    """
    variables, specs = step.variables(token), node.config.children
    spec_counts = Counter(child.spec_index for child in children.values())
    shared = [_map_variables(variables, spec) if spec_counts[index] else {} for index, spec in enumerate(specs)]
    sizes = [step.measure_value(spec_variables) for spec_variables in shared]
    copied_bytes = sum(sizes[index] * count for index, count in spec_counts.items())
    is_queued = copied_bytes - max(sizes, default=0) > max(_MAX_COPIED_BYTES, _SMALL_VARIABLES_BYTES * len(children))
    added_bytes, variables_count = 0, counts.variables_count
    if is_queued:
        if encode_stored(SHARED_VARIABLES.find(step.instance, token.key, variables_count)) != encode_stored(shared):
            added_bytes, variables_count = sum(sizes), variables_count + 1
        children = {
            index: child._replace(status=ChildStatus.QUEUED, variables_number=variables_count)
            for index, child in children.items()
        }
    link = _build_parent_link(step, token, node, counts.total)
    starts, start_bytes = [], 0
    for index, child in children.items():
        spec = specs[child.spec_index]
        child_link = replace(link, index=index, output=spec.output, requires_output=spec.require_output)
        starts.append(_build_start(step, token, spec, child_link, child, shared))
        if is_queued:
            start_bytes += step.measure_variables(starts[-1].context)
            step.check_local_bytes(added_bytes + start_bytes, f"the variables of the children of node {node.id!r}")
    is_recorded = is_queued or node.config.join != "none"
    if is_recorded:
        # The items of the children that a retry replaces are already counted.
        added_bytes += step.measure_value([child.item for child in children.values() if not child.generation])
        step.check_local_bytes(added_bytes, f"the items of the children of node {node.id!r}")
    for (index, child), start in zip(children.items(), starts, strict=True):
        child_id = _spawn_child(step, token, index, child.generation, start)
        if is_recorded:
            CHILD.set(step, child._replace(id=child_id), token.key, index)
    step.count_written_bytes(start_bytes if is_queued else copied_bytes)
    if variables_count > counts.variables_count:
        SHARED_VARIABLES.set(step, shared, token.key, variables_count)
    active_count = counts.active + sum(child.status == ChildStatus.ACTIVE for child in children.values())
    counts = counts._replace(active=active_count, variables_count=variables_count)
    return _add_local_bytes(step, counts, added_bytes) if is_recorded else counts


def _map_variables(variables: dict[str, Any], spec: ChildSpec) -> dict[str, Any]:
    """Return the variables that each child of `spec` receives, apart from its item."""
    sources = (spec.form_map or {}).items()
    mapped = {parse_target(name): require_variable(variables, source, "formMap") for name, source in sources}
    return apply_updates(variables if spec.inherit else {}, mapped)


def _build_parent_link(step: Step, token: Token, node: _Node, child_count: int) -> ParentLink:
    """Return the fields that all children of `token` have in common."""
    instance, grandparent = step.instance, step.instance.origin.parent
    return ParentLink(
        instance.id,
        node.id,
        key=token.key if node.config.join != "none" else None,
        index=0,
        root_id=grandparent.root_id if grandparent else instance.id,
        depth=grandparent.depth + 1 if grandparent else 1,
        caught_errors=list_caught_error_codes(step, token) if _is_call(node) else (),
        discards_output=not (node.result_variable or (node.stores_result and child_count == 1)),
    )


def _build_start(
    step: Step, token: Token, spec: ChildSpec, link: ParentLink, child: Child, shared_by_spec: list[dict[str, Any]]
) -> Start:
    """Return the first trigger of `child`. This changes nothing, so that a fault in one child spawns none."""
    origin, limits, shared = step.instance.origin, step.limits, shared_by_spec[child.spec_index]
    if spec.definition_id not in step.child_plans:
        raise Fault(f"the child definition {spec.definition_id!r} is not deployed", code="UNKNOWN_DEFINITION")
    if link.depth > limits.child_depth:
        raise Fault(f"children are nested deeper than the limit of {limits.child_depth}", code="TOO_MANY_CHILDREN")
    version, plan = step.child_plans[spec.definition_id]
    try:
        start_node_id = plan.resolve_start_node_id(spec.start_node_id)
    except InvalidValue as error:
        raise Fault(str(error), code="UNKNOWN_DEFINITION") from None
    item_variables = expand_updates(shared, {parse_target(spec.item_variable): child.item}) if spec.for_each else {}
    replaced_bytes = step.measure_variables({name: shared[name] for name in item_variables if name in shared})
    if step.measure_value(shared) - replaced_bytes + step.measure_variables(item_variables) > limits.value_bytes:
        cause = f"formMap takes the context of {spec.definition_id!r} past its limit of {limits.value_bytes:,} bytes"
        raise Fault(cause, code="CONTEXT_TOO_LARGE")
    own_labels = _compute_child_labels(step, token, child.spec_index, item_variables) if spec.labels else {}
    inherited_key = (step.instance.business_key or step.instance.id) if spec.inherit_business_key else None
    is_queued, input_digest = child.status == ChildStatus.QUEUED, ""
    context = item_variables if child.variables_number else shared | item_variables
    if plan.input:
        try:
            parsed = plan.input.parse(
                shared | item_variables, is_partial=not spec.auto_submit, keeps_undeclared=spec.inherit
            )
        except InvalidInput as error:
            raise Fault(f"child {link.index}: {error}" if spec.for_each else str(error), code=error.code) from None
        # A draft, a queued child or a START mapping gets more variables later, so its START node applies the input.
        if spec.auto_submit and not (is_queued or child.variables_number or plan.nodes[start_node_id].map_result):
            context, input_digest = parsed, CHECKED_INPUT_DIGEST
    child_origin = Origin(
        spec.definition_id,
        version,
        start_node_id,
        step.derive_id(token.key, f"seed {link.index} {child.generation}"),
        step.now_ms,
        input_digest,
        requester=origin.requester,
        beneficiary=origin.beneficiary,
        parent=link,
        traceparent=origin.traceparent,
        tracestate=origin.tracestate,
        business_key=own_labels.get(BUSINESS_KEY_LABEL, inherited_key),
    )
    labels = step.instance.labels | own_labels if own_labels else step.instance.labels
    if inherited_key and BUSINESS_KEY_LABEL in labels and BUSINESS_KEY_LABEL not in own_labels:
        # A parent that is itself a child can have the label without being addressed by it. It then passes its ID.
        labels = labels | {BUSINESS_KEY_LABEL: inherited_key}
    return Start(child_origin, context, is_queued or not spec.auto_submit, is_queued, None, labels or None)


def _compute_child_labels(step: Step, token: Token, spec_index: int, item_variables: dict[str, Any]) -> dict[str, str]:
    variables, labels = step.variables(token) | item_variables, {}
    for name, rule in step.nodes[token.position_node_id].prepared[spec_index].items():
        value, error = rule.compute(variables)
        if error:
            record_label_error(step, token, error)
        elif value is not None:
            labels[name] = value
    return labels


def _spawn_child(step: Step, token: Token, index: int, generation: int, start: Start) -> str:
    """Return the child's ID. The IDs of siblings sort in spawn order, close to the ID of their parent."""
    siblings_id = step.derive_id(token.key, f"children {generation}")[:16]
    child_id = f"{step.instance.origin.created_ms:012x}{siblings_id}{index:06x}"
    definition_id = start.origin.definition_id
    step.send_command(child_id, start)
    step.log(Log.CHILD_SPAWNED, token, {"child_id": child_id, "definition_id": definition_id})
    data = {"nodeID": token.position_node_id, "childID": child_id, "childDefinitionID": definition_id}
    step.emit("case.subcase.spawned", child_id, data)
    return child_id


def resume_action_for(definition: WorkflowDefinitionDraft, node: SubprocessNode | str) -> str | None:
    """Return the action that a SUBPROCESS takes when its join is met.

    Args:
        definition: The definition that contains the node.
        node: The SUBPROCESS node, or its ID.

    Returns:
        The node's `resumeAction`, or by default the action of its first edge.

    Raises:
        Fault: The node has no such edge.
    """
    model: Any = definition.nodes[node] if isinstance(node, str) else node
    for edge in definition.edges:
        if edge.source_node_id == model.id and model.config.resume_action in (None, edge.action):
            return edge.action
    raise Fault(f"SUBPROCESS {model.id!r} has no edge for its resumeAction", EngineFaultType.INVARIANT_VIOLATION)


def is_join_blocked(parent: Instance, node: _Node, token_key: str, blocked_count: int) -> bool:
    """Return whether the token `token_key` waits forever if `blocked_count` of its active children never end."""
    if (counts := CHILD_COUNTS.find(parent, token_key)) is None or node.config.join == "none":
        return False
    if node.config.join == "settled" or blocked_count >= (node.config.max_parallel or counts.total):
        return True
    return counts.total - counts.failed - blocked_count < _count_required_successes(node, counts)


class SubprocessHandler(NodeHandler[SubprocessConfig, list[dict[str, LabelRule]]]):
    node_type = "SUBPROCESS"

    def prepare(self, node: _Node, plan: Plan) -> list[dict[str, LabelRule]]:
        plan.child_definition_ids.update(spec.definition_id for spec in node.config.children)
        return [compile_labels(plan, spec.labels or {}) for spec in node.config.children]

    def enter(self, step: Step, token: Token, node: _Node) -> None:
        config = node.config
        if counts := CHILD_COUNTS.find(step.instance, token.key):
            return _retry_failed_children(step, token, node, counts)
        children = list(_iter_children(step, token, node))
        if isinstance(config.join, int) and len(children) < config.join:
            cause = f"node {node.id!r} needs {config.join} children to succeed, and has {len(children)}"
            return _handle_unmet_join(step, token, node, ChildCounts(token.ticket, 0), cause)
        active_count = config.max_parallel or len(children)
        children[active_count:] = [child._replace(status=ChildStatus.QUEUED) for child in children[active_count:]]
        counts = ChildCounts(token.ticket, len(children), transition_count=step.transition_count)
        step.wait(token)
        counts = _spawn_children(step, token, node, counts, dict(enumerate(children)))
        if config.join == "none" and not counts.variables_count:
            return _complete_detached(step, token, node)
        return _evaluate_join(step, token, node, counts._replace(first_queued_index=counts.active))

    def trigger(self, step: Step, token: Token, node: _Node, trigger: TicketTrigger) -> None:
        if isinstance(trigger, ChildEnded):
            _handle_child_ended(step, token, node, trigger)
        elif isinstance(trigger, ChildRaised):
            _handle_child_raised(step, token, node, trigger)
        elif isinstance(trigger, ActivateQueuedChildren):
            counts = CHILD_COUNTS.get(step.instance, token.key)._replace(is_activating=False)
            CHILD_COUNTS.set(step, counts, token.key)
            if not token.incident:
                _evaluate_join(step, token, node, _activate_queued_children(step, token, node, counts))
        else:
            super().trigger(step, token, node, trigger)

    def withdraw(self, step: Step, token: Token, node: _Node) -> None:
        if counts := CHILD_COUNTS.find(step.instance, token.key):
            if not (is_awaited := node.config.join != "none"):
                _detach_queued_children(step, token, node, counts)
            try:
                # The node has not completed, so its output mapping does not apply.
                if is_awaited and node.result_variable and not (node.model.mapping and node.model.mapping.isolated):
                    step.set(token, {node.result_variable: _list_outputs(step, token, counts)})
            finally:
                _stop_tracking_children(step, token, counts, cancel_active=is_awaited)


def _count_required_successes(node: _Node, counts: ChildCounts) -> int:
    join: str | int = node.config.join
    return join if isinstance(join, int) else {"all": counts.total, "any": min(1, counts.total), "settled": 0}[join]


def _is_join_met(node: _Node, counts: ChildCounts) -> bool:
    if node.config.join == "settled":
        return counts.succeeded + counts.failed == counts.total
    return node.config.join == "none" or counts.succeeded >= _count_required_successes(node, counts)


def _evaluate_join(step: Step, token: Token, node: _Node, counts: ChildCounts) -> None:
    config = node.config
    CHILD_COUNTS.set(step, counts, token.key)
    if config.join == "none":
        if not (counts := _activate_queued_children(step, token, node, counts)).is_activating:
            _stop_tracking_children(step, token, counts, cancel_active=False)
            _complete_detached(step, token, node)
    elif _is_join_met(node, counts):
        # Children that only wait for their variables must start before the node completes.
        if config.cancel_remaining or not counts.is_activating:
            _store_outputs(step, token, node, counts)
            _stop_tracking_children(step, token, counts, cancel_active=config.cancel_remaining)
            step.take(token, node.edge_for(config.resume_action))
    elif counts.total - counts.failed < (required := _count_required_successes(node, counts)):
        cause = f"node {node.id!r} needs {required} of {counts.total} children to succeed, and {counts.failed} did not"
        _handle_unmet_join(step, token, node, counts, cause)
    else:
        _activate_queued_children(step, token, node, counts)


def _handle_unmet_join(step: Step, token: Token, node: _Node, counts: ChildCounts, cause: str) -> None:
    if not node.config.on_unmet:
        raise Fault(cause, code="JOIN_UNMET")
    _store_outputs(step, token, node, counts)
    _stop_tracking_children(step, token, counts, cancel_active=True)
    step.take(token, node.edge_for(node.config.on_unmet))


def _complete_detached(step: Step, token: Token, node: _Node) -> None:
    if not node.result_variable:
        step.store_result(token, node, None)
    step.take(token, node.edge_for(node.config.resume_action))


def _handle_child_ended(step: Step, token: Token, node: _Node, ended: ChildEnded) -> None:
    counts, child = CHILD_COUNTS.get(step.instance, token.key), CHILD.get(step.instance, token.key, ended.index)
    if child.id != ended.child_id or child.status not in (ChildStatus.QUEUED, ChildStatus.ACTIVE):
        raise StaleTrigger(f"the end of child {ended.child_id!r} has already been processed")
    if ended.output is not None:
        try:
            counts = _add_output_size(step, node, counts, ended.output)
        except Fault:
            CHILD.set(step, child._replace(status=ChildStatus.OUTPUT_REJECTED), token.key, ended.index)
            if token.incident:
                return
            raise
    counts = counts._replace(active=counts.active - (child.status == ChildStatus.ACTIVE))
    if ended.state == WorkflowState.SUCCEEDED:
        counts = counts._replace(succeeded=counts.succeeded + 1)
        child = Child(child.spec_index, None, ChildStatus.SUCCEEDED, child.id, child.generation, ended.output)
    else:
        counts, child = counts._replace(failed=counts.failed + 1), child._replace(status=ChildStatus.FAILED)
    CHILD.set(step, child, token.key, ended.index)
    CHILD_COUNTS.set(step, counts, token.key)
    step.log(Log.CHILD_ENDED, token, {"child_id": child.id, "state": ended.state.value, "code": ended.code})
    if ended.code:
        error, propagates = (step, token, ended.code, ended.message), ended.state == WorkflowState.FAILED
        if catch_error(*error) or (propagates and _is_call(node) and fail_if_caller_catches(*error)):
            return
    if not token.incident:
        _evaluate_join(step, token, node, counts)


def _add_output_size(step: Step, node: _Node, counts: ChildCounts, output: Any) -> ChildCounts:
    size, limit = step.measure_value(output), step.limits.value_bytes
    subject = f"the outputs of the children of node {node.id!r}"
    if node.result_variable and counts.output_bytes + size > limit:
        raise Fault(f"{subject} exceed the limit of {limit:,} bytes (value_bytes)", code="CONTEXT_TOO_LARGE")
    step.check_local_bytes(size, subject)
    return _add_local_bytes(step, counts._replace(output_bytes=counts.output_bytes + size), size)


def _handle_child_raised(step: Step, token: Token, node: _Node, raised: ChildRaised) -> None:
    code, message, is_forwarded = raised.code, raised.message, False

    def resume_child() -> None:
        # If the token has been cancelled, so will the child be, and it must not be resumed before that.
        if not is_forwarded and CHILD_COUNTS.find(step.instance, token.key):
            raised.resume_child(step)

    step.defer(resume_child)
    caught = catch_error(step, token, code, message) if raised.is_error else catch_escalation(step, token, code)
    if not caught and _is_call(node):
        is_forwarded = forward_to_caller(step, raised.is_error, code, message, raised.child_id, raised.child_ticket)


def _retry_failed_children(step: Step, token: Token, node: _Node, counts: ChildCounts) -> None:
    """Replace the children that failed. Those that succeeded keep their outputs, and active ones continue."""
    counts = counts._replace(ticket=token.ticket, transition_count=step.transition_count)
    CHILD_COUNTS.set(step, counts, token.key)
    replacements = {}
    for index in range(0 if _is_join_met(node, counts) else counts.total):
        if (child := CHILD.get(step.instance, token.key, index)).status == ChildStatus.FAILED:
            replacements[index] = Child(child.spec_index, child.item, ChildStatus.QUEUED, "", child.generation + 1)
        elif child.status == ChildStatus.OUTPUT_REJECTED:
            step.send_command(child.id, ResendChildEnded())
            CHILD.set(step, child._replace(status=ChildStatus.ACTIVE), token.key, index)
    step.wait(token)
    if replacements:
        counts = _spawn_children(step, token, node, counts, replacements)
    _evaluate_join(step, token, node, counts._replace(failed=counts.failed - len(replacements), first_queued_index=0))


def _activate_queued_children(step: Step, token: Token, node: _Node, counts: ChildCounts) -> ChildCounts:
    # Sequential children are not a loop: each counts its transitions from the spawn, not from its sibling's end.
    step.transition_count = min(step.transition_count, counts.transition_count)
    active_count, index = counts.active, counts.first_queued_index
    while index < counts.total and active_count < (node.config.max_parallel or counts.total):
        if (child := CHILD.get(step.instance, token.key, index)).status == ChildStatus.QUEUED:
            if child.variables_number and step.changes.written_bytes >= MAX_ACTIVATION_BYTES:
                if not counts.is_activating:
                    step.send_command(step.instance.id, ActivateQueuedChildren(token.key))
                counts = counts._replace(is_activating=True)
                break
            activation = _build_activation(step, token, node, child.spec_index, child.variables_number)
            if child.variables_number:
                step.count_written_bytes(step.measure_value(activation.variables))
            step.send_command(child.id, activation)
            CHILD.set(step, child._replace(status=ChildStatus.ACTIVE), token.key, index)
            active_count += 1
        index += 1
    counts = counts._replace(active=active_count, first_queued_index=index)
    CHILD_COUNTS.set(step, counts, token.key)
    return counts


def _build_activation(step: Step, token: Token, node: _Node, spec_index: int, variables_number: int) -> ActivateChild:
    shared = SHARED_VARIABLES.find(step.instance, token.key, variables_number)
    return ActivateChild(node.config.children[spec_index].auto_submit, shared[spec_index] if shared else None)


def _detach_queued_children(step: Step, token: Token, node: _Node, counts: ChildCounts) -> None:
    """Detached children outlive their parent, including those that still wait for their variables."""
    child_ids: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    for index in range(counts.total):
        child = CHILD.get(step.instance, token.key, index)
        if child.status == ChildStatus.QUEUED and child.variables_number:
            child_ids[child.spec_index, child.variables_number].append(child.id)
            CHILD.set(step, child._replace(status=ChildStatus.ACTIVE), token.key, index)
    for (spec_index, variables_number), ids in child_ids.items():
        activation = _build_activation(step, token, node, spec_index, variables_number)
        step.send_command(step.instance.id, ActivateDetachedChildren(ids, activation))


def _list_outputs(step: Step, token: Token, counts: ChildCounts) -> list[Any]:
    return [CHILD.get(step.instance, token.key, index).output for index in range(counts.total)]


def _store_outputs(step: Step, token: Token, node: _Node, counts: ChildCounts) -> None:
    if node.result_variable:
        step.store_result(token, node, _list_outputs(step, token, counts))
    else:
        step.store_result(token, node, CHILD.get(step.instance, token.key, 0).output if counts.total == 1 else None)


def _stop_tracking_children(step: Step, token: Token, counts: ChildCounts, cancel_active: bool) -> None:
    """Cancel the queued children, and with `cancel_active` the active ones. Then delete the handler state."""
    for index in range(counts.total):
        child = CHILD.get(step.instance, token.key, index)
        if child.status == ChildStatus.QUEUED or (child.status == ChildStatus.ACTIVE and cancel_active):
            step.send_command(child.id, Cancel("its parent no longer waits for it"))
        CHILD.set(step, None, token.key, index)
    for variables_number in range(1, counts.variables_count + 1):
        SHARED_VARIABLES.set(step, None, token.key, variables_number)
    _add_local_bytes(step, counts, -counts.local_bytes)
    CHILD_COUNTS.set(step, None, token.key)
