import asyncio

import pytest

import towpath as tp
from tests.support.flows import build_event, build_sequence, build_task, deploy_and_start, wait_for_context, wait_until
from towpath.services import retention
from towpath.storage.database import TABLE, list_pending_migrations

SECRET = "s3cr3t-value"
LEAF = build_sequence("leaf", a=build_task(result="echo"))
WAITING = build_sequence("waiting", w=build_event("MESSAGE", messageName="go"))
TABLES = {
    name
    for _, script in list_pending_migrations("sqlite", 0)
    for name in TABLE.findall(script.replace("INDEX tp.", ""))
}


def parent(child="leaf", **config):
    children = [{"definitionID": child, "forEach": "items", "formMap": {"copy": "big"}}]
    return build_sequence("parent", spawn={"nodeType": "SUBPROCESS", "config": {"children": children, **config}})


@pytest.fixture
def app(app):
    @app.task(retry=tp.Retry(delay=0))
    async def work(job, item=None):
        if job.attempt == 1:
            raise ValueError(item)
        return item

    return app


async def tree(app, id="root", size=3):
    await app.deploy(LEAF)
    context = {"items": [SECRET] * size, "big": SECRET * 400}
    run = await deploy_and_start(
        app, parent(resultVariable="all"), context, id=id, requester=SECRET, beneficiary=SECRET
    )
    await wait_for_context(run)
    return run


async def test_prune_removes_whole_finished_trees_in_batches_and_nothing_else(app, rows, monkeypatch):
    monkeypatch.setattr(retention, "_INSTANCE_BATCH_SIZE", 2)
    async with app:
        for id in "abc":
            await tree(app, id)
        live = await deploy_and_start(app, WAITING)
        assert await app.prune("PT1H") == tp.PruneReport(0, 0, 0)
        assert await app.prune(0, dry_run=True) == tp.PruneReport(3, 12, 0)
        assert len((await app.instances()).items) == 13
        assert await app.prune(0) == tp.PruneReport(3, 12, 0)
        assert [each.id for each in (await app.instances()).items] == [live.id]
        assert rows("SELECT DISTINCT instance_id FROM tp.history") == [(live.id,)]
        assert rows.count("patches") == 0
        with pytest.raises(tp.NotFound, match="pruned"):
            await app.run("a").history()
        await app.send("go")
        await wait_for_context(live)


async def test_tree_is_retained_while_a_detached_child_is_live(app):
    async with app:
        await app.deploy(WAITING)
        run = await deploy_and_start(app, parent("waiting", join="none"), {"items": [1], "big": 1})
        assert (await app.prune(0)).trees == 0
        with pytest.raises(tp.Refused, match="has not ended"):
            await run.erase()
        await app.send("go")
        await wait_until(lambda: is_pruned(app, 2))


async def is_pruned(app, instances):
    return (await app.prune(0)).instances == instances


async def test_tree_is_retained_while_child_creation_is_pending(db_url, monkeypatch):
    async with tp.App(db_url, work=False) as app:
        monkeypatch.setattr(app.session().writer, "schedule_wakeup", lambda instance_id: None)
        await app.deploy(WAITING)
        run = await deploy_and_start(app, parent("waiting", join="none"), {"items": [1], "big": 1})
        assert ((await run.instance()).state, (await run.children()).items) == ("SUCCEEDED", [])
        assert (await app.prune(0)).trees == 0


async def test_pruned_ids_are_rejected_for_the_configured_duration(app, rows):
    async with app:
        await tree(app)
        await app.send("nobody", id="once", ttl=0.001)
        await asyncio.sleep(0.005)
        assert await app.prune(0, refuse_ids_for="P1D") == tp.PruneReport(1, 4, 1)
        await app.prune(0, refuse_ids_for="P1D")
        with pytest.raises(tp.Refused, match="pruned"):
            await tree(app)
        with pytest.raises(tp.DuplicateMessage):
            await app.send("nobody", id="once")
        rows("UPDATE tp.instances SET created_ms = created_ms + 86400001")
        rows("UPDATE tp.message_ids SET accepted_ms = accepted_ms - 86400001")
        await app.prune(0, refuse_ids_for="P1D")
        assert (await tree(app)).created
        assert (await app.send("nobody", id="once")).outcome == "kept"


