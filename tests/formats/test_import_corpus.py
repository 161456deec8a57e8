"""Imports public BPMN models. `corpus_rejections.tsv` lists each file that is rejected, and the reason."""

from functools import cache
from pathlib import Path

import pytest
from lxml import etree

import towpath as tp
from tests.support import shared_data
from tests.support.flows import build_graph
from tests.support.shared_data import require_shared_data
from towpath.diagram.layout import read_authored_diagram
from towpath.formats.loading import validate_all
from towpath.model.nodes import StartNode, SubprocessNode, TaskNode
from towpath.testing import Simulation

CORPORA = (
    "camunda7-consulting",
    "camunda7-engine-tests",
    "camunda7-examples",
    "camunda8-docs",
    "camunda8-js-sdk",
    "miwg",
)
INCOMPLETE_DIAGRAMS = []
"""The files whose diagram lacks the shape or route of a visible element, so that the layout is automatic."""


@cache
def validate_corpus(corpus):
    """Return the `ValidationResults` of each file, by its path relative to the data directory."""
    directory = require_shared_data(corpus)
    files = sorted(directory.glob("**/*.bpmn*"))
    assert files
    return {file.relative_to(directory.parent).as_posix(): validate_all(file) for file in files}


def list_imported_files():
    results = (item for corpus in CORPORA for item in validate_corpus(corpus).items())
    return [(file, result.definitions) for file, result in results if not result.errors]


@pytest.mark.parametrize("corpus", CORPORA)
def test_exactly_the_listed_files_are_rejected_for_the_listed_reasons(corpus):
    lines = Path(__file__).with_name("corpus_rejections.tsv").read_text("utf-8").splitlines()
    expected_reasons = dict(line.split("\t") for line in lines if line.startswith(f"{corpus}/"))
    errors_by_file = {file: result.errors for file, result in validate_corpus(corpus).items() if result.errors}
    assert errors_by_file.keys() == expected_reasons.keys()
    for file, (first_error, *_) in errors_by_file.items():
        assert expected_reasons[file] in f"{first_error.code}: {first_error.message}", file


@pytest.mark.parametrize("corpus", CORPORA)
def test_rejection_names_its_element(corpus):
    for file, result in validate_corpus(corpus).items():
        assert bool(result.errors) != bool(result.definitions)
        for error in result.errors:
            element_id = error.node_id or error.edge_id
            assert (element_id or "line")[:30] in error.message or error.code.startswith("NO_"), (file, error)


def test_imported_definition_exports_to_valid_xml_and_survives_a_round_trip():
    schema = etree.XMLSchema(file=str(require_shared_data("bpmn-xsd/BPMN20.xsd")))
    for file, definitions in list_imported_files():
        for definition in definitions:
            xml = tp.export_to_bpmn(definition).encode()
            assert schema.validate(etree.fromstring(xml)), (file, schema.error_log)
            assert tp.definition_to_dict(tp.import_bpmn(xml).only()) == tp.definition_to_dict(definition), file


def test_authored_layouts_are_kept():
    diagrams = [
        (file, read_authored_diagram(definition))
        for file, definitions in list_imported_files()
        for definition in definitions
        if "diagram" in (definition.metadata or {})
    ]
    assert len(diagrams) > 100
    assert [file for file, diagram in diagrams if diagram is None] == INCOMPLETE_DIAGRAMS


async def test_imported_definition_runs_to_an_end_a_wait_or_a_missing_variable():
    async with Simulation() as simulation:
        for file, definitions in list_imported_files():
            await deploy_with_children(simulation, definitions)
            nodes = [(definition.id, node) for definition in definitions for node in definition.nodes.values()]
            for definition_id, node in nodes:
                if isinstance(node, StartNode) and not node.parent_node_id:
                    for incident in await run_and_list_incidents(simulation, definitions, definition_id, node.id):
                        assert is_caused_by_missing_variable(incident), (file, incident)


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_missing_test_data_skips_except_in_ci(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(shared_data, "DATA_DIRECTORY", tmp_path)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="miwg does not exist") as raised:
        require_shared_data("miwg")
    assert raised.type is outcome


def is_caused_by_missing_variable(incident):
    return incident.code == "NO_MATCHING_EDGE" or "absent" in incident.message or "null" in incident.message


async def deploy_with_children(simulation, definitions):
    """Deploy `definitions`, and an empty stub for each process that they call but do not include."""
    calls = [node for item in definitions for node in item.nodes.values() if isinstance(node, SubprocessNode)]
    missing_ids = {child.definition_id for node in calls for child in node.config.children} - {
        d.id for d in definitions
    }
    for definition in [*definitions, *(build_graph(key, {}, ["start", "end"]) for key in missing_ids)]:
        await simulation.deploy(definition)


async def run_and_list_incidents(simulation, definitions, definition_id, start_node_id):
    nodes = {f"{item.id}/{key}": node for item in definitions for key, node in item.nodes.items()}
    observation = await simulation.start(definition_id, at=start_node_id)
    instance_id = (await simulation.instance()).id
    for _ in range(60):  # The bound ends loops whose exit depends on a variable.
        waiting = observation.waiting
        jobs = [key for key in waiting if isinstance(nodes.get(f"{definition_id}/{key}", nodes.get(key)), TaskNode)]
        if not jobs:
            break
        observation = await simulation.complete(jobs[0])
        assert not observation.rejected
    assert observation.waiting or observation.incidents or observation.state in ("SUCCEEDED", "FAILED")
    return [incident for instance in await simulation.driver.read_tree(instance_id) for incident in instance.incidents]
