"""A batch reads and writes a bounded number of bytes, and leaves the other requests to the next batch in order."""

import asyncio

import pytest

import towpath as tp
from tests.support.flows import deploy_and_start, wait_for_context, wait_until
from towpath.engine import engine
from towpath.services.jobs import admission
from towpath.services.messaging import router
from towpath.storage import jobs

TEXT = "x" * 20_000


@pytest.fixture
def batch_counts(monkeypatch):
    """For each batch: the instances that it loaded, and the requests that it committed."""
    monkeypatch.setattr(engine, "MAX_BATCH_BYTES", 50_000)
    counts, load, commit = {"loaded": [], "committed": []}, engine.Engine._load, engine.Engine._commit

    async def record_load(self, batches):
        await load(self, batches)
        counts["loaded"].append(sum(batch.instance is not None for batch in batches))

    async def record_commit(self, batches):
        counts["committed"].append(sum(bool(request.trigger) for batch in batches for request in batch.requests))
        return await commit(self, batches)

    monkeypatch.setattr(engine.Engine, "_load", record_load)
    monkeypatch.setattr(engine.Engine, "_commit", record_commit)
    return counts


async def test_large_instances_are_loaded_and_committed_within_the_byte_limit(app, batch_counts):
    async with app:
        await app.deploy(tp.workflow("flow", tp.message("go")))
        runs = await asyncio.gather(*(app.start("flow", {"text": TEXT}) for _ in range(12)))
    async with app:
        await asyncio.gather(*(app.run(run.id).send("go") for run in runs))
        assert [await wait_for_context(app.run(run.id)) for run in runs] == [{"text": TEXT}] * 12
    assert max(batch_counts["committed"]) == max(batch_counts["loaded"]) == 3


async def test_requests_for_one_instance_keep_their_order_across_batches(app, batch_counts):
    async with app:
        run = await deploy_and_start(app, tp.workflow("flow", tp.message("go")))
        await asyncio.gather(*(run.set_variables({"text": f"{index}{TEXT}"}) for index in range(10)))
        written = [
            entry.detail["variables"]["text"][0] for entry in await run.history() if entry.type == "VARIABLES_SET"
        ]
    assert (written, max(batch_counts["committed"])) == (list("0123456789"), 3)


async def test_large_commands_are_read_within_the_byte_limit(app, rows, batch_counts):
    children = tp.children(tp.child("echo", for_each="items", inputs=["text"], output="text"), into="texts")
    async with app:
        await app.deploy(tp.workflow("echo", tp.assign(done=True)))
        run = await deploy_and_start(app, tp.workflow("flow", children), {"text": TEXT, "items": [0] * 12})
        assert (await wait_for_context(run))["texts"] == [TEXT] * 12
    assert max(batch_counts["committed"]) == 3
    assert rows.count_remaining_work() == {}


@pytest.mark.parametrize("is_claimed", [False, True])
async def test_running_jobs_stay_within_the_argument_byte_limit(app, monkeypatch, is_claimed):
    monkeypatch.setattr(admission, "_MAX_ARGUMENT_BYTES", 50_000)
    running, running_counts = [], []

    async def measure(text):
        running.append(text)
        running_counts.append(len(running))
        await asyncio.sleep(0.02)
        return len(running.pop())

    if not is_claimed:
        app.task(measure)
    async with app:
        await app.deploy(tp.workflow("flow", tp.subprocess("each", tp.task("measure", into="size"), count=10)))
        run = await app.start("flow", {"text": TEXT})
        if not is_claimed:
            await wait_for_context(run)
    if is_claimed:
        app.task(measure)
    async with app:
        assert (await wait_for_context(app.run(run.id)))["size"] == len(TEXT)
    assert (len(running_counts), max(running_counts)) == (10, 3)


async def test_claim_stays_within_the_instance_byte_limit(app, monkeypatch):
    monkeypatch.setattr(jobs, "_MAX_CLAIM_BYTES", 50_000)
    async with app:
        await app.deploy(tp.workflow("flow", tp.task("work")))
        await asyncio.gather(*(app.start("flow", {"text": TEXT}) for _ in range(9)))
        assert [len(await app.jobs.lease("work", most=9)) for _ in range(2)] == [3, 3]


async def test_large_thrown_messages_are_routed_within_the_byte_limit(app, rows, monkeypatch):
    monkeypatch.setattr(router, "MAX_BATCH_BYTES", 50_000)
    claim_sizes, route = [], router.MessageRouter.route_claimed_messages

    async def record_claim(message_router, claimed):
        claim_sizes.append(len(claimed))
        await route(message_router, claimed)

    monkeypatch.setattr(router.MessageRouter, "route_claimed_messages", record_claim)
    throws = tp.subprocess("each", tp.send("sent", payload=["text"]), count=9)
    async with app:
        await wait_for_context(await deploy_and_start(app, tp.workflow("flow", throws), {"text": TEXT}))
        await wait_until(lambda: rows.count("messages") == 9)
    assert max(claim_sizes) == 3
