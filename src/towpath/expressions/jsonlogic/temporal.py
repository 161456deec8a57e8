"""Dates, datetimes, times and durations: reading them from text, comparing them and computing with them."""

import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec

from towpath._util.typed_text import DateText, DateTimeText, DurationText, TimeText, TypedText, create_typed_text

TEMPORAL_TYPES = frozenset({DateText, DateTimeText, TimeText, DurationText})

_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"\d\d:\d\d(:\d\d(\.(?P<fraction>\d+))?)?(Z|[+-]\d\d:\d\d(:\d\d)?)?"
_PATTERNS_BY_TYPE: dict[type[TypedText], re.Pattern[str]] = {
    DateTimeText: re.compile(f"{_DATE}[T ]{_TIME}", re.ASCII),
    DateText: re.compile(_DATE, re.ASCII),
    TimeText: re.compile(_TIME, re.ASCII),
    DurationText: re.compile(r"-?P[\dDTHMS.]+", re.ASCII),
}
_FIRST_CHARS = frozenset("0123456789Pp-")
_MAX_TEXT_CHARS = 64
_MICROSECOND = timedelta(microseconds=1)
_DAY = timedelta(days=1)
INSTANT = "datetime with a time zone"


class SortKey(NamedTuple):
    """Two keys are comparable only if their `kind` is the same."""

    kind: str
    position: date | timedelta
    extra_digits: str = ""
    """The digits of a fraction of a second beyond microseconds, which `datetime` drops."""


def parse_temporal(value: Any) -> TypedText | None:
    """Return `value` if it is temporal, the temporal value that it represents in ISO 8601, or `None`."""
    if type(value) in TEMPORAL_TYPES:
        return value  # type: ignore[no-any-return]
    if type(value) is not str or len(value) > _MAX_TEXT_CHARS or value[:1] not in _FIRST_CHARS:
        return None
    text = value.upper()
    for text_type, pattern in _PATTERNS_BY_TYPE.items():
        if pattern.fullmatch(text):
            parsed = text_type(text)
            try:
                _ = parsed.value
            except ValueError, msgspec.ValidationError:
                return None
            return parsed
    return None


def get_sort_key(text: TypedText) -> SortKey:
    # `DateTimeText.value` would overflow when it converts the first or last day of the calendar to its zone.
    value = text.instant if isinstance(text, DateTimeText) else text.value
    if not isinstance(value, datetime | time):
        return SortKey(text.type_name, value)
    local_time = value if isinstance(value, datetime) else datetime.combine(date.min, value)
    position = local_time.replace(tzinfo=None) - datetime.min - (value.utcoffset() or timedelta())
    match = _PATTERNS_BY_TYPE[type(text)].fullmatch(text)
    extra_digits = ((match and match["fraction"]) or "")[6:].rstrip("0")
    kind = f"{text.type_name} {'without' if value.utcoffset() is None else 'with'} a time zone"
    return SortKey(kind, position, extra_digits)


def compute_temporal(symbol: str, left: Any, right: Any) -> TypedText | int | float | None:
    """Apply `symbol` to operands that are temporal or numbers. Return `None` if it is not defined for their types.

    A duration is elapsed time, as in a timer. Raises `OverflowError` and `ZeroDivisionError`.
    """
    a, b = (operand.value if type(operand) in TEMPORAL_TYPES else operand for operand in (left, right))
    if symbol in "+*" and isinstance(a, timedelta) and not isinstance(b, timedelta):
        a, b = b, a
    match symbol, a, b:
        case "+" | "-", timedelta(), timedelta():
            return create_typed_text(a + b if symbol == "+" else a - b)
        case "+" | "-", datetime(), timedelta():
            start = a.astimezone(UTC) if a.tzinfo else a
            end = start + b if symbol == "+" else start - b
            return create_typed_text(end.astimezone(a.tzinfo) if a.tzinfo else end)
        case "+" | "-", date(), timedelta() if not b % _DAY:
            return create_typed_text(a + b if symbol == "+" else a - b)
        case "-", date(), date():
            left_key, right_key = get_sort_key(left), get_sort_key(right)
            if left_key.kind == right_key.kind:
                return create_typed_text(left_key.position - right_key.position)  # type: ignore[operator]
        case "*", int() | float() | Decimal(), timedelta():
            return create_typed_text(_MICROSECOND * round(b // _MICROSECOND * Fraction(float(a))))
        case "/", timedelta(), int() | float() | Decimal():
            return create_typed_text(_MICROSECOND * round(a // _MICROSECOND / Fraction(float(b))))
        case "/", timedelta(), timedelta():
            return a / b if a % b else a // b
    return None
