"""Converts the arguments of blocks to the values and node ids of a definition. Mutable values are copied."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, TypedDict

from towpath._util.errors import InvalidValue
from towpath._util.text import MAX_NAME_CHARS
from towpath._util.time import to_milliseconds
from towpath._util.values import to_json_value
from towpath.blocks.errors import build_type_error
from towpath.blocks.expressions import Expr, build_config_rule, build_value_rule
from towpath.expressions.jsonlogic.rules import EXAMPLES_BY_TYPE_NAME

Fields = dict[str, Any]
"""A part of a definition, with the field names of a file."""

Duration = str | timedelta | float | Expr
"""An ISO 8601 duration, a `timedelta`, a number of seconds, or an expression that evaluates to a duration."""


class Labels(TypedDict, total=False):
    id: str
    name: str
    description: str
    metadata: Mapping[str, Any]


def check_labels(labels: Mapping[str, Any]) -> Fields:
    if unknown := labels.keys() - Labels.__optional_keys__:
        raise InvalidValue(f"there is no argument {min(unknown)!r}")
    return {key: check_name(value, key) if key == "id" else value for key, value in build_fields(**labels).items()}


def build_fields(**values: object) -> Fields:
    """Return the `values` that are not None, as JSON values."""
    return {key: to_json_value(value, key) for key, value in values.items() if value is not None}


def check_name(value: object, parameter: str) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable() and len(value) <= MAX_NAME_CHARS):
        raise build_type_error(parameter, f"printable text of 1 to {MAX_NAME_CHARS} characters", value)
    return str.__str__(value)


def check_variable(value: object, parameter: str = "into") -> str | None:
    return None if value is None else check_name(value, parameter)


def check_names(values: str | Iterable[str] | None, parameter: str) -> list[str] | None:
    if values is None:
        return None
    if isinstance(values, str | Expr) or not isinstance(values, Iterable):
        return [check_name(values, parameter)]
    names = [check_name(value, f"each of {parameter}") for value in values]
    return sorted(names) if isinstance(values, set | frozenset) else names


def check_count(value: object, parameter: str) -> int | None:
    if value is None or (type(value) is int and value >= 1):
        return value
    raise build_type_error(parameter, "a whole number, 1 or more", value)


def build_rules(values: Mapping[str, object] | None, parameter: str) -> Fields | None:
    if values is None:
        return None
    if not isinstance(values, Mapping):
        raise build_type_error(parameter, "a mapping of variable names to values", values)
    return {check_name(name, f"a name in {parameter}"): build_value_rule(value) for name, value in values.items()}


def get_registered_name(value: str | Callable[..., Any], attribute: str, parameter: str) -> str:
    """Return the name under which an app registered the function `value`, which it stores in `attribute`."""
    if not callable(value):
        return check_name(value, parameter)
    name = getattr(value, attribute, None) or getattr(value, "__name__", "<lambda>")
    if name == "<lambda>":
        raise InvalidValue(f"the function has no name. Register it, and pass {parameter} as text")
    return check_name(name, parameter)


def format_duration(value: Duration | None) -> Any:
    if value is None or isinstance(value, str | Expr):
        return build_config_rule(value)
    seconds, ms = divmod(to_milliseconds(value), 1000)
    return f"PT{seconds}.{ms:03}S" if ms else f"PT{seconds}S"


_MAX_STEM_CHARS = 60
_UNNAMED_OPERATORS = {"var", *EXAMPLES_BY_TYPE_NAME}
_OPERATOR_WORDS = {
    "===": "is",
    "==": "is",
    "!==": "is_not",
    "!=": "is_not",
    "!": "not",
    "!!": "",
    ">": "over",
    ">=": "at_least",
    "<": "under",
    "<=": "at_most",
    "+": "plus",
    "-": "minus",
    "*": "times",
    "/": "by",
    "%": "mod",
}


def build_id_stem(*parts: str) -> str:
    """Derive a node id from `parts`. It contains no colon, so it never equals a numbered or auxiliary id."""
    stem = "_".join(re.findall(r"[\w.-]+", " ".join(parts))) or "step"
    if len(stem) <= _MAX_STEM_CHARS:
        return stem
    return f"{stem[: _MAX_STEM_CHARS - 7]}_{hashlib.sha256(stem.encode()).hexdigest()[:6]}"


def describe_rule(rule: Any) -> str:
    """Return words for an id, such as `amount over 1000`. `rule` may be invalid; the validator checks it later."""
    if isinstance(rule, list):
        return " ".join(map(describe_rule, rule))
    if not isinstance(rule, dict) or len(rule) != 1:
        return str(rule)
    ((operator, value),) = rule.items()
    arguments = value if isinstance(value, list) else [value]
    if operator in _UNNAMED_OPERATORS or (operator == "require" and len(arguments) == 1):
        return describe_rule(arguments[:1])
    word = _OPERATOR_WORDS.get(operator, operator)
    return (
        f" {word} ".join(map(describe_rule, arguments)) if len(arguments) > 1 else f"{word} {describe_rule(arguments)}"
    )
