"""Formats an instance's history for operators, with one row for each event. Engine-internal entries are omitted."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from towpath._util.text import sanitize_text
from towpath._util.values import encode_json
from towpath.compiler.lowering import get_source_node_id
from towpath.core.history import ActivityLogEntry, ActivityLogEntryType as Log
from towpath.model import nodes
from towpath.model.definition import WorkflowDefinition
from towpath.model.nodes import convert_start_event

_MAX_TEXT_CHARS = 300
_STYLES = {Log.FAULT: "red", Log.ATTEMPT_FAILED: "yellow", Log.ERROR_RAISED: "yellow", Log.TOKEN_CANCELED: "dim"}
_TEXT_BY_ENTRY_TYPE = {
    Log.ERROR_RAISED: "raised",
    Log.ESCALATION_RAISED: "escalated",
    Log.FAULT: "fault",
    Log.INCIDENT_RETRIED: "retried",
    Log.INSTANCE_CANCELLED: "cancelled",
    Log.LABELS_SET: "labels set",
    Log.LATE_RESULT: "late result ignored",
    Log.VARIABLES_SET: "variables set",
}
_TEXT_ON_ENTRY = {nodes.StateNode: "user task opened", nodes.WaitNode: "waits for a callback"}
_TEXT_ON_COMPLETION = {
    nodes.EndNode: "ended",
    nodes.TimerEventNode: "timer fired",
    nodes.ErrorEventNode: "caught the error",
    nodes.EscalationEventNode: "caught the escalation",
}


class TimelineRow(NamedTuple):
    time: str
    node: str
    text: str
    style: str


def build_timeline(definition: WorkflowDefinition, history: Sequence[ActivityLogEntry]) -> Iterator[TimelineRow]:
    day = history[0].timestamp[:10] if history else ""
    for index, entry in enumerate(history):
        detail = entry.detail or {}
        parts = [_describe_entry(definition, history, index)]
        if actor := detail.get("actor"):
            parts.append(f"by {actor}")
        if (data := detail.get("data")) is not None:
            parts.append(f"with {encode_json(data).decode()}")
        for name, value in detail.get("variables", {}).items():
            parts.append(f"{name} = {sanitize_text(encode_json(value).decode(), 60)}")
        for name, value in detail.get("labels", {}).items():
            parts.append(f"{name} removed" if value is None else f"{name}={sanitize_text(value, 60)}")
        if text := ", ".join(filter(None, parts)):
            if entry.timestamp[:10] != day:
                day = entry.timestamp[:10]
                yield TimelineRow(day, "", "", "bold")
            time = datetime.fromisoformat(entry.timestamp).time().isoformat("milliseconds")
            node = get_node_label(definition, entry.node_id) if entry.node_id else ""
            yield TimelineRow(time, node, sanitize_text(text, _MAX_TEXT_CHARS), _STYLES.get(entry.type, ""))


def get_node_label(definition: WorkflowDefinition, node_id: str) -> str:
    node = definition.nodes.get(get_source_node_id(definition, node_id))
    return sanitize_text(node.name or node.id if node else node_id, 48)


def format_candidates(assignee: str | None, groups: Sequence[str], max_group_count: int | None = None) -> str:
    """Describe who may act on a user task."""
    listed_groups = groups[:max_group_count]
    text = " or ".join(filter(None, [assignee, *(f"group {group}" for group in listed_groups)])) or "anyone"
    return f"{text} and others" if len(listed_groups) < len(groups) else text


def describe_event_subprocess(definition: WorkflowDefinition, node_id: str) -> str | None:
    """If `node_id` is the start event of an event subprocess, name that subprocess and say whether it interrupts."""
    node = definition.nodes.get(node_id)
    if not (isinstance(node, nodes.StartNode) and node.parent_node_id and convert_start_event(node) is not node):
        return None
    mode = "interrupting" if node.config.interrupting else "non-interrupting"
    return f"{mode} event subprocess {get_node_label(definition, node.parent_node_id)}"


def _describe_entry(definition: WorkflowDefinition, history: Sequence[ActivityLogEntry], index: int) -> str | None:
    entry = history[index]
    detail: dict[str, Any] = entry.detail or {}
    node = convert_start_event(definition.nodes.get(entry.node_id or ""))
    is_boundary_event = getattr(node, "attached_to_node_id", None) is not None
    match entry.type:
        case Log.NODE_ENTERED | Log.NODE_COMPLETED if isinstance(node, nodes.StartNode):
            return "started" if entry.type is Log.NODE_ENTERED else None
        case Log.NODE_COMPLETED if isinstance(node, nodes.GatewayNode):
            return _describe_gateway(definition, node, history[index + 1 : index + 4])
        case Log.NODE_COMPLETED if (
            isinstance(node, nodes.ErrorEventNode | nodes.EscalationEventNode) and not is_boundary_event
        ):
            return None  # The ERROR_RAISED or ESCALATION_RAISED entry already describes this.
        case Log.NODE_ENTERED:
            return next((text for cls, text in _TEXT_ON_ENTRY.items() if isinstance(node, cls)), None)
        case Log.NODE_COMPLETED if isinstance(node, nodes.SubprocessNode):
            following = _find_next_node_label(definition, history, index)
            return f"continued to {following}" if following else "done"
        case Log.NODE_COMPLETED:
            return _describe_completion(node, detail)
        case Log.CHILD_SPAWNED:
            return _describe_spawn(history, index)
        case Log.CHILD_ENDED:
            code = detail.get("code")
            cause = f" with {code}" if code and code != detail["state"] else ""
            return f"child {detail['child_id']} {detail['state'].lower()}{cause}"
        case Log.TOKEN_FORKED if subprocess := describe_event_subprocess(definition, entry.node_id or ""):
            return None if detail.get("watchers") else f"started {subprocess}"
        case Log.TOKEN_FORKED if not (detail.get("watchers") or (node and nodes.is_event_subprocess(node))):
            return "branched to " + ", ".join(get_node_label(definition, id) for id in detail["children"].values())
        case Log.TOKEN_CANCELED if not (is_boundary_event or isinstance(node, nodes.GatewayNode)):
            preceding = history[max(index - 2, 0) : index]
            has_raised = any(item.type is Log.ERROR_RAISED and item.token_id == entry.token_id for item in preceding)
            return None if has_raised else "stopped"
        case Log.FAULT if index and _is_same_error(history[index - 1], detail):
            return "not caught"
        case Log.ATTEMPT_FAILED:
            delay = f"; next in {ms / 1000:g} s" if (ms := detail.get("retry_in_ms")) is not None else ""
            return f"attempt {detail['attempt']} failed: {detail.get('message', '')}{delay}"
    if text := _TEXT_BY_ENTRY_TYPE.get(entry.type):
        summary = f"{text} {detail.get('code', '')}".rstrip()
        reason = detail.get("message") or detail.get("reason")
        return f"{summary}: {reason}" if reason else summary
    return None


def _describe_completion(node: object, detail: dict[str, Any]) -> str:
    match node:
        case nodes.StateNode() if "action" in detail:
            return f"action {detail['action']}"
        case nodes.WaitNode():
            return "timed out" if detail.get("timed_out") else "callback received"
        case nodes.MessageEventNode():
            return f"{'sent' if node.throw else 'received'} message {node.config.message_name}"
        case nodes.SignalEventNode():
            return f"{'sent' if node.throw else 'received'} signal {node.config.signal_name}"
    return next((text for cls, text in _TEXT_ON_COMPLETION.items() if isinstance(node, cls)), "done")


def _describe_spawn(history: Sequence[ActivityLogEntry], index: int) -> str | None:
    """Describe consecutive spawns of one definition in a single row."""
    batch, end = _get_batch_key(history[index]), index
    if index and _get_batch_key(history[index - 1]) == batch:
        return None
    while end < len(history) and _get_batch_key(history[end]) == batch:
        end += 1
    detail = history[index].detail or {}
    children = f"{end - index} children" if end - index > 1 else f"child {detail['child_id']}"
    return f"spawned {children} of {detail['definition_id']}"


def _get_batch_key(entry: ActivityLogEntry) -> tuple[object, ...]:
    return entry.type, entry.token_id, (entry.detail or {}).get("definition_id")


def _find_next_node_label(
    definition: WorkflowDefinition, history: Sequence[ActivityLogEntry], index: int
) -> str | None:
    """Return the label of the node that the token entered next. Only boundary event cancellations can precede it."""
    for next_index in range(index + 1, len(history)):
        entry = history[next_index]
        if entry.type is not Log.TOKEN_CANCELED:
            has_moved = entry.type is Log.NODE_ENTERED and entry.token_id == history[index].token_id
            return get_node_label(definition, entry.node_id) if has_moved and entry.node_id else None
    return None


def _is_same_error(previous: ActivityLogEntry, fault: dict[str, Any]) -> bool:
    return previous.type is Log.ERROR_RAISED and (previous.detail or {}).get("code") == fault["code"]


def _describe_gateway(
    definition: WorkflowDefinition, node: nodes.GatewayNode, following: Sequence[ActivityLogEntry]
) -> str | None:
    if isinstance(node, nodes.GatewayXORSplitNode):
        chosen = next((entry.node_id for entry in following if entry.type is Log.NODE_ENTERED), None)
        return chosen and f"chose {get_node_label(definition, chosen)}"
    if node.mode is nodes.GatewayMode.JOIN and not isinstance(node, nodes.GatewayXORJoinNode):
        return "branches joined"
    return None
