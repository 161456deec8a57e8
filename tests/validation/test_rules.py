"""Boundary cases of each validation rule, valid and invalid."""

from pathlib import Path

import msgspec
import pytest

from tests.validation.sketch import parse_sketch
from towpath._util.limits import Limits
from towpath.formats.loading import load_definition, validate_workflow_definition
from towpath.model.diagnostics import ValidationError, ValidationErrorCode

LIMITED = {"maxLoopIterations": 2}
INVALID_RULE = {"frobnicate": [1]}


def get_error_codes(definition, **options):
    return {error.code for error in validate_workflow_definition(definition, **options).errors}


def build_sequence(node):
    definition = parse_sketch("start>a>end")
    definition["nodes"]["a"] = node
    return definition


def build_two_edges(node, first, second):
    definition = build_sequence(node)
    definition["edges"][1] |= first
    definition["edges"].append({"sourceNodeID": "a", "destinationNodeID": "end", **second})
    return definition


def build_timer(**config):
    return {"nodeType": "EVENT", "eventType": "TIMER", "config": config}


@pytest.mark.parametrize(
    "paths",
    [
        "start>f>a>x?kill x=j>kill f>j",  # a terminate END shared with the path after the join
        "start>f>x1?b>x2?b x2=kill x1=j>end f>j",  # a loop before a terminate END
        "start>f1>x?f2>j2>kill x=j1>end f1>j1 f2>j2",  # a fork before a terminate END
        "start>b>f>a>j>end f>j side_a>x=b",  # a non-interrupting branch that restarts the flow
        "start>f>a>j>b>end f>j side_a>b",  # a non-interrupting branch that continues after the join
        "start>f>msg0>race>msg1>j>end race>msg2>j f>j",  # a race of events within a branch
        "start>race>a>d1>b>d2>end race>d1",  # two discriminators in sequence
        "start>x?a>d>end x=d",  # a discriminator with no split
        "start>m>a>x1?m x1=x2?m x2=end",  # nested loops on one XOR join
        "start>b>x1?a>x2=x1 x1=x3?b x3=end",  # a loop that tests first, within another
        "start>a>x=a side_a>kill",  # an infinite loop that a non-interrupting branch ends
    ],
)
def test_valid_shapes(paths):
    assert get_error_codes(parse_sketch(paths)) == set()


@pytest.mark.parametrize(
    ("paths", "code"),
    [
        ("start>f>a>j>end f>j stop_a>end", "GATEWAY_SPLIT_BYPASSES_JOIN"),
        ("start>f>a>end j>end", "GATEWAY_SPLIT_BYPASSES_JOIN"),
        ("start>f1>f2>j2>j1>kill f2>j1", "GATEWAY_SPLIT_BYPASSES_JOIN"),
        ("start>race>msg1>d>end race>msg2>end", "GATEWAY_SPLIT_BYPASSES_JOIN"),
        ("start>race>a>d1>kill race>b>d2>kill", "GATEWAY_SPLIT_BYPASSES_JOIN"),
        ("start>f1>f2>a>j1>j2>kill f2>j1", "GATEWAY_REGIONS_OVERLAP"),
        ("start>f>a>j>end start2>a", "GATEWAY_JOIN_BYPASSED_BY_START"),
        ("start>b>f>a>j>end side_b>a", "GATEWAY_JOIN_BYPASSED_BY_START"),
        ("start>f>a>j>end side_a>x=a", "SIDE_PATH_ENTERS_JOIN"),
        ("start>f1>f2>a>j2>j1>end side_a>j1", "SIDE_PATH_ENTERS_JOIN"),
        ("start>race>a>d>end race>d side_a>d", "SIDE_PATH_ENTERS_JOIN"),
        ("start>f>x?f x=j>kill", "LOOP_PARTIALLY_OVERLAPS_GATEWAY_REGION"),
        ("start>f>j>x?j x=end", "LOOP_PARTIALLY_OVERLAPS_GATEWAY_REGION"),
        ("start>f>a>j>x?a x=end f>j", "LOOP_PARTIALLY_OVERLAPS_GATEWAY_REGION"),
        ("start>race>msg>d>x?race x=end race>d", "LOOP_CONTAINS_UNSUPPORTED_GATEWAY"),
        ("start>a>end stop_a>a", "LOOP_BACK_EDGE_NOT_FROM_XOR_SPLIT"),
        ("start>f>a>x=a side_a>end f>j>end", "CANNOT_REACH_END"),
        ("start>a>x?start x=end", "WRONG_EDGE_COUNT"),
        ("start>a>side_a>end", "WRONG_EDGE_COUNT"),
        ("start>end>a>end2", "WRONG_EDGE_COUNT"),
        ("start>x=a>end x=end", "WRONG_EDGE_COUNT"),
        ("start>x?a x=end", "WRONG_EDGE_COUNT"),
        ("start>a?end", "INVALID_CONDITION"),
        ("start>f?j>end", "INVALID_CONDITION"),
    ],
)
def test_invalid_shapes(paths, code):
    assert code in get_error_codes(parse_sketch(paths))


