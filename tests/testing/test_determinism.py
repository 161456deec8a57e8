import random
import threading
import time

import pytest

import towpath as tp
from towpath.testing import Simulation

CHILD = tp.workflow("child", tp.task("work"))


async def run_workflow(**options):
    """Returns the order of the handlers' calls, the IDs that they saw, and the history."""
    app, calls, ids = tp.App("memory://", concurrency=3), [], []

    def record_call(job, item):
        time.sleep(random.random() / 200)
        calls.append((item, job.node_id, job.attempt))
        ids.append((job.instance_id, job.key))
        if job.attempt == 1:
            raise OSError
        return item

    app.task("first")(record_call)
    app.task("second", concurrency=2)(record_call)
    each = tp.subprocess("each", tp.task("first", into="last"), tp.task("second"), for_each="items")
    async with Simulation(app, **options) as simulation:
        await simulation.deploy(tp.workflow("flow", each))
        await simulation.start("flow", {"items": [*"abcde"]})
        assert (await simulation.advance("PT2S")).state == "SUCCEEDED"
        history = [(entry.type, entry.timestamp, entry.token_id) for entry in await simulation.history()]
    return calls, ids, history


async def test_same_calls_ids_and_history_on_every_store(db_url):
    expected_calls = [(item, node, attempt) for node in ("first", "second") for attempt in (1, 2) for item in "abcde"]
    expected = await run_workflow()
    assert expected[0] == expected_calls
    assert await run_workflow(db=db_url, restart=True) == expected
    # The instances of the first simulation stay in the database, so the second has other IDs.
    calls, ids, history = await run_workflow(db=db_url)
    assert (calls, [entry[:2] for entry in history]) == (expected_calls, [entry[:2] for entry in expected[2]])
    assert ids[0][0] == "simulation-run000002-000001"


@pytest.mark.parametrize("restart", [False, True])
async def test_oldest_child_is_the_first_spawned(db_url, restart):
    branches = [tp.steps(tp.children(tp.child("child"), id=f"call_{name}"), tp.task(name)) for name in "dbeac"]
    async with Simulation(db=db_url, restart=restart) as simulation:
        await simulation.deploy(CHILD)
        await simulation.deploy(tp.workflow("parent", tp.parallel(*branches)))
        await simulation.start("parent")
        for count in range(1, 6):
            waiting = (await simulation.complete("child/work")).waiting
            assert set(waiting) & set("abcde") == set("dbeac"[:count])


async def test_handlers_that_wait_for_each_other_finish():
    app, barrier = tp.App("memory://"), threading.Barrier(2, timeout=30)
    app.task("meet")(lambda: barrier.wait())
    async with Simulation(app) as simulation:
        await simulation.deploy(tp.workflow("flow", tp.parallel(tp.task("meet", id="a"), tp.task("meet", id="b"))))
        assert (await simulation.start("flow")).state == "SUCCEEDED"
