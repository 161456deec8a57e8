import asyncio
import contextlib
import random
import time

import pytest

import towpath as tp
from tests.support.flows import (
    TIMEOUT_S,
    build_parallel,
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
    wait_until,
)

SINGLE_TASK = build_sequence(a=build_task(result="r"))


async def test_lease_is_renewed_while_a_handler_blocks_the_loop(db_url, rows):
    app = tp.App(db_url, lease=0.1)

    @app.task
    async def work():
        expiries, deadline = set(), time.monotonic() + TIMEOUT_S
        while len(expiries) < 4 and time.monotonic() < deadline:
            expiries.update(rows("SELECT expires_ms FROM tp.leases"))
            time.sleep(0.01)
        return len(expiries)

    async with app:
        assert await wait_for_context(await deploy_and_start(app, SINGLE_TASK)) == {"r": 4}


async def test_jobs_of_older_instances_run_first(db_url):
    app, order = tp.App(db_url, concurrency=1), []

    @app.task("first")
    @app.task("second")
    async def work(n):
        order.append(n)

    async with tp.App(db_url, work=False) as client:
        runs = []
        for n in range(5):
            runs.append(
                await deploy_and_start(client, build_sequence(a=build_task("first"), b=build_task("second")), {"n": n})
            )
            await asyncio.sleep(0.002)
        async with app:
            await asyncio.gather(*map(wait_for_context, runs))
    assert order == sorted([*range(5)] * 2)


async def test_concurrency_is_never_exceeded_and_no_slot_leaks(db_url, rows):
    app, generator = tp.App(db_url, concurrency=4), random.Random(3)
    running, running_counts, all_slots = set(), [], asyncio.Barrier(4)

    @app.task(retry=tp.Retry(attempts=2, delay=0.001), timeout=0.02)
    async def work(job, n: int):
        running.add(job)
        running_counts.append(len(running))
        try:
            await asyncio.sleep(generator.choice([0, 0, 0.001, 0.002, 10]))
            if generator.random() < 0.3:
                raise generator.choice([OSError(), tp.TaskError("NO")])
        finally:
            running.remove(job)

    @app.task
    async def meet():
        await all_slots.wait()

    async def start_and_cancel(n):
        run = await app.start("flow", {"n": n} if n % 7 else {})
        await asyncio.sleep(generator.random() / 10)
        with contextlib.suppress(tp.RunError):
            if n % 3:
                await wait_for_context(run)
        with contextlib.suppress(tp.StaleTrigger):
            await (other if n % 2 else app).run(run.id).cancel()

    async with app, tp.App(db_url, work=False) as other:
        await app.deploy(build_parallel(a=build_task(), b=build_task()))
        await asyncio.gather(*map(start_and_cancel, range(50)))
        await wait_for_context(
            await deploy_and_start(app, build_parallel("meeting", **{name: build_task("meet") for name in "abcd"}))
        )
    assert max(running_counts) == 4
    assert rows.count_remaining_work() == {}


async def test_job_whose_instance_cannot_be_read_is_released(app, db_url, rows, caplog):
    app.task("work")(lambda job: job.attempt)
    async with tp.App(db_url, work=False) as client:
        run = await deploy_and_start(client, SINGLE_TASK)
        [(snapshot,)] = rows("SELECT snapshot FROM tp.instances")
        rows("UPDATE tp.instances SET snapshot = ?", b"garbage")
        async with app:
            await wait_until(lambda: "cannot run a job" in caplog.text)
            rows("UPDATE tp.instances SET snapshot = ?", snapshot)
            assert await wait_for_context(run) == {"r": 1}


async def test_shutdown_lets_running_jobs_finish_and_takes_no_more(app, rows):
    @app.task
    async def work():
        await wait_until(lambda: not worker.is_accepting)
        return "done"

    async with app:
        worker = app.session().worker
        await deploy_and_start(app, build_sequence(a=build_task(result="r"), b=build_task()))
    assert rows("SELECT node_id, lease FROM tp.jobs") == [("b", None)]
    assert rows.count("leases") == 0


async def test_job_cancelled_by_shutdown_is_released_whatever_it_returns(db_url):
    first_app, second_app = tp.App(db_url, shutdown_grace=0.01), tp.App(db_url)
    second_app.task("work")(lambda job: f"whole, attempt {job.attempt}")

    @first_app.task
    async def work():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "half"

    async with first_app:
        id = (await deploy_and_start(first_app, SINGLE_TASK)).id
    async with second_app:
        assert await wait_for_context(second_app.run(id)) == {"r": "whole, attempt 1"}
        assert [late.detail["result"] for late in await list_history_entries(second_app.run(id), "LATE_RESULT")] == [
            "half"
        ]


async def test_cancelled_shutdown_stops_handlers_and_releases_their_jobs(app, rows):
    stopped = asyncio.Event()

    @app.task
    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    await app.open(work=True)
    await deploy_and_start(app, SINGLE_TASK)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(app.close(), 0.05)
    assert stopped.is_set()
    assert rows("SELECT lease, lost FROM tp.jobs") == [(None, 0)]


async def test_shutdown_ends_callers_that_keep_calling_or_waiting(app, rows):
    acknowledged = []

    async def keep_starting():
        while True:
            acknowledged.append(await app.start("flow"))

    async with asyncio.timeout(TIMEOUT_S):
        async with app:
            run = await deploy_and_start(app, SINGLE_TASK)
            callers = asyncio.gather(run.result(), keep_starting(), keep_starting(), return_exceptions=True)
            await wait_until(lambda: acknowledged)
        assert [isinstance(error, tp.TowpathError) for error in await callers] == [True] * 3
    assert rows.count("instances") == len(acknowledged) + 1
