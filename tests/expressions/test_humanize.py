import pytest

import towpath as tp

A, B = {"var": "a"}, {"var": "b.0.c"}


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (
            {"and": [{">": [{"var": "amount"}, 100]}, {"==": [{"var": "region"}, "EU"]}]},
            '(amount > 100) AND (region == "EU")',
        ),
        ({"or": [A, B, True]}, "a OR b.0.c OR true"),
        ({"!": A}, "NOT a"),
        ({"!": [{"!==": [A, None]}]}, "NOT (a !== null)"),
        ({"<=": [1, A, 2.5]}, "1 <= a <= 2.5"),
        ({"*": [{"+": [A, 1, 2]}, {"-": [A]}]}, "(a + 1 + 2) * (-a)"),
        ({"in": [A, ["ü", B]]}, 'a IN ["ü", b.0.c]'),
        ({"if": [A, 1]}, "IF a THEN 1"),
        ({"if": [A, 1, {">": [A, 2]}, 2, 3]}, "IF a THEN 1 ELSE IF (a > 2) THEN 2 ELSE 3"),
        ({"max": [A, {"+": [1, 2]}]}, "max(a, 1 + 2)"),
        ({">": [{"require": [A, "number"]}, 1]}, "a > 1"),
        ({"*": [{"require": [{"+": [A, 1]}, "number"]}, 2]}, "(a + 1) * 2"),
        ({"var": ["a", {"throw": "no a"}]}, "a"),
        ({"if": [A, 1, {"throw": "no a"}]}, 'IF a THEN 1 ELSE throw("no a")'),
        # Written as a name or with an infix, each of these would change its meaning.
        ({"var": ["a", 0]}, 'var("a", 0)'),
        ({"var": "true"}, 'var("true")'),
        ({"var": "a > 1"}, 'var("a > 1")'),
        ({"var": ""}, 'var("")'),
        ({">": [3, 2, 1]}, ">(3, 2, 1)"),
        ({"a": 1, "b": [2]}, '{"a": 1, "b": [2]}'),
        ({}, "{}"),
        (None, "null"),
    ],
)
def test_rule_is_formatted_as_infix_text(rule, text):
    assert tp.humanize_json_logic(rule) == text


def test_rule_at_the_nesting_limit_is_formatted():
    rule, levels = A, 2 * tp.Limits().nesting
    for _ in range(levels):
        rule = {"abs": rule}
    assert tp.humanize_json_logic(rule) == "abs(" * levels + "a" + ")" * levels
