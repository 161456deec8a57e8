import pytest

import towpath as tp
from towpath.testing import Simulation

work, handle = tp.task("work"), tp.task("handle")
EVENTS = {
    "message": (
        tp.message("stop", key="order"),
        lambda simulation: simulation.message("stop", key="A", payload={"x": 1}),
    ),
    "signal": (tp.signal("stop"), lambda simulation: simulation.signal("stop", payload={"x": 1})),
    "timer": (tp.timer(tp.var("delay")), lambda simulation: simulation.advance("PT1H")),
}
CONTEXT = {"order": "A", "delay": "PT1H"}

pytestmark = pytest.mark.parametrize("rules", ["wflib", "bpmn"])


@pytest.fixture
def simulation():
    with Simulation() as simulation:
        yield simulation


def start_workflow(simulation, rules, *steps):
    simulation.deploy(tp.workflow("flow", *steps, rules=rules))
    return simulation.start("flow", CONTEXT)


@pytest.mark.parametrize(("event", "trigger"), EVENTS.values(), ids=EVENTS)
def test_interrupting_event_cancels_workflow_and_discards_payload(simulation, rules, event, trigger):
    start_workflow(simulation, rules, tp.on_event(event, handle, tp.end("stopped")), tp.start(), work)
    assert trigger(simulation).waiting == ["handle"]
    observation = simulation.complete("handle")
    assert (observation.state, observation.context) == ("SUCCEEDED", CONTEXT)


@pytest.mark.parametrize(("event", "trigger"), EVENTS.values(), ids=EVENTS)
def test_subprocess_waits_for_non_interrupting_event_subprocess(simulation, rules, event, trigger):
    subprocess = tp.subprocess("inner", work, tp.on_event(event, handle, interrupting=False, id="on"))
    start_workflow(simulation, rules, subprocess, tp.task("next"))
    assert trigger(simulation).waiting == ["handle", "on:start", "work"]
    assert simulation.complete("work").waiting == ["handle", "on:start"]
    assert simulation.complete("handle").waiting == ["next"]


def test_timer_cycle_starts_event_subprocess_on_each_occurrence(simulation, rules):
    increment = tp.assign(count=tp.var("count", 0) + 1)
    start_workflow(simulation, rules, work, tp.on_event(tp.timer(every="PT1H", times=3), increment, interrupting=False))
    assert simulation.advance("P1D").context["count"] == 3
    assert simulation.complete("work").state == "SUCCEEDED"


def test_error_event_subprocess_catches_task_error(simulation, rules):
    subprocess = tp.subprocess("inner", work, tp.on_event(tp.error("DECLINED", into="error"), handle))
    start_workflow(simulation, rules, subprocess, tp.task("next"))
    observation = simulation.fail("work", "DECLINED")
    assert (observation.waiting, observation.context["error"]["code"]) == (["handle"], "DECLINED")
    assert simulation.complete("handle").waiting == ["next"]


def test_error_of_event_subprocess_propagates_to_boundary_event_of_its_scope(simulation, rules):
    failing = tp.on_event(tp.signal("stop"), tp.fail("STOP"), interrupting=False)
    start_workflow(simulation, rules, tp.subprocess("inner", work, failing).catch("STOP", tp.end("stopped")))
    assert simulation.signal("stop").state == "SUCCEEDED"


@pytest.mark.parametrize(
    ("interrupting", "expected"), [(True, ["handle"]), (False, ["handle", "on_LATE:start", "work"])]
)
def test_escalation_event_subprocess(simulation, rules, interrupting, expected):
    handler = tp.on_event(tp.escalation("LATE"), handle, interrupting=interrupting)
    assert (
        start_workflow(simulation, rules, tp.subprocess("inner", tp.escalate("LATE"), work), handler).waiting
        == expected
    )


def test_subprocess_does_not_change_rules_or_other_nodes(rules):
    steps = [work, tp.message("go"), tp.parallel(tp.task("a"), tp.task("b").then(tp.fail("BAD")))]
    plain = tp.workflow("flow", steps, rules=rules)
    extended = tp.workflow("flow", tp.subprocess("inner", handle), steps, rules=rules)
    assert extended.rules == rules
    assert {key: extended.nodes[key] for key in plain.nodes} == plain.nodes


def test_digest_depends_on_order_of_event_subprocesses(rules):
    handlers = [tp.on_event(tp.timer(60), id=name) for name in ("first", "second")]
    document = tp.definition_to_dict(tp.workflow("flow", work, handlers, rules=rules))
    reordered = document | {"nodes": {"second": None} | document["nodes"]}
    assert tp.definition_digest(tp.read_draft(reordered)) != tp.definition_digest(tp.read_draft(document))
