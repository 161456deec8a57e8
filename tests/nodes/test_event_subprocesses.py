"""Event subprocesses, under both rule sets: on an App, with a restart after every step, and on the ports engine."""

import pytest

import towpath as tp
from tests.support.activities import add_edge_actions
from tests.support.builder_driver import EngineHarness
from tests.support.event_subprocesses import add_event_subprocess, add_subprocess_contents
from tests.support.flows import (
    build_event,
    build_graph,
    build_parallel,
    build_sequence,
    build_task,
    deploy_and_start,
    wait_for_context,
)
from towpath.testing import Simulation

SCOPE = {"nodeType": "SCOPE"}
INCREMENT_N = {"+": [{"var": "n"}, 1]}


@pytest.fixture(params=["structured", "bpmn"])
def start(request, sim):
    async def deploy_and_start(definition, context=None):
        await sim.deploy(definition | ({"rules": "bpmn"} if request.param == "bpmn" else {}))
        return await sim.start(definition["id"], context)

    return deploy_and_start


def build_nested(**inner_nodes):
    """Return the sequence `box`, `after`, where the SCOPE `box` contains `inner_nodes`."""
    definition = build_sequence(box=SCOPE, after=build_task())
    add_subprocess_contents(definition, "box", **inner_nodes)
    return definition


async def test_subscriptions_do_not_keep_scope_open_but_running_event_subprocesses_do(sim, start):
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "note", "MESSAGE")
    assert (await start(definition)).waiting == ["on_note", "work"]
    assert (await sim.complete("work")).state == "SUCCEEDED"
    assert (await sim.instance()).tokens == {}

    await start(definition)
    await sim.message("note")
    assert (await sim.complete("work")).waiting == ["note_task", "on_note"]
    assert (await sim.message("note")).waiting == ["note_task", "note_task", "on_note"]
    await sim.complete("note_task")
    assert (await sim.complete("note_task")).state == "SUCCEEDED"


async def test_interrupting_event_cancels_forks_and_other_event_subprocesses(sim, start):
    definition = build_parallel(left=build_task(), right=build_task())
    add_event_subprocess(definition, "note", "MESSAGE")
    add_event_subprocess(definition, "abort", "MESSAGE", interrupting=True, resultVariable="reason")
    await start(definition)
    await sim.complete("left")
    await sim.message("note")
    assert (await sim.message("abort", payload="fraud")).waiting == ["abort_task"]
    observation = await sim.complete("abort_task")
    assert (observation.state, observation.context) == ("SUCCEEDED", {"reason": "fraud"})


async def test_interrupted_subprocess_completes_and_keeps_its_boundary_events(sim, start):
    definition = build_nested(work=build_task())
    definition["nodes"]["stop"] = build_event("MESSAGE", on="box", messageName="stop")
    definition["edges"] += build_graph("", {}, ["stop", "end"])["edges"]
    add_event_subprocess(definition, "abort", "MESSAGE", parent="box", interrupting=True)
    await start(definition)
    assert (await sim.message("abort")).waiting == ["abort_task", "stop"]
    assert (await sim.complete("abort_task")).waiting == ["after"]
    await start(definition)
    assert (await sim.message("stop")).state == "SUCCEEDED"


async def test_concurrent_instances_each_see_their_own_payload(sim, start):
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "refund", "MESSAGE", resultVariable="amount")
    definition["nodes"]["refund"]["mapping"] = {"outputs": {"paid": {"merge": [{"var": "paid"}, {"var": "amount"}]}}}
    await start(definition, {"paid": []})
    for amount in (10, 20):
        await sim.message("refund", payload=amount)
    await sim.complete("refund_task")
    assert (await sim.complete("refund_task")).context["paid"] == [10, 20]


