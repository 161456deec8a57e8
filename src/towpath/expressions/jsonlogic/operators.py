"""The compile function of each operator, and the table `OPERATORS`. `var` and arithmetic have their own modules.

An operator charges the meter before it loops or builds a value.
"""

import re
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from functools import partial
from operator import ge, gt, le, lt
from typing import Any, NamedTuple
lazy from zoneinfo import ZoneInfo

from towpath._util.text import abbreviate, escape_unprintable, sanitize_text
from towpath._util.typed_text import DecimalText, TypedText, create_typed_text
from towpath.expressions.jsonlogic.arithmetic import compile_arithmetic, create_result, require_number
from towpath.expressions.jsonlogic.coercion import (
    TYPED_TEXT_TYPES,
    is_loosely_equal,
    is_strictly_equal,
    is_truthy,
    join_values,
    read_exact_number,
    read_metered_number,
    to_text,
)
from towpath.expressions.jsonlogic.rules import EXAMPLES_BY_TYPE_NAME
from towpath.expressions.jsonlogic.temporal import INSTANT, TEMPORAL_TYPES, SortKey, get_sort_key, parse_temporal
from towpath.expressions.jsonlogic.terms import (
    WORK_PER_ITEM,
    WORK_PER_TERM,
    CostMeter,
    Evaluate,
    EvaluationError,
    InvalidRule,
    Term,
    create_constant,
)
from towpath.expressions.jsonlogic.variables import compile_missing, compile_var, describe_operand, find_missing_paths

_PLAIN_SCALAR_TYPES = frozenset({int, float, bool, type(None)})
_TYPES_BY_NAME: dict[str, tuple[type, ...]] = {
    "boolean": (bool,),
    "number": (int, float, DecimalText),
    "text": (str, *TEMPORAL_TYPES),
    "list": (list,),
    "plain text": (str,),
}
_MAX_MESSAGE_CHARS = 1_000
_JSON_NUMBER_TYPES = frozenset({int, float})
_ZERO_PADDED = re.compile(r"0\d", re.ASCII)
_MAX_CHOICE_CHARS = 1_000
_MAX_INDEX = 2**62


def _compile_if(*terms: Term) -> Evaluate:
    """The arguments of `if` are pairs of a test and its result, followed by the default result."""
    branches = [(test.run, result.run) for test, result in zip(terms[::2], terms[1::2], strict=False)]
    otherwise = (terms[-1] if len(terms) % 2 else create_constant(None)).run

    def run(data: Any, meter: CostMeter) -> Any:
        for test, result in branches:
            if is_truthy(test(data, meter)):
                return result(data, meter)
        return otherwise(data, meter)

    return run


def _compile_short_circuit(expected: bool, *terms: Term) -> Evaluate:
    """`or` returns its first true operand and `and` its first false one. Without one, both return the last."""
    *leading, last = (term.run for term in terms)

    def run(data: Any, meter: CostMeter) -> Any:
        for evaluate in leading:
            value = evaluate(data, meter)
            if (value if type(value) is bool else is_truthy(value)) is expected:
                return value
        return last(data, meter)

    return run


def _compile_truth_test(expected: bool, term: Term) -> Evaluate:
    evaluate = term.run
    return lambda data, meter: is_truthy(evaluate(data, meter)) is expected


def compile_text_test(term: Term) -> Evaluate:
    """A Decimal equals its own text, but it is a number."""
    evaluate = term.run
    return lambda data, meter: isinstance(value := evaluate(data, meter), str) and type(value) is not DecimalText


def _compile_equality(
    equal: Callable[[Any, Any, CostMeter], bool], expected: bool, left: Term, right: Term
) -> Evaluate:
    get_left, get_right = left.run, right.run

    def run(data: Any, meter: CostMeter) -> bool:
        a, b = get_left(data, meter), get_right(data, meter)
        kind = type(a)
        if kind is type(b) and (len(a) < WORK_PER_TERM if kind is str else kind in _PLAIN_SCALAR_TYPES):
            return (a == b) is expected
        return equal(a, b, meter) is expected

    return run


def _compile_throw(message: Term) -> Evaluate:
    def run(data: Any, meter: CostMeter) -> Any:
        text = to_text(message.run(data, meter), meter)
        raise EvaluationError(
            escape_unprintable(sanitize_text(text, _MAX_MESSAGE_CHARS)) or "the rule throws an empty message"
        )

    return run


