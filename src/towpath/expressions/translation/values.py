"""JSONLogic fragments with their static type, and the guards that turn a wrong type into a fault."""

from typing import Any, Literal, NamedTuple

from towpath.expressions.jsonlogic.coercion import read_number
from towpath.expressions.translation.errors import create_unsupported_error

Kind = Literal["unknown", "null", "boolean", "number", "text", "list", "date or duration"]


class Value(NamedTuple):
    rule: Any
    kind: Kind = "unknown"
    path: str | None = None
    """Set if the rule reads this path."""

    @property
    def unguarded_rule(self) -> Any:
        """The rule without its absence guard, for use after the guard or where an absent value is a fault anyway."""
        return self.rule if self.path is None else {"var": self.path}

    @property
    def is_literal(self) -> bool:
        return not isinstance(self.rule, dict | list)


def build_rule(operator: str, *arguments: Any) -> dict[str, Any]:
    """Arguments always go in a list, so that one which is a list stays one argument."""
    return {operator: list(arguments)}


def build_boolean(operator: str, *arguments: Any) -> Value:
    return Value(build_rule(operator, *arguments), "boolean")


def join_rules(operator: str, rules: list[Any]) -> Any:
    return rules[0] if len(rules) == 1 else build_rule(operator, *rules)


def build_literal(value: Any) -> Value:
    kinds: dict[type, Kind] = {bool: "boolean", int: "number", float: "number", str: "text"}
    return Value(value, kinds.get(type(value), "null"))


def variable_path(rule: Any) -> str | None:
    """Return the dotted path if the translated `rule` only reads a variable."""
    operands = rule.get("var") if isinstance(rule, dict) else None
    path = operands[0] if isinstance(operands, list) and operands else operands
    return path if isinstance(path, str) else None


def build_throw(reason: str) -> Any:
    return {"throw": reason}


def build_type_error(value: Value, expected: str) -> Any:
    return build_throw(
        f"variable {value.path} is absent or no {expected}" if value.path else f"a value is no {expected}"
    )


def build_type_test(kind: Literal["boolean", "text", "list"], rule: Any) -> Any:
    if kind == "boolean":
        return build_rule("in", rule, [True, False])
    return build_rule("===", rule, build_rule("cat" if kind == "text" else "merge", rule))


def check_kind(value: Value, *kinds: Kind) -> Value:
    """Reject `value` if its kind is known and is not one of `kinds`."""
    if value.kind != "unknown" and value.kind not in kinds:
        raise create_unsupported_error(f"a {value.kind} value where a {' or '.join(kinds)} value is needed")
    return value


def require_kind(value: Value, kind: Kind) -> Any:
    """Return a rule that yields `value`, or raises a fault if it is not of this kind."""
    if check_kind(value, kind).kind == kind:
        return value.rule
    # In FEEL the guard may give the value: the entries of a list's items.
    return build_rule("require", value.rule if kind == "list" else value.unguarded_rule, kind)


def require_plain_text(value: Value) -> Any:
    """Like `require_kind(value, "text")`, but a date, time or duration is a fault too."""
    return (
        value.rule
        if check_kind(value, "text").kind == "text"
        else build_rule("require", value.unguarded_rule, "plain text")
    )


def build_choice(test: Any, first: Value, second: Value) -> Value:
    if first.kind != second.kind and "date or duration" in (first.kind, second.kind):
        return Value(build_rule("if", test, first.rule, second.rule), "date or duration")
    return Value(
        build_rule("if", test, first.rule, second.rule), first.kind if first.kind == second.kind else "unknown"
    )


def bind_current(base: Any, rule: Any) -> Any:
    """Return a rule that evaluates `rule` with the value of `base` as the variable `current`."""
    return build_rule("reduce", [base], rule, None)


def build_length(value: Value, kind: Kind) -> Value:
    sized = require_plain_text(value) if kind == "text" else require_kind(value, kind)
    return Value(bind_current(sized, {"var": "current.length"}), "number")


def build_ordering(operator: str, left: Value, right: Value) -> Value:
    """Both languages order two texts by their characters, but JSONLogic orders two numerals as numbers."""
    sides = [check_kind(side, "number", "text") for side in (left, right)]
    direct = build_rule(operator, left.unguarded_rule, right.unguarded_rule)
    if any(side.kind == "number" or (side.is_literal and read_number(side.rule) is None) for side in sides):
        return Value(direct, "boolean")
    as_text = build_rule(operator, *(build_rule("cat", "_", side.unguarded_rule) for side in sides))
    tests = [build_type_test("text", side.unguarded_rule) for side in sides if side.kind != "text"]
    return Value(build_rule("if", join_rules("and", tests), as_text, direct) if tests else as_text, "boolean")


def build_contains(text_value: Value, part: Value) -> Value:
    """JSONLogic's `in` is always false for an empty string, so an empty substring needs its own test."""
    text, expected = require_plain_text(text_value), require_plain_text(part)
    if part.is_literal and part.rule:
        return build_boolean("in", expected, text)
    return build_boolean("or", build_rule("in", expected, text), build_rule("===", part.unguarded_rule, ""))


def build_starts_with(text_value: Value, part: Value) -> Value:
    return build_boolean(
        "===", build_rule("substr", require_plain_text(text_value), 0, _text_length(part)), part.unguarded_rule
    )


def build_ends_with(text_value: Value, part: Value) -> Value:
    # Both sides get one more character, because `substr` from -0 would return the whole text.
    tail = build_rule(
        "substr", build_rule("cat", require_plain_text(text_value), "_"), build_rule("-", -1, _text_length(part))
    )
    return build_boolean("===", tail, build_rule("cat", part.unguarded_rule, "_"))


def _text_length(value: Value) -> Any:
    return len(value.rule) if isinstance(value.rule, str) else build_length(value, "text").rule
