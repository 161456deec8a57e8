import asyncio

import pytest

import towpath as tp
from tests.support.flows import build_sequence, build_task, deploy_and_start, list_history_entries, wait_for_context

OLD, NEW = build_sequence(a=build_task(result="old")), build_sequence(a=build_task(result="new"))


async def get_started_version(app):
    run = await app.start("flow")
    return (await run.definition()).nodes["a"].config.result_variable


async def test_rolling_deploy_does_not_revert_current_version(db_url):
    async with tp.App(db_url) as old, tp.App(db_url) as new, tp.App(db_url) as other:
        first, second = await old.deploy(OLD), await new.deploy(NEW)
        assert first.created and second.created and first.version != second.version
        assert [await get_started_version(app) for app in (old, new, other)] == ["old", "new", "new"]
        async with tp.App(db_url) as restarted:
            again = await restarted.deploy(OLD)
            assert (again.version, again.created, again.current) == (first.version, False, False)
            assert [await get_started_version(app) for app in (restarted, other)] == ["old", "new"]
        await other.deploy(OLD, activate=True, pin=False)
        assert [await get_started_version(app) for app in (new, other)] == ["new", "old"]
        assert [each.version for each in await other.deployments() if each.current] == [first.version]


async def test_running_instance_keeps_its_version(app, db_url):
    async with tp.App(db_url) as before:
        id = (await deploy_and_start(before, OLD)).id
    app.task("work")(lambda: 1)
    async with app:
        assert await wait_for_context(await deploy_and_start(app, NEW)) == {"new": 1}
        assert await wait_for_context(app.run(id)) == {"old": 1}


async def test_start_is_idempotent_concurrently_and_after_completion(app, rows):
    app.task("work")(lambda: 1)
    async with app:
        await app.deploy(OLD)
        runs = await asyncio.gather(*(app.start("flow", {"a": 1, "b": 2}, id="x") for _ in range(20)))
        assert sum(run.created for run in runs) == 1
        await wait_for_context(runs[0])
        await app.deploy(NEW)
        assert not (await app.start("flow", {"b": 2, "a": 1}, id="x")).created
        with pytest.raises(tp.AlreadyStarted, match="other input"):
            await app.start("flow", {"a": 2}, id="x")
        assert len(await list_history_entries(runs[0], "TASK_DISPATCHED")) == rows.count("instances") == 1


@pytest.mark.parametrize("value", [float("nan"), "\ud800", object(), {1, 2}])
async def test_non_json_value_is_rejected_with_its_path(app, rows, value):
    async with app:
        with pytest.raises(tp.InvalidValue, match="price"):
            await deploy_and_start(app, OLD, {"price": value})
    assert rows.count("instances") == 0


async def test_unusual_values_round_trip(app):
    context = {"big": -(10**40), "nul": "a\0b", "whole": 1.0, "\0": "🚣"}
    async with app:
        run = await deploy_and_start(app, OLD, context)
        assert repr((await run.instance()).context) == repr(context)


async def test_not_found_error_names_the_missing_object(app):
    async with app:
        with pytest.raises(tp.NotFound, match="nope"):
            await app.start("nope")
        run = app.run("nope")
        for call in run.instance, run.result, run.history, run.cancel, run.retry:
            with pytest.raises(tp.NotFound, match="nope"):
                await call()


async def test_unclaimed_job_is_visible(app):
    app.task("other")(lambda: 1)
    async with app:
        run = await deploy_and_start(app, OLD)
        with pytest.raises(TimeoutError, match="waits at 'a'"):
            await run.result(0.06)
        assert [(jobs.task_type, jobs.count) for jobs in await app.unclaimed_jobs()] == [("work", 1)]
        assert [job.claimed for job in await run.jobs()] == [False]


async def test_pagination_lists_each_instance_once_newest_first(app):
    app.task("needy")(lambda absent: 1)

    async def listed(**filters):
        ids, cursor = [], None
        while True:
            page = await app.instances(limit=3, cursor=cursor, **filters)
            ids += [item.id for item in page.items]
            if (cursor := page.next_cursor) is None:
                return ids[::-1]

    async with app:
        waiting = [(await deploy_and_start(app, OLD, id=f"a:{n}")).id for n in range(7)]
        blocked = [
            (await deploy_and_start(app, build_sequence("needy", a=build_task("needy")), id=f"b:{n}")).id
            for n in range(4)
        ]
        await asyncio.gather(*(wait_for_context(app.run(id)) for id in blocked), return_exceptions=True)
        await app.run(waiting[2]).cancel()
        assert await listed() == waiting + blocked
        assert await listed(definition_id="flow") == waiting
        assert await listed(state="cancelled") == [waiting.pop(2)]
        assert await listed(state="WAITING") == waiting + blocked
        assert await listed(with_incidents=True) == blocked
        assert await listed(with_incidents=True, definition_id="flow") == []
        for bad in {"limit": 0}, {"cursor": "x"}, {"state": "asleep"}:
            with pytest.raises(tp.InvalidValue):
                await app.instances(**bad)