async def test_payload_overwrites_input_of_event_subprocess_and_not_outer_variable(sim, start):
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "refund", "MESSAGE")
    definition["nodes"]["on_refund"]["mapping"] = {"fromResult": {"amount": {"var": "amount"}}}
    definition["nodes"]["refund"]["mapping"] = {"inputs": {"amount": 0}, "outputs": {"paid": {"var": "amount"}}}
    await start(definition, {"amount": 500})
    for amount in (10, 20):
        await sim.message("refund", payload={"amount": amount})
    assert (await sim.complete("refund_task")).context == {"amount": 500, "paid": 10}


async def test_each_iteration_subscribes_with_its_own_correlation_key(sim, start):
    definition = build_nested(work=build_task())
    definition["nodes"]["box"] = SCOPE | {"multiInstance": {"forEach": {"var": "ids"}, "itemVariable": "id"}}
    add_event_subprocess(definition, "abort", "MESSAGE", parent="box", interrupting=True, correlationKey="id")
    await start(definition, {"ids": ["a", "b"]})
    assert (await sim.message("abort", key="b")).waiting == ["abort_task", "on_abort", "work"]
    await sim.complete("abort_task")
    assert (await sim.complete("work")).waiting == ["after"]


async def test_timer_cycle_repeats_until_interrupting_timer_fires(sim, start):
    definition = build_sequence(work=build_task())
    count = {"nodeType": "END", "effects": [{"set": {"n": INCREMENT_N}}]}
    add_event_subprocess(definition, "remind", "TIMER", nodes={"count": count}, timerCycle="R/PT1H")
    add_event_subprocess(definition, "expire", "TIMER", interrupting=True, timerDuration={"var": "timeout"})
    await start(definition, {"n": 0, "timeout": "PT210M"})
    observation = await sim.advance("P1D")
    assert (observation.waiting, observation.context["n"]) == (["expire_task"], 3)


async def test_error_goes_to_event_subprocess_before_boundary_event_and_then_outwards(sim, start):
    definition = build_nested(work=build_task())
    definition["nodes"]["boundary"] = build_event("ERROR", on="box", errorCode="inner")
    definition["edges"] += build_graph("", {}, ["boundary", "end"])["edges"]
    add_event_subprocess(definition, "inner", "ERROR", parent="box", resultVariable="error")
    add_event_subprocess(definition, "outer", "ERROR", errorCode="*")
    await start(definition)
    observation = await sim.fail("work", "inner", "no stock")
    assert observation.waiting == ["boundary", "inner_task", "on_outer"]
    assert observation.context == {"error": {"code": "inner", "message": "no stock"}}
    assert (await sim.fail("inner_task", "inner")).state == "SUCCEEDED"
    await start(definition)
    observation = await sim.fail("work", "OTHER")
    assert (observation.waiting, observation.context) == (["outer_task"], {})


async def test_sibling_event_subprocess_catches_nothing_from_another(sim, start):
    definition = build_sequence(work=build_task())
    for name, trigger_type in (("note", "MESSAGE"), ("broken", "ERROR"), ("late", "ESCALATION")):
        add_event_subprocess(definition, name, trigger_type)
    await start(definition)
    await sim.message("note")
    assert "late_task" not in (await sim.escalate("note_task", "late")).waiting
    assert (await sim.fail("note_task", "broken")).incidents == ["note_task"]
    observation = await sim.fail("work", "broken")
    assert (observation.waiting, observation.incidents) == (["broken_task"], [])


@pytest.mark.parametrize("interrupting", [False, True])
async def test_flow_continues_after_thrown_escalation_unless_interrupted(sim, start, interrupting):
    definition = build_sequence(throw=build_event("ESCALATION", escalationCode="late"), work=build_task())
    add_event_subprocess(definition, "late", "ESCALATION", interrupting=interrupting)
    observation = await start(definition)
    assert observation.waiting == (["late_task"] if interrupting else ["late_task", "on_late", "work"])


