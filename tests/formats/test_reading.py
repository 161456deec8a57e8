import datetime
from types import MappingProxyType

import pytest

from towpath._util.limits import Limits
from towpath.formats.loading import read_draft
from towpath.model import nodes
from towpath.model.configs import StartConfig, TaskConfig, TriggerType
from towpath.model.definition import WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.diagnostics import InvalidDefinition


def build_document(node=None, edges=(), **fields):
    return {"id": "p", "nodes": {"n": node} if node else {}, "edges": edges, **fields}


def build_edge(source="a", destination="b", **fields):
    return {"sourceNodeID": source, "destinationNodeID": destination, **fields}


def build_node(node_type, **config):
    return {"nodeType": node_type, "config": config}


def build_event(event_type, config=None, **fields):
    return {"nodeType": "EVENT", "eventType": event_type, "config": config, **fields}


def build_gateway(gateway_type, mode, **fields):
    return {"nodeType": "GATEWAY", "gatewayType": gateway_type, "mode": mode, **fields}


def test_derived_data_saved_by_wflib_is_ignored():
    saved = build_document(build_node("START"), derived={"loopBackEdgeIDsBySplitNodeID": {"split": "stale"}})
    assert read_draft(saved) == read_draft(build_document(build_node("START")))


def get_errors(source, **limits):
    with pytest.raises(InvalidDefinition) as caught:
        read_draft(source, Limits(**limits))
    assert {error.code for error in caught.value.errors} == {"INVALID_DOCUMENT"}
    return caught.value.errors


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (
            build_node("start", triggerType="signal"),
            nodes.StartNode(id="n", config=StartConfig(trigger_type=TriggerType.SIGNAL)),
        ),
        ({"nodeType": "Task", "id": None, "config": None, "effects": None}, nodes.TaskNode(id="n")),
        ({"nodeType": "END", "id": "other"}, nodes.EndNode(id="other")),
        (build_gateway("xor", "split", maxLoopIterations=0), nodes.GatewayXORSplitNode(id="n", max_loop_iterations=0)),
        (
            build_gateway("XOR", "SPLIT", maxLoopIterations=2.0),
            nodes.GatewayXORSplitNode(id="n", max_loop_iterations=2),
        ),
        (build_gateway("DISCRIMINATOR", None), nodes.GatewayDiscriminatorNode(id="n")),
        (build_event("signal", throw=True, cancelActivity=False), nodes.SignalEventNode(id="n", throw=True)),
        (build_node("vote", quorum=None), nodes.CustomNode(id="n", type_name="VOTE", config={"quorum": None})),
        (
            {"nodeType": "END", "config": None, "effects": ["e", {"set": {"a": None}}], "metadata": {"b": None}},
            nodes.EndNode(id="n", effects=("e", nodes.SetEffect(set={"a": None})), metadata={"b": None}),
        ),
    ],
)
def test_nodes(written, read):
    assert read_draft(build_document(written, **{"$schema": "s.json"})).nodes == {"n": read}


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("START", 'nodes.n: expected an object, got "START"'),
        ({"nodetype": "END"}, '"nodeType" is missing; is "nodetype" meant'),
        ({"nodeType": 3}, "nodes.n.nodeType: expected text"),
        ({"nodeType": ""}, "nodes.n.nodeType: must not be empty"),
        ({"nodeType": "GATEWY", "gatewayType": "XOR"}, 'did you mean "GATEWAY"?'),
        ({"nodeType": "VOTE", "typeName": "X"}, 'unknown field "typeName"'),
        (build_gateway("XORR", "SPLIT"), 'did you mean "XOR"?'),
        (build_gateway("AND", None), '"mode" is missing'),
        (build_gateway("EVENT", "JOIN"), 'nodes.n.mode: expected "SPLIT", got "JOIN"'),
        (build_gateway("AND", "SPLIT", maxLoopIterations=1), 'unknown field "maxLoopIterations"'),
        (build_gateway("XOR", "SPLIT", maxLoopIterations=-1), "must be at least 0"),
        (build_gateway("XOR", "SPLIT", maxLoopIterations=True), "expected a whole number, got true"),
        (build_gateway("XOR", "SPLIT", maxLoopIterations=2.5), "expected a whole number, got 2.5"),
        (build_node("TASK", tasktype="a"), 'nodes.n.config: unknown field "tasktype"; did you mean "taskType"?'),
        (build_node("TASK", taskType="a\n"), 'control characters, got "a\\n"'),
        (build_node("TASK", taskType="a" * 257), "the limit is 256"),
        (build_node("TASK", payloadVariables="a"), "expected a list"),
        (build_node("SUBPROCESS", join=0), "join: must be at least 1"),
        (build_node("SUBPROCESS", join=True), "got true"),
        (build_node("SUBPROCESS", maxParallel=0), "maxParallel: must be at least 1"),
        (build_node("SUBPROCESS", join="NONE", maxParallel=2), "maxParallel has no effect"),
        (build_node("SUBPROCESS", children=[{"definitionID": "c", "itemVariable": "x"}]), "without forEach"),
        (build_node("START", messageName="m"), "set triggerType to MESSAGE"),
        (build_node("END", terminate=True, errorCode="E"), "keep one"),
        (build_node("END", errorMessage="m"), "without an errorCode"),
        (build_node("END", errorCode=""), "must not be empty"),
        (build_event("TIMER", throw=True), "no effect on TIMER"),
        (build_event("SIGNAL", throw=True, attachedToNodeID="a"), "a boundary event cannot throw"),
        (build_event("TIMER", cancelActivity=True), "without an attached activity"),
        (build_event("MESSAGE", {"payloadVariables": []}), "event that waits"),
        (build_event("MESSAGE", {"resultVariable": "r"}, throw=True), "thrown event"),
        (build_event("ERROR", {"resultVariable": "r"}), "intermediate ERROR"),
    ],
)
def test_malformed_node_is_rejected(written, message):
    [error] = get_errors(build_document(written))
    assert message in error.message
    assert error.node_id == "n"


