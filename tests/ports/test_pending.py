"""Commands for other instances and outbox events: saved with the step, delivered after it."""

import asyncio
import traceback
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest
from msgspec.structs import replace

import towpath as tp
from tests.support.builder_driver import (
    EngineHarness,
    SortedJsonStorage,
    Spy,
    create_handler_registry,
    list_stored_instances,
)
from tests.support.flows import (
    TIMEOUT_S,
    build_boundary_definition,
    build_event,
    build_graph,
    build_sequence,
    build_task,
    wait_until,
)


def build_subprocess(child="child", join="all", max_parallel=None, **spec):
    config = {"children": [{"definitionID": child, **spec}], "join": join, "maxParallel": max_parallel}
    return {"nodeType": "SUBPROCESS", "config": config | ({} if join == "none" else {"resultVariable": "results"})}


def create_harness(parent, *others, **options):
    harness = EngineHarness(parent, node_handlers=create_handler_registry(), storage=SortedJsonStorage(), **options)
    harness.engine = harness.builder.with_outbox(Spy(harness)).build()
    for definition in others:
        harness.registry.add(definition)
    return harness


def list_published_events(harness, type):
    return [item for item in harness.calls["publish"] if item.type == type]


async def list_ids_with_pending_items(harness):
    return [item.id for item in await list_stored_instances(harness.storage) if "pending" in item.engine_data]


async def test_ten_thousand_children_load_their_parent_fewer_than_ten_times():
    harness = create_harness(
        build_sequence(sub=build_subprocess(forEach="items", output="item")), build_sequence("child")
    )
    await harness.begin({"items": [*range(10_000)]})
    assert (await harness.instance()).context["results"] == [*range(10_000)]
    assert harness.calls["load"].count(harness.id) < 10
    assert len(harness.calls["publish"]) == 20_001


async def test_maximum_nesting_holds_one_lock_at_a_time_and_does_not_recurse():
    levels = [build_sequence(f"d{n}", sub=build_subprocess(f"d{n + 1}", output="none")) for n in range(100)]
    harness = create_harness(*levels, build_sequence("d100"), in_process_lock=(lock := tp.InProcessInstanceLock()))
    held, depths = set(), set()
    harness.on["save"] = lambda _: (held.add(lock.held_count), depths.add(len(traceback.extract_stack())))
    harness.on["publish"] = lambda _: held.add(-lock.held_count)
    await harness.begin()
    assert Counter(item.state for item in await list_stored_instances(harness.storage)) == {"SUCCEEDED": 101}
    assert (held, max(depths) - min(depths) < 20) == ({0, 1}, True)


class Crash(BaseException):
    """Simulates a process crash, because the engine does not catch it."""


def create_escalation_harness():
    boundary_event = build_event("ESCALATION", on="host", interrupts=False, escalationCode="SLOW")
    parent = build_boundary_definition(
        build_subprocess(forEach="items", output="item", max_parallel=1), boundary_event, build_task("chase")
    )
    return create_harness(parent, build_sequence("child", up=build_event("ESCALATION", escalationCode="SLOW")))


@pytest.mark.parametrize("error", [OSError, Crash])
@pytest.mark.parametrize("took_effect", [False, True])
async def test_recovery_after_failure_at_any_call_loses_and_duplicates_nothing(error, took_effect):
    async def run_with_failure(failing_call):
        harness, calls, events = create_escalation_harness(), count(), {}

        def wrap_with_failure(method, effect):
            async def call(argument):
                if next(calls) == failing_call:
                    if took_effect:
                        await effect(argument)
                    raise error
                if method == "publish":
                    await effect(argument)

            return call

        async def record_event(event):
            events[event.id] = event.type

        def inject_failures(_):
            # Failures begin once the parent is saved.
            effects = {"load": harness.storage.load, "create": harness.storage.create, "save": harness.storage.save}
            effects |= {"append": harness.log.append, "publish": record_event}
            harness.on = {method: wrap_with_failure(method, effect) for method, effect in effects.items()}

        harness.on["on_instance_transitioned"] = inject_failures
        with suppress(Crash):
            await harness.begin({"items": [1, 2]})
        call_count, failing_call = next(calls), None
        assert await harness.builder.build().recover() == []
        assert await list_ids_with_pending_items(harness) == []
        parent, *children = await list_stored_instances(harness.storage)
        instances = [parent, *sorted(children, key=lambda child: child.id)]
        summaries = [(i.state, i.context, [token.position_node_id for token in i.waiting]) for i in instances]
        return call_count, (summaries, Counter(events.values()))

    calls, expected = await run_with_failure(None)
    assert expected[0][0] == ("WAITING", {"items": [1, 2], "results": [1, 2]}, ["then", "then"])
    assert expected[1] == {"case.subcase.spawned": 2, "escalation.raised": 2, "instance.completed": 2}
    for failing_call in range(calls):
        assert (await run_with_failure(failing_call))[1] == expected, failing_call


