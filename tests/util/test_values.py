import dataclasses
import enum
import json
from collections import OrderedDict
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import pytest
from hypothesis import given, settings, strategies as st

from towpath._util.errors import InvalidValue
from towpath._util.limits import Limits
from towpath._util.text import check_name, escape_unprintable, sanitize_text
from towpath._util.values import (
    INTEGER_BOUND,
    copy_value,
    decode_json,
    encode_json,
    from_json_value,
    to_json_value,
    to_variables,
)


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Line:
    price: Decimal
    due: date


class Order(msgspec.Struct, rename="camel", tag=True):
    order_lines: list[Line]


class Point(msgspec.Struct, array_like=True):
    x: int


def build_nested_list(wrap, depth):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (Decimal("1.10"), "1.10"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (datetime(2030, 1, 2, 3, tzinfo=UTC), "2030-01-02T03:00:00+00:00"),
        (timedelta(days=1, seconds=5), "P1DT5S"),
        (Colour.RED, "red"),
        ((1, "a"), [1, "a"]),
        (Point(1), [1]),
        (
            Order([Line(Decimal("2"), date(2030, 1, 2))]),
            {"type": "Order", "orderLines": [{"price": "2", "due": "2030-01-02"}]},
        ),
    ],
)
def test_objects_round_trip_through_json(value, plain):
    assert repr(to_json_value(value, "v")) == repr(plain)
    assert from_json_value(plain, type(value), "v") == value


def test_subclasses_become_plain():
    class Text(str): ...

    class Real(float): ...

    converted = to_json_value(OrderedDict({Colour.RED: [Text("a"), Real(1)]}), "v")
    assert [type(part) for part in (converted, *converted, *converted["red"])] == [dict, str, str, float]


@pytest.mark.parametrize(
    ("invalid", "reason"),
    [
        (float("nan"), "is nan"),
        (float("-inf"), "is -inf"),
        (Decimal("NaN"), "is NaN"),
        ("a\ud800", "contains a lone surrogate"),
        ({"\ud800": 1}, "has a key with a lone surrogate"),
        ({1: 1}, "has the key 1"),
        (b"a", "is of type bytes"),
        ({1}, "is of type set"),
        (Line, "is of type type"),
        pytest.param(-INTEGER_BOUND, "is an integer of more than 4,299 digits", id="huge"),
    ],
)
def test_error_names_the_path_of_the_invalid_item(invalid, reason):
    with pytest.raises(InvalidValue, match=f"^result {reason}"):
        to_json_value(invalid, "result")
    with pytest.raises(InvalidValue, match=rf"^variable order\['lines'\]\[1\] {reason}"):
        to_variables({"order": {"lines": [0, invalid]}})


def test_error_names_a_reference_cycle():
    loop = {"items": []}
    loop["items"] += [loop, loop]
    with pytest.raises(InvalidValue, match=r"v\['items'\]\[0\] contains itself"):
        to_json_value(loop, "v")


def test_nesting_limit():
    deepest = build_nested_list(lambda inner: [inner], 100)
    assert to_json_value(deepest, "v") == to_variables({"v": deepest})["v"] == deepest
    for depth, limits in ((101, Limits()), (5000, Limits(nesting=10**6))):
        with pytest.raises(InvalidValue, match="nested deeper"):
            to_json_value(build_nested_list(lambda inner: [inner], depth), "v", limits)


def test_shared_containers_are_measured_without_expansion():
    with pytest.raises(InvalidValue, match="value_bytes"):
        to_json_value(build_nested_list(lambda inner: [inner, inner], 90), "v")


def test_copies_share_nothing():
    part = [1]
    for copy in (copy_value, lambda v: to_json_value(v, "v"), lambda v: from_json_value(v, list[Any], "v")):
        copied = copy([part, part])
        copied[0].append(2)
        assert (copied, part) == ([[1, 2], [1]], [1])


def test_context_conversion():
    assert to_variables(None) == {}
    assert to_variables(Line(Decimal(1), date(2030, 1, 1))) == {"price": "1", "due": "2030-01-01"}
    with pytest.raises(InvalidValue, match="must map names to values"):
        to_variables([1])
    with pytest.raises(InvalidValue, match="the context is larger than the limit of 100 bytes"):
        to_variables({"a": "x" * 60, "b": "x" * 60}, Limits(value_bytes=100))


@pytest.mark.parametrize(
    ("value", "annotation"),
    [("1", int), (True, int), (None, str), ("x", Decimal), ({}, Line), (1, "Unknown"), (1, range), (10**400, float)],
)
def test_value_of_the_wrong_type_is_rejected(value, annotation):
    with pytest.raises(InvalidValue, match="amount cannot be read as"):
        from_json_value(value, annotation, "amount")


def test_edge_case_values_round_trip():
    values = [INTEGER_BOUND - 1, 1 - INTEGER_BOUND, 2**64, -(2**63) - 1, "\0", -0.0, 1.0, 1, True, 1e22, 5e-324]
    encoded = encode_json(to_json_value(values, "v"))
    assert repr(decode_json(encoded)) == repr(msgspec.json.decode(encoded, type=list[Any])) == repr(values)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_the_size_limit_is_exact(value):
    size = len(encode_json(value))
    assert json.dumps(to_json_value(value, "v", Limits(value_bytes=size))) == json.dumps(value)
    with pytest.raises(InvalidValue, match="value_bytes"):
        to_json_value(value, "v", Limits(value_bytes=size - 1))


def test_sanitize_text():
    assert sanitize_text("a\ud800\0\nü") == "a\ufffd\ufffd\nü"
    assert sanitize_text("start" + "x" * 99 + "end", 17) == "start [...] xxend"
    assert [len(sanitize_text("x" * 99, limit)) for limit in range(12)] == list(range(12))


def test_escape_unprintable():
    assert escape_unprintable("ü\x1b[2J\r\n\x9b\u202e\ud800") == r"ü\x1b[2J\r\n\x9b\u202e\ud800"


def test_check_name():
    assert check_name("ü" * 256, "the id") == "ü" * 256
    assert type(check_name(Colour.RED, "the id")) is str
    for invalid in (42, None, "", "x" * 257, "a\0", "a\n", "\x85", "\udc00"):
        with pytest.raises(InvalidValue, match=r"^the id "):
            check_name(invalid, "the id")
