"""Checks JSON documents against the limits, and formats paths and values for error messages."""

import json
import math
import re
import sys
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

from towpath._util.errors import InvalidValue
from towpath._util.limits import Limits
from towpath._util.text import QUOTED_CHARS, abbreviate, sanitize_text
from towpath._util.values import INTEGER_BOUND, MAX_INTEGER_DIGITS

TOO_MANY_DIGITS = f"a number has too many digits; the limit is {MAX_INTEGER_DIGITS:,}"

_SIMPLE_KEY = re.compile(rf"[\w$-]{{1,{QUOTED_CHARS}}}")
_EXACT_FLOAT_DIGITS = 15
_DOCUMENT_DEPTH = 8
"""The levels that can enclose a value: scenario, definitions, definition, nodes, node, effects, effect, set."""


type DocumentKind = Literal["definition", "value", "scenario", "other"]
"""Selects the limit that a reader checks early: `definition_nodes` for a definition, `value_bytes` for the next two."""


class InvalidDocument(InvalidValue):
    """A file, or a part of one, cannot be read. The message has the location and the cause."""

    def __init__(self, cause: str, place: str = "") -> None:
        super().__init__(f"{place}: {cause}" if place else cause)


class RepeatedKey:
    """Replaces an object with a duplicate key, so that the error can be raised with the object's path."""

    def __init__(self, key: str) -> None:
        self.key = key


class NumberLiteral(float):
    """A number whose text has digits that a float drops, as in 12.50. A field that is declared a decimal keeps them."""

    def __init__(self, text: str) -> None:
        self.text = text


def parse_number_literal(text: str) -> float:
    number = float(text)
    return number if repr(number) == text or not math.isfinite(number) else NumberLiteral(text)


def join_path(parent: str, key: str | int) -> str:
    """Append `key` to a path, as in `nodes.pay`, `edges[3]` or `nodes["pay now"]`."""
    if isinstance(key, int):
        return f"{parent}[{key}]"
    if not _SIMPLE_KEY.fullmatch(key):
        return f"{parent}[{format_json_value(key)}]"
    return f"{parent}.{key}" if parent else key


def format_json_value(value: Any) -> str:
    """Return a short, printable JSON form of `value` for an error message."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    if type(value) is int:
        return abbreviate(value)
    if isinstance(value, str) and len(value) > QUOTED_CHARS:
        value = value[:QUOTED_CHARS] + "..."
    return json.dumps(value, ensure_ascii=not str(value).isprintable())


def get_max_depth(limits: Limits) -> int:
    """Return the JSON depth limit. Each level of a rule takes two: the operator's object and its argument list."""
    return 2 * limits.nesting + _DOCUMENT_DEPTH


def describe_excess_depth(limits: Limits) -> str:
    return f"nested deeper than the limit of {limits.nesting} levels (Limits.nesting)"


def describe_oversized_document(limits: Limits) -> str:
    return f"larger than the limit of {limits.definition_bytes:,} bytes (Limits.definition_bytes)"


def describe_oversized_value(limits: Limits) -> str:
    return f"larger than the limit of {limits.value_bytes:,} bytes (Limits.value_bytes)"


def describe_excess_nodes(limits: Limits) -> str:
    return f"the definition has more nodes than the limit of {limits.definition_nodes:,} (Limits.definition_nodes)"


def parse_float(text: str) -> float:
    """Raise `InvalidDocument` if the float would lose digits that `text` has."""
    number = float(text)
    # A float keeps any 15 digits, unless the exponent underflows. The caller rejects infinity.
    if (len(text) <= _EXACT_FLOAT_DIGITS and abs(number) >= sys.float_info.min) or not math.isfinite(number):
        return number
    if repr(number) == text:
        return number
    # Some programs print a float with more digits than it needs, as 0.10000000000000001. That loses nothing.
    digits = text.lower().partition("e")[0].replace(".", "").lstrip("+-").strip("0")
    if digits and not (number and Decimal(text) in (Decimal(repr(number)), Decimal(f"{number:.{len(digits) - 1}e}"))):
        raise InvalidDocument(
            f"the number {sanitize_text(text, QUOTED_CHARS)} would be rounded to {number!r}; "
            "write it as text, in quotes"
        )
    return number


class _InvalidItem(Exception):
    """Collects its path while the stack unwinds, so that no path is built for valid values."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.reversed_path: list[str | int] = []


def copy_json_document(document: Any, limits: Limits) -> Any:
    """Return a deep copy made of JSON types. Raise `InvalidDocument` for any other type or an exceeded limit."""
    remaining_bytes = limits.definition_bytes

    def copy(value: Any, remaining_depth: int) -> Any:
        nonlocal remaining_bytes
        if isinstance(value, str):
            remaining_bytes -= 3 + (len(value) if value.isascii() else _get_utf8_length(value))
            return value if type(value) is str else str.__str__(value)
        if type(value) in (int, bool) or not isinstance(value, (dict, list, tuple, Mapping)):
            value = _convert_scalar(value)
            remaining_bytes -= 1 + len(str(value))
            return value
        remaining_bytes -= 2
        if remaining_bytes < 0:
            raise InvalidDocument(describe_oversized_document(limits))
        if not remaining_depth:
            raise _InvalidItem(describe_excess_depth(limits))
        key: Any = None
        try:
            if isinstance(value, (list, tuple)):
                items = []
                for key, item in enumerate(value):  # noqa: B007 - The except clause reads it.
                    items.append(copy(item, remaining_depth - 1))
                return items
            fields = {}
            for key, item in value.items():
                if type(key) is str and key.isascii():  # Most keys need no call.
                    remaining_bytes -= 3 + len(key)
                    fields[key] = copy(item, remaining_depth - 1)
                elif isinstance(key, str):
                    fields[copy(key, 0)] = copy(item, remaining_depth - 1)
                else:
                    key = repr(key)
                    raise _InvalidItem("a key must be text")
            return fields
        except _InvalidItem as error:
            error.reversed_path.append(key)
            raise

    try:
        result = copy(document, get_max_depth(limits))
    except _InvalidItem as error:
        location = ""
        for key in error.reversed_path[::-1][: 2 * _DOCUMENT_DEPTH]:
            location = join_path(location, key)
        raise InvalidDocument(error.cause, location) from None
    if remaining_bytes < 0:
        raise InvalidDocument(describe_oversized_document(limits))
    return result


def _get_utf8_length(text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise _InvalidItem("the text has a lone surrogate, which is half of a character") from None


def _convert_scalar(value: Any) -> bool | int | float | None:
    if value is None or isinstance(value, bool | NumberLiteral):
        return value
    if isinstance(value, int):
        if abs(value) >= INTEGER_BOUND:
            raise _InvalidItem(TOO_MANY_DIGITS)
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _InvalidItem(f"{format_json_value(value)} is not a JSON number")
        return float(value)
    if isinstance(value, RepeatedKey):
        raise _InvalidItem(f"duplicate key {format_json_value(value.key)}")
    raise _InvalidItem(f"a Python {type(value).__name__} is not a JSON value")
