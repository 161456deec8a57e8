"""Compiles a JSONLogic rule to a function of the data.

Compiling raises only `InvalidRule`. Evaluation raises only `EvaluationError`, returns JSON and has no side effects.
"""

from collections.abc import Callable
from math import inf
from typing import Any, Protocol

from towpath._util.errors import InvalidValue
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath._util.stored_json import TypedCopies
from towpath._util.text import abbreviate
from towpath._util.typed_text import TypedText, restore_typed_text
from towpath._util.values import to_json_value
from towpath.expressions.jsonlogic.arithmetic import ARITHMETIC_OPERATORS
from towpath.expressions.jsonlogic.operators import (
    FOREIGN_OPERATORS,
    OPERATORS,
    Operator,
    compile_list,
    compile_text_test,
)
from towpath.expressions.jsonlogic.rules import (
    LOOP_OPERATORS,
    PortableRule,
    evaluator_copies,
    is_compared,
    is_text_test,
)
from towpath.expressions.jsonlogic.terms import (
    WORK_PER_VALUE_BYTE,
    CostMeter,
    Evaluate,
    EvaluationError,
    InvalidRule,
    Term,
    create_constant,
    describe_variables,
)
from towpath.expressions.jsonlogic.variables import compile_required_var
from towpath.model.conversion import find_nearest_name

Rule = Callable[[Any], Any]
"""Evaluates a compiled rule. The result may share containers with the data."""


class ConditionEvaluator(Protocol):
    """The port through which an engine evaluates rules."""

    def evaluate(self, rule: Any, data: Any) -> Any:
        """Return the JSON value of `rule` for the variables `data`. An exception becomes a fault of the instance."""


class JsonLogicEvaluator:
    """The default `ConditionEvaluator`.

    Args:
        limits: Bounds the depth of a rule, the size of its result and the work of one evaluation.
    """

    def __init__(self, limits: Limits = DEFAULT_LIMITS) -> None:
        self.limits = limits

    def evaluate(self, rule: Any, data: Any = None) -> Any:
        """Compile a rule and evaluate it once.

        Args:
            rule: A JSONLogic rule.
            data: The variables, which may include Decimals, dates, datetimes, times and timedeltas.

        Returns:
            The value of the rule.

        Raises:
            InvalidRule: `rule` is not valid JSONLogic.
            EvaluationError: `rule` has no value for `data`.
        """
        if copies := evaluator_copies.get():
            data = _restore_typed_copies(data, copies)
        if isinstance(rule, PortableRule):
            return compile_rule(rule.source, self.limits, strict=rule.is_strict)(data)
        return _unwrap_typed_values(_compile(rule, _Compiler(self.limits, converts_data=True))(data))


def _restore_typed_copies(data: Any, copies: TypedCopies) -> Any:
    """Unlike `to_json_value`, this passes on whatever else a custom evaluator has added to the data."""
    if type(data) is dict:
        return {key: _restore_typed_copies(item, copies) for key, item in data.items()}
    if type(data) is list:
        return [_restore_typed_copies(item, copies) for item in data]
    return restore_typed_text(*copies[id(data)]) if id(data) in copies else data


def _unwrap_typed_values(value: Any) -> Any:
    """Return `value` with each `TypedText` replaced by its Python value."""
    if isinstance(value, dict):
        return {key: _unwrap_typed_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unwrap_typed_values, value))
    return value.value if isinstance(value, TypedText) else value


def compile_rule(rule: Any, limits: Limits = DEFAULT_LIMITS, *, strict: bool = False) -> Rule:
    """Check a rule and compile it. The function keeps no state, so threads may share it.

    Its data must have passed `to_json_value`. With `strict`, as in a workflow, an absent variable may be compared only
    with a literal null.
    """
    return _compile(rule, _Compiler(limits, is_strict=strict))


def _compile(rule: Any, compiler: _Compiler) -> Rule:
    limits = compiler.limits
    try:
        root = compiler.compile(rule, depth=0)
    except RecursionError:
        raise InvalidRule("the rule is nested deeper than Python's recursion limit") from None
    run, value_bytes = root.run, limits.value_bytes
    # Most rules neither loop nor build a value, so they need no cost limit and no check of their result.
    unlimited_meter = None if compiler.is_metered else CostMeter(value_bytes, inf)
    may_build = compiler.is_metered or compiler.has_list

    def evaluate(data: Any) -> Any:
        try:
            result = run(data, unlimited_meter or CostMeter(value_bytes, value_bytes * WORK_PER_VALUE_BYTE))
            if may_build and type(result) is not bool:
                return to_json_value(result, "the rule's result", limits)
        except InvalidValue as error:
            raise EvaluationError(f"{error}{describe_variables(root)}") from None
        except RecursionError:
            raise EvaluationError(f"the rule meets a value that is nested too deep{describe_variables(root)}") from None
        return result

    return evaluate


