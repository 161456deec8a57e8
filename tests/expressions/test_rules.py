import json
from collections import ChainMap
from datetime import timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings, strategies as st

from towpath._util.limits import Limits
from towpath._util.typed_text import create_typed_text
from towpath.expressions.jsonlogic import ABSENT, EvaluationError, InvalidRule, compile_rule, get_at_path, is_truthy
from towpath.expressions.jsonlogic.operators import _TYPES_BY_NAME, OPERATORS
from towpath.expressions.jsonlogic.rules import EXAMPLES_BY_TYPE_NAME

DATA = {"n": 5, "zero": 0, "nothing": None, "word": "many", "xs": [1, [2]], "o": {"a": 1}, "p": {"a": True}}


def var(path):
    return {"var": path}


def build_nested_rule(wrap, depth, value):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"<": ["9", "10"]}, True),
        ({"<": ["9.50", "1e1"]}, True),
        ({"<": ["9a", "10"]}, False),
        ({"<": ["2030-01-09", "2030-01-10"]}, True),
        ({"<": [str(2**70), str(2**70 + 1)]}, True),
        ({"<": [{"var": ["absent", 0]}, 1]}, True),
        ({"var": ["nothing", 1]}, None),
        ({"var": ["n", {"/": [1, 0]}]}, 5),
        ({"+": [2**70, "1"]}, 2**70 + 1),
        ({"/": [3 * (2**70 + 1), 3]}, 2**70 + 1),
        ({"+": [True, 1]}, 2),
        ({"%": [-7, 3]}, -1),
        ({"%": [7.5, -2]}, 1.5),
        ({"max": ["9", "10"]}, 10),
        ({"===": [True, 1]}, False),
        ({"===": [1.0, 1]}, True),
        ({"===": [var("xs"), [1, [2]]]}, True),
        ({"===": [var("o"), var("p")]}, False),
        ({"in": [True, [1, 2]]}, False),
        ({"in": [0, [False]]}, False),
        ({"in": [[2], var("xs")]}, True),
        ({"in": [var("o"), ["a"]]}, False),
        ({"in": [1.0, "a1"]}, True),
        ({"==": [True, "1"]}, True),
        ({"==": [True, "true"]}, False),
        ({"==": ["", 0]}, True),
        ({"==": [" 0x10 ", 16]}, True),
        ({"==": ["1_0", 10]}, False),
        ({"==": ["1", "1.0"]}, False),
        ({"==": [None, 0]}, False),
        ({"==": [None, var("absent")]}, True),
        ({"==": [[], False]}, True),
        ({"==": [var("xs"), "1,2"]}, True),
        ({"cat": [None, True, 2.0, [1, None, [2]], var("o")]}, "true21,,2[object Object]"),
        ({"cat": [[1e21, 1e20, 1e-7, 0.000001, -0.0, -1.5]]}, "1e+21,100000000000000000000,1e-7,0.000001,0,-1.5"),
        ({"substr": ["abc", -9, 2**70]}, "abc"),
        ({"missing": ["zero", "nothing"]}, ["nothing"]),
        ({"require": [var("n"), "number"]}, 5),
        ({"require": [[False], "list"]}, [False]),
        ({"var": ["n", {"throw": "unused"}]}, 5),
        ({"log": var("xs.length")}, 2),
    ],
)
def test_rule_has_expected_value(rule, expected):
    assert json.dumps(compile_rule(rule)(DATA)) == json.dumps(expected)


