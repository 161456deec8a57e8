import asyncio
from itertools import groupby

import pytest

import towpath as tp
from tests.support.builder_driver import EngineHarness
from tests.support.flows import (
    build_boundary_definition,
    build_event,
    build_graph,
    build_parallel,
    build_sequence,
    build_task,
    wait_until,
)

TWO_TASKS = build_sequence(a=build_task(result="r"), b=build_task("second", payloadVariables=["r"]))
MESSAGE = build_event("MESSAGE", messageName="m", resultVariable="received")


async def test_step_calls_dispatcher_hook_log_storage_and_notifier_in_order():
    harness = await EngineHarness(build_parallel(m=MESSAGE, a=build_task())).begin()
    assert [name for name, _ in groupby(harness.order)] == [
        *("dispatch", "on_event_node_entered", "append", "create", "on_task_dispatched", "on_instance_transitioned")
    ]


async def test_notifications_have_the_saved_version():
    harness = await EngineHarness(TWO_TASKS).begin({"n": 1})
    await harness.engine.on_task_completed(*await harness.get_trigger_target("a"), [7])
    id, ticket = await harness.get_trigger_target("b")
    assert harness.calls["dispatch"][-1] == (id, ticket, "second", {"r": [7]}, {"n": 1, "r": [7]})
    await harness.engine.on_task_completed(id, ticket)
    assert [(p.node_id, p.target_version) for p in harness.calls["on_task_dispatched"]] == [("a", 1), ("b", 2)]
    transitions = harness.calls["on_instance_transitioned"]
    assert [(p.state, p.target_version) for p in transitions] == [("WAITING", 1), ("WAITING", 2), ("SUCCEEDED", 3)]
    assert (harness.calls["on_instance_completed"], (await harness.instance()).version) == (transitions[-1:], 3)


async def test_dispatcher_receives_copies_of_payload_and_context():
    harness = EngineHarness(build_sequence(a=build_task(payloadVariables=["r"])))
    harness.on["dispatch"] = lambda *call: [variables["r"].clear() for variables in call[3:]]
    await harness.begin({"r": [1]})
    assert (await harness.instance()).context == {"r": [1]}


async def test_notifier_error_does_not_prevent_later_notifications():
    harness = EngineHarness(build_sequence())
    harness.raise_in("on_instance_transitioned", OSError())
    await harness.begin()
    assert [p.state for p in harness.calls["on_instance_completed"]] == ["SUCCEEDED"]


async def test_each_event_type_accepts_its_trigger():
    signal = build_event("SIGNAL", signalName="s", resultVariable="signal_payload")
    harness = await EngineHarness(
        build_sequence(m=MESSAGE, s=signal, t=build_event("TIMER", timerDuration="PT1H"))
    ).begin()
    await harness.engine.on_message_received(*await harness.get_trigger_target("m"), 1)
    await harness.engine.on_signal_received(*await harness.get_trigger_target("s"), 2)
    await harness.engine.on_timer_fired(*await harness.get_trigger_target("t"))
    instance = await harness.instance()
    assert (instance.state, instance.context) == ("SUCCEEDED", {"received": 1, "signal_payload": 2})


async def test_task_error_and_escalation_reach_their_boundary_events():
    nodes = {
        "a": build_task(),
        "repair": build_task(),
        "notify": build_task(),
        "error": build_event("ERROR", on="a", errorCode="NO"),
    }
    nodes["late"] = build_event("ESCALATION", on="a", interrupts=False, escalationCode="LATE")
    harness = EngineHarness(
        build_graph("flow", nodes, ["start", "a", "end"], ["error", "repair", "end"], ["late", "notify", "end"])
    )
    await harness.begin()
    await harness.engine.on_task_escalated(*await harness.get_trigger_target("a"), "LATE")
    assert {"a", "notify"} <= set(await harness.waiting())
    await harness.engine.on_task_failed(*await harness.get_trigger_target("a"), "NO", "declined")
    assert await harness.waiting() == ["notify", "repair"]


async def test_unknown_ids_are_rejected_and_nothing_is_stored():
    harness = EngineHarness(TWO_TASKS)
    with pytest.raises(tp.InvalidValue, match="'a' is not a START"):
        await harness.engine.start("flow", "a")
    for call in (
        harness.engine.start("none"),
        harness.engine.tokens("none"),
        harness.engine.on_timer_fired("none", "t"),
    ):
        with pytest.raises(tp.NotFound, match="'none'"):
            await call
    assert set(harness.order) == {"load"}


async def test_stale_trigger_changes_nothing():
    harness = await EngineHarness(TWO_TASKS).begin()
    engine, consumed = harness.engine, await harness.get_trigger_target("a")
    await engine.on_task_completed(*consumed)
    before, active = await harness.instance(), await harness.get_trigger_target("b")
    harness.reset_calls()
    for call in (
        engine.on_task_completed(*consumed),
        engine.on_task_completed(harness.id, "?"),
        engine.on_timer_fired(*active),
    ):
        with pytest.raises(tp.StaleTrigger):
            await call
    assert (await harness.instance(), set(harness.order)) == (before, {"load", "list_for_instance"})


async def test_late_result_is_logged_and_is_rejected_even_if_the_log_fails():
    harness = await EngineHarness(TWO_TASKS).begin()
    cancelled_task = await harness.get_trigger_target("a")
    await harness.engine.cancel(harness.id)
    for _ in range(2):
        with pytest.raises(tp.StaleTrigger):
            await harness.engine.on_task_completed(*cancelled_task, "charged")
        harness.raise_in("list_for_instance", OSError())
    assert [(e.node_id, e.detail) for e in await harness.entries("LATE_RESULT")] == [("a", {"result": "charged"})]


