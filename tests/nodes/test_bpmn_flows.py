"""Splits, merges, loops and joins with BPMN's meaning."""

import towpath as tp
from tests.support.random_bpmn import build_bpmn, complete_tasks, start_bpmn
from towpath.testing import run_scenario


async def test_activity_takes_every_true_edge_and_merge_passes_each_token(sim):
    await start_bpmn(sim, "start>a>b>e a?c>e a?d a=f", {"to_c": True})
    assert await complete_tasks(sim, "a b c e") == ["b c", "c e", "e e", "e"]
    assert (await sim.complete("e")).state == "SUCCEEDED"


async def test_retry_of_no_matching_edge_does_not_repeat_task(sim):
    await start_bpmn(sim, "start>a?x?b x?c")
    assert (await sim.complete("a")).incidents == ["a"]
    (incident,) = (await sim.instance()).incidents
    assert (incident.node_id, incident.code) == ("a#split", "NO_MATCHING_EDGE")
    assert (await sim.retry("a", {"to_x": True})).incidents == ["x"]
    assert (await sim.retry("x", {"to_c": True})).waiting == ["c"]


async def test_parallel_split_takes_default_edge(sim):
    assert (await start_bpmn(sim, "start>and>a and=b")).waiting == ["a", "b"]


async def test_loop_can_close_at_task_and_contain_event_gateway(sim):
    await start_bpmn(sim, "start>race>msg1>a>race race>msg2>end")
    for _ in range(2):
        assert (await sim.message("msg1")).waiting == ["a"]
        assert (await sim.complete("a")).waiting == ["msg1", "msg2"]
    assert (await sim.message("msg2")).state == "SUCCEEDED"


async def test_parallel_join_consumes_one_token_per_edge(sim):
    await start_bpmn(sim, "start>m1>a>and>c start>m2>a start>m3>b>and start>m4>b")
    assert await complete_tasks(sim, "a a b b") == ["a b b", "b b", "b c", "c c"]


async def test_parallel_join_does_not_mix_iterations(sim):
    await start_bpmn(sim, "start>box>c box:start1>a>and box:start1>b>and", box={"multiInstance": {"count": 2}})
    await sim.complete("a")
    await sim.complete("b", nth=1)
    assert [entry for entry in await sim.history() if entry.node_id == "and"] == []
    assert await complete_tasks(sim, "a b") == ["b", "c"]


async def test_or_join_waits_until_taken_branches_arrive_or_end(sim):
    await start_bpmn(sim, "start>or1?a>or2>d or1?b>x?or2 x=end or1?c>or2", {"to_a": True, "to_b": True})
    assert await complete_tasks(sim, "a b") == ["b", "d"]


async def test_or_join_can_close_parallel_split(sim):
    await start_bpmn(sim, "start>and>a>or>c and>b>or")
    assert await complete_tasks(sim, "b a") == ["a", "c"]


async def test_join_merges_local_writes_of_non_interrupting_branch(sim):
    stores_result = {"config": {"taskType": "work", "resultVariable": "note"}}
    stores_payload = {"config": {"messageName": "side_h", "resultVariable": "note"}}
    copies = {"effects": [{"set": {"seen": {"var": "note"}}}]}
    for join in ("and", "or"):
        await start_bpmn(
            sim, f"start>h side_h>a>{join}>c side_h>b>{join}", a=stores_result, side_h=stores_payload, c=copies
        )
        await sim.message("side_h", payload="first")
        await sim.complete("a", "second")
        assert (await sim.complete("b")).context["seen"] == "second"
        await sim.cancel()


def test_scenario_completes_user_task_without_action():
    steps = [{"act": "user", "data": {"to_b": True}, "expect": {"waiting": ["b"], "context": {"to_b": True}}}]
    assert len(run_scenario({"definitions": [build_bpmn("start>user?b user=c")], "steps": steps})) == 2


async def test_generated_nodes_appear_in_tokens_but_not_in_waiting():
    async with tp.App("memory://") as app:
        await app.deploy(build_bpmn("start>box start>m?a box:start1>user", user={"multiInstance": {"count": 1}}))
        run = await app.start("flow")
        instance = await run.instance()
        assert [token.position_node_id for token in instance.waiting] == ["user"]
        live = {token.position_node_id for token in (await run.tokens()).values() if token.active}
        assert live == {"box", "user#rounds", "user", "m"}
