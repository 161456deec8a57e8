"""Converts flow elements to serialized nodes and edges. BPMN attributes take precedence over `towpath:fields`."""

import contextlib
import re
from collections import defaultdict
from typing import NamedTuple

from towpath._util.errors import InvalidValue
from towpath._util.text import abbreviate
from towpath._util.time.cron import convert_quartz_weekdays, has_weekday_numbers
from towpath._util.time.durations import parse_duration
from towpath._util.time.schedules import MAX_TEXT_CHARS
from towpath.compiler.lowering import DEFAULT_ACTION
from towpath.diagram import notation
from towpath.diagram.notation import ACTIVITIES
from towpath.expressions.translation import variable_path
from towpath.formats.bpmn.exporter import TIMER_TAGS
from towpath.formats.bpmn.importer import activities
from towpath.formats.bpmn.importer.reader import (
    GATEWAYS,
    NODES,
    UNSUPPORTED_NODES,
    Fields,
    ProcessReader,
    add_mapping,
    isolate_result,
)
from towpath.formats.bpmn.importer.xml_elements import XmlElement
from towpath.model.definition import WorkflowEdge

_TYPE_FIELDS = ("nodeType", "gatewayType", "mode", "eventType")
_PASS_THROUGH = {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "JOIN"}
_NODE_TYPES = {"startEvent": "START", "userTask": "STATE", "callActivity": "SUBPROCESS", "subProcess": "SCOPE"}
# For each node or gateway type, the tags on which an export stores it because the tag implies another type.
_TAGS_WITH_EXPLICIT_TYPE = {
    "STATE": ("manualTask",),
    "TASK": ("userTask", "receiveTask"),
    "EVENT": ("endEvent",),
    "XOR": ("task", "manualTask"),
    "DISCRIMINATOR": ("exclusiveGateway",),
}
_SPLIT_FIELDS, _JOIN_FIELDS = ("joinNodeID", "maxLoopIterations"), ("splitNodeID",)


class NodeContext(NamedTuple):
    incoming: int
    outgoing: int
    has_condition: bool
    """Whether an outgoing flow has a condition."""
    has_boundary_event: bool


def read_node(reader: ProcessReader, element: XmlElement, context: NodeContext) -> Fields:
    node = reader.read_fields(element)
    kind, definition = find_event_definition(reader, element)
    explicit_type = {tag: node.pop(tag) for tag in _TYPE_FIELDS if tag in node}
    type_name = str(explicit_type.get("gatewayType", explicit_type.get("nodeType")))
    is_applicable = "nodeType" in explicit_type and element.tag in _TAGS_WITH_EXPLICIT_TYPE.get(type_name, ("task",))
    node |= explicit_type if is_applicable else _infer_type(reader, element, kind, definition, context)
    config, node_type = node.setdefault("config", {}), node["nodeType"]
    reader.read_labels(element, node, default_name=reader.decode_id(element.id))
    if element.parent and element.parent is not reader.process:
        node["parentNodeID"] = reader.decode_id(element.parent.id)
    if element.tag in ACTIVITIES:
        activities.read_multi_instance(reader, element, node)
    if element.tag not in GATEWAYS:
        activities.read_mappings(reader, element, node)
    if node_type == "TASK":
        activities.read_task(reader, element, node, definition or element)
    elif node_type == "STATE":
        activities.read_user_task(reader, element, node)
    elif node_type == "SUBPROCESS":
        activities.read_call(reader, element, node)
    elif definition or node_type == "EVENT":
        read_event(reader, element, node, kind or "message", definition or element)
    if node_type == "START" and kind:
        config["triggerType"] = kind.upper()
    if element.tag == "boundaryEvent":
        _read_attachment(reader, element, node, kind)
    elif element.starts_event_subprocess and not _read_interrupting(reader, element, kind):
        config["interrupting"] = False
    elif element.is_event_subprocess:
        node["triggeredByEvent"] = element.get_boolean("triggeredByEvent")
        _check_event_subprocess(reader, element, node, context)
    for field in {"SPLIT": _JOIN_FIELDS, "JOIN": _SPLIT_FIELDS}.get(str(node.get("mode")), ()):
        node.pop(field, None)
    if not reader.was_exported(element):
        activities.check_multi_instance(reader, element, node)
        _convert_outputs_to_effects(reader, element, node)
    if not config:
        del node["config"]
    return node


