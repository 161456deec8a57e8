"""Traverses and rewrites Pydantic's core schemas, which are nested dicts."""

from collections.abc import Callable, Iterator
from typing import Any

type Schema = dict[str, Any]

_CHILD_KEYS = (
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "extras_keys_schema", "choices"),
    *("steps", "lax_schema", "strict_schema", "json_schema", "python_schema", "fields", "definitions"),
    *("arguments_schema", "return_schema"),
)


def map_children(schema: Schema, transform: Callable[[Schema], Schema]) -> Schema:
    """Return a copy of `schema` with `transform` applied to each schema directly in it."""

    def map_item(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(map_item, item))
        if not isinstance(item, dict):
            return item
        if isinstance(item.get("type"), str):
            return transform(item)
        return {key: child if key == "metadata" else map_item(child) for key, child in item.items()}

    def map_child(key: str) -> Any:
        if key in ("fields", "choices") and isinstance(schema[key], dict):  # The keys are the user's names.
            return {name: map_item(child) for name, child in schema[key].items()}
        return map_item(schema[key])

    return schema | {key: map_child(key) for key in _CHILD_KEYS if key in schema}


def list_children(schema: Schema) -> list[Schema]:
    children: list[Schema] = []

    def collect_child(child: Schema) -> Schema:
        children.append(child)
        return child

    map_children(schema, collect_child)
    return children


def iterate_fields(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Yield the name and schema of each field, if `schema` has the fields of a model, dataclass or TypedDict."""
    fields = schema.get("fields", ())
    if isinstance(fields, dict):
        yield from fields.items()
    elif schema["type"] == "dataclass-args":
        yield from ((field["name"], field) for field in fields)


def list_alias_paths(field: Schema) -> list[list[str | int]]:
    """Return the paths at which validation looks for `field`, or an empty list if it has no alias."""
    alias = field.get("validation_alias")
    if alias is None:
        return []
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def has_custom_serializer(schema: Schema) -> bool:
    """Return whether `schema` itself is serialized to another form than its value, which validation then expects."""
    if schema["type"] == "json":
        return True
    if (function := schema.get("serialization", {}).get("function")) is None:
        return False
    if getattr(function, "__qualname__", "").startswith(("EncodedBytes.", "EncodedStr.", "ImportString.")):
        return True
    return (getattr(function, "__module__", None) or "").partition(".")[0] != "pydantic"