def test_loop_limit_requires_one_escalation_edge_that_exits_loop():
    assert get_error_codes(parse_sketch("start>a>x=a x!end", x=LIMITED)) == set()
    for paths in ("start>a>x=a x!end x!end", "start>a>x!a x=end"):
        assert get_error_codes(parse_sketch(paths, x=LIMITED)) == {"LOOP_MAX_ITERATIONS_WITHOUT_ESCALATION_EDGE"}
    assert get_error_codes(parse_sketch("start>x0?end x0=a>x=x0 x!x2=a", x=LIMITED)) == {"CANNOT_REACH_END"}
    assert get_error_codes(parse_sketch("start>a>x=a x!end", x={"maxLoopIterations": -1})) == {"INVALID_DOCUMENT"}


def test_throw_event_cannot_begin_race_branch():
    assert get_error_codes(parse_sketch("start>race>msg1>end race>msg2>end", msg1={"throw": True})) == {
        "RACE_WITHOUT_DISCRIMINATOR"
    }


def test_only_phase_one_errors_skip_later_phases():
    assert get_error_codes(parse_sketch("start>x?end b>end")) == {
        "UNREACHABLE_FROM_START",
        "SPLIT_WITHOUT_DEFAULT_EDGE",
    }
    assert get_error_codes(parse_sketch("start>x?end b>end", b={"id": "c"})) == {"NODE_ID_KEY_MISMATCH"}


def test_revalidation_yields_same_derived_data():
    paths = "start>race1>race2>a>d2>x?race2 x=d1>end race2>d2 race1>d1"
    definition = load_definition(parse_sketch(paths, d2={"originSplitNodeID": "race2"}))
    assert definition.derived.loop_back_edge_ids_by_split_node_id == {"x": "x->race2"}
    assert definition.derived.origin_split_node_ids_by_discriminator_node_id == {"d1": "race1", "d2": "race2"}
    assert load_definition(definition) == definition


@pytest.mark.parametrize(
    ("node", "code"),
    [
        ({"nodeType": "TASK"}, "MISSING_REQUIRED_CONFIG_FIELD"),
        (build_timer(), "MISSING_REQUIRED_CONFIG_FIELD"),
        ({"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": " "}]}}, "MISSING_REQUIRED_CONFIG_FIELD"),
        (build_timer(timerCycle="R/PT0S"), "INVALID_TIMER"),
        (build_timer(timerCycle="0 0 31 2 *"), "INVALID_TIMER"),
        (build_timer(timerDate="tomorrow"), "INVALID_TIMER"),
        (build_timer(timerDate={"var": "due"}, timeZone="Mars/Olympus"), "INVALID_TIMER"),
        ({"nodeType": "WAIT", "config": {"timeout": "soon"}}, "INVALID_TIMER"),
        (build_timer(timerDuration=INVALID_RULE), "INVALID_CONDITION"),
        ({"nodeType": "WAIT", "config": {"timeout": INVALID_RULE}}, "INVALID_CONDITION"),
        ({"nodeType": "WAIT", "effects": [{"set": {"n": INVALID_RULE}}]}, "INVALID_CONDITION"),
        ({"nodeType": "SUBPROCESS", "config": {"join": 0}}, "INVALID_DOCUMENT"),
        ({"nodeType": "SUBPROCESS", "config": {"maxParallel": 0}}, "INVALID_DOCUMENT"),
        ({"nodeType": "SUBPROCESS", "config": {"maxParallel": 2, "join": "none"}}, "INVALID_DOCUMENT"),
        ({"nodeType": "SUBPROCESS", "config": {"onUnmet": "lost"}}, "UNKNOWN_ACTION"),
        ({"nodeType": "STATE"}, "UNKNOWN_ACTION"),
        ({"nodeType": "GATEWAY", "gatewayType": "OR", "mode": "SPLIT"}, "CROSS_REFERENCE_NOT_FOUND"),
    ],
)
def test_error_identifies_invalid_node(node, code):
    (error,) = validate_workflow_definition(build_sequence(node)).errors
    assert (error.code, error.node_id) == (code, "a")


