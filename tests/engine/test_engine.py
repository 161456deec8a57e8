import asyncio

import pytest

import towpath as tp
from tests.support.flows import (
    build_boundary_definition,
    build_event,
    build_parallel,
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
    wait_until,
)
from towpath.core.triggers import Cancel, MessageReceived, TaskCompleted

TWO_TASKS = build_sequence(a=build_task(result="a"), b=build_task(result="b"))


async def complete_job(run, result):
    [job] = await run.jobs()
    await run.trigger(TaskCompleted(job.ticket, result))


async def test_consumed_unknown_or_mismatched_ticket_is_rejected_without_changes(app):
    async with app:
        run = await deploy_and_start(app, TWO_TASKS)
        [first] = await run.jobs()
        await complete_job(run, 1)
        [second], before = await run.jobs(), await run.history()
        for trigger in TaskCompleted(first.ticket), TaskCompleted("unknown"), MessageReceived(second.ticket):
            with pytest.raises(tp.StaleTrigger):
                await run.trigger(trigger)
        assert await run.history() == before


async def test_stale_cache_entry_neither_rejects_nor_overwrites(app, db_url):
    async with app, tp.App(db_url) as other:
        run = await deploy_and_start(app, TWO_TASKS)
        await complete_job(other.run(run.id), 1)
        await complete_job(run, 2)
        assert await wait_for_context(run) == {"a": 1, "b": 2}


async def test_two_workers_share_the_branches_of_one_instance(db_url, rows):
    apps, calls = [tp.App(db_url, concurrency=3) for _ in range(2)], []
    branches = {f"t{n}": build_task(f"type{n % 2}", f"t{n}") for n in range(60)}
    for n, app in enumerate(apps):
        app.task(f"type{n}")(lambda job: calls.append(job.node_id) or job.node_id)
    async with apps[0], apps[1]:
        assert await wait_for_context(await deploy_and_start(apps[0], build_parallel(**branches))) == {
            name: name for name in branches
        }
    assert sorted(calls) == sorted(branches)
    assert rows.count_remaining_work() == {}


async def test_jobs_resume_without_data_loss_after_failed_commits(app, rows, caplog):
    release, attempts = asyncio.Event(), []
    app.task("alert")(lambda: True)

    @app.task(retry=tp.Retry(delay=0.001))
    async def work(job, flaky):
        attempts.append((flaky, job.attempt))
        await release.wait()
        if job.attempt == 1:
            job.escalate("SLOW")
            if flaky:
                raise OSError
        return job.attempt

    async with app:
        flow = build_boundary_definition(
            build_task(result="r"),
            build_event("ESCALATION", "host", False, escalationCode="SLOW"),
            build_task("alert", "a"),
        )
        reliable, flaky = [await deploy_and_start(app, flow, {"flaky": flaky}) for flaky in (False, True)]
        with rows.fail_commits():
            release.set()
            await wait_until(lambda: "cannot store" in caplog.text)
            for call in reliable.cancel(), app.start("flow", id="refused"):
                with pytest.raises(tp.StoreError):
                    await call
            assert (await reliable.instance()).state == "WAITING"
        assert await wait_for_context(reliable) == {"flaky": False, "r": 1, "a": True}
        assert await wait_for_context(flaky) == {"flaky": True, "r": 2, "a": True}
        assert len(await list_history_entries(flaky, "ATTEMPT_FAILED")) == 1
    assert sorted(attempts) == [(False, 1), (True, 1), (True, 2)]
    assert (rows.count("instances"), rows.count_remaining_work()) == (2, {})


async def test_encoding_error_fails_only_its_own_instance_in_a_batch(app):
    async with app:
        bad, good = await deploy_and_start(app, TWO_TASKS), await deploy_and_start(app, TWO_TASKS)
        errors = await asyncio.gather(bad.trigger(Cancel("\ud800")), good.cancel(), return_exceptions=True)
        assert [error is None for error in errors] == [False, True]
        await complete_job(bad, 1)
        assert [(await run.instance()).state for run in (bad, good)] == ["WAITING", "CANCELLED"]


async def test_incident_stops_only_its_own_token(app):
    app.task("work")(lambda: 1)
    app.task("missing_argument")(lambda absent: absent)
    async with app:
        run = await deploy_and_start(
            app, build_parallel(a=build_task("missing_argument", "a"), b=build_task(result="b"))
        )

        async def is_blocked_only_by_incident():
            instance = await run.instance()
            return instance.incidents and instance.context == {"b": 1} and instance.state == "WAITING"

        await wait_until(is_blocked_only_by_incident)
        await run.retry("a", {"absent": 2})
        assert await wait_for_context(run) == {"a": 2, "b": 1, "absent": 2}


async def test_unpinned_definition_runs_under_an_eager_task_factory(app, db_url):
    app.task("work")(lambda: 1)
    async with tp.App(db_url, work=False) as deployer:
        deployment = await deployer.deploy(TWO_TASKS)
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    async with app:
        runs = await asyncio.gather(*(app.start(deployment.id) for _ in range(3)))
        assert [(await run.result(10)).context for run in runs] == [{"a": 1, "b": 1}] * 3
