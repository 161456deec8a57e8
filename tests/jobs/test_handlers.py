import asyncio
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

import towpath as tp
from tests.support.flows import (
    TIMEOUT_S,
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

SINGLE_TASK = build_sequence(a=build_task(result="r"))
TWICE = tp.Retry(attempts=2, delay=0.001)


@dataclass
class Item:
    price: Decimal
    due: date


async def test_parameters_are_filled_by_name_and_converted(app):
    item, seen = Item(Decimal("1.10"), date(2030, 1, 2)), []

    @app.task
    def work(item: Item, job: tp.Job, other=None):
        seen.append((item, other, list(job.payload), job.context["other"], job.node_id))
        assert threading.current_thread() is not threading.main_thread()
        return item

    async with app:
        flow = build_sequence(a=build_task(), b=build_task(result="r", payloadVariables=["item"]))
        context = await wait_for_context(await deploy_and_start(app, flow, {"item": item, "other": 5}))
    assert seen == [(item, 5, [], 5, "a"), (item, None, ["item"], 5, "b")]
    assert context["r"] == {"price": "1.10", "due": "2030-01-02"}


async def test_mutating_an_argument_does_not_change_the_instance(app):
    @app.task
    async def work(items, job, **rest):
        seen = [list(items), list(job.context["items"])]
        for given in items, job.context["items"], job.payload.get("items", []), rest.get("more", []):
            given.append("changed")
        return seen

    async with app:
        flow = build_sequence(a=build_task(), b=build_task(payloadVariables=["items"]), c=build_task(result="r"))
        run = await deploy_and_start(app, flow, {"items": [1], "more": []})
        assert await wait_for_context(run) == {"items": [1], "more": [], "r": [[1], [1]]}


@pytest.mark.parametrize(
    ("context", "complaint"), [({}, "INVALID_INPUT.*'n'"), ({"n": "x"}, "INVALID_INPUT"), ({"n": 0}, "INVALID_RESULT")]
)
async def test_invalid_input_or_result_is_an_incident_that_a_retry_resolves(app, rows, context, complaint):
    @app.task
    async def work(n: int):
        return n or object()

    async with app:
        run = await deploy_and_start(app, SINGLE_TASK, context)
        with pytest.raises(tp.RunBlocked, match=complaint):
            await wait_for_context(run)
        await run.retry(context={"n": 2})
        assert await wait_for_context(run) == {"n": 2, "r": 2}
    assert rows.count_remaining_work() == {}


async def test_handler_starts_after_its_commit(app, rows):
    app.task("work")(lambda: rows.count("jobs", "lease IS NOT NULL"))
    async with app:
        assert await wait_for_context(await deploy_and_start(app, SINGLE_TASK)) == {"r": 1}


@pytest.mark.parametrize("error", [ValueError("\ud800\0"), SystemExit(), StopIteration(), asyncio.CancelledError()])
async def test_key_is_the_same_on_every_attempt_and_after_a_retry(app, error):
    jobs = []

    @app.task(retry=TWICE)
    def work(job):
        jobs.append(job)
        if len(jobs) < 4:
            raise error

    async with app:
        run = await deploy_and_start(app, build_sequence(a=build_task(), b=build_task()))
        with pytest.raises(tp.RunBlocked, match="TASK_FAILED"):
            await wait_for_context(run)
        await run.retry()
        await wait_for_context(run)
        assert len(await list_history_entries(run, "ATTEMPT_FAILED")) == 2
    assert [job.attempt for job in jobs] == [1, 2, 1, 2, 1]
    assert [job.key == jobs[0].key for job in jobs] == [True] * 4 + [False]


def test_default_backoff():
    steady = [tp.Retry(jitter=False).next_delay_ms(attempt) for attempt in range(1, 11)]
    assert steady == [1000 * 2**n for n in range(9)] + [None]
    assert tp.Retry(attempts=10**6, jitter=False).next_delay_ms(10**5) == 300_000
    jittered = {tp.Retry().next_delay_ms(1) for _ in range(50)}
    assert len(jittered) > 1 and min(jittered) >= 500 and max(jittered) <= 1000


@pytest.mark.parametrize(
    ("error", "watches", "caught", "calls"),
    [
        (tp.TaskError("NO"), "NO", "NO", 1),
        (tp.TaskError("NO"), "*", "NO", 1),
        (tp.TaskError("NO"), "OTHER", None, 1),
        (OSError(), "TASK_FAILED", "TASK_FAILED", 2),
        (OSError(), "*", None, 2),
    ],
)
async def test_boundary_events_catch_the_matching_errors(app, error, watches, caught, calls):
    attempts = []

    @app.task(retry=TWICE)
    async def work(job):
        attempts.append(job.attempt)
        raise error

    async with app:
        run = await deploy_and_start(
            app,
            build_boundary_definition(
                build_task(), build_event("ERROR", "host", errorCode=watches, resultVariable="e")
            ),
        )
        if caught:
            assert (await wait_for_context(run))["e"]["code"] == caught
        else:
            with pytest.raises(tp.RunBlocked):
                await wait_for_context(run)
    assert len(attempts) == calls


async def test_timeout_is_retried(app):
    @app.task(retry=TWICE, timeout=0.02)
    async def work(job):
        if job.attempt == 1:
            await asyncio.Event().wait()
        return job.attempt

    async with app:
        run = await deploy_and_start(app, SINGLE_TASK)
        assert await wait_for_context(run) == {"r": 2}
        assert "more than 0.02 s" in (await list_history_entries(run, "ATTEMPT_FAILED"))[0].detail["message"]


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
async def test_cancelled_jobs_coroutine_is_cancelled_once(app, db_url, rows, elsewhere, wrapped):
    seen = []

    async def work():
        try:
            seen.append("began")
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.07)
            seen.append("cleaned up")

    app.task("work")((lambda: work()) if wrapped else work)
    async with app, tp.App(db_url, work=False) as other:
        run = await deploy_and_start(
            app, build_boundary_definition(build_task(), build_event("TIMER", "host", timerDuration="P1D"))
        )
        await wait_until(lambda: seen)
        await (other if elsewhere else app).run(run.id).cancel()
        await wait_until(lambda: "cleaned up" in seen)
        with pytest.raises(tp.RunCancelled):
            await wait_for_context(run)
        with pytest.raises(tp.StaleTrigger):
            await run.cancel()
    assert rows.count_remaining_work() == {}


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_cancelled_thread_sees_the_flag_and_its_result_is_recorded_as_late(app, db_url, elsewhere):
    jobs, release = [], threading.Event()

    @app.task
    def work(job):
        jobs.append(job)
        release.wait(TIMEOUT_S)
        return "charged"

    async with app, tp.App(db_url, work=False) as other:
        run = await deploy_and_start(app, SINGLE_TASK)
        await wait_until(lambda: jobs)
        await (other if elsewhere else app).run(run.id).cancel()
        await wait_until(lambda: jobs[0].cancelled)
        release.set()
        assert [
            late.detail["result"] for late in await wait_until(lambda: list_history_entries(run, "LATE_RESULT"))
        ] == ["charged"]
        assert (await run.instance()).context == {}


