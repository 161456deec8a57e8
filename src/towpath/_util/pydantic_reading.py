"""Validates a JSON value against an annotation that needs Pydantic.

Pydantic's JSON mode would lose time zones, read bytes as UTF-8 and reject structs, and its strict Python mode would
reject the JSON form of a date or a set. So the annotation's schema is rewritten to accept the stored form of each type.
"""

import inspect
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from enum import Enum
from functools import cached_property, partial
from typing import Any, NamedTuple, get_args

import msgspec
lazy import pydantic
lazy import pydantic_core

from towpath._util.msgspec_reading import read_with_msgspec
from towpath._util.pydantic_schemas import (
    Schema,
    has_custom_serializer,
    iterate_fields,
    list_alias_paths,
    list_children,
    map_children,
)
from towpath._util.pydantic_writing import get_record_writer, is_secret_class
from towpath._util.stored_json import TypedCopies
from towpath._util.type_inspection import (
    cache_by_annotation,
    get_class,
    is_pydantic_record,
    needs_pydantic,
    walk_annotation,
)
from towpath._util.typed_text import restore_typed_text

_TYPE_NAMES = {"decimal": "decimal", "date": "date", "datetime": "datetime", "time": "time", "timedelta": "duration"}
"""The `TypedText.type_name` of each schema type."""
_NON_JSON_TYPES = frozenset(
    {*_TYPE_NAMES, "uuid", "bytes", "enum", "set", "frozenset", "tuple", "deque", "complex", "fraction"}
    | {"model", "dataclass", "named-tuple", "ordered-dict", "counter", "frozendict"}
)
"""The schema types whose strict Python mode accepts no JSON value."""
_MAX_REPORTED_ERRORS = 5

_current_copies: ContextVar[TypedCopies] = ContextVar("current_copies")


def read_with_pydantic(plain: Any, annotation: Any, copies: TypedCopies) -> Any:
    """Return `plain` as `annotation`. Raise `ValueError` with the invalid fields, and without their values."""
    with _current_copies.set(copies):
        try:
            return get_validator(annotation).validate_python(plain)
        except pydantic.ValidationError as error:
            raise ValueError(_describe_errors(error, annotation)) from None


@cache_by_annotation
def get_validator(annotation: Any) -> pydantic_core.SchemaValidator:
    return _compile_schema(_build_schema(annotation))


def _compile_schema(schema: Schema) -> pydantic_core.SchemaValidator:
    # A prebuilt validator is the class's own, which would ignore the rewritten schema. No public option disables it.
    return pydantic_core.SchemaValidator(schema, _use_prebuilt=False)


def check_schema(annotation: Any) -> None:
    """Raise `TypeError` if `annotation` requires an arbitrary Python object that no custom validator creates."""
    root = _build_schema(annotation)
    definitions, stack = {schema["ref"]: schema for schema in root.get("definitions", ())}, [root]
    while stack:
        match (schema := stack.pop())["type"]:
            case "is-instance" | "is-subclass" | "callable" if not isinstance("", schema.get("cls", ())):
                raise TypeError(f"a JSON value cannot be converted to {schema.get('cls', Callable).__name__}")
            case "definition-ref" if schema["schema_ref"] in definitions:
                stack.append(definitions.pop(schema["schema_ref"]))
            case "definitions":
                stack.append(schema["schema"])
            case "default" | "function-before" | "function-wrap" | "lax-or-strict" | "chain":
                pass
            case _:
                stack += list_children(schema)


def _build_schema(annotation: Any) -> Schema:
    """Raise `NameError` if a name in `annotation` is not defined yet, and `TypeError` if it is unsupported."""
    _reject_msgspec_constraints(annotation)
    try:
        # Pydantic accepts a `config` only for a type that cannot have its own.
        adapter: Any = pydantic.TypeAdapter(list[annotation], config={"arbitrary_types_allowed": True})
        adapter.rebuild()
        schema = dict(adapter.core_schema)
        if schema["type"] == "definitions":
            schema["schema"] = schema["schema"].get("items_schema", {"type": "any"})
        else:
            schema = schema.get("items_schema", {"type": "any"})
        return _SchemaRewriter(annotation).rewrite(schema, _Scope())
    except pydantic.PydanticUndefinedAnnotation as error:
        raise NameError(error.message) from None
    except (pydantic.PydanticUserError, pydantic_core.SchemaError) as error:
        raise TypeError(str(error).partition("\n")[0]) from None


def _reject_msgspec_constraints(annotation: Any) -> None:
    """Pydantic would silently ignore them."""
    for part in walk_annotation(annotation, lambda cls: issubclass(cls, msgspec.Struct) or is_pydantic_record(cls)):
        if any(isinstance(item, msgspec.Meta) for item in getattr(part, "__metadata__", ())):
            raise TypeError("msgspec.Meta can be combined with Pydantic types only in a struct; use pydantic.Field")


