"""Arithmetic. Integers stay exact, and fractions are decimal: a float is read as its shortest representation.

A result is a Decimal if an operand is one, and otherwise a JSON number. Null and absent operands fail.
"""

import operator
from collections.abc import Callable
from decimal import Context, Decimal, DecimalException, InvalidOperation, Overflow, Underflow
from math import isfinite
from typing import Any

from towpath._util.text import abbreviate
from towpath._util.typed_text import DecimalText, DurationText
from towpath._util.values import INTEGER_BOUND, MAX_INTEGER_DIGITS
from towpath.expressions.jsonlogic.coercion import ExactNumber, read_metered_number
from towpath.expressions.jsonlogic.temporal import TEMPORAL_TYPES, compute_temporal, parse_temporal
from towpath.expressions.jsonlogic.terms import (
    CostMeter,
    Evaluate,
    EvaluationError,
    Term,
    create_constant,
    describe_variables,
)
from towpath.expressions.jsonlogic.variables import describe_operand, find_absent_path, quote_value

_QUOTIENT_DIGITS = 28
"""The precision of Python's default context."""
_CONTEXT = Context(
    prec=MAX_INTEGER_DIGITS,
    Emax=MAX_INTEGER_DIGITS - 1,
    Emin=-MAX_INTEGER_DIGITS,
    clamp=0,
    traps=[InvalidOperation, Overflow, Underflow],
)
"""Independent of the thread's context, which the application may change."""


def require_number(
    value: Any, symbol: str, term: Term, data: Any, meter: CostMeter, other_term: Term | None = None
) -> ExactNumber:
    """Return `value`, the result of `term`, as a number for the operator `symbol`, or raise `EvaluationError`."""
    number = read_metered_number(value, meter)
    if number is not None:
        return number
    if other_term and not term.operator:
        other = f"{quote_value(other_term.run(data, meter))}{describe_variables(other_term)}"
        raise EvaluationError(f"'{symbol}' cannot compare {quote_value(value)} with {other}")
    expected = "two numbers or two strings" if other_term else "a number"
    message = f"'{symbol}' needs {expected}, but {describe_operand(value, term, data, meter)}"
    if path := find_absent_path(term, data, meter):
        message += f'; check its name, or state a default with {{"var": ["{abbreviate(path)[1:-1]}", 0]}}'
    raise EvaluationError(message)


def create_result(number: ExactNumber, *, is_decimal: bool) -> DecimalText | int | float:
    if is_decimal:
        return DecimalText(number)
    return number if isinstance(number, int) else float(number)


def compile_arithmetic(symbol: str, *terms: Term, is_rounded: bool = True) -> Evaluate:
    """With `is_rounded=False` a plain fraction is returned as a `Decimal`, for use by an enclosing operator."""
    if symbol == "-" and len(terms) == 1:
        return _compile_negation(terms[0], is_rounded)
    first, *rest = terms
    get_first, operands = first.run_unrounded or first.run, [(term, term.run_unrounded or term.run) for term in rest]
    combine_integers, combine_decimals = _OPERATIONS[symbol]
    is_quadratic = symbol in "*/%"

    def create_limit_error(limit: str) -> EvaluationError:
        return EvaluationError(f"the result of '{symbol}'{describe_variables(*terms)} is past the limit of {limit}")

    def run(data: Any, meter: CostMeter) -> Any:
        result = get_first(data, meter)
        is_decimal = type(result) is DecimalText
        if not operands and type(result) not in TEMPORAL_TYPES:
            result = require_number(result, symbol, first, data, meter)
        for term, get_operand in operands:
            operand = get_operand(data, meter)
            try:
                if type(result) is not int or type(operand) is not int:
                    if type(result) in TEMPORAL_TYPES or type(operand) in TEMPORAL_TYPES:
                        result, is_decimal = _combine_temporal(symbol, result, operand, terms, meter), False
                        continue
                    is_decimal |= type(operand) is DecimalText
                    result = require_number(result, symbol, first, data, meter)
                    operand = require_number(operand, symbol, term, data, meter)
                if is_quadratic:
                    meter.charge_scan(result)
                    meter.charge_scan(operand)
                if type(result) is int and type(operand) is int:
                    result = combine_integers(result, operand)
                else:
                    result = combine_decimals(result, operand)
            except ZeroDivisionError:
                raise EvaluationError(f"'{symbol}' divides by zero{describe_variables(term)}") from None
            except OverflowError:
                raise create_limit_error("a date or duration") from None
            except DecimalException:
                raise create_limit_error(f"{MAX_INTEGER_DIGITS:,} digits") from None
            if type(result) is int and abs(result) >= INTEGER_BOUND:
                raise create_limit_error(f"{MAX_INTEGER_DIGITS:,} digits")
        if type(result) is not Decimal:
            return DecimalText(result) if is_decimal else result
        if is_decimal:
            return DecimalText(result or result.copy_abs())  # A product can be a negative zero.
        if not isfinite(rounded := float(result)):
            raise create_limit_error("about 1.8e308")
        return rounded if is_rounded else result

    return run


