"""Cron expressions: parsing, and the next local time that matches. Time zones are the schedule's concern.

Five fields follow Unix cron. Six start with seconds and follow Spring's `CronExpression`. A seventh is the year.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable
from datetime import MAXYEAR, date, datetime, time, timedelta
from typing import NamedTuple
lazy from calendar import SATURDAY, SUNDAY, monthrange

from towpath._util.errors import InvalidValue
from towpath._util.text import abbreviate

WEEKDAY_NAMES = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_MONTH_NAMES = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_MACROS = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * 0",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}
# The longest interval between two matches is 40 years: 29 February on a given weekday, across a century year.
_SEARCH_YEARS = 41
_TERM = re.compile(r"(?:[*?]|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>\d+))?", re.ASCII)
_LAST_DAY = re.compile(r"L(?:-(?P<offset>[12]?\d|30))?(?P<workday>W)?(?:/0*[1-9]\d*)?", re.ASCII)
_NTH_WEEKDAY = re.compile(r"(?P<weekday>\w+)(?:L|#0*(?P<nth>[1-5]))", re.ASCII)


class _Field(NamedTuple):
    label: str
    minimum: int
    maximum: int
    names: tuple[str, ...] = ()
    """The names of the values from `minimum` on."""

    def parse_value(self, text: str) -> int:
        if text in self.names:
            return self.minimum + self.names.index(text)
        if text.isascii() and text.isdigit() and self.minimum <= int(text) <= self.maximum:
            return int(text)
        raise InvalidValue(f"the {self.label} must be from {self.minimum} to {self.maximum}, not {abbreviate(text)}")

    def parse_term(self, term: str) -> list[int]:
        """Parse `*`, a value or a range, with an optional step. A descending range wraps around."""
        match = _TERM.fullmatch(term)
        if not match or (step := int(match["step"] or 1)) == 0:
            raise InvalidValue(f"the {self.label} {abbreviate(term)} is no value, range or step")
        values = range(self.minimum, self.maximum + 1)
        first = self.parse_value(match["first"]) if match["first"] else self.minimum
        if match["last"]:
            last = self.parse_value(match["last"])
        else:
            last = first if match["first"] and not match["step"] else self.maximum
        if first <= last:
            return list(range(first, last + 1, step))
        cycle = values[: len(self.names) or None]  # As the weekday 7 repeats 0, it is not part of the cycle.
        return [*range(first, cycle.stop), *range(cycle.start, last + 1)][::step]

    def parse_list(self, text: str) -> list[int]:
        return sorted({value for term in text.split(",") for value in self.parse_term(term)})


_SECOND, _MINUTE, _HOUR = _Field("second", 0, 59), _Field("minute", 0, 59), _Field("hour", 0, 23)
_DAY, _MONTH = _Field("day of month", 1, 31), _Field("month", 1, 12, _MONTH_NAMES)
_WEEKDAY, _YEAR = _Field("day of week", 0, 7, WEEKDAY_NAMES), _Field("year", 1970, 2199)
_QUARTZ_WEEKDAY = _Field("day of week", 1, 7, WEEKDAY_NAMES)


class _DaysOfMonth:
    def __init__(self, text: str) -> None:
        self._days: set[tuple[int, bool]] = set()
        """A day, where 0 and below count back from the last, and whether it moves to the nearest workday."""
        for term in text.split(","):
            if match := _LAST_DAY.fullmatch(term):
                self._days.add((-int(match["offset"] or 0), bool(match["workday"])))
            elif term.endswith("W"):
                self._days.add((_DAY.parse_value(term[:-1]), True))
            else:
                self._days.update((day, False) for day in _DAY.parse_term(term))

    def select_days(self, first_weekday: int, day_count: int) -> set[int]:
        selected = set()
        for number, moves_to_workday in self._days:
            day = number if number > 0 else day_count + number
            if not 1 <= day <= day_count:
                continue
            weekday = (first_weekday + day - 1) % 7
            if moves_to_workday and weekday == SATURDAY:
                day += -1 if day > 1 else 2
            elif moves_to_workday and weekday == SUNDAY:
                day += 1 if day < day_count else -2
            selected.add(day)
        return selected


class _DaysOfWeek:
    def __init__(self, text: str) -> None:
        self._weekdays: set[tuple[int, int | None]] = set()
        """A weekday from Sunday = 0, and the index of its occurrence in the month, or `None` for all of them."""
        for term in text.split(","):
            if match := _NTH_WEEKDAY.fullmatch(term):
                self._weekdays.add((_WEEKDAY.parse_value(match["weekday"]), int(match["nth"] or 0) - 1))
            else:
                self._weekdays.update((weekday, None) for weekday in _WEEKDAY.parse_term(term))

    def select_days(self, first_weekday: int, day_count: int) -> set[int]:
        selected: set[int] = set()
        for weekday, index in self._weekdays:
            days = range((weekday - 1 - first_weekday) % 7 + 1, day_count + 1, 7)
            selected.update(days if index is None else days[index:][:1])
        return selected


class CronExpression:
    def __init__(self, text: str) -> None:
        """Raise `InvalidValue`, whose message is only the reason, if `text` is malformed or never matches."""
        text = text.strip().upper()
        fields = _MACROS.get(text, text).split()
        if not 5 <= len(fields) <= 7:
            raise InvalidValue(f"a cron expression has 5 to 7 fields, not {len(fields)}")
        is_unix = len(fields) == 5
        second, minute, hour, day, month, weekday, year = (*["0"] * is_unix, *fields, "*")[:7]
        if len(fields) == 7 and has_weekday_numbers(weekday):
            raise InvalidValue("with a year field, write weekdays as names, because Quartz numbers them differently")
        if not is_unix:
            weekday = weekday.replace("*/", "1-7/")  # Spring's week starts on Monday.
        self._seconds, self._minutes = _SECOND.parse_list(second), _MINUTE.parse_list(minute)
        self._hours, self._months = _HOUR.parse_list(hour), _MONTH.parse_list(month)
        self._years = None if year == "*" else _YEAR.parse_list(year)
        self._days, self._weekdays = _DaysOfMonth(day), _DaysOfWeek(weekday)
        self._matches_either_day = is_unix and day[0] not in "*?" and weekday[0] not in "*?"
        self._days_by_month_shape: dict[tuple[int, int], list[int]] = {}
        self.has_wildcard_hour = hour.startswith("*") or len(self._hours) == 24
        self.has_year = self._years is not None
        if self.find_next_match(datetime(_YEAR.minimum - 1, 12, 31, 23, 59, 59)) is None:
            raise InvalidValue("it never occurs")

    def find_next_match(self, after: datetime) -> datetime | None:
        """Return the first matching local time later than `after`. Raise `OverflowError` at the end of year 9999."""
        start = after.replace(microsecond=0) + timedelta(seconds=1)
        for day in self._iterate_dates(start.date()):
            if (match := self._find_time(start.time() if day == start.date() else time.min)) is not None:
                return datetime.combine(day, match)
        return None

    def _iterate_dates(self, start: date) -> Iterable[date]:
        for year in self._years or range(start.year, min(start.year + _SEARCH_YEARS, MAXYEAR) + 1):
            for month in self._months:
                if (year, month) >= (start.year, start.month):
                    dates = (date(year, month, day) for day in self._select_days(*monthrange(year, month)))
                    yield from (candidate for candidate in dates if candidate >= start)

    def _select_days(self, first_weekday: int, day_count: int) -> list[int]:
        shape = first_weekday, day_count
        if shape not in self._days_by_month_shape:
            days, weekdays = self._days.select_days(*shape), self._weekdays.select_days(*shape)
            self._days_by_month_shape[shape] = sorted(days | weekdays if self._matches_either_day else days & weekdays)
        return self._days_by_month_shape[shape]

    def _find_time(self, start: time) -> time | None:
        for hour in _slice_from(self._hours, start.hour):
            for minute in _slice_from(self._minutes, start.minute if hour == start.hour else 0):
                is_start_minute = (hour, minute) == (start.hour, start.minute)
                if seconds := _slice_from(self._seconds, start.second if is_start_minute else 0):
                    return time(hour, minute, seconds[0])
        return None


def _slice_from(sorted_values: list[int], minimum: int) -> list[int]:
    return sorted_values[bisect_left(sorted_values, minimum) :]


def has_weekday_numbers(weekday_field: str) -> bool:
    """Return whether the field depends on the numbering of weekdays, in which Spring and Quartz differ."""
    return re.search(r"(?:^|[,-])\d|(?:^|,)[^,-]*/", weekday_field) is not None


def convert_quartz_weekdays(weekday_field: str) -> str:
    """Rewrite Quartz's day-of-week field, in which Sunday is 1, with weekday names."""
    terms = []
    for term in weekday_field.upper().split(","):
        if match := _NTH_WEEKDAY.fullmatch(term):
            name = WEEKDAY_NAMES[_QUARTZ_WEEKDAY.parse_value(match["weekday"]) - 1]
            terms.append(name + term[match.end("weekday") :])
        else:
            terms += [WEEKDAY_NAMES[value - 1] for value in _QUARTZ_WEEKDAY.parse_term("7" if term == "L" else term)]
    return ",".join(terms)