class _Scope(NamedTuple):
    """What the enclosing schemas say about the stored form of a value."""

    is_key: bool = False
    """It is a mapping's key, which is stored as text."""
    is_encoded: bool = False
    """A custom serializer has written it, so bytes are not Base64."""
    has_aliases: bool = False
    """Its class is a Pydantic class. The fields of other classes are stored under their names."""
    is_strict: bool = False


class _SchemaRewriter:
    def __init__(self, annotation: Any) -> None:
        # Pydantic's schema of a generic struct has only the class, without the type arguments.
        self._generic_types = {get_class(part): part for part in walk_annotation(annotation) if get_args(part)}
        self._definitions: list[Schema] = []

    def rewrite(self, schema: Schema, scope: _Scope) -> Schema:
        """Return a copy of `schema` that accepts the stored form of its values."""
        kind, keys_schema = schema["type"], schema.get("keys_schema")
        if kind == "json-or-python":
            return self.rewrite(schema["json_schema"] | ({"ref": schema["ref"]} if "ref" in schema else {}), scope)
        if kind in ("model", "dataclass", "typed-dict"):
            is_strict = schema.get("config", {}).get("strict", False)
            scope = _Scope(has_aliases=is_pydantic_record(schema.get("cls", dict)), is_strict=is_strict)
        elif has_custom_serializer(schema):
            scope = scope._replace(is_encoded=schema.get("serialization", {}).get("type") == "function-plain")
        decodes_bytes = not scope.is_encoded and _is_bytes_schema(schema)
        if kind == "union" and not scope.is_encoded:
            _reject_text_or_bytes(schema)
        scope = scope._replace(is_encoded=scope.is_encoded or decodes_bytes)
        key_scope = scope._replace(is_key=True)
        schema = map_children(schema, lambda child: self.rewrite(child, key_scope if child is keys_schema else scope))
        if kind == "definitions":
            self._definitions += schema["definitions"]
        convert = _decode_base64 if decodes_bytes else self._select_converter(schema, scope)
        if kind in _NON_JSON_TYPES or (scope.is_key and kind in ("int", "float", "bool")):
            schema["strict"] = False
        for name, field in () if scope.has_aliases else iterate_fields(schema):
            if paths := list_alias_paths(field):
                field["validation_alias"] = [*paths, [name]]
        if kind == "default" and schema.get("default", ...) is None and not _handles_none(schema["schema"]):
            # Pydantic does not validate a default, so a model with `name: str = None` is stored with a null.
            schema["schema"] = {"type": "nullable", "schema": schema["schema"]}
        if kind == "tagged-union":
            schema["choices"] |= {tag.value: item for tag, item in schema["choices"].items() if isinstance(tag, Enum)}
        if convert is None:
            return schema
        reference = schema.pop("ref", None)
        return dict(pydantic_core.core_schema.no_info_before_validator_function(convert, schema, ref=reference))

    def _select_converter(self, schema: Schema, scope: _Scope) -> Callable[[Any], Any] | None:
        match kind := schema["type"]:
            case "model" if schema.get("custom_init"):
                schema["custom_init"] = False
                return _ModelInitializer(schema, self._definitions).create_instance
            case "is-instance" if issubclass(schema["cls"], msgspec.Struct):
                return partial(_read_struct, self._generic_types.get(schema["cls"], schema["cls"]))
            case "literal":
                stored = [(item.value if isinstance(item, Enum) else item, item) for item in schema["expected"]]
                return partial(_find_member, [(str(key) if scope.is_key else key, item) for key, item in stored])
            case "enum" if scope.is_key:
                return partial(_find_member, [(str(member.value), member) for member in schema["members"]])
            case "date" | "datetime" | "time" | "timedelta" if schema.get("strict", scope.is_strict):
                return partial(_restore_strict_value, kind)
            case "union" | "decimal" | "date" | "datetime" | "time" | "timedelta":
                type_names = set(_iterate_type_names(schema))
                return partial(_restore_typed_value, type_names) if type_names else None
        return None


class _ModelInitializer:
    """Calls a model's custom `__init__`, in which Pydantic would use the class's own validator on the stored form."""

    def __init__(self, schema: Schema, definitions: list[Schema]) -> None:
        self._schema, self._definitions = schema, definitions

    def create_instance(self, value: Any) -> Any:
        """Return `value` itself if `__init__` cannot take it, so that the schema validates it directly."""
        cls, is_root_model = self._schema["cls"], self._schema.get("root_model")
        if isinstance(value, cls) or not (is_root_model or (isinstance(value, dict) and self._accepts_fields)):
            return value
        instance = cls.__new__(cls)
        # `BaseModel.__init__` reads this attribute, and validation then replaces the instance's `__dict__`.
        vars(instance)["__pydantic_validator__"] = self._validator
        if is_root_model:
            instance.__init__(value)
        else:
            instance.__init__(**value)
        return instance

    @cached_property
    def _accepts_fields(self) -> bool:
        cls = self._schema["cls"]
        try:
            inspect.signature(cls.__init__).bind(
                cls, **{str(path[0]): None for path in get_record_writer(cls).paths.values()}
            )
        except TypeError:
            return False
        return True

    @cached_property
    def _validator(self) -> pydantic_core.SchemaValidator:
        return _compile_schema({"type": "definitions", "schema": self._schema, "definitions": self._definitions})


