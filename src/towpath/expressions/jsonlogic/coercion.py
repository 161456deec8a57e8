"""JavaScript's conversions and equality, which JSONLogic inherits."""

import re
from decimal import Decimal
from math import isfinite
from typing import Any

from towpath._util.errors import InvalidValue
from towpath._util.text import abbreviate
from towpath._util.typed_text import DecimalText, DurationText, TypedText
from towpath._util.values import MAX_INTEGER_DIGITS
from towpath.expressions.jsonlogic.temporal import TEMPORAL_TYPES, get_sort_key, parse_temporal
from towpath.expressions.jsonlogic.terms import WORK_PER_TERM, CostMeter

Number = int | float
ExactNumber = int | Decimal

TYPED_TEXT_TYPES = TEMPORAL_TYPES | {DecimalText}

_NUMERAL = re.compile(r"[+-]?(?:(\d++)|(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?\d++)?)", re.ASCII)
_DECIMAL_TEXT = re.compile(r"-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:E[+-]\d++)?", re.ASCII)
"""Matches the result of `str` for a Decimal."""
_RADIX_NUMERAL = re.compile(r"0(?:x[\da-f]+|o[0-7]+|b[01]+)", re.ASCII | re.IGNORECASE)
_CONTAINERS = (list, dict)


def is_truthy(value: Any) -> bool:
    """False for `false`, `null`, a zero of any type, `""` and `[]`. Unlike in Python, `{}` is true."""
    if type(value) is DecimalText or type(value) is DurationText:
        return bool(value.value)
    return True if value else isinstance(value, dict)


def read_number(value: Any) -> Number | None:
    """Convert `value` to a number, or return None. Text is converted only if it is a decimal numeral."""
    if isinstance(value, str):
        match = _NUMERAL.fullmatch(value.strip())
        if not match:
            return None
        if match[1]:
            return int(match[0]) if len(match[1]) <= MAX_INTEGER_DIGITS else None
        value = float(match[0])
    if isinstance(value, float):
        return value if isfinite(value) else None
    return int(value) if isinstance(value, int) else None


def read_exact_number(value: Any) -> ExactNumber | None:
    """Like `read_number`, but a fraction is a Decimal: all the digits of a numeral, or the shortest ones of a float."""
    if type(value) is DecimalText:
        return value.value
    if type(value) is Decimal:
        return value
    number = read_number(value)
    if not isinstance(number, float):
        return number
    if not isinstance(value, str):
        return Decimal(repr(number))
    # A numeral that is zero as a float may have an exponent that no Decimal can hold.
    return Decimal(value.strip()) if number or "e" not in value.lower() else Decimal(0)


def read_metered_number(value: Any, meter: CostMeter) -> ExactNumber | None:
    number = read_exact_number(value)
    meter.charge_scan(value)
    meter.charge_scan(number)
    return number


def to_text(value: Any, meter: CostMeter) -> str:
    """JavaScript's `String(value)`."""
    if isinstance(value, str):
        return str.__str__(value)
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        meter.charge_scan(value)
        return str(value)
    if isinstance(value, float):
        return _format_float(value)
    return join_values(value, ",", meter) if isinstance(value, list) else "[object Object]"


def join_values(values: list[Any], separator: str, meter: CostMeter, texts_by_id: dict[int, str] | None = None) -> str:
    """JavaScript's `Array.join`, in which null is empty. `texts_by_id` caches inner lists that repeat."""
    texts_by_id = {} if texts_by_id is None else texts_by_id
    texts, size = [], 0
    for value in values:
        if not isinstance(value, list):
            text = "" if value is None else to_text(value, meter)
        elif id(value) in texts_by_id:
            text = texts_by_id[id(value)]
        else:
            text = texts_by_id[id(value)] = join_values(value, ",", meter, texts_by_id)
        size += len(text) + len(separator)
        meter.check_size(size)
        texts.append(text)
    meter.charge(size + WORK_PER_TERM * len(texts))
    return separator.join(texts)


def _format_float(number: float) -> str:
    if not number:
        return "0"
    digits = Decimal(repr(number))
    return format(digits, "f" if 1e-6 <= abs(number) < 1e21 else "e").removesuffix(".0")


def is_strictly_equal(left: Any, right: Any, meter: CostMeter) -> bool:
    """Implement `===`. Lists and objects compare by content, because their identity does not survive a restart."""
    kind = type(left)
    if kind not in _CONTAINERS:
        if kind in TYPED_TEXT_TYPES:
            return _equals_typed(left, right, meter)
        if type(right) in TYPED_TEXT_TYPES:
            return _equals_typed(right, left, meter)
        if kind is str and type(right) is str and len(left) == len(right):
            meter.charge_scan(left)
        return bool(left == right) and (kind is bool) == (type(right) is bool)
    if left is right:
        return True
    if kind is not type(right) or len(left) != len(right):
        return False
    meter.charge(4 * WORK_PER_TERM * len(left))
    if kind is list:
        return all(is_strictly_equal(item, other, meter) for item, other in zip(left, right, strict=True))
    return all(key in right and is_strictly_equal(left[key], right[key], meter) for key in left)


def _equals_typed(typed: TypedText, other: Any, meter: CostMeter) -> bool:
    """Text that parses as the same type is compared by value, because HTTP clients and 0.1.0 supply only text."""
    meter.charge_scan(typed)
    is_number = type(other) in (int, float, DecimalText)
    if type(typed) is DecimalText and type(other) not in TEMPORAL_TYPES:
        meter.charge_scan(other)
        is_comparable = is_number or (type(other) is str and _DECIMAL_TEXT.fullmatch(other) is not None)
        return is_comparable and typed.value == read_exact_number(other)
    if (other_parsed := parse_temporal(other)) is None and not is_number:
        return False
    if other_parsed and type(typed) is not DecimalText:
        key, other_key = get_sort_key(typed), get_sort_key(other_parsed)
        if key.kind == other_key.kind:
            return key == other_key
    raise InvalidValue(f"cannot compare {describe_value(typed)} with {describe_value(other_parsed or other)}")


def describe_value(value: Any) -> str:
    """Quote `value` for an error message, with its type if the text alone does not show it."""
    if not isinstance(value, TypedText):
        return abbreviate(value)
    return f"the {value.type_name if type(value) is DecimalText else get_sort_key(value).kind} {abbreviate(str(value))}"


def is_loosely_equal(left: Any, right: Any, meter: CostMeter) -> bool:
    """Implement `==`."""
    if type(left) in TEMPORAL_TYPES or type(right) in TEMPORAL_TYPES:
        return is_strictly_equal(left, right, meter)
    if type(left) in _CONTAINERS:
        if type(right) in _CONTAINERS:
            return is_strictly_equal(left, right, meter)
        left = to_text(left, meter)
    elif type(right) in _CONTAINERS:
        right = to_text(right, meter)
    if type(left) is str and type(right) is str:
        return is_strictly_equal(left, right, meter)
    if left is None or right is None or not (isinstance(left, str) or isinstance(right, str)):
        return bool(left == right)
    return _to_number(left, meter) == _to_number(right, meter)


def _to_number(value: Any, meter: CostMeter) -> ExactNumber | None:
    """JavaScript's `Number(value)`, with `None` for NaN."""
    if type(value) is not str:
        return read_metered_number(value, meter)
    meter.charge_scan(value)
    text = value.strip()
    return int(text, 0) if _RADIX_NUMERAL.fullmatch(text) else read_metered_number(text or 0, meter)
