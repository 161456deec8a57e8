"""Phases 2 and 5: the number of edges at each node, and the conditions, actions and defaults on them.

An edge or boundary event that has no effect cannot cause a deadlock, so it is only a warning.
"""

from collections.abc import Iterator, Mapping, Sequence

from towpath.compiler.lowering import has_action_edges
from towpath.model import nodes
from towpath.model.definition import WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.diagnostics import Diagnostics, ValidationErrorCode as Code, report_edge, report_node

type OutgoingEdges = Mapping[str, Sequence[WorkflowEdge]]
"""The outgoing edges by node id, in file order."""
type _UnreachableEdges = Iterator[tuple[WorkflowEdge, str]]

_CONDITIONAL_SPLIT_TYPES = (nodes.GatewayXORSplitNode, nodes.GatewayORSplitNode)
_ACTION_NODE_TYPES = (nodes.StateNode, nodes.WaitNode, nodes.SubprocessNode, nodes.CustomNode)


def group_outgoing_edges(draft: WorkflowDefinitionDraft) -> OutgoingEdges:
    outgoing: dict[str, list[WorkflowEdge]] = {key: [] for key in draft.nodes}
    for edge in draft.edges:
        if edge.source_node_id in outgoing:
            outgoing[edge.source_node_id].append(edge)
    return outgoing


def _get_action_fields(node: nodes.WaitNode | nodes.SubprocessNode) -> dict[str, str | None]:
    """Return the action that each config field selects. The first field is for success and defaults to edge 0."""
    if isinstance(node, nodes.WaitNode):
        return {"onResolve": node.config.on_resolve, "onTimeout": node.config.on_timeout}
    return {"resumeAction": node.config.resume_action, "onUnmet": node.config.on_unmet}


def _uses_sequence_flows(
    draft: WorkflowDefinitionDraft, node: nodes.WorkflowNode, edges: Sequence[WorkflowEdge]
) -> bool:
    """Return whether `edges` are BPMN sequence flows, which may be conditional and of any number."""
    return draft.rules == "bpmn" and not isinstance(node, nodes.EndNode) and not has_action_edges(node, edges)


def check_edges(draft: WorkflowDefinitionDraft, outgoing: OutgoingEdges) -> Diagnostics:
    sequence_flow_node_ids = {
        node.id for node in draft.nodes.values() if _uses_sequence_flows(draft, node, outgoing[node.id])
    }
    for node in draft.nodes.values():
        edges = outgoing[node.id]
        has_sequence_flows = node.id in sequence_flow_node_ids
        if reason := _check_edge_count(node, edges, has_sequence_flows):
            yield report_node(Code.WRONG_EDGE_COUNT, node, reason)
        if isinstance(node, nodes.StateNode) and not has_sequence_flows:
            yield from _check_state_actions(edges)
        elif isinstance(node, (nodes.WaitNode, nodes.SubprocessNode)):
            yield from _check_named_actions(node, edges)
    for edge in draft.edges:
        target = draft.nodes[edge.destination_node_id]
        if isinstance(target, nodes.StartNode) or (
            isinstance(target, nodes.EventNode) and target.attached_to_node_id is not None
        ):
            message = f"leads into {target.id!r}, but no edge may enter a START or a boundary event. Change its target."
            yield report_edge(Code.WRONG_EDGE_COUNT, edge, message)
        source = draft.nodes[edge.source_node_id]
        if edge.condition is not None and (
            reason := _explain_ignored_condition(source, edge, source.id in sequence_flow_node_ids)
        ):
            yield report_edge(Code.INVALID_CONDITION, edge, f"has a condition that would be ignored: {reason}")


def check_default_edges(draft: WorkflowDefinitionDraft, outgoing: OutgoingEdges) -> Diagnostics:
    for node in draft.nodes.values():
        if isinstance(node, _CONDITIONAL_SPLIT_TYPES) and not any(edge.is_default for edge in outgoing[node.id]):
            message = "has no edge to take when no condition is true. Set isDefault on one of its outgoing edges."
            yield report_node(Code.SPLIT_WITHOUT_DEFAULT_EDGE, node, message)


def _check_edge_count(node: nodes.WorkflowNode, edges: Sequence[WorkflowEdge], has_sequence_flows: bool) -> str | None:
    if isinstance(node, nodes.EndNode):
        return "is an END, so no edge may leave it. Remove its outgoing edges." if edges else None
    if not edges and not has_sequence_flows and not nodes.is_event_subprocess(node):
        return "has no outgoing edge. Add one to the next node, or to an END."
    if len(edges) <= 1:
        return None
    can_branch = isinstance(node, _ACTION_NODE_TYPES) or (
        isinstance(node, nodes.GatewayNode) and node.mode is nodes.GatewayMode.SPLIT
    )
    if not (has_sequence_flows or (can_branch and not node.multi_instance)):
        return f"has {len(edges)} outgoing edges and must have one. To branch, put a split after it."
    if sum(edge.is_default for edge in edges) > 1:
        return "has more than one default edge. Keep isDefault on only one."
    return None


def _explain_ignored_condition(source: nodes.WorkflowNode, edge: WorkflowEdge, has_sequence_flows: bool) -> str | None:
    if isinstance(source, (nodes.StateNode, nodes.CustomNode)) and not has_sequence_flows:
        return None
    takes_every_edge = getattr(source, "gateway_type", None) in (nodes.GatewayType.AND, nodes.GatewayType.EVENT)
    if takes_every_edge or not (has_sequence_flows or isinstance(source, _CONDITIONAL_SPLIT_TYPES)):
        return "only XOR and OR splits and STATE nodes read conditions. Remove it, or put an XOR split here."
    if edge.is_default:
        return "a default edge is taken when no condition is true. Remove the condition or isDefault."
    if edge.is_loop_escalation:
        return "an escalation edge is taken at the loop's limit. Remove the condition, or move it to a second edge."
    return None


