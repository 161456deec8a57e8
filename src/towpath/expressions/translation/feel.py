"""Translates Camunda 8's FEEL. Where FEEL returns null for a wrong type, the translation raises a fault."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from towpath._util.text import abbreviate
from towpath.expressions.translation import values
from towpath.expressions.translation.errors import create_unsupported_error
from towpath.expressions.translation.parser import ORDERINGS, FeelParser, Node
from towpath.expressions.translation.translator import (
    Functions,
    PathKeys,
    Rename,
    Translator,
    finalize_rule,
    format_path,
    get_function,
)
from towpath.expressions.translation.values import (
    Kind,
    Value,
    build_boolean,
    build_choice,
    build_ordering,
    build_rule,
    build_type_test,
    check_kind,
    join_rules,
    require_kind,
)

_DURATION = re.compile(r"P(?=.*\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?", re.ASCII)
_INSTANT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)


def translate_feel(text: str, rename: Rename | None = None, *, condition: bool = False) -> Any:
    """Translate a FEEL expression to JSONLogic.

    Args:
        text: The expression, without the leading `=`.
        rename: JSONLogic rules that replace variables, by variable name.
        condition: Whether the expression is a condition. A result that is not a boolean is then a fault.

    Returns:
        A JSONLogic rule with the same meaning.

    Raises:
        Untranslatable: The expression is malformed, exceeds a limit, or has no JSONLogic equivalent.
    """
    return finalize_rule(_Feel(rename).translate(FeelParser(text).parse_until("end")), condition)


class _Feel(Translator):
    def build_absence_guard(self, keys: PathKeys) -> Any:
        """A name after a list selects that entry of each item. This is translated only for the last key of a path."""
        branches = []
        for count, key in enumerate(keys[1:], start=1):
            if isinstance(key, str):
                base = format_path(keys[:count])
                item = build_rule("map", {"var": base}, {"var": key})
                path_error = values.build_throw(f"a path goes on through the list {base}")
                branches += [build_type_test("list", {"var": base}), item if count == len(keys) - 1 else path_error]
        return build_rule("if", *branches, None) if branches else None

    def translate_operation(self, node: Node) -> Value:
        match node.operator:
            case "if":
                test, first, second = node.operands
                return build_choice(self.translate_condition(test), self.translate(first), self.translate(second))
            case "in":
                subject, *tests = node.operands
                return Value(self.translate_unary_test(self.translate(subject), Node("any", *tests)), "boolean")
            case "temporal":
                return _translate_temporal((_DURATION, _INSTANT), values.build_literal(node.value))
            case "call":
                return get_function(_FUNCTIONS, "function", node, len(node.operands))(*self.translate_operands(node))
            case "method":
                raise create_unsupported_error(f"the method {abbreviate(node.value + '()')}")
        return _translate_operator(node.operator, self.translate_operands(node))

    def translate_condition(self, node: Node) -> Any:
        """Translate the test of an `if`, which treats every value except true as false."""
        if node.operator in ("and", "or"):
            return build_rule(node.operator, *map(self.translate_condition, node.operands))
        value = self.translate(node)
        return value.rule if value.kind == "boolean" else build_rule("===", value.rule, True)

    def translate_unary_test(self, subject: Value, test: Node) -> Any:
        match test.operator:
            case "any":
                return join_rules("or", [self.translate_unary_test(subject, item) for item in test.operands])
            case "bound":
                return _translate_operator(test.value, [subject, *self.translate_operands(test)]).rule
            case "range":
                ends = zip(test.value, self.translate_operands(test), strict=True)
                return build_rule(
                    "and", *(_translate_operator(ordering, [subject, end]).rule for ordering, end in ends)
                )
        choices = _check_comparable(self.translate(test))
        if choices.kind not in ("list", "unknown"):
            return build_rule("===", _check_comparable(subject).rule, choices.rule)
        return build_rule(
            "in",
            _check_comparable(subject).rule,
            choices.rule if choices.kind == "list" else build_rule("merge", choices.rule),
        )


def _translate_operator(operator: str, operands: list[Value]) -> Value:
    if operator == "list":
        return Value([_check_comparable(item).rule for item in operands], "list")
    if operator in ("and", "or"):
        return _translate_logic(operator, operands)
    if operator in ("=", "!="):
        left, right = map(_check_comparable, operands)
        return build_boolean(
            "===" if operator == "=" else "!==", _require_same_kind(left, right), _require_same_kind(right, left)
        )
    if operator in ORDERINGS:
        return _translate_ordering(operator, operands)
    if operator == "+":
        return _translate_addition(operands)
    return Value(build_rule("-" if operator == "negate" else operator, *map(_require_number, operands)), "number")


def _check_comparable(value: Value) -> Value:
    """Reject dates and durations: they are translated as text, in which PT1H would differ from PT60M."""
    return check_kind(value, "null", "boolean", "number", "text", "list")


def _require_number(value: Value) -> Any:
    return require_kind(value, "number")


def _translate_logic(operator: str, operands: list[Value]) -> Value:
    """A decisive operand determines the result at any position. A non-boolean is an error only without one."""
    unchecked = [operand for operand in operands if check_kind(operand, "boolean").kind != "boolean"]
    decisive_test = ("===", True) if operator == "or" else ("!==", False)
    first = [
        item.rule if item.kind == "boolean" else build_rule(decisive_test[0], item.rule, decisive_test[1])
        for item in operands
    ]
    return build_boolean(operator, *first, *(require_kind(operand, "boolean") for operand in unchecked))


def _require_same_kind(value: Value, other: Value) -> Any:
    """Anything can be compared with null, and otherwise only with its own type."""
    if value.kind == "null" or other.kind in ("null", "unknown") or check_kind(value, other.kind).kind == other.kind:
        return value.rule
    return build_rule("if", build_rule("===", value.rule, None), None, require_kind(value, other.kind))


def _translate_ordering(operator: str, sides: list[Value]) -> Value:
    def translate_as(kind: Kind) -> Value:
        return build_ordering(operator, *(Value(require_kind(side, kind), kind) for side in sides))

    return _dispatch_on_kind(sides, translate_as)


def _translate_addition(operands: list[Value]) -> Value:
    def translate_as(kind: Kind) -> Value:
        if kind == "text":
            return Value(build_rule("cat", *map(values.require_plain_text, operands)), kind)
        return Value(build_rule("+", *map(_require_number, operands)), kind)

    return _dispatch_on_kind(operands, translate_as)


def _dispatch_on_kind(operands: list[Value], translate_as: Callable[[Kind], Value]) -> Value:
    """Translate an operator on numbers or on strings. If no operand's kind is known, test the first at run time."""
    for operand in operands:
        if check_kind(operand, "number", "text").kind != "unknown":
            return translate_as(operand.kind)
    return build_choice(
        build_type_test("text", operands[0].unguarded_rule), translate_as("text"), translate_as("number")
    )


