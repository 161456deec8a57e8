import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tests.support.case_definitions import load_case_definitions
from towpath.formats.loading import read_draft
from towpath.formats.schema import definition_schema
from towpath.model.diagnostics import InvalidDefinition

SCHEMA = definition_schema()
VALIDATOR = Draft202012Validator(SCHEMA)
FIELDS = {
    (part.get("title"), name): field
    for part in [SCHEMA, *SCHEMA["$defs"].values()]
    for name, field in part.get("properties", {}).items()
    if field is not True
}


def test_schema_is_plain_json():
    assert json.loads(json.dumps(SCHEMA)) == SCHEMA


def test_schema_accepts_every_example_definition():
    Draft202012Validator.check_schema(SCHEMA)
    for document in load_case_definitions():
        VALIDATOR.validate(document)


@pytest.mark.parametrize(
    ("node", "is_valid"),
    [
        ({"nodeType": "start", "id": None, "config": {"triggerType": "Timer"}}, True),
        ({"nodeType": "GATEWAY", "gatewayType": "event", "effects": None}, True),
        ({"nodeType": "SUBPROCESS", "config": {"join": "ANY"}}, True),
        ({"nodeType": "VOTE", "config": {"a": 1}}, True),
        ({}, False),
        ({"nodeType": "GATEWY", "gatewayType": "XOR"}, False),
        ({"nodeType": "GATEWAY", "gatewayType": "NOR", "mode": "JOIN"}, False),
        ({"nodeType": "GATEWAY", "gatewayType": "EVENT", "mode": "JOIN"}, False),
        ({"nodeType": "GATEWAY", "gatewayType": "AND"}, False),
        ({"nodeType": "task", "config": {"tasktype": "a"}}, False),
        ({"nodeType": "SUBPROCESS", "config": {"join": 0}}, False),
        ({"nodeType": "SUBPROCESS", "config": {"children": [{}]}}, False),
    ],
)
def test_schema_agrees_with_reader(node, is_valid):
    document = {"$schema": "s.json", "id": "p", "nodes": {"n": node}, "edges": []}
    assert VALIDATOR.is_valid(document) == is_valid
    if is_valid:
        read_draft(document)
    else:
        with pytest.raises(InvalidDefinition):
            read_draft(document)


def test_every_field_is_described_in_schema_and_manual():
    manual = (Path(__file__).parents[2] / "docs" / "definitions.md").read_text("utf-8")
    assert FIELDS["TaskConfig", "taskType"]["description"] == "Required. Selects the task handler."
    assert [key for key, field in FIELDS.items() if not field.get("description")] == []
    assert [name for _, name in FIELDS if f"`{name}`" not in manual] == []
