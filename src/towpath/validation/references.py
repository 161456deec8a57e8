"""Phase 1: IDs are unique, references name nodes of the right type, and each node is valid in its scope."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from towpath.model.base import get_serialized_name
from towpath.model.configs import StartConfig, TriggerType
from towpath.model.definition import WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.diagnostics import (
    Diagnostics,
    ValidationError,
    ValidationErrorCode as Code,
    report_edge,
    report_node,
)
from towpath.model.nodes import (
    ActivityNode,
    EndNode,
    EventNode,
    GatewayANDJoinNode,
    GatewayANDSplitNode,
    GatewayDiscriminatorNode,
    GatewayEventSplitNode,
    GatewayORJoinNode,
    GatewayORSplitNode,
    ScopeNode,
    StartNode,
    WorkflowNode,
    is_event_subprocess,
)
from towpath.validation.configs import EVENT_NAME_FIELDS

_MAX_SCOPE_DEPTH = 50
"""Cancelling a SCOPE recurses into the SCOPEs inside it, so the depth must stay far below the recursion limit."""
# Each paired gateway maps to its reference field, its partner's class and description, and the partner's field.
_PARTNERS: dict[type[WorkflowNode], tuple[str, type[WorkflowNode], str, str]] = {
    GatewayANDSplitNode: ("join_node_id", GatewayANDJoinNode, "an AND join", "split_node_id"),
    GatewayANDJoinNode: ("split_node_id", GatewayANDSplitNode, "an AND split", "join_node_id"),
    GatewayORSplitNode: ("join_node_id", GatewayORJoinNode, "an OR join", "split_node_id"),
    GatewayORJoinNode: ("split_node_id", GatewayORSplitNode, "an OR split", "join_node_id"),
}


def check_references(draft: WorkflowDefinitionDraft) -> Diagnostics:
    for node_class, code in ((StartNode, Code.NO_START_NODE), (EndNode, Code.NO_END_NODE)):
        # Under the bpmn rules a token also ends at a node with no outgoing edge.
        is_required = node_class is StartNode or draft.rules != "bpmn"
        if is_required and not any(
            isinstance(node, node_class) and not node.parent_node_id for node in draft.nodes.values()
        ):
            yield ValidationError(code=code, message=f"The definition has no {node_class.node_type} node. Add one.")
    for key, node in draft.nodes.items():
        if node.id != key:
            message = f"Node {key!r} has the id {node.id!r}. Remove the id, or make it equal to the key."
            yield ValidationError(code=Code.NODE_ID_KEY_MISMATCH, message=message, node_id=key)
        if error := _check_cross_reference(draft, node):
            yield error
    yield from _check_edge_references(draft)


def _check_edge_references(draft: WorkflowDefinitionDraft) -> Diagnostics:
    edge_ids: set[str] = set()
    for edge in draft.edges:
        if edge.id in edge_ids:
            yield report_edge(Code.DUPLICATE_EDGE_ID, edge, "has the id of an earlier edge. Give each edge its own id.")
        edge_ids.add(edge.id)
        if edge.source_node_id not in draft.nodes:
            message = "starts at a node that does not exist. Correct its sourceNodeID, or add the node."
            yield report_edge(Code.DANGLING_EDGE_SOURCE, edge, message)
        if (target := edge.destination_node_id) not in draft.nodes:
            message = f"leads to {target!r}, which does not exist. Correct its destinationNodeID, or add the node."
            yield report_edge(Code.DANGLING_EDGE_DESTINATION, edge, message)


def _check_cross_reference(draft: WorkflowDefinitionDraft, node: WorkflowNode) -> ValidationError | None:
    if isinstance(node, EventNode) and node.attached_to_node_id is not None:
        if (activity := draft.nodes.get(node.attached_to_node_id)) and draft.rules == "bpmn" and is_activity(activity):
            return None
        expected = "a TASK, STATE, WAIT, SUBPROCESS or custom node"
        return _check_target(draft, node, "attached_to_node_id", ActivityNode, expected)
    if isinstance(node, GatewayDiscriminatorNode) and node.origin_split_node_id is not None:
        return _check_target(draft, node, "origin_split_node_id", GatewayEventSplitNode, "an EVENT split")
    if type(node) not in _PARTNERS:
        return None
    field, node_class, expected, partner_field = _PARTNERS[type(node)]
    if draft.rules == "bpmn" and getattr(node, field) is None:
        return None
    if error := _check_target(draft, node, field, node_class, expected):
        return error
    partner = draft.nodes[getattr(node, field)]
    if getattr(partner, partner_field) == node.id:
        return None
    message = (
        f"names {partner.id!r} as its partner, but the {get_serialized_name(partner_field)} "
        "of that node does not name it back. "
        "Give each split a join of its own, and make the two name each other."
    )
    return report_node(Code.GATEWAY_PAIR_NOT_MUTUAL, node, message)


def _check_target(
    draft: WorkflowDefinitionDraft, node: WorkflowNode, field: str, node_class: type[WorkflowNode], expected: str
) -> ValidationError | None:
    target_id = getattr(node, field)
    if isinstance(draft.nodes.get(target_id), node_class):
        return None
    name = get_serialized_name(field)
    remedy = f"Set it to the id of {expected}."
    if target_id is None:
        return report_node(Code.CROSS_REFERENCE_NOT_FOUND, node, f"has no {name}. {remedy}")
    if target_id not in draft.nodes:
        message = f"has {name} {target_id!r}, which does not exist. {remedy}"
        return report_node(Code.CROSS_REFERENCE_NOT_FOUND, node, message)
    message = f"has {name} {target_id!r}, a node of another type. {remedy}"
    return report_node(Code.CROSS_REFERENCE_WRONG_TYPE, node, message)


def is_activity(node: WorkflowNode) -> bool:
    """Return whether `node` is an activity or an intermediate catch event, which represents BPMN's receive task."""
    is_catch_event = isinstance(node, EventNode) and node.waits_inline and node.attached_to_node_id is None
    return isinstance(node, ActivityNode) or is_catch_event