@pytest.mark.parametrize("fails", [False, True])
async def test_escalation_just_before_the_end_of_a_thread_is_not_lost(app, fails):
    app.task("alert")(lambda: True)

    @app.task(retry=TWICE)
    def work(job):
        if job.attempt == 1:
            job.escalate("UNWATCHED")
            job.escalate("SLOW")
            if fails:
                raise OSError

    async with app:
        await app.deploy(
            build_boundary_definition(
                build_task(), build_event("ESCALATION", "host", False, escalationCode="SLOW"), build_task("alert", "a")
            )
        )
        runs = await asyncio.gather(*(app.start("flow") for _ in range(100)))
        assert [await wait_for_context(run) for run in runs] == [{"a": True}] * 100
        assert len(await list_history_entries(runs[0], "ESCALATION_RAISED")) == 2


async def test_handlers_of_one_commit_have_their_own_task_and_context(app):
    variable, tasks = ContextVar("variable", default="unset"), set()

    @app.task("work")
    async def work(job):
        tasks.add(asyncio.current_task())
        previous = variable.get()
        variable.set(job.node_id)
        if job.node_id != "b":
            await asyncio.sleep(0)
        return [previous, variable.get()]

    async with app:
        run = await deploy_and_start(app, build_parallel(**{name: build_task(result=name) for name in "abc"}))
        assert await wait_for_context(run) == {name: ["unset", name] for name in "abc"}
    assert len(tasks) == 3
