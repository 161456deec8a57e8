import asyncio
from datetime import UTC, datetime

import towpath as tp
from tests.support.flows import build_sequence, build_task, deploy_and_start, wait_for_context, wait_until
from tests.support.messaging import (
    HOUR_MS,
    FakeClock,
    build_message_event,
    build_signal_event,
    build_throw_event,
    get_context,
    run_due_work,
    set_start_trigger,
)


def build_message_start_flow(id="flow", name="order"):
    return set_start_trigger(build_sequence(id, work=build_task()), "MESSAGE", messageName=name)


def build_hourly_flow(id="flow", cycle="R/PT1H", **nodes):
    return set_start_trigger(build_sequence(id, **nodes), "TIMER", timerCycle=cycle)


async def test_message_starts_each_definition_unless_a_subscription_consumes_it(app):
    async with app:
        for id in "ab":
            await app.deploy(build_message_start_flow(id))
        waiting = await deploy_and_start(app, build_sequence(hear=build_message_event("order")))
        assert await app.send("order") == tp.Sent("delivered", (waiting.id,))
        sent = await app.send("order", payload={"sum": 1}, ttl=0)
        started = [await app.run(id).instance() for id in sent.instance_ids]
        assert sent.outcome == "started"
        assert [(one.definition_id, one.context) for one in started] == [(id, {"cause": {"sum": 1}}) for id in "ab"]


async def test_key_has_one_live_instance_whichever_app_sends(app, db_url, rows):
    async with app, tp.App(db_url) as other:
        await app.deploy(build_message_start_flow())
        for key in [*range(15), "\0" * 10_000]:
            both = await asyncio.gather(app.send("order", key=key), other.send("order", key=key))
            assert sorted(sent.outcome for sent in both) == ["kept", "started"]
        await app.run(max(sent.instance_ids for sent in both)[0]).cancel()
        await wait_until(lambda: rows.count("instances") == 17)
        assert (await other.send("order", key=key)).outcome == "kept"


async def test_second_message_reaches_the_instance_that_the_first_started(app, rows):
    async with app:
        await app.deploy(
            set_start_trigger(
                build_sequence(more=build_message_event("order", key="cause")), "MESSAGE", messageName="order"
            )
        )
        first, _ = await asyncio.gather(app.send("order", key=1, payload=1), app.send("order", key=1, payload=2))
        assert await wait_for_context(app.run(first.instance_ids[0])) == {"cause": 1, "got": 2}
    assert rows.count_remaining_work() == {}


async def test_redeploy_replaces_the_starts(app):
    async with app:
        await app.deploy(build_message_start_flow(name="old"))
        await app.deploy(build_message_start_flow(name="new"))
        assert [(await app.send(name)).outcome for name in ("old", "new")] == ["kept", "started"]
        await app.deploy(build_message_start_flow(name="old"), activate=True)
        assert [(await app.send(name)).outcome for name in ("old", "new")] == ["started", "kept"]


async def test_signal_starts_every_definition_whether_sent_or_thrown(app, rows):
    FakeClock(app)
    async with app:
        for id in "ab":
            await app.deploy(
                set_start_trigger(build_sequence(id, hear=build_signal_event()), "SIGNAL", signalName="go")
            )
        first = [app.run(id) for id in await app.signal("go", 1)]
        await run_due_work(app)
        assert [await get_context(run) for run in first] == [{"cause": 1}] * 2
        await deploy_and_start(app, build_sequence(tell=build_throw_event(build_signal_event())))
        await run_due_work(app)
        assert [await wait_for_context(run) for run in first] == [{"cause": 1, "got": {}}] * 2
    assert rows.count_remaining_work() == {"waits": 2}


async def test_timer_occurrence_starts_one_instance_with_several_apps(db_url, rows):
    apps = [tp.App(db_url) for _ in range(3)]
    clock = FakeClock(*apps)
    async with apps[0], apps[1], apps[2]:
        await asyncio.gather(*(app.deploy(build_hourly_flow(cycle="R10/PT1H")) for app in apps))
        for hour in range(1, 13):
            clock.now_ms += HOUR_MS
            await asyncio.gather(*map(run_due_work, apps))
            assert rows.count("instances") == min(hour, 10)


async def test_timer_start_keeps_its_schedule_across_deployments_and_catches_up_once(app, rows):
    clock = FakeClock(app)

    async def started_after(hours):
        clock.now_ms += round(hours * HOUR_MS)
        await run_due_work(app)
        return rows.count("instances")

    async with app:
        await app.deploy(build_hourly_flow())
        assert await started_after(0.5) == 0
        await app.deploy(build_hourly_flow(work=build_task()))
        assert (await started_after(0.5), rows.count("jobs")) == (1, 1)
        assert [await started_after(hours) for hours in (5.5, 0.5)] == [2, 3]
        await app.deploy(build_hourly_flow(cycle="R/PT3H"))
        assert [await started_after(hours) for hours in (2, 1)] == [3, 4]
        await app.deploy(build_sequence())
        assert await started_after(24) == 4


async def test_timer_start_takes_its_phase_from_the_start_time_of_its_cycle(app, rows):
    clock = FakeClock(app)
    start_time = datetime.fromtimestamp((clock.now_ms - 90 * 60_000) / 1000, UTC).isoformat()
    async with app:
        await app.deploy(build_hourly_flow(cycle=f"R4/{start_time}/PT1H"))
        await app.deploy(build_hourly_flow("ended", f"R2/{start_time}/PT1H"))
        instance_counts = []
        for minutes in (29, 2, 60, 600):
            clock.now_ms += minutes * 60_000
            await run_due_work(app)
            instance_counts.append(rows.count("instances"))
    assert instance_counts == [0, 1, 2, 2]


async def test_failing_timer_start_blocks_no_other(app, rows):
    clock = FakeClock(app)
    async with app:
        await app.deploy(build_hourly_flow("broken", "R/PT1M"))
        await app.deploy(build_hourly_flow("sound"))
    rows("UPDATE tp.definitions SET document = ? WHERE id = 'broken'", b"?")
    clock.now_ms += HOUR_MS
    async with app:
        await run_due_work(app)
    assert rows("SELECT definition_id FROM tp.instances") == [("sound",)]
