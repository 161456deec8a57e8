"""Parses and formats instants, and converts them to and from local times."""

import re
from datetime import UTC, datetime, time, timedelta
from functools import lru_cache
from time import time_ns
from typing import NamedTuple

lazy from whenever import Instant, PlainDateTime, ZonedDateTime

from towpath._util.errors import InvalidValue
from towpath._util.text import abbreviate

MILLISECOND = timedelta(milliseconds=1)
_EPOCH = datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=UTC)
FIRST_MS = (datetime.min - _EPOCH) // MILLISECOND
LAST_MS = (datetime.max - _EPOCH) // MILLISECOND

# This is stricter than `fromisoformat`, which reads "2030-01-01+02:00" as 02:00.
_DATE_TIME = re.compile(
    r"(?P<wall>(\d{4}-\d\d-\d\d|\d{8})([T ]\d\d(:?\d\d(:?\d\d([.,]\d+)?)?)?)?)"
    r"(?(3) ?(?P<offset>Z|[+-]\d\d(:?[0-5]\d(:[0-5]\d)?)?)?)",
    re.ASCII,
)
# Java appends a zone in brackets, and FEEL after "@".
_ZONE_SUFFIX = re.compile(r"(?P<date_time>[^\[@]*)(?:\[(?P<java>[^\]]+)\]|@(?P<feel>.+))")
_FIXED_OFFSET_ZONE = re.compile(r"Z|(?:UTC|GMT)?(?P<sign>[+-])(?P<hours>[01]?\d)(?::?(?P<minutes>[0-5]\d))?", re.ASCII)


class ZonedInstant(NamedTuple):
    ms: int
    zone: str | None
    """The zone that the text names, else the default zone."""
    offset_ms: int
    """The UTC offset in the text, if `zone` is `None`."""


def parse_instant_ms(text: object, zone: str | None = None) -> int:
    """Read an ISO 8601 date or date-time. One with no offset or zone suffix is read in `zone`, by default UTC."""
    return parse_zoned_instant(text, zone).ms


def parse_zoned_instant(text: object, zone: str | None) -> ZonedInstant:
    zone, suffix_offset = check_zone(zone), ""
    date_time = text.strip() if isinstance(text, str) else ""
    if suffix := _ZONE_SUFFIX.fullmatch(date_time):
        date_time, zone_name = suffix["date_time"], suffix["java"] or suffix["feel"]
        if fixed := _FIXED_OFFSET_ZONE.fullmatch(zone_name):
            zone, suffix_offset = None, f"{fixed['sign'] or '+'}{fixed['hours'] or '':0>2}:{fixed['minutes'] or '00'}"
        else:
            zone = check_zone(zone_name)
    reason = ""
    if match := _DATE_TIME.fullmatch(date_time.upper()):
        try:
            parsed = datetime.fromisoformat(match["wall"])
            if offset := match["offset"] or suffix_offset:
                parsed = parsed.replace(tzinfo=time.fromisoformat("00:00" + offset).tzinfo)
            ms = (parsed - _EPOCH_UTC) // MILLISECOND if offset else local_datetime_to_ms(parsed, zone)
        except ValueError as error:
            reason = f" ({error})"
        else:
            return ZonedInstant(
                check_range(ms), zone, 0 if zone else local_datetime_to_ms(parsed.replace(tzinfo=None), None) - ms
            )
    raise InvalidValue(
        f"expected an ISO 8601 date or time, such as 2030-01-31 or 2030-01-31T09:00:00Z; got {abbreviate(text)}{reason}"
    )


@lru_cache(maxsize=1)  # The steps of a batch share their millisecond.
def format_instant(ms: int) -> str:
    """Return ISO 8601 text in UTC, with milliseconds where there are any."""
    return (_EPOCH + MILLISECOND * ms).isoformat("T", "milliseconds" if ms % 1000 else "seconds") + "Z"


def check_range(ms: int | None) -> int:
    if ms is None or not FIRST_MS <= ms <= LAST_MS:
        raise InvalidValue("expected a time within the years 1 to 9999, such as 2030-01-31T09:00:00Z")
    return ms


def check_zone(zone: object) -> str | None:
    """Return the name of a valid IANA time zone, or None for UTC."""
    if zone is None or zone == "UTC":
        return None
    if isinstance(zone, str):
        try:
            to_zoned_datetime(0, zone.strip())
        except ValueError:
            pass
        else:
            return zone.strip()
    raise InvalidValue(f"expected an IANA time zone, such as Europe/Berlin or UTC; got {abbreviate(zone)}")


def to_zoned_datetime(ms: int, zone: str | None) -> ZonedDateTime:
    return Instant.from_timestamp(ms, unit="millisecond").to_tz("UTC" if zone is None else zone)


def to_local_datetime(ms: int, zone: str | None) -> datetime:
    """Return the naive local time of the instant `ms` in `zone`."""
    return _EPOCH + MILLISECOND * ms if zone is None else to_zoned_datetime(ms, zone).to_plain().to_stdlib()


def local_datetime_to_ms(local_time: datetime, zone: str | None) -> int:
    """Return the first instant with this local time. A time in a DST gap is shifted by the length of the gap."""
    if zone is None:
        return (local_time - _EPOCH) // MILLISECOND
    return PlainDateTime(local_time).assume_tz(zone, disambiguation="compatible").timestamp(unit="millisecond")


def find_next_transition_ms(ms: int, zone: str | None) -> int | None:
    """Return the first instant after `ms` at which the UTC offset of `zone` may change."""
    transition = None if zone is None else to_zoned_datetime(ms, zone).next_transition()
    return None if transition is None else transition.timestamp(unit="millisecond")


def read_system_clock_ms() -> int:
    return time_ns() // 1_000_000