async def test_undeliverable_item_is_reported_and_stays_pending():
    harness = create_harness(build_sequence())
    error = harness.raise_in("publish", OSError())
    await harness.begin()
    assert [(fault.instance_id, fault.error) for fault in harness.calls["on_fault"]] == [(harness.id, error)]
    assert await harness.engine.recover() == [harness.id]
    assert await EngineHarness(storage=harness.storage).engine.recover() == [harness.id]
    harness.on.clear()
    assert (await harness.engine.recover([harness.id, "nobody"]), await list_ids_with_pending_items(harness)) == (
        [],
        [],
    )
    assert len({item.id for item in harness.calls["publish"]}) == 1


async def test_no_event_is_stored_without_an_outbox():
    harness = await EngineHarness(build_sequence()).begin()
    assert (await list_ids_with_pending_items(harness), harness.calls["save"]) == ([], [])


async def test_only_the_last_outcome_of_a_step_is_sent():
    harness = create_harness(
        build_sequence(sub=build_subprocess(join="settled")),
        build_sequence("child", m=build_event("MESSAGE", messageName="m")),
    )
    await harness.begin()
    (entered,) = harness.calls["on_event_node_entered"]
    harness.raise_in("on_event_node_left", OSError())
    with pytest.raises(OSError):
        await harness.engine.on_message_received(entered.instance_id, entered.ticket)
    assert [item.data["state"] for item in list_published_events(harness, "instance.completed")] == [
        "FAILED",
        "SUCCEEDED",
    ]
    assert [entry.detail["state"] for entry in await harness.entries("CHILD_ENDED")] == ["FAILED"]


async def test_unsaved_failure_publishes_no_event():
    harness = await create_harness(build_sequence(t=build_task())).begin()
    harness.raise_in("save", OSError())
    with pytest.raises(tp.Fault):
        await harness.engine.on_task_failed(*await harness.get_trigger_target("t"), "NO")
    assert harness.calls["publish"] == []


async def test_throw_only_emits_an_outbox_event():
    throw = build_event("SIGNAL", signalName="s", payloadVariables=["a"]) | {"throw": True}
    harness = await create_harness(
        build_sequence(one=throw, two=throw, wait=build_event("SIGNAL", signalName="s"))
    ).begin({"a": 1})
    thrown = list_published_events(harness, "signal.thrown")
    assert [(item.data["name"], item.data["payload"]) for item in thrown] == [("s", {"a": 1})] * 2
    assert (len({item.id for item in thrown}), await harness.waiting()) == (2, ["wait"])


async def test_concurrently_completing_children_publish_each_event_once():
    harness = create_harness(
        build_sequence(sub=build_subprocess(forEach="items", output="r")),
        build_sequence("child", t=build_task(result="r")),
    )
    await harness.begin({"items": [*range(30)]})
    harness.on = dict.fromkeys(["load", "save", "publish"], lambda _: asyncio.sleep(0))
    await asyncio.gather(*(harness.engine.on_task_completed(*c[:2], c[4]["item"]) for c in harness.calls["dispatch"]))
    assert (await harness.instance()).context["results"] == [*range(30)]
    assert (len(harness.calls["publish"]), await list_ids_with_pending_items(harness)) == (61, [])


async def test_dispatcher_can_cancel_the_parent_of_its_instance():
    harness = create_harness(build_sequence(sub=build_subprocess()), build_sequence("child", t=build_task()))
    harness.on["dispatch"] = lambda *_: harness.engine.cancel(harness.calls["create"][0].id)
    await asyncio.wait_for(harness.begin(), TIMEOUT_S)
    assert [item.state for item in await list_stored_instances(harness.storage)] == ["CANCELLED"] * 2


@pytest.mark.parametrize("size", [2, 3])
async def test_instances_that_trigger_each_other_cyclically_do_not_deadlock(size):
    harness = create_harness(build_sequence(m=build_event("MESSAGE", messageName="m"), t=build_task()))
    waits = [await (await harness.begin()).get_trigger_target("m") for _ in range(size)]
    ids, all_locked = [id for id, _ in waits], asyncio.Barrier(size)

    async def cancel_next_instance(instance_id, *_):
        await all_locked.wait()
        await harness.engine.cancel(ids[ids.index(instance_id) - 1])

    harness.on["dispatch"] = cancel_next_instance
    await asyncio.wait_for(asyncio.gather(*(harness.engine.on_message_received(*wait) for wait in waits)), TIMEOUT_S)
    assert [item.state for item in await list_stored_instances(harness.storage)] == ["CANCELLED"] * size


