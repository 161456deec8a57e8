"""A definition as JSON, through the validator."""

import json
import random

import towpath as tp
from tests.fuzz.invariants import check_draft
from tests.fuzz.mutations import encode_value, mutate_tree
from tests.support import export_definitions
from tests.support.case_definitions import load_case_definitions
from tests.support.random_bpmn import generate_graph
from tests.support.random_workflows import generate_workflow
from towpath._util.json_documents import InvalidDocument
from towpath.formats.documents import parse_document
from towpath.formats.loading import read_draft


def generate_definitions():
    rng = random.Random(1)
    yield from (
        export_definitions.build_imported_definition(),
        export_definitions.build_decorated_definition(),
        *map(tp.definition_to_dict, export_definitions.load_examples()),
    )
    yield from load_case_definitions()
    for _ in range(10):
        yield from (generate_workflow(rng, size=3, advanced=True), generate_graph(rng))


def generate_seeds():
    return map(encode_value, generate_definitions())


def mutate(rng, data, donor):
    return encode_value(mutate_tree(rng, json.loads(data), json.loads(donor)))


def check_input(data):
    try:
        document = parse_document(data, yaml=False)
        if not isinstance(document, dict):  # Text would be read as a path.
            return False
        draft = read_draft(document)
    except InvalidDocument, tp.InvalidDefinition:
        return False
    check_draft(draft)
    return True
