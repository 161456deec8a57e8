from datetime import datetime

import pytest

import towpath as tp
from tests.support.flows import (
    build_boundary_definition,
    build_event,
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
)
from towpath.core.triggers import TaskCompleted


def ms(instant):
    return round(datetime.fromisoformat(instant).timestamp() * 1000)


class Clock:
    def __init__(self, app):
        self.app, self.now_ms = app, ms("2030-03-30T12:00Z")
        app.settings.clock_ms = lambda: self.now_ms

    async def reopen_at(self, now_ms):
        self.now_ms = now_ms
        async with self.app:
            await self.app.session().run_due_work()


@pytest.fixture
def clock(app):
    return Clock(app)


@pytest.mark.parametrize(
    ("config", "due"),
    [
        ({"timerDuration": "P3D"}, "2030-04-02T12:00Z"),
        ({"timerDuration": "P1D", "timeZone": "Europe/Berlin"}, "2030-03-31T11:00Z"),
        ({"timerDuration": {"var": "pause"}}, "2030-03-30T14:00Z"),
        ({"timerDate": "2030-05-01T09:00:00", "timeZone": "Europe/Berlin"}, "2030-05-01T07:00Z"),
        ({"timerCycle": "R3/PT1H"}, "2030-03-30T13:00Z"),
        ({"timerCycle": "0 9 * * *", "timeZone": "Europe/Berlin"}, "2030-03-31T07:00Z"),
    ],
)
async def test_timer_keeps_its_due_time_over_a_reopen(app, clock, rows, config, due):
    async with app:
        await deploy_and_start(app, build_sequence(nap=build_event("TIMER", **config)), {"pause": "PT2H"})
    await clock.reopen_at(ms(due) - 1)
    assert rows("SELECT due_ms FROM tp.timers") == [(ms(due),)]
    await clock.reopen_at(ms(due))
    assert rows("SELECT state FROM tp.instances") == [("SUCCEEDED",)]
    assert rows.count_remaining_work() == {}


async def test_cycle_catches_up_once_and_does_not_drift(app, clock, rows):
    async with app:
        await deploy_and_start(
            app,
            build_boundary_definition(
                build_task(), build_event("TIMER", "host", False, timerCycle="R/PT1H"), build_task("remind")
            ),
        )
    await clock.reopen_at(ms("2030-03-30T17:30Z"))
    assert rows.count("jobs", "task_type = 'remind'") == 1
    assert rows("SELECT due_ms FROM tp.timers") == [(ms("2030-03-30T18:00Z"),)]


@pytest.mark.parametrize(("accepted", "winner"), [("12:59", "paid"), ("13:01", "expired")])
async def test_overdue_timer_and_a_completion_apply_in_order_of_time(app, clock, accepted, winner):
    async with app:
        deadline = build_event("TIMER", "host", timerDuration="PT1H", resultVariable="expired")
        run = await deploy_and_start(app, build_boundary_definition(build_task(result="paid"), deadline))
        [job] = await run.jobs()
        clock.now_ms = ms("2030-03-30T15:00Z")
        call = app.session().writer.call(run.id, TaskCompleted(job.ticket, 1), at_ms=ms(f"2030-03-30T{accepted}Z"))
        if winner == "paid":
            await call
        else:
            with pytest.raises(tp.StaleTrigger):
                await call
        assert list(await wait_for_context(run)) == [winner]


async def test_timers_fire_once_on_the_real_clock_with_two_workers(app, db_url):
    past, soon = build_event("TIMER", timerDate="2000-01-01T00:00:00Z"), build_event("TIMER", timerDuration="PT0.05S")
    async with app, tp.App(db_url):
        for run in [await deploy_and_start(app, build_sequence(past=past, soon=soon)) for _ in range(10)]:
            await wait_for_context(run)
            assert [entry.node_id for entry in await list_history_entries(run, "NODE_COMPLETED")] == [
                "start",
                "past",
                "soon",
                "end",
            ]
