"""FEEL, which begins with ``=``, and JUEL."""

import towpath as tp
from tests.expressions.test_translation import DATA, FEEL, JUEL, REFUSALS
from tests.fuzz.invariants import check_rule
from tests.fuzz.mutations import TEXTS, mutate_words
from towpath.expressions.translation import Untranslatable, translate_feel, translate_juel, variable_path

SOURCES = [*(f"={text}" for text in FEEL), *JUEL]
WORDS = [*SOURCES, *(text[:40] for text in REFUSALS), *DATA, *TEXTS, "index", "line", "limit"]
RENAME = {"index": {"+": [{"var": "n"}, 1]}, "line": {"var": "order.lines.0"}, "limit": 10}


def generate_seeds():
    return (text.encode() for text in SOURCES)


def mutate(rng, data, donor):
    text, other = data.decode(), donor.decode()
    if rng.random() < 0.3 and (names := [name for name in DATA if name in text]):
        operand = other.removeprefix("=").removeprefix("${").removesuffix("}")
        before, _, after = text.rpartition(rng.choice(names))
        return f"{before}({operand}){after}".encode()
    return mutate_words(rng, text, other, WORDS).encode()


def translate(text, *, condition=False):
    if text.startswith("="):
        return translate_feel(text[1:], RENAME, condition=condition)
    return translate_juel(text, RENAME, condition=condition)


def check_input(data):
    try:
        rule = translate(text := data.decode(errors="surrogateescape"))
    except Untranslatable:
        return False
    tp.humanize_json_logic(rule)
    assert variable_path(rule) != ""
    for variables in (DATA, {}):
        check_rule(rule, variables)
    try:
        condition = translate(text, condition=True)
    except Untranslatable:
        return True
    assert all(isinstance(value, bool) for value in check_rule(condition, DATA))
    return True
