import json
from functools import cache

import pytest
from hypothesis import given, settings, strategies as st
from lxml import etree

import towpath as tp
from tests.support import export_definitions
from tests.support.export_definitions import find_elements, read_extension_fields
from tests.support.flows import build_event, build_graph, build_sequence, build_task
from tests.support.shared_data import require_shared_data
from towpath.cli import main
from towpath.formats.bpmn import extension
from towpath.formats.bpmn.importer import import_bpmn
from towpath.formats.writing import definition_digest

START_CONFIGS = {
    "message": {"triggerType": "MESSAGE", "messageName": "note", "correlationKey": "key", "interrupting": False},
    "signal": {"triggerType": "SIGNAL", "signalName": "stop", "resultVariable": "reason"},
    "duration": {"triggerType": "TIMER", "timerDuration": "PT1H"},
    "date": {"triggerType": "TIMER", "timerDate": {"var": "due"}},
    "cycle": {"triggerType": "TIMER", "timerCycle": "R/P1D", "interrupting": False},
    "error": {"triggerType": "ERROR", "errorCode": "NO"},
    "any_error": {"triggerType": "ERROR", "errorCode": "*"},
    "escalation": {"triggerType": "ESCALATION", "escalationCode": "LATE", "interrupting": False},
    "any_escalation": {"triggerType": "ESCALATION", "escalationCode": "*"},
}


def build_scopes_definition(rules):
    """Return a valid definition with a multi-instance SCOPE, mappings, and an event subprocess for each trigger."""
    mapping = {"inputs": {"x": 1}, "outputs": {"y": {"var": "x"}}}
    nodes = {"scope": {"nodeType": "SCOPE", "mapping": mapping, "multiInstance": {"count": 2}}}
    nodes |= {f"on_{key}": {"nodeType": "SCOPE", "triggeredByEvent": True} for key in START_CONFIGS}
    nodes["on_error"]["parentNodeID"] = "scope"
    paths = [["start", "scope", "end"]]
    for scope_id in list(nodes):
        key, parent = scope_id.removeprefix("on_"), {"parentNodeID": scope_id}
        paths.append([f"{key}_start", f"{key}_task", f"{key}_end"])
        nodes[f"{key}_start"] = {"nodeType": "START", "config": START_CONFIGS.get(key, {})} | parent
        nodes[f"{key}_task"] = build_task() | parent | {"mapping": mapping}
        nodes[f"{key}_end"] = {"nodeType": "END"} | parent
    nodes["message_start"]["mapping"] = {"outputs": {"text": {"var": "body"}}, "isolated": True}
    nodes["signal_task"]["multiInstance"] = {"forEach": {"var": "items"}, "itemVariable": "item", "sequential": True}
    definition = build_graph("scopes", nodes, *paths) | {"rules": rules}
    tp.load_definition(definition)
    return definition


SOURCES = {
    "scopes": lambda: [build_scopes_definition("wflib"), build_scopes_definition("bpmn")],
    "cases": export_definitions.load_valid_cases,
    "examples": export_definitions.load_examples,
    "random": export_definitions.generate_workflows,
    "hostile": export_definitions.build_special_text_definitions,
    "imported": lambda: [
        export_definitions.build_imported_definition(),
        export_definitions.build_decorated_definition(),
    ],
}


def export_tree(definition, **options):
    return etree.fromstring(tp.export_to_bpmn(definition, **options).encode())


@cache
def load_exports(source):
    return [(tp.read_draft(item), export_tree(item)) for item in SOURCES[source]()]


@pytest.mark.parametrize("source", SOURCES)
def test_every_export_is_valid_against_the_schema(source):
    schema = etree.XMLSchema(file=str(require_shared_data("bpmn-xsd/BPMN20.xsd")))
    for draft, root in load_exports(source):
        assert schema.validate(root), (draft.id, schema.error_log)
    assert schema.validate(export_tree(load_exports(source)[-1][0], layout=False))


@pytest.mark.parametrize("source", SOURCES)
def test_every_element_is_drawn_and_every_reference_resolves(source):
    assert load_exports(source)
    for draft, root in load_exports(source):
        ids = find_elements(root, "//@id")
        assert len(set(ids)) == len(ids)
        drawn = find_elements(
            root, "//bpmndi:BPMNShape[dc:Bounds]/@bpmnElement|//bpmndi:BPMNEdge[di:waypoint[2]]/@bpmnElement"
        )
        assert sorted(drawn) == sorted(find_elements(root, "//*[@towpath:order]/@id"))
        decorations = (draft.metadata or {}).get("diagram", {}).get("decorations", [])
        assert len(drawn + find_elements(root, "//towpath:jump")) == len(draft.nodes) + len(draft.edges) + len(
            decorations
        )
        references = "//@*[substring(name(), string-length(name()) - 2) = 'Ref']|//@default|//bpmn:outgoing/text()"
        assert set(find_elements(root, references)) <= set(ids)


