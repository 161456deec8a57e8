"""Checks and compiles an `inputSchema`, and bounds the work of validating a value against it."""

import json
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

lazy import jsonschema_rs

from towpath._util.json_documents import InvalidDocument, format_json_value
from towpath._util.typed_text import DecimalText
from towpath.inputs.errors import ValuePath, format_path
from towpath.inputs.formats import CONSTRAINT_KEYWORDS, TYPED_FORMATS, VALUE_KEYWORDS
from towpath.model.conversion import find_nearest_name

type Schema = dict[str, Any]
type _Evaluations = frozenset[tuple[int, int]]
"""The `id` of each subschema that applies to a value, and how often it is evaluated."""

ALIASES = "x-aliases"
"""Lists the other names under which a start can give a property."""

SET = "x-set"
"""Marks an array that a start can give as a set. Unlike `uniqueItems`, it allows duplicates, as Python does."""

DEFAULT_FACTORY = "x-defaultFactory"
"""Marks a required property that a process with the Python model can fill in."""

EMPTY_DEFAULTS: dict[Any, Any] = {list: [], tuple: [], set: [], frozenset: [], dict: {}}
"""The default factories whose result a schema can state."""

INTEGER_KEY_PATTERN = "^-?[0-9]+$"

_JSON_TYPES: dict[type, tuple[str, ...]] = {
    dict: ("object",),
    list: ("array",),
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("integer", "number"),
    type(None): ("null",),
    DecimalText: ("string", "integer", "number"),
}
_BASE_URI = "urn:towpath:input"
_MAX_EXPANDED_SCHEMAS = 10_000
_MAX_CACHED_MEMBERS = 4096
_BASE_EVALUATIONS = 100_000
_EVALUATIONS_PER_VALUE = 100
_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SINGLE_KEYWORDS = (
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "items", "unevaluatedItems", "contains"),
    *("additionalItems", "contentSchema", "not", "if", "then", "else"),
)
_IN_PLACE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")
"""Their subschemas apply to the same value as the schema that has them."""
_ASSERTION_KEYWORDS = (
    *("type", "enum", "const", "required", "format", "pattern", "default", "minimum", "maximum", "multipleOf"),
    *("exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
    *("minProperties", "maxProperties", "minContains", "maxContains", "dependentRequired"),
)
_ANNOTATION_KEYWORDS = (
    *("title", "description", "examples", "example", "deprecated", "readOnly", "writeOnly", "contentEncoding"),
    "contentMediaType",
)
_KEYWORDS = (*_MAP_KEYWORDS, *_LIST_KEYWORDS, *_SINGLE_KEYWORDS, *_ASSERTION_KEYWORDS, *_ANNOTATION_KEYWORDS, "$ref")


class CompiledSchema:
    """A private copy of a schema, with its references resolved.

    With `has_model`, a property that has a default factory is optional.

    Raises:
        InvalidDocument: The schema is invalid, or uses an unsupported feature.
    """

    def __init__(self, schema: Schema, has_model: bool = False) -> None:
        self.root: Schema = json.loads(json.dumps(schema))
        self.subschemas = dict(_walk_schema(self.root, ()))
        self._paths_by_id = {id(subschema): path for path, subschema in self.subschemas.items()}
        self._schemas_by_pointer = {_format_pointer(path): subschema for path, subschema in self.subschemas.items()}
        self._expansions: dict[int, Counter[int]] = {}
        self._validators: dict[int, jsonschema_rs.Validator] = {}
        self._conjunctions: dict[tuple[int, ...], Conjunction] = {}
        self._count_member_evaluations = lru_cache(_MAX_CACHED_MEMBERS)(self._compute_member_evaluations)
        self._check_metaschema()
        self._max_prefix_length = max(len(item.get("prefixItems", ())) for item in self.subschemas.values())
        for path, subschema in self.subschemas.items():
            self._check_keywords(subschema, path)
            if has_model and "required" in subschema:
                fields = subschema.get("properties", {})
                subschema["required"] = [name for name in subschema["required"] if not _has_factory(fields.get(name))]
        for subschema in self.subschemas.values():
            self._expand(subschema, ())
        if any(item.get("type", "object") not in ("object", ["object"]) for item in self.list_conjuncts([self.root])):
            raise InvalidDocument('must have "type": "object", because it describes the variables', "inputSchema")
        try:
            self._validators[id(self.root)] = _create_validator(self.root)
        except jsonschema_rs.ValidationError as error:
            raise build_schema_error(error.message, ()) from None

    def get_validator(self, subschema: Schema) -> jsonschema_rs.Validator:
        if id(subschema) not in self._validators:
            reference = _BASE_URI + "#" + quote(_format_pointer(self._paths_by_id[id(subschema)]))
            registry = jsonschema_rs.Registry([(_BASE_URI, self.root)])
            self._validators[id(subschema)] = _create_validator({"$ref": reference}, registry)
        return self._validators[id(subschema)]

    def get_conjunction(self, schemas: list[Any]) -> Conjunction:
        key = tuple(map(id, schemas))
        if key not in self._conjunctions:
            if len(self._conjunctions) >= _MAX_CACHED_MEMBERS:
                self._conjunctions.clear()
            self._conjunctions[key] = Conjunction(self, self.list_conjuncts(schemas))
        return self._conjunctions[key]

    def list_conjuncts(self, schemas: list[Any]) -> list[Schema]:
        """Return `schemas` and all that they include through `$ref` and `allOf`, without boolean schemas."""
        conjuncts, pending = dict[int, Schema](), list(schemas)
        for schema in pending:
            if isinstance(schema, dict) and id(schema) not in conjuncts:
                conjuncts[id(schema)] = schema
                pending += [self._resolve_reference(schema), *schema.get("allOf", ())]
        return list(conjuncts.values())

    def list_member_schemas(self, schemas: list[Schema], key: str | int) -> list[Any]:
        """Return the subschemas of `schemas` that describe the property or item `key`."""
        members = []
        for schema in schemas:
            if isinstance(key, int):
                prefix = schema.get("prefixItems", ())
                members.append(prefix[key] if key < len(prefix) else schema.get("items"))
                continue
            patterns = schema.get("patternProperties", {})
            matches = [item for pattern, item in patterns.items() if self._match_pattern(pattern, key)]
            if key in schema.get("properties", ()):
                matches.append(schema["properties"][key])
            members += matches or [schema.get("additionalProperties")]
        return members

    def is_too_complex(self, value: Any, subschema: Schema) -> bool:
        """Return whether validating `value` could take more than linear time, as it does in nested recursive unions."""
        counts = self._expansions[id(subschema)]
        remaining = _BASE_EVALUATIONS + _EVALUATIONS_PER_VALUE - counts.total()
        pending = [(value, frozenset(counts.items()))] if isinstance(value, dict | list) else []
        while pending:
            container, evaluations = pending.pop()
            for key, item in container.items() if isinstance(container, dict) else enumerate(container):
                member_key = key if isinstance(key, str) else min(key, self._max_prefix_length)
                item_evaluations, count = self._count_member_evaluations(evaluations, member_key)
                if count:
                    remaining += _EVALUATIONS_PER_VALUE - count
                    if remaining < 0:
                        return True
                    if isinstance(item, (dict, list)):
                        pending.append((item, item_evaluations))
        return False

    def _compute_member_evaluations(self, evaluations: _Evaluations, key: str | int) -> tuple[_Evaluations, int]:
        """Return the evaluations of the member `key` of a value that has `evaluations`, and their total."""
        keywords = ("contains", "unevaluatedItems") if isinstance(key, int) else ("unevaluatedProperties",)
        counts = Counter[int]()
        for schema_id, count in evaluations:
            schema = self.subschemas[self._paths_by_id[schema_id]]
            for member in filter(None, [*self.list_member_schemas([schema], key), *map(schema.get, keywords)]):
                for member_id, member_count in self._expansions.get(id(member), {}).items():
                    counts[member_id] += count * member_count
        return frozenset(counts.items()), counts.total()

    def _match_pattern(self, pattern: str, text: str) -> bool:
        if id(pattern) not in self._validators:
            self._validators[id(pattern)] = _create_validator({"pattern": pattern})
        return self._validators[id(pattern)].is_valid(text)

    def _resolve_reference(self, schema: Schema) -> Schema | None:
        return self._schemas_by_pointer.get(unquote(schema["$ref"][1:])) if "$ref" in schema else None

    def _check_metaschema(self) -> None:
        dialect = self.root.pop("$schema", "https://json-schema.org/")
        if not (isinstance(dialect, str) and dialect.partition("://")[2].startswith("json-schema.org/")):
            raise build_schema_error("only JSON Schema 2020-12 is supported", ("$schema",))
        self.root.pop("$id", None)
        try:
            jsonschema_rs.meta.validate(self.root)
        except jsonschema_rs.ValidationError as error:
            cause = error.message
            if error.instance_path[-1:] == ["type"]:
                cause = f"expected object, array, string, number, integer, boolean or null, got {error.instance!r}"
            raise build_schema_error(cause, tuple(error.instance_path)) from None
        except ValueError as error:
            raise build_schema_error(str(error), ()) from None

    def _check_keywords(self, schema: Schema, path: ValuePath) -> None:
        for keyword, argument in schema.items():
            if keyword in ("$id", "$schema", "$dynamicRef", "$recursiveRef"):
                raise build_schema_error('is not supported here; use "$defs" and "$ref"', (*path, keyword))
            if keyword in VALUE_KEYWORDS and not isinstance(argument, int):
                raise build_schema_error(f"expected {VALUE_KEYWORDS[keyword]}", (*path, keyword))
            if keyword == ALIASES and not (isinstance(argument, list) and all(type(name) is str for name in argument)):
                raise build_schema_error("expected a list of names", (*path, keyword))
            # JSON Schema ignores an unknown keyword, so a misspelt one would disable its check.
            is_unknown = keyword not in _KEYWORDS and not keyword.startswith(("x-", "$"))
            if is_unknown and (nearest := find_nearest_name(keyword, _KEYWORDS)):
                raise build_schema_error(f'unknown keyword; did you mean "{nearest}"?', (*path, keyword))
        if "$ref" in schema and not (schema["$ref"].startswith("#") and self._resolve_reference(schema) is not None):
            cause = 'is not a pointer to a schema object in inputSchema, such as "#/$defs/Item"; nothing is fetched'
            raise build_schema_error(f"{format_json_value(schema['$ref'])} {cause}", (*path, "$ref"))
        for pattern in filter(None, [schema.get("pattern"), *schema.get("patternProperties", ())]):
            try:
                self._match_pattern(pattern, "")
            except jsonschema_rs.ValidationError:
                cause = "is malformed, too large, or uses look-around or a backreference, which can hang a process"
                raise build_schema_error(f"the pattern {format_json_value(pattern)} {cause}", path) from None
        if schema.get("format") == "decimal":
            _normalize_decimal_schema(schema)

    def _expand(self, schema: Schema, ancestor_ids: tuple[int, ...]) -> Counter[int]:
        """Count how often each subschema is evaluated on a value when `schema` is."""
        if id(schema) in self._expansions:
            return self._expansions[id(schema)]
        path = self._paths_by_id[id(schema)]
        if id(schema) in ancestor_ids:
            raise build_schema_error("refers to itself without descending into a property or an item", path)
        if len(ancestor_ids) > 100:
            raise build_schema_error("is behind a chain of more than 100 references", path)
        counts = Counter([id(schema)])
        children = [child for keys, child in _list_children(schema) if keys[0] in _IN_PLACE_KEYWORDS]
        for child in filter(None, [self._resolve_reference(schema), *children]):
            counts.update(self._expand(child, (*ancestor_ids, id(schema))))
        if "unevaluatedProperties" in schema or "unevaluatedItems" in schema:
            counts += counts  # These keywords evaluate their siblings again.
        if counts.total() > _MAX_EXPANDED_SCHEMAS:
            raise build_schema_error(f"expands to more than {_MAX_EXPANDED_SCHEMAS:,} subschemas", path)
        self._expansions[id(schema)] = counts
        return counts


class Conjunction:
    """The subschemas that all apply to one value, with what its conversion needs, computed once for all values."""

    def __init__(self, schema: CompiledSchema, conjuncts: list[Schema]) -> None:
        self._schema, self.conjuncts = schema, conjuncts
        self.format_name = next((item["format"] for item in conjuncts if item.get("format") in TYPED_FORMATS), None)
        self.types = {name for item in conjuncts for name in list_types(item) or ()}
        self.constrained = [item for item in conjuncts if not CONSTRAINT_KEYWORDS.isdisjoint(item)]
        self.unions = [item[keyword] for item in conjuncts for keyword in ("anyOf", "oneOf") if keyword in item]
        self.conditionals = [item for item in conjuncts if isinstance(item.get("if"), dict)]
        self.accepted_types = {
            kind for kind, names in _JSON_TYPES.items() if all(_accepts_type(item, names) for item in conjuncts)
        }
        """The Python types of the values that `type` allows."""
        fields = [field for item in conjuncts for field in item.get("properties", {}).items()]
        self.property_names = {name for name, _ in fields}
        self.defaults: dict[str, Any] = {}
        self.names_by_alias: dict[str, str] = {}
        for name, field in fields:
            for item in schema.list_conjuncts([field]):
                if "default" in item:
                    self.defaults.setdefault(name, item["default"])
                self.names_by_alias |= {key: name for key in item.get(ALIASES, ()) if key not in self.property_names}
        self._has_patterns = any("patternProperties" in item for item in conjuncts)
        self._prefix_length = max((len(item.get("prefixItems", ())) for item in conjuncts), default=0)
        self._members: dict[str | int | None, Conjunction] = {}

    def get_member(self, key: str | int) -> Conjunction:
        """Return the conjunction of the property or item `key`."""
        cache_key: str | int | None = key
        if isinstance(key, int):
            cache_key = min(key, self._prefix_length)
        elif key not in self.property_names:
            cache_key = None
        if cache_key not in self._members or (cache_key is None and self._has_patterns):
            member = self._schema.get_conjunction(self._schema.list_member_schemas(self.conjuncts, key))
            self._members[cache_key] = member
            return member
        return self._members[cache_key]

    def resolve_aliases(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return `fields`, with the first alias of each absent property renamed to that property."""
        for alias, name in self.names_by_alias.items():
            if alias in fields and name not in fields:
                fields = {name if key == alias else key: item for key, item in fields.items()}
        return fields


def _accepts_type(schema: Schema, type_names: tuple[str, ...]) -> bool:
    types = list_types(schema)
    is_decimal_number = schema.get("format") == "decimal" and "number" in type_names
    return types is None or is_decimal_number or any(name in types for name in type_names)


def build_schema_error(cause: str, path: ValuePath) -> InvalidDocument:
    return InvalidDocument(cause.partition("\n")[0][:500], format_path(path, "inputSchema"))


def list_types(schema: Schema) -> list[str] | None:
    types: str | list[str] | None = schema.get("type")
    return [types] if isinstance(types, str) else types


def _has_factory(schema: object) -> bool:
    return isinstance(schema, dict) and DEFAULT_FACTORY in schema


def _normalize_decimal_schema(schema: Schema) -> None:
    """A decimal is validated as text, whether its declared type is a string or a number."""
    if types := list_types(schema):
        schema["type"] = ["string", "null"] if "null" in types else "string"
    for keyword in ("enum", "const"):
        if keyword in schema:
            choices = schema[keyword] if keyword == "enum" else [schema[keyword]]
            texts = [str(Decimal(str(item))) if type(item) in (int, float) else item for item in choices]
            schema[keyword] = texts if keyword == "enum" else texts[0]


def _create_validator(schema: Schema, registry: jsonschema_rs.Registry | None = None) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(
        schema,
        # The conversion checks these formats, by the rules of the Python types.
        formats=dict.fromkeys(TYPED_FORMATS, lambda _: True),
        validate_formats=True,
        registry=registry,
        pattern_options=jsonschema_rs.RegexOptions(),  # This engine matches in linear time.
        offline=True,
    )


def _format_pointer(path: ValuePath) -> str:
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in path)


def _list_children(schema: Schema) -> list[tuple[ValuePath, Schema]]:
    children: list[tuple[ValuePath, Any]] = []
    for keyword, argument in schema.items():
        if keyword in _MAP_KEYWORDS and isinstance(argument, dict):
            children += (((keyword, name), child) for name, child in argument.items())
        elif keyword in _LIST_KEYWORDS and isinstance(argument, list):
            children += (((keyword, index), child) for index, child in enumerate(argument))
        elif keyword in _SINGLE_KEYWORDS:
            children.append(((keyword,), argument))
    return [(keys, child) for keys, child in children if isinstance(child, dict)]


def _walk_schema(schema: Schema, path: ValuePath) -> Iterator[tuple[ValuePath, Schema]]:
    yield path, schema
    for keys, child in _list_children(schema):
        yield from _walk_schema(child, (*path, *keys))