def _compile_require(term: Term, type_name: Term | None = None) -> Evaluate:
    if type_name is None:
        return term.run  # The compiler has made the variables of `term` required.
    name = type_name.value
    if not isinstance(name, str) or name not in _TYPES_BY_NAME:
        raise InvalidRule(f"the second argument of 'require' must be one of {', '.join(map(repr, _TYPES_BY_NAME))}")
    evaluate, types = term.run, _TYPES_BY_NAME[name]

    def run(data: Any, meter: CostMeter) -> Any:
        value = evaluate(data, meter)
        if type(value) in types:
            return value
        raise EvaluationError(f"expected a {name} value, but {describe_operand(value, term, data, meter)}")

    return run


def _compile_ordering(
    symbol: str, compare: Callable[[Any, Any], bool], left: Term, right: Term, last: Term | None = None
) -> Evaluate:
    """Where JavaScript would read null as 0 or continue with NaN, this raises an error.

    Otherwise `amount < 100` with a misspelled variable would always be true.
    """
    if (
        last is None
        and (left_operand := _get_prefixed_operand(left))
        and (right_operand := _get_prefixed_operand(right))
    ):
        return _compile_text_ordering(symbol, compare, left_operand, right_operand)
    get_left, get_right = left.run, right.run

    def compare_two(data: Any, meter: CostMeter) -> bool:
        a, b = get_left(data, meter), get_right(data, meter)
        if (type(a) is int or type(a) is float) and (type(b) is int or type(b) is float):
            return compare(a, b)
        return compare(*_get_keys(symbol, a, b, left, right, data, meter))

    if last is None:
        return compare_two

    def compare_range(data: Any, meter: CostMeter) -> bool:
        a, b, c = get_left(data, meter), get_right(data, meter), last.run(data, meter)
        # Both comparisons are evaluated, so that a misspelled upper bound is always reported.
        is_above = compare(*_get_keys(symbol, a, b, left, right, data, meter))
        return is_above & compare(*_get_keys(symbol, b, c, right, last, data, meter))

    return compare_range


def _get_prefixed_operand(term: Term) -> Term | None:
    """Return `x` of `{"cat": ["_", x]}`, with which FEEL and JUEL translations order numerals as text."""
    is_prefixed = term.operator == "cat" and len(term.arguments) == 2 and term.arguments[0].value == "_"
    return term.arguments[1] if is_prefixed else None


def _compile_text_ordering(symbol: str, compare: Callable[[Any, Any], bool], left: Term, right: Term) -> Evaluate:
    def run(data: Any, meter: CostMeter) -> bool:
        a, b = left.run(data, meter), right.run(data, meter)
        keys = _get_temporal_keys(symbol, a, b, left, right, data, meter)
        texts = ["" if value is None else to_text(value, meter) for value in (a, b)]
        meter.charge(sum(map(len, texts)))
        return compare(*(keys or texts))

    return run


def _get_keys(symbol: str, a: Any, b: Any, a_term: Term, b_term: Term, data: Any, meter: CostMeter) -> tuple[Any, Any]:
    """Return two Python values that are ordered as `a` and `b` are."""
    if keys := _get_temporal_keys(symbol, a, b, a_term, b_term, data, meter):
        return keys
    if type(a) is str and type(b) is str:
        # Amounts arrive as numerals over HTTP, and release 0.1.0 stored each Decimal as one. No amount is zero-padded.
        a_number, b_number = read_metered_number(a, meter), read_metered_number(b, meter)
        if a_number is None or b_number is None or _ZERO_PADDED.match(a) or _ZERO_PADDED.match(b):
            return a, b
        return a_number, b_number
    # Report null, a list or an object as the invalid operand before text, because the text may be a valid date.
    if isinstance(a, str):
        b = require_number(b, symbol, b_term, data, meter, other_term=a_term)
    return (
        require_number(a, symbol, a_term, data, meter, other_term=b_term),
        require_number(b, symbol, b_term, data, meter, other_term=a_term),
    )


