from datetime import timedelta

import pytest

import towpath as tp
from tests.support.core_harness import build_event_node
from tests.validation.sketch import parse_sketch
from towpath.core.handlers import NodeHandler
from towpath.testing import Simulation

CHARGE = parse_sketch("start>charge>ship>end", charge={"config": {"taskType": "charge", "resultVariable": "receipt"}})
HOURLY = build_event_node("TIMER", {"timerCycle": "R/PT1H", "resultVariable": "at"}, attachedToNodeID="a")


@pytest.mark.parametrize("restart", [False, True])
def test_real_handlers_retry_on_the_fake_clock_without_modifying_the_app(restart, tmp_path):
    app, attempts = tp.App(tmp_path / "real.db"), []

    @app.task(retry=tp.Retry(delay="PT1M", jitter=False))
    def charge(amount, job):
        attempts.append(simulation.now)
        if job.attempt < 3:
            raise ConnectionError
        return amount * 2

    with Simulation(app, restart=restart) as simulation:
        simulation.deploy(CHARGE)
        assert simulation.start("sketch", {"amount": 4}).waiting == ["charge"]
        assert simulation.advance(timedelta(hours=1)).waiting == ["ship"]
        done = simulation.complete("ship")
    assert (done.state, done.context["receipt"]) == ("SUCCEEDED", 8)
    assert attempts == ["2030-01-01T00:00:00Z", "2030-01-01T00:01:00Z", "2030-01-01T00:03:00Z"]
    assert (list(tmp_path.iterdir()), app.opened, app.settings.pins, app.settings.clock_ms) == ([], None, {}, None)


async def test_apps_effects_and_node_types_run():
    app = tp.App("memory://")
    app.effect("greet")(lambda context: {"greeted": True})

    @app.node_type
    class Stamp(NodeHandler):
        node_type = "STAMP"

        def enter(self, step, token, node):
            step.set(token, {"stamped": True})
            step.take(token, node.edges[0])

    async with Simulation(app) as simulation:
        await simulation.deploy(parse_sketch("start>a>end", a={"nodeType": "STAMP", "effects": ["greet"]}))
        assert (await simulation.start("sketch")).context == {"greeted": True, "stamped": True}


def test_each_timer_fires_at_its_own_time():
    with Simulation(now="2031-01-31T00:00:00Z") as simulation:
        simulation.deploy(parse_sketch("start>a>end tick>b>end", tick=HOURLY))
        simulation.start("sketch")
        seen = simulation.advance("PT3H30M")
        assert (seen.waiting.count("b"), seen.context["at"]) == (3, "2031-01-31T03:00:00Z")
        simulation.cancel()
        simulation.advance("P1M")
        assert simulation.now == "2031-02-28T03:30:00Z"
        for backwards in (-1, "-PT1H", timedelta(hours=-1)):
            with pytest.raises(tp.InvalidValue):
                simulation.advance(backwards)


def test_past_date_fires_immediately_and_ties_fire_in_creation_order():
    definition = parse_sketch(
        "start>past>race>t2>b>end race>t1>a>end",
        past=build_event_node("TIMER", {"timerDate": "2001-01-01T00:00:00Z", "resultVariable": "at"}),
        t1=build_event_node("TIMER", {"timerDuration": "PT1H"}),
        t2=build_event_node("TIMER", {"timerDuration": "PT60M"}),
    )
    with Simulation() as simulation:
        simulation.deploy(definition)
        assert simulation.start("sketch").context == {"at": "2030-01-01T00:00:00Z"}
        assert simulation.advance("PT1H").waiting == ["b"]


def test_ticket_that_is_not_live_is_rejected_and_an_unknown_node_is_an_error():
    with Simulation() as simulation:
        simulation.deploy(CHARGE)
        with pytest.raises(tp.TowpathError, match="call start"):
            simulation.complete("charge")
        simulation.start("sketch")
        assert simulation.complete("ship").rejected
        assert simulation.complete("charge", nth=1).rejected
        assert simulation.retry("charge").rejected
        with pytest.raises(tp.InvalidValue, match="no node 'chrage'; did you mean 'charge'"):
            simulation.complete("chrage")
        assert simulation.complete("charge").waiting == ["ship"]
    with pytest.raises(tp.TowpathError, match="not open"):
        simulation.complete("ship")


def test_handler_gets_no_job_of_an_earlier_simulation(tmp_path):
    app, amounts = tp.App("memory://"), []
    app.task("charge")(lambda amount: amounts.append(amount))
    for amount, handlers in enumerate([None, app]):
        with Simulation(handlers, db=tmp_path / "shared.db") as simulation:
            simulation.deploy(CHARGE)
            simulation.start("sketch", {"amount": amount})
    assert amounts == [1]


async def test_database_with_real_live_instances_is_rejected(tmp_path):
    async with tp.App(tmp_path / "real.db") as app:
        await app.deploy(parse_sketch("start>a>end tick>b>end", tick=HOURLY))
        run = await app.start("sketch", id="order-1")
        with pytest.raises(tp.InvalidValue, match="live instance 'order-1'"):
            await Simulation(db=tmp_path / "real.db").__aenter__()
        assert (await run.instance()).version == 1


def test_restart_requires_a_persistent_database():
    with pytest.raises(tp.InvalidValue, match="would empty memory"):
        Simulation(db="memory://", restart=True)
