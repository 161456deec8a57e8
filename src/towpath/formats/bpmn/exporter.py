"""Converts a draft to a BPMN 2.0 document: a process with its declarations and its diagram.

Each field that BPMN can express is removed from the serialized node or edge. The rest goes into `towpath:fields`.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from lxml import etree
from msgspec.structs import asdict, replace

from towpath._util.errors import InvalidValue
from towpath._util.text import abbreviate
from towpath.diagram import notation
from towpath.diagram.geometry import Box, Decoration, Diagram, Point, Route, Shape, get_center
from towpath.diagram.layout import build_diagram
from towpath.diagram.notation import CATCH, get_element_tag, get_link_name, is_link_jump
from towpath.expressions.jsonlogic.formatting import humanize_json_logic
from towpath.formats.bpmn import extension
from towpath.formats.bpmn.extension import escape_attribute, escape_id, escape_text
from towpath.formats.serialized_names import get_node_tags
from towpath.formats.writing import definition_to_dict
from towpath.model import nodes
from towpath.model.definition import WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.nodes import EventNode, ScopeNode, WorkflowNode


def export_draft(draft: WorkflowDefinitionDraft, *, is_executable: bool, target_namespace: str, layout: bool) -> str:
    """Return `draft` as the text of a BPMN file. `export_to_bpmn` describes the arguments."""
    document = BpmnDocument(target_namespace)
    structure = ProcessStructure(draft)
    diagram = structure.build_diagram() if layout else Diagram(shapes={}, routes={})
    fields = definition_to_dict(draft)
    process_id = document.allocate_id(draft.id)
    process = add_child(document.root, "process", id=process_id, name=draft.name, isExecutable=is_executable)
    set_extension(process, "version", extension.VERSION)
    flow = FlowWriter(document, structure, diagram, fields)
    decorations = DecorationWriter(flow, process)
    document.root.set("id", document.allocate_id("Definitions"))
    if layout and _is_serialized_form(fields.get("metadata", {}).get("diagram"), diagram):
        drop_metadata(fields, "diagram")
        set_extension(process, "ownDiagram")
    add_extensions(process, {key: fields[key] for key in fields if key not in ("id", "name", "nodes", "edges")})
    flow.write(process)
    decorations.write()
    if layout:
        write_plane(flow, decorations)
    return document.serialize()


def _is_serialized_form(stored: object, diagram: Diagram) -> bool:
    """Compare as JSON text, because the definition digest distinguishes 1 from 1.0."""
    return json.dumps(stored, sort_keys=True) == json.dumps(msgspec.to_builtins(diagram), sort_keys=True)


class ProcessStructure:
    """The nesting, flows, link events and diagram of an export, which are computed before any XML is written."""

    def __init__(self, draft: WorkflowDefinitionDraft) -> None:
        self.draft = draft
        self.nodes = _sort_parents_first(draft)
        _check_references(draft)
        self.incoming: defaultdict[str, list[WorkflowEdge]] = defaultdict(list)
        self.outgoing: defaultdict[str, list[WorkflowEdge]] = defaultdict(list)
        for edge in draft.edges:
            self.incoming[edge.destination_node_id].append(edge)
            self.outgoing[edge.source_node_id].append(edge)
        self.link_ids = self._find_link_edges()
        """The IDs of the edges that are represented by a pair of link events instead of a sequence flow."""

    def _find_link_edges(self) -> set[str]:
        """Return the edges between link events whose link name identifies the edge unambiguously."""
        catch_counts = Counter(
            (node.parent_node_id, get_link_name(node)) for node in self.nodes if get_element_tag(node) == CATCH
        )
        link_ids = set()
        for edge in self.draft.edges:
            source, destination = self.draft.nodes[edge.source_node_id], self.draft.nodes[edge.destination_node_id]
            if (
                is_link_jump(source, destination)
                and len(self.outgoing[source.id]) == 1
                and source.parent_node_id == destination.parent_node_id
                and catch_counts[source.parent_node_id, get_link_name(source)] == 1
            ):
                link_ids.add(edge.id)
        return link_ids

    def build_diagram(self) -> Diagram:
        """Return the diagram without dangling references, and with a route for every flow between visible nodes."""
        diagram = build_diagram(self.draft)
        shapes = {key: shape for key, shape in diagram.shapes.items() if key in self.draft.nodes}
        flows = [edge for edge in self.draft.edges if edge.id not in self.link_ids]
        routes = {}
        for edge in flows:
            route = diagram.routes.get(edge.id)
            endpoints = [shapes[key].box for key in (edge.source_node_id, edge.destination_node_id) if key in shapes]
            if route and len(route.points) > 1:
                routes[edge.id] = route
            elif len(endpoints) == 2:
                routes[edge.id] = Route(points=tuple(map(get_center, endpoints)))
        known_ids = {*self.draft.nodes, *(edge.id for edge in flows)}
        known_ids.update(item.id for item in diagram.decorations if item.kind != "association")
        decorations = tuple(
            item
            for item in diagram.decorations
            if item.kind != "association" or (len(item.members) == 2 and known_ids.issuperset(item.members))
        )
        return replace(diagram, shapes=shapes, routes=routes, decorations=decorations)


def build_exported_diagram(draft: WorkflowDefinitionDraft) -> Diagram:
    """Return the diagram that an export of `draft` contains. The import uses it to detect layout edits."""
    return ProcessStructure(draft).build_diagram()


def _sort_parents_first(draft: WorkflowDefinitionDraft) -> list[WorkflowNode]:
    children: defaultdict[str | None, list[WorkflowNode]] = defaultdict(list)
    for key, node in draft.nodes.items():
        if key != node.id:
            raise _build_error(f"the node under the key {abbreviate(key)} has the id {abbreviate(node.id)}")
        children[node.parent_node_id].append(node)
    ordered = children.pop(None, [])
    for node in ordered:
        if isinstance(node, ScopeNode):
            ordered += children.pop(node.id, [])
    if children:
        parent, orphans = next(iter(children.items()))
        raise _build_error(
            f"node {abbreviate(orphans[0].id)} is inside {abbreviate(parent)}, which is not a SCOPE of the process"
        )
    return ordered


def _check_references(draft: WorkflowDefinitionDraft) -> None:
    """Reject references that XML cannot represent. Other validation errors do not prevent an export."""
    for edge_id, count in Counter(edge.id for edge in draft.edges).items():
        if count > 1:
            raise _build_error(f"{count} edges have the id {abbreviate(edge_id)}")
    references = [
        ("edge", edge.id, end) for edge in draft.edges for end in (edge.source_node_id, edge.destination_node_id)
    ]
    for node in draft.nodes.values():
        if isinstance(node, EventNode) and node.attached_to_node_id is not None:
            references.append(("boundary event", node.id, node.attached_to_node_id))
    for kind, element_id, node_id in references:
        if node_id not in draft.nodes:
            raise _build_error(f"{kind} {abbreviate(element_id)} names {abbreviate(node_id)}, which is not a node")


def _build_error(cause: str) -> InvalidValue:
    return InvalidValue(f"cannot export the definition: {cause}")


Element = etree._Element

NAMESPACES = {
    "bpmn": "http://www.omg.org/spec/BPMN/20100524/MODEL",
    "bpmndi": "http://www.omg.org/spec/BPMN/20100524/DI",
    "dc": "http://www.omg.org/spec/DD/20100524/DC",
    "di": "http://www.omg.org/spec/DD/20100524/DI",
    "xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "towpath": extension.NAMESPACE,
}


def add_child(parent: Element, tag: str, /, **attributes: str | bool | None) -> Element:
    """Append a child, in the BPMN namespace unless `tag` has a prefix. Attributes that are `None` are omitted."""
    prefix, _, name = tag.rpartition(":")
    serialized = {
        key: str(value).lower() if isinstance(value, bool) else escape_attribute(value) if key == "name" else value
        for key, value in attributes.items()
        if value is not None
    }
    return etree.SubElement(parent, f"{{{NAMESPACES[prefix or 'bpmn']}}}{name}", serialized)


def add_expression(parent: Element, tag: str, text: str) -> None:
    expression = add_child(parent, tag)
    expression.set(f"{{{NAMESPACES['xsi']}}}type", "bpmn:tFormalExpression")
    expression.text = escape_text(text)


def set_extension(element: Element, name: str, value: object = "true") -> None:
    element.set(f"{{{extension.NAMESPACE}}}{name}", str(value))


def add_extensions(
    element: Element, fields: dict[str, Any], notes: Iterable[str] = (), jump: tuple[int, dict[str, Any]] | None = None
) -> None:
    """Prepend `documentation` and `extensionElements`, which the schema requires before all other children.

    `fields` are the serialized fields that BPMN cannot express. `jump` is the index and fields of a link event's edge.
    """
    children = list(element)
    if "description" in fields:
        add_child(element, "documentation").text = escape_text(fields.pop("description"))
    for note in notes:
        add_child(element, "documentation", textFormat=extension.NOTE_FORMAT).text = escape_text(note)
    if fields or jump:
        container = add_child(element, "extensionElements")
    if fields:
        add_child(container, "towpath:fields").text = extension.encode_fields(fields)
    if jump is not None:
        order, edge = jump
        add_child(container, "towpath:jump", order=str(order)).text = extension.encode_fields(edge)
    element.extend(children)


def drop_metadata(fields: dict[str, Any], key: str) -> None:
    del fields["metadata"][key]
    if not fields["metadata"]:
        del fields["metadata"]


class BpmnDocument:
    """The XML document being exported, with its ID allocation and its root-level declarations."""

    def __init__(self, target_namespace: str) -> None:
        try:
            etree.Element("probe", nsmap={"target": target_namespace})  # lxml raises if it is not a URI.
        except ValueError, TypeError:
            raise InvalidValue(f"the target namespace must be a URI, not {abbreviate(target_namespace)}") from None
        self.root = etree.Element(f"{{{NAMESPACES['bpmn']}}}definitions", nsmap=NAMESPACES)
        self.root.set("targetNamespace", target_namespace)
        self.root.set("exporter", "Towpath")
        self._occurrences: Counter[str] = Counter()
        self._counters: Counter[str] = Counter()
        self._allocated_ids: set[str] = set()
        self._declarations: dict[tuple[str, str], str] = {}

    def allocate_id(self, preferred_id: str) -> str:
        """Return a unique XML ID from which `unescape_id` recovers ``preferred_id``."""
        while True:
            self._occurrences[preferred_id] += 1
            if (xml_id := escape_id(preferred_id, self._occurrences[preferred_id])) not in self._allocated_ids:
                self._allocated_ids.add(xml_id)
                return xml_id

    def generate_id(self, prefix: str) -> str:
        self._counters[prefix] += 1
        return self.allocate_id(f"{prefix}_{self._counters[prefix]}")

    def declare(self, kind: str, name: str) -> str:
        """Return the ID of the message, signal, error or escalation `name`, and declare it on first use."""
        if (kind, name) not in self._declarations:
            self._declarations[kind, name] = xml_id = self.generate_id(kind.capitalize())
            code = {f"{kind}Code": escape_attribute(name)} if kind in ("error", "escalation") else {}
            add_child(self.root, kind, id=xml_id, name=name, **code)
        return self._declarations[kind, name]

    def serialize(self) -> str:
        body = etree.tostring(self.root, encoding="unicode", pretty_print=True)
        return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}'


type Fields = dict[str, Any]

_WITH_DEFAULT_FLOW = (*notation.ACTIVITIES, "exclusiveGateway", "inclusiveGateway")
_NAME_FIELDS = {"message": "messageName", "signal": "signalName", "error": "errorCode", "escalation": "escalationCode"}
TIMER_TAGS = {"timerDate": "timeDate", "timerDuration": "timeDuration", "timerCycle": "timeCycle"}


class FlowWriter:
    def __init__(self, document: BpmnDocument, structure: ProcessStructure, diagram: Diagram, fields: Fields) -> None:
        self.document, self.structure, self.diagram = document, structure, diagram
        draft = structure.draft
        self.node_ids = {key: document.allocate_id(key) for key in draft.nodes}
        self.edge_ids = {edge.id: document.allocate_id(edge.id) for edge in draft.edges}
        self.elements: dict[str, Element] = {}
        self._serialized_nodes = dict(zip(fields["nodes"], enumerate(fields["nodes"].values()), strict=True))
        self._serialized_edges = dict(zip(self.edge_ids, enumerate(fields["edges"]), strict=True))

    def write(self, process: Element) -> None:
        def get_container(node: nodes.WorkflowNode) -> Element:
            return process if node.parent_node_id is None else self.elements[node.parent_node_id]

        for node in self.structure.nodes:
            self.elements[node.id] = self._write_node(get_container(node), node)
        for edge in self.structure.draft.edges:
            if edge.id not in self.structure.link_ids:
                self._write_flow(get_container(self.structure.draft.nodes[edge.source_node_id]), edge)

    def _write_node(self, parent: Element, node: nodes.WorkflowNode) -> Element:
        order, fields = self._serialized_nodes[node.id]
        outgoing = self.structure.outgoing[node.id]
        tag = notation.get_element_tag(node, has_outgoing=bool(outgoing))
        event = notation.get_event_kind(node, has_outgoing=bool(outgoing))
        shape = self.diagram.shapes.get(node.id)
        has_label = node.name is not None or tag in notation.ACTIVITIES or (shape and shape.label)
        name = notation.get_node_label(node) if has_label else None
        element = add_child(parent, tag, id=self.node_ids[node.id], name=name)
        set_extension(element, "order", order)
        if node.name == node.id:
            set_extension(element, "named")
        _drop_fields_implied_by_tag(fields, node, tag, event)
        self._write_attributes(element, node, tag, fields)
        for direction, edges in (("incoming", self.structure.incoming[node.id]), ("outgoing", outgoing)):
            for edge in edges:
                if edge.id not in self.structure.link_ids:
                    add_child(element, direction).text = self.edge_ids[edge.id]
        if event:
            self._write_event_definition(element, node, event, fields.get("config", {}))
        if node.multi_instance and tag in notation.ACTIVITIES:
            _write_multi_instance(element, fields)
        if fields.get("config") == {}:
            del fields["config"]
        has_link_edge = outgoing and outgoing[0].id in self.structure.link_ids
        jump = self._serialize_link_edge(outgoing[0]) if has_link_edge else None
        add_extensions(element, fields, _describe_node(node), jump)
        return element

    def _write_attributes(self, element: Element, node: nodes.WorkflowNode, tag: str, fields: Fields) -> None:
        config = fields.get("config", {})
        if isinstance(node, nodes.GatewayNode) and tag.endswith("Gateway"):
            element.set("gatewayDirection", "Diverging" if node.mode is nodes.GatewayMode.SPLIT else "Converging")
        elif isinstance(node, nodes.EventNode) and node.attached_to_node_id is not None:
            element.set("attachedToRef", self.node_ids[fields.pop("attachedToNodeID")])
            element.set("cancelActivity", str(node.interrupts).lower())
            if not isinstance(node, nodes.ErrorEventNode):  # BPMN requires true for errors.
                fields.pop("cancelActivity", None)
        elif nodes.is_event_subprocess(node):
            element.set("triggeredByEvent", str(fields.pop("triggeredByEvent")).lower())
        elif isinstance(node, nodes.StartNode) and not node.config.interrupting:
            element.set("isInterrupting", str(config.pop("interrupting")).lower())
        elif isinstance(node, nodes.MessageEventNode) and tag in notation.ACTIVITIES:
            self._write_reference(element, "message", config)
        elif isinstance(node, nodes.SubprocessNode) and len(node.config.children) == 1:
            element.set("calledElement", escape_id(config["children"][0].pop("definitionID")))
            if config["children"] == [{}]:
                del config["children"]
        default = next((edge for edge in self.structure.outgoing[node.id] if edge.is_default), None)
        if default and tag in _WITH_DEFAULT_FLOW:
            element.set("default", self.edge_ids[default.id])
            del self._serialized_edges[default.id][1]["isDefault"]

    def _write_event_definition(self, element: Element, node: nodes.WorkflowNode, event: str, config: Fields) -> None:
        definition = add_child(element, f"{event}EventDefinition", name=notation.get_link_name(node))
        config.pop("triggerType", None)
        if event == "terminate":
            del config["terminate"]
        elif event == "timer":
            if field := next((key for key in TIMER_TAGS if config.get(key) and isinstance(config[key], str)), None):
                add_expression(definition, TIMER_TAGS[field], config.pop(field))
        elif config.get(f"{event}Code") == "*" and element.tag.endswith(("}boundaryEvent", "}startEvent")):
            del config[f"{event}Code"]  # In BPMN, an event without a reference catches every error or escalation.
        elif event in _NAME_FIELDS:
            self._write_reference(definition, event, config)

    def _write_reference(self, element: Element, kind: str, config: Fields) -> None:
        if config.get(_NAME_FIELDS[kind]):
            element.set(f"{kind}Ref", self.document.declare(kind, config.pop(_NAME_FIELDS[kind])))

    def _write_flow(self, parent: Element, edge: WorkflowEdge) -> None:
        route = self.diagram.routes.get(edge.id)
        element = add_child(
            parent,
            "sequenceFlow",
            id=self.edge_ids[edge.id],
            name=(notation.get_edge_label(edge) or edge.name) if route and route.label else edge.name,
            sourceRef=self.node_ids[edge.source_node_id],
            targetRef=self.node_ids[edge.destination_node_id],
        )
        order, fields = self._serialize_edge(edge)
        set_extension(element, "order", order)
        if fields.pop("name", None) and edge.name == notation.get_default_edge_label(edge):
            set_extension(element, "named")
        add_extensions(element, fields, _describe_edge(edge))

    def _serialize_link_edge(self, edge: WorkflowEdge) -> tuple[int, Fields]:
        order, fields = self._serialize_edge(edge)
        return order, {"id": edge.id, **fields}

    def _serialize_edge(self, edge: WorkflowEdge) -> tuple[int, Fields]:
        order, fields = self._serialized_edges[edge.id]
        return order, {k: value for k, value in fields.items() if k not in ("id", "sourceNodeID", "destinationNodeID")}


def _drop_fields_implied_by_tag(fields: Fields, node: nodes.WorkflowNode, tag: str, event: str | None) -> None:
    for key in ("name", "parentNodeID", "throw"):
        fields.pop(key, None)
    is_ambiguous = (
        isinstance(node, nodes.CustomNode | nodes.GatewayDiscriminatorNode)
        or (tag in ("task", "manualTask") and not isinstance(node, nodes.TaskNode))
        or (tag in ("userTask", "receiveTask") and isinstance(node, nodes.TaskNode))
        or (tag == "endEvent" and isinstance(node, nodes.ErrorEventNode))
    )
    if not is_ambiguous:
        for key in get_node_tags(node):
            del fields[key]
    metadata = {"element": tag} | ({"event": event, "link": notation.get_link_name(node)} if event == "link" else {})
    if tag != notation.list_element_tags(node)[0] and fields["metadata"]["bpmn"] == metadata:
        drop_metadata(fields, "bpmn")


def _write_multi_instance(element: Element, fields: Fields) -> None:
    multi_instance = fields["multiInstance"]
    loop = add_child(element, "multiInstanceLoopCharacteristics", isSequential=multi_instance.pop("sequential", False))
    if isinstance(multi_instance.get("count"), int):
        add_expression(loop, "loopCardinality", str(multi_instance.pop("count")))
    if not multi_instance:
        del fields["multiInstance"]


_DISCRIMINATOR_NOTE = (
    "Discriminator, drawn as an exclusive gateway because BPMN has none: the first token to arrive wins and passes. "
    "The others are redundant and are cancelled, not merged."
)


def _describe_node(node: nodes.WorkflowNode) -> Iterator[str]:
    """Yield documentation for the properties of `node` that BPMN has no notation for."""
    match node:
        case nodes.TaskNode():
            yield f"Task type: {node.config.task_type}"
        case nodes.CustomNode():
            yield f"Node type: {node.type_name}"
        case nodes.GatewayDiscriminatorNode():
            yield _DISCRIMINATOR_NOTE
            if node.origin_split_node_id is not None:
                yield f"Ends the race that begins at the event gateway {node.origin_split_node_id}."
        case nodes.GatewayXORSplitNode() if node.max_loop_iterations is not None:
            yield f"Maximum loop iterations: {node.max_loop_iterations}"
        case nodes.MessageEventNode() | nodes.StartNode() if node.config.correlation_key is not None:
            yield f"Correlation key: {node.config.correlation_key}"
        case nodes.TimerEventNode() | nodes.StartNode():
            for label, value in (("Date", node.config.timer_date), ("Duration", node.config.timer_duration)):
                if isinstance(value, dict):
                    yield f"{label}: {humanize_json_logic(value)}"
        case nodes.SubprocessNode() if len(node.config.children) > 1:
            yield "Starts: " + ", ".join(child.definition_id for child in node.config.children)
    if multi_instance := node.multi_instance:
        for label, rule in (("For each of", multi_instance.for_each), ("Until", multi_instance.until)):
            if rule is not None:
                yield f"{label}: {humanize_json_logic(rule)}"


def _describe_edge(edge: WorkflowEdge) -> Iterator[str]:
    if edge.condition is not None:
        yield f"Condition: {humanize_json_logic(edge.condition)}"
    if edge.action is not None:
        yield f"Action: {edge.action}"
    if edge.is_loop_escalation:
        yield "Taken when the loop has used up its iterations."


# The XML tag of each kind of decoration, in the order that the schema requires in a process.
DECORATION_TAGS = {
    "pool": "participant",
    "lane": "lane",
    "dataObject": "dataObjectReference",
    "dataStore": "dataStoreReference",
    "annotation": "textAnnotation",
    "group": "group",
    "association": "association",
}
_BEFORE_LANES = ("documentation", "extensionElements", "incoming", "outgoing", "multiInstanceLoopCharacteristics")


def has_shape(decoration: Decoration) -> bool:
    return decoration.shape is not None and decoration.kind != "association"


def has_route(decoration: Decoration) -> bool:
    return decoration.route is not None and decoration.kind == "association" and len(decoration.route.points) > 1


class DecorationWriter:
    """Writes pools, lanes, data references and artifacts."""

    def __init__(self, flow: FlowWriter, process: Element) -> None:
        self.flow, self.document, self.process = flow, flow.document, process
        self.ids = [self.document.allocate_id(item.id) for item in flow.diagram.decorations]
        self.collaboration: Element | None = None
        pairs = zip(flow.diagram.decorations, self.ids, strict=True)
        decoration_ids = {item.id: xml_id for item, xml_id in pairs if item.kind != "association"}
        self._endpoint_ids = flow.edge_ids | decoration_ids | flow.node_ids
        self._lanes: dict[str, Element] = {}
        self._lane_sets: dict[Element, Element] = {}

    def write(self) -> None:
        decorations = self.flow.diagram.decorations
        process_pool = self._find_process_pool()
        for order in self._sort_decorations():
            decoration = decorations[order]
            fields = msgspec.to_builtins(decoration)
            del fields["kind"], fields["id"]
            if has_shape(decoration) or has_route(decoration):
                del fields["shape" if has_shape(decoration) else "route"]
            if has_shape(decoration) and decoration.kind in ("pool", "lane"):
                fields.pop("vertical", None)
            element = self._write_element(decoration, self.ids[order], fields)
            set_extension(element, "order", order)
            if decoration is process_pool:
                element.set("processRef", self.process.attrib["id"])
            add_extensions(element, fields)

    def _sort_decorations(self) -> list[int]:
        """Return the indexes of the decorations, sorted by kind and with each lane before its child lanes."""
        decorations = self.flow.diagram.decorations
        lane_ids = {item.id for item in decorations if item.kind == "lane"}
        children: dict[str | None, list[int]] = {}
        for order, item in enumerate(decorations):
            children.setdefault(item.parent if item.parent in lane_ids else None, []).append(order)
        ordered = children.pop(None, [])
        for order in ordered:
            ordered += children.pop(decorations[order].id, [])
        ordered += [order for cycle in children.values() for order in cycle]
        kinds = list(DECORATION_TAGS)
        return sorted(ordered, key=lambda order: kinds.index(decorations[order].kind))

    def _find_process_pool(self) -> Decoration | None:
        """Return the pool that contains the nodes. Other pools represent external participants."""
        pools = [item for item in self.flow.diagram.decorations if item.kind == "pool"]
        points = [get_center(shape.box) for shape in self.flow.diagram.shapes.values()][:1]
        enclosing = [pool for pool in pools for point in points if pool.shape and _contains(pool.shape.box, point)]
        return next(iter(enclosing or pools), None)

    def _write_element(self, decoration: Decoration, xml_id: str, fields: dict[str, Any]) -> Element:
        kind = decoration.kind
        container = self._get_container(decoration, fields)
        name = fields.pop("text", None) if kind in ("pool", "lane", "dataObject", "dataStore") else None
        element = add_child(container, DECORATION_TAGS[kind], id=xml_id, name=name)
        if kind == "lane":
            self._lanes[decoration.id] = element
            members = [self.flow.node_ids[key] for key in decoration.members if key in self.flow.node_ids]
            for member in members:
                add_child(element, "flowNodeRef").text = member
            if len(members) == len(decoration.members):
                fields.pop("members", None)
        elif kind == "dataObject":
            element.set("dataObjectRef", data_id := self.document.allocate_id(f"{decoration.id}_data"))
            add_child(container, "dataObject", id=data_id)
        elif kind == "annotation":
            add_child(element, "text").text = escape_text(fields.pop("text", ""))
        elif kind == "group" and decoration.text:
            element.set("categoryValueRef", value_id := self.document.allocate_id(f"{decoration.id}_value"))
            category_id = self.document.allocate_id(f"{decoration.id}_category")
            category = add_child(self.document.root, "category", id=category_id)
            add_child(category, "categoryValue", id=value_id, value=escape_attribute(fields.pop("text")))
        elif kind == "association":
            for attribute, end in zip(("sourceRef", "targetRef"), fields.pop("members"), strict=True):
                element.set(attribute, self._endpoint_ids[end])
        return element

    def _get_container(self, decoration: Decoration, fields: dict[str, Any]) -> Element:
        if decoration.kind == "pool":
            if self.collaboration is None:
                xml_id = self.document.allocate_id("Collaboration")
                self.collaboration = add_child(self.document.root, "collaboration", id=xml_id)
                self.process.addprevious(self.collaboration)
            return self.collaboration
        if decoration.kind == "lane" and decoration.parent in self._lanes:
            return self._get_lane_set(self._lanes[fields.pop("parent")], "childLaneSet")
        container = self.flow.elements.get(decoration.parent or "")
        if container is not None and container.tag.endswith("}subProcess"):
            del fields["parent"]
        else:
            container = self.process
        return self._get_lane_set(container, "laneSet") if decoration.kind == "lane" else container

    def _get_lane_set(self, container: Element, tag: str) -> Element:
        if container not in self._lane_sets:
            self._lane_sets[container] = lane_set = add_child(container, tag, id=self.document.generate_id("LaneSet"))
            if tag == "laneSet":
                container.insert(sum(child.tag.partition("}")[2] in _BEFORE_LANES for child in container), lane_set)
        return self._lane_sets[container]


def _contains(box: Box, point: Point) -> bool:
    return box.x <= point[0] <= box.x + box.width and box.y <= point[1] <= box.y + box.height


def write_plane(flow: FlowWriter, decorations: DecorationWriter) -> None:
    root = decorations.process if decorations.collaboration is None else decorations.collaboration
    plane = _PlaneWriter(flow.document, str(root.attrib["id"]))
    for decoration, xml_id in zip(flow.diagram.decorations, decorations.ids, strict=True):
        if decoration.shape and has_shape(decoration):
            horizontal = not decoration.vertical if decoration.kind in ("pool", "lane") else None
            expanded = False if decoration.shape.collapsed else None
            plane.write_shape(xml_id, decoration.shape, isHorizontal=horizontal, isExpanded=expanded)
        elif decoration.route and has_route(decoration):
            plane.write_edge(xml_id, decoration.route)
    for key, shape in flow.diagram.shapes.items():
        tag = flow.elements[key].tag.partition("}")[2]
        expanded = not shape.collapsed if tag == "subProcess" or shape.collapsed else None
        has_marker = True if tag == "exclusiveGateway" else None
        plane.write_shape(flow.node_ids[key], shape, isExpanded=expanded, isMarkerVisible=has_marker)
    for key, route in flow.diagram.routes.items():
        plane.write_edge(flow.edge_ids[key], route)


class _PlaneWriter:
    def __init__(self, document: BpmnDocument, root_id: str) -> None:
        self.document = document
        diagram = add_child(document.root, "bpmndi:BPMNDiagram", id=document.allocate_id("Diagram"))
        self.element = add_child(diagram, "bpmndi:BPMNPlane", id=document.allocate_id("Plane"), bpmnElement=root_id)

    def write_shape(self, xml_id: str, shape: Shape, **flags: bool | None) -> None:
        shape_id = self.document.generate_id("Di")
        element = add_child(self.element, "bpmndi:BPMNShape", id=shape_id, bpmnElement=xml_id, **flags)
        _write_bounds(element, shape.box)
        _write_label(element, shape.label)

    def write_edge(self, xml_id: str, route: Route) -> None:
        element = add_child(self.element, "bpmndi:BPMNEdge", id=self.document.generate_id("Di"), bpmnElement=xml_id)
        for x, y in route.points:
            add_child(element, "di:waypoint", x=_format_number(x), y=_format_number(y))
        _write_label(element, route.label)


def _write_label(element: Element, box: Box | None) -> None:
    if box:
        _write_bounds(add_child(element, "bpmndi:BPMNLabel"), box)


def _write_bounds(element: Element, box: Box) -> None:
    add_child(element, "dc:Bounds", **{name: _format_number(value) for name, value in asdict(box).items()})


def _format_number(value: float) -> str:
    return repr(value).removesuffix(".0")
