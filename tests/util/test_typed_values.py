from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, TypedDict
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given, settings, strategies as st

from towpath._util.stored_json import apply_tags, collect_tags, decode_stored, encode_stored
from towpath._util.typed_text import TypedText, preserve_types
from towpath._util.values import copy_value, encode_json, from_json_value, to_json_value

REPEATED_HOUR = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
SCALARS = (
    st.none()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.integers()
    | st.text()
    | st.sampled_from(["\t", "0E0", '\t["1","decimal"]\t', Decimal("0E0"), REPEATED_HOUR])
    | st.decimals(allow_nan=False, allow_infinity=False)
    | st.dates()
    | st.datetimes()
    | st.times().map(lambda value: value.replace(fold=0))
    | st.timedeltas()
)
VALUES = st.recursive(SCALARS, lambda items: st.lists(items) | st.dictionaries(st.text(), items), max_leaves=8)


def to_objects(value):
    if isinstance(value, dict):
        return {key: to_objects(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_objects(item) for item in value]
    return value.value if isinstance(value, TypedText) else value


@settings(derandomize=True, max_examples=200, deadline=None)
@given(VALUES)
def test_both_stored_forms_round_trip_every_type(original):
    value = to_json_value(original, "value")
    assert to_objects(decode_stored(encode_stored(value))) == original
    assert to_objects(apply_tags(copy_value(value), collect_tags(value))) == original


def test_public_json_has_plain_text():
    value = [Decimal("1.50"), date(2030, 1, 2), REPEATED_HOUR, time(9), timedelta(days=2)]
    expected = b'["1.50","2030-01-02","2030-10-27T02:30:00+01:00","09:00:00","P2D"]'
    assert encode_json(to_json_value(value, "value")) == expected
    assert {type(item) for item in copy_value(to_json_value(value, "value"))} == {str}


def test_shared_containers_keep_their_types():
    line = {"price": Decimal("1.50")}
    assert to_objects(to_json_value([line, line], "lines")) == [line, line]


@dataclass
class Booking:
    at: datetime | None
    note: Any


class Slot(NamedTuple):
    at: datetime


class Window(TypedDict):
    at: datetime


class Call(msgspec.Struct, tag=True):
    at: str


class Meeting(msgspec.Struct, tag=True):
    at: datetime


@pytest.mark.parametrize(
    ("value", "annotation", "get_datetime"),
    [
        (REPEATED_HOUR, datetime, lambda value: value),
        ({"a": [REPEATED_HOUR]}, dict[str, list[datetime]], lambda value: value["a"][0]),
        ([1, REPEATED_HOUR], tuple[int, datetime], lambda value: value[1]),
        (Booking(REPEATED_HOUR, None), Booking, lambda value: value.at),
        (Slot(REPEATED_HOUR), Slot, lambda value: value.at),
        ({"at": REPEATED_HOUR}, Window, lambda value: value["at"]),
        (Meeting(REPEATED_HOUR), Call | Meeting, lambda value: value.at),
    ],
)
def test_annotated_datetime_keeps_its_time_zone(value, annotation, get_datetime):
    restored = get_datetime(from_json_value(to_json_value(value, "value"), annotation, "value"))
    assert (restored.tzinfo, restored.fold) == (ZoneInfo("Europe/Berlin"), 1)
    assert restored.astimezone(UTC) == datetime(2030, 10, 27, 1, 30, tzinfo=UTC)


def test_unannotated_field_is_plain_text():
    booking = from_json_value(to_json_value(Booking(None, Decimal("1.50")), "booking"), Booking, "booking")
    assert (type(booking.note), booking.note) == (str, "1.50")


def test_text_that_is_written_back_unchanged_keeps_its_type():
    old = to_json_value({"lines": [{"price": Decimal("7"), "sku": "9"}, {"price": Decimal("9"), "sku": "7"}]}, "old")
    new = {"lines": [{"price": "9", "sku": "7"}, {"price": "8", "sku": "9"}]}
    expected = {"lines": [{"price": Decimal("9"), "sku": "7"}, {"price": "8", "sku": "9"}]}
    assert to_objects(preserve_types(old, new)) == expected
