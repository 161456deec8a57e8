"""Imports a BPMN file: selects its processes and converts each to a draft."""

import os
from collections import Counter, defaultdict

import msgspec
from msgspec.structs import replace

from towpath._util.json_documents import InvalidDocument, copy_json_document
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath._util.text import abbreviate
from towpath.diagram import notation
from towpath.formats.bpmn import extension
from towpath.formats.bpmn.exporter import build_exported_diagram
from towpath.formats.bpmn.importer.flow_elements import (
    NodeContext,
    complete_edited_export,
    read_flow,
    read_link_edges,
    read_node,
)
from towpath.formats.bpmn.importer.graph import ProcessGraph, fit_generated_nodes
from towpath.formats.bpmn.importer.listeners import add_node_listeners, add_process_listeners
from towpath.formats.bpmn.importer.plane import PlaneIndex, read_diagram
from towpath.formats.bpmn.importer.reader import NODES, UNSUPPORTED_NODES, Fields, ProcessReader
from towpath.formats.bpmn.importer.unhandled_elements import ADVICE, report_unhandled_elements
from towpath.formats.bpmn.importer.xml_elements import XmlElement, parse_xml
from towpath.formats.documents import read_bytes, split_bpmn_path
from towpath.formats.drafts import Drafts, build_document_error, parse_draft
from towpath.model.definition import MessageCorrelation, WorkflowDefinitionDraft
from towpath.model.diagnostics import InvalidDefinition, ValidationError
from towpath.model.nodes import SubprocessNode, WorkflowNode

_FILE_ATTRIBUTES = ("targetNamespace", "exporter", "exporterVersion", "expressionLanguage", "typeLanguage")


def import_bpmn(
    source: str | os.PathLike[str] | bytes, *, process: str | None = None, limits: Limits = DEFAULT_LIMITS
) -> Drafts:
    """Convert the processes of a BPMN 2.0 file to drafts, without validating them.

    Args:
        source: A path, or the content of a file.
        process: The ID of the only process to import. Alternatively, the path can end in ``#id``.
        limits: The maximum file size and node count.

    Returns:
        A draft for each process, callers first, and warnings about the settings that were ignored.

    Raises:
        InvalidDefinition: The file is unreadable or has unsupported elements. ``errors`` lists all of them.
    """
    try:
        if not isinstance(source, bytes):
            path, fragment = split_bpmn_path(source) or (source, None)
            source, process = read_bytes(path, limits), process or fragment
        root = parse_xml(source, limits, NODES)
        elements_by_id = {element.id: element for element in root.walk() if element.id and ":" not in element.tag}
        readers = [ProcessReader(element, elements_by_id, limits) for element in root.find_all("process")]
        selected = _select_processes(readers, process)
    except InvalidDocument as error:
        raise InvalidDefinition([build_document_error(error)]) from None
    planes = PlaneIndex(root, {reader.process.id for reader in (_find_executable(readers) or selected)})
    correlation = _detect_message_correlation(root)
    drafts = [draft for reader in selected if (draft := _read_process(reader, planes, correlation))]
    root.unread.difference_update(_FILE_ATTRIBUTES)
    root.children = [child for child in root.children if child.tag != "process"]
    report_unhandled_elements(selected[0], root)
    if errors := _deduplicate([error for reader in selected for error in reader.errors]):
        raise InvalidDefinition(errors)
    for reader in set(filter(_has_nodes, readers)).difference(selected) if process is None else ():
        reader.warn(reader.process, "is not executable, so it is left out. Mark it as executable to import it.")
    warnings = _deduplicate([warning for reader in readers for warning in reader.warnings])
    return Drafts(definitions=_sort_callers_first(drafts), warnings=warnings)


def _has_nodes(reader: ProcessReader) -> bool:
    return bool(reader.process.find_all(*NODES, *UNSUPPORTED_NODES))