@pytest.mark.parametrize("symbol", ["<", "<=", ">", ">=", "+", "-", "*", "/", "%", "min", "max"])
@pytest.mark.parametrize(("name", "found"), [("amuont", "absent"), ("nothing", "null"), ("word", "'many'")])
def test_non_numeric_operand_is_a_fault(symbol, name, found):
    for arguments in ([var(name), 1], [1, var(name)]):
        with pytest.raises(EvaluationError, match=f"variable '{name}' is {found}"):
            compile_rule({symbol: arguments})(DATA)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"<": ["2030-01-01", var("due")]}, "'due' is absent"),
        ({"<": [var("due"), "2030-01-01"]}, "'due' is absent"),
        ({"<": [var("n"), "soon"]}, r"cannot compare 'soon' with 5 \(from 'n'\)"),
        ({"<": [9, 1, var("top")]}, "'top' is absent"),
        ({"<": [{"if": [True, var("nothing")]}, 1]}, "from 'nothing'"),
        ({"/": [1, var("zero")]}, "divides by zero .*'zero'"),
        ({"%": [1.5, 0.0]}, "divides by zero"),
        ({"*": [1e308, var("n")]}, "'n'.* past the limit"),
        ({"+": [10**400, 0.5]}, "past the limit"),
        ({"+": ["", 1]}, "needs a number"),
        ({"+": ["NaN", 1]}, "needs a number"),
        ({"+": ["1e999"]}, "needs a number"),
        ({"+": ["9" * 5000]}, "needs a number"),
        ({"+": [var("amuont")]}, r'state a default with {"var": \["amuont", 0]}$'),
        ({"throw": {"cat": ["too ", var("word")]}}, "^too many$"),
        ({"throw": "a\0\n\x1b" + "b" * 5000}, r"^a.\\n\\x1bb{,500} \[...] b{,500}$"),
        ({"throw": ""}, "empty message"),
        ({"require": [var("p.a"), "number"]}, "^expected a number value, but variable 'p.a' is true$"),
        ({"require": [{"+": [var("n")]}, "text"]}, r"the result of '\+' \(from 'n'\) is 5$"),
    ],
)
def test_evaluation_error_names_the_cause(rule, message):
    with pytest.raises(EvaluationError, match=message):
        compile_rule(rule)(DATA)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"=>": [1, 2]}, "did you mean '>='"),
        ({"AND": [1]}, "did you mean 'and'"),
        ({"if": [False, {"fliter": []}]}, "did you mean 'filter'"),
        ({1: 2}, "the operators are"),
        ({"==": [1]}, "takes 2 arguments; got 1"),
        ({">": [3, 2, 1]}, "takes 2 arguments; got 3"),
        ({"and": []}, "1 or more"),
        ({"require": [1, "integer"]}, "one of 'boolean', 'number', 'text', 'list'"),
        ({"require": [1, var("type")]}, "one of 'boolean'"),
        ({}, "exactly one operator"),
        ({"var": "a", "!": 1}, "exactly one operator"),
        ({"!": float("nan")}, "JSON cannot hold"),
        (build_nested_rule(lambda rule: {"!": [rule]}, 101, 1), "limit of 100"),
    ],
)
def test_invalid_rule_is_rejected(rule, message):
    with pytest.raises(InvalidRule, match=message):
        compile_rule(rule)


def test_rule_at_the_nesting_limit_is_evaluated():
    assert compile_rule(build_nested_rule(lambda rule: {"!": [rule]}, 100, 1))(None) is True


ACCUMULATOR = var("accumulator")


@pytest.mark.parametrize(
    ("step", "initial"),
    [
        ({"cat": [ACCUMULATOR, ACCUMULATOR]}, "x"),
        ({"merge": [ACCUMULATOR, ACCUMULATOR]}, [1]),
        ({"*": [ACCUMULATOR, ACCUMULATOR]}, 2),
        ({"*": [ACCUMULATOR, ACCUMULATOR]}, 2.5),
        ([ACCUMULATOR, ACCUMULATOR], 1),
    ],
)
@pytest.mark.parametrize("rounds", [60, 5000])
@pytest.mark.parametrize("use", [lambda rule: rule, lambda rule: {"cat": [rule]}])
def test_size_limit_stops_a_growing_value(step, initial, rounds, use):
    with pytest.raises(EvaluationError, match=r"limit|too deep"):
        compile_rule(use({"reduce": [var("xs"), step, initial]}))({"xs": [0] * rounds})


def test_cost_limit_stops_nested_loops():
    doubled = {"reduce": [[0] * 60, [ACCUMULATOR, ACCUMULATOR], 1]}
    for rule in (build_nested_rule(lambda body: {"all": [[1, 2], body]}, 60, True), {"===": [doubled, doubled]}):
        with pytest.raises(EvaluationError, match="value_bytes"):
            compile_rule(rule, Limits(value_bytes=10_000))(None)


LONG_NUMERAL, LONG_INTEGER = "1." + "0" * 9_000, 10**4_000


