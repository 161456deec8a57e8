"""Converts the outermost level of a Pydantic value to the form that the same type validates.

`model_dump` does not: it writes serialization aliases and masked secrets, and its JSON mode loses the types of decimals
and dates. So a field is read as an attribute, unless it has a custom serializer.
"""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from re import Pattern
from typing import Any
from zoneinfo import ZoneInfo

lazy import pydantic
lazy import pydantic_core

from towpath._util.pydantic_schemas import (
    Schema,
    has_custom_serializer,
    iterate_fields,
    list_alias_paths,
    list_children,
    map_children,
)
from towpath._util.type_inspection import cache_by_annotation, is_pydantic_record

_TEXT_CLASSES = (PurePath, IPv4Address, IPv4Network, IPv6Address, IPv6Network, Fraction, ZoneInfo, complex, Pattern)
STANDARD_CLASSES = (deque, *_TEXT_CLASSES)
"""The classes of the standard library that Pydantic reads from JSON and msgspec does not."""

SECRET_REASON = (
    "is a secret, and variables are stored and shown as plain text; "
    "pass a reference to it, or pass get_secret_value() to store it anyway"
)


class UnwritableValue(Exception):
    """The message completes a sentence whose subject is the value's path."""


def is_secret_class(cls: type) -> bool:
    return hasattr(cls, "get_secret_value")


def convert_pydantic_value(value: Any) -> Any:
    """Convert one level of a model, a Pydantic dataclass, or another type that Pydantic supports, such as a URL."""
    cls = type(value)
    if is_secret_class(cls):
        raise UnwritableValue(SECRET_REASON)
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, _TEXT_CLASSES):
        return value.pattern if isinstance(value, Pattern) else str(value)
    try:
        if is_pydantic_record(cls):
            return get_record_writer(cls).write(value)
        return _get_adapter(cls).dump_python(value, mode="json")
    except (pydantic.PydanticUserError, pydantic_core.PydanticSerializationError) as error:
        raise UnwritableValue(f"is of type {cls.__name__}, which Pydantic cannot serialize: {error}") from None


@cache_by_annotation
def _get_adapter(cls: type) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(cls)


class RecordWriter:
    """Writes the instances of one model or Pydantic dataclass."""

    def __init__(self, cls: Any) -> None:
        adapter = pydantic.TypeAdapter(cls)
        adapter.rebuild()
        self._root_schema: Schema = dict(adapter.core_schema)
        self._definitions = {schema["ref"]: schema for schema in self._root_schema.get("definitions", ())}
        self._is_root_model = getattr(cls, "__pydantic_root_model__", False)
        self.is_serialized_whole = False
        """The class has a `model_serializer`, or is a `RootModel` whose value has a custom serializer."""
        self.paths: dict[str, list[str | int]] = {}
        """Where each stored field is written, by attribute name."""
        self.serialized_fields: set[str] = set()
        self.lost_fields: list[str] = []
        """The fields that are excluded and required, so that no stored value would be valid."""
        self._has_extra = False
        schema = self._root_schema
        config: Schema = {}
        while "fields" not in schema or schema["type"] == "dataclass":
            self.is_serialized_whole |= has_custom_serializer(schema)
            config = schema.get("config", config)
            if schema.get("root_model"):
                self.is_serialized_whole |= self._contains_serializer(schema["schema"])
                return
            if not (children := self._list_children(schema)):
                self.is_serialized_whole = True
                return
            schema = schema.get("schema", children[0])
        self._has_extra = config.get("extra_fields_behavior") == "allow"
        self._attribute_names = {name for name, _ in iterate_fields(schema)}
        for name, field in iterate_fields(schema):
            if field.get("serialization_exclude") or field.get("init_only"):
                if field["schema"]["type"] != "default" and not self.is_serialized_whole:
                    self.lost_fields.append(name)
            elif field.get("init", True):
                self.paths[name] = _select_path(name, field, config)
                if self._contains_serializer(field):
                    self.serialized_fields.add(name)

    def write(self, record: Any) -> Any:
        if self.lost_fields:
            raise UnwritableValue(self.describe_lost_field())
        if self.is_serialized_whole:
            return self._serializer.to_python(record, by_alias=True, round_trip=True, warnings=False)
        if self._is_root_model:
            return record.root
        serialized = {}
        if self.serialized_fields:
            serialized = self._serializer.to_python(
                record, include=self.serialized_fields, by_alias=True, round_trip=True, warnings=False
            )
        fields: dict[str, Any] = {}
        if self._has_extra:
            extra = record.__pydantic_extra__ if isinstance(record, pydantic.BaseModel) else vars(record)
            fields = {key: item for key, item in (extra or {}).items() if key not in self._attribute_names}
        for name, path in self.paths.items():
            value = serialized.get(_join_path(path), _ABSENT) if name in self.serialized_fields else _ABSENT
            if value is _ABSENT:
                value = getattr(record, name, _ABSENT)  # `model_construct` can leave a field unset.
            if value is not _ABSENT and value is not pydantic_core.MISSING:
                key = str(path[0])
                fields[key] = _insert_value(fields.get(key), path[1:], value)
        return fields

    def describe_lost_field(self) -> str:
        return (
            f"has the required field {self.lost_fields[0]!r}, which is excluded from serialization, so it could not be "
            "read back; give the field a default"
        )

    @cached_property
    def _serializer(self) -> pydantic_core.SchemaSerializer:
        # A prebuilt serializer is the class's own, which would ignore the rewritten schema.
        return pydantic_core.SchemaSerializer(_rewrite_schema(self._root_schema, {}), _use_prebuilt=False)

    def _list_children(self, schema: Schema) -> list[Schema]:
        return [self._definitions[schema["schema_ref"]]] if "schema_ref" in schema else list_children(schema)

    def _contains_serializer(self, schema: Schema) -> bool:
        return any(map(has_custom_serializer, self._walk_schema(schema, set())))

    def _walk_schema(self, schema: Schema, visited_ids: set[int]) -> Iterator[Schema]:
        """A nested model is skipped, because it has its own writer."""
        if id(schema) not in visited_ids:
            visited_ids.add(id(schema))
            is_record = "cls" in schema and is_pydantic_record(schema["cls"])
            if not is_record or schema.get("serialization", {}).get("is_field_serializer") is not None:
                yield schema
            for child in () if is_record else self._list_children(schema):
                yield from self._walk_schema(child, visited_ids)


