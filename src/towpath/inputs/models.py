"""Generates the `inputSchema` of a Pydantic model, dataclass, msgspec struct or TypedDict.

An object rejects unknown fields unless its class asks for them, because the class would drop them silently.
"""

from typing import Any

import msgspec
from msgspec import inspect as types

from towpath._util.errors import InvalidValue
from towpath._util.text import abbreviate
from towpath._util.values import copy_value, to_json_value
from towpath.inputs.schema import DEFAULT_FACTORY, EMPTY_DEFAULTS, INTEGER_KEY_PATTERN, SET, Schema
lazy from towpath.inputs.pydantic_models import build_pydantic_schema

_SCALAR_SCHEMAS: dict[type, Schema] = {
    types.AnyType: {},
    types.NoneType: {"type": "null"},
    types.BoolType: {"type": "boolean"},
    types.IntType: {"type": "integer"},
    types.FloatType: {"type": "number"},
    types.StrType: {"type": "string"},
    types.BytesType: {"type": "string", "contentEncoding": "base64"},
    types.ByteArrayType: {"type": "string", "contentEncoding": "base64"},
    types.UUIDType: {"type": "string", "format": "uuid"},
    types.DecimalType: {"type": "string", "format": "decimal"},
    types.DateType: {"type": "string", "format": "date"},
    types.DateTimeType: {"type": "string", "format": "date-time"},
    types.TimeType: {"type": "string", "format": "time"},
    types.TimeDeltaType: {"type": "string", "format": "duration"},
}
_KEYWORDS_BY_CONSTRAINT = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
    "tz": "x-timeZone",
}
_LENGTH_SUFFIXES = {"string": "Length", "array": "Items", "object": "Properties"}

type _ObjectType = types.StructType | types.DataclassType | types.TypedDictType


def build_input_schema(model: Any) -> Schema:
    """Return the JSON Schema of `model`. Raises `InvalidValue` if it is no model, or a field has no JSON form."""
    generator = _SchemaGenerator()
    try:
        info = types.CustomType(model) if _is_pydantic_class(model) else types.type_info(model)
        schema = generator.build_schema(info)
    except (TypeError, NameError) as error:
        raise InvalidValue(f"input={abbreviate(model)} has no JSON Schema: {error}") from None
    # The variables are listed at the top level, where readers of the schema look for them.
    if reference := schema.get("$ref"):
        name = reference.removeprefix("#/$defs/")
        is_recursive = msgspec.json.encode(reference) in msgspec.json.encode(generator.definitions)
        schema = generator.definitions[name] if is_recursive else generator.definitions.pop(name)
    if "properties" not in schema:
        kinds = "a Pydantic model, dataclass, msgspec struct or TypedDict"
        raise InvalidValue(f"input must be {kinds} with named fields, got {abbreviate(model)}")
    return schema | ({"$defs": generator.definitions} if generator.definitions else {})


def _is_pydantic_class(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__pydantic_validator__")


class _SchemaGenerator:
    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}
        self._names_by_class: dict[Any, str] = {}

    def build_schema(self, info: types.Type) -> Schema:
        match info:
            case types.Metadata():
                return self.build_schema(info.type) | (info.extra_json_schema or {})
            case types.UnionType():
                return {"anyOf": [self.build_schema(member) for member in info.types]}
            case types.LiteralType():
                return {"enum": list(info.values)}
            case types.EnumType():
                return {"enum": [member.value for member in info.cls]}
            case types.CustomType() | types.DataclassType() if _is_pydantic_class(info.cls):
                prefix = f"{self._name_class(info.cls)}." if self._names_by_class else ""
                schema = build_pydantic_schema(info.cls, prefix)
                self.definitions |= schema.pop("$defs", {})
                return schema
            case types.StructType(array_like=True) | types.NamedTupleType():
                items = [self.build_schema(field.type) for field in info.fields]
                tags = [{"const": info.tag}] if isinstance(info, types.StructType) and info.tag_field else []
                return _build_tuple_schema(tags + items, len(tags) + sum(field.required for field in info.fields))
            case types.StructType() | types.DataclassType() | types.TypedDictType():
                if (name := self._name_class(info.cls)) not in self.definitions:
                    self.definitions[name] = {}  # A recursive field finds this entry.
                    self.definitions[name] = self._build_object_schema(info)
                return {"$ref": f"#/$defs/{name}"}
            case types.TupleType():
                return _build_tuple_schema([*map(self.build_schema, info.item_types)], len(info.item_types))
            case types.CollectionType():
                schema = _add_constraints({"type": "array", "items": self.build_schema(info.item_type)}, info)
                return schema | {SET: True} if isinstance(info, types.SetType | types.FrozenSetType) else schema
            case types.DictType():
                schema = {"type": "object", "additionalProperties": self.build_schema(info.value_type)}
                if isinstance(info.key_type, types.IntType):
                    schema["propertyNames"] = {"pattern": INTEGER_KEY_PATTERN}
                elif (keys := self.build_schema(info.key_type)).get("format") == "uuid":
                    schema["propertyNames"] = keys
                return _add_constraints(schema, info)
        if type(info) not in _SCALAR_SCHEMAS:
            raise TypeError(f"{abbreviate(getattr(info, 'cls', info))} has no JSON form")
        return _add_constraints(dict(_SCALAR_SCHEMAS[type(info)]), info)

    def _name_class(self, cls: Any) -> str:
        if cls not in self._names_by_class:
            name = cls.__name__
            is_taken = name in self._names_by_class.values()
            self._names_by_class[cls] = f"{name}{len(self._names_by_class)}" if is_taken else name
        return self._names_by_class[cls]

    def _build_object_schema(self, info: _ObjectType) -> Schema:
        properties: dict[str, Schema] = {}
        required = []
        if isinstance(info, types.StructType) and info.tag_field:
            properties[info.tag_field] = {"const": info.tag, "default": info.tag}
        for field in info.fields:
            schema = properties[field.encode_name] = self.build_schema(field.type)
            if field.default is not msgspec.NODEFAULT and field.default is not msgspec.UNSET:
                default = to_json_value(field.default, f"the default of {field.name}", annotation=info.cls)
                schema["default"] = copy_value(default)
            elif field.default_factory in EMPTY_DEFAULTS:
                schema["default"] = EMPTY_DEFAULTS[field.default_factory]
            elif field.default_factory is not msgspec.NODEFAULT:
                schema[DEFAULT_FACTORY] = True
            if field.required or DEFAULT_FACTORY in schema:
                required.append(field.encode_name)
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _build_tuple_schema(items: list[Schema], min_count: int) -> Schema:
    schema = {"type": "array", "minItems": min_count, "maxItems": len(items)}
    return schema | {"prefixItems": items} if items else schema


def _add_constraints(schema: Schema, info: types.Type) -> Schema:
    keywords = dict(_KEYWORDS_BY_CONSTRAINT)
    if (suffix := _LENGTH_SUFFIXES.get(schema.get("type", ""))) and "contentEncoding" not in schema:
        keywords |= {"min_length": f"min{suffix}", "max_length": f"max{suffix}"}
    limits = {keyword: getattr(info, name, None) for name, keyword in keywords.items()}
    return schema | {keyword: limit for keyword, limit in limits.items() if limit is not None}
