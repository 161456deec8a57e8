"""Parses a JSON or YAML file, a mapping or hand-built structs into a draft. The validator checks the graph later."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from towpath._util.json_documents import InvalidDocument, copy_json_document, format_json_value, join_path
from towpath._util.limits import Limits
from towpath.formats.documents import read_document
from towpath.formats.serialized_names import CLASSES_BY_TAGS, NEXT_TAGS, assign_edge_ids
from towpath.formats.writing import serialize_draft
from towpath.model.base import Described, Identifier, get_serialized_name
from towpath.model.configs import EndConfig, StartConfig, SubprocessConfig, TriggerType
from towpath.model.conversion import convert_record, find_nearest_name, match_choice
from towpath.model.definition import MessageCorrelation, ModelSchema, WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.diagnostics import InvalidDefinition, ValidationError, ValidationErrorCode
from towpath.model.nodes import (
    CustomNode,
    EndNode,
    ErrorEventNode,
    EventNode,
    MessageEventNode,
    NodeType,
    SignalEventNode,
    StartNode,
    SubprocessNode,
    WorkflowNode,
)

DefinitionSource = str | os.PathLike[str] | Mapping[str, Any] | WorkflowDefinitionDraft

_REPEAT_NUMBER = re.compile(r"(#[0-9]{1,9})?")


class _TopLevel(Described, frozen=True, kw_only=True):
    """The top-level fields. Nodes and edges are converted individually, so that each malformed one is reported."""

    schema: str | None = msgspec.field(default=None, name="$schema")
    id: Identifier
    nodes: dict[str, Any]
    edges: list[Any]
    rules: Literal["wflib", "bpmn"] = "wflib"
    message_correlation: MessageCorrelation = "native"
    input_schema: dict[str, Any] | None = None
    labels: dict[str, Any] | None = None
    derived: dict[str, Any] | None = None
    """wflib saves it with a validated definition. It is ignored, because the validator computes it again."""


class Drafts(msgspec.Struct, frozen=True, kw_only=True):
    """The definitions in one source. Only a BPMN file can contain several, or produce warnings."""

    definitions: list[WorkflowDefinitionDraft]
    warnings: list[ValidationError] = []

    def only(self) -> WorkflowDefinitionDraft:
        """Return the single definition, or raise `InvalidDefinition` if there are several."""
        if len(self.definitions) > 1:
            ids = ", ".join(format_json_value(draft.id) for draft in self.definitions)
            cause = f"the file has several processes ({ids}); name one by adding #ID to the path"
            raise InvalidDefinition([build_document_error(InvalidDocument(cause))])
        return self.definitions[0]


def parse_draft(source: DefinitionSource, limits: Limits) -> WorkflowDefinitionDraft:
    try:
        top_level = _read_top_level(source, limits)
    except InvalidDocument as error:
        raise InvalidDefinition([build_document_error(error)]) from None
    errors: list[ValidationError] = []
    nodes = _read_nodes(top_level.nodes, errors)
    edges = _read_edges(top_level.edges, errors)
    if errors:
        raise InvalidDefinition(errors)
    input_schema = top_level.input_schema
    if isinstance(source, WorkflowDefinitionDraft) and isinstance(source.input_schema, ModelSchema):
        input_schema = ModelSchema(input_schema or {}, source.input_schema.model)
    return WorkflowDefinitionDraft(
        id=top_level.id,
        name=top_level.name,
        description=top_level.description,
        metadata=top_level.metadata,
        nodes=nodes,
        edges=edges,
        rules=top_level.rules,
        message_correlation=top_level.message_correlation,
        labels=top_level.labels,
        input_schema=input_schema,
    )


def build_document_error(
    error: InvalidDocument, node_id: str | None = None, edge_id: str | None = None
) -> ValidationError:
    code = ValidationErrorCode.INVALID_DOCUMENT
    return ValidationError(code=code, message=str(error), node_id=node_id, edge_id=edge_id)


def _read_top_level(source: DefinitionSource, limits: Limits) -> _TopLevel:
    if isinstance(source, str | os.PathLike):
        document = read_document(source, limits, "definition")
    else:
        document = copy_json_document(serialize_draft(source), limits)
    top_level = _convert_fields(document, _TopLevel, "the definition" if not isinstance(document, dict) else "")
    if len(top_level.nodes) > limits.definition_nodes:
        raise InvalidDocument(
            f"{len(top_level.nodes):,} nodes exceed the limit of {limits.definition_nodes:,} (Limits.definition_nodes)"
        )
    return top_level


def _convert_fields[R](fields: Any, cls: type[R], parent: str, key: str | int | None = None) -> R:
    """Try plain conversion first. It is equivalent because the model's nullable fields default to null."""
    try:
        return msgspec.convert(fields, cls)
    except msgspec.ValidationError:
        return convert_record(fields, cls, parent if key is None else join_path(parent, key))