def _is_bytes_schema(schema: Schema) -> bool:
    """Custom validators are included, because they would take Base64 text for the content."""
    if schema["type"] in ("function-before", "function-wrap", "function-after", "nullable"):
        return not has_custom_serializer(schema["schema"]) and _is_bytes_schema(schema["schema"])
    return bool(schema["type"] == "bytes")


def _reject_text_or_bytes(union: Schema) -> None:
    choices = list_children(union)
    if any(map(_is_bytes_schema, choices)) and any(choice["type"] == "str" for choice in choices):
        raise TypeError("a union of str and bytes is ambiguous, because bytes are stored as Base64 text")


def _handles_none(schema: Schema) -> bool:
    """Return whether `schema` accepts None, in which case its custom validators must receive it."""
    if schema["type"].startswith("function-"):
        return "schema" not in schema or _handles_none(schema["schema"])
    return schema["type"] in ("nullable", "any", "none")


def _iterate_type_names(schema: Schema | tuple[Schema, str]) -> Iterator[str]:
    schema = schema[0] if isinstance(schema, tuple) else schema
    if schema["type"] in _TYPE_NAMES:
        yield _TYPE_NAMES[schema["type"]]
    elif schema["type"] == "union":
        for choice in schema["choices"]:
            yield from _iterate_type_names(choice)
    elif schema["type"] == "function-before":
        yield from _iterate_type_names(schema["schema"])


def _restore_typed_value(type_names: set[str], value: Any) -> Any:
    if (copied := _current_copies.get().get(id(value))) is None:
        return value
    text = restore_typed_text(*copied)
    return text.value if text.type_name in type_names else value


def _restore_strict_value(kind: str, value: Any) -> Any:
    """The rewritten schema is lax so that it accepts text, but strict mode accepts no number as a time."""
    if isinstance(value, int | float):
        raise ValueError(f"Input should be a valid {kind}")
    return _restore_typed_value({_TYPE_NAMES[kind]}, value)


def _find_member(members: list[tuple[Any, Any]], value: Any) -> Any:
    return next((member for stored, member in members if type(stored) is type(value) and stored == value), value)


def _decode_base64(value: Any) -> Any:
    try:
        return b64decode(value, validate=True) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("bytes must be Base64 text") from None


def _read_struct(annotation: Any, value: Any) -> Any:
    """Pydantic validates the fields that need it, and msgspec checks the rest."""
    cls: Any = get_class(annotation)
    if isinstance(value, cls):
        return value
    shape_type, fields = _get_struct_shape(annotation)
    shape, arguments = msgspec.convert(value, shape_type), {}
    for field in fields:
        if (item := getattr(shape, field.name)) is not msgspec.UNSET:
            try:
                read = read_with_pydantic if needs_pydantic(field.type) else read_with_msgspec
                arguments[field.name] = read(item, field.type, _current_copies.get())
            except ValueError as error:
                raise ValueError(f"{field.encode_name}: {error}") from None
    return cls(**arguments)


@cache_by_annotation
def _get_struct_shape(annotation: Any) -> tuple[type[msgspec.Struct], tuple[msgspec.structs.FieldInfo, ...]]:
    """Return a struct type with the same encoded layout and untyped fields, and the original fields."""
    cls: Any = get_class(annotation)
    config, fields = cls.__struct_config__, msgspec.structs.fields(annotation)
    shape_type = msgspec.defstruct(
        cls.__name__,
        [(field.name, Any) if field.required else (field.name, Any, msgspec.UNSET) for field in fields],
        rename={field.name: field.encode_name for field in fields},
        kw_only=True,
        tag=config.tag,
        tag_field=config.tag_field,
        array_like=config.array_like,
        forbid_unknown_fields=config.forbid_unknown_fields,
    )
    return shape_type, fields


def _describe_errors(error: pydantic.ValidationError, annotation: Any) -> str:
    has_secrets = any(isinstance(part, type) and is_secret_class(part) for part in walk_annotation(annotation))
    descriptions = []
    for details in error.errors(include_url=False)[:_MAX_REPORTED_ERRORS]:
        message = details["msg"].removeprefix("Value error, ")
        if has_secrets and details["type"] in ("value_error", "assertion_error"):
            # The message of a custom validator can quote its input.
            for text in sorted(_iterate_strings(details["input"]), key=len, reverse=True):
                message = message.replace(text, "***")
        # The label of a union's member, such as `function-before[...]`, is not a part of the path.
        path = ".".join(str(part) for part in details["loc"] if not str(part).startswith("function-"))
        descriptions.append(f"{path}: {message}" if path else message)
    omitted_count = error.error_count() - len(descriptions)
    return "; ".join(descriptions) + (f"; and {omitted_count} more" if omitted_count else "")


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
    elif isinstance(value, str) and value:
        yield value
