import pytest

import towpath as tp
from tests.support.random_bpmn import build_bpmn

LIMITED = {"maxLoopIterations": 2}


def get_errors(definition, **limits):
    errors = tp.validate_workflow_definition(definition, limits=tp.Limits(**limits)).errors
    return [(error.code, error.edge_id or error.node_id) for error in errors]


def add_escalation_edge(definition):
    definition["edges"][-1]["isLoopEscalation"] = True
    return definition


@pytest.mark.parametrize(
    ("definition", "code", "element_id"),
    [
        (build_bpmn("start>x?a>and x=b>and"), "CAN_DEADLOCK", "and"),
        (build_bpmn("start>a>and start>b>and stop_a"), "CAN_DEADLOCK", "and"),
        (build_bpmn("start>box box:start1>a>and box:side_a>and"), "CAN_DEADLOCK", "and"),
        (build_bpmn("start>and1>x?and2 x=and2 and1>and2"), "CAN_DEADLOCK", "and2"),
        (build_bpmn("start>and1>a>and2 and1>b>x?a x=and2"), "CAN_DEADLOCK", "and2"),
        (build_bpmn("start>x?a>or x=b>or"), "OR_JOIN_NOT_PAIRED", "or"),
        (build_bpmn("start>or1?a>or2 or1?x?or2 x=b"), "OR_JOIN_NOT_PAIRED", "or2"),
        (build_bpmn("start>or1?or2?a>or3>or4 or2?or3 or1?or4 side_a>or4"), "OR_JOIN_NOT_PAIRED", "or4"),
        (build_bpmn("start>race>msg race>a"), "RACE_WITHOUT_DISCRIMINATOR", "race"),
        (build_bpmn("start>a>b>a"), "CANNOT_REACH_END", "start"),
        (
            add_escalation_edge(build_bpmn("start>a>b>x?a x?b x>end", x=LIMITED)),
            "LOOP_SPLIT_CLOSES_MULTIPLE_LOOPS",
            "x",
        ),
        (
            add_escalation_edge(build_bpmn("start?a>x?a start?x x>end", x=LIMITED)),
            "LOOP_MAX_ITERATIONS_ON_NON_LOOP_SPLIT",
            "x",
        ),
        (build_bpmn("start>box"), "NO_START_NODE", "box"),
        (build_bpmn("start>box box:start1>a a>end"), "INVALID_DOCUMENT", "a->end"),
        (build_bpmn("start>a a:b"), "CROSS_REFERENCE_WRONG_TYPE", "b"),
        (build_bpmn("start>a#1"), "INVALID_DOCUMENT", "a#1"),
        (build_bpmn("start>a", a={"multiInstance": {}}), "INVALID_DOCUMENT", "a"),
        (build_bpmn("start>a", a={"multiInstance": {"forEach": {}}}), "INVALID_DOCUMENT", "a"),
    ],
)
def test_invalid_definition_is_rejected(definition, code, element_id):
    assert get_errors(definition)[0] == (code, element_id)


def test_deadlock_error_contains_shortest_trace():
    (error,) = tp.validate_workflow_definition(build_bpmn("start>a?b>c>and a?d>and")).errors
    assert "after this run: 'start'; 'a' to 'd'; 'd'. " in error.message


def test_nested_forks_need_no_state_search():
    branches = " ".join(f"and1>a{n}>and2 or1?b{n}>or2" for n in range(50))
    assert get_errors(build_bpmn(f"start>and1 and2>or1 {branches}"), explored_states=0) == []


def test_all_scopes_share_explored_states_limit():
    def build_scopes(count):
        scope_paths = "box{n}:start{n}>a{n}>and{n} box{n}:start{n}>and{n} box{n}:start{n}>end{n}"
        return build_bpmn(" ".join(f"start>box{n} {scope_paths.format(n=n)}" for n in range(count)))

    assert get_errors(build_scopes(2), explored_states=10) == []
    assert [code for code, _ in get_errors(build_scopes(9), explored_states=10)] == ["TOO_MANY_STATES"]
