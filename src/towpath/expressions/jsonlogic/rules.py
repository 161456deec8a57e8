"""Analyses and rewrites rules in their JSON form, before they are compiled."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from towpath._util.stored_json import TypedCopies
from towpath._util.text import abbreviate
from towpath._util.typed_text import DateTimeText, TypedText
from towpath.expressions.jsonlogic.terms import InvalidRule

COMPARISON_OPERATORS = frozenset({"==", "!=", "===", "!==", "in"})
_TESTING_LOOP_OPERATORS = frozenset({"filter", "all", "some", "none"})
LOOP_OPERATORS = _TESTING_LOOP_OPERATORS | {"map", "reduce"}
_CHOICE_OPERATORS = ("if", "?:")
EXAMPLES_BY_TYPE_NAME = {
    "decimal": "12.50",
    "date": "2030-01-31",
    "datetime": "2030-01-31T09:00:00Z",
    "time": "09:00:00",
    "duration": "PT1H",
}


evaluator_copies: ContextVar[TypedCopies | None] = ContextVar("towpath_evaluator_copies", default=None)
"""The typed values in the data of the custom evaluator that is running, for a `JsonLogicEvaluator` that it calls."""


def split_operation(rule: Any) -> tuple[str | None, list[Any]]:
    """Return the operator and the arguments of `rule`. A list is its items, with no operator."""
    if isinstance(rule, dict) and len(rule) == 1:
        [(operator, arguments)] = rule.items()
        return operator, list(arguments) if isinstance(arguments, list | tuple) else [arguments]
    return None, list(rule) if isinstance(rule, list | tuple) else []


def is_choice_test(operator: str | None, index: int, argument_count: int) -> bool:
    return operator in _CHOICE_OPERATORS and index % 2 == 0 and index < argument_count - 1


def is_null_test(operator: str | None, arguments: list[Any], index: int) -> bool:
    """Whether `operator` compares the argument at `index` with a literal null."""
    if operator not in COMPARISON_OPERATORS or len(arguments) != 2:
        return False
    other = arguments[1 - index]
    if operator == "in" and index == 0:
        return isinstance(other, list | tuple) and None in other
    return other is None


def is_text_test(operator: str | None, arguments: list[Any]) -> bool:
    """Whether this is `{"===": [x, {"cat": [x]}]}`, with which FEEL and JUEL translations tell text from a number."""
    return operator == "===" and len(arguments) == 2 and arguments[1] == {"cat": [arguments[0]]}


def is_compared(operator: str | None, arguments: list[Any], index: int, is_result_compared: bool) -> bool:
    """Whether the argument at `index` reaches a comparison with something other than a literal null."""
    if operator in COMPARISON_OPERATORS:
        return not (is_null_test(operator, arguments, index) or is_text_test(operator, arguments))
    if operator in _CHOICE_OPERATORS:
        return is_result_compared and not is_choice_test(operator, index, len(arguments))
    return is_result_compared and operator in (None, "log", "substr")


def map_arguments(rule: Any, transform: Callable[[int, Any], Any]) -> Any:
    """Return a copy of `rule`, in the same serialized form, with `transform(index, argument)` for each argument."""
    operator, arguments = split_operation(rule)
    mapped = [transform(index, argument) for index, argument in enumerate(arguments)]
    if operator is None:
        return mapped if isinstance(rule, list | tuple) else rule
    return {operator: mapped if isinstance(rule[operator], list | tuple) else mapped[0]}


def default_compared_variables(rule: Any, is_result_compared: bool = False) -> Any:
    """Return `rule` with the default null for each variable that a workflow would otherwise require."""
    operator, arguments = split_operation(rule)
    if operator == "var" and len(arguments) == 1 and is_result_compared:
        return {"var": [arguments[0], None]}
    return map_arguments(
        rule,
        lambda index, argument: default_compared_variables(
            argument, is_compared(operator, arguments, index, is_result_compared)
        ),
    )


def check_truth_tests(rule: Any, *, is_condition: bool) -> None:
    """Raise `InvalidRule` if `rule`, which must compile, has text where a truth value is needed."""
    if is_condition and isinstance(rule, list | tuple) and rule:
        raise InvalidRule('a list is always true; join conditions with {"and": [...]}')
    for text in _find_tested_texts(rule, is_condition):
        raise InvalidRule(
            f"the text {abbreviate(text)} stands where a truth value is needed, and text is not evaluated; "
            'write true, false or a rule such as {"<": [{"var": "amount"}, 100]}'
        )


def _find_tested_texts(rule: Any, is_tested: bool) -> Iterator[str]:
    if isinstance(rule, str) and is_tested:
        yield rule
    operator, arguments = split_operation(rule)
    for index, argument in enumerate(arguments):
        if operator in ("and", "or"):
            # In a value, `{"or": [{"and": [test, "yes"]}, "no"]}` is a choice, so only a literal is surely wrong.
            is_argument_tested = is_tested or (index < len(arguments) - 1 and isinstance(argument, str))
        elif operator in _CHOICE_OPERATORS:
            is_argument_tested = is_tested or is_choice_test(operator, index, len(arguments))
        elif operator in ("cat", "log") or (operator == "var" and index == 1):
            is_argument_tested = is_tested and argument != "" and (operator == "log" or isinstance(argument, str))
        else:
            is_argument_tested = operator in ("!", "!!") or (operator in _TESTING_LOOP_OPERATORS and index == 1)
        yield from _find_tested_texts(argument, is_argument_tested)


def encode_typed_constants(rule: Any) -> Any:
    """Return `rule` with each `TypedText` replaced by its operator, so that the type survives in a JSON file."""
    if isinstance(rule, TypedText):
        zone_name = rule.zone_name if isinstance(rule, DateTimeText) else ""
        return {rule.type_name: [str(rule), zone_name] if zone_name else str(rule)}
    if isinstance(rule, dict):
        return {name: encode_typed_constants(arguments) for name, arguments in rule.items()}
    return list(map(encode_typed_constants, rule)) if isinstance(rule, list) else rule


class PortableRule(dict[str, Any]):
    """A rule without the operators that the builder adds, which another JSONLogic implementation lacks.

    An evaluator that passes it on to `JsonLogicEvaluator` gets the result of `source` under a workflow's semantics.
    """

    def __init__(self, source: dict[str, Any], *, strict: bool) -> None:
        stripped = strip_builder_operators(source)
        super().__init__(stripped if isinstance(stripped, dict) else {"if": [stripped]})
        self.source = source
        self.is_strict = strict


def create_portable_rule(rule: Any, *, strict: bool) -> Any:
    if isinstance(rule, list):
        return [create_portable_rule(item, strict=strict) for item in rule]
    return PortableRule(rule, strict=strict) if isinstance(rule, dict) else rule


def strip_builder_operators(rule: Any) -> Any:
    """Return `rule` with each typed constant as its text, and without any `require` that names no type."""
    operator, arguments = split_operation(rule)
    if operator in EXAMPLES_BY_TYPE_NAME and arguments and isinstance(arguments[0], str):
        return arguments[0]
    if operator == "require" and len(arguments) == 1 and isinstance(arguments[0], dict):
        return strip_builder_operators(arguments[0])
    return map_arguments(rule, lambda _, argument: strip_builder_operators(argument))
