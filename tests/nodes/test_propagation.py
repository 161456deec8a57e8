"""`top` calls `middle`, which calls `leaf`."""

import pytest

from tests.support.flows import build_sequence, build_task
from tests.support.random_bpmn import build_bpmn


def call(id, **config):
    return {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": id, "inherit": True}], **config}}


def build_catch_fields(code):
    return {"config": {"errorCode": code, "resultVariable": "error"}}


async def start_call_chain(sim, top, leaf, middle="start>call>later", middle_call=None, **fields):
    await sim.deploy(build_bpmn(leaf, id="leaf") if isinstance(leaf, str) else leaf)
    await sim.deploy(build_bpmn(middle, id="middle", call=middle_call or call("leaf")))
    await sim.deploy(build_bpmn(top, id="top", call=call("middle"), **fields))
    return await sim.start("top", {"items": [1, 2]})


async def get_states(sim):
    return [instance.state for instance in await sim.driver.read_tree((await sim.instance()).id)]


async def list_incidents(sim):
    family = await sim.driver.read_tree((await sim.instance()).id)
    return [(instance.definition_id, each.code) for instance in family for each in instance.incidents]


@pytest.mark.parametrize("code", ["BAD", "*"])
async def test_task_error_reaches_boundary_event_two_calls_up(sim, code):
    middle = "start>call>later start>beside"
    await start_call_chain(
        sim, "start>call>after catch_call>repair", "start>a start>b", middle, catch_call=build_catch_fields(code)
    )
    observation = await sim.fail("leaf/a", "BAD", "no stock")
    assert (observation.waiting, observation.context["error"]) == (["repair"], {"code": "BAD", "message": "no stock"})
    assert await get_states(sim) == ["WAITING", "FAILED", "FAILED"]


async def test_error_end_reaches_scope_around_call(sim):
    await start_call_chain(sim, "start>box>after catch_box>repair box:start1>call", "start>a>fail")
    assert (await sim.complete("leaf/a")).waiting == ["repair"]


async def test_nearest_caller_catches_error(sim):
    await start_call_chain(sim, "start>call>after catch_call>repair", "start>a", "start>call>later catch_call>near")
    assert (await sim.fail("leaf/a", "BAD")).waiting == ["call", "catch_call", "middle/near"]


async def test_error_in_one_iteration_cancels_the_others(sim):
    rounds = call("leaf") | {"multiInstance": {"forEach": {"var": "items"}}}
    await start_call_chain(sim, "start>call>after catch_call>repair", "start>a", middle_call=rounds)
    assert (await sim.fail("leaf/a", "BAD")).waiting == ["repair"]
    assert sorted(await get_states(sim)) == ["CANCELLED", "FAILED", "FAILED", "WAITING"]


@pytest.mark.parametrize(("caught_code", "raised_code"), [("BAD", "OTHER"), ("*", "TASK_FAILED")])
async def test_uncaught_task_error_opens_incident_at_task(sim, caught_code, raised_code):
    await start_call_chain(
        sim, "start>call>after catch_call>repair", "start>a", catch_call=build_catch_fields(caught_code)
    )
    await sim.fail("leaf/a", raised_code)
    assert await list_incidents(sim) == [("leaf", raised_code)]
    await sim.retry("leaf/a")
    assert (await sim.complete("leaf/a")).waiting == ["call", "catch_call", "middle/later"]


async def test_uncaught_error_end_opens_incident_at_call(sim):
    await start_call_chain(
        sim, "start>call>after catch_call>repair", "start>fail", catch_call=build_catch_fields("OTHER")
    )
    assert await list_incidents(sim) == [("middle", "JOIN_UNMET")]


async def test_settled_join_stops_propagation(sim):
    await start_call_chain(
        sim, "start>call>after catch_call>repair", "start>a>fail", middle_call=call("leaf", join="settled")
    )
    await sim.fail("leaf/a", "BAD")
    assert await list_incidents(sim) == [("leaf", "BAD")]
    await sim.retry("leaf/a")
    assert (await sim.complete("leaf/a")).waiting == ["call", "catch_call", "middle/later"]


async def test_child_under_default_rules_keeps_its_incident(sim):
    await start_call_chain(sim, "start>call>after catch_call>repair", build_sequence(id="leaf", a=build_task("work")))
    await sim.fail("leaf/a", "BAD")
    assert await list_incidents(sim) == [("leaf", "BAD")]


async def test_escalation_propagates_and_leaf_continues(sim):
    await start_call_chain(sim, "start>call>after hear_call>helper", "start>a>raise>b")
    calls = ["call", "hear_call", "leaf/b", "middle/call"]
    assert (await sim.complete("leaf/a")).waiting == sorted([*calls, "helper"])
    assert (await sim.escalate("leaf/b", "HELP")).waiting == sorted([*calls, "helper", "helper"])


async def test_uncaught_escalation_stops_nothing(sim):
    assert (await start_call_chain(sim, "start>call>after", "start>raise>b")).waiting == [
        "call",
        "leaf/b",
        "middle/call",
    ]


async def test_escalation_is_caught_once(sim):
    observation = await start_call_chain(
        sim, "start>call>after hear_call>helper", "start>raise>b", "start>call hear_call>near"
    )
    assert observation.waiting == ["call", "hear_call", "leaf/b", "middle/call", "middle/hear_call", "middle/near"]


async def test_interrupting_boundary_event_cancels_leaf_at_throw_event(sim):
    observation = await start_call_chain(
        sim, "start>call>after hear_call>helper", "start>raise>end", hear_call={"cancelActivity": True}
    )
    assert observation.waiting == ["helper"]
    assert await get_states(sim) == ["WAITING", "CANCELLED", "CANCELLED"]
