"""The builder's engine behaves as `App` does."""

import random
from pathlib import Path

import pytest

import towpath as tp
from tests.support.builder_driver import BuilderDriver, SortedJsonStorage
from tests.test_random_runs import LIMITS, generate_valid_workflow, list_trigger_options
from towpath.testing import Simulation, play_scenario, read_scenario

CASES = Path(__file__).parents[1] / "cases"
SCENARIOS = sorted([*CASES.glob("core/*.json"), *CASES.glob("nodes/*.json")])
parametrize_scenarios = pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)


async def collect_observations(path, driver=None):
    return [report.observed async for report in play_scenario(read_scenario(path), driver=driver)]


def create_conflicting_driver(**options):
    driver = BuilderDriver(fault_policy="INCIDENT", storage=SortedJsonStorage(), **options)
    driver.harness.conflict_at_every_save()
    return driver


def assert_one_ticket_for_each_wait(harness):
    conflicting_records, saved_records = harness.calls["save"][::2], harness.calls["save"][1::2]
    assert [record.tokens for record in conflicting_records] == [record.tokens for record in saved_records]
    issued_tickets = {call[1] for call in harness.calls["dispatch"]} | {
        c.ticket for c in harness.calls["on_event_node_entered"]
    }
    assert issued_tickets <= {
        token.ticket for record in harness.calls["create"] + saved_records for token in record.waiting
    }


@parametrize_scenarios
async def test_scenario_observations_match_the_app(path):
    app_observations = await collect_observations(path)
    if any(observed["incidents"] for observed in app_observations):
        with pytest.raises(tp.TowpathError):
            await collect_observations(path, driver := BuilderDriver())
        assert driver.harness.calls["on_instance_completed"][0].state == "FAILED"
    else:
        assert await collect_observations(path, BuilderDriver()) == app_observations


@parametrize_scenarios
async def test_scenario_matches_the_app_with_conflicts_and_sorted_keys(path):
    driver = create_conflicting_driver()
    assert await collect_observations(path, driver) == await collect_observations(path)
    assert_one_ticket_for_each_wait(driver.harness)


async def run_random_workflow(seed, simulation):
    definition, rng = generate_valid_workflow(seed), random.Random(seed)
    async with simulation:
        await simulation.deploy(definition)
        observations = [await simulation.start("random")]
        while observations[-1].state == "WAITING" and len(observations) < 25:
            tokens = list((await simulation.instance()).tokens.values())
            token, for_ticket = rng.choice(list_trigger_options(rng, definition, tokens))
            node = token.position_node_id
            if token.incident:
                observations.append(await simulation.retry(node, {"fixed": 1}))
            else:
                observations.append(
                    await (simulation.trigger(node, for_ticket) if for_ticket else simulation.advance("PT20M"))
                )
    return observations


@pytest.mark.parametrize("seed", range(40))
async def test_random_workflow_matches_the_app_with_conflicts_and_sorted_keys(seed):
    driver = create_conflicting_driver(limits=LIMITS)
    app_observations = await run_random_workflow(seed, Simulation(tp.App("memory://", limits=LIMITS)))
    assert await run_random_workflow(seed, Simulation(driver=driver)) == app_observations
    assert_one_ticket_for_each_wait(driver.harness)
