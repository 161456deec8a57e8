import asyncio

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

FLOW = build_sequence(a=build_task(result="answer"))
SHORT_LEASE_S = 0.1


async def lease_job(app, task_types="work", **options):
    [job] = await app.jobs.lease(task_types, wait=TIMEOUT_S, **options)
    return job


async def test_long_poll_gets_the_job_and_its_result_is_applied_once(app, rows):
    async with app:
        polling = asyncio.create_task(lease_job(app))
        run = await deploy_and_start(app, FLOW, {"order": {"n": 1}}, id="a/b-c.d")
        job = await polling
        assert (job.instance_id, job.node_id, job.attempt, job.variables) == ("a/b-c.d", "a", 1, {"order": {"n": 1}})
        job.variables["order"]["n"] = 2
        assert await app.jobs.lease("work") == []
        await app.jobs.complete(job.token, 42)
        with pytest.raises(tp.LeaseLost):
            await app.jobs.complete(job.token, 43)
        assert await wait_for_context(run) == {"order": {"n": 1}, "answer": 42}
        assert await list_history_entries(run, "LATE_RESULT") == []
    assert rows.count_remaining_work() == {}


async def test_no_job_goes_to_two_workers(app, db_url):
    async with app, tp.App(db_url) as other:
        runs = [await deploy_and_start(app, FLOW) for _ in range(12)]
        batches = await asyncio.gather(*(client.jobs.lease("work", most=3) for client in (app, other) * 4))
        leased = [job for batch in batches for job in batch] + await app.jobs.lease("work", most=12)
        assert sorted(job.instance_id for job in leased) == sorted(run.id for run in runs)


@pytest.mark.parametrize("work", [True, False])
async def test_expired_lease_rejects_every_call_of_its_holder(db_url, work):
    async with tp.App(db_url, work=work) as app:
        run = await deploy_and_start(app, FLOW)
        first, second = await lease_job(app, lease=SHORT_LEASE_S), await lease_job(app)
        assert first.key == second.key
        for call in (app.jobs.renew, app.jobs.fail, app.jobs.release, lambda token: app.jobs.complete(token, "old")):
            with pytest.raises(tp.LeaseLost):
                await call(first.token)
        await app.jobs.complete(second.token, "new")
        assert await wait_for_context(run) == {"answer": "new"}
        assert [entry.detail["result"] for entry in await list_history_entries(run, "LATE_RESULT")] == ["old"]


async def test_renew_extends_the_lease(app, rows):
    async with app:
        await deploy_and_start(app, FLOW)
        job = await lease_job(app, lease="PT10M")
        until_ms = await app.jobs.renew(job.token, "PT1H")
        assert until_ms >= job.expires_ms + 50 * 60_000
        assert rows("SELECT retry_ms FROM tp.jobs") == [(until_ms,)]


async def test_failures_are_retried_then_become_an_incident_whose_retry_fences_old_tokens(db_url):
    app = tp.App(db_url, work=False)
    app.task("work", retry=tp.Retry(attempts=2, delay=0.01))(lambda: None)
    async with app:
        run = await deploy_and_start(app, FLOW)
        failed_jobs = []
        for attempt in (1, 2):
            failed_jobs.append(job := await lease_job(app))
            assert job.attempt == attempt
            await app.jobs.fail(job.token, "no paper", traceback="at line 1")
            with pytest.raises(tp.LeaseLost):
                await app.jobs.fail(job.token, "again")
        [incident] = (await run.instance()).incidents
        assert (incident.message, incident.traceback) == ("no paper", "at line 1")
        await run.retry()
        job = await lease_job(app)
        for old in failed_jobs:
            with pytest.raises(tp.LeaseLost):
                await app.jobs.complete(old.token, "old")
        await app.jobs.complete(job.token, "new")
        assert await wait_for_context(run) == {"answer": "new"}


async def test_error_code_and_an_escalation_reach_their_boundary_events(app):
    async with app:
        run = await deploy_and_start(
            app, build_boundary_definition(build_task(), build_event("ERROR", on="host", errorCode="DECLINED"))
        )
        await app.jobs.fail((await lease_job(app)).token, code="DECLINED")
        await wait_for_context(run)
        boundary_event = build_event("ESCALATION", on="host", interrupts=False, escalationCode="SLOW")
        run = await deploy_and_start(
            app, build_boundary_definition(build_task(result="answer"), boundary_event, then=build_task("warn"))
        )
        job = await lease_job(app)
        await app.jobs.escalate(job.token, "SLOW")
        await app.jobs.complete((await lease_job(app, "warn")).token)
        await app.jobs.complete(job.token, 1)
        assert (await wait_for_context(run))["answer"] == 1


