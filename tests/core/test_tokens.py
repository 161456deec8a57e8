from itertools import permutations

import pytest
from msgspec.structs import replace

import towpath as tp
from tests.support.core_harness import CoreHarness, build_event_node, capture_state, compile_plan
from tests.validation.sketch import parse_sketch
from towpath.core import triggers

FORK = parse_sketch("start>f1>a>j1>after>end f1>b>j1 f1>c>j1")
LOOP = parse_sketch("start>a>x1?a x1=end")


def test_tickets_are_the_same_on_recompute_and_differ_with_the_seed():
    assert capture_state(CoreHarness(FORK).instance) == capture_state(CoreHarness(FORK).instance)
    assert not CoreHarness(FORK).instance.tokens.keys() & CoreHarness(FORK, seed="other").instance.tokens.keys()


def test_the_ticket_after_a_join_is_the_same_for_any_arrival_order():
    tickets = set()
    for order in permutations("abc"):
        run = CoreHarness(FORK)
        for node in order:
            run.complete(node)
        tickets.add(run.get_token("after").ticket)
    assert len(tickets) == 1


@pytest.mark.parametrize(("strategy", "ids"), [(tp.ReuseTokenStrategy(), 1), (tp.NewTokenPerIterationStrategy(), 4)])
def test_each_iteration_has_its_own_ticket_and_the_strategy_chooses_the_id(strategy, ids):
    run = CoreHarness(LOOP, {"go": True}, strategy=strategy)
    tokens = [run.get_token("a")]
    for _ in range(3):
        run.complete("a")
        tokens.append(run.get_token("a"))
    assert len({token.ticket for token in tokens}) == 4
    records = list(run.rebuild_all_tokens().values())
    assert [record.parent_token_id for record in records] == [None, *(token.id for token in tokens[: ids - 1])]
    assert [record.active for record in records] == [False] * (ids - 1) + [True]


def test_a_custom_strategy_names_branches_and_the_token_after_a_join():
    class Named(tp.ReuseTokenStrategy):
        def fork(self, token, target_node_ids):
            return [replace(token, id=f"to-{node}", parent_token_id=token.id) for node in target_node_ids]

        def merge(self, survivor, retired_sibling_ids):
            return replace(survivor, id="+".join(retired_sibling_ids), parent_token_id=survivor.id)

    run = CoreHarness(FORK, strategy=Named())
    for node in "bac":
        run.complete(node)
    assert run.get_token("after").id == "to-b+to-a"
    assert run.rebuild_all_tokens()["to-b+to-a"].parent_token_id == "to-c"


def test_history_rebuilds_completed_tokens_with_parents_and_siblings():
    run = CoreHarness(FORK)
    a, b, c = (run.get_token(node).id for node in "abc")
    for node in "abc":
        run.complete(node)
    records = run.rebuild_all_tokens()
    root = records[records[a].parent_token_id]
    assert (root.position_node_id, root.parent_token_id) == ("f1", None)
    assert (records[b].position_node_id, records[b].sibling_token_ids) == ("j1", [a, c])
    assert [record.id for record in records.values() if record.active] == [c]


ACCEPTED_TRIGGERS = {
    "a": {"TaskCompleted", "TaskFailed", "TaskEscalated"},
    "msg": {"MessageReceived"},
    "signal": {"SignalReceived"},
    "timer": {"TimerFired"},
    "error": set(),
    "j1": set(),
}


@pytest.mark.parametrize("node", ACCEPTED_TRIGGERS)
def test_a_trigger_of_the_wrong_kind_changes_nothing(node):
    definition = parse_sketch(
        "start>f1>a>m1>j1>end error>m1 f1>msg>j1 f1>signal>j1 f1>timer>j1 f1>j1",
        signal=build_event_node("SIGNAL", {"signalName": "go"}),
        timer=build_event_node("TIMER", {"timerDuration": "PT1H"}),
        error=build_event_node("ERROR", {"errorCode": "*"}, attachedToNodeID="a"),
    )
    run = CoreHarness(definition)
    before = capture_state(run.instance)
    for kind in set().union(*ACCEPTED_TRIGGERS.values()) - ACCEPTED_TRIGGERS[node]:
        with pytest.raises(tp.StaleTrigger):
            run.send(node, getattr(triggers, kind), *([] if kind == "TimerFired" else ["X"]))
        assert (capture_state(run.instance), run.changes.records, run.changes.faults) == (before, [], ())


def test_the_default_start_is_the_only_manual_one_else_the_only_one():
    by_signal = {"config": {"triggerType": "SIGNAL", "signalName": "go"}}
    assert compile_plan(parse_sketch("start1>end start2>end", start1=by_signal)).resolve_start_node_id(None) == "start2"
    assert compile_plan(parse_sketch("start1>end", start1=by_signal)).resolve_start_node_id(None) == "start1"
    plan = compile_plan(parse_sketch("start1>end start2>end"))
    assert plan.resolve_start_node_id("start2") == "start2"
    for requested in (None, "end"):
        with pytest.raises(tp.InvalidValue, match="'start1', 'start2'"):
            plan.resolve_start_node_id(requested)