@pytest.mark.parametrize("source", SOURCES)
def test_every_definition_survives_a_round_trip(source):
    for draft, root in load_exports(source):
        imported = import_bpmn(etree.tostring(root))
        assert (imported.definitions, imported.warnings) == ([draft], [])
        assert list(imported.only().nodes) == list(draft.nodes)
        assert definition_digest(imported.only()) == definition_digest(draft)
    assert import_bpmn(tp.export_to_bpmn(draft, layout=False).encode()).only() == draft


def test_export_options_set_the_document_attributes():
    definition = build_sequence(t=build_task())
    assert tp.export_to_bpmn(definition).startswith('<?xml version="1.0" encoding="UTF-8"?>\n<bpmn:definitions ')
    assert find_elements(export_tree(definition), "bpmn:process/@isExecutable") == ["false"]
    root = export_tree(definition, is_executable=True, target_namespace="urn:example:mine", layout=False)
    assert find_elements(root, "@targetNamespace|bpmn:process/@isExecutable|bpmndi:*") == ["urn:example:mine", "true"]
    for namespace in ("a b", "\0", "%zz"):
        with pytest.raises(tp.InvalidValue, match="target namespace must be a URI"):
            tp.export_to_bpmn(definition, target_namespace=namespace)


def test_events_of_one_name_share_a_declaration():
    kinds = {"MESSAGE": "messageName", "SIGNAL": "signalName", "ERROR": "errorCode", "ESCALATION": "escalationCode"}
    nodes = {f"{kind}{n}": build_event(kind, **{field: "same"}) for kind, field in kinds.items() for n in (1, 2)}
    root = export_tree(build_sequence(**nodes))
    for kind in map(str.lower, kinds):
        assert find_elements(root, f"//@{kind}Ref") == find_elements(root, f"bpmn:{kind}[@name='same']/@id") * 2 != []
    assert find_elements(root, "*/@errorCode|*/@escalationCode") == ["same", "same"]


def test_cancel_activity_is_always_written():
    nodes = {
        "t": build_task(),
        "non_interrupting": build_event("SIGNAL", on="t", interrupts=False, signalName="s"),
        "interrupting": build_event("SIGNAL", on="t", signalName="s"),
        "error": build_event("ERROR", on="t", interrupts=False, errorCode="E"),
    }
    root = export_tree(build_graph("flow", nodes, ["start", "t", "end"]))
    assert find_elements(root, "//bpmn:boundaryEvent/@cancelActivity") == ["false", "true", "true"]


def test_event_subprocess_is_written_with_standard_attributes():
    root = export_tree(build_scopes_definition("wflib"))
    assert set(find_elements(root, "//bpmn:subProcess[@triggeredByEvent='true']/@id")) == {
        f"on_{key}" for key in START_CONFIGS
    }
    non_interrupting_ids = find_elements(root, "//bpmn:startEvent[@isInterrupting='false']/@id")
    assert non_interrupting_ids == ["message_start", "cycle_start", "escalation_start"]
    assert find_elements(root, "//bpmn:startEvent[*/@errorRef or */@escalationRef]/@id") == [
        "error_start",
        "escalation_start",
    ]
    assert find_elements(root, "//bpmn:startEvent[*/towpath:fields]/@id") == [
        "message_start",
        "signal_start",
        "date_start",
    ]


def test_documentation_accumulates():
    race = {"nodeType": "GATEWAY", "gatewayType": "EVENT"}
    first = {"nodeType": "GATEWAY", "gatewayType": "DISCRIMINATOR", "originSplitNodeID": "race", "description": "Mine"}
    definition = build_sequence(race=race, t=build_task("ship"), first=first)
    definition["edges"][0].update(condition={">": [{"var": "n"}, 1]}, description="Big")
    root = export_tree(definition)
    description, note, origin_note = find_elements(root, "//bpmn:exclusiveGateway/bpmn:documentation/text()")
    assert (description, "first token" in note, "gateway race" in origin_note) == ("Mine", True, True)
    assert find_elements(root, "//bpmn:sequenceFlow/bpmn:documentation/text()") == ["Big", "Condition: n > 1"]
    assert find_elements(root, f"//bpmn:serviceTask/*[@textFormat='{extension.NOTE_FORMAT}']/text()") == [
        "Task type: ship"
    ]
    assert find_elements(root, "//bpmn:conditionExpression") == []