def _get_temporal_keys(
    symbol: str, a: Any, b: Any, a_term: Term, b_term: Term, data: Any, meter: CostMeter
) -> tuple[SortKey, SortKey] | None:
    """Return the sort keys if `a` or `b` is temporal or both are RFC 3339 instants, else `None`."""
    is_typed = type(a) in TEMPORAL_TYPES or type(b) in TEMPORAL_TYPES
    if (a_parsed := parse_temporal(a)) and (b_parsed := parse_temporal(b)):
        a_key, b_key = get_sort_key(a_parsed), get_sort_key(b_parsed)
        if a_key.kind == b_key.kind and (is_typed or a_key.kind == INSTANT):
            return a_key, b_key
    if is_typed:
        operands = f"{describe_operand(a, a_term, data, meter)} and {describe_operand(b, b_term, data, meter)}"
        raise EvaluationError(f"'{symbol}' needs two values of the same type, but {operands}")
    return None


def _compile_extremum(symbol: str, is_better: Callable[[Any, Any], bool], *terms: Term) -> Evaluate:
    """`min` and `max`, of numbers or of temporal values."""
    select = min if symbol == "min" else max

    def run(data: Any, meter: CostMeter) -> Any:
        values = [term.run(data, meter) for term in terms]
        if _JSON_NUMBER_TYPES.issuperset(map(type, values)):
            return select(values)
        if parse_temporal(values[0]):
            best, best_term = values[0], terms[0]
            for value, term in zip(values, terms, strict=True):
                if keys := _get_temporal_keys(symbol, value, best, term, best_term, data, meter):
                    best, best_term = (value, term) if is_better(*keys) else (best, best_term)
                elif term is not terms[0]:
                    break
            else:
                return best
        numbers = [require_number(value, symbol, term, data, meter) for value, term in zip(values, terms, strict=True)]
        return create_result(select(numbers), is_decimal=DecimalText in map(type, values))

    return run


def _convert_value(type_name: str, value: Any, zone: ZoneInfo | None = None) -> TypedText | None:
    """Return `value` as the type `type_name`, or `None` if it cannot be converted."""
    if type_name == "decimal":
        number = None if isinstance(value, bool) else read_exact_number(value)
        return None if number is None else DecimalText(Decimal(number))
    parsed = parse_temporal(value)
    if parsed is None or parsed.type_name != type_name:
        return None
    try:
        result = parsed.value
        if zone and isinstance(result, datetime):
            result = result.astimezone(zone) if result.tzinfo else result.replace(tzinfo=zone)
    except OverflowError:
        return None
    return create_typed_text(result)


def _compile_conversion(type_name: str, term: Term, zone_term: Term | None = None) -> Evaluate:
    zone = None if zone_term is None else _load_zone(zone_term.value)
    expectation = f"'{type_name}' needs text such as '{EXAMPLES_BY_TYPE_NAME[type_name]}'"
    if term.is_constant:
        if (converted := _convert_value(type_name, term.value, zone)) is None:
            raise InvalidRule(f"{expectation}; got {abbreviate(term.value)}")
        return lambda data, meter: converted

    def run(data: Any, meter: CostMeter) -> TypedText:
        value = term.run(data, meter)
        meter.charge_scan(value)
        if (result := _convert_value(type_name, value, zone)) is None:
            raise EvaluationError(f"{expectation}, but {describe_operand(value, term, data, meter)}")
        return result

    return run


def _load_zone(name: Any) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, TypeError, OSError:
        raise InvalidRule(
            f"the second argument of 'datetime' must be an IANA time zone, such as 'Europe/Berlin'; "
            f"got {abbreviate(name)}"
        ) from None


def compile_list(*items: Term) -> Evaluate:
    return lambda data, meter: [item.run(data, meter) for item in items]


def _compile_cat(*parts: Term) -> Evaluate:
    get_parts = compile_list(*parts)
    return lambda data, meter: join_values(get_parts(data, meter), "", meter)


def _compile_substr(source: Term, start: Term, length: Term | None = None) -> Evaluate:
    def evaluate_index(term: Term, data: Any, meter: CostMeter) -> int:
        # Bounded first, because `int` would write out every digit of a Decimal's exponent.
        return int(
            max(-_MAX_INDEX, min(require_number(term.run(data, meter), "substr", term, data, meter), _MAX_INDEX))
        )

    def run(data: Any, meter: CostMeter) -> str:
        text = to_text(source.run(data, meter), meter)[evaluate_index(start, data, meter) :]
        meter.charge(len(text))
        return text if length is None else text[: evaluate_index(length, data, meter)]

    return run


