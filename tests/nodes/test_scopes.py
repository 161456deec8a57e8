import pytest

from tests.support.random_bpmn import complete_tasks, start_bpmn

NESTED = "start>box1>after box1:start1>box2>b box1:start1>c box2:start2>a"


async def test_scope_shares_variables_except_its_inputs(sim):
    mapping = {
        "inputs": {"n": {"+": [{"var": "n"}, 1]}, "m": {"var": "n"}},
        "outputs": {"out": [{"var": "n"}, {"var": "m"}]},
    }
    await start_bpmn(sim, "start>box box:start1>a", {"n": 1}, box={"mapping": mapping})
    observation = await sim.complete("a", {"n": 5, "shared": True})
    assert (observation.state, observation.context) == ("SUCCEEDED", {"n": 1, "shared": True, "out": [5, 2]})


async def test_scope_completes_when_last_token_ends(sim):
    assert (await start_bpmn(sim, NESTED)).waiting == ["a", "c"]
    assert await complete_tasks(sim, "a b c") == ["b c", "c", "after"]


async def test_only_inner_non_interrupting_branch_keeps_scope_open(sim):
    await start_bpmn(sim, "start>box>after side_box>outer box:start1>a box:side_a>inner")
    await sim.message("side_a")
    await sim.message("side_box")
    assert await complete_tasks(sim, "a inner") == ["inner outer side_box", "after outer"]


async def test_interrupting_boundary_event_cancels_scope_contents(sim):
    await start_bpmn(sim, f"{NESTED} stop_box1>late")
    assert (await sim.message("stop_box1")).waiting == ["late"]
    assert (await sim.complete("a")).rejected
    assert (await sim.complete("late")).state == "SUCCEEDED"


async def test_instance_cancellation_cancels_scope_contents(sim):
    await start_bpmn(sim, NESTED)
    assert (await sim.cancel()).state == "CANCELLED"
    assert (await sim.instance()).tokens == {}


async def test_error_propagates_to_nearest_boundary_event_with_its_code(sim):
    other = {"config": {"errorCode": "OTHER"}}
    await start_bpmn(sim, f"{NESTED} catch_box1>far box1:catch_box2>near", catch_box2=other)
    assert (await sim.fail("a", "OTHER")).waiting == ["c", "catch_box1", "near"]
    await start_bpmn(sim, f"{NESTED}>fail catch_box1>far box1:catch_box2>near", catch_box2=other)
    observation = await sim.complete("a")
    assert (observation.waiting, observation.context) == (["far"], {})


async def test_uncaught_error_end_fails_instance(sim):
    assert (await start_bpmn(sim, "start>box box:start1>fail")).state == "FAILED"
    assert (await sim.instance()).error.code == "BAD"


async def test_escalation_cancels_scope_only_if_boundary_event_interrupts(sim):
    paths = f"{NESTED}>raise>d hear_box1>helper"
    await start_bpmn(sim, paths)
    assert await complete_tasks(sim, "a") == ["c d hear_box1 helper"]
    await start_bpmn(sim, paths, hear_box1={"cancelActivity": True})
    assert await complete_tasks(sim, "a") == ["helper"]


async def test_terminate_ends_only_its_scope(sim):
    await start_bpmn(sim, "start>box1>after start>beside box1:start1>box2 box1:start1>c>kill box2:start2>a")
    assert await complete_tasks(sim, "c") == ["after beside"]


async def test_incident_keeps_scope_open_and_retry_writes_scope_variables(sim):
    await start_bpmn(sim, "start>box>after box:start1>x?a", box={"mapping": {"inputs": {"to_a": False}}})
    observation = await sim.retry("x", {"to_a": True})
    assert (observation.waiting, observation.context) == (["a"], {})
    assert await complete_tasks(sim, "a") == ["after"]


async def test_retry_of_failed_outputs_does_not_repeat_scope_contents(sim):
    await start_bpmn(
        sim, "start>box>after box:start1>a", {"n": "x"}, box={"mapping": {"outputs": {"m": {"+": [{"var": "n"}, 1]}}}}
    )
    assert (await sim.complete("a")).incidents == ["box"]
    observation = await sim.retry("box", {"n": 1})
    assert (observation.waiting, observation.context["m"]) == (["after"], 2)


@pytest.mark.parametrize("sim", ["app", "restarts"], indirect=True)
async def test_buffered_message_reaches_subscription_in_scope(sim):
    await start_bpmn(
        sim,
        "start>a>box>after box:start1>msg",
        msg={"config": {"messageName": "paid", "correlationKey": "id"}},
        box={"mapping": {"inputs": {"id": 7}}},
    )
    await sim.message("paid", key=7, payload={"sum": 3})
    observation = await sim.complete("a")
    assert (observation.waiting, observation.context) == (["after"], {"sum": 3})