def _infer_type(
    reader: ProcessReader, element: XmlElement, kind: str, definition: XmlElement | None, context: NodeContext
) -> Fields:
    tag, is_split = element.tag, context.outgoing > 1 or context.has_condition
    if tag in GATEWAYS:
        mode = _infer_gateway_mode(reader, element, context)
        return {"nodeType": "GATEWAY", "gatewayType": GATEWAYS[tag], "mode": mode}
    if tag in _NODE_TYPES:
        return {"nodeType": _NODE_TYPES[tag]}
    if tag == "endEvent" and kind in ("", "terminate", "error"):
        return {"nodeType": "END"}
    is_throw = tag in (notation.THROW, "endEvent", "sendTask")
    has_message = bool((definition or element).attributes.get("messageRef"))
    if tag == "receiveTask" and not has_message:
        return {"nodeType": "WAIT"}
    if tag in ("receiveTask", "sendTask"):
        kind = "message"
    if (
        is_throw
        and kind == "message"
        and (not has_message or activities.is_implemented(element, definition or element))
    ):
        return {"nodeType": "TASK"}
    if kind not in ("", "link"):
        return {"nodeType": "EVENT", "eventType": kind.upper(), "throw": is_throw and kind in ("message", "signal")}
    if tag in ACTIVITIES:
        has_settings = element.find_all("multiInstanceLoopCharacteristics", "camunda:inputOutput", "zeebe:ioMapping")
        needs_activity = has_settings or is_split or context.has_boundary_event or reader.was_exported(element)
        is_pass_through = tag == "manualTask" and not needs_activity
        return _PASS_THROUGH if is_pass_through else {"nodeType": "TASK"}
    has_no_definition = not kind and not any(child.tag.endswith("EventDefinition") for child in element.children)
    if tag != notation.THROW and has_no_definition and not reader.was_exported(element):
        reader.reject(element, "does not say what it waits for. Make it a message, signal or timer event.")
    if not is_split or reader.was_exported(element):
        return _PASS_THROUGH
    if context.incoming > 1:
        reader.reject(element, "both merges and splits flows. Put a gateway before it or after it.")
    return {"nodeType": "GATEWAY", "gatewayType": "OR", "mode": "SPLIT"}


def _infer_gateway_mode(reader: ProcessReader, element: XmlElement, context: NodeContext) -> str:
    if element.tag == "eventBasedGateway":
        return "SPLIT"
    if not reader.was_exported(element):
        return "SPLIT" if context.outgoing > 1 or context.has_condition else "JOIN"
    # Under the `bpmn` rules, a join can also have several outgoing edges.
    is_split = element.get("gatewayDirection") == "Diverging" or (context.outgoing > 1 and not reader.has_bpmn_rules)
    return "SPLIT" if is_split else "JOIN"


def _read_attachment(reader: ProcessReader, element: XmlElement, node: Fields, kind: str) -> None:
    activity = reader.elements_by_id.get(element.get_reference("attachedToRef"))
    if activity is None or activity.parent is not element.parent or activity.tag not in (*NODES, *UNSUPPORTED_NODES):
        reader.reject(element, "is not attached to a node in its scope. Attach it to an activity.")
    elif not reader.was_exported(element):
        activities.check_boundary_timer(reader, element, node, activity)
    node["attachedToNodeID"] = reader.decode_id(element.get_reference("attachedToRef"))
    is_interrupting = _read_interrupting(reader, element, kind)
    if kind != "error":
        node["cancelActivity"] = is_interrupting