def _compile_merge(*parts: Term) -> Evaluate:
    def run(data: Any, meter: CostMeter) -> list[Any]:
        merged: list[Any] = []
        for part in parts:
            value = part.run(data, meter)
            items = value if isinstance(value, list) else [value]
            meter.check_size(2 * (len(merged) + len(items)))  # An item and its comma take at least two bytes.
            meter.charge(WORK_PER_ITEM * len(items))
            merged += items
        return merged

    return run


def _compile_object(*keys_and_values: Term) -> Evaluate:
    keys, values = [term.value for term in keys_and_values[::2]], keys_and_values[1::2]
    if len(keys) != len(values) or not all(type(key) is str for key in keys) or len(set(keys)) < len(keys):
        raise InvalidRule("""'object' takes distinct literal keys, each followed by its value: {"object": ["id", 1]}""")
    get_values = compile_list(*values)

    def run(data: Any, meter: CostMeter) -> dict[str, Any]:
        meter.charge(WORK_PER_ITEM * len(keys))
        return dict(zip(keys, get_values(data, meter), strict=True))

    return run


def _compile_in(item_term: Term, container_term: Term) -> Evaluate:
    get_item, get_container = item_term.run, container_term.run
    is_text_list = isinstance(container_term.value, list) and all(
        type(item) is str and len(item) < _MAX_CHOICE_CHARS for item in container_term.value
    )
    choices = frozenset(container_term.value) if is_text_list else None

    def run(data: Any, meter: CostMeter) -> bool:
        value = get_item(data, meter)
        if choices is not None and type(value) not in TYPED_TEXT_TYPES:
            return isinstance(value, str) and value in choices
        container = get_container(data, meter)
        if isinstance(container, str):
            meter.charge(len(container))
            return bool(container) and to_text(value, meter) in container
        if not isinstance(container, list):
            return False
        # Python's `in` would take true for 1, and compare typed values as text.
        if (
            isinstance(value, list | dict)
            or value in (0, 1)
            or type(value) in TYPED_TEXT_TYPES
            or not TYPED_TEXT_TYPES.isdisjoint(map(type, container))
        ):
            meter.charge(WORK_PER_TERM * len(container))
            return any(is_strictly_equal(value, item, meter) for item in container)
        # Strings are compared many bytes at a time and usually differ early, so the charge is lower.
        meter.charge((WORK_PER_ITEM + (len(value) // WORK_PER_TERM if isinstance(value, str) else 0)) * len(container))
        return value in container

    return run


def _compile_missing_some(min_count: Term, paths: Term) -> Evaluate:
    def run(data: Any, meter: CostMeter) -> list[Any]:
        count = require_number(min_count.run(data, meter), "missing_some", min_count, data, meter)
        candidates = paths.run(data, meter)
        candidates = candidates if isinstance(candidates, list) else [candidates]
        absent = find_missing_paths(candidates, data, meter)
        return [] if len(candidates) - len(absent) >= count else absent

    return run


def _compile_loop_source(source: Term, body: Term) -> Callable[[Any, CostMeter], list[Any]]:
    """Return a function that gets a loop's items and charges for all iterations. A non-list has no items."""
    work_per_item = WORK_PER_TERM * sum(1 for _ in body.walk())

    def get_items(data: Any, meter: CostMeter) -> list[Any]:
        items = source.run(data, meter)
        if not isinstance(items, list):
            return []
        meter.charge(work_per_item * len(items))
        return items

    return get_items


def _compile_map(source: Term, body: Term) -> Evaluate:
    get_items, apply = _compile_loop_source(source, body), body.run

    def run(data: Any, meter: CostMeter) -> list[Any]:
        results, min_bytes = [], 0
        for item in get_items(data, meter):
            result = apply(item, meter)
            if isinstance(result, str | list):
                min_bytes += len(result)
                meter.check_size(min_bytes)
            results.append(result)
        return results

    return run


def _compile_filter(source: Term, body: Term) -> Evaluate:
    get_items, test = _compile_loop_source(source, body), body.run
    return lambda data, meter: [item for item in get_items(data, meter) if is_truthy(test(item, meter))]


def _compile_reduce(source: Term, body: Term, initial: Term | None = None) -> Evaluate:
    get_items, combine = _compile_loop_source(source, body), body.run

    def run(data: Any, meter: CostMeter) -> Any:
        accumulator = initial.run(data, meter) if initial else None
        for item in get_items(data, meter):
            accumulator = combine({"current": item, "accumulator": accumulator}, meter)
        return accumulator

    return run


def _compile_all(source: Term, body: Term) -> Evaluate:
    get_items, test = _compile_loop_source(source, body), body.run

    def run(data: Any, meter: CostMeter) -> bool:
        items = get_items(data, meter)
        return bool(items) and all(is_truthy(test(item, meter)) for item in items)

    return run


def _compile_some(expected: bool, source: Term, body: Term) -> Evaluate:
    get_items, test = _compile_loop_source(source, body), body.run
    return lambda data, meter: any(is_truthy(test(item, meter)) for item in get_items(data, meter)) is expected


class Operator(NamedTuple):
    compile: Callable[..., Evaluate]
    """Takes one `Term` for each argument."""
    min_argument_count: int
    max_argument_count: int | None
    is_metered: bool = False
    """Whether it loops or builds a value, so that its cost and result need checking."""


OPERATORS = {
    "var": Operator(compile_var, 0, 2),
    "missing": Operator(compile_missing, 0, None, is_metered=True),
    "missing_some": Operator(_compile_missing_some, 2, 2, is_metered=True),
    "if": Operator(_compile_if, 0, None),
    "?:": Operator(_compile_if, 3, 3),
    "and": Operator(partial(_compile_short_circuit, False), 1, None),
    "or": Operator(partial(_compile_short_circuit, True), 1, None),
    "!": Operator(partial(_compile_truth_test, False), 1, 1),
    "!!": Operator(partial(_compile_truth_test, True), 1, 1),
    "==": Operator(partial(_compile_equality, is_loosely_equal, True), 2, 2),
    "!=": Operator(partial(_compile_equality, is_loosely_equal, False), 2, 2),
    "===": Operator(partial(_compile_equality, is_strictly_equal, True), 2, 2),
    "!==": Operator(partial(_compile_equality, is_strictly_equal, False), 2, 2),
    "<": Operator(partial(_compile_ordering, "<", lt), 2, 3),
    "<=": Operator(partial(_compile_ordering, "<=", le), 2, 3),
    ">": Operator(partial(_compile_ordering, ">", gt), 2, 2),
    ">=": Operator(partial(_compile_ordering, ">=", ge), 2, 2),
    "+": Operator(partial(compile_arithmetic, "+"), 1, None),
    "-": Operator(partial(compile_arithmetic, "-"), 1, 2),
    "*": Operator(partial(compile_arithmetic, "*"), 1, None),
    "/": Operator(partial(compile_arithmetic, "/"), 2, 2),
    "%": Operator(partial(compile_arithmetic, "%"), 2, 2),
    "min": Operator(partial(_compile_extremum, "min", lt), 1, None),
    "max": Operator(partial(_compile_extremum, "max", gt), 1, None),
    "decimal": Operator(partial(_compile_conversion, "decimal"), 1, 1),
    "date": Operator(partial(_compile_conversion, "date"), 1, 1),
    "datetime": Operator(partial(_compile_conversion, "datetime"), 1, 2),
    "time": Operator(partial(_compile_conversion, "time"), 1, 1),
    "duration": Operator(partial(_compile_conversion, "duration"), 1, 1),
    "in": Operator(_compile_in, 2, 2),
    "cat": Operator(_compile_cat, 0, None, is_metered=True),
    "substr": Operator(_compile_substr, 2, 3, is_metered=True),
    "merge": Operator(_compile_merge, 0, None, is_metered=True),
    "object": Operator(_compile_object, 0, None, is_metered=True),
    "map": Operator(_compile_map, 2, 2, is_metered=True),
    "filter": Operator(_compile_filter, 2, 2, is_metered=True),
    "reduce": Operator(_compile_reduce, 2, 3, is_metered=True),
    "all": Operator(_compile_all, 2, 2, is_metered=True),
    "some": Operator(partial(_compile_some, True), 2, 2, is_metered=True),
    "none": Operator(partial(_compile_some, False), 2, 2, is_metered=True),
    "throw": Operator(_compile_throw, 1, 1),
    "require": Operator(_compile_require, 1, 2),
    # A step is pure and may be computed twice, so this only passes its value on.
    "log": Operator(lambda term: term.run, 1, 1),
}

FOREIGN_OPERATORS = {"=": "==", "=>": ">=", "=<": "<=", "<>": "!=", "&&": "and", "||": "or", "not": "!", "any": "some"}
"""Operators of other languages, for which the most similar name would be the wrong suggestion."""
