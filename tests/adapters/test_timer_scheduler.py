import asyncio
import json
import time
import tracemalloc

import pytest

import towpath as tp
from tests.support.flows import wait_until

HOUR_MS = 3_600_000
IN_AN_HOUR = tp.TimerEventConfig(timer_duration="PT1H")
HOURLY = tp.TimerEventConfig(timer_cycle="R/PT1H")


class SchedulerHarness:
    """A scheduler on a fake clock. Each call of `on_fire` raises the next of `errors`."""

    def __init__(self, *errors, snapshot=None, **options):
        self.now_ms, self.fired, self.errors = 0, [], [*errors]
        self.scheduler = tp.InProcessTimerScheduler.from_json(
            snapshot or {}, self.on_fire, clock_ms=lambda: self.now_ms, **options
        )

    def on_fire(self, instance_id, ticket):
        self.fired.append(ticket)
        if self.errors:
            raise self.errors.pop(0)

    async def advance_to_hour(self, hours):
        self.now_ms, self.fired = round(hours * HOUR_MS), []
        await self.scheduler.run_due()
        return self.fired


async def test_each_kind_fires_when_due_and_not_earlier():
    harness = SchedulerHarness()
    harness.scheduler.schedule("i", "date", tp.TimerEventConfig(timer_date="1970-01-01T02:00:00Z"))
    harness.scheduler.schedule("i", "duration", IN_AN_HOUR)
    harness.scheduler.schedule("i", "cycle", tp.TimerEventConfig(timer_cycle="R2/PT1H", timer_date=" "))
    assert await harness.advance_to_hour(1 - 1 / HOUR_MS) == []
    assert await harness.advance_to_hour(1) == ["duration", "cycle"]
    assert await harness.advance_to_hour(2) == ["date", "cycle"]
    assert harness.scheduler.to_json() == {}


async def test_timers_can_be_replaced_and_cancelled():
    harness = SchedulerHarness()
    for ticket in "abc":
        harness.scheduler.schedule("i", ticket, IN_AN_HOUR)
    harness.scheduler.schedule("i", "a", IN_AN_HOUR, tp.Slot(2 * HOUR_MS, 0))
    harness.scheduler.cancel("i", "b")
    harness.scheduler.cancel("other", "c")
    assert (await harness.advance_to_hour(1), await harness.advance_to_hour(2)) == (["c"], ["a"])
    harness.scheduler.schedule("i", "d", HOURLY)
    harness.scheduler.cancel_all()
    assert await harness.advance_to_hour(9) == []


@pytest.mark.parametrize("fields", [{}, {"timer_cycle": "often"}, {"timer_cycle": "R/PT1H", "timer_duration": "PT1H"}])
async def test_invalid_config_is_rejected_and_the_timer_stays_armed(fields):
    harness = SchedulerHarness()
    harness.scheduler.schedule("i", "t", IN_AN_HOUR)
    with pytest.raises(tp.InvalidValue, match="expected"):
        harness.scheduler.schedule("i", "t", tp.TimerEventConfig(**fields))
    assert await harness.advance_to_hour(1) == ["t"]


@pytest.mark.parametrize(("limit", "expected_count"), [(None, 5), (0, 0), (1, 1), (3, 3)])
async def test_catch_up_limit_applies_to_each_outage(limit, expected_count):
    harness = SchedulerHarness(max_catch_up_fires=limit)
    harness.scheduler.schedule("i", "t", HOURLY)
    assert [len(await harness.advance_to_hour(hours)) for hours in (5.5, 6, 11.5, 11.9, 12)] == [
        expected_count,
        1,
        expected_count,
        0,
        1,
    ]


async def test_snapshot_preserves_due_times_and_counts():
    first = SchedulerHarness()
    first.scheduler.schedule("i", "once", tp.TimerEventConfig(timer_duration="PT1H30M0.001S"))
    first.scheduler.schedule("i", "cycle", tp.TimerEventConfig(timer_cycle="R3/PT1H"))
    await first.advance_to_hour(1)
    snapshot = json.loads(json.dumps(first.scheduler.to_json()))
    assert [record["kind"] for record in snapshot.values()] == ["ONCE", "CYCLE"]
    second = SchedulerHarness(snapshot=snapshot)
    assert [await second.advance_to_hour(hours) for hours in (1.5, 1.9, 2, 99)] == [[], ["once"], ["cycle"], ["cycle"]]