def _find_executable(readers: list[ProcessReader]) -> list[ProcessReader]:
    """Return the executable processes, or all non-empty ones if none is marked as executable."""
    non_empty = list(filter(_has_nodes, readers))
    executable = [item for item in non_empty if item.is_export or item.process.get_boolean("isExecutable", True)]
    return executable or non_empty


def _select_processes(readers: list[ProcessReader], process_id: str | None) -> list[ProcessReader]:
    ids = [reader.decode_id(reader.process.id) for reader in readers]
    if len(set(ids)) < len(ids) or "" in ids:
        raise InvalidDocument("each process needs a unique id")
    if process_id is not None:
        if process_id not in ids:
            raise InvalidDocument(f"the file has no process {abbreviate(process_id)}; it has {abbreviate(ids)}")
        return [readers[ids.index(process_id)]]
    if not (selected := _find_executable(readers)):
        raise InvalidDocument("the file has no process that contains flow nodes")
    return selected


def _deduplicate(diagnostics: list[ValidationError]) -> list[ValidationError]:
    return list(dict.fromkeys(diagnostics))


def _sort_callers_first(drafts: list[WorkflowDefinitionDraft]) -> list[WorkflowDefinitionDraft]:
    calls = (node for draft in drafts for node in draft.nodes.values() if isinstance(node, SubprocessNode))
    called_ids = {child.definition_id for node in calls for child in node.config.children}
    return sorted(drafts, key=lambda draft: draft.id in called_ids)


def _read_process(
    reader: ProcessReader, planes: PlaneIndex, correlation: MessageCorrelation
) -> WorkflowDefinitionDraft | None:
    """Return the draft, or `None` if there are errors, which are in `reader.errors`."""
    process = reader.process
    if reader.is_export and (version := process.get("towpath:version")) != extension.VERSION:
        reader.reject(process, f"is an export of version {abbreviate(version)}. Upgrade Towpath.")
        return None
    has_own_diagram = process.get_boolean("towpath:ownDiagram")
    document: Fields = reader.read_fields(process) | {"id": reader.decode_id(process.id)}
    if not reader.is_export:
        document["rules"] = "bpmn"
    reader.has_bpmn_rules = document.get("rules") == "bpmn"
    reader.read_labels(process, document)
    elements, flows = _collect_flow_elements(reader)
    graph = _build_graph(reader, elements, flows)
    supported = {key: element for key, element in elements.items() if key in graph.nodes}
    add_node_listeners(reader, graph, supported, flows)
    add_process_listeners(reader, graph)
    document |= {"nodes": graph.nodes, "edges": graph.edges}
    if not reader.is_export and _receives_messages(graph.nodes):
        document["messageCorrelation"] = correlation
    for element in (process, *reader.declarations.values()):
        report_unhandled_elements(reader, element)
    if reader.errors:
        return None
    if not reader.has_bpmn_rules:
        complete_edited_export(document["nodes"], document["edges"])
    try:
        draft = parse_draft(document, reader.limits)
    except InvalidDefinition as error:
        reader.errors += error.errors
        return None
    sources = {edge.source_node_id for edge in draft.edges}
    nodes = {key: _record_tag(reader, draft.nodes[key], element, key in sources) for key, element in elements.items()}
    draft = replace(draft, nodes=draft.nodes | nodes)
    if diagram := read_diagram(reader, planes, elements, flows):
        diagram = fit_generated_nodes(draft, graph, diagram)
    if diagram and (has_own_diagram or not reader.is_export or diagram != build_exported_diagram(draft)):
        try:
            serialized = copy_json_document(msgspec.to_builtins(diagram), reader.limits)
        except InvalidDocument as error:
            reader.reject(process, f"has a diagram that cannot be kept: {error}")
            return None
        draft = replace(draft, metadata=(draft.metadata or {}) | {"diagram": serialized})
    return None if reader.errors else draft