async def test_tokens_lists_completed_tokens_once_despite_conflicts():
    nodes = {"a": build_task(), "b": build_task(), "m": build_event("MESSAGE", on="b", messageName="m")}
    harness = await EngineHarness(build_graph("flow", nodes, ["start", "a", "b", "end"], ["m", "end"])).begin()
    harness.conflict_at_every_save()
    await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    await harness.engine.on_task_completed(*await harness.get_trigger_target("b"))
    task, boundary_event = (await harness.engine.tokens(harness.id)).values()
    assert (task.position_node_id, task.active, task.sibling_token_ids) == ("end", False, [boundary_event.id])
    assert (boundary_event.position_node_id, boundary_event.parent_token_id) == ("m", task.id)


async def test_step_is_retried_on_the_new_version_after_a_conflict():
    flow = build_parallel(a=build_task(result="a"), b=build_task(result="b"))
    harness = await EngineHarness(flow).begin()
    other = EngineHarness(flow, storage=harness.storage)

    async def save_concurrently(_):
        del harness.on["save"]
        await other.engine.on_task_completed(*await harness.get_trigger_target("b"), 2)

    harness.on["save"] = save_concurrently
    harness.reset_calls()
    await harness.engine.on_task_completed(*await harness.get_trigger_target("a"), 1)
    assert (await harness.instance()).context == {"a": 1, "b": 2}
    assert [(p.state, p.target_version) for p in harness.calls["on_instance_transitioned"]] == [("SUCCEEDED", 3)]


async def test_start_is_not_retried():
    harness = EngineHarness(TWO_TASKS)
    harness.raise_in("create", tp.VersionConflictError("?"))
    with pytest.raises(tp.VersionConflictError):
        await harness.begin()
    assert (harness.order.count("create"), harness.order[-1]) == (1, "create")


@pytest.mark.parametrize("conflicts", [False, True])
@pytest.mark.parametrize("source", ["inside", "spawned and awaited", "spawned", "another task"])
async def test_dispatcher_can_complete_the_task_immediately(source, conflicts):
    harness, jobs, tasks = EngineHarness(TWO_TASKS), asyncio.Queue(), []

    async def run_worker():
        while True:
            job = await jobs.get()
            tasks.append(asyncio.create_task(harness.engine.on_task_completed(*job, 1)))

    async def dispatch(id, ticket, *_):
        if source == "inside":
            await harness.engine.on_task_completed(id, ticket, 1)
        elif source == "another task":
            jobs.put_nowait((id, ticket))
            await asyncio.sleep(0.005)
        else:
            tasks.append(asyncio.create_task(harness.engine.on_task_completed(id, ticket, 1)))
            if source == "spawned and awaited":
                await tasks[-1]

    worker, harness.on["dispatch"] = asyncio.create_task(run_worker()), dispatch
    if conflicts:
        harness.conflict_at_every_save()
    await harness.begin()
    await wait_until(lambda: harness.calls["on_instance_completed"])
    worker.cancel()
    errors = [type(error) for error in await asyncio.gather(*tasks, return_exceptions=True) if error]
    errors += [type(fault.error) for fault in harness.calls["on_fault"]]
    are_duplicates_rejected = conflicts and source in ("spawned", "another task")
    assert set(errors) <= ({tp.StaleTrigger} if are_duplicates_rejected else set())
    assert [entry.state for entry in harness.calls["on_instance_completed"]] == ["SUCCEEDED"]


async def test_trigger_duplicated_by_a_retried_step_is_applied_once():
    nodes = {"a": build_task(), "b": build_task(), "notify": build_task("notify")}
    nodes["late"] = build_event("ESCALATION", on="b", interrupts=False, escalationCode="LATE")
    harness = await EngineHarness(
        build_graph("flow", nodes, ["start", "a", "b", "end"], ["late", "notify", "end"])
    ).begin()
    harness.on["dispatch"] = lambda id, ticket, type, *_: (
        type == "work" and harness.engine.on_task_escalated(id, ticket, "LATE")
    )
    harness.conflict_at_every_save()
    await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    assert (await harness.waiting()).count("notify") == 1


async def test_many_immediate_completions_do_not_recurse():
    harness = EngineHarness(build_sequence(**{f"t{number}": build_task() for number in range(400)}))
    harness.on["dispatch"] = lambda id, ticket, *_: harness.engine.on_task_completed(id, ticket)
    await harness.begin()
    assert (await harness.instance()).state == "SUCCEEDED"


async def test_error_of_queued_trigger_goes_to_the_error_handler():
    harness = EngineHarness(build_boundary_definition(build_task(), build_event("MESSAGE", on="host", messageName="m")))
    harness.on["dispatch"] = lambda id, ticket, *_: harness.engine.on_timer_fired(id, ticket)
    await harness.begin()
    assert [fault.type for fault in harness.calls["on_fault"]] == ["UNEXPECTED_TOKEN_STATE"]
    assert (await harness.instance()).state == "WAITING"


async def test_later_step_in_the_lock_scope_does_not_modify_saved_records():
    boundary_event = build_event("MESSAGE", on="host", interrupts=False, messageName="m", resultVariable="received")
    harness = await EngineHarness(
        build_boundary_definition(build_task(), boundary_event, then=build_task(result="received"))
    ).begin()
    records = []
    harness.on["save"] = lambda record: records.append((record, record.to_json()))
    harness.on["dispatch"] = lambda id, ticket, *_: harness.engine.on_task_completed(id, ticket, "result")
    await harness.engine.on_message_received(*await harness.get_trigger_target("boundary"), "payload")
    assert [record.context["received"] for record, _ in records] == ["payload", "result"]
    assert [record.to_json() for record, _ in records] == [snapshot for _, snapshot in records]
