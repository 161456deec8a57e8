"""Node types and effects that users register, on an App and on the ports engine."""

import runpy
from pathlib import Path

import pytest

import towpath as tp
from tests.support.builder_driver import BuilderDriver, EngineHarness
from tests.support.flows import build_sequence, build_task
from towpath.testing import Simulation

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_node.py"
CoolOff = runpy.run_path(str(EXAMPLE))["CoolOff"]


def build_cool_off_flow(**config):
    return build_sequence(cool={"nodeType": "COOL_OFF", "config": config})


@pytest.fixture(params=["app", "builder"])
async def simulation(request):
    app = tp.App("memory://")
    app.node_type(CoolOff)
    driver = BuilderDriver(own_handlers=[CoolOff()]) if request.param == "builder" else None
    async with Simulation(app, driver=driver) as simulation:
        yield simulation


def test_example_node_has_fewer_than_40_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 40


async def test_example_node_waits_for_configured_minutes(simulation):
    await simulation.deploy(build_cool_off_flow(minutes=30))
    await simulation.start("flow")
    assert (await simulation.advance("PT29M")).state == "WAITING"
    assert (await simulation.advance("PT1M")).state == "SUCCEEDED"
    assert (await simulation.instance()).context == {"cooled_minutes": 30}


async def test_example_node_skips_wait_if_urgent(simulation):
    await simulation.deploy(build_cool_off_flow(minutes=30, urgentVariable="rush"))
    assert (await simulation.start("flow", {"rush": True})).state == "SUCCEEDED"


@pytest.mark.parametrize(
    ("config", "cause"), [({"minutes": 0}, "from 1 to 1440"), ({}, "minutes"), ({"minutes": 1, "hours": 1}, "hours")]
)
async def test_example_node_rejects_invalid_config(simulation, config, cause):
    with pytest.raises(tp.InvalidDefinition, match=cause):
        await simulation.deploy(build_cool_off_flow(**config))


async def test_lifecycle_hook_receives_timer_of_custom_node():
    harness = EngineHarness(
        build_cool_off_flow(minutes=1), node_handlers=tp.InMemoryNodeHandlerRegistry([CoolOff()]), clock=lambda: 0
    )
    await harness.begin()
    (entered,) = harness.calls["on_event_node_entered"]
    assert entered.timer.due_ms == 60_000
    await harness.engine.on_timer_fired(harness.id, entered.ticket)
    assert [left.ticket for left in harness.calls["on_event_node_left"]] == [entered.ticket]


async def test_definition_with_unregistered_node_type_is_rejected():
    async with tp.App("memory://") as app:
        with pytest.raises(tp.InvalidDefinition, match="COOL_OFF"):
            await app.deploy(build_cool_off_flow(minutes=1))
    with pytest.raises(tp.InvalidDefinition, match="COOL_OFF"):
        tp.InMemWorkflowRegistry().add(build_cool_off_flow(minutes=1))


@pytest.mark.parametrize(
    ("node", "capability"),
    [
        ({"nodeType": "COOL_OFF", "config": {"minutes": 1}}, "node type 'COOL_OFF'"),
        ({"nodeType": "WAIT"}, "node type 'WAIT'"),
        ({"nodeType": "SUBPROCESS"}, "node type 'SUBPROCESS'"),
        (build_task() | {"effects": ["stamp"]}, "effect 'stamp'"),
    ],
)
async def test_builder_that_lacks_the_type_or_effect_rejects_the_call(node, capability):
    harness = EngineHarness(
        tp.load_definition(build_sequence(n=node, t=build_task()), node_types={"COOL_OFF": CoolOff()})
    )
    with pytest.raises(tp.MissingCapability, match=capability):
        await harness.begin()
    assert (harness.calls["create"], harness.calls["dispatch"]) == ([], [])
