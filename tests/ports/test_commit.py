"""Faults, and ports that raise."""

from itertools import groupby

import pytest

import towpath as tp
from tests.support.builder_driver import EngineHarness
from tests.support.custom_evaluator import LOOP_DEFINITION, KeywordEvaluator
from tests.support.flows import build_event, build_graph, build_parallel, build_sequence, build_task

FAULT_REPORT_CALLS = ["on_fault", "append", "on_event_node_left", "save"]
MESSAGE = build_event("MESSAGE", messageName="m")


def build_tasks_parallel_to_two_events():
    definition = build_parallel(m=MESSAGE, n=MESSAGE, a=build_task())
    definition["nodes"]["b"] = build_task()
    next(edge for edge in definition["edges"] if edge["sourceNodeID"] == "a")["destinationNodeID"] = "b"
    definition["edges"].append({"sourceNodeID": "b", "destinationNodeID": "join"})
    return definition


@pytest.mark.parametrize("failing_method", [None, *FAULT_REPORT_CALLS])
async def test_failing_fault_report_masks_neither_other_reports_nor_the_error(failing_method):
    harness = await EngineHarness(build_tasks_parallel_to_two_events()).begin()
    error = harness.raise_in("dispatch", ConnectionError("the queue is down"))
    harness.raise_in(failing_method, OSError())
    harness.reset_calls()
    with pytest.raises(ConnectionError) as raised:
        await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    (fault,), instance = harness.calls["on_fault"], await harness.instance()
    assert raised.value is fault.error is error
    assert (fault.type, fault.instance_id, fault.node_id) == ("UNKNOWN", harness.id, "b")
    notifications = [] if failing_method == "save" else ["on_instance_transitioned", "on_instance_completed"]
    assert [name for name, _ in groupby(harness.order)] == ["load", "dispatch", *FAULT_REPORT_CALLS, *notifications]
    assert [left.reason for left in harness.calls["on_event_node_left"]] == ["FAILED", "FAILED"]
    assert len(await harness.entries("FAULT")) == (failing_method != "append")
    if failing_method != "save":
        assert (instance.state, instance.version, instance.error.node_id) == ("FAILED", 2, "b")
        assert harness.calls["on_instance_completed"][0].target_version == 2


@pytest.mark.parametrize("failing_method", [None, "on_fault", "append", "on_event_node_left", "create"])
async def test_fault_in_start_is_reported_in_the_same_order(failing_method):
    harness, error = EngineHarness(build_parallel(m=MESSAGE, n=MESSAGE)), ConnectionError()

    def fail_at_second_event(context):
        if context.node.id == "n":
            raise error

    harness.on["on_event_node_entered"] = fail_at_second_event
    harness.raise_in(failing_method, OSError())
    with pytest.raises(ConnectionError) as raised:
        await harness.begin()
    assert raised.value is error
    assert [name for name, _ in groupby(harness.order)][1:5] == [*FAULT_REPORT_CALLS[:3], "create"]
    assert [left.node.id for left in harness.calls["on_event_node_left"]] == ["m"]
    assert len((await harness.storage.list_instance_ids_by_state("FAILED")).ids) == (failing_method != "create")


async def test_no_task_is_dispatched_once_the_instance_has_failed():
    harness = EngineHarness(build_parallel(a=build_task(), b=build_task()))
    harness.raise_in("dispatch", OSError())
    with pytest.raises(OSError):
        await harness.begin()
    assert (len(harness.calls["dispatch"]), harness.calls["on_task_dispatched"]) == (1, [])


async def test_evaluator_error_is_raised_unchanged():
    harness = await EngineHarness(LOOP_DEFINITION, condition_evaluator=KeywordEvaluator()).begin()
    with pytest.raises(KeyError, match="perhaps"):
        await harness.engine.on_task_completed(*await harness.get_trigger_target("a"), "perhaps")
    assert [(f.type, f.node_id) for f in harness.calls["on_fault"]] == [("CONDITION_EVALUATION_FAILED", "x")]


async def test_uncaught_task_error_is_a_fault_but_error_end_is_not():
    harness = await EngineHarness(build_sequence(a=build_task())).begin()
    with pytest.raises(tp.TowpathError, match="declined"):
        await harness.engine.on_task_failed(*await harness.get_trigger_target("a"), "NO", "declined")
    assert (await harness.instance()).error.code == "NO"
    harness = await EngineHarness(
        build_graph("flow", {"end": {"nodeType": "END", "config": {"errorCode": "NO"}}}, ["start", "end"])
    ).begin()
    assert ((await harness.instance()).state, harness.calls["on_fault"]) == ("FAILED", [])


class FaultInjectingLock(tp.InProcessInstanceLock):
    async def with_lock(self, instance_id, work):
        self.on.get("lock", tuple)()
        return await super().with_lock(instance_id, work)


@pytest.mark.parametrize(
    ("failing_method", "error"),
    [*((name, OSError()) for name in ("lock", "load", "append", "save")), ("save", tp.VersionConflictError("?"))],
)
async def test_storage_or_lock_error_neither_fails_the_instance_nor_notifies(failing_method, error):
    harness = EngineHarness(
        build_sequence(a=build_task(), b=build_task()), in_process_lock=(lock := FaultInjectingLock())
    )
    lock.on = harness.on
    before = await (await harness.begin()).instance()
    harness.raise_in(failing_method, error)
    harness.reset_calls()
    with pytest.raises(type(error)):
        await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    assert await harness.instance() == before
    assert not [name for name in harness.order if name.startswith("on_")]
    harness.on.clear()
    await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    assert await harness.waiting() == ["b"]


@pytest.mark.parametrize(("failing_method", "incident_node_id"), [("dispatch", "a"), ("on_event_node_entered", "m")])
async def test_incident_policy_stops_only_the_faulted_token(failing_method, incident_node_id):
    harness = EngineHarness(build_parallel(a=build_task(), m=MESSAGE), fault_policy="INCIDENT")
    harness.raise_in(failing_method, OSError())
    instance = await (await harness.begin()).instance()
    assert (instance.version, len(instance.waiting), [i.node_id for i in instance.incidents]) == (
        1,
        1,
        [incident_node_id],
    )
    assert [fault.node_id for fault in harness.calls["on_fault"]] == [incident_node_id]
    harness.on.clear()
    await harness.engine.retry(harness.id)
    assert (sorted(await harness.waiting()), len(harness.calls[failing_method])) == (["a", "m"], 2)
