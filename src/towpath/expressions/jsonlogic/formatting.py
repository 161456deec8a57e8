"""Formats JSONLogic as infix text for labels and documentation. The text is never parsed."""

import json
import re
from typing import Any

_BINARY_OPERATORS = ("==", "===", "!=", "!==", ">", ">=", "<", "<=", "in", "/", "%", "-")
_VARIADIC_OPERATORS = {"and": "AND", "or": "OR", "+": "+", "*": "*"}
_NUMERAL = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_PATH = re.compile(r"(?!(?:true|false|null)\Z)[^\W\d][\w$]*(?:\.[\w$]+)*")


def humanize_json_logic(rule: Any) -> str:
    """Format a rule as infix text: `{">": [{"var": "amount"}, 100]}` becomes `amount > 100`.

    Args:
        rule: A JSONLogic rule. It need not be valid.

    Returns:
        The text, in which an operator with no infix form is a function call. Assertions are omitted: `require`, and
        a `throw` in place of a variable's default.
    """
    return _render(rule)[0]


def _render(rule: Any) -> tuple[str, bool]:
    """Return the text, and whether it needs parentheses as an operand."""
    if isinstance(rule, list | tuple):
        return f"[{_render_list(rule)}]", False
    if not isinstance(rule, dict) or len(rule) != 1:
        return json.dumps(rule, ensure_ascii=False), False
    [(operator, operands)] = rule.items()
    arguments = list(operands) if isinstance(operands, list | tuple) else [operands]
    count = len(arguments)
    if operator == "require" and count in (1, 2):
        return _render(arguments[0])
    if operator == "decimal" and count == 1 and isinstance(arguments[0], str) and _NUMERAL.fullmatch(arguments[0]):
        return arguments[0], False
    has_no_default = count == 1 or (count == 2 and isinstance(arguments[1], dict) and "throw" in arguments[1])
    if operator == "var" and has_no_default and isinstance(arguments[0], str) and _PATH.fullmatch(arguments[0]):
        return arguments[0], False
    if operator in _VARIADIC_OPERATORS and count >= 2:
        return f" {_VARIADIC_OPERATORS[operator]} ".join(map(_render_operand, arguments)), True
    if (operator in _BINARY_OPERATORS and count == 2) or (operator in ("<", "<=") and count == 3):
        return f" {operator.upper()} ".join(map(_render_operand, arguments)), True
    if operator in ("!", "-") and count == 1:
        return ("NOT " if operator == "!" else "-") + _render_operand(arguments[0]), True
    if operator in ("if", "?:") and count >= 2:
        pairs = zip(arguments[::2], arguments[1::2], strict=False)
        branches = [f"IF {_render_operand(test)} THEN {_render_operand(value)}" for test, value in pairs]
        return " ELSE ".join(branches + [_render_operand(last) for last in arguments[count - count % 2 :]]), True
    return f"{operator}({_render_list(arguments)})", False


def _render_operand(rule: Any) -> str:
    text, is_compound = _render(rule)
    return f"({text})" if is_compound else text


def _render_list(rules: Any) -> str:
    return ", ".join([_render(rule)[0] for rule in rules])
