import pytest

import towpath as tp
from tests.support.core_harness import MINUTE_MS, CoreHarness, build_event_node, build_increment_effect
from tests.validation.sketch import parse_sketch
from towpath.core.triggers import MessageReceived, SignalReceived, TaskFailed, TimerFired

CORRELATED_MESSAGE = {"config": {"messageName": "paid", "correlationKey": "order.id", "resultVariable": "payment"}}


def test_message_subscription_has_text_key_and_stores_payload():
    run = CoreHarness(parse_sketch("start>msg>end", msg=CORRELATED_MESSAGE), {"order": {"id": 42}})
    assert (run.get_token("msg").wait.name, run.get_token("msg").wait.key) == ("paid", "42")
    run.send("msg", MessageReceived, {"cents": 5})
    assert (run.instance.state, run.context["payment"]) == ("SUCCEEDED", {"cents": 5})


@pytest.mark.parametrize("order", [{}, {"id": None}, {"id": True}, {"id": 1.5}, {"id": [1]}])
def test_unusable_correlation_key_opens_incident(order):
    assert CoreHarness(parse_sketch("start>msg>end", msg=CORRELATED_MESSAGE), {"order": order}).incidents == {
        "msg": "UNUSABLE_VALUE"
    }


def test_signal_event_stores_payload():
    run = CoreHarness(
        parse_sketch("start>s>end", s=build_event_node("SIGNAL", {"signalName": "go", "resultVariable": "got"}))
    )
    run.send("s", SignalReceived, [1])
    assert (run.instance.state, run.context) == ("SUCCEEDED", {"got": [1]})


def test_throw_events_do_not_wait():
    definition = parse_sketch(
        "start>a>b>c>e>end",
        a=build_event_node(
            "MESSAGE", {"messageName": "m", "correlationKey": "id", "payloadVariables": ["n"]}, throw=True
        ),
        b=build_event_node("SIGNAL", {"signalName": "s"}, throw=True),
        c=build_event_node("ERROR", {"errorCode": "E"}),
        e=build_event_node("ESCALATION", {"escalationCode": "UP"}),
    )
    changes = CoreHarness(definition, {"id": 7, "n": 1}).changes
    thrown = [(each.is_signal, each.name, each.key, each.payload) for each in changes.thrown]
    assert thrown == [(False, "m", "7", {"n": 1}), (True, "s", None, {})]
    assert [each.type for each in changes.events] == ["error.raised", "escalation.raised", "instance.completed"]


def test_each_non_interrupting_branch_has_its_own_payload():
    definition = parse_sketch(
        "start>a>end side_a>check>pay>end",
        side_a={"config": {"messageName": "refund", "resultVariable": "amount"}},
        pay={"config": {"taskType": "pay", "payloadVariables": ["amount"]}},
    )
    run = CoreHarness(definition)
    for amount in (5, 7):
        run.send("side_a", MessageReceived, amount)
    for node in ("a", "check", "check"):
        run.complete(node)
    assert [token.wait.data for token in run.instance.tokens.values()] == [{"amount": 5}, {"amount": 7}]


def test_wildcard_does_not_catch_task_failed():
    run = CoreHarness(
        parse_sketch("start>a>end any>end", any=build_event_node("ERROR", {"errorCode": "*"}, attachedToNodeID="a"))
    )
    run.send("a", TaskFailed, "TASK_FAILED")
    assert run.incidents == {"a": "TASK_FAILED"}


@pytest.mark.parametrize(
    ("field", "value", "due_ms"), [("timerDuration", "PT2M", 2 * MINUTE_MS), ("timerDate", "1970-01-01T00:00:03", 3000)]
)
def test_timer_expression_is_evaluated_on_entry(field, value, due_ms):
    run = CoreHarness(parse_sketch("start>t>end", t=build_event_node("TIMER", {field: {"var": "when"}})))
    for unusable in (None, "soon", 5, []):
        run.retry(when=unusable)
        assert run.incidents == {"t": "UNUSABLE_VALUE"}
    run.retry(when=value)
    assert run.instance.find_next_timer()[0] == due_ms


def start_with_boundary_timer(config, **execution_config):
    boundary_event = build_event_node("TIMER", config, attachedToNodeID="a", effects=[build_increment_effect("fired")])
    return CoreHarness(parse_sketch("start>a>end remind>end", remind=boundary_event), **execution_config)


@pytest.mark.parametrize(("max_catch_up_fires", "fired"), [(1, 1), (3, 3), (None, 10)])
def test_cycle_catches_up_to_limit_without_drift(max_catch_up_fires, fired):
    run = start_with_boundary_timer({"timerCycle": "R/PT1M"}, max_catch_up_fires=max_catch_up_fires)
    run.advance_clock_to(10 * MINUTE_MS + 500)
    assert (run.context["fired"], run.instance.find_next_timer()[0]) == (fired, 11 * MINUTE_MS)


@pytest.mark.parametrize(("config", "fired"), [({"timerDuration": "PT1M"}, 1), ({"timerCycle": "R2/PT1M"}, 2)])
def test_exhausted_timer_rejects_another_firing(config, fired):
    run = start_with_boundary_timer(config, max_catch_up_fires=None)
    run.advance_clock_to(10 * MINUTE_MS)
    with pytest.raises(tp.StaleTrigger):
        run.send("remind", TimerFired)
    assert run.context["fired"] == fired
