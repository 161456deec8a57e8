"""Translations are checked by evaluating them."""

import json
import random
import re

import pytest

from towpath.expressions.jsonlogic import EvaluationError, compile_rule
from towpath.expressions.translation import Untranslatable, translate_feel, translate_juel, variable_path

FAULT = object()
DATA = {
    "n": 7,
    "half": 0.5,
    "yes": True,
    "no": False,
    "nil": None,
    "s": "hello",
    "blank": "",
    "none": [],
    "nine": "9",
    "ten": "10",
    "truth": "true",
    "odd name": 1,
    "tags": ["a", "b"],
    "wait": "PT1H",
    "order": {"id": 4, "lines": [{"price": 2, "item": {"id": 1}}, {"price": 3, "item": {"id": 2}}]},
}

FEEL = {
    "order.lines[2].price + `odd name`": 4,
    "order.lines[3]": None,
    "order.lines.price": [2, 3],
    "sum(order.lines.price) + count(order.lines.price)": 7,
    "order.lines.item.id": FAULT,
    "(if yes then order else nil).id": 4,
    "gone.deeper = null": True,
    "1 + 2 * 3 - 4 - -n / 2": 6.5,
    "nine + ten": "910",
    "n + half": 7.5,
    's + "!" + string(n)': "hello!7",
    "s + n": FAULT,
    "string(nil)": None,
    "string(order)": FAULT,
    "nine < ten": False,
    'nine > "10"': True,
    "half < n": True,
    "gone < 1": FAULT,
    "nine < 10": FAULT,
    "n < ten": FAULT,
    "yes * 2": FAULT,
    "gone != null and gone > 1": False,
    "truth = true": FAULT,
    "nine != 9": FAULT,
    'gone != "a"': True,
    'tags = ["a", "b"]': True,
    "[[1], [], [n]]": [[1], [], [7]],
    "is empty([[]])": False,
    "yes or no and no": True,
    "gone or yes": True,
    "gone and no": False,
    "n and yes": FAULT,
    "not(gone)": FAULT,
    "if n then 1 else 2": 2,
    "if gone or no then 1 else 2 + 3": 5,
    "n between 1 and 7 and yes": True,
    "n in [1..7[ or n in ]7..9] or n in (7..9) or n in [1..7)": False,
    "n in (< 3, [5..7], 9)": True,
    "n in (1, 2)": False,
    '"a" in tags': True,
    '"ell" in s': False,
    "n in [n]": True,
    'list contains(s, "h")': FAULT,
    'contains(s, "ell") and contains(blank, "") and starts with(s, "he") and ends with(s, blank)': True,
    'ends with(s, "lo") and not(ends with(s, "ohello"))': True,
    "[is defined(n), is defined(nil), is defined(gone)]": [True, False, False],
    "get or else(nil, string length(s))": 5,
    "count(s)": FAULT,
    "sum(none)": None,
    'if yes then duration(wait) else @"P1D"': "PT1H",
    'date and time("2030-01-01T09:00:00Z")': "2030-01-01T09:00:00Z",
    r'/* a */ "\"\\\n\u00e9\ud83d\ude00" // b': '"\\\né😀',
}
JUEL = {
    "": "",
    "plain {text}": "plain {text}",
    r"\${n} is ${n}#{nil}${'}'}": "${n} is 7}",
    "${n}": 7,
    "${n} ": "7 ",
    "${''}${n}": "7",
    "${order['lines'][1].price}": 3,
    "${order.gone}": None,
    "${gone}": FAULT,
    "${gone.id == 1}": FAULT,
    "${!gone}": FAULT,
    "${!nil && truth && not blank}": True,
    "${!n}": FAULT,
    "${truth == true and truth eq yes and yes == 'true' and no == 'no'}": True,
    "${nil == false || nil == 0 || nil == '' || nil == no}": False,
    "${nine == 9 && n == '7' && nine != '9.0' && nine != ten}": True,
    "${s == 1}": FAULT,
    "${n == yes}": FAULT,
    "${nine + ten}": 19,
    "${nine lt ten}": False,
    "${n div 2 + -n mod 4}": 0.5,
    "${yes == 1 < 2}": True,
    "${no ? 1 : yes ? 2 : 3}": 2,
    "${empty nil && empty blank && empty none && !empty tags && !empty no && !empty 0}": True,
    "${execution.getVariable('gone') == null}": True,
    "${execution.getVariable('order').id}": 4,
    "${execution.hasVariable('nil') && !execution.hasVariable('gone')}": True,
    "${s.equals('hello') && !'true'.equals(yes) && !'a'.equals(nil)}": True,
    "${tags.size() + s.length()}": 7,
    "${order.size()}": FAULT,
    "${none.isEmpty() && !s.isEmpty()}": True,
    "${tags.contains('a') && s.contains('ell') && !tags.contains('ell')}": True,
    "${nil.contains('a')}": FAULT,
    "${order.get('id') + order.prop('id').numberValue()}": 8,
    "${tags.get(2)}": FAULT,
    r"${'it\'s '.concat(s)}": "it's hello",
}
CASES = [(translate_feel, *case) for case in FEEL.items()] + [(translate_juel, *case) for case in JUEL.items()]


@pytest.mark.parametrize(("translate", "text", "expected"), CASES)
def test_a_translation_has_the_value_of_the_original(translate, text, expected):
    rule = compile_rule(translate(text))
    if expected is FAULT:
        with pytest.raises(EvaluationError):
            rule(DATA)
    else:
        assert json.dumps(rule(DATA)) == json.dumps(expected)


