"""The part of a translation that both languages share: names, paths and the check of the result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from towpath._util.text import abbreviate
from towpath.expressions.jsonlogic import InvalidRule, compile_rule
from towpath.expressions.jsonlogic.rules import default_compared_variables
from towpath.expressions.translation.errors import (
    MAX_TERMS,
    Untranslatable,
    create_limit_error,
    create_unsupported_error,
)
from towpath.expressions.translation.parser import Node
from towpath.expressions.translation.values import Value, bind_current, build_literal, check_kind, require_kind

Rename = Mapping[str, Any]
"""Maps a variable's name to the JSONLogic rule that replaces it."""
PathKeys = Sequence[int | str]
Functions = Mapping[tuple[str, int], Callable[..., Value]]
"""The translation of each function, by name and argument count."""


class Translator:
    def __init__(self, rename: Rename | None) -> None:
        self.rename = rename or {}

    def translate(self, node: Node) -> Value:
        if node.operator == "literal":
            return build_literal(node.value)
        keys: list[int | str] = []
        while node.operator == "step":
            keys.insert(0, node.value)
            node = node.operands[0]
        return (
            self.translate_variable(node.value, keys)
            if node.operator == "name"
            else self.translate_member(self.translate_operation(node), keys)
        )

    def translate_operands(self, node: Node) -> list[Value]:
        return [self.translate(operand) for operand in node.operands]

    def translate_variable(self, name: str, keys: PathKeys) -> Value:
        if name not in self.rename:
            return self.translate_path([name, *keys])
        match self.rename[name]:
            case {"var": str(path)} if path:
                return self.translate_path([*path.split("."), *keys])
            case dict() | list() as rule:
                return self.translate_member(Value(rule), keys)
            case constant:
                return self.translate_member(build_literal(constant), keys)

    def translate_member(self, base: Value, keys: PathKeys) -> Value:
        if not keys:
            return base
        return Value(bind_current(check_kind(base, "list").rule, self.translate_path(["current", *keys]).rule))

    def translate_path(self, keys: PathKeys) -> Value:
        path = format_path(keys)
        guard = self.build_absence_guard(keys)
        return Value({"var": path if guard is None else [path, guard]}, path=path)

    def build_absence_guard(self, keys: PathKeys) -> Any:
        """Return the rule that is evaluated when the path is absent."""
        raise NotImplementedError

    def translate_operation(self, node: Node) -> Value:
        raise NotImplementedError


def format_path(keys: PathKeys) -> str:
    for key in keys:
        if isinstance(key, str) and (not key or "." in key):
            raise create_unsupported_error(f"the name {abbreviate(key)}, which is empty or has a dot,", "rename it")
    return ".".join(map(str, keys))


def get_function(functions: Functions, category: str, node: Node, count: int) -> Callable[..., Value]:
    if (node.value, count) not in functions:
        is_known = any(name == node.value for name, _ in functions)
        raise create_unsupported_error(
            f"the {category} {abbreviate(node.value + '()')}{f' with {count} argument(s)' if is_known else ''}"
        )
    return functions[node.value, count]


def finalize_rule(value: Value, condition: bool) -> Any:
    """Return a checked copy of the rule. Its size is limited, because guards repeat operands at every level."""
    terms = 0

    def copy(rule: Any) -> Any:
        nonlocal terms
        terms += 1 + (len(rule) // 100 if isinstance(rule, str) else 0)
        if terms > MAX_TERMS:
            raise create_limit_error(f"{MAX_TERMS:,} terms in its translation")
        if isinstance(rule, dict):
            return {name: copy(arguments) for name, arguments in rule.items()}
        return list(map(copy, rule)) if isinstance(rule, list) else rule

    try:
        # Each language has its own rules for an absent variable, which the guards implement.
        rule = default_compared_variables(copy(require_kind(value, "boolean") if condition else value.rule))
        compile_rule(rule)
    except RecursionError:
        raise create_limit_error("levels in its translation") from None
    except InvalidRule as error:
        raise Untranslatable(f"the translation is no valid rule: {error}; simplify the expression") from None
    return rule