class _Compiler:
    def __init__(self, limits: Limits, *, is_strict: bool = False, converts_data: bool = False) -> None:
        self.limits = limits
        self.is_strict = is_strict
        self.converts_data = converts_data
        self.is_metered = False
        self.has_list = False

    def compile(self, rule: Any, depth: int, is_required: bool = False) -> Term:
        """`is_required` makes it an error for an absent variable to supply the value of `rule`."""
        if not isinstance(rule, dict | list | tuple):
            return self.compile_constant(rule)
        if depth >= self.limits.nesting:
            raise InvalidRule(f"the rule is nested deeper than the limit of {self.limits.nesting} levels (nesting)")
        if isinstance(rule, dict):
            return self.compile_operation(rule, depth, is_required)
        self.has_list = True
        items = tuple([self.compile(item, depth + 1, is_required) for item in rule])
        if all(item.is_constant for item in items):
            return create_constant([item.value for item in items])
        return Term(compile_list(*items), arguments=items)

    def compile_constant(self, value: Any) -> Term:
        try:
            plain = to_json_value(value, "a constant in the rule", self.limits)
        except InvalidValue as error:
            raise InvalidRule(str(error)) from None
        if isinstance(plain, dict | list):
            raise InvalidRule(f"a rule is made of dicts, lists and plain values; got {abbreviate(value)}")
        return create_constant(plain)

    def compile_operation(self, rule: dict[Any, Any], depth: int, is_required: bool) -> Term:
        if len(rule) != 1:
            advice = '; join conditions with {"and": [...]}' if rule else ""
            raise InvalidRule(
                f'expected an object with exactly one operator, such as {{"var": "amount"}}; '
                f"got the keys {abbreviate(list(rule))}{advice}"
            )
        [(name, operands)] = rule.items()
        operator = OPERATORS.get(name)
        if operator is None:
            raise InvalidRule(f"unknown operator {abbreviate(name)}; {_suggest_operator(name)}")
        operands = operands if isinstance(operands, list | tuple) else [operands]
        if len(operands) < operator.min_argument_count or (
            operator.max_argument_count is not None and len(operands) > operator.max_argument_count
        ):
            raise InvalidRule(f"'{name}' takes {_describe_arity(operator)}; got {len(operands)}")
        self.is_metered |= operator.is_metered
        if is_text_test(name, list(operands)):
            operand = self.compile(operands[0], depth + 1)
            return Term(compile_text_test(operand), name, (operand,))
        arguments = self.compile_arguments(name, list(operands), depth + 1, is_required)
        is_required_var = name == "var" and is_required and len(arguments) == 1
        run = compile_required_var(*arguments) if is_required_var else operator.compile(*arguments)
        if name == "var" and self.converts_data:
            run = self.add_conversion(Term(run, name, arguments))
        run_unrounded = operator.compile(*arguments, is_rounded=False) if name in ARITHMETIC_OPERATORS else None
        return Term(run, name, arguments, run_unrounded=run_unrounded)

    def compile_arguments(self, name: str, rules: list[Any], depth: int, is_required: bool) -> tuple[Term, ...]:
        terms, converts_data = [], self.converts_data
        requires_all = name == "require" and len(rules) == 1
        for index, rule in enumerate(rules):
            # The body of a loop reads items, which were converted with their list.
            self.converts_data = converts_data and not (name in LOOP_OPERATORS and index == 1)
            is_checked = (self.is_strict or is_required) and is_compared(name, rules, index, is_required)
            terms.append(self.compile(rule, depth, requires_all or is_checked))
        self.converts_data = converts_data
        return tuple(terms)

    def add_conversion(self, variable: Term) -> Evaluate:
        """Convert only what the rule reads, so that an evaluation costs the same however large the data is."""
        return lambda data, meter: to_json_value(variable.run(data, meter), "a variable", self.limits)


def _suggest_operator(name: object) -> str:
    normalized_name = name.strip().lower() if isinstance(name, str) else ""
    suggestion = FOREIGN_OPERATORS.get(normalized_name) or find_nearest_name(normalized_name, OPERATORS)
    return f"did you mean '{suggestion}'?" if suggestion else f"the operators are {' '.join(OPERATORS)}"


def _describe_arity(operator: Operator) -> str:
    if operator.max_argument_count is None:
        return f"{operator.min_argument_count} or more arguments"
    if operator.max_argument_count == operator.min_argument_count:
        return f"{operator.max_argument_count} argument{'' if operator.max_argument_count == 1 else 's'}"
    return f"{operator.min_argument_count} to {operator.max_argument_count} arguments"