def _read_interrupting(reader: ProcessReader, element: XmlElement, kind: str) -> bool:
    is_interrupting = element.get_boolean("isInterrupting" if element.tag == "startEvent" else "cancelActivity", True)
    if kind == "error" and not is_interrupting:
        reader.reject(element, "catches an error without interrupting, which BPMN forbids. Use an escalation.")
    return is_interrupting


def _check_event_subprocess(reader: ProcessReader, element: XmlElement, node: Fields, context: NodeContext) -> None:
    starts = element.find_all("startEvent")
    if len(starts) != 1 or not any(child.tag.endswith("EventDefinition") for child in starts[0].children):
        reader.reject(element, "is an event subprocess. Give it exactly one start event, with a trigger.")
    if context.incoming or context.outgoing or context.has_boundary_event or "multiInstance" in node:
        reader.reject(element, "is an event subprocess with a flow, a boundary event or a loop. Remove that.")


def _convert_outputs_to_effects(reader: ProcessReader, element: XmlElement, node: Fields) -> None:
    """Convert the output mappings of a node that has no result to effects, which run on entry."""
    mapping, node_type = node.get("mapping"), node["nodeType"]
    is_throw = node_type == "EVENT" and (element.tag in (notation.THROW, "endEvent", "sendTask"))
    has_payload = node_type == "START" and node["config"].get("triggerType") in ("MESSAGE", "SIGNAL")
    if element.starts_event_subprocess or (has_payload and mapping and "inputs" not in mapping):
        return
    if not mapping or not (is_throw or node_type in ("START", "END", "GATEWAY")):
        return
    if outputs := mapping.pop("outputs", None):
        node["effects"] = [{"set": {name: rule}} for name, rule in outputs.items()]
    mapping.pop("isolated", None)
    if mapping and (outputs or not is_throw):
        reader.reject(element, "has input mappings, which this event cannot have. Move them to a task.")
    elif element.find_all("zeebe:ioMapping") and node.get("throw") and mapping:
        node["config"]["payloadVariables"] = list(mapping["inputs"])
    if not mapping:
        del node["mapping"]


def read_flow(reader: ProcessReader, flow: XmlElement, nodes: dict[str, XmlElement]) -> Fields:
    edge = reader.read_fields(flow) | {"id": reader.decode_id(flow.id)}
    for field, attribute in (("sourceNodeID", "sourceRef"), ("destinationNodeID", "targetRef")):
        edge[field] = reader.decode_id(flow.get_reference(attribute))
        if edge[field] not in nodes:
            reader.reject(flow, f"has the {attribute} {abbreviate(edge[field])}, which is not a node. Connect it.")
    reader.read_labels(flow, edge, default_name=_get_default_name(edge))
    source = nodes.get(edge["sourceNodeID"])
    is_default = source is not None and source.get("default") == flow.id
    if is_default:
        edge["isDefault"] = True
    if expression := flow.read_first("conditionExpression"):
        if is_default or (source and source.tag in ("parallelGateway", "eventBasedGateway")):
            expression.unread.clear()
            if expression.text.strip():
                reader.warn(flow, "has a condition where BPMN ignores one. Remove it.")
        elif (condition := reader.read_condition(expression)) is not None:
            edge["condition"] = condition
    return edge


def _get_default_name(edge: Fields) -> str:
    """Return the label that an export generates for `edge` if it has no name."""
    action, condition = str(edge.get("action") or ""), edge.get("condition")
    unnamed = WorkflowEdge(id="", source_node_id="", destination_node_id="", action=action, condition=condition)
    return notation.get_default_edge_label(unnamed)


