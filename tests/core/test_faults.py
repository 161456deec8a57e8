import pytest

import towpath as tp
from tests.support.core_harness import CoreHarness, build_event_node, build_increment_effect, capture_state
from tests.validation.sketch import parse_sketch
from towpath.core.triggers import MessageReceived, RetryIncidents, SetVariables, TaskCompleted, TaskFailed

NEEDS_N = {"set": {"twice": {"*": [{"var": "n"}, 2]}}}
DEADLINE = build_event_node("TIMER", {"timerDuration": {"var": "timeout"}}, attachedToNodeID="a", cancelActivity=True)
STORES_RESULT = {"config": {"taskType": "work", "resultVariable": "result"}}


def test_the_fail_policy_ends_the_instance_and_cancels_the_other_tokens():
    run = CoreHarness(parse_sketch("start>f1>a>j1>end f1>b>j1"), policy=tp.FaultPolicy.FAIL)
    other = run.get_token("b").ticket
    run.send("a", TaskFailed, "BOOM", "it broke")
    assert (run.instance.state, run.instance.error) == ("FAILED", tp.WorkflowError("BOOM", "it broke", "a"))
    assert (run.instance.tokens, run.instance.scopes) == ({}, {})
    assert run.changes.reasons[other] == "FAILED"
    assert [fault.node_id for fault in run.changes.faults] == ["a"]
    assert [event.type for event in run.changes.events] == ["instance.completed"]


def test_the_fail_policy_leaves_no_boundary_event_of_an_activity_that_never_waited():
    run = CoreHarness(parse_sketch("start>a>end stop_a>end late>end", late=DEADLINE), policy=tp.FaultPolicy.FAIL)
    assert (run.instance.error.code, run.instance.tokens, run.changes.added_tokens) == ("UNUSABLE_VALUE", {}, {})


def test_effects_run_in_order_and_one_set_reads_the_earlier_context():
    swap = {"set": {"a": {"var": "b"}, "b": {"var": "a"}}}
    definition = parse_sketch("start>t>end", t={"effects": [swap, "pair"]})
    run = CoreHarness(definition, {"a": 1, "b": 2}, effects={"pair": lambda c: {"pair": [c["a"], c["b"]]}})
    assert run.context == {"a": 2, "b": 1, "pair": [2, 1]}


def test_an_effect_cannot_change_the_context_it_is_given():
    definition = parse_sketch("start>t>end", t={"effects": ["mutate"]})
    assert CoreHarness(definition, {"items": [1]}, effects={"mutate": lambda c: c["items"].clear()}).context == {
        "items": [1]
    }


def test_an_unregistered_effect_is_an_incident():
    assert CoreHarness(parse_sketch("start>t>end", t={"effects": ["nobody"]})).incidents == {"t": "UNKNOWN_EFFECT"}


@pytest.mark.parametrize("node", ["start", "f1", "j1", "t"])
def test_a_retry_repeats_no_effect_that_was_done(node):
    run = CoreHarness(
        parse_sketch(
            "start>f1>j1>t>end f1>j1",
            **{node: {"effects": [build_increment_effect("before"), NEEDS_N, build_increment_effect("after")]}},
        )
    )
    run.retry()
    assert run.incidents == {node: "CONDITION_EVALUATION_FAILED"}
    run.retry(n=4)
    assert (run.waiting, run.context) == (["t"], {"before": 1, "n": 4, "twice": 8, "after": 1})


def test_a_retried_task_keeps_its_key_and_boundary_events_under_a_new_ticket():
    run = CoreHarness(parse_sketch("start>a>end stop_a>b>end", a={"effects": [build_increment_effect("entered")]}))
    first = run.get_token("a")
    run.send("a", TaskFailed, "BOOM")
    assert run.waiting == ["stop_a"]
    run.retry()
    assert run.get_token("a").key == first.ticket != run.get_token("a").ticket
    run.send("stop_a", MessageReceived)
    assert (run.waiting, run.context) == (["b"], {"entered": 1})


def test_a_boundary_event_that_cannot_be_armed_stops_alone_until_it_is_retried():
    run = CoreHarness(parse_sketch("start>a>end late>b>end", late=DEADLINE))
    assert (run.waiting, run.incidents) == (["a"], {"late": "UNUSABLE_VALUE"})
    run.send("a", TaskFailed, "BOOM")
    run.retry(timeout="PT1S")
    assert run.waiting == ["a", "late"]
    run.advance_clock_to(1000)
    assert run.waiting == ["b"]


def test_the_incident_of_a_boundary_event_ends_with_its_activity():
    run = CoreHarness(parse_sketch("start>a>end late>end", late=DEADLINE))
    run.complete("a")
    assert (run.instance.state, run.instance.incident_count) == ("SUCCEEDED", 0)


@pytest.mark.parametrize(("event_id", "waiting_ids"), [("stop_a", []), ("side_a", ["a", "side_a"])])
def test_boundary_event_effects_run_when_it_fires_and_a_retry_does_not_wait_again(event_id, waiting_ids):
    run = CoreHarness(
        parse_sketch(
            f"start>a>end {event_id}>b>end", **{event_id: {"effects": [build_increment_effect("fired"), NEEDS_N]}}
        )
    )
    assert (run.context, run.incidents) == ({}, {})
    armed = run.get_token(event_id).ticket
    run.send(event_id, MessageReceived)
    assert (run.waiting, list(run.incidents)) == (waiting_ids, [event_id])
    assert armed not in [token.ticket for token in run.instance.tokens.values() if token.incident]
    run.retry(n=1)
    assert (run.waiting, run.context["fired"]) == (sorted([*waiting_ids, "b"]), 1)


def test_a_loop_that_never_waits_is_an_incident_that_a_retry_can_resolve():
    run = CoreHarness(parse_sketch("start>m1>x1?m1 x1=end"), {"go": True}, limits=tp.Limits(moves_without_trigger=50))
    assert list(run.incidents.values()) == ["ENDLESS_LOOP"]
    run.retry(go=False)
    assert run.instance.state == "SUCCEEDED"


def test_a_timer_that_is_always_due_does_not_hide_an_endless_loop():
    definition = parse_sketch(
        "start>m1>t>x1?m1 x1=end", t=build_event_node("TIMER", {"timerDate": "1960-01-01T00:00:00Z"})
    )
    run = CoreHarness(definition, {"go": True}, limits=tp.Limits(moves_without_trigger=50))
    run.advance_clock_to(0)
    assert list(run.incidents.values()) == ["ENDLESS_LOOP"]


def test_a_result_past_the_context_limit_is_an_incident_and_stays_in_history():
    run = CoreHarness(
        parse_sketch("start>a>end", a=STORES_RESULT), {"held": "x" * 60}, limits=tp.Limits(value_bytes=100)
    )
    run.complete("a", "y" * 60)
    assert (run.incidents, list(run.context)) == ({"a": "CONTEXT_TOO_LARGE"}, ["held"])
    assert [entry.detail for entry in run.history if entry.type == "LATE_RESULT"] == [{"result": "y" * 60}]
    before = capture_state(run.instance)
    for trigger in (SetVariables({"more": "z" * 60}), RetryIncidents({"more": "z" * 60})):
        with pytest.raises(tp.Refused, match="limit of 100 bytes"):
            run.apply(trigger)
    assert capture_state(run.instance) == before
    run.retry(held="")
    run.send("a", TaskCompleted, "y" * 60)
    assert run.instance.state == "SUCCEEDED"
