"""Result merging, and input and output mappings."""

import pytest

import towpath as tp
from tests.support.core_harness import CoreHarness
from tests.support.random_bpmn import build_bpmn, start_bpmn
from towpath.core.triggers import MessageReceived
from towpath.testing import Simulation

UNUSUAL_KEYS = {"": 1, "a.b": 2, "$actor": 3, "a#split": 4, "<é>\n": None}
SMALL_LIMITS = tp.Limits(value_bytes=200)
PLUS_ONE = {"+": [{"var": "n"}, 1]}


async def test_only_object_results_are_merged(sim):
    await start_bpmn(sim, "start>a>b>c>msg", c={"config": {"taskType": "work", "resultVariable": "whole"}})
    await sim.complete("a", UNUSUAL_KEYS)
    await sim.complete("b", [1])
    await sim.complete("c", {"n": 1})
    assert (await sim.message("msg", payload={"m": 2})).context == UNUSUAL_KEYS | {"whole": {"n": 1}, "m": 2}


async def test_timers_errors_and_escalations_merge_nothing(sim):
    await start_bpmn(
        sim,
        "start>wait>a hear_a catch_a",
        wait={"nodeType": "EVENT", "eventType": "TIMER", "config": {"timerDuration": "PT1M"}},
    )
    await sim.advance("PT1M")
    await sim.escalate("a", "HELP")
    observation = await sim.fail("a", "BAD")
    assert (observation.state, observation.context) == ("SUCCEEDED", {})


async def test_start_event_merges_message_payload():
    async with tp.App("memory://") as app:
        await app.deploy(build_bpmn("start>user", start={"config": {"triggerType": "MESSAGE", "messageName": "order"}}))
        await app.send("order", payload={"n": 1})
        assert [item.context for item in (await app.inbox()).items] == [{"n": 1}]


@pytest.mark.parametrize(("isolated", "merged"), [(False, {"other": 1}), (True, {})])
async def test_inputs_are_local_and_outputs_see_result(sim, isolated, merged):
    mapping = {
        "inputs": {"n": 10, "m": PLUS_ONE},
        "outputs": {"out": [{"var": "n"}, {"var": "m"}]},
        "isolated": isolated,
    }
    await start_bpmn(sim, "start>a", {"n": 1}, a={"mapping": mapping})
    assert (await sim.complete("a", {"n": 20, "other": 1})).context == {"n": 1, "out": [20, 11], **merged}


@pytest.mark.parametrize(("children", "join"), [(0, "all"), (2, "all"), (1, "none")])
async def test_subprocess_outputs_are_independent_of_child_count(sim, children, join):
    await sim.deploy(build_bpmn("start>end", id="child"))
    config = {"children": [{"definitionID": "child", "forEach": "items"}], "join": join}
    call = {"nodeType": "SUBPROCESS", "config": config, "mapping": {"outputs": {"n": PLUS_ONE}}}
    assert (await start_bpmn(sim, "start>call", {"n": 1, "items": [0] * children}, call=call)).context["n"] == 2


async def test_cancelled_subprocess_writes_no_outputs(sim):
    await sim.deploy(build_bpmn("start>a", id="child"))
    config = {"children": [{"definitionID": "child"}], "resultVariable": "results"}
    await start_bpmn(
        sim,
        "start>call stop_call",
        call={"nodeType": "SUBPROCESS", "config": config, "mapping": {"outputs": {"done": True}}},
    )
    assert (await sim.message("stop_call")).context == {"results": [None]}


@pytest.mark.parametrize("node", ["a", "msg", "side_a", "stop_a"])
def test_oversized_result_writes_nothing_and_is_kept_in_history(node):
    paths = "start>box box:start1>a box:start1>msg box:side_a box:stop_a"
    run = CoreHarness(build_bpmn(paths, box={"mapping": {"inputs": {"own": 1}}}), limits=SMALL_LIMITS)
    result = {"own": 2, "large": "x" * 300}
    run.complete(node, result) if node == "a" else run.send(node, MessageReceived, result)
    assert (run.incidents, run.instance.variables(run.get_token(node))) == ({node: "CONTEXT_TOO_LARGE"}, {"own": 1})
    assert [entry.detail["result"] for entry in run.history if entry.type == "LATE_RESULT"] == [result]


@pytest.mark.parametrize("node_type", ["STATE", "WAIT"])
@pytest.mark.parametrize("data", [{"n": "x"}, {"n": 1, "text": "x" * 120}])
async def test_data_that_fails_output_mapping_is_rejected(node_type, data):
    outputs = {"m": PLUS_ONE, "twice": [{"var": "text"}, {"var": "text"}]}
    async with Simulation(tp.App("memory://", limits=SMALL_LIMITS)) as sim:
        await start_bpmn(sim, "start>user", user={"nodeType": node_type, "mapping": {"outputs": outputs}})
        observation = await (sim.act("user", data=data) if node_type == "STATE" else sim.resume("user", data))
    assert (observation.rejected, observation.waiting, observation.context) == (True, ["user"], {})


async def test_candidate_groups_can_be_comma_separated_text():
    async with tp.App("memory://") as app:
        deployed = await app.deploy(build_bpmn("start>user", user={"config": {"candidateGroups": {"var": "teams"}}}))
        await app.start(deployed.id, {"teams": "sales, legal"})
        assert [item.candidate_groups for item in (await app.inbox(groups=["legal"])).items] == [["sales", "legal"]]
