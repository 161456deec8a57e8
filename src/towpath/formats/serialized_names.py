"""The parts of a file that the structs do not store: the tags that select a node's class, and default edge ids."""

from collections.abc import Sequence
from typing import Any

from towpath.model import nodes

BUILT_IN_NODE_CLASSES: tuple[type[nodes.WorkflowNode], ...] = (
    nodes.StartNode,
    nodes.EndNode,
    nodes.TaskNode,
    nodes.GatewayXORSplitNode,
    nodes.GatewayXORJoinNode,
    nodes.GatewayANDSplitNode,
    nodes.GatewayANDJoinNode,
    nodes.GatewayORSplitNode,
    nodes.GatewayORJoinNode,
    nodes.GatewayEventSplitNode,
    nodes.GatewayDiscriminatorNode,
    nodes.MessageEventNode,
    nodes.SignalEventNode,
    nodes.TimerEventNode,
    nodes.ErrorEventNode,
    nodes.EscalationEventNode,
    nodes.StateNode,
    nodes.WaitNode,
    nodes.SubprocessNode,
    nodes.ScopeNode,
)

_ATTRIBUTES_BY_TAG = {"nodeType": "node_type", "gatewayType": "gateway_type", "mode": "mode", "eventType": "event_type"}


def get_node_tags(node: nodes.WorkflowNode | type[nodes.WorkflowNode]) -> dict[str, str]:
    """Return the tags that select the class of `node` in a file, from the most general to the most specific."""
    return {tag: str(getattr(node, name)) for tag, name in _ATTRIBUTES_BY_TAG.items() if hasattr(node, name)}


CLASSES_BY_TAGS = {tuple(get_node_tags(cls).values()): cls for cls in BUILT_IN_NODE_CLASSES}


def _build_next_tags() -> dict[tuple[str, ...], tuple[str, list[str]]]:
    next_tags: dict[tuple[str, ...], tuple[str, list[str]]] = {}
    for values, cls in CLASSES_BY_TAGS.items():
        for count, (tag, value) in enumerate(get_node_tags(cls).items()):
            _, choices = next_tags.setdefault(values[:count], (tag, []))
            if value not in choices:
                choices.append(value)
    return next_tags


NEXT_TAGS = _build_next_tags()
"""Maps the tag values read so far to the next tag and its allowed values."""


def assign_edge_ids(edges: Sequence[tuple[Any, Any, str | None]]) -> list[str]:
    """Return the id of each (source, destination, id). A None id becomes the first unused of `a->b`, `a->b#2`..."""
    used_ids = {explicit_id for _, _, explicit_id in edges}
    last_numbers: dict[str, int] = {}
    ids = []
    for source, destination, edge_id in edges:
        if edge_id is None:
            edge_id = base_id = f"{source}->{destination}"
            while edge_id in used_ids:
                last_numbers[base_id] = number = last_numbers.get(base_id, 1) + 1
                edge_id = f"{base_id}#{number}"
            used_ids.add(edge_id)
        ids.append(edge_id)
    return ids