def test_the_extension_contains_only_fields_that_bpmn_cannot_express():
    tp.load_definition(export_definitions.build_imported_definition())
    root = export_tree(export_definitions.build_imported_definition())
    work = {"config": {"taskType": "work"}}
    assert {item.get("id"): read_extension_fields(item) for item in find_elements(root, "//*[*/towpath:fields]")} == {
        "imported": {"rules": "bpmn"},
        "script": work | {"mapping": {"inputs": {"x": 1}}},
        "each": {"multiInstance": {"forEach": {"var": "items"}, "itemVariable": "item"}},
        "pack": work,
        "any": {"cancelActivity": True},
        "note": {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "JOIN"},
        "misfit": work | {"metadata": {"bpmn": {"element": "parallelGateway"}}},
    }
    assert find_elements(root, "//bpmn:scriptTask/@id|//bpmn:receiveTask/@id") == ["script", "wait"]
    assert find_elements(root, "//bpmn:endEvent[bpmn:messageEventDefinition]/@id") == ["tell"]
    assert find_elements(root, "//bpmn:sequenceFlow[@sourceRef='go']") == []


def test_authored_diagram_becomes_pools_lanes_and_artifacts():
    root = export_tree(export_definitions.build_decorated_definition())
    assert find_elements(root, "//towpath:fields/../../@id") == ["t"]
    assert find_elements(root, "//@towpath:ownDiagram") == ["true"]
    assert find_elements(root, "//bpmndi:BPMNPlane/@bpmnElement") == find_elements(root, "bpmn:collaboration/@id")
    assert find_elements(root, "//bpmn:participant[@processRef='flow']/@name") == ["Shop"]
    assert find_elements(root, "//bpmn:lane[@name='Sales']/bpmn:childLaneSet/bpmn:lane/bpmn:flowNodeRef/text()") == [
        "t"
    ]
    assert find_elements(root, "//bpmn:text/text()|//bpmn:categoryValue/@value") == ["<slow>", "Core"]
    assert find_elements(root, "//*[@bpmnElement='end']/dc:Bounds/@*") == ["350.5", "182", "36", "36"]


def test_a_diagram_that_the_file_cannot_show_is_kept_in_the_extension():
    definition = export_definitions.build_decorated_definition()
    assert read_extension_fields(find_elements(export_tree(definition, layout=False), "bpmn:process")[0]) == {
        "metadata": definition["metadata"]
    }
    definition["metadata"]["diagram"]["decorations"][0]["members"][1] = "gone"
    root = export_tree(definition)
    assert read_extension_fields(find_elements(root, "bpmn:process")[0]) == {"metadata": definition["metadata"]}
    assert find_elements(root, "//bpmn:association|//@towpath:ownDiagram") == []


@pytest.mark.parametrize(
    ("definition", "expected_message"),
    [
        (build_graph("flow", {}, ["start", "gone"]), "edge 'start->gone' names 'gone'"),
        (build_sequence(w=build_event("SIGNAL", on="gone", signalName="s")), "boundary event 'w' names 'gone'"),
        (build_sequence(s={"nodeType": "SCOPE", "parentNodeID": "s"}), "node 's' is inside 's'"),
        (build_sequence(t=build_task() | {"id": "u"}), "key 't' has the id 'u'"),
    ],
)
def test_a_draft_with_a_dangling_reference_is_rejected(definition, expected_message):
    with pytest.raises(tp.InvalidValue, match=expected_message):
        tp.export_to_bpmn(definition)


def test_the_command_prints_the_file_or_the_errors(tmp_path, capsys):
    file = tmp_path / "flow.json"
    file.write_text(json.dumps(build_sequence(t=build_task() | {"name": "größe\x1b\x9b"})))
    assert main(["export", str(file), "--executable", "--no-layout", "--target-namespace", "urn:a"]) == 0
    printed = capsys.readouterr().out
    assert printed == tp.export_to_bpmn(file, is_executable=True, target_namespace="urn:a", layout=False)
    assert 'name="größe_x001B__x009B_"' in printed
    assert main(["export", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"bpmn": tp.export_to_bpmn(file)}
    file.write_text(json.dumps(build_graph("flow", {"t": build_task()}, ["start", "end"], ["t", "end"])))
    assert main(["export", str(file)]) == 1
    stdout, stderr = capsys.readouterr()
    assert (stdout, "UNREACHABLE_FROM_START" in stderr) == ("", True)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["_", "x", "_x", "0041", "1", " ", "\r"]) | st.characters()).map("".join))
def test_escapes_are_reversible_in_any_context(text):
    element = etree.Element("e", name=extension.escape_attribute(text))
    element.text = extension.escape_text(text)
    parsed = etree.fromstring(etree.tostring(element))
    assert extension.unescape(parsed.get("name")) == extension.unescape(parsed.text or "") == text
    name = text.replace("\0", "")
    for xml_id in (extension.escape_id(name), extension.escape_id(name, 2)):
        assert extension.unescape_id(etree.QName(xml_id).localname) == name