async def test_error_end_is_caught_and_instance_succeeds(sim, start):
    definition = build_sequence()
    definition["nodes"]["end"]["config"] = {"errorCode": "broken"}
    add_event_subprocess(definition, "broken", "ERROR")
    assert (await start(definition)).waiting == ["broken_task"]
    assert (await sim.complete("broken_task")).state == "SUCCEEDED"


async def test_error_and_escalation_cross_two_called_instances(sim):
    def build_caller(definition_id, child_id):
        call = {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": child_id}]}}
        return add_edge_actions(build_sequence(definition_id, call=call))

    root = build_caller("root", "middle")
    add_event_subprocess(root, "late", "ESCALATION")
    add_event_subprocess(root, "broken", "ERROR")
    for definition in (build_sequence("leaf", work=build_task()), build_caller("middle", "leaf"), root):
        await sim.deploy(definition | {"rules": "bpmn"})
    await sim.start("root")
    assert "late_task" in (await sim.escalate("leaf/work", "late")).waiting
    observation = await sim.fail("leaf/work", "broken")
    assert (observation.waiting, observation.incidents) == (["broken_task"], [])


async def test_event_subprocess_has_event_subprocesses_of_its_own(sim, start):
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "note", "MESSAGE", resultVariable="id")
    add_event_subprocess(definition, "undo", "MESSAGE", parent="note", interrupting=True, correlationKey="id")
    await start(definition)
    for id in ("a", "b"):
        await sim.message("note", payload=id)
    assert (await sim.message("undo", key="a")).waiting == ["note_task", "on_note", "on_undo", "undo_task", "work"]


async def test_non_interrupting_boundary_branch_keeps_process_subscriptions_open(sim, start):
    nodes = {"work": build_task(), "ping": build_event("MESSAGE", "work", False, messageName="ping")}
    definition = build_graph("flow", nodes | {"pong": build_task()}, ["start", "work", "end"], ["ping", "pong", "end"])
    add_event_subprocess(definition, "abort", "MESSAGE", interrupting=True)
    await start(definition)
    await sim.message("ping")
    assert (await sim.complete("work")).waiting == ["on_abort", "pong"]
    assert (await sim.message("abort")).waiting == ["abort_task"]


async def test_terminate_end_closes_subscriptions_and_event_subprocesses(sim, start):
    definition = build_sequence(work=build_task())
    definition["nodes"]["end"]["config"] = {"terminate": True}
    add_event_subprocess(definition, "note", "MESSAGE")
    await start(definition)
    await sim.message("note")
    assert (await sim.complete("work")).state == "SUCCEEDED"


@pytest.mark.parametrize("sim", ["app", "restarts"], indirect=True)
async def test_subscription_with_absent_correlation_key_can_be_retried(sim, start):
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "note", "MESSAGE", correlationKey="id")
    assert (await start(definition)).incidents == ["on_note"]
    await sim.retry("on_note", {"id": 7})
    await sim.message("note", key=7)
    await sim.complete("work")
    assert (await sim.complete("note_task")).state == "SUCCEEDED"


@pytest.mark.parametrize(("node_id", "field"), [("note", "inputs"), ("on_note", "outputs")])
async def test_payload_survives_incident_in_mapping(sim, start, node_id, field):
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "note", "MESSAGE", interrupting=True, resultVariable="text")
    definition["nodes"][node_id]["mapping"] = {field: {"m": INCREMENT_N}}
    await start(definition, {"n": "x"})
    assert (await sim.message("note", payload="hello")).incidents == ["note"]
    observation = await sim.retry("note", {"n": 1})
    assert (observation.waiting, observation.context["text"]) == (["note_task"], "hello")