def _compile_negation(term: Term, is_rounded: bool) -> Evaluate:
    get_operand = term.run_unrounded or term.run

    def run(data: Any, meter: CostMeter) -> Any:
        value = get_operand(data, meter)
        if type(value) is DurationText:
            return compile_arithmetic("*", create_constant(value), create_constant(-1))(data, meter)
        number = require_number(value, "-", term, data, meter)
        if isinstance(number, int):
            return -number
        number = number.copy_negate() if number else number
        is_decimal = type(value) is DecimalText
        return create_result(number, is_decimal=is_decimal) if is_rounded or is_decimal else number

    return run


def _combine_temporal(symbol: str, left: Any, right: Any, terms: tuple[Term, ...], meter: CostMeter) -> Any:
    result = compute_temporal(
        symbol, *(parse_temporal(side) or read_metered_number(side, meter) for side in (left, right))
    )
    if result is None:
        raise EvaluationError(
            f"'{symbol}' is not defined for {quote_value(left)} and {quote_value(right)}{describe_variables(*terms)}"
        )
    return result


def _divide_integers(dividend: int, divisor: int) -> ExactNumber:
    quotient, remainder = divmod(dividend, divisor)
    return _divide_decimals(dividend, divisor) if remainder else quotient


def _divide_decimals(dividend: ExactNumber, divisor: ExactNumber) -> Decimal:
    if not divisor:
        raise ZeroDivisionError
    context = _CONTEXT.copy()
    context.prec = min(max(_QUOTIENT_DIGITS, len(Decimal(dividend).as_tuple().digits)), MAX_INTEGER_DIGITS)
    quotient = context.divide(dividend, divisor)
    # Adding zero formats 100 / 0.1 as 1000, not as 1E+3.
    return _CONTEXT.add(quotient, 0) if quotient.adjusted() < _QUOTIENT_DIGITS else quotient


def _compute_integer_remainder(dividend: int, divisor: int) -> int:
    """The remainder has the sign of the dividend, as in JavaScript and for a Decimal."""
    magnitude = abs(dividend) % abs(divisor)
    return -magnitude if dividend < 0 else magnitude


def _compute_decimal_remainder(dividend: ExactNumber, divisor: ExactNumber) -> Decimal:
    if not divisor:
        raise ZeroDivisionError
    return _CONTEXT.remainder(dividend, divisor)


_OPERATIONS: dict[str, tuple[Callable[[int, int], ExactNumber], Callable[[Any, Any], Decimal]]] = {
    "+": (operator.add, _CONTEXT.add),
    "-": (operator.sub, _CONTEXT.subtract),
    "*": (operator.mul, _CONTEXT.multiply),
    "/": (_divide_integers, _divide_decimals),
    "%": (_compute_integer_remainder, _compute_decimal_remainder),
}
ARITHMETIC_OPERATORS = frozenset(_OPERATIONS)