def _read_nodes(documents: dict[str, Any], errors: list[ValidationError]) -> dict[str, WorkflowNode]:
    nodes = {}
    for key, fields in documents.items():
        try:
            nodes[key] = _read_node(key, fields)
        except InvalidDocument as error:
            errors.append(build_document_error(error, node_id=key))
    return nodes


def _read_node(key: str, fields: Any) -> WorkflowNode:
    if not isinstance(fields, dict):
        raise InvalidDocument(f"expected an object, got {format_json_value(fields)}", join_path("nodes", key))
    if fields.get("id") is None:
        fields["id"] = key
    else:
        convert_record(key, Identifier, join_path("nodes", key))
    node_type = _pop_tag(fields, "nodeType", key)
    if (upper_case_type := node_type.upper()) not in NodeType.__members__:
        return _read_custom_node(key, node_type, fields)
    node = _convert_fields(fields, _pop_node_class(upper_case_type, fields, key), "nodes", key)
    if cause := _find_ignored_field(node):
        raise InvalidDocument(cause, join_path("nodes", key))
    return node


def _pop_tag(fields: dict[str, Any], tag: str, key: str) -> str:
    value = fields.pop(tag, None)
    if isinstance(value, str):
        return value
    path = join_path("nodes", key)
    if value is not None:
        raise InvalidDocument(f"expected text, got {format_json_value(value)}", join_path(path, tag))
    nearest = find_nearest_name(tag, (name for name in fields if name not in ("gatewayType", "eventType")))
    hint = f"; is {format_json_value(nearest)} meant to be it?" if nearest else ""
    raise InvalidDocument(f"the field {format_json_value(tag)} is missing{hint}", path)


def _pop_node_class(node_type: str, fields: dict[str, Any], key: str) -> type[WorkflowNode]:
    """Remove tags from `fields` until they identify one node class, and return that class."""
    tag_values: tuple[str, ...] = (node_type,)
    while tag_values not in CLASSES_BY_TAGS:
        tag, choices = NEXT_TAGS[tag_values]
        # An EVENT gateway only splits and a discriminator only joins, so their mode is optional.
        if len(choices) == 1 and fields.get(tag) is None:
            fields[tag] = choices[0]
        value = _pop_tag(fields, tag, key)
        tag_values += (
            value if value in choices else match_choice(value, choices, join_path(join_path("nodes", key), tag)),
        )
    return CLASSES_BY_TAGS[tag_values]


def _read_custom_node(key: str, node_type: str, fields: dict[str, Any]) -> CustomNode:
    path = join_path("nodes", key)
    type_name = convert_record(node_type.upper(), Identifier, join_path(path, "nodeType"))
    try:
        if "typeName" in fields:
            raise InvalidDocument('unknown field "typeName"', path)
        return _convert_fields(fields | {"typeName": type_name}, CustomNode, path)
    except InvalidDocument as error:
        if nearest := find_nearest_name(node_type, NodeType.__members__):
            raise InvalidDocument(
                f'unknown nodeType {format_json_value(node_type)}; did you mean "{nearest}"?', path
            ) from None
        raise InvalidDocument(f"{error} (nodeType {format_json_value(node_type)} is not built in)") from None


def _read_edges(documents: list[Any], errors: list[ValidationError]) -> tuple[WorkflowEdge, ...]:
    endpoints = [_get_endpoints(fields) for fields in documents]
    edges = []
    for index, (fields, edge_id) in enumerate(zip(documents, assign_edge_ids(endpoints), strict=True)):
        source, destination, explicit_id = endpoints[index]
        try:
            if isinstance(fields, dict) and fields.get("id") is None:
                fields["id"] = edge_id
            edge = _convert_fields(fields, WorkflowEdge, "edges", index)
            if explicit_id is not None and not _has_default_id_format(edge):
                convert_record(explicit_id, Identifier, f"edges[{index}].id")
            edges.append(edge)
        except InvalidDocument as error:
            is_named = explicit_id is not None or None not in (source, destination)
            errors.append(build_document_error(error, edge_id=edge_id if is_named else None))
    return tuple(edges)


