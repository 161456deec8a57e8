"""Computes when a timer is due, and which missed occurrences fire after an outage.

A schedule is immutable and shared. A running timer stores only its `Slot`.
"""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from datetime import datetime, timedelta
from functools import lru_cache

from towpath._util.errors import InvalidValue
from towpath._util.result_struct import ResultStruct
from towpath._util.text import abbreviate
from towpath._util.time.cron import CronExpression
from towpath._util.time.durations import Duration, parse_duration
from towpath._util.time.instants import (
    LAST_MS,
    MILLISECOND,
    ZonedInstant,
    check_range,
    check_zone,
    find_next_transition_ms,
    local_datetime_to_ms,
    parse_instant_ms,
    parse_zoned_instant,
    to_local_datetime,
)

_REPEATS = re.compile(r"R(\d{0,18})\s*/(.*)", re.ASCII | re.IGNORECASE | re.DOTALL)
# A zone name may contain a slash too, but no digit or duration follows that.
_START_SEPARATOR = re.compile(r"/(?=\s*(?:\d|[+-]?PT?[\d-]))", re.ASCII | re.IGNORECASE)
_CYCLE_EXAMPLES = "R/PT1H, R3/2030-01-31T09:00Z/P1D or a cron expression such as '0 9 * * MON-FRI'"
MAX_TEXT_CHARS = 1_000
_MIN_MISFIRE_THRESHOLD_MS, _MAX_MISFIRE_THRESHOLD_MS = 2_000, 30_000


class Slot(ResultStruct, frozen=True, array_like=True):
    """One occurrence of a timer. It is stored as an array, so new fields go at the end.

    Attributes:
        due_ms: When the occurrence is due, in milliseconds since 1970.
        armed_ms: When the timer started.
        index: The number of the occurrence, from 1. Skipped occurrences count, except those of a cron expression.
        behind: How many missed occurrences have fired since the timer fell behind.
    """

    due_ms: int
    armed_ms: int
    index: int = 1
    behind: int = 0


class Schedule(ABC):
    count: int | None
    """The number of occurrences, or None if it is unlimited."""
    is_cycle = True

    def has_ended(self, now_ms: int) -> bool:
        """Return whether this is a cycle with fixed times that are all before `now_ms`."""
        return False

    def get_first_slot(self, now_ms: int) -> Slot:
        """Return the first occurrence. A past date keeps its time, and a cycle that has ended is due at once."""
        if self.has_ended(now_ms):
            return Slot(now_ms, now_ms, self.count or 1)
        slot = self._get_next_slot(Slot(now_ms, now_ms, 0))
        return Slot(check_range(slot.due_ms if slot else None), now_ms, slot.index if slot else 1)

    def advance(self, slot: Slot, now_ms: int, max_catch_up_fires: int | None) -> tuple[bool, Slot | None]:
        """Return whether `slot` fires, and the next occurrence to wait for, if there is one."""
        next_slot = self._get_next_slot(slot)
        if next_slot is None or next_slot.due_ms > now_ms or slot.due_ms > now_ms:
            return not (max_catch_up_fires == 0 and self.is_cycle and _is_missed(slot, next_slot, now_ms)), next_slot
        behind = slot.behind + 1
        if max_catch_up_fires is None or behind < max_catch_up_fires:
            return True, Slot(next_slot.due_ms, next_slot.armed_ms, next_slot.index, behind)
        # Skip the backlog with the last permitted firing. Otherwise its final occurrence would count as late, and fire.
        return behind == max_catch_up_fires, self._find_slot_after(slot, now_ms)

    @abstractmethod
    def _get_next_slot(self, slot: Slot) -> Slot | None: ...

    def _find_slot_after(self, slot: Slot, now_ms: int) -> Slot | None:
        """Return the first occurrence after `now_ms`, given the overdue `slot`."""
        return None


