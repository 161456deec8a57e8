"""Resolves the literals of a request or a command line, whose meaning depends on the declared type of their field."""

import re
from decimal import Decimal
from typing import Any

from towpath._util.json_documents import InvalidDocument, NumberLiteral, format_json_value, parse_float
from towpath._util.values import MAX_INTEGER_DIGITS
from towpath.inputs.errors import ValuePath, format_path
from towpath.inputs.schema import CompiledSchema, Schema, list_types

_INTEGER = re.compile(rf"[+-]?[0-9]{{1,{MAX_INTEGER_DIGITS}}}")
_FRACTION = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]{1,2})?")


class TextLiteral:
    """The right side of `name=value`. `value` is what it denotes if the field has no declared type."""

    def __init__(self, text: str, value: Any) -> None:
        self.text, self.value = text, value


def has_literals(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_literals, value.values() if isinstance(value, dict) else value))
    return isinstance(value, NumberLiteral | TextLiteral)


def resolve_literals(variables: dict[str, Any], schema: CompiledSchema | None) -> dict[str, Any]:
    """Replace each literal by a Python value. Raises `InvalidDocument` if a number that is no decimal loses digits."""

    def resolve(value: Any, schemas: list[Any], path: ValuePath) -> Any:
        if not isinstance(value, dict | list | NumberLiteral | TextLiteral):
            return value
        options = _list_options(schema, schemas) if schema else []
        if isinstance(value, TextLiteral):
            return resolve(_resolve_text(value, options), schemas, path)
        if isinstance(value, NumberLiteral):
            try:
                return Decimal(value.text) if _has_decimal(options) else parse_float(value.text)
            except ArithmeticError:
                raise InvalidDocument(f"{format_json_value(value.text)} is out of range", format_path(path)) from None
            except InvalidDocument as error:
                raise InvalidDocument(str(error), format_path(path)) from None
        names: dict[Any, str] = schema.get_conjunction(options).names_by_alias if schema else {}
        members = {
            key: resolve(item, schema.list_member_schemas(options, names.get(key, key)) if schema else [], (*path, key))
            for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
        }
        return members if isinstance(value, dict) else list(members.values())

    resolved: dict[str, Any] = resolve(variables, [schema.root] if schema else [], ())
    return resolved


def _list_options(schema: CompiledSchema, schemas: list[Any]) -> list[Schema]:
    """Return every schema that can apply to a value, including each branch of a union."""
    options = schema.list_conjuncts(schemas)
    branches = [branch for item in options for branch in (*item.get("anyOf", ()), *item.get("oneOf", ()))]
    branches += [item[keyword] for item in options for keyword in ("then", "else") if keyword in item]
    return options + _list_options(schema, branches) if branches else options


def _has_decimal(options: list[Schema]) -> bool:
    return any(option.get("format") == "decimal" for option in options)


def _resolve_text(literal: TextLiteral, options: list[Schema]) -> Any:
    text, types = literal.text, {name for option in options for name in list_types(option) or ()}
    choices = [choice for option in options for choice in option.get("enum", [option.get("const")])]
    if text == "null" and "null" in types:
        return None
    if "string" in types or text in choices or _has_decimal(options):
        return text
    if types & {"integer", "number"} and _INTEGER.fullmatch(text):
        return int(text)
    return NumberLiteral(text) if "number" in types and _FRACTION.fullmatch(text) else literal.value
