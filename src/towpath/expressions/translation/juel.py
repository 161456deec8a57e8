"""Translates Camunda 7's JUEL, in which an unknown variable is an error, and operators convert their operands."""

import re
from typing import Any

from towpath._util.text import abbreviate
from towpath.expressions.jsonlogic.coercion import read_number
from towpath.expressions.translation import values
from towpath.expressions.translation.errors import create_unsupported_error
from towpath.expressions.translation.parser import ORDERINGS, JuelParser, Node, get_constant_key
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
    Value,
    build_boolean,
    build_choice,
    build_rule,
    build_type_error,
    build_type_test,
    check_kind,
    require_kind,
)

_OPENING = re.compile(r"(\\?)([$#]\{)")
_ENGINE_OBJECTS = frozenset({"execution", "task", "externalTask", "caseExecution", "connector", "authenticatedUserId"})


def translate_juel(text: str, rename: Rename | None = None, *, condition: bool = False) -> Any:
    """Translate a JUEL expression to JSONLogic.

    Args:
        text: The whole value of an attribute: `${...}`, plain text, or a template with both.
        rename: JSONLogic rules that replace variables, by variable name.
        condition: Whether the expression is a condition. A result that is not a boolean is then a fault.

    Returns:
        A JSONLogic rule with the same meaning.

    Raises:
        Untranslatable: The expression is malformed, exceeds a limit, or has no JSONLogic equivalent.
    """
    text = text.strip() if condition else text
    translator, parts, position = _Juel(rename), [], 0
    while match := _OPENING.search(text, position):
        is_escaped = bool(match[1])
        parts.append(values.build_literal(text[position : match.start()] + (match[2] if is_escaped else "")))
        position = match.end()
        if not is_escaped:
            parser = JuelParser(text, position)
            parts.append(translator.translate(parser.parse_until("}")))
            position = parser.token.position + 1
    parts.append(values.build_literal(text[position:]))
    if all(part.is_literal and part.kind == "text" for part in parts):
        return finalize_rule(values.build_literal("".join(part.rule for part in parts)), condition)
    if len(parts) == 3 and parts[0].rule == parts[2].rule == "" and not text.startswith("\\"):
        return finalize_rule(parts[1], condition)
    return finalize_rule(Value(build_rule("cat", *(part.rule for part in parts if part.rule != "")), "text"), condition)


class _Juel(Translator):
    def translate_variable(self, name: str, keys: PathKeys) -> Value:
        if name in _ENGINE_OBJECTS and name not in self.rename:
            expression = abbreviate(".".join(map(str, [name, *keys])))
            raise create_unsupported_error(
                f"{expression}, which belongs to Camunda's engine,", "pass the value in a variable"
            )
        return super().translate_variable(name, keys)

    def build_absence_guard(self, keys: PathKeys) -> Any:
        """An unknown variable is an error; an unknown key or index within one is null."""
        if len(keys) == 1:
            return values.build_throw(f"variable {keys[0]} is absent")
        return build_rule("if", self.translate_path(keys[:1]).rule, None, None)

    def translate_operation(self, node: Node) -> Value:
        if node.operator == "call":
            raise create_unsupported_error(f"the function {abbreviate(node.value + '()')}")
        if node.operator == "method":
            return self.translate_method(node)
        return _translate_operator(node.operator, self.translate_operands(node))

    def translate_method(self, node: Node) -> Value:
        base, *arguments = node.operands
        if (base.operator, base.value) == ("name", "execution") and node.value in ("getVariable", "hasVariable"):
            return self.translate_execution_call(node.value, arguments)
        if node.value in ("get", "prop") and len(arguments) == 1:
            key = get_constant_key(arguments[0])
            entry = self.translate(Node("step", base, value=key))
            if entry.path is None or (node.value == "get" and isinstance(key, str)):
                return entry
            # Unlike a map, a list and a Spin node raise an error for a missing entry.
            return entry._replace(
                rule=build_rule("var", entry.path, values.build_throw(f"variable {entry.path} is absent"))
            )
        return get_function(_METHODS, "method", node, len(arguments))(*self.translate_operands(node))

    def translate_execution_call(self, method: str, arguments: list[Node]) -> Value:
        name = arguments[0].value if len(arguments) == 1 and arguments[0].operator == "literal" else None
        if not isinstance(name, str):
            raise create_unsupported_error(f"'{method}()' of anything but one constant name")
        if name in self.rename:
            return self.translate_variable(name, []) if method == "getVariable" else values.build_literal(True)
        path = format_path([name])
        if method == "getVariable":
            return Value({"var": path}, path=path)
        return build_boolean("===", build_rule("var", path, True), build_rule("var", path, False))


