"""A definition as YAML. Every document that is read, and every JSON value, must survive being written as YAML."""

import contextlib
import itertools

import towpath as tp
from tests.fuzz.invariants import assert_same
from tests.fuzz.mutations import TEXTS, encode_value, mutate_tree, mutate_words
from tests.fuzz.targets.json_definitions import generate_definitions
from towpath._util.json_documents import InvalidDocument
from towpath.formats.documents import parse_document
from towpath.formats.yaml import format_yaml

SYNTAX = [
    *("&a ", "*a", "&b [*a, *a]", "<<: *a", "? ", ": ", "- ", "\n", "\n  ", "\t", "\r", "---\n", "...\n", "# c"),
    *("|\n", ">-\n", "|+9\n", "'", '"', "[", "]", "{", "}", ",", "%YAML 1.1\n---\n", "%YAML 1.3\n", "%TAG ! a\n"),
    *("! ", "!a ", "!!str ", "!!int ", "!!float ", "!!bool ", "!!null ", "!!map ", "!!seq ", "!!binary ", "!<%ff> "),
    *('"\\ud800"', '"\\U00110000"', '"\\UFFFFFFFF"', '"\\x0"', ".inf", ".NaN", "0o17", "0x", "1e3", "+.5", "010"),
]
SMALL_DOCUMENTS = [
    b"a: &a [1, 2.5, null, true]\nb: *a\n",
    b"a: |\n  one\n   two\n\nb: >-\n  three\n  four\n",
    b"%YAML 1.2\n---\n- 'it''s'\n- \"\\u00e9\\n\"\n- {? a : 0x1f}\n...\n",
    b"id: p\nnodes:\n  s: {nodeType: START}\n  e: {nodeType: END}\nedges:\n- {sourceNodeID: s, destinationNodeID: e}\n",
]


def generate_seeds():
    yield from SMALL_DOCUMENTS
    yield from (format_yaml(each).encode() for each in itertools.islice(generate_definitions(), 0, 80, 8))


def mutate(rng, data, donor):
    if rng.random() < 0.7:
        return mutate_words(rng, data.decode(), donor.decode(), rng.choice([SYNTAX, TEXTS])).encode()
    # JSON is YAML too, and supplies values that the YAML writer did not serialize.
    return encode_value(mutate_tree(rng, parse_document(data, yaml=True), {key: key for key in rng.sample(TEXTS, 3)}))


def check_input(data):
    try:
        document = parse_document(data, yaml=True)
    except InvalidDocument:
        return False
    assert_same(parse_document(format_yaml({"a": document}).encode(), yaml=True), {"a": document})
    if isinstance(document, dict):
        with contextlib.suppress(tp.InvalidDefinition):
            tp.load_definition(document)
    return True
