"""Triggers and unpinned processes start the version that the live processes run."""

import asyncio

import pytest

import towpath as tp
from tests.support.flows import build_sequence, build_task, wait_for_context, wait_until
from tests.support.messaging import HOUR_MS, FakeClock, run_due_work, set_start_trigger


def build_version(name, message_name="signed-up"):
    return set_start_trigger(build_sequence(**{name: build_task(name)}), "MESSAGE", messageName=message_name)


OLD, NEW = build_version("old"), build_version("new")


async def get_version_name(app, instance_id):
    [name] = (await app.run(instance_id).definition()).nodes.keys() - {"start", "end"}
    return name


async def get_triggered_version(app):
    return await get_version_name(app, (await app.send("signed-up")).instance_ids[0])


@pytest.fixture
async def client(db_url):
    async with tp.App(db_url, work=False) as app:
        yield app


async def test_triggers_starts_and_children_follow_a_rollback(db_url, client, caplog):
    for definition in OLD, NEW, OLD:
        async with tp.App(db_url) as release:
            assert (await release.deploy(definition)).current
    assert "the current version of 'flow' changed" in caplog.text
    assert "deploy it with activate=True" in caplog.text
    spawn = {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": "flow"}], "join": "none"}}
    await client.deploy(build_sequence("parent", spawn=spawn))
    parent = await client.start("parent")
    await wait_for_context(parent)
    await client.session().writer.drain()
    [child] = (await parent.children()).items
    started = await client.start("flow")
    assert [await get_version_name(client, id) for id in (child.id, started.id)] == ["old", "old"]
    assert await get_triggered_version(client) == "old"


@pytest.mark.parametrize("work", [True, False])
async def test_rollback_takes_effect_when_the_last_new_process_stops(db_url, client, work):
    async with tp.App(db_url) as first:
        await first.deploy(OLD)
    async with tp.App(db_url, work=work) as old:
        async with tp.App(db_url, work=work) as new:
            async with tp.App(db_url, work=work) as other_new:
                await new.deploy(NEW)
                await other_new.deploy(NEW)
                assert not (await old.deploy(OLD)).current
            assert await get_triggered_version(client) == "new"
        assert await get_triggered_version(client) == "old"
        async with new:
            assert await get_triggered_version(client) == "new"


async def run_new_release(url):
    async with tp.App(url, lease=0.4) as app:
        await app.deploy(NEW)
        await asyncio.Event().wait()


async def test_rollback_takes_effect_when_a_killed_process_lease_expires(db_url, processes, rows):
    async with tp.App(db_url) as old:
        version = (await old.deploy(OLD)).version
        process = processes.start(run_new_release, db_url)
        await wait_until(lambda: rows.count("definitions") == 2)
        process.kill()
        async with tp.App(db_url) as restarted:
            await restarted.deploy(OLD)
            await wait_until(lambda: rows("SELECT version FROM tp.current_definitions") == [(version,)])
            assert await get_triggered_version(restarted) == "old"
    assert rows.count("processes") == rows.count("pins") == 0


async def test_rollback_restores_the_old_triggers_and_removes_the_new(db_url, client):
    for definition in OLD, build_version("new", "registered"), OLD:
        async with tp.App(db_url) as release:
            await release.deploy(definition)
    assert [(await client.send(name)).outcome for name in ("signed-up", "registered")] == ["started", "kept"]


@pytest.mark.parametrize(("cycle", "expected_counts"), [("R1/PT1H", [1, 1, 1]), ("R/PT1H", [1, 1, 2])])
async def test_rollback_neither_repeats_a_timer_start_nor_fires_missed_occurrences(app, rows, cycle, expected_counts):
    clock, timed, counts = FakeClock(app), set_start_trigger(build_sequence(), "TIMER", timerCycle=cycle), []
    async with app:
        await app.deploy(timed)
        clock.now_ms += HOUR_MS
        await run_due_work(app)
        await app.deploy(NEW)
        for hour_count in 5, 0, 1:
            clock.now_ms += hour_count * HOUR_MS
            await run_due_work(app)
            counts.append(rows.count("instances"))
            assert (await app.deploy(timed)).current
    assert counts == expected_counts


@pytest.mark.parametrize("options", [{"activate": True}, {"pin": False}])
async def test_explicit_version_stays_current_and_the_difference_is_logged(db_url, client, caplog, options):
    async with tp.App(db_url) as old:
        await old.deploy(OLD)
        async with tp.App(db_url) as operator:
            await operator.deploy(NEW, **options)
        assert not (await old.deploy(OLD)).current
        assert await get_triggered_version(client) == "new"
        assert "triggers of 'flow' start the explicitly activated version" in caplog.text
        assert (await old.deploy(build_version("newest"))).current
        assert "is replaced by the new version" in caplog.text
