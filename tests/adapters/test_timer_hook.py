import json

import pytest

import towpath as tp
from tests.support.flows import build_boundary_definition, build_event, build_sequence, build_task, wait_until

HOUR_MS = 3_600_000


class FailingStorage(tp.InMemStateStorage):
    """Returns two IDs per page, and fails the next `failure_count` saves."""

    failure_count = 0

    async def list_instance_ids_by_state(self, state, *, cursor=None, limit=None):
        return await super().list_instance_ids_by_state(state, cursor=cursor, limit=2)

    async def save(self, instance):
        if self.failure_count:
            self.failure_count -= 1
            raise OSError("the storage is unavailable")
        await super().save(instance)


class TimerHarness:
    """A process that retains only its storage across a restart."""

    def __init__(self, definition, **options):
        self.now_ms, self.options, self.dispatched, self.tickets = 0, options, [], []
        self.storage, self.registry = FailingStorage(), tp.InMemWorkflowRegistry()
        self.registry.add(definition)
        self.build_engine()

    def build_engine(self):
        self.scheduler = tp.InProcessTimerScheduler(
            lambda *wait: self.engine.on_timer_fired(*wait), clock_ms=lambda: self.now_ms, **self.options
        )
        self.runtime = tp.TimerSchedulerRuntime(self.scheduler, self.storage, self.registry)
        self.engine = (
            tp.WorkflowEngineBuilder()
            .with_state_storage(self.storage)
            .with_definition_registry(self.registry)
            .with_task_dispatcher(self)
            .with_engine_notifier(tp.LoggingEngineNotifier())
            .with_error_handler(tp.LoggingEngineErrorHandler())
            .with_activity_log_storage(tp.InMemActivityLogStorage())
            .with_condition_evaluator(tp.JsonLogicEvaluator())
            .with_in_process_lock()
            .with_event_node_lifecycle_hook(tp.TimerSchedulerEventNodeLifecycleHook(self.scheduler))
            .with_clock(lambda: self.now_ms)
            .build()
        )

    def dispatch(self, instance_id, ticket, task_type, payload, context):
        self.tickets.append(ticket)
        if task_type == "note":
            self.dispatched.append(self.now_ms / HOUR_MS)

    async def restart(self):
        self.runtime.stop()
        self.storage = FailingStorage.from_json(json.loads(json.dumps(self.storage.to_json())))
        self.build_engine()
        await self.runtime.start()

    async def run(self, hours, restart_at=()):
        for hour in hours:
            self.now_ms = hour * HOUR_MS
            if hour in restart_at:
                await self.restart()
            await self.scheduler.run_due()


def build_intermediate_timer(**timer):
    return build_sequence(timer=build_event("TIMER", **timer), note=build_task("note"))


def build_boundary_cycle(cycle):
    return build_boundary_definition(
        build_task(), build_event("TIMER", on="host", interrupts=False, timerCycle=cycle), build_task("note")
    )


@pytest.mark.parametrize(
    "timer", [{"timerDuration": "P3D"}, {"timerDuration": {"var": "grace"}}, {"timerCycle": "R/P3D"}]
)
async def test_three_day_timer_fires_on_time_across_daily_restarts(timer):
    harness = TimerHarness(build_intermediate_timer(**timer))
    for _ in range(5):
        await harness.engine.start("flow", None, {"grace": "P3D"})
    await harness.run(range(200), restart_at=range(5, 200, 24))
    assert harness.dispatched == [72] * 5
    assert harness.scheduler.to_json() == {}


@pytest.mark.parametrize("first_restart", [5, 24, 25])
@pytest.mark.parametrize(("cycle", "days"), [("R/P1D", 5), ("0 0 * * *", 5), ("R3/P1D", 3)])
async def test_daily_cycle_neither_repeats_nor_skips_an_occurrence(cycle, days, first_restart):
    harness = TimerHarness(build_boundary_cycle(cycle))
    await harness.engine.start("flow")
    await harness.run(range(130), restart_at=range(first_restart, 130, 24))
    assert harness.dispatched == [24 * (day + 1) for day in range(days)]


@pytest.mark.parametrize(("limit", "catch_up_count"), [(None, 3), (2, 2), (1, 1), (0, 0)])
async def test_missed_occurrences_fire_once_after_an_outage(limit, catch_up_count):
    harness = TimerHarness(build_boundary_cycle("R/P1D"), max_catch_up_fires=limit)
    await harness.engine.start("flow")
    await harness.run(range(80, 125), restart_at=(80, 81, 97))
    assert harness.dispatched == [80] * catch_up_count + [96, 120]


async def test_timer_fires_again_if_its_step_was_not_saved():
    harness = TimerHarness(build_sequence(timer=build_event("TIMER", timerDuration="PT1H")))
    instance_id = await harness.engine.start("flow")
    harness.storage.failure_count = 2
    await harness.run([1, 2, 3])
    assert (await harness.storage.load(instance_id)).state == "SUCCEEDED"
    assert harness.scheduler.to_json() == {}


