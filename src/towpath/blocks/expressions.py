"""Builds JSONLogic with Python's operators."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NoReturn

from towpath._util.errors import InvalidValue
from towpath._util.limits import DEFAULT_LIMITS
from towpath._util.typed_text import TypedText
from towpath._util.values import to_json_value
from towpath.blocks.errors import InvalidConditionArgument, build_type_error
from towpath.expressions.jsonlogic.arithmetic import ARITHMETIC_OPERATORS
from towpath.expressions.jsonlogic.rules import COMPARISON_OPERATORS, encode_typed_constants

MAX_TERMS = 100_000
_VARIADIC_OPERATORS = ("and", "or", "+", "*", "cat")
"""Operators that take any number of arguments, so that `a & b & c` does not nest."""
_STRICT_OPERATORS = ARITHMETIC_OPERATORS | COMPARISON_OPERATORS | {"<", "<=", ">", ">="}
"""Operators for which a workflow itself makes an absent operand a fault, unless the other operand is `None`."""


class _NoDefault(Enum):
    NO_DEFAULT = 0


class Expr:
    """An expression that is evaluated when the workflow runs. Create one with `var`."""

    __slots__ = ("_arguments", "_depth", "_operator", "_terms")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, operator: str | None, *arguments: object) -> None:
        """If `operator` is None, the expression is the list of `arguments`."""
        first = arguments[0] if arguments else None
        if operator in _VARIADIC_OPERATORS and isinstance(first, Expr) and first._operator == operator:
            leading, depth, terms, arguments = first._arguments, first._depth, first._terms, arguments[1:]
        else:
            leading, depth, terms = (), 1, 1
        added = tuple(map(_convert_operand, arguments))
        nested = [operand for operand in added if isinstance(operand, Expr)]
        self._operator: str | None = operator
        self._arguments: tuple[Any, ...] = leading + added
        self._depth: int = max([depth, *(operand._depth + 1 for operand in nested)])
        self._terms: int = terms + len(added) + sum(operand._terms for operand in nested)
        if self._depth > DEFAULT_LIMITS.nesting or self._terms > MAX_TERMS:
            raise InvalidValue(f"an expression may have {DEFAULT_LIMITS.nesting} levels and {MAX_TERMS:,} terms")

    @property
    def rule(self) -> Any:
        """The expression as JSONLogic."""
        return self._build_rule(is_checked=True)

    def _build_rule(self, *, is_checked: bool) -> Any:
        """Unless the consumer of the value rejects an absent variable (`is_checked`), the rule does so itself."""
        if self._operator == "var" and len(self._arguments) == 1 and not is_checked:
            return {"require": {"var": self._arguments[0]}}
        checks_operands = self._operator in _STRICT_OPERATORS and not (
            self._operator == "in" and self._arguments[0] is None
        )
        arguments = [
            argument._build_rule(is_checked=checks_operands)
            if isinstance(argument, Expr)
            else encode_typed_constants(argument)
            for argument in self._arguments
        ]
        if self._operator is None:
            return arguments
        return {self._operator: arguments[0] if self._operator == "var" and len(arguments) == 1 else arguments}

    def __repr__(self) -> str:
        return f"Expr({self.rule!r})"

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a var() expression has no value until the workflow runs, so Python cannot use it as a boolean. "
            "Write (a) & (b) for `and`, (a) | (b) for `or`, ~(a) for `not`, (1 < a) & (a < 5) for `1 < a < 5`, "
            "a.is_in([...]) for `in`, and when(a, ...) for `if`. Keep the parentheses."
        )

    def __contains__(self, item: object) -> NoReturn:
        raise TypeError("`in` needs a boolean now, which a var() expression is not. Write a.contains(item).")

    def __iter__(self) -> NoReturn:
        raise TypeError("a var() expression has no items until the workflow runs. Use for_each=, .any() or .all().")

    def __format__(self, spec: str) -> str:
        raise TypeError("a var() expression has no text until the workflow runs. Write a.concat(...).")

    def __eq__(self, other: object) -> Expr:  # type: ignore[override]
        return Expr("===", self, other)

    def __ne__(self, other: object) -> Expr:  # type: ignore[override]
        return Expr("!==", self, other)

    def __lt__(self, other: object) -> Expr:
        return Expr("<", self, other)

    def __le__(self, other: object) -> Expr:
        return Expr("<=", self, other)

    def __gt__(self, other: object) -> Expr:
        return Expr(">", self, other)

    def __ge__(self, other: object) -> Expr:
        return Expr(">=", self, other)

    def __and__(self, other: Expr | bool) -> Expr:
        return _build_logical("and", self, other)

    def __rand__(self, other: bool) -> Expr:
        return _build_logical("and", other, self)

    def __or__(self, other: Expr | bool) -> Expr:
        return _build_logical("or", self, other)

    def __ror__(self, other: bool) -> Expr:
        return _build_logical("or", other, self)

    def __invert__(self) -> Expr:
        return Expr("!", self)

    def __neg__(self) -> Expr:
        return Expr("-", self)

    def __add__(self, other: object) -> Expr:
        return _build_arithmetic("+", self, other)

    def __radd__(self, other: object) -> Expr:
        return _build_arithmetic("+", other, self)

    def __sub__(self, other: object) -> Expr:
        return _build_arithmetic("-", self, other)

    def __rsub__(self, other: object) -> Expr:
        return _build_arithmetic("-", other, self)

    def __mul__(self, other: object) -> Expr:
        return _build_arithmetic("*", self, other)

    def __rmul__(self, other: object) -> Expr:
        return _build_arithmetic("*", other, self)

    def __truediv__(self, other: object) -> Expr:
        return _build_arithmetic("/", self, other)

    def __rtruediv__(self, other: object) -> Expr:
        return _build_arithmetic("/", other, self)

    def __mod__(self, other: object) -> Expr:
        return _build_arithmetic("%", self, other)

    def __rmod__(self, other: object) -> Expr:
        return _build_arithmetic("%", other, self)

    def __getitem__(self, step: str | int) -> Expr:
        """`var("lines")[0]["price"]` is `var("lines.0.price")`."""
        if not (isinstance(step, str) or (type(step) is int and step >= 0)):
            raise build_type_error("a step of a path", "text, or a position from 0", step)
        path = get_variable_path(self, "what is indexed")
        return var(f"{path}.{step}" if path else str(step))

    def is_in(self, values: object) -> Expr:
        """Test whether this is an item of the list `values`, or a substring of the string `values`."""
        return Expr("in", self, values)

    def contains(self, item: object) -> Expr:
        """Test whether this list contains `item`, or this string contains the substring `item`."""
        return Expr("in", item, self)

    def is_missing(self) -> Expr:
        """Test whether this variable is absent, null or an empty string."""
        return Expr("!!", Expr("missing", get_variable_path(self, "what may be missing")))

    def any(self, condition: Expr) -> Expr:
        """Test whether `condition` is true for any item of this list. In `condition`, `var` reads the item."""
        return Expr("some", self, condition)

    def all(self, condition: Expr) -> Expr:
        """Test whether `condition` is true for every item of this list. It is true for an empty list."""
        return Expr("none", self, Expr("!", condition))

    def concat(self, *parts: object) -> Expr:
        """Concatenate this and `parts` into one string."""
        return Expr("cat", self, *parts)

    def if_else(self, if_true: object, if_false: object) -> Expr:
        """Evaluate to `if_true` if this is true, and otherwise to `if_false`."""
        return Expr("if", self, if_true, if_false)


Condition = Expr | Mapping[str, Any]
"""An expression, or a JSONLogic object."""


def var(path: str, default: object = _NoDefault.NO_DEFAULT) -> Expr:
    """Read the variable at the dotted `path`. If it is absent, the result is `default`, or a fault without one."""
    if not isinstance(path, str):
        raise build_type_error("the path of var()", "text", path)
    return Expr("var", path) if default is _NoDefault.NO_DEFAULT else Expr("var", path, default)


def get_variable_path(value: str | Expr, parameter: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Expr) and value._operator == "var" and len(value._arguments) == 1:
        return str(value._arguments[0])
    raise build_type_error(parameter, "a variable, with no default or operator", value)


def build_config_rule(value: object) -> Any:
    """The JSONLogic for a config field. The field rejects an absent variable, and reads a typed constant as text."""
    if isinstance(value, Mapping):
        return encode_typed_constants(to_json_value(value, "the rule"))
    operand = _convert_operand(value)
    if isinstance(operand, TypedText):
        return str(operand)
    return operand.rule if isinstance(operand, Expr) else operand


def build_value_rule(value: object) -> Any:
    """The JSONLogic for an expression or a constant whose value is stored or tested. A mapping is JSONLogic already."""
    if isinstance(value, Mapping):
        return build_config_rule(value)
    operand = _convert_operand(value)
    return operand._build_rule(is_checked=False) if isinstance(operand, Expr) else encode_typed_constants(operand)


def build_condition(value: Condition, parameter: str) -> Any:
    # A Python boolean here results from a test that Python evaluated itself, such as `var(...) is None`.
    if not isinstance(value, Expr | Mapping):
        raise InvalidConditionArgument(
            str(build_type_error(parameter, 'an expression such as var("amount") > 100', value))
        )
    return build_value_rule(value)


def _convert_operand(value: object, depth: int = 0) -> Any:
    if isinstance(value, Expr):
        return value
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # Set order varies by process and would change the version.
    if isinstance(value, list | tuple | range) and depth < DEFAULT_LIMITS.nesting and len(value) <= MAX_TERMS:
        return Expr(None, *(_convert_operand(item, depth + 1) for item in value))
    constant = to_json_value(value, "a constant")
    if isinstance(constant, dict | list) and isinstance(value, Mapping | list | tuple):
        raise build_type_error("a constant", "a number, text, a boolean, None or a list of those", value)
    return _build_constant(constant)


def _build_constant(constant: Any) -> Any:
    """JSONLogic reads an object as an operation, so the operator `object` builds that of a model or a dataclass."""
    if isinstance(constant, dict):
        return Expr("object", *(part for key, item in constant.items() for part in (key, _build_constant(item))))
    return Expr(None, *map(_build_constant, constant)) if isinstance(constant, list) else constant


def _build_logical(operator: str, left: object, right: object) -> Expr:
    if not (isinstance(left, Expr | bool) and isinstance(right, Expr | bool)):
        raise TypeError("& and | bind tighter than comparisons. Put each side in parentheses: (a > 1) & (b == 2).")
    return Expr(operator, left, right)


def _build_arithmetic(operator: str, left: object, right: object) -> Expr:
    if any(side is None or isinstance(side, str | list | tuple) for side in (left, right)):
        raise TypeError(f"{operator} takes numbers. To join text, write a.concat(...).")
    return Expr(operator, left, right)
