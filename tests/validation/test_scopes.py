import pytest

import towpath as tp
from tests.validation.sketch import parse_sketch

MESSAGE = {"triggerType": "MESSAGE", "messageName": "cancel"}
ERROR = {"triggerType": "ERROR", "errorCode": "declined"}
ESCALATION = {"triggerType": "ESCALATION", "escalationCode": "late"}
BOUNDARY_EVENT = {"nodeType": "EVENT", "eventType": "SIGNAL", "config": {"signalName": "stop"}}

pytestmark = pytest.mark.parametrize("rules", ["wflib", "bpmn"])


def get_errors(definition, rules):
    errors = tp.validate_workflow_definition(definition | {"rules": rules}).errors
    return [(error.code, error.edge_id or error.node_id) for error in errors]


def add_scope(definition, scope_id, paths, **scope_fields):
    contents = parse_sketch(paths)
    definition["nodes"][scope_id] = {"nodeType": "SCOPE", **scope_fields}
    definition["nodes"] |= {key: node | {"parentNodeID": scope_id} for key, node in contents["nodes"].items()}
    definition["edges"] += contents["edges"]
    return definition


def build_definition(*start_configs, **scope_fields):
    """Return a definition with the event subprocess `handlerN` and its START `startN` for each config."""
    definition = add_scope(parse_sketch("start>box>end"), "box", "start0>a0>end0")
    for index, config in enumerate(start_configs, 1):
        add_scope(definition, f"handler{index}", f"start{index}>end{index}", triggeredByEvent=True, **scope_fields)
        definition["nodes"][f"start{index}"]["config"] = config
    return definition


@pytest.mark.parametrize("parent_id", [None, "box"])
def test_event_subprocess_of_each_trigger_type_is_valid(rules, parent_id):
    definition = build_definition(
        MESSAGE | {"correlationKey": "order.id", "interrupting": False, "resultVariable": "payload"},
        {"triggerType": "SIGNAL", "signalName": "cancel"},
        {"triggerType": "TIMER", "timerDuration": {"var": "delay"}},
        {"triggerType": "TIMER", "timerCycle": "R/PT1H", "interrupting": False},
        ERROR | {"resultVariable": "error"},
        ESCALATION | {"interrupting": False},
        parentNodeID=parent_id,
    )
    definition["nodes"]["start1"]["mapping"] = {"outputs": {"reason": {"var": "payload.reason"}}}
    assert get_errors(definition, rules) == []
    draft = tp.read_draft(definition)
    assert tp.read_draft(tp.definition_to_dict(draft)) == draft


@pytest.mark.parametrize(
    ("config", "code"),
    [
        ({}, "INVALID_DOCUMENT"),
        (ERROR | {"interrupting": False}, "INVALID_DOCUMENT"),
        (MESSAGE | {"errorCode": "declined"}, "INVALID_DOCUMENT"),
        ({"triggerType": "ERROR"}, "MISSING_REQUIRED_CONFIG_FIELD"),
        ({"triggerType": "ESCALATION"}, "MISSING_REQUIRED_CONFIG_FIELD"),
        ({"triggerType": "TIMER", "timerDuration": "soon"}, "INVALID_TIMER"),
        ({"triggerType": "TIMER", "timerDuration": {"no such operator": 1}}, "INVALID_CONDITION"),
    ],
)
def test_invalid_start_of_event_subprocess_is_rejected(rules, config, code):
    assert get_errors(build_definition(config), rules) == [(code, "start1")]


@pytest.mark.parametrize("start_id", ["start", "start0"])
@pytest.mark.parametrize(
    "config",
    [
        ERROR,
        ESCALATION,
        {"interrupting": False},
        MESSAGE | {"correlationKey": "id"},
        {"triggerType": "TIMER", "timerDuration": "PT1H"},
        {"triggerType": "TIMER", "timerDate": {"var": "due"}},
    ],
)
def test_event_subprocess_settings_are_rejected_on_other_starts(rules, start_id, config):
    definition = build_definition()
    definition["nodes"][start_id]["config"] = config
    assert get_errors(definition, rules) == [("INVALID_DOCUMENT", start_id)]


def test_event_subprocess_cannot_have_edges_boundary_events_or_multi_instance(rules):
    definition = build_definition(MESSAGE, multiInstance={"count": 2})
    definition["nodes"]["boundary"] = BOUNDARY_EVENT | {"attachedToNodeID": "handler1"}
    definition["edges"].append({"sourceNodeID": "handler1", "destinationNodeID": "end"})
    assert get_errors(definition, rules) == [
        ("INVALID_DOCUMENT", "handler1"),
        ("INVALID_DOCUMENT", "boundary"),
        ("WRONG_EDGE_COUNT", "handler1->end"),
    ]


@pytest.mark.parametrize("config", [MESSAGE, ERROR, ESCALATION])
def test_duplicate_start_events_are_rejected_only_within_one_scope(rules, config):
    definition = build_definition(config, config)
    assert get_errors(definition, rules) == [("INVALID_DOCUMENT", "start2")]
    definition["nodes"]["handler2"]["parentNodeID"] = "box"
    assert get_errors(definition, rules) == []


def test_deadlock_inside_event_subprocess_is_rejected(rules):
    paths = "start1>f1>x1?a1>j1>end1 x1=end2 f1>j1"
    definition = add_scope(parse_sketch("start>a>end"), "handler", paths, triggeredByEvent=True)
    definition["nodes"]["start1"]["config"] = ERROR
    expected = {"wflib": ("GATEWAY_SPLIT_BYPASSES_JOIN", "f1"), "bpmn": ("CAN_DEADLOCK", "j1")}
    assert get_errors(definition, rules) == [expected[rules]]


def test_mapping_and_multi_instance_are_valid(rules):
    fields = {"mapping": {"inputs": {"count": 1}}, "multiInstance": {"count": 2}}
    assert get_errors(parse_sketch("start>a>msg>end", a=fields, msg=fields), rules) == []


def test_id_of_generated_node_is_rejected(rules):
    definition = parse_sketch("start>a>a#done>end", a={"multiInstance": {"count": 2}})
    assert get_errors(definition, rules) == [("INVALID_DOCUMENT", "a#done")]