def build_with_actions(node, *actions):
    flow = build_graph("flow", {"n": node, **{action: build_task() for action in actions}}, ["start", "n"])
    for action in actions:
        flow["edges"] += [{"sourceNodeID": "n", "destinationNodeID": action, "action": action}]
        flow["edges"] += [{"sourceNodeID": action, "destinationNodeID": "end"}]
    return flow


WAIT = {"timeout": "PT1H", "onResolve": "ok", "onTimeout": "late", "resultVariable": "r"}
WAIT_DEFINITION = build_with_actions({"nodeType": "WAIT", "config": WAIT}, "ok", "late")


async def test_outbox_can_resume_the_wait_from_publish():
    harness = create_harness(WAIT_DEFINITION)
    harness.on["publish"] = lambda event: harness.engine.resume_from_external(event.data["token"], 7)
    await harness.begin()
    (waiting,) = harness.calls["publish"]
    assert (await harness.waiting(), (await harness.instance()).context) == (["ok"], {"r": 7})
    for token in (waiting.data["token"], "nonsense", "a.Yg"):
        with pytest.raises(tp.StaleTrigger, match="external wait has this token"):
            await harness.engine.resume_from_external(token)


async def test_wait_is_expired_by_its_token():
    harness = await create_harness(WAIT_DEFINITION).begin()
    assert await harness.engine.expire_external_wait(harness.calls["publish"][0].data["token"]) == harness.id
    assert await harness.waiting() == ["late"]


async def test_timer_scheduler_fires_the_wait_timeout():
    scheduler = tp.InProcessTimerScheduler(lambda id, ticket: harness.engine.on_timer_fired(id, ticket))
    flow = build_with_actions({"nodeType": "WAIT", "config": WAIT | {"timeout": "PT0.01S"}}, "ok", "late")
    harness = await create_harness(
        flow, event_node_lifecycle_hook=tp.TimerSchedulerEventNodeLifecycleHook(scheduler)
    ).begin()
    await wait_until(lambda: harness.calls["on_task_dispatched"])
    assert await harness.waiting() == ["late"]


async def test_act_checks_the_actor():
    state = {"nodeType": "STATE", "config": {"candidateGroups": ["finance"], "resultVariable": "note"}}
    harness = await create_harness(build_with_actions(state, "approve")).begin()
    with pytest.raises(tp.ActionRefused):
        await harness.engine.act(*await harness.get_trigger_target("n"), "approve", None, "clerk", ["sales"])
    await harness.engine.act(*await harness.get_trigger_target("n"), "approve", "fine", "clerk", "finance")
    assert (await harness.waiting(), (await harness.instance()).context) == (["approve"], {"note": "fine"})


async def test_outbox_receiver_can_submit_a_draft_child():
    harness = create_harness(
        build_sequence(sub=build_subprocess(autoSubmit=False, output="a")), build_sequence("child")
    )
    harness.on["publish"] = lambda e: (
        harness.engine.submit(e.data["childID"], {"a": 1}) if "childID" in e.data else None
    )
    await harness.begin()
    assert (await harness.instance()).context == {"results": [1]}


async def test_token_strategy_assigns_the_cancelled_token_id():
    class RenamingStrategy(tp.ReuseTokenStrategy):
        def cancel(self, token):
            return replace(super().cancel(token), id="cancelled")

    harness = await EngineHarness(build_sequence(t=build_task()), token_strategy=RenamingStrategy()).begin()
    await harness.engine.cancel(harness.id)
    assert [entry.token_id for entry in await harness.entries("TOKEN_CANCELED")] == ["cancelled"]


async def test_instance_tree_runs_under_a_distributed_lock():
    class SingleLeaseAdapter:
        renew_interval_ms = 60_000

        async def acquire(self, instance_id):
            assert not held
            held.append(instance_id)
            return self

        async def release(self):
            held.pop()

    held, was_locked_at_save = [], []
    harness = create_harness(
        build_sequence(sub=build_subprocess()),
        build_sequence("child"),
        in_process_lock=None,
        distributed_lock=SingleLeaseAdapter(),
    )
    harness.on["save"] = lambda instance: was_locked_at_save.append(held == [instance.id])
    await harness.begin()
    assert ((await harness.instance()).state, set(was_locked_at_save), held) == ("SUCCEEDED", {True}, [])
