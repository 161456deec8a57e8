"""Gives values their declared types, fills in defaults, and describes what the JSON Schema validator rejects."""

from collections.abc import Iterator
from typing import Any

lazy import jsonschema_rs

from towpath._util.json_documents import InvalidDocument, format_json_value, parse_float
from towpath._util.typed_text import DecimalText, TypedText
from towpath._util.values import copy_value
from towpath.inputs.errors import InputFieldError, ValuePath, build_field_error
from towpath.inputs.formats import find_violated_constraint, parse_typed_value
from towpath.inputs.schema import CompiledSchema, Conjunction, Schema
from towpath.model.conversion import find_nearest_name

MISSING = "is required"

_MAX_DEPTH = 200
_MAX_DEFAULTS = 1_000_000
_MAX_SUGGESTIONS = 50


class TooComplex(Exception):
    """The conversion of a value would exceed its budget."""


class Conversion:
    """One traversal of a value and its schema. It does not modify the value."""

    def __init__(self, schema: CompiledSchema) -> None:
        self._schema = schema
        self.default_count = 0
        self._default_depth = 0
        self.errors: list[InputFieldError] = []

    def convert(self, value: Any, conjunction: Conjunction, path: ValuePath = ()) -> Any:
        if not conjunction.conjuncts:
            return value
        self.default_count += bool(self._default_depth)
        if len(path) > _MAX_DEPTH or self.default_count > _MAX_DEFAULTS:
            raise TooComplex
        kind = type(value)
        if kind is dict:
            value = self._convert_object(value, conjunction, path)
        elif kind is list:
            value = [self.convert(item, conjunction.get_member(i), (*path, i)) for i, item in enumerate(value)]
        elif value is not None and kind is not bool and (conjunction.format_name or kind not in (str, int)):
            value = self._convert_scalar(value, conjunction, path)
        for branches in conjunction.unions:
            value = self._convert_union(value, branches, path)
        for schema in conjunction.conditionals:
            branch = "then" if self._is_valid(value, schema["if"]) else "else"
            value = self.convert(value, self._schema.get_conjunction([schema.get(branch)]), path)
        return value

    def _convert_object(self, fields: dict[str, Any], conjunction: Conjunction, path: ValuePath) -> dict[str, Any]:
        converted = {
            name: self.convert(item, conjunction.get_member(name), (*path, name))
            for name, item in conjunction.resolve_aliases(fields).items()
        }
        for name, default in conjunction.defaults.items():
            if name not in converted:
                self._default_depth += 1
                converted[name] = self.convert(copy_value(default), conjunction.get_member(name), (*path, name))
                self._default_depth -= 1
        return converted

    def _convert_scalar(self, value: str | float, conjunction: Conjunction, path: ValuePath) -> Any:
        format_name, types = conjunction.format_name, conjunction.types
        try:
            if format_name == "decimal" or (format_name and isinstance(value, str)):
                value = parse_typed_value(value if isinstance(value, str) else repr(value), format_name)
            elif isinstance(value, DecimalText) and types & {"integer", "number"}:
                value = int(value.value) if value.lstrip("-").isdecimal() else parse_float(str.__str__(value))
            elif isinstance(value, TypedText) and "string" in types:
                value = str.__str__(value)
        except (ValueError, InvalidDocument) as error:
            self.errors.append(build_field_error(path, str(error)))
            return value
        if conjunction.constrained and isinstance(value, TypedText):
            causes = (find_violated_constraint(value, schema) for schema in conjunction.constrained)
            self.errors += (build_field_error(path, cause) for cause in causes if cause)
        is_integer = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return int(value) if is_integer and "integer" in types and "number" not in types else value

    def _convert_union(self, value: Any, branches: list[Any], path: ValuePath) -> Any:
        """Convert by the first branch that accepts the value. A branch that keeps its type is tried first."""
        kind = str if isinstance(value, str) and not isinstance(value, DecimalText) else type(value)
        conjunctions = [self._schema.get_conjunction([branch]) for branch in branches if isinstance(branch, dict)]
        candidates = [item for item in conjunctions if kind in item.accepted_types]
        if len(candidates) == 1:
            return self.convert(value, candidates[0], path)
        first_failure, error_count = None, len(self.errors)
        for candidate in sorted(candidates, key=lambda item: bool(item.format_name) != isinstance(value, TypedText)):
            converted = self.convert(value, candidate, path)
            errors, self.errors[error_count:] = self.errors[error_count:], []
            if self._is_valid(converted, candidate.conjuncts[0]):
                if not errors:
                    return converted
                first_failure = first_failure or errors
        self.errors += first_failure or ()
        return value

    def _is_valid(self, value: Any, schema: Schema) -> bool:
        return self._schema.get_validator(schema).is_valid(copy_value(value))