@pytest.mark.parametrize("trigger", ["MESSAGE", "SIGNAL", "TIMER"])
def test_start_requires_field_of_its_trigger_type(trigger):
    assert get_error_codes(parse_sketch("start>end", start={"config": {"triggerType": trigger}})) == {
        "MISSING_REQUIRED_CONFIG_FIELD"
    }


def test_actions_and_guards():
    yes, guarded = {"action": "yes"}, {"action": "no", "condition": {"var": "ok"}}
    assert get_error_codes(build_two_edges({"nodeType": "STATE"}, yes, guarded)) == set()
    assert get_error_codes(build_two_edges({"nodeType": "STATE"}, yes, yes)) == {"UNKNOWN_ACTION"}
    assert get_error_codes(build_two_edges({"nodeType": "WAIT"}, yes, guarded)) == {"INVALID_CONDITION"}
    assert get_error_codes(
        build_two_edges({"nodeType": "STATE", "config": {"assignee": INVALID_RULE}}, yes, guarded)
    ) == {"INVALID_CONDITION"}


def test_unreadable_document_is_reported_as_error(tmp_path):
    assert get_error_codes(tmp_path / "absent.json") == {"INVALID_DOCUMENT"}
    assert get_error_codes(parse_sketch("start>a>end"), limits=Limits(definition_nodes=2)) == {"INVALID_DOCUMENT"}


class VoteConfig(msgspec.Struct):
    quorum: int


class VoteRules:
    config_type = VoteConfig

    def validate(self, node, config, edges):
        if config.quorum < 1:
            yield "quorum must be 1 or more"
        if len(edges) < 2:
            yield ValidationError(code=ValidationErrorCode.WRONG_EDGE_COUNT, message="two edges", node_id=node.id)


def test_custom_nodes_are_checked_by_their_rules():
    def get_errors(quorum, node_type="vote"):
        definition = build_two_edges(
            {"nodeType": node_type, "config": {"quorum": quorum}}, {"condition": {"var": "ok"}}, {}
        )
        return validate_workflow_definition(definition, node_types={"VOTE": VoteRules()}).errors

    assert get_errors(2) == []
    for (error,), expected_text in (
        (get_errors(0), "1 or more"),
        (get_errors("two"), "quorum"),
        (get_errors(2, "VOET"), "'VOTE'"),
    ):
        assert (error.code, error.node_id) == ("INVALID_DOCUMENT", "a")
        assert expected_text in error.message
    one_edge = build_sequence({"nodeType": "VOTE", "config": {"quorum": 1}})
    assert get_error_codes(one_edge, node_types={"VOTE": VoteRules()}) == {"WRONG_EDGE_COUNT"}


ERROR_EVENT = {"eventType": "ERROR", "config": {"errorCode": "E"}}


@pytest.mark.parametrize(
    ("definition", "code", "element_id"),
    [
        (parse_sketch("start>x>a>end x=end"), "EDGE_NEVER_TAKEN", "x->end"),
        (parse_sketch("start>x=a>end x!end"), "EDGE_NEVER_TAKEN", "x->end"),
        (build_two_edges({"nodeType": "WAIT"}, {}, {"action": "late"}), "EDGE_NEVER_TAKEN", "a->end#2"),
        (parse_sketch("start>a=end"), "SETTING_IGNORED", "a->end"),
        (
            parse_sketch("start>a>end stop1_a>end stop2_a>end", stop1_a=ERROR_EVENT, stop2_a=ERROR_EVENT),
            "WATCHER_NEVER_FIRES",
            "stop2_a",
        ),
        (
            parse_sketch("start>a>end stop_a>end", a={"nodeType": "WAIT", "config": {}}, stop_a=ERROR_EVENT),
            "WATCHER_NEVER_FIRES",
            "stop_a",
        ),
    ],
)
def test_definition_with_warning_is_valid(definition, code, element_id):
    validation = validate_workflow_definition(definition)
    assert [(warning.code, warning.edge_id or warning.node_id) for warning in validation.warnings] == [
        (code, element_id)
    ]
    assert validation.result is not None


def test_every_code_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "validation.md").read_text(encoding="utf-8")
    assert [code for code in ValidationErrorCode if f"| `{code}` |" not in page] == []