def split_by_scope(draft: WorkflowDefinitionDraft) -> Iterator[WorkflowDefinitionDraft]:
    """Yield one draft for the top level and one for the contents of each SCOPE.

    In its parent's draft a SCOPE is an ordinary activity. An event subprocess is omitted there: it either cancels
    every token of its parent or affects none, so it cannot make a join of its parent deadlock.
    """
    nodes: defaultdict[str | None, dict[str, WorkflowNode]] = defaultdict(dict)
    edges: defaultdict[str | None, list[WorkflowEdge]] = defaultdict(list)
    for node in draft.nodes.values():
        if not is_event_subprocess(node):
            nodes[node.parent_node_id][node.id] = node
    for edge in draft.edges:
        edges[draft.nodes[edge.source_node_id].parent_node_id].append(edge)
    return (replace(draft, nodes=nodes[parent_id], edges=tuple(edges[parent_id])) for parent_id in nodes)


def check_scopes(draft: WorkflowDefinitionDraft) -> Diagnostics:
    for node in draft.nodes.values():
        for message in _check_node_fields(draft, node):
            yield report_node(Code.INVALID_DOCUMENT, node, message)
    yield from _check_nesting(draft)
    yield from _check_scope_edges(draft)
    yield from _check_duplicate_start_events(draft)


def _check_node_fields(draft: WorkflowDefinitionDraft, node: WorkflowNode) -> Iterator[str]:
    if _has_reserved_id(draft, node):
        yield "has a # in its id, which is reserved for the nodes that the compiler generates. Rename it."
    if draft.rules == "bpmn" and isinstance(node, GatewayDiscriminatorNode):
        yield "is a discriminator, which the bpmn rules do not support. Make it an XOR join."
    if isinstance(node, StartNode):
        yield from _check_start(node.config, draft.nodes.get(node.parent_node_id or ""))
    if isinstance(node, EventNode) and is_event_subprocess(draft.nodes.get(node.attached_to_node_id or "")):
        yield "is attached to an event subprocess, which cannot have boundary events. Attach it to a node inside."
    if _ignores_mapping(node):
        yield "has a mapping that it would ignore. Use a `set` effect."
    elif isinstance(node, StartNode) and node.parent_node_id is None and node.mapping and node.effects:
        yield "has both a mapping and effects, which would not see the payload. Move the effects to the next node."
    if not (multi_instance := node.multi_instance):
        return
    sizes = (multi_instance.for_each, multi_instance.count)
    if is_event_subprocess(node):
        yield "is an event subprocess, which cannot have multiInstance. Move multiInstance to a node inside it."
    elif not is_activity(node):
        yield "has multiInstance, which only an activity may have. Put the node in a SCOPE that has it."
    elif sizes.count(None) != 1 or {} in sizes:
        yield "needs either multiInstance.forEach or multiInstance.count. Set exactly one."
    elif (multi_instance.output is None) != (multi_instance.result_variable is None):
        yield "needs multiInstance.output and multiInstance.resultVariable together. Set both or neither."


def _has_reserved_id(draft: WorkflowDefinitionDraft, node: WorkflowNode) -> bool:
    """The compiler names the nodes that it generates for node `x` as `x#suffix`."""
    if "#" not in node.id:
        return False
    prefix_node = draft.nodes.get(node.id.rpartition("#")[0])
    is_expanded = isinstance(prefix_node, ScopeNode) or bool(prefix_node and prefix_node.multi_instance)
    return draft.rules == "bpmn" or is_expanded or bool(node.multi_instance)


def _ignores_mapping(node: WorkflowNode) -> bool:
    if not node.mapping or is_activity(node):
        return False
    # A throw event only reads variables. A boundary event and a START with a trigger only write them.
    if isinstance(node, EventNode) and node.throw:
        return bool(node.mapping.outputs)
    starts_on_event = isinstance(node, StartNode) and node.config.trigger_type is not TriggerType.MANUAL
    if starts_on_event or (isinstance(node, EventNode) and node.attached_to_node_id):
        return bool(node.mapping.inputs)
    return True


