"""Maps nodes to BPMN element tags, event kinds and labels. Rendering, export and import share this mapping."""

from typing import Any

from towpath.expressions.jsonlogic.formatting import humanize_json_logic
from towpath.model import nodes
from towpath.model.configs import TriggerType
from towpath.model.definition import WorkflowEdge
from towpath.model.nodes import EventNode, GatewayType, WorkflowNode

THROW, CATCH = "intermediateThrowEvent", "intermediateCatchEvent"
TASKS = ("serviceTask", "task", "scriptTask", "sendTask", "businessRuleTask", "manualTask", "userTask", "receiveTask")
ACTIVITIES = (*TASKS, "callActivity", "subProcess")

_GATEWAY_TAGS = {
    GatewayType.XOR: "exclusiveGateway",
    GatewayType.AND: "parallelGateway",
    GatewayType.OR: "inclusiveGateway",
    GatewayType.EVENT: "eventBasedGateway",
    GatewayType.DISCRIMINATOR: "exclusiveGateway",
}
_TAGS_BY_NODE_CLASS: dict[type[WorkflowNode], tuple[str, ...]] = {
    nodes.StartNode: ("startEvent",),
    nodes.EndNode: ("endEvent",),
    nodes.TaskNode: (*TASKS, THROW, "endEvent"),
    nodes.StateNode: ("userTask", "manualTask"),
    nodes.WaitNode: ("receiveTask",),
    nodes.SubprocessNode: ("callActivity",),
    nodes.ScopeNode: ("subProcess",),
    nodes.GatewayXORJoinNode: ("exclusiveGateway", THROW, CATCH, "task", "manualTask"),
}


def get_element_tag(node: WorkflowNode, *, has_outgoing: bool = False) -> str:
    """Return the tag in `metadata.bpmn.element` if it is valid for `node`, and otherwise the node's default tag."""
    tags = list_element_tags(node)
    imported_tag = _get_bpmn_metadata(node).get("element")
    if imported_tag not in tags or (imported_tag == "endEvent" and has_outgoing):
        return tags[0]
    return str(imported_tag)


def list_element_tags(node: WorkflowNode) -> tuple[str, ...]:
    """Return the tags that can represent `node`, such as `serviceTask`. The first one is the default."""
    if type(node) in _TAGS_BY_NODE_CLASS:
        return _TAGS_BY_NODE_CLASS[type(node)]
    if isinstance(node, nodes.GatewayNode):
        return (_GATEWAY_TAGS[node.gateway_type],)
    if not isinstance(node, EventNode):
        return ("task",)
    if node.attached_to_node_id is not None:
        return ("boundaryEvent",)
    is_message = isinstance(node, nodes.MessageEventNode)
    if node.waits_inline:
        return (CATCH, "receiveTask") if is_message else (CATCH,)
    return (THROW, "endEvent", "sendTask") if is_message else (THROW, "endEvent")


def get_event_kind(node: WorkflowNode, *, has_outgoing: bool = False) -> str | None:
    """Return "message", "signal", "timer", "error", "escalation", "terminate", "link", or `None` for no event."""
    if not get_element_tag(node, has_outgoing=has_outgoing).endswith("Event"):
        return None
    if isinstance(node, EventNode):
        return node.event_type.lower()
    if isinstance(node, nodes.StartNode):
        return None if node.config.trigger_type == TriggerType.MANUAL else node.config.trigger_type.lower()
    if isinstance(node, nodes.EndNode):
        return "error" if node.config.error_code else "terminate" if node.config.terminate else None
    if isinstance(node, nodes.TaskNode):
        return "message"
    return "link" if _get_bpmn_metadata(node).get("event") == "link" else None


def get_link_name(node: WorkflowNode) -> str | None:
    """Return the name that pairs a throwing and a catching link event, or `None` if `node` is not a link event."""
    if get_event_kind(node) != "link":
        return None
    name = _get_bpmn_metadata(node).get("link")
    return name if isinstance(name, str) else ""


def is_link_jump(source: WorkflowNode, destination: WorkflowNode) -> bool:
    """Return whether `source` and `destination` are paired link events, between which BPMN draws no flow."""
    name = get_link_name(source)
    is_same_link = name is not None and name == get_link_name(destination)
    return is_same_link and (get_element_tag(source), get_element_tag(destination)) == (THROW, CATCH)


def get_node_label(node: WorkflowNode) -> str:
    return node.name if node.name is not None else node.id


def get_edge_label(edge: WorkflowEdge) -> str:
    """Return the name of `edge`, or its action and condition if it has no name."""
    return edge.name if edge.name is not None else get_default_edge_label(edge)


def get_default_edge_label(edge: WorkflowEdge) -> str:
    condition = None if edge.condition is None else humanize_json_logic(edge.condition)
    return ": ".join(part for part in (edge.action, condition) if part)


def _get_bpmn_metadata(node: WorkflowNode) -> dict[str, Any]:
    metadata = (node.metadata or {}).get("bpmn")
    return metadata if isinstance(metadata, dict) else {}