get_record_writer = cache_by_annotation(RecordWriter)


def list_unserialized_fields(cls: Any) -> list[tuple[str, Any]]:
    """Return the stored key and the annotation of each field that is written as it is, directly under one key."""
    writer = get_record_writer(cls)
    return [
        (str(path[0]), cls.__pydantic_fields__[name].annotation)
        for name, path in writer.paths.items()
        if len(path) == 1 and not (writer.is_serialized_whole or name in writer.serialized_fields)
    ]


_ABSENT: Any = object()


def _select_path(name: str, field: Schema, config: Schema) -> list[str | int]:
    """Prefer a plain key to a nested path, as Pydantic's JSON Schema does."""
    paths = list_alias_paths(field) if config.get("validate_by_alias", True) else []
    if not paths or config.get("validate_by_name"):
        paths.append([name])
    return next((path for path in paths if len(path) == 1), paths[0])


def _join_path(path: list[str | int]) -> str:
    return ".".join(map(str, path))


def _insert_value(container: Any, path: list[str | int], value: Any) -> Any:
    """Return a copy of `container` that has `value` at the `AliasPath` `path`."""
    if not path:
        return value
    key, *rest = path
    if isinstance(key, str):
        fields = dict(container or {})
        return fields | {key: _insert_value(fields.get(key), rest, value)}
    items = list(container or ())
    if key < 0 and items and items[max(key, -len(items))] is not None:
        items += [None] * -key
    items += [None] * ((key + 1 if key >= 0 else -key) - len(items))
    items[key] = _insert_value(items[key], rest, value)
    return items


def _rewrite_schema(schema: Schema, config: Schema) -> Schema:
    """Return a schema that serializes to validation aliases, and runs JSON-only serializers in Python mode."""
    config = schema.get("config", config)
    schema = map_children(schema, lambda child: _rewrite_schema(child, config))
    for name, field in iterate_fields(schema):
        field["serialization_alias"] = _join_path(_select_path(name, field, config))
    if "serialization" in schema and has_custom_serializer(schema):
        serialization = schema["serialization"] = map_children(
            schema["serialization"], lambda child: _rewrite_schema(child, config)
        )
        serialization["when_used"] = "unless-none" if "none" in serialization.get("when_used", "") else "always"
        if serialization["type"] == "function-plain":
            function = serialization["function"]
            serialization["function"] = lambda *arguments: _decode_bytes(function(*arguments))
    return schema


def _decode_bytes(value: Any) -> Any:
    """The bytes that a serializer returns are already an encoding, such as that of `Base64Bytes`."""
    return value.decode() if isinstance(value, bytes) else value
