import pytest

import towpath as tp
from tests.support.core_harness import CoreHarness
from tests.support.random_bpmn import build_bpmn, complete_tasks, start_bpmn
from towpath.storage.snapshots import encode_patch

ITEMS = {"items": ["p", "q", "r"]}


def build_multi_instance(**fields):
    config = {"forEach": {"var": "items"}, "itemVariable": "item", "output": {"var": "out"}, "resultVariable": "outs"}
    return {"multiInstance": config | fields}


async def test_outputs_follow_item_order_and_iteration_variables_are_local(sim):
    assert (await start_bpmn(sim, "start>a", ITEMS, a=build_multi_instance())).waiting == ["a"] * 3
    for nth in (2, 0):
        await sim.complete("a", {"out": nth, "item": "changed"}, nth=nth)
    observation = await sim.complete("a", {"out": 1, "shared": True})
    assert (observation.state, observation.context) == ("SUCCEEDED", ITEMS | {"outs": [0, 1, 2], "shared": True})


async def test_sequential_iterations_see_item_index_and_counters(sim):
    names = ["item", "i", "nrOfInstances", "nrOfCompletedInstances"]
    await start_bpmn(
        sim,
        "start>a>b",
        ITEMS,
        a=build_multi_instance(sequential=True, indexVariable="i", output=[{"var": n} for n in names]),
    )
    assert await complete_tasks(sim, "a a a") == ["a", "a", "b"]
    assert (await sim.instance()).context["outs"] == [["p", 0, 3, 1], ["q", 1, 3, 2], ["r", 2, 3, 3]]


async def test_empty_list_runs_no_iterations(sim):
    observation = await start_bpmn(sim, "start>a>b", {"items": []}, a=build_multi_instance())
    assert (observation.waiting, observation.context["outs"]) == (["b"], [])


async def test_until_cancels_remaining_iterations(sim):
    await start_bpmn(sim, "start>user>b", ITEMS, user=build_multi_instance(until={"var": "out"}))
    await sim.act("user", data={"out": False})
    observation = await sim.act("user", data={"out": True}, nth=1)
    assert (observation.waiting, observation.context["outs"]) == (["b"], [False, None, True])


async def test_boundary_events_attach_to_multi_instance_body(sim):
    assert (await start_bpmn(sim, "start>a catch_a>b side_a>c", ITEMS, a=build_multi_instance())).waiting == [
        *"aaa",
        "catch_a",
        "side_a",
    ]
    await sim.message("side_a")
    assert (await sim.fail("a", "BAD", nth=1)).waiting == ["b", "c"]


async def test_incident_stops_only_its_iteration(sim):
    await start_bpmn(sim, "start>a>b", {"items": [1, 2]}, a=build_multi_instance(output={"var": "item"}))
    await sim.fail("a", "BAD")
    assert (await sim.complete("a")).incidents == ["a"]
    await sim.retry("a")
    assert (await sim.complete("a")).context["outs"] == [1, 2]


@pytest.mark.parametrize("config", [build_multi_instance(), {"multiInstance": {"count": {"var": "n"}}}])
async def test_unusable_list_or_count_opens_incident(sim, config):
    assert (await start_bpmn(sim, "start>a", {"items": "pq", "n": 1.5}, a=config)).incidents == ["a"]
    assert (await sim.retry("a", {"items": [1, 2], "n": 2})).waiting == ["a", "a"]


async def test_each_iteration_of_message_event_has_its_own_key(sim):
    await start_bpmn(
        sim,
        "start>msg",
        ITEMS,
        msg=build_multi_instance() | {"config": {"messageName": "bid", "correlationKey": "item"}},
    )
    for key in "rpq":
        observation = await sim.message("bid", key=key, payload={"out": key})
    assert observation.context["outs"] == ITEMS["items"]


async def test_terminate_ends_one_iteration_of_scope(sim):
    await start_bpmn(
        sim, "start>box>after box:start1>a>kill box:start1>b", {"items": [1, 2]}, box=build_multi_instance()
    )
    assert await complete_tasks(sim, "a a") == ["a b", "after"]


async def test_each_iteration_of_subprocess_spawns_child(sim):
    await sim.deploy(build_bpmn("start>a", id="child", a={"mapping": {"outputs": {"out": {"var": "item"}}}}))
    call = {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": "child", "inherit": True}]}}
    await start_bpmn(sim, "start>call>after", ITEMS, call=call | build_multi_instance())
    assert (await complete_tasks(sim, "child/a child/a child/a"))[1:] == ["call child/a", "after"]
    assert (await sim.instance()).context == ITEMS | {"outs": ITEMS["items"]}


async def test_guarded_action_completes_iteration(sim):
    twice = {"multiInstance": {"count": 2}}
    definition = build_bpmn(
        "start>user?hook>b", user=twice, hook={"nodeType": "WAIT", "config": {"onResolve": "go"}} | twice
    )
    definition["edges"][1]["action"], definition["edges"][2]["action"] = "approve", "go"
    await sim.deploy(definition)
    await sim.start("flow")
    assert (await sim.act("user", "approve")).rejected
    await sim.act("user", "approve", {"to_hook": True})
    assert (await sim.act("user", "approve")).waiting == ["hook", "hook"]
    await sim.resume("hook")
    assert (await sim.resume("hook")).waiting == ["b"]


def test_count_over_limit_faults_before_any_iteration_starts():
    run = CoreHarness(build_bpmn("start>a", a={"multiInstance": {"count": 10**12}}), limits=tp.Limits(children=5))
    assert (run.incidents, run.waiting) == ({"a#rounds": "TOO_MANY_CHILDREN"}, [])


@pytest.mark.parametrize("sequential", [False, True])
def test_patch_size_is_independent_of_iteration_count(sequential):
    sizes = []
    for count in (100, 5000):
        run = CoreHarness(
            build_bpmn("start>a", a=build_multi_instance(sequential=sequential)), {"items": list(range(count))}
        )
        run.complete("a", {"out": 1})
        sizes.append(len(encode_patch(run.changes)))
    assert sizes[1] < sizes[0] + 20