def _is_missed(slot: Slot, next_slot: Slot | None, now_ms: int) -> bool:
    """A busy scheduler fires late without any outage, so a delay of up to a quarter of the interval is on time."""
    interval_ms = next_slot.due_ms - slot.due_ms if next_slot else (slot.due_ms - slot.armed_ms) // slot.index
    return now_ms - slot.due_ms > min(max(interval_ms // 4, _MIN_MISFIRE_THRESHOLD_MS), _MAX_MISFIRE_THRESHOLD_MS)


class _Date(Schedule):
    count = 1
    is_cycle = False

    def __init__(self, due_ms: int) -> None:
        self._due_ms = due_ms

    def _get_next_slot(self, slot: Slot) -> Slot | None:
        return None if slot.index else Slot(self._due_ms, slot.armed_ms)


class _Interval(Schedule):
    def __init__(self, duration: Duration, zone: str | None, count: int | None, *, is_cycle: bool = True) -> None:
        self.is_cycle = is_cycle
        self._duration = duration
        self._zone = zone
        self.count = count

    def _create_slot(self, armed_ms: int, index: int) -> Slot | None:
        if self.count is not None and index > self.count:
            return None
        due_ms = self._compute_due_ms(armed_ms, index)
        return None if due_ms is None else Slot(due_ms, armed_ms, index)

    def _compute_due_ms(self, armed_ms: int, index: int) -> int | None:
        return self._duration.add_to(armed_ms, self._zone, index)

    def _get_next_slot(self, slot: Slot) -> Slot | None:
        return self._create_slot(slot.armed_ms, slot.index + 1)

    def _find_slot_after(self, slot: Slot, now_ms: int) -> Slot | None:
        def is_in_future(index: int) -> bool:
            candidate = self._create_slot(slot.armed_ms, index)
            return candidate is None or candidate.due_ms > now_ms

        # Months and days vary in length, so search instead of dividing.
        search_width = 2
        while not is_in_future(slot.index + search_width):
            search_width *= 2
        index = bisect_left(range(slot.index + search_width), True, lo=slot.index, key=is_in_future)
        return self._create_slot(slot.armed_ms, index)


class _AnchoredInterval(_Interval):
    """A cycle whose first occurrence is a fixed start time. Occurrences before the timer is armed are skipped."""

    def __init__(self, start: ZonedInstant, duration: Duration, count: int | None) -> None:
        super().__init__(duration, start.zone, count)
        self._start = start

    def has_ended(self, now_ms: int) -> bool:
        return self._get_next_slot(Slot(now_ms, now_ms, 0)) is None

    def _get_next_slot(self, slot: Slot) -> Slot | None:
        return super()._get_next_slot(slot) if slot.index else self._find_first_slot(slot.armed_ms)

    def _find_first_slot(self, armed_ms: int) -> Slot | None:
        slot = Slot(self._start.ms, armed_ms)
        return slot if slot.due_ms >= armed_ms else self._find_slot_after(slot, armed_ms - 1)

    def _compute_due_ms(self, armed_ms: int, index: int) -> int | None:
        start_ms, zone, offset_ms = self._start
        # Months are counted on the calendar of the start time's own UTC offset.
        local_ms = self._duration.add_to(start_ms + offset_ms, zone, index - 1)
        return None if local_ms is None or local_ms - offset_ms > LAST_MS else local_ms - offset_ms


class _Cron(Schedule):
    count = None

    def __init__(self, expression: CronExpression, zone: str | None) -> None:
        self._expression = expression
        self._zone = zone

    def has_ended(self, now_ms: int) -> bool:
        return self._expression.has_year and self._get_next_slot(Slot(now_ms, now_ms, 0)) is None

    def _get_next_slot(self, slot: Slot) -> Slot | None:
        return self._find_slot_after(slot, slot.due_ms)

    def _find_slot_after(self, slot: Slot, now_ms: int) -> Slot | None:
        find_due_ms = self._find_wildcard_hour_ms if self._expression.has_wildcard_hour else self._find_fixed_hour_ms
        try:
            due_ms = find_due_ms(now_ms)
        except OverflowError, ValueError:  # The match is after year 9999.
            return None
        return None if due_ms is None or due_ms > LAST_MS else Slot(due_ms, slot.armed_ms, slot.index + 1)

    def _find_wildcard_hour_ms(self, after_ms: int) -> int | None:
        """Match every instant by its local time: a repeated time occurs twice, and a skipped time never."""
        start_ms = after_ms + 1
        while True:
            local_start = to_local_datetime(start_ms, self._zone)
            if (match := self._expression.find_next_match(local_start - MILLISECOND)) is None:
                return None
            due_ms = start_ms + (match - local_start) // MILLISECOND
            transition_ms = find_next_transition_ms(start_ms, self._zone)
            if transition_ms is None or due_ms < transition_ms:
                return due_ms
            start_ms = transition_ms

    def _find_fixed_hour_ms(self, after_ms: int) -> int | None:
        """Match every local time once, at its first occurrence."""
        match = self._expression.find_next_match(to_local_datetime(after_ms, self._zone))
        while match is not None:
            if (due_ms := self._resolve_local_time(match)) > after_ms:
                return due_ms
            match = self._expression.find_next_match(match)
        return None

    def _resolve_local_time(self, local_time: datetime) -> int:
        """A time in a DST gap resolves to the end of the gap, so that occurrences keep their order."""
        while to_local_datetime(ms := local_datetime_to_ms(local_time, self._zone), self._zone) != local_time:
            local_time = local_time.replace(second=0) + timedelta(minutes=1)
        return ms


def parse_schedule(
    *,
    date: object = None,
    duration: object = None,
    cycle: object = None,
    zone: object = None,
    allow_negative: bool = False,
) -> Schedule:
    """Return the schedule of a timer with exactly one of a date, a duration and a cycle. Each may come from a variable.

    With `allow_negative`, a negative duration gives a due time in the past instead of an error.
    """
    if (date is None) + (duration is None) + (cycle is None) != 2:
        raise InvalidValue("expected exactly one of a date (2030-01-31), a duration (PT1H) and a cycle (R3/PT1H)")
    for argument in (date, duration, cycle, zone):
        if argument is not None and not (isinstance(argument, str) and len(argument) <= MAX_TEXT_CHARS):
            # The argument cannot be a cache key. The uncached parser raises the specific error.
            return _parse_schedule.__wrapped__(date, duration, cycle, zone, allow_negative)
    return _parse_schedule(date, duration, cycle, zone, allow_negative)


@lru_cache(maxsize=1024)
def _parse_schedule(date: object, duration: object, cycle: object, zone: object, allow_negative: bool) -> Schedule:
    zone = check_zone(zone)
    if date is not None:
        return _Date(parse_instant_ms(date, zone))
    if duration is not None:
        return _Interval(parse_duration(duration, allow_negative=allow_negative), zone, count=1, is_cycle=False)
    reason = ""
    if isinstance(cycle, str) and len(cycle) <= MAX_TEXT_CHARS:
        if repeats := _REPEATS.fullmatch(cycle.strip()):
            return _parse_repeating_interval(repeats, zone)
        try:
            return _Cron(CronExpression(cycle), zone)
        except InvalidValue as error:
            reason = f" ({error})"
    raise InvalidValue(f"expected {_CYCLE_EXAMPLES}; got {abbreviate(cycle)}{reason}")


def _parse_repeating_interval(repeats: re.Match[str], zone: str | None) -> Schedule:
    """Parse `Rn/duration`, `Rn/start/duration` or `Rn/start/end`."""
    count = int(repeats[1]) if repeats[1] else None
    *start_text, length_text = _START_SEPARATOR.split(repeats[2], maxsplit=1)
    start = parse_zoned_instant(start_text[0], zone) if start_text else None
    if start and length_text.lstrip()[:1].isdigit():
        step = Duration(0, 0, max(0, parse_instant_ms(length_text, start.zone) - start.ms))
    else:
        step = parse_duration(length_text)
    if count == 0 or step == Duration(0, 0, 0):
        raise InvalidValue(
            f"expected a cycle with a length and a count above zero, such as R3/PT1H; got {abbreviate(repeats[0])}"
        )
    return _AnchoredInterval(start, step, count) if start else _Interval(step, zone, count)
