import functools
import operator
from decimal import Decimal

import pytest

from towpath import InvalidValue, JsonLogicEvaluator, var

DATA = {"a": 7, "b": 2, "s": "7", "tags": ["x"], "none": [], "lines": [{"price": 3}, {"price": 9}]}
a, b = var("a"), var("b")


def evaluate(expression):
    return JsonLogicEvaluator().evaluate(expression.rule, DATA)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "mod"])
def test_operators_agree_with_python(name):
    apply = getattr(operator, name)
    assert [evaluate(apply(*pair)) for pair in [(a, b), (a, 2), (7, b)]] == [apply(7, 2)] * 3
    assert evaluate(apply(a, a)) == apply(7, 7)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (var("s") == 7, False),
        ((a > 1) & (b > 5) | ~(a == 1), True),
        (-a - (b - 1), -8),
        (a.is_in({7, 8}), True),
        (b.is_in([a, 1]), False),
        (var("tags").contains("x"), True),
        (var("lines")[1]["price"], 9),
        (var("absent", default=[1]), [1]),
        (var("absent").is_missing(), True),
        (a.is_missing(), False),
        (var("lines").any(var("price") > 5), True),
        (var("lines").all(var("price") > 5), False),
        (var("none").all(var("price") > 5), True),
        (a.concat("-", b), "7-2"),
        ((a > Decimal("7.5")).if_else("high", "low"), "low"),
        (functools.reduce(operator.add, [a] * 1000), 7000),
    ],
    ids=lambda _: "",
)
def test_values(expression, expected):
    assert evaluate(expression) == expected


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda: a > 1 and b > 1, "&"),
        (lambda: 1 if a else 2, "when"),
        (lambda: not a, "~"),
        (lambda: 1 < a < 5, "boolean"),
        (lambda: a in [1, 2], "is_in"),
        (lambda: 1 in a, "contains"),
        (lambda: a == 1 & b, "parentheses"),
        (lambda: list(a), "for_each"),
        (lambda: f"{a}", "concat"),
        (lambda: a + "x", "concat"),
    ],
)
def test_eager_python_operator_raises_type_error(misuse, advice):
    with pytest.raises(TypeError, match=advice):
        misuse()


@pytest.mark.parametrize(
    "make",
    [
        lambda: a == {"var": "b"},
        lambda: a[-1],
        lambda: (a + 1)["x"],
        lambda: functools.reduce(lambda e, _: ~e, range(200), a),
        lambda: functools.reduce(lambda e, _: e - e, range(60), a),
    ],
)
def test_unrepresentable_expression_is_rejected(make):
    with pytest.raises(InvalidValue):
        make()