def read_link_edges(reader: ProcessReader, nodes: dict[str, XmlElement]) -> list[tuple[float, Fields]]:
    """Return the edges between link events, each with its sort key among all edges."""
    links = [
        (key, node, link.get("name")) for key, node in nodes.items() for link in node.find_all("linkEventDefinition")
    ]
    catches: defaultdict[tuple[XmlElement | None, str], list[str]] = defaultdict(list)
    for key, element, name in links:
        if element.tag == notation.CATCH:
            catches[element.parent, name].append(key)
    flows = (flow for flow in reader.process.walk() if flow.tag == "sequenceFlow")
    sources = {flow.get_reference("sourceRef") for flow in flows} if links and reader.is_export else set()
    edges = []
    for key, element, name in links:
        stored = element.find_all("towpath:jump")
        # An export writes a sequence flow instead if the link name is ambiguous.
        has_no_link_edge = element.id in sources or not catches[element.parent, name]
        if element.tag != notation.THROW or (reader.was_exported(element) and not stored and has_no_link_edge):
            continue
        if len(targets := catches[element.parent, name]) != 1:
            reader.reject(
                element, f"jumps to {abbreviate(name)}, which {len(targets)} link events in its scope catch. Keep one."
            )
            continue
        edge = {"id": f"{key}->{targets[0]}"} | reader.read_fields(element, "towpath:jump")
        order = reader.get_order(stored[0]) if stored else float("inf")
        edges.append((order, edge | {"sourceNodeID": key, "destinationNodeID": targets[0]}))
    return edges


def complete_edited_export(nodes: dict[str, Fields], edges: list[Fields]) -> None:
    """Add the actions and gateway pairs that the `wflib` rules require and a modeller cannot express."""
    outgoing: defaultdict[str, list[Fields]] = defaultdict(list)
    for edge in edges:
        outgoing[edge["sourceNodeID"]].append(edge)
    for key, node in nodes.items():
        if node["nodeType"] == "STATE" and len(outgoing[key]) == 1:
            outgoing[key][0].setdefault("action", DEFAULT_ACTION)
        for field in ("joinNodeID", "splitNodeID", "originSplitNodeID"):
            if field in node and str(node[field]) not in nodes:
                del node[field]
    for key, node in nodes.items():
        is_fork = node.get("gatewayType") in ("AND", "OR") and node.get("mode") == "SPLIT"
        if is_fork and (join := str(node.get("joinNodeID") or _find_join(key, nodes, outgoing))) in nodes:
            node["joinNodeID"] = join
            nodes[join].setdefault("splitNodeID", key)


def _find_join(split: str, nodes: dict[str, Fields], outgoing: dict[str, list[Fields]]) -> str:
    """Return the ID of the nearest join of the same type and nesting depth as `split`, or "" if there is none."""
    visited, pending = {split}, [(split, 0)]
    for key, depth in pending:
        if nodes[key].get("gatewayType") == nodes[split]["gatewayType"]:
            depth += 1 if nodes[key].get("mode") == "SPLIT" else -1
        if depth == 0:
            return key
        for edge in outgoing[key]:
            if (successor := edge["destinationNodeID"]) not in visited:
                visited.add(successor)
                pending.append((successor, depth))
    return ""


_EVENT_KINDS_BY_TAG = {
    "startEvent": ("message", "signal", "timer"),
    "endEvent": ("message", "signal", "error", "escalation", "terminate"),
    "boundaryEvent": ("message", "signal", "timer", "error", "escalation"),
    notation.CATCH: ("message", "signal", "timer", "link"),
    notation.THROW: ("message", "signal", "escalation", "link"),
}


def _get_event_role(element: XmlElement) -> str:
    """Return the tag of `element`, except that the start event of an event subprocess is read as a boundary event."""
    return "boundaryEvent" if element.starts_event_subprocess else element.tag