def _get_endpoints(fields: Any) -> tuple[str | None, str | None, str | None]:
    """Return the source id, destination id and edge id of an edge whose `fields` are not checked yet."""
    if not isinstance(fields, dict):
        return None, None, None
    source, destination, edge_id = fields.get("sourceNodeID"), fields.get("destinationNodeID"), fields.get("id")
    return (
        source if isinstance(source, str) else None,
        destination if isinstance(destination, str) else None,
        edge_id if isinstance(edge_id, str) else None,
    )


def _has_default_id_format(edge: WorkflowEdge) -> bool:
    """Return whether the id is `source->destination`, which may exceed the length limit of an `Identifier`."""
    base_id = f"{edge.source_node_id}->{edge.destination_node_id}"
    return edge.id.startswith(base_id) and _REPEAT_NUMBER.fullmatch(edge.id, len(base_id)) is not None


_TRIGGERS_BY_START_FIELD = {
    "message_name": [TriggerType.MESSAGE],
    "signal_name": [TriggerType.SIGNAL],
    "timer_date": [TriggerType.TIMER],
    "timer_cycle": [TriggerType.TIMER],
    "time_zone": [TriggerType.TIMER],
    "result_variable": [TriggerType.MESSAGE, TriggerType.SIGNAL, TriggerType.TIMER, TriggerType.ERROR],
    "correlation_key": [TriggerType.MESSAGE],
    "timer_duration": [TriggerType.TIMER],
    "error_code": [TriggerType.ERROR],
    "escalation_code": [TriggerType.ESCALATION],
}


def _find_ignored_field(node: WorkflowNode) -> str | None:
    """Return an error message if a field of `node` has no effect in combination with its other fields."""
    match node:
        case StartNode():
            return next(_check_start_fields(node.config), None)
        case EndNode():
            return next(_check_end_fields(node.config), None)
        case EventNode():
            return next(_check_event_fields(node), None)
        case SubprocessNode():
            return next(_check_subprocess_fields(node.config), None)
    return None


def _check_start_fields(config: StartConfig) -> Iterator[str]:
    for field, triggers in _TRIGGERS_BY_START_FIELD.items():
        if getattr(config, field) is not None and config.trigger_type not in triggers:
            yield (
                f"{get_serialized_name(field)} has no effect on a {config.trigger_type} start; "
                f"remove it, or set triggerType to {' or '.join(triggers)}"
            )


def _check_end_fields(config: EndConfig) -> Iterator[str]:
    if config.terminate and config.error_code is not None:
        yield "terminate ends the instance as SUCCEEDED and errorCode as FAILED; keep one of them"
    if config.error_message is not None and config.error_code is None:
        yield "errorMessage has no effect without an errorCode; add one"


def _check_event_fields(node: EventNode) -> Iterator[str]:
    is_boundary_event = node.attached_to_node_id is not None
    if node.cancel_activity and not is_boundary_event:
        yield "cancelActivity has no effect without an attached activity; name one in attachedToNodeID"
    if node.throw and is_boundary_event:
        yield "a boundary event cannot throw; remove throw or attachedToNodeID"
    if isinstance(node, MessageEventNode | SignalEventNode):
        if node.throw and node.config.result_variable is not None:
            yield "resultVariable has no effect on a thrown event, which receives nothing; remove it or throw"
        if not node.throw and node.config.payload_variables is not None:
            yield "payloadVariables has no effect on an event that waits; remove it, or set throw to true"
    elif node.throw:
        yield f"throw is for MESSAGE and SIGNAL events and has no effect on {node.event_type}; remove it"
    if isinstance(node, ErrorEventNode) and not is_boundary_event and node.config.result_variable is not None:
        yield "resultVariable has no effect on an intermediate ERROR event; remove it, or set attachedToNodeID"


def _check_subprocess_fields(config: SubprocessConfig) -> Iterator[str]:
    if config.join == "none":
        for field in ("max_parallel", "on_unmet", "cancel_remaining"):
            if getattr(config, field):
                name = get_serialized_name(field)
                yield f'{name} has no effect with join "none", which waits for no child; remove one'
    for index, child in enumerate(config.children):
        if child.for_each is None and child.item_variable != "item":
            yield f"itemVariable of children[{index}] has no effect without forEach; name the list there"
