"""Reads variables by dotted path, for `var` and `missing` and for the error messages of other operators."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, Final

from towpath._util.json_documents import format_json_value
from towpath._util.text import abbreviate
from towpath.expressions.jsonlogic.coercion import describe_value, to_text
from towpath.expressions.jsonlogic.terms import (
    WORK_PER_TERM,
    CostMeter,
    Evaluate,
    EvaluationError,
    Term,
    create_constant,
    describe_variables,
)

_MAX_INDEX_DIGITS = 18


class _Absent(Enum):
    ABSENT = "ABSENT"


ABSENT: Final = _Absent.ABSENT
"""The result for a path that does not exist, as opposed to one whose value is null."""


def get_at_path(data: Any, dotted_path: str) -> Any:
    """Return the value at a path such as `order.lines.0.price`, or `ABSENT`. The empty path is the data itself."""
    if dotted_path:
        return _follow_path(data, dotted_path.split("."))
    return dict(data) if type(data) is not dict and isinstance(data, Mapping) else data


def _follow_path(value: Any, keys: list[str]) -> Any:
    for key in keys:
        if type(value) is dict or isinstance(value, Mapping):
            value = value.get(key, ABSENT)
        elif key == "length" and isinstance(value, list | str):
            value = len(value)
        elif isinstance(value, list) and _is_index(key) and int(key) < len(value):
            value = value[int(key)]
        else:
            return ABSENT
    return value


def _is_index(key: str) -> bool:
    return key.isascii() and key.isdigit() and len(key) <= _MAX_INDEX_DIGITS


def format_path(path: Any, meter: CostMeter) -> str:
    text = "" if path is None else to_text(path, meter)
    meter.charge_scan(text)
    return text


def _evaluate_path(term: Term, data: Any, meter: CostMeter) -> str:
    return format_path(term.arguments[0].run(data, meter), meter) if term.arguments else ""


def find_absent_path(term: Term, data: Any, meter: CostMeter) -> str | None:
    """Return the path if `term` is a variable that is absent and has no default."""
    if term.operator != "var" or len(term.arguments) != 1:
        return None
    path = _evaluate_path(term, data, meter)
    return path if get_at_path(data, path) is ABSENT else None


def describe_operand(value: Any, term: Term, data: Any, meter: CostMeter) -> str:
    """Describe `term` and its result `value`, for an error message."""
    if term.operator == "var":
        subject = f"variable {abbreviate(path)}" if (path := _evaluate_path(term, data, meter)) else "the current item"
    else:
        subject = f"the result of '{term.operator}'{describe_variables(term)}" if term.operator else "its argument"
    return f"{subject} is {'absent' if find_absent_path(term, data, meter) else quote_value(value)}"


def quote_value(value: Any) -> str:
    """Format `value` for an error message: text in single quotes, and null and booleans as in JSON."""
    return format_json_value(value) if value is None or isinstance(value, bool) else describe_value(value)


def compile_var(path: Term | None = None, default: Term | None = None) -> Evaluate:
    get_path = (path or create_constant("")).run
    get_default = (default or create_constant(None)).run

    def read_computed_path(data: Any, meter: CostMeter) -> Any:
        value = get_at_path(data, format_path(get_path(data, meter), meter))
        return get_default(data, meter) if value is ABSENT else value

    if path is None or not isinstance(path.value, str) or not path.value:
        return read_computed_path
    name = path.value
    keys = name.split(".")

    def read_name(data: Any, meter: CostMeter) -> Any:
        value = data.get(name, ABSENT) if type(data) is dict else _follow_path(data, keys)
        return get_default(data, meter) if value is ABSENT else value

    def read_path(data: Any, meter: CostMeter) -> Any:
        value = _follow_path(data, keys)
        return get_default(data, meter) if value is ABSENT else value

    return read_name if len(keys) == 1 else read_path


def compile_required_var(path: Term) -> Evaluate:
    """Compile a `var` that raises an error if the variable is absent, instead of returning null."""

    def raise_absent(data: Any, meter: CostMeter) -> Any:
        name = abbreviate(format_path(path.run(data, meter), meter))
        raise EvaluationError(
            f'variable {name} is absent; check its name, or state a default with {{"var": ["{name[1:-1]}", null]}}'
        )

    return compile_var(path, Term(raise_absent))


def find_missing_paths(paths: list[Any], data: Any, meter: CostMeter) -> list[Any]:
    """Return the `paths` whose value is absent, null or empty text."""
    meter.charge(4 * WORK_PER_TERM * len(paths))
    return [path for path in paths if get_at_path(data, format_path(path, meter)) in (ABSENT, None, "")]


def compile_missing(*paths: Term) -> Evaluate:
    def run(data: Any, meter: CostMeter) -> Any:
        values = [path.run(data, meter) for path in paths]
        return find_missing_paths(values[0] if values and isinstance(values[0], list) else values, data, meter)

    return run
