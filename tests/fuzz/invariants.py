"""Invariants of every accepted definition and rule, in any input format."""

import json

from lxml import etree

import towpath as tp
from tests.support.core_harness import compile_plan
from towpath._util.errors import InvalidValue
from towpath.expressions.jsonlogic import EvaluationError, compile_rule
from towpath.formats.bpmn.importer import import_bpmn
from towpath.formats.documents import parse_document
from towpath.formats.loading import read_draft

# The cost limit of a rule is proportional to `value_bytes`. The default allows seconds of work.
LIMITS = tp.Limits(value_bytes=100_000)


def assert_same(first, second):
    """Compare as JSON text, so that true is not 1 and 2.0 is not 2."""
    assert json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True), (first, second)


def check_rule(rule, data):
    """The rule's value in a list, which is empty after a fault."""
    before, evaluate = json.dumps([rule, data]), compile_rule(rule, LIMITS)
    try:
        values = [evaluate(data)]
    except EvaluationError as error:
        assert 0 < len(str(error)) < 10_000 and str(error).encode()
        values = []
    assert json.loads(json.dumps(values, allow_nan=False, ensure_ascii=False).encode()) == values
    assert json.dumps([rule, data]) == before
    return values


def check_draft(draft):
    serialized = tp.definition_to_dict(draft)
    assert_same(
        tp.definition_to_dict(read_draft(parse_document(json.dumps(serialized).encode(), yaml=False))), serialized
    )
    validation = tp.validate_workflow_definition(draft)
    assert bool(validation.errors) == (validation.result is None)
    etree.fromstring(tp.draw(draft, errors=validation.errors).encode())
    if validation.result is not None:
        _check_valid(validation.result, serialized)


def _check_valid(definition, serialized):
    try:
        compile_plan(definition)
    except InvalidValue as error:
        assert "regist" in str(error), error  # The validator cannot know custom effects and node types.
    assert_same(tp.definition_to_dict(import_bpmn(tp.export_to_bpmn(definition).encode()).only()), serialized)