async def test_buffered_messages_and_signals_reach_subscription_and_start_no_instance():
    definition = build_sequence(before=build_task(), box=SCOPE)
    add_subprocess_contents(definition, "box", work=build_task())
    add_event_subprocess(definition, "note", "MESSAGE", parent="box", correlationKey="id")
    add_event_subprocess(definition, "alarm", "SIGNAL")
    async with Simulation() as simulation:
        await simulation.deploy(definition)
        await simulation.start("flow", {"id": 7})
        for _ in range(2):
            await simulation.message("note", key=7)
        await simulation.signal("alarm")
        waiting = (await simulation.complete("before")).waiting
        assert waiting == ["alarm_task", "note_task", "note_task", "on_alarm", "on_note", "work"]
        assert len((await simulation.driver.app.instances()).items) == 1


async def test_write_to_branch_payload_is_visible_after_scope_completes(sim, start):
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "refund", "MESSAGE", nodes={"box": SCOPE}, resultVariable="amount")
    add_subprocess_contents(definition, "box", adjust=build_task(result="amount"))
    definition["nodes"]["refund"]["mapping"] = {"outputs": {"paid": {"var": "amount"}}}
    await start(definition)
    await sim.message("refund", payload=100)
    assert (await sim.complete("adjust", 80)).context["paid"] == 80


async def test_subscription_survives_reopening_of_database(app, rows):
    definition = build_sequence(approval=build_event("MESSAGE", messageName="never"))
    nodes = {"aborted": {"nodeType": "END"}}
    add_event_subprocess(
        definition, "abort", "MESSAGE", nodes=nodes, interrupting=True, correlationKey="id", resultVariable="reason"
    )
    async with app:
        run = await deploy_and_start(app, definition, {"id": 7})
    async with app:
        assert (await app.send("abort", key=7, payload="fraud")).instance_ids == (run.id,)
        assert await wait_for_context(app.run(run.id)) == {"id": 7, "reason": "fraud"}
    assert rows.count_remaining_work() == {}


@pytest.mark.parametrize("parent", [None, "box"])
async def test_fault_in_subscription_fails_instance_under_fail_policy(parent):
    definition = build_nested(work=build_task())
    add_event_subprocess(definition, "expire", "TIMER", parent=parent, timerDuration={"var": "absent"})
    harness = EngineHarness(definition)
    with pytest.raises(tp.Fault, match="timerDuration"):
        await harness.begin()
    [instance] = harness.calls["create"]
    assert (instance.state, instance.tokens, harness.calls["dispatch"]) == ("FAILED", {}, [])


async def test_lifecycle_hook_sees_start_as_event_node():
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "note", "MESSAGE")
    add_event_subprocess(definition, "abort", "SIGNAL", interrupting=True)
    harness = await EngineHarness(definition).begin()
    note, abort = (context.node for context in harness.calls["on_event_node_entered"])
    assert (note.id, note.event_type, note.config.message_name) == ("on_note", "MESSAGE", "note")
    assert (note.interrupts, abort.interrupts) == (False, True)
    await harness.engine.on_signal_received(*await harness.get_trigger_target("on_abort"))
    reasons = {context.node.id: context.reason for context in harness.calls["on_event_node_left"]}
    assert reasons == {"on_abort": "RESOLVED", "on_note": "CANCELLED"}


async def test_timer_scheduler_repeats_cycle_also_after_restart():
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "remind", "TIMER", timerCycle="R3/PT1H")
    now_ms = 0
    scheduler = tp.InProcessTimerScheduler(lambda *ids: harness.engine.on_timer_fired(*ids), clock_ms=lambda: now_ms)
    hook = tp.TimerSchedulerEventNodeLifecycleHook(scheduler)
    harness = await EngineHarness(definition, clock=lambda: now_ms, event_node_lifecycle_hook=hook).begin()
    now_ms = 3_600_000
    await scheduler.run_due()
    scheduler.cancel_all()
    await tp.rearm_timers_from_storage(harness.storage, harness.registry, scheduler)
    now_ms *= 10
    await scheduler.run_due()
    assert (await harness.waiting()).count("remind_task") == 3
    assert scheduler.to_json() == {}
