"""Generates nodes for implicit splits, joins and ends and for multi-instance activities, so each node has one job.

A node `x` keeps its ID, and the nodes generated for it are `x#split`, `x#end` and so on. Stored tokens have these IDs.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from towpath.model.definition import WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.nodes import (
    CustomNode,
    EndNode,
    EventNode,
    GatewayNode,
    GatewayType,
    GatewayXORJoinNode,
    GatewayXORSplitNode,
    StateNode,
    WorkflowNode,
    convert_start_event,
    is_event_subprocess,
)
lazy from towpath.core.plan import GeneratedNodeType

DEFAULT_ACTION = "complete"
"""The only action of a STATE whose edges name none."""


def get_source_node_id(definition: WorkflowDefinitionDraft, node_id: str) -> str:
    """Return the ID of the node in `definition` that `node_id` is, or was generated for."""
    return node_id if node_id in definition.nodes else node_id.partition("#")[0]


def has_action_edges(node: WorkflowNode, edges: Sequence[WorkflowEdge]) -> bool:
    return any(edge.action for edge in edges) or (isinstance(node, CustomNode) and bool(edges))


def lower_definition(definition: WorkflowDefinitionDraft) -> tuple[dict[str, WorkflowNode], Sequence[WorkflowEdge]]:
    """Return the nodes and edges to compile. The default rules have no implicit splits, joins or ends."""
    definition = replace(definition, nodes={id: convert_start_event(node) for id, node in definition.nodes.items()})
    if definition.rules != "bpmn" and not any(node.multi_instance for node in definition.nodes.values()):
        return definition.nodes, definition.edges
    lowering = _Lowering(definition)
    return lowering.nodes, list(lowering.edges.values())


class _Lowering:
    def __init__(self, definition: WorkflowDefinitionDraft) -> None:
        self.nodes = dict(definition.nodes)
        self.edges: dict[str | tuple[str, str], WorkflowEdge] = {edge.id: edge for edge in definition.edges}
        incoming: defaultdict[str, list[WorkflowEdge]] = defaultdict(list)
        outgoing: defaultdict[str, list[WorkflowEdge]] = defaultdict(list)
        for edge in definition.edges:
            incoming[edge.destination_node_id].append(edge)
            outgoing[edge.source_node_id].append(edge)
        has_bpmn_rules = definition.rules == "bpmn"
        for node in definition.nodes.values():
            if has_bpmn_rules and isinstance(node, GatewayNode):
                self._lower_gateway(node, incoming[node.id], outgoing[node.id])
            elif node.multi_instance or (
                has_bpmn_rules and not (isinstance(node, EndNode) or is_event_subprocess(node))
            ):
                self._lower_activity(node, incoming[node.id], outgoing[node.id])
            activity = definition.nodes.get(node.attached_to_node_id or "") if isinstance(node, EventNode) else None
            if activity and activity.multi_instance:
                self.nodes[node.id] = replace(node, attached_to_node_id=f"{activity.id}#rounds")

    def _lower_gateway(self, node: GatewayNode, incoming: list[WorkflowEdge], outgoing: list[WorkflowEdge]) -> None:
        if node.gateway_type in (GatewayType.AND, GatewayType.OR):
            self.nodes[node.id] = CustomNode(id=node.id, type_name=GeneratedNodeType.SPLIT, effects=node.effects)
        elif isinstance(node, GatewayXORJoinNode) and _is_branching(outgoing):
            self.nodes[node.id] = GatewayXORSplitNode(id=node.id, effects=node.effects)
        if node.gateway_type is GatewayType.AND:
            self._update_edges(outgoing, is_default=False, is_loop_escalation=False)
        if len(incoming) > 1 and node.gateway_type is GatewayType.AND:
            entry_ids = [f"{node.id}#{number}" for number in range(1, len(incoming) + 1)]
            for entry_id, edge in zip(entry_ids, incoming, strict=True):
                self._add_node(entry_id, GeneratedNodeType.AND_ENTRY, entries=entry_ids)
                self._redirect_edges([edge], entry_id, node.id)
        elif len(incoming) > 1 and node.gateway_type is GatewayType.OR:
            self._redirect_edges(incoming, self._add_node(f"{node.id}#join", GeneratedNodeType.OR_JOIN), node.id)
        if not outgoing:
            self._lower_outgoing_edges(node, node.id, outgoing)

    def _lower_activity(self, node: WorkflowNode, incoming: list[WorkflowEdge], outgoing: list[WorkflowEdge]) -> None:
        exit_id = node.id
        if node.multi_instance:
            exit_id = self._add_node(f"{node.id}#rounds", GeneratedNodeType.MULTI_INSTANCE_BODY, node=node.id)
            self._update_edges(incoming, destination_node_id=exit_id)
            self._update_edges(outgoing, source_node_id=exit_id, action=None)
            end_id = self._add_node(f"{node.id}#done", GeneratedNodeType.ITERATION_END, node=node.id)
            self._add_edge(node.id, end_id)
            if has_action_edges(node, outgoing):
                # The activity's only action, with its guard, ends an iteration.
                self.edges[node.id, end_id] = replace(outgoing[0], id="#", destination_node_id=end_id)
                self._update_edges(outgoing, condition=None)
        if not has_action_edges(node, outgoing):
            self._lower_outgoing_edges(node, exit_id, outgoing)

    def _lower_outgoing_edges(self, node: WorkflowNode, exit_id: str, outgoing: list[WorkflowEdge]) -> None:
        """Give the node `exit_id` exactly one outgoing edge, by adding an END or a split if necessary."""
        if not outgoing:
            end_id = f"{node.id}#end"
            self.nodes[end_id] = EndNode(id=end_id)
            self._add_edge(exit_id, end_id)
        elif _is_branching(outgoing):
            split_id = self._add_node(f"{node.id}#split", GeneratedNodeType.SPLIT)
            self._update_edges(outgoing, source_node_id=split_id)
            self._add_edge(exit_id, split_id)
        else:
            self._update_edges(outgoing, action=self._get_default_action(exit_id))

    def _redirect_edges(self, edges: list[WorkflowEdge], via_id: str, destination_id: str) -> None:
        self._update_edges(edges, destination_node_id=via_id)
        self._add_edge(via_id, destination_id)

    def _add_node(self, node_id: str, node_type: GeneratedNodeType, **config: str | list[str]) -> str:
        self.nodes[node_id] = CustomNode(id=node_id, type_name=node_type, config=config)
        return node_id

    def _add_edge(self, source_id: str, destination_id: str) -> None:
        action = self._get_default_action(source_id)
        edge = WorkflowEdge(id="#", source_node_id=source_id, destination_node_id=destination_id, action=action)
        self.edges[source_id, destination_id] = edge

    def _update_edges(self, edges: list[WorkflowEdge], **fields: Any) -> None:
        for edge in edges:
            self.edges[edge.id] = replace(self.edges[edge.id], **fields)

    def _get_default_action(self, source_id: str) -> str | None:
        return DEFAULT_ACTION if isinstance(self.nodes[source_id], StateNode) else None


def _is_branching(outgoing: Sequence[WorkflowEdge]) -> bool:
    return len(outgoing) > 1 or any(edge.condition is not None for edge in outgoing)
