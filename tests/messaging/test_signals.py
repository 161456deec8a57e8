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
    wait_for_context,
    wait_until,
)
from tests.support.messaging import (
    HOUR_MS,
    FakeClock,
    build_event_gateway,
    build_message_event,
    build_signal_event,
    build_throw_event,
    get_context,
    run_due_work,
    set_start_trigger,
    wait_for_incident_code,
)

CATCHING_FLOW = build_sequence(hear=build_signal_event())
THROWING_FLOW = build_sequence("thrower", tell=build_throw_event(build_signal_event(), "news"))


@pytest.mark.parametrize("thrown", [False, True])
async def test_signal_reaches_only_earlier_subscriptions(app, rows, thrown):
    FakeClock(app)
    async with app:
        early = [await deploy_and_start(app, CATCHING_FLOW) for _ in range(3)]
        await (deploy_and_start(app, THROWING_FLOW, {"news": "\0"}) if thrown else app.signal("go", {"news": "\0"}))
        late = await deploy_and_start(app, CATCHING_FLOW)
        await run_due_work(app)
        assert [await get_context(run) for run in [*early, late]] == [{"got": {"news": "\0"}}] * 3 + [{}]
    assert rows.count_remaining_work() == {"waits": 1}


async def test_thrower_receives_its_signal_only_at_earlier_subscriptions(app):
    FakeClock(app)
    async with app:
        after = await deploy_and_start(
            app, build_sequence(tell=build_throw_event(build_signal_event("a")), hear=build_signal_event("a"))
        )
        before = await deploy_and_start(
            app, build_parallel(hear=build_signal_event("b"), tell=build_throw_event(build_signal_event("b")))
        )
        await run_due_work(app)
        assert [(await run.instance()).state for run in (after, before)] == ["WAITING", "SUCCEEDED"]


@pytest.mark.parametrize("reopened", [False, True])
async def test_later_call_does_not_overtake_a_signal(app, reopened):
    FakeClock(app)
    async with app:
        run = await deploy_and_start(app, build_event_gateway(hear=build_signal_event(), paid=build_message_event()))
        await app.signal("go", "signal")
        if reopened:
            await app.close()
            await app.open(work=True)
        assert (await app.send("paid", payload="message")).outcome == "kept"
        assert await wait_for_context(run) == {"got": "signal"}


async def test_signal_accepted_before_deadline_precedes_timer_after_outage(app):
    clock = FakeClock(app)
    async with app:
        run = await deploy_and_start(
            app, build_event_gateway(hear=build_signal_event(), late=build_event("TIMER", timerDuration="PT1H"))
        )
        await app.signal("go", 1)
    clock.now_ms += 5 * HOUR_MS
    async with app:
        await run_due_work(app)
        assert await wait_for_context(run) == {"got": 1}


async def test_boundary_event_receives_each_signal_in_order(app, rows):
    FakeClock(app)
    async with app:
        run = await deploy_and_start(
            app,
            build_boundary_definition(
                build_task(), build_signal_event(on="host", interrupts=False), build_task("note")
            ),
        )
        for number in range(3):
            await app.signal("go", number)
        await run_due_work(app)
        assert (await get_context(run), rows.count("jobs", "task_type = 'note'")) == ({"got": 2}, 3)


async def test_two_apps_apply_a_signal_in_several_batches(app, db_url, rows):
    async with app, tp.App(db_url) as other:
        await app.deploy(build_sequence(first=build_signal_event(), second=build_signal_event()))
        await asyncio.gather(*(app.start("flow") for _ in range(1100)))
        await other.signal("go")
        await wait_until(lambda: rows.count_remaining_work() == {"waits": 1100})
    assert rows("SELECT DISTINCT version, state FROM tp.instances") == [(2, "WAITING")]


async def test_infinite_loop_of_signal_starts_is_stopped(db_url):
    async with tp.App(db_url, limits=tp.Limits(moves_without_trigger=30)) as app:
        await app.deploy(
            set_start_trigger(build_sequence(tell=build_throw_event(build_signal_event())), "SIGNAL", signalName="go")
        )
        await app.signal("go")
        assert await wait_for_incident_code(app) == "ENDLESS_LOOP"
