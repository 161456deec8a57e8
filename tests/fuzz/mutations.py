"""Mutations that preserve an input's syntax, so that it reaches the code after the parser."""

import copy
import json
import re

from tests.support.export_definitions import SPECIAL_IDS, SPECIAL_TEXTS

NUMBERS = [0, 1, -1, 2, 0.5, -0.0, 1e-7, 1e21, 1e308, -1e308, 5e-324, 2**31, 2**63, 2**64, 10**400, 100_001]
NUMERALS = ["1", "-1", " 1 ", "1e3", "1e999", "0x1f", "0o7", "1_000", ".5", "nan", "inf", "²", "٣", "9" * 5_000]
YAML_AMBIGUOUS_TEXTS = [
    "null",
    "true",
    "yes",
    "~",
    "<<",
    "=",
    "*",
    "- a",
    "a: b",
    "a #b",
    "2030-01-31",
    "1:30",
    "\u2028",
    "\ufeff",
]
TEXTS = [
    *SPECIAL_IDS,
    *SPECIAL_TEXTS,
    *NUMERALS,
    *YAML_AMBIGUOUS_TEXTS,
    "a" * 257,
    "word " * 40,
    "a.b",
    "a.0",
    "length",
]
EDGE_VALUES = [None, True, False, [], {}, [[]], [None], *NUMBERS, *TEXTS]


def encode_value(value):
    return json.dumps(value).encode()


def iterate_locations(value):
    """Each container within a JSON value, with each of its keys."""
    keys = range(len(value)) if isinstance(value, list) else list(value) if isinstance(value, dict) else ()
    for key in keys:
        yield value, key
        yield from iterate_locations(value[key])


def mutate_tree(rng, tree, donor):
    """Mutate one location in ``tree``, often with a subtree of ``donor``."""
    locations = list(iterate_locations(tree))
    if not locations:
        return donor
    container, key = rng.choice(locations)
    parts = [*locations, *iterate_locations(donor)]
    same_key_locations = [(other, name) for other, name in parts if name == key]
    other, name = rng.choice(rng.choice([parts, same_key_locations, same_key_locations]))
    part = copy.deepcopy(other[name])
    match rng.randrange(7):
        case 0:
            del container[key]
        case 1:
            container[key] = copy.deepcopy(rng.choice(EDGE_VALUES))
        case 2 if isinstance(container, list):
            container.insert(key, part)
        case 2 | 3 if isinstance(container, dict):
            similar_locations = [(each, field) for each, field in parts if isinstance(each, dict) and key in each]
            other, name = rng.choice(similar_locations)
            container[name] = copy.deepcopy(other[name])
        case 4 if isinstance(container[key], str):
            return _rename(tree, container[key], rng.choice(TEXTS))
        case _:
            container[key] = part
    return tree


def _rename(tree, old, new):
    """Replace every occurrence, so that references stay valid."""
    if isinstance(tree, dict):
        return {_rename(key, old, new): _rename(value, old, new) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_rename(item, old, new) for item in tree]
    return new if tree == old else tree


def mutate_words(rng, text, donor, vocabulary):
    """Replaces a few words by some of the donor's or the vocabulary's, or repeats them."""
    words, donor_words = (re.findall(r"\d+|\w+|.", each, re.DOTALL) for each in (text, donor))
    start, donor_start = rng.randint(0, len(words)), rng.randint(0, len(donor_words))
    replaced = slice(start, start + rng.choice([0, 1, 1, 1, 2, 4]))
    repeated = words[replaced] * rng.choice([0, 2, 40])
    words[replaced] = rng.choice(
        [donor_words[donor_start : donor_start + rng.randint(1, 6)], [rng.choice(vocabulary)], repeated]
    )
    return "".join(words)
