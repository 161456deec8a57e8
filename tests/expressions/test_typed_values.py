"""Decimals, dates, times and durations are compared and computed by value."""

import decimal
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

import towpath as tp
from towpath.expressions.jsonlogic import EvaluationError, InvalidRule

BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2030, 1, 1, 12, tzinfo=BERLIN)
REPEATED_HOUR = datetime(2030, 10, 27, 2, 30, tzinfo=BERLIN)
DAY, HOUR = date(2030, 1, 1), timedelta(hours=1)
evaluate = tp.JsonLogicEvaluator().evaluate


def apply_operator(operator, *operands):
    return evaluate({operator: [{"var": str(index)} for index in range(len(operands))]}, list(operands))


@pytest.mark.parametrize(
    ("left", "right", "is_equal"),
    [
        (Decimal("12.00"), Decimal("12.000"), True),
        (Decimal("12.00"), 12, True),
        (Decimal("0.10"), 0.1, True),
        (Decimal("0.10000000000000000001"), 0.1, False),
        (Decimal("12.00"), "12.0", True),
        (Decimal(0), None, False),
        ("007", "7", False),
        ("12.0", "12.00", False),
        ([{"price": Decimal("1.50")}], [{"price": 1.5}], True),
        (NOON, NOON.astimezone(UTC), True),
        (NOON, "2030-01-01T06:00:00-05:00", True),
        (NOON, "2030-01-01T11:00:00.000000001Z", False),
        (NOON, "soon", False),
        (NOON, None, False),
        (REPEATED_HOUR, REPEATED_HOUR.replace(fold=1), False),
        ("2030-01-01T12:00:00+01:00", "2030-01-01T11:00:00Z", False),
        (DAY, "2030-01-01", True),
        (time(9), "09:00", True),
        (HOUR, "PT60M", True),
    ],
)
def test_equality(left, right, is_equal):
    for a, b in ((left, right), (right, left)):
        assert [apply_operator(operator, a, b) for operator in ("==", "===")] == [is_equal] * 2
        assert [apply_operator(operator, a, b) for operator in ("!=", "!==")] == [not is_equal] * 2
        assert apply_operator("in", a, ["other", b]) is is_equal


def test_decimal_is_not_strictly_equal_to_an_identifier_or_a_boolean():
    assert [apply_operator("===", Decimal(1), other) for other in ("001", True)] == [False, False]


def test_typed_value_is_found_in_a_literal_list_of_texts():
    assert evaluate({"in": [{"var": "due"}, ["2030-01-01T11:00:00Z"]]}, {"due": NOON}) is True


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        (Decimal("900.00"), Decimal("1000.00")),
        (0.1, Decimal("0.10000000000000000001")),
        ("900.00", Decimal("1000.00")),
        ("0.10000000000000000001", "0.10000000000000000002"),
        (5, Decimal("1e999999999")),
        (NOON, datetime(2030, 1, 1, 11, 30, tzinfo=UTC)),
        (NOON, "2030-01-01t11:30:00z"),
        ("2030-01-01T12:00:00+01:00", "2030-01-01T11:30:00Z"),
        ("2030-01-01T11:00:00Z", "2030-01-01T11:00:00.000000001Z"),
        (REPEATED_HOUR.replace(minute=45), REPEATED_HOUR.replace(fold=1)),
        (DAY, "2030-01-02"),
        (timedelta(days=2), timedelta(days=10)),
        (time(9), time(9, 0, 1)),
    ],
)
def test_ordering(smaller, larger):
    assert [apply_operator(operator, smaller, larger) for operator in ("<", "<=", ">", ">=")] == [1, 1, 0, 0]
    assert [apply_operator(operator, larger, smaller) for operator in ("<", "<=", ">", ">=")] == [0, 0, 1, 1]


def test_zero_padded_numerals_are_ordered_as_text():
    assert apply_operator(">=", "007", "7") is False


@pytest.mark.parametrize("operator", ["==", "!==", "<", "max", "-"])
@pytest.mark.parametrize(
    ("left", "right"),
    [(NOON, datetime(2030, 1, 1)), (NOON, "2030-01-01T12:00:00"), (NOON, DAY), (DAY, 5), (Decimal(5), DAY), (HOUR, 60)],
)
def test_values_of_different_types_are_a_fault(operator, left, right):
    for operands in ((left, right), (right, left)):
        with pytest.raises(EvaluationError, match=r"the (date|duration)"):
            apply_operator(operator, *operands)


