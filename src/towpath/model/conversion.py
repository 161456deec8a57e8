"""Converts JSON values to structs with `msgspec.convert`, and reports errors with their path and a suggestion.

msgspec does all type checking. This module only normalizes the input beforehand, and rewords msgspec's errors in the
terms of JSON.
"""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from enum import EnumType
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypeAliasType, Union, get_args, get_origin

import msgspec

from towpath._util.json_documents import InvalidDocument, format_json_value, join_path
from towpath.model.base import NO_CONTROL_CHARACTERS

_JSON_TYPE_NAMES = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "object": "an object",
    "array": "a list",
}


class _TypeInfo(NamedTuple):
    """The members of an annotation that normalization needs."""

    choices: list[Any]
    """The values of its enums and literals."""
    members: list[Any]
    """The other members of its union, without `Annotated`."""
    field_types: dict[str, Any] | None
    """The annotations of the fields by serialized name, if exactly one member is a struct."""
    item_types: dict[type, Any]
    """The annotation of the items of a `dict` and of a `list`."""


def convert_record[T](value: Any, annotation: type[T], path: str) -> T:
    """Convert the JSON `value` at `path` of its document to `annotation`, or raise `InvalidDocument`.

    A null field counts as absent, an enum value may have any letter case, and an unknown field is always an error.
    """
    value = _normalize(value, annotation, path)
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        raise _locate_error(error, value, annotation, path) from None


def find_nearest_name(name: str, known_names: Iterable[str]) -> str | None:
    """Return the one of `known_names` that `name` is probably a misspelling of."""
    names_by_upper_case = {known_name.upper(): known_name for known_name in known_names}
    matches = get_close_matches(name[:100].upper(), names_by_upper_case, n=1, cutoff=0.7)
    return names_by_upper_case[matches[0]] if matches else None


def match_choice(value: str, choices: list[Any], path: str) -> str:
    """Return the one of `choices` that equals `value` in any letter case, or raise `InvalidDocument`."""
    names = [choice for choice in choices if isinstance(choice, str)]
    if matches := [name for name in names if name.upper() == value.upper()]:
        return value if value in matches else matches[0]
    hint = f"; did you mean {format_json_value(nearest)}?" if (nearest := find_nearest_name(value, names)) else ""
    expected = _join_alternatives(map(format_json_value, choices))
    raise InvalidDocument(f"expected {expected}, got {format_json_value(value)}{hint}", path)


@cache
def _get_type_info(annotation: Any) -> _TypeInfo:
    choices, members, structs, item_types, pending = list[Any](), [], [], dict[type, Any](), [annotation]
    while pending:
        member = pending.pop(0)
        origin, arguments = get_origin(member) or member, get_args(member)
        if isinstance(member, TypeAliasType):
            pending.append(member.__value__)
        elif origin in (Annotated, Union):
            pending += arguments[:1] if origin is Annotated else arguments
        elif origin is Literal or isinstance(member, EnumType):
            choices += arguments or [item.value for item in member]
        else:
            members.append(member)
            is_generic_class = arguments and isinstance(origin, type)
            if isinstance(origin, msgspec.StructMeta):
                structs.append(member)
            elif is_generic_class and issubclass(origin, Mapping):
                item_types[dict] = arguments[1]
            elif is_generic_class and issubclass(origin, Iterable) and (origin is not tuple or arguments[-1] is ...):
                item_types[list] = arguments[0]
    if len(structs) != 1:
        return _TypeInfo(choices, members, None, item_types)
    field_types = {field.encode_name: field.type for field in msgspec.structs.fields(structs[0])}
    tag_field = structs[0].__struct_config__.tag_field
    return _TypeInfo(choices, members, field_types | ({tag_field: Any} if tag_field else {}), item_types)


def _list_children(value: Any, info: _TypeInfo, path: str) -> list[tuple[Any, Any, Any]] | None:
    """Return the key, value and annotation of each field or item of `value`, or None if `info` has none for it."""
    if isinstance(value, list | tuple) and list in info.item_types:
        return [(index, item, info.item_types[list]) for index, item in enumerate(value)]
    if isinstance(value, dict) and dict in info.item_types:
        return [(key, item, info.item_types[dict]) for key, item in value.items()]
    if not isinstance(value, dict) or (field_types := info.field_types) is None:
        return None
    if (unknown_name := next((name for name in value if name not in field_types), None)) is not None:
        nearest = find_nearest_name(unknown_name, field_types)
        hint = f'did you mean "{nearest}"?' if nearest else f"the fields here are: {', '.join(field_types)}"
        raise InvalidDocument(f"unknown field {format_json_value(unknown_name)}; {hint}", path)
    # In a field of type `Any`, null is a value.
    fields = ((name, item, field_types[name]) for name, item in value.items())
    return [field for field in fields if field[1] is not None or Any in _get_type_info(field[2]).members]


def _normalize(value: Any, annotation: Any, path: str) -> Any:
    info = _get_type_info(annotation)
    if (children := _list_children(value, info, path)) is not None:
        items = {key: _normalize(item, item_type, join_path(path, key)) for key, item, item_type in children}
        return items if isinstance(value, dict) else list(items.values())
    if isinstance(value, str) and info.choices and str not in info.members:
        return match_choice(value, info.choices, path)
    # JSON has one number type, so 2.0 is an integer.
    is_integer = isinstance(value, float) and value.is_integer()
    return int(value) if is_integer and int in info.members and float not in info.members else value


def _locate_error(error: msgspec.ValidationError, value: Any, annotation: Any, path: str) -> InvalidDocument:
    """Descend to the innermost value that fails to convert, because msgspec's own path omits dictionary keys."""
    info = _get_type_info(annotation)
    for key, item, item_type in (_list_children(value, info, path) or ()) if " - at `" in str(error) else ():
        try:
            msgspec.convert(item, item_type)
        except msgspec.ValidationError as item_error:
            return _locate_error(item_error, item, item_type, join_path(path, key))
    return InvalidDocument(_reword_error(str(error), value, info.choices), path)


def _reword_error(message: str, value: Any, choices: list[Any]) -> str:
    actual = format_json_value(value)
    if match := re.fullmatch(r"Expected `(.+)`, got `\w+`", message):
        names = [name for name in match[1].split(" | ") if name != "null" and not (choices and name == "str")]
        expected = [*map(format_json_value, choices), *(_JSON_TYPE_NAMES.get(name, name) for name in names)]
        hint = "; put it in quotes" if "text" in expected and isinstance(value, int | float) else ""
        return f"expected {_join_alternatives(sorted(expected) or ['null'])}, got {actual}{hint}"
    if match := re.fullmatch(r"Object missing required field `(.+)`", message):
        return f'the field "{match[1]}" is missing'
    if match := re.fullmatch(r"Expected `int` >= (.+)", message):
        return f"must be at least {match[1]}, got {actual}"
    if match := re.fullmatch(r"Expected `str` of length <= (.+)", message):
        return f"has {len(value)} characters; the limit is {match[1]}"
    if message == f"Expected `str` matching regex {NO_CONTROL_CHARACTERS!r}":
        return f"must not hold control characters, got {actual}"
    return "must not be empty" if message == "Expected `str` of length >= 1" else message


def _join_alternatives(words: Iterable[str]) -> str:
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} or {last}" if others else last