@pytest.mark.parametrize(
    ("test", "value"),
    [
        *(({symbol: [ACCUMULATOR, 1]}, LONG_NUMERAL) for symbol in ("+", "<", "==")),
        *(({symbol: [ACCUMULATOR, LONG_NUMERAL]}, LONG_NUMERAL) for symbol in ("<", "==", "===")),
        ({"===": [[ACCUMULATOR], [LONG_NUMERAL]]}, LONG_NUMERAL),
        ({"in": [ACCUMULATOR, [LONG_NUMERAL] * 9]}, LONG_NUMERAL),
        (var(ACCUMULATOR), LONG_NUMERAL),
        ({"missing": ACCUMULATOR}, LONG_NUMERAL),
        ({"in": [ACCUMULATOR, "a"]}, LONG_INTEGER),
        *(({symbol: [ACCUMULATOR, 1]}, LONG_INTEGER) for symbol in "*/%"),
    ],
    ids=lambda part: str(part)[:40],
)
def test_loop_is_charged_for_each_scan_of_a_long_value(test, value):
    rule = compile_rule(
        {"reduce": [var(""), {"if": [test, ACCUMULATOR, ACCUMULATOR]}, value]}, Limits(value_bytes=10_000)
    )
    assert rule([0] * 2) == value
    with pytest.raises(EvaluationError, match="more work"):
        rule([0] * 1000)


def test_long_lists_are_within_the_limits():
    total = compile_rule({"reduce": [var(""), {"+": [ACCUMULATOR, var("current")]}, 0]})
    assert total([1] * 100_000) == 100_000
    collect = compile_rule({"reduce": [var(""), {"merge": [ACCUMULATOR, var("current")]}, []]})
    assert collect([1] * 5000) == [1] * 5000


def test_changing_a_result_does_not_change_the_rule():
    rule = compile_rule({"var": ["absent", [[1]]]})
    rule({})[0].append(2)
    assert rule({}) == [[1]]


def test_any_mapping_is_data():
    data = ChainMap({"a": {"b": 1}}, {"a": 0, "c": 2})
    assert compile_rule([var("a.b"), var("c"), var("")])(data) == [1, 2, {"a": {"b": 1}, "c": 2}]


def test_get_at_path():
    assert [get_at_path(DATA, path) for path in ("xs.1.0", "nothing", "word.length")] == [2, None, 4]
    for path in ("xs.2", "xs.-1", "xs.²", "xs." + "9" * 5000, "n.real", "nothing.a", "absent.a"):
        assert get_at_path(DATA, path) is ABSENT


def test_is_truthy():
    assert all(map(is_truthy, [{}, "0", [0], -1, True]))
    assert not any(map(is_truthy, [[], "", 0, -0.0, None, False]))


SCALARS = st.one_of(
    st.sampled_from([None, True, False, 0, 1, -1, 0.0, 1e308, 5e-324, 10**400, "", "a", "a.0", "b", "1", "1e999"]),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(max_size=3),
)
TYPED_VALUES = st.one_of(
    st.sampled_from([Decimal("0.00"), Decimal("1e999999999"), Decimal("-1e-999999999"), timedelta.max]),
    st.decimals(allow_nan=False, allow_infinity=False),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.sampled_from([None, ZoneInfo("Europe/Berlin")])),
    st.timedeltas(),
).map(create_typed_text)
VALUES = st.recursive(
    SCALARS | TYPED_VALUES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("arguments", [["a"], [1, 2], ["a", 1, "a", 2], [var("a"), 1]])
def test_object_needs_distinct_literal_keys(arguments):
    with pytest.raises(InvalidRule, match="distinct literal keys"):
        compile_rule({"object": arguments})


def build_operation_strategy(inner):
    arguments = {
        name: st.lists(inner, min_size=op.min_argument_count, max_size=op.max_argument_count or 3)
        for name, op in OPERATORS.items()
    }
    arguments["require"] = st.tuples(inner, st.sampled_from(list(_TYPES_BY_NAME)))
    arguments["object"] = st.tuples(st.sampled_from("ab"), inner)
    # A conversion checks a constant when it is compiled.
    arguments |= dict.fromkeys(EXAMPLES_BY_TYPE_NAME, st.sampled_from("ab").map(var))
    return st.lists(inner, max_size=3) | st.one_of(st.fixed_dictionaries({name: arguments[name]}) for name in arguments)


LEAVES = SCALARS | st.sampled_from(["", "a", "b", "current", "accumulator"]).map(var)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(build_operation_strategy(LEAVES | build_operation_strategy(LEAVES)), VALUES, VALUES)
def test_any_rule_gives_json_or_an_evaluation_error(rule, a, b):
    data = {"a": a, "b": b}
    before = json.dumps([rule, data])
    try:
        result = compile_rule(rule)(data)
    except EvaluationError as error:
        assert str(error)
    else:
        assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert json.dumps([rule, data]) == before
