import pytest

import towpath as tp
from tests.support.flows import (
    build_event,
    build_parallel,
    build_sequence,
    build_task,
    deploy_and_start,
    wait_for_context,
    wait_until,
)
from towpath.app import overview
from towpath.storage import listings


@pytest.fixture
async def shop(app):
    """An open app whose `work` fails with the variable `code`, unless that is null."""
    app.attempts = 0

    @app.task(retry=tp.Retry(attempts=1))
    async def work(code):
        app.attempts += 1
        if code:
            raise tp.TaskError(code, f"because of {code}")

    async with app:
        await app.deploy(build_sequence(a=build_task()))
        yield app


async def get_group_counts(app):
    return [(group.node_id, group.code, group.count) for group in await app.overview.incident_groups()]


async def start_all(app, codes):
    runs = [await app.start("flow", {"code": code}, id=f"i:{n:02}") for n, code in enumerate(codes)]
    for run, code in zip(runs, codes, strict=True):
        if code:
            with pytest.raises(tp.RunBlocked):
                await wait_for_context(run)
        else:
            await wait_for_context(run)
    return runs


async def read_all_pages(read):
    page = await read(cursor=None)
    items = page.items
    while page.next_cursor:
        page = await read(cursor=page.next_cursor)
        items += page.items
    return items


async def test_counts_by_state_version_node_and_cause(shop):
    runs = await start_all(shop, ["A", "B", "B", None, "C"])
    await runs[-1].cancel()
    await deploy_and_start(shop, build_parallel(x=build_task("remote"), y=build_task("remote")))
    [flow] = await shop.overview.definitions()
    assert (flow.states, flow.incidents) == ({"WAITING": 4, "SUCCEEDED": 1, "CANCELLED": 1}, 3)
    new, old = sorted(flow.versions, key=lambda version: not version.current)
    assert new.states == {"WAITING": 1}
    assert await shop.overview.tokens_at("flow", old.version) == {"a": 3}
    assert await shop.overview.tokens_at("flow") == {"x": 1, "y": 1}
    assert await get_group_counts(shop) == [("a", "B", 2), ("a", "A", 1)]
    with pytest.raises(tp.NotFound):
        await shop.overview.tokens_at("flow", "other")


async def test_incident_group_is_paged_and_retried_once_in_batches(shop, monkeypatch):
    monkeypatch.setattr(overview, "_RETRY_BATCH_SIZE", 2)
    runs = await start_all(shop, ["A"] * 5 + ["B"])
    found = await read_all_pages(lambda cursor: shop.overview.incidents("flow", "a", "A", limit=2, cursor=cursor))
    assert sorted(item.instance_id for item in found) == [run.id for run in runs[:5]]
    assert {item.message for item in found} == {"because of A"}

    assert await shop.overview.retry_group("flow", "a", "A") == 5

    async def have_all_failed_again():
        return await get_group_counts(shop) == [("a", "A", 5), ("a", "B", 1)]

    await wait_until(have_all_failed_again)
    assert shop.attempts == 11
    with pytest.raises(tp.StaleTrigger):
        await shop.overview.retry_incident(found[0].instance_id, found[0].ticket)

    assert await shop.overview.retry_group("flow", "a", "A", {"code": None}, actor="operator") == 5
    assert [await wait_for_context(run) for run in runs[:5]] == [{"code": None}] * 5
    assert await get_group_counts(shop) == [("a", "B", 1)]
    for bad in {"cursor": "x"}, {"cursor": "\0:1:a"}, {"limit": 0}:
        with pytest.raises(tp.InvalidValue):
            await shop.overview.incidents("flow", "a", "B", **bad)


async def test_lags_and_capped_counts(app, rows, monkeypatch):
    monkeypatch.setattr(listings, "MAX_JOB_COUNT", 2)
    app.work = False
    async with app:
        assert await app.overview.lags() == overview.overview.Lags({}, 0)
        branches = {"a": build_task("mail"), "b": build_task("mail"), "c": build_task("mail"), "d": build_task("fax")}
        await deploy_and_start(app, build_parallel(**branches, e=build_event("TIMER", timerDuration="P1D")))
        assert (await app.overview.lags()).timer_ms == 0
        rows("UPDATE tp.jobs SET lost = 2, created_ms = created_ms - 3600000 WHERE node_id = 'd'")
        rows("UPDATE tp.timers SET due_ms = due_ms - 90000000")
        lags = await app.overview.lags()
        assert (lags.jobs_ms["fax"] // 3_600_000, lags.jobs_ms["mail"] // 3_600_000) == (1, 0)
        assert lags.timer_ms // 3_600_000 == 1
        counts = [(jobs.task_type, jobs.count, jobs.capped) for jobs in await app.unclaimed_jobs()]
        assert counts == [("fax", 1, False), ("mail", 2, True)]


async def test_recent_history_pages_back_to_the_start(shop):
    run = await deploy_and_start(
        shop, build_sequence(a=build_task(), b=build_task(), c=build_task(), d=build_task()), {"code": None}
    )
    await wait_for_context(run)
    last = await shop.overview.recent_history(run.id, limit=3)
    first = await shop.overview.recent_history(run.id, limit=3, cursor=last.next_cursor)
    assert (first.items + last.items, first.next_cursor) == (await run.history(), None)