def _check_state_actions(edges: Sequence[WorkflowEdge]) -> Diagnostics:
    actions: set[str | None] = set()
    for edge in edges:
        if not (edge.action or "").strip() or edge.action in actions:
            message = "has no unique action, so no user could take it. Give each edge of a STATE a different action."
            yield report_edge(Code.UNKNOWN_ACTION, edge, message)
        actions.add(edge.action)


def _check_named_actions(node: nodes.WaitNode | nodes.SubprocessNode, edges: Sequence[WorkflowEdge]) -> Diagnostics:
    for field, action in _get_action_fields(node).items():
        if action is not None and all(edge.action != action for edge in edges):
            message = (
                f"has {field} {action!r}, but no outgoing edge with that action. Add the edge, or correct {field}."
            )
            yield report_node(Code.UNKNOWN_ACTION, node, message)


def find_warnings(draft: WorkflowDefinitionDraft, outgoing: OutgoingEdges) -> Diagnostics:
    for node in draft.nodes.values():
        edges = outgoing[node.id]
        if _uses_sequence_flows(draft, node, edges) and not isinstance(node, _CONDITIONAL_SPLIT_TYPES):
            continue
        for edge, reason in _find_unreachable_edges(node, edges):
            yield report_edge(Code.EDGE_NEVER_TAKEN, edge, f"is never taken: {reason}")
        for edge in edges:
            if field := _find_ignored_edge_field(node, edge):
                yield report_edge(Code.SETTING_IGNORED, edge, f"has {field}, which this node does not read. Remove it.")
    yield from _find_unreachable_boundary_events(draft)


def _find_unreachable_edges(node: nodes.WorkflowNode, edges: Sequence[WorkflowEdge]) -> _UnreachableEdges:
    if isinstance(node, _CONDITIONAL_SPLIT_TYPES):
        yield from _find_unreachable_split_edges(node, edges)
    elif isinstance(node, (nodes.WaitNode, nodes.SubprocessNode)) and edges:
        fields = _get_action_fields(node)
        success_action, failure_action = fields.values()
        first_by_action = {edge.action: edge for edge in reversed(edges) if edge.action is not None}
        taken = (
            edges[0] if success_action is None else first_by_action.get(success_action),
            first_by_action.get(failure_action or ""),
        )
        for edge in edges:
            if not any(edge is candidate for candidate in taken):
                yield edge, f"neither {' nor '.join(fields)} selects it. Name its action in one of them, or remove it."


def _find_unreachable_split_edges(
    node: nodes.GatewayXORSplitNode | nodes.GatewayORSplitNode, edges: Sequence[WorkflowEdge]
) -> _UnreachableEdges:
    is_exclusive = isinstance(node, nodes.GatewayXORSplitNode)
    has_limit = isinstance(node, nodes.GatewayXORSplitNode) and node.max_loop_iterations is not None
    unconditional = next(
        (e for e in edges if e.condition is None and not e.is_default and not e.is_loop_escalation), None
    )
    follows_unconditional = False
    for edge in edges:
        if edge.is_loop_escalation:
            if not has_limit and not edge.is_default:
                yield edge, "it is an escalation edge, but the split has no maxLoopIterations. Set one, or remove it."
        # An OR split requires a default edge even beside an unconditional one, so only XOR splits are reported.
        elif is_exclusive and unconditional is not None and (follows_unconditional or edge.is_default):
            yield edge, f"edge {unconditional.id!r} has no condition, so it is always taken. Give it a condition."
        follows_unconditional = follows_unconditional or edge is unconditional


def _find_ignored_edge_field(source: nodes.WorkflowNode, edge: WorkflowEdge) -> str | None:
    if edge.action is not None and not isinstance(source, _ACTION_NODE_TYPES):
        return "an action"
    if edge.is_default and not isinstance(source, (*_CONDITIONAL_SPLIT_TYPES, nodes.CustomNode)):
        return "isDefault"
    if edge.is_loop_escalation and not isinstance(source, _CONDITIONAL_SPLIT_TYPES):
        return "isLoopEscalation"
    return None


def _find_unreachable_boundary_events(draft: WorkflowDefinitionDraft) -> Diagnostics:
    catch_event_ids: dict[tuple[str, str], str] = {}
    for node in draft.nodes.values():
        if not isinstance(node, (nodes.ErrorEventNode, nodes.EscalationEventNode)) or node.attached_to_node_id is None:
            continue
        activity = draft.nodes[node.attached_to_node_id]
        if isinstance(activity, (nodes.StateNode, nodes.WaitNode)):
            message = (
                f"never fires: the {activity.node_type} {activity.id!r} raises no {node.event_type}. Move or remove it."
            )
            yield report_node(Code.WATCHER_NEVER_FIRES, node, message)
        elif isinstance(node, nodes.ErrorEventNode):
            first = catch_event_ids.setdefault((activity.id, node.config.error_code), node.id)
            if first != node.id:
                message = f"never fires: {first!r} catches the same error first. Change its errorCode, or remove it."
                yield report_node(Code.WATCHER_NEVER_FIRES, node, message)