def _translate_temporal(forms: tuple[re.Pattern[str], ...], value: Value) -> Value:
    if value.is_literal and not any(isinstance(value.rule, str) and form.fullmatch(value.rule) for form in forms):
        advice = "write an ISO 8601 duration, or a date and time with an offset"
        raise create_unsupported_error(f"the date, time or duration {abbreviate(value.rule)}", advice)
    return Value(require_kind(value, "text"), "date or duration")


def _translate_string(value: Value) -> Value:
    if check_kind(value, "text", "number", "boolean").kind != "unknown":
        return Value(build_rule("cat", value.rule), "text")
    text = build_rule("cat", value.rule)
    is_nested = build_rule("or", build_type_test("list", value.rule), build_rule("===", text, "[object Object]"))
    nested = values.build_type_error(value, "text, number or boolean")
    return Value(build_rule("if", build_rule("===", value.rule, None), None, is_nested, nested, text))


def _translate_sum(items: Value) -> Value:
    """The sum of no items is null."""
    total = build_rule("reduce", items.rule, build_rule("+", {"var": "accumulator"}, {"var": "current"}), 0)
    return Value(build_rule("if", require_kind(items, "list"), total, None))


_FUNCTIONS: Functions = {
    ("not", 1): lambda value: build_boolean("!", require_kind(value, "boolean")),
    ("is defined", 1): lambda value: build_boolean("!==", value.rule, None),
    ("get or else", 2): lambda value, default: build_choice(build_rule("!==", value.rule, None), value, default),
    ("contains", 2): values.build_contains,
    ("starts with", 2): values.build_starts_with,
    ("ends with", 2): values.build_ends_with,
    ("string", 1): _translate_string,
    ("string length", 1): lambda text: values.build_length(text, "text"),
    ("list contains", 2): lambda items, item: build_boolean(
        "in", _check_comparable(item).rule, require_kind(items, "list")
    ),
    ("count", 1): lambda items: values.build_length(items, "list"),
    ("is empty", 1): lambda items: build_boolean("!", require_kind(items, "list")),
    ("sum", 1): _translate_sum,
    ("duration", 1): partial(_translate_temporal, (_DURATION,)),
    ("date and time", 1): partial(_translate_temporal, (_INSTANT,)),
}