@pytest.mark.parametrize(
    ("operator", "operands", "expected"),
    [
        ("+", (0.1, 0.2), 0.3),
        ("*", (1.1, 3), 3.3),
        ("-", (0.3, 0.1), 0.2),
        ("/", (0.3, 0.1), 3.0),
        ("/", (1, 3), 1 / 3),
        ("%", (0.3, 0.1), 0.0),
        ("+", ("100.10", "200.20"), 300.3),
        ("+", (Decimal("100.10"), 0.2, 1), Decimal("101.30")),
        ("+", (1, 2, Decimal(3)), Decimal(6)),
        ("+", (Decimal(10**40), 1), Decimal(10**40 + 1)),
        ("*", (Decimal("0.00"), -1), Decimal("0.00")),
        ("/", (Decimal(100), 0.1), Decimal(1000)),
        ("/", (Decimal(1), 3), Decimal("0.3333333333333333333333333333")),
        ("%", (Decimal("-7.5"), 2), Decimal("-1.5")),
        ("-", (Decimal("1.10"),), Decimal("-1.10")),
        ("max", (Decimal("9.50"), Decimal("10.00")), Decimal("10.00")),
        ("min", (Decimal("9.50"), 3), Decimal(3)),
        ("min", ("2030-01-01T11:30:00Z", NOON), NOON),
        ("max", ("2030-01-01T11:30:00Z", NOON.isoformat()), "2030-01-01T11:30:00Z"),
        ("+", (REPEATED_HOUR, HOUR), REPEATED_HOUR.replace(fold=1)),
        ("-", (REPEATED_HOUR.replace(fold=1), REPEATED_HOUR), HOUR),
        ("+", ("P30D", DAY), date(2030, 1, 31)),
        ("-", (DAY, date(2029, 12, 30)), timedelta(days=2)),
        ("*", (HOUR, 1.5), timedelta(minutes=90)),
        ("/", (timedelta(days=1), HOUR), 24),
        ("-", (HOUR,), -HOUR),
        ("!!", (Decimal("0.00"),), False),
        ("!!", (timedelta(),), False),
        ("!!", ("0.00",), True),
        ("cat", (Decimal("1.10"),), "1.10"),
        ("substr", ("abc", Decimal("1e999999999")), ""),
        ("decimal", ("1.10",), Decimal("1.10")),
        ("date", ("2030-01-01",), DAY),
    ],
)
def test_computation(operator, operands, expected):
    with decimal.localcontext(prec=2):
        result = apply_operator(operator, *operands)
    assert repr(result) == repr(expected)


def test_nested_arithmetic_is_rounded_once():
    assert json.dumps(evaluate({"*": [{"/": [1, 3]}, 3]})) == "1.0"


@pytest.mark.parametrize(
    ("operator", "operands", "message"),
    [
        ("*", (Decimal("1e4000"), Decimal("1e4000")), "4,299 digits"),
        ("+", (Decimal("1e999999999"), 1), "4,299 digits"),
        ("%", (Decimal("1e999999999"), 7), "4,299 digits"),
        ("/", (Decimal(0), Decimal("0.0")), "divides by zero"),
        ("+", (date.max, timedelta(days=1)), "past the limit"),
        ("*", (HOUR, Decimal("1e999999999")), "past the limit"),
        ("+", (DAY, HOUR), "not defined for the date '2030-01-01' and the duration"),
        ("date", ("2030-02-30",), "'date' needs text such as"),
    ],
)
def test_computation_faults(operator, operands, message):
    with pytest.raises(EvaluationError, match=message):
        apply_operator(operator, *operands)


@pytest.mark.parametrize("rule", [{"decimal": "NaN"}, {"date": 5}, {"datetime": [NOON.isoformat(), "Mars/Olympus"]}])
def test_malformed_typed_constant_is_invalid(rule):
    with pytest.raises(InvalidRule):
        evaluate(rule)


def test_sum_over_a_list_stays_a_decimal():
    total = {"reduce": [{"var": "lines"}, {"+": [{"var": "accumulator"}, {"var": "current.price"}]}, 0]}
    assert repr(evaluate(total, {"lines": [{"price": Decimal("0.10")}] * 3})) == "Decimal('0.30')"


VARIABLES = {
    "amount": Decimal("900.00"),
    "limit": Decimal("1000.00"),
    "zero": Decimal("0.00"),
    "count": 900,
    "early": NOON,
    "late": datetime(2030, 1, 1, 11, 30, tzinfo=UTC),
    "delay": HOUR,
}


def evaluate_imported(text):
    return evaluate(tp.translate_feel(text[1:]) if text.startswith("=") else tp.translate_juel(text), VARIABLES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("=amount <= limit and amount <= 1000 and amount = 900 and amount = count and amount in (1, 900)", True),
        ("=amount + limit", Decimal("1900.00")),
        ("=sum([amount, 0.1])", Decimal("900.10")),
        ("=0.1 + 0.2 = 0.3", True),
        ("=early < late", True),
        ("=date and time(early)", NOON),
        ("${amount <= limit && amount == 900 && amount == count && amount == '900' && zero == 0}", True),
        ("${amount + limit}", Decimal("1900.00")),
        ("${early < late && !empty early}", True),
    ],
)
def test_imported_expression_computes_by_value(text, expected):
    assert repr(evaluate_imported(text)) == repr(expected)


@pytest.mark.parametrize(
    "text", ['=amount + "x"', "=early + delay", '=starts with(early, "2030")', "${amount.length()}", "${!zero}"]
)
def test_imported_expression_does_not_treat_a_typed_value_as_text(text):
    with pytest.raises(EvaluationError):
        evaluate_imported(text)