async def test_cancelled_instance_cancels_its_job_and_records_the_late_result(app):
    async with app:
        run = await deploy_and_start(app, FLOW)
        job = await lease_job(app)
        await run.cancel()
        for call in (app.jobs.renew, app.jobs.complete):
            with pytest.raises(tp.LeaseLost):
                await call(job.token)
        assert len(await list_history_entries(run, "LATE_RESULT")) == 1


async def test_job_whose_leases_keep_expiring_is_quarantined_and_then_becomes_an_incident(app, rows):
    async with app:
        quarantined, _ = await deploy_and_start(app, FLOW), await deploy_and_start(app, FLOW)
        rows("UPDATE tp.jobs SET lost = 2 WHERE instance_id = ?", quarantined.id)
        job = await lease_job(app, most=10)
        assert job.instance_id == quarantined.id
        await app.jobs.release(job.token)
        rows("UPDATE tp.jobs SET lost = 3 WHERE instance_id = ?", quarantined.id)
        await lease_job(app, lease=SHORT_LEASE_S)
        await wait_until(lambda: rows.count("jobs", "lost = 4"))
        [healthy] = await app.jobs.lease("work", most=10)
        assert healthy.instance_id != quarantined.id
        assert [incident.code for incident in (await quarantined.instance()).incidents] == ["LEASE_LOST"]


async def test_task_types_limit_holds_and_starves_no_other_type(db_url, rows):
    app = tp.App(db_url, work=False)
    app.task("work", concurrency=2)(lambda: None)
    async with app:
        for _ in range(3):
            await deploy_and_start(app, FLOW)
        first, _ = await app.jobs.lease("work", most=10)
        rows("UPDATE tp.jobs SET lost = 2 WHERE lease IS NULL")
        await deploy_and_start(app, build_sequence("other", a=build_task("other")))
        assert [job.task_type for job in await app.jobs.lease(["work", "other"], most=10)] == ["other"]
        await app.jobs.complete(first.token)
        assert len(await app.jobs.lease("work", most=10)) == 1


async def test_call_cancelled_while_its_claim_commits_leaves_no_job_leased(app, monkeypatch):
    async with app:
        run = await deploy_and_start(app, FLOW)
        instance_store = app.session().instance_store
        read = instance_store.read

        async def cancel_after_the_claim(ids):
            leasing.cancel()
            return await read(ids)

        with monkeypatch.context() as patch:
            patch.setattr(instance_store, "read", cancel_after_the_claim)
            leasing = asyncio.create_task(lease_job(app, lease="PT1H"))
            await asyncio.wait([leasing])
        assert leasing.cancelled()
        [status] = await run.jobs()
        assert (status.claimed, status.failures, status.lost_leases, status.retry_ms) == (False, 0, 0, None)
        assert len(await app.jobs.lease("work")) == 1


async def test_invalid_tokens_and_arguments_are_rejected(app):
    async with app:
        for token in (
            "",
            "a",
            "a.YQ",
            "a-1.YQ",
            "-1.YQ",
            f"a-{'9' * 18}.YQ",
            f"a-{'9' * 30}.YQ",
            "a-\N{SUPERSCRIPT TWO}.YQ",
        ):
            for call in (app.jobs.renew, app.jobs.complete, app.jobs.fail, app.jobs.release):
                with pytest.raises(tp.LeaseLost):
                    await call(token)
        for task_types, options in (([], {}), ("work", {"most": 0}), ("work", {"lease": 0}), ("work", {"wait": -1})):
            with pytest.raises(tp.InvalidValue):
                await app.jobs.lease(task_types, **options)


async def test_long_poll_that_wakes_after_the_app_has_closed_gets_no_jobs(app):
    async with app:
        session = app.session()
        session.database.poll_interval_s, jobs_available = TIMEOUT_S, asyncio.Event()
        session.job_queue._jobs_available = jobs_available
        polling = asyncio.create_task(app.jobs.lease("work", wait=TIMEOUT_S))
        await wait_until(lambda: jobs_available._waiters)
    jobs_available.set()
    assert await polling == []
