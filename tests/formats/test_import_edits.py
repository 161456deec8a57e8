"""Importing an export that was edited in a modeller."""

import pytest
from lxml import etree

import towpath as tp
from tests.support import export_definitions
from tests.support.export_definitions import find_elements
from tests.support.flows import build_event, build_graph, build_sequence, build_task
from towpath.formats.bpmn.importer import import_bpmn


def import_edited(definition, *changes):
    """Export `definition`, apply `changes`, and import it. A change is an (old, new) pair or a function of the tree."""
    xml = tp.export_to_bpmn(definition)
    for change in changes:
        if callable(change):
            change(root := etree.fromstring(xml.encode()))
            xml = etree.tostring(root, encoding="unicode")
        else:
            assert change[0] in xml
            xml = xml.replace(*change)
    return tp.load_definition(import_bpmn(xml.encode()).only())


def append_children(path, xml):
    namespaces = f'xmlns="{export_definitions.NAMESPACES["bpmn"]}"'
    return lambda root: find_elements(root, path)[0].extend(etree.fromstring(f"<all {namespaces}>{xml}</all>"))


def test_names_and_times_come_from_the_file():
    definition = build_sequence(t=build_task(), w=build_event("TIMER", timerDuration="PT1H"))
    result = import_edited(definition, ('name="t"', 'name="Pack"'), ("timeDuration", "timeCycle"), ("PT1H", "R2/PT2H"))
    assert result.nodes["t"].name == "Pack"
    assert tp.definition_to_dict(result)["nodes"]["w"]["config"] == {"timerCycle": "R2/PT2H"}
    assert (result.rules, result.metadata) == ("wflib", None)


def test_condition_expression_replaces_the_stored_condition():
    split = {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "SPLIT"}
    definition = build_graph("flow", {"g": split, "t": build_task()}, ["start", "g", "t", "end"], ["g", "end"])
    definition["edges"][1]["condition"], definition["edges"][3]["isDefault"] = {"var": "old"}, True
    edge = import_edited(
        definition, append_children("//*[@targetRef='t']", "<conditionExpression>=n = 2</conditionExpression>")
    ).edges[1]
    assert [tp.JsonLogicEvaluator().evaluate(edge.condition, {"n": n, "old": True}) for n in (1, 2)] == [False, True]
    assert edge.name is None


def test_new_elements_follow_the_others_and_forks_are_paired():
    pairs = ["f u", "f v", "u j", "v j", "j end"]
    new = "<parallelGateway id='f'/><userTask id='u'/><serviceTask id='v'/><parallelGateway id='j'/>" + "".join(
        f"<sequenceFlow id='{a}{b}' sourceRef='{a}' targetRef='{b}'/>" for a, b in map(str.split, pairs)
    )
    result = import_edited(
        build_sequence(t=build_task()), ('targetRef="end"', 'targetRef="f"'), append_children("bpmn:process", new)
    )
    assert list(result.nodes)[-4:] == ["f", "u", "v", "j"]
    assert (result.nodes["f"].join_node_id, result.nodes["j"].split_node_id) == ("j", "f")
    assert (result.nodes["v"].config.task_type, result.edges[-3].action) == ("v", "complete")


def test_an_absent_cancel_activity_is_true():
    nodes = {"t": build_task(), "w": build_event("SIGNAL", on="t", interrupts=False, signalName="s")}
    definition = build_graph("flow", nodes, ["start", "t", "end"], ["w", "end"])
    assert import_edited(definition, (' cancelActivity="false"', "")).nodes["w"].cancel_activity


def test_changed_element_tag_is_stored_in_metadata():
    assert import_edited(build_sequence(t=build_task()), ("serviceTask", "scriptTask")).nodes["t"].metadata == {
        "bpmn": {"element": "scriptTask"}
    }


@pytest.mark.parametrize(
    "definition", [build_sequence(t=build_task()), export_definitions.build_decorated_definition()]
)
def test_a_moved_shape_keeps_its_position(definition):
    result = import_edited(
        definition, lambda root: find_elements(root, "//*[@bpmnElement='t']/dc:Bounds")[0].set("y", "7")
    )
    assert result.metadata["diagram"]["shapes"]["t"]["box"]["y"] == 7


@pytest.mark.parametrize(
    "malformed_json",
    ['{"config": 1, "a": {', '{"config": {"taskType": []}, "a": {', "{{", '{"mapping": {"inputs": 3}, "config": {'],
)
def test_malformed_extension_is_rejected(malformed_json):
    with pytest.raises(tp.InvalidDefinition) as raised:
        import_edited(build_sequence(t=build_task()), ('{"config": {', malformed_json))
    assert raised.value.errors[0].node_id == "t"


def test_escaped_surrogate_is_rejected():
    with pytest.raises(tp.InvalidDefinition, match="diagram that cannot be kept"):
        import_edited(export_definitions.build_decorated_definition(), ('name="Shop"', 'name="_xD800_"'))
