import enum
import json
from typing import Any, Literal

import pytest
from hypothesis import given, settings, strategies as st

from towpath._util.json_documents import InvalidDocument
from towpath._util.limits import Limits
from towpath.formats.documents import parse_document, read_document, split_bpmn_path
from towpath.formats.yaml import format_yaml
from towpath.model.base import Record
from towpath.model.conversion import convert_record

LONG_NUMBERS = [b"9" * 5000, b"0x" + b"f" * 4000]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[2030-01-01, 2030-01-01T09:00:00+02:00, 12:30]", ["2030-01-01", "2030-01-01T09:00:00+02:00", "12:30"]),
        ("[yes, NO, on, True, FALSE, ~, null, 'null']", ["yes", "NO", "on", True, False, None, None, "null"]),
        ("[0, -7, +7, 0x1F, 0o17, 0.5, 1e3, '007', !!str 007]", [0, -7, 7, 31, 15, 0.5, 1000.0, "007", "007"]),
        (
            "{007: a, 1.10: b, true: c, null: d, '<<': e}",
            {"007": "a", "1.10": "b", "true": "c", "null": "d", "<<": "e"},
        ),
        ("[&a {x: 1, y: 1}, {y: 3, <<: [*a, {x: 2, z: 2}]}]", [{"x": 1, "y": 1}, {"x": 1, "y": 3, "z": 2}]),
        ('["\\U0001F600", 😀]', ["😀", "😀"]),
        ("a: &id 1\nb: http://x/?q=1&id%5B%5D=2 # Q&id?", {"a": 1, "b": "http://x/?q=1&id%5B%5D=2"}),
        ("[&a 1, *a, &a 2, *a]", [1, 1, 2, 2]),
        ("a:\t1\t# tabs", {"a": 1}),
        ("a: |\n \n    one\n", {"a": "\none\n"}),
        ("\ufeff---\r\na: |\r\n  1\r\n...\r\n", {"a": "1\n"}),
    ],
)
def test_yaml_values(text, value):
    assert repr(parse_document(text.encode(), yaml=True)) == repr(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a: 1\nerrorCode: 007", 'line 2, column 12: "007" may be a number or text'),
        (b"a: 1_000", "may be a number or text"),
        (b"1: a\n'1': b", 'line 2, column 1: duplicate key "1"'),
        (b"{<<: {a: 1}, <<: {b: 1}}", 'duplicate key "<<"'),
        (b"<<: 3", "merges objects"),
        (b"a: .nan", "not a JSON number"),
        (b"a: 1e999", "a: Infinity is not a JSON number"),
        (b"a: !!binary aGk=", "is not supported"),
        (b"a: !!set {x}", "is not supported"),
        (b"condition:\n  ! : {var: a}", "quote text that begins with !"),
        (b"a: 1\n---\na: 2", "line 2, column 1: a second document"),
        (b"%YAML 1.1\n---\na: yes", "only YAML 1.2"),
        (b"%YAML 1.3\n---\na: yes", "YAML 1.2"),
        (b"a: &a [*a]", "no anchor"),
        (b"[1]: a", "a key must be text"),
        (b'a: "\\ud800"', "write the character itself"),
        (b'a: "\\ud83d\\ude00"', "write the character itself"),
        (b"a: &x:y 1", "only ASCII letters"),
        (b"```yaml\na: 1\n```", "begins with `"),
        ("a:\xa01\nb: 2".encode(), "a plain space"),
        (b"a: &x.y 1", "only ASCII letters"),
        (b"a: 1\nb: c: d", "line 2, column 5: not YAML"),
        (b'a: "\\UFFFFFFFF"', "not YAML"),
        (b"a: [1", "not YAML: while parsing a flow sequence"),
        *((b"a: " + digits, "line 1, column 4: a number has too many digits") for digits in LONG_NUMBERS),
        (b"a: caf\xe9 x", "save it as UTF-8"),
        (b"[" * 300, "limit of 100 levels"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_invalid_yaml_is_rejected(text, message):
    with pytest.raises(InvalidDocument) as caught:
        parse_document(text, yaml=True)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"a": [{"b": 1, "c": 2, "b": 1}]}', 'a[0]: duplicate key "b"'),
        (b'{"a b": NaN}', '["a b"]: NaN is not a JSON number'),
        (b"[1e999]", "[0]: Infinity"),
        (b'{"\\udc00": 1}', '["\\udc00"]: the text has a lone surrogate'),
        (b'{"a": 1,\n}', "line 1, column 8: not JSON"),
        (b'{"a": 1,\nb: 2}', "line 2, column 1: not JSON"),
        (b'"caf\xe9"', "byte 4: not UTF-8"),
        (b"9" * 5000, "too many digits"),
        (b"[" * 209 + b"]" * 209, "limit of 100 levels"),
        (b"[" * 100_000, "limit of 100 levels"),
        (b" \n", "empty"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_invalid_json_is_rejected(text, message):
    with pytest.raises(InvalidDocument) as caught:
        parse_document(text, yaml=False)
    assert message in str(caught.value)


def test_alias_bomb_is_rejected_before_expansion():
    lines = ["a0: &a0 [x]"] + [f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60)]
    with pytest.raises(InvalidDocument, match=r"aliases written out.*20,000,000 bytes"):
        parse_document("\n".join(lines).encode(), yaml=True)


@pytest.mark.parametrize("yaml", [False, True])
def test_number_is_rejected_only_if_it_would_lose_digits(yaml):
    for text in "12345678901234567.89", "0.1234567890123456789", "9007199254740993.0", "1e-400", "1.2345e-323":
        with pytest.raises(InvalidDocument, match="would be rounded"):
            parse_document(text.encode(), yaml=yaml)
    for text in "0.10000000000000001", "1.500000000000000000000", "0e999999999999999999999", "5e-324", "1E+22", "-0.0":
        assert parse_document(text.encode(), yaml=yaml) == float(text)


def test_limits_are_checked_before_the_rest_is_parsed():
    limits = Limits(value_bytes=20, definition_nodes=2)
    with pytest.raises(InvalidDocument, match=r"line 4.*definition_nodes"):
        parse_document(b"nodes:\n a: {}\n b: {}\n c: {}\nx: .nan", yaml=True, limits=limits, kind="definition")
    with pytest.raises(InvalidDocument, match="definition_nodes"):
        parse_document(b'{"nodes": {"a": 1, "b": 1, "c": NaN}}', yaml=False, limits=limits, kind="definition")
    for text, yaml in (b"[" * 21, True), (b"[&a [1,2,3], *a, *a]", True), (b"[NaN" + b",1" * 10 + b"]", False):
        with pytest.raises(InvalidDocument, match="value_bytes"):
            parse_document(text, yaml=yaml, limits=limits, kind="value")
    assert parse_document(b"[1" + b" " * 50 + b"]", yaml=False, limits=limits, kind="value") == [1]


def test_aliases_become_copies():
    first, second = parse_document(b"[&a [1], *a]", yaml=True)
    assert first == second
    assert first is not second


def test_read_document_selects_format_and_names_file(tmp_path):
    (tmp_path / "a.YML").write_text("a: 1")
    (tmp_path / "a.json").write_text('{"a": "é"}', encoding="utf-8-sig")
    assert read_document(tmp_path / "a.YML") == {"a": 1}
    assert read_document(tmp_path / "a.json") == {"a": "é"}
    with pytest.raises(InvalidDocument, match=r"a\.json: larger than the limit of 5 bytes"):
        read_document(tmp_path / "a.json", Limits(definition_bytes=5))
    with pytest.raises(InvalidDocument, match=r"b\.json: cannot be read: No such file"):
        read_document(tmp_path / "b.json")
    with pytest.raises(InvalidDocument, match="Is a directory"):
        read_document(tmp_path)


@pytest.mark.parametrize(
    ("path", "parts"),
    [
        ("a.xml#b/c.BPMN", ("a.xml#b/c.BPMN", None)),
        ("/a/b.bpmn#c#d", ("/a/b.bpmn", "c#d")),
        ("a.bpmn#b/c.json", None),
        pytest.param("a.xml#" * 200_000 + "/", None, id="long"),
    ],
)
def test_only_file_name_marks_path_as_bpmn(path, parts):
    assert split_bpmn_path(path) == parts


def test_error_message_truncates_long_number():
    with pytest.raises(InvalidDocument, match=r"got 10{,40}\.\.\.0{,40}; put it in quotes"):
        convert_record({"partID": 10**4000}, Part, "part")


TEXTS = st.text() | st.sampled_from(["007", "1_0", "<<", "null", "1e3", "~", "a: b", "a #b", "a ", "\x85", "k" * 2000])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(VALUES)
def test_values_round_trip(value):
    assert repr(parse_document(format_yaml(value).encode(), yaml=True)) == repr(value)
    assert repr(parse_document(json.dumps(value).encode(), yaml=False)) == repr(value)


class Colour(enum.StrEnum):
    RED = "RED"


class Part(Record, frozen=True, kw_only=True):
    part_id: str
    colour: Colour | None = Colour.RED
    count: Literal["all"] | int = 1
    result: Any = "unset"


class Whole(Record, frozen=True, kw_only=True):
    parts: dict[str, list[Part]]


def test_conversion_treats_null_as_absent_and_ignores_enum_case():
    parts = [
        {"partID": "a", "colour": None, "count": "ALL", "result": {"x": None}},
        {"partID": "b", "colour": "red", "count": None, "result": None},
    ]
    assert convert_record({"parts": {"k": parts}}, Whole, "").parts["k"] == [
        Part(part_id="a", count="all", result={"x": None}),
        Part(part_id="b", result=None),
    ]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"part_id": "a"}, ': unknown field "part_id"; did you mean "partID"?'),
        ({"partID": "a", "zzz": None}, ': unknown field "zzz"; the fields here are: partID, colour, count, result'),
        ({"partID": None}, ': the field "partID" is missing'),
        ({"partID": 4}, ".partID: expected text, got 4; put it in quotes"),
        ({"partID": "a", "count": True}, '.count: expected "all" or a whole number, got true'),
        ({"partID": "a", "colour": "redd"}, '.colour: expected "RED", got "redd"; did you mean "RED"?'),
    ],
)
def test_conversion_error_contains_path(part, message):
    with pytest.raises(InvalidDocument) as caught:
        convert_record({"parts": {"k": [part]}}, Whole, "top")
    assert str(caught.value) == f"top.parts.k[0]{message}"