def list_errors(schema: CompiledSchema, subschema: Schema, value: Any) -> Iterator[InputFieldError]:
    """Yield what the validator reports for the converted `value`."""
    for index, error in enumerate(schema.get_validator(subschema).iter_errors(copy_value(value))):
        yield from _describe_error(schema, error, value, index < _MAX_SUGGESTIONS)


def _describe_error(
    schema: CompiledSchema, error: jsonschema_rs.ValidationError, root: Any, suggests_names: bool
) -> Iterator[InputFieldError]:
    path, kind, kinds = tuple(error.instance_path), error.kind, jsonschema_rs.ValidationErrorKind
    if isinstance(kind, kinds.Required):
        name, hint = str(kind.property), ""
        if suggests_names:
            unknown_names = _get_member(root, path).keys() - _list_declared_names(schema, error)
            if nearest := find_nearest_name(name, sorted(unknown_names)[:1000]):
                hint = f" (found {format_json_value(nearest)} instead)"
        yield build_field_error((*path, name), MISSING + hint)
    elif isinstance(kind, kinds.AdditionalProperties | kinds.UnevaluatedProperties):
        declared_names = _list_declared_names(schema, error)
        for index, name in enumerate(kind.unexpected):
            nearest = find_nearest_name(name, declared_names) if suggests_names and index < _MAX_SUGGESTIONS else None
            hint = f"; did you mean {format_json_value(nearest)}?" if nearest else ""
            yield build_field_error((*path, name), f"unknown field{hint}")
    elif isinstance(kind, kinds.AnyOf | kinds.OneOfNotValid) and (causes := _select_branch(kind.context, path)):
        for cause in causes:
            yield from _describe_error(schema, cause, root, suggests_names)
    elif isinstance(kind, kinds.AnyOf | kinds.OneOfNotValid | kinds.Type):
        failures = [kind] if isinstance(kind, kinds.Type) else [item.kind for items in kind.context for item in items]
        types = dict.fromkeys(name for item in failures if isinstance(item, kinds.Type) for name in item.types)
        yield build_field_error(path, f"expected {' or '.join(types)}, got {format_json_value(error.instance)}")
    else:
        yield build_field_error(path, error.message)


def _select_branch(
    branches: list[list[jsonschema_rs.ValidationError]], path: ValuePath
) -> list[jsonschema_rs.ValidationError] | None:
    """Return the errors of the branch that was probably intended: it has the value's type, and its tag matches."""
    matches = [
        errors
        for errors in branches
        if not any(error.kind.name == "type" and len(error.instance_path) == len(path) for error in errors)
    ]
    return min(matches, key=lambda errors: (any(e.kind.name == "const" for e in errors), len(errors)), default=None)


def _list_declared_names(schema: CompiledSchema, error: jsonschema_rs.ValidationError) -> list[str]:
    owner = schema.subschemas.get(tuple(error.schema_path[:-1]))
    return [name for item in schema.list_conjuncts([owner]) for name in item.get("properties", ())]


def _get_member(value: Any, path: ValuePath) -> Any:
    for key in path:
        value = value[str(key) if isinstance(value, dict) else key]
    return value