@pytest.mark.parametrize(
    ("cycle", "expected_hours"),
    [("R4/1969-12-31T05:00Z/PT12H", [5, 17]), ("0 0 9 1-7 * FRI", [33]), ("R2/1969-01-01T00:00Z/P1D", [])],
)
async def test_cycle_with_fixed_times_keeps_them_across_restarts(cycle, expected_hours):
    harness = TimerHarness(build_boundary_cycle(cycle))
    await harness.engine.start("flow")
    await harness.run(range(72), restart_at=(3, 6, 34))
    assert harness.dispatched == expected_hours


async def test_restart_during_catch_up_keeps_the_rest_of_the_backlog():
    harness = TimerHarness(build_boundary_cycle("R/PT1H"))
    await harness.engine.start("flow")
    dispatch = harness.dispatch

    def dispatch_and_stop(*arguments):
        dispatch(*arguments)
        if len(harness.dispatched) == 2:
            harness.runtime.stop()

    harness.dispatch = dispatch_and_stop
    await harness.run([5])
    assert harness.dispatched == [5] * 2
    await harness.run([5, 6], restart_at=[5])
    assert harness.dispatched == [5] * 5 + [6]


@pytest.mark.parametrize("definition", [build_boundary_cycle("R1/P1D"), build_intermediate_timer(timerCycle="R1/P1D")])
async def test_cycle_occurrence_is_retried_when_its_step_is_not_saved(definition):
    harness = TimerHarness(definition)
    instance_id = await harness.engine.start("flow")
    harness.storage.failure_count = 1
    await harness.run([24, 25, 26])
    assert harness.dispatched == [24, 25]
    assert harness.tickets[-1] in [token.ticket for token in (await harness.storage.load(instance_id)).waiting]


async def test_two_schedulers_fire_each_occurrence_once():
    harness = TimerHarness(build_boundary_cycle("R/P1D"))
    await harness.engine.start("flow")
    other_scheduler = harness.scheduler
    harness.build_engine()
    await harness.runtime.start()
    for hour in (24, 48):
        await harness.run([hour])
        await other_scheduler.run_due()
    assert harness.dispatched == [24, 48]


async def test_boundary_timer_stays_armed_when_the_step_that_disarmed_it_is_not_saved():
    harness = TimerHarness(build_boundary_cycle("R/P1D"))
    instance_id = await harness.engine.start("flow")
    harness.storage.failure_count = 1
    with pytest.raises(OSError):
        await harness.engine.on_task_completed(instance_id, harness.tickets[0])
    await harness.run([24])
    assert harness.dispatched == [24]


async def test_timers_are_rearmed_from_the_version_that_the_instance_started_with():
    harness = TimerHarness(build_boundary_cycle("R/P1D"))
    await harness.engine.start("flow")
    harness.registry.add(build_boundary_cycle("R/PT1H"))
    await harness.run(range(50), restart_at=[1])
    assert harness.dispatched == [24, 48]


async def test_past_date_fires_immediately():
    harness = TimerHarness(build_intermediate_timer(timerDate="1969-01-01"))
    await harness.engine.start("flow")
    assert await wait_until(lambda: harness.dispatched) == [0]


async def test_completed_task_disarms_its_boundary_timer():
    harness = TimerHarness(build_boundary_cycle("R/P1D"))
    instance_id = await harness.engine.start("flow")
    assert [*(await harness.storage.load(instance_id)).external_data.values()] == [{"eventType": "TIMER"}]
    await harness.engine.on_task_completed(instance_id, harness.tickets[0])
    assert harness.scheduler.to_json() == {}


async def test_non_timer_events_are_not_armed():
    harness = TimerHarness(build_sequence(paid=build_event("MESSAGE", messageName="paid")))
    instance_id = await harness.engine.start("flow")
    await harness.restart()
    assert ((await harness.storage.load(instance_id)).external_data, harness.scheduler.to_json()) == ({}, {})


async def test_wait_node_timeout_is_armed_and_disarmed():
    scheduler = tp.InProcessTimerScheduler(print, clock_ms=lambda: 0)
    hook = tp.TimerSchedulerEventNodeLifecycleHook(scheduler)
    token_fields = {"instance_id": "i", "token_id": "k", "ticket": "t", "node": tp.WaitNode(id="wait")}
    hook.on_event_node_entered(tp.EventNodeEnteredContext(**token_fields, context={}, timer=tp.Slot(HOUR_MS, 0)))
    assert [record["fire_at"][:16] for record in scheduler.to_json().values()] == ["1970-01-01T01:00"]
    hook.on_event_node_left(tp.EventNodeLeftContext(**token_fields, reason=tp.EventNodeDepartureReason.RESOLVED))
    assert scheduler.to_json() == {}


async def test_missing_definition_is_logged_and_other_timers_are_armed(caplog):
    harness = TimerHarness(build_intermediate_timer(timerDuration="PT1H"))
    harness.registry.add(build_intermediate_timer(timerDuration="PT1H") | {"id": "gone"})
    for definition_id in ("gone", "flow"):
        await harness.engine.start(definition_id)
    harness.registry.remove("gone")
    await harness.run([1], restart_at=[1])
    assert harness.dispatched == [1]
    assert "no definition 'gone'" in caplog.text