def find_event_definition(reader: ProcessReader, element: XmlElement) -> tuple[str, XmlElement | None]:
    """Return the event kind, such as `timer`, and its element. An unsupported definition is left unread."""
    kinds = _EVENT_KINDS_BY_TAG.get(_get_event_role(element), ())
    if element.tag == notation.THROW and reader.was_exported(element):
        kinds += ("error",)
    definitions = element.read_all(*(f"{kind}EventDefinition" for kind in kinds))
    if len(definitions) > 1:
        reader.reject(element, "has several event definitions. Draw one event for each.")
    return (definitions[0].tag.removesuffix("EventDefinition"), definitions[0]) if definitions else ("", None)


def read_event(reader: ProcessReader, element: XmlElement, node: Fields, kind: str, definition: XmlElement) -> None:
    if kind == "timer":
        _read_timer(reader, element, node["config"], definition)
    elif kind == "terminate":
        node["config"]["terminate"] = True
    elif kind in ("error", "escalation"):
        _read_code(reader, element, node, kind, definition)
    elif kind in ("message", "signal"):
        _read_name(reader, element, node, kind, definition)


def _read_constant(reader: ProcessReader, element: XmlElement, declaration: XmlElement, attribute: str) -> str:
    if reader.was_exported(element):
        return reader.decode_text(declaration.attributes.get(attribute, ""))
    value = reader.read_expression(element, reader.decode_text(declaration.get(attribute)))
    return reader.require_constant(element, f"{declaration.tag}'s {attribute}", value)


def _read_name(reader: ProcessReader, element: XmlElement, node: Fields, kind: str, definition: XmlElement) -> None:
    config, declaration = node["config"], reader.find_declaration(definition, kind)
    if declaration:
        config[f"{kind}Name"] = _read_constant(reader, element, declaration, "name") or declaration.id
    elif kind == "message":
        config["messageName"] = reader.decode_id(element.id)
        reader.warn(element, "names no message, so it waits for one that is named as its id. Name a message.")
    else:
        reader.reject(element, "names no signal. Choose one.")
    subscription = declaration and declaration.read_first("zeebe:subscription")
    key = subscription.get("correlationKey") if subscription else ""
    if kind == "signal" or _get_event_role(element) == "startEvent":
        return
    if key:
        rule = reader.read_feel(element, key)
        if (path := variable_path(rule)) is None and _get_event_role(element) == "boundaryEvent":
            reader.reject(element, f"has the correlation key {abbreviate(key)}. Put it in a variable, and name that.")
        elif path is None:
            add_mapping(node, "inputs", path := "correlationKey", rule)
        config["correlationKey"] = path
    elif reader.is_export and not reader.was_exported(element):
        reader.warn(element, "has no correlation key, so its message is matched by name alone. Set correlationKey.")


def _read_code(reader: ProcessReader, element: XmlElement, node: Fields, kind: str, definition: XmlElement) -> None:
    config, field, is_catch = node["config"], f"{kind}Code", _get_event_role(element) == "boundaryEvent"
    inline_code = _read_inline_error_code(reader, definition) if kind == "error" else ""
    declaration = None if inline_code else reader.find_declaration(definition, kind)
    if inline_code:
        config[field] = inline_code
    elif declaration and declaration.get(field):
        config[field] = _read_constant(reader, element, declaration, field)
    else:
        config[field] = "*" if is_catch else (declaration or element).id
    if declaration and (text := declaration.get("camunda:errorMessage")) and not is_catch:
        config["errorMessage"] = reader.require_constant(element, "error message", reader.read_juel(element, text))
    if not is_catch:
        return
    if kind == "error" and element.find_all("zeebe:ioMapping"):
        reader.warn(element, "maps the variables of an error, but an error carries only a code and a message here.")
    for attribute, member in (("errorCodeVariable", "code"), ("errorMessageVariable", "message")):
        if name := definition.get(f"camunda:{attribute}"):
            config["resultVariable"] = "caughtError"
            add_mapping(node, "outputs", name, {"var": f"caughtError.{member}"})
            isolate_result(node)
    if config[field] != "*" and (name := definition.get("camunda:escalationCodeVariable")):
        add_mapping(node, "outputs", name, config[field])


