"""Two apps on one database race for many instances concurrently. TOWPATH_RACES sets how often each race is run."""

import asyncio
import os
import random
from collections import Counter

import towpath as tp
from tests.support.activities import add_edge_actions, build_action_choice, build_activity, find_token
from tests.support.flows import build_event, build_sequence, wait_until

RACE_COUNT = int(os.environ.get("TOWPATH_RACES", "1000"))
CONCURRENT_RACE_COUNT = 100


async def race(db_url, rows, definitions, run_one, outcomes):
    """`run_one(one, other, lean)` returns the winner. `bias` favours the first outcome when it is low.

    It drifts towards the side that has been losing, so that the race stays close on a machine of any speed.
    """
    won, rng, batches, middle = Counter(), random.Random(4), iter(range(RACE_COUNT)), 0.0

    async def lane(one, other):
        nonlocal middle
        for _ in batches:
            winner = await run_one(one, other, middle + rng.uniform(-1, 1))
            won[winner] += 1
            middle += 0.02 if winner == outcomes[0] else -0.02

    async with tp.App(db_url) as one, tp.App(db_url) as other:
        for definition in definitions:
            await one.deploy(definition)
        async with asyncio.TaskGroup() as group:
            for n in range(CONCURRENT_RACE_COUNT):
                group.create_task(lane(*((one, other) if n % 2 else (other, one))))
        await wait_until(lambda: not rows.count("commands"))
    print(won)
    assert set(won) == set(outcomes)
    assert rows.count("instances", "state IN ('WAITING', 'DRAFT')") == 0
    assert rows.count_remaining_work() == {}


async def accepted(call, bias):
    await asyncio.sleep(max(0, bias) * 0.03)
    try:
        await call
    except tp.StaleTrigger:
        return False
    return True


async def list_exit_paths(run):
    await run.result(60)
    history = await run.history()
    return [e.node_id for e in history if e.type == "NODE_ENTERED" and e.node_id.startswith("by_")], history


async def test_resume_races_with_its_timeout(db_url, rows):
    wait = build_activity(
        "WAIT", timeout={"var": "patience"}, onResolve="called", onTimeout="late", resultVariable="got"
    )

    async def run_one(one, other, bias):
        run = await one.start("flow", {"patience": f"PT{max(0.001, 0.1 - bias * 0.03):.3f}S"})
        token = await find_token(run)
        resumed = bool(token) and await accepted(other.resume_from_external(token.wait.key, "paid"), bias)
        paths, _ = await list_exit_paths(run)
        assert paths == ["by_called" if resumed else "by_late"]
        assert ("got" in (await run.instance()).context) == resumed
        return paths[0]

    await race(db_url, rows, [build_action_choice(wait, "called", "late")], run_one, ["by_called", "by_late"])


async def test_child_completion_races_with_parents_boundary_event(db_url, rows):
    child = build_sequence("child", ask=build_event("MESSAGE", messageName="finish", resultVariable="said"))
    host = build_activity("SUBPROCESS", children=[{"definitionID": "child", "output": "said"}], resultVariable="got")
    parent = build_action_choice(host, "met", boundary=build_event("MESSAGE", on="host", messageName="stop"))

    async def run_one(one, other, bias):
        run = await one.start("flow")
        while not (children := (await run.children()).items):
            await asyncio.sleep(0.02)
        child = other.run(children[0].id)
        finished, stopped = await asyncio.gather(
            accepted(child.send("finish", "done"), bias), accepted(run.send("stop"), -bias)
        )
        paths, history = await list_exit_paths(run)
        assert paths == ["by_boundary" if stopped else "by_met"]
        assert (await run.instance()).context["got"] == [None if stopped else "done"]
        assert sum(entry.type == "CHILD_ENDED" for entry in history) == (not stopped)
        assert finished or stopped
        return paths[0]

    await race(db_url, rows, [child, parent], run_one, ["by_met", "by_boundary"])


async def test_cancellation_races_with_child_creation(db_url, rows):
    child = build_sequence("child", ask=build_event("MESSAGE", messageName="never"))
    host = build_activity("SUBPROCESS", children=[{"definitionID": "child"}] * 2, maxParallel=1)
    parent = add_edge_actions(build_sequence(ask=build_event("MESSAGE", messageName="spawn"), host=host))
    spawns = []

    async def run_one(one, other, bias):
        run = await one.start("flow")
        spawned, cancelled = await asyncio.gather(
            accepted(run.send("spawn"), bias), accepted(other.run(run.id).cancel(), -bias)
        )
        assert cancelled
        assert sum(entry.type == "CHILD_SPAWNED" for entry in await run.history()) == 2 * spawned
        spawns.append(spawned)
        return "spawn" if spawned else "cancel"

    await race(db_url, rows, [child, parent], run_one, ["spawn", "cancel"])
    assert rows.count("instances", "state = 'CANCELLED'") == RACE_COUNT + 2 * sum(spawns)