async def test_slow_prune_skips_new_instance_with_reused_id(app, monkeypatch):
    write = retention.write_with_retry

    async def overtaken(database, procedure):
        monkeypatch.undo()
        await app.prune(0, refuse_ids_for=0)
        await app.start("waiting", id="reused")
        return await write(database, procedure)

    async with app:
        run = await deploy_and_start(app, WAITING, id="reused")
        await run.cancel()
        monkeypatch.setattr(retention, "write_with_retry", overtaken)
        await app.prune(0, refuse_ids_for=0)
        assert (await run.instance()).state == "WAITING" and await run.history()


async def test_automatic_pruning_requires_a_retention_policy(app, db_url, rows):
    async with app:
        await tree(app)
    async with tp.App(db_url, retention="P1D"), tp.App(db_url, retention=0, work=False) as idle:
        assert len((await idle.instances()).items) == 4
    async with tp.App(db_url, retention=tp.Retention(0, refuse_ids_for=0)):
        await wait_until(lambda: rows.count("instances") == 0)


async def test_erase_removes_all_values_and_preserves_history_structure(app, db_url, rows):
    def list_tables_with_value():
        return {table for table in TABLES if SECRET in repr(rows(f"SELECT * FROM tp.{table}"))}

    absent = tp.App(db_url, work=False)
    absent.on("*", name="audit")(print)
    async with absent, app:
        run = await tree(app)
        failed = await deploy_and_start(
            app, build_sequence("stuck", t=build_event("TIMER", timerDuration={"var": "when"})), {"when": SECRET}
        )
        await failed.cancel(SECRET, actor=SECRET)
        # Release 0.1.0 put values into events, and some may still be undelivered.
        rows("UPDATE tp.outbox SET data = ? WHERE instance_id = ?", f'{{"reason": "{SECRET}"}}'.encode(), failed.id)
        assert list_tables_with_value() == {"instances", "patches", "history", "outbox", "requesters"}
        before = [(entry.type, entry.node_id) for entry in await run.history()]
        with pytest.raises(tp.Refused, match="erase 'root'"):
            await app.run((await run.children()).items[0].id).erase()
        assert (await run.erase(), await failed.erase(), await run.erase()) == (4, 1, 4)
        assert list_tables_with_value() == set()
        assert [(entry.type, entry.node_id) for entry in await run.history()] == before
        assert ((await run.instance()).state, (await run.instance()).context) == ("SUCCEEDED", {})


async def test_result_that_comes_after_erasing_is_recorded_without_its_value(db_url, rows):
    async with tp.App(db_url) as app:
        run = await deploy_and_start(app, LEAF)
        [job] = await app.jobs.lease("work", wait=60)
        await run.cancel()
        await run.erase()
        with pytest.raises(tp.LeaseLost):
            await app.jobs.complete(job.token, SECRET)
        assert (await run.history())[-1].type == "LATE_RESULT"
        assert SECRET not in repr(rows("SELECT * FROM tp.history"))


async def test_cached_instance_does_not_overwrite_the_next_under_its_id(db_url):
    async with tp.App(db_url, work=False) as stale, tp.App(db_url, work=False) as other:
        run = await deploy_and_start(stale, WAITING, {"who": "old"}, id="reused")
        await other.run("reused").cancel()
        await asyncio.sleep(0.002)  # The two instances need different creation times.
        await other.prune(0, refuse_ids_for=0)
        await other.start("waiting", {"who": "new"}, id="reused")
        await run.set_variables({"n": 1})
        assert (await run.instance()).context == {"who": "new", "n": 1}
