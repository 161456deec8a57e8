"""The JSON Schema of a definition file, for editors. Types and descriptions come from the model's annotations."""

import re
from typing import Any

import msgspec

from towpath.formats.serialized_names import BUILT_IN_NODE_CLASSES, CLASSES_BY_TAGS, NEXT_TAGS, get_node_tags
from towpath.model.definition import WorkflowDefinitionDraft
from towpath.model.nodes import CustomNode, WorkflowNode

type _Schema = dict[str, Any]

_REFERENCE_PREFIX = "#/$defs/"
_TAG_DESCRIPTIONS = {
    "nodeType": "The type of the node: a built-in type, or one that you register.",
    "gatewayType": "How the gateway selects or waits for its branches.",
    "mode": "Whether the gateway splits or joins.",
    "eventType": "What the event catches or throws.",
}


def definition_schema() -> dict[str, Any]:
    """Return the JSON Schema (2020-12) of a definition file. It covers fields and types, but not the graph."""
    classes = (WorkflowDefinitionDraft, CustomNode, *BUILT_IN_NODE_CLASSES)
    _, components = msgspec.json.schema_components(classes, ref_template=_REFERENCE_PREFIX + "{name}")
    for name, component in components.items():
        if "properties" in component:
            if name != WorkflowDefinitionDraft.__name__:
                component["required"] = [field for field in component["required"] if field not in ("id", "typeName")]
            _relax_properties(component, components)
    for cls in BUILT_IN_NODE_CLASSES:
        components[cls.__name__]["properties"] |= dict.fromkeys(get_node_tags(cls), True)
    components[CustomNode.__name__]["properties"]["nodeType"] = True
    del components[CustomNode.__name__]["properties"]["typeName"]
    components[WorkflowNode.__name__] = _build_node_schema(())
    root = components.pop(WorkflowDefinitionDraft.__name__)
    root["properties"]["$schema"] = {"type": ["string", "null"], "description": "Where editors find this schema."}
    root["properties"]["derived"] = {"type": ["object", "null"], "description": "Ignored: the validator computes it."}
    root |= {"title": "Towpath workflow definition", "description": "A graph of nodes and edges."}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": components}


def _relax_properties(component: _Schema, components: dict[str, _Schema]) -> None:
    """Allow what the reader accepts and msgspec does not: null in an optional field, and enum values in any case."""
    for name, schema in component["properties"].items():
        annotations: _Schema = {"description": schema.pop("description", "The settings of this type of node.")}
        if (default := schema.pop("default", None)) is not None:
            annotations["default"] = list(default) if isinstance(default, tuple) else default
        options = schema.get("anyOf", [schema])
        for option in tuple(options):
            target = components.get(option.get("$ref", "").removeprefix(_REFERENCE_PREFIX), option)
            if "enum" in target:
                options.append(_build_case_insensitive_schema(target["enum"]))
        if name not in component["required"] and {"type": "null"} not in options:
            options.append({"type": "null"})
        component["properties"][name] = annotations | (options[0] if len(options) == 1 else {"anyOf": options})


def _build_case_insensitive_schema(names: list[str]) -> _Schema:
    words = (re.sub("[A-Za-z]", lambda letter: f"[{letter[0].upper()}{letter[0].lower()}]", name) for name in names)
    return {"type": "string", "pattern": f"^({'|'.join(words)})$"}


def _build_node_schema(tag_values: tuple[str, ...]) -> _Schema:
    """Return the schema of a node whose first tags have `tag_values`.

    It uses `if` instead of `oneOf`, so that an editor reports errors only against the class that the tags select.
    """
    if tag_values in CLASSES_BY_TAGS:
        return {"$ref": _REFERENCE_PREFIX + CLASSES_BY_TAGS[tag_values].__name__}
    tag, choices = NEXT_TAGS[tag_values]
    options = [{"enum": list(choices)}, _build_case_insensitive_schema(choices)]
    schema: _Schema = {"type": "object", "properties": {tag: {"description": _TAG_DESCRIPTIONS[tag], "anyOf": options}}}
    if len(choices) == 1:
        options.append({"type": "null"})
        return schema | _build_node_schema((*tag_values, choices[0]))

    def require_tag(names: list[str]) -> _Schema:
        return {"required": [tag], "properties": {tag: _build_case_insensitive_schema(names)}}

    branches = [{"if": require_tag([choice]), "then": _build_node_schema((*tag_values, choice))} for choice in choices]
    if not tag_values:
        options.append({"type": "string", "minLength": 1})
        branches.append({"if": require_tag(choices), "else": {"$ref": _REFERENCE_PREFIX + CustomNode.__name__}})
    return schema | {"required": [tag], "allOf": branches}
