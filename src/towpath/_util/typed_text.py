"""Decimals, dates, times and durations inside an instance.

JSON has no such types, so each is held as a `str` subclass: code that expects JSON sees its usual text, and code that
evaluates expressions reads `value`.
"""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, ClassVar
lazy from zoneinfo import ZoneInfo

import msgspec


class TypedText(str):
    """The JSON text of a value whose type JSON lacks. It compares and hashes as text."""

    type_name: ClassVar[str]
    """Stored with the text, so it must never change."""

    @cached_property
    def value(self) -> Any:
        raise NotImplementedError

    @property
    def tag(self) -> str:
        """The type name and zone, from which `restore_typed_text` restores the value."""
        return self.type_name


class DecimalText(TypedText):
    type_name = "decimal"

    @cached_property
    def value(self) -> Decimal:
        return Decimal(self)


class DateText(TypedText):
    type_name = "date"

    @cached_property
    def value(self) -> date:
        return date.fromisoformat(self)


class TimeText(TypedText):
    type_name = "time"

    @cached_property
    def value(self) -> time:
        return time.fromisoformat(self)


class DurationText(TypedText):
    type_name = "duration"

    @cached_property
    def value(self) -> timedelta:
        return msgspec.convert(str(self), timedelta)


class DateTimeText(TypedText):
    type_name = "datetime"
    zone_name = ""
    """The IANA time zone. The text has only the UTC offset."""

    @cached_property
    def instant(self) -> datetime:
        """The value with a fixed offset, for comparisons: within one zone, Python ignores a repeated hour's offset."""
        return datetime.fromisoformat(self)

    @cached_property
    def value(self) -> datetime:
        return self.instant.astimezone(ZoneInfo(self.zone_name)) if self.zone_name else self.instant

    @property
    def tag(self) -> str:
        return f"{self.type_name} {self.zone_name}".rstrip()


_CLASSES_BY_TYPE_NAME = {cls.type_name: cls for cls in TypedText.__subclasses__()}


def create_typed_text(value: Decimal | date | time | timedelta) -> TypedText:
    match value:
        case Decimal():
            return DecimalText(value)
        case datetime():
            text = DateTimeText(value.isoformat())
            if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
                text.zone_name = value.tzinfo.key
            return text
        case date():
            return DateText(value.isoformat())
        case time():
            return TimeText(value.isoformat())
        case timedelta():
            return DurationText(msgspec.to_builtins(timedelta(value.days, value.seconds, value.microseconds)))


def restore_typed_text(text: str, tag: str) -> TypedText:
    type_name, _, zone_name = tag.partition(" ")
    restored = _CLASSES_BY_TYPE_NAME[type_name](text)
    if zone_name and isinstance(restored, DateTimeText):
        restored.zone_name = zone_name
    return restored


def preserve_types(old: Any, new: Any) -> Any:
    """Return `new`, with each text that is unchanged from `old` typed as it was.

    Effects, unannotated handlers and HTTP clients read typed values as text, and often write them back.
    """
    return _restore_types(new, (), dict(_find_typed_texts(old, ())))


type _Location = tuple[str, ...]
"""The object keys that lead to a value. List indexes are left out, so that a list may be sorted or filtered."""


def _find_typed_texts(value: Any, location: _Location) -> Iterator[tuple[tuple[_Location, str], TypedText]]:
    if isinstance(value, TypedText):
        yield (location, value), value
    elif type(value) is dict:
        for key, item in value.items():
            yield from _find_typed_texts(item, (*location, key))
    elif type(value) is list:
        for item in value:
            yield from _find_typed_texts(item, location)


def _restore_types(value: Any, location: _Location, typed_texts: dict[tuple[_Location, str], TypedText]) -> Any:
    if type(value) is dict:
        return {key: _restore_types(item, (*location, key), typed_texts) for key, item in value.items()}
    if type(value) is list:
        return [_restore_types(item, location, typed_texts) for item in value]
    return typed_texts.get((location, value), value) if type(value) is str else value
