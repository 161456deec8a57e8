"""The example files: each invalid one reports the code in its name, and every scenario's definitions are valid."""

import json
from pathlib import Path

import pytest

from towpath.formats.loading import load_definition, validate_workflow_definition
from towpath.model.diagnostics import InvalidDefinition

CASES = Path(__file__).parents[1] / "cases"
INVALID = sorted(CASES.glob("invalid/*.json"))
SCENARIOS = sorted(set(CASES.glob("*/*.json")) - set(INVALID))


@pytest.mark.parametrize("path", INVALID, ids=lambda path: path.stem)
def test_invalid_file_reports_code_in_its_name(path):
    validation = validate_workflow_definition(path)
    assert path.name.split(".")[0] in {error.code for error in validation.errors}
    assert validation.result is None
    with pytest.raises(InvalidDefinition) as raised:
        load_definition(path)
    assert raised.value.errors == validation.errors


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario_definitions_are_valid(path):
    for definition in json.loads(path.read_bytes())["definitions"]:
        validation = validate_workflow_definition(definition)
        assert (validation.errors, validation.warnings) == ([], [])
        assert validation.result.id == definition["id"]
