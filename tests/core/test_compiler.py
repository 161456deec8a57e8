import pytest

import towpath as tp
from tests.support.core_harness import CoreHarness, compile_plan
from tests.validation.sketch import parse_sketch
from towpath.core.triggers import MessageReceived

MULTI_INSTANCE = {"multiInstance": {"count": 2, "output": {"var": "n"}, "resultVariable": "all"}}
NUMBER_TASK = {"config": {"taskType": "work", "resultVariable": "n"}}


@pytest.mark.parametrize(("rules", "expected"), [("wflib", False), ("bpmn", True)])
def test_the_rules_become_properties_of_each_node(rules, expected):
    node = compile_plan(parse_sketch("start>a>end") | {"rules": rules}).nodes["a"]
    assert (node.merges_result, node.propagates_to_caller, node.splits_candidate_groups) == (expected,) * 3


def test_the_default_rules_lower_only_the_multi_instance_activity():
    run = CoreHarness(parse_sketch("start>f1>a>j1>end f1>b>j1", a=MULTI_INSTANCE | NUMBER_TASK))
    assert {id: node.source_id for id, node in run.plan.nodes.items() if "#" in id} == {"a#rounds": "a", "a#done": "a"}
    for result in (1, 2):
        run.complete("a", result)
    run.complete("b", {"not_merged": True})
    assert (run.instance.state, run.context) == (tp.WorkflowState.SUCCEEDED, {"all": [1, 2]})


def test_a_boundary_event_cancels_all_iterations_under_the_default_rules():
    run = CoreHarness(parse_sketch("start>a>end stop_a>b>end", a=MULTI_INSTANCE | NUMBER_TASK))
    run.send("stop_a", MessageReceived)
    assert (run.waiting, run.instance.scopes) == (["b"], {})


@pytest.mark.parametrize(("rules", "merged"), [("wflib", {}), ("bpmn", {"price": 4})])
def test_outputs_read_the_members_of_a_result_under_both_rule_sets(rules, merged):
    mapping = {"mapping": {"outputs": {"total": {"*": [{"var": "price"}, 2]}}}}
    run = CoreHarness(parse_sketch("start>a>end", a=mapping) | {"rules": rules})
    run.complete("a", {"price": 4})
    assert run.context == {"total": 8, **merged}
