"""ISO 8601 durations, as calendar offsets and as elapsed time."""

import re
from datetime import timedelta
from fractions import Fraction
from functools import lru_cache
from math import ceil

from msgspec import Struct

from towpath._util.errors import InvalidValue
from towpath._util.text import abbreviate
from towpath._util.time.instants import LAST_MS, check_range, check_zone, to_zoned_datetime

MAX_DURATION_YEARS = 1_000
_DAY_MS = 86_400_000
_MEAN_MONTH_MS = 2_629_746_000
_MAX_DURATION_MS = MAX_DURATION_YEARS * 12 * _MEAN_MONTH_MS

_AMOUNT = r"(-?\d{1,20}(?:[.,]\d{1,20})?)"
_DURATION = re.compile(
    rf"[+-]?P(?=.)(?:{_AMOUNT}Y)?(?:{_AMOUNT}M)?(?:{_AMOUNT}W)?(?:{_AMOUNT}D)?"
    rf"(?:T(?=.)(?:{_AMOUNT}H)?(?:{_AMOUNT}M)?(?:{_AMOUNT}S)?)?",
    re.ASCII | re.IGNORECASE,
)


class Duration(Struct, frozen=True):
    """`months` and `days` are added on a time zone's calendar, and `exact_ms` is elapsed time."""

    months: int
    days: int
    exact_ms: int

    def add_to(self, start_ms: int, zone: str | None, multiplier: int = 1) -> int | None:
        """Return `start_ms` plus `multiplier` durations, or None after year 9999. One addition avoids drift."""
        if self.months or (self.days and zone):
            try:
                result = to_zoned_datetime(start_ms, zone).add(
                    months=self.months * multiplier, days=self.days * multiplier, disambiguation="compatible"
                )
            except ValueError, OverflowError:
                return None
            ms = result.timestamp(unit="millisecond") + self.exact_ms * multiplier
        else:
            ms = start_ms + (self.days * _DAY_MS + self.exact_ms) * multiplier
        return ms if ms <= LAST_MS else None


def add_duration(ms: int, text: str, zone: str | None = None) -> int:
    """Return the instant `ms` plus the duration `text`, with days and months counted on the calendar of `zone`."""
    return check_range(parse_duration(text).add_to(ms, check_zone(zone)))


def to_milliseconds(value: str | timedelta | int | float) -> int:
    """Convert a duration setting, such as a lease. A number is seconds, and a day is 24 hours."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, str):
        duration = parse_duration(seconds)
        if duration.months:
            raise InvalidValue(
                f"months and years have no fixed length: expected days (P30D) or minutes (PT1M); "
                f"got {abbreviate(value)}"
            )
        return duration.days * _DAY_MS + duration.exact_ms
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds * 1000 <= _MAX_DURATION_MS:
        raise InvalidValue(
            f"expected a duration from zero to {MAX_DURATION_YEARS:,} years, such as 'PT30S', 30 (seconds) "
            f"or a timedelta; got {abbreviate(value)}"
        )
    return max(1, round(seconds * 1000)) if seconds else 0


def parse_duration(text: object, *, allow_negative: bool = False) -> Duration:
    """With `allow_negative`, the whole duration or single components may have a minus sign, as Java writes them."""
    if not isinstance(text, str) or ("-" in text and not allow_negative):
        raise _create_format_error(text)
    return _parse_duration(text.strip())


@lru_cache(maxsize=1024)
def _parse_duration(text: str) -> Duration:
    match = _DURATION.fullmatch(text)
    if not match:
        raise _create_format_error(text)
    sign = -1 if text.startswith("-") else 1
    years, months, weeks, days, hours, minutes, seconds = (
        sign * (int(amount) if amount.isdigit() else Fraction(amount.replace(",", "."))) for amount in match.groups("0")
    )
    months += years * 12
    if months % 1:
        raise InvalidValue(f"part of a month has no fixed length: expected days, such as P45D; got {abbreviate(text)}")
    days += weeks * 7
    exact_ms = ceil((days - int(days)) * _DAY_MS + ((hours * 60 + minutes) * 60 + seconds) * 1000)
    duration = Duration(int(months), int(days), exact_ms)
    if abs(duration.months) * _MEAN_MONTH_MS + abs(duration.days) * _DAY_MS + abs(exact_ms) > _MAX_DURATION_MS:
        raise InvalidValue(
            f"expected a duration of at most {MAX_DURATION_YEARS:,} years, such as P1Y; got {abbreviate(text)}"
        )
    return duration


def _create_format_error(text: object) -> InvalidValue:
    is_negative = isinstance(text, str) and text.upper().startswith(("-P", "P-", "PT-"))
    expected = "a duration that is not negative" if is_negative else "an ISO 8601 duration"
    return InvalidValue(f"expected {expected}, such as PT30S, PT15M, PT2H or P3D; got {abbreviate(text)}")
