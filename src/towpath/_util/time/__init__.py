"""Instants, durations and timer schedules. An instant is an integer of milliseconds since 1970, UTC.

`whenever` loads only when a zone or a month needs it.
"""

from towpath._util.time.durations import add_duration, to_milliseconds
from towpath._util.time.instants import format_instant, parse_instant_ms, read_system_clock_ms
from towpath._util.time.schedules import Schedule, Slot, parse_schedule

__all__ = [
    "Schedule",
    "Slot",
    "add_duration",
    "format_instant",
    "parse_instant_ms",
    "parse_schedule",
    "read_system_clock_ms",
    "to_milliseconds",
]