@pytest.mark.parametrize(("translate", "form"), [(translate_feel, "%s"), (translate_juel, " ${%s}\n")])
def test_a_condition_must_be_a_boolean(translate, form):
    rule = compile_rule(translate(form % "approved", condition=True))
    assert [rule({"approved": value}) for value in (True, False)] == [True, False]
    for data, found in (({}, "absent"), ({"approved": None}, "null"), ({"approved": "false"}, "'false'")):
        with pytest.raises(EvaluationError, match=f"^expected a boolean value, but variable 'approved' is {found}$"):
            rule(data)
    with pytest.raises(Untranslatable, match="where a boolean"):
        translate(form % "1 + 1", condition=True)


@pytest.mark.parametrize(
    ("translate", "text", "message"),
    [
        (translate_juel, "${gone.id}", "variable gone is absent"),
        (translate_juel, "${!n}", "variable n is absent or no boolean"),
        (translate_feel, "gone > 1", "expected a number value, but variable 'gone' is absent"),
        (translate_feel, "s = 1", "expected a number value, but variable 's' is 'hello'"),
        (translate_feel, "order.lines.item.id", "a path goes on through the list order.lines"),
    ],
)
def test_a_guard_names_only_the_cause(translate, text, message):
    with pytest.raises(EvaluationError) as fault:
        compile_rule(translate(text))(DATA)
    assert str(fault.value) == message


def test_a_guard_does_not_repeat_its_operand():
    assert translate_feel("a.b > 1") == {">": [{"require": [{"var": "a.b"}, "number"]}, 1]}


def test_renaming_replaces_variables_but_not_keys():
    rename = {"loopCounter": {"+": [{"var": "index"}, 1]}, "line": {"var": "order.lines.0"}, "id": 10}
    data = {**DATA, "index": 0}
    assert compile_rule(translate_feel("[loopCounter, line.price, id, order.id]", rename))(data) == [1, 2, 10, 4]
    assert compile_rule(translate_juel("${execution.getVariable('loopCounter') + line.price}", rename))(data) == 3


def test_a_plain_path_is_recognised_through_its_guard():
    rules = [translate_feel("a.b[1]"), translate_juel("${a.b[0]}"), translate_feel("a"), translate_juel("${a + 1}")]
    assert list(map(variable_path, [*rules, "a"])) == ["a.b.0", "a.b.0", "a", None, None]


REFUSALS = {
    '={"var": "a"}': "context or map literal",
    "=a[b > 1]": "a filter",
    "=a[0]": "from 1 up",
    "=`a.b`": "has a dot",
    "=first name": "backticks",
    "=upper case(a)": "'upper case()'",
    "=count(a, b)": "with 2 argument",
    "=some a in b satisfies a": "'some ... satisfies'",
    "=a == 1": "write '='",
    "=a < b < c": "chain of comparisons",
    "=2 ** 3": "power",
    '=a + duration("PT1H")': "date or duration",
    '=@"PT1H" = @"PT60M"': "date or duration",
    '=date and time("2030-01-01T09:00:00")': "with an offset",
    '=1 + "a"': "where a number",
    r'="\ud800"': "surrogate",
    r'="\d"': "unknown escape",
    "${a = 1}": "write '=='",
    "${a": "unexpected end at character 4",
    "${a[b]}": "computed index",
    "${service.call(a)}": "'call()'",
    "${now()}": "'now()'",
    "${execution.processBusinessKey}": "Camunda's engine",
    "${'a' + b}": "to join texts",
    "${a.equals(1)}": "Java type",
    "${1e999}": "too large",
    "=" + "a" * 10_001: "10,000 characters",
    "=" + "(" * 5_000: "32 levels",
    "=a in " + "(" * 5_000: "32 levels",
    "=a" + "-a" * 4_000: "32 levels",
    "${" + "!" * 5_000: "32 levels",
    "=" + "get or else(" * 25 + "a" + ", b)" * 25: "50,000 terms",
}


@pytest.mark.parametrize(("text", "reason"), REFUSALS.items(), ids=[text[:30] for text in REFUSALS])
def test_error_names_the_untranslatable_construct(text, reason):
    with pytest.raises(Untranslatable, match=re.escape(reason)):
        translate_feel(text[1:]) if text.startswith("=") else translate_juel(text)


def test_long_operator_chain_is_not_nested():
    assert compile_rule(translate_feel(" or ".join(f"n = {number}" for number in range(500))))(DATA) is True


def test_any_text_is_translated_to_a_valid_rule_or_rejected():
    rng, translated = random.Random(8), 0
    seeds = [(translate, re.findall(r"\w+|.", text)) for translate, text, _ in CASES if text]
    pieces = [piece for _, words in seeds for piece in words] + list("\0\ud800²٣\n{}`@")
    for _ in range(10_000):
        translate, words = rng.choice(seeds)
        words = list(words)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(words) + 1)
            words[at : at + rng.randint(0, 2)] = rng.choices(pieces, k=rng.randint(0, 2))
        try:
            rule = translate("".join(words), condition=rng.random() < 0.2)
        except Untranslatable:
            continue
        compile_rule(json.loads(json.dumps(rule, allow_nan=False)))
        translated += 1
    assert translated > 1_500
