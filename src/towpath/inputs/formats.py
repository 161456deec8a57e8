"""The values of `format` whose text becomes a typed value: a decimal, date, datetime, time or duration."""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

import msgspec

from towpath._util.json_documents import format_json_value
from towpath._util.typed_text import DateTimeText, TypedText, create_typed_text
from towpath._util.values import MAX_INTEGER_DIGITS

TYPED_FORMATS: dict[str, tuple[type, str]] = {
    "decimal": (Decimal, "a decimal number such as 12.50"),
    "date": (date, "a date such as 2030-01-31"),
    "date-time": (datetime, "a date and time such as 2030-01-31T09:00:00Z"),
    "time": (time, "a time such as 09:30:00"),
    "duration": (timedelta, "a duration in weeks, days, hours, minutes and seconds, such as P1DT12H"),
}
VALUE_KEYWORDS = {"x-maxDigits": "an integer", "x-decimalPlaces": "an integer", "x-timeZone": "true or false"}
"""The keywords for constraints that JSON Schema lacks, and the type of their argument."""

_DECIMAL = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]{1,9})?")
_WEEKS = re.compile(r"P([0-9]{1,8})W")
_BOUNDS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "exclusiveMinimum": (operator.gt, "greater than"),
    "exclusiveMaximum": (operator.lt, "less than"),
    "multipleOf": (lambda value, factor: not Fraction(value) % Fraction(factor), "a multiple of"),
}
CONSTRAINT_KEYWORDS = frozenset({*VALUE_KEYWORDS, *_BOUNDS})
"""The keywords that `find_violated_constraint` checks."""


def parse_typed_value(text: str, format_name: str) -> TypedText:
    """Return the value that the library stores for the Python object that `text` denotes, or raise `ValueError`."""
    python_type, description = TYPED_FORMATS[format_name]
    if isinstance(text, DateTimeText) and python_type is datetime:
        return text  # Parsing would lose its IANA time zone.
    plain = str.__str__(text)
    try:
        if python_type is Decimal:
            return create_typed_text(_parse_decimal(plain))
        if python_type is timedelta and (weeks := _WEEKS.fullmatch(plain)):
            return create_typed_text(timedelta(weeks=int(weeks[1])))
        return create_typed_text(msgspec.convert(plain, python_type))
    except ValueError, ArithmeticError, msgspec.ValidationError:
        raise ValueError(f"expected {description}, got {format_json_value(plain)}") from None


def find_violated_constraint(text: TypedText, schema: dict[str, Any]) -> str | None:
    """Check the constraints of `schema` that a JSON Schema validator does not apply to text."""
    value = text.value
    if isinstance(value, datetime | time) and schema.get("x-timeZone") == (value.tzinfo is None):
        return f"must {'' if value.tzinfo is None else 'not '}have a UTC offset, got {text}"
    if not isinstance(value, Decimal):
        return None
    for keyword, (is_satisfied, description) in _BOUNDS.items():
        if keyword in schema and not is_satisfied(value, Decimal(str(schema[keyword]))):
            return f"must be {description} {schema[keyword]}, got {text}"
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    whole_digits, places = len(whole.lstrip("0")), len(fraction.rstrip("0"))
    if places > schema.get("x-decimalPlaces", places):
        return f"must have at most {schema['x-decimalPlaces']} decimal places, got {text}"
    if "x-maxDigits" in schema and whole_digits + schema.get("x-decimalPlaces", places) > schema["x-maxDigits"]:
        return f"must have at most {schema['x-maxDigits']} digits, including its decimal places, got {text}"
    return None


def _parse_decimal(text: str) -> Decimal:
    if len(text) > MAX_INTEGER_DIGITS or not _DECIMAL.fullmatch(text):
        raise ValueError(text)
    if abs((number := Decimal(text)).adjusted()) > MAX_INTEGER_DIGITS:
        raise ValueError(text)
    return number