async def test_invalid_options_and_snapshots_are_rejected():
    with pytest.raises(tp.InvalidValue, match="max_catch_up_fires"):
        SchedulerHarness(max_catch_up_fires=-1)
    with pytest.raises(tp.InvalidValue, match="instance_id"):
        SchedulerHarness(snapshot={"key": {"kind": "ONCE"}})


async def test_failed_one_shot_timer_is_retried_by_default():
    harness = SchedulerHarness(OSError(), OSError())
    harness.scheduler.schedule("i", "t", IN_AN_HOUR)
    assert [await harness.advance_to_hour(hours) for hours in (1, 2, 3, 4)] == [["t"], ["t"], ["t"], []]


@pytest.mark.parametrize(("policy", "calls"), [(None, 1), (tp.FixedDelayRetryPolicy(max_attempts=3), 3)])
async def test_retry_policy_limits_the_attempts(policy, calls, caplog):
    harness = SchedulerHarness(*[OSError()] * 9, once_retry_policy=policy)
    harness.scheduler.schedule("i", "t", IN_AN_HOUR)
    assert sum([len(await harness.advance_to_hour(hours)) for hours in range(1, 9)]) == calls
    assert "dropped" in caplog.messages[-1]


async def test_cancel_ends_the_retries(caplog):
    harness = SchedulerHarness(OSError())
    harness.scheduler.schedule("i", "t", IN_AN_HOUR)
    await harness.advance_to_hour(1)
    harness.scheduler.cancel("i", "t")
    assert await harness.advance_to_hour(2) == []
    assert "dropped" not in caplog.text


async def test_cycle_continues_with_its_next_occurrence_after_an_error():
    harness = SchedulerHarness(OSError())
    harness.scheduler.schedule("i", "t", HOURLY)
    assert [await harness.advance_to_hour(hours) for hours in (1, 1.9, 2)] == [["t"], [], ["t"]]


@pytest.mark.parametrize("config", [IN_AN_HOUR, HOURLY])
async def test_stale_ticket_removes_the_timer_without_logging(config, caplog):
    harness = SchedulerHarness(tp.StaleTrigger("gone"))
    harness.scheduler.schedule("i", "t", config)
    assert (await harness.advance_to_hour(1), await harness.advance_to_hour(5), caplog.messages) == (["t"], [], [])


async def test_timers_on_the_system_clock_are_neither_early_nor_blocked_by_slow_callbacks():
    release, early_ms = asyncio.Event(), []

    async def on_fire(due_ms, ticket):
        early_ms.append(int(due_ms) - time.time_ns() // 1_000_000)
        await release.wait()

    scheduler, now_ms = tp.InProcessTimerScheduler(on_fire), time.time_ns() // 1_000_000
    for n in range(500):
        scheduler.schedule(str(now_ms + n % 50), str(n), IN_AN_HOUR, tp.Slot(now_ms + n % 50, now_ms))
    await wait_until(lambda: len(early_ms) == 500)
    release.set()
    await scheduler.run_due()
    assert max(early_ms) <= 0


async def test_wall_clock_jump_is_detected():
    harness = SchedulerHarness()
    harness.scheduler.schedule("i", "t", IN_AN_HOUR)
    harness.now_ms = HOUR_MS
    assert await wait_until(lambda: harness.fired) == ["t"]


@pytest.fixture
def traced_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


async def test_100_000_timers_take_under_100_mb_and_no_tasks(traced_bytes):
    scheduler, tasks = tp.InProcessTimerScheduler(print), asyncio.all_tasks()
    for n in range(100_000):
        scheduler.schedule(f"{n:026}", f"{n:032}", IN_AN_HOUR)
    print(f"{traced_bytes() / 1e6:.0f} MB")
    assert traced_bytes() < 100e6
    assert asyncio.all_tasks() == tasks


async def test_cancelled_and_replaced_timers_do_not_leak_memory(traced_bytes):
    scheduler = SchedulerHarness().scheduler
    scheduler.schedule("i", "first", IN_AN_HOUR)
    before = traced_bytes()
    for n in range(5_000):
        scheduler.schedule("i", "replaced", IN_AN_HOUR)
        scheduler.schedule("i", str(n), IN_AN_HOUR)
        scheduler.cancel("i", str(n))
    assert traced_bytes() - before < 100_000