def _check_start(config: StartConfig, parent: WorkflowNode | None) -> Iterator[str]:
    if is_event_subprocess(parent):
        if config.trigger_type is TriggerType.MANUAL:
            yield "starts an event subprocess. Set triggerType to MESSAGE, SIGNAL, TIMER, ERROR or ESCALATION."
        elif config.trigger_type is TriggerType.ERROR and not config.interrupting:
            yield "has triggerType ERROR and interrupting false, but an error always interrupts. Remove interrupting."
        return
    if parent is not None and config.trigger_type is not TriggerType.MANUAL:
        yield "starts a SCOPE, so it has no trigger. Remove triggerType, or set triggeredByEvent on the SCOPE."
        return
    event_subprocess_settings = {
        f"triggerType {config.trigger_type}": config.trigger_type in (TriggerType.ERROR, TriggerType.ESCALATION),
        "interrupting false": not config.interrupting,
        "correlationKey": config.correlation_key is not None,
        "timerDuration": config.timer_duration is not None,
        "JSONLogic in timerDate": isinstance(config.timer_date, dict),
    }
    for setting, is_set in event_subprocess_settings.items():
        if is_set:
            yield (
                f"has {setting}, which only the START of an event subprocess may have. "
                "Remove it, or put the START in a SCOPE with triggeredByEvent."
            )


def _check_nesting(draft: WorkflowDefinitionDraft) -> Diagnostics:
    nodes = draft.nodes
    start_counts = Counter(node.parent_node_id for node in nodes.values() if isinstance(node, StartNode))
    for node in nodes.values():
        parent_id = node.parent_node_id
        activity = nodes.get(node.attached_to_node_id or "") if isinstance(node, EventNode) else None
        if parent_id is not None and not isinstance(nodes.get(parent_id), ScopeNode):
            code = Code.CROSS_REFERENCE_WRONG_TYPE if parent_id in nodes else Code.CROSS_REFERENCE_NOT_FOUND
            message = f"has parentNodeID {parent_id!r}, which is not a SCOPE. Set it to the id of one."
            yield report_node(code, node, message)
        elif activity and activity.parent_node_id != parent_id:
            message = f"is attached to {activity.id!r}, which is in another SCOPE. Give both the same parentNodeID."
            yield report_node(Code.INVALID_DOCUMENT, node, message)
        elif isinstance(node, ScopeNode) and start_counts[node.id] != 1:
            message = f"has {start_counts[node.id]} START nodes inside. Give it exactly one."
            yield report_node(Code.NO_START_NODE, node, message)
        elif isinstance(node, ScopeNode) and _exceeds_max_depth(draft, node):
            message = f"is nested inside itself, or inside more than {_MAX_SCOPE_DEPTH} SCOPEs."
            yield report_node(Code.INVALID_DOCUMENT, node, message)


def _exceeds_max_depth(draft: WorkflowDefinitionDraft, node: WorkflowNode) -> bool:
    for _ in range(_MAX_SCOPE_DEPTH + 1):
        if (parent := draft.nodes.get(node.parent_node_id or "")) is None:
            return False
        node = parent
    return True


def _check_scope_edges(draft: WorkflowDefinitionDraft) -> Diagnostics:
    for edge in draft.edges:
        source, target = draft.nodes.get(edge.source_node_id), draft.nodes.get(edge.destination_node_id)
        if is_event_subprocess(source) or is_event_subprocess(target):
            message = "enters or leaves an event subprocess, which cannot have edges. Remove it or triggeredByEvent."
            yield report_edge(Code.WRONG_EDGE_COUNT, edge, message)
        elif source and target and source.parent_node_id != target.parent_node_id:
            message = "crosses the boundary of a SCOPE. Connect it to the SCOPE node instead."
            yield report_edge(Code.INVALID_DOCUMENT, edge, message)


def _check_duplicate_start_events(draft: WorkflowDefinitionDraft) -> Diagnostics:
    start_ids_by_event: dict[tuple[str | None, TriggerType, str], str] = {}
    for node in draft.nodes.values():
        scope = draft.nodes.get(node.parent_node_id or "")
        if not (scope and is_event_subprocess(scope) and isinstance(node, StartNode)):
            continue
        trigger_type = node.config.trigger_type
        if trigger_type in EVENT_NAME_FIELDS and (name := getattr(node.config, EVENT_NAME_FIELDS[trigger_type])):
            first_id = start_ids_by_event.setdefault((scope.parent_node_id, trigger_type, name), node.id)
            if first_id != node.id:
                message = (
                    f"starts an event subprocess on the {trigger_type} {name!r}, as {first_id!r} does in the same "
                    "scope. Merge the two event subprocesses, or change the event of one."
                )
                yield report_node(Code.INVALID_DOCUMENT, node, message)