def _collect_flow_elements(reader: ProcessReader) -> tuple[dict[str, XmlElement], dict[str, XmlElement]]:
    """Return the flow nodes and the sequence flows of the process and its subprocesses, by ID."""
    elements: list[XmlElement] = []
    containers = [reader.process]
    for container in containers:
        for element in container.read_all(*NODES, *UNSUPPORTED_NODES, "sequenceFlow"):
            elements.append(element)
            if element.tag in UNSUPPORTED_NODES:
                reader.reject_subtree(element, f"is not supported. {ADVICE[element.tag]}")
            elif element.tag == "subProcess":
                containers.append(element)
    nodes: dict[str, XmlElement] = {}
    flows: dict[str, XmlElement] = {}
    for element in sorted(elements, key=reader.get_order):
        registry = flows if element.tag == "sequenceFlow" else nodes
        if element.tag == "sequenceFlow" and not element.id:
            element.id = f"{element.get_reference('sourceRef')}-{element.get_reference('targetRef')}-{len(flows)}"
        if not element.id or registry.setdefault(reader.decode_id(element.id), element) is not element:
            reader.reject_subtree(element, "has no unique id. Give it one.")
    return nodes, flows


def _build_graph(reader: ProcessReader, elements: dict[str, XmlElement], flows: dict[str, XmlElement]) -> ProcessGraph:
    ordered = [(reader.get_order(flow), read_flow(reader, flow, elements)) for flow in flows.values()]
    edges = [edge for _, edge in sorted(ordered + read_link_edges(reader, elements), key=lambda pair: pair[0])]
    incoming = Counter(edge["destinationNodeID"] for edge in edges)
    outgoing: defaultdict[str, list[Fields]] = defaultdict(list)
    for edge in edges:
        outgoing[edge["sourceNodeID"]].append(edge)
    boundary_events = (element for element in elements.values() if element.tag == "boundaryEvent")
    attached_ids = {reader.decode_id(event.get_reference("attachedToRef")) for event in boundary_events}
    nodes = {}
    for key, element in elements.items():
        default = element.get("default")
        if default and not any(edge["id"] == reader.decode_id(default) for edge in outgoing[key]):
            reader.reject(
                element, f"has the default flow {abbreviate(default)}, which does not leave it. Choose another."
            )
        if element.tag not in UNSUPPORTED_NODES:
            has_condition = any(edge.get("condition") is not None for edge in outgoing[key])
            nodes[key] = read_node(
                reader, element, NodeContext(incoming[key], len(outgoing[key]), has_condition, key in attached_ids)
            )
    return ProcessGraph(nodes, edges)


def _record_tag(reader: ProcessReader, node: WorkflowNode, element: XmlElement, has_outgoing: bool) -> WorkflowNode:
    """Store the tag of `element` in `metadata.bpmn` if it differs from the default tag of `node`."""
    links = element.find_all("linkEventDefinition")
    link = reader.decode_text(links[0].attributes.get("name", "")) if links else None
    default = notation.get_element_tag(node, has_outgoing=has_outgoing), notation.get_link_name(node)
    if default == (element.tag, link) or element.tag not in notation.list_element_tags(node):
        return node
    metadata = {"element": element.tag} | ({} if link is None else {"event": "link", "link": link})
    return replace(node, metadata=(node.metadata or {}) | {"bpmn": metadata})


def _detect_message_correlation(root: XmlElement) -> MessageCorrelation:
    """Return "camunda8" if the file uses Zeebe elements, or declares Zeebe's namespace and uses none of Camunda 7."""
    prefixes = root.find_used_prefixes()
    is_zeebe = "zeebe" in prefixes or ("zeebe:" in root.declared_prefixes and "camunda" not in prefixes)
    return "camunda8" if is_zeebe else "camunda7"


def _receives_messages(nodes: dict[str, Fields]) -> bool:
    return any("messageName" in node.get("config", {}) and not node.get("throw") for node in nodes.values())
