"""A thread cannot be stopped at its timeout, so its outcome and its concurrency slot outlive it."""

import asyncio
import threading
import time

import pytest

import towpath as tp
from tests.support.flows import (
    TIMEOUT_S,
    build_boundary_definition,
    build_event,
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
    wait_until,
)
from towpath.services.jobs import attempt

ONE_TASK = build_sequence(a=build_task(result="result"))


@pytest.fixture
def release():
    release_event = threading.Event()
    yield release_event
    release_event.set()


@pytest.fixture
def short_thread_grace(monkeypatch):
    monkeypatch.setattr(attempt, "_MIN_THREAD_GRACE_S", 0)


def register_blocking_handler(app, release, error=None, **options):
    """The first call blocks until `release` is set. Returns the list of the jobs of all calls."""
    jobs = []

    @app.task(timeout=0.05, **options)
    def work(job):
        jobs.append(job)
        if job is jobs[0]:
            release.wait(TIMEOUT_S)
            if error:
                raise error
        return f"call {jobs.index(job) + 1}"

    return jobs


@pytest.mark.parametrize("attempts", [1, 10])
async def test_result_after_the_timeout_completes_the_task(app, release, attempts):
    jobs = register_blocking_handler(app, release, retry=tp.Retry(attempts=attempts, delay=0.001))
    async with app:
        run = await deploy_and_start(app, ONE_TASK)
        await wait_until(lambda: jobs and jobs[0].cancelled)
        await asyncio.sleep(0.1)
        release.set()
        assert await wait_for_context(run) == {"result": "call 1"}
        assert await list_history_entries(run, "ATTEMPT_FAILED") == []
    assert len(jobs) == 1


async def test_thread_that_returns_after_reading_cancelled_is_retried(app):
    @app.task(timeout=0.05, retry=tp.Retry(delay=0.001))
    def work(job):
        while job.attempt == 1:
            if job.cancelled:
                return "partial"
            time.sleep(0.005)
        return "complete"

    async with app:
        run = await deploy_and_start(app, ONE_TASK)
        assert await wait_for_context(run) == {"result": "complete"}
        assert (await list_history_entries(run, "LATE_RESULT"))[0].detail["result"] == "partial"


@pytest.mark.usefixtures("short_thread_grace")
@pytest.mark.parametrize("error", [None, tp.TaskError("DECLINED")])
async def test_outcome_during_the_retry_delay_is_applied(app, rows, release, error):
    jobs = register_blocking_handler(app, release, error, retry=tp.Retry(delay="PT1H", max_delay="PT1H"))
    async with app:
        boundary_event = build_event("ERROR", "host", errorCode="DECLINED", resultVariable="error")
        run = await deploy_and_start(app, build_boundary_definition(build_task(result="result"), boundary_event))
        await wait_until(lambda: list_history_entries(run, "ATTEMPT_FAILED"))
        release.set()
        assert list(await wait_for_context(run)) == ["error" if error else "result"]
    assert (len(jobs), rows.count_remaining_work()) == (1, {})


@pytest.mark.usefixtures("short_thread_grace")
@pytest.mark.parametrize("attempts", [1, 2])
async def test_result_after_the_retry_or_incident_goes_to_history(app, release, attempts):
    register_blocking_handler(app, release, retry=tp.Retry(attempts=attempts, delay=0.001))
    async with app:
        run = await deploy_and_start(app, ONE_TASK)
        await asyncio.gather(wait_for_context(run), return_exceptions=True)
        release.set()
        assert (await wait_until(lambda: list_history_entries(run, "LATE_RESULT")))[0].detail["result"] == "call 1"
        instance = await run.instance()
    expected = ({}, ["TASK_FAILED"]) if attempts == 1 else ({"result": "call 2"}, [])
    assert (instance.context, [incident.code for incident in instance.incidents]) == expected


@pytest.mark.usefixtures("short_thread_grace")
async def test_thread_holds_the_slot_of_its_process(db_url, release):
    app = tp.App(db_url, concurrency=1)
    jobs = register_blocking_handler(app, release, retry=tp.Retry(delay=0.001))
    async with app:
        runs = [await deploy_and_start(app, ONE_TASK), await app.start("flow")]
        await wait_until(lambda: list_history_entries(runs[0], "ATTEMPT_FAILED"))
        await asyncio.sleep(0.2)
        assert len(jobs) == 1
        release.set()
        assert [await wait_for_context(run) for run in runs] == [{"result": "call 1"}, {"result": "call 2"}]


@pytest.mark.usefixtures("short_thread_grace")
@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_thread_holds_the_slot_of_its_task_type_in_every_process(app, db_url, rows, release, is_cancelled):
    other_app = tp.App(db_url)
    other_app.task("work", concurrency=1)(lambda: release.is_set())
    jobs = register_blocking_handler(app, release, retry=tp.Retry(attempts=1), concurrency=1)
    async with app:
        first_run = await deploy_and_start(app, ONE_TASK)
        await wait_until(lambda: jobs)
        await (
            first_run.cancel() if is_cancelled else asyncio.gather(wait_for_context(first_run), return_exceptions=True)
        )
        async with other_app:
            second_run = await other_app.start("flow")
            await asyncio.sleep(0.2)
            assert ([job.claimed for job in await second_run.jobs()], len(jobs)) == ([False], 1)
            release.set()
            assert (await wait_for_context(second_run))["result"] in (True, "call 2")
    assert rows.count("thread_slots") == 0


@pytest.mark.parametrize(("app_options", "task_options"), [({"concurrency": 1}, {}), ({}, {"concurrency": 1})])
async def test_thread_of_a_timed_out_coroutine_holds_its_slot(db_url, rows, release, app_options, task_options):
    app, attempts = tp.App(db_url, **app_options), []

    @app.task(timeout=0.2, retry=tp.Retry(delay=0.001), **task_options)
    async def work(job):
        attempts.append(job.attempt)
        return await asyncio.to_thread(release.wait, TIMEOUT_S)

    async with app:
        run = await deploy_and_start(app, ONE_TASK)
        await wait_until(lambda: list_history_entries(run, "ATTEMPT_FAILED"))
        await asyncio.sleep(0.3)
        assert attempts == [1]
        release.set()
        assert await wait_for_context(run) == {"result": True}
    assert rows.count("thread_slots") == 0