def _read_inline_error_code(reader: ProcessReader, definition: XmlElement) -> str:
    """Camunda 7 takes an `errorRef` that refers to no element as the error code. Return "" for any other `errorRef`."""
    reference = definition.get_reference("errorRef")
    if not reference or reference in reader.elements_by_id or reader.is_export or reader.camunda_version == 8:
        return ""
    code = definition.get("errorRef")
    reader.warn(definition, f"refers to the undeclared error {abbreviate(code)}, which is used as the error code.")
    return code


_TIMER_FIELDS = {tag: field for field, tag in TIMER_TAGS.items()}
# These mean the same in five fields: the seconds are zero, and only one of the two day fields restricts the date.
_UNIX_COMPATIBLE_CRON = re.compile(r"0+ (\S+ \S+ (?:[*?] \S+ [A-Za-z*?,-]+|\S+ \S+ [*?]))(?: \*)?")


def _read_timer(reader: ProcessReader, element: XmlElement, config: Fields, definition: XmlElement) -> None:
    times = [child for child in definition.read_all(*_TIMER_FIELDS) if child.text.strip()]
    for field in _TIMER_FIELDS.values():
        if times and config.get(field) and str(config[field]).strip():
            del config[field]
    is_exported = reader.was_exported(element)
    for time in times:
        text = reader.decode_text(time.text if is_exported else time.text.strip())
        value = reader.read_expression(time, text)
        time.get("language")  # The attribute is redundant, because the syntax identifies the language.
        if time.tag == "timeCycle" or _get_event_role(element) == "startEvent":
            value = reader.require_constant(time, "time", value)
        if time.tag == "timeCycle" and not is_exported:
            value = _convert_cycle(reader, time, value)
        if time.tag == "timeDuration" and _get_event_role(element) == "startEvent":
            reader.reject(time, "starts after a duration. Use a date or a cycle.")
        elif time.tag == "timeDuration" and not is_exported and _is_negative_duration(value):
            value = "PT0S"  # Camunda fires it at once.
        config[_TIMER_FIELDS[time.tag]] = value
    if not any(map(config.get, _TIMER_FIELDS.values())):
        reader.reject(element, "is a timer with no time. Set a date, a duration or a cycle.")


def _is_negative_duration(value: object) -> bool:
    with contextlib.suppress(InvalidValue):
        duration = parse_duration(value, allow_negative=True)
        return "-" in str(value) and max(duration.months, duration.days, duration.exact_ms) <= 0
    return False


def _convert_cycle(reader: ProcessReader, time: XmlElement, cycle: str) -> str:
    """Return `cycle` in Towpath's syntax, given a Quartz (Camunda 7) or Spring (Camunda 8) cron expression."""
    fields = cycle.split()
    if len(fields) not in (6, 7) or len(cycle) > MAX_TEXT_CHARS:
        return cycle  # The validator reports a cycle that is malformed.
    weekdays = fields[5]
    if has_weekday_numbers(weekdays) or weekdays.upper() == "L":
        is_quartz = _is_quartz(reader, fields)
        try:
            if is_quartz is None:
                raise InvalidValue("numbered weekdays differ between Camunda 7 and 8, and the file names neither")
            if is_quartz:
                fields[5] = convert_quartz_weekdays(weekdays)
        except InvalidValue as error:
            reader.reject(
                time, f"has the cron expression {abbreviate(cycle)}: {error}. Write weekday names, such as MON."
            )
    cycle = " ".join(fields)
    return match[1].replace("?", "*") if (match := _UNIX_COMPATIBLE_CRON.fullmatch(cycle)) else cycle


def _is_quartz(reader: ProcessReader, fields: list[str]) -> bool | None:
    """Return `None` if neither the file nor the expression shows the dialect."""
    if len(fields) == 7:
        return True
    if reader.camunda_version is not None:
        return reader.camunda_version == 7
    # Quartz requires "?" in one of the two day fields.
    return None if fields[3] == "?" else False
