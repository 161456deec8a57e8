"""Serializes a definition to a dict, JSON or YAML, and computes its digest."""

import hashlib
import json
from enum import Enum
from functools import cache
from typing import Any

import msgspec

from towpath.formats.serialized_names import assign_edge_ids, get_node_tags
from towpath.model.base import Record
from towpath.model.definition import WorkflowDefinitionDraft
from towpath.model.nodes import EventNode, WorkflowNode, is_event_subprocess
lazy from towpath.formats.yaml import format_yaml

_UNSERIALIZED_FIELDS = ("derived", "type_name")
_FIRST_FIELDS = (
    "id",
    "name",
    "description",
    "rules",
    "message_correlation",
    "labels",
    "input_schema",
    "source_node_id",
    "destination_node_id",
)
_LAST_FIELDS = ("config", "parent_node_id", "mapping", "multi_instance", "effects", "metadata")
_JSON_VALUE_FIELDS = ("metadata", "input_schema", "condition", "set", "inputs", "outputs", "until", "output")


def definition_to_dict(draft: WorkflowDefinitionDraft) -> dict[str, Any]:
    """Return `draft` in the structure of a file, without default values. It shares no object with `draft`."""
    document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(serialize_draft(draft)))
    return document


def definition_to_json(draft: WorkflowDefinitionDraft) -> str:
    """Return `draft` as the text of an indented JSON file, without default values."""
    return msgspec.json.format(msgspec.json.encode(serialize_draft(draft))).decode() + "\n"


def definition_to_yaml(draft: WorkflowDefinitionDraft) -> str:
    """Return `draft` as the text of a YAML 1.2 file, without default values."""
    return format_yaml(definition_to_dict(draft))


def definition_digest(draft: WorkflowDefinitionDraft) -> str:
    """Return the SHA-256 of `draft` in hex. Node order counts only for boundary events and event subprocesses."""
    event_ids_by_owner: dict[str, list[str]] = {}
    for key, node in draft.nodes.items():
        if isinstance(node, EventNode) and node.attached_to_node_id is not None:
            event_ids_by_owner.setdefault(node.attached_to_node_id, []).append(key)
        elif is_event_subprocess(node):
            event_ids_by_owner.setdefault(f"{node.parent_node_id or ''}#events", []).append(key)
    # Stored digests must survive upgrades, so this uses the standard library's stable encoding.
    text = json.dumps([serialize_draft(draft), event_ids_by_owner], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def serialize_draft(draft: Any) -> Any:
    """Convert the structs of `draft` to dicts. Other values pass through unchanged, for the parser to check."""
    if not isinstance(draft, WorkflowDefinitionDraft):
        return draft
    document = _serialize_record(draft)
    if isinstance(draft.nodes, dict):
        document["nodes"] = {key: _serialize_node(key, node) for key, node in draft.nodes.items()}
    if isinstance(document["edges"], list):
        _omit_default_ids([edge for edge in document["edges"] if isinstance(edge, dict)])
    return document


def _serialize_node(key: str, node: Any) -> Any:
    if not isinstance(node, WorkflowNode):
        return node
    fields = get_node_tags(node) | _serialize_record(node)
    if node.id == key:
        del fields["id"]
    if fields.get("config") == {}:
        del fields["config"]
    return fields


def _omit_default_ids(edges: list[dict[str, Any]]) -> None:
    ids = [edge.get("id") for edge in edges]
    if not all(isinstance(edge_id, str) for edge_id in ids):
        return
    endpoints = [(edge.get("sourceNodeID"), edge.get("destinationNodeID")) for edge in edges]
    defaults = assign_edge_ids([(*pair, None) for pair in endpoints])
    explicit_ids = [None if edge_id == default else edge_id for edge_id, default in zip(ids, defaults, strict=True)]
    # An explicit id can change the default ids of the other edges.
    if ids == defaults or ids == assign_edge_ids(
        [(*pair, edge_id) for pair, edge_id in zip(endpoints, explicit_ids, strict=True)]
    ):
        for edge, edge_id in zip(edges, explicit_ids, strict=True):
            if edge_id is None:
                del edge["id"]


def _serialize_record(record: Record) -> dict[str, Any]:
    fields = {}
    for name, serialized_name, default in _list_serialized_fields(type(record)):
        value = getattr(record, name)
        if value is default or (type(value) is type(default) and isinstance(value, (str, tuple)) and value == default):
            continue
        fields[serialized_name] = value if type(value) is str or name in _JSON_VALUE_FIELDS else _serialize_value(value)
    return fields


def _serialize_value(value: Any) -> Any:
    if isinstance(value, Record):
        return _serialize_record(value)
    if isinstance(value, (tuple, list)):
        return [_serialize_record(item) if isinstance(item, Record) else item for item in value]
    return value.value if isinstance(value, Enum) else value


@cache
def _list_serialized_fields(cls: type[Record]) -> list[tuple[str, str, Any]]:
    """Return the name, serialized name and default of each field of `cls`, in the conventional order of a file."""
    fields = [field for field in msgspec.structs.fields(cls) if field.name not in _UNSERIALIZED_FIELDS]
    fields.sort(key=lambda field: _get_field_rank(field.name))
    return [(field.name, field.encode_name, field.default) for field in fields]


def _get_field_rank(name: str) -> int:
    if name in _FIRST_FIELDS:
        return _FIRST_FIELDS.index(name) - len(_FIRST_FIELDS)
    return _LAST_FIELDS.index(name) + 1 if name in _LAST_FIELDS else 0


_VERSION_DIGITS = 20
"""Each instance row stores the version twice, and 80 bits suffice to distinguish the versions of one definition."""


def compute_definition_version(definition: WorkflowDefinitionDraft) -> str:
    """Return the version to which instances of `definition` are pinned."""
    return definition_digest(definition)[:_VERSION_DIGITS]
