import pytest

import towpath as tp
from tests.support.flows import wait_until
from towpath.testing import Simulation


async def start_parent(simulation, output, *child_steps):
    await simulation.deploy(tp.workflow("quote", tp.assign(price=5), *child_steps))
    await simulation.deploy(tp.workflow("order", tp.children(tp.child("quote", output=output), into="quotes")))
    await simulation.start("order")


@pytest.mark.parametrize(("output", "expected"), [(tp.var("price"), 5), ("price", 5), ("typo", None)])
async def test_an_output_that_is_present_or_named_by_a_string_is_no_fault(output, expected):
    async with Simulation() as simulation:
        await start_parent(simulation, output)
        assert (await simulation.instance()).context == {"quotes": [expected]}


@pytest.mark.parametrize("child_steps", [(), (tp.end(terminate=True),)])
async def test_an_absent_var_output_is_an_incident_in_the_child_that_a_retry_resolves(app, child_steps):
    async with app:
        await app.deploy(tp.workflow("quote", tp.assign(price=5), *child_steps))
        await app.deploy(tp.workflow("order", tp.children(tp.child("quote", output=tp.var("typo")), into="quotes")))
        run = await app.start("order")
        await wait_until(app.overview.incident_groups)
        [child_id] = [entry.detail["child_id"] for entry in await run.history() if entry.type == "CHILD_SPAWNED"]
        with pytest.raises(tp.RunBlocked) as blocked:
            await app.run(child_id).result(timeout=30)
        [incident] = blocked.value.instance.incidents
        assert incident.code == "UNUSABLE_VALUE"
        assert "'typo', which is absent" in incident.message
        await app.run(child_id).retry(context={"typo": 7})
        assert (await run.result(timeout=30)).context == {"quotes": [7]}
