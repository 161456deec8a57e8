"""Generates the `inputSchema` of a Pydantic class. This module is imported only for such a class."""

from functools import partial
from typing import Any, override

from pydantic import AliasChoices, AliasPath, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from towpath._util.values import copy_value, to_json_value
from towpath.inputs.schema import ALIASES, DEFAULT_FACTORY, EMPTY_DEFAULTS, INTEGER_KEY_PATTERN, SET, Schema

_DECIMAL_BOUNDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}


class _InputSchemaGenerator(GenerateJsonSchema):
    """Keeps what Pydantic's schema omits: that a field is a decimal, needs a time zone, or has a default factory."""

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(**options)
        self._model = model

    @override
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    @override
    def decimal_schema(self, schema: Any) -> Schema:
        result: Schema = {"type": "string", "format": "decimal"}
        for name, keyword in _DECIMAL_BOUNDS.items():
            if (bound := schema.get(name)) is not None:
                result[keyword] = int(bound) if bound == int(bound) else float(bound)
        digits = {"x-maxDigits": schema.get("max_digits"), "x-decimalPlaces": schema.get("decimal_places")}
        return result | {keyword: count for keyword, count in digits.items() if count is not None}

    @override
    def datetime_schema(self, schema: Any) -> Schema:
        constraint = schema.get("tz_constraint")
        return super().datetime_schema(schema) | ({} if constraint is None else {"x-timeZone": constraint != "naive"})

    @override
    def set_schema(self, schema: Any) -> Schema:
        return self.list_schema(schema) | {SET: True}

    @override
    def frozenset_schema(self, schema: Any) -> Schema:
        return self.set_schema(schema)

    @override
    def bytes_schema(self, schema: Any) -> Schema:
        """Pydantic's length limits would apply to the Base64 text."""
        return {"type": "string", "contentEncoding": "base64"}

    @override
    def url_schema(self, schema: Any) -> Schema:
        """Pydantic accepts characters outside ASCII, and encodes them."""
        return super().url_schema(schema) | {"format": "iri"}

    @override
    def dict_schema(self, schema: Any) -> Schema:
        """A key is stored as text, whatever its type."""
        result = super().dict_schema(schema)
        keys = self.resolve_ref_schema(self.generate_inner(schema.get("keys_schema", {"type": "any"})))
        if "enum" in keys:
            result["propertyNames"] = {"enum": [str(key) for key in keys["enum"]]}
        elif keys.get("type") == "integer":
            result["propertyNames"] = {"pattern": INTEGER_KEY_PATTERN}
        return result

    @override
    def default_schema(self, schema: Any) -> Schema:
        result = self.generate_inner(schema["schema"])
        if (factory := schema.get("default_factory")) is not None:
            return result | (
                {"default": EMPTY_DEFAULTS[factory]} if factory in EMPTY_DEFAULTS else {DEFAULT_FACTORY: True}
            )
        default = copy_value(to_json_value(schema.get("default"), "a default", annotation=self._model))
        # Pydantic does not validate a default, so `name: str = None` is common.
        if default is None and {"type": "null"} not in result.get("anyOf", [result]):
            result = {"anyOf": [result, {"type": "null"}]}
        return result | {"default": default}

    @override
    def model_schema(self, schema: Any) -> Schema:
        return _complete_object(super().model_schema(schema), schema["cls"])

    @override
    def dataclass_schema(self, schema: Any) -> Schema:
        return _complete_object(super().dataclass_schema(schema), schema["cls"])

    @override
    def typed_dict_schema(self, schema: Any) -> Schema:
        return _complete_object(super().typed_dict_schema(schema), schema.get("cls"))

    @override
    def tagged_union_schema(self, schema: Any) -> Schema:
        """The tags can have defaults, so several members may accept one value."""
        result = super().tagged_union_schema(schema)
        return {"anyOf": result["oneOf"]} if "oneOf" in result else result


def build_pydantic_schema(cls: Any, name_prefix: str) -> Schema:
    """Return the schema of `cls`, with `name_prefix` before each name in `$defs`. Raises `TypeError` if it has none."""
    generator: Any = partial(_InputSchemaGenerator, cls)
    try:
        schema = TypeAdapter(cls).json_schema(
            ref_template=f"#/$defs/{name_prefix}{{model}}", schema_generator=generator
        )
    except PydanticUserError as error:
        raise TypeError(error.message) from None
    return schema | {"$defs": {name_prefix + name: item for name, item in schema.get("$defs", {}).items()}}


def _add_aliases(schema: Schema, name: str, alias: str | AliasPath | AliasChoices, config: Any) -> None:
    """Declare each key under which the model looks for the field `name`. Pydantic's schema has only the first."""
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    paths = [[choice] if isinstance(choice, str) else choice.path for choice in choices]
    keys = [path[0] for path in paths if len(path) == 1]
    if config.get("validate_by_name") or config.get("populate_by_name"):
        keys.append(name)
    properties = schema["properties"]
    if not keys and name in properties:  # The field is a member of another variable, which only the model can check.
        del properties[name]
        properties.setdefault(paths[0][0], {})
        schema["required"] = [paths[0][0] if key == name else key for key in schema.get("required", ())]
    elif len(keys) > 1 and keys[0] in properties and (aliases := [key for key in keys if key != keys[0]]):
        properties[keys[0]] = properties[keys[0]] | {ALIASES: aliases}


def _complete_object(schema: Schema, cls: Any) -> Schema:
    """Add the aliases of `cls`, require the fields that have a default factory, and reject unknown fields."""
    if "properties" in schema:
        config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
        for name, field in getattr(cls, "__pydantic_fields__", {}).items():
            if field.validation_alias and config.get("validate_by_alias", True):
                _add_aliases(schema, name, field.validation_alias, config)
        required = schema.get("required", ())
        fields = schema["properties"].items()
        schema["required"] = [name for name, field in fields if name in required or DEFAULT_FACTORY in field]
        if config.get("extra") is None:
            schema.setdefault("additionalProperties", False)
    return schema
