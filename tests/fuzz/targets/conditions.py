"""A JSONLogic rule and its data, compiled and evaluated."""

import json

import towpath as tp
from tests.fuzz.invariants import check_rule
from tests.fuzz.mutations import encode_value, iterate_locations, mutate_tree
from tests.fuzz.targets import expressions
from towpath._util.json_documents import InvalidDocument
from towpath.expressions.jsonlogic import InvalidRule
from towpath.expressions.jsonlogic.operators import OPERATORS
from towpath.formats.documents import parse_document

DATA = {"n": 7, "s": "hello", "tags": ["a", "b"], "order": {"id": 4, "lines": [{"price": 2}]}, "xs": [1] * 30}
ACCUMULATOR = {"var": "accumulator"}


def generate_seeds():
    for name, operator in OPERATORS.items():
        count = max(operator.min_argument_count, min(operator.max_argument_count or 2, 2))
        arguments = [ACCUMULATOR, "number" if name == "require" else ACCUMULATOR, {"var": "current"}][:count]
        if name == "object":
            arguments = ["a", ACCUMULATOR, "b", ACCUMULATOR]
        yield encode_value([{"reduce": [{"var": "xs"}, {name: arguments}, 2]}, DATA])
    yield from (encode_value([expressions.translate(text.decode()), DATA]) for text in expressions.generate_seeds())


def mutate(rng, data, donor):
    tree = mutate_tree(rng, json.loads(data), json.loads(donor))
    if rng.random() < 0.4 and (locations := list(iterate_locations(tree))):
        container, key = rng.choice(locations)
        name, operator = rng.choice(list(OPERATORS.items()))
        others = (
            rng.choice(locations)
            for _ in range(rng.randint(operator.min_argument_count, operator.max_argument_count or 4) - 1)
        )
        arguments = [container[key], *(json.loads(encode_value(other[other_key])) for other, other_key in others)]
        container[key] = {name: rng.sample(arguments, len(arguments))}
    return encode_value(tree)


def check_input(data):
    try:
        match parse_document(data, yaml=False):
            case [rule, variables]:
                tp.humanize_json_logic(rule)
                check_rule(rule, variables)
                return True
    except InvalidDocument, InvalidRule:
        pass
    return False