def _translate_operator(operator: str, operands: list[Value]) -> Value:
    match operator:
        case "if":
            return build_choice(_coerce_to_boolean(operands[0]), *operands[1:])
        case "and" | "or" | "not":
            return build_boolean("!" if operator == "not" else operator, *map(_coerce_to_boolean, operands))
        case "empty":
            return build_boolean("in", operands[0].rule, [None, "", []])
        case "==" | "!=":
            return _translate_equality(operator == "==", *operands)
    if operator in ORDERINGS:
        return values.build_ordering(operator, *operands)
    return Value(build_rule("-" if operator == "negate" else operator, *map(_coerce_to_number, operands)), "number")


def _coerce_to_number(value: Value) -> Any:
    if isinstance(value.rule, str) and read_number(value.rule) is None:
        raise create_unsupported_error(
            f"arithmetic on the text {abbreviate(value.rule)}", "to join texts, write ${a}${b}"
        )
    return check_kind(value, "number", "text").unguarded_rule


def _coerce_to_boolean(value: Value) -> Any:
    if value.kind == "boolean":
        return value.rule
    if value.is_literal and value.kind != "number":
        return str(value.rule).lower() == "true"
    is_true = build_rule("in", check_kind(value, "text").rule, [True, "true"])
    is_false = build_rule("in", value.unguarded_rule, [False, "false", "", None])
    return build_rule("if", is_true, True, is_false, False, build_type_error(value, "boolean"))


def _translate_equality(expected: bool, left: Value, right: Value) -> Value:
    if "null" in (left.kind, right.kind) or left.kind == right.kind != "unknown":
        return build_boolean("===" if expected else "!==", left.rule, right.rule)
    if left.kind != "unknown" and (right.kind == "unknown" or left.kind != "text"):
        left, right = right, left
    equal = _build_coercing_equality(left, right)
    return Value(equal if expected else build_rule("!", equal), "boolean")


def _build_coercing_equality(left: Value, right: Value) -> Any:
    """Null equals only null. Otherwise the other operand is coerced to the type of a number or boolean operand."""
    if isinstance(right.rule, str):
        number = read_number(right.rule or 0)
        return build_rule(
            "in", left.rule, [right.rule, _coerce_to_boolean(right), *([] if number is None else [number])]
        )
    if right.kind in ("number", "boolean"):
        convert = (
            _coerce_to_boolean if right.kind == "boolean" else lambda value: build_rule("+", _coerce_to_number(value))
        )
        return build_rule(
            "and",
            build_rule("!==", left.rule, None),
            build_rule("===", convert(Value(left.unguarded_rule, left.kind, left.path)), right.rule),
        )
    a, b = left.unguarded_rule, right.unguarded_rule
    has_null = build_rule("in", None, [left.rule, right.rule])
    same = build_rule("===", a, b)
    return build_rule(
        "if",
        *(has_null, same),
        *(
            build_rule("or", build_type_test("boolean", a), build_type_test("boolean", b)),
            build_rule("===", _coerce_to_boolean(left), _coerce_to_boolean(right)),
        ),
        *(build_rule("===", build_type_test("text", a), build_type_test("text", b)), same),
        build_rule("===", build_rule("+", a), build_rule("+", b)),
    )


def _check_java_argument(value: Value) -> Any:
    if value.kind == "number":
        raise create_unsupported_error(
            "a number in 'equals()' or 'contains()', where its Java type matters,", "compare with '=='"
        )
    return value.rule


def _translate_equals(base: Value, other: Value) -> Value:
    present = build_rule(
        "if", build_rule("===", _check_java_argument(base), None), build_type_error(base, "object"), base.unguarded_rule
    )
    return build_boolean("===", base.rule if base.kind == "text" else present, _check_java_argument(other))


def _translate_contains(base: Value, item: Value) -> Value:
    in_list = build_rule("in", _check_java_argument(item), base.unguarded_rule)
    in_text = (
        values.build_contains(base, item).rule if item.kind in ("text", "unknown") else build_type_error(base, "list")
    )
    return build_boolean("if", build_type_test("list", base.rule), in_list, in_text)


def _translate_is_empty(base: Value) -> Value:
    has_no_text = build_rule("===", values.require_plain_text(Value(base.unguarded_rule, path=base.path)), "")
    return build_boolean(
        "if", build_type_test("list", base.rule), build_rule("===", base.unguarded_rule, []), has_no_text
    )


_METHODS: Functions = {
    ("equals", 1): _translate_equals,
    ("contains", 1): _translate_contains,
    ("isEmpty", 0): _translate_is_empty,
    ("size", 0): lambda base: values.build_length(base, "list"),
    ("length", 0): lambda base: values.build_length(base, "text"),
    ("startsWith", 1): values.build_starts_with,
    ("endsWith", 1): values.build_ends_with,
    ("concat", 1): lambda base, other: Value(build_rule("cat", *map(values.require_plain_text, (base, other))), "text"),
    ("stringValue", 0): lambda base: Value(values.require_plain_text(base), "text"),
    ("numberValue", 0): lambda base: Value(require_kind(base, "number"), "number"),
    ("boolValue", 0): lambda base: Value(require_kind(base, "boolean"), "boolean"),
}