def test_each_malformed_node_and_edge_is_reported():
    end = {"nodeType": "END"}
    edges = [
        build_edge(),
        build_edge(conditon=None),
        build_edge(id=""),
        build_edge(id="e", action="\0"),
        {"sourceNodeID": "a"},
        5,
    ]
    errors = get_errors(build_document(nodes={"": end, "ok": end, "\x1b": end | {"id": "x"}}, edges=edges))
    assert [error.node_id for error in errors[:2]] == ["", "\x1b"]
    assert [error.edge_id for error in errors[2:]] == ["a->b#2", "", "e", None, None]
    assert errors[2].message == 'edges[1]: unknown field "conditon"; did you mean "condition"?'
    assert all(error.message.isprintable() for error in errors)


def test_default_edge_ids_avoid_every_other_id():
    edges = [
        build_edge(),
        build_edge(),
        build_edge(id="a->b#2"),
        build_edge("a", "b#3"),
        build_edge("a->", "b"),
        build_edge("a", "->b"),
    ]
    ids = [each.id for each in read_draft(build_document(edges=edges)).edges]
    assert ids == ["a->b", "a->b#3", "a->b#2", "a->b#3#2", "a->->b", "a->->b#2"]


def test_source_mapping_is_neither_mutated_nor_shared():
    source = build_document({"nodeType": "END"}, [build_edge(condition={"in": [1, [2]]})])
    draft = read_draft(MappingProxyType(source))
    assert source == build_document({"nodeType": "END"}, [build_edge(condition={"in": [1, [2]]})])
    source["edges"][0]["condition"]["in"][1].append(3)
    assert draft.edges[0].condition == {"in": [1, [2]]}


def test_mapping_is_checked_like_file():
    cycle = {}
    cycle["a"] = cycle
    doubled = ["x"]
    for _ in range(60):
        doubled = [doubled, doubled]
    for metadata, message in [
        ({"a": datetime.date(2030, 1, 1)}, "metadata.a: a Python date is not"),
        ({1: "a"}, "a key must be text"),
        ({"a": float("nan")}, "NaN"),
        ({"a": 10**5000}, "too many digits"),
        (cycle, "100 levels"),
        ({"a": doubled}, "10,000 bytes"),
    ]:
        assert message in get_errors(build_document(metadata=metadata), definition_bytes=10_000)[0].message


def test_malformed_top_level_is_rejected():
    assert (
        "1 nodes exceed the limit of 0" in get_errors(build_document(build_node("END")), definition_nodes=0)[0].message
    )
    assert get_errors([])[0].message == "the definition: expected an object, got a list"
    assert get_errors(build_document(id=""))[0].message == "id: must not be empty"
    assert get_errors(build_document(version=1))[0].message.startswith('unknown field "version"')
    assert get_errors("absent.json")[0].message.startswith("absent.json: cannot be read")


def test_hand_built_structs_are_checked():
    task = nodes.TaskNode(id="n", config=TaskConfig(task_type=5))
    edge = WorkflowEdge(id="e", source_node_id="a", destination_node_id="b", is_default=0)
    errors = get_errors(WorkflowDefinitionDraft(id="p", nodes={"n": task}, edges=(edge,)))
    assert [(error.node_id, error.edge_id) for error in errors] == [("n", None), (None, "e")]
